"""Analyses of a hierarchical model, whose joint mode does not summarise its posterior.

At a fixed population spread tau the model has a regular mode, so an analysis at the mode is
averaged over the posterior of tau. A row's influence is measured on the posterior median instead.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from fastladder.execution.threads import ProgressCallback, report_progress
from fastladder.inference.closed_form import ClosedForm
from fastladder.ladder.analysis.row_removal import MIN_ONE_MINUS_LEVERAGE
from fastladder.ladder.data.schema import Role, get_column_indices
from fastladder.ladder.model.fit import LadderFit
from fastladder.ladder.model.model import Model
from fastladder.ladder.model.requirements import get_h0_index
from fastladder.validation import Floats, Mask

_QUADRATURE_NODE_COUNT = 5
_MAX_BATCH_VALUES = 2**19
_MAX_NEWTON_ITERATIONS = 20
_MEDIAN_TOLERANCE = 1e-10  # in 5 log10 H0
_CDF_BIN_COUNT = 20
_MIN_ESS_FRACTION = 0.5


class ConditionalModel(NamedTuple):
    """A model with a regular mode, and its quadrature weight."""

    weight: float
    model: Model


def build_conditional_models(fit: LadderFit) -> list[ConditionalModel]:
    """Return the fit's model at Gauss-Hermite quantiles of tau, or alone if it has no free tau."""
    model = fit.model
    indices = get_column_indices(model.parameters, Role.SELECTION_SPREAD)
    if not len(indices):
        return [ConditionalModel(1.0, model)]
    name = model.names[indices[0]]
    z_scores, weights = special.roots_hermitenorm(_QUADRATURE_NODE_COUNT)
    taus = np.quantile(fit.draws[name], special.ndtr(z_scores))
    return [
        ConditionalModel(float(weight), model.variant(fixed={name: float(tau)}))
        for weight, tau in zip(weights / weights.sum(), taus, strict=True)
    ]


def compute_median_shifts(fit: LadderFit, progress: ProgressCallback | None) -> Floats:
    """Return the shift of the median of 5 log10 H0 without each row, shape (rows,).

    The shift is NaN for a row that requires a full refit.
    """
    mixture = fit.model.closed_form()
    if mixture is None:
        return _compute_reweighted_shifts(fit, progress)
    return _compute_mixture_shifts(fit.model, mixture, progress)


def _compute_mixture_shifts(
    model: Model, mixture: ClosedForm, progress: ProgressCallback | None
) -> Floats:
    """Return the exact shifts for a mixture of normals over a grid of tau.

    Removing a row is a rank-one downdate of each component, whose weight is divided by that row's
    leave-one-out predictive density.
    """
    likelihood = model.likelihood
    noise = likelihood.noise.conditional
    h0_name = model.names[get_h0_index(model)]
    coefficient_names = likelihood.parameter_map.linear_names
    indices = [mixture.names.index(name) for name in coefficient_names]
    # No coefficient has a parameter scale: only the standardised deviations eta do.
    means, covariance_sqrt = mixture.means[:, indices], mixture.covariance_sqrt[indices]
    latent_variances = mixture.latent_scales.T**2
    h0_index = coefficient_names.index(h0_name)
    h0_means, h0_loadings = means[:, h0_index], covariance_sqrt[h0_index]
    h0_variances = h0_loadings**2 @ latent_variances
    with np.errstate(divide="ignore"):
        log_weights = np.log(mixture.weights)

    # Each row's datum and design given the other rows, in units of its conditional error.
    errors = noise.compute_precision_diagonal() ** -0.5
    y = errors * noise.solve(model.ladder.y)
    weighted_design = noise.solve_sparse(likelihood.system.design).tocsr()
    medians = np.full(len(y), np.nan)
    batch_count = math.ceil(len(y) * len(means) / _MAX_BATCH_VALUES)
    for rows in report_progress(np.array_split(np.arange(len(y)), batch_count), "Rows", progress):
        design = errors[rows, None] * weighted_design[rows].toarray()
        loadings = design @ covariance_sqrt
        one_minus_leverage = 1 - loadings**2 @ latent_variances
        is_regular = one_minus_leverage.min(axis=1) > MIN_ONE_MINUS_LEVERAGE
        one_minus_leverage = one_minus_leverage[is_regular]
        residuals = (y[rows, None] - design @ means.T)[is_regular]
        covariances = (loadings[is_regular] * h0_loadings) @ latent_variances
        log_predictive = (np.log(one_minus_leverage) - residuals**2 / one_minus_leverage) / 2
        medians[rows[is_regular]] = _solve_mixture_medians(
            special.softmax(log_weights - log_predictive, axis=1),
            h0_means - covariances * residuals / one_minus_leverage,
            np.sqrt(h0_variances + covariances**2 / one_minus_leverage),
        )
    return medians - mixture.estimate(h0_name).q50


def _solve_mixture_medians(weights: Floats, means: Floats, sds: Floats) -> Floats:
    """Return each mixture's median by Newton's method, or NaN if that does not converge.

    The arguments have shape (mixtures, components).
    """
    medians = np.average(means, axis=1, weights=weights)
    for _ in range(_MAX_NEWTON_ITERATIONS):
        z_scores = (medians[:, None] - means) / sds
        densities = np.vecdot(weights, np.exp(-(z_scores**2) / 2) / sds) / math.sqrt(2 * math.pi)
        steps = np.vecdot(weights, 0.5 - special.ndtr(z_scores)) / densities
        medians += steps
        if (converged := np.abs(steps) < _MEDIAN_TOLERANCE).all():
            break
    return np.where(converged, medians, np.nan)


def _compute_row_log_densities(model: Model, theta: Floats, precisions: Floats) -> Floats:
    """Return each row's log-density given the others, up to a constant, shape (draws, rows).

    ``precisions`` is the diagonal of the inverse covariance given the shared factors.
    """
    likelihood = model.likelihood
    noise, system = likelihood.noise, likelihood.system
    coefficients = likelihood.coefficients(theta)
    residuals = model.ladder.y[:, None] - system.design @ coefficients.T
    scatter_variances = np.zeros((1, len(precisions)))
    if noise.scatter_parameters:
        scatter_variances = np.array([*map(system.compute_scatter_variances, coefficients)])

    def compute_log_densities(values: Floats, variances: Floats, rows: Mask | slice) -> Floats:
        variances = variances + scatter_variances[:, rows]
        chi2 = values**2 / variances
        robust = noise.robust[rows]
        log_densities = -chi2 / 2
        log_densities[:, robust] = noise.distribution.compute_log_density(chi2[:, robust])
        return log_densities - np.log(variances) / 2

    conditional_residuals = noise.conditional.solve(residuals).T / precisions
    result = compute_log_densities(conditional_residuals, 1 / precisions, slice(None))
    if (rows := noise.transform.grouped_mask).any():
        # A light curve adds one contrast to its supernova, and changes that supernova's mean.
        means = noise.transform.compute_means(residuals).T[:, rows]
        variances = noise.transform.mean_variances[rows]
        weights = noise.conditional.solve(np.ones(len(rows)))[rows]
        other_variances = 1 / (1 / variances - weights**2 / precisions[rows])
        other_means = (
            means / variances - weights * conditional_residuals[:, rows]
        ) * other_variances
        chi2 = conditional_residuals[:, rows] ** 2 * precisions[rows]
        contrast_chi2 = chi2 - means**2 / variances + other_means**2 / other_variances
        result[:, rows] = (
            compute_log_densities(means, variances, rows)
            - compute_log_densities(other_means, other_variances, rows)
            - contrast_chi2 / 2
        )
    return result


def _compute_reweighted_shifts(fit: LadderFit, progress: ProgressCallback | None) -> Floats:
    """Return the shifts by importance sampling, with weights 1 / p(row | other rows, theta).

    Both medians come from the same draws, so most of their Monte Carlo error cancels.
    """
    model = fit.model
    draws = fit.draws[list(model.names)].to_numpy()
    draws = draws[np.argsort(draws[:, get_h0_index(model)])]
    edges = np.quantile(draws[:, get_h0_index(model)], np.linspace(0, 1, _CDF_BIN_COUNT + 1))
    precisions = model.likelihood.noise.conditional.compute_precision_diagonal()
    log_sums = np.full((_CDF_BIN_COUNT, len(precisions)), -np.inf)
    log_square_sums = np.full(len(precisions), -np.inf)
    bins = np.array_split(draws, _CDF_BIN_COUNT)
    for index in report_progress(range(_CDF_BIN_COUNT), "Draws", progress):
        batch_count = math.ceil(len(bins[index]) * len(precisions) / _MAX_BATCH_VALUES)
        for theta in np.array_split(bins[index], batch_count):
            log_weights = -_compute_row_log_densities(model, theta, precisions)
            peak = log_weights.max(axis=0)
            weights = np.exp(log_weights - peak)
            log_sums[index] = np.logaddexp(log_sums[index], peak + np.log(weights.sum(axis=0)))
            log_squares = 2 * peak + np.log((weights**2).sum(axis=0))
            log_square_sums = np.logaddexp(log_square_sums, log_squares)

    def interpolate_median(masses: Floats) -> float:
        return float(np.interp(masses.sum() / 2, np.r_[0, masses.cumsum()], edges))

    medians = np.array([interpolate_median(masses) for masses in special.softmax(log_sums, 0).T])
    shifts = medians - interpolate_median(np.array([len(bin_draws) for bin_draws in bins]))
    ess = np.exp(2 * special.logsumexp(log_sums, axis=0) - log_square_sums)
    return np.where(ess > _MIN_ESS_FRACTION * len(draws), shifts, np.nan)
