"""Simulated ladders and models at any multiple of the default size."""

from functools import cache

import numpy as np

import fastladder as fl

SMALLEST_SIZE = 0.1
SIZES = (SMALLEST_SIZE, 1, 10)
DRAW_COUNT = 2000
MOCK_COUNT = 1000
HOST_LIMIT = fl.RedshiftLimit(3300, width=300)


@cache
def simulate_scaled_ladder(size):
    counts = {"hosts": round(37 * size), "cepheids": round(3130 * size)}
    return fl.simulate_ladder(**counts, outliers=0.03, shared_fraction=0.2)


def simulate_high_redshift_ladder(size):
    z = np.geomspace(0.02, 1.5, round(1500 * size))
    magnitude = 23.85 + 5 * np.log10(z * (1 + 0.77 * z - 0.22 * z**2))
    magnitude += np.random.default_rng(0).normal(0, 0.12, len(z))
    flow = fl.HubbleFlow({"redshift": z, "magnitude": magnitude, "error": 0.12})
    return simulate_scaled_ladder(size).with_hubble_flow(flow)


def simulate_limited_hosts(size):
    return fl.simulate_hosts(HOST_LIMIT, round(40 * size))


def compute_period_shift(p, row):
    return np.log1p(p[0] * row[0] / (30 + row[0]))


def compute_gaussian_log_density(p, data):
    return -0.5 * ((p[0] - data[0]) / data[1]) ** 2


def build_shift_model(size, days):
    periods = (simulate_scaled_ladder(size).rows["period"] / days).round() * days
    shift = fl.Shift(compute_period_shift, "k", lambda rows: rows["kind"] == "cepheid", periods)
    return fl.Model(simulate_scaled_ladder(size), terms=[shift], priors={"k": fl.Normal(0, 0.05)})


MODEL_FACTORIES = {
    "robust, hierarchical": lambda size: fl.Model(
        simulate_scaled_ladder(size), robust=True, selection="hierarchical"
    ),
    "a Term": lambda size: fl.Model(
        simulate_scaled_ladder(size),
        terms=[fl.Term(compute_gaussian_log_density, "Z_W", [-0.2, 0.05])],
    ),
    "a Shift by period, to the day": lambda size: build_shift_model(size, 1.0),
    "a Shift by period, to 0.03 days": lambda size: build_shift_model(size, 0.03),
    "dark energy": lambda size: fl.Model(simulate_high_redshift_ladder(size), expansion="wcdm"),
    "two rungs": lambda size: fl.Model(
        simulate_limited_hosts(size).two_rungs(), host_limit=HOST_LIMIT, velocities=fl.Velocities()
    ),
}
