"""Posteriors represented by Markov chains, with their convergence diagnostics.

The bulk effective sample size and rank-normalised R-hat (Vehtari et al. 2021) equal ArviZ's. They
are computed here because ArviZ's take as long as the sampling, and importing it takes longer.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from scipy import special

from fastladder.execution.threads import serial_blas
from fastladder.inference.closed_form import QUANTILES, Estimate, SampledEstimate
from fastladder.validation import Floats

_MIN_SPLIT_CHAIN_LENGTH = 4  # draws in half a chain
_INITIAL_LAG_COUNT = 16  # usually enough for NUTS, and faster than a Fourier transform


@serial_blas
def compute_ess_and_r_hat(values: Floats) -> Floats:
    """Return the ESS and R-hat, (names, 2), of ``values``, (names, chains, draws).

    They are NaN where they are undefined.
    """
    half = values.shape[2] // 2
    size = 2 * half * values.shape[1]
    z_scores = special.ndtri((np.arange(2, 2 * size + 1) / 2 - 3 / 8) / (size + 1 / 4))
    result = np.full((len(values), 2), np.nan)
    if half < _MIN_SPLIT_CHAIN_LENGTH:
        return result
    with np.errstate(invalid="ignore", divide="ignore"):  # a stuck chain has no variance
        for row, chains in zip(result, values, strict=True):
            halves = np.concatenate([chains[:, :half], chains[:, -half:]])
            bulk, tails = _rank_normalise(halves, z_scores)
            row[:] = _compute_ess(bulk), np.maximum(_compute_r_hat(bulk), _compute_r_hat(tails))
    return result


def _rank_normalise(draws: Floats, z_scores: Floats) -> Floats:
    """Return the z-scores of the ranks of ``draws``, and of their distances from the median."""
    flat = draws.ravel()
    order = flat.argsort()
    ordered = flat[order]
    middle = len(flat) // 2
    distances = np.abs(ordered - (ordered[middle - 1] + ordered[middle]) / 2)
    outwards = distances.argsort(kind="stable")  # which has only two sorted runs to merge
    bulk, tails = result = np.empty((2, len(flat)))
    bulk[order] = _assign_rank_scores(ordered, z_scores)
    tails[order[outwards]] = _assign_rank_scores(distances[outwards], z_scores)
    return result.reshape(2, *draws.shape)


def _assign_rank_scores(ordered: Floats, z_scores: Floats) -> Floats:
    """Look up ``z_scores``, given for each integer and half rank; ties get their mean rank."""
    edges = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1], [True]]))
    return z_scores[edges[:-1] + edges[1:] - 1].repeat(edges[1:] - edges[:-1])


def _compute_r_hat(chains: Floats) -> float:
    length = chains.shape[1]
    means = chains.mean(axis=1)
    centred = chains - means[:, None]
    within = np.vecdot(centred, centred).mean() / (length - 1)
    return float(np.sqrt(means.var(ddof=1) / within + (length - 1) / length))


def _compute_ess(chains: Floats) -> float:
    """Return the ESS by Geyer's initial monotone sequence of paired autocorrelations."""
    length = chains.shape[1]
    means = chains.mean(axis=1)
    centred = chains - means[:, None]
    if chains.min() == chains.max():
        return chains.size
    max_lags = 2 * max((length - 1) // 2, 1)
    for lags in min(max_lags, _INITIAL_LAG_COUNT), max_lags:
        covariances = _compute_autocovariances(centred, lags)
        within = covariances[0] * length / (length - 1)
        correlations = 1 - (within - covariances) / (covariances[0] + means.var(ddof=1))
        correlations[0] = 1.0
        pairs = correlations[::2] + correlations[1::2]
        if (ends := np.flatnonzero(pairs <= 0)).size:
            break
    end = ends[0] if ends.size else len(pairs) - 1
    last = correlations[2 * end] if pairs[end] >= 0 else max(correlations[2 * end], 0.0)
    autocorrelation_time = 2 * np.minimum.accumulate(pairs[:end]).sum() - 1 + last
    return float(chains.size / max(autocorrelation_time, 1 / np.log10(chains.size)))


def _compute_autocovariances(centred: Floats, lags: int) -> Floats:
    """Return the autocovariances at the first ``lags`` lags, averaged over the chains."""
    length = centred.shape[1]
    if lags <= _INITIAL_LAG_COUNT:
        sums = [np.vecdot(centred[:, lag:], centred[:, : length - lag]) for lag in range(lags)]
        return np.sum(sums, axis=1) / centred.size
    period = 1 << (2 * length - 1).bit_length()
    power = np.abs(np.fft.rfft(centred, period)) ** 2
    return np.fft.irfft(power.sum(axis=0))[:lags] / centred.size


MAX_R_HAT = 1.01
MIN_ESS = 400
_BATCHES_PER_CHAIN = 16
_QUANTILE_STEP = 0.04  # in probability, for the slope of the quantile function
# Limits on the relative Monte Carlo error of H0's quoted error, times sqrt(requested draws):
_SD_TOLERANCE = 1.5  # NUTS gives about 1 for a normal posterior
_INTERVAL_TOLERANCE = 0.8
_MAX_PRECISION_DRAWS = 10_000  # more requested draws do not tighten those limits


@dataclass
class Chains:
    """Draws of shape (names, chains, draws), with the divergences and steps after the warm-up."""

    names: Sequence[str]
    values: Floats
    divergences: int
    steps: int
    method: str = "NUTS"

    @classmethod
    def from_columns(
        cls, columns: Mapping[str, Floats], method: str, divergences: int = 0, steps: int = 0
    ) -> Self:
        """Return the chains of ``columns``, which holds draws of shape (chains, draws) by name."""
        return cls(list(columns), np.array(list(columns.values())), divergences, steps, method)

    @cached_property
    def diagnostics(self) -> pd.DataFrame:
        """Bulk effective sample size and rank-normalised R-hat (Vehtari et al. 2021)."""
        return pd.DataFrame(
            compute_ess_and_r_hat(self.values), index=self.names, columns=["ess", "r_hat"]
        )

    def compute_growth_factor(self, min_ess: int = 0) -> tuple[float, str]:
        """Return the factor by which to extend the run (1 if it has converged), and the reason."""
        table = self.diagnostics.fillna({"ess": 1.0, "r_hat": np.inf})
        needs_min_ess = table.index == "H0" if "H0" in table.index else True
        ess_ratio = np.where(needs_min_ess, max(min_ess, MIN_ESS), MIN_ESS) / table["ess"]
        if ess_ratio.max() > 1:
            name = ess_ratio.idxmax()
            return min(
                1.15 * ess_ratio.max(), 8
            ), f"{name} has {table.ess[name]:.0f} effective draws"
        name = table["r_hat"].idxmax()
        growth = 2 if table.r_hat[name] > MAX_R_HAT else 1
        return growth, f"{name} has R-hat {table.r_hat[name]:.3f}"

    def compute_precision_growth_factor(self, requested_draws: int) -> float:
        """Return the factor by which to extend the run until ``Estimate.error`` of H0 is precise.

        Its Monte Carlo error comes from the dispersion of its values in consecutive batches.
        """
        if "H0" not in self.names:
            return 1
        estimate = self.estimate("H0")
        draws = self.values[self.names.index("H0")]
        batch_length = draws.shape[1] // _BATCHES_PER_CHAIN
        batches = draws[:, : batch_length * _BATCHES_PER_CHAIN].reshape(-1, batch_length)
        if estimate.has_long_tails:
            # Linearised, since a batch that lies in a tail has quantiles far from the run's.
            tail_fractions = (
                (batches < estimate.q16).mean(axis=1),
                (batches > estimate.q84).mean(axis=1),
            )
            probabilities = np.add.outer(QUANTILES[::2], [-_QUANTILE_STEP, _QUANTILE_STEP])
            slopes = np.ptp(np.quantile(draws, probabilities), axis=1) / (2 * _QUANTILE_STEP)
            errors = slopes @ tail_fractions / 2
            tolerance = _INTERVAL_TOLERANCE
        else:
            errors = np.sqrt(((batches - estimate.mean) ** 2).mean(axis=1))
            tolerance = _SD_TOLERANCE
        relative_variance = errors.var(ddof=1) / len(errors) / estimate.error**2
        ratio = float(relative_variance * min(requested_draws, _MAX_PRECISION_DRAWS) / tolerance**2)
        return min(1.15 * ratio, 8) if ratio > 1 else 1

    @property
    def pooled_draws(self) -> Floats:
        """The draws with the chains concatenated, shape (names, draws)."""
        return self.values.reshape(len(self.names), -1)

    def estimate(self, name: str) -> Estimate:
        """Return the moments and quantiles of the parameter ``name``."""
        draws = self.pooled_draws[self.names.index(name)]
        values = draws.mean(), draws.std(), *np.quantile(draws, QUANTILES)
        return SampledEstimate.from_values(values, len(draws))

    def summarise(self) -> pd.DataFrame:
        """Return a row per name, with its estimate and diagnostics."""
        table = pd.DataFrame([self.estimate(name) for name in self.names], index=self.names)
        return table.join(self.diagnostics)

    def compute_moments(self, names: Sequence[str]) -> tuple[Floats, Floats]:
        """Return the mean and covariance of the parameters ``names``."""
        draws = self.pooled_draws[[self.names.index(name) for name in names]]
        return draws.mean(axis=1), np.atleast_2d(np.cov(draws))
