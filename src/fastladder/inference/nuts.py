"""Run the compiled NUTS: warm up, sample on threads, and extend until the chains converge."""

import math
import time
from collections.abc import Iterator
from functools import partial

import numpy as np

from fastladder.errors import ConvergenceError
from fastladder.execution.threads import WorkerPool, serial_blas
from fastladder.inference.adaptation import Reparameterisation, create_initial_metric
from fastladder.inference.chains import Chains
from fastladder.inference.modes import MIN_SIGNIFICANT_WEIGHT
from fastladder.inference.multimodal_nuts import MultimodalRun
from fastladder.inference.sampling import CHAIN_COUNT, SamplingSettings
from fastladder.inference.target import Target
from fastladder.validation import Floats
from fastladder_kernels.solvers import nuts

MAX_VALUES = 250_000_000  # draws times parameters: 2 GB
_MAX_DIVERGENT_FRACTION = 2e-5  # which is none in a run of fewer than 50,000 draws
_MAX_OUT_OF_SUPPORT_FRACTION = 0.002  # the same if the density is zero near the draws
_SUPPORT_TEST_POINT_COUNT = 4000
_SUPPORT_TEST_STEP = 0.5  # times the difference between two draws
_MAX_STEP_REDUCTIONS = 4  # while too many trajectories diverge
_STEP_REDUCTION_FACTOR = 0.4
_ADAPTATION_WINDOWS = (150, 300, 600)
_TRIAL_ITERATIONS = 50  # per chain, to measure the mean trajectory length at a step size
_TRIAL_STEP_FACTOR = 0.8
_MAX_MEAN_STEPS = 7.5  # per draw; a whitened normal posterior takes 7
_MAX_ESCAPE_ITERATIONS = 1000  # within which a chain must leave each significant mode
_SECONDS_PER_CHUNK = 0.2  # Ctrl-C and progress reports are handled between chunks


class ChunkSizer:
    """A splitter of a run into chunks of about ``_SECONDS_PER_CHUNK``, which affect no draw."""

    def __init__(self, initial_size: int, growth: int) -> None:
        self._size = initial_size
        self._growth = growth

    def iterate_chunks(self, count: int) -> Iterator[slice]:
        """Yield slices that cover ``range(count)``, each sized by the duration of the last."""
        done = 0
        while done < count:
            size = min(self._size, count - done)
            start_time = time.perf_counter()
            yield slice(done, done + size)
            target_size = int(size * _SECONDS_PER_CHUNK / (time.perf_counter() - start_time))
            self._size = max(1, min(self._growth * self._size, target_size))
            done += size


class _NutsRun:
    """The chains of one fit, which share a metric."""

    def __init__(self, target: Target, seed: int, workers: WorkerPool) -> None:
        self._bounds = target.bounds
        self._covariance = target.initial_distribution.maxima[0].covariance
        self._parameter_density = target.density
        self._modes = target.modes
        self._workers = workers
        self._seed = seed
        self._iteration = 0
        self._chunk_sizer = ChunkSizer(initial_size=4, growth=8)
        self.step_size = target.ndim**-0.25
        starts = target.initial_distribution.draw_initial_points(
            CHAIN_COUNT, target.bounds, np.random.default_rng(seed)
        )
        reparameterisation = target.make_reparameterisation()
        # A reparameterisation leaves the posterior nearly normal.
        self._is_matched = not reparameterisation.is_identity
        self._initialise_chains(reparameterisation, starts)

    def _initialise_chains(self, reparameterisation: Reparameterisation, theta: Floats) -> None:
        """Start a chain at each row of ``theta``, in the coordinates of ``reparameterisation``."""
        self.reparameterisation = reparameterisation
        self._density = reparameterisation.transform_density(self._parameter_density)
        self._chains = [
            nuts.create_chain(self._seed, k, u)
            for k, u in enumerate(reparameterisation.to_coordinates(theta))
        ]
        covariance = (
            self._covariance
            if reparameterisation.covariance is None
            else reparameterisation.covariance
        )
        self._metric = create_initial_metric(
            covariance, reparameterisation.transform_bounds(self._bounds), self._is_matched
        )

    def _fit_reparameterisation(self) -> None:
        window = _ADAPTATION_WINDOWS[0]
        theta = self.reparameterisation.to_parameters(
            self.advance(window, adapt=True)[0][:, window // 5 :]
        )
        self._initialise_chains(
            self.reparameterisation.fit_quadratic_terms(np.concatenate(theta), self._bounds),
            theta[:, -1],
        )

    def advance(self, count: int, adapt: bool = False) -> tuple[Floats, int, int]:
        """Return draws of shape (chains, count, ndim), and the totals of steps and divergences."""
        draws = np.empty((CHAIN_COUNT, count, self._density.ndim))
        totals = np.zeros(2, int)
        stage = "Warming up" if adapt else "Sampling"
        metric = self._metric.packed
        for chain in self._chains:
            nuts.reset_tuning(chain, self.step_size)

        def advance_chunk(chunk: slice, k: int) -> tuple[int, int]:
            first = self._iteration + chunk.start
            return nuts.advance_chain(
                self._density.handle, metric, first, adapt, self._chains[k], draws[k, chunk]
            )

        for chunk in self._chunk_sizer.iterate_chunks(count):
            totals += np.sum(
                self._workers.map(partial(advance_chunk, chunk), range(CHAIN_COUNT)), axis=0
            )
            self._workers.report(stage, CHAIN_COUNT * chunk.stop, CHAIN_COUNT * count)
        self._iteration += count
        if adapt:
            self.step_size = float(
                np.median([nuts.get_tuned_step(chain) for chain in self._chains])
            )
        return draws, int(totals[0]), int(totals[1])

    def warm_up(self) -> None:
        """Adapt the metric to the shape within a mode, and then enable jumps between modes."""
        if self.reparameterisation.dependences:
            self._fit_reparameterisation()
        converged = False
        for window in _ADAPTATION_WINDOWS:
            draws = self.advance(window, adapt=True)[0][:, window // 5 :]
            if self._modes.is_multimodal:
                draws = draws - draws.mean(axis=1, keepdims=True)
            converged = not self._metric.adapt(draws.reshape(-1, draws.shape[-1]))
            if converged:
                break
        if self._modes.is_multimodal:
            self._chains = [
                nuts.attach_jump_offsets(chain, self._modes.offsets) for chain in self._chains
            ]
        if self._modes.is_multimodal or not converged:
            self.advance(_ADAPTATION_WINDOWS[0], adapt=True)
        if self.reparameterisation.population:
            self._avoid_resonance()

    def _avoid_resonance(self) -> None:
        """Reduce the step size if that shortens the trajectories.

        If the metric is 30% too wide in variance, which ``adapt`` accepts, eight points at the
        longest matched step span a whole period. NUTS then misses the U-turn and keeps doubling.
        """
        step_count = self.advance(_TRIAL_ITERATIONS)[1]
        if step_count > _MAX_MEAN_STEPS * CHAIN_COUNT * _TRIAL_ITERATIONS:
            tuned_step = self.step_size
            self.step_size *= _TRIAL_STEP_FACTOR
            if self.advance(_TRIAL_ITERATIONS)[1] >= step_count:
                self.step_size = tuned_step

    def can_reach_all_modes(self) -> bool:
        """Return whether a chain can leave each significant mode.

        By detailed balance it can then reach the mode too. R-hat tests this only for the modes in
        which the chains started.
        """
        modes = self._modes
        return all(
            self._can_escape_mode(k)
            for k in np.flatnonzero(modes.weights > MIN_SIGNIFICANT_WEIGHT)[1:].tolist()
        )

    def _can_escape_mode(self, mode: int) -> bool:
        modes = self._modes
        chain = nuts.create_chain(self._seed, CHAIN_COUNT, modes.points[mode])
        chain = nuts.attach_jump_offsets(chain, modes.offsets)
        nuts.reset_tuning(chain, self.step_size)
        draws = np.empty((10, self._density.ndim))
        for first in range(0, _MAX_ESCAPE_ITERATIONS, len(draws)):
            nuts.advance_chain(
                self._density.handle, self._metric.packed, first, False, chain, draws
            )
            if (modes.find_nearest(draws) != mode).any():
                return True
        return False


type _Run = _NutsRun | MultimodalRun


@serial_blas
def sample_with_nuts(target: Target, settings: SamplingSettings) -> Chains:
    """Return converged NUTS chains of ``target``, or raise ``ConvergenceError``."""
    with WorkerPool(min(settings.threads, CHAIN_COUNT), settings.progress) as workers:
        for run in _iterate_runs(target, settings.seed, workers):
            chains, reason = _draw_without_divergences(target, run, settings)
            if not reason:
                return chains
            count = chains.pooled_draws.shape[1]
            problem = f"The sampler did not converge in {count:,} draws: {reason}."
    raise make_convergence_error(target, problem)


def _iterate_runs(target: Target, seed: int, workers: WorkerPool) -> Iterator[_Run]:
    """Yield the warmed-up runs that may suit ``target``, the most promising first."""
    run_types: list[type[_Run]] = [_NutsRun]
    if target.modes.is_multimodal:
        run_types.insert(1 if target.modes.have_similar_shapes else 0, MultimodalRun)
    for run_type in run_types:
        run = run_type(target, seed, workers)
        run.warm_up()
        if isinstance(run, MultimodalRun) or run.can_reach_all_modes():
            yield run


def make_convergence_error(target: Target, problem: str) -> ConvergenceError:
    """Return the error for a failed run, which lists any separated modes as a possible cause."""
    if target.modes.is_multimodal:
        return ConvergenceError(
            f"{problem} There are separate modes at {target.format_modes()}. Fit each apart, under "
            "a Range that leaves out the others, or use a nested sampler."
        )
    return ConvergenceError(
        f"{problem} The posterior may have separate modes or very long tails; narrower priors "
        "can help."
    )


def _has_restricted_support(target: Target, theta: Floats) -> bool:
    """Return whether the density is zero within the bounds, just beyond the draws ``theta``.

    A trajectory that leaves the support diverges at any step size, and that biases no draw.
    """
    theta = theta[:: -(-len(theta) // _SUPPORT_TEST_POINT_COUNT)]
    displaced = theta + _SUPPORT_TEST_STEP * (theta - np.roll(theta, len(theta) // 2 + 1, axis=0))
    is_inside = ((displaced > target.prior.lower) & (displaced < target.prior.upper)).all(axis=1)
    return bool(is_inside.any() and np.isneginf(target.log_posterior(displaced[is_inside])).any())


def _draw_without_divergences(
    target: Target, run: _Run, settings: SamplingSettings
) -> tuple[Chains, str]:
    """Call ``_draw_until_converged`` with ever smaller steps, while trajectories diverge.

    A divergence marks a region that the chains cannot enter, so even a few bias the draws.
    """
    for _ in range(_MAX_STEP_REDUCTIONS + 1):
        chains, reason, has_diverged = _draw_until_converged(target, run, settings)
        if not has_diverged:
            break
        run.step_size *= _STEP_REDUCTION_FACTOR
    return chains, reason


def _draw_until_converged(
    target: Target, run: _Run, settings: SamplingSettings
) -> tuple[Chains, str, bool]:
    """Extend the chains until they converge or diverge.

    Return them, the reason that they have not converged or "", and whether that is divergences.
    """
    draws, min_ess, *_ = settings
    max_length = min(40 * max(draws, min_ess, 10_000), MAX_VALUES // target.ndim) // CHAIN_COUNT
    points, steps, divergences = run.advance(max(math.ceil(draws / CHAIN_COUNT), 25))
    while True:
        theta = run.reparameterisation.to_parameters(points)
        chains = Chains.from_columns(target.reported(theta), "NUTS", divergences, steps)
        length = points.shape[1]
        divergent_fraction = divergences / (CHAIN_COUNT * length)
        if divergent_fraction > _MAX_DIVERGENT_FRACTION and not (
            divergent_fraction <= _MAX_OUT_OF_SUPPORT_FRACTION
            and _has_restricted_support(target, np.concatenate(theta))
        ):
            return chains, f"{divergences} trajectories diverged", True
        growth, reason = chains.compute_growth_factor(min_ess)
        if growth == 1:
            growth, reason = chains.compute_precision_growth_factor(draws), ""
        if growth == 1 or length >= max_length:
            return chains, reason, False
        new_length = min(math.ceil(length * growth), max_length)
        more_points, more_steps, more_divergences = run.advance(new_length - length)
        points = np.concatenate([points, more_points], axis=1)
        steps += more_steps
        divergences += more_divergences
