"""The distribution and reproducibility of mocks, and statistics of them."""

import os
import pickle
import subprocess
import sys

import numba
import numpy as np
import pytest
from scipy import linalg, stats

import fastladder as fl
from reference import ladder as reference


@pytest.fixture(scope="module")
def diagonal_ladder(small):
    return reference.replace_covariance(small, small.covariance.variances)


def draw_z_scores(model, n=400, **options):
    """Return the distant Cepheids' noise in n mocks, divided by their errors."""
    ladder, truth = model.ladder, model.laplace.point
    data = fl.Mocks(model, truth=dict(zip(model.names, truth, strict=True)), **options).draw(n)
    noise = (data - model.design @ truth) / np.sqrt(ladder.covariance.variances)
    return noise[:, (ladder.rows["kind"] == "cepheid") & (ladder.rows["host"] != "lmc")].ravel()


def test_mocks_are_independent_of_register_count(small, tmp_path):
    mocks = fl.Mocks(
        fl.Model(reference.replace_covariance(small, reference.perturb_covariance(small, 1.0)))
    )
    script = (
        "import pickle, sys; from fastladder_kernels.runtime import simd\n"
        "simd.REGISTER_COUNT = {8: 32, 32: 8}[simd.REGISTER_COUNT]\n"
        "sys.stdout.buffer.write(pickle.load(sys.stdin.buffer).draw(7).tobytes())"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script],
        input=pickle.dumps(mocks),
        env={**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)},
    )
    assert output == mocks.draw(7).tobytes()


@pytest.mark.parametrize("form", ["factors", "dense", "split"])
def test_mocks_have_ladder_covariance(small, form):
    ladder = (
        reference.replace_covariance(small, reference.perturb_covariance(small, 1.0))
        if form == "dense"
        else small
    )
    truth = {name: small.truth[name] for name in small.names}
    data = fl.Mocks(fl.Model(ladder, robust=form == "split"), truth=truth, noise="gaussian").draw(
        20_000
    )
    cholesky_factor = np.linalg.cholesky(ladder.covariance.matrix())
    whitened = linalg.solve_triangular(
        cholesky_factor, (data - ladder.design @ list(truth.values())).T, lower=True
    )
    assert np.abs(whitened.mean(axis=1)).max() < 4.5 / np.sqrt(len(data))
    # The spectrum of uncorrelated noise subtract_last_from_first at the Marchenko-Pastur edges.
    edge = np.sqrt(len(whitened) / len(data))
    np.testing.assert_allclose(
        np.sqrt(np.linalg.eigvalsh(np.cov(whitened))[[0, -1]]), [1 - edge, 1 + edge], atol=0.01
    )


@pytest.mark.parametrize(
    "options", [{}, {"robust": True, "scatter": "free"}, {"selection": "hierarchical"}], ids=str
)
def test_mock_depends_only_on_seed_and_index(small, options):
    fit = fl.Model(small, **options).fit(1000)
    expected = fit.simulate(37, seed=3)
    assert (fit.simulate(5, seed=3, start=30) == expected[30:35]).all()
    assert (fit.simulate(1, seed=3, start=36) == expected[36]).all()
    assert not (fit.simulate(37, seed=4) == expected).any()


@pytest.mark.parametrize("robust", [False, True])
def test_true_parameters_follow_posterior(small, robust):
    fit = fl.Model(small, robust=robust).fit()
    mocks = fl.Mocks(fit)
    true_parameters, summary = mocks.draw_with_truth(5000)[1], fit.summary().loc[mocks.names]
    assert (np.abs(true_parameters.mean(0) - summary["mean"]) < 0.06 * summary["sd"]).all()
    np.testing.assert_allclose(true_parameters.std(0), summary["sd"], rtol=0.08)


def test_model_noise_follows_model_density(diagonal_ladder):
    def compute_cdf(x):
        return stats.norm.cdf(x) - (stats.norm.cdf(x) - 0.5) / x**2 + stats.norm.pdf(x) / x

    model = fl.Model(diagonal_ladder, robust=True)
    assert stats.kstest(draw_z_scores(model), compute_cdf).pvalue > 1e-3
    assert stats.kstest(draw_z_scores(model, noise="gaussian"), "norm").pvalue > 1e-3


def test_free_scatter_increases_mock_variance(diagonal_ladder):
    model = fl.Model(diagonal_ladder, scatter="free")
    truth = dict(zip(model.names, model.laplace.point, strict=True)) | {"log_scatter_lmc": -0.8}
    lmc = (diagonal_ladder.rows["host"] == "lmc") & (diagonal_ladder.rows["kind"] == "cepheid")
    variances = fl.Mocks(model, truth=truth).draw(2000)[:, lmc].var(axis=0)
    assert variances.mean() == pytest.approx(0.08**2 + 10**-1.6, rel=0.02)


def test_injections_have_expected_moments(diagonal_ladder):
    model, cut = fl.Model(diagonal_ladder), fl.TruncatedBivariate(0.3, 0.7)
    assert draw_z_scores(model, inject=fl.Injection(selection=-0.2)).mean() == pytest.approx(
        -0.2, abs=0.01
    )
    truncated = draw_z_scores(model, inject=fl.Injection(cut=cut))
    np.testing.assert_allclose(
        [truncated.mean(), truncated.var()], [cut.mean, cut.variance], atol=0.012
    )
    contaminated = draw_z_scores(model, 2000, inject=fl.Injection(outliers=0.1))
    assert contaminated.std() == pytest.approx(2.244, rel=0.015)


@pytest.mark.parametrize("form", ["numpy", "numba", "vectorized"])
def test_user_statistic_matches_simulated_mocks(small, form):
    def subtract_last_from_first(y):
        return y[..., 0] - y[..., -1]

    fit = fl.Model(small).fit()
    statistic = numba.njit(lambda y: y[0] - y[-1]) if form == "numba" else subtract_last_from_first
    values = fl.mock_statistics(
        fit, statistic, 700, seed=2, vectorized=form == "vectorized", chunk=99
    )
    assert (values == subtract_last_from_first(fit.simulate(700, seed=2))).all()


def test_too_many_mocks_raise_with_remedy(example):
    with pytest.raises(fl.InputError, match="mock_statistics"):
        fl.Model(example).fit().simulate(10**9)


def test_selection_term_recovers_injected_cut(example):
    cut = fl.TruncatedBivariate(1.2, 0.5)
    ladder = reference.replace_covariance(example, example.covariance.variances)
    null_model = fl.Model(ladder)
    source = fl.Mocks(null_model, inject=fl.Injection(cut=cut))
    biased = fl.recovery_test(null_model, source, 4000)
    corrected = fl.recovery_test(null_model.variant(selection="shared"), source, 4000)
    assert biased.bias > 0.4
    assert np.isnan(biased.power)
    assert corrected.bias == pytest.approx(0, abs=4 * corrected.scatter / 4000**0.5)
    assert corrected.coverage == pytest.approx(0.683, abs=0.03)
    error = null_model.variant(selection="shared").fit().estimate("s").sd
    assert corrected.power == pytest.approx(stats.norm.sf(1.96 - abs(cut.mean) / error), abs=0.03)
