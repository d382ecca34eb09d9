"""Run long loops on threads, report their progress, and limit the threads of BLAS."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ContextDecorator
from functools import cache
from typing import Any, Self

import scipy.linalg  # noqa: F401  (loads SciPy's own BLAS, so that the controller finds it)
from threadpoolctl import ThreadpoolController

from fastladder.execution.resources import count_available_cores
from fastladder.validation import as_count

type ProgressCallback = Callable[[str, int, int], None]  # stage, done, total


def resolve_thread_count(threads: int | None) -> int:
    """Return the validated ``threads``, or the number of available cores if it is None."""
    if threads is not None:
        return as_count("threads", threads, maximum=4096)
    return count_available_cores()


def report_progress[Task](
    tasks: Iterable[Task], stage: str, progress: ProgressCallback | None
) -> Iterator[Task]:
    """Yield ``tasks``, and report each as finished when the next one is requested."""
    tasks = list(tasks)
    for finished_count, task in enumerate(tasks, 1):
        yield task
        if progress:
            progress(stage, finished_count, len(tasks))


class WorkerPool:
    """A thread pool that reports its progress through lists of tasks.

    Leaving the ``with`` block, as Ctrl-C or an error does, cancels the pending tasks, and sets
    ``stop_event``, which a long task should check between its steps.

    Examples
    --------
    >>> with WorkerPool(threads=2) as pool:
    ...     pool.map(abs, [-1, 2, -3])
    [1, 2, 3]
    """

    def __init__(
        self, threads: int | None = None, progress: ProgressCallback | None = None
    ) -> None:
        self._pool = ThreadPoolExecutor(resolve_thread_count(threads))
        self._progress = progress
        self.stop_event = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_event.set()
        self._pool.shutdown(cancel_futures=True)

    def map[Task, Result](
        self,
        function: Callable[[Task], Result],
        tasks: Iterable[Task],
        stage: str = "",
        size: Callable[[Task], int] = lambda _: 1,
    ) -> list[Result]:
        """Return ``function`` of each task, in order. A ``stage`` reports the summed ``size``."""
        tasks = list(tasks)
        sizes = [size(task) for task in tasks]
        total = sum(sizes)
        results, finished_size = [], 0
        for result, task_size in zip(self._pool.map(function, tasks), sizes, strict=True):
            results.append(result)
            finished_size += task_size
            if stage:
                self.report(stage, finished_size, total)
        return results

    def report(self, stage: str, done: int, total: int) -> None:
        """Report the progress of a stage that spans several calls of ``map``."""
        if self._progress:
            self._progress(stage, done, total)


@cache
def _get_blas_libraries() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


class _SerialBlas(ContextDecorator):
    """A context that limits BLAS to one thread, since its rounding depends on the thread count.

    The setting is process-wide, so the first caller to enter sets it and the last restores it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry_count = 0
        self._saved_thread_counts: list[tuple[Any, int]] = []

    def __enter__(self) -> None:
        with self._lock:
            self._entry_count += 1
            if self._entry_count == 1:
                counts = ((library, library.get_num_threads()) for library in _get_blas_libraries())
                self._saved_thread_counts = [
                    (library, count) for library, count in counts if count != 1
                ]
                for library, _ in self._saved_thread_counts:
                    library.set_num_threads(1)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if self._entry_count == 0:
                for library, count in self._saved_thread_counts:
                    library.set_num_threads(count)


serial_blas = _SerialBlas()
