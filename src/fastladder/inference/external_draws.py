"""Convert an external sampler's output to an array of chains.

The convergence diagnostics need each chain's draws in sequence. With the axes exchanged, or with
interleaved chains, consecutive values are independent, and an unconverged run looks converged.
"""

import math
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from fastladder.errors import InputError
from fastladder.validation import Floats, as_count, as_floats, require_finite

_MIN_CHAIN_LENGTH = 8
_Z_THRESHOLD = 6.0  # standard errors of a correlation
_MAX_INSPECTED_DRAWS = 2**15  # of a flat array


@runtime_checkable
class EnsembleSampler(Protocol):
    """A sampler or backend of emcee or zeus."""

    def get_chain(self) -> Any:
        """Return the draws, shape (steps, walkers, ndim)."""


def get_sampler_name(draws: ArrayLike | EnsembleSampler) -> str:
    """Return the package of a sampler, or "external" for an array."""
    is_sampler = isinstance(draws, EnsembleSampler)
    return type(draws).__module__.partition(".")[0] if is_sampler else "external"


def to_chain_array(
    draws: ArrayLike | EnsembleSampler, ndim: int, discard: int, thin: int, chain_axis: int | None
) -> Floats:
    """Return shape (chains, draws, ndim), for the arguments of ``Posterior.fit_from_draws``."""
    if chain_axis is not None:
        chain_axis = as_count("chain_axis", chain_axis, 0, 1)
    if isinstance(draws, EnsembleSampler):
        if getattr(draws, "iteration", None) == 0:
            raise InputError("The sampler has stored no steps. Call its run_mcmc first.")
        draws, chain_axis = draws.get_chain(), 1
    theta = require_finite("draws", as_floats("draws", draws))
    if theta.ndim not in (2, 3) or theta.shape[-1] != ndim or not theta.size:
        raise InputError(
            f"draws must have shape (chains, draws, {ndim}) or (draws, {ndim}), not {theta.shape}."
        )
    if theta.ndim == 2:
        _raise_if_interleaved(theta)
        theta = theta[None]
    elif chain_axis is None:
        _raise_if_axes_ambiguous(theta)
    elif chain_axis == 1:
        theta = theta.swapaxes(0, 1)
    theta = theta[:, as_count("discard", discard, 0) :: as_count("thin", thin)]
    if theta.shape[1] < _MIN_CHAIN_LENGTH:
        raise InputError(
            f"Each chain needs at least {_MIN_CHAIN_LENGTH} draws, not {theta.shape[1]} "
            f"(with discard={discard} and thin={thin})."
        )
    return np.ascontiguousarray(theta)


def _compute_signs(theta: Floats) -> Floats:
    """Return the side of the median of each value, whose correlations ignore heavy tails."""
    return np.sign(theta - np.median(theta.reshape(-1, theta.shape[-1]), axis=0))


def _raise_if_axes_ambiguous(theta: Floats) -> None:
    """Raise ``InputError`` unless the correlations or else the shape show that axis 1 is time."""
    if len(theta) == 1 or theta.shape[1] == 1:
        return
    signs = _compute_signs(theta)
    between_chains = (signs[1:] * signs[:-1]).mean(axis=(0, 1)).max()
    within_chains = (signs[:, 1:] * signs[:, :-1]).mean(axis=(0, 1)).max()
    threshold = _Z_THRESHOLD / math.sqrt((len(theta) - 1) * (theta.shape[1] - 1))
    if between_chains > max(within_chains, threshold):
        reason = "consecutive values are correlated along axis 0, which must index the chains"
    elif len(theta) > theta.shape[1] and within_chains <= threshold:
        reason = "it would have more chains than draws per chain"
    else:
        return
    raise InputError(
        f"draws of shape {theta.shape} appears to be (steps, walkers, ndim), as emcee's "
        f"get_chain() returns: {reason}. Pass the sampler itself, or chain_axis=1. If the shape is "
        "(chains, draws, ndim), pass chain_axis=0."
    )


def _raise_if_interleaved(theta: Floats) -> None:
    """Raise ``InputError`` if the autocorrelation at a lag far exceeds that at all shorter lags."""
    signs = _compute_signs(theta[-_MAX_INSPECTED_DRAWS:])
    count = len(signs)
    max_lag = count // _MIN_CHAIN_LENGTH
    if max_lag < 2:
        return
    period = 1 << (count + max_lag).bit_length()
    power = np.abs(np.fft.rfft(signs, period, axis=0)) ** 2
    correlations = np.fft.irfft(power, axis=0)[1 : max_lag + 1] / count
    excess = (correlations[1:] - np.maximum.accumulate(np.abs(correlations))[:-1]).max(axis=1)
    if excess.max() > _Z_THRESHOLD / math.sqrt(count):
        chain_count = int(excess.argmax()) + 2
        raise InputError(
            f"draws of shape {theta.shape} appears to interleave {chain_count} chains, as emcee's "
            f"get_chain(flat=True) does: rows that are {chain_count} apart are correlated. Pass "
            f"the sampler itself, or draws.reshape(-1, {chain_count}, {theta.shape[1]}) with "
            "chain_axis=1. If it is one chain, pass draws[None]."
        )
