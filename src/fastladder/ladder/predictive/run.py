"""Evaluate a statistic on a series of mocks, and load a stored run."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from fastladder.distances import LOG_H0_PER_MAGNITUDE
from fastladder.errors import InputError, format_names, require_choice
from fastladder.execution import checkpoint
from fastladder.execution.job import BatchFunction, round_down_to_power_of_two
from fastladder.execution.runner import Execution, make_job, run_job
from fastladder.execution.threads import serial_blas
from fastladder.inference.fit import Fit
from fastladder.ladder import format1
from fastladder.ladder.model.mocks import NOISE_KINDS, Mocks, Projection
from fastladder.ladder.predictive.estimators.base import Estimates, Estimator
from fastladder.output_directory import lock_directory
from fastladder.provenance import make_run_record
from fastladder.validation import Floats, Integers, as_floats

_REFIT_COST = 8  # in mocks
_USER_STATISTIC_COST = 4  # in mocks
_PROJECTIONS_PER_MOCK_COST = 16  # projections that cost as much as a mock's noise
_MAX_BATCH_SIZE = 256
_DENSE_COVARIANCE_BATCH_SIZE = 128
_MAX_BATCH_VALUES = 2**17  # of mock data, which is about the size of the processor's cache
_MAX_REFIT_BATCH_VALUES = 2**20  # larger, so that less Python runs between the kernels


class MockStatistic(ABC):
    """A vector of numbers for each mock, which ``run_mocks`` evaluates."""

    @abstractmethod
    def bind_mocks(self, mocks: Mocks) -> BatchFunction:
        """Return a picklable, thread-safe function that evaluates a range of ``mocks``."""

    @abstractmethod
    def estimate_cost(self, mocks: Mocks) -> int:
        """Return the work per mock, in rows. It sets the default chunk size."""

    def describe(self, mocks: Mocks, seed: int) -> dict[str, Any]:
        """Return any settings, as JSON values, that identify the statistic in a stored run."""
        return {}


@serial_blas
def run_mocks(
    statistic: MockStatistic,
    mocks: Mocks,
    execution: Execution,
    *,
    count: int,
    seed: int,
    settings: Mapping[str, Any] = frozendict(),
) -> Floats:
    """Evaluate ``statistic`` on mocks 0 to ``count``, and return shape (count, columns).

    With ``execution["out"]``, the output directory records ``settings`` and a description of
    ``mocks``, and a run with the same record resumes from it. It is locked during the run.
    """
    out = execution.get("out")
    if out is not None:
        mocks = _restore_posterior_draws(mocks, Path(out))
    cost = statistic.estimate_cost(mocks)
    job = make_job(statistic.bind_mocks(mocks), count, seed, cost, execution)
    if out is None:
        return run_job(job, execution)

    directory = Path(out)
    record = make_run_record(job.seed, mocks=job.mock_count, chunk=job.chunk_size)
    record |= {**settings, "generator": mocks.describe(), **statistic.describe(mocks, job.seed)}
    with lock_directory(directory):
        checkpoint_class = checkpoint.Checkpoint
        stored_settings = checkpoint.load_settings(directory)
        if stored_settings and format1.has_mocks(directory, stored_settings):
            checkpoint_class = format1.Format1Checkpoint
            job = replace(job, function=format1.restrict_columns(job.function, stored_settings))
        return run_job(job, execution, checkpoint_class(directory, record, mocks.draws))


def _restore_posterior_draws(mocks: Mocks, directory: Path) -> Mocks:
    """Return ``mocks`` with the directory's stored draws, if those are of the same posterior.

    A chain amplifies rounding errors, so another processor or version gives other draws.
    """
    if mocks.draws is None:
        return mocks
    draws = checkpoint.load_draws(directory)
    if draws is None or draws.shape[1] != mocks.draws.shape[1]:
        return mocks
    distance = np.abs(np.median(draws, axis=0) - np.median(mocks.draws, axis=0))
    is_same_posterior = (distance <= mocks.draws.std(axis=0)).all()
    return mocks.with_draws(draws) if is_same_posterior else mocks


def resolve_noise_kind(noise: str | None, execution: Execution) -> str:
    """Return ``noise``, else that of the run in the output directory, else "residuals"."""
    stored = (checkpoint.load_settings(execution.get("out")) or {}).get("generator", {})
    noise = noise or stored.get("noise", "residuals")
    require_choice("noise", noise, NOISE_KINDS)
    return str(noise)


def choose_batch_size(mocks: Mocks) -> int:
    """Return the number of mocks that fit in the cache, or more if the covariance is dense."""
    size = _MAX_BATCH_VALUES // mocks.rows
    if mocks.cost > 4 * mocks.rows:
        size = max(size, _DENSE_COVARIANCE_BATCH_SIZE)
    return round_down_to_power_of_two(min(size, _MAX_BATCH_SIZE))


@dataclass
class _DrawnMockFunction:
    """A ``function`` of data vectors, applied to ``batch_size`` mocks at a time."""

    mocks: Mocks
    function: Callable[[Floats], Floats]
    batch_size: int

    def __call__(self, count: int, seed: int, start: int) -> Floats:
        end = start + count
        batches = (
            self.mocks.draw(min(self.batch_size, end - index), seed, index)
            for index in range(start, end, self.batch_size)
        )
        return np.concatenate([self.function(data) for data in batches])


@dataclass
class _ProjectedMockFunction:
    """A ``function`` of the mocks' projections, which need no data vectors."""

    projection: Projection
    function: Callable[[Floats], Floats]

    def __call__(self, count: int, seed: int, start: int) -> Floats:
        return self.function(self.projection(count, seed, start))


@dataclass
class EstimatorStatistic(MockStatistic):
    """The columns, shape (n, columns), that ``tabulate`` makes of an estimator's result."""

    estimator: Estimator
    tabulate: Callable[[Estimates], Floats]

    def __call__(self, data: Floats) -> Floats:
        return self.tabulate(self.estimator(data))

    def _transform_projections(self, projections: Floats) -> Floats:
        return self.tabulate(self.estimator.transform_projections(projections))

    def bind_mocks(self, mocks: Mocks) -> BatchFunction:
        if affine_map := self.estimator.affine_map:
            projection = mocks.build_projection(affine_map.weights, affine_map.constants)
            return _ProjectedMockFunction(projection, self._transform_projections)
        size = min(_MAX_REFIT_BATCH_VALUES // mocks.rows, _MAX_BATCH_SIZE)
        batch_size = max(choose_batch_size(mocks), round_down_to_power_of_two(size))
        return _DrawnMockFunction(mocks, self, batch_size)

    def estimate_cost(self, mocks: Mocks) -> int:
        if affine_map := self.estimator.affine_map:
            return mocks.rows * max(len(affine_map.weights) // _PROJECTIONS_PER_MOCK_COST, 1)
        return self.estimator.refit_count * _REFIT_COST * mocks.cost


@dataclass
class _UserStatistic(MockStatistic):
    function: Callable[[Floats], ArrayLike]
    vectorized: bool

    def __call__(self, data: Floats) -> Floats:
        values = self.function(data) if self.vectorized else [self.function(mock) for mock in data]
        array = as_floats("The statistic's result", values)
        if array.ndim not in (1, 2) or len(array) != len(data):
            raise InputError(
                f"`statistic` must return a number or a vector per mock; for {len(data)} mocks it "
                f"returned shape {array.shape}."
            )
        return array[:, None] if array.ndim == 1 else array

    def bind_mocks(self, mocks: Mocks) -> BatchFunction:
        return _DrawnMockFunction(mocks, self, choose_batch_size(mocks))

    def estimate_cost(self, mocks: Mocks) -> int:
        return _USER_STATISTIC_COST * mocks.cost

    def describe(self, mocks: Mocks, seed: int) -> dict[str, Any]:
        data = mocks.draw(4, seed)
        # The sum identifies the mocks even if the statistic is nearly constant.
        first_mock_sum = f"{data[0].sum():.10g}"
        signature = hashlib.sha256(self(data).tobytes()).hexdigest()
        return {"statistic": signature, "first_mock_sum": first_mock_sum}


def mock_statistics(
    source: Fit | Mocks,
    statistic: Callable[[Floats], ArrayLike],
    mocks: int,
    seed: int = 0,
    *,
    vectorized: bool = False,
    **execution: Unpack[Execution],
) -> Floats:
    """Evaluate a statistic on many mocks, with only a few of them in memory at a time.

    Parameters
    ----------
    source
        A fit, for its posterior-predictive mocks, or any ``Mocks``.
    statistic
        A NumPy or Numba function from one mock, shape (rows,), to a number or a vector.
    mocks, seed
        The number of mocks, and the seed of their series.
    vectorized
        If True, ``statistic`` takes a batch of shape (n, rows).
    **execution
        ``threads``, ``executor``, ``chunk``, ``out`` and ``progress``: see ``Execution``.

    Returns
    -------
    numpy.ndarray
        Shape (mocks,) for one number per mock, else (mocks, k).
    """
    series = source if isinstance(source, Mocks) else Mocks(source)
    user_statistic = _UserStatistic(statistic, vectorized)
    values = run_mocks(user_statistic, series, execution, count=mocks, seed=seed)
    return values[:, 0] if values.shape[1] == 1 else values


def compute_h0_shift(null_test_values: Floats) -> Floats:
    """Return the difference in H0, in km/s/Mpc, from two leading columns of 5 log10 H0."""
    h0, null_h0 = np.exp(LOG_H0_PER_MAGNITUDE * null_test_values[..., :2].T)
    return h0 - null_h0


@dataclass(frozen=True, repr=False)
class MockRun:
    """The result of ``load_mocks``.

    Attributes
    ----------
    values
        The stored values of each mock, shape (mocks, k).
    settings
        The run's seed, options and data.
    result
        The test's ``to_dict()``, with its p-values. None for a user's statistic, and for a run
        that is unfinished.
    indices
        The index of each mock in its series, shape (mocks,). Only an unfinished or damaged run of
        format 1 has fewer than ``settings["mocks"]``.
    """

    values: Floats
    settings: dict[str, Any]
    result: dict[str, Any] | None
    indices: Integers

    @property
    def delta_h0(self) -> Floats:
        """A null test's ``delta_h0``, in km/s/Mpc."""
        if self.settings.get("test") != "null":
            raise InputError("Only the run of a null test has `delta_h0`. Use `values`.")
        return compute_h0_shift(self.values)

    def __repr__(self) -> str:
        count, total = len(self.values), self.settings["mocks"]
        counts = f"{count:,}" if count == total else f"{count:,} of {total:,}"
        return f"<MockRun: {self.settings.get('test', 'statistics')}, {counts} mocks>"


def load_mocks(folder: str | os.PathLike[str]) -> MockRun:
    """Read the output directory of a run with ``out=`` or ``--out``, without its model or data.

    Parameters
    ----------
    folder
        The output directory. The run must be finished, unless it has format 1: such a run may not
        be resumable, so it opens with all the mocks that it holds.

    Returns
    -------
    MockRun
    """
    directory = Path(folder)
    if (settings := checkpoint.load_settings(directory)) is None:
        raise InputError(f"{directory} is not a directory of mocks: it has no settings.json.")
    if format1.is_format1(settings):
        indices, values = format1.read_mocks(directory, settings)
        return MockRun(values, settings, checkpoint.load_result(directory, settings), indices)
    chunks = checkpoint.read_chunks(directory, settings)
    if missing_names := [
        checkpoint.get_chunk_path(directory, start).name
        for start in range(0, settings["mocks"], settings["chunk"])
        if start not in chunks
    ]:
        raise InputError(
            f"{directory} is unfinished or damaged: it has no valid chunks "
            f"{format_names(missing_names, 3)}. Repeat the run with this output directory, which "
            "computes only those."
        )
    values = np.concatenate(list(chunks.values()))
    return MockRun(
        values, settings, checkpoint.load_result(directory, settings), np.arange(len(values))
    )
