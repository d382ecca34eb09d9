"""Terms for independent priors: bounded normals and power laws, Cauchy, and a normal on H0."""

import math

import numpy as np

from fastladder_kernels.density import Density, DensityTerm, evaluate_log_density, pad_array
from fastladder_kernels.runtime.memory import Array, Pointer, get_address, get_pointer
from fastladder_kernels.runtime.simd import (
    WIDTH,
    broadcast,
    fma,
    load,
    pad_size,
    select_less,
    store,
    sum_lanes,
)

_LOG_PER_MAGNITUDE = math.log(10) / 5


def make_prior_term(
    constant: float, bounds: Array, mean: Array, precision: Array, slope: Array, powers: Array
) -> DensityTerm:
    """Return ``constant + sum(slope d - precision d^2 / 2 + powers ln theta)``, within bounds.

    Here ``d = theta - mean``, and ``bounds`` has shape (ndim, 2). Empty ``powers`` are zeros.
    """
    power_indices = np.flatnonzero(powers)
    parts = (np.array([constant]), *bounds.T, mean, precision, slope, powers[power_indices])
    integers = np.r_[len(mean), len(power_indices), power_indices].astype(np.int64)
    return DensityTerm(
        _evaluate_prior, np.concatenate([pad_array(part) for part in parts]), integers
    )


def _evaluate_prior(theta: Pointer, gradient: Pointer, floats: Pointer, integers: Pointer) -> float:
    size = pad_size(integers[0])
    sums = broadcast(0.0)
    for i in range(0, size, WIDTH):
        column = get_pointer(floats, WIDTH + i)
        x = load(theta, i)
        lower, upper = load(column, 0), load(column, size)
        offset = x - load(column, 2 * size)
        weighted_offset = offset * load(column, 3 * size)
        slope = load(column, 4 * size)
        sums = fma(offset, fma(weighted_offset, -0.5, slope), sums)
        sums = select_less(x, lower, -math.inf, sums)
        sums = select_less(upper, x, -math.inf, sums)
        if get_address(gradient):
            store(gradient, i, load(gradient, i) + (slope - weighted_offset))
    value = floats[0] + sum_lanes(sums)
    powers, power_indices = get_pointer(floats, WIDTH + 5 * size), get_pointer(integers, 2)
    for k in range(integers[1]):
        value += powers[k] * math.log(theta[power_indices[k]])
        if get_address(gradient):
            gradient[power_indices[k]] += powers[k] / theta[power_indices[k]]
    return value


def make_cauchy_term(inner: Density, indices: Array, shapes: Array) -> DensityTerm:
    """Return ``inner`` times 1 / (1 + x^2) at ``indices``; ``shapes`` has rows (centre, scale).

    Evaluating ``inner`` resets the gradient, so this must be the first term of its density.
    """
    integers = np.r_[0, len(indices), indices].astype(np.int64)
    return DensityTerm(_evaluate_cauchy, np.r_[np.ravel(shapes), 0.0], integers, inner)


def _evaluate_cauchy(
    theta: Pointer, gradient: Pointer, floats: Pointer, integers: Pointer
) -> float:
    value = evaluate_log_density(integers[0], theta, gradient)
    product = 1.0
    for k in range(integers[1]):
        index = integers[2 + k]
        centre, scale = floats[2 * k], floats[2 * k + 1]
        x = (theta[index] - centre) / scale
        product *= 1.0 + x * x
        if get_address(gradient):
            gradient[index] -= 2.0 * x / (scale * (1.0 + x * x))
    return value - math.log(product)


def make_normal_h0_term(index: int, mean: float, sd: float) -> DensityTerm:
    """Return ``-((H0 - mean) / sd)^2 / 2 + ln(dH0 / dh)``; h = 5 log10 H0 is at ``index``."""
    return DensityTerm(
        _evaluate_normal_h0, np.array([mean, sd], dtype=float), np.array([index], dtype=np.int64)
    )


def _evaluate_normal_h0(
    theta: Pointer, gradient: Pointer, floats: Pointer, integers: Pointer
) -> float:
    mean, sd = floats[0], floats[1]
    log_h0 = _LOG_PER_MAGNITUDE * theta[integers[0]]
    h0 = math.exp(log_h0)
    z_score = (h0 - mean) / sd
    if get_address(gradient):
        gradient[integers[0]] += _LOG_PER_MAGNITUDE * (1.0 - z_score * h0 / sd)
    return log_h0 + math.log(_LOG_PER_MAGNITUDE) - 0.5 * z_score * z_score
