"""A parameter may have the name of a column of the result tables."""

import pandas as pd
import pytest

import fastladder as fl


def make_step_column(rows):
    return rows["period"] > 20


@pytest.mark.parametrize("name", ["share", "mode", "parameter"])
def test_modes_table_and_saved_fit_keep_parameter(small, tmp_path, name):
    fit = fl.Model(small, columns={name: make_step_column}).fit(300)
    modes = fit.modes()
    assert list(modes["share"]) == [1.0]
    assert modes.at[0, name if name == "parameter" else f"{name}_"] == fit.mode[name]
    saved = fl.load_fit(fit.save(tmp_path))
    pd.testing.assert_frame_equal(saved.modes(), modes)
    assert saved.estimate(name) == pytest.approx(fit.estimate(name))


def test_notes_give_shares_of_modes_in_parameter_named_share():
    term = fl.Term(lambda p, _: -50 * (abs(p[0]) - 2) ** 2, "share")
    fit = fl.TermsPosterior([term], {"share": fl.Range(-4, 4)}).fit(2000)
    modes = pd.DataFrame(fit.statistics()["modes"])
    assert modes["share"].sum() == pytest.approx(1)
    assert sorted(modes["share_"]) == pytest.approx([-2, 2], abs=1e-3)
