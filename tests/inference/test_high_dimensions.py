"""The sparse metric and the optimiser, with hundreds of simulated hosts."""

import numpy as np
import pytest
from scipy import stats

import fastladder as fl
from fastladder.inference import nuts
from fastladder.inference.adaptation import FactoredMetric
from fastladder.inference.sampling import SamplingSettings


@pytest.fixture(scope="module")
def large_ladder():
    return fl.simulate_ladder(hosts=140, cepheids=3000, shared_fraction=0.2)


def fit_with_nuts(model, draws):
    return fl.LadderFit(
        model, nuts.sample_with_nuts(model, SamplingSettings(draws, threads=2)), draws, 0
    )


@pytest.mark.parametrize("max_sparse_fraction", [0.04, 0.0], ids=["sparse", "dense"])
def test_draws_match_closed_form(large_ladder, max_sparse_fraction, monkeypatch):
    monkeypatch.setattr("fastladder.inference.adaptation._MAX_SPARSE_FRACTION", max_sparse_fraction)
    model = fl.Model(large_ladder)
    metric = FactoredMetric(model.laplace.covariance, model.bounds).packed
    assert bool(metric.pattern[0]) == bool(max_sparse_fraction)
    exact, actual = model.fit().summary(), fit_with_nuts(model, 6000).summary()
    assert (
        (actual["mean"] - exact["mean"]).abs() < 4.5 * exact["sd"] / np.sqrt(actual["ess"])
    ).all()
    np.testing.assert_allclose(actual["sd"], exact["sd"], rtol=0.07)


def test_sparse_metric_reflects_off_bound(large_ladder):
    free = fl.Model(large_ladder).fit().summary().loc[["M_W", "5logH0"]]
    mean, sd = free.loc["M_W", ["mean", "sd"]]
    fit = fl.Model(large_ladder, priors={"M_W": fl.Range(mean, mean + 3 * sd)}).fit(6000)
    z_scores = (fit.draws["M_W"] - mean) / sd
    assert stats.kstest(z_scores[::10], stats.truncnorm(0, 3).cdf).pvalue > 1e-3


def test_robust_step_count_does_not_grow_with_hosts(large_ladder):
    fit = fl.Model(large_ladder, robust=True, selection="shared").fit(3000)
    assert fit.solution.steps < 7.5 * len(fit.draws)
    assert fit.summary()["ess"]["H0"] > 0.5 * len(fit.draws)


def test_factored_metric_corrects_only_mismatched_columns():
    """300 draws of 200 parameters, each correlated with the last, whose variance is too small."""
    initial_sqrt = np.eye(200)
    initial_sqrt[:, -1] = 1.0
    bounds = np.tile([-np.inf, np.inf], (200, 1))
    draws = np.random.default_rng(0).standard_normal((300, 200))
    metric = FactoredMetric(initial_sqrt @ initial_sqrt.T, bounds)
    assert not metric.adapt(draws @ initial_sqrt.T)
    true_sqrt = initial_sqrt * np.r_[np.ones(199), 4.0]
    true_sqrt[0, -1] = -4.0  # and one correlation has the other sign
    assert metric.adapt(draws @ true_sqrt.T)
    singular_values = np.linalg.svd(true_sqrt[metric._order].T @ metric._factor, compute_uv=False)
    assert 0.7 < singular_values.min() < singular_values.max() < 1.4
    assert np.count_nonzero(metric._factor) == 2 * 200 - 1


def test_optimiser_converges_for_hierarchy_of_370_hosts():
    ladder = fl.simulate_ladder(hosts=370, cepheids=31_300, outliers=0.03, shared_fraction=0.2)
    model = fl.Model(ladder, selection="hierarchical")
    fit = model.fit()
    point, covariance = model.laplace
    gradient = model.log_posterior_and_gradient(point)[1]
    assert point[-1] == model.bounds[-1, 1] and gradient[-1] > 0  # tau is at its upper bound
    assert gradient[:-1] @ covariance[:-1, :-1] @ gradient[:-1] < 1e-4
    per_host = model.variant(selection="host").fit().chi2
    assert per_host < fit.chi2 < per_host + 370
