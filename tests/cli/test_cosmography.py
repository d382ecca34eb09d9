"""``fastladder cosmography``."""

import json

import pandas as pd
import pytest

import fastladder as fl
from fastladder.datasets.catalogue import PublicFile
from fastladder.datasets.simulated import simulate_cosmography

EXAMPLE = ("cosmography", "example")
HEADER = "name,z_lens,z_source,d_dt,d_dt_plus,d_dt_minus\n"


def test_example_is_labelled_and_recovers_truth(cli, tmp_path):
    result = cli(*EXAMPLE, "--forecast", 40, 0.05, "--mocks", "1e3", "--biases", "--out", tmp_path)
    assert "(simulated data)" in result.stdout
    assert "Forecast: 40 time delays" in result.stdout
    record = json.loads((tmp_path / "run.json").read_text())
    assert abs(record["sound_horizon"]["mean"] - 140) < 3 * record["sound_horizon"]["sd"]
    for kind in ("time_delay", "lens"):
        assert all(0.001 < record[kind][test] < 1 for test in ("full", "amplitude", "shape"))
        assert record[kind]["mocks"]["count"] == 1000
    tables = {f"{name}.csv" for name in ("curve", "time_delay", "lens", "bao", "biases")}
    names = (
        "curve residuals polynomials kernels fidelity lcdm distances redshifts ratios amplitudes "
        "sound_horizon biases tensions"
    )
    figures = {f"{name}.png" for name in names.split()}
    assert result.stdout.index("  amplitude") < result.stdout.index("  plain amplitude")
    assert record["biases"]["original"]["lens.full"] == record["lens"]["tests"]["full"]["tension"]
    assert record["biases"]["H0 = 69.8 ± 1.9"]["H0"] != record["biases"]["original"]["H0"]
    assert {path.name for path in tmp_path.iterdir()} == {"run.json", *tables, *figures}


def test_saved_fit_calibrates_supernovae(cli, tmp_path):
    saved = cli("fit", "--selection", "shared", "--json").stdout
    (tmp_path / "run.json").write_text(saved)
    record = json.loads(cli(*EXAMPLE, "--fit", tmp_path, "--mocks", 0, "--json").stdout)
    calibration = record["provenance"]["data"]["supernovae"]["calibration"]
    assert calibration["M_B"]["mean"] == json.loads(saved)["parameters"]["M_B"]["mean"]
    assert calibration["fit"]["options"]["selection"] == "shared"
    assert "calibrated by the M_B of the fit" in cli(*EXAMPLE, "--fit", tmp_path).stdout


def test_lens_names_are_escaped_and_distant_lens_is_untested(cli, tmp_path):
    path = tmp_path / "lenses.csv"
    path.write_text(HEADER + "=$\\bad{$,0.3,0.7,2100,100,80\nfar,0.6,3.5,3000,150,150\n")
    result = cli(
        *EXAMPLE, "--lenses", path, "--bao", "none", "--h0", 72, 1, "--out", tmp_path / "o"
    )
    assert "not tested (see --extrapolate): far" in result.stdout
    record = json.loads((tmp_path / "o" / "run.json").read_text())
    assert record["lens"] is record["sound_horizon"] is record["time_delay"]["shape"] is None
    assert pd.read_csv(tmp_path / "o" / "time_delay.csv")["name"][0].startswith("'=")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--h0", 70, 1, "--magnitude", -19.3, 0.1), "only one"),
        (("--fit", __file__), "not the JSON record of a fit"),
        (("--lenses", "missing.csv"), "neither a file nor a data set"),
        (("--biases", "--lenses", "none"), "needs lenses"),
        (("--bins", 1000), "bins must be"),
        (("--bao-fiducial", 147), "fiducial cannot be set for example"),
    ],
)
def test_invalid_option_prints_error(cli, arguments, message):
    result = cli(*EXAMPLE, *arguments)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr


def test_distant_supernovae_give_lcdm_but_no_h0_anchored_curve(cli, tmp_path):
    simulated = simulate_cosmography(seed=3, supernovae=150, lenses=5)
    path = tmp_path / "distant.csv"
    simulated.supernovae.to_table().query("redshift > 0.3").to_csv(path, index=False)
    command = ("cosmography", path, "--bao", "none", "--mocks", 0)
    failure = cli(*command)
    assert failure.returncode == 1
    assert "--anchor lcdm" in failure.stderr
    lcdm_text = cli(*command, "--lenses", "none").stdout
    assert "In flat LCDM: H0 = 74.03" in lcdm_text
    assert "No distance curve" in lcdm_text
    assert "depend on the bins" in cli(*command, "--anchor", "lcdm", "--method", "binned").stdout
    assert "redshift_dependent" in cli(*command, "--magnitude", -19.25, 0.03, "--biases").stdout


def test_reproduce_without_data_covers_only_lenses(monkeypatch):
    def raise_unavailable(_):
        raise fl.DataUnavailableError("offline")

    monkeypatch.setattr(PublicFile, "fetch", raise_unavailable)
    status = fl.studies.reproduce("cosmography").set_index("name")["status"]
    assert status["lcdm.time_delay.H0"] == "circular"
    assert status["lens.redshift_dependence"] == "agrees"
    assert status["time_delay.redshift_dependence"] == "differs"
    assert status["time_delay.full"] == status["sound_horizon.dr12"] == "no-data"


@pytest.mark.public_data("pantheon", "bao")
def test_defaults_match_paper(cli):
    record = json.loads(cli("cosmography", "--json").stdout)
    assert record["time_delay"]["full"] == pytest.approx(0.815, abs=0.001)
    assert record["lens"]["shape"] == pytest.approx(0.546, abs=0.001)
    assert record["sound_horizon"]["mean"] == pytest.approx(136.69, abs=0.01)
    assert record["time_delay"]["mocks"]["count"] == 100_000
