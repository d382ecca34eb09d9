"""Mocks of a Gaussian scan, which need only the joint normal distribution of its amplitudes."""

from typing import NamedTuple

from fastladder_kernels.density import allocate_aligned_zeros
from fastladder_kernels.maths.random import BLOCK_SIZE, Purpose, fill_normal, round_up_to_blocks
from fastladder_kernels.runtime.compilation import compile_inline, compile_kernel
from fastladder_kernels.runtime.memory import Array, Pointer, allocate_stack, get_pointer
from fastladder_kernels.runtime.simd import WIDTH, Vector, broadcast, fma, load, select_less, store

_MOCK_BATCH_SIZE = 4  # mocks that share one pass over ``covariance_sqrt``


class ZScoreDistribution(NamedTuple):
    """``mean + z @ covariance_sqrt`` for standard normal z. Rows are padded to ``BLOCK_SIZE``."""

    mean: Array
    covariance_sqrt: Array


def pack_z_score_distribution(mean: Array, covariance_sqrt: Array) -> ZScoreDistribution:
    """Return padded copies of ``mean``, shape (n,), and ``covariance_sqrt``, shape (n, n)."""
    count = len(mean)
    distribution = ZScoreDistribution(
        allocate_aligned_zeros(round_up_to_blocks(count)),
        allocate_aligned_zeros(count, round_up_to_blocks(count)),
    )
    distribution.mean[:count] = mean
    distribution.covariance_sqrt[:, :count] = covariance_sqrt
    return distribution


@compile_inline
def _accumulate_row(
    sums: tuple[Vector, Vector], row: Pointer, weight: float
) -> tuple[Vector, Vector]:
    return fma(load(row, 0), weight, sums[0]), fma(load(row, WIDTH), weight, sums[1])


@compile_inline
def _store_squares(sums: tuple[Vector, Vector], out: Pointer) -> None:
    store(out, 0, sums[0] * sums[0])
    store(out, WIDTH, sums[1] * sums[1])


@compile_inline
def _compute_squared_z_scores(
    distribution: ZScoreDistribution, normals: Pointer, out: Pointer
) -> None:
    """Write the squared z-scores of a batch of mocks; ``normals`` and ``out`` have a row each."""
    count, size = distribution.covariance_sqrt.shape
    for i in range(0, size, BLOCK_SIZE):
        a = b = c = d = (
            load(get_pointer(distribution.mean, i), 0),
            load(get_pointer(distribution.mean, i), WIDTH),
        )
        for j in range(count):
            row = get_pointer(distribution.covariance_sqrt, j * size + i)
            a = _accumulate_row(a, row, normals[j])
            b = _accumulate_row(b, row, normals[size + j])
            c = _accumulate_row(c, row, normals[2 * size + j])
            d = _accumulate_row(d, row, normals[3 * size + j])
        _store_squares(a, get_pointer(out, i))
        _store_squares(b, get_pointer(out, size + i))
        _store_squares(c, get_pointer(out, 2 * size + i))
        _store_squares(d, get_pointer(out, 3 * size + i))


@compile_inline
def _find_maximum(values: Pointer, size: int, workspace: Pointer) -> float:
    lane_maxima = broadcast(0.0)
    for i in range(0, size, WIDTH):
        lane_maxima = select_less(lane_maxima, load(values, i), load(values, i), lane_maxima)
    store(workspace, 0, lane_maxima)
    maximum = 0.0
    for lane in range(WIDTH):
        maximum = max(maximum, workspace[lane])
    return maximum


@compile_kernel
def simulate_squared_z_scores(
    distribution: ZScoreDistribution, selected_index: int, seed: int, start: int, out: Array
) -> None:
    """Set ``out[k]`` to the maximum and the selected squared z-score of mock ``start + k``."""
    size = len(distribution.mean)
    normals, squares = (
        allocate_stack(_MOCK_BATCH_SIZE * size),
        allocate_stack(_MOCK_BATCH_SIZE * size),
    )
    for first in range(0, len(out), _MOCK_BATCH_SIZE):
        for k in range(_MOCK_BATCH_SIZE):
            stream = seed, Purpose.SCAN_SCORES.value, start + first + k
            fill_normal(stream, size, get_pointer(normals, k * size))
        _compute_squared_z_scores(distribution, normals, squares)
        for k in range(min(_MOCK_BATCH_SIZE, len(out) - first)):
            out[first + k, 0] = _find_maximum(get_pointer(squares, k * size), size, normals)
            out[first + k, 1] = squares[k * size + selected_index]
