"""Real spectra and tables, against an independent computation on the same files."""

import os
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import fastladder as fl
from fastladder.datasets.public.type2 import load_sn1999em_spectrum
from fastladder.type2 import Explosion, Model, fit_line, interpolate

pytestmark = pytest.mark.public_data("sn2")


@pytest.fixture
def data_directory():
    return Path(os.environ["FASTLADDER_DATA"], "sn2")


def test_de_jaeger_hubble_flow_matches_reference(data_directory):
    fit = Model(fl.load_type2(data_directory / "h0dn" / "sn2_hf.dat")).fit()
    assert fit.estimate("intercept")[:2] == pytest.approx((-1.0844, 0.0381), abs=1e-3)
    assert fit.statistics()["chi2"] == pytest.approx(85.38, abs=0.05)
    flow = fit.quality()["hubble_flow"]
    assert (flow["count"], flow["residual_sd"]) == pytest.approx((89, 0.369), abs=0.002)


@pytest.mark.parametrize(
    ("selection", "h0", "above", "below"),
    [
        ({"drop": "SN2023ixf"}, 74.93, 4.96, 4.65),
        ({"calibrators": "trgb"}, 72.01, 5.87, 5.43),
        ({"calibrators": "cepheid", "drop": "SN2023ixf"}, 80.70, 9.00, 8.10),
        ({}, 72.31, 4.47, 4.21),
    ],
)
def test_de_jaeger_h0_matches_reference(selection, h0, above, below):
    fit = Model(fl.load_type2("dejaeger-all").select(**selection), share_hosts=False).fit()
    assert fit.h0[2:] == pytest.approx((h0 - below, h0, h0 + above), abs=0.05)


def test_de_jaeger_sample_excludes_rejected_supernova():
    sample = fl.load_type2("dejaeger")
    assert Model(sample, share_hosts=False).fit().h0.q50 == pytest.approx(74.93, abs=0.05)
    assert sample.select(drop="SN2023ixf").fingerprint == sample.fingerprint


def test_de_jaeger_bootstrap_matches_reference():
    result = fl.type2.bootstrap(Model(fl.load_type2("dejaeger-all"), share_hosts=False))
    assert len(result.h0) == 24_310
    assert list(result.summary()["sd"]) == pytest.approx([4.348, 5.814], abs=0.005)
    flow = 0.0381 * np.log(10) / 5 * result.estimate().mean
    assert result.errors()["total"] == pytest.approx(np.hypot(4.348, flow), abs=0.02)


def test_sn1999em_lines_match_reference(data_directory):
    spectra = [load_sn1999em_spectrum(label) for label in ("p09", "p20", "p36", "p15")]
    beta, alpha = (
        [fit_line(spectrum, line) for spectrum in spectra] for line in ("hbeta", "halpha")
    )
    assert [fit.velocity.q50 for fit in beta[:3]] == pytest.approx([7682, 6296, 4039], abs=60)
    assert [fit.velocity.q50 for fit in alpha[:3]] == pytest.approx([9079, 7712, 5612], abs=100)
    assert [fit.ae.q50 for fit in alpha] == pytest.approx([0.370, 0.227, 0.186, 0.275], abs=0.01)
    assert not any(fit.flags for fit in beta + alpha)
    late = fl.read_spectrum(data_directory / "spectra" / "sn1999em.p75.dat").in_rest_frame(0.002392)
    assert fit_line(late).flags


@pytest.mark.parametrize(("amplitude", "width"), [(1, 1.5), (1, 6), (5, 3), (-0.3, 3)])
def test_sn1999em_ae_is_unbiased_by_host_lines(amplitude, width):
    clean = load_sn1999em_spectrum("p20")
    x = clean.wavelength
    max_flux = clean.flux[(x > 6400) & (x < 6650)].max()
    lines = np.exp(-0.5 * (np.subtract.outer(x, [6549, 6564, 6585]) / width) ** 2) @ [0.3, 1, 0.9]
    fit = fit_line(
        fl.type2.Spectrum(x, clean.flux + amplitude * max_flux * lines), "halpha", draws=1000
    )
    assert fit.masked
    assert fit.ae.q50 == pytest.approx(0.227, abs=0.007)


def test_sn2017eaw_lines_match_reference(data_directory):
    paths = sorted((data_directory / "spectra").glob("SN2017eaw_*"))
    spectra = [fl.read_spectrum(path).in_rest_frame(0.000133) for path in paths]
    velocities = [fit_line(spectrum).velocity.q50 for spectrum in spectra]
    assert velocities == pytest.approx([9474, 8799, 5990, 5384, 5093], abs=80)
    ratios = [fit_line(spectrum, "halpha").ae.q50 for spectrum in spectra]
    assert ratios == pytest.approx([0.388, 0.303, 0.183, 0.177, 0.168], abs=0.01)


def test_flat_source_has_expected_vega_magnitudes():
    wavelength = np.arange(3000.0, 10_000.0, 2.0)
    flat = fl.type2.Spectrum(wavelength, 3631e-23 * 2.99792458e18 / wavelength**2)
    magnitudes = [fl.load_passband(band).magnitude(flat)[0] for band in "BVRI"]
    assert magnitudes == pytest.approx([0.136, 0.023, -0.160, -0.401], abs=0.003)


def test_interpolated_velocities_match_reference(data_directory):
    table = pd.read_csv(
        data_directory / "tables/SN1999em_velocities_leonard_et_al_2002.txt", sep=" "
    )
    day, velocity, error = table.query("v_Hbeta > 0")[["day", "v_Hbeta", "verr_Hbeta"]].T.values
    arguments = day + 51480.44, velocity, error, Explosion(51476.5), 0.002392, [30, 43]
    default = interpolate("velocity", *arguments).table["value"]
    assert list(default) == pytest.approx([5851, 4348], abs=100)
    draws = interpolate("velocity", *arguments, reject=False, power_law=False).draws
    assert draws.mean(axis=0) == pytest.approx([5851, 4348], abs=100)
    assert draws.std(axis=0) == pytest.approx([69, 86], rel=0.1)


@pytest.mark.parametrize(
    ("columns", "mean", "sd"),
    [([(35, 40), (41, 46)], 13.117, 0.013), ([(69, 74), (75, 79)], 12.284, 0.008)],
)
def test_interpolated_magnitudes_match_reference(data_directory, columns, mean, sd):
    path = data_directory / "photometry" / "SN2017eaw_photometry_apjab1136f2.txt"
    table = pd.read_fwf(path, skiprows=29, header=None, colspecs=[(13, 22), *columns]).dropna()
    draws = interpolate("magnitude", *table.T.values, Explosion(57885.5), 0.000133).draws
    assert draws.mean() == pytest.approx(mean, abs=0.015)
    assert draws.std() == pytest.approx(sd, rel=0.15)


def _read_numbers_by_name(path):
    """Return the numbers in each other cell, for each row whose name starts with a year."""
    rows = (line.split("\t") for line in path.read_text().splitlines() if re.match(r"\d{4}", line))
    number = re.compile(r"(?<![\^\d])(?<!or)-?\d+\.?\d*")
    return {
        name: [list(map(float, number.findall(cell))) for cell in cells] for name, *cells in rows
    }


def _compute_alpha_quantiles(table):
    """Return the quantiles of alpha, from the posterior on a grid in M, alpha and log scatter."""
    slopes = np.linspace(-2, 6, 81)
    absolute_magnitude, slope, scatter = np.ix_(
        np.linspace(-17, -15.9, 23), slopes, np.logspace(-0.5, 0, 26)
    )
    log_likelihood = sum(
        stats.norm.logpdf(
            row.m - row.mu,
            absolute_magnitude - slope * np.log10(row.v / table["v"].mean()),
            np.sqrt(row.m_err**2 + (slope * row.v_err / row.v / np.log(10)) ** 2 + scatter**2),
        )
        for row in table.itertuples()
    )
    mass = special.softmax(log_likelihood).sum(axis=(0, 2))
    return tuple(np.interp(special.ndtr([-1, 0, 1]), mass.cumsum() - mass / 2, slopes))


def test_velocity_only_fit_matches_grid_posterior(data_directory):
    velocities = _read_numbers_by_name(
        data_directory / "tables" / "Gutierrez_Velocities_day_50_ascii.txt"
    )
    rows = []
    for name, cells in _read_numbers_by_name(
        data_directory / "tables" / "A14_param_apj493838t6_ascii.txt"
    ).items():
        modulus, end, slope, length = cells[0], cells[5], cells[8], cells[10]
        if name in velocities and all([velocities[name][2], end, slope, length]):
            absolute = end[0] - slope[0] * (length[0] - 50) / 100
            rows.append((absolute + modulus[0], end[1], modulus[0], 0.0, *velocities[name][2]))
    table = pd.DataFrame(rows, columns=["m", "m_err", "mu", "mu_err", "v", "v_err"])
    fit = Model(fl.type2.Sample.from_table(table), hierarchical=False).fit(40_000)
    assert len(table) == 59
    assert fit.estimate("alpha")[2:] == pytest.approx(_compute_alpha_quantiles(table), abs=0.03)
    scatter = 10 ** fit.medians["log10_scatter_calibrators"]
    assert (fit.medians["M"], scatter) == pytest.approx((-16.43, 0.73), abs=0.02)

    split_table = table.assign(
        calibrator=table["mu"] < 33, z=10 ** (table["mu"] / 5 - 5) * 73 / 3e5
    )
    split_fit = Model(fl.type2.Sample.from_table(split_table), hierarchical=False).fit(2000)
    test = fl.type2.compare_samples(split_fit, draws=10).loc["velocity"]
    assert (test["D"], test["p_value"]) == pytest.approx((0.4776, 0.00512), abs=1e-4)


def test_type2_study_has_expected_statuses():
    table = fl.studies.reproduce("type2").set_index("name")
    assert table.loc["fiducial.H0", ["published", "status"]].tolist() == [70.6, "no-data"]
    differences = (table["computed"] - table["published"]).abs()
    assert set(table["status"].filter(like="sn1999em")) == {"differs"}
    assert (differences.filter(regex=r"\.h(alpha|beta)$") < 400).all()
    other_setup = ["de-jaeger.H0", "de-jaeger.trgb.H0"]
    assert table.index[table["status"] == "other-setup"].tolist() == other_setup
    assert (differences[other_setup] < [2.5, 2.0]).all()
    assert table.at["de-jaeger.hubble_flow", "status"] == "circular"
    assert set(table["status"][["mean-velocity.day-30", "bootstrap.multisets"]]) == {"agrees"}
    scatter = table.loc["de-jaeger.intrinsic_scatter"]
    assert (scatter["status"], 0.26 < scatter["computed"] < 0.29) == ("differs", True)
    magnitudes = table["computed"].filter(regex=r"\.[VI]$")
    assert list(magnitudes) == pytest.approx([13.855, 13.917, 13.482, 13.493], abs=0.005)
    assert table.loc["mean-velocity.day-30", "computed"] == pytest.approx(7103, abs=1)
