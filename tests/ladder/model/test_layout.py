"""The slices of theta, and the structure that selects a model's algorithms."""

import pytest

import fastladder as fl
from fastladder.ladder.model.structure import Structure


def compute_quadratic_log_density(p, data):
    return -(p[0] ** 2)


def test_slices_partition_free_parameters(small):
    model = fl.Model(
        small,
        scatter={"lmc": "free", "sim01": "free"},
        selection="shared",
        period_break=10,
        terms=[fl.Term(compute_quadratic_log_density, "x")],
        priors={"x": fl.Normal(0, 1)},
        fixed={"Z_W": 0.0, "log_scatter_lmc": -1.0},
    )
    names, layout = list(model.names), model.layout
    assert names[layout.ladder_slice] == [*(n for n in small.names if n != "Z_W"), "db_W_short"]
    assert names[layout.component_slice] == ["x"]
    assert sorted(names[layout.factor_slice]) == sorted(n for n in names if n.startswith("factor"))
    assert "factor_sim01" in names
    assert names[layout.scatter_slice] == ["log_scatter_sim01"]
    assert names[layout.selection_slice] == ["s"]


@pytest.mark.parametrize(
    ("options", "expected", "has_closed_form"),
    [
        ({"selection": "host", "scatter": 0.05, "clip": 3}, Structure.CLOSED_FORM, True),
        ({"priors": {"Z_W": fl.Range(0, 0.01)}}, Structure.CLOSED_FORM, False),
        ({"student": 4}, Structure.ROBUST_LINEAR, False),
        ({"selection": "hierarchical"}, Structure.HIERARCHICAL, True),
        ({"selection": "hierarchical", "robust": True}, Structure.HIERARCHICAL, False),
        ({"robust": True, "scatter": "free"}, Structure.GENERAL, False),
        ({"priors": {"H0": fl.Normal(70, 2)}}, Structure.GENERAL, False),
    ],
)
def test_structure_follows_options(small, options, expected, has_closed_form):
    model = fl.Model(small, **options)
    assert model.structure is expected
    assert (model.closed_form() is not None) == has_closed_form
