"""Exact posteriors, which are a normal distribution or a mixture of them, and ``Estimate``."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from fastladder.distances import LOG_H0_PER_MAGNITUDE
from fastladder.execution.threads import serial_blas
from fastladder.formatting import count_decimals
from fastladder.validation import Floats

QUANTILES = (0.15865525393145707, 0.5, 0.8413447460685429)  # a normal's -1, 0 and +1 sigma
_MIN_SD_EXCESS = 0.03  # over half the 68% interval, above which the tails set the sd
_SD_EXCESS_NOISE = 3.0  # three Monte Carlo errors of that excess, times sqrt(draws)


class Estimate(NamedTuple):
    """Posterior mean, standard deviation, median and central 68.27% interval."""

    mean: float
    sd: float
    q16: float
    q50: float
    q84: float

    @property
    def _sd_excess_threshold(self) -> float:
        return _MIN_SD_EXCESS

    @property
    def has_long_tails(self) -> bool:
        """Whether ``sd`` exceeds half the 68% interval by over 3%, so that rare draws affect it."""
        return bool(self.sd > (1 + self._sd_excess_threshold) * (self.q84 - self.q16) / 2)

    @property
    def error(self) -> float:
        """The error to quote: ``sd`` or, if ``has_long_tails``, half the 68% interval."""
        return (self.q84 - self.q16) / 2 if self.has_long_tails else self.sd

    def format_headline(self, min_decimals: int = 0) -> str:
        """Return ``mean ± sd`` or, if ``has_long_tails``, the median and its 68% interval."""
        decimals = max(count_decimals(self.error), min_decimals)
        if not self.has_long_tails:
            return f"{self.mean:z.{decimals}f} ± {self.sd:.{decimals}f}"
        above, below = self.q84 - self.q50, self.q50 - self.q16
        return f"{self.q50:z.{decimals}f} +{above:.{decimals}f} -{below:.{decimals}f}"

    def format_details(self, min_decimals: int = 0) -> str:
        """Return the statistics that follow ``format_headline``."""
        template = "median {q50}, 68% within {q16} to {q84}"
        if self.has_long_tails:
            template += "; the mean, {mean}, and the sd depend on long tails"
        return template.format(**self.rounded(min_decimals))

    def rounded(self, min_decimals: int = 0) -> dict[str, str]:
        """Return each field as text, rounded to the precision that ``error`` justifies."""
        decimals = max(count_decimals(self.error), min_decimals)
        return {name: f"{value:z.{decimals}f}" for name, value in self._asdict().items()}

    def __repr__(self) -> str:
        return f"{self.format_headline()} ({self.format_details()})"

    def _repr_html_(self) -> str:
        return str(pd.DataFrame([self.rounded()]).to_html(index=False))


class SampledEstimate(Estimate):
    """An ``Estimate`` from ``draw_count`` draws, whose noise must not count as long tails."""

    draw_count: float = math.inf

    @classmethod
    def from_values(cls, values: Iterable[float], draw_count: float) -> SampledEstimate:
        """Return the estimate whose fields are ``values``."""
        estimate = cls(*map(float, values))
        estimate.draw_count = draw_count
        return estimate

    @property
    def _sd_excess_threshold(self) -> float:
        return max(_MIN_SD_EXCESS, _SD_EXCESS_NOISE / math.sqrt(self.draw_count))


@dataclass
class ClosedForm:
    """A mixture of normal distributions with the given ``weights``.

    For a standard normal vector z, component k is
    ``means[k] + parameter_scales[k] * (covariance_sqrt @ (latent_scales[k] * z))``.
    """

    names: Sequence[str]
    weights: Floats
    means: Floats
    covariance_sqrt: Floats
    h0_parameter: str | None
    latent_scales: Floats
    parameter_scales: Floats

    @classmethod
    def from_normal(
        cls,
        names: Sequence[str],
        mean: Floats,
        covariance_sqrt: Floats,
        h0_parameter: str | None,
        weights: Floats | None = None,
    ) -> ClosedForm:
        """Return one normal or, given ``weights`` and a mean each, a mixture of one covariance."""
        means = np.atleast_2d(mean)
        ones = np.ones(means.shape)
        if weights is None:
            weights = np.ones(len(means))
        return cls(
            names,
            weights,
            means,
            covariance_sqrt,
            h0_parameter,
            latent_scales=ones,
            parameter_scales=ones,
        )

    def _compute_marginal(self, name: str) -> tuple[Floats, Floats]:
        index = self.names.index(name)
        rows = self.latent_scales * self.covariance_sqrt[index]
        return self.means[:, index], self.parameter_scales[:, index] * np.sqrt(
            np.vecdot(rows, rows)
        )

    def estimate(self, name: str) -> Estimate:
        """Return the moments and quantiles of the parameter ``name``, or of "H0"."""
        is_h0 = name == "H0" and self.h0_parameter is not None
        means, sds = self._compute_marginal(str(self.h0_parameter) if is_h0 else name)
        quantiles = self._compute_quantiles(means, sds)
        if is_h0:  # log-normal
            quantiles = [math.exp(LOG_H0_PER_MAGNITUDE * q) for q in quantiles]
            variances = (LOG_H0_PER_MAGNITUDE * sds) ** 2
            means = np.exp(LOG_H0_PER_MAGNITUDE * means + variances / 2)
            sds = means * np.sqrt(np.expm1(variances))
        mean = float(self.weights @ means)
        return Estimate(mean, math.sqrt(self.weights @ (sds**2 + (means - mean) ** 2)), *quantiles)

    def _compute_quantiles(self, means: Floats, sds: Floats) -> list[float]:
        if len(means) == 1:
            mean, sd = means.item(), sds.item()
            return [mean - sd, mean, mean + sd]
        low, high = np.full(3, (means - sds).min()), np.full(3, (means + sds).max())
        for _ in range(40):
            middle = (low + high) / 2
            below = special.ndtr((middle[:, None] - means) / sds) @ self.weights < QUANTILES
            low, high = np.where(below, middle, low), np.where(below, high, middle)
        return list(map(float, low))

    def summarise(self) -> pd.DataFrame:
        """Return a row per parameter, and for H0, with its estimate."""
        names = [*self.names, "H0"] if self.h0_parameter else self.names
        return pd.DataFrame([self.estimate(name) for name in names], index=names)

    def compute_moments(self, names: Sequence[str]) -> tuple[Floats, Floats]:
        """Return the mean and covariance of the parameters ``names``."""
        indices = [self.names.index(name) for name in names]
        means = self.means[:, indices]
        covariance_sqrt = self.covariance_sqrt[indices]
        mean = self.weights @ means
        within = np.zeros((len(indices), len(indices)))
        for weight, latent_scale, parameter_scale in zip(
            self.weights, self.latent_scales, self.parameter_scales, strict=True
        ):
            component_sqrt = parameter_scale[indices, None] * covariance_sqrt * latent_scale
            within += weight * component_sqrt @ component_sqrt.T
        return mean, within + (means - mean).T * self.weights @ (means - mean)

    @serial_blas
    def draw(self, count: int, seed: int) -> Floats:
        """Return independent draws, shape (count, len(names))."""
        generator = np.random.default_rng(seed)
        components = generator.choice(len(self.weights), size=count, p=self.weights)
        noise = (
            generator.standard_normal((count, self.covariance_sqrt.shape[1]))
            * self.latent_scales[components]
        )
        return self.means[components] + self.parameter_scales[components] * (
            noise @ self.covariance_sqrt.T
        )
