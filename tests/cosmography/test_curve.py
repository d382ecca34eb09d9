"""The distance curve against a dense Gaussian process and simulated distances."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from fastladder.cosmography import DistanceCurve, PolynomialFit, bin_centres
from fastladder.cosmography.kernel_fit import KERNELS, make_kernel
from fastladder.cosmography.processes import Bins
from fastladder.datasets.simulated import simulate_cosmography
from fastladder.errors import InputError
from fastladder.linalg.structure import as_covariance
from reference import cosmography as reference

Z = np.geomspace(0.005, 3.0, 40)


@pytest.mark.parametrize("kernel", KERNELS)
def test_compressed_solver_matches_dense_process(curve, dense_process, kernel):
    fitted = curve.with_kernel(kernel)
    parameters, predicted = list(fitted.parameters.values()), fitted.predict(Z)
    mean, covariance = dense_process.predict_log_distance(kernel, parameters, Z)
    assert_allclose(predicted.mean, mean, rtol=0, atol=1e-6)
    assert_allclose(predicted.covariance, covariance, rtol=0, atol=1e-8)
    assert fitted.divergence == pytest.approx(
        dense_process.compute_divergence(kernel, parameters), abs=1e-4
    )
    assert (
        fitted.divergence
        < dense_process.compute_divergence(kernel, dense_process.fit(kernel)) + 1e-3
    )


@pytest.mark.parametrize("kernel", KERNELS)
def test_divergence_gradient_matches_finite_differences(curve, kernel):
    names = KERNELS[kernel][1]

    def evaluate(logarithms):
        values = dict(zip(names, np.exp(logarithms), strict=True))
        return curve._process.objective(make_kernel(kernel, values))

    point = np.log([0.3, 1.2, 0.5])[: len(names)]

    def compute_central_differences(step_size):
        steps = step_size * np.eye(len(names))
        differences = [evaluate(point + step)[0] - evaluate(point - step)[0] for step in steps]
        return np.array(differences) / (2 * step_size)

    # The objective's rounding error, of order 1e-10, is divided by the step. Richardson
    # extrapolation allows a step at which both that and the truncation error are below 1e-6.
    expected = (4 * compute_central_differences(4e-3) - compute_central_differences(8e-3)) / 3
    assert_allclose(evaluate(point)[1][: len(names)], expected, rtol=1e-5)


def test_calibration_shifts_all_distances_equally(simulated, curve):
    other = DistanceCurve(
        simulated.supernovae.calibrate(h0=(66.0, 3.0), anchor="lcdm"), method="binned"
    )
    shift = other.predict(Z).mean - curve.predict(Z).mean
    assert_allclose(shift, np.log10(72 / 66), atol=1e-4)
    extra = ((3 / 66) ** 2 - (1 / 72) ** 2) / np.log(10) ** 2
    assert_allclose(other.predict(0.4).covariance - curve.predict(0.4).covariance, extra, rtol=0.03)


@pytest.mark.parametrize("method", ["marginal", "binned"])
def test_deviation_from_lcdm_is_recovered(method):
    diagram = simulate_cosmography(supernovae=20_000).supernovae.calibrate(magnitude=(-19.25, 0))

    def evaluate_deviation(z):
        return 0.2 * np.exp(-(((z - 0.5) / 0.1) ** 2))

    curve = DistanceCurve(
        replace(diagram, modulus=diagram.modulus + evaluate_deviation(diagram.redshift)),
        method=method,
    )
    z = np.linspace(0.05, 1.6, 30)
    truth, predicted = (
        np.log10(reference.compute_comoving_distance(z, 72, 0.3)) + evaluate_deviation(z) / 5,
        curve.predict(z),
    )
    assert np.abs((predicted.mean - truth) / predicted.sd).max() < 3.5
    assert np.abs((curve.cosmology.log_distance(z) - truth) / predicted.sd).max() > 5


@pytest.mark.parametrize("method", ["marginal", "binned"])
def test_curve_is_independent_of_row_order(curve, method):
    diagram = curve.diagram
    order = np.random.default_rng(0).permutation(len(diagram))
    noise = as_covariance(diagram.noise.matrix()[order][:, order], len(order))
    shuffled = replace(
        diagram, redshift=diagram.redshift[order], modulus=diagram.modulus[order], noise=noise
    )
    before, after = (DistanceCurve(data, method=method).predict(Z) for data in (diagram, shuffled))
    assert_allclose(after.mean, before.mean, atol=1e-6)


def test_extrapolated_redshifts_are_flagged(curve):
    low, high = curve.diagram.redshift.min(), curve.diagram.redshift.max()
    flags = curve.predict([0.99 * low, low, 0.5, high, 1.01 * high]).extrapolated
    assert flags.tolist() == [True, False, False, False, True]


@given(
    seed=st.integers(0, 10**6),
    count=st.integers(20, 300),
    method=st.sampled_from(["marginal", "binned"]),
)
def test_small_samples_recover_true_distances(seed, count, method):
    diagram = simulate_cosmography(seed=seed, supernovae=count).supernovae.calibrate()
    predicted = DistanceCurve(diagram, method=method).predict([0.05, 0.3, 0.7])
    truth = np.log10(reference.compute_comoving_distance(predicted.redshift, 72, 0.3))
    assert (np.abs(predicted.mean - truth) < 4.5 * predicted.sd).all()


@given(st.lists(st.integers(1, 2000), min_size=8, unique=True), st.integers(4, 60))
def test_no_bin_is_empty(thousandths, count):
    z = np.repeat([1, 10, 100, 1000, *thousandths], 2) / 1000
    centres = bin_centres(z, count, by_number=0.0)
    nearest = np.rint(reference.compute_bin_coordinate(z, centres)).clip(0, len(centres) - 1)
    assert set(nearest) == set(range(len(centres)))
    assert_allclose(
        Bins(centres).to_coordinate(z), reference.compute_bin_coordinate(z, centres), atol=1e-9
    )


def test_polynomial_fit_matches_generalised_least_squares(curve, dense_process):
    design, targets = (np.vander(np.log(z), 4) for z in (curve.bins.centres, Z))
    weighted = np.linalg.solve(dense_process.binned_covariance, design)
    covariance = np.linalg.inv(design.T @ weighted)
    fit = PolynomialFit(curve, 3).residuals(Z)
    assert_allclose(fit.mean, targets @ covariance @ weighted.T @ dense_process.binned, atol=1e-6)
    assert_allclose(fit.covariance, targets @ covariance @ targets.T, atol=1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": "matern"}, "Did you mean 'matern92'"),
        ({"method": "marginl"}, "Did you mean 'marginal'"),
        ({"method": "marginal", "parameters": {"amplitude": 1}}, "takes fixed parameters"),
        ({"bins": 3}, "bins must be .* 4"),
        ({"bins": [0.1, 0.3, 0.2, 0.4]}, "must increase, but 0.2"),
        ({"bins": [0.02, 0.1, 0.5, 4, 9]}, "z = 9 holds no supernova"),
        ({"parameters": {"amplitude": 1, "length": 1}}, "takes amplitude, length, alpha"),
        ({"parameters": {"amplitude": 1, "length": 1, "alpha": 0.01}}, "length must be from 3.57"),
        (
            {"kernel": "squared_exponential", "parameters": {"amplitude": 0.1, "length": 30}},
            "too smooth",
        ),
    ],
)
def test_invalid_options_raise_input_error(curve, options, message):
    with pytest.raises(InputError, match=message):
        DistanceCurve(curve.diagram, **options)


@pytest.mark.parametrize("z", [[], [0.5, np.nan], [-1], [[0.5]], np.full(5001, 0.5)])
def test_invalid_redshifts_are_rejected(curve, z):
    with pytest.raises(InputError, match="redshift"):
        curve.predict(z)


def test_uncalibrated_supernovae_are_rejected(simulated):
    with pytest.raises(InputError, match="calibrate"):
        DistanceCurve(simulated.supernovae)
