"""The time of a robust fit with ten times the hosts and stars, relative to the default size."""

import time

import fastladder as fl
from timing import Runner, restrict_cores

SEEDS = range(3)


def make_robust_fit(hosts, seed, draws):
    ladder = fl.simulate_ladder(
        seed=seed, hosts=hosts, cepheids=3130 * hosts // 37, outliers=0.03, shared_fraction=0.2
    )
    return lambda: fl.Model(ladder, robust=True, selection="shared").fit(draws, seed, threads=1)


def measure_cpu_seconds(run):
    start_time = time.process_time()
    run()
    return time.process_time() - start_time


def test_ten_times_the_size(compare_speed, measure, is_untimed):
    draws = 500 if is_untimed else 10_000
    default_seconds = compare_speed(
        "Robust fit, 37 hosts", Runner("fastladder", make_robust_fit(37, 0, draws)), unit="fit"
    )
    if is_untimed:
        make_robust_fit(70, 0, draws)()
        return
    with restrict_cores(1):
        for hosts in (200, 290, 370):
            slowest = max(
                measure_cpu_seconds(make_robust_fit(hosts, seed, draws)) for seed in SEEDS
            )
            job = f"Robust fit, {hosts} hosts, slowest of {len(SEEDS)} ladders, over that of 37"
            measure(job, slowest / default_seconds, "times", 13 * hosts / 370)
