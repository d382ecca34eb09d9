"""Importance sampling: resampling from a fitted copula, and weights for pooled runs.

For a small posterior, resampling is several times faster than NUTS. The proposal is refitted to its
own weighted draws until it resembles the posterior, and is then frozen. A draw of large weight is
repeated consecutively, so the diagnostics of Markov chains apply. If no efficient proposal is
found, the caller falls back on NUTS.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special
lazy from scipy import optimize

from fastladder.errors import ConvergenceError
from fastladder.execution.threads import WorkerPool, serial_blas
from fastladder.inference.chains import MIN_ESS, Chains
from fastladder.inference.nuts import CHAIN_COUNT, ChunkSizer
from fastladder.inference.optimisation import Laplace
from fastladder.inference.sampling import SamplingSettings
from fastladder.inference.target import Target
from fastladder.validation import Floats, Integers
from fastladder_kernels.density import pad_array
from fastladder_kernels.maths.random import Purpose
from fastladder_kernels.solvers import importance
from fastladder_kernels.solvers.importance import (
    KNOT_COUNT,
    KNOT_SPACING,
    SCALE_CLIP_LIMIT,
    Proposal,
)

MAX_DIMENSIONS = 40
_KNOT_Z_SCORES = KNOT_SPACING * (np.arange(KNOT_COUNT) - KNOT_COUNT // 2)
_KNOT_PROBABILITIES = special.ndtr(_KNOT_Z_SCORES)
_ADAPTATION_DRAW_COUNTS = (500, 750, 1250, 1500, 2000, 2000)  # draws per chain
_TARGET_ADAPTATION_ESS = 1800  # effective draws to which the final proposal is fitted
_MIN_EFFICIENCY = 0.3  # below it, a proposal may miss a tail undetected
_LOWER_BOUND_Z_DISTANCE = 0.8
_MAX_LOG_DENSITY_DROP = 100.0  # large, because the other parameters stay at the mode
_MIN_TAIL_SLOPE = 1.2  # standard deviations per unit of z-score


def _compute_weight_ess(weights: Floats) -> float:
    return float(weights.sum() ** 2 / (weights @ weights))


class ParameterRoles(NamedTuple):
    """The indices of the parameters that determine a posterior's shape."""

    linear_indices: Integers  # may be tightly correlated, so they are whitened first
    scale_indices: Integers  # set the widths of the others


def _build_marginal_maps(knots: Floats, tail_slopes: Floats) -> Floats:
    """Return piecewise linear maps from ``knots``, (ndim, n), and ``tail_slopes``, (ndim, 2)."""
    slopes = np.column_stack([tail_slopes[:, 0], np.diff(knots) / KNOT_SPACING, tail_slopes[:, 1]])
    nearest = np.r_[0, np.arange(KNOT_COUNT)]
    return np.stack(
        [knots[:, nearest] - slopes * _KNOT_Z_SCORES[nearest], slopes, np.log(slopes)], axis=2
    )


def _build_initial_proposal(laplace: Laplace, linear_indices: Integers) -> Proposal:
    """Return the normal approximation, with inflated variances and long tails."""
    basis = np.eye(len(laplace.point))
    block = np.ix_(linear_indices, linear_indices)
    basis[block] = np.linalg.cholesky(laplace.covariance[block]).T
    inverse = np.linalg.inv(basis).T
    covariance = inverse @ laplace.covariance @ inverse.T
    sd = np.sqrt(np.diag(covariance))[:, None]
    maps = _build_marginal_maps(
        (inverse @ laplace.point)[:, None] + 1.2 * sd * _KNOT_Z_SCORES, 3 * sd * np.ones(2)
    )
    cholesky_factor = np.linalg.cholesky(covariance / sd / sd.T).T
    zeros = pad_array(np.zeros_like(laplace.point))
    return Proposal(
        np.log(cholesky_factor.diagonal()).sum(),
        zeros,
        pad_array(0 * cholesky_factor),
        zeros,
        pad_array(cholesky_factor),
        maps,
        pad_array(basis),
    )


def _find_plateau_bounds(target: Target, scale_indices: Integers) -> Floats:
    """Return the lower bound of each scale that may have a plateau there; infinity elsewhere."""
    mode = target.laplace.point
    lower = target.prior.lower
    plateau_bounds = np.full(target.ndim, np.inf)
    lowered = np.where(np.eye(target.ndim, dtype=bool)[scale_indices], lower, mode)
    candidates = scale_indices[
        target.log_posterior(lowered) > target.log_posterior(mode) - _MAX_LOG_DENSITY_DROP
    ]
    plateau_bounds[candidates] = lower[candidates]
    return plateau_bounds


def _fit_marginals(
    coordinates: Floats, weights: Floats, plateau_bounds: Floats
) -> tuple[Floats, Floats]:
    """Return the maps that match weighted ``coordinates``, (ndim, draws), and their z-scores.

    A lower tail extends to ``plateau_bounds``, in case a plateau there has not been sampled yet.
    """
    sd = np.sqrt((coordinates - (coordinates @ weights)[:, None]) ** 2 @ weights)
    knots = np.empty((len(sd), KNOT_COUNT))
    z_scores = np.empty_like(coordinates)
    for k, (values, order) in enumerate(zip(coordinates, coordinates.argsort(), strict=True)):
        ranked = values[order]
        mass = weights[order].cumsum() - weights[order] / 2
        knots[k] = np.interp(_KNOT_PROBABILITIES, mass, ranked) + 1e-3 * sd[k] * _KNOT_Z_SCORES
        z_scores[k, order] = np.interp(ranked, knots[k], _KNOT_Z_SCORES)
    tail_slopes = np.maximum(
        np.diff(knots)[:, [0, -1]] / KNOT_SPACING, _MIN_TAIL_SLOPE * sd[:, None]
    )
    tail_slopes[:, 0] = np.maximum(
        tail_slopes[:, 0], (knots[:, 0] - plateau_bounds) / _LOWER_BOUND_Z_DISTANCE
    )
    z_scores += np.minimum(coordinates - knots[:, :1], 0) / tail_slopes[:, :1]
    z_scores += np.maximum(coordinates - knots[:, -1:], 0) / tail_slopes[:, 1:]
    return _build_marginal_maps(knots, tail_slopes), z_scores


def _refit_proposal(
    previous: Proposal,
    theta: Floats,
    weights: Floats,
    scale_indices: Integers,
    plateau_bounds: Floats,
) -> Proposal:
    """Return the proposal that matches the weighted draws ``theta``, shape (draws, ndim)."""
    ndim = theta.shape[1]
    weights = weights / weights.sum()
    maps, z_scores = _fit_marginals(
        np.linalg.inv(previous.basis[:ndim, :ndim]).T @ theta.T, weights, plateau_bounds
    )
    centre = z_scores @ weights
    z_scores -= centre[:, None]
    other_indices = np.setdiff1d(np.arange(ndim), scale_indices)
    order = np.r_[scale_indices, other_indices]
    cholesky_factor, funnel = np.zeros((2, ndim, ndim))
    cholesky_factor[np.ix_(order, order)] = np.linalg.cholesky(
        z_scores[order] * weights @ z_scores[order].T
    ).T
    noise = np.linalg.inv(cholesky_factor).T @ z_scores
    # To first order, this regresses each log standard deviation on the scales.
    funnel[np.ix_(scale_indices, other_indices)] = (
        noise[scale_indices] * weights @ (noise[other_indices] ** 2).T / 2
    )
    log_scale = (
        np.log(
            (noise * np.exp(-funnel.T @ noise.clip(-SCALE_CLIP_LIMIT, SCALE_CLIP_LIMIT))) ** 2
            @ weights
        )
        / 2
    )
    return Proposal(
        np.log(cholesky_factor.diagonal()).sum(),
        pad_array(log_scale),
        pad_array(funnel),
        pad_array(centre),
        pad_array(cholesky_factor),
        maps,
        previous.basis,
    )


class _ImportanceRun:
    def __init__(self, target: Target, seed: int, workers: WorkerPool) -> None:
        self._target = target
        self._seed = seed
        self._workers = workers
        self._states = np.zeros((CHAIN_COUNT, target.ndim + 2))
        self._chunk_sizer = ChunkSizer(initial_size=16, growth=32)
        self.proposal_counts = [0] * CHAIN_COUNT

    def advance(self, proposal: Proposal, count: int, log_quota: float = math.nan) -> Floats:
        """Return theta and ln weight, (chains, count, ndim + 1); resampled given ``log_quota``."""
        out = np.empty((CHAIN_COUNT, count, self._target.ndim + 1))
        stage = "Warming up" if math.isnan(log_quota) else "Sampling"
        handle = self._target.density.handle

        def advance_chunk(chunk: slice, k: int) -> int:
            stream = self._seed, Purpose.IMPORTANCE.value + 2 * k, self.proposal_counts[k]
            rows = out[k, chunk]
            return importance.advance_chain(
                handle, proposal, stream, log_quota, self._states[k], rows
            )

        for chunk in self._chunk_sizer.iterate_chunks(count):
            self.proposal_counts = self._workers.map(
                partial(advance_chunk, chunk), range(CHAIN_COUNT)
            )
            self._workers.report(stage, CHAIN_COUNT * chunk.stop, CHAIN_COUNT * count)
        return out

    def adapt(self, roles: ParameterRoles) -> tuple[Proposal, float] | None:
        """Return an efficient proposal and the ln weight of about one effective draw, or None."""
        proposal = _build_initial_proposal(self._target.laplace, roles.linear_indices)
        plateau_bounds = _find_plateau_bounds(self._target, roles.scale_indices)
        min_refit_ess = 8 * self._target.ndim + 100  # effective draws to refit a proposal from
        for count in _ADAPTATION_DRAW_COUNTS:
            draws = self.advance(proposal, count).reshape(CHAIN_COUNT * count, -1)
            draws = draws[np.isfinite(draws[:, -1])]
            if len(draws) < 1.5 * min_refit_ess:
                return None
            weights = np.exp(draws[:, -1] - draws[:, -1].max())
            # Ionides's (2008) truncation keeps one extreme weight from dominating the proposal.
            weights = np.minimum(weights, weights.mean() * math.sqrt(len(weights)) / 2)
            ess = _compute_weight_ess(weights)
            tempered = weights
            while _compute_weight_ess(tempered) < min_refit_ess:  # tempering gives a partial update
                tempered = tempered**0.8 + 1e-12
            proposal = _refit_proposal(
                proposal, draws[:, :-1], tempered, roles.scale_indices, plateau_bounds
            )
            if ess > _TARGET_ADAPTATION_ESS:
                break
        if ess < _MIN_EFFICIENCY * CHAIN_COUNT * count:
            return None
        return proposal, draws[:, -1].max() + math.log(weights.sum() / ess)


@serial_blas
def sample_by_importance(
    target: Target, settings: SamplingSettings, roles: ParameterRoles
) -> Chains | None:
    """Return chains that pass the convergence tests of NUTS, or None."""
    draws, min_ess, seed, threads, progress = settings
    if target.ndim > MAX_DIMENSIONS:
        return None
    with WorkerPool(min(threads, CHAIN_COUNT), progress) as workers:
        run = _ImportanceRun(target, seed, workers)
        if not (adapted := run.adapt(roles)):
            return None
        proposal, log_quota = adapted
        count = math.ceil(max(draws, 2 * min_ess, 5 * MIN_ESS) / CHAIN_COUNT)
        points = run.advance(proposal, count, log_quota)[..., :-1]
    chains = Chains.from_columns(
        target.reported(points), "importance resampling", steps=sum(run.proposal_counts)
    )
    # A draw repeated many times lies in a region that the proposal neglects.
    has_mixed = chains.diagnostics["ess"].min() >= CHAIN_COUNT * count / 10
    return chains if has_mixed and chains.compute_growth_factor(min_ess)[0] == 1 else None


_MIN_EXPONENT = -300.0  # the product of two such exponentials does not underflow


def compute_log_mixture(
    log_densities: Floats, tolerance: float = 3e-3, max_steps: int = 2000
) -> Floats:
    """Return the ln density of pooled draws, up to a constant (Shirts & Chodera 2008).

    Its inverse weights the draws. ``log_densities`` is unnormalised, of shape (densities, draws),
    with equally many draws of each density, in the densities' order. The normalisations are those
    under which each density accounts for its own fraction of the draws, to a relative
    ``tolerance``; ``ConvergenceError`` is raised if ``max_steps`` do not find them.
    """
    count, draws = log_densities.shape
    draws_per_density = draws / count
    # A density's typical value at its own draws is the initial estimate of its normalisation.
    blocks = np.array_split(log_densities, count, axis=1)
    initial_estimate = np.array([block[k].mean() for k, block in enumerate(blocks)])
    log_scaled = log_densities - initial_estimate[:, None]
    largest = log_scaled.max(axis=0)
    scaled = np.exp((log_scaled - largest).clip(_MIN_EXPONENT))

    def compute_objective(log_inverses: Floats) -> tuple[float, Floats]:
        """Return an objective convex in ln(1 / normalisation), and the excess fractions."""
        shifted = log_inverses - log_inverses.max()
        inverses = np.exp(shifted.clip(_MIN_EXPONENT))
        mixture = inverses @ scaled
        excess = inverses * (scaled @ (1 / mixture)) / draws_per_density - 1
        return np.log(mixture).sum() / draws_per_density - shifted.sum(), excess

    options = {"gtol": tolerance, "ftol": 0.0, "maxiter": max_steps}
    optimum = optimize.minimize(
        compute_objective, np.zeros(count), jac=True, method="L-BFGS-B", options=options
    )
    max_error = np.abs(optimum.jac).max()
    if not max_error <= tolerance:
        raise ConvergenceError(
            f"The weights that join {count} runs did not converge in {optimum.nit} steps: one "
            f"run's fraction of the draws is off by a relative {max_error:.2g}. The runs may "
            "overlap too little."
        )
    return np.log(np.exp(optimum.x - optimum.x.max()) @ scaled) + largest
