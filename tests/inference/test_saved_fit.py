"""Saving and loading the fits of every family, in the current and the released formats."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal, assert_series_equal

import fastladder as fl

RELEASED = Path(__file__).parents[1] / "datasets" / "released" / "17be54d"


def assert_fits_equal(saved, fit):
    exact = {"check_exact": True, "check_dtype": False}
    assert_frame_equal(saved.summary(), fit.summary(), **exact)
    assert_frame_equal(saved.draws, fit.draws, **exact)
    assert_frame_equal(saved.residuals(), fit.residuals(), **exact)
    assert_frame_equal(saved.modes(), fit.modes(), **exact)
    assert_series_equal(saved.mode, fit.mode, **exact)
    assert (saved.h0, saved.chi2, saved.seed) == (fit.h0, fit.chi2, fit.seed)
    assert saved.provenance == json.loads(json.dumps(fit.provenance))
    assert (repr(saved), saved._repr_html_()) == (repr(fit), fit._repr_html_())


def get_line_data(figure):
    lines = [line.get_xydata() for panel in figure.axes for line in panel.lines]
    return np.concatenate([np.empty((0, 2)), *lines]).astype(float)


@pytest.mark.parametrize("options", [{"robust": True}, {"selection": "hierarchical"}])
def test_ladder_fit_round_trips(small, tmp_path, options):
    fit = fl.Model(small.blinded("secret"), **options).fit(1000, seed=2)
    saved = fl.load_fit(fit.save(tmp_path / "run"))
    assert {path.suffix for path in (tmp_path / "run").iterdir()} == {".csv", ".json"}
    assert_fits_equal(saved, fit)
    assert saved.significance == fit.significance
    for joint in (False, True):
        actual, expected = (result.host_distances(joint=joint) for result in (saved, fit))
        assert_series_equal(actual[0], expected[0], check_exact=True)
        assert_frame_equal(actual[1], expected[1], check_exact=True)
    actual, expected = map(fl.plots.fit_figures, (saved, fit))
    assert list(actual) == list(expected)
    assert len(expected) == 5
    for name in expected:
        np.testing.assert_array_equal(get_line_data(actual[name]), get_line_data(expected[name]))
    assert_fits_equal(fl.load_fit(saved.save(tmp_path / "copy")), fit)
    with pytest.raises(fl.InputError, match="not its model"):
        saved.simulate(1)
    with pytest.raises(fl.InputError, match="already exists"):
        fit.save(tmp_path / "run")


def test_type2_and_flat_lcdm_fits_round_trip(tmp_path):
    fit = fl.type2.Model(fl.type2.simulate(20, 5)).fit(1000)
    saved = fl.load_fit(fit.save(tmp_path / "type2"))
    assert_fits_equal(saved, fit)
    assert (saved.mse, saved.quality()) == (fit.mse, fit.quality())
    figures = map(fl.plots.type2.hubble_diagram, (saved, fit))
    np.testing.assert_array_equal(*map(get_line_data, figures))

    fit = fl.cosmography.FlatLCDM(fl.load_lenses("example").time_delay).fit(1000)
    assert_fits_equal(fl.load_fit(fit.save(tmp_path / "lenses")), fit)


def test_unlabelled_matrices_round_trip_with_text_names(tmp_path):
    rows = pd.DataFrame({"kind": "anchor", "name": ["007", "NA", "=1+1", "'=x", 'a,"b']})
    design = np.c_[np.arange(5), np.ones(5), np.arange(5) ** 2]
    ladder = fl.Ladder.from_matrices(9 + np.arange(5), design, np.ones(5), ["-a", "1", "H0"], rows)
    fit = fl.Model(ladder).fit(100)
    saved = fl.load_fit(fit.save(tmp_path))
    assert_fits_equal(saved, fit)
    assert "'=1+1" in (tmp_path / "residuals.csv").read_text()
    with pytest.raises(fl.InputError, match="no distance moduli"):
        saved.host_distances()


def test_out_flag_writes_same_directory_with_figures(cli, small, tmp_path):
    ladder = fl.export(small, tmp_path / "ladder")
    assert cli("fit", ladder, "--draws", 100, "--pdf", "--out", tmp_path / "out").returncode == 0
    fl.Model(fl.load(ladder)).fit(100).save(tmp_path / "saved")
    for path in (tmp_path / "saved").iterdir():
        assert (tmp_path / "out" / path.name).read_bytes() == path.read_bytes()
    figures = fl.load_fit(tmp_path / "out").figures
    assert list(figures) == ["corner", "host_distances", "period_luminosity", "rungs"]
    assert all(path.read_bytes().startswith(b"%PDF") for path in figures.values())


def test_format1_fit_loads_completely(tmp_path):
    saved = fl.load_fit(RELEASED / "fit")
    assert saved.to_dict() == json.loads((RELEASED / "fit" / "run.json").read_text())
    assert (saved.h0.mean, saved.h0.sd) == pytest.approx((74.060, 5.308), abs=5e-4)
    assert saved.draws["H0"].mean() == pytest.approx(saved.h0.mean)
    assert saved.residuals().shape == (127, 12)
    assert saved.robust_rows.sum() == 126
    assert saved.tables["weights"]["rows"]["cepheid"] == 120
    assert "Robust rows: 120 of 120 cepheid" in saved._repr_html_()
    moduli, covariance = saved.host_distances(joint=True)
    assert (moduli["lmc"], covariance["lmc"]["lmc"] ** 0.5) == pytest.approx(
        (18.52314, 0.04758), 1e-4
    )
    assert list(fl.plots.fit_figures(saved)) == ["period_luminosity", "weight_histogram", "corner"]
    with pytest.raises(fl.InputError, match="format 1"):
        saved.host_distances()
    assert_frame_equal(fl.load_fit(saved.save(tmp_path)).tables["weights"], saved.tables["weights"])


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("draws.csv", lambda text: text[:5000], "of 2000 rows"),
        ("draws.csv", lambda text: text[:-100], "row 2001, column"),
        ("residuals.csv", lambda text: "", "residuals.csv is damaged"),
        ("summary.csv", lambda text: text[:-100], "summary.csv, row 13"),
        ("run.json", lambda text: text[:100], "run.json is damaged"),
        ("run.json", lambda text: '{"p_value": 0.2}', "not the record of a fit"),
        ("run.json", lambda text: text.replace("{", '{"folder": {"format": 9},', 1), "Upgrade"),
    ],
)
def test_load_fit_rejects_damaged_directory(tmp_path, name, damage, message):
    directory = shutil.copytree(RELEASED / "fit", tmp_path / "fit", copy_function=shutil.copyfile)
    (directory / name).write_text(damage((directory / name).read_text()))
    with pytest.raises(fl.InputError, match=message):
        fl.load_fit(directory)


def test_unwritable_directory_is_rejected_before_fitting(cli, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(fl.Model, "fit", pytest.fail)
    result = cli("fit", "--out", tmp_path / "file" / "run")
    assert (result.returncode, result.stdout) == (1, "")
    assert "Cannot write" in result.stderr


@pytest.mark.parametrize(
    "name", ["model", "solution", "point", "simulate", "to_arviz", "to_getdist"]
)
def test_saved_fit_has_no_member_that_needs_the_model(name):
    saved = fl.load_fit(RELEASED / "fit")
    assert not hasattr(saved, name)
    with pytest.raises(fl.InputError, match=r"not its model.*fit_from_draws"):
        getattr(saved, name)


def test_saved_fit_is_not_a_fit_and_pickles():
    saved = fl.load_fit(RELEASED / "fit")
    assert isinstance(saved, fl.SavedFit) and not isinstance(saved, fl.Fit)
    assert pickle.loads(pickle.dumps(saved)).h0 == saved.h0


@pytest.mark.parametrize("analyse", [fl.error_budget, fl.Mocks])
def test_analysis_of_saved_fit_states_remedy(analyse):
    with pytest.raises(fl.InputError, match="not its model"):
        analyse(fl.load_fit(RELEASED / "fit"))


@pytest.mark.parametrize(
    ("name", "expected_h0"), [("fit", (72.00, 5.33)), ("type2_fit", (74.36, 2.42))]
)
def test_format2_fit_saves_with_only_checksums_added(tmp_path, name, expected_h0):
    directory = RELEASED.with_name("7035790") / name
    saved = fl.load_fit(directory)
    assert saved.h0[:2] == pytest.approx(expected_h0, abs=5e-3)
    assert set(saved.tables) == {path.stem for path in directory.glob("*.csv")}
    saved.save(tmp_path)
    for path in directory.glob("*.csv"):
        assert (tmp_path / path.name).read_text() == path.read_text()
    expected, actual = (
        json.loads((path / "run.json").read_text()) for path in (directory, tmp_path)
    )
    for entry in (actual["folder"], *actual["folder"]["tables"].values()):
        del entry["sha256"]
    assert (expected["folder"].pop("format"), actual["folder"].pop("format")) == (2, 3)
    assert actual == expected
