"""The term for all Gaussian rows of fixed covariance.

The precision matrix is block-sparse, since only a few parameters link a ladder's hosts. It is
stored as its non-zero blocks of four rows by eight columns. By symmetry the value needs only the
blocks on and below the diagonal. Those above come last, for the gradient.

floats      the value, centre and linear coefficients, each padded; the blocks
integers    the count of columns; the columns; then per strip of eight columns and part (diagonal,
            below; then above), its count of blocks and their first rows
"""

import numpy as np

from fastladder_kernels.density import DensityTerm, pad_array
from fastladder_kernels.runtime.compilation import compile_inline
from fastladder_kernels.runtime.memory import (
    Array,
    Pointer,
    allocate_stack,
    get_address,
    get_pointer,
)
from fastladder_kernels.runtime.simd import (
    WIDTH,
    Vector,
    broadcast,
    fma,
    load,
    pad_size,
    store,
    sum_lanes,
)

_BLOCK_ROWS = 4
POINT_BATCH_SIZE = 4  # points of a batch, which share each load of the matrix
_ABOVE, _DIAGONAL, _BELOW = -1, 0, 1
_FourVectors = tuple[Vector, Vector, Vector, Vector]


def make_quadratic_term(
    columns: Array, centre: Array, value: float, linear: Array, precision: Array
) -> DensityTerm:
    """Return ``value + linear @ d - d @ precision @ d / 2``, for ``d = theta[columns] - centre``.

    ``columns`` must be in ascending order.
    """
    size = pad_size(len(columns))
    blocks = pad_array(precision).reshape(size // _BLOCK_ROWS, _BLOCK_ROWS, size // WIDTH, WIDTH)
    is_nonzero = blocks.any(axis=(1, 3))
    strip_of_row = np.arange(0, size, _BLOCK_ROWS) // WIDTH
    floats = [pad_array(part) for part in (np.array([value]), centre, linear)]
    integers = [[len(columns)], columns]
    for sides in ((_DIAGONAL, _BELOW), (_ABOVE,)):
        for strip in range(size // WIDTH):
            for side in sides:
                rows = np.flatnonzero(
                    is_nonzero[:, strip] & (np.sign(strip_of_row - strip) == side)
                )
                floats.append(blocks[rows, :, strip].ravel())
                integers += [[len(rows)], _BLOCK_ROWS * rows]
    return DensityTerm(
        _evaluate_quadratic, np.concatenate(floats), np.concatenate(integers).astype(np.int64)
    )


def is_quadratic(term: DensityTerm) -> bool:
    """Return whether ``make_quadratic_term`` made ``term``."""
    return term.function is _evaluate_quadratic


def get_gradient_slots(count: int) -> Array:
    """Return the indices of the ``count`` linear coefficients among the floats."""
    return WIDTH + pad_size(count) + np.arange(count)


@compile_inline
def _make_zero_sums() -> _FourVectors:
    zero = broadcast(0.0)
    return zero, zero, zero, zero


@compile_inline
def _accumulate_block(sums: _FourVectors, block: Pointer, x: Pointer) -> _FourVectors:
    """Add ``block`` times ``x`` to one sum per row; four sums hide the latency of one."""
    return (
        fma(load(block, 0), x[0], sums[0]),
        fma(load(block, WIDTH), x[1], sums[1]),
        fma(load(block, 2 * WIDTH), x[2], sums[2]),
        fma(load(block, 3 * WIDTH), x[3], sums[3]),
    )


@compile_inline
def _sum_vectors(sums: _FourVectors) -> Vector:
    return (sums[0] + sums[1]) + (sums[2] + sums[3])


@compile_inline
def _multiply_blocks(
    offset: Pointer, block: Pointer, part: Pointer
) -> tuple[Vector, Pointer, Pointer]:
    """Return one part's blocks times ``offset``, and pointers to the next part."""
    sums = _make_zero_sums()
    for k in range(1, part[0] + 1):
        sums = _accumulate_block(sums, block, get_pointer(offset, part[k]))
        block = get_pointer(block, _BLOCK_ROWS * WIDTH)
    return _sum_vectors(sums), block, get_pointer(part, part[0] + 1)


@compile_inline
def _multiply_blocks_batch(
    offsets: Pointer, size: int, block: Pointer, part: Pointer
) -> tuple[_FourVectors, Pointer, Pointer]:
    """Do as ``_multiply_blocks`` for four offsets with a stride of ``size``."""
    a = b = c = d = _make_zero_sums()
    for k in range(1, part[0] + 1):
        x = get_pointer(offsets, part[k])
        a = _accumulate_block(a, block, x)
        b = _accumulate_block(b, block, get_pointer(x, size))
        c = _accumulate_block(c, block, get_pointer(x, 2 * size))
        d = _accumulate_block(d, block, get_pointer(x, 3 * size))
        block = get_pointer(block, _BLOCK_ROWS * WIDTH)
    return (
        (_sum_vectors(a), _sum_vectors(b), _sum_vectors(c), _sum_vectors(d)),
        block,
        get_pointer(part, part[0] + 1),
    )


@compile_inline
def set_offset(theta: Pointer, floats: Pointer, integers: Pointer, offset: Pointer) -> None:
    """Set the padded ``offset = theta[columns] - centre``."""
    count = integers[0]
    columns = get_pointer(integers, 1)
    centre = get_pointer(floats, WIDTH)
    if count and columns[count - 1] == count - 1:  # they are in order, so these are the first
        for i in range(0, pad_size(count), WIDTH):
            store(offset, i, load(theta, i) - load(centre, i))
    else:
        for i in range(pad_size(count)):
            offset[i] = theta[columns[i]] - centre[i] if i < count else 0.0


@compile_inline
def _accumulate_strip(sums: Vector, offset: Vector, diagonal: Vector, remainder: Vector) -> Vector:
    """Add a strip's value, using d @ precision @ d / 2 = d @ (diagonal / 2 + below).

    ``diagonal`` and ``below`` are those parts times d, and ``remainder`` is ``linear - below``.
    """
    return fma(offset, fma(diagonal, -0.5, remainder), sums)


@compile_inline
def evaluate_quadratic_batch(
    offsets: Pointer, floats: Pointer, integers: Pointer, out: Pointer
) -> None:
    """Evaluate at ``POINT_BATCH_SIZE`` padded offsets, bit for bit as at each one alone."""
    size = pad_size(integers[0])
    part = get_pointer(integers, 1 + integers[0])
    linear = get_pointer(floats, WIDTH + size)
    block = get_pointer(linear, size)
    a = b = c = d = broadcast(0.0)
    for i in range(0, size, WIDTH):
        diagonal, block, part = _multiply_blocks_batch(offsets, size, block, part)
        below, block, part = _multiply_blocks_batch(offsets, size, block, part)
        coefficients = load(linear, i)
        a = _accumulate_strip(a, load(offsets, i), diagonal[0], coefficients - below[0])
        b = _accumulate_strip(b, load(offsets, size + i), diagonal[1], coefficients - below[1])
        c = _accumulate_strip(c, load(offsets, 2 * size + i), diagonal[2], coefficients - below[2])
        d = _accumulate_strip(d, load(offsets, 3 * size + i), diagonal[3], coefficients - below[3])
    out[0] = floats[0] + sum_lanes(a)
    out[1] = floats[0] + sum_lanes(b)
    out[2] = floats[0] + sum_lanes(c)
    out[3] = floats[0] + sum_lanes(d)


def _evaluate_quadratic(
    theta: Pointer, gradient: Pointer, floats: Pointer, integers: Pointer
) -> float:
    count = integers[0]
    size = pad_size(count)
    columns = get_pointer(integers, 1)
    part = get_pointer(columns, count)
    linear = get_pointer(floats, WIDTH + size)
    block = get_pointer(linear, size)
    offset = allocate_stack(size)
    derivative = allocate_stack(size)  # linear - precision @ d
    set_offset(theta, floats, integers, offset)
    sums = broadcast(0.0)
    for i in range(0, size, WIDTH):
        diagonal, block, part = _multiply_blocks(offset, block, part)
        below, block, part = _multiply_blocks(offset, block, part)
        remainder = load(linear, i) - below
        sums = _accumulate_strip(sums, load(offset, i), diagonal, remainder)
        store(derivative, i, remainder - diagonal)
    if get_address(gradient):
        for i in range(0, size, WIDTH):
            above, block, part = _multiply_blocks(offset, block, part)
            store(derivative, i, load(derivative, i) - above)
        for i in range(count):
            gradient[columns[i]] += derivative[i]
    return floats[0] + sum_lanes(sums)
