"""Common usage errors state their remedy, and a fit reports rows that were added to its data."""

import pytest

import fastladder as fl


def test_model_of_string_suggests_load():
    with pytest.raises(fl.InputError, match=r"not a str\. fastladder\.load"):
        fl.Model("example")


def test_cut_passed_to_model_suggests_select(small):
    with pytest.raises(fl.InputError, match=r"max_period is a cut: give it to ladder\.select"):
        fl.Model(small, max_period=60)
    assert fl.Model(small).variant(max_period=60).row_count == len(small.select(max_period=60).y)


def test_name_in_wrong_case_gets_suggestion(small):
    fit = fl.Model(small).fit()
    for name in "M_W", "H0":
        with pytest.raises(fl.InputError, match=f"Did you mean '{name}'"):
            fit.estimate(name.lower())


def get_added_data_notes(ladder):
    return [note for note in fl.Model(ladder).fit(100).notes() if note.startswith("Added")]


def test_notes_list_added_rows(small):
    supernova = {"host": ["sim01"], "magnitude": 13.0, "error": 0.12}
    anchor = {"host": ["n4258"], "modulus": 29.4, "error": 0.02}
    extended = small.with_supernovae(supernova).with_anchors(anchor).with_anchors(anchor)
    assert get_added_data_notes(extended) == ["Added to it: supernovae, anchors"]
    assert get_added_data_notes(small) == []


@pytest.mark.public_data("h0dn")
@pytest.mark.parametrize("variant", [None, "V99"])
def test_public_network_has_no_added_rows(variant):
    assert get_added_data_notes(fl.load("h0dn", variant=variant)) == []
