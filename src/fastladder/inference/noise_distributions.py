"""Heavy-tailed distributions for the standardised residual chi of a robust row.

This module and ``fastladder_kernels.maths.noise_distributions`` hold all that is particular to a
distribution. Other modules use only the members of ``NoiseDistribution``.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from scipy import special

from fastladder.options.ladder import Options
from fastladder.validation import Floats
from fastladder_kernels.maths import hp
from fastladder_kernels.maths.noise_distributions import HYPER_PARAMETER, STUDENT, NoiseShape


class StudentApproximation(NamedTuple):
    """An unnormalised density ``(1 + chi^2 / degrees_of_freedom) ** -power``."""

    power: float
    degrees_of_freedom: float


class NoiseDistribution(ABC):
    """The distribution of a robust row's residual, in units of its error.

    A subclass is a frozen dataclass, so two models have the same noise if theirs compare equal.
    """

    citations: ClassVar[tuple[str, ...]] = ()

    @property
    @abstractmethod
    def shape(self) -> NoiseShape:
        """The family and constants that the likelihood and mock kernels read."""

    @property
    @abstractmethod
    def precision_at_mode(self) -> float:
        """``-d^2 ln p / d chi^2`` at chi = 0, which is 1 for a Gaussian row."""

    @property
    @abstractmethod
    def student_approximation(self) -> StudentApproximation:
        """A density with a similar core and tail, which guides the search for further modes."""

    @abstractmethod
    def compute_log_density(self, chi2: Floats) -> Floats:
        """Return the normalised ln p(chi) for the squared standardised residuals ``chi2``."""

    @abstractmethod
    def compute_weights(self, chi2: Floats) -> Floats:
        """Return the weights for reweighted least squares, relative to a Gaussian row's."""


@dataclass(frozen=True)
class HyperParameterDistribution(NoiseDistribution):
    """A normal of variance sigma^2 / alpha, with alpha uniform on (0, 1] and integrated out."""

    citations = ("Cardona, Kunz & Pettorino 2017, JCAP 03, 056 (hyper-parameters)",)
    shape = NoiseShape(HYPER_PARAMETER, hp.LOG_DENSITY_AT_ZERO, power=1.5)
    precision_at_mode = 0.6
    student_approximation = StudentApproximation(1.5, 5.0)  # the same curvature and tail power

    def compute_log_density(self, chi2: Floats) -> Floats:
        return hp.LOG_DENSITY_AT_ZERO + np.log(special.hyp1f1(1.5, 2.5, -chi2 / 2))

    def compute_weights(self, chi2: Floats) -> Floats:
        return 1 / np.maximum(chi2, 1)


@dataclass(frozen=True)
class StudentTDistribution(NoiseDistribution):
    """Student's t, with the row's error as its scale."""

    degrees_of_freedom: float

    @property
    def shape(self) -> NoiseShape:
        nu = float(self.degrees_of_freedom)
        constant = math.lgamma((nu + 1) / 2) - math.lgamma(nu / 2) - math.log(nu * math.pi) / 2
        return NoiseShape(STUDENT, constant, (nu + 1) / 2, (2 / nu, nu))

    @property
    def precision_at_mode(self) -> float:
        return 1 + 1 / self.degrees_of_freedom

    @property
    def student_approximation(self) -> StudentApproximation:
        return StudentApproximation(self.shape.power, float(self.degrees_of_freedom))

    def compute_log_density(self, chi2: Floats) -> Floats:
        shape = self.shape
        return shape.log_density_at_zero - shape.power * np.log1p(chi2 / self.degrees_of_freedom)

    def compute_weights(self, chi2: Floats) -> Floats:
        nu = self.degrees_of_freedom
        return (nu + 1) / (nu + np.maximum(chi2, 1))


_DEFAULT_DISTRIBUTION = HyperParameterDistribution()


def select_distribution(options: Options) -> NoiseDistribution:
    """Return the distribution of the robust rows that ``options`` select."""
    if options.student is not None:
        return StudentTDistribution(options.student)
    return _DEFAULT_DISTRIBUTION
