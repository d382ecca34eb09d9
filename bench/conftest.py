"""Benchmark fixtures. ``--benchmark-disable`` runs every job once, small and untimed."""

import os
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

from report import write_report
from timing import Measurement, PeerComparison, restrict_cores

os.environ["JAX_ENABLE_X64"] = "1"
os.environ["JAX_CPU_ENABLE_ASYNC_DISPATCH"] = "0"  # a switch between threads slows small calls
os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"

_results = []


def pytest_addoption(parser):
    parser.addoption("--report", type=Path, default=Path(__file__).parent / "results")
    parser.addoption(
        "--contender",
        action="append",
        default=[],
        metavar="FILE.py",
        help="your own likelihood, to benchmark: see docs/performance.md",
    )


def pytest_configure(config):
    if config.getoption("benchmark_disable"):  # untimed, JAX spends more on compiling than running
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"


@pytest.fixture(scope="session")
def is_untimed(request):
    """Return whether this is the untimed run, in which jobs should be small."""
    return request.config.getoption("benchmark_disable")


@pytest.fixture
def compare_speed(is_untimed):
    """Return ``compare(job, subject, *peers)``, which times ``Runner`` objects.

    It returns the subject's seconds per unit. The outputs must agree to ``rtol`` and ``atol``.
    ``limit`` is a target for the subject's seconds per unit.
    """

    def compare(job, subject, *peers, unit="call", rtol=1e-9, atol=0.0, cores=1, limit=None):
        with nullcontext() if is_untimed else restrict_cores(cores):
            expected = subject.run_untimed()
            for peer in peers:
                np.testing.assert_allclose(
                    peer.run_untimed(), expected, rtol, atol, err_msg=peer.name
                )
            if is_untimed:
                return None
            seconds = subject.measure_seconds()
            comparisons = [
                PeerComparison(
                    job,
                    unit,
                    seconds,
                    peer.name,
                    peer.measure_seconds(),
                    peer.target,
                    peer.speedup_source,
                )
                for peer in peers
            ]
        _results.extend(
            sorted(comparisons, key=lambda comparison: comparison.peer_seconds)
        )  # the best peer first
        if limit or not peers:
            _results.append(Measurement(job, seconds, "s", limit))
        return seconds

    return compare


@pytest.fixture
def measure(is_untimed):
    """Return ``record(job, value, unit, limit=None)``, which reports a value that has no peer."""

    def record(job, value, unit, limit=None):
        if not is_untimed:
            _results.append(Measurement(job, value, unit, limit))

    return record


def pytest_terminal_summary(terminalreporter, config):
    if _results:
        terminalreporter.write_line(write_report(_results, config.getoption("report")))
