"""The metric of a Hamiltonian sampler: a dense covariance, or the sparse factors of its inverse.

The floats begin with the padded lower and upper bounds. A dense metric, C = L L^T, continues with
three padded square matrices. A sparse one, C^-1 = U D U^T with U unit lower triangular in some
order of the parameters, continues with D, padded, and the entries below U's diagonal.
"""

import math
from typing import NamedTuple

import numpy as np

from fastladder_kernels.density import pad_array
from fastladder_kernels.maths.elementary import copy_floats, multiply_vector_matrix
from fastladder_kernels.runtime.compilation import compile_helper, compile_inline
from fastladder_kernels.runtime.memory import Array, Pointer, get_pointer

_COVARIANCE, _SQRT_TRANSPOSED, _INVERSE_SQRT = range(3)


class Metric(NamedTuple):
    """A packed metric.

    ``pattern`` is [0] if dense, else [ndim, the order, the columns' starts, the entries' rows].
    If ``is_matched``, the integrator is exact for the metric's own normal distribution.
    """

    floats: Array
    pattern: Array
    is_matched: bool


def pack_metric(
    covariance_sqrt: Array, inverse_sqrt: Array, bounds: Array, matched: bool = False
) -> Metric:
    """Return the dense metric of covariance ``covariance_sqrt @ covariance_sqrt.T``.

    ``bounds`` has shape (ndim, 2).
    """
    parts = (*bounds.T, covariance_sqrt @ covariance_sqrt.T, covariance_sqrt.T, inverse_sqrt)
    floats = np.concatenate([pad_array(part).ravel() for part in parts])
    return Metric(pad_array(floats), np.zeros(1, np.int64), matched)


def pack_sparse_metric(factor: Array, order: Array, bounds: Array) -> Metric:
    """Return the matched metric whose precision in ``order`` is ``factor @ factor.T``."""
    ndim = len(order)
    columns, rows = np.nonzero(np.tril(factor, -1).T)
    diagonal = factor.diagonal()
    parts = (*bounds.T, diagonal**2, factor[rows, columns] / diagonal[columns])
    starts = np.searchsorted(columns, np.arange(ndim + 1))
    pattern = np.r_[ndim, order, starts, order[rows]].astype(np.int64)
    return Metric(pad_array(np.concatenate([pad_array(part) for part in parts])), pattern, True)


@compile_inline
def _get_matrix(floats: Pointer, matrix_index: int, size: int) -> Pointer:
    return get_pointer(floats, (2 + matrix_index * size) * size)


@compile_inline
def _get_sparse_factors(floats: Pointer, pattern: Pointer, size: int) -> tuple[Pointer, ...]:
    """Return the order, each column's start, each entry's row, D, and the entries."""
    order = get_pointer(pattern, 1)
    starts = get_pointer(order, pattern[0])
    return (
        order,
        starts,
        get_pointer(starts, pattern[0] + 1),
        get_pointer(floats, 2 * size),
        get_pointer(floats, 3 * size),
    )


@compile_helper
def _solve_sparse(floats: Pointer, pattern: Pointer, size: int, vector: Pointer) -> None:
    """Multiply ``vector`` by a sparse metric's covariance, by forward and back substitution."""
    order, starts, rows, diagonal, entries = _get_sparse_factors(floats, pattern, size)
    for column in range(pattern[0]):
        value = vector[order[column]]
        for k in range(starts[column], starts[column + 1]):
            vector[rows[k]] -= entries[k] * value
        vector[order[column]] = value / diagonal[column]
    for column in range(pattern[0] - 1, -1, -1):
        value = vector[order[column]]
        for k in range(starts[column], starts[column + 1]):
            value -= entries[k] * vector[rows[k]]
        vector[order[column]] = value


@compile_helper
def multiply_by_covariance(
    floats: Pointer, pattern: Pointer, ndim: int, size: int, vector: Pointer, out: Pointer
) -> None:
    """Write the metric's covariance times ``vector`` to ``out``."""
    if pattern[0]:
        copy_floats(vector, size, out)
        _solve_sparse(floats, pattern, size, out)
    else:
        multiply_vector_matrix(vector, _get_matrix(floats, _COVARIANCE, size), ndim, size, out)


@compile_helper
def copy_covariance_row(
    floats: Pointer, pattern: Pointer, size: int, row: int, out: Pointer
) -> None:
    """Write one row of the metric's covariance to ``out``."""
    if pattern[0]:
        for i in range(size):
            out[i] = 0.0
        out[row] = 1.0
        _solve_sparse(floats, pattern, size, out)
    else:
        copy_floats(get_pointer(_get_matrix(floats, _COVARIANCE, size), row * size), size, out)


@compile_helper
def draw_momentum(
    floats: Pointer, pattern: Pointer, ndim: int, size: int, normals: Pointer, momentum: Pointer
) -> None:
    """Turn standard ``normals`` into a momentum, and the velocity that follows it in memory."""
    velocity = get_pointer(momentum, size)
    if not pattern[0]:
        multiply_vector_matrix(
            normals, _get_matrix(floats, _INVERSE_SQRT, size), ndim, size, momentum
        )
        multiply_vector_matrix(
            normals, _get_matrix(floats, _SQRT_TRANSPOSED, size), ndim, size, velocity
        )
        return
    order, starts, rows, diagonal, entries = _get_sparse_factors(floats, pattern, size)
    for i in range(size):
        momentum[i] = 0.0
    for column in range(ndim):  # U sqrt(D) z
        value = normals[column] * math.sqrt(diagonal[column])
        momentum[order[column]] += value
        for k in range(starts[column], starts[column + 1]):
            momentum[rows[k]] += entries[k] * value
    multiply_by_covariance(floats, pattern, ndim, size, momentum, velocity)
