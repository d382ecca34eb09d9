"""Imperfect raw data: host lines, few spectra, rest frames and uncertain explosion times."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import fastladder as fl
from fastladder.type2 import Explosion, Spectrum, fit_line, interpolate
from fastladder.type2.reduction.simulation import simulate_spectrum
from reference.type2 import evaluate_squared_exponential, predict_gp_mixture

EXPLOSION = Explosion(60_000.0)
DAYS = np.array([22.0, 27.0, 33.0, 41.0, 55.0])


@pytest.fixture(scope="module")
def supernova():
    return fl.type2.simulate_observations(fl.type2.simulate(1, 0))[0]


def rewrite_csv(path, change):
    change(pd.read_csv(path)).to_csv(path, index=False)


@pytest.mark.parametrize("has_errors", [True, False])
def test_narrow_host_lines_are_masked(has_errors):
    clean = simulate_spectrum(7000, 0.3, np.random.default_rng(0).standard_normal(800))
    x = clean.wavelength
    profiles = evaluate_squared_exponential(x, [4863, 6550, 6565, 6585.5], 4)
    flux = clean.flux + profiles @ [0.6, 0.3, 2, 0.9]
    spectrum = Spectrum(x, flux, clean.error if has_errors else None)
    alpha, beta = (fit_line(spectrum, line, draws=1000) for line in ("halpha", "hbeta"))
    assert (len(alpha.masked), len(beta.masked)) == (3, 1)
    assert abs(alpha.ae.q50 - 0.3) < 3 * alpha.ae.sd < 0.05
    assert abs(beta.velocity.q50 - 7000) < 3 * beta.velocity.sd
    assert fit_line(spectrum, "halpha", mask_host=False, draws=1000).ae.q50 < 0.25
    assert not fit_line(clean, "halpha", draws=1000).masked


@pytest.mark.parametrize("days", [[21, 59], [22, 45], [29, 50]])
def test_two_velocities_are_interpolated_by_power_law(days):
    days = np.array(days)
    arguments = "velocity", 60_000 + days, 7000 * (days / 30) ** -0.65, [100, 100], EXPLOSION, 0
    result = interpolate(*arguments).table.loc[30]
    assert abs(result["value"] - 7000) < 0.3 * result["error"]


def test_power_law_matches_dense_mixture():
    phases = np.array([30.0, 58.0])
    values = 9000 * np.exp(-DAYS / 70)
    result = interpolate(
        "velocity", 60_000 + DAYS, values, [100] * 5, EXPLOSION, 0, phases, reject=False
    )

    def evaluate_kernel(left, right, a, ell):
        return (
            a**2 * evaluate_squared_exponential(left, right, ell)
            + 1
            + np.outer(np.log(left / 30), np.log(right / 30))
        )

    cases = (
        (
            np.log(a * ell) - (a / 0.3) ** 2 / 2 - 5.62909 * np.log(ell) - 110.337 / ell,
            evaluate_kernel(DAYS, DAYS, a, ell) + np.diag((100 / values) ** 2),
            evaluate_kernel(DAYS, phases, a, ell),
            np.diag(evaluate_kernel(phases, phases, a, ell)),
        )
        for a, ell in itertools.product(np.geomspace(1e-3, 3, 30), np.geomspace(5, 300, 16))
    )
    mean, sd = predict_gp_mixture(np.log(values / 7000 * np.sqrt(DAYS / 30)), cases)
    log_residuals = np.log(result.draws / 7000 * np.sqrt(phases / 30))
    assert np.abs((log_residuals.mean(axis=0) - mean) / sd).max() < 0.06
    np.testing.assert_allclose(log_residuals.std(axis=0), sd, rtol=0.05)


def test_explosion_between_dates_is_uniform():
    explosion = Explosion.between(59_997, 60_003)
    offsets = explosion.draw_time_offsets(10_000, np.random.default_rng(0))
    assert (explosion.mjd, explosion.error) == pytest.approx((60_000, 3**0.5))
    assert (offsets.min(), offsets.max(), offsets.std()) == pytest.approx((-3, 3, 3**0.5), abs=0.03)
    with pytest.raises(fl.InputError, match="must follow the last non-detection"):
        Explosion.between(60_003, 59_997)


def test_settings_are_overridden_per_supernova(supernova, tmp_path):
    late = {"window": (32.0, 60.0), "explosion": Explosion.between(59_999, 60_001)}
    group = [
        supernova,
        replace(supernova, name="late", **late),
        replace(supernova, name="kept", extrapolate=True, correlated_noise=True, **late),
    ]
    loaded = fl.load_type2_folder(fl.export_type2_folder(group, tmp_path))
    assert [(sn.explosion, sn.window, sn.extrapolate, sn.correlated_noise) for sn in loaded] == [
        (sn.explosion, sn.window, sn.extrapolate, sn.correlated_noise) for sn in group
    ]
    result = fl.type2.measure(loaded, terms="velocity")
    assert list(result.left_out()) == ["late"]
    assert [len(reduction.interpolations["hbeta"].points) for reduction in result.reductions] == [
        5,
        3,
        3,
    ]
    assert result.reductions[2].interpolations["I"].points["phase"].min() > 32
    errors = result.lines.groupby("name")["error"].last()
    assert errors["late"] == errors[supernova.name] != errors["kept"]
    assert len(fl.plots.type2.interpolation(result, "kept").axes) == 2

    rewrite_csv(tmp_path / "supernovae.csv", lambda table: table.assign(first_detection=59_000))
    with pytest.raises(fl.InputError, match="row 3, column 'first_detection'"):
        fl.load_type2_folder(tmp_path)


def test_rest_frame_spectrum_requires_flux_frame(supernova, tmp_path):
    spectra = [epoch._replace(flux_calibrated=True) for epoch in supernova.spectra]
    fl.export_type2_folder([replace(supernova, spectra=spectra, photometry=None)], tmp_path)
    spectra_path = tmp_path / "spectra.csv"

    def load_first_epoch(change):
        rewrite_csv(spectra_path, change)
        return fl.load_type2_folder(tmp_path)[0].spectra[0]

    shifted_only = load_first_epoch(lambda table: table.assign(flux_frame="observer"))
    stretch = 1 + supernova.heliocentric_redshift
    np.testing.assert_allclose(shifted_only.spectrum.flux, stretch * spectra[0].spectrum.flux)
    older_export = load_first_epoch(lambda table: table.drop(columns="flux_frame"))
    assert not older_export.flux_in_doubt
    np.testing.assert_allclose(older_export.spectrum.flux, spectra[0].spectrum.flux)

    (tmp_path / "spectrum_001.dat").rename(tmp_path / "mine.dat")
    assert load_first_epoch(
        lambda table: table.replace("spectrum_001.dat", "mine.dat")
    ).flux_in_doubt
    with pytest.raises(fl.InputError, match=r"mine\.dat.*flux_frame"):
        fl.type2.measure(fl.load_type2_folder(tmp_path), passbands={"V": None, "I": None})
