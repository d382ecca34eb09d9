"""Influence, error budgets and links of hierarchical models, against direct refits."""

import numpy as np
import pytest

import fastladder as fl
from fastladder.ladder.analysis.budget import decompose_marginal_variance


@pytest.fixture(scope="module")
def model(small):
    return fl.Model(small, selection="hierarchical")


@pytest.fixture(scope="module")
def exact_shifts(model):
    return fl.influence(model)["shift"]


def test_gaussian_influence_equals_shift_of_refitted_median(small, model, exact_shifts):
    assert list(exact_shifts.isna()) == list(small.rows["name"] == "intercept")
    for row in [0, 100, 250, *range(300, 308), *exact_shifts[:300].abs().nlargest(3).index]:
        refit = fl.Model(small.subset(small.rows.index != row), selection="hierarchical")
        assert exact_shifts[row] == pytest.approx(refit.fit().h0.q50 - model.fit().h0.q50, abs=1e-7)


def test_sampled_influence_has_gaussian_limit(model, exact_shifts):
    shifts = fl.influence(model.variant(student=1e5))["shift"]
    assert list(shifts.isna()) == list(exact_shifts.isna())
    errors = (shifts - exact_shifts) / model.fit().h0.sd
    assert errors.abs().max() < 0.1
    # A star's Monte Carlo error is 1.25 sqrt(leverage / ESS), about 0.005, and its shift is larger.
    assert np.sqrt(np.mean(errors[:300] ** 2)) < 0.01
    assert np.corrcoef(shifts[:300], exact_shifts[:300])[0, 1] > 0.95


def test_budget_sums_to_marginal_variance(model):
    """The sum is tested before normalisation, which would hide a missing part."""
    fit = model.fit()
    variances = {part.name: value for part, value in decompose_marginal_variance(fit).items()}
    assert sum(variances.values()) == pytest.approx(fit.estimate("5logH0").sd ** 2, rel=5e-3)
    assert fl.error_budget(fit).at["selection spread", "share"] > 0


def test_budget_with_fixed_tau_has_no_spread(model):
    budget = fl.error_budget(model.variant(fixed={"tau": 1e-4}).fit(1000))
    expected = fl.error_budget(model.variant(selection="shared").fit())
    assert list(budget.index) == list(expected.index)
    np.testing.assert_allclose(budget["share"], expected["share"], atol=1e-4)


def test_link_weight_equals_response_of_posterior(small, model):
    links = fl.network_links(model.fit()).query("stage == 'anchor to method'").set_index("from")
    is_anchor = (small.rows["kind"] == "anchor") & (small.rows["host"] == "lmc")
    moved = model.with_data(small.y - 0.01 * is_anchor.to_numpy())
    shift = moved.fit().estimate("5logH0").mean - model.fit().estimate("5logH0").mean
    assert links.at["lmc", "weight"] == pytest.approx(shift / 0.01, abs=0.02)
    assert links["weight"].sum() == pytest.approx(1, abs=1e-4)
