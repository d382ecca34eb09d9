"""The public data, against values from an independent NumPy and SciPy calculation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastladder as fl
from fastladder import load_bao, load_lenses, load_supernovae
from fastladder.cosmography import (
    Agreement,
    DistanceCurve,
    FlatLCDM,
    PolynomialFit,
    bias_table,
    bin_centres,
)
from reference import cosmography as reference

pytestmark = pytest.mark.public_data("pantheon", "pantheon_plus", "bao")
LENSES = load_lenses()


@pytest.fixture(scope="module")
def sample():
    return load_supernovae("pantheon")


@pytest.fixture(scope="module")
def pantheon(sample):
    return DistanceCurve(sample.calibrate())


@pytest.fixture(scope="module")
def pantheon_plus():
    return load_supernovae("pantheon_plus")


def compute_agreement_percents(curve, distances):
    """Return the agreement, in percent, of each of the paper's tests."""
    tests = Agreement(curve, distances).tests
    return [100 * test.agreement for name, test in tests.items() if name != "amplitude"]


@pytest.mark.parametrize(
    ("kernel", "divergence", "agreements"),
    [
        ("squared_exponential", 3.741, (76.4, 89.9, 64.9)),
        ("matern92", 3.273, (79.8, 97.7, 70.1)),
        ("rational_quadratic", 3.038, (81.5, 94.1, 72.6)),
    ],
)
def test_fitted_kernels_match_reference(pantheon, kernel, divergence, agreements):
    curve, diagram = pantheon.with_kernel(kernel), pantheon.diagram
    assert curve.divergence == pytest.approx(divergence, abs=0.005)
    assert_allclose(compute_agreement_percents(curve, LENSES.time_delay), agreements, atol=0.1)
    binned, z = (diagram.binned.modulus, diagram.binned.covariance), np.geomspace(0.01, 2.4, 200)
    dense_process = reference.DenseProcess(
        diagram.redshift, diagram.modulus, diagram.covariance, curve.bins.centres, binned
    )
    expected = dense_process.predict_log_distance(kernel, list(curve.parameters.values()), z)[0]
    assert_allclose(curve.predict(z).mean, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("kernel", "parameters", "divergence", "mean", "sd"),
    [
        (
            "squared_exponential",
            {"amplitude": 0.12, "length": 0.67},
            3.74328,
            (2.612830, 3.254689, 3.499956, 3.650887),
            (0.011611, 0.010629, 0.011497, 0.019745),
        ),
        (
            "matern92",
            {"amplitude": 0.19, "length": 1.0},
            3.27975,
            (2.613079, 3.254283, 3.499603, 3.645836),
            (0.011667, 0.010668, 0.011704, 0.022596),
        ),
        (
            "rational_quadratic",
            {"amplitude": 1.44, "length": 7.36, "alpha": 0.01},
            3.03831,
            (2.612663, 3.253999, 3.499121, 3.644799),
            (0.011578, 0.010647, 0.011728, 0.023056),
        ),
    ],
)
def test_fixed_kernels_match_reference(pantheon, kernel, parameters, divergence, mean, sd):
    curve = pantheon.with_kernel(kernel, parameters)
    predicted = curve.predict([0.1, 0.5, 1.0, 1.789])
    assert curve.divergence == pytest.approx(divergence, abs=1e-3)
    assert_allclose([predicted.mean, predicted.sd], [mean, sd], rtol=0, atol=1e-5)


def test_curve_is_close_to_binned_sample(pantheon):
    curve, binned = pantheon.residuals(pantheon.bins.centres), pantheon.binned
    ratios, pulls = curve.sd / binned.sd, np.abs(curve.mean - binned.mean) / binned.sd
    curve_correlation, binned_correlation = (
        prediction.covariance / np.outer(prediction.sd, prediction.sd)
        for prediction in (curve, binned)
    )
    actual = (
        ratios.min(),
        ratios.max(),
        pulls.max(),
        np.abs(curve_correlation - binned_correlation).max(),
    )
    assert_allclose(actual, (0.92, 1.06, 0.53, 0.10), atol=0.005)


def test_lens_distances_match_reference(pantheon):
    columns = ["measured", "measured_sd", "predicted", "predicted_sd"]
    time_delays = [
        (3.7143, 0.0224, 3.6853, 0.0247),
        (3.3225, 0.0188, 3.3409, 0.0152),
        (3.4328, 0.0283, 3.4256, 0.0183),
        (3.7637, 0.0398, 3.7572, 0.0322),
        (3.6856, 0.0291, 3.6700, 0.0270),
        (3.1670, 0.0392, 3.2163, 0.0137),
    ]
    angular = [
        (3.0899, 0.0581, 3.1225, 0.0108),
        (2.9078, 0.0680, 2.9304, 0.0098),
        (3.2606, 0.1129, 3.1545, 0.0104),
        (2.8443, 0.1022, 2.9590, 0.0098),
    ]
    assert_allclose(Agreement(pantheon, LENSES.time_delay).table[columns], time_delays, atol=1e-4)
    assert_allclose(Agreement(pantheon, LENSES.lens).table[columns], angular, atol=1e-4)
    assert_allclose(compute_agreement_percents(pantheon, LENSES.lens), (63.8, 72.4, 54.6), atol=0.1)
    table = Agreement(pantheon, load_lenses("tdcosmo").time_delay).table
    assert table["name"][table["extrapolated"]].tolist() == ["DES0408-5354"]


def test_bao_sound_horizons_match_reference(pantheon):
    boss, desi = (Agreement(pantheon, load_bao(name)) for name in ("dr12", "desi"))
    assert_allclose(boss.table["sound_horizon"], (137.28, 136.03, 136.60), atol=0.01)
    assert_allclose(boss.table["sound_horizon_sd"], (3.91, 3.89, 4.02), atol=0.01)
    assert_allclose(
        [*boss.sound_horizon, *desi.sound_horizon], (136.69, 3.31, 136.5, 3.05), atol=0.01
    )
    assert_allclose(
        [agreement.to_dict()["shape"] for agreement in (boss, desi)], (0.938, 0.486), atol=1e-3
    )
    assert desi.table["redshift"][desi.table["extrapolated"]].tolist() == [2.33]
    assert load_bao("dr16").rows["redshift"].tolist() == [0.38, 0.51, 0.698]


def test_flat_lcdm_fits_match_reference(pantheon):
    assert pantheon.lcdm.chi2 == pytest.approx(1025.63, abs=0.01)
    for data, h0, omega_m in (
        (pantheon.diagram, (74.03, 1.47), (0.2990, 0.0219)),
        (pantheon.diagram.binned, (74.07, 1.47), (0.2963, 0.0218)),
        (pantheon.at_bins(), (74.02, 1.47), (0.2982, 0.0224)),
    ):
        best = FlatLCDM(data).best_fit()
        assert_allclose((best.cosmology.h0, best.h0_error), h0, atol=0.01)
        assert_allclose((best.cosmology.omega_m, best.omega_m_error), omega_m, atol=1e-4)
    wide = FlatLCDM(LENSES.time_delay, omega_m=fl.Range(0.01, 1)).fit()
    assert_allclose(wide.h0[:2], (72.7, 2.0), atol=0.05)


@pytest.mark.parametrize(
    ("degree", "chi2", "ratio", "errors"),
    [(5, 33.4, 0.36, (0.072, 0.117)), (15, 24.6, 0.54, (0.327, 4.04))],
)
def test_polynomial_fits_match_reference(pantheon, degree, chi2, ratio, errors):
    fit, shared_variance = PolynomialFit(pantheon, degree), pantheon.diagram.shared_error**2
    variance_ratios = (fit.residuals(pantheon.bins.centres).sd ** 2 - shared_variance) / (
        pantheon.binned.sd**2 - shared_variance
    )
    assert fit.chi2 == pytest.approx(chi2, abs=0.05)
    assert np.median(np.sqrt(variance_ratios)) == pytest.approx(ratio, abs=0.005)
    assert_allclose(fit.residuals([1.4, 1.789]).sd, errors, rtol=0.01)


def test_cosmography_study_matches_reference():
    table = fl.studies.reproduce("cosmography").set_index("name")
    assert table["status"].value_counts().to_dict() == {
        "agrees": 57,
        "differs": 51,
        "circular": 6,
        "other-setup": 4,
    }
    assert (table["monte_carlo_error"] == 0).all()
    assert (table["status"] == "differs").equals(table["cause"] != "")
    names = ["time_delay.redshift_dependence", "sound_horizon.z0.72", "bias.lens.mean_percent"]
    assert_allclose(table["computed"][names], (17.9, 141.7, 9.6), atol=0.05)
    inflated = table.loc["tension.inflated.time_delay.amplitude"]
    assert inflated[["published", "tolerance", "status"]].tolist() == [0.2, 0.05, "differs"]
    assert inflated["computed"] == pytest.approx(0.029, abs=0.001)
    assert inflated["relative_difference"] == pytest.approx(-0.85, abs=0.01)
    circular = table.index[table["status"] == "circular"]
    assert circular.str.contains("trgb|with_dr14|^lcdm.*H0").all()
    assert table.index[table["status"] == "other-setup"].str.contains("dr12").all()
    # From an independent calculation, in the order of the study's rows.
    for pattern, tolerance, expected in [
        (r"^time_delay.*measured$", 3e-4, (3.7143, 3.3225, 3.4328, 3.7637, 3.6856, 3.167, 3.5143)),
        (
            r"^time_delay.*measured_sd",
            3e-4,
            (0.0224, 0.0188, 0.0283, 0.0398, 0.0291, 0.0392, 0.0125),
        ),
        (r"^time_delay.*predicted$", 3e-4, (3.6853, 3.3409, 3.4256, 3.7572, 3.67, 3.2163, 3.5159)),
        (
            r"^time_delay.*predicted_sd",
            3e-4,
            (0.0247, 0.0152, 0.0183, 0.0322, 0.027, 0.0137, 0.0167),
        ),
        (r"^lens.*measured$", 3e-4, (3.0899, 2.9078, 3.2606, 2.8443, 3.0257)),
        (r"^lens.*measured_sd", 3e-4, (0.0581, 0.068, 0.1129, 0.1022, 0.0442)),
        (r"^lens.*predicted$", 3e-4, (3.1225, 2.9304, 3.1545, 2.959, 3.0416)),
        (r"^lens.*predicted_sd", 2e-4, (0.0108, 0.0098, 0.0104, 0.0098, 0.0088)),
        (r"^(time_delay|lens).(full|amplitude|shape)", 0.5, (81.5, 94.1, 72.6, 63.8, 54.6)),
        (r"^sound_horizon.z0.[356]", 0.05, (137.28, 3.91, 136.03, 3.89, 136.6, 4.02)),
        (r"^sound_horizon.[dw]", 0.05, (136.69, 3.31, 3.13, 136.4, 3.24, 3.29)),
        (r"^bao", 0.5, (93.8, 94.9)),
        (r"^lcdm.*H0(.sd)?$", 0.01, (73.13, 1.84, 74.03, 1.47)),
        (r"^lcdm.*Omega_m", 2e-4, (0.299, 0.0219)),
    ]:
        computed = table["computed"][table.index.str.match(pattern)]
        assert_allclose(computed, expected, rtol=0, atol=tolerance, err_msg=pattern)
    # The TRGB calibration has no independent values, so these bound the distance from the paper.
    differences = (table["computed"] - table["published"]).abs()
    assert (differences.filter(like="tension.trgb") < 0.15).all()
    assert (differences.filter(regex="^trgb") < [6, 8, 1, 1]).all()
    tensions = {
        "original": (0.39, 0.23, 0.07, 0.35, 0.47, 0.35, 0.60),
        "constant": (2.85, 0.68, 1.53, 0.35, 0.58, 0.99, 0.60),
        "redshift_dependent": (0.30, 2.70, 0.15, 2.56, 1.12, 0.40, 1.31),
        "inflated": (0.01, 0.0005, 0.03, 0.0023),
        "negative": (2.22, 1.81, 1.92, 5.84),
    }
    for case, expected in tensions.items():
        assert_allclose(table["computed"].filter(like=f"tension.{case}."), expected, atol=0.01)
    assert_allclose(
        table["computed"].filter(like="with_dr14"), (136.4, 3.24, 3.29, 94.9), atol=0.02
    )


def test_bias_table_matches_reference(sample, pantheon):
    trgb = DistanceCurve(sample.calibrate(h0=(69.8, 1.9)))
    table = bias_table(pantheon, LENSES, curves={"trgb": trgb})
    paper_columns = table.drop(columns=["time_delay.amplitude", "lens.amplitude"])
    assert_allclose(
        paper_columns.loc["trgb"], (1.26, 0.71, 1.21, 0.35, 0.76, 0.91, 0.60), atol=0.01
    )
    assert_allclose(
        paper_columns.loc["negative"], (2.22, 1.33, 1.81, 0.35, 1.70, 1.92, 0.60), atol=0.01
    )
    actual = [
        compute_agreement_percents(trgb, distances)[:2]
        for distances in (LENSES.time_delay, LENSES.lens)
    ]
    assert_allclose(actual, [(47.6, 22.8), (44.5, 36.5)], atol=0.1)


def test_weighting_reduces_amplitude_error(pantheon):
    for name, errors in (("h0licow", (0.040, 0.048)), ("tdcosmo", (0.039, 0.054))):
        amplitudes = Agreement(pantheon, load_lenses(name).time_delay).amplitudes
        assert_allclose([sd for _, sd in amplitudes.values()], errors, atol=6e-4)
    forecast = fl.cosmography.forecast_bias(pantheon, 40, 0.05)
    assert_allclose((forecast.constant, forecast.plain_constant), (0.094, 0.121), atol=5e-4)


def test_ratio_tests_match_manual_for_each_kernel_and_method(pantheon_plus):
    curve, desi = DistanceCurve(pantheon_plus.calibrate()), load_bao("desi")
    actual = [
        compute_agreement_percents(curve.with_kernel(kernel), desi)[0]
        for kernel in reference.KERNEL_NAMES
    ]
    assert_allclose(actual, (42, 30, 30), atol=0.5)
    assert compute_agreement_percents(DistanceCurve(curve.diagram, method="binned"), desi) == [
        pytest.approx(7, abs=0.05)
    ]


def test_pantheon_plus_in_pantheon_bins_matches_reference(pantheon, pantheon_plus):
    curve = DistanceCurve(pantheon_plus.calibrate(), bins=pantheon.bins.centres)
    assert len(curve.diagram) == 1580
    magnitude = curve.diagram.calibration.to_dict()["M_B"]
    assert_allclose(list(magnitude.values()), (-19.249, 0.030), atol=5e-4)
    assert_allclose((curve.cosmology.h0, curve.lcdm.h0_error), (73.53, 1.02), atol=0.005)
    assert_allclose(compute_agreement_percents(curve, LENSES.time_delay), (30, 62, 21), atol=0.5)
    assert_allclose(compute_agreement_percents(curve, LENSES.lens), (61, 76, 51), atol=0.55)
    desi = Agreement(curve, load_bao("desi"))
    assert_allclose(
        [*desi.sound_horizon, 100 * desi.to_dict()["shape"]], (134.8, 2.3, 3.9), atol=0.05
    )
    rebinned = DistanceCurve(pantheon.diagram, bins=pantheon.bins.centres)
    assert_allclose(
        compute_agreement_percents(rebinned, LENSES.time_delay), (82.1, 99.4, 72.9), atol=0.1
    )


def test_default_bins_are_more_stable_than_logarithmic_bins(pantheon_plus):
    diagram, desi = pantheon_plus.calibrate(), load_bao("desi")

    def compute_result_range(by_number):
        centres = [bin_centres(diagram.redshift, count, by_number) for count in range(30, 51, 4)]
        curves = [DistanceCurve(diagram, bins=bins) for bins in centres]
        results = [
            (
                compute_agreement_percents(curve, LENSES.time_delay)[0],
                *compute_agreement_percents(curve, desi),
                Agreement(curve, desi).sound_horizon[0],
            )
            for curve in curves
        ]
        return np.ptp(results, axis=0)

    default_range = compute_result_range(0.5)
    assert (default_range < (6, 6, 0.4)).all()
    assert (2 * default_range < compute_result_range(0.0)).all()


def test_ladder_magnitude_calibrates_only_its_own_system(sample, pantheon_plus, r11, r16, r22):
    for ladder, systems in ((r11, ("H0", "H0")), (r16, ("M_B", "H0")), (r22, ("H0", "M_B"))):
        fit = fl.Model(ladder, scatter=0.1).fit() if ladder is r11 else fl.Model(ladder).fit()
        for supernovae, by in zip((sample, pantheon_plus), systems, strict=True):
            diagram = supernovae.calibrate(fit)
            assert diagram.calibration.by == by
            assert FlatLCDM(diagram).best_fit().cosmology.h0 == pytest.approx(fit.h0.mean, abs=0.6)
