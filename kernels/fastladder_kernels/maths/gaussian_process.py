"""Covariance functions of one coordinate, their derivatives and their low-rank factors.

A covariance function is a table with a row per summand: its shape, amplitude, length and alpha.
"""

import math

from fastladder_kernels.maths.elementary import add_scaled
from fastladder_kernels.runtime.compilation import compile_helper, compile_inline, compile_kernel
from fastladder_kernels.runtime.memory import Array, Pointer, get_pointer

CONSTANT, SQUARED_EXPONENTIAL, MATERN_32, MATERN_92, RATIONAL_QUADRATIC, CUBIC = range(6)
_RANK_RTOL = 1e-13  # of the largest variance


@compile_inline
def _evaluate_summand(row: Pointer, left: float, right: float) -> tuple[float, float, float]:
    """Return the value at unit amplitude, and its derivatives by ln length and ln alpha."""
    shape, length, alpha = row[0], row[2], row[3]
    x = abs(left - right) / length
    if shape == SQUARED_EXPONENTIAL:
        value = math.exp(-0.5 * x * x)
        return value, x * x * value, 0.0
    if shape == MATERN_32:
        s = math.sqrt(3.0) * x
        decay = math.exp(-s)
        return (1 + s) * decay, s * s * decay, 0.0
    if shape == MATERN_92:
        s = 3 * x
        decay = math.exp(-s)
        value = (1 + s * (1 + s * (3 / 7 + s * (2 / 21 + s / 105)))) * decay
        return value, s * s * (15 + s * (15 + s * (6 + s))) / 105 * decay, 0.0
    if shape == RATIONAL_QUADRATIC:
        u = 0.5 * x * x / alpha
        logarithm = math.log1p(u)
        fraction = u / (1 + u)
        value = math.exp(-alpha * logarithm)
        return value, 2 * alpha * fraction * value, alpha * (fraction - logarithm) * value
    if shape == CUBIC:
        base = left * right + length * length
        return base * base * base, 6 * length * length * base * base, 0.0
    return 1.0, 0.0, 0.0


@compile_helper
def _evaluate_covariance(table: Array, left: float, right: float) -> float:
    value = 0.0
    for k in range(len(table)):
        value += (
            table[k, 1] * table[k, 1] * _evaluate_summand(get_pointer(table, 4 * k), left, right)[0]
        )
    return value


@compile_kernel
def fill_covariance(table: Array, left: Array, right: Array, out: Array) -> None:
    """Set ``out[i, j]`` to the covariance of ``left[i]`` and ``right[j]``."""
    for i in range(len(left)):
        for j in range(len(right)):
            out[i, j] = _evaluate_covariance(table, left[i], right[j])


@compile_kernel
def fill_gradients(table: Array, left: float, right: Array, out: Array) -> None:
    """Set ``out[k, p, j]`` to the derivative by the logarithm of summand k's parameter p."""
    for k in range(len(table)):
        variance = table[k, 1] * table[k, 1]
        for j in range(len(right)):
            value, by_length, by_alpha = _evaluate_summand(
                get_pointer(table, 4 * k), left, right[j]
            )
            out[k, 0, j] = 2 * variance * value
            out[k, 1, j] = variance * by_length
            out[k, 2, j] = variance * by_alpha


@compile_kernel
def fill_features(table: Array, points: Array, residual_variances: Array, out: Array) -> int:
    """Fill rows of ``out`` by pivoted Cholesky until ``out.T @ out`` is the covariance.

    The rows are zero-padded to a multiple of ``WIDTH``. Return the rank, or -1 if ``out`` has too
    few rows to reach ``_RANK_RTOL``.
    """
    size = out.shape[1]
    max_variance = 0.0
    for i in range(len(points)):
        residual_variances[i] = _evaluate_covariance(table, points[i], points[i])
        max_variance = max(max_variance, residual_variances[i])
    for rank in range(len(out) + 1):
        pivot = 0
        for i in range(len(points)):
            if residual_variances[i] > residual_variances[pivot]:
                pivot = i
        if residual_variances[pivot] <= _RANK_RTOL * max_variance:
            return rank
        if rank == len(out):
            break
        row = get_pointer(out, rank * size)
        scale = 1 / math.sqrt(residual_variances[pivot])
        for i in range(len(points)):
            row[i] = _evaluate_covariance(table, points[i], points[pivot])
        for previous in range(rank):
            add_scaled(row, -out[previous, pivot], get_pointer(out, previous * size), size, row)
        for i in range(len(points)):
            row[i] *= scale
            residual_variances[i] -= row[i] * row[i]
        residual_variances[pivot] = 0.0
    return -1
