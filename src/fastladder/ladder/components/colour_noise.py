"""Condition the Cepheids' Wesenheit magnitudes on their noisy colours.

W = H - R0 c holds -R0 times the noise of the colour c, so a fit of W against c is biased. For a
star with the colour error e, whose true colour has the mean m and the variance v in its host, the
expected noise is k (c - m), with k = e^2 / (e^2 + v). So the mean of W gains -R0 k (c - m), its
variance loses R0^2 e^2 k, and a fitted ratio multiplies the expected true colour, c - k (c - m).

m is the host's own mean plus a period-colour slope that all hosts share. The hosts' v follow a
log-normal population. Both are integrated out, and their errors are two shared factors per host.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse, special

from fastladder.errors import format_names
from fastladder.ladder.components.base import Component, OptionComponent, Stage
from fastladder.ladder.components.resolved_options import ResolvedOptions
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.schema import Kind, Parameter, Role
from fastladder.ladder.data.system import append_columns
from fastladder.linalg.updates import update_covariance
from fastladder.validation import Floats, Integers

# The known part of the mean, -R0 k (c - m). A ladder that has it is conditioned already.
COLOUR_NOISE_OFFSET = Parameter("colour_noise", Role.OFFSET)

_NOISE_COLUMN = "colour_noise"  # of the rows: k (c - m)
# The nodes for v. The instability strip gives true colours an sd of at least 0.05 mag.
_VARIANCE_GRID = np.geomspace(0.05, 1.5, 41) ** 2
_POPULATION_WIDTHS = np.geomspace(0.2, 3.0, 9)  # the nodes for the sd of ln v among hosts
_SLOPE_PRIOR_SD = 1.0  # mag per dex; it only matters if the periods hardly vary within hosts
_SLOPE_ITERATIONS = 2
_MIN_FACTOR_CHI2 = 1e-3  # a factor whose chi-square is below this has no effect, and is omitted
_OVERSTATED_ERROR_P_VALUE = 1e-3


class _Stars(NamedTuple):
    """The Cepheids that have a colour; ``variance`` is e^2, and 0 for an exact colour."""

    indices: Integers
    host_codes: Integers
    colour: Floats
    variance: Floats
    log_period: Floats

    def sum_by_host(self, values: Floats) -> Floats:
        return np.bincount(self.host_codes, values)

    def subtract_host_means(self, values: Floats, weights: Floats) -> Floats:
        means = self.sum_by_host(weights * values) / self.sum_by_host(weights)
        return values - means[self.host_codes]


class _ColourNoiseEstimate(NamedTuple):
    """For each star: its noise's mean, the variance that it explains, and two factor loadings."""

    mean: Floats
    explained_variance: Floats
    loadings: Floats


def _get_numbers(rows: pd.DataFrame, name: str) -> Floats:
    if name not in rows:
        return np.full(len(rows), np.nan)
    return pd.to_numeric(rows[name], errors="coerce").to_numpy(float)


def get_row_ratios(rows: pd.DataFrame) -> pd.Series:
    """Return the ratio R0 that each row's magnitude includes, or the median where it has none."""
    return rows["reddening"].fillna(rows["reddening"].median())


def get_colour_noise(ladder: Ladder) -> Floats:
    """Return the expected noise of each row's colour; 0 unless the ladder is conditioned."""
    if COLOUR_NOISE_OFFSET not in ladder.parameters:
        return np.zeros(len(ladder.y))
    return np.nan_to_num(_get_numbers(ladder.rows, _NOISE_COLUMN))


def _read_stars(ladder: Ladder) -> _Stars:
    rows = ladder.rows
    colour = _get_numbers(rows, "colour")
    indices = np.flatnonzero(ladder.get_row_mask(Kind.CEPHEID) & ~np.isnan(colour))
    return _Stars(
        indices,
        pd.factorize(rows["host"].to_numpy()[indices])[0],
        colour[indices],
        np.nan_to_num(_get_numbers(rows, "colour_error")[indices]) ** 2,
        np.nan_to_num(np.log10(_get_numbers(rows, "period")[indices]), nan=1.0),
    )


def _compute_variance_weights(stars: _Stars, colour: Floats) -> Floats:
    """Return each host's posterior probability of each v in the grid, shape (nodes, hosts)."""

    def compute_log_likelihood(variance: float) -> Floats:
        weights = 1 / (stars.variance + variance)
        deviations = stars.subtract_host_means(colour, weights)
        deviance = stars.sum_by_host(weights * deviations**2 - np.log(weights))
        return -(deviance + np.log(stars.sum_by_host(weights))) / 2

    log_likelihood = np.array([compute_log_likelihood(variance) for variance in _VARIANCE_GRID])
    likelihood = special.softmax(log_likelihood, axis=0)
    log_variances = np.log(_VARIANCE_GRID)
    z_scores = (log_variances - log_variances[:, None]) / _POPULATION_WIDTHS[:, None, None]
    populations = special.softmax(-(z_scores**2) / 2, axis=-1).reshape(-1, len(log_variances))
    evidences = np.maximum(populations @ likelihood, np.finfo(float).tiny)  # (populations, hosts)
    population_weights = special.softmax(np.log(evidences).sum(axis=1))
    return np.asarray(likelihood * (populations.T @ (population_weights[:, None] / evidences)))


def _remove_period_trend(stars: _Stars) -> Floats:
    """Return the colours less the period-colour slope, which is fitted within hosts."""
    colour = stars.colour
    for _ in range(_SLOPE_ITERATIONS):
        variances = _VARIANCE_GRID @ _compute_variance_weights(stars, colour)
        weights = 1 / (stars.variance + variances[stars.host_codes])
        log_period = stars.subtract_host_means(stars.log_period, weights)
        information = weights @ log_period**2 + _SLOPE_PRIOR_SD**-2
        colour = stars.colour - (weights * log_period) @ stars.colour / information * log_period
    return colour


def _estimate_colour_noise(stars: _Stars) -> _ColourNoiseEstimate:
    """Return the moments of the colours' noise, averaged over each host's posterior of v."""
    colour = _remove_period_trend(stars)
    node_weights = _compute_variance_weights(stars, colour)
    mean, mean_square, covariance, explained, mean_variance = np.zeros((5, len(colour)))
    log_variances = np.log(_VARIANCE_GRID)
    deviations = log_variances[:, None] - log_variances @ node_weights
    for variance, probability, deviation in zip(
        _VARIANCE_GRID, node_weights, deviations, strict=True
    ):
        weights = 1 / (stars.variance + variance)
        fraction = stars.variance * weights  # k
        noise = fraction * stars.subtract_host_means(colour, weights)
        star_probability = probability[stars.host_codes]
        mean += star_probability * noise
        mean_square += star_probability * noise**2
        covariance += star_probability * noise * deviation[stars.host_codes]
        explained += star_probability * fraction * stars.variance
        mean_variance += fraction**2 * (probability / stars.sum_by_host(weights))[stars.host_codes]
    variance_loading = np.sign(covariance) * np.sqrt((mean_square - mean**2).clip(0))
    return _ColourNoiseEstimate(
        mean, explained, np.array([np.sqrt(mean_variance), variance_loading])
    )


def _build_factors(ladder: Ladder, stars: _Stars, loadings: Floats) -> sparse.csr_array:
    """Return a column for each host and each row of ``loadings``, unless it is negligible."""
    blocks = []
    for loading in loadings:
        chi2 = stars.sum_by_host(loading**2 / ladder.covariance.variances[stars.indices])
        shape = len(ladder.y), len(chi2)
        block = sparse.csr_array((loading, (stars.indices, stars.host_codes)), shape)
        blocks.append(block[:, np.flatnonzero(chi2 > _MIN_FACTOR_CHI2)])
    return sparse.hstack(blocks, format="csr")


def condition_on_colours(ladder: Ladder) -> Ladder:
    """Return ``ladder`` with the mean and covariance of its rows given their noisy colours.

    The data are unchanged. It is ``ladder`` itself if no colour has an error, or if it is
    conditioned already.
    """
    if COLOUR_NOISE_OFFSET in ladder.parameters or not has_colour_errors(ladder):
        return ladder
    stars = _read_stars(ladder)
    estimate = _estimate_colour_noise(stars)
    ratio = get_row_ratios(ladder.rows).to_numpy()
    noise, explained_variance = np.zeros((2, len(ladder.y)))
    noise[stars.indices] = estimate.mean
    explained_variance[stars.indices] = estimate.explained_variance
    factors = _build_factors(ladder, stars, ratio[stars.indices] * estimate.loadings)
    system = ladder.system._replace(
        covariance=update_covariance(ladder.covariance, ratio**2 * explained_variance, factors),
        rows=ladder.rows.assign(**{_NOISE_COLUMN: noise}),
    )
    return ladder.with_system(append_columns(system, {COLOUR_NOISE_OFFSET: -ratio * noise}))


def has_colour_errors(ladder: Ladder) -> bool:
    """Return whether any Cepheid has a colour with an error, and the ladder a known ratio."""
    rows = ladder.rows
    if "colour_error" not in rows or np.isnan(_get_numbers(rows, "reddening")).all():
        return False
    return bool(_read_stars(ladder).variance.any())


def _find_overstated_hosts(stars: _Stars, hosts: np.ndarray) -> Sequence[str]:
    """Return the hosts if their colours, taken together, scatter less than their errors allow."""
    weights = 1 / (stars.variance + _VARIANCE_GRID[0])
    chi2 = stars.sum_by_host(weights * stars.subtract_host_means(stars.colour, weights) ** 2)
    dof = np.bincount(stars.host_codes) - 1
    p_values = np.where(dof > 0, special.chdtr(np.maximum(dof, 1), chi2), 1.0)
    return list(pd.unique(hosts)[p_values < _OVERSTATED_ERROR_P_VALUE])


def format_colour_warnings(ladder: Ladder) -> tuple[str, ...]:
    """Return the warnings about the colours of a model that fits a reddening ratio."""
    stars = _read_stars(ladder)
    hosts = ladder.rows["host"].to_numpy()[stars.indices]
    errors = _get_numbers(ladder.rows, "colour_error")[stars.indices]
    warnings = []
    if (is_missing := np.isnan(errors)).any():
        subject = (
            "The colours"
            if is_missing.all()
            else (
                f"The colours of {is_missing.sum():,} Cepheids in "
                f"{format_names(pd.unique(hosts[is_missing]), 4)}"
            )
        )
        warnings.append(
            f"{subject} have no colour_error, so they are taken as exact. Any noise in them biases "
            "a fitted reddening ratio towards zero, by a different amount in each host."
        )
    if stars.variance.any() and (names := _find_overstated_hosts(stars, hosts)):
        warnings.append(
            f"The colours in {format_names(names, 4)} scatter less than their colour_error. Either "
            "it is overstated or the stars were selected by colour, and the correction for colour "
            "noise is then too large."
        )
    return tuple(warnings)


class ColourNoise(OptionComponent):
    """Conditions the rows on their colours, if a ratio is fitted and the colours have errors."""

    option = "reddening"
    stage = Stage.TRANSFORMS

    @classmethod
    def from_options(cls, options: ResolvedOptions, ladder: Ladder) -> Self | None:
        if not options.reddening:
            return None
        return cls(True) if ladder.get_cached(has_colour_errors) else None

    def transform_ladder(self, ladder: Ladder) -> Ladder:
        return ladder.get_cached(condition_on_colours)


@dataclass(frozen=True)
class FixedRatioColourNoise(Component):
    """The same for a model with a fixed ratio, to test it against one that fits the ratio."""

    stage = Stage.TRANSFORMS

    def transform_ladder(self, ladder: Ladder) -> Ladder:
        return ladder.get_cached(condition_on_colours)
