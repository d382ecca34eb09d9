"""Design matrices in compressed-row form."""

from typing import NamedTuple

import numpy as np

from fastladder_kernels.runtime.compilation import compile_inline, compile_kernel
from fastladder_kernels.runtime.memory import Array, Pointer, get_pointer
from fastladder_kernels.runtime.simd import WIDTH, count_trailing_zeros, load, mask_unequal

_BITMASK_LENGTH = 64  # entries of a row, whose bits fill an integer


class SparseRows(NamedTuple):
    """A CSR matrix with sorted columns in each row, and no stored zeros."""

    starts: Array
    columns: Array
    values: Array


@compile_inline
def _mask_nonzero_entries(row: Pointer, count: int) -> int:
    """Return a bitmask of the non-zero entries, for ``count`` up to ``_BITMASK_LENGTH``."""
    bits = 0
    if count < WIDTH:
        for j in range(count):
            if row[j] != 0.0:
                bits |= 1 << j
        return bits
    for first in range(0, count - WIDTH, WIDTH):
        bits |= mask_unequal(load(row, first), 0.0) << first
    return bits | mask_unequal(load(row, count - WIDTH), 0.0) << (count - WIDTH)


@compile_kernel
def compress_rows(matrix: Array, out: SparseRows) -> None:
    """Store the non-zero entries of ``matrix`` in ``out``, whose arrays must be long enough."""
    columns, values = get_pointer(out.columns, 0), get_pointer(out.values, 0)
    column_count = matrix.shape[1]
    count = 0
    for i in range(len(matrix)):
        out.starts[i] = count
        for first in range(0, column_count, _BITMASK_LENGTH):
            segment = get_pointer(matrix, i * column_count + first)
            bits = _mask_nonzero_entries(segment, min(_BITMASK_LENGTH, column_count - first))
            while bits:
                j = count_trailing_zeros(bits)
                columns[count] = first + j
                values[count] = segment[j]
                count += 1
                bits &= bits - 1
    out.starts[len(matrix)] = count


@compile_kernel
def expand_rows(matrix: SparseRows, rows: Array, column_count: int) -> tuple[Array, Array]:
    """Return the columns that ``rows`` use, and the dense submatrix of those rows and columns."""
    dense_indices = np.zeros(column_count, dtype=np.int64)
    for row in rows:
        for k in range(matrix.starts[row], matrix.starts[row + 1]):
            dense_indices[matrix.columns[k]] = 1
    used_columns = np.flatnonzero(dense_indices)
    for index in range(len(used_columns)):
        dense_indices[used_columns[index]] = index
    dense = np.zeros((len(rows), len(used_columns)))
    for i in range(len(rows)):
        for k in range(matrix.starts[rows[i]], matrix.starts[rows[i] + 1]):
            dense[i, dense_indices[matrix.columns[k]]] = matrix.values[k]
    return used_columns, dense


@compile_kernel
def fill_gram(matrix: SparseRows, weights: Array, out: Array) -> None:
    """Set ``out = matrix.T @ diag(weights) @ matrix``. ``out`` must start as zeros."""
    columns, values = get_pointer(matrix.columns, 0), get_pointer(matrix.values, 0)
    for i in range(len(weights)):
        if weights[i] == 0.0:
            continue
        first, last = matrix.starts[i], matrix.starts[i + 1]
        for k in range(first, last):
            row = get_pointer(out, columns[k] * len(out))
            scaled = weights[i] * values[k]
            for other in range(k, last):
                row[columns[other]] += scaled * values[other]
    for i in range(len(out)):
        for j in range(i):
            out[i, j] = out[j, i]


@compile_kernel
def add_transposed_product(matrix: SparseRows, vector: Array, out: Array) -> None:
    """Add ``vector @ matrix`` to ``out``."""
    columns, values, sums = (
        get_pointer(matrix.columns, 0),
        get_pointer(matrix.values, 0),
        get_pointer(out, 0),
    )
    for i in range(len(vector)):
        scale = vector[i]
        for k in range(matrix.starts[i], matrix.starts[i + 1]):
            sums[columns[k]] += scale * values[k]
