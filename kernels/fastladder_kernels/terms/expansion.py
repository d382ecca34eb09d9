"""Vector functions for a flat universe's distance moduli, relative to a fiducial cosmology.

Each value is 5 log10 of a distance over the fiducial distance. A last value, which is always 1,
multiplies a column of known offsets.
"""

import math

import numpy as np

from fastladder_kernels.density import pad_array
from fastladder_kernels.maths.elementary import log, multiply_vector_matrix
from fastladder_kernels.maths.normal import exp
from fastladder_kernels.runtime.compilation import compile_helper
from fastladder_kernels.runtime.memory import (
    Array,
    Pointer,
    allocate_stack,
    get_address,
    get_pointer,
)
from fastladder_kernels.runtime.simd import WIDTH, fma, is_all_less, load, pad_size, sqrt, store
from fastladder_kernels.terms.vector_functions import VectorFunction

_MAGNITUDES_PER_LOG = 5 / math.log(10)
_MAX_EXPONENT = 600.0  # of ln(dark energy), past which it would overflow


def _pad_with_edge(values: Array) -> Array:
    """Pad the last axis with copies of its last entry, which are safe to compute with."""
    pad_count = -values.shape[-1] % WIDTH
    return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, pad_count)], mode="edge")


def make_series_function(coefficients: Array) -> VectorFunction:
    """Return a function of q0, with the distance ratio ``c[0] + c[1] q0 + c[2] q0^2``.

    ``coefficients``, c, has shape (3, values).
    """
    count = coefficients.shape[1]
    floats = _pad_with_edge(coefficients).ravel()
    return VectorFunction(_evaluate_series, floats, np.array([count], dtype=np.int64), count + 1)


def make_dark_energy_function(
    parameter_count: int, redshifts: Array, quadrature: Array
) -> VectorFunction:
    """Return a function of the first ``parameter_count`` of Omega_m, w0 (else -1), wa (else 0).

    The distance ratio is ``(H0 / H(redshifts)) @ quadrature``, where ``quadrature`` has shape
    (redshifts, values) and the number of redshifts is a multiple of ``WIDTH``.
    """
    x = np.log1p(redshifts)
    count = quadrature.shape[1]
    # ln(dark energy) = 3 (1 + w0) ln(1 + z) + 3 wa (ln(1 + z) - z / (1 + z)).
    node_values = [np.exp(3 * x), 3 * x, 3 * (x + np.expm1(-x))]
    floats = pad_array(np.concatenate([*node_values, _pad_with_edge(quadrature).ravel()]))
    return VectorFunction(
        _evaluate_dark_energy,
        floats,
        np.array([count, len(x), parameter_count], np.int64),
        count + 1,
    )


@compile_helper
def _convert_to_magnitudes(
    ratios: Pointer,
    derivatives: Pointer,
    count: int,
    arity: int,
    values: Pointer,
    jacobian: Pointer,
) -> bool:
    """Convert distance ratios and their derivatives to magnitudes; return False if out of range."""
    size = pad_size(count)
    width = pad_size(count + 1)
    for i in range(0, size, WIDTH):
        ratio = load(ratios, i)
        if not (is_all_less(1e-100, ratio) and is_all_less(ratio, 1e100)):
            return False
        store(values, i, log(ratio) * _MAGNITUDES_PER_LOG)
        if get_address(jacobian):
            scale = _MAGNITUDES_PER_LOG / ratio
            for j in range(arity):
                store(jacobian, j * width + i, load(derivatives, j * size + i) * scale)
    for k in range(count, size):
        values[k] = 0.0
        if get_address(jacobian):
            for j in range(arity):
                jacobian[j * width + k] = 0.0
    values[count] = 1.0
    return True


def _evaluate_series(
    p: Pointer, values: Pointer, jacobian: Pointer, floats: Pointer, integers: Pointer
) -> bool:
    size = pad_size(integers[0])
    ratios = allocate_stack(size)
    derivatives = allocate_stack(size)
    for i in range(0, size, WIDTH):
        linear = load(floats, size + i)
        square = load(floats, 2 * size + i)
        store(ratios, i, fma(fma(square, p[0], linear), p[0], load(floats, i)))
        store(derivatives, i, fma(square, 2 * p[0], linear))
    return _convert_to_magnitudes(ratios, derivatives, integers[0], 1, values, jacobian)


def _evaluate_dark_energy(
    p: Pointer, values: Pointer, jacobian: Pointer, floats: Pointer, integers: Pointer
) -> bool:
    """Integrate H0 / H, with (H / H0)^2 = Omega_m (1 + z)^3 + (1 - Omega_m) dark energy.

    The equation of state is w = w0 + wa z / (1 + z).
    """
    count, node_count, arity = integers[0], integers[1], integers[2]
    size = pad_size(count)
    omega_m = p[0]
    w0 = p[1] if arity > 1 else -1.0
    wa = p[2] if arity > 2 else 0.0
    integrands = allocate_stack(4 * node_count)  # H0 / H, then its three derivatives
    for i in range(0, node_count, WIDTH):
        matter = load(floats, i)
        by_w0 = load(floats, node_count + i)
        by_wa = load(floats, 2 * node_count + i)
        exponent = fma(by_w0, 1 + w0, by_wa * wa)
        dark_energy = exp(exponent)
        rate_squared = fma(matter, omega_m, dark_energy * (1 - omega_m))
        if not (is_all_less(exponent, _MAX_EXPONENT) and is_all_less(0.0, rate_squared)):
            return False
        inverse = 1.0 / sqrt(rate_squared)
        store(integrands, i, inverse)
        if get_address(jacobian):
            by_square = inverse * inverse * inverse * -0.5
            by_exponent = by_square * dark_energy * (1 - omega_m)
            store(integrands, node_count + i, by_square * (matter - dark_energy))
            store(integrands, 2 * node_count + i, by_exponent * by_w0)
            store(integrands, 3 * node_count + i, by_exponent * by_wa)
    quadrature = get_pointer(floats, 3 * node_count)
    integrals = allocate_stack(4 * size)
    for j in range(1 + arity if get_address(jacobian) else 1):
        multiply_vector_matrix(
            get_pointer(integrands, j * node_count),
            quadrature,
            node_count,
            size,
            get_pointer(integrals, j * size),
        )
    return _convert_to_magnitudes(
        integrals, get_pointer(integrals, size), count, arity, values, jacobian
    )
