"""``Target``: the densities, bounds and initial points of a model, as samplers use them."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fastladder.distances import LOG_H0_PER_MAGNITUDE
from fastladder.errors import InputError, format_names
from fastladder.execution.threads import serial_blas
from fastladder.formatting import format_latex_label
from fastladder.inference.adaptation import Reparameterisation
from fastladder.inference.density import POSTERIOR_TYPE, DensityHandles, LogDensity
from fastladder.inference.mode_scan import ScanSpace, make_unit_points, scan_for_starts
from fastladder.inference.modes import Modes, find_modes
from fastladder.inference.optimisation import Laplace
from fastladder.inference.priors import Prior
from fastladder.options.priors import Range
from fastladder.validation import Floats, as_count, as_seed
from fastladder_kernels.density import DensityTerm


class Target(ABC):
    """A normalised likelihood and proper priors over named parameters.

    The densities take theta of shape ``(ndim,)``, giving a float, or ``(n, ndim)``, giving
    ``(n,)``. Outside the support, and for NaN or infinite parameters, they give ``-inf``.
    A model can be passed to a function under ``numba.njit``, where they take one point.

    Attributes
    ----------
    names
        The parameters, in the order of theta.
    h0_parameter
        The name of the one that is 5 log10 H0, if any.
    """

    names: tuple[str, ...]
    h0_parameter: str | None
    prior: Prior
    _numba_type_ = POSTERIOR_TYPE

    @abstractmethod
    def _build_likelihood_terms(self) -> list[DensityTerm]:
        """Return the compiled terms whose sum is the normalised log-likelihood."""

    @abstractmethod
    def _compute_initial_estimate(self) -> Laplace:
        """Return an approximate mode and covariance, from which the optimiser starts."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Return the options and data of this model as JSON values."""

    def _propose_mode_starts(self, mode: Laplace) -> Floats:
        """Return points, shape (n, ndim), from which to search for modes other than ``mode``.

        Each costs one optimisation. This is called again whenever a higher mode is found.
        """
        return np.empty((0, self.ndim))

    def _get_scan_space(self) -> ScanSpace:
        """Return the parameters whose priors are scanned for modes: those of users' functions."""
        return ScanSpace()

    def _scan_priors(self, mode: Laplace) -> Floats:
        """Return starts, shape (n, ndim), that appear to lie outside the basin of ``mode``."""
        space = self._get_scan_space()
        if not space.indices:
            return np.empty((0, self.ndim))
        unit = make_unit_points(len(space.indices))
        values = self.prior.make_transform(space.indices).transform(np.nan_to_num(unit, nan=0.5))
        values[np.isnan(unit)] = np.nan
        return scan_for_starts(self.density, self.bounds, mode, space, values)

    @property
    def initial_distribution(self) -> Modes:
        """The source of samplers' initial points and metric; by default ``modes``."""
        return self.modes

    def make_reparameterisation(self) -> Reparameterisation:
        """Return the coordinates for NUTS, which must be theta itself if modes are separated."""
        return Reparameterisation(self.laplace.point)

    def _raise_deferred_errors(self) -> None:
        """Raise any error that a user's compiled function recorded inside a kernel."""
        return

    def variant(self, **changes: Any) -> Self:
        """Return this model with the options in ``changes`` replaced."""
        raise self.make_unsupported_error("variants")

    def with_ranges(self, ranges: Mapping[str, Range]) -> Self:
        """Return a copy with the bounds in ``ranges``, by name, that shares the likelihood.

        The parameters' priors must be ranges. The options are unchanged, so neither ``describe``
        nor a variant reflects the new bounds.
        """
        prior = copy.deepcopy(self.prior)
        for name, limits in ranges.items():
            prior.set(self.names.index(name), limits)
        if np.array_equal(prior.bounds, self.bounds):
            return self
        other = copy.copy(self)
        other.prior = prior
        for name in ("laplace", "modes"):
            vars(other).pop(name, None)
        return other

    def chi2(self, theta: Floats) -> float:
        """Return the chi-square of the residuals at ``theta``, shape (ndim,)."""
        raise self.make_unsupported_error("chi-square")

    def residuals(self, theta: Floats) -> pd.DataFrame:
        """Return a row per measurement, with its ``residual`` at ``theta``, shape (ndim,)."""
        raise self.make_unsupported_error("table of residuals")

    @property
    def row_count(self) -> int | None:
        """The number of measurements; None for a model without residuals and chi-square."""
        try:
            return len(self.residuals(self.laplace.point))
        except InputError:  # ``residuals`` is not overridden
            return None

    def make_unsupported_error(self, feature: str) -> InputError:
        """Return the error for requesting a ``feature`` that this family does not have."""
        model_class = type(self)
        return InputError(f"{model_class.__module__}.{model_class.__name__} has no {feature}.")

    @property
    def ndim(self) -> int:
        """The number of parameters."""
        return len(self.names)

    @property
    def labels(self) -> tuple[str, ...]:
        """The names in LaTeX, without dollar signs."""
        return tuple(map(format_latex_label, self.names))

    @property
    def bounds(self) -> Floats:
        """Lower and upper limits, (ndim, 2); infinite under a normal prior."""
        return self.prior.bounds

    @cached_property
    def _likelihood(self) -> LogDensity:
        return LogDensity(self.ndim, self._build_likelihood_terms(), names=self.names)

    @cached_property
    def _prior_density(self) -> LogDensity:
        return LogDensity(self.ndim, [self.prior.make_term()], names=self.names)

    @cached_property
    def density(self) -> LogDensity:
        """The log-posterior, in the form that kernels take."""
        return LogDensity(
            self.ndim, [*self._prior_density.terms, *self._likelihood.terms], names=self.names
        )

    # These are bound methods of the compiled densities: one Python frame fewer on every call.

    @cached_property
    def log_likelihood(self) -> Callable[[ArrayLike], Any]:
        """``log_likelihood(theta)``, with its normalising constant."""
        return self._likelihood.evaluate

    @cached_property
    def log_prior(self) -> Callable[[ArrayLike], Any]:
        """``log_prior(theta)``, normalised."""
        return self._prior_density.evaluate

    @cached_property
    def log_posterior(self) -> Callable[[ArrayLike], Any]:
        """``log_posterior(theta)``, the sum of the log-likelihood and the log-prior."""
        return self.density.evaluate

    @cached_property
    def log_posterior_and_gradient(self) -> Callable[[ArrayLike], tuple[Any, Floats]]:
        """``log_posterior_and_gradient(theta)``; the gradient has the shape of theta."""
        return self.density.evaluate_with_gradient

    @cached_property
    def log_likelihood_and_gradient(self) -> Callable[[ArrayLike], tuple[Any, Floats]]:
        """``log_likelihood_and_gradient(theta)``, for use under priors of your own."""
        return self._likelihood.evaluate_with_gradient

    @cached_property
    def prior_transform(self) -> Callable[[ArrayLike], Floats]:
        """``prior_transform(unit)``: from the unit cube, (ndim,) or (n, ndim), to the prior."""
        return self.prior.make_transform().transform

    @cached_property
    def _handles(self) -> DensityHandles:
        handles = DensityHandles(self._likelihood, self._prior_density, self.density)
        # Threads that race here must all get the one table that remains referenced.
        return vars(self).setdefault("_handles", handles)

    def __getstate__(self) -> dict[str, Any]:
        """Omit cached values, except the likelihood and modes: process pools resend a model."""
        return {
            name: value
            for name, value in vars(self).items()
            if name in ("_likelihood", "laplace", "modes")
            or not isinstance(getattr(type(self), name, None), cached_property)
        }

    @cached_property
    def modes(self) -> Modes:
        """The highest maximum found, and any others of significant mass beyond a barrier."""
        try:
            return find_modes(
                self.density,
                self.bounds,
                self._compute_initial_estimate(),
                self._propose_mode_starts,
                self._scan_priors,
            )
        finally:
            self._raise_deferred_errors()

    @cached_property
    def laplace(self) -> Laplace:
        """The highest mode found, and the inverse of the negative Hessian there.

        A weakly constrained parameter also gains the precision of its range, 12 / width^2. A range
        of six standard deviations makes the error here 13% too small, so quote that of a fit.
        """
        return self.modes.maxima[0]

    @serial_blas
    def initial_points(self, n: int, seed: int = 0) -> Floats:
        """Return ``n`` points, shape (n, ndim), from the Laplace approximation, within the bounds.

        Separated modes get points in proportion to their mass.
        """
        generator = np.random.default_rng(as_seed(seed))
        return self.initial_distribution.draw(as_count("n", n), self.bounds, generator)

    def get_discriminating_parameters(self) -> list[str]:
        """Return "H0", if it is fitted, and the parameter that best separates the ``modes``."""
        separations = np.ptp(self.modes.points, axis=0) / np.sqrt(
            self.laplace.covariance.diagonal()
        )
        best = self.names[separations.argmax()]
        if best == self.h0_parameter:
            return ["H0"]
        return ["H0", best] if self.h0_parameter else [best]

    def format_modes(self) -> str:
        """Return the locations of the ``modes`` as text for a message."""
        names = self.get_discriminating_parameters()
        locations = (
            ", ".join(f"{name} = {mode[name]:.4g}" for name in names)
            for mode in map(self.reported, self.modes.points)
        )
        return format_names(f"({mode})" for mode in locations)

    def reported(self, theta: Floats) -> dict[str, Floats]:
        """Return the parameters in ``theta``, (..., ndim), and derived quantities, by name."""
        columns = dict(zip(self.names, np.moveaxis(theta, -1, 0), strict=True))
        if self.h0_parameter:
            columns["H0"] = np.exp(LOG_H0_PER_MAGNITUDE * columns[self.h0_parameter])
        return columns
