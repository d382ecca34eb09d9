"""Synthetic data in the formats of real files, with expected values from NumPy reference fits."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from astropy.io import fits
from astropy.table import Table

import fastladder as fl
from fastladder.cosmography.lcdm import FlatLCDM
from fastladder.ladder.data.schema import Kind

CASES = Path(__file__).parent / "cases"
SUPERNOVAE_ONLY_FLAGS = ("--lenses", "none", "--bao", "none", "--mocks", 0)


@pytest.fixture
def enter_case(tmp_path, monkeypatch):
    """A function that changes into a copy of a case's directory, with one edit to its settings."""

    def enter_directory(name, old="", new=""):
        monkeypatch.chdir(shutil.copytree(CASES / name, tmp_path / name))
        if old or new:
            text = Path("ladder.toml").read_text()
            assert old in text
            Path("ladder.toml").write_text(text.replace(old, new, 1))

    return enter_directory


def run_fit(cli, *options):
    process = cli("fit", "ladder.toml", "--json", *options)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.parametrize(
    ("name", "old", "new", "h0"),
    [
        ("cepheid_colour", "", "", 70.106),
        ("cepheid_colour", "", "reddening = 0.386\n", 70.106),
        ("cepheid_colour", "", "reddening = 0\n", 67.527),
        ("deluxetable", "", "", 70.106),
        ("ruled_header", '"sigma"', "9", 70.106),
        ("host_alias", "", "", 75.605),
        ("pantheon_plus_flow", "", "", 72.282),
        ("pantheon_plus_flow", "[col", "[keep.hubble_flow]\nUSED_IN_SH0ES_HF = 1\n[col", 72.282),
        ("pantheon_plus_flow", "[col", "[keep.hubble_flow]\nzHD = [0.023, 0.15]\n[col", 72.282),
    ],
)
def test_ladder_case_gives_expected_h0(cli, enter_case, name, old, new, h0):
    enter_case(name, old, new)
    assert run_fit(cli)["H0"]["q50"] == pytest.approx(h0, abs=6e-4)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("ruled_header", "", "", "2 columns called sigma. For error, .* 7 or 9"),
        ("one_galaxy", "", "", r'fill = \{ host = "LMC" \}'),
        ("cepheid_colour", "colour", "colur", "Did you mean 'colour'"),
        ("cepheid_colour", "columns.cepheids", "columns.cepheid", "Did you mean 'cepheids'"),
        ("cepheid_colour", '"V-I"', '"Per"', "no reddening is set"),
        ("pantheon_plus_flow", "redshift", 'peculiar_velocity = "VPEC"\nredshift', "twice"),
        ("pantheon_plus_flow", "flow_covariance", "flow_inverse_covariance", "implausibly large"),
    ],
)
def test_ambiguous_settings_raise_with_remedy(enter_case, name, old, new, message):
    enter_case(name, old, new)
    with pytest.raises(fl.InputError, match=message):
        fl.load("ladder.toml")


def test_flow_systematics_are_added_to_errors(cli, enter_case):
    enter_case("pantheon_plus_flow", 'flow_covariance = "sn.cov"', 'flow_systematics = "sys.npy"')
    errors = np.loadtxt("sn.dat", skiprows=1, usecols=5)
    np.save("sys.npy", np.loadtxt("sn.cov")[1:].reshape(32, 32) - np.diag(errors**2))
    assert run_fit(cli)["H0"]["q50"] == pytest.approx(72.282, abs=6e-4)


def test_result_lists_used_and_ignored_columns(cli, enter_case):
    enter_case("deluxetable")
    stars = run_fit(cli, "--reddening", 0.386)["provenance"]["data"]["columns"][0]
    assert stars["used"] == ["Field", "P", "V-I", "F160W", "sigma_tot", "[O/H]"]
    assert stars["passed_over"] == ["RA", "Dec", "Id", "sigma", "Note"]
    assert "ignored RA, Dec, Id" in cli("fit", "ladder.toml").stdout


def test_export_keeps_colours_and_applies_reddening_once(enter_case):
    enter_case("cepheid_colour")
    ladder = fl.load("ladder.toml")
    stars = fl.read_table("stars.fits")
    np.testing.assert_array_equal(ladder.rows["colour"][:30], stars["V-I"])
    copy = fl.export(ladder, "copy")
    np.testing.assert_allclose(fl.load(copy).y, ladder.y)
    pd.testing.assert_frame_equal(fl.load(copy).rows, ladder.rows, check_like=True)
    other = fl.load(copy, reddening=0.5)
    np.testing.assert_allclose(other.y[:30], stars["F160W"] - 0.5 * stars["V-I"])


def test_unused_distance_gives_warning(enter_case):
    enter_case("host_alias")
    Path("distances.csv").write_text(Path("distances.csv").read_text().replace("NGC 3627", "Leo"))
    assert "leo has no effect" in fl.load("ladder.toml").source.caution
    settings = Path("ladder.toml").read_text()
    aliased = '{ file = "distances.csv", aliases = { Leo = "M66" } }'
    settings = settings.replace('"distances.csv"', aliased)
    Path("ladder.toml").write_text(settings + "[priors]\nmu_n3627 = { low = 20, high = 40 }\n")
    ladder = fl.load("ladder.toml")
    assert (ladder.source.caution, list(ladder.priors)) == ("", ["mu_m66"])


def test_single_galaxy_accepts_cepheid_table():
    names = {"magnitude": "mWH", "error": "e_mWH"}
    stars = fl.read_table(CASES / "one_galaxy" / "lmc.fits", columns=names)
    mode = fl.single_galaxy(stars, robust=False, scatter=0).fit().mode
    np.testing.assert_allclose(mode[["A", "b_W"]], [12.5729, -3.2985], atol=6e-5)


def test_load_concatenates_cepheid_files(enter_case):
    file_list = """[
        { file = "lmc.fits", fill = { host = "LMC", metallicity = -0.3 } },
        "../pantheon_plus_flow/cepheids.csv",
    ]"""
    enter_case("pantheon_plus_flow")
    enter_case("one_galaxy", '"lmc.fits"', file_list)
    head, _, names = Path("ladder.toml").read_text().partition("[columns.cepheids]")
    column_map = ", ".join(names.strip().splitlines())
    Path("ladder.toml").write_text(head.replace(" fill", f" columns = {{ {column_map} }}, fill"))
    ladder = fl.load("ladder.toml")
    assert ladder.get_row_mask(Kind.CEPHEID).sum() == 45
    mode = fl.single_galaxy(ladder, "lmc", robust=False, scatter=0).fit().mode
    np.testing.assert_allclose(mode[["A", "b_W"]], [12.5729, -3.2985], atol=6e-5)


@pytest.mark.parametrize(
    ("name", "table", "option", "matrix", "omega_m", "chi2"),
    [
        ("bordered_fits", "mu.fits", None, None, 0.2362, 30.75),
        ("gzipped", "hd.csv", "systematics", "sys.txt.gz", 0.2363, 30.57),
        ("gzipped", "fits.FITRES.gz", "systematics", "sys.txt.gz", 0.2363, 30.57),
        ("packed_inverse", "hd.csv", "covariance", "total.npz", 0.2363, 30.57),
        ("packed_inverse", "hd.csv", "inverse_covariance", "total.npz", 0.2363, 30.57),
        ("pantheon_plus_table", "sn.dat", "covariance", "sn.cov", 0.2363, 30.57),
    ],
)
def test_supernova_case_gives_expected_fit(
    cli, enter_case, name, table, option, matrix, omega_m, chi2
):
    enter_case(name)
    sample = fl.load_supernovae(table, **({option: matrix} if option else {}))
    best = FlatLCDM(sample.calibrate()).best_fit()
    assert best.cosmology.omega_m == pytest.approx(omega_m, abs=6e-5)
    assert best.chi2 == pytest.approx(chi2, abs=6e-3)
    flags = [f"--{option.replace('_', '-')}", matrix] if option else []
    printed = cli("cosmography", table, *flags, *SUPERNOVAE_ONLY_FLAGS).stdout
    assert f"Omega_m = {omega_m:.3f}" in printed
    assert f"chi2 = {best.chi2:.1f}" in printed
    assert ("M_B = -19.325" in printed) == (name == "pantheon_plus_table")


def test_inverse_passed_as_covariance_raises(cli, enter_case):
    enter_case("packed_inverse")
    inverse = np.zeros((30, 30))
    inverse[np.triu_indices(30)] = np.load("total.npz")["cov"]
    np.savetxt("square.txt", inverse + np.triu(inverse, 1).T)
    for flags in (["--covariance"], ["--systematics"], ["--columns", "error=", "--covariance"]):
        assert (
            "inverse"
            in cli("cosmography", "hd.csv", *flags, "square.txt", *SUPERNOVAE_ONLY_FLAGS).stderr
        )
    process = cli(
        "cosmography", "hd.csv", "--inverse-covariance", "square.txt", *SUPERNOVAE_ONLY_FLAGS
    )
    assert "chi2 = 30.6" in process.stdout
    np.savetxt("wide.txt", 25 * np.linalg.inv(np.loadtxt("square.txt")))
    assert (
        "Caution: a chi2 of 1.22"
        in cli("cosmography", "hd.csv", "--covariance", "wide.txt", *SUPERNOVAE_ONLY_FLAGS).stdout
    )


def test_supernova_cut_applies_to_matrix_and_keeps_calibrators(cli, enter_case):
    enter_case("pantheon_plus_table")
    sample = fl.load_supernovae("sn.dat", covariance="sn.cov", keep={"zHD": (0.03, None)})
    retained_indices = np.r_[0, 1, 4:32]
    matrix = np.loadtxt("sn.cov")[1:].reshape(32, 32)
    np.testing.assert_allclose(
        sample.noise.matrix(), matrix[np.ix_(retained_indices, retained_indices)], atol=1e-9
    )
    process = cli("cosmography", "sn.dat", "--keep", "redshift=0.03:", *SUPERNOVAE_ONLY_FLAGS)
    assert "kept 30 of 32 rows" in process.stdout


def test_load_supernovae_accepts_des_headings_and_large_errors(enter_case):
    enter_case("gzipped")
    table = pd.read_csv("hd.csv")
    table.loc[3, "error"] = 450.0
    table.set_axis(["CID", "zHD", "zHEL", "MU", "MUERR_FINAL"], axis=1).to_csv("des.csv")
    sample = fl.load_supernovae("des.csv")
    np.testing.assert_array_equal(sample.magnitude, fl.load_supernovae("hd.csv").magnitude)
    np.testing.assert_allclose(sample.noise.variances, table["error"] ** 2)


def test_load_lenses_summarises_chain(cli, enter_case):
    enter_case("lens_chain")
    command = ("cosmography", "example", "--bao", "none", "--lenses", "chain.csv", "--mocks", 0)
    assert "--lens-redshifts" in cli(*command).stderr
    assert "summarised 400 samples" in cli(*command, "--lens-redshifts", 0.5, 1.5).stdout
    entry = '{{ file = "chain.csv", fill = {{ name = "{}", z_lens = 0.5, z_source = 1.5 }} }}'
    Path("lenses.toml").write_text(f"table = [{entry.format('A')}, {entry.format('B')}]")
    for lenses in (fl.load_lenses("chain.csv", redshifts=(0.5, 1.5)), fl.load_lenses(".")):
        last = lenses.to_table().iloc[-1]
        for name, centre, plus, minus in (
            ("d_dt", 3995.2, 272.1, 246.6),
            ("d_lens", 1212.5, 233.8, 179.9),
        ):
            ends = last[name] + last[f"{name}_plus"], last[name] - last[f"{name}_minus"]
            np.testing.assert_allclose(ends, [centre + plus, centre - minus], atol=0.11)


@pytest.mark.parametrize(
    ("file", "expected_error"),
    [("columns/sn.ascii", 1e-17), ("fits/sn.fits", None), ("variance/sn.ascii", 1e-17)],
)
def test_spectrum_case_gives_expected_velocity(cli, file, expected_error):
    process = cli("type2", "line", CASES / f"spectrum_{file}", "--redshift", 0, "--json")
    assert json.loads(process.stdout)["hbeta"]["velocity"]["q50"] == pytest.approx(6942, abs=100)
    spectrum = fl.read_spectrum(CASES / f"spectrum_{file}")
    if expected_error is None:  # the file holds only the flux
        assert spectrum.given_error is None
    else:
        assert spectrum.given_error is not None
        np.testing.assert_allclose(spectrum.given_error, expected_error, rtol=1e-12)


def test_photometry_omits_upper_limits(cli, enter_case):
    enter_case("photometry_limits")
    record = json.loads(cli("type2", "measure", ".", "--phase", 35, "--json").stdout)
    (row,) = record["table"]
    assert [row["magnitude"], row["colour"]] == pytest.approx([13.2, 0.8], abs=0.002)
    assert record["provenance"]["data"]["columns"][2]["notes"] == ["upper limits left out: rows 2"]


def test_photometry_accepts_column_per_band(enter_case):
    enter_case("photometry_limits")
    (before,) = fl.load_type2_folder(".")
    wide = before.photometry.pivot(index="mjd", columns="band", values="magnitude")
    lines = [f"{mjd + 2400000.5} {v} 0.02 {i} 0.02 99 99" for mjd, (i, v) in wide.iterrows()]
    Path("wide.txt").write_text("\n".join(["JD V e_V Imag e_Imag i i_err", *lines]))
    Path("type2.toml").write_text('photometry = "wide.txt"')
    (after,) = fl.load_type2_folder(".")
    points = [sn.photometry.sort_values(["band", "mjd"]).to_dict("list") for sn in (before, after)]
    assert points[0] == points[1]


def test_load_type2_accepts_us_spelling_and_column_map(cli, tmp_path):
    table = fl.load_type2().table.assign(magnitude_colour_covariance=-1e-4)
    table.to_csv(tmp_path / "uk.csv")
    table.rename(columns=lambda name: name.replace("colour", "color")).to_csv(tmp_path / "us.csv")
    table.rename(columns={"magnitude": "I", "velocity": "vHb"}).to_csv(tmp_path / "own.csv")
    british = fl.load_type2(tmp_path / "uk.csv")
    assert (british["magnitude_colour_covariance"] == -1e-4).all()
    assert fl.load_type2(tmp_path / "us.csv").fingerprint == british.fingerprint
    names = {"magnitude": "I", "velocity": "vHb"}
    assert fl.load_type2(tmp_path / "own.csv", columns=names).fingerprint == british.fingerprint
    process = cli("type2", "fit", tmp_path / "own.csv", "--columns", "magnitud=I")
    assert "Did you mean 'magnitude'" in process.stderr


def test_spectra_samples_bao_and_lenses_accept_column_map(cli, enter_case):
    enter_case("photometry_limits")
    Path("type2.toml").write_text("spectrum_columns = { wavelength = 1, flux = 1 }")
    spectrum = fl.load_type2_folder(".")[0].spectra[0].spectrum
    np.testing.assert_array_equal(spectrum.flux, spectrum.wavelength)

    sample = fl.load_type2()
    sample.table.rename(columns={"magnitude": "I"}).to_csv("own.csv")
    settings = f'table = "own.csv"\ncolumns.magnitude = "I"\ndrop.name = "{sample["name"][0]}"'
    Path("own.toml").write_text(settings)
    np.testing.assert_array_equal(fl.load_type2("own.toml").magnitude, sample.magnitude[1:])

    Path("bao.csv").write_text("z,DM,error\n0.38,10.2,0.2\n0.51,13.4,0.2\n")
    Path("lens.csv").write_text("name,zd,z_source,d_dt,d_dt_plus,d_dt_minus\nA,0.3,0.7,2100,99,80")
    bao = ("--bao", "bao.csv", "--bao-columns", "redshift=z", "--bao-columns", "value=DM")
    lenses = ("--lenses", "lens.csv", "--lens-columns", "z_lens=zd")
    printed = cli("cosmography", "example", *bao, *lenses, "--mocks", 0).stdout
    assert "bao.csv: used z, DM, error" in printed
    assert "lens.csv: used name, zd" in printed


def test_sheet_selects_fits_extension(tmp_path):
    tables = [fits.BinTableHDU(Table({"a": [k]}), name=name) for k, name in enumerate("XY")]
    fits.HDUList([fits.PrimaryHDU(), *tables]).writeto(tmp_path / "two.fits")
    with pytest.raises(fl.InputError, match="Choose one with the setting sheet"):
        fl.read_table(tmp_path / "two.fits")
    for sheet in ("Y", "2"):
        assert list(fl.read_table(tmp_path / "two.fits", sheet=sheet)["a"]) == [1]
