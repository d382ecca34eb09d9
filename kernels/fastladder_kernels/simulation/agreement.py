"""Test measured log distances against predicted ones, for the data and for mocks of them.

Observables are pairs of indices, as in ``distances``. Workspace matrices are padded.
"""

import math
from typing import NamedTuple

from fastladder_kernels.maths.distances import compute_observable
from fastladder_kernels.maths.elementary import dot, multiply_vector_matrix
from fastladder_kernels.maths.random import fill_normal, round_up_to_blocks
from fastladder_kernels.runtime.compilation import compile_helper, compile_kernel
from fastladder_kernels.runtime.memory import Array, Pointer, allocate_stack, get_pointer
from fastladder_kernels.runtime.simd import pad_size


class Experiment(NamedTuple):
    """The distribution of mocks, ``true_values + normals @ covariance_sqrt``.

    A mock holds the predicted log comoving distances, and then the measurements.
    """

    true_values: Array
    covariance_sqrt: Array  # square and padded
    pairs: Array
    curve_covariance: Array  # of the comoving distances, as the analysis assumes it
    noise_covariance: Array  # of the measurements


@compile_helper
def _propagate_covariance(
    log_distances: Pointer,
    covariance: Array,
    pairs: Array,
    mean: Pointer,
    out: Pointer,
    stride: int,
) -> None:
    """Write the observables to ``mean``, and their first-order covariance's lower triangle."""
    near_weights = allocate_stack(len(pairs))
    for i in range(len(pairs)):
        mean[i], near_weights[i] = compute_observable(log_distances, pairs[i, 0], pairs[i, 1])
        near, far = pairs[i, 0], max(pairs[i, 1], 0)  # without a source, far has no weight
        weight = near_weights[i]
        for j in range(i + 1):
            a, b = pairs[j, 0], max(pairs[j, 1], 0)
            with_near = weight * covariance[near, a] + (1 - weight) * covariance[far, a]
            with_far = weight * covariance[near, b] + (1 - weight) * covariance[far, b]
            out[i * stride + j] = near_weights[j] * with_near + (1 - near_weights[j]) * with_far


@compile_kernel
def propagate_covariance(
    log_distances: Array, covariance: Array, pairs: Array, mean: Array, out: Array
) -> None:
    """Call ``_propagate_covariance`` on arrays."""
    _propagate_covariance(
        get_pointer(log_distances, 0),
        covariance,
        pairs,
        get_pointer(mean, 0),
        get_pointer(out, 0),
        out.shape[1],
    )


@compile_helper
def _compute_chi_squares(differences: Pointer, matrix: Pointer, count: int, out: Pointer) -> None:
    """Write the full, amplitude and shape chi-squares to ``out``.

    The lower triangle of ``matrix`` is overwritten by its Cholesky factor. The shape test is the
    full test after subtracting the best constant, so it needs no reference object.
    """
    size = pad_size(count)
    row, whitened, ones = allocate_stack(size), allocate_stack(size), allocate_stack(size)
    total = variance = 0.0
    for i in range(size):
        whitened[i] = ones[i] = 0.0
    for i in range(count):
        matrix_row = get_pointer(matrix, i * size)
        for j in range(pad_size(i + 1)):
            row[j] = 0.0
        for j in range(i):
            variance += 2 * matrix_row[j]
            row[j] = (
                matrix_row[j] - dot(row, get_pointer(matrix, j * size), pad_size(j))
            ) * matrix[j * size + j]
        total += differences[i]
        variance += matrix_row[i]
        scale = 1 / math.sqrt(matrix_row[i] - dot(row, row, pad_size(i)))
        whitened[i] = (differences[i] - dot(row, whitened, pad_size(i))) * scale
        ones[i] = (1 - dot(row, ones, pad_size(i))) * scale
        row[i] = scale  # the diagonal holds reciprocals
        for j in range(pad_size(i + 1)):
            matrix_row[j] = row[j]
    best_offset = dot(ones, whitened, size) / dot(ones, ones, size)
    out[0] = dot(whitened, whitened, size)
    out[1] = total * total / variance
    out[2] = 0.0
    for i in range(count):
        out[2] += (whitened[i] - best_offset * ones[i]) ** 2


@compile_kernel
def compute_chi_squares(differences: Array, matrix: Array, out: Array) -> None:
    """Call ``_compute_chi_squares`` on arrays."""
    _compute_chi_squares(
        get_pointer(differences, 0), get_pointer(matrix, 0), len(differences), get_pointer(out, 0)
    )


@compile_kernel
def simulate_chi_squares(
    experiment: Experiment, seed: int, purpose: int, start: int, matrix: Array, out: Array
) -> None:
    """Set ``out[k]`` to the three chi-squares of mock ``start + k``; NaN for invalid distances."""
    true_values, pairs, noise = (
        experiment.true_values,
        experiment.pairs,
        experiment.noise_covariance,
    )
    count = len(pairs)
    size = len(experiment.covariance_sqrt)
    stride = matrix.shape[1]
    normals = allocate_stack(round_up_to_blocks(size))
    mock = allocate_stack(size)
    differences = allocate_stack(count)
    for k in range(len(out)):
        fill_normal((seed, purpose, start + k), size, normals)
        multiply_vector_matrix(
            normals, get_pointer(experiment.covariance_sqrt, 0), size, size, mock
        )
        for i in range(len(true_values)):
            mock[i] += true_values[i]
        _propagate_covariance(
            mock, experiment.curve_covariance, pairs, differences, get_pointer(matrix, 0), stride
        )
        for i in range(count):
            differences[i] = mock[len(true_values) - count + i] - differences[i]
            for j in range(i + 1):
                matrix[i, j] += noise[i, j]
        _compute_chi_squares(differences, get_pointer(matrix, 0), count, get_pointer(out, 3 * k))
