"""Independent priors on a model's parameters: their density and their quantile functions."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from scipy import special

from fastladder.distances import LOG_H0_PER_MAGNITUDE
from fastladder.errors import InputError
from fastladder.inference.density import as_points
from fastladder.options.priors import Normal, Range
from fastladder.validation import Floats
from fastladder_kernels.density import Density, DensityTerm
from fastladder_kernels.maths import quantiles
from fastladder_kernels.maths.quantiles import transform_point, transform_points
from fastladder_kernels.terms.priors import make_cauchy_term, make_normal_h0_term, make_prior_term

# Bound at import, because an attribute lookup is measurable in ``PriorTransform.transform``.
_ARRAY = np.ndarray
_FLOAT64 = np.dtype(np.float64)
_empty = np.empty
_QUANTILE_KINDS = {
    "uniform": quantiles.UNIFORM,
    "normal": quantiles.NORMAL,
    "cauchy": quantiles.CAUCHY,
    "exponential": quantiles.EXPONENTIAL,
    "triangular": quantiles.TRIANGULAR,
    "log-uniform": quantiles.LOG_UNIFORM,
    "normal H0": quantiles.NORMAL_H0,
}


class PriorTransform:
    """The map from the unit cube to a prior.

    Nested samplers call it once per likelihood evaluation, so it must be as cheap as that.
    """

    def __init__(
        self, quantile_functions: Sequence[tuple[str, float, float, float, float]], bounds: Floats
    ) -> None:
        """Pack a ``QuantileFunction`` per parameter, and ``bounds`` of shape (ndim, 2)."""
        rows = [
            (_QUANTILE_KINDS[kind], *coefficients) for kind, *coefficients in quantile_functions
        ]
        self.__setstate__(np.column_stack([rows, bounds]))

    def __getstate__(self) -> Floats:
        return self._table

    def __setstate__(self, table: Floats) -> None:
        self._table = np.array(table, order="C")
        self._address = self._table.ctypes.data
        self._ndim = len(table)
        self._shape = (self._ndim,)

    def transform(self, unit: Any) -> Floats:
        """Return the parameters for ``unit``, shape (ndim,) or (n, ndim), in a new array."""
        if type(unit) is _ARRAY and unit.dtype is _FLOAT64 and unit.shape == self._shape:
            theta = _empty(self._ndim)
            transform_point(self._address, unit, theta)
            return theta
        points = as_points("unit", unit, self._ndim)
        rows = np.atleast_2d(points)
        thetas = _empty(rows.shape)
        transform_points(self._address, rows, thetas)
        return thetas.reshape(points.shape)


_GRID_PROBABILITIES = (np.arange(24) + 0.5) / 24  # of a prior's distribution function


class Truncated(NamedTuple):
    """A normal or Cauchy prior, truncated to ``[low, high]``."""

    centre: float
    scale: float
    low: float
    high: float
    is_cauchy: bool = False

    def compute_cdf_at_bounds(self) -> Floats:
        """Return the untruncated distribution function at ``low`` and ``high``."""
        z_scores = (np.array([self.low, self.high]) - self.centre) / self.scale
        return np.arctan(z_scores) / math.pi + 0.5 if self.is_cauchy else special.ndtr(z_scores)

    def compute_log_mass(self) -> float:
        """Return the log of the integral of the density, scaled to 1 at its centre."""
        untruncated_mass = math.pi if self.is_cauchy else math.sqrt(2 * math.pi)
        return math.log(untruncated_mass * self.scale * np.ptp(self.compute_cdf_at_bounds()))


class NormalH0(NamedTuple):
    """A normal prior on H0 in km/s/Mpc, for the parameter 5 log10 H0."""

    mean: float
    sd: float

    def to_truncated(self) -> Truncated:
        """Return the prior in H0, truncated above zero and far beyond this normal and any fit."""
        low = max(min(self.mean - 10 * self.sd, 30.0), 1e-3 * self.mean)
        return Truncated(self.mean, self.sd, low, max(self.mean + 10 * self.sd, 150.0))


type AnyPrior = Normal | Range | Truncated | NormalH0


def convert_h0_range(prior: object) -> Range:
    """Convert a ``Range`` of H0, in km/s/Mpc, to one of 5 log10 H0."""
    if not (isinstance(prior, Range) and prior.low > 0):
        raise InputError(f"H0 takes a Range of positive values here, not {prior}.")
    return Range(5 * math.log10(prior.low), 5 * math.log10(prior.high))


def convert_h0_prior(prior: object) -> Range | NormalH0:
    """Convert a prior on H0, in km/s/Mpc, to one on 5 log10 H0."""
    if isinstance(prior, Normal) and prior.mean > 0:
        return NormalH0(prior.mean, prior.sd)
    return convert_h0_range(prior)


def require_prior(name: str, prior: object) -> Normal | Range:
    """Return ``prior``, or raise ``InputError`` unless it is a ``Normal`` or a ``Range``."""
    if not isinstance(prior, Normal | Range):
        raise InputError(
            f"The prior of {name} must be fastladder.Normal(mean, sd), "
            f"fastladder.Range(low, high) or None, not {prior!r}."
        )
    return prior


def get_prior_scale(prior: AnyPrior) -> float:
    """Return the approximate standard deviation of ``prior``."""
    if isinstance(prior, Range | Truncated):
        return (prior.high - prior.low) / 4
    return prior.sd if isinstance(prior, Normal) else 1.0


class QuantileFunction(NamedTuple):
    """A quantile function, ``origin + scale * f(start + span * u)``.

    By ``kind``, f is the identity, a standard quantile function, ``log1p``, ``sqrt`` or ``exp``.
    For "normal H0", the parameter is 5 log10 of the result.
    """

    kind: Literal[
        "uniform", "normal", "cauchy", "exponential", "triangular", "log-uniform", "normal H0"
    ]
    origin: float
    scale: float
    start: float = 0.0
    span: float = 1.0


class Prior:
    """A normalised product of one prior per parameter.

    A parameter x with a non-zero ``precision`` is normal and unbounded. Any other lies between
    ``lower`` and ``upper``, with a density proportional to ``exp(log_density_slope x)`` unless
    one of these attributes lists it.

    Attributes
    ----------
    triangular_indices
        The density is proportional to x.
    log_uniform_indices
        The density is proportional to 1 / x.
    truncated
        By index, a truncated normal or Cauchy density.
    normal_h0_index
        The entry of ``truncated``, if any, that is a density of H0 while x is 5 log10 H0.
    """

    def __init__(self, ndim: int) -> None:
        self.mean, self.precision, self.log_density_slope, self.lower, self.upper = np.zeros(
            (5, ndim)
        )
        self.triangular_indices: list[int] = []
        self.log_uniform_indices: list[int] = []
        self.truncated: dict[int, Truncated] = {}
        self.normal_h0_index: int | None = None

    @classmethod
    def from_priors(cls, priors: Sequence[AnyPrior]) -> Self:
        """Return the product of ``priors``, one for each parameter."""
        product = cls(len(priors))
        for index, prior in enumerate(priors):
            product.set(index, prior)
        return product

    def set(self, index: int, prior: AnyPrior) -> None:
        """Replace the prior of parameter ``index``. A ``Range`` changes only the bounds."""
        self.truncated.pop(index, None)
        if self.normal_h0_index == index:
            self.normal_h0_index = None
        if isinstance(prior, NormalH0):
            self.set(index, prior.to_truncated())
            self.lower[index], self.upper[index] = 5 * np.log10(self.bounds[index])
            self.normal_h0_index = index
            return
        if isinstance(prior, Normal):
            self.mean[index] = prior.mean
            self.precision[index] = prior.sd**-2
            self.lower[index], self.upper[index] = -np.inf, np.inf
        else:
            self.precision[index] = 0.0
            self.lower[index], self.upper[index] = prior.low, prior.high
        if not isinstance(prior, Range):
            self.log_density_slope[index] = 0.0
            for indices in self.triangular_indices, self.log_uniform_indices:
                indices[:] = [other for other in indices if other != index]
        if isinstance(prior, Truncated):
            self.truncated[index] = prior

    @property
    def bounds(self) -> Floats:
        """The lower and upper bounds, shape (ndim, 2)."""
        return np.column_stack([self.lower, self.upper])

    def as_normal(self) -> Self:
        """Return this prior with any normal in H0 approximated by a normal in 5 log10 H0."""
        if self.normal_h0_index is None:
            return self
        h0 = self.truncated[self.normal_h0_index]
        approximation = copy.deepcopy(self)
        sd = h0.scale / h0.centre / LOG_H0_PER_MAGNITUDE
        approximation.set(self.normal_h0_index, Normal(5 * math.log10(h0.centre), sd))
        return approximation

    def make_axis_grid(self, point: Floats, indices: Sequence[int]) -> Floats:
        """Return copies of ``point``, (n, ndim), that scan the prior of each of ``indices``."""
        points = np.tile(point, (len(indices), len(_GRID_PROBABILITIES), 1))
        for axis_points, index in zip(points, indices, strict=True):
            if self.precision[index]:
                sd = self.precision[index] ** -0.5
                axis_points[:, index] = self.mean[index] + sd * special.ndtri(_GRID_PROBABILITIES)
            else:
                axis_points[:, index] = (
                    self.lower[index] + np.ptp(self.bounds[index]) * _GRID_PROBABILITIES
                )
        return points.reshape(-1, len(point))

    def compute_chi2(self, theta: Floats) -> float:
        """Return the sum of squared pulls of the normal priors on the first ``len(theta)``."""
        total = float(self.precision[: len(theta)] @ (theta - self.mean[: len(theta)]) ** 2)
        if self.normal_h0_index is not None and self.normal_h0_index < len(theta):
            h0 = self.truncated[self.normal_h0_index]
            total += ((10 ** (theta[self.normal_h0_index] / 5) - h0.centre) / h0.scale) ** 2
        return total

    def make_term(self) -> DensityTerm:
        """Return the compiled log-density, which must be the first term of any sum."""
        term = self._make_untruncated_term()
        return self._add_truncated_terms(term) if self.truncated else term

    def _make_untruncated_term(self) -> DensityTerm:
        """Return the log-density with a flat prior in place of each truncated one."""
        normal = self.precision > 0
        triangular = np.array(self.triangular_indices, dtype=np.int64)
        width = np.where(normal, 1.0, self.upper - self.lower)
        mass = width * special.exprel(self.log_density_slope * width)
        mass[normal] = np.sqrt(2 * np.pi / self.precision[normal])
        mass[triangular] = (self.upper[triangular] ** 2 - self.lower[triangular] ** 2) / 2
        mass[self.log_uniform_indices] = np.log(
            self.upper[self.log_uniform_indices] / self.lower[self.log_uniform_indices]
        )
        powers = np.zeros(len(mass))
        powers[triangular] = 1.0
        powers[self.log_uniform_indices] = -1.0
        origin = np.where(normal, self.mean, self.lower)
        constant = -np.log(mass).sum()
        return make_prior_term(
            constant, self.bounds, origin, self.precision, self.log_density_slope, powers
        )

    def _add_truncated_terms(self, flat: DensityTerm) -> DensityTerm:
        """Return ``flat`` times each truncated density, divided by its flat placeholder."""
        mean, precision, zero_slopes = np.zeros((3, len(self.mean)))
        constant = 0.0
        cauchy = {}
        terms = [flat]
        for index, prior in self.truncated.items():
            constant += math.log(self.upper[index] - self.lower[index]) - prior.compute_log_mass()
            if index == self.normal_h0_index:
                terms.append(make_normal_h0_term(index, prior.centre, prior.scale))
            elif prior.is_cauchy:
                cauchy[index] = prior.centre, prior.scale
            else:
                mean[index] = prior.centre
                precision[index] = prior.scale**-2
        normals = make_prior_term(constant, self.bounds, mean, precision, zero_slopes, np.array([]))
        return make_cauchy_term(
            Density(len(mean), [*terms, normals]), [*cauchy], [*cauchy.values()]
        )

    def get_quantile_function(self, index: int) -> QuantileFunction:
        """Return the inverse distribution function of parameter ``index``."""
        lower, upper = self.lower[index], self.upper[index]
        if self.precision[index]:
            return QuantileFunction("normal", self.mean[index], self.precision[index] ** -0.5)
        if prior := self.truncated.get(index):
            first, last = prior.compute_cdf_at_bounds()
            function = QuantileFunction("normal", prior.centre, prior.scale, first, last - first)
            if index == self.normal_h0_index:
                return function._replace(kind="normal H0")
            return function._replace(kind="cauchy") if prior.is_cauchy else function
        if index in self.triangular_indices:
            return QuantileFunction("triangular", 0.0, 1.0, lower**2, upper**2 - lower**2)
        if index in self.log_uniform_indices:
            return QuantileFunction("log-uniform", 0.0, lower, span=math.log(upper / lower))
        if slope := self.log_density_slope[index]:
            return QuantileFunction(
                "exponential", lower, 1 / slope, span=np.expm1(slope * (upper - lower))
            )
        return QuantileFunction("uniform", lower, upper - lower)

    def make_transform(self, indices: Sequence[int] | None = None) -> PriorTransform:
        """Return the compiled map from the unit cube to this prior, or to that of ``indices``."""
        selected = list(range(len(self.mean)) if indices is None else indices)
        return PriorTransform([*map(self.get_quantile_function, selected)], self.bounds[selected])
