"""Divergent trajectories: they bias a funnel, but not a density with a restricted support."""

import math

import numpy as np
import pytest
from scipy import stats

import fastladder as fl
from fastladder.inference import nuts


def compute_log_funnel(p, data):
    return -0.5 * (p[0] / 1.5) ** 2 - 0.5 * np.sum(p[1:] ** 2) * math.exp(-p[0]) - 2.5 * p[0]


@pytest.fixture(scope="module")
def funnel():
    priors = {"v": fl.Range(-15, 15)} | {f"x{k}": fl.Range(-1000, 1000) for k in range(5)}
    return fl.TermsPosterior([fl.Term(compute_log_funnel, list(priors))], priors)


def test_funnel_neck_has_its_mass(funnel):
    fits = [funnel.fit(seed=seed) for seed in range(4)]
    assert max(fit.divergences / len(fit.draws) for fit in fits) <= 2e-5
    v = np.concatenate([fit.draws["v"] for fit in fits])
    assert v.std() == pytest.approx(1.5, abs=0.05)
    assert (v < -3).mean() == pytest.approx(stats.norm.cdf(-2), abs=0.0065)


def test_persistent_divergences_raise(funnel, monkeypatch):
    monkeypatch.setattr(nuts, "_MAX_STEP_REDUCTIONS", 0)
    with pytest.raises(fl.ConvergenceError, match="trajectories diverged"):
        funnel.fit(30_000)


def test_restricted_support_is_sampled():
    term = fl.Term(lambda p, data: -0.5 * p[0] ** 2 if p[0] > -3.5 else -np.inf, "x")
    draws = fl.TermsPosterior([term], {"x": fl.Range(-10, 10)}).fit(40_000).draws["x"]
    assert stats.kstest(draws, stats.truncnorm(-3.5, 10).cdf).statistic < 0.025
