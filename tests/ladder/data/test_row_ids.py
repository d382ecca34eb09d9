"""A row keeps its id through every change to a ladder, and unrelated ladders share no id."""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fastladder as fl
from fastladder.ladder.data.row_ids import find_row_indices

RELEASED_DIRECTORY = Path(__file__).parents[2] / "datasets" / "released"
NEW_CEPHEIDS = {
    "host": ["new"] * 2,
    "period": [20.0, 30.0],
    "magnitude": [25.0, 24.5],
    "error": [0.2, 0.2],
    "metallicity": [0.0, 0.1],
}


def count_common_ids(first, second):
    return len(np.intersect1d(first.row_ids, second.row_ids))


def test_row_ids_survive_cuts_and_additions(small):
    changed = (
        small.with_cepheids(NEW_CEPHEIDS)
        .with_anchors({"host": ["n4258"], "modulus": [29.4], "error": [0.02]})
        .with_covariates({"host": ["n4258"], "mass": [10.5]})
        .select(max_period=40)
    )
    indices = find_row_indices(changed.row_ids, small.row_ids)
    is_original = indices >= 0
    assert changed.rows["kind"][~is_original].tolist() == ["cepheid", "cepheid", "anchor"]
    assert len(changed.y) < len(small.y)
    np.testing.assert_array_equal(changed.y[is_original], small.y[indices[is_original]])


def test_row_ids_survive_new_data_and_pickling(small):
    for ladder in (
        small.with_data(small.y + 1),
        small.blinded("secret"),
        replace(small, y=-small.y),
    ):
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(ladder)).row_ids, small.row_ids)


def test_table_added_twice_gets_distinct_ids(small):
    ladder = small.with_cepheids(NEW_CEPHEIDS).with_cepheids(NEW_CEPHEIDS)
    assert len(set(ladder.row_ids)) == len(small.y) + 4


def test_unrelated_ladders_share_no_id():
    first, second = (fl.simulate_ladder(seed=seed, hosts=3, cepheids=40) for seed in (1, 2))
    assert count_common_ids(first, second) == 0
    assert count_common_ids(first, fl.simulate_ladder(seed=1, hosts=3, cepheids=40)) == len(first.y)


def test_matrix_ladders_that_differ_only_in_design_share_no_id():
    first, second = (
        fl.Ladder.from_matrices(np.zeros(3), np.full((3, 1), value), np.ones(3)) for value in (1, 2)
    )
    assert count_common_ids(first, second) == 0


def test_row_ids_of_wrong_length_raise(small):
    with pytest.raises(fl.InputError, match="row_ids has 2 entries"):
        replace(small, row_ids=np.arange(2))


@pytest.mark.parametrize("tabular", [True, False])
@pytest.mark.parametrize("cuts", [{}, {"min_period": 15}])
def test_row_ids_survive_export(small, tmp_path, tabular, cuts):
    ladder = replace(small.select(**cuts), tabular=tabular)
    reloaded = fl.load(fl.export(ladder, tmp_path))
    np.testing.assert_array_equal(reloaded.row_ids, ladder.row_ids)


def test_exported_ids_survive_zero_point_row(small, tmp_path):
    ladder = small.select(min_period=15)
    reloaded = fl.load(fl.export(ladder, tmp_path), zero_point_error=0.03)
    assert len(set(reloaded.row_ids)) == len(ladder.y) + 1
    np.testing.assert_array_equal(reloaded.row_ids[:-1], ladder.row_ids)


def test_edited_export_gets_new_ids(small, tmp_path):
    path = fl.export(small.select(min_period=15), tmp_path)
    cepheids = pd.read_csv(tmp_path / "cepheids.csv")
    cepheids.iloc[::-1].to_csv(tmp_path / "cepheids.csv", index=False)
    assert count_common_ids(fl.load(path), small) == 0


@pytest.mark.parametrize("content", [b"", b"not an archive", None])
def test_unreadable_id_file_raises(small, tmp_path, content):
    path = fl.export(small.select(min_period=15), tmp_path)
    if content is None:
        np.savez(tmp_path / "row_ids.npz", row_ids=[1, 1], checksum=0)
    else:
        (tmp_path / "row_ids.npz").write_bytes(content)
    with pytest.raises(fl.InputError, match=r"row_ids\.npz.*Remove the key row_ids"):
        fl.load(path)


@pytest.mark.parametrize("form", ["tables", "matrices"])
def test_released_files_get_deterministic_ids(form):
    first, second = (fl.load(RELEASED_DIRECTORY / "17be54d" / form) for _ in range(2))
    np.testing.assert_array_equal(first.row_ids, second.row_ids)
    assert len(set(first.row_ids)) == len(first.y)


def test_find_row_indices_marks_absent_ids():
    assert find_row_indices(np.array([9, 4, 7]), np.array([7, 8, 9])).tolist() == [2, -1, 0]
