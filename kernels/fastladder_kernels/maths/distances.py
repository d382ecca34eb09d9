"""Distances in flat Lambda-CDM, and the distances that lenses measure. Logarithms are base 10.

An *observable* is a pair of indices into a list of comoving distances. If ``far`` is ``NO_SOURCE``
it is the distance ``near`` itself; otherwise it is the time-delay distance of that lens and source.
"""

import math

import numpy as np

from fastladder_kernels.density import DensityTerm, pad_array
from fastladder_kernels.maths.elementary import dot
from fastladder_kernels.runtime.compilation import compile_helper, compile_inline, compile_kernel
from fastladder_kernels.runtime.memory import (
    Array,
    Pointer,
    allocate_stack,
    get_address,
    get_pointer,
)
from fastladder_kernels.runtime.simd import WIDTH, broadcast, fma, load, pad_size, sqrt, sum_lanes

NO_SOURCE = -1
_NODE_COUNT = 2 * WIDTH  # of Gauss-Legendre quadrature in ln(1 + z): to 1e-12 up to z = 10
_GAUSS_LEGENDRE = np.polynomial.legendre.leggauss(_NODE_COUNT)
_LN10 = math.log(10.0)


def build_quadrature(redshifts: Array, speed_of_light: float) -> Array:
    """Return one row per redshift: (1 + z)^3 - 1 at the quadrature nodes, then their weights."""
    nodes, weights = _GAUSS_LEGENDRE
    half = np.log1p(redshifts)[:, None] / 2
    x = half * (1 + nodes)
    return np.hstack([np.expm1(3 * x), speed_of_light * half * weights * np.exp(x)])


@compile_inline
def _compute_log_comoving_distance(row: Pointer, omega_m: float) -> tuple[float, float]:
    """Return log(H0 D_M) and its derivative with respect to Omega_m.

    H0 D_M is the integral of c dz / sqrt(1 + Omega_m growth), with growth = (1 + z)^3 - 1.
    """
    distance = derivative = broadcast(0.0)
    for i in range(0, _NODE_COUNT, WIDTH):
        growth = load(row, i)
        inverse = 1.0 / fma(growth, omega_m, 1.0)
        contribution = load(row, _NODE_COUNT + i) * sqrt(inverse)
        distance = distance + contribution
        derivative = fma(contribution * inverse, growth, derivative)
    return math.log10(sum_lanes(distance)), sum_lanes(derivative) / (
        -2 * _LN10 * sum_lanes(distance)
    )


@compile_inline
def compute_observable(log_distances: Pointer, near: int, far: int) -> tuple[float, float]:
    """Return the observable's logarithm and its derivative by ``log_distances[near]``.

    The derivative by ``log_distances[far]`` is one minus that. For comoving distances A and B of
    the lens and the source, the time-delay distance is A B / (B - A); it is NaN unless B > A.
    """
    if far == NO_SOURCE:
        return log_distances[near], 1.0
    log_ratio = log_distances[near] - log_distances[far]
    relative_separation = -math.expm1(_LN10 * log_ratio)  # (B - A) / B
    return (
        (log_distances[near] - math.log10(relative_separation), 1 / relative_separation)
        if relative_separation > 0
        else (math.nan, math.nan)
    )


@compile_helper
def _predict_observables(
    quadrature: Pointer, pairs: Pointer, count: int, omega_m: float, out: Pointer
) -> None:
    """Write the observables at H0 = 1, and from ``pad_size(count)`` their Omega_m derivatives."""
    log_distances = allocate_stack(2)
    size = pad_size(count)
    for i in range(count):
        near, far = pairs[2 * i], pairs[2 * i + 1]
        out[i], out[size + i] = _compute_log_comoving_distance(
            get_pointer(quadrature, 2 * _NODE_COUNT * near), omega_m
        )
        if far != NO_SOURCE:
            log_distances[0] = out[i]
            log_distances[1], far_derivative = _compute_log_comoving_distance(
                get_pointer(quadrature, 2 * _NODE_COUNT * far), omega_m
            )
            out[i], near_weight = compute_observable(log_distances, 0, 1)
            out[size + i] = near_weight * out[size + i] + (1 - near_weight) * far_derivative
    for i in range(count, size):
        out[i] = out[size + i] = 0.0


@compile_kernel
def fill_observables(quadrature: Array, pairs: Array, omega_m: Array, out: Array) -> None:
    """Fill ``out[j]``, shape (2, padded observables): values and derivatives at ``omega_m[j]``."""
    for j in range(len(omega_m)):
        _predict_observables(
            get_pointer(quadrature, 0),
            get_pointer(pairs, 0),
            len(pairs),
            omega_m[j],
            get_pointer(out[j], 0),
        )


def make_flat_lcdm_term(
    constant: float, quadrature: Array, pairs: Array, design: Array, data: Array
) -> DensityTerm:
    """Return ``constant - |data - design @ observables|^2 / 2`` for theta = (5 log H0, Omega_m)."""
    parts = (np.array([constant]), data, quadrature.ravel(), design)
    integers = np.r_[len(quadrature), len(pairs), len(data), pairs.ravel()].astype(np.int64)
    return DensityTerm(
        _evaluate_flat_lcdm, np.concatenate([pad_array(part).ravel() for part in parts]), integers
    )


def _evaluate_flat_lcdm(
    theta: Pointer, gradient: Pointer, floats: Pointer, integers: Pointer
) -> float:
    redshift_count, count, data_count = integers[0], integers[1], integers[2]
    size = pad_size(count)
    quadrature = get_pointer(floats, WIDTH + pad_size(data_count))
    values = allocate_stack(3 * size)
    derivatives, ones = get_pointer(values, size), get_pointer(values, 2 * size)
    _predict_observables(quadrature, get_pointer(integers, 3), count, theta[1], values)
    for i in range(size):
        values[i] -= theta[0] / 5
        ones[i] = 1.0
    value = floats[0]
    for i in range(data_count):
        weights = get_pointer(quadrature, 2 * _NODE_COUNT * redshift_count + i * size)
        residual = floats[WIDTH + i] - dot(weights, values, size)
        value -= residual * residual / 2
        if get_address(gradient):
            gradient[0] -= residual * dot(weights, ones, size) / 5
            gradient[1] += residual * dot(weights, derivatives, size)
    return value
