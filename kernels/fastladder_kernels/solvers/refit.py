"""Refit many data vectors to the mode of one density."""

import math
from typing import NamedTuple

import numpy as np

from fastladder_kernels.density import allocate_aligned_zeros, evaluate_log_density, pad_array
from fastladder_kernels.maths.elementary import add_scaled, copy_floats, dot, multiply_vector_matrix
from fastladder_kernels.matrices.sparse_rows import SparseRows
from fastladder_kernels.runtime.compilation import compile_helper, compile_inline, compile_kernel
from fastladder_kernels.runtime.memory import (
    Array,
    Pointer,
    allocate_stack,
    as_float_pointer,
    as_integer_pointer,
    get_pointer,
)
from fastladder_kernels.runtime.simd import WIDTH, broadcast, fma, load, pad_size, store, sum_lanes
from fastladder_kernels.solvers import bfgs

_LBFGS_HISTORY_SIZE = 40  # also the iteration limit of ``_run_lbfgs``


class ScaledEntries(NamedTuple):
    """Vectors at ``offsets`` in a density's floats that equal ``base + weights * y[columns]``."""

    offsets: Array
    base: Array
    weights: Array
    columns: Array


class SummedEntries(NamedTuple):
    """Floats that equal ``base`` plus the products of y with the *strips* from ``starts``.

    A strip holds eight weights, for the data that begin at its entry of ``columns``.
    """

    slots: Array
    base: Array
    starts: Array
    columns: Array
    strips: Array


class DataLoader(NamedTuple):
    """The linear map from a data vector to a density's floats."""

    scaled: ScaledEntries
    summed: SummedEntries


class SearchSettings(NamedTuple):
    """The padded arguments of ``find_mode``, and the squared distance at which to stop."""

    covariance: Array
    bounds: Array
    tolerance: float


def pack_loader(floats: Array, slots: Array, base: Array, matrix: SparseRows) -> DataLoader:
    """Return the loader for ``floats[slots] = base + matrix @ y``; ``floats`` is padded."""
    counts = np.diff(matrix.starts)
    is_single = counts == 1
    vectors, inverse = np.unique(slots[is_single] // WIDTH, return_inverse=True)
    lanes = inverse * WIDTH + slots[is_single] % WIDTH
    size = len(vectors) * WIDTH
    # Lanes without a datum keep their values.
    current_values = pad_array(floats.reshape(-1, WIDTH)[vectors].ravel())
    scaled = ScaledEntries(
        vectors * WIDTH,
        current_values,
        allocate_aligned_zeros(size),
        np.zeros(size, dtype=np.uint32),
    )
    entries = matrix.starts[:-1][is_single]
    scaled.base[lanes] = base[is_single]
    scaled.weights[lanes] = matrix.values[entries]
    scaled.columns[lanes] = matrix.columns[entries]

    is_summed = np.repeat(~is_single, counts)
    rows = np.repeat(np.arange(np.count_nonzero(~is_single)), counts[~is_single])
    columns = matrix.columns[is_summed]
    width = pad_size(columns.max(initial=0) + 1)
    keys, inverse = np.unique(rows * width + columns - columns % WIDTH, return_inverse=True)
    strips = allocate_aligned_zeros(len(keys), WIDTH)
    strips[inverse, columns % WIDTH] = matrix.values[is_summed]
    starts = np.searchsorted(keys // width, np.arange(np.count_nonzero(~is_single) + 1))
    return DataLoader(
        scaled, SummedEntries(slots[~is_single], base[~is_single], starts, keys % width, strips)
    )


def allocate_workspace(ndim: int, data_size: int, loader: DataLoader) -> Array:
    """Allocate a padded data vector, followed by the workspace of the loader or an optimiser."""
    lbfgs_size = (2 * _LBFGS_HISTORY_SIZE + 2) * pad_size(ndim)
    sizes = bfgs.get_workspace_size(ndim), lbfgs_size, len(loader.scaled.columns)
    return allocate_aligned_zeros(pad_size(data_size) + max(sizes))


@compile_inline
def _load_data(
    loader: DataLoader, data: Array, index: int, workspace: Pointer, floats: Pointer
) -> None:
    row_count = data.shape[1]
    y, gathered = workspace, get_pointer(workspace, pad_size(row_count))
    source = get_pointer(data, index * row_count)
    vectorised_count = row_count - row_count % WIDTH
    copy_floats(source, vectorised_count, y)
    for i in range(vectorised_count, row_count):
        y[i] = source[i]

    scaled = loader.scaled
    columns = get_pointer(scaled.columns, 0)
    for i in range(len(scaled.columns)):
        gathered[i] = y[columns[i]]
    offsets, base, weights = (
        get_pointer(scaled.offsets, 0),
        get_pointer(scaled.base, 0),
        get_pointer(scaled.weights, 0),
    )
    for k in range(len(scaled.offsets)):
        i = k * WIDTH
        store(floats, offsets[k], fma(load(weights, i), load(gathered, i), load(base, i)))

    summed = loader.summed
    strip_columns, strips = get_pointer(summed.columns, 0), get_pointer(summed.strips, 0)
    for i in range(len(summed.slots)):
        first, last = summed.starts[i], summed.starts[i + 1]
        even = odd = broadcast(0.0)  # two sums hide the latency of one
        for k in range(first, last - 1, 2):
            even = fma(load(strips, k * WIDTH), load(y, strip_columns[k]), even)
            odd = fma(load(strips, (k + 1) * WIDTH), load(y, strip_columns[k + 1]), odd)
        if (last - first) % 2:
            even = fma(load(strips, (last - 1) * WIDTH), load(y, strip_columns[last - 1]), even)
        floats[summed.slots[i]] = summed.base[i] + sum_lanes(even + odd)


@compile_inline
def _is_within_bounds(theta: Pointer, bounds: Pointer, ndim: int) -> bool:
    size = pad_size(ndim)
    violation_count = 0
    for i in range(ndim):
        if not bounds[i] <= theta[i] <= bounds[size + i]:
            violation_count += 1
    return violation_count == 0


@compile_helper
def _run_lbfgs(handle: int, theta: Pointer, settings: SearchSettings, workspace: Pointer) -> float:
    """Move ``theta`` to the mode by full BFGS steps; return its value, or NaN if those fail.

    From an almost correct covariance few iterations are needed. It is then cheaper to apply the
    updates by the two-loop recursion (Nocedal 1980) than to update the matrix.
    """
    ndim = as_integer_pointer(handle)[0]
    size = pad_size(ndim)
    bounds = get_pointer(settings.bounds, 0)
    gradient, trial = workspace, get_pointer(workspace, size)
    steps = get_pointer(trial, size)  # s
    decreases = get_pointer(steps, _LBFGS_HISTORY_SIZE * size)  # of the gradient: y
    curvatures, coefficients = (
        allocate_stack(_LBFGS_HISTORY_SIZE),
        allocate_stack(_LBFGS_HISTORY_SIZE),
    )
    value = evaluate_log_density(handle, theta, gradient)
    if not math.isfinite(value):
        return math.nan
    for count in range(_LBFGS_HISTORY_SIZE):
        step, decrease = get_pointer(steps, count * size), get_pointer(decreases, count * size)
        copy_floats(gradient, size, trial)
        for k in range(count - 1, -1, -1):
            coefficients[k] = dot(get_pointer(steps, k * size), trial, size) / curvatures[k]
            add_scaled(trial, -coefficients[k], get_pointer(decreases, k * size), size, trial)
        multiply_vector_matrix(trial, get_pointer(settings.covariance, 0), ndim, size, step)
        for k in range(count):
            coefficient = (
                coefficients[k] - dot(get_pointer(decreases, k * size), step, size) / curvatures[k]
            )
            add_scaled(step, coefficient, get_pointer(steps, k * size), size, step)

        decrement = dot(gradient, step, size)
        add_scaled(theta, 1.0, step, size, trial)
        if not _is_within_bounds(trial, bounds, ndim):
            break
        if decrement < settings.tolerance:  # so short a step needs no check
            copy_floats(trial, size, theta)
            return value + decrement / 2
        copy_floats(gradient, size, decrease)
        trial_value = evaluate_log_density(handle, trial, gradient)
        add_scaled(decrease, -1.0, gradient, size, decrease)
        curvatures[count] = dot(step, decrease, size)
        if not (trial_value > value and curvatures[count] > 0.0):
            break
        copy_floats(trial, size, theta)
        value = trial_value
    return math.nan


@compile_helper
def _find_mode_value(
    handle: int, theta: Pointer, settings: SearchSettings, workspace: Pointer
) -> float:
    """Move ``theta`` to the mode; return the log-density there, or NaN on failure."""
    covariance, bounds = get_pointer(settings.covariance, 0), get_pointer(settings.bounds, 0)
    value = _run_lbfgs(handle, theta, settings, workspace)
    if math.isfinite(value) and not bfgs.escape_plateaus(handle, theta, value, covariance, bounds):
        return value
    if bfgs.find_mode(handle, theta, covariance, bounds, workspace):
        return evaluate_log_density(handle, theta, as_float_pointer(0))
    return math.nan


@compile_kernel
def refit_batch(
    handle: int,
    floats: Array,
    loader: DataLoader,
    settings: SearchSettings,
    workspace: Array,
    data: Array,
    points: Array,
    log_densities: Array,
) -> None:
    """Move each of ``points``, shape (data, starts, padded), to a mode of its data's density.

    ``log_densities`` receives the values there plus ``floats[-1]``, or NaN where no mode is found.
    The density's ``floats`` are overwritten.
    """
    _, start_count, size = points.shape
    optimiser_workspace = get_pointer(workspace, pad_size(data.shape[1]))
    for k in range(len(data)):
        _load_data(loader, data, k, get_pointer(workspace, 0), get_pointer(floats, 0))
        for j in range(start_count):
            theta = get_pointer(points, (k * start_count + j) * size)
            log_densities[k, j] = (
                _find_mode_value(handle, theta, settings, optimiser_workspace) + floats[-1]
            )


@compile_kernel
def compute_gradients(
    handle: int,
    floats: Array,
    loader: DataLoader,
    workspace: Array,
    data: Array,
    points: Array,
    out: Array,
) -> None:
    """Fill ``out[k]`` with the gradient for ``data[k]`` at ``points[k]``; both are padded."""
    size = points.shape[1]
    for k in range(len(data)):
        _load_data(loader, data, k, get_pointer(workspace, 0), get_pointer(floats, 0))
        evaluate_log_density(handle, get_pointer(points, k * size), get_pointer(out, k * size))
