"""The error that is printed for H0, where long tails make the sd vary between seeds."""

import numpy as np
import pytest

import fastladder as fl
from fastladder.inference.chains import Chains
from fastladder.inference.closed_form import QUANTILES, Estimate
from reference.ladder import compute_hp_log_density


def test_estimate_leads_with_interval_only_for_long_tails():
    normal = Estimate(73.04, 1.04, 72.0, 73.03, 74.07)
    assert (normal.format_headline(), normal.error) == ("73.04 ± 1.04", 1.04)
    long_tailed = Estimate(75.2, 4.6, 72.1, 75.0, 78.1)
    assert long_tailed.error == pytest.approx(3.0)
    assert repr(long_tailed).startswith("75.0 +3.1 -2.9 (median 75.0, 68% within 72.1 to 78.1;")


def test_noise_of_short_run_is_not_long_tails():
    normal_draws = np.random.default_rng(0).standard_normal((50, 1, 4, 125))
    estimates = [Chains(["x"], draws, 0, 0).estimate("x") for draws in normal_draws]
    assert not any(estimate.has_long_tails for estimate in estimates)
    assert any(Estimate(*estimate).has_long_tails for estimate in estimates)


def test_error_of_one_robust_measurement_matches_quadrature_for_every_seed():
    ladder = fl.Ladder.from_matrices([9.3], np.ones((1, 1)), np.full(1, 0.04**2))
    model = fl.Model(ladder, robust=True)
    grid = np.linspace(*model.bounds[0], 100_000)
    cdf = np.exp(compute_hp_log_density((9.3 - grid) / 0.04)).cumsum()
    expected = np.ptp(10 ** (np.interp(QUANTILES, cdf / cdf[-1], grid) / 5)) / 2
    fits = [model.fit(seed=seed) for seed in range(6)]
    np.testing.assert_allclose([fit.h0.error for fit in fits], expected, rtol=0.03)
    assert all(fit.h0.has_long_tails and fit.h0.format_headline() in repr(fit) for fit in fits)
    assert "long tails" in fits[0].summarise_variant()["note"]
