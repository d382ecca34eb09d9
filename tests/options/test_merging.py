"""The rule by which a variant's changes apply to a model's options."""

import pytest

import fastladder as fl
from fastladder.options.base import merge_options
from fastladder.options.variants import split_changes
from fastladder.user_code.snapshot import snapshot_function

NORMAL = fl.Normal(0, 1)
RANGE = fl.Range(0, 1)


@snapshot_function
def get_periods(rows):
    return rows["period"]


@snapshot_function
def get_colours(rows):
    return rows["colour"]


def return_first(p, data):
    return p[0]


@pytest.fixture(scope="module")
def options():
    return fl.Options(
        selection="shared",
        student=4,
        scatter={"lmc": 0.1},
        priors={"a": NORMAL, "b": NORMAL},
        fixed={"c": 1.0, "d": 2.0},
        columns={"e": get_periods, "f": get_periods},
        terms=[fl.Term(return_first, ["a", "b"]), fl.Shift(return_first, "a")],
    )


@pytest.mark.parametrize(
    ("name", "change", "expected"),
    [
        ("priors", {"b": RANGE, "x": None}, {"a": NORMAL, "b": RANGE, "x": None}),
        ("fixed", {"c": 3, "x": 4}, {"c": 3.0, "d": 2.0, "x": 4.0}),
        ("fixed", {"c": None}, {"d": 2.0}),
        ("columns", {"e": get_colours}, {"e": get_colours, "f": get_periods}),
        ("columns", {"e": None}, {"f": get_periods}),
        ("scatter", {"m31": "free"}, {"m31": "free"}),
    ],
)
def test_merge_changes_only_the_named_option(options, name, change, expected):
    merged = merge_options(options, {name: change})
    assert list(getattr(merged, name).items()) == list(expected.items())
    assert merged.replace(**{name: getattr(options, name)}) == options


@pytest.mark.parametrize("name", ["priors", "fixed", "columns", "terms"])
@pytest.mark.parametrize("empty", [[], (), None])
def test_empty_collection_clears_option(options, name, empty):
    assert getattr(merge_options(options, {name: empty}), name) == getattr(fl.Options(), name)


def test_column_key_with_role_replaces_same_name(options):
    key = fl.Parameter("e", fl.Role.USER)
    merged = merge_options(options, {"columns": {key: get_colours}})
    assert merged.columns == {"f": get_periods, key: get_colours}


def test_term_replaces_same_class_on_same_parameters(options):
    term, shift = options.terms
    replacement = fl.Term(return_first, ["b", "a"])
    assert merge_options(options, {"terms": replacement}).terms == (replacement, shift)
    additions = [fl.Term(return_first, "a"), fl.Term(return_first, "a")]
    assert merge_options(options, {"terms": additions}).terms == (term, shift, *additions)


def test_disabling_robust_rows_ends_student_noise(options):
    assert merge_options(options, {"robust": False}).student is None
    assert merge_options(options, {"robust": "cepheids"}).student == 4
    assert merge_options(options, {"student": None}).robust is False


def test_type2_priors_merge_by_name():
    options = fl.type2.Options(priors={"alpha": NORMAL, "beta": NORMAL}, split=True)
    merged = merge_options(options, {"priors": {"alpha": None, "gamma": RANGE}})
    assert merged == fl.type2.Options(priors={"beta": NORMAL, "gamma": RANGE}, split=True)


def test_split_changes_groups_by_receiver():
    changes = {"flow": "pantheon_plus", "max_period": 60, "clip": 3, "blind": None}
    assert split_changes(changes) == ({"flow": "pantheon_plus"}, {"max_period": 60}, {"clip": 3})
    assert split_changes({"reddening": 0.3}) == ({"reddening": 0.3}, {}, {"reddening": None})
    assert split_changes({"reddening": "free"}) == ({}, {}, {"reddening": "free"})
    with pytest.raises(fl.InputError, match="Did you mean 'max_period'"):
        split_changes({"max_periods": 60})
