"""NUTS for separated modes of different shapes, which share neither a metric nor a step size.

Each point belongs to the *region* of the mode whose normal approximation is highest there. An
iteration makes three reversible moves: a NUTS transition with the region's own metric, rejected if
it leaves the region; a jump to the point with the same z-scores in another mode; and a jump by an
offset between modes, which reaches combinations of modes.
"""

import numpy as np

from fastladder.execution.threads import WorkerPool
from fastladder.inference.adaptation import Reparameterisation, create_initial_metric
from fastladder.inference.sampling import CHAIN_COUNT
from fastladder.inference.target import Target
from fastladder.validation import Floats, Integers
from fastladder_kernels.solvers import nuts

_WARM_UP_ITERATIONS = 100  # per mode, and then with jumps
_MIN_PROPOSAL_WEIGHT = 0.2  # of the uniform distribution over modes, as Laplace's weights may err
_REPORT_INTERVAL = 100  # iterations


class MultimodalRun:
    """The chains of one fit. ``step_size`` is a factor on the tuned step of every mode."""

    def __init__(self, target: Target, seed: int, workers: WorkerPool) -> None:
        modes = target.modes
        self._density = target.density
        self._workers = workers
        self._generator = np.random.default_rng([seed, 2])
        self._iteration = 0
        self._centres = modes.points
        self._offsets = np.vstack([modes.offsets, -modes.offsets])
        self._factors = np.linalg.cholesky([mode.covariance for mode in modes.maxima])
        self._inverse_factors = np.linalg.inv(self._factors)
        self._log_volumes = np.log(self._factors.diagonal(axis1=1, axis2=2)).sum(axis=1)
        uniform_weight = _MIN_PROPOSAL_WEIGHT / len(modes.weights)
        self._weights = (1 - _MIN_PROPOSAL_WEIGHT) * modes.weights + uniform_weight
        self._metrics = [
            create_initial_metric(mode.covariance, target.bounds) for mode in modes.maxima
        ]
        self._tuned_steps = np.full(len(modes.maxima), target.ndim**-0.25)
        self._chains = [nuts.create_chain(seed, k, self._centres[0]) for k in range(CHAIN_COUNT)]
        self._points = self._centres[np.arange(CHAIN_COUNT) % len(self._centres)]
        self.reparameterisation = Reparameterisation(self._centres[0])
        self.step_size = 1.0

    def _find_regions(self, points: Floats) -> Integers:
        z_scores = np.matvec(self._inverse_factors, points[:, None] - self._centres)
        log_heights = np.log(self._weights) - self._log_volumes
        return (log_heights - np.vecdot(z_scores, z_scores) / 2).argmax(axis=1)

    def _run_transitions(
        self, points: Floats, regions: Integers, adapt: bool
    ) -> tuple[Floats, Floats]:
        """Return each chain's next point in its region, and the steps and divergences in total."""
        proposals = np.empty_like(points)
        totals = np.zeros(2)
        for k, (chain, region) in enumerate(zip(self._chains, regions, strict=True)):
            chain.position[: points.shape[1]] = points[k]
            if not adapt:
                nuts.reset_tuning(chain, self.step_size * self._tuned_steps[region])
            metric = self._metrics[region].packed
            totals += nuts.advance_chain(
                self._density.handle, metric, self._iteration, adapt, chain, proposals[k : k + 1]
            )
        self._iteration += 1
        is_accepted = self._find_regions(proposals) == regions
        return np.where(is_accepted[:, None], proposals, points), totals

    def warm_up(self) -> None:
        """Adapt the step size of each mode in turn. Its metric stays its Laplace covariance."""
        for region, initial_step in enumerate(self._tuned_steps):
            regions = np.full(len(self._chains), region)
            points = self._centres[regions]
            for chain in self._chains:
                nuts.reset_tuning(chain, initial_step)
            for _ in range(_WARM_UP_ITERATIONS):
                points = self._run_transitions(points, regions, adapt=True)[0]
            self._tuned_steps[region] = np.median([*map(nuts.get_tuned_step, self._chains)])
            self._workers.report("Warming up", region + 1, len(self._metrics))
        self.advance(_WARM_UP_ITERATIONS)

    def _accept_proposals(self, proposals: Floats, log_corrections: Floats | float) -> None:
        """Make a Metropolis-Hastings move of each chain to its row of ``proposals``."""
        new, old = self._density.evaluate(np.vstack([proposals, self._points])).reshape(2, -1)
        thresholds = -self._generator.standard_exponential(len(proposals))
        is_accepted = new - old + log_corrections > thresholds
        self._points = np.where(is_accepted[:, None], proposals, self._points)

    def _jump_between_modes(self, regions: Integers) -> None:
        count = len(regions)
        targets = self._weights.cumsum()[:-1].searchsorted(self._generator.random(count))
        z_scores = np.matvec(self._inverse_factors[regions], self._points - self._centres[regions])
        proposals = self._centres[targets] + np.matvec(self._factors[targets], z_scores)
        log_corrections = (
            self._log_volumes[targets]
            - self._log_volumes[regions]
            + np.log(self._weights[regions] / self._weights[targets])
        )
        is_reversible = self._find_regions(proposals) == targets
        self._accept_proposals(proposals, np.where(is_reversible, log_corrections, -np.inf))
        offsets = self._offsets[self._generator.integers(len(self._offsets), size=count)]
        self._accept_proposals(self._points + offsets, 0.0)

    def advance(self, count: int) -> tuple[Floats, int, int]:
        """Return draws of shape (chains, count, ndim), and the totals of steps and divergences."""
        chain_count, ndim = self._points.shape
        draws = np.empty((chain_count, count, ndim))
        totals = np.zeros(2)
        for index in range(count):
            regions = self._find_regions(self._points)
            self._points, increments = self._run_transitions(self._points, regions, adapt=False)
            totals += increments
            self._jump_between_modes(regions)
            draws[:, index] = self._points
            if (index + 1) % _REPORT_INTERVAL == 0 or index + 1 == count:
                self._workers.report("Sampling", chain_count * (index + 1), chain_count * count)
        return draws, int(totals[0]), int(totals[1])
