"""The likelihood of Type II-P supernovae as standardised candles, vectorised over supernovae.

A supernova at distance modulus d, with true velocity u, colour c* and a/e a*, has the magnitude

    m* = intercept + d - slope ln u + beta c* + gamma a* + scatter,      slope = alpha / ln 10,

where the intercept has absorbed the pivots. We observe m, v, c and a, each with normal noise, and
that of m and c is correlated. N(x | mean, variance) is the normal density, Phi its distribution
function, and ``by_x`` the derivative of the log-likelihood with respect to x.
"""

import math
from typing import NamedTuple

from fastladder_kernels.maths.elementary import log
from fastladder_kernels.maths.normal import LOG_SQRT_TWO_PI, compute_cdf, compute_log_cdf, exp
from fastladder_kernels.runtime.compilation import compile_inline
from fastladder_kernels.runtime.memory import Pointer, allocate_stack, get_address, get_pointer
from fastladder_kernels.runtime.simd import (
    WIDTH,
    Vector,
    broadcast,
    fma,
    load,
    select_less,
    sqrt,
    sum_lanes,
)
from fastladder_kernels.terms import candle_layout as layout
from fastladder_kernels.terms.candle_integral import (
    MAX_NODES,
    WORKSPACE_SIZE,
    Integrand,
    integrate_velocity,
)
from fastladder_kernels.terms.candle_layout import (
    INDICES,
    SLOT_COUNT,
    Parameters,
    Supernovae,
    add_to_slot,
)

_DETECTION_FLOOR = 1e-4


def evaluate_classical(
    theta: Pointer, gradient: Pointer, floats: Pointer, integers: Pointer
) -> float:
    """Return ln L, taking the observed v, c and a as true and propagating their errors.

    L = N(r | 0, V),    r = m - d - intercept + slope ln v - beta c - gamma a,
    V = var(m - d) + scatter² + slope² var(v) / v² + beta² var(c) + gamma² var(a).
    """
    p = layout.read_parameters(theta, floats, integers)
    sums = allocate_stack(SLOT_COUNT * WIDTH)
    workspace = allocate_stack(WIDTH)
    value = broadcast(0.0)
    layout.clear_slots(sums)
    for block in range(integers[layout.BLOCK_COUNT]):
        s = layout.read_block(floats, block)
        offsets = layout.gather_host_offsets(theta, integers, block, workspace)
        distance = fma(offsets, s.shared_error, s.distance)
        log_v = log(s.v)
        log_v_variance = s.v_variance / (s.v * s.v)
        r = s.magnitude - distance - p.intercept + p.slope * log_v - p.beta * s.c - p.gamma * s.a
        variance = s.variance + p.scatter_variance + p.slope**2 * log_v_variance
        variance += p.beta**2 * s.c_variance + p.gamma**2 * s.a_variance
        precision = 1.0 / variance
        value -= s.multiplicity * fma(fma(r * r, precision, log(variance)), 0.5, LOG_SQRT_TWO_PI)
        if get_address(gradient):
            weighted_residual = s.multiplicity * r * precision  # -by_r = r / V
            excess = (
                weighted_residual * r - s.multiplicity
            ) * precision  # 2 by_V = r² / V² - 1 / V
            add_to_slot(sums, layout.INTERCEPT, weighted_residual)
            add_to_slot(
                sums, layout.SLOPE, excess * log_v_variance * p.slope - weighted_residual * log_v
            )
            add_to_slot(sums, layout.BETA, excess * s.c_variance * p.beta + weighted_residual * s.c)
            add_to_slot(
                sums, layout.GAMMA, excess * s.a_variance * p.gamma + weighted_residual * s.a
            )
            add_to_slot(sums, layout.SCATTER, 0.5 * excess)
            if integers[layout.HAS_SHARED_ERRORS]:
                layout.add_to_hosts(
                    gradient, integers, block, weighted_residual * s.shared_error, workspace
                )
    if get_address(gradient):
        layout.add_to_gradient(gradient, floats, integers, p, sums)
    return sum_lanes(value)


class _Observable(NamedTuple):
    """One of v, c and a alone: x = x* + N(0, noise), where x* is N(mean, W) in the population.

    Given x, the true value x* is N(posterior_mean, W shrinkage). With g = ``weighted_deviation``,
    ln N(x | mean, noise + W) has the derivatives g by the mean and (g² - precision) / 2 by W, and
    ``posterior_mean`` has the derivatives ``shrinkage`` and ``shrinkage`` g.
    """

    population_variance: float  # W, the square of the population's width
    deviation: Vector  # x - mean
    precision: Vector  # 1 / (noise + W)
    weighted_deviation: Vector  # deviation precision
    shrinkage: Vector  # noise precision
    posterior_mean: Vector  # mean + W weighted_deviation


@compile_inline
def _condition_observable(
    observed: Vector, noise: Vector, mean: float, width: float
) -> _Observable:
    population_variance = width**2
    deviation = observed - mean
    precision = 1.0 / (noise + population_variance)
    weighted_deviation = deviation * precision
    posterior_mean = fma(weighted_deviation, population_variance, mean)
    return _Observable(
        population_variance,
        deviation,
        precision,
        weighted_deviation,
        noise * precision,
        posterior_mean,
    )


@compile_inline
def _compute_log_marginal(
    p: Parameters,
    s: Supernovae,
    distance: Vector,
    is_outlier: bool,
    floats: Pointer,
    integers: Pointer,
    workspace: Pointer,
    derivatives: Pointer,
    with_gradient: bool,
) -> Vector:
    """Return ln p(m, v, c, a), with the true values integrated over u > 0, any c*, and a* > 0.

        p = N(v | v_mean, var(v) + W_v) N(c | c_mean, var(c) + W_c) N(a | a_mean, var(a) + W_a) I

    I is the density of m given the rest, the integral of ``candle_integral``. Given c, a and u,

        coupling = cov(m, c) + beta W_c                         the total covariance of m and c
        partial  = noise + beta² W_c - coupling² c.precision    the variance of m for known a*
        variance = partial + gamma² A,  A = W_a a.shrinkage     and for unknown a*
        r        = offset + slope ln u                          m minus its expectation
        offset   = m - d - intercept - beta c_mean
                   - coupling c.weighted_deviation - gamma a.posterior_mean

    Given r too, a* is N(a.posterior_mean + gamma A r / variance, 1 / inverse_sd²), with
    inverse_sd² = variance / (A partial). So P(a* > 0) = Phi(cdf_intercept + cdf_slope r), where

        cdf_intercept = a.posterior_mean inverse_sd,   cdf_slope = gamma A inverse_sd / variance.

    If ``is_outlier``, each of the four variances is 1, scatter included.
    """
    if is_outlier:
        noise = broadcast(1.0)
        covariance = broadcast(0.0)
        v_noise = broadcast(floats[layout.OUTLIER_VARIANCES])
        c_noise = broadcast(floats[layout.OUTLIER_VARIANCES + 1])
        a_noise = broadcast(floats[layout.OUTLIER_VARIANCES + 2])
        rule = get_pointer(floats, layout.LEGENDRE_RULE)
        node_count = MAX_NODES
    else:
        noise = s.variance + p.scatter_variance
        covariance = s.covariance
        v_noise, c_noise, a_noise = s.v_variance, s.c_variance, s.a_variance
        rule = get_pointer(floats, layout.HERMITE_RULE)
        node_count = integers[layout.NODE_COUNT]

    v = _condition_observable(s.v, v_noise, p.v_mean, p.v_width)
    c = _condition_observable(s.c, c_noise, p.c_mean, p.c_width)
    a = _condition_observable(s.a, a_noise, p.a_mean, p.a_width)
    chi2 = (
        v.deviation * v.weighted_deviation
        + c.deviation * c.weighted_deviation
        + a.deviation * a.weighted_deviation
    )
    value = fma(log(v.precision * c.precision * a.precision) - chi2, 0.5, -3 * LOG_SQRT_TWO_PI)

    coupling = covariance + p.beta * c.population_variance
    a_variance = fma(a.shrinkage, a.population_variance, 1e-30)  # A, kept from zero for an exact a
    partial = noise + p.beta**2 * c.population_variance - coupling * coupling * c.precision
    variance = fma(a_variance, p.gamma**2, partial)
    precision = 1.0 / variance
    offset = s.magnitude - distance - (p.intercept + p.beta * p.c_mean)
    offset -= coupling * c.weighted_deviation + p.gamma * a.posterior_mean
    inverse_sd = sqrt(variance / (a_variance * partial))
    cdf_intercept = a.posterior_mean * inverse_sd
    cdf_slope_per_gamma = a_variance * inverse_sd * precision
    cdf_slope = cdf_slope_per_gamma * p.gamma
    v_shrinkage_sqrt = sqrt(v.shrinkage)
    integrand = Integrand(
        v.posterior_mean,
        v_shrinkage_sqrt * p.v_width,
        offset,
        broadcast(p.slope),
        variance,
        cdf_intercept,
        cdf_slope,
    )
    integral, by = integrate_velocity(integrand, is_outlier, rule, node_count, workspace)
    if not with_gradient:
        return value + integral

    # Reverse-mode differentiation. cdf_intercept, cdf_slope and inverse_sd are products of
    # powers, so derivatives by their logarithms are simpler.
    by_log_cdf_slope = by.cdf_slope * cdf_slope
    by_log_square = 0.5 * fma(by.cdf_intercept, cdf_intercept, by_log_cdf_slope)  # of inverse_sd
    by_variance = fma(by_log_square - by_log_cdf_slope, precision, by.variance)
    by_partial = by_variance - by_log_square / partial
    by_a_variance = by_variance * p.gamma**2 + (by_log_cdf_slope - by_log_square) / a_variance
    by_a_mean = by.cdf_intercept * inverse_sd - by.residual_offset * p.gamma
    by_gamma = (
        2.0 * p.gamma * a_variance * by_variance
        + by.cdf_slope * cdf_slope_per_gamma
        - by.residual_offset * a.posterior_mean
    )

    # With b = beta - coupling c.precision: d partial = b² dW_c + 2 b W_c d beta, and
    # -d offset = b (d c_mean + c.weighted_deviation dW_c) + c.posterior_mean d beta.
    b = p.beta - coupling * c.precision
    by_beta = 2.0 * c.population_variance * b * by_partial - by.residual_offset * c.posterior_mean

    # Twice the derivatives by each W, with dA = a.shrinkage² dW_a; times a width, by that width.
    v_excess = (
        v.weighted_deviation * fma(by.centre, 2.0 * v.shrinkage, v.weighted_deviation) - v.precision
    )
    c_excess = (
        c.weighted_deviation * c.weighted_deviation
        - c.precision
        + 2.0 * b * (by_partial * b - by.residual_offset * c.weighted_deviation)
    )
    a_excess = a.weighted_deviation * a.weighted_deviation - a.precision
    a_excess += 2.0 * a.shrinkage * (by_a_mean * a.weighted_deviation + by_a_variance * a.shrinkage)

    layout.clear_slots(derivatives)
    add_to_slot(derivatives, layout.INTERCEPT, 0.0 - by.residual_offset)
    add_to_slot(derivatives, layout.SLOPE, by.slope)
    add_to_slot(derivatives, layout.BETA, by_beta)
    add_to_slot(derivatives, layout.GAMMA, by_gamma)
    if not is_outlier:
        add_to_slot(derivatives, layout.SCATTER, by_partial)
    add_to_slot(derivatives, layout.V_MEAN, fma(by.centre, v.shrinkage, v.weighted_deviation))
    add_to_slot(derivatives, layout.C_MEAN, c.weighted_deviation - by.residual_offset * b)
    add_to_slot(derivatives, layout.A_MEAN, fma(by_a_mean, a.shrinkage, a.weighted_deviation))
    add_to_slot(
        derivatives,
        layout.V_WIDTH,
        v_excess * p.v_width + by.width * v.shrinkage * v_shrinkage_sqrt,
    )
    add_to_slot(derivatives, layout.C_WIDTH, c_excess * p.c_width)
    add_to_slot(derivatives, layout.A_WIDTH, a_excess * p.a_width)
    return value + integral


@compile_inline
def _compute_log_selection(
    p: Parameters, s: Supernovae, log_v_mean: float, derivatives: Pointer, with_gradient: bool
) -> Vector:
    """Return ln of the probability to detect this supernova, over that of any at its distance.

        Phi(z_score) / (Phi(z_limit) + 1e-4),   z_score = (depth - m) / roll_off,
                                                z_limit = (depth - mean_magnitude - d) / sqrt(V)

    With ln u linearised about the population's mean, the magnitudes at d have mean and variance

        mean_magnitude = intercept - slope ln v_mean + beta c_mean + gamma a_mean,
        V = var(m - d) + scatter² + roll_off² + (slope v_width / v_mean)² + beta² W_c + gamma² W_a.
    """
    z_score = (p.depth - s.magnitude) * (1.0 / p.roll_off)
    log_detected, by_z_score = compute_log_cdf(z_score)

    log_v_width = p.v_width / p.v_mean
    from_v = p.slope * log_v_width
    from_c = p.beta * p.c_width
    from_a = p.gamma * p.a_width
    intrinsic = p.scatter_variance + p.roll_off**2 + from_v**2 + from_c**2 + from_a**2
    inverse_sd = sqrt(1.0 / (fma(s.shared_error, s.shared_error, s.variance) + intrinsic))
    mean_magnitude = p.intercept - p.slope * log_v_mean + p.beta * p.c_mean + p.gamma * p.a_mean
    z_limit = (p.depth - mean_magnitude - s.distance) * inverse_sd
    probability, density = compute_cdf(z_limit)
    value = log_detected - log(probability + _DETECTION_FLOOR)
    if not with_gradient:
        return value

    by_depth = by_z_score * (1.0 / p.roll_off)  # of the numerator
    by_mean = density / (probability + _DETECTION_FLOOR) * inverse_sd
    excess = by_mean * z_limit * inverse_sd  # 2 by_V
    by_v_mean = (excess * from_v**2 + by_mean * p.slope) * (-1.0 / p.v_mean)
    add_to_slot(derivatives, layout.INTERCEPT, by_mean)
    add_to_slot(derivatives, layout.SLOPE, excess * (from_v * log_v_width) - by_mean * log_v_mean)
    add_to_slot(derivatives, layout.BETA, excess * (from_c * p.c_width) + by_mean * p.c_mean)
    add_to_slot(derivatives, layout.GAMMA, excess * (from_a * p.a_width) + by_mean * p.a_mean)
    add_to_slot(derivatives, layout.SCATTER, 0.5 * excess)
    add_to_slot(derivatives, layout.V_MEAN, by_v_mean)
    add_to_slot(derivatives, layout.C_MEAN, by_mean * p.beta)
    add_to_slot(derivatives, layout.A_MEAN, by_mean * p.gamma)
    add_to_slot(derivatives, layout.V_WIDTH, excess * (from_v * p.slope / p.v_mean))
    add_to_slot(derivatives, layout.C_WIDTH, excess * (from_c * p.beta))
    add_to_slot(derivatives, layout.A_WIDTH, excess * (from_a * p.gamma))
    add_to_slot(derivatives, layout.DEPTH, by_depth - by_mean)
    add_to_slot(derivatives, layout.ROLL_OFF, excess * p.roll_off - by_depth * z_score)
    return value


@compile_inline
def _compute_log_mixture(inlier: Vector, outlier: Vector, fraction: float) -> tuple[Vector, Vector]:
    """Return ln((1 - fraction) e^inlier + fraction e^outlier), and the second term's weight."""
    inlier = inlier + math.log1p(-fraction)
    outlier = outlier + math.log(fraction)
    maximum = select_less(inlier, outlier, outlier, inlier)
    odds = exp((inlier - maximum) + (outlier - maximum))  # the smaller over the larger
    return maximum + log(1.0 + odds), select_less(inlier, outlier, 1.0, odds) / (1.0 + odds)


@compile_inline
def _sum_hierarchical(
    theta: Pointer, gradient: Pointer, floats: Pointer, integers: Pointer, with_gradient: bool
) -> float:
    p = layout.read_parameters(theta, floats, integers)
    if p.v_mean <= 0.0:
        return -math.inf
    log_v_mean = math.log(p.v_mean)
    indices = get_pointer(integers, INDICES)
    has_selection = indices[layout.DEPTH] >= 0
    has_outliers = indices[layout.OUTLIERS] >= 0
    fraction = math.exp(layout.LN10 * theta[indices[layout.OUTLIERS]]) if has_outliers else 0.0
    sums = allocate_stack(SLOT_COUNT * WIDTH)
    derivatives = allocate_stack(2 * SLOT_COUNT * WIDTH)
    outlier_derivatives = get_pointer(derivatives, SLOT_COUNT * WIDTH)
    workspace = allocate_stack(WORKSPACE_SIZE)
    value = broadcast(0.0)
    layout.clear_slots(sums)
    for block in range(integers[layout.BLOCK_COUNT]):
        s = layout.read_block(floats, block)
        offsets = layout.gather_host_offsets(theta, integers, block, workspace)
        distance = fma(offsets, s.shared_error, s.distance)
        log_l = outlier_log_l = outlier_weight = broadcast(0.0)
        # The outliers' part, if any, and then the inliers': a loop compiles the integral once.
        for part in range(1 if has_outliers else 0, -1, -1):
            is_outlier = part == 1
            part_derivatives = outlier_derivatives if is_outlier else derivatives
            outlier_log_l = log_l
            log_l = _compute_log_marginal(
                p,
                s,
                distance,
                is_outlier,
                floats,
                integers,
                workspace,
                part_derivatives,
                with_gradient,
            )
        by_distance = load(derivatives, layout.INTERCEPT * WIDTH)  # selection ignores the offset
        if has_selection:
            log_l += _compute_log_selection(p, s, log_v_mean, derivatives, with_gradient)
        if has_outliers:
            log_l, outlier_weight = _compute_log_mixture(log_l, outlier_log_l, fraction)
        value = fma(s.multiplicity, log_l, value)
        if not with_gradient:
            continue
        if has_outliers:  # each derivative is the two parts', weighted by their probabilities
            outlier_by_distance = load(outlier_derivatives, layout.INTERCEPT * WIDTH)
            by_distance += outlier_weight * (outlier_by_distance - by_distance)
            for slot in range(SLOT_COUNT):
                difference = load(outlier_derivatives, slot * WIDTH) - load(
                    derivatives, slot * WIDTH
                )
                add_to_slot(derivatives, slot, outlier_weight * difference)
            add_to_slot(
                derivatives,
                layout.OUTLIERS,
                (outlier_weight - fraction) * (layout.LN10 / (1.0 - fraction)),
            )
        for slot in range(SLOT_COUNT):
            add_to_slot(sums, slot, s.multiplicity * load(derivatives, slot * WIDTH))
        if integers[layout.HAS_SHARED_ERRORS]:
            by_offset = s.multiplicity * by_distance * s.shared_error
            layout.add_to_hosts(gradient, integers, block, by_offset, workspace)
    if with_gradient:
        layout.add_to_gradient(gradient, floats, integers, p, sums)
    return sum_lanes(value)


def evaluate_hierarchical(
    theta: Pointer, gradient: Pointer, floats: Pointer, integers: Pointer
) -> float:
    """Return ln L, with the true v, c and a from normal populations and integrated out.

    L = (1 - fraction) p S + fraction p_outlier, with p from ``_compute_log_marginal`` and S from
    ``_compute_log_selection``.
    """
    if get_address(gradient):  # two copies, so that the compiler strips one of all its derivatives
        return _sum_hierarchical(theta, gradient, floats, integers, True)
    return _sum_hierarchical(theta, gradient, floats, integers, False)
