"""Compute the evidence, the likelihood's integral over the prior: exact or estimated."""

import math
from typing import NamedTuple

import numpy as np
from scipy import linalg, special
lazy from scipy import optimize, stats

from fastladder.errors import ConvergenceError, InputError
from fastladder.execution.threads import serial_blas
from fastladder.inference.closed_form import ClosedForm
from fastladder.inference.fit import Fit
from fastladder.inference.target import Target
from fastladder.validation import Floats

_LOG_SQRT_TWO_PI = math.log(2 * math.pi) / 2
_NEGLIGIBLE_TRUNCATION_SD = 7.0  # a more distant bound removes under 1e-11 of the mass
_SOBOL_SETS, _SOBOL_POINTS = 8, 2048
_BATCH_COUNT = 25  # of consecutive draws, whose means are taken as independent
_MIN_OVERLAP_DRAWS = 20  # with less overlap, the error estimate is unreliable too


class Evidence(NamedTuple):
    """The natural logarithm of the evidence, and its numerical standard error."""

    log: float
    error: float


@serial_blas
def compute_normal_evidence(target: Target, mean: Floats, covariance_sqrt: Floats) -> Evidence:
    """Return the evidence of a posterior that is normal within its bounds.

    Its covariance is ``covariance_sqrt @ covariance_sqrt.T``.
    """
    clipped_mean = mean.clip(*target.bounds.T)
    whitened = np.linalg.solve(covariance_sqrt, clipped_mean - mean)
    log_density = target.log_posterior(clipped_mean) + whitened @ whitened / 2
    log_volume = np.linalg.slogdet(covariance_sqrt)[1] + len(mean) * _LOG_SQRT_TWO_PI
    log_probability, error = _compute_log_box_probability(
        target.bounds - mean[:, None], covariance_sqrt
    )
    return Evidence(float(log_density + log_volume + log_probability), error)


def _compute_log_box_probability(limits: Floats, covariance_sqrt: Floats) -> Evidence:
    """Return the log of a centred normal's mass within ``limits``, shape (ndim, 2).

    It is exact if at most one parameter is truncated. Otherwise each parameter is integrated
    conditional on the preceding ones, the most constrained first, over Sobol' points (Genz 1992).
    """
    z_scores = limits / np.linalg.norm(covariance_sqrt, axis=1)[:, None]
    truncated = np.flatnonzero(
        (z_scores[:, 0] > -_NEGLIGIBLE_TRUNCATION_SD) | (z_scores[:, 1] < _NEGLIGIBLE_TRUNCATION_SD)
    )
    log_masses = _compute_log_normal_mass(*z_scores[truncated].T)
    if len(truncated) < 2:
        return Evidence(float(log_masses.sum()), 0.0)

    truncated = truncated[log_masses.argsort()]
    factor = np.linalg.cholesky(covariance_sqrt[truncated] @ covariance_sqrt[truncated].T)
    sets = (
        stats.qmc.Sobol(len(truncated), seed=k).random(_SOBOL_POINTS) for k in range(_SOBOL_SETS)
    )
    uniform = np.concatenate(list(sets)).T.clip(1e-12, 1 - 1e-12)
    whitened = np.zeros_like(uniform)
    log_weights = np.zeros(uniform.shape[1])
    for k, row in enumerate(factor):
        low, high = (limits[truncated[k], :, None] - row @ whitened) / row[k]
        log_weights += _compute_log_normal_mass(low, high)
        whitened[k] = stats.truncnorm.ppf(uniform[k], low, high)
    largest = log_weights.max()
    estimates = np.exp(log_weights - largest).reshape(_SOBOL_SETS, -1).mean(axis=1)
    return Evidence(float(largest + np.log(estimates.mean())), _compute_relative_error(estimates))


def _compute_log_normal_mass(low: Floats, high: Floats) -> Floats:
    """Return the log of the unit normal's mass from ``low`` to ``high``, accurate in the tails."""
    flip = low + high > 0
    outer = special.log_ndtr(np.where(flip, -high, low))
    inner = special.log_ndtr(np.where(flip, -low, high))
    return inner + np.log(-np.expm1(outer - inner))


def _compute_relative_error(values: Floats) -> float:
    """Return the relative standard error of the mean of independent ``values``."""
    return float(values.std(ddof=1) / values.mean() / math.sqrt(len(values)))


@serial_blas
def compute_grid_evidence(target: Target, mixture: ClosedForm) -> Evidence:
    """Return the evidence of a ``mixture`` of normals on an even grid of the last parameter.

    It is the density at one component's centre, times that component's volume, over its weight.
    """
    last = target.ndim - 1
    k = mixture.weights.argmax()
    covariance_sqrt = (
        mixture.parameter_scales[k, :last, None]
        * mixture.covariance_sqrt[:last]
        * mixture.latent_scales[k]
    )
    grid_spacing = mixture.means[1, last] - mixture.means[0, last]
    log_volume = (
        np.linalg.slogdet(covariance_sqrt[:, :last])[1]
        + last * _LOG_SQRT_TWO_PI
        + math.log(grid_spacing)
    )
    log_density = target.log_posterior(mixture.means[k, : target.ndim])
    half_grid_mass = 2 * mixture.weights[::2].sum()
    log_evidence = log_density + log_volume - math.log(mixture.weights[k])
    return Evidence(float(log_evidence), float(abs(half_grid_mass - 1)))


@serial_blas
def estimate_bridge_evidence(fit: Fit) -> Evidence:
    """Estimate the evidence by bridge sampling (Meng & Wong 1996).

    A normal proposal is fitted to one half of the draws and bridged to the other half. The error
    is that of Fruehwirth-Schnatter (2004).
    """
    model = fit.model
    if fit.departures:
        raise InputError("These draws do not follow the model's density, so give no evidence.")
    training_draws, draws = np.array_split(fit.draws[list(model.names)].to_numpy(), 2)
    if len(draws) < 4 * _BATCH_COUNT:
        raise InputError(f"The evidence needs {8 * _BATCH_COUNT} draws, not {len(fit.draws)}.")
    mean = training_draws.mean(axis=0)
    cholesky_factor = _factorise_shrunk_covariance(
        training_draws - mean, model.initial_distribution.maxima[0].covariance
    )
    log_volume = np.log(cholesky_factor.diagonal()).sum() + model.ndim * _LOG_SQRT_TWO_PI

    def compute_log_ratios(points: Floats) -> Floats:
        whitened = linalg.solve_triangular(cholesky_factor, (points - mean).T, lower=True).T
        return model.log_posterior(points) + np.vecdot(whitened, whitened) / 2 + log_volume

    generator = np.random.default_rng([fit.seed, 1])  # a closed form's draws use fit.seed itself
    posterior_log_ratios = compute_log_ratios(draws)
    proposal_log_ratios = compute_log_ratios(
        mean + generator.standard_normal(draws.shape) @ cholesky_factor.T
    )

    def compute_imbalance(log_evidence: float) -> float:
        return math.fsum(
            special.expit(log_evidence - posterior_log_ratios)
            - special.expit(proposal_log_ratios - log_evidence)
        )

    low, high = posterior_log_ratios.min() - 100, posterior_log_ratios.max() + 100
    log_evidence = (
        optimize.brentq(compute_imbalance, low, high) if compute_imbalance(low) < 0 else low
    )
    posterior_terms = special.expit(log_evidence - posterior_log_ratios)
    if posterior_terms.sum() < _MIN_OVERLAP_DRAWS:
        raise ConvergenceError(
            f"The posterior is too far from a normal distribution for {len(fit.draws):,} draws to "
            "give its evidence. Take more draws, or use a nested sampler."
        )
    batches = np.array([batch.mean() for batch in np.array_split(posterior_terms, _BATCH_COUNT)])
    proposal_terms = special.expit(proposal_log_ratios - log_evidence)
    error = math.hypot(_compute_relative_error(batches), _compute_relative_error(proposal_terms))
    return Evidence(float(log_evidence), error)


def _factorise_shrunk_covariance(centred: Floats, reference: Floats) -> Floats:
    """Return the Cholesky factor of the draws' covariance, shrunk towards ``reference``.

    After whitening by ``reference``, correlations are retained as far as they exceed their noise.
    """
    reference_factor = np.linalg.cholesky(reference)
    whitened = linalg.solve_triangular(reference_factor, centred.T, lower=True)
    sd = whitened.std(axis=1)
    standardised = whitened / sd[:, None]
    identity = np.eye(len(sd))
    correlations = standardised @ standardised.T / len(centred) - identity
    noise = 2 * len(sd) * (len(sd) - 1) / len(centred)  # for products, half the draws count
    signal = np.sum(correlations**2)
    retained_fraction = 1 - noise / signal if signal > noise else 0.0
    return reference_factor * sd @ np.linalg.cholesky(identity + retained_fraction * correlations)
