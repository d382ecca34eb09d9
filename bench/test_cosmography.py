"""Fitting the three kernels to Pantheon, mocks of the lens tests, and the whole command."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from fastladder import load_lenses, load_supernovae
from fastladder.cosmography import Agreement, DistanceCurve, mock_tests
from fastladder.linalg.structure import as_covariance
from reference import cosmography as reference
from timing import Runner

pytestmark = pytest.mark.public_data("pantheon", "bao")
TARGETS = np.geomspace(0.011, 2.26, 60)


@pytest.fixture(scope="module")
def diagram():
    return load_supernovae("pantheon").calibrate()


def combine_outputs(log_distances, divergence):
    """Return distances and a divergence, scaled so that 1e-5 allows 0.005 in the divergence."""
    return np.r_[log_distances, divergence * 1e-5 / 0.005]


def test_three_kernels(diagram, compare_speed, is_untimed):
    """Every runner starts from the matrices and ends with the fitted kernels."""
    noise, covariance = diagram.noise.matrix(), diagram.covariance
    binned = diagram.binned.modulus, diagram.binned.covariance
    shapes = reference.KERNEL_NAMES[:1] if is_untimed else reference.KERNEL_NAMES

    def fit_curves():
        first = DistanceCurve(replace(diagram, noise=as_covariance(noise, len(noise))), shapes[0])
        return [first, *map(first.with_kernel, shapes[1:])]

    def extract_outputs(curves):
        return [
            combine_outputs(fitted_curve.predict(TARGETS).mean, fitted_curve.divergence)
            for fitted_curve in curves
        ]

    def make_peer(name, solver, target):
        def run():
            data = diagram.redshift, diagram.modulus, covariance, diagram.binned.redshift
            process = solver(*data, binned)
            return process, {shape: process.fit(shape) for shape in shapes}

        def extract_peer_outputs(result):
            process, fits = result
            return [
                combine_outputs(
                    process.predict_log_distance(shape, list(curve.parameters.values()), TARGETS)[
                        0
                    ],
                    process.compute_divergence(shape, fits[shape]),
                )
                for shape, curve in zip(shapes, fit_curves(), strict=True)
            ]

        return Runner(name, run, extract_peer_outputs, target=target, speedup_source="algebra")

    compare_speed(
        "Fit three kernels to Pantheon",
        Runner("fastladder", fit_curves, extract_outputs),
        make_peer("NumPy, SciPy: direct", reference.DenseProcess, 50),
        make_peer("NumPy, SciPy: compressed", reference.CompressedProcess, 2),
        rtol=0,
        atol=1e-5,
    )


def test_mocks(diagram, compare_speed):
    agreement, count = Agreement(DistanceCurve(diagram), load_lenses().time_delay), 100_000
    observed = [test.chi2 for test in agreement.tests.values()]
    compare_speed(
        "100,000 mocks of the six time-delay distances",
        Runner(
            "fastladder",
            lambda: mock_tests(agreement, count, threads=1),
            lambda mocks: list(map(mocks.p_value, agreement.tests)),
        ),
        Runner(
            "NumPy, batched",
            lambda: reference.simulate_time_delay_chi_squares(
                agreement, count, np.random.default_rng(0)
            ),
            lambda chi2: (chi2 >= observed).mean(axis=0),
            target=2,
        ),
        rtol=0,
        atol=0.01,  # five errors of the difference between two such runs
        limit=2.0,
    )


def test_command(compare_speed):
    def run():
        command = [sys.executable, "-m", "fastladder", "cosmography", "--json"]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    job = "fastladder cosmography: files, kernel, tests and mocks"
    compare_speed(
        job, Runner("fastladder", run, lambda record: record["time_delay"]["full"]), limit=4.0
    )
