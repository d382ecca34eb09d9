"""Run a chunked job on threads or an executor, with an optional checkpoint."""

import os
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import replace
from typing import TypedDict

import numpy as np

from fastladder.errors import InputError
from fastladder.execution.checkpoint import Checkpoint
from fastladder.execution.executors import ExecutorLike, resolve_executor, run_on_executor
from fastladder.execution.job import BatchFunction, ChunkedJob, round_down_to_power_of_two
from fastladder.execution.resources import has_memory_for
from fastladder.execution.threads import (
    ProgressCallback,
    WorkerPool,
    resolve_thread_count,
    serial_blas,
)
from fastladder.validation import Floats, as_count, as_seed

MAX_MOCKS = 10**8
_PROGRESS_STAGE = "Mocks"
_ROWS_PER_BATCH = 2**25  # takes a few hundredths of a second


class Execution(TypedDict, total=False):
    """The options that say where a run executes. None of them changes the results.

    Attributes
    ----------
    threads
        The number of threads. Default: every available core, but no more than ``OMP_NUM_THREADS``
        or ``NUMBA_NUM_THREADS``.
    executor
        A Dask ``Client``, or a ``concurrent.futures`` executor of threads or processes.
    chunk
        The number of mocks per task. A resumed run keeps that of its output directory.
    out
        An output directory that stores finished chunks. The same call resumes from it.
    progress
        A function that is called after each chunk with the stage, the number of finished mocks
        and the total number.
    """

    threads: int | None
    executor: ExecutorLike | None
    chunk: int | None
    out: str | os.PathLike[str] | None
    progress: ProgressCallback | None


def make_job(
    function: BatchFunction, mock_count: int, seed: int, cost: int, execution: Execution
) -> ChunkedJob:
    """Validate the arguments and return the job. ``cost`` is the work per mock, in rows."""
    if unknown_keys := execution.keys() - Execution.__annotations__.keys():
        raise TypeError(f"Unexpected keyword argument {unknown_keys.pop()!r}.")
    resolve_thread_count(execution.get("threads"))  # fail before an output directory is created
    resolve_executor(execution.get("executor"))
    batch_size = round_down_to_power_of_two(_ROWS_PER_BATCH // cost)
    return ChunkedJob(
        function,
        as_seed(seed),
        mock_count=as_count("mocks", mock_count, maximum=MAX_MOCKS),
        chunk_size=as_count("chunk", execution.get("chunk") or batch_size),
        batch_size=batch_size,
    )


@serial_blas
def run_job(job: ChunkedJob, execution: Execution, checkpoint: Checkpoint | None = None) -> Floats:
    """Compute the chunks that ``checkpoint`` lacks, and return all values, (mocks, columns)."""
    if checkpoint:
        job = replace(job, chunk_size=checkpoint.settings["chunk"])
    runner = _ChunkRunner(job, execution.get("progress"), checkpoint)
    if (executor := resolve_executor(execution.get("executor"))) is not None:
        runner.run_with_executor(executor)
    return runner.run_remaining(execution.get("threads"))


class _ChunkRunner:
    """The state of a running job: its finished chunks, keyed by their first mock."""

    def __init__(
        self, job: ChunkedJob, progress: ProgressCallback | None, checkpoint: Checkpoint | None
    ) -> None:
        self._job = job
        self._progress = progress
        self._checkpoint = checkpoint
        self._chunk_starts = range(0, job.mock_count, job.chunk_size)
        self._chunks: dict[int, Floats] = {}
        if checkpoint:
            self._chunks = checkpoint.restore_chunks(job)
            checkpoint.save_draws()

    def _list_missing_chunks(self) -> list[int]:
        return [start for start in self._chunk_starts if start not in self._chunks]

    def _store_chunk(self, start: int, values: Floats) -> None:
        if not self._chunks:
            _require_memory(self._job.mock_count, values.shape[1])
        if self._checkpoint:
            self._checkpoint.write_chunk(start, values)
        self._chunks[start] = values

    def _report_progress(self, stage: str, finished_count: int, missing_count: int) -> None:
        """Report progress through the missing mocks as progress through all mocks."""
        if self._progress:
            total = self._job.mock_count
            self._progress(stage, total - missing_count + finished_count, total)

    def run_with_executor(self, executor: Executor) -> None:
        starts = self._list_missing_chunks()
        missing_count = sum(map(self._job.get_chunk_length, starts))
        finished_count = 0
        with closing(run_on_executor(self._job, starts, executor)) as results:
            for start, values in results:
                self._store_chunk(start, values)
                finished_count += len(values)
                self._report_progress(_PROGRESS_STAGE, finished_count, missing_count)

    def run_remaining(self, threads: int | None) -> Floats:
        """Compute the missing chunks in this process, and concatenate all chunks."""

        def compute_chunk(start: int) -> None:
            batches = []
            for batch in self._job.iterate_batches(start):
                batches.append(batch)
                if pool.stop_event.is_set():
                    return
            self._store_chunk(start, np.concatenate(batches))

        with WorkerPool(threads, self._report_progress) as pool:
            starts = self._list_missing_chunks()
            pool.map(compute_chunk, starts, _PROGRESS_STAGE, self._job.get_chunk_length)
        return np.concatenate([self._chunks.pop(start) for start in self._chunk_starts])


def _require_memory(mock_count: int, column_count: int) -> None:
    required_bytes = 2 * 8 * mock_count * column_count  # the chunks, and their concatenation
    if not has_memory_for(required_bytes):
        raise InputError(
            f"{column_count:,} values for each of {mock_count:,} mocks need "
            f"{required_bytes / 1e9:,.1f} GB, which does not fit in memory. Reduce `mocks`, or the "
            "number of values that the statistic returns."
        )
