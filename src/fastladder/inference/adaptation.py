"""Precondition a posterior for NUTS, with a metric and a reparameterisation.

The metric is the normal distribution by which NUTS whitens the posterior. It starts as the Laplace
approximation, and draws correct it only where they differ from it by more than their sampling
noise: the sample covariance itself would be worse for a nearly normal posterior.

A reparameterisation gives coordinates u in which the posterior is closer to normal than in theta.
Only NUTS uses them. They change its efficiency, and not its stationary distribution.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations_with_replacement
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg

from fastladder.validation import Floats, Integers
from fastladder_kernels.density import Density
from fastladder_kernels.solvers.metric import Metric, pack_metric, pack_sparse_metric
from fastladder_kernels.terms.population import make_population_term
from fastladder_kernels.terms.transforms import make_reparameterisation_term

_MAX_DENSE_DIMENSIONS = 128  # the warm-up has too few draws to correct a larger matrix
_VARIANCE_RATIO_TOLERANCE = 1.3  # a smaller mismatch costs NUTS less than another window would
_EFFECTIVE_DRAW_FRACTION = 1 / 3  # of the draws
_MIN_VARIANCE = 1e-3  # relative to the metric's
_MIN_PARTIAL_CORRELATION = 1e-8  # smaller ones are rounding error
_MAX_SPARSE_FRACTION = 0.04  # of non-zero entries, below which loops outperform a dense product


class DenseMetric:
    """A covariance that is corrected along the draws' principal axes."""

    def __init__(self, covariance: Floats, bounds: Floats, matched: bool = False) -> None:
        self._bounds = bounds
        self._is_matched = matched
        self._set_covariance(covariance)

    def _set_covariance(self, covariance: Floats) -> None:
        self._cholesky_factor = np.linalg.cholesky(covariance)
        self._inverse_factor = np.linalg.inv(self._cholesky_factor)
        self.packed = pack_metric(
            self._cholesky_factor, self._inverse_factor, self._bounds, self._is_matched
        )

    def adapt(self, draws: Floats) -> bool:
        """Correct the metric from ``draws``, shape (n, ndim), and return whether it changed.

        Eigenvalues within the Marchenko-Pastur range of sampling noise are left unchanged.
        """
        whitened = draws @ self._inverse_factor.T
        variances, directions = np.linalg.eigh(np.atleast_2d(np.cov(whitened.T)))
        noise = math.sqrt((len(variances) + 3) / (_EFFECTIVE_DRAW_FRACTION * len(whitened)))
        is_mismatched = _mask_mismatched_variances(noise, variances)
        if is_mismatched.any():
            scales = np.sqrt(np.where(is_mismatched, variances.clip(_MIN_VARIANCE), 1.0))
            covariance_sqrt = self._cholesky_factor @ directions * scales
            self._set_covariance(covariance_sqrt @ covariance_sqrt.T)
        return bool(is_mismatched.any())


class FactoredMetric:
    """The Cholesky factor of a high-dimensional precision matrix, corrected column by column.

    Parameters with the fewest non-zero entries come first. A ladder's precision is then an
    arrowhead matrix, with a small block for each host, and its factor has a few entries per column.
    Each column regresses one parameter on its later neighbours, which needs few draws.
    """

    def __init__(self, covariance: Floats, bounds: Floats) -> None:
        self._bounds = bounds
        precision = linalg.cho_solve(linalg.cho_factor(covariance), np.eye(len(covariance)))
        scales = np.sqrt(precision.diagonal())
        is_neighbour = np.abs(precision) > _MIN_PARTIAL_CORRELATION * np.outer(scales, scales)
        self._order = np.argsort(is_neighbour.sum(axis=0), kind="stable")
        ordered = np.ix_(self._order, self._order)
        try:
            self._factor = np.linalg.cholesky(np.where(is_neighbour, precision, 0.0)[ordered])
        except np.linalg.LinAlgError:  # nearly singular, so the smallest entries matter
            self._factor = np.linalg.cholesky(precision[ordered])
        self.packed = self._pack()

    def _pack(self) -> Metric:
        if np.count_nonzero(self._factor) < _MAX_SPARSE_FRACTION * self._factor.size:
            return pack_sparse_metric(self._factor, self._order, self._bounds)
        inverse_sqrt = self._factor[np.argsort(self._order)].T
        return pack_metric(np.linalg.inv(inverse_sqrt), inverse_sqrt, self._bounds, matched=True)

    def adapt(self, draws: Floats) -> bool:
        """Correct the metric from ``draws``, shape (n, ndim), and return whether it changed."""
        centred = (draws - draws.mean(axis=0))[:, self._order]
        effective_count = _EFFECTIVE_DRAW_FRACTION * len(draws)
        whitened = centred @ self._factor
        variances = whitened.var(axis=0).clip(_MIN_VARIANCE)
        is_mismatched = _mask_mismatched_variances(3 / math.sqrt(2 * effective_count), variances)
        for index, column in enumerate(self._factor.T):
            neighbours = np.flatnonzero(column)[1:]
            variance = variances[index]
            if 0 < len(neighbours) < effective_count / 8:
                coefficients = np.linalg.lstsq(centred[:, neighbours], whitened[:, index])[0]
                residual_variance = max(
                    np.var(whitened[:, index] - centred[:, neighbours] @ coefficients),
                    _MIN_VARIANCE,
                )
                if variance / residual_variance > _VARIANCE_RATIO_TOLERANCE * (
                    1 + 2 * len(neighbours) / effective_count
                ):
                    column[neighbours] -= coefficients
                    variance = residual_variance
                    is_mismatched[index] = True
            if is_mismatched[index]:
                column /= math.sqrt(variance)
        if is_mismatched.any():
            self.packed = self._pack()
        return bool(is_mismatched.any())


def _mask_mismatched_variances(noise: float, variances: Floats) -> np.ndarray:
    """Return which variances are far from 1, given the relative ``noise`` of their square roots."""
    minimum = max(1 - noise, 0) ** 2 / _VARIANCE_RATIO_TOLERANCE
    maximum = (1 + noise) ** 2 * _VARIANCE_RATIO_TOLERANCE
    return (variances < minimum) | (variances > maximum)


def create_initial_metric(
    covariance: Floats, bounds: Floats, matched: bool = False
) -> DenseMetric | FactoredMetric:
    """Return the metric for ``covariance``, shape (ndim, ndim).

    ``matched`` keeps the steps long in a nearly normal posterior. A factored metric always does.
    """
    if len(covariance) <= _MAX_DENSE_DIMENSIONS:
        return DenseMetric(covariance, bounds, matched)
    return FactoredMetric(covariance, bounds)


MIN_BOUND_DISTANCE_SD = 8.0  # standard deviations from a parameter to its bounds


class QuadraticDependence(NamedTuple):
    """A parameter that the data constrain to be quadratic in some others, and linear in more."""

    dependent_index: int
    quadratic_indices: Sequence[int]
    linear_indices: Sequence[int] = ()


class Population(NamedTuple):
    """A change of variables that whitens a non-centred normal population at every scale, tau.

    At a fixed tau, mode k of the deviations is normal, with variance ``v = 1 / (1 + precisions[k]
    tau^2)`` and mean ``information[k] tau v``. Its z-score replaces the k-th deviation.

    Attributes
    ----------
    loadings
        Shape (modes, ndim). The columns at ``deviation_indices`` are the orthonormal modes. Any
        other column, times tau, is the regression of that parameter on the modes' amplitudes,
        which is subtracted from it. A parameter with a non-zero column loses its bounds, so those
        must be at least ``MIN_BOUND_DISTANCE_SD`` away.
    """

    tau_index: int
    deviation_indices: Integers
    precisions: Floats
    information: Floats
    loadings: Floats

    def compute_moments(self, tau: Floats) -> tuple[Floats, Floats]:
        """Return the modes' means and standard deviations for ``tau`` of shape (..., 1)."""
        variances = 1 / (1 + self.precisions * tau**2)
        return self.information * tau * variances, np.sqrt(variances)

    def unwhiten_points(self, u: Floats) -> Floats:
        """Transform whitened coordinates, shape (..., ndim), to parameters."""
        tau = u[..., [self.tau_index]]
        means, sds = self.compute_moments(tau)
        offsets = (means + sds * u[..., self.deviation_indices]) @ self.loadings
        theta = u + tau * offsets
        theta[..., self.deviation_indices] = offsets[..., self.deviation_indices]
        return theta

    def whiten_points(self, theta: Floats) -> Floats:
        """Invert ``unwhiten_points``."""
        indices = self.deviation_indices
        tau = theta[..., [self.tau_index]]
        means, sds = self.compute_moments(tau)
        amplitudes = theta[..., indices] @ self.loadings[:, indices].T
        u = theta - tau * (amplitudes @ self.loadings)
        u[..., indices] = (amplitudes - means) / sds
        return u


@dataclass(frozen=True)
class Reparameterisation:
    """A smooth change of variables from sampler coordinates u to parameters theta.

    It applies ``softplus_scales``, ``quadratic_terms`` and ``population``, in that order.

    Attributes
    ----------
    origin
        The point about which the quadratic terms are expanded, shape (ndim,).
    softplus_scales
        By index, a scale for each parameter whose density vanishes at zero, where leapfrog steps
        would diverge. The parameter is ``scale ln(1 + exp(u / scale))``.
    quadratic_terms, quadratic_coefficients
        A row (i, j, k) adds ``coefficient (theta_j - origin_j) (theta_k - origin_k)`` to theta_i,
        which must not be an earlier row's j or k. Trajectories cannot reflect off its bounds, so
        those must be at least ``MIN_BOUND_DISTANCE_SD`` away.
    dependences
        The dependences whose quadratic terms the warm-up fits.
    population
        The whitening of a hierarchy, if there is one.
    covariance
        An estimate of the covariance of u, if that of theta near ``origin`` is not one.
    """

    origin: Floats
    softplus_scales: Mapping[int, float] = field(default_factory=dict)
    quadratic_terms: Integers = field(default_factory=lambda: np.empty((0, 3), int))
    quadratic_coefficients: Floats = field(default_factory=lambda: np.empty(0))
    dependences: Sequence[QuadraticDependence] = ()
    population: Population | None = None
    covariance: Floats | None = None

    @property
    def is_identity(self) -> bool:
        """Whether u is theta."""
        return not (self.softplus_scales or len(self.quadratic_terms) or self.population)

    def fit_quadratic_terms(self, draws: Floats, bounds: Floats) -> Self:
        """Return a copy that linearises the ``dependences`` in ``draws`` of theta, (n, ndim)."""
        fitted = self
        whitened = self.population.whiten_points(draws) if self.population else draws
        offsets = whitened - self.origin
        for index, quadratic_indices, linear_indices in self.dependences:
            values = draws[:, index]
            if np.abs(bounds[index] - values.mean()).min() < MIN_BOUND_DISTANCE_SD * values.std():
                continue
            pairs = np.array(list(combinations_with_replacement(quadratic_indices, 2)))
            linear = fitted.to_coordinates(draws)[:, [*quadratic_indices, *linear_indices]]
            regressors = np.c_[offsets[:, pairs].prod(axis=2), linear, np.ones(len(draws))]
            coefficients = np.r_[
                fitted.quadratic_coefficients,
                np.linalg.lstsq(regressors, whitened[:, index])[0][: len(pairs)],
            ]
            index_triples = np.r_[fitted.quadratic_terms, np.c_[np.full(len(pairs), index), pairs]]
            fitted = replace(
                fitted, quadratic_terms=index_triples, quadratic_coefficients=coefficients
            )
        return fitted

    def transform_density(self, density: Density) -> Density:
        """Return the density of u, given the ``density`` of theta."""
        if self.is_identity:
            return density
        if self.population:
            density = Density(density.ndim, [make_population_term(density, *self.population)])
        softplus_indices, scales = (
            np.array([*self.softplus_scales]),
            np.array([*self.softplus_scales.values()]),
        )
        term = make_reparameterisation_term(
            density,
            self.origin,
            softplus_indices,
            scales,
            self.quadratic_terms,
            self.quadratic_coefficients,
        )
        return Density(density.ndim, [term])

    def to_parameters(self, u: Floats) -> Floats:
        """Transform sampler coordinates ``u``, shape (..., ndim), to parameters."""
        if self.is_identity:
            return u
        theta = np.moveaxis(u, -1, 0).copy()
        for index, scale in self.softplus_scales.items():
            theta[index] = scale * np.logaddexp(0, theta[index] / scale)
        self._add_quadratic_terms(theta, self.quadratic_terms, self.quadratic_coefficients)
        theta = np.moveaxis(theta, 0, -1)
        return self.population.unwhiten_points(theta) if self.population else theta

    def to_coordinates(self, theta: Floats) -> Floats:
        """Transform parameters ``theta``, shape (..., ndim), to sampler coordinates."""
        if self.population:
            theta = self.population.whiten_points(theta)
        u = np.moveaxis(theta, -1, 0).copy()
        self._add_quadratic_terms(u, self.quadratic_terms[::-1], -self.quadratic_coefficients[::-1])
        self._invert_softplus(u)
        return np.moveaxis(u, 0, -1)

    def transform_bounds(self, theta_bounds: Floats) -> Floats:
        """Return the bounds of u, shape (ndim, 2)."""
        bounds = theta_bounds.copy()
        bounds[self.quadratic_terms[:, 0]] = -np.inf, np.inf
        if self.population:
            bounds[self.population.loadings.any(axis=0)] = -np.inf, np.inf
        self._invert_softplus(bounds)
        return bounds

    def _add_quadratic_terms(
        self, columns: Floats, index_triples: Integers, coefficients: Floats
    ) -> None:
        origin = self.origin
        for (i, j, k), coefficient in zip(index_triples, coefficients, strict=True):
            columns[i] += coefficient * (columns[j] - origin[j]) * (columns[k] - origin[k])

    def _invert_softplus(self, columns: Floats) -> None:
        for index, scale in self.softplus_scales.items():
            with np.errstate(divide="ignore"):  # zero goes to minus infinity
                columns[index] += scale * np.log(-np.expm1(-columns[index] / scale))
