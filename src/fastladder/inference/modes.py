"""Find a posterior's separated modes, and their fractions of its mass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg, special

from fastladder.errors import ConvergenceError
from fastladder.execution.threads import serial_blas
from fastladder.inference.density import LogDensity
from fastladder.inference.optimisation import BfgsOptimiser, Laplace, maximise_density
from fastladder.validation import Floats, Integers

MIN_SIGNIFICANT_WEIGHT = 0.01  # a mode's fraction of the mass
_MAX_SIMILAR_VARIANCE_RATIO = 10.0  # between two modes, along any direction
_MAX_ROUNDS = 20
_MAX_SCANS = 3  # of the priors, repeated while they give a higher mode
_MIN_MODE_DISTANCE_SD = 0.1  # standard deviations
_PATH_FRACTIONS = np.linspace(0, 1, 11)[1:-1, None]  # where a segment is tested for a barrier
# In the log-density:
_LOG_DENSITY_TOLERANCE = 1e-3  # smaller differences are ignored
_MAX_BARRIER_DEPTH = 2.5  # below the best mode; any sampler crosses a shallower barrier
_MAX_LOG_VOLUME_RATIO = 5.0  # the deficit that a mode's larger volume might compensate
_MIN_LOG_VARIANCE_FRACTION = np.log(0.01)  # a mode's contribution along its offset
_MAX_EXPLORED_MODES = 8  # lower modes from which further starts are proposed
_MAX_REFINED_MODES = 16  # further modes take the best one's covariance, and sums are omitted
_NEIGHBOUR_DISTANCE_SD = 2.0  # standard deviations


@dataclass(frozen=True)
class Modes:
    """Local maxima, the highest first, with their mass fractions by Laplace's method."""

    maxima: Sequence[Laplace]
    weights: Floats

    @classmethod
    def from_mode(cls, mode: Laplace) -> Self:
        """Return the ``Modes`` of a unimodal posterior."""
        return cls([mode], np.ones(1))

    @property
    def is_multimodal(self) -> bool:
        return len(self.maxima) > 1

    @property
    def points(self) -> Floats:
        """The locations of the modes, shape (modes, ndim)."""
        return np.array([mode.point for mode in self.maxima])

    @property
    def offsets(self) -> Floats:
        """The vectors from the highest mode to each other one, shape (modes - 1, ndim)."""
        return self.points[1:] - self.maxima[0].point

    @property
    def have_similar_shapes(self) -> bool:
        """Whether the highest mode's covariance suits each other mode of significant mass."""
        covariance = self.maxima[0].covariance
        return all(
            np.abs(np.log(linalg.eigvalsh(mode.covariance, covariance))).max()
            < np.log(_MAX_SIMILAR_VARIANCE_RATIO)
            for mode, weight in zip(self.maxima[1:], self.weights[1:], strict=True)
            if weight > MIN_SIGNIFICANT_WEIGHT
        )

    def find_nearest(self, theta: Floats) -> Integers:
        """Return the index of the mode nearest to each point, in the highest mode's metric."""
        origin, covariance = self.maxima[0]
        offsets = self.points - origin
        normals = linalg.solve(covariance, offsets.T, assume_a="pos")
        return ((theta - origin) @ normals - np.vecdot(offsets, normals.T) / 2).argmax(axis=-1)

    def draw(self, count: int, bounds: Floats, generator: np.random.Generator) -> Floats:
        """Return normal draws about the modes, (count, ndim), stratified by weight and shuffled."""
        if not self.is_multimodal:
            return self.maxima[0].draw(count, bounds, generator)
        quantiles = (np.arange(count) + generator.random()) / count
        mode_indices = np.searchsorted(self.weights.cumsum()[:-1], quantiles)
        return generator.permutation(self._draw_from_modes(mode_indices, bounds, generator))

    def draw_initial_points(
        self, count: int, bounds: Floats, generator: np.random.Generator
    ) -> Floats:
        """Return draws about each mode in turn, so that chains that do not mix will disagree."""
        return self._draw_from_modes(np.arange(count) % len(self.maxima), bounds, generator)

    def _draw_from_modes(
        self, mode_indices: Integers, bounds: Floats, generator: np.random.Generator
    ) -> Floats:
        counts = zip(*np.unique_counts(mode_indices), strict=True)
        return np.concatenate(
            [self.maxima[int(k)].draw(int(n), bounds, generator) for k, n in counts]
        )


class _LocalMaximum(NamedTuple):
    log_density: float
    point: Floats


class _ModeSearch:
    """The highest mode so far, and every distinct local maximum that has been found."""

    def __init__(self, density: LogDensity, bounds: Floats, initial_estimate: Laplace) -> None:
        self._density = density
        self._bounds = bounds
        self._initial_covariance = initial_estimate.covariance
        self._local_maxima: list[_LocalMaximum] = []
        self._pending_starts: list[Floats] = []
        self._update_best_mode(initial_estimate.point)

    def _update_best_mode(self, start: Floats) -> None:
        self.best_mode, alternative_starts = maximise_density(
            self._density, self._bounds, Laplace(start, self._initial_covariance)
        )
        self._pending_starts += alternative_starts
        self._best_log_density = self._density.evaluate(self.best_mode.point)
        self._cholesky_factor = np.linalg.cholesky(self.best_mode.covariance)
        self._record_maximum(self.best_mode.point)

    def _compute_distances(self, offsets: Floats) -> Floats:
        whitened = linalg.solve_triangular(
            self._cholesky_factor, offsets.T, lower=True, check_finite=False
        )
        return np.linalg.norm(whitened, axis=0)

    def is_distinct(self, point: Floats, others: Sequence[Floats] | Floats) -> bool:
        return not len(others) or bool(
            self._compute_distances(point - np.array(others)).min() > _NEIGHBOUR_DISTANCE_SD
        )

    def _is_sum_of_offsets(self, point: Floats, modes: Sequence[Laplace]) -> bool:
        """Return whether ``point`` is near the best mode plus the offsets of two ``modes``."""
        points = np.array([mode.point for mode in modes])
        sums = points[1:_MAX_REFINED_MODES, None] + points[1:] - self.best_mode.point
        return not self.is_distinct(point, sums.reshape(-1, len(point)))

    def _compute_path_minimum(self, first: Floats, second: Floats) -> float:
        return float(self._density.evaluate(first + _PATH_FRACTIONS * (second - first)).min())

    def _record_maximum(self, point: Floats) -> None:
        """Record a maximum. Of two with no barrier between them, keep only the higher."""
        new = _LocalMaximum(self._density.evaluate(point), point)
        if self._local_maxima:
            distances = self._compute_distances(
                np.array([maximum.point for maximum in self._local_maxima]) - point
            )
            index = int(distances.argmin())
            old = self._local_maxima[index]
            barrier_threshold = min(old.log_density, new.log_density) - _LOG_DENSITY_TOLERANCE
            if (
                distances[index] < _MIN_MODE_DISTANCE_SD
                or self._compute_path_minimum(old.point, point) > barrier_threshold
            ):
                if new.log_density > old.log_density + _LOG_DENSITY_TOLERANCE:
                    self._local_maxima[index] = new
                return
        self._local_maxima.append(new)

    def maximise_in_basin(self, start: Floats) -> Floats:
        """Maximise from ``start`` with a first step so short that it stays in a narrow basin."""
        gradient = self._density.evaluate_with_gradient(start)[1]
        covariance = self.best_mode.covariance
        predicted_increment = max(1.0, float(gradient @ covariance @ gradient))
        return BfgsOptimiser(self._density, self._bounds, covariance / predicted_increment)(start)[
            0
        ]

    def search_from(self, starts: Floats) -> bool:
        """Optimise from each of ``starts``, and return whether the best mode changed."""
        queue = [*self._pending_starts, *starts]
        self._pending_starts = []
        if not queue:
            return False
        optimiser = BfgsOptimiser(self._density, self._bounds, self.best_mode.covariance)
        for start in queue:
            point, _ = optimiser(start)
            if self._density.evaluate(point) > -np.inf:
                self._record_maximum(point)
        higher = [maximum for maximum in self._sort_maxima() if self._is_better_than_best(maximum)]
        if not higher:
            return False
        best = higher[0].point
        for other in higher[1:]:  # increments in different hosts are additive
            combined = best + other.point - self.best_mode.point
            best = max(best, combined, key=self._density.evaluate)
        self._update_best_mode(best)
        return True

    def _is_better_than_best(self, maximum: _LocalMaximum) -> bool:
        """Compare log-densities; break a tie by location, so that rounding does not decide it."""
        increment = maximum.log_density - self._best_log_density
        if abs(increment) > _LOG_DENSITY_TOLERANCE:
            return increment > 0
        z_scores = (maximum.point - self.best_mode.point) / np.sqrt(
            self.best_mode.covariance.diagonal()
        )
        significant = z_scores[np.abs(z_scores) > 1]
        return bool(len(significant) and significant[0] > 0)

    def _sort_maxima(self) -> list[_LocalMaximum]:
        return sorted(self._local_maxima, key=lambda maximum: -maximum.log_density)

    def collect_modes(self) -> Modes:
        """Return the best mode, with the significant maxima that a sampler might miss."""
        modes = [self.best_mode]
        log_masses = [0.0]
        # Another mode may be as wide as the initial estimate, however narrow the best one is.
        initial_scales = np.linalg.cholesky(self._initial_covariance).diagonal()
        max_log_volume_ratio = _MAX_LOG_VOLUME_RATIO + max(
            0.0, np.log(initial_scales / self._cholesky_factor.diagonal()).sum()
        )
        for log_density, point in self._sort_maxima():
            distance = self._compute_distances(point - self.best_mode.point)
            min_log_mass = _MIN_LOG_VARIANCE_FRACTION - np.log1p(distance**2)
            if (
                distance < _MIN_MODE_DISTANCE_SD
                or log_density - self._best_log_density + max_log_volume_ratio < min_log_mass
            ):
                continue
            if (
                self._compute_path_minimum(self.best_mode.point, point)
                > self._best_log_density - _MAX_BARRIER_DEPTH
            ):
                continue
            if len(modes) >= _MAX_REFINED_MODES and self._is_sum_of_offsets(point, modes):
                continue
            mode = Laplace(point, self.best_mode.covariance)
            log_mass = log_density - self._best_log_density
            if len(modes) < _MAX_REFINED_MODES:
                mode = self._refine_mode(mode)
                scale_ratios = (
                    np.linalg.cholesky(mode.covariance).diagonal()
                    / self._cholesky_factor.diagonal()
                )
                log_mass = (
                    self._density.evaluate(mode.point)
                    - self._best_log_density
                    + np.log(scale_ratios).sum()
                )
            has_merged = (
                self._compute_distances(mode.point - self.best_mode.point) < _MIN_MODE_DISTANCE_SD
            )
            if log_mass > min_log_mass and not has_merged:
                modes.append(mode)
                log_masses.append(log_mass)
        return Modes(modes, special.softmax(log_masses))

    def _refine_mode(self, mode: Laplace) -> Laplace:
        """Return ``mode`` with its own covariance; if that fails, it is still usable for jumps."""
        try:
            return maximise_density(
                self._density, self._bounds, Laplace(mode.point, self._initial_covariance)
            )[0]
        except ConvergenceError:
            return mode


@serial_blas
def find_modes(
    density: LogDensity,
    bounds: Floats,
    initial_estimate: Laplace,
    propose_starts: Callable[[Laplace], Floats],
    scan_priors: Callable[[Laplace], Floats],
) -> Modes:
    """Optimise from ``initial_estimate``, then from ``propose_starts(mode)`` for each mode.

    ``scan_priors(mode)`` gives further starts. It is slower, so it gets only the highest mode.
    """
    search = _ModeSearch(density, bounds, initial_estimate)
    for _ in range(_MAX_SCANS):
        starts = [search.maximise_in_basin(start) for start in scan_priors(search.best_mode)]
        if not (starts and search.search_from(np.array(starts))):
            break
    explored: list[Floats] = []
    for _ in range(_MAX_ROUNDS):
        if search.search_from(propose_starts(search.best_mode)):
            continue
        # A mode may be two offsets away from the highest, by way of another mode.
        modes = search.collect_modes()
        unexplored = [mode for mode in modes.maxima[1:] if search.is_distinct(mode.point, explored)]
        unexplored = unexplored[: _MAX_EXPLORED_MODES - len(explored)]
        if not unexplored:
            return modes
        explored += [mode.point for mode in unexplored]
        search.search_from(np.concatenate([propose_starts(mode) for mode in unexplored]))
    return search.collect_modes()
