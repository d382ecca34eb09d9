"""The exact error of H0 for a normal posterior that the range of at most one parameter cuts."""

import math
from typing import NamedTuple

import numpy as np

from fastladder.distances import LOG_H0_PER_MAGNITUDE
from fastladder.validation import Floats

_MIN_UNTRUNCATED_DISTANCE_SD = 5.0
_MAX_LOG_DENSITY_LOSS = 36.0  # the quadrature omits densities below exp(-36) of the maximum
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(64)


class LogH0Estimate(NamedTuple):
    """An estimate of 5 log10 H0.

    Attributes
    ----------
    value
        The value at the mode or, for a hierarchical model, the posterior median.
    sd
        The posterior standard deviation of 5 log10 H0 if ``h0_sd`` is set; else the Hessian's.
    h0_sd
        The posterior standard deviation of H0 in km/s/Mpc, or NaN if it has not been computed.
    note
        The reason for a missing value, or the 68% interval if long tails affect ``h0_sd``.
    """

    value: float
    sd: float
    h0_sd: float = math.nan
    note: str = ""

    @property
    def h0(self) -> float:
        """``value`` as H0, in km/s/Mpc."""
        return math.exp(LOG_H0_PER_MAGNITUDE * self.value)


def summarise_normal(mean: float, variance: float) -> LogH0Estimate:
    """Return the estimate for a normal 5 log10 H0, and so a lognormal H0."""
    log_variance = LOG_H0_PER_MAGNITUDE**2 * variance
    h0_mean = math.exp(LOG_H0_PER_MAGNITUDE * mean + log_variance / 2)
    return LogH0Estimate(mean, math.sqrt(variance), h0_mean * math.sqrt(math.expm1(log_variance)))


def summarise_bounded_normal(
    mean: Floats, covariance: Floats, bounds: Floats, h0_index: int
) -> LogH0Estimate | None:
    """Return the estimate within ``bounds``, (ndim, 2), or None if they cut several parameters."""
    sd = np.sqrt(covariance.diagonal())

    def get_truncated_indices(point: Floats) -> list[int]:
        distances_sd = np.minimum(point - bounds[:, 0], bounds[:, 1] - point) / sd
        return np.flatnonzero(distances_sd < _MIN_UNTRUNCATED_DISTANCE_SD).tolist()

    indices = get_truncated_indices(mean)
    if not indices:
        return summarise_normal(mean[h0_index], covariance[h0_index, h0_index])
    index = indices[0]
    lower, upper = (bounds[index] - mean[index]) / sd[index]
    mode_z_score = min(max(0.0, lower), upper)
    loadings = covariance[index] / sd[index]
    mode = mean + mode_z_score * loadings
    if {*indices, *get_truncated_indices(mode)} != {index}:
        return None

    # Given the truncated parameter, 5 log10 H0 is normal: integrate over that parameter.
    limit = math.sqrt(mode_z_score**2 + 2 * _MAX_LOG_DENSITY_LOSS)
    lower, upper = max(lower, -limit), min(upper, limit)
    z_scores = (lower + upper + (upper - lower) * _NODES) / 2
    weights = _WEIGHTS * np.exp((mode_z_score**2 - z_scores**2) / 2)
    weights /= weights.sum()
    means = mean[h0_index] + loadings[h0_index] * z_scores
    variance = max(covariance[h0_index, h0_index] - loadings[h0_index] ** 2, 0.0)
    log_variance = LOG_H0_PER_MAGNITUDE**2 * variance
    h0_means = np.exp(LOG_H0_PER_MAGNITUDE * means + log_variance / 2)
    h0_variances = h0_means**2 * math.expm1(log_variance) + (h0_means - weights @ h0_means) ** 2
    return LogH0Estimate(
        mode[h0_index],
        math.sqrt(variance + weights @ (means - weights @ means) ** 2),
        math.sqrt(weights @ h0_variances),
    )
