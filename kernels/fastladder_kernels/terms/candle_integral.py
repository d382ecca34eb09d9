"""The integral over a supernova's true velocity u, and its derivatives, on ``Vector``.

    I = ∫₀^∞ N(u | centre, width²) N(r | 0, variance) Phi(cdf_intercept + cdf_slope r) du,
    r = residual_offset + slope ln u

The nodes are u = centre + width (shift + scale x), which stays regular as the width goes to zero.
The derivatives are those of the quadrature sum itself, so they include the movement of the nodes.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import hermite_e, legendre

from fastladder_kernels.maths.elementary import log
from fastladder_kernels.maths.normal import compute_cdf, exp
from fastladder_kernels.runtime.compilation import compile_inline
from fastladder_kernels.runtime.memory import Array, Pointer
from fastladder_kernels.runtime.simd import (
    WIDTH,
    Vector,
    broadcast,
    fma,
    load,
    select_less,
    sqrt,
    store,
    sum_lanes,
)

MAX_NODES = 32
WORKSPACE_SIZE = 3 * MAX_NODES * WIDTH
_HALF_WIDTH_SD = 7.0  # of the Gauss-Legendre rule, in widths
_MAX_SHIFT_FRACTION = 0.8  # of the centre
_MAX_CDF_ARGUMENT = 7.0  # Phi is 1 to 1e-12 from here on
_MIN_CDF_ARGUMENT = -30.0


class Integrand(NamedTuple):
    """The symbols above; also the derivatives of ln I with respect to them."""

    centre: Vector
    width: Vector
    residual_offset: Vector
    slope: Vector
    variance: Vector
    cdf_intercept: Vector
    cdf_slope: Vector


@cache
def build_quadrature_rule(node_count: int, wide: bool) -> Array:
    """Return pairs of node and log weight: Gauss-Legendre if ``wide``, else Gauss-Hermite."""
    x, weights = legendre.leggauss(node_count) if wide else hermite_e.hermegauss(node_count)
    rule = np.zeros((MAX_NODES, 2))
    rule[:node_count, 0] = x
    rule[:node_count, 1] = np.log(weights / (2 * math.pi))  # with both normals' constants
    if not wide:
        rule[:node_count, 1] += x**2 / 2  # the integrand brings its own Gaussian factor
    return rule.ravel()


@compile_inline
def _sum_nodes(
    f: Integrand, shift: Vector, scale: Vector, rule: Pointer, node_count: int, workspace: Pointer
) -> tuple[Vector, Integrand, Vector, Vector]:
    """Return ln I, its derivatives at fixed nodes, and those by the shift and by ln scale.

    I = scale / sqrt(variance) Σ exp(ln w - y² / 2 - r² / (2 variance)) Phi(...), over the nodes x
    with weights w, where y = shift + scale x and u = centre + width y > 0.
    """
    precision = 1.0 / f.variance
    max_exponent = broadcast(-math.inf)  # factored out of the sum
    for k in range(node_count):
        y = fma(scale, rule[2 * k], shift)
        u = fma(f.width, y, f.centre)
        positive_u = select_less(0.0, u, u, 1.0)
        log_u = log(positive_u)
        r = fma(f.slope, log_u, f.residual_offset)
        exponent = select_less(
            0.0, u, fma(fma(r * r, precision, y * y), -0.5, rule[2 * k + 1]), -1e300
        )
        max_exponent = select_less(max_exponent, exponent, exponent, max_exponent)
        store(workspace, 3 * k * WIDTH, exponent)
        store(workspace, (3 * k + 1) * WIDTH, log_u)
        store(workspace, (3 * k + 2) * WIDTH, positive_u)

    # The sum, and its derivatives; dividing by the sum makes them those of its logarithm.
    mass = squares = broadcast(0.0)
    by_centre = by_width = by_offset = by_slope = by_cdf_intercept = by_cdf_slope = broadcast(0.0)
    by_shift = by_scale = broadcast(0.0)
    for k in range(node_count):
        y = fma(scale, rule[2 * k], shift)
        term = exp(load(workspace, 3 * k * WIDTH) - max_exponent)
        log_u = load(workspace, (3 * k + 1) * WIDTH)
        r = fma(f.slope, log_u, f.residual_offset)
        z_score = fma(f.cdf_slope, r, f.cdf_intercept)
        by_z_score = broadcast(0.0)
        if sum_lanes(select_less(z_score, _MAX_CDF_ARGUMENT, 1.0, 0.0)) > 0.0:  # in any lane
            probability, density = compute_cdf(
                select_less(z_score, _MIN_CDF_ARGUMENT, _MIN_CDF_ARGUMENT, z_score)
            )
            by_z_score = select_less(z_score, _MIN_CDF_ARGUMENT, 0.0, term * density)
            term = term * probability
            by_cdf_intercept += by_z_score
            by_cdf_slope = fma(by_z_score, r, by_cdf_slope)
        by_r = by_z_score * f.cdf_slope - term * r * precision
        by_u = by_r * f.slope / load(workspace, (3 * k + 2) * WIDTH)
        by_y = by_u * f.width - term * y
        mass += term
        squares = fma(term * r, r, squares)
        by_offset += by_r
        by_slope = fma(by_r, log_u, by_slope)
        by_centre += by_u
        by_width = fma(by_u, y, by_width)
        by_shift += by_y
        by_scale = fma(by_y, rule[2 * k], by_scale)

    inverse_mass = 1.0 / mass
    derivatives = Integrand(
        by_centre * inverse_mass,
        by_width * inverse_mass,
        by_offset * inverse_mass,
        by_slope * inverse_mass,
        0.5 * precision * (squares * inverse_mass * precision - 1.0),
        by_cdf_intercept * inverse_mass,
        by_cdf_slope * inverse_mass,
    )
    value = max_exponent + log(mass * scale * sqrt(precision))
    return value, derivatives, by_shift * inverse_mass, fma(by_scale * inverse_mass, scale, 1.0)


@compile_inline
def integrate_velocity(
    f: Integrand, wide: bool, rule: Pointer, node_count: int, workspace: Pointer
) -> tuple[Vector, Integrand]:
    """Return ln I and its derivatives.

    Gauss-Hermite nodes are centred on the product of the two normals, with r linearised in y. Its
    rate at u is slope width / u. With the rate and r of the centre, the product's mode is at

        free_shift = -rate r / (rate² + variance),

    and the shift is that, but no less than -0.8 centre / width. With the rate at the mode,
    u = centre + width shift, the product's width is scale = sqrt(variance / (rate² + variance)).

    A ``wide`` integrand may reach u = 0. Gauss-Legendre nodes then span y from the larger of -7 and
    -centre / width up to 7. In both cases the ``edge`` is the y that is so limited.
    """
    inverse_centre = 1.0 / f.centre
    relative_width = f.width * inverse_centre
    log_centre = log(f.centre)
    rate = f.slope * relative_width
    r = fma(f.slope, log_centre, f.residual_offset)
    precision = 1.0 / fma(rate, rate, f.variance)
    free_shift = broadcast(-_HALF_WIDTH_SD) if wide else 0.0 - rate * r * precision
    limit = 1.0 if wide else _MAX_SHIFT_FRACTION
    margin = fma(free_shift, relative_width, limit)  # negative where the limit is active
    edge = select_less(margin, 0.0, -limit / relative_width, free_shift)
    shift = 0.5 * (_HALF_WIDTH_SD + edge) if wide else edge
    inverse_mode = 1.0 / fma(f.width, shift, f.centre)
    mode_rate = f.slope * f.width * inverse_mode
    mode_precision = 1.0 / fma(mode_rate, mode_rate, f.variance)
    scale = 0.5 * (_HALF_WIDTH_SD - edge) if wide else sqrt(f.variance * mode_precision)

    value, derivatives, by_shift, by_log_scale = _sum_nodes(
        f, shift, scale, rule, node_count, workspace
    )

    by_centre, by_width, by_offset, by_slope, by_variance, by_cdf_intercept, by_cdf_slope = (
        derivatives
    )
    if wide:
        by_edge = 0.5 * (by_shift - by_log_scale / scale)
    else:
        # Through the scale: d ln scale = (rate² d ln variance / 2 - rate d rate) mode_precision.
        by_mode_rate = 0.0 - by_log_scale * mode_rate * mode_precision
        by_mode = 0.0 - by_mode_rate * mode_rate * inverse_mode
        by_edge = fma(by_mode, f.width, by_shift)
        by_variance -= 0.5 * by_mode_rate * mode_rate / f.variance
        by_slope += by_mode_rate * f.width * inverse_mode
        by_width += by_mode_rate * f.slope * inverse_mode + by_mode * shift
        by_centre += by_mode

        # Through a free edge, s = free_shift:
        # ds = -((r + 2 rate s) d rate + rate dr + s d variance) precision.
        weighted = select_less(margin, 0.0, 0.0, by_edge) * precision
        by_rate = 0.0 - weighted * fma(2.0 * rate, free_shift, r)
        by_r = 0.0 - weighted * rate
        by_variance -= weighted * free_shift
        by_offset += by_r
        by_slope += by_rate * relative_width + by_r * log_centre
        by_width += by_rate * f.slope * inverse_centre
        by_centre += (by_r * f.slope - by_rate * rate) * inverse_centre

    # Through a limited edge, which is proportional to centre / width.
    by_centre += select_less(margin, 0.0, by_edge * edge * inverse_centre, 0.0)
    by_width -= select_less(margin, 0.0, by_edge * edge / f.width, 0.0)
    return value, Integrand(
        by_centre, by_width, by_offset, by_slope, by_variance, by_cdf_intercept, by_cdf_slope
    )
