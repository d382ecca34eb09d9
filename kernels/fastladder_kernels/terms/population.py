"""The term that whitens a non-centred normal population at every value of its scale, tau.

In the eigenbasis of the data's precision, mode k of the deviations has the conditional variance
``v = 1 / (1 + precision tau^2)`` and the conditional mean ``information tau v``. Its amplitude is
that mean plus ``sqrt(v)`` times the k-th deviation's coordinate. With ``offset = amplitudes @
loadings``, each deviation is its entry of ``offset``, and every other parameter is its coordinate
plus ``tau`` times its entry.
"""

import math

import numpy as np

from fastladder_kernels.density import Density, DensityTerm, evaluate_log_density, pad_array
from fastladder_kernels.maths.elementary import add_scaled, dot, multiply_vector_matrix
from fastladder_kernels.runtime.memory import (
    Array,
    Pointer,
    allocate_stack,
    as_integer_pointer,
    get_address,
    get_pointer,
)
from fastladder_kernels.runtime.simd import pad_size

_MIN_JACOBIAN_PRODUCT = 1e-200  # below this, the running product is added to the logarithm


def make_population_term(
    inner: Density,
    tau_index: int,
    deviation_indices: Array,
    precisions: Array,
    information: Array,
    loadings: Array,
) -> DensityTerm:
    """Return ``inner`` times the Jacobian. ``loadings`` is (modes, ndim), zero at ``tau_index``."""
    integers = np.r_[0, tau_index, len(deviation_indices), deviation_indices].astype(np.int64)
    floats = np.r_[pad_array(loadings).ravel(), precisions, information]
    return DensityTerm(_evaluate_population, floats, integers, inner)


def _evaluate_population(
    u: Pointer, gradient: Pointer, loadings: Pointer, integers: Pointer
) -> float:
    size = pad_size(as_integer_pointer(integers[0])[0])
    tau, mode_count, deviation_indices = u[integers[1]], integers[2], get_pointer(integers, 3)
    row_count = pad_size(mode_count)
    precisions = get_pointer(loadings, row_count * size)
    information = get_pointer(precisions, mode_count)
    amplitudes = allocate_stack(row_count)
    sds = allocate_stack(row_count)
    log_jacobian, jacobian = 0.0, 1.0
    for k in range(mode_count):
        sd = 1.0 / math.sqrt(1.0 + precisions[k] * tau * tau)
        sds[k] = sd
        amplitudes[k] = sd * (u[deviation_indices[k]] + information[k] * tau * sd)
        jacobian *= sd
        if jacobian < _MIN_JACOBIAN_PRODUCT:
            log_jacobian, jacobian = log_jacobian + math.log(jacobian), 1.0
    log_jacobian += math.log(jacobian)
    for k in range(mode_count, row_count):
        amplitudes[k] = 0.0
    offset = allocate_stack(size)
    multiply_vector_matrix(amplitudes, loadings, row_count, size, offset)
    theta = allocate_stack(size)
    add_scaled(u, tau, offset, size, theta)
    for k in range(mode_count):
        theta[deviation_indices[k]] = offset[deviation_indices[k]]
        offset[deviation_indices[k]] = 0.0  # leaves d theta / d tau at fixed amplitudes
    if not get_address(gradient):
        return evaluate_log_density(integers[0], theta, gradient) + log_jacobian

    inner_gradient = allocate_stack(size)
    value = evaluate_log_density(integers[0], theta, inner_gradient)
    offset_gradient = allocate_stack(size)
    for i in range(size):
        offset_gradient[i] = tau * inner_gradient[i]
    for k in range(mode_count):
        offset_gradient[deviation_indices[k]] = inner_gradient[deviation_indices[k]]
    tau_gradient = dot(inner_gradient, offset, size)
    for k in range(mode_count):
        amplitude_gradient = dot(get_pointer(loadings, k * size), offset_gradient, size)
        variance = sds[k] * sds[k]
        log_sd_derivative = -precisions[k] * tau * variance
        mean_derivative = information[k] * variance * (2.0 * variance - 1.0)
        noise_derivative = u[deviation_indices[k]] * sds[k] * log_sd_derivative
        tau_gradient += amplitude_gradient * (mean_derivative + noise_derivative)
        tau_gradient += log_sd_derivative
        inner_gradient[deviation_indices[k]] = amplitude_gradient * sds[k]
    inner_gradient[integers[1]] += tau_gradient
    add_scaled(gradient, 1.0, inner_gradient, size, gradient)
    return value + log_jacobian
