"""Sample with emcee, until its walkers pass the same convergence tests as NUTS chains."""

import math
from functools import partial
from typing import Any

import numpy as np
lazy import emcee
lazy from emcee import State, moves

from fastladder.errors import ConvergenceError
from fastladder.execution.threads import serial_blas
from fastladder.inference.chains import MAX_R_HAT, Chains
from fastladder.inference.sampling import SamplingSettings
from fastladder.inference.target import Target
from fastladder.validation import Floats, as_count, as_seed

_WARM_UP_DRAWS, _MIN_RETAINED_DRAWS = 100, 250  # draws per walker; the run grows by thinning more
_INITIAL_THINNING, _MAX_THINNING = 4, 512
_JUMP_WEIGHT = 0.3  # relative to 1 for the other moves


def resolve_walker_count(target: Target, walkers: int | None) -> int:
    """Return ``walkers``, which must be at least 2 ndim; by default, max(2 ndim + 2, 32)."""
    minimum = 2 * target.ndim
    return max(minimum + 2, 32) if walkers is None else as_count("walkers", walkers, minimum)


def create_emcee_sampler(target: Target, walkers: int | None, seed: int, **options: Any) -> Any:
    """Return a seeded ``emcee.EnsembleSampler``, to which ``options`` are passed.

    If modes are separated, jumps between them are added to emcee's default move.
    """
    if target.modes.is_multimodal and options.get("moves") is None:
        options["moves"] = [(emcee.moves.StretchMove(), 1.0), *_make_jump_moves(target)]
    sampler = emcee.EnsembleSampler(
        resolve_walker_count(target, walkers), target.ndim, target.log_posterior, **options
    )
    sampler.random_state = np.random.RandomState(np.random.MT19937(as_seed(seed))).get_state()
    return sampler


def _make_jump_moves(target: Target) -> list[tuple[Any, float]]:
    """Return a weighted move by plus or minus the offsets between any separated modes."""
    if not target.modes.is_multimodal:
        return []
    return [(moves.MHMove(partial(_propose_jump, target.modes.offsets)), _JUMP_WEIGHT)]


def _propose_jump(
    offsets: Floats, points: Floats, random: np.random.RandomState
) -> tuple[Floats, Floats]:
    signed_offsets = np.concatenate([offsets, -offsets])
    selected = signed_offsets[random.randint(len(signed_offsets), size=len(points))]
    return points + selected, np.zeros(len(points))


class _CrankNicolson:
    """Proposals that leave a normal distribution unchanged (Cotter et al. 2013).

    For a nearly normal posterior they mix in a few steps, where the ensemble's own moves need
    several per dimension.
    """

    def set_reference(self, mean: Floats, covariance: Floats) -> None:
        self._mean = mean
        self._cholesky_factor = np.linalg.cholesky(covariance)
        self._inverse_factor = np.linalg.inv(self._cholesky_factor)

    def __call__(self, points: Floats, random: np.random.RandomState) -> tuple[Floats, Floats]:
        old = (points - self._mean) @ self._inverse_factor.T
        angle = random.uniform(0, math.pi / 2, (len(points), 1))
        new = np.cos(angle) * old + np.sin(angle) * random.standard_normal(old.shape)
        return self._mean + new @ self._cholesky_factor.T, (
            np.vecdot(new, new) - np.vecdot(old, old)
        ) / 2


@serial_blas
def sample_with_emcee(target: Target, settings: SamplingSettings) -> Chains:
    """Return converged chains of ``target``, one per walker, or raise ``ConvergenceError``."""
    draws, min_ess, seed, _, progress = settings
    walkers = resolve_walker_count(target, None)
    proposal = _CrankNicolson()
    proposal.set_reference(*target.initial_distribution.maxima[0])
    mixture = [(moves.MHMove(proposal), 0.7), (moves.DEMove(), 0.3), *_make_jump_moves(target)]
    sampler = create_emcee_sampler(target, walkers, seed, moves=mixture, vectorize=True)
    state = State(target.initial_points(walkers, seed))

    def advance(stage: str, count: int, thinning: int) -> Floats:
        nonlocal state
        points = np.empty((walkers, count, target.ndim))
        run = sampler.sample(state, iterations=count, thin_by=thinning, store=False)
        for k, state in enumerate(run):
            points[:, k] = state.coords
            if progress:
                progress(stage, k + 1, count)
        return points

    thinning = _INITIAL_THINNING
    count = max(_MIN_RETAINED_DRAWS, math.ceil(max(draws, 2 * min_ess) / walkers))
    points = advance("Warming up", _WARM_UP_DRAWS, thinning)
    while True:
        # An unconverged run is the warm-up of the next, whose proposal is fitted to it.
        pooled = points[:, points.shape[1] // 4 :].reshape(-1, target.ndim)
        proposal.set_reference(pooled.mean(axis=0), np.atleast_2d(np.cov(pooled.T)))
        points = advance("Sampling", count, thinning)
        chains = Chains.from_columns(target.reported(points), "emcee")
        growth, reason = chains.compute_growth_factor(min_ess)
        if growth == 1:
            return chains
        if thinning >= _MAX_THINNING:
            raise ConvergenceError(
                f"emcee did not converge in {count * thinning:,} steps: {reason}. The built-in "
                "sampler is more efficient for long tails and funnels."
            )
        # R-hat's excess falls as one over the length of the run.
        growth = max(growth, 1.3 * (chains.diagnostics["r_hat"].max() - 1) / (MAX_R_HAT - 1))
        thinning = min(math.ceil(thinning * min(growth, 8)), _MAX_THINNING)
