"""Robust null tests take their noise from the data, so their p-values are valid for any noise."""

import numpy as np
import pytest
from scipy import stats

import fastladder as fl
from fastladder.ladder.model.mock_inputs import compute_standardised_residuals
from fastladder.ladder.predictive.likelihood_ratio import LikelihoodRatioStatistic
from reference import ladder as reference

TRUE_NOISE = {
    "gaussian": {"noise": "gaussian"},
    "contaminated": {"noise": "gaussian", "inject": fl.Injection(outliers=0.1)},
    "hyper-parameter": {"noise": "model"},
}


@pytest.fixture(scope="module")
def null_model():
    return fl.Model(fl.simulate_ladder(seed=2, hosts=4, cepheids=300), robust=True)


def test_noise_resamples_residuals_by_kind(small):
    model = fl.Model(reference.replace_covariance(small, small.covariance.variances), robust=True)
    data, means = fl.Mocks(model, noise="residuals").draw_with_mean(300)
    z_scores = (data - means) / np.sqrt(small.covariance.variances)
    stars = small.star_mask[model.likelihood.noise.robust]
    residuals = compute_standardised_residuals(model.likelihood, model.laplace)[stars]
    sample = np.r_[residuals, -residuals]
    assert stats.ks_2samp(z_scores[:, small.star_mask].ravel(), sample).statistic < 0.01
    assert z_scores[:, small.star_mask].max() == pytest.approx(sample.max()) and sample.max() > 5
    assert np.abs(z_scores[:, small.rows["kind"] == "anchor"]).max() < 3


def test_standardised_residuals_have_unit_variance():
    model = fl.Model(fl.simulate_ladder(seed=2, hosts=12, cepheids=150), robust="cepheids")
    models = map(model.with_data, fl.Mocks(model, noise="gaussian").draw(25))
    pooled = np.concatenate(
        [compute_standardised_residuals(refit.likelihood, refit.laplace) for refit in models]
    )
    assert np.nanvar(pooled) == pytest.approx(1, abs=0.05)


def test_few_robust_rows_get_nearly_gaussian_noise(small):
    model = fl.Model(small, robust="anchors")
    rows = model.likelihood.noise.robust
    data, means = fl.Mocks(model, noise="residuals").draw_with_mean(2000)
    z_scores = ((data - means) / np.sqrt(small.covariance.variances))[:, rows]
    assert z_scores.std() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("true_noise", TRUE_NOISE)
def test_p_values_are_uniform(null_model, true_noise):
    """Mocks about each data set's mode replace its posterior's, which would need a chain."""
    statistic = LikelihoodRatioStatistic(null_model, [null_model.variant(selection="shared")])
    data = fl.Mocks(null_model, **TRUE_NOISE[true_noise]).draw(100, seed=5)
    p_values = []
    for k, (y, observed) in enumerate(zip(data, statistic(data), strict=True)):
        mocks = fl.Mocks(null_model.with_data(y), truth={}, noise="residuals").draw(199, seed=k)
        values = statistic(mocks)
        shifts = values[:, 0] - values[:, 1] < observed[0] - observed[1]
        p_values.append([shifts.mean(), np.mean(values[:, 2] > observed[2])])
    assert stats.kstest(np.array(p_values), "uniform", axis=0).pvalue.min() > 0.01


def test_resumed_run_keeps_its_noise_kind(null_model, tmp_path):
    model = null_model.variant(selection="shared")
    first = fl.null_test(model, 50, noise="model", out=tmp_path)
    resumed = fl.null_test(model, 50, out=tmp_path)
    assert resumed.noise == "model" and (resumed.delta_h0 == first.delta_h0).all()
    with pytest.raises(fl.InputError, match="noise"):
        fl.null_test(model, 50, noise="residuals", out=tmp_path)
