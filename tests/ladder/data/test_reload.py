"""``Ladder.reload`` equals loading with the new option and repeating every later change."""

import pickle
import threading
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import fastladder as fl

SECRET = "swordfish"
NEW_ANCHOR = {"host": ["n4258"], "modulus": [29.4], "error": [0.02]}


@pytest.fixture
def path(small, tmp_path):
    """A ``ladder.toml`` whose Cepheids have colours, so that ``reddening`` applies."""
    path = fl.export(small, tmp_path)
    cepheids = pd.read_csv(tmp_path / "cepheids.csv")
    colours = np.linspace(0.6, 1.4, len(cepheids))
    cepheids.assign(colour=colours, applied_reddening=0.4).to_csv(
        tmp_path / "cepheids.csv", index=False
    )
    return path


def change_ladder(ladder):
    ladder = ladder.with_anchors(NEW_ANCHOR).select(min_period=8)
    ladder = ladder.subset(np.arange(len(ladder.y)) != 3).blinded(SECRET)
    return ladder.with_columns(
        {"ramp": np.arange(len(ladder.y)), "ratio": lambda rows: rows["reddening"].fillna(0)}
    ).select(max_period=70)


def assert_equal_ladders(actual, expected):
    assert actual.fingerprint == expected.fingerprint
    assert actual.source == expected.source
    np.testing.assert_array_equal(actual.row_ids, expected.row_ids)


def test_reload_repeats_cuts_additions_and_blinding(path):
    ladder = change_ladder(fl.load(path))
    reloaded = ladder.reload(reddening=0.3)
    assert_equal_ladders(reloaded, change_ladder(fl.load(path, reddening=0.3)))
    assert reloaded.source.blinded
    assert reloaded.fingerprint != ladder.fingerprint
    np.testing.assert_array_equal(reloaded.row_ids, ladder.row_ids)


def test_reload_keeps_unnamed_options_and_none_restores_default(path):
    ladder = fl.load(path, reddening=0.3, add_anchors=NEW_ANCHOR).reload(zero_point_error=0.03)
    expected = {"zero_point_error": 0.03, "add_anchors": NEW_ANCHOR}
    assert_equal_ladders(ladder, fl.load(path, reddening=0.3, **expected))
    assert_equal_ladders(ladder.reload(reddening=None), fl.load(path, **expected))


def test_pickled_ladder_reloads_without_holding_secret(path):
    content = pickle.dumps(fl.load(path, blind=SECRET))
    assert SECRET.encode() not in content
    reloaded = pickle.loads(content).reload(reddening=0.3)
    assert_equal_ladders(reloaded, fl.load(path, reddening=0.3, blind=SECRET))


def test_reload_is_independent_of_working_directory(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    pd.DataFrame(NEW_ANCHOR).to_csv("new.csv", index=False)
    ladder = fl.load(path.name, add_anchors="new.csv")
    expected = fl.load(path.name, add_anchors="new.csv", reddening=0.3)
    monkeypatch.chdir(path.parent.parent)
    assert_equal_ladders(ladder.reload(reddening=0.3), expected)


def test_reload_ignores_later_edits_to_added_table(path):
    anchors = pd.DataFrame(NEW_ANCHOR)
    ladder = fl.load(path).with_anchors(anchors)
    anchors.loc[0, "modulus"] = 20.0
    assert_equal_ladders(ladder.reload(), ladder)


@pytest.mark.parametrize(
    "change",
    [
        lambda ladder: ladder.with_data(ladder.y + 0.1).select(min_period=8),
        lambda ladder: replace(ladder, priors={"Z_W": fl.Normal(0, 0.1)}),
        lambda ladder: replace(
            ladder, covariance=type(ladder.covariance)(ladder.covariance.variances)
        ),
    ],
)
def test_reload_raises_after_unrecorded_change(path, change):
    with pytest.raises(fl.InputError, match=r"another reddening: .*with_data"):
        change(fl.load(path)).reload(reddening=0.3)


def test_reload_raises_after_file_changes(path):
    ladder = fl.load(path)
    table = pd.read_csv(path.with_name("supernovae.csv"))
    table.assign(error=0.5).to_csv(path.with_name("supernovae.csv"), index=False)
    with pytest.raises(fl.InputError, match="has changed since"):
        ladder.reload(reddening=0.3)


def test_reload_raises_for_new_rows_outside_row_values(path):
    ladder = fl.load(path)
    ladder = ladder.with_columns({"ramp": np.arange(len(ladder.y))})
    with pytest.raises(fl.InputError, match="column ramp was given row by row"):
        ladder.reload(zero_point_error=0.03)


def test_reload_repeats_column_function_as_it_was(path):
    scale = 2.0

    def compute_column(rows):
        return scale * rows["period"].fillna(0) ** 2

    ladder = fl.load(path).with_columns({"bend": compute_column})
    expected = fl.load(path, reddening=0.3).with_columns({"bend": compute_column})
    scale = 5.0
    for candidate in ladder, pickle.loads(pickle.dumps(ladder)):
        assert_equal_ladders(candidate.reload(reddening=0.3), expected)


def test_reload_raises_for_function_lost_by_pickling(path):
    lock = threading.Lock()
    columns = {"ratio": lambda rows: rows["period"].fillna(0) + lock.locked()}
    ladder = pickle.loads(pickle.dumps(fl.load(path).with_columns(columns)))
    with pytest.raises(fl.InputError, match="column ratio is a function"):
        ladder.reload(reddening=0.3)


def test_reload_rejects_invalid_requests(small, path):
    with pytest.raises(fl.InputError, match="did not come from load"):
        small.reload(reddening=0.3)
    with pytest.raises(fl.InputError, match="blind cannot be changed"):
        fl.load(path, blind=SECRET).reload(blind=None)
    with pytest.raises(fl.InputError, match="flow cannot be set"):
        fl.load(path).reload(flow="pantheon_plus")


@pytest.mark.public_data("r22", "pantheon_plus")
def test_r22_reload_keeps_ids_of_cepheids_and_renews_supernovae(r22):
    ladder = r22.select(max_period=60)
    reloaded = ladder.reload(flow="pantheon_plus", reddening=0.3)
    assert reloaded.source.options == {"reddening": 0.3, "flow": "pantheon_plus"}
    assert reloaded.rows["period"].max() < 60
    is_new = ~np.isin(reloaded.row_ids, ladder.row_ids)
    np.testing.assert_array_equal(is_new, reloaded.rows["kind"] == "supernova")


def test_r11_reload_keeps_ids(r11):
    reloaded = r11.reload(reddening=0.3, zero_point_error=0.04)
    np.testing.assert_array_equal(reloaded.row_ids[:-1], r11.row_ids)
