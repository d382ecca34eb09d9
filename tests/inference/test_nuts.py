"""The built-in sampler against known posteriors."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fastladder as fl
from fastladder.inference import nuts
from fastladder.inference.sampling import SamplingSettings
from reference.ladder import compute_hp_log_density


def fit_with_nuts(model, draws=10_000):
    return fl.LadderFit(
        model, nuts.sample_with_nuts(model, SamplingSettings(draws, threads=2)), draws, 0
    )


@pytest.mark.parametrize("selection", [None, "hierarchical"])
def test_draws_match_closed_form(small, selection):
    model = fl.Model(small, selection=selection, distance_prior="volume")
    assert not model.fit().sampled
    exact, actual = model.fit().summary(), fit_with_nuts(model, 20_000).summary()
    assert (
        (actual["mean"] - exact["mean"]).abs() < 4.5 * exact["sd"] / np.sqrt(actual["ess"])
    ).all()
    np.testing.assert_allclose(actual["sd"], exact["sd"][actual.index], rtol=0.06)


def test_bounds_truncate_and_are_reported(small):
    free = fl.Model(small).fit().estimate("b_W")
    fit = fl.Model(
        small, priors={"b_W": fl.Range(free.mean + free.sd, free.mean + 3 * free.sd)}
    ).fit(20_000)
    z_scores = (fit.draws["b_W"] - free.mean) / free.sd
    assert stats.kstest(z_scores[::10], stats.truncnorm(1, 3).cdf).pvalue > 1e-3
    assert fit.shaped_by_bounds == ["b_W"]


def test_heavy_tailed_quantiles_match_quadrature():
    y, grid = np.array([9.0, 9.3, 10.5]), np.linspace(7, 12, 20_001)
    ladder = fl.Ladder.from_matrices(y, np.ones((3, 1)), np.full(3, 0.04))
    fit = fl.Model(ladder, robust=True, priors={"5logH0": fl.Range(7, 12)}).fit(40_000)
    density = np.exp(compute_hp_log_density((y[:, None] - grid) / 0.2).sum(axis=0))
    expected = np.interp([0.1587, 0.5, 0.8413], density.cumsum() / density.sum(), grid)
    np.testing.assert_allclose(fit.estimate("5logH0")[2:], expected, atol=0.03)


def test_draws_are_independent_of_thread_count(small):
    one_thread, three_threads, other_seed = (
        fl.Model(small, robust=True).fit(1000, seed, threads)
        for seed, threads in ((1, 1), (1, 3), (2, 1))
    )
    pd.testing.assert_frame_equal(one_thread.draws, three_threads.draws, check_exact=True)
    assert one_thread.h0 != other_seed.h0


def test_short_run_is_extended_until_converged(small):
    summary = fl.Model(small, robust=True, scatter="free").fit(draws=10, min_ess=1500).summary()
    assert summary["ess"].min() >= 400
    assert summary["ess"]["H0"] >= 1500
    assert summary["r_hat"].max() <= 1.01


def test_unconverged_run_raises(small, monkeypatch):
    monkeypatch.setattr(nuts, "MAX_VALUES", 4000)
    with pytest.raises(fl.ConvergenceError, match="effective draws"):
        fl.Model(small, robust=True).fit(draws=100)


def test_closed_form_draws_match_summary(small):
    fit = fl.Model(small, selection="hierarchical").fit(draws=40_000)
    summary = fit.summary()
    assert ((fit.draws.mean()[summary.index] - summary["mean"]).abs() < 0.025 * summary["sd"]).all()
    np.testing.assert_allclose(fit.draws.std()[summary.index], summary["sd"], rtol=0.03)


@pytest.mark.parametrize("selection", [None, "shared"])
def test_example_fit_recovers_true_h0(example, selection):
    h0 = fl.Model(example, robust=True, selection=selection).fit(2000).h0
    assert abs(h0.mean - example.truth["H0"]) < 2 * h0.sd < 5


def test_robust_fit_is_insensitive_to_large_outlier(small):
    y = small.y.copy()
    y[3] += 8
    without_outlier = small.subset(np.arange(len(y)) != 3)
    robust, gaussian = (
        [
            fl.Model(ladder, robust=robust).laplace.point[0]
            for ladder in (without_outlier, small.with_data(y))
        ]
        for robust in (True, False)
    )
    assert abs(np.diff(robust)) < 0.1 * abs(np.diff(gaussian))


@pytest.mark.parametrize("seed", range(3))
def test_funnel_has_no_divergences(seed):
    ladder = fl.simulate_ladder(hosts=3, cepheids=90, shared_fraction=0.2)
    fit = fl.Model(ladder, robust="cepheids", selection="hierarchical").fit(1000, seed)
    assert fit.divergences == 0
