"""Each feature from Python, on simulated ladders of 0.1, 1 and 10 times the default size.

These jobs have no peer. They check that the time grows no faster than the ladder. Each value is
the CPU time of one run, after a small run has compiled the kernels.
"""

from time import process_time

import numpy as np
import pytest

import fastladder as fl
from sized_inputs import (
    DRAW_COUNT,
    MOCK_COUNT,
    MODEL_FACTORIES,
    SIZES,
    SMALLEST_SIZE,
    simulate_scaled_ladder,
)


def compare_noise_models(ladder):
    base = fl.Model(ladder)
    return fl.compare({"base": base, "robust": base.variant(robust=True)})


def run_forecast(ladder):
    hosts = ["far1", "far2", "far3"]
    stars = {"host": hosts, "error": 0.35, "count": 40}
    return fl.forecast(fl.Model(ladder), cepheids=stars, supernovae={"host": hosts, "error": 0.12})


def run_null_test(ladder):
    return fl.null_test(fl.Model(ladder, selection="shared"), mocks=MOCK_COUNT)


def run_scan(ladder):
    locations = np.linspace(10, 60, 20)
    return fl.scan(
        fl.Model(ladder), lambda rows, x: rows["period"] > x, locations, mocks=MOCK_COUNT
    )


def export_and_load(ladder, directory):
    fl.export_ladder(ladder, directory)
    return fl.load(directory)


FEATURES = {
    "comparing Gaussian and robust": compare_noise_models,
    "error budget": lambda simulated: fl.error_budget(fl.Model(simulated).fit()),
    "each host left out": lambda simulated: fl.leave_one_out(fl.Model(simulated)),
    "influence": lambda simulated: fl.influence(fl.Model(simulated)),
    "forecast": run_forecast,
    "100 subsets of calibrators": lambda simulated: fl.calibrator_subsets(
        fl.Model(simulated), 100, size=3
    ),
    "null test": run_null_test,
    "scan": run_scan,
}
JOBS = {
    **{
        name: lambda size, _, build=build: build(size).fit(DRAW_COUNT, threads=1)
        for name, build in MODEL_FACTORIES.items()
    },
    **{
        name: lambda size, _, run=run: run(simulate_scaled_ladder(size))
        for name, run in FEATURES.items()
    },
    "writing and reading": lambda size, directory: export_and_load(
        simulate_scaled_ladder(size), directory
    ),
}


@pytest.mark.parametrize("job", JOBS)
def test_at_three_sizes(measure, is_untimed, tmp_path, job):
    JOBS[job](SMALLEST_SIZE, tmp_path / "first")
    for size in () if is_untimed else SIZES:
        simulate_scaled_ladder(size)
        start_time = process_time()
        JOBS[job](size, tmp_path / f"size {size}")
        measure(f"At {size:g} times the default size: {job}", process_time() - start_time, "s")
