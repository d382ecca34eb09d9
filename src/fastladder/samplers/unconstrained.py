"""A posterior in unbounded, whitened coordinates, for gradient-based samplers."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg, special

from fastladder.errors import InputError
from fastladder.execution.threads import serial_blas
from fastladder.inference.density import LogDensity
from fastladder.inference.optimisation import find_mode
from fastladder.inference.posterior import Posterior
from fastladder.validation import (
    Floats,
    as_count,
    as_floats,
    as_seed,
    require_finite,
    select_by_names,
)
from fastladder_kernels.terms.transforms import make_unconstrained_term


class Unconstrained:
    """A model's posterior as a density of z, which is unbounded and close to a standard normal.

    Each parameter is unchanged except for an exponential approach to its bounds, so linear
    degeneracies stay linear, unlike under a logit. The result is centred on its mode and whitened
    by the Hessian there.

    Attributes
    ----------
    log_density, log_density_and_gradient
        Functions of z, shape (ndim,) or (n, ndim): the log-posterior plus ``log_jacobian``.
    """

    @serial_blas
    def __init__(self, model: Posterior) -> None:
        self.ndim = model.ndim
        self._parameter_names = model.names
        self._bounds = model.bounds
        self._modes = model.modes
        self._softplus_scales = np.sqrt(model.laplace.covariance.diagonal()) / 2
        self._centre: Floats = np.zeros(self.ndim)
        self._cholesky_factor: Floats = np.eye(self.ndim)
        no_bounds = np.tile([-np.inf, np.inf], (self.ndim, 1))
        self._centre, covariance = find_mode(self._build_density(model), no_bounds, model.laplace)
        self._cholesky_factor = linalg.cholesky(covariance, lower=True)
        density = self._build_density(model)
        self.log_density = density.evaluate
        self.log_density_and_gradient = density.evaluate_with_gradient

    def _build_density(self, model: Posterior) -> LogDensity:
        term = make_unconstrained_term(
            model.density, self._centre, self._cholesky_factor, self._bounds, self._softplus_scales
        )
        return LogDensity(self.ndim, [term])

    def _compute_bound_distances(self, values: Floats) -> tuple[Floats, Floats]:
        lower, upper = self._bounds.T
        return (values - lower) / self._softplus_scales, (upper - values) / self._softplus_scales

    def _validate_points(self, name: str, values: ArrayLike) -> Floats:
        points = as_floats(name, values)
        if points.shape[-1:] != (self.ndim,):
            raise InputError(f"{name} must have shape (..., {self.ndim}), not {points.shape}.")
        return points

    def _invert_whitening(self, z: ArrayLike) -> Floats:
        return self._centre + self._validate_points("z", z) @ self._cholesky_factor.T

    def constrain(self, z: ArrayLike) -> Floats:
        """Return theta for ``z``; both have shape (..., ndim)."""
        u = self._invert_whitening(z)
        below, above = (
            np.log1p(np.exp(-abs(margin))) for margin in self._compute_bound_distances(u)
        )
        return u.clip(*self._bounds.T) + self._softplus_scales * (below - above)

    def unconstrain(self, theta: ArrayLike) -> Floats:
        """Return z for ``theta``, shape (..., ndim), which must be strictly within its bounds."""
        theta = select_by_names("theta", theta, self._parameter_names)
        theta = require_finite("theta", self._validate_points("theta", theta))
        margins = self._compute_bound_distances(theta)
        if np.min(margins) <= 0:
            raise InputError("theta must lie strictly within model.bounds.")
        below, above = np.log(-np.expm1(np.negative(margins)))
        offsets = theta + self._softplus_scales * (below - above) - self._centre
        z = linalg.solve_triangular(
            self._cholesky_factor, offsets.reshape(-1, self.ndim).T, lower=True
        )
        return z.T.reshape(offsets.shape)

    def log_jacobian(self, z: ArrayLike) -> Floats:
        """Return ln |det d theta / d z|, shape (...), for ``z`` of shape (..., ndim)."""
        margins = self._compute_bound_distances(self._invert_whitening(z))
        range_factor = -np.expm1(-np.ptp(self._bounds, axis=1) / self._softplus_scales)
        log_derivatives = special.log_expit(margins).sum(axis=(0, -1))
        return log_derivatives + np.log(self._cholesky_factor.diagonal() * range_factor).sum()

    def initial_points(self, n: int, seed: int = 0) -> Floats:
        """Return z of shape (n, ndim): standard normal, or drawn about each of several modes."""
        generator = np.random.default_rng(as_seed(seed))
        count = as_count("n", n)
        if self._modes.is_multimodal:
            return self.unconstrain(self._modes.draw(count, self._bounds, generator))
        return generator.standard_normal((count, self.ndim))
