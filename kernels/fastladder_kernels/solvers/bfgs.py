"""The mode of a density within bounds: active-set BFGS, started from a known covariance."""

import math

from fastladder_kernels.density import allocate_aligned_zeros, evaluate_log_density
from fastladder_kernels.maths.elementary import add_scaled, copy_floats, dot, multiply_vector_matrix
from fastladder_kernels.runtime.compilation import compile_helper, compile_inline, compile_kernel
from fastladder_kernels.runtime.memory import (
    Array,
    Pointer,
    as_float_pointer,
    as_integer_pointer,
    get_pointer,
)
from fastladder_kernels.runtime.simd import WIDTH, fma, load, pad_size, store

_MAX_ITERATIONS = 5000
_RESTART_INTERVAL = 250  # iterations
TOLERANCE = 1e-8  # on the squared distance to the mode, in standard deviations
# The same with weakly constrained parameters, whose errors may far exceed the initial estimate.
REFINED_TOLERANCE = 1e-12
_MAX_REFINEMENT_ITERATIONS = 40  # between the two tolerances
_ARMIJO_FRACTION = 1e-4  # of the predicted increase, which a step must achieve
_WEAK_CONSTRAINT_RANGE_SD = 20.0  # a narrower prior range may be a parameter's only constraint


def get_workspace_size(ndim: int) -> int:
    """Return the number of floats in the workspace of ``find_mode``."""
    size = pad_size(ndim)
    return 2 * size * size + 5 * size


def allocate_workspace(ndim: int) -> Array:
    """Allocate the workspace of ``find_mode``."""
    return allocate_aligned_zeros(get_workspace_size(ndim))


@compile_inline
def _is_blocked_by_bound(theta: float, move: float, lower: float, upper: float) -> bool:
    return (move > 0.0 and theta >= upper) or (move < 0.0 and theta <= lower)


@compile_helper
def _compute_search_direction(
    theta: Pointer, gradient: Pointer, covariance: Pointer, bounds: Pointer, ndim: int, out: Pointer
) -> None:
    """Write the quasi-Newton step to ``out``, with the parameters at active bounds fixed."""
    size = pad_size(ndim)
    lower, upper = bounds, get_pointer(bounds, size)
    conditional = get_pointer(covariance, size * size)  # given the fixed parameters
    multiply_vector_matrix(gradient, covariance, ndim, size, out)
    for active_count in range(ndim):
        matrix = conditional if active_count else covariance
        active = -1
        for i in range(ndim):
            is_free = matrix[i * size + i] > 0.0
            if is_free and _is_blocked_by_bound(theta[i], gradient[i], lower[i], upper[i]):
                active = i
                break
            if _is_blocked_by_bound(theta[i], out[i], lower[i], upper[i]):
                active = i
        if active < 0:
            return
        if active_count == 0:
            copy_floats(covariance, size * size, conditional)
        pivot = get_pointer(conditional, active * size)
        add_scaled(out, -out[active] / pivot[active], pivot, size, out)
        out[active] = 0.0
        for i in range(ndim):  # condition the covariance on this parameter
            if i != active:
                row = get_pointer(conditional, i * size)
                add_scaled(row, -row[active] / pivot[active], pivot, size, row)
                row[active] = 0.0
        pivot[active] = 0.0


@compile_inline
def _is_weakly_constrained(i: int, initial_covariance: Pointer, bounds: Pointer, size: int) -> bool:
    return (bounds[size + i] - bounds[i]) ** 2 < _WEAK_CONSTRAINT_RANGE_SD**2 * initial_covariance[
        i * size + i
    ]


@compile_helper
def escape_plateaus(
    handle: int, theta: Pointer, value: float, initial_covariance: Pointer, bounds: Pointer
) -> bool:
    """Move weakly constrained parameters by standard deviations while that raises ``value``.

    Where a density is flat, as in the logarithm of a small scatter, its gradient vanishes far from
    the mode. Return whether ``theta`` moved.
    """
    ndim = as_integer_pointer(handle)[0]
    size = pad_size(ndim)
    moved = False
    for i in range(ndim):
        if not _is_weakly_constrained(i, initial_covariance, bounds, size):
            continue
        lower, upper = bounds[i], bounds[size + i]
        sd = math.sqrt(initial_covariance[i * size + i])
        for step in (sd, -sd):
            while True:
                previous = theta[i]
                theta[i] = min(max(previous + step, lower), upper)
                if theta[i] == previous:
                    break
                trial_value = evaluate_log_density(handle, theta, as_float_pointer(0))
                if trial_value < value + TOLERANCE + 1e-12 * abs(value):
                    theta[i] = previous
                    break
                value = trial_value
                moved = True
    return moved


@compile_helper
def find_mode(
    handle: int, theta: Pointer, initial_covariance: Pointer, bounds: Pointer, workspace: Pointer
) -> bool:
    """Move ``theta`` to the mode; return False on failure.

    ``initial_covariance`` is padded, and ``bounds`` holds the padded lower, then upper, limits.
    """
    ndim = as_integer_pointer(handle)[0]
    size = pad_size(ndim)
    lower, upper = bounds, get_pointer(bounds, size)
    covariance = workspace
    gradient = get_pointer(covariance, 2 * size * size)
    step = get_pointer(gradient, size)
    trial = get_pointer(step, size)
    trial_gradient = get_pointer(trial, size)
    decrease = get_pointer(trial_gradient, size)
    value = evaluate_log_density(handle, theta, gradient)
    if not math.isfinite(value):
        return False
    refinements_left = 0
    for i in range(ndim):
        if _is_weakly_constrained(i, initial_covariance, bounds, size):
            refinements_left = _MAX_REFINEMENT_ITERATIONS

    for iteration in range(_MAX_ITERATIONS):
        if iteration % _RESTART_INTERVAL == 0:  # updates in flat regions can make it near-singular
            copy_floats(initial_covariance, size * size, covariance)
        _compute_search_direction(theta, gradient, covariance, bounds, ndim, step)
        decrement = dot(gradient, step, size)
        if REFINED_TOLERANCE < decrement < TOLERANCE and refinements_left > 0:
            refinements_left -= 1
        elif decrement < TOLERANCE:
            if escape_plateaus(handle, theta, value, initial_covariance, bounds):
                value = evaluate_log_density(handle, theta, gradient)
                copy_floats(initial_covariance, size * size, covariance)
                continue
            # So short a step needs no check, and gains another digit.
            for i in range(ndim):
                theta[i] = min(max(theta[i] + step[i], lower[i]), upper[i])
            return True
        length = 1.0
        for i in range(ndim):  # stop just beyond the first bound, so that clipping reaches it
            if step[i] != 0.0:
                distance_to_bound = (upper[i] if step[i] > 0.0 else lower[i]) - theta[i]
                length = min(length, distance_to_bound / step[i] * (1.0 + 1e-12))
        while True:  # a backtracking line search
            add_scaled(theta, length, step, size, trial)
            for i in range(ndim):
                trial[i] = min(max(trial[i], lower[i]), upper[i])
            trial_value = evaluate_log_density(handle, trial, trial_gradient)
            rounding = 1e-12 * (1.0 + abs(value))
            if trial_value >= value + _ARMIJO_FRACTION * length * decrement - rounding:
                break
            length *= 0.4
            if length < 1e-14:
                return decrement < TOLERANCE

        add_scaled(trial, -1.0, theta, size, step)
        add_scaled(gradient, -1.0, trial_gradient, size, decrease)
        copy_floats(trial, size, theta)
        copy_floats(trial_gradient, size, gradient)
        value = trial_value
        _update_covariance(covariance, step, decrease, ndim, trial)
    return False


@compile_helper
def _update_covariance(covariance: Pointer, s: Pointer, y: Pointer, ndim: int, u: Pointer) -> None:
    """Apply the BFGS update to C for a step s, over which the gradient decreased by y.

    C -= (s u^T + u s^T) / (s y), where the workspace u = C y - (1 + y C y / (s y)) s / 2.
    """
    size = pad_size(ndim)
    curvature = dot(s, y, size)
    if curvature <= 0.0:  # a convex region of a heavy tail has no information on the mode
        return
    multiply_vector_matrix(y, covariance, ndim, size, u)
    add_scaled(u, -0.5 * (1.0 + dot(y, u, size) / curvature), s, size, u)
    for i in range(ndim):
        row = get_pointer(covariance, i * size)
        u_coefficient = -s[i] / curvature
        s_coefficient = -u[i] / curvature
        for j in range(0, size, WIDTH):
            store(
                row, j, fma(load(u, j), u_coefficient, fma(load(s, j), s_coefficient, load(row, j)))
            )


@compile_kernel
def maximise_density(
    handle: int, theta: Array, covariance: Array, bounds: Array, workspace: Array
) -> bool:
    """Call ``find_mode`` on padded arrays."""
    return find_mode(
        handle,
        get_pointer(theta, 0),
        get_pointer(covariance, 0),
        get_pointer(bounds, 0),
        get_pointer(workspace, 0),
    )
