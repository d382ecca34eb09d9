"""Time fastladder and its peers by one rule, on a fixed set of cores."""

import os
import timeit
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import psutil
from threadpoolctl import threadpool_limits

_TIME_BUDGET_SECONDS = 0.4  # of rounds, for each runner
_SINGLE_RUN_THRESHOLD_SECONDS = 1.5  # above which a job is timed only once


@dataclass
class Runner:
    """One implementation of a job.

    Attributes
    ----------
    run
        Runs the job once. The first call is not timed, which excludes compilation.
    extract_output
        Returns, from the result of ``run``, the numbers on which all runners must agree.
    work_units
        The units of work in one run, or a function that counts them in the result.
    target
        For a peer, the factor by which fastladder should be faster.
    speedup_source
        The cause of that factor: "compilation" (the same arithmetic), "algebra", "both" or
        "threads".
    """

    name: str
    run: Callable[[], Any]
    extract_output: Callable[[Any], Any] = lambda result: result
    work_units: float | Callable[[Any], float] = 1
    target: float | None = None
    speedup_source: str = "compilation"

    def run_untimed(self):
        """Run once, record the units of work, and return the output."""
        result = self.run()
        self.unit_count = self.work_units(result) if callable(self.work_units) else self.work_units
        return self.extract_output(result)

    def measure_seconds(self):
        """Return the best time in seconds per unit of work."""
        timer = timeit.Timer(self.run)
        best = timer.timeit(1)
        if best < _SINGLE_RUN_THRESHOLD_SECONDS:
            call_count = max(1, int(0.002 / best))
            round_count = max(2, int(_TIME_BUDGET_SECONDS / (best * call_count)))
            best = min(best, min(timer.repeat(round_count, call_count)) / call_count)
        return best / self.unit_count


class PeerComparison(NamedTuple):
    """The times of fastladder and of one peer, in seconds per ``unit``."""

    job: str
    unit: str
    seconds: float
    peer: str
    peer_seconds: float
    target: float | None
    speedup_source: str


class Measurement(NamedTuple):
    """A measured value that has no peer."""

    job: str
    value: float
    unit: str
    limit: float | None


@contextmanager
def restrict_cores(cores):
    """Restrict every thread of this process, and BLAS, to ``cores`` cores."""
    allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []

    def set_affinity(core_indices):
        for thread in psutil.Process().threads() if allowed else ():
            with suppress(ProcessLookupError):  # it has just ended
                os.sched_setaffinity(thread.id, core_indices)

    set_affinity(allowed[-cores:])
    try:
        with threadpool_limits(cores):
            yield
    finally:
        set_affinity(allowed)
