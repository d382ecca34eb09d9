"""The hyper-parameter paper, against an independent computation and against the paper."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fastladder as fl
from fastladder.studies import hyperparameters
from fastladder.studies.hyperparameters import fit_cases, has_long_tails, load_published_fits

REFERENCE = pd.read_csv(
    Path(__file__).parents[1] / "reference" / "hyperparameter_fits.csv",
    comment="#",
    dtype={"fit": str},
).set_index(["fit", "swapped"])
TOY_ROUNDING = {0.606: 5e-4, 0.7: 5e-3, 0.79: 5e-3, 0.85: 5e-3} | dict.fromkeys(
    [1.0, 1.1, 1.4, 1.5, 2.2], 0.05
)


@pytest.fixture(scope="module")
def fits(r11, r16):
    return fit_cases(hyperparameters.list_cases(), min_ess=hyperparameters.get_min_ess)


@pytest.mark.parametrize("case", REFERENCE.index, ids=lambda case: case[0] + "-swapped" * case[1])
def test_fit_matches_reference(fits, case):
    fit = fits[case]
    expected = REFERENCE.loc[case]
    assert (fit.model.ladder.rows["kind"] == "cepheid").sum() == expected["cepheids"]
    assert fit.h0.mean == pytest.approx(expected["H0"], abs=0.05 * expected["H0_sd"])
    assert fit.h0.sd == pytest.approx(expected["H0_sd"], rel=0.05)
    for name in ("M_W", "b_W", "Z_W"):
        actual = fit.estimate(name)
        rounding = 0.005 if name == "M_W" else 0.0005
        assert actual.mean == pytest.approx(expected[name], abs=0.1 * actual.sd + rounding)
    weights = expected[["cepheid", "supernova", "anchor"]].dropna()
    # The reference takes the maximum in H0 itself, where a prior flat in H0 adds no slope.
    model = fit.model.variant(h0_prior="log")
    by_row = pd.Series(model.likelihood.system.compute_weights(model.ladder.y, model.laplace.point))
    actual = by_row.groupby(model.ladder.rows["kind"]).mean()[weights.index]
    np.testing.assert_allclose(actual, weights, atol=0.02)


def test_long_tailed_fits_get_larger_ess(fits):
    for case, fit in fits.items():
        if has_long_tails(case.fit):
            assert fit.summary().loc["H0", "ess"] >= 40_000, case
        else:  # the sd's error grows as sqrt(1 + excess kurtosis / 2)
            assert stats.kurtosis(fit.draws["H0"]) < 2, case


@pytest.fixture(scope="module")
def study_table(fits):
    return pd.DataFrame(hyperparameters.build_comparisons(fits)).set_index("name")


def get_max_difference(fits, name, published):
    """Return a bound on ``|computed - published|`` that an independent computation also meets."""
    prefix, _, quantity = name.rpartition(".")
    if name.startswith("fit-"):
        fit = prefix.removeprefix("fit-")
        is_r11 = load_published_fits().at[fit, "data"] == "r11"
        if is_r11:
            mean_limit, sd_limit = (0.5, 0.12) if fit in ("2", "5", "8") else (0.35, 0.05)
        else:
            mean_limit, sd_limit = (0.2, 0.05) if int(fit) < 58 else (0.5, 0.25)
        limits = {"H0": mean_limit, "H0_sd": sd_limit * published, "b_W": 0.01, "weight": 0.02}
        return limits.get(quantity) or 0.35 * fits[fit, is_r11].estimate(quantity).sd
    if name.startswith("toy."):
        return 0.01 * published + TOY_ROUNDING[published]
    if quantity.endswith("_sd"):
        return 0.1 * published + {"A_sd": 5e-4, "b_W_sd": 5e-3}[quantity]
    if name.startswith(("table-4", "systematic")):
        return 0.02
    return 0.1 if name.startswith("tension") else {"A": 0.005, "b_W": 0.015}.get(quantity, 0.01)


def test_values_are_near_published(fits, study_table):
    """The bounds hold for exact posteriors. A sampled value also has its Monte Carlo error."""
    as_published = study_table[~study_table.index.str.contains("by-name")]
    values = as_published[["published", "computed", "monte_carlo_error"]]
    distant = {
        name
        for name, published, computed, error in values.itertuples()
        if not abs(computed - published) - 3 * error <= get_max_difference(fits, name, published)
    }
    assert distant == {"fit-35.weight", "fit-43.M_W", "fit-43.Z_W"}
    assert study_table["computed"]["fit-29.H0"] == pytest.approx(74.98, abs=0.2)


def test_statuses_are_as_expected(study_table):
    """Only statuses that are exact, or many standard errors from changing, are asserted."""
    status = study_table["status"]
    assert status.index[status == "circular"].str.startswith("table-2.d.").all()
    assert (status == "other-setup").tolist() == status.index.str.contains("by-name").tolist()
    differing = ["fit-35.weight", "fit-43.M_W", "fit-43.Z_W", "fit-56.H0_sd", "fit-58.H0_sd"]
    assert set(status[differing]) == {"differs"}
    assert set(status[["fit-29.weight", "fit-44.b_W", "toy.clean-hp-fixed.error"]]) == {"agrees"}
    assert (status == "differs").equals(study_table["cause"] != "")


def test_monte_carlo_errors_match_theory(fits, study_table):
    errors = study_table["monte_carlo_error"]
    h0 = fits["44", False].summary().loc["H0"]
    assert errors["fit-44.H0"] == pytest.approx(h0["sd"] / h0["ess"] ** 0.5, rel=0.4)
    assert errors["fit-44.weight"] == 0
    # The sd of N values of kurtosis K has the relative error sqrt((K - 1) / 4N): K is 30 here.
    expected = 2**0.5 * 2.244 * (29 / 4e6) ** 0.5
    assert errors["toy.contaminated-gaussian-free.sigma"] == pytest.approx(expected, rel=0.5)


def test_single_anchor_fit_is_shaped_by_bounds(fits):
    assert "H0" in fits["58", False].shaped_by_bounds
    assert not fits["44", False].shaped_by_bounds


def test_fit_56_matches_least_squares(r16):
    fit = fl.Model(r16).fit()
    summary = fit.summary().loc[["5logH0", "M_W", "b_W", "Z_W"], ["mean", "sd"]]
    expected = [(9.32932, 0.04288), (-4.87373, 0.60654), (-3.27841, 0.01032), (-0.12682, 0.06876)]
    np.testing.assert_allclose(summary, expected, atol=1e-5)
    np.testing.assert_allclose(
        fit.host_distances(joint=True)[0][["n4258", "lmc"]], [29.3134, 18.4569], atol=1e-4
    )
    assert fit.chi2 == pytest.approx(2194.415, abs=1e-3)


def test_mode_of_fit_44_matches_reference(r16):
    model = fl.Model(r16, robust=True)
    fit = model.fit(1000)
    mode = fit.mode[["H0", "M_W", "b_W", "Z_W"]]
    assert (np.abs(mode - [73.474, -4.982, -3.2793, -0.1146]) < [1e-3, 1e-3, 1e-4, 1e-4]).all()
    prior_on_z = -0.5 * (mode["Z_W"] / 0.25) ** 2 - np.log(0.25 * np.sqrt(2 * np.pi))
    total = model.log_likelihood(model.laplace.point) + prior_on_z
    assert total == pytest.approx(192.954 + 10.167 + 3.802 + 5.786, abs=0.002)
    rows = fit.residuals().query("kind == 'cepheid'")
    full_weight_counts = (rows["weight"] == 1).groupby(rows["host"]).sum()
    np.testing.assert_allclose(
        [full_weight_counts.sum(), *full_weight_counts[["lmc", "m31", "mw"]]],
        [1597, 611, 243, 12],
        atol=1,
    )


@pytest.mark.public_data("r11", "r16")
@pytest.mark.parametrize(
    ("data", "options", "expected"),
    [
        ("r16", {"reddening": 0.47, "zero_point_error": 0.04}, (73.48, 2.32)),
        ("r11", {}, (74.09, 3.14)),
    ],
)
def test_fit_with_zero_point_error_matches_reference(data, options, expected):
    model = fl.Model(
        fl.load(data, **options), robust=True, h0_prior="linear", priors={"H0": fl.Range(55, 95)}
    )
    np.testing.assert_allclose(model.fit(min_ess=10_000).h0[:2], expected, atol=0.05 * expected[1])


@pytest.mark.parametrize("anchor", ["n4258", "lmc", "mw"])
@pytest.mark.parametrize("data", ["r11", "r16"])
def test_default_priors_converge_with_one_anchor(request, data, anchor):
    ladder = request.getfixturevalue(data).select(anchors=[anchor])
    fit = fl.Model(ladder, robust=True, scatter="free").fit(2000)
    assert fit.statistics()["max_r_hat"] <= 1.01
    assert 68 < fit.h0.q50 < 80


def test_toy_experiments_match_reference():
    toys = fl.studies.toy_experiments().drop(["clean-gaussian-fixed", "clean-gaussian-free"])
    np.testing.assert_allclose(toys["error"], [1.420, 1.000, 1.481, 1.140, 1, 2.244], rtol=0.01)
    np.testing.assert_allclose(toys["sigma"], [1, 0.6061, 1, 0.6966, 1, 2.244], rtol=0.01)
    np.testing.assert_allclose(toys["weight"][:4], [0.849, 0.658, 0.792, 0.663], rtol=0.01)
