"""Line fits, interpolation and photometry on simulated data, against dense references."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from scipy import integrate, signal

import fastladder as fl
from fastladder.plots.type2 import phase_scan as phase_scan_figure
from fastladder.type2 import Epoch, Explosion, Passband, Spectrum, fit_line, interpolate
from fastladder.type2.reduction.simulation import simulate_spectrum
from fastladder.type2.reduction.spectrum import compute_simpson_weights
from reference.type2 import evaluate_squared_exponential, predict_gp_mixture

EXPLOSION = Explosion(60_000.0)
DAYS = np.array([22.0, 27.0, 33.0, 41.0, 55.0])


def draw_noise(seed):
    return np.random.default_rng(seed).standard_normal(800)


def test_line_fits_have_standard_normal_pulls():
    pulls = []
    for seed in range(20):
        spectrum = simulate_spectrum(7000, 0.3, draw_noise(seed))
        beta, alpha = (fit_line(spectrum, line, draws=1000) for line in ("hbeta", "halpha"))
        assert not beta.flags + alpha.flags
        pulls.append(
            [(beta.velocity.q50 - 7000) / beta.velocity.sd, (alpha.ae.q50 - 0.3) / alpha.ae.sd]
        )
    assert np.abs(np.mean(pulls, axis=0)).max() < 0.8
    assert np.std(pulls, axis=0) == pytest.approx([1, 1], abs=0.45)


@pytest.mark.parametrize("correlated", [False, True])
def test_line_curves_match_dense_mixture(correlated, monkeypatch):
    monkeypatch.setattr("fastladder.type2.reduction.lines._PLOT_CURVE_COUNT", 10_000)
    full = simulate_spectrum(7000, 0.3, 3 * draw_noise(0))
    spectrum = Spectrum(full.wavelength[::3], full.flux[::3], 2 * full.error[::3])
    fit = fit_line(spectrum, correlated_noise=correlated)
    x, y, targets = fit.pixels.wavelength, fit.pixels.flux, fit.wavelength[::20]
    lags = np.sqrt(3) * np.abs(np.subtract.outer(x, x))
    short_kernels = [(0.0, 0.0)]
    if correlated:
        pairs = itertools.product(np.geomspace(3e-4, 0.2, 18), np.geomspace(9, 36, 7)[1::2])
        short_kernels = [
            (np.log(a) - 50 * a**2, a**2 * (1 + lags / ell) * np.exp(-lags / ell))
            for a, ell in pairs
        ]
    cases = (
        (
            log_mass + np.log(a * ell) - a**2 / 2 - 3.93854 * np.log(ell) - 207.543 / ell,
            a**2 * evaluate_squared_exponential(x, x, ell)
            + short_kernel
            + np.diag(fit.pixels.error**2),
            a**2 * evaluate_squared_exponential(x, targets, ell),
            a**2,
        )
        for (log_mass, short_kernel), a, ell in itertools.product(
            short_kernels, np.geomspace(0.1, 3, 9), np.geomspace(20, 2000, 22)
        )
    )
    mean, sd = predict_gp_mixture(y, cases)
    curves = fit.curves[:, ::20]
    assert np.abs((curves.mean(axis=0) - mean) / sd).max() < 0.1
    np.testing.assert_allclose(curves.std(axis=0), sd, rtol=0.08)


def test_second_kernel_calibrates_errors_under_correlated_noise():
    pulls = []
    for seed in range(8):
        correlated_noise = signal.lfilter([1.5], [1, -0.8], draw_noise(seed))
        spectrum = simulate_spectrum(7000, 0.3, correlated_noise)
        fits = (
            fit_line(spectrum, correlated_noise=enabled, draws=1000) for enabled in (False, True)
        )
        pulls.append([(fit.velocity.q50 - 7000) / fit.velocity.sd for fit in fits])
    one_kernel_rms, two_kernel_rms = np.sqrt(np.mean(np.square(pulls), axis=0))
    assert two_kernel_rms < 1.6 < 2 < one_kernel_rms


def test_missing_errors_are_estimated():
    spectrum = simulate_spectrum(7000, 0.3, draw_noise(0))
    assert np.median(Spectrum(spectrum.wavelength, spectrum.flux).error) == pytest.approx(
        0.01, rel=0.15
    )


def test_unreliable_line_fits_are_flagged():
    x = np.arange(4500.0, 5000.0, 2.0)
    errors = np.full(len(x), 0.02)
    falling = fit_line(Spectrum(x, 2 - evaluate_squared_exponential(x, 4870, 80), errors))
    assert falling.flags == ("minimum at the edge of the search",)
    troughs = evaluate_squared_exponential(x, [4660, 4790], 20).sum(axis=1)
    double = fit_line(Spectrum(x, 1 - 0.3 * troughs, errors))
    assert double.flags == ("several minima",)


def test_fit_line_rejects_invalid_spectra():
    valid = simulate_spectrum(7000, 0.3, draw_noise(0))
    x, y, retained = valid.wavelength, valid.flux, abs(valid.wavelength - 4700) > 40
    for spectrum, message in [
        (Spectrum(x / 10, y), "covers 440 to 679.7 Angstrom"),
        (Spectrum(x[retained], y[retained]), "a gap in the window of hbeta"),
        (Spectrum(x, y, 0 * y), "errors above zero"),
        (Spectrum(x, -y), "positive flux"),
    ]:
        with pytest.raises(fl.InputError, match=message):
            fit_line(spectrum)


def evaluate_cubic_kernel(left, right, length):
    return (np.multiply.outer(left, right) + length**2) ** 3


@pytest.mark.parametrize(
    ("quantity", "values", "error", "kernel", "amplitudes", "scale"),
    [
        (
            "velocity",
            9000 * np.exp(-DAYS / 70),
            100,
            evaluate_squared_exponential,
            (500, 2e4),
            2500,
        ),
        ("ae", 0.5 * np.exp(-DAYS / 50), 0.01, evaluate_cubic_kernel, (1e-9, 1e-3), 0.5),
        ("magnitude", 17 + 0.02 * DAYS, 0.03, evaluate_squared_exponential, (1e-3, 10), 1.5),
    ],
)
def test_interpolation_matches_dense_mixture(quantity, values, error, kernel, amplitudes, scale):
    phases, magnitude = np.array([30.0, 48.0]), quantity == "magnitude"
    arguments = 60_000 + 1.05 * DAYS, values, [error] * 5, EXPLOSION, 0.05, phases
    result = interpolate(quantity, *arguments, reject=False, power_law=False)
    white_variances, constant_variance = (
        (np.geomspace(2e-5, 0.4, 25)[1::2], 100.0) if magnitude else ([0.0], 0.0)
    )
    grid = itertools.product(
        white_variances, np.geomspace(*amplitudes, 30), np.geomspace(5, 300, 16)
    )
    cases = (
        (
            np.log(a * ell) - (a / scale) ** 2 / 2 + (-5.62909 * np.log(ell) - 110.337 / ell),
            a**2 * kernel(DAYS, DAYS, ell)
            + constant_variance
            + (error**2 + white_variance) * np.eye(5),
            a**2 * kernel(DAYS, phases, ell) + constant_variance,
            a**2 * np.diag(kernel(phases, phases, ell)) + constant_variance,
        )
        for white_variance, a, ell in grid
    )
    mean, sd = predict_gp_mixture(values - 18 * magnitude, cases)
    assert np.abs((result.draws.mean(axis=0) - 18 * magnitude - mean) / sd).max() < 0.06
    np.testing.assert_allclose(result.draws.std(axis=0), sd, rtol=0.1)


def test_explosion_time_error_is_propagated():
    days = np.arange(21.0, 60.0, 2.0)
    arguments = "velocity", 60_000 + 1.25 * days, 9000 - 80 * days, np.full(len(days), 5.0)
    row = interpolate(*arguments, Explosion(60_000, 2.0), 0.25, 40).table.loc[40]
    assert (row["value"], row["error"]) == pytest.approx((5800, 80 * 2 / 1.25), abs=6)
    late = Explosion.from_samples([60_000, 60_000, 60_005])
    assert interpolate(*arguments, late, 0.25, 40).draws.mean() == pytest.approx(
        5800 - 320 / 3, abs=6
    )


def test_rising_velocity_drops_first_point():
    result = interpolate(
        "velocity",
        60_000 + DAYS,
        [5000, 7000, 6400, 5700, 4800],
        [30] * 5,
        EXPLOSION,
        0,
        [24, 30, 58],
    )
    assert (result.dropped, len(result.points)) == (1, 4)
    assert (np.diff(result.draws) < 0).all()
    assert list(result.table["extrapolated"]) == [True, False, True]
    with pytest.raises(fl.InputError, match="No physical curve"):
        interpolate("velocity", 60_000 + DAYS, 200 * DAYS, [30] * 5, EXPLOSION, 0)
    with pytest.raises(fl.InputError, match="1 points of ae"):
        interpolate("ae", [60_010, 60_030], [0.3, 0.2], [0.01, 0.01], EXPLOSION, 0)


@pytest.fixture(scope="module")
def passbands():
    """Triangular passbands, with a flat spectrum as Vega."""
    vega = Spectrum(np.arange(4000.0, 7001.0, 5.0), np.ones(601))
    edges = {"V": [5000, 5300, 5600], "I": [5600, 5900, 6200]}
    return {
        k: Passband(k, np.array(x, float), np.array([0, 1.0, 0]), vega) for k, x in edges.items()
    }


def test_synthetic_magnitude_and_error_match_reference(passbands):
    generator = np.random.default_rng(0)
    x = np.cumsum(generator.uniform(2, 4, 601)) + 4500
    np.testing.assert_allclose(
        compute_simpson_weights(x) @ np.sin(x / 50), integrate.simpson(np.sin(x / 50), x=x)
    )
    magnitude, error = passbands["V"].magnitude(Spectrum(x, 53 / x, np.full(601, 1e-3)))
    assert magnitude == pytest.approx(5.03, abs=1e-4)
    perturbed = [
        passbands["V"].magnitude(Spectrum(x, generator.normal(53 / x, 1e-3)))[0] for _ in range(300)
    ]
    assert np.std(perturbed) == pytest.approx(error, rel=0.12)
    with pytest.raises(fl.InputError, match="the I band needs 5600 to 6200"):
        passbands["I"].magnitude(Spectrum(x[:400], x[:400]))


@pytest.fixture(scope="module")
def truth():
    return fl.type2.simulate(6, 3, survey=fl.type2.Survey(ae=(0.3, 0.05, 0.01)))


@pytest.fixture(scope="module")
def supernovae(truth):
    return fl.type2.simulate_observations(truth)


@pytest.fixture(scope="module")
def measured(supernovae, tmp_path_factory):
    directory = tmp_path_factory.mktemp("raw")
    fl.export_type2_folder(supernovae, directory)
    return fl.type2.measure(fl.load_type2_folder(directory), [20.5, 30, 40, 52])


def test_measurement_of_exported_directory_recovers_truth(measured, truth):
    sample = measured.sample(30)
    assert (len(sample), sample.simulated) == (9, True)
    np.testing.assert_array_equal(sample["modulus"], truth["modulus"])
    for name in ("magnitude", "colour", "velocity", "ae"):
        assert np.abs((sample[name] - truth[name]) / sample[f"{name}_error"]).max() < 3.5, name
    assert (sample["magnitude_colour_covariance"] < 0).all()  # V and I are independent
    assert "do not bracket day 20.5" in measured.left_out(20.5)["simulated-1"]


def test_phase_scan_matches_direct_fits(measured):
    scan = fl.type2.phase_scan(measured, draws=2000, terms="velocity")
    assert list(scan.table.index[:2]) == [30, 40]
    direct = fl.type2.Model(measured.sample(40), terms="velocity").fit(2000)
    assert (scan.table.loc[40, "H0"], scan.table.loc[40, "mse"]) == (direct.h0.q50, direct.mse)
    complete_phases = scan.spread().loc["all"]
    assert (complete_phases["phases"], complete_phases["sd"]) == (2, scan.table["H0"][:40.0].std())
    assert len(phase_scan_figure(scan).axes) == 5


def test_magnitudes_are_derived_from_spectra(supernovae, passbands):
    def scale_epoch(epoch, factor, days=0.0):
        spectrum = epoch.spectrum
        dimmed = Spectrum(spectrum.wavelength, factor * spectrum.flux, factor * spectrum.error)
        return Epoch(epoch.mjd + days, dimmed, flux_calibrated=True, grey_error=0.05)

    first = supernovae[0]
    spectra = [scale_epoch(epoch, 1e-7) for epoch in first.spectra] + [
        scale_epoch(first.spectra[1], 1e-7, 0.01)
    ]
    pair = [
        replace(first, spectra=spectra, photometry=None),
        replace(supernovae[1], photometry=None),
    ]
    result = fl.type2.measure(pair, terms="colour", passbands=passbands)
    (row,) = result.table().to_dict("records")
    assert (row["magnitude"], row["colour"]) == pytest.approx((17.53, 0), abs=0.01)
    assert row["colour_error"] < 0.015 < row["magnitude_error"]  # grey errors cancel in a colour
    assert len(result.reductions[0].interpolations["I"].points) == 5
    assert "no light curve or flux-calibrated spectrum" in result.left_out()["simulated-2"]


def test_flagged_spectra_are_excluded(supernovae):
    first = supernovae[0]
    short = Epoch(first.spectra[1].mjd + 1, Spectrum([5000, 5001, 5002], [1, 2, 1]), "short")
    result = fl.type2.measure([replace(first, spectra=[*first.spectra, short])], terms="velocity")
    assert list(result.lines.query("flag != ''")["spectrum"]) == ["short"]
    assert len(result.reductions[0].interpolations["hbeta"].points) == 5


@pytest.mark.parametrize(
    "text",
    [
        "4000 1.5\n4001 2e-1\n4002 3\n",
        "# comment\r\nwavelength,flux\r\n4002,3\r\n4001, 0.2\r\n4000,1.5\r\n4003,nan\r\n",
        "\ufeff1999em on 3 November\n\n4000;1,5\n4001;0,2\n4002;3\n;\n",
    ],
)
def test_read_spectrum_accepts_text_format_variants(tmp_path, text):
    (tmp_path / "x.dat").write_bytes(text.encode())
    spectrum = fl.read_spectrum(tmp_path / "x.dat")
    assert (list(spectrum.wavelength), list(spectrum.flux)) == ([4000, 4001, 4002], [1.5, 0.2, 3])


@pytest.mark.parametrize(
    ("header", "pixel"),
    [("flux,wavelength,error", (2, 1, 4)), ("# wave (A), flux, ivar", (1, 2, 0.5))],
)
def test_read_spectrum_identifies_columns_by_name(tmp_path, header, pixel):
    (tmp_path / "x.csv").write_text(f"{header}\n1,2,4\n5,5,5\n6,6,6\n")
    spectrum = fl.read_spectrum(tmp_path / "x.csv")
    assert (spectrum.wavelength[0], spectrum.flux[0], spectrum.error[0]) == pixel


def test_read_spectrum_uses_sccala_error_file_and_names_invalid_row(tmp_path):
    (tmp_path / "x.dat").write_text("4000 1\n4001 2\n4002 3\n")
    (tmp_path / "x_error.dat").write_text("4000 0.1\n4001 0.2\n4002 0.3\n")
    assert list(fl.read_spectrum(tmp_path / "x.dat").in_rest_frame(1).error) == [0.2, 0.4, 0.6]
    (tmp_path / "x.dat").write_text("4000 1\n4001 ?\n4002 3\n")
    with pytest.raises(fl.InputError, match=r"x\.dat, row 2"):
        fl.read_spectrum(tmp_path / "x.dat")


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("spectra.csv", ",rest,", ",,", "row 2, column 'frame'"),
        ("spectra.csv", "spectrum_002", "absent", "row 3, column 'file'"),
        ("photometry.csv", "simulated-2", "other", "column 'name': 'other' is not in"),
        ("supernovae.csv", "simulated-2", "simulated-1", "row 3, column 'name'"),
    ],
)
def test_invalid_directory_error_names_cell(supernovae, tmp_path, file, old, new, message):
    fl.export_type2_folder(supernovae[:2], tmp_path)
    (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, new))
    with pytest.raises(fl.InputError, match=f"{file}.*{message}"):
        fl.load_type2_folder(tmp_path)
