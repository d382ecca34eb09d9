"""The posterior standard deviation of H0, for a model and for that model without some rows.

It is exact where the posterior has a closed form. Otherwise the full posterior is sampled once,
and its draws are reweighted for each removal. A removal that changes the posterior too much for
that is sampled directly.
"""

import math
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from fastladder.distances import LOG_H0_PER_MAGNITUDE
from fastladder.errors import ConvergenceError
from fastladder.execution.threads import resolve_thread_count
from fastladder.ladder.analysis.bounded_normal import LogH0Estimate
from fastladder.ladder.analysis.row_removal import RowRemoval, estimate_log_h0
from fastladder.ladder.model.model import Model
from fastladder.ladder.model.requirements import get_h0_index
from fastladder.validation import Floats, Integers, Mask, as_count, as_seed

DEFAULT_DRAW_COUNT = 10_000  # that of ``Model.fit``
# Reweighting may multiply the Monte Carlo variance by _MAX_ERROR_INFLATION, so it gets more draws.
_REWEIGHTED_DRAW_FACTOR = 3
_MAX_ERROR_INFLATION = 3.0
_MIN_ESS_FRACTION = 0.4
_MAX_SD_RATIO = 1.2  # a wider posterior has tails that the full posterior's draws do not reach


class ErrorSampling(NamedTuple):
    """The arguments of ``Model.fit`` for an error with no closed form; ``draws=0`` omits it."""

    draws: int
    seed: int
    threads: int | None

    @classmethod
    def from_arguments(cls, draws: int, seed: int, threads: int | None) -> Self:
        """Return the validated settings."""
        resolve_thread_count(threads)
        return cls(as_count("draws", draws, 0), as_seed(seed), threads)


def estimate_with_posterior_error(model: Model, sampling: ErrorSampling) -> LogH0Estimate:
    """Return the estimate of ``estimate_log_h0``, with the errors of the posterior."""
    estimate = estimate_log_h0(model, sampling.draws or DEFAULT_DRAW_COUNT, *sampling[1:])
    return _sample_error(estimate, model, sampling) if math.isnan(estimate.h0_sd) else estimate


def _sample_error(estimate: LogH0Estimate, model: Model, sampling: ErrorSampling) -> LogH0Estimate:
    """Return ``estimate`` with the errors of a fit of ``model``, or with a note if that fails."""
    if not sampling.draws:
        return estimate._replace(sd=math.nan)
    try:
        fit = model.fit(*sampling)
    except ConvergenceError as error:
        return estimate._replace(sd=math.nan, note=str(error))
    h0 = fit.h0
    interval = "68% of H0 is within {q16} to {q84}.".format(**h0.rounded())
    return estimate._replace(
        sd=fit.estimate(model.names[get_h0_index(model)]).sd,
        h0_sd=h0.sd,
        note=f"Long tails affect sd; {interval}" if h0.has_long_tails else "",
    )


def _compute_variance(values: Floats, weights: Floats) -> tuple[float, float]:
    """Return the weighted variance, and its squared relative error for independent draws."""
    squares = (values - weights @ values) ** 2
    variance = float(weights @ squares)
    return variance, float(weights**2 @ (squares / variance - 1) ** 2)


class _ReweightedDraws:
    """Draws of the full posterior, as the proposal for importance sampling."""

    def __init__(self, model: Model, theta: Floats) -> None:
        self._model = model
        self.theta = theta
        self._log_h0 = theta[:, get_h0_index(model)].copy()
        self._h0 = np.exp(LOG_H0_PER_MAGNITUDE * self._log_h0)
        uniform_weights = np.full(len(theta), 1 / len(theta))
        self._variance, self._squared_error = _compute_variance(self._h0, uniform_weights)
        self.full_errors = float(self._log_h0.std()), math.sqrt(self._variance)

    @cached_property
    def _precision(self) -> Floats:
        return np.linalg.pinv(np.atleast_2d(np.cov(self.theta.T)), hermitian=True)

    @cached_property
    def _log_prior(self) -> Floats:
        return np.asarray(self._model.log_prior(self.theta))

    def _compute_unused_log_weights(self, unused_mask: Mask) -> Floats:
        """Return the log-weights that marginalise the parameters on which no row is left.

        Any normalised conditional density may replace their prior without changing the posterior
        of the others. The normal one that matches the draws keeps the weights nearly uniform.
        """
        gradients = self.theta @ self._precision[:, unused_mask]
        gradients -= gradients.mean(axis=0)
        covariance = np.linalg.inv(self._precision[np.ix_(unused_mask, unused_mask)])
        pinned_theta = np.where(unused_mask, self.theta[0], self.theta)
        unused_log_prior = self._log_prior - self._model.log_prior(pinned_theta)
        return np.asarray(-np.vecdot(gradients @ covariance, gradients) / 2 - unused_log_prior)

    def compute_errors(self, log_weights: Floats, unused_mask: Mask) -> tuple[float, float] | None:
        """Return the sd of 5 log10 H0 and of H0, or None if the weights are too uneven."""
        if unused_mask.any():
            log_weights = log_weights + self._compute_unused_log_weights(unused_mask)
        if not np.isfinite(log_weights).all():
            return None
        weights = np.exp(log_weights - log_weights.max())
        weights /= weights.sum()
        if 1 / (weights @ weights) < _MIN_ESS_FRACTION * len(weights):
            return None
        variance, squared_error = _compute_variance(self._h0, weights)
        if (
            variance > _MAX_SD_RATIO**2 * self._variance
            or squared_error > _MAX_ERROR_INFLATION * self._squared_error
        ):
            return None
        return math.sqrt(_compute_variance(self._log_h0, weights)[0]), math.sqrt(variance)


class RemovalEstimator:
    """Estimates H0, with the errors of the posterior, without given rows of a model."""

    def __init__(self, model: Model, sampling: ErrorSampling) -> None:
        self._model = model
        self._sampling = sampling
        self._removal = RowRemoval(model)

    @cached_property
    def full_estimate(self) -> LogH0Estimate:
        """The estimate with all rows, whose ``h0_sd`` is set only if it needs no further draws."""
        draws, seed, threads = self._sampling
        return estimate_log_h0(self._model, draws or DEFAULT_DRAW_COUNT, seed, threads)

    @cached_property
    def _draws(self) -> _ReweightedDraws | None:
        draws, seed, threads = self._sampling
        if not draws:
            return None
        try:
            fit = self._model.fit(_REWEIGHTED_DRAW_FACTOR * draws, seed, threads)
        except ConvergenceError:
            return None
        theta = np.ascontiguousarray(fit.draws[list(self._model.names)].to_numpy())
        return _ReweightedDraws(self._model, theta)

    def estimate_with_all_rows(self) -> LogH0Estimate:
        """Return ``full_estimate`` with errors from the draws that are reweighted for removals."""
        if not math.isnan(self.full_estimate.h0_sd):
            return self.full_estimate
        errors = self._draws.full_errors if self._draws else (math.nan, math.nan)
        return LogH0Estimate(self.full_estimate.value, *errors)

    def _reweight_draws(self, removed_indices: Integers) -> tuple[float, float] | None:
        change = self._removal.build_likelihood_change(removed_indices)
        if change is None or self._draws is None:
            return None
        return self._draws.compute_errors(
            change.evaluate_log_ratio(self._draws.theta), change.unused_mask
        )

    def estimate_without(self, removed_indices: Integers) -> LogH0Estimate:
        """Return the estimate without the rows ``removed_indices`` of ``model.ladder``."""
        draws, seed, threads = self._sampling
        reduced_model = None
        estimate = self._removal.update_estimate(removed_indices)
        if estimate is None:
            reduced_model = self._removal.build_reduced_model(removed_indices)
            estimate = estimate_log_h0(reduced_model, draws or DEFAULT_DRAW_COUNT, seed, threads)
        if not math.isnan(estimate.h0_sd):
            return estimate
        if not draws:
            return estimate._replace(sd=math.nan)
        if errors := self._reweight_draws(removed_indices):
            return LogH0Estimate(estimate.value, *errors)
        reduced_model = reduced_model or self._removal.build_reduced_model(removed_indices)
        return _sample_error(estimate, reduced_model, self._sampling)
