"""The default curve, and its anchor to H0."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from cosmography.universes import (
    EVOLVING_DARK_ENERGY,
    H0,
    TARGET_REDSHIFTS,
    run_simulations,
    simulate_supernovae,
)
from fastladder.cosmography import AnchorError, DistanceCurve, FlatLCDM
from fastladder.cosmography.processes import AMPLITUDE_GRID, LENGTH_GRID
from fastladder.errors import InputError
from reference import cosmography as reference

Z = np.geomspace(0.005, 3.0, 12)
METHODS = ("marginal", "binned")


@pytest.mark.parametrize("kernel", reference.KERNEL_NAMES)
def test_marginal_curve_matches_dense_mixture(simulated, kernel):
    diagram = simulated.supernovae.calibrate(h0=(72.0, 1.0))
    curve = DistanceCurve(diagram).with_kernel(kernel)
    data = diagram.redshift, diagram.modulus, diagram.covariance, curve.cosmology
    mean, covariance = reference.predict_marginal(
        *data, kernel, AMPLITUDE_GRID, LENGTH_GRID, np.r_[Z, 1e-4]
    )
    unanchored = DistanceCurve(replace(diagram, calibration=None), kernel).residuals(Z)
    assert_allclose(unanchored.mean, mean[:-1], atol=1e-7)
    assert_allclose(unanchored.covariance, covariance[:-1, :-1], atol=1e-7)
    contrast = np.c_[np.eye(len(Z)), -np.ones(len(Z))]
    anchored = curve.residuals(Z)
    assert_allclose(anchored.mean, contrast @ mean, atol=1e-7)
    expected = contrast @ covariance @ contrast.T + diagram.shared_error**2
    assert_allclose(anchored.covariance, expected, atol=1e-7)


def test_marginal_curve_is_independent_of_bins(curve):
    few, many = (DistanceCurve(curve.diagram, method="marginal", bins=count) for count in (8, 30))
    assert_allclose(few.predict(Z).covariance, many.predict(Z).covariance, rtol=1e-12)


def test_h0_sets_slope_at_origin(simulated):
    predicted = DistanceCurve(simulated.supernovae.calibrate(h0=(68.0, 2.0))).predict(1e-4)
    assert 299792.458e-4 / 10**predicted.mean == pytest.approx(68.0, rel=1e-4)
    assert predicted.sd * np.log(10) == pytest.approx(2 / 68)


@pytest.mark.parametrize("method", METHODS)
def test_curve_anchor_removes_lcdm_bias_and_adds_error(method):
    sample = simulate_supernovae(EVOLVING_DARK_ENERGY)
    anchored, by_lcdm = (
        DistanceCurve(sample.calibrate(h0=(H0, 0), anchor=anchor), method=method)
        for anchor in (None, "lcdm")
    )
    z = TARGET_REDSHIFTS[:4]
    anchored_bias, lcdm_bias = (
        10 ** (curve.predict(z).mean - EVOLVING_DARK_ENERGY(z)) - 1 for curve in (anchored, by_lcdm)
    )
    assert np.abs(anchored_bias).max() < 0.002
    assert lcdm_bias.min() > 0.007
    assert anchored.predict(0.4).sd > by_lcdm.predict(0.4).sd
    shift, error = anchored.anchoring
    assert_allclose(anchored.binned.mean - by_lcdm.binned.mean, shift)
    assert by_lcdm.anchoring == (0, 0)
    assert error > 0.01


def test_anchor_error_grows_with_minimum_redshift():
    samples = [simulate_supernovae(EVOLVING_DARK_ENERGY, (0, start)) for start in (0, 0.04, 0.09)]
    errors = [DistanceCurve(sample.calibrate()).anchoring[1] for sample in samples]
    assert errors[0] < errors[1] < errors[2]


@pytest.mark.parametrize("method", METHODS)
def test_distant_sample_rejects_only_curve_anchor(method):
    sample = simulate_supernovae(EVOLVING_DARK_ENERGY, (0, 0.3))
    with pytest.raises(AnchorError, match=r"start at z = 0\.3"):
        DistanceCurve(sample.calibrate(), method=method)
    assert FlatLCDM(sample.calibrate()).best_fit().cosmology.h0 == pytest.approx(74.03)
    curve = DistanceCurve(sample.calibrate(magnitude=(-19.25, 0.02)), method=method)
    assert curve.predict(0.5).mean == pytest.approx(EVOLVING_DARK_ENERGY(0.5), abs=1e-3)
    with pytest.raises(InputError, match="anchor"):
        sample.calibrate(anchor="low")


def test_redshift_gap_increases_error():
    complete_sd, gap_sd = (
        DistanceCurve(
            simulate_supernovae(EVOLVING_DARK_ENERGY, gap).calibrate(magnitude=(-19.25, 0))
        )
        .predict(0.4)
        .sd
        for gap in ((0, 0), (0.1, 0.9))
    )
    assert gap_sd > 5 * complete_sd


def test_lcdm_fit_to_curve_matches_fit_to_supernovae(simulated):
    curve = DistanceCurve(simulated.supernovae.calibrate())
    refit = FlatLCDM(curve.at_bins()).best_fit()
    assert_allclose(refit.cosmology, curve.cosmology, rtol=0.01)
    assert refit.omega_m_error == pytest.approx(curve.lcdm.omega_m_error, rel=0.05)


@pytest.mark.parametrize("case", ["LCDM", "w0 = -0.75, wa = -0.86", "bump"])
def test_intervals_cover_and_p_values_are_uniform(case):
    errors, pulls, chi2_p_values, mock_p_values = run_simulations(case, 100)
    assert np.abs(errors.mean(axis=0)).max() < 0.008
    assert 0.6 < (np.abs(pulls) < 1).mean() < 0.82
    assert stats.kstest(mock_p_values, "uniform").pvalue.min() > 0.002
    assert (chi2_p_values < 0.05).mean() < 0.09
