"""Analyses that update the full fit give the results of a direct refit."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import fastladder as fl
from fastladder.ladder.analysis import row_removal
from fastladder.ladder.analysis.budget import decompose_variance
from fastladder.ladder.analysis.influence import list_groupings
from reference import ladder as reference
from reference.perturbed_covariance import build_perturbed_ladder

CUTS = {"host": "drop_hosts", "anchor": "drop_anchors", "supernova": "drop_supernovae"}


@pytest.fixture(scope="module")
def dense(small):
    """A ladder in which every pair of rows is correlated."""
    loadings = (
        np.random.default_rng(0).normal(size=(len(small.y), 400))
        * small.covariance.variances[:, None] ** 0.5
    )
    return reference.replace_covariance(
        small, small.covariance.matrix() + loadings @ loadings.T / 1000
    )


def solve_dense(model, row_mask):
    """Return the best-fit H0 and its lognormal sd, by dense least squares on ``row_mask``."""
    design = model.design.toarray()[row_mask]
    used = design.any(axis=0)
    matrix = model.ladder.covariance.matrix()[np.ix_(row_mask, row_mask)]
    mean, covariance, _ = reference.solve_least_squares(
        model.ladder.y[row_mask], design[:, used], matrix, model.prior.log_density_slope[used]
    )
    index = used[: model.names.index("5logH0")].sum()
    posterior = stats.lognorm(
        covariance[index, index] ** 0.5 * np.log(10) / 5, scale=10 ** (mean[index] / 5)
    )
    return posterior.median(), posterior.std()


def get_h0_mode(model):
    return model.reported(model.laplace.point)["H0"]


@pytest.mark.parametrize("by", CUTS)
@pytest.mark.parametrize("name", ["small", "dense"])
def test_gaussian_leave_one_out_matches_least_squares(request, name, by):
    ladder = request.getfixturevalue(name)
    model = fl.Model(ladder, selection="host", distance_prior="volume")
    table = fl.leave_one_out(model, by)
    assert len(table) == (2 if by == "anchor" else 6)
    for label, row in table.iterrows():
        removed_mask = (ladder.rows["host"] == label) & (
            (ladder.rows["kind"] == by) | (by == "host")
        )
        np.testing.assert_allclose(
            [row["H0"], row["sd"]], solve_dense(model, ~removed_mask.to_numpy()), rtol=1e-8
        )
    np.testing.assert_allclose(table["H0"] - table["shift"], get_h0_mode(model))


@pytest.mark.parametrize("by", CUTS)
def test_robust_leave_one_out_matches_refit(small, by):
    options = {"robust": True, "scatter": {"sim01": 0.1}, "priors": {"mu_sim01": fl.Normal(32, 1)}}
    for label, h0 in fl.leave_one_out(fl.Model(small, **options), by, draws=0)["H0"].items():
        is_named_host = by == "host" and label == "sim01"
        refit = fl.Model(
            small.select(**{CUTS[by]: [label]}), **({"robust": True} if is_named_host else options)
        )
        assert h0 == pytest.approx(get_h0_mode(refit), abs=1e-3)


def test_leaving_out_only_anchor_gives_nan_and_note(small):
    row = fl.leave_one_out(fl.Model(small.select(anchors="lmc")), "anchor").loc["lmc"]
    assert np.isnan(row["H0"])
    assert "no anchor" in row["note"]


def test_r22_leave_one_out_matches_refit(r22):
    for by, label, count in (
        ("host", "n5584", 37),
        ("anchor", "mw", 3),
        ("supernova", "2011fe", 280),
    ):
        table = fl.leave_one_out(fl.Model(r22, selection="shared"), by)
        refit = fl.Model(r22.select(**{CUTS[by]: [label]}), selection="shared")
        assert (len(table), table["H0"][label]) == (
            count,
            pytest.approx(get_h0_mode(refit), abs=1e-7),
        )


@pytest.mark.parametrize(
    ("name", "options"),
    [("dense", {"selection": "shared"}), ("small", {"robust": True}), ("small", {"student": 3})],
)
def test_influence_matches_refit(request, name, options):
    ladder = request.getfixturevalue(name)
    model = fl.Model(ladder, **options)
    shifts = fl.influence(model)["shift"]
    assert list(shifts.isna()) == list(ladder.rows["name"] == "intercept")
    for row in [0, 100, 250, *range(300, 308), *shifts[:300].abs().nlargest(3).index]:
        refit = fl.Model(ladder.subset(np.arange(len(shifts)) != row), **options)
        assert shifts[row] == pytest.approx(get_h0_mode(refit) - get_h0_mode(model), abs=3e-4)


def test_budget_equals_propagated_noise(small):
    fit = fl.Model(small).fit()
    budget, matrix, design = fl.error_budget(fit), small.covariance.matrix(), small.design.toarray()
    weighted = np.linalg.solve(matrix, design)
    response = np.linalg.solve(design.T @ weighted, weighted.T)[-1]
    rows = small.rows
    parts = {
        "anchor lmc": (rows["kind"] == "anchor") & (rows["host"] == "lmc"),
        "Cepheids in other hosts": (rows["kind"] == "cepheid") & rows["host"].str.startswith("sim"),
        "calibrator supernovae": rows["kind"] == "supernova",
        "Hubble flow": rows["name"] == "intercept",
    }
    for name, row_mask in parts.items():
        part_response = response * row_mask.to_numpy()
        assert budget["share"][name] == pytest.approx(
            part_response @ matrix @ part_response / (response @ matrix @ response)
        )
    error = fit.h0.mean * np.log(10) / 5 * np.sqrt(response @ matrix @ response)
    assert budget["variance"].sum() == pytest.approx(error**2, rel=2e-3)  # H0 is lognormal


def test_robust_budget_has_gaussian_limit(small):
    gaussian, student = (
        fl.error_budget(fl.Model(small, student=nu).fit(1000)) for nu in (None, 1e5)
    )
    np.testing.assert_allclose(student["share"], gaussian["share"], atol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"selection": "host", "priors": {"mu_sim01": fl.Normal(32, 0.1)}},
        {"robust": True, "selection": "shared"},
        {"student": 3, "robust": "cepheids", "scatter": 0.1},
    ],
    ids=["gaussian", "robust", "student"],
)
def test_budget_sums_to_variance(small, options):
    """The sum is tested before normalisation, which would hide a missing or repeated part."""
    model = fl.Model(small, **options)
    index = model.names.index("5logH0")
    variance = model.laplace.covariance[index, index]
    assert sum(decompose_variance(model).values()) == pytest.approx(variance, rel=1e-4)


def compute_h0_log_prior(p, data):
    return -0.5 * ((10 ** (p[0] / 5) - data[0]) / data[1]) ** 2


def compute_difference_log_prior(p, _):
    return -0.5 * ((p[0] - p[1]) / 2.0) ** 2


def compute_curvature_shift(p, row):
    return np.sinh(p[0]) * (np.log10(row[0]) - 1) ** 2


def make_intercept_column(rows):
    return (rows["name"] == "intercept").astype(float)


def is_cepheid(rows):
    return rows["kind"] == "cepheid"


OPTIONS_BY_CASE = {
    "fixed": {"fixed": {"Z_W": -0.3, "mu_sim02": 32.0}},
    "terms": {
        "terms": [
            fl.Term(compute_h0_log_prior, "5logH0", data=[65, 4]),
            fl.Term(compute_difference_log_prior, ["mu_sim01", "mu_sim03"]),
        ]
    },
    "shift": {
        "terms": [fl.Shift(compute_curvature_shift, "k", is_cepheid, "period")],
        "priors": {"k": fl.Normal(0, 1)},
        "fixed": {"Z_W": -0.3},
    },
    "flow column": {
        "columns": {"dM": make_intercept_column},
        "priors": {"dM": fl.Normal(0, 0.02), "H0": fl.Normal(70, 5)},
    },
    "scatter": {"scatter": {"sim01": "free", "lmc": "free"}, "distance_prior": "volume"},
}


@pytest.fixture(
    params=[(name, robust) for name in OPTIONS_BY_CASE for robust in (False, True)], ids=str
)
def extended_model(request, small):
    name, robust = request.param
    return fl.Model(small, robust=robust, **OPTIONS_BY_CASE[name])


@pytest.fixture
def refits(monkeypatch):
    """The row indices of each call that fell back to a full refit."""
    calls = []
    build = row_removal.RowRemoval.build_reduced_model
    monkeypatch.setattr(
        row_removal.RowRemoval,
        "build_reduced_model",
        lambda removal, row_indices: calls.append(row_indices) or build(removal, row_indices),
    )
    return calls


def refit_h0(model, removed_mask):
    """Return the best-fit H0 of a new model without the rows in ``removed_mask``."""
    return get_h0_mode(model.subset(~np.asarray(removed_mask)))


def test_leave_one_out_matches_refit_with_components(extended_model, refits):
    table = fl.leave_one_out(extended_model, draws=0)
    assert len(refits) <= 2  # the hosts that a term names
    for host, row in table.iterrows():
        h0 = refit_h0(extended_model, extended_model.ladder.rows["host"] == host)
        assert row["H0"] == pytest.approx(h0, abs=1e-3)


def test_influence_matches_refit_with_components(extended_model, refits):
    shifts = fl.influence(extended_model)["shift"]
    assert len(refits) <= 4  # the anchors and the intercept
    for row in [0, 250, 301, 306, *shifts[:300].abs().nlargest(2).index]:
        h0 = refit_h0(extended_model, np.arange(len(shifts)) == row)
        assert shifts[row] == pytest.approx(h0 - get_h0_mode(extended_model), abs=3e-4)


def test_budget_sums_to_variance_with_components(extended_model):
    index = extended_model.names.index("5logH0")
    parts = {part.name: value for part, value in decompose_variance(extended_model).items()}
    variance = extended_model.laplace.covariance[index, index]
    scatters = (
        extended_model.likelihood.noise.scatter_parameters
    )  # their ranges add to the curvature
    assert sum(parts.values()) == pytest.approx(variance, rel=1e-2 if scatters else 1e-4)
    assert ("added terms" in parts) == bool(extended_model.likelihood.contribution.terms)


def test_leave_one_out_reuses_split_of_perturbed_covariance(small, refits):
    model = fl.Model(build_perturbed_ladder(small, "across"), robust=True, selection="shared")
    noise = model.likelihood.noise
    split_covariance = fl.factor_covariance(noise.conditional.variances, noise.factors)
    expected = model.variant(replace(model.ladder, covariance=split_covariance))
    table = fl.leave_one_out(model, draws=0)
    assert not refits
    for host, row in table.iterrows():
        refitted = refit_h0(expected, small.rows["host"] == host)
        assert row["H0"] == pytest.approx(refitted, abs=1e-3)


def test_leave_one_out_accepts_any_label_column(small):
    cameras = np.where(
        small.star_mask, np.where(np.arange(len(small.y)) % 3, "wide", "narrow"), None
    )
    model = fl.Model(replace(small, rows=small.rows.assign(camera=cameras)), robust=True)
    row = fl.leave_one_out(model, "camera", draws=0).loc["narrow"]
    assert row["rows"] == 100
    expected = refit_h0(model, cameras == "narrow")
    assert row["H0"] == pytest.approx(expected, abs=1e-3)
    with pytest.raises(fl.InputError, match="labels"):
        fl.leave_one_out(model, "period")
    with pytest.raises(fl.InputError, match="camera"):
        fl.leave_one_out(model, "camra")


@pytest.mark.public_data("h0dn")
@pytest.mark.parametrize("robust", [False, True])
def test_network_leave_one_out_and_budget_by_route_method_and_source(robust):
    model = fl.Model(fl.load("h0dn", variant="V00"), robust=robust)
    assert list_groupings(model.ladder) == [
        "anchor",
        "host",
        "supernova",
        "route",
        "method",
        "source",
    ]
    for by, label in (("route", "sbf"), ("method", "trgb_hst"), ("source", "cchp")):
        row = fl.leave_one_out(model, by, draws=0).loc[label]
        refit = model.variant(model.ladder.select(drop={by: [label]}))
        assert row["H0"] == pytest.approx(get_h0_mode(refit), abs=1e-3)
        assert row["rows"] == len(model.ladder.y) - len(refit.ladder.y)

    parts = {part.name: value for part, value in decompose_variance(model).items()}
    assert {"Hubble flow", "sbf calibrators", "sbf flow", "masers flow"} <= set(parts)
    index = model.names.index("5logH0")
    assert sum(parts.values()) == pytest.approx(model.laplace.covariance[index, index], rel=1e-4)


@pytest.mark.public_data("h0dn")
def test_influence_refits_only_multi_anchor_distances(refits):
    model = fl.Model(fl.load("h0dn", variant="V99"))
    merged = model.ladder.merged_mask
    shifts = fl.influence(model)["shift"].to_numpy()
    assert merged.sum() <= len(refits) < 100
    for rows in (merged, ~merged):
        row = np.nanargmax(np.abs(shifts) * rows)
        h0 = refit_h0(model, np.arange(len(shifts)) == row)
        assert shifts[row] == pytest.approx(h0 - get_h0_mode(model), abs=1e-6)
