"""The tests of lenses and BAO against the curve, their mocks, and the bias forecasts."""

from dataclasses import replace

import mpmath
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from fastladder.cosmography import (
    BIASES,
    Agreement,
    ChiSquare,
    DistanceCurve,
    Distances,
    FlatLCDM,
    analyse,
    bias_table,
    forecast_bias,
    log_normal,
    mock_tests,
)
from fastladder.cosmography.agreement import compute_chi_squares
from fastladder.datasets.simulated import simulate_cosmography
from fastladder.errors import InputError
from reference import cosmography as reference


def make_time_delays(z_lens, z_source, sd=0.02):
    rows = pd.DataFrame(
        {"name": range(len(z_lens)), "redshift": z_lens, "source_redshift": z_source}
    )
    return Distances("time_delay", rows, np.full(len(z_lens), 3.5), sd**2 * np.eye(len(z_lens)))


@given(count=st.integers(2, 30), seed=st.integers(0, 1000))
def test_chi_squares_match_definitions_for_any_reference_row(count, seed):
    generator = np.random.default_rng(seed)
    covariance_sqrt, differences = (
        generator.normal(size=(count, count + 3)),
        generator.normal(size=count),
    )
    expected = reference.compute_chi_squares(
        differences, covariance_sqrt @ covariance_sqrt.T, reference=seed % count
    )
    tests = compute_chi_squares(differences, covariance_sqrt @ covariance_sqrt.T).values()
    assert_allclose([test.chi2 for test in tests], expected, rtol=1e-9)
    assert [test.dof for test in tests] == [count, 1, 1, count - 1]


@pytest.mark.parametrize(("chi2", "dof"), [(0.01, 5), (9, 1), (342.8, 5), (5e3, 3), (9e3, 1000)])
def test_tension_is_accurate_when_probability_underflows(chi2, dof):
    probability = mpmath.gammainc(dof / 2, chi2 / 2, regularized=True)
    sigma = ChiSquare(chi2, dof).tension
    assert float(mpmath.erfc(sigma / mpmath.sqrt(2)) / probability) == pytest.approx(1, abs=1e-4)


def test_log_normal_reproduces_quantiles():
    mean, sd = log_normal(1000, 1500)
    assert_allclose(10 ** stats.norm.ppf([0.16, 0.84], mean, sd), [1000, 1500])


def test_predicted_lens_distances_match_reference(curve, simulated):
    rows = simulated.lenses.time_delay.rows
    comoving = curve.predict(np.r_[rows["redshift"], rows["source_redshift"]])
    mean, covariance = reference.propagate_time_delays(comoving.mean, comoving.covariance)
    predicted = Agreement(curve, simulated.lenses.time_delay).predicted
    assert_allclose(predicted.mean, mean, rtol=1e-12)
    assert_allclose(predicted.covariance, covariance, rtol=1e-9)
    angular = Agreement(curve, simulated.lenses.lens).predicted
    assert_allclose(angular.mean, comoving.mean[:5] - np.log10(1 + rows["redshift"]))
    assert_allclose(angular.covariance, comoving.covariance[:5, :5], rtol=1e-9)


def test_constant_bias_affects_amplitude_but_not_shape(curve, simulated):
    before, after = (Agreement(curve, simulated.lenses.time_delay.biased(f)) for f in (1, 2))
    assert after.tests["shape"].chi2 == pytest.approx(before.tests["shape"].chi2)
    assert after.tests["amplitude"].tension > 5 > 2 > before.tests["amplitude"].tension
    assert_allclose(after.ratios()["measured"], before.ratios()["measured"], atol=1e-12)


def test_trend_recovers_injected_slope(curve, simulated):
    agreement = Agreement(curve, simulated.lenses.time_delay)
    offsets = 0.3 * agreement.measured.rows["redshift"].to_numpy() / np.log(10)
    biased = Agreement(
        curve, replace(agreement.measured, mean=agreement.predicted.mean + 1 + offsets)
    )
    slope, error = biased.trend
    assert (slope, (slope / error) ** 2) == pytest.approx((0.3, biased.tests["shape"].chi2))


def test_detectable_bias_decreases_with_lens_count(curve):
    one, few, many = (forecast_bias(curve, count, 0.05) for count in (1, 10, 100))
    assert np.isnan(one.slope)
    assert few.slope_by_shape > few.slope > many.slope
    assert one.constant > few.constant > many.constant > many.floor


def test_added_lens_does_not_increase_weighted_amplitude_error(curve):
    lenses = make_time_delays([0.3, 0.5, 0.4, 0.7], [1.0, 1.4, 1.2, 0.8])
    before, after = (Agreement(curve, lenses.subset(np.arange(4) < count)) for count in (3, 4))
    assert after.amplitudes["amplitude"][1] <= before.amplitudes["amplitude"][1]
    assert after.amplitudes["plain_amplitude"][1] > before.amplitudes["plain_amplitude"][1]
    for name, (mean, sd) in after.amplitudes.items():
        assert (mean / sd) ** 2 == pytest.approx(after.tests[name].chi2)


def test_bias_table_matches_direct_tests(curve, simulated):
    other = DistanceCurve(simulated.supernovae.calibrate(h0=(60.0, 1.0)))
    table = bias_table(curve, simulated.lenses, curves={"low": other})
    assert table.index.tolist() == ["original", "low", *BIASES]
    for case, case_curve, factor in (("constant", curve, 1.08), ("low", other, 1)):
        biased = simulated.lenses.time_delay.biased(factor)
        for name, test in Agreement(case_curve, biased).tests.items():
            assert table.loc[case, f"time_delay.{name}"] == test.tension
        assert table.loc[case, "H0"] == abs(FlatLCDM(biased).fit().tension(*case_curve.local_h0))
    custom_table = bias_table(
        curve, replace(simulated.lenses, time_delay=None), {"twice": {"lens": {"factor": 2}}}
    )
    assert custom_table.columns.str.startswith("lens.").all()
    assert custom_table.loc["twice", "lens.amplitude"] > 5


def test_sound_horizon_is_recovered(curve, simulated):
    exact = replace(simulated.bao, mean=curve.predict(simulated.bao.rows["redshift"]).mean - 2.15)
    assert Agreement(curve, exact).sound_horizon.mean == pytest.approx(10**2.15)
    noisy = Agreement(curve, simulated.bao)
    assert noisy.sound_horizon.tension((140, 0)) < 3
    assert list(noisy.tests) == ["shape"]


def test_extrapolated_distances_are_flagged_and_excluded(curve):
    lenses = make_time_delays([0.3, 0.5, 0.6], [1.0, 4.0, 1.5])
    default, extrapolated = Agreement(curve, lenses), Agreement(curve, lenses, extrapolate=True)
    assert default.table["extrapolated"].tolist() == [False, True, False]
    assert (default.tests["full"].dof, extrapolated.tests["full"].dof) == (2, 3)
    untested = Agreement(curve, make_time_delays([0.5], [4.0]))
    assert untested.to_dict()["full"] is None
    assert Agreement(curve, make_time_delays([0.5], [1.0])).to_dict()["shape"] is None


def test_source_in_front_of_lens_is_rejected(curve):
    with pytest.raises(InputError, match="source of 1 behind"):
        Agreement(curve, make_time_delays([0.3, 0.5], [1.0, 0.5]))


def test_sampling_distribution_matches_dense_response(curve):
    diagram, z = curve.diagram, np.array([0.02, 0.3, 1.0, 1.9, 6.0])
    truth, covariance = curve.cosmology.modulus(diagram.redshift), diagram.covariance

    def predict(y):
        dense_process = reference.DenseProcess(diagram.redshift, y, covariance, curve.bins.centres)
        return dense_process.predict_log_distance(curve.kernel, list(curve.parameters.values()), z)[
            0
        ]

    distribution = curve.compute_sampling_distribution(z)
    steps = 0.01 * np.linalg.cholesky(covariance).T
    response = np.array([predict(truth + step) - distribution.mean for step in steps]) / 0.01
    assert_allclose(distribution.sd, np.sqrt((response**2).sum(axis=0)), rtol=2e-3)
    assert_allclose(
        distribution.covariance, response.T @ response, atol=2e-3 * distribution.sd.max() ** 2
    )


def test_mocks_match_reference_distribution(curve, simulated):
    agreement = Agreement(curve, simulated.lenses.time_delay)
    mocks = mock_tests(agreement, 50_000)
    expected = reference.simulate_time_delay_chi_squares(
        agreement, 50_000, np.random.default_rng(0)
    )
    for k, (name, test) in enumerate(agreement.tests.items()):
        assert stats.ks_2samp(mocks.chi2[name], expected[:, k]).pvalue > 1e-3
        p_value = (expected[:, k] >= test.chi2).mean()
        assert mocks.p_value(name) == pytest.approx(p_value, abs=6 * mocks.p_value_error(name))


def test_mocks_are_chi_square_when_measurement_error_dominates(curve, simulated):
    mocks = mock_tests(Agreement(curve, simulated.lenses.lens.biased(errors=30)), 20_000)
    for name, dof in (("full", 5), ("amplitude", 1), ("plain_amplitude", 1), ("shape", 4)):
        assert stats.kstest(mocks.chi2[name], stats.chi2(dof).cdf).pvalue > 1e-3


def test_p_values_are_uniform_over_full_reanalyses():
    """Unlike the mocks, these refit the kernel and Lambda-CDM exactly."""
    p_values = []
    for seed in range(200):
        supernovae, lenses, bao = simulate_cosmography(seed=seed, supernovae=150)
        curve = DistanceCurve(supernovae.calibrate(), method="binned")
        agreements = [
            Agreement(curve, distances, extrapolate=True) for distances in (lenses.time_delay, bao)
        ]
        mocks = [mock_tests(agreement, 500, seed, threads=1) for agreement in agreements]
        p_values.append([result.p_value(test) for result in mocks for test in result.chi2])
    assert stats.kstest(p_values, "uniform").pvalue.min() > 0.01


def test_mocks_depend_only_on_seed(curve, simulated):
    agreement = Agreement(curve, simulated.bao)
    one, three = (mock_tests(agreement, 70_000, 5, threads).chi2["shape"] for threads in (1, 3))
    assert_array_equal(one, three)
    assert_array_equal(mock_tests(agreement, 10, 5).chi2["shape"], one[:10])
    assert not np.isin(mock_tests(agreement, 10, 6).chi2["shape"], one).any()


def test_undefined_mocks_are_counted(curve):
    noisy_curve = curve.with_kernel("matern92", {"amplitude": 5, "length": 0.5})
    mocks = mock_tests(Agreement(noisy_curve, make_time_delays([0.3, 0.5], [1.0, 0.501])), 10_000)
    assert 0 < mocks.undefined == 10_000 - len(mocks.chi2["full"])
    assert np.isfinite(list(mocks.chi2.values())).all()


@pytest.mark.parametrize("power", [0.5, 0.9])
def test_forecast_bias_is_detected_with_stated_power(curve, power):
    count, generator = 12, np.random.default_rng(0)
    forecast = forecast_bias(curve, count, 0.05, power=power)
    z = 0.3 + 0.45 * (np.arange(count) + 0.5) / count
    sources = 1.1 + 0.7 * ((0.5 + np.arange(count) * (5**0.5 - 1) / 2) % 1)
    covariance = Agreement(
        curve, make_time_delays(z, sources, 0.05 / np.log(10))
    ).differences.covariance
    noise = generator.multivariate_normal(np.zeros(count), covariance, 10_000)
    offsets = forecast.slope_by_shape * (z - z.mean()) / np.log(10)
    for column, dof, bias in (
        (1, 1, np.log10(1 + forecast.constant)),
        (2, 1, np.log10(1 + forecast.plain_constant)),
        (3, count - 1, offsets),
    ):
        p_values = stats.chi2.sf(
            reference.compute_chi_squares(noise + bias, covariance)[:, column], dof
        )
        assert (p_values < 2 * stats.norm.sf(3)).mean() == pytest.approx(power, abs=0.02)
    assert forecast_bias(curve, count, 1e-4, power=power).constant == pytest.approx(forecast.floor)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda curve, _: forecast_bias(curve, 10, 5), "a fraction"),
        (lambda curve, _: forecast_bias(curve, 10**6, 0.05), "lenses must be"),
        (lambda curve, _: forecast_bias(curve, 9, 0.05, source_redshifts=(1, 5)), "cover z"),
        (lambda curve, _: forecast_bias(curve, 9, 0.05, source_redshifts=(0.5, 1)), "beyond"),
        (lambda curve, data: Agreement(curve, data.lenses), "not Lenses"),
        (lambda curve, data: analyse(curve, data.bao), "lenses must be Lenses"),
        (lambda curve, data: analyse(curve, data.lenses, mocks=-1), "mocks must be"),
        (lambda curve, data: bias_table(curve, data.bao), "needs Lenses"),
        (lambda curve, data: bias_table(curve, data.lenses, {"a": {"lenz": {}}}), "'lens'"),
        (lambda curve, data: bias_table(curve, data.lenses, {"original": {}}), "must be unique"),
        (lambda _, data: data.lenses.lens.biased(slope=50), "positive"),
        (lambda _, data: data.lenses.lens.joined(data.lenses.time_delay), "jointly"),
    ],
)
def test_invalid_arguments_raise_input_error(curve, simulated, call, message):
    with pytest.raises(InputError, match=message):
        call(curve, simulated)
