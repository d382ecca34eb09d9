"""Terms that wrap an inner density, to change its coordinates, its sign or its floor."""

import math
from collections.abc import Callable

import numpy as np

from fastladder_kernels.density import Density, DensityTerm, evaluate_log_density, pad_array
from fastladder_kernels.maths.elementary import add_scaled, copy_floats, multiply_vector_matrix
from fastladder_kernels.runtime.compilation import compile_inline
from fastladder_kernels.runtime.memory import (
    Array,
    Pointer,
    allocate_stack,
    as_float_pointer,
    as_integer_pointer,
    get_address,
    get_pointer,
)
from fastladder_kernels.runtime.simd import pad_size

LOG_DENSITY_FLOOR = -1e100
_MAX_LOGISTIC_ARGUMENT = 37.0  # beyond this margin the logistic function rounds to 1


def make_gather_term(inner: Density, sources: Array, constants: Array = None) -> DensityTerm:
    """Return ``inner`` at ``p[i] = theta[sources[i]]``, or ``constants[i]`` for a source of -1."""
    constants = np.zeros(len(sources)) if constants is None else constants
    return DensityTerm(
        _evaluate_gather, pad_array(constants), np.r_[0, sources].astype(np.int64), inner
    )


def _evaluate_gather(
    theta: Pointer, gradient: Pointer, constants: Pointer, integers: Pointer
) -> float:
    inner = integers[0]
    sources = get_pointer(integers, 1)
    ndim = as_integer_pointer(inner)[0]
    point = allocate_stack(pad_size(ndim))
    for i in range(pad_size(ndim)):
        point[i] = theta[sources[i]] if i < ndim and sources[i] >= 0 else constants[i]
    if not get_address(gradient):
        return evaluate_log_density(inner, point, as_float_pointer(0))
    inner_gradient = allocate_stack(pad_size(ndim))
    value = evaluate_log_density(inner, point, inner_gradient)
    for i in range(ndim):
        if sources[i] >= 0:
            gradient[sources[i]] += inner_gradient[i]
    return value


def make_negation_term(inner: Density) -> DensityTerm:
    """Return minus ``inner``, which removes the rows of ``inner`` from a sum that has them."""
    return DensityTerm(_evaluate_negation, np.zeros(1), np.zeros(1, dtype=np.int64), inner)


def _evaluate_negation(theta: Pointer, gradient: Pointer, _: Pointer, integers: Pointer) -> float:
    inner = integers[0]
    if not get_address(gradient):
        return -evaluate_log_density(inner, theta, as_float_pointer(0))
    ndim = as_integer_pointer(inner)[0]
    inner_gradient = allocate_stack(pad_size(ndim))
    value = evaluate_log_density(inner, theta, inner_gradient)
    for i in range(ndim):
        gradient[i] -= inner_gradient[i]
    return -value


def make_hierarchy_term(inner: Density, host_count: int) -> DensityTerm:
    """Return ``inner`` with its last ``host_count`` parameters set to ``mean + tau * deviation``.

    Theta holds the deviations at those indices, followed by the population's mean and tau.
    """
    return DensityTerm(
        _evaluate_hierarchy, np.zeros(1), np.array([0, host_count], dtype=np.int64), inner
    )


def _evaluate_hierarchy(theta: Pointer, gradient: Pointer, _: Pointer, integers: Pointer) -> float:
    inner = integers[0]
    ndim = as_integer_pointer(inner)[0]
    first = ndim - integers[1]
    mean, tau = theta[ndim], theta[ndim + 1]
    point = allocate_stack(pad_size(ndim))
    for i in range(pad_size(ndim)):
        point[i] = theta[i] if i < first else mean + tau * theta[i] if i < ndim else 0.0
    if not get_address(gradient):
        return evaluate_log_density(inner, point, as_float_pointer(0))
    inner_gradient = allocate_stack(pad_size(ndim))
    value = evaluate_log_density(inner, point, inner_gradient)
    for i in range(first):
        gradient[i] += inner_gradient[i]
    for i in range(first, ndim):
        gradient[i] += tau * inner_gradient[i]
        gradient[ndim] += inner_gradient[i]
        gradient[ndim + 1] += theta[i] * inner_gradient[i]
    return value


def make_reparameterisation_term(
    inner: Density,
    origin: Array,
    softplus_indices: Array,
    scales: Array,
    quadratic_terms: Array,
    coefficients: Array,
) -> DensityTerm:
    """Return ``inner`` as a density of a sampler's coordinates u, with the Jacobian.

    A parameter in ``softplus_indices`` is ``scale ln(1 + exp(u / scale))``, positive for any u.
    Then each row (i, j, k) of ``quadratic_terms`` adds ``coefficient (theta_j - origin_j)
    (theta_k - origin_k)`` to theta_i, on which no earlier row depends. That preserves volume.
    """
    integers = np.r_[
        0, len(softplus_indices), len(quadratic_terms), softplus_indices, quadratic_terms.ravel()
    ].astype(np.int64)
    return DensityTerm(
        _evaluate_reparameterisation, np.r_[origin, scales, coefficients], integers, inner
    )


def _evaluate_reparameterisation(
    u: Pointer, gradient: Pointer, origin: Pointer, integers: Pointer
) -> float:
    ndim = as_integer_pointer(integers[0])[0]
    size = pad_size(ndim)
    softplus_indices = get_pointer(integers, 3)
    quadratic_terms = get_pointer(softplus_indices, integers[1])
    scales = get_pointer(origin, ndim)
    coefficients = get_pointer(scales, integers[1])
    theta = allocate_stack(size)
    copy_floats(u, size, theta)
    log_jacobian = 0.0
    for n in range(integers[1]):
        x = u[softplus_indices[n]] / scales[n]
        softplus = max(x, 0.0) + math.log1p(math.exp(-abs(x)))
        theta[softplus_indices[n]] = scales[n] * softplus
        log_jacobian += x - softplus
    for n in range(integers[2]):
        target, j, k = (
            quadratic_terms[3 * n],
            quadratic_terms[3 * n + 1],
            quadratic_terms[3 * n + 2],
        )
        theta[target] += coefficients[n] * (theta[j] - origin[j]) * (theta[k] - origin[k])
    if not get_address(gradient):
        return evaluate_log_density(integers[0], theta, gradient) + log_jacobian

    inner_gradient = allocate_stack(size)
    value = evaluate_log_density(integers[0], theta, inner_gradient)
    for n in range(integers[2] - 1, -1, -1):
        target, j, k = (
            quadratic_terms[3 * n],
            quadratic_terms[3 * n + 1],
            quadratic_terms[3 * n + 2],
        )
        weight = coefficients[n] * inner_gradient[target]
        inner_gradient[j] += weight * (theta[k] - origin[k])
        inner_gradient[k] += weight * (theta[j] - origin[j])
    for n in range(integers[1]):
        i = softplus_indices[n]
        derivative = -math.expm1(-theta[i] / scales[n])
        inner_gradient[i] = inner_gradient[i] * derivative + (1.0 - derivative) / scales[n]
    add_scaled(gradient, 1.0, inner_gradient, size, gradient)
    return value + log_jacobian


def _make_wrapper_term(
    function: Callable[..., float], inner: Density, *parts: Array
) -> DensityTerm:
    floats = np.concatenate([pad_array(part).ravel() for part in parts])
    return DensityTerm(function, floats, np.zeros(1, dtype=np.int64), inner)


def make_floored_term(inner: Density, centre: Array, scale: Array) -> DensityTerm:
    """Return ``inner`` with -inf replaced by a floor that rises towards ``centre``. No gradient."""
    return _make_wrapper_term(_evaluate_floored, inner, centre, scale)


def _evaluate_floored(theta: Pointer, _: Pointer, floats: Pointer, integers: Pointer) -> float:
    value = evaluate_log_density(integers[0], theta, as_float_pointer(0))
    if value > LOG_DENSITY_FLOOR:
        return value
    ndim = as_integer_pointer(integers[0])[0]
    centre = floats
    scale = get_pointer(centre, pad_size(ndim))
    distance = 1.0
    for i in range(ndim):
        distance += abs(theta[i] - centre[i]) / scale[i]
    return LOG_DENSITY_FLOOR * min(distance, 1e50)  # its square stays finite


def make_unconstrained_term(
    inner: Density, centre: Array, cholesky_factor: Array, bounds: Array, scales: Array
) -> DensityTerm:
    """Return ``inner`` as a density of unbounded z, with the Jacobian.

    With ``u = centre + cholesky_factor @ z``, and the margins ``a = (u - lower) / scales`` and
    ``b = (upper - u) / scales``, theta is ``u + scales (softplus(-a) - softplus(-b))``. Its
    derivative is ``range_factor logistic(a) logistic(b)``, so the gradient in u is that times the
    gradient in theta, plus the ln Jacobian's, ``(logistic(b) - logistic(a)) / scales``.
    """
    range_factor = -np.expm1((bounds[:, 0] - bounds[:, 1]) / scales)
    constant = np.log(cholesky_factor.diagonal() * range_factor).sum(keepdims=True)
    vectors = centre, *bounds.T, scales, range_factor
    return _make_wrapper_term(
        _evaluate_unconstrained, inner, *vectors, cholesky_factor.T, cholesky_factor, constant
    )


@compile_inline
def _compute_logistic(margin: float) -> tuple[float, float]:
    """Return the logistic function of ``margin``, and ``exp(-|margin|)``."""
    exponential = math.exp(-abs(margin)) if margin < _MAX_LOGISTIC_ARGUMENT else 0.0
    return (1.0 if margin > 0.0 else exponential) / (1.0 + exponential), exponential


def _evaluate_unconstrained(
    z: Pointer, gradient: Pointer, floats: Pointer, integers: Pointer
) -> float:
    inner = integers[0]
    ndim = as_integer_pointer(inner)[0]
    size = pad_size(ndim)
    centre = floats
    lower = get_pointer(centre, size)
    upper = get_pointer(lower, size)
    scales = get_pointer(upper, size)
    range_factor = get_pointer(scales, size)
    transposed = get_pointer(range_factor, size)
    cholesky_factor = get_pointer(transposed, size * size)
    constant = cholesky_factor[size * size]

    theta = allocate_stack(size)
    multiply_vector_matrix(z, transposed, ndim, size, theta)
    add_scaled(centre, 1.0, theta, size, theta)

    jacobian = allocate_stack(size)  # d theta / du
    log_jacobian_gradient = allocate_stack(size)
    value = constant
    product = 1.0
    for i in range(ndim):
        u = theta[i]
        inverse_scale = 1.0 / scales[i]
        a = (u - lower[i]) * inverse_scale
        b = (upper[i] - u) * inverse_scale
        jacobian[i] = 1.0
        log_jacobian_gradient[i] = 0.0
        if a < _MAX_LOGISTIC_ARGUMENT or b < _MAX_LOGISTIC_ARGUMENT:
            logistic_a, exp_a = _compute_logistic(a)
            logistic_b, exp_b = _compute_logistic(b)
            shift = scales[i] * math.log1p((exp_a - exp_b) / (1.0 + exp_b))
            theta[i] = min(max(u, lower[i]), upper[i]) + shift
            jacobian[i] = range_factor[i] * logistic_a * logistic_b
            log_jacobian_gradient[i] = (logistic_b - logistic_a) * inverse_scale
            value += min(a, 0.0) + min(b, 0.0)
            product *= (1.0 + exp_a) * (1.0 + exp_b)  # one log serves many of these
            if product > 1e300:
                value -= math.log(product)
                product = 1.0
    value -= math.log(product)
    if not get_address(gradient):
        return value + evaluate_log_density(inner, theta, as_float_pointer(0))

    inner_gradient = allocate_stack(size)
    value += evaluate_log_density(inner, theta, inner_gradient)
    for i in range(ndim):
        inner_gradient[i] = inner_gradient[i] * jacobian[i] + log_jacobian_gradient[i]
    multiply_vector_matrix(inner_gradient, cholesky_factor, ndim, size, theta)
    add_scaled(gradient, 1.0, theta, size, gradient)
    return value
