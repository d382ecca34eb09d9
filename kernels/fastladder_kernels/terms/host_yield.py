"""The term -N ln G, where G is the volume, in (km/s)^3, from which a redshift limit keeps hosts.

Velocities smooth the limit u by s, where s^2 = ``variance + weights @ theta^2``. Under that limit
alone, G is the mean of max(u + s Z, 0)^3 over a standard normal Z:

    G = (u^3 + 3 u s^2) Phi(u / s) + s (u^2 + 2 s^2) phi(u / s).

With a magnitude limit too, theta ends with h = 5 log10 H0 and M_B, and G is a sum over nodes in
t = mu + h of ``volume Phi((u - cz) / s) Phi((magnitude - t + h - M_B) / width)``.
"""

import math
from typing import NamedTuple

import numpy as np

from fastladder_kernels.density import DensityTerm, pad_array
from fastladder_kernels.maths.normal import LOG_SQRT_TWO_PI, compute_cdf
from fastladder_kernels.runtime.compilation import compile_helper
from fastladder_kernels.runtime.memory import Array, Pointer, get_address, get_pointer
from fastladder_kernels.runtime.simd import WIDTH, broadcast, fma, load, sum_lanes

_WEIGHTS_OFFSET, _NODES_OFFSET = WIDTH, 2 * WIDTH  # where they start among the floats
_MIN_SMOOTHING_VARIANCE = 1e-6  # (km/s)^2: a perfectly sharp limit would divide by zero


class MagnitudeCut(NamedTuple):
    """A magnitude limit, its width, and the quadrature nodes, in a multiple of ``WIDTH``."""

    magnitude: float
    width: float
    t: Array
    cz: Array
    volume: Array


def make_selection_volume_term(
    host_count: int, limit: float, variance: float, weights: Array, cut: MagnitudeCut | None = None
) -> DensityTerm:
    """Return -N ln G for N = ``host_count``. There are at most ``WIDTH`` ``weights``."""
    header = np.array(
        [host_count, limit, max(variance, _MIN_SMOOTHING_VARIANCE), *(cut[:2] if cut else ())],
        float,
    )
    padded_weights = np.r_[weights, np.zeros(WIDTH - len(weights))]
    floats = np.concatenate([pad_array(header), padded_weights, *(cut[2:] if cut else ())])
    return DensityTerm(
        _evaluate_selection_volume,
        floats,
        np.array([len(weights), len(cut.t) if cut else 0], np.int64),
    )


@compile_helper
def _compute_redshift_limited_volume(u: float, s: float) -> tuple[float, float]:
    """Return G and its derivative by s^2."""
    cdf = 0.5 * math.erfc(-u / (s * math.sqrt(2.0)))
    pdf = math.exp(-0.5 * (u / s) ** 2 - LOG_SQRT_TWO_PI)
    volume = u * (u * u + 3 * s * s) * cdf + s * (u * u + 2 * s * s) * pdf
    return volume, 3 * (u * cdf + s * pdf)


@compile_helper
def _compute_joint_limited_volume(
    floats: Pointer, count: int, s: float, magnitude_offset: float
) -> tuple[float, float, float]:
    """Return G and its derivatives by s^2 and by ``magnitude_offset``, which is h - M_B."""
    u, magnitude, width = floats[1], floats[3], floats[4]
    nodes = get_pointer(floats, _NODES_OFFSET)
    volume = broadcast(0.0)
    by_smoothing = broadcast(0.0)
    by_offset = broadcast(0.0)
    for i in range(0, count, WIDTH):
        z_score = (u - load(nodes, count + i)) * (1.0 / s)
        redshift_cdf, redshift_pdf = compute_cdf(z_score)
        magnitude_cdf, magnitude_pdf = compute_cdf(
            (magnitude + magnitude_offset - load(nodes, i)) * (1.0 / width)
        )
        shell = load(nodes, 2 * count + i)
        volume = fma(shell * redshift_cdf, magnitude_cdf, volume)
        by_smoothing = fma(shell * redshift_pdf * z_score, magnitude_cdf, by_smoothing)
        by_offset = fma(shell * redshift_cdf, magnitude_pdf, by_offset)
    return sum_lanes(volume), -0.5 * sum_lanes(by_smoothing) / (s * s), sum_lanes(by_offset) / width


def _evaluate_selection_volume(
    theta: Pointer, gradient: Pointer, floats: Pointer, integers: Pointer
) -> float:
    weight_count, node_count = integers[0], integers[1]
    variance = floats[2]
    for k in range(weight_count):
        variance += floats[_WEIGHTS_OFFSET + k] * theta[k] ** 2
    s = math.sqrt(variance)
    by_offset = 0.0
    if node_count:
        magnitude_offset = theta[weight_count] - theta[weight_count + 1]
        volume, by_variance, by_offset = _compute_joint_limited_volume(
            floats, node_count, s, magnitude_offset
        )
    else:
        volume, by_variance = _compute_redshift_limited_volume(floats[1], s)
    if get_address(gradient):
        by_volume = -floats[0] / volume
        for k in range(weight_count):
            gradient[k] += by_volume * by_variance * 2 * floats[_WEIGHTS_OFFSET + k] * theta[k]
        if node_count:
            gradient[weight_count] += by_volume * by_offset
            gradient[weight_count + 1] -= by_volume * by_offset
    return -floats[0] * math.log(volume)
