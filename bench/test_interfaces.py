"""Wall-clock time of each feature through the command line and a pool, at three sizes."""

import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from time import perf_counter

import numpy as np
import pytest

import fastladder as fl
from sized_inputs import (
    DRAW_COUNT,
    MOCK_COUNT,
    MODEL_FACTORIES,
    SIZES,
    SMALLEST_SIZE,
    simulate_high_redshift_ladder,
    simulate_limited_hosts,
    simulate_scaled_ladder,
)

POINT_COUNT = 10_000
FIT = f"fit LADDER --draws {DRAW_COUNT}"
COMMANDS = {
    "fit --robust": (simulate_scaled_ladder, f"{FIT} --robust"),
    "fit, robust hierarchy": (simulate_scaled_ladder, f"{FIT} --robust --selection hierarchical"),
    "fit --expansion wcdm": (simulate_high_redshift_ladder, f"{FIT} --expansion wcdm"),
    "fit --two-rungs": (
        simulate_limited_hosts,
        f"{FIT} --two-rungs --host-limit redshift,cz=3300,width=300 --velocities free",
    ),
    "influence --robust": (simulate_scaled_ladder, "influence LADDER --robust"),
    "variants": (simulate_scaled_ladder, "variants LADDER"),
    "what-if subsets": (simulate_scaled_ladder, "what-if subsets LADDER --size 3 --count 100"),
    "null --robust": (simulate_scaled_ladder, f"null LADDER --robust --mocks {MOCK_COUNT}"),
    "scan": (simulate_scaled_ladder, f"scan LADDER --grid 10:60:20 --mocks {MOCK_COUNT}"),
}


@pytest.fixture
def time_at_three_sizes(measure, is_untimed):
    """Return a function that times the callable from ``prepare(size)``, after compiling."""

    def run(job, prepare):
        prepare(SMALLEST_SIZE)()
        for size in () if is_untimed else SIZES:
            work = prepare(size)
            start_time = perf_counter()
            work()
            measure(f"At {size:g} times the default size: {job}", perf_counter() - start_time, "s")

    return run


@pytest.fixture(scope="module")
def pool():
    with ProcessPoolExecutor(2, get_context("spawn")) as workers:
        yield workers


@pytest.mark.parametrize("name", COMMANDS)
def test_command(time_at_three_sizes, tmp_path_factory, name):
    simulate, line = COMMANDS[name]

    def prepare(size):
        directory = tmp_path_factory.mktemp("ladder")
        fl.export_ladder(simulate(size), directory)
        words = [str(directory) if word == "LADDER" else word for word in line.split()]
        command = [sys.executable, "-m", "fastladder", *words]
        return lambda: subprocess.run(command, stdout=subprocess.DEVNULL, check=True)

    time_at_three_sizes(f"`fastladder {name}`", prepare)


@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_model_in_a_pool(time_at_three_sizes, pool, name):
    def prepare(size):
        model = MODEL_FACTORIES[name](size)
        halves = np.split(model.initial_points(POINT_COUNT), 2)
        expected = [model.log_posterior(half) for half in halves]
        return lambda: np.testing.assert_array_equal(
            list(pool.map(model.log_posterior, halves)), expected
        )

    time_at_three_sizes(f"{POINT_COUNT} points in a pool, {name}", prepare)


@pytest.mark.parametrize("robust", [False, True])
def test_null_test_in_a_pool(time_at_three_sizes, pool, robust):
    def prepare(size):
        model = fl.Model(simulate_scaled_ladder(size), robust=robust, selection="shared")
        return lambda: fl.null_test(model, mocks=MOCK_COUNT, executor=pool)

    time_at_three_sizes(f"null test in a pool, robust={robust}", prepare)


def test_scan_in_a_pool(time_at_three_sizes, pool):
    def prepare(size):
        model = fl.Model(simulate_scaled_ladder(size))
        locations = np.linspace(10, 60, 20)
        return lambda: fl.scan(
            model, lambda rows, x: rows["period"] > x, locations, mocks=MOCK_COUNT, executor=pool
        )

    time_at_three_sizes("scan in a pool", prepare)
