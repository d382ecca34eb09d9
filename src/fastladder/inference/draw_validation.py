"""Test whether an external sampler's draws follow a model's posterior."""

import numpy as np

from fastladder.errors import ConvergenceError
from fastladder.execution.threads import serial_blas
from fastladder.inference.target import Target
from fastladder.validation import Floats

_MAX_VALIDATION_DRAWS = 10_000
_Z_THRESHOLD = 5.0  # standard errors
_MIN_DISCREPANCY = 0.1  # of a standard deviation, or of a variance
_MIN_MODE_IMBALANCE = 0.05  # of the mass


def _thin_draws(theta: Floats) -> Floats:
    return theta[:: -(-len(theta) // _MAX_VALIDATION_DRAWS)]


@serial_blas
def find_mismatched_parameters(target: Target, theta: Floats, ess: float) -> list[str]:
    """Return the parameters in which ``theta``, (n, ndim), is not the posterior, worst first.

    Under the posterior, h dlnp/dx + dh/dx averages to zero for any h that vanishes at the bounds
    of x (Stein's identity). A flat h tests the location of the draws, and a linear one their
    width. ``ess`` is their effective sample size.
    """
    theta = _thin_draws(theta)
    if (is_constant := np.ptp(theta, axis=0) == 0).any():
        return [target.names[k] for k in np.flatnonzero(is_constant)]
    covariance = np.atleast_2d(np.cov(theta.T))
    sd = np.sqrt(covariance.diagonal())
    lower, upper = target.bounds.T
    from_lower = np.tanh((theta - lower) / sd)
    from_upper = np.tanh((upper - theta) / sd)
    window = from_lower * from_upper
    window_derivative = ((1 - from_lower**2) * from_upper - (1 - from_upper**2) * from_lower) / sd
    gradient = target.log_posterior_and_gradient(theta)[1]
    # Times the covariance, a gradient is the step to the mode, here in standard deviations.
    location_terms = (window * gradient + window_derivative) @ covariance / sd
    scale_terms = location_terms * (theta - theta.mean(axis=0)) / sd + window
    max_discrepancy = np.zeros(target.ndim)
    for values in (location_terms, scale_terms):
        discrepancy = np.abs(values.mean(axis=0))
        error = values.std(axis=0) / np.sqrt(min(ess, len(theta)))
        max_discrepancy = np.maximum(
            max_discrepancy, np.where(discrepancy > _Z_THRESHOLD * error, discrepancy, 0.0)
        )
    return [
        target.names[k]
        for k in np.argsort(-max_discrepancy)
        if max_discrepancy[k] > _MIN_DISCREPANCY
    ]


def require_balanced_modes(target: Target, theta: Floats, method: str) -> None:
    """Raise ``ConvergenceError`` if ``theta``, (n, ndim), weights separated modes wrongly.

    Under the posterior, a Metropolis jump by an offset is accepted as often as its reverse.
    """
    if not target.modes.is_multimodal:
        return
    theta = _thin_draws(theta)
    log_density = target.log_posterior(theta)
    theta = theta[np.isfinite(log_density)]
    log_density = log_density[np.isfinite(log_density)]
    for offset in target.modes.offsets:
        forward, backward = (
            np.exp((target.log_posterior(theta + sign * offset) - log_density).clip(max=0))
            for sign in (1, -1)
        )
        excess = forward - backward
        if abs(excess.mean()) > max(
            _MIN_MODE_IMBALANCE, _Z_THRESHOLD * excess.std() / np.sqrt(len(excess))
        ):
            raise ConvergenceError(
                f"The posterior has separate modes at {target.format_modes()}, and the draws of "
                f"{method} do not hold them in their right proportions. model.fit() jumps between "
                "them; or fit each separately, under a Range that excludes the others."
            )
