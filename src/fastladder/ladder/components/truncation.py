"""The distribution of one variable after a cut on a correlated one (Percival 2026)."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special
lazy from scipy import integrate, optimize

from fastladder.errors import InputError
from fastladder.validation import Floats, as_floats

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


@dataclass(frozen=True)
class TruncatedBivariate:
    """Standard normals x and z with correlation ``rho``, kept where ``x < alpha``.

    The properties describe the kept z. For the cut ``x > -alpha``, flip the sign of ``rho``.

    >>> round(TruncatedBivariate(alpha=1.2, rho=0.5).mean, 4)
    -0.1097
    """

    alpha: float
    rho: float

    def __post_init__(self) -> None:
        if not (math.isfinite(self.alpha) and -1 < self.rho < 1):
            raise InputError(f"{self} needs a finite alpha, and rho strictly between -1 and 1.")

    @property
    def kept_fraction(self) -> float:
        return float(special.ndtr(self.alpha))

    @property
    def mills_ratio(self) -> float:
        """The inverse Mills ratio, phi(alpha) / Phi(alpha)."""
        return math.sqrt(2 / math.pi) / float(special.erfcx(-self.alpha / math.sqrt(2)))

    @property
    def mean(self) -> float:
        """The mean, which is also the selection parameter s that this cut gives."""
        return -self.rho * self.mills_ratio

    @property
    def variance(self) -> float:
        return 1 - self.rho**2 * self.mills_ratio * (self.mills_ratio + self.alpha)

    @property
    def third_cumulant(self) -> float:
        mills = self.mills_ratio
        return -(self.rho**3) * mills * ((self.alpha + mills) * (self.alpha + 2 * mills) - 1)

    @property
    def median(self) -> float:
        sd = math.sqrt(self.variance)

        def compute_excess_probability(z: float) -> float:
            return float(integrate.quad(self.density, self.mean - 12, z, points=[z - sd])[0] - 0.5)

        return float(optimize.brentq(compute_excess_probability, self.mean - sd, self.mean + sd))

    def density(self, z: ArrayLike) -> Floats:
        """Return the normalised density of the kept z, with the shape of ``z``."""
        values = as_floats("z", z)
        log_selection_probability = special.log_ndtr(
            (self.alpha - self.rho * values) / math.sqrt(1 - self.rho**2)
        )
        return np.exp(
            log_selection_probability - special.log_ndtr(self.alpha) - values**2 / 2 - _LOG_SQRT_2PI
        )
