"""The term for hosts' redshifts: Hubble's law, with peculiar velocities.

Theta is the hosts' moduli, h = 5 log10 H0, and then any dispersion and bulk flow V. With
x = H0 d_L / c, a host's residual is

    r = c z - c [(1 + z_cos) (1 + (v + V.n) / c) - 1],    z_cos = x + a x^2 + b x^3.
"""

import math
from typing import NamedTuple

import numpy as np

from fastladder_kernels.density import DensityTerm, pad_array
from fastladder_kernels.maths.elementary import log, multiply_vector_matrix
from fastladder_kernels.maths.normal import LOG_SQRT_TWO_PI, exp
from fastladder_kernels.runtime.compilation import compile_helper
from fastladder_kernels.runtime.memory import (
    Array,
    Pointer,
    allocate_stack,
    get_address,
    get_pointer,
)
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
_MAX_MODULUS = 80.0  # of mu + h, beyond which the arithmetic could overflow
_HEADER_SIZE = WIDTH  # floats before the hosts' table
# The rows of the hosts' table.
_PRESENT, _OBSERVED, _CORRECTION, _VARIANCE, _DIRECTIONS, _AXES = 0, 1, 2, 3, 4, 7


class RedshiftData(NamedTuple):
    """The hosts' redshift data. Velocities are in km/s.

    Attributes
    ----------
    series
        The speed of light, a and b.
    variances
        Excluding the dispersion. They are those of ``axes.T @ r`` if there are ``axes``.
    dispersion
        None if it is a parameter in theta.
    directions
        Unit vectors, shape (3, hosts), or None without a bulk flow.
    degrees_of_freedom
        Of Student's t, or 0 for a normal distribution.
    """

    series: tuple[float, float, float]
    observed: Array
    corrections: Array
    variances: Array
    axes: Array | None
    dispersion: float | None
    directions: Array | None
    degrees_of_freedom: float


def make_redshifts_term(data: RedshiftData) -> DensityTerm:
    """Return the normalised log-density of the observed c z."""
    count = len(data.observed)
    constant = -LOG_SQRT_TWO_PI
    if nu := data.degrees_of_freedom:
        constant = math.lgamma((nu + 1) / 2) - math.lgamma(nu / 2) - math.log(nu * math.pi) / 2
    directions = np.zeros((3, count)) if data.directions is None else data.directions
    host_columns = np.vstack(
        [np.ones(count), data.observed, data.corrections, data.variances, directions]
    )
    header = np.array([*data.series, data.dispersion or 0.0, nu, count * constant])
    parts = [pad_array(header), pad_array(host_columns)[:_AXES].ravel()]
    if data.axes is not None:
        parts += [pad_array(data.axes).ravel(), pad_array(data.axes.T).ravel()]
    flags = data.dispersion is None, data.directions is not None, data.axes is not None
    return DensityTerm(
        _evaluate_redshifts,
        pad_array(np.concatenate(parts)),
        np.array([count, *flags], np.int64),
    )


@compile_helper
def _evaluate_residuals(
    residuals: Pointer, hosts: Pointer, size: int, dispersion: float, nu: float
) -> tuple[float, float]:
    """Return the log-density and its derivative by the dispersion; ``nu`` is 0 for a normal.

    Each of ``residuals`` is replaced by minus the derivative with respect to it.
    """
    sums = broadcast(0.0)
    by_variance = broadcast(0.0)
    for i in range(0, size, WIDTH):
        present = load(hosts, _PRESENT * size + i)
        variance = load(hosts, _VARIANCE * size + i) + dispersion * dispersion
        variance = select_less(0.0, present, variance, 1.0)
        precision = 1.0 / variance
        residual = load(residuals, i)
        weighted_residual = residual * precision
        loss = residual * weighted_residual
        if nu:
            weighted_residual = weighted_residual * (nu + 1.0) / (loss + nu)
            loss = log(fma(loss, 1.0 / nu, 1.0)) * (nu + 1.0)
        sums = sums + loss + log(variance)
        by_variance = fma(residual * weighted_residual - present, precision, by_variance)
        store(residuals, i, weighted_residual)
    return -0.5 * sum_lanes(sums), dispersion * sum_lanes(by_variance)


def _evaluate_redshifts(
    theta: Pointer, gradient: Pointer, floats: Pointer, integers: Pointer
) -> float:
    count, is_dispersion_free, has_bulk_flow, is_correlated = (
        integers[0],
        integers[1],
        integers[2],
        integers[3],
    )
    speed_of_light, a, b = floats[0], floats[1], floats[2]
    size = pad_size(count)
    hosts = get_pointer(floats, _HEADER_SIZE)
    dispersion = theta[count + 1] if is_dispersion_free else floats[3]
    first_component = count + 1 + is_dispersion_free
    if is_dispersion_free and dispersion <= 0.0:
        return -math.inf

    residuals = allocate_stack(size)
    by_modulus = allocate_stack(size)  # of the predicted c z
    by_velocity = allocate_stack(size)
    for i in range(0, size, WIDTH):
        present = load(hosts, _PRESENT * size + i)
        magnitudes = (load(theta, i) + theta[count]) * present
        magnitudes = select_less(magnitudes, _MAX_MODULUS, magnitudes, _MAX_MODULUS)
        x = exp((magnitudes - 25.0) * _LOG_PER_MAGNITUDE) * present * (1.0 / speed_of_light)
        z = x * fma(fma(x, b, a), x, 1.0)
        velocity = load(hosts, _CORRECTION * size + i)
        for k in range(3 if has_bulk_flow else 0):
            direction = load(hosts, (_DIRECTIONS + k) * size + i)
            velocity = fma(direction, theta[first_component + k], velocity)
        speed = velocity + speed_of_light
        store(residuals, i, load(hosts, _OBSERVED * size + i) - fma(z, speed, velocity))
        store(by_modulus, i, x * fma(fma(x, 3 * b, 2 * a), x, 1.0) * speed * _LOG_PER_MAGNITUDE)
        store(by_velocity, i, z + 1.0)

    axes = get_pointer(hosts, _AXES * size)
    rotated = allocate_stack(size) if is_correlated else residuals
    if is_correlated:
        multiply_vector_matrix(residuals, axes, size, size, rotated)
    value, by_dispersion = _evaluate_residuals(rotated, hosts, size, dispersion, floats[4])
    if not get_address(gradient):
        return value + floats[5]

    weighted_residuals = residuals
    if is_correlated:
        multiply_vector_matrix(
            rotated, get_pointer(axes, size * size), size, size, weighted_residuals
        )
    by_h = broadcast(0.0)
    for i in range(0, size, WIDTH):
        derivative = load(weighted_residuals, i) * load(by_modulus, i)
        store(gradient, i, load(gradient, i) + derivative)
        by_h = by_h + derivative
    gradient[count] += sum_lanes(by_h)
    if is_dispersion_free:
        gradient[count + 1] += by_dispersion
    for k in range(3 if has_bulk_flow else 0):
        sums = broadcast(0.0)
        for i in range(0, size, WIDTH):
            direction = load(hosts, (_DIRECTIONS + k) * size + i)
            sums = fma(load(weighted_residuals, i) * load(by_velocity, i), direction, sums)
        gradient[first_component + k] += sum_lanes(sums)
    return value + floats[5]
