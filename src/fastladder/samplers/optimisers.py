"""Adapters for the minimisers of iminuit and SciPy."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import optimize

from fastladder.errors import InputError
from fastladder.extras import import_extra
from fastladder.inference.density import as_points
from fastladder.inference.posterior import Posterior
from fastladder.validation import Floats, require_finite


class Objective:
    """The negative log-posterior, or with ``prior=False`` the negative log-likelihood.

    It is a cost function for iminuit, with the model's names and bounds. Call it with theta, of
    shape (ndim,) or (n, ndim).
    """

    errordef = 0.5

    def __init__(self, model: Posterior, *, prior: bool = True) -> None:
        density = model.density if prior else model._likelihood
        self._value = density.evaluate
        self._value_and_gradient = density.evaluate_with_gradient
        self._parameters = dict(zip(model.names, map(tuple, model.bounds.tolist()), strict=True))

    def __call__(self, theta: ArrayLike) -> Any:
        return -self._value(theta)

    def grad(self, theta: ArrayLike) -> Floats:
        """Return the gradient of the objective, with the shape of ``theta``."""
        return -self._value_and_gradient(theta)[1]

    def value_and_gradient(self, theta: ArrayLike) -> tuple[Any, Floats]:
        """Return the objective and its gradient, for SciPy's ``jac=True``."""
        value, gradient = self._value_and_gradient(theta)
        return -value, -gradient

    def of_columns(self, theta: Floats) -> Any:
        """Return the objective at each column of ``theta``, shape (ndim, n).

        This is the convention of ``differential_evolution(vectorized=True)``.
        """
        return -self._value(theta.T)


def _resolve_initial_point(model: Posterior, start: ArrayLike | None) -> Floats:
    if start is None:
        return model.laplace.point.copy()
    point = require_finite("start", as_points("start", start, model.ndim, model.names))
    if point.ndim > 1 or model.log_posterior(point) == -np.inf:
        raise InputError(f"start must be one point, within model.bounds; got {point}.")
    return point


def minuit(model: Posterior, start: ArrayLike | None = None, *, prior: bool = True) -> Any:
    """Return an ``iminuit.Minuit`` of the ``Objective``, ready for ``migrad``.

    Parameters
    ----------
    start
        The initial point, shape (ndim,). The default is the mode.
    prior
        Whether the objective includes the prior.
    """
    result = import_extra("iminuit").Minuit(
        Objective(model, prior=prior), _resolve_initial_point(model, start)
    )
    result.errors = np.sqrt(model.laplace.covariance.diagonal())
    return result


def minimize(
    model: Posterior, start: ArrayLike | None = None, *, prior: bool = True, **options: Any
) -> Any:
    """Run ``scipy.optimize.minimize`` on the ``Objective``, with its gradient and bounds.

    Parameters
    ----------
    start, prior
        As for ``minuit``.
    **options
        Passed to SciPy. The default method is L-BFGS-B.

    Returns
    -------
    scipy.optimize.OptimizeResult
    """
    # SciPy's tolerance is relative to a value that is mostly the normalising constant.
    options = {"tol": 1e-13, "bounds": model.bounds, **options}
    objective = Objective(model, prior=prior).value_and_gradient
    return optimize.minimize(objective, _resolve_initial_point(model, start), jac=True, **options)
