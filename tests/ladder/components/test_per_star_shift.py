"""A Shift with a value for each Cepheid, on Gaussian rows of each kind of covariance."""

import numpy as np
import pytest
from scipy import stats

import fastladder as fl


def compute_logarithmic_offset(p, row):
    return np.log1p(p[0] * row[0] / 200)


def build_covariance(ladder, kind):
    if kind == "independent":
        return ladder.covariance.variances
    if kind == "by host":
        return ladder.covariance
    factors = 0.03 * np.random.default_rng(0).standard_normal((len(ladder.y), 11))
    low_rank = fl.factor_covariance(ladder.covariance.variances, factors)
    return low_rank if kind == "across hosts" else low_rank.matrix() + ladder.covariance.matrix()


@pytest.mark.parametrize("kind", ["independent", "by host", "across hosts", "both, as a matrix"])
def test_shift_likelihood_matches_multivariate_normal(kind):
    base = fl.simulate_ladder(hosts=5, cepheids=500, shared_fraction=0.3)
    covariance = build_covariance(base, kind)
    ladder = fl.Ladder.from_matrices(base.y, base.design, covariance, base.names, base.rows)
    shift = fl.Shift(
        compute_logarithmic_offset, "k", lambda rows: rows["kind"] == "cepheid", "period"
    )
    model = fl.Model(ladder, terms=[shift], priors={"k": fl.Range(-0.5, 0.5)})
    theta = model.initial_points(1)[0]

    periods = ladder.rows["period"].fillna(0).to_numpy() / 200
    residuals = ladder.y - ladder.design @ theta[:-1] - np.log1p(theta[-1] * periods)
    matrix = ladder.covariance.matrix()
    weighted = np.linalg.solve(matrix, residuals)
    expected_gradient = np.r_[
        weighted @ ladder.design, weighted @ (periods / (1 + theta[-1] * periods))
    ]
    value, gradient = model.log_likelihood_and_gradient(theta)
    assert value == pytest.approx(stats.multivariate_normal(cov=matrix).logpdf(residuals), abs=1e-7)
    np.testing.assert_allclose(gradient, expected_gradient, rtol=1e-6, atol=1e-5)
    assert model.chi2(theta) == pytest.approx(residuals @ weighted)
