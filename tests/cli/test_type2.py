"""``fastladder type2``, with its files and figures."""

import json
from pathlib import Path

import pandas as pd
import pytest

import fastladder as fl
from fastladder.cli.type2_options import MethodOptions

SAMPLE_PATH = Path(__file__).parents[1] / "type2" / "simulated_fixture.csv"


@pytest.fixture
def run_json(cli):
    def run_command(*arguments):
        result = cli("type2", *arguments, "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return run_command


def test_fit_defaults_to_simulated_sample(cli, run_json):
    record = run_json("fit")
    assert abs(record["H0"]["mean"] - 70) < 3 * record["H0"]["sd"]
    assert set(record["parameters"]["alpha"]) >= {"mean", "sd", "q16", "q50", "q84"}
    assert record["provenance"]["data"]["simulated"]
    assert "(simulated data)" in cli("type2", "fit", "--draws", 2000).stdout


def test_fit_matches_python_result(run_json, tmp_path):
    record = run_json("fit", SAMPLE_PATH, "--classical", "--no-selection", "--out", tmp_path)
    model = fl.type2.Model(fl.load_type2(SAMPLE_PATH), terms=fl.type2.CLASSICAL, selection=False)
    assert record["H0"]["q50"] == model.fit().h0.q50
    assert len(pd.read_csv(tmp_path / "residuals.csv")) == 30
    for name in ("hubble_diagram", "corner", "calibrators", "distributions"):
        assert (tmp_path / f"{name}.png").stat().st_size > 10_000


def test_flags_match_model_options():
    flags = MethodOptions().get_model_options()
    assert {*flags, "pivots", "priors"} == set(vars(fl.type2.Options()))
    assert fl.type2.Options(**flags) == fl.type2.Options()


def test_common_error_flag_parses_methods():
    by_method = MethodOptions(common_error=["cepheid=0.03", "trgb = 0.04"]).get_model_options()
    assert by_method["common_error"] == {"cepheid": 0.03, "trgb": 0.04}
    with pytest.raises(fl.InputError, match="one number, or METHOD=NUMBER"):
        MethodOptions(common_error=["0.03", "trgb=0.04"]).get_model_options()


def test_fit_without_calibrators_omits_h0(cli):
    text = cli("type2", "fit", SAMPLE_PATH, "--calibrators", "none", "--no-hierarchical").stdout
    assert "intercept" in text
    assert "H0 =" not in text


def test_fit_rejects_wrong_unit(cli, tmp_path):
    table = pd.read_csv(SAMPLE_PATH, comment="#")
    table.assign(v=1000 * table["v"]).to_csv(tmp_path / "table.csv")
    result = cli("type2", "fit", tmp_path / "table.csv")
    assert (result.returncode, result.stdout) == (1, "")
    assert "row 2, column 'v'" in result.stderr


def test_analysis_commands_write_results(cli, run_json, tmp_path):
    table = cli("type2", "simulate", tmp_path, "--calibrators", 3).stdout.strip()
    arguments = table, "--no-hierarchical", "--scatter", "shared"
    record = run_json("bootstrap", *arguments, "--out", tmp_path / "out")
    assert record["multisets"] == len(pd.read_csv(tmp_path / "out" / "multisets.csv")) == 10
    assert record["H0"]["sd"] < record["H0_equal_weights"]["sd"]
    last_line = cli("type2", "bootstrap", *arguments, "--common-error", 0.05).stdout.splitlines()[
        -1
    ]
    assert "from the Hubble flow, 1." in last_line
    (tmp_path / "ztf.csv").write_text("name;Absolute magnitude\na;-17,1\nb;\nc;-16,2\n")
    tests = run_json("compare", *arguments, "--against", tmp_path / "ztf.csv")["tests"]
    assert [(row["count"], row["outside_count"]) for row in tests] == [(18, 2), (3, 2)]
    rows = run_json("variants", *arguments, "--terms", "colour", "--without", "simulated-2")[
        "variants"
    ]
    assert (rows[-1]["variant"], rows[-1]["hubble_flow"]) == ("without simulated-2", 17)
    assert [test["quantity"] for test in run_json("compare", *arguments)["tests"]][
        -1
    ] == "luminosity"
    assert len(run_json("recover", "--realisations", 2, "--hubble-flow", 50)["rows"]) == 10


def test_raw_data_pipeline_matches_scan(cli, run_json, tmp_path):
    raw, out = tmp_path / "raw", tmp_path / "out"
    cli("type2", "simulate", raw, "--raw", "--hubble-flow", 4, "--calibrators", 2)
    line = run_json("line", raw / "spectrum_002.dat", "--redshift", 0, "--out", tmp_path / "line")
    assert line["hbeta"]["flags"] == []
    assert run_json("measure", raw, "--classical", "--no-figures", "--out", out)["left_out"] == {}
    assert pd.read_csv(out / "lines.csv")["value"][1] == pytest.approx(
        line["hbeta"]["velocity"]["q50"]
    )
    fit_flags = "--terms", "velocity", "--scatter", "shared", "--draws", 4000
    fit = run_json("fit", out / "table.csv", *fit_flags)
    assert fit["provenance"]["data"]["simulated"]
    scan = run_json("scan", raw, "--step", 10, *fit_flags)["phases"]
    assert [row["phase"] for row in scan] == [30, 40, 50]
    assert scan[0]["H0"] == pytest.approx(fit["H0"]["q50"], abs=0.2 * fit["H0"]["sd"])


def test_scan_compares_classical_and_extended(cli, run_json, tmp_path):
    cli("type2", "simulate", tmp_path / "raw", "--raw", "--hubble-flow", 6, "--calibrators", 1)
    options = "--terms", "velocity,ae", "--no-hierarchical", "--step", 20, "--with-classical"
    record = run_json("scan", tmp_path / "raw", *options, "--out", tmp_path / "out")
    assert "gamma" in record["phases"][0].keys() - record["classical"]["phases"][0].keys()
    assert (tmp_path / "out" / "compare_scans.png").stat().st_size > 10_000


def test_line_figure_does_not_interpret_names():
    fit = fl.type2.fit_line(fl.type2.simulate_observations()[0].spectra[0].spectrum)
    figure = fl.plots.type2.line_fits([(r"$\broken{$", fit)], simulated=True)
    figure.draw_without_rendering()
    assert figure.get_suptitle() == "Simulated data"
