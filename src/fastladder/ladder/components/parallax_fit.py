"""Fit the period-luminosity relation to a ladder's ``parallaxes``, under either distance prior.

The model follows Riess et al. (2021), with each star's distance integrated out.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from fastladder.distances import LOG_H0_PER_MAGNITUDE as _LOG_DISTANCE_PER_MAGNITUDE
from fastladder.errors import ConvergenceError, InputError, require_choice
from fastladder.execution.threads import serial_blas
from fastladder.ladder.components.base import VOLUME_PRIOR_SLOPE
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.schema import PARALLAX_OFFSET
from fastladder.validation import Floats

DISTANCE_PRIOR_SLOPES = {"modulus": 0.0, "volume": VOLUME_PRIOR_SLOPE}
PARALLAX_OFFSET_SD = 0.010  # mas: the default prior on Gaia's remaining zero point
_SCATTER = 0.06  # mag
_METALLICITY_OFFSET = 0.06  # dex: [O/H] - [Fe/H]
_RATIO_STEP = 0.01  # the step in R over which the fit is linear
# The nodes of the integral over a star's distance, in standard deviations.
_QUADRATURE_HALF_WIDTH_SD = 9.0
_QUADRATURE_SPACING_SD = 0.5


class MilkyWayFit(NamedTuple):
    """The mode of M_W, b_W, Z_W and the parallax offset (mas), and their covariance."""

    mode: pd.Series
    covariance: pd.DataFrame


def _build_gradient(
    stars: pd.DataFrame,
    distance_prior: str,
    scatter: float = _SCATTER,
    metallicity_offset: float = _METALLICITY_OFFSET,
    parallax_offset_sd: float = PARALLAX_OFFSET_SD,
) -> Callable[[Floats], Floats]:
    """Return the log-posterior's gradient, as a function of (M_W, b_W, Z_W, offset)."""
    prior_slope = DISTANCE_PRIOR_SLOPES[distance_prior]
    magnitude, error, parallax, parallax_error = (
        stars[[name]].to_numpy() for name in ("magnitude", "error", "parallax", "parallax_error")
    )
    design = np.column_stack(
        [np.ones(len(stars)), stars["log_period"] - 1, stars["iron"] + metallicity_offset]
    )
    # The trapezoidal rule is exact to rounding once its nodes resolve the sharpest parallax.
    magnitude_sd = np.hypot(error, scatter)
    min_relative_width = np.min(
        parallax_error / abs(parallax) / _LOG_DISTANCE_PER_MAGNITUDE / magnitude_sd
    )
    spacing = _QUADRATURE_SPACING_SD * min(min_relative_width, 1.0)
    nodes = spacing * np.arange(
        -int(_QUADRATURE_HALF_WIDTH_SD / spacing), int(_QUADRATURE_HALF_WIDTH_SD / spacing) + 1
    )

    def compute_gradient(theta: Floats) -> Floats:
        moduli = magnitude - design @ theta[:3, None] + magnitude_sd * nodes
        expected = 10 ** (2 - moduli / 5)
        residual = (parallax - expected + theta[3]) / parallax_error
        node_weights = special.softmax(prior_slope * moduli - (nodes**2 + residual**2) / 2, axis=1)
        weighted_residual = residual / parallax_error
        modulus_gradient = np.vecdot(
            node_weights, prior_slope - weighted_residual * expected * _LOG_DISTANCE_PER_MAGNITUDE
        )
        return np.r_[
            -modulus_gradient @ design,
            -np.sum(node_weights * weighted_residual) - theta[3] / parallax_offset_sd**2,
        ]

    return compute_gradient


@serial_blas
def fit_milky_way(
    ladder: Ladder,
    distance_prior: str = "modulus",
    *,
    scatter: float = _SCATTER,
    metallicity_offset: float = _METALLICITY_OFFSET,
    parallax_offset_sd: float = PARALLAX_OFFSET_SD,
) -> MilkyWayFit:
    """Fit the period-luminosity relation to ``ladder.parallaxes``.

    Parameters
    ----------
    distance_prior
        The variable in which each star's prior is flat: "modulus" or "volume".
    scatter
        The intrinsic scatter, in magnitudes.
    metallicity_offset
        Added to [Fe/H] to give [O/H], in dex.
    parallax_offset_sd
        The width of the normal prior on Gaia's remaining zero point, in mas; ``math.inf`` is flat.

    Returns
    -------
    MilkyWayFit
        The mode and covariance, for ``with_milky_way``.
    """
    require_choice("distance_prior", distance_prior, DISTANCE_PRIOR_SLOPES)
    stars = ladder.parallaxes
    if stars is None:
        raise InputError("This ladder has no Milky Way parallaxes to refit; R22 has them.")
    compute_gradient = _build_gradient(
        stars, distance_prior, scatter, metallicity_offset, parallax_offset_sd
    )
    theta = np.array([-5.9, -3.3, -0.2, 0.0])
    steps = 1e-6 * np.eye(4)
    for _ in range(50):
        precision = (
            np.array([compute_gradient(theta - h) - compute_gradient(theta + h) for h in steps])
            / 2e-6
        )
        covariance = np.linalg.inv((precision + precision.T) / 2)
        step = covariance @ compute_gradient(theta)
        theta += step
        if np.abs(step).max() < 1e-10:
            names = ["M_W", "b_W", "Z_W", PARALLAX_OFFSET.name]
            return MilkyWayFit(pd.Series(theta, names), pd.DataFrame(covariance, names, names))
    raise ConvergenceError("The fit to the Milky Way parallaxes did not converge.")


def fit_parallax_likelihood(ladder: Ladder, distance_prior: str) -> MilkyWayFit:
    """Return the normal approximation of the likelihood alone, without the prior on the offset.

    It is expanded about the mode of ``fit_milky_way``, so the default prior restores that fit.
    """
    mode, covariance = ladder.get_cached(fit_milky_way, distance_prior)
    offset = PARALLAX_OFFSET.name
    gain = covariance[offset] / (PARALLAX_OFFSET_SD**2 - covariance.loc[offset, offset])
    return MilkyWayFit(mode + gain * mode[offset], covariance + np.outer(gain, covariance[offset]))


def apply_ratio_change(stars: pd.DataFrame, change: float) -> pd.DataFrame:
    """Return the table ``Ladder.parallaxes`` with ``change`` added to its reddening ratio."""
    return stars.assign(magnitude=stars["magnitude"] - change * stars["colour"])


def compute_parallax_colours(ladder: Ladder) -> pd.Series:
    """Return minus the derivative of the mode of ``fit_milky_way`` by the reddening ratio R."""
    perturbed = replace(ladder, parallaxes=apply_ratio_change(ladder.parallaxes, _RATIO_STEP))
    mode = ladder.get_cached(fit_milky_way, "modulus").mode
    return (mode - fit_milky_way(perturbed).mode) / _RATIO_STEP


def compute_likelihood_colours(ladder: Ladder, distance_prior: str) -> pd.Series:
    """Return the same for ``fit_parallax_likelihood``, from the change of the gradient with R."""
    mode = ladder.get_cached(fit_milky_way, distance_prior).mode.to_numpy()
    below, above = (
        _build_gradient(apply_ratio_change(ladder.parallaxes, step), distance_prior)(mode)
        for step in (-_RATIO_STEP, _RATIO_STEP)
    )
    covariance = ladder.get_cached(fit_parallax_likelihood, distance_prior).covariance
    return covariance @ (below - above) / (2 * _RATIO_STEP)
