"""Find a local maximum of a posterior, and the Laplace approximation there."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from fastladder.errors import ConvergenceError
from fastladder.execution.threads import serial_blas
from fastladder.inference.density import LogDensity
from fastladder.validation import Floats
from fastladder_kernels.density import pad_array
from fastladder_kernels.solvers import bfgs

_DIFFERENCE_STEP_SD = 1e-3  # of a conditional standard deviation
_MAX_DIFFERENCE_STEP_SD = 0.1  # of the local one, above which the step is reduced
_MAX_STEP_REFINEMENTS, _STEP_REFINEMENT_FACTOR = 4, 30.0
_MIN_RELATIVE_PRECISION = 1e-2  # relative to the initial estimate's
_MAX_RESTARTS = 6  # of a search that stalls, or that ends on a saddle
_SADDLE_STEPS_SD = np.array([1.0, 0.3, 0.1, 0.03])  # in the initial standard deviations
_MIN_LOG_DENSITY_INCREMENT = 1e-4  # in the log-density; less is a plateau


class Laplace(NamedTuple):
    """A normal approximation: a ``point``, shape (ndim,), and the ``covariance`` about it."""

    point: Floats
    covariance: Floats

    def draw(self, count: int, bounds: Floats, generator: np.random.Generator) -> Floats:
        """Return normal draws, shape (count, ndim), reflected into ``bounds``."""
        noise = generator.standard_normal((count, len(self.point)))
        points = self.point + noise @ np.linalg.cholesky(self.covariance).T
        lower, upper = bounds.T
        for row, i in np.argwhere((points < lower) | (points > upper)):
            width = upper[i] - lower[i]
            points[row, i] = upper[i] - abs((points[row, i] - lower[i]) % (2 * width) - width)
        return points


class BfgsOptimiser:
    """A bounded BFGS maximiser, whose every run starts with ``covariance`` as inverse Hessian."""

    def __init__(self, density: LogDensity, bounds: Floats, covariance: Floats) -> None:
        self._density = density
        self._bounds = bounds
        self._arguments = (
            pad_array(covariance),
            pad_array(bounds.T),
            bfgs.allocate_workspace(density.ndim),
        )

    def __call__(self, start: Floats) -> tuple[Floats, bool]:
        """Maximise from ``start``, and return the final point and whether it converged."""
        theta = pad_array(np.clip(start, *self._bounds.T))
        converged = bfgs.maximise_density(self._density.handle, theta, *self._arguments)
        return theta[: self._density.ndim].copy(), converged


def find_mode(density: LogDensity, bounds: Floats, initial_estimate: Laplace) -> Laplace:
    """Return the local maximum within ``bounds`` that is reached from ``initial_estimate``."""
    return maximise_density(density, bounds, initial_estimate)[0]


@serial_blas
def maximise_density(
    density: LogDensity, bounds: Floats, initial_estimate: Laplace
) -> tuple[Laplace, list[Floats]]:
    """Return the result of ``find_mode``, and a point on the other side of each saddle passed."""
    start, covariance = initial_estimate
    alternative_starts: list[Floats] = []
    for _ in range(_MAX_RESTARTS):
        point, converged = BfgsOptimiser(density, bounds, covariance)(start)
        if density.evaluate(point) == -np.inf:
            break
        hessian = _compute_negative_hessian(point, density, bounds, initial_estimate.covariance)
        local_covariance = _invert_hessian(hessian, bounds, initial_estimate.covariance)
        if not converged:  # on a curved ridge, the initial covariance no longer applies
            start = point
            covariance = local_covariance
            continue
        higher_points = _escape_saddle(point, hessian, density, bounds, initial_estimate.covariance)
        if not higher_points:
            return Laplace(point, local_covariance), alternative_starts
        start = higher_points[0]
        alternative_starts += higher_points[1:]
    raise ConvergenceError(
        "The search for the posterior's mode did not converge. Check that the priors' ranges "
        "admit the data, and that the errors are in magnitudes."
    )


def _compute_negative_hessian(
    point: Floats, density: LogDensity, bounds: Floats, initial_covariance: Floats
) -> Floats:
    """Return minus the second derivatives at ``point``, by differences of the gradient."""
    lower, upper = bounds.T
    step_sizes = _DIFFERENCE_STEP_SD / np.sqrt(np.diag(np.linalg.inv(initial_covariance)))
    for _ in range(_MAX_STEP_REFINEMENTS):
        steps = np.diag(step_sizes)
        above, below = np.minimum(point + steps, upper), np.maximum(point - steps, lower)
        gradient_decrease = (
            density.evaluate_with_gradient(below)[1] - density.evaluate_with_gradient(above)[1]
        )
        hessian = gradient_decrease / np.diag(above - below)[:, None]
        # A step that is scaled to a very wide prior can span the whole mode.
        is_too_long = step_sizes**2 * np.abs(hessian.diagonal()) > _MAX_DIFFERENCE_STEP_SD**2
        if not is_too_long.any():
            break
        step_sizes[is_too_long] /= _STEP_REFINEMENT_FACTOR
    return (hessian + hessian.T) / 2


def _invert_hessian(hessian: Floats, bounds: Floats, initial_covariance: Floats) -> Floats:
    """Return the inverse of ``hessian``, at most 100 times ``initial_covariance``."""
    lower, upper = bounds.T
    # A parameter that is constrained mainly by its range gets that range's variance.
    range_precision = 12 / (upper - lower) ** 2
    is_weakly_constrained = hessian.diagonal() < 100 * range_precision
    hessian = hessian + np.diag(np.where(is_weakly_constrained, range_precision, 0.0))
    covariance_sqrt = np.linalg.cholesky(initial_covariance)
    values, vectors = np.linalg.eigh(covariance_sqrt.T @ hessian @ covariance_sqrt)
    covariance_sqrt = (
        covariance_sqrt @ vectors / np.sqrt(np.maximum(values, _MIN_RELATIVE_PRECISION))
    )
    return covariance_sqrt @ covariance_sqrt.T


def _escape_saddle(
    point: Floats, hessian: Floats, density: LogDensity, bounds: Floats, initial_covariance: Floats
) -> list[Floats]:
    """Return higher points on either side of ``point``, the highest first; none at a maximum."""
    free = np.flatnonzero((bounds[:, 0] < point) & (point < bounds[:, 1]))
    block = np.ix_(free, free)
    if not len(free) or not linalg.lapack.dpotrf(hessian[block])[1]:
        return []
    precision = np.linalg.inv(initial_covariance)[block]
    direction = np.zeros(len(point))
    direction[free] = linalg.eigh(hessian[block], precision, subset_by_index=(0, 0))[1][:, 0]
    sides = []
    for sign in (1, -1):
        trials = np.clip(point + sign * np.outer(_SADDLE_STEPS_SD, direction), *bounds.T)
        sides.append(trials[density.evaluate(trials).argmax()])
    threshold = density.evaluate(point) + _MIN_LOG_DENSITY_INCREMENT
    higher = [side for side in sides if density.evaluate(side) > threshold]
    return sorted(higher, key=density.evaluate, reverse=True)
