"""The commands that fit, test and export a ladder."""

import json
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import fastladder as fl
from fastladder.datasets.catalogue import PublicFile
from reference.r22 import fit_release, make_selection_columns


@pytest.fixture
def ladder_path(small, tmp_path):
    return fl.export_ladder(small, tmp_path / "ladder")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [([], "cosmography"), (["fit"], "--robust"), (["type2", "fit"], "--no-hierarchical")],
)
def test_help_imports_no_numerical_library(arguments, expected):
    command = [sys.executable, "-X", "importtime", "-m", "fastladder", *arguments, "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert expected in result.stdout
    assert "typer" in result.stderr.split()
    assert not {"numba", "numpy", "pandas", "scipy"} & set(result.stderr.split())


def test_fit_labels_example_as_simulated(cli):
    text = cli("fit", "--robust", "--draws", 1000).stdout
    assert "example (simulated data)" in text
    assert "R-hat" in text
    assert text.splitlines()[-1].startswith("H0 = 7")


def test_robust_rows_flag_selects_kinds(cli, ladder_path):
    kinds = ("--robust-rows", "cepheids", "--robust-rows", "supernovae")
    record = json.loads(cli("fit", ladder_path, *kinds, "--draws", 1000, "--json").stdout)
    fit = fl.Model(fl.load(ladder_path), robust=["cepheids", "supernovae"]).fit(1000)
    assert record["H0"]["mean"] == fit.h0.mean
    assert record["provenance"]["robust_rows"]["anchor"]["robust"] == 0
    assert "Did you mean 'cepheids'" in cli("fit", ladder_path, "--robust-rows", "cepheid").stderr


def test_fit_json_matches_python_result(cli, ladder_path):
    record = json.loads(
        cli("fit", ladder_path, "--robust", "--selection", "shared", "--seed", 3, "--json").stdout
    )
    fit = fl.Model(fl.load(ladder_path), robust=True, selection="shared").fit(seed=3)
    assert [record["H0"][key] for key in fit.h0._fields] == list(fit.h0)
    assert (record["chi2"], record["significance"]) == (fit.chi2, fit.significance)
    assert record["provenance"]["seed"] == 3
    assert "cepheids.csv" in record["provenance"]["data"]["files"]


def test_fit_hides_only_nuisance_parameters(cli, small, tmp_path):
    ladder = small.with_columns({"eta_mine": np.log10(small.rows["period"].fillna(1.0)) ** 2})
    text = cli(
        "fit", fl.export_ladder(ladder, tmp_path), "--selection", "hierarchical", "--hosts"
    ).stdout
    assert re.findall(r"eta_\w+", text) == ["eta_mine"]
    assert "and 7 more" in text


def test_fit_writes_output_directory_and_never_overwrites(cli, ladder_path, tmp_path):
    arguments = (
        "fit",
        ladder_path,
        "--robust",
        "--selection",
        "host",
        "--draws",
        1000,
        "--out",
        tmp_path / "out",
    )
    assert cli(*arguments).returncode == 0
    written = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert {"run.json", "residuals.csv", "weights.csv"} < set(written)
    assert sum(content.startswith(b"\x89PNG") for content in written.values()) == 6
    summary, draws = (
        pd.read_csv(tmp_path / "out" / f"{name}.csv") for name in ("summary", "draws")
    )
    assert draws["H0"].mean() == pytest.approx(summary.set_index("parameter")["mean"]["H0"])
    assert "already exists" in cli(*arguments, "--seed", 1).stderr
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == written


def test_null_and_check_report_same_p_value(cli, ladder_path, tmp_path):
    null = json.loads(cli("null", ladder_path, "--mocks", "2e3", "--json").stdout)
    assert null["mocks"] == 2000
    assert null["delta_H0"]["sd"] == pytest.approx(null["closed_form"]["sd"], rel=0.1)
    text = cli(
        "check", ladder_path, "--mocks", 2000, "--replicas", 200, "--out", tmp_path / "out"
    ).stdout
    assert f"p = {null['p_value']:.4g}" in text
    assert {path.stem for path in (tmp_path / "out").glob("*.png")} == {
        "magnitudes",
        "chi2",
        "null",
        "amplitude",
    }


def test_data_commands_list_and_export(cli, tmp_path):
    assert "Riess et al. 2016" in cli("data", "list").stdout
    assert cli("data", "export", "example", tmp_path).stdout.strip() == str(
        tmp_path / "ladder.toml"
    )
    assert "simulated" in cli("fit", tmp_path).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fit", "nowhere.toml"], "neither a file nor a data set"),
        (["fit", "--threads", "0", "--robust"], "threads must be"),
        (["null", "--mocks", "1e12"], "mocks must be"),
        (["data", "fetch", "r61"], "Unknown data set"),
        (["reproduce", "type2", "--covariance", "C.npy"], "takes no covariance"),
    ],
)
def test_error_prints_cause_and_no_result(cli, arguments, message):
    result = cli(*arguments)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr


def test_reproduce_reports_missing_data(cli, monkeypatch):
    def raise_unavailable(file):
        raise fl.DataUnavailableError(f"Could not download {file.url}")

    monkeypatch.setattr(PublicFile, "fetch", raise_unavailable)
    rows = json.loads(cli("reproduce", "selection", "--json").stdout)["rows"]
    assert {row["status"] for row in rows if not row["name"].startswith("toy")} == {"no-data"}
    assert rows[-1]["computed"] is None


@pytest.mark.public_data("r16", "r22", "pantheon_plus")
def test_fit_matches_published_results(cli):
    h0 = json.loads(
        cli("fit", "r16", "--robust", "--reddening", 0.47, "--zero-point-error", 0, "--json").stdout
    )["H0"]
    assert (h0["mean"], h0["sd"]) == pytest.approx((73.7, 2.15), abs=0.1)
    arguments = ("fit", "r22", "--selection", "shared")
    h0 = json.loads(cli(*arguments, "--json").stdout)["H0"]
    median, sd = fit_release(make_selection_columns("shared")).h0
    assert (h0["q50"], h0["sd"]) == pytest.approx((median, sd), abs=0.002)
    text = cli(*arguments).stdout
    assert re.search(r"± (\S+) km/s/Mpc \(median (\S+),", text).groups() == (
        f"{sd:.2f}",
        f"{median:.2f}",
    )
    assert "Caution" not in text

    record = json.loads(cli(*arguments, "--robust", "--json").stdout)["provenance"]
    assert record["robust_rows"]["cepheid"] == {"robust": 3130, "rows": 3130}
