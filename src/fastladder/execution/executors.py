"""Distribute the chunks of a job over a ``concurrent.futures`` executor or a Dask client."""

import os
import pickle
import socket
import threading
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import (
    FIRST_COMPLETED,
    BrokenExecutor,
    CancelledError,
    Executor,
    Future,
    InterpreterPoolExecutor,
    ThreadPoolExecutor,
    wait,
)
from typing import Any, NamedTuple, Protocol

from fastladder.errors import FastladderError, InputError
from fastladder.execution.threads import serial_blas
from fastladder.validation import Floats
lazy from fastladder.user_code.pickler import pickle_by_value

type Job = Callable[[int], Floats]  # the index of a chunk's first mock -> its values

_MAX_CACHED_JOBS = 4
_job_cache: dict[str, Job] = {}  # the jobs that this worker process has received, by token
_job_cache_lock = threading.Lock()


class ExecutorProvider(Protocol):
    """An object that creates an executor, as a Dask ``Client`` does."""

    def get_executor(self, **options: Any) -> Executor: ...


type ExecutorLike = Executor | ExecutorProvider


def _make_unusable_error(executor: object, reason: str) -> InputError:
    executor_type = executor if isinstance(executor, type) else type(executor)
    return InputError(
        f"`executor` is of type {executor_type.__module__}.{executor_type.__qualname__}, {reason}. "
        "Pass a Dask Client, or an instance of a concurrent.futures executor such as "
        "ProcessPoolExecutor; or omit it and set `threads`."
    )


def resolve_executor(executor: Any) -> Executor | None:
    """Return the ``concurrent.futures`` executor for the argument ``executor``, if it is usable."""
    if executor is None:
        return None
    if isinstance(executor, type):
        raise _make_unusable_error(executor, "but is the class itself")
    if isinstance(executor, InterpreterPoolExecutor):
        raise _make_unusable_error(executor, "whose subinterpreters cannot import NumPy or Numba")
    if hasattr(executor, "get_executor"):
        if getattr(executor, "asynchronous", False):
            raise _make_unusable_error(executor, "but has asynchronous=True, and a run blocks")
        return executor.get_executor(pure=False)  # a task that is submitted again must run again
    if not callable(getattr(executor, "submit", None)):
        raise _make_unusable_error(executor, "which has no method submit")
    return executor


class _Task(NamedTuple):
    chunk_start: int
    includes_job: bool


def _pickle_job(job: Job) -> bytes:
    """Pickle ``job`` with the user's code, whose files a worker may lack or read after an edit."""
    try:
        return pickle_by_value(job)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(f"The statistic cannot be sent to workers: {error}.") from None


def _unpickle_job(pickled_job: bytes) -> Job:
    try:
        return pickle.loads(pickled_job)
    except ImportError as error:
        raise InputError(
            f"A worker cannot import what the statistic needs: {error}. Install it on the workers, "
            "or define the statistic in your script."
        ) from None


def _make_executor_error(executor: Executor, cause: str) -> FastladderError:
    return FastladderError(
        f"The executor ({type(executor).__name__}) {cause}. It may have been shut down, its "
        "scheduler may have stopped, or the connection to it was lost. Start it again and repeat "
        "the run; with --out or out=, the finished chunks are kept."
    )


def _submit_task(executor: Executor, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    try:
        future = executor.submit(function, *arguments)
    except BrokenExecutor:
        raise
    except NotImplementedError:
        raise _make_unusable_error(executor, "which does not implement submit") from None
    except Exception as error:  # each executor class raises its own exception types
        raise _make_executor_error(executor, f"takes no more tasks ({error})") from error
    if not isinstance(future, Future):
        raise _make_unusable_error(
            executor, f"whose submit returns {type(future).__name__}, not concurrent.futures.Future"
        )
    return future


def _run_task(token: str, pickled_job: bytes | None, chunk_start: int) -> tuple[str, Floats | None]:
    """Return the worker's id and the chunk's values, or None for those if it lacks the job."""
    with _job_cache_lock:
        if pickled_job is not None and token not in _job_cache:
            _job_cache[token] = _unpickle_job(pickled_job)
            if len(_job_cache) > _MAX_CACHED_JOBS:
                del _job_cache[next(iter(_job_cache))]
        job = _job_cache.get(token)
    worker = f"{socket.gethostname()}:{os.getpid()}"
    with serial_blas:
        return worker, None if job is None else job(chunk_start)


def _count_free_slots(running: Sequence[_Task], worker_count: int, missing_job_count: int) -> int:
    """Return the number of further tasks to submit."""
    if not missing_job_count:
        return 2 * worker_count + 4 - len(running)
    # Submit tasks with the job only after all others finish, so that the idle workers take them.
    if all(task.includes_job for task in running):
        return missing_job_count - len(running)
    return 0


def run_on_executor(
    job: Job, chunk_starts: Sequence[int], executor: Executor
) -> Generator[tuple[int, Floats]]:
    """Yield each chunk's start and values. Warn and stop if the executor breaks."""
    run = _run_on_threads if isinstance(executor, ThreadPoolExecutor) else _run_on_workers
    try:
        yield from run(job, chunk_starts, executor)
    except BrokenExecutor as error:
        warnings.warn(f"The executor broke; finishing in this process. {error}", stacklevel=2)
    except CancelledError:
        raise _make_executor_error(executor, "cancelled the run's tasks") from None


def _run_on_threads(
    job: Job, chunk_starts: Sequence[int], executor: Executor
) -> Generator[tuple[int, Floats]]:
    """Yield the chunks in order, from threads that share ``job``."""
    futures = []
    try:
        for start in chunk_starts:
            futures.append(_submit_task(executor, job, start))
        for start, future in zip(chunk_starts, futures, strict=True):
            yield start, future.result()
    finally:
        for future in futures:
            future.cancel()


def _run_on_workers(
    job: Job, chunk_starts: Sequence[int], executor: Executor
) -> Generator[tuple[int, Floats]]:
    """Yield the chunks as they finish, from other processes.

    An executor can neither address one worker nor count its workers. So a task holds only a token,
    and the job is sent once to each worker that reports it missing, even one that joins late.
    """
    pickled_job = _pickle_job(job)
    token = uuid.uuid4().hex
    pending = deque(chunk_starts)
    workers: set[str] = set()
    workers_without_job: set[str] = set()
    running: dict[Future[Any], _Task] = {}
    try:
        while pending or running:
            free_slots = _count_free_slots(
                list(running.values()), len(workers), len(workers_without_job)
            )
            for _ in range(min(free_slots, len(pending))):
                future = _submit_task(
                    executor,
                    _run_task,
                    token,
                    pickled_job if workers_without_job else None,
                    pending[0],
                )
                running[future] = _Task(pending.popleft(), includes_job=bool(workers_without_job))
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                task = running.pop(future)
                worker, values = future.result()
                workers.add(worker)
                if values is None:
                    workers_without_job.add(worker)
                    pending.appendleft(task.chunk_start)
                    continue
                if (
                    task.includes_job and workers_without_job
                ):  # if another worker took it, the first asks again
                    workers_without_job.remove(
                        worker if worker in workers_without_job else min(workers_without_job)
                    )
                yield task.chunk_start, values
    finally:
        for future in running:
            future.cancel()
