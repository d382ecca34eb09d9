"""The compiled densities against their NumPy references."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import fastladder as fl
from reference import ladder as reference

OPTIONS = [
    {},
    {"robust": True},
    {"robust": "supernovae", "scatter": 0.05, "h0_prior": "linear"},
    {"scatter": "free"},
    {"robust": True, "scatter": {"lmc": "free", "sim01": 0.1}, "selection": "host"},
    {"robust": True, "selection": "hierarchical", "distance_prior": "volume"},
    {"selection": "hierarchical", "priors": {"Z_W": fl.Normal(0, 0.1)}},
]


@given(
    seed=st.integers(0, 999),
    rows=st.integers(8, 90),
    columns=st.integers(1, 12),
    fill=st.floats(0.05, 1),
)
def test_robust_likelihood_matches_reference_at_any_sparsity(seed, rows, columns, fill):
    generator = np.random.default_rng(seed)
    design = generator.normal(size=(rows, columns)).round(seed % 3) * (
        generator.random((rows, columns)) < fill
    )
    design = np.vstack([design, np.eye(columns)])
    y, sigma = generator.standard_cauchy(len(design)), generator.uniform(0.1, 2, len(design))
    kinds = ["cepheid", *generator.choice(["cepheid", "constraint"], len(design) - 1)]
    model = fl.Model(
        fl.Ladder.from_matrices(y, design, sigma**2, rows={"kind": kinds}), robust=True
    )
    theta = generator.normal(size=columns)
    expected = reference.compute_log_likelihood(
        y - design @ theta, sigma, np.equal(kinds, "cepheid")
    )
    assert model.log_likelihood(theta) == pytest.approx(expected, rel=1e-10)


def test_gaussian_likelihood_matches_multivariate_normal(small):
    model = fl.Model(small)
    for theta in model.initial_points(3):
        expected = stats.multivariate_normal.logpdf(
            small.y, small.design @ theta, small.covariance.matrix()
        )
        assert model.log_likelihood(theta) == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("robust", [False, True])
def test_likelihood_includes_factors_scatter_and_selection(small, robust):
    model = fl.Model(small, robust=robust, scatter="free", selection="shared")
    theta = model.initial_points(1)[0]
    values, rows = dict(zip(model.names, theta, strict=True)), small.rows
    is_star, error = rows["kind"] == "cepheid", np.sqrt(small.covariance.variances)
    shared = rows["shared_error"].fillna(0)

    def get_host_values(prefix):
        return is_star * rows["host"].map(lambda host: values.get(f"{prefix}_{host}", 0))

    mean = small.design @ theta[: len(small.names)] + shared * get_host_values("factor")
    mean += values["s"] * error * (is_star & (rows["host"] != "lmc"))
    sigma = np.sqrt(error**2 - shared**2 + is_star * 100 ** get_host_values("log_scatter"))
    expected = reference.compute_log_likelihood(
        small.y - mean, sigma, robust & (rows["kind"] != "constraint")
    )
    assert model.log_likelihood(theta) == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_posterior_gradient_and_batch_match_single_evaluations(small, options):
    model = fl.Model(small, **options)
    points = model.initial_points(5)
    values, gradients = model.log_posterior_and_gradient(points)
    assert list(model.log_posterior(points)) == [model.log_posterior(point) for point in points]
    np.testing.assert_allclose(
        values, model.log_likelihood(points) + model.log_prior(points), 1e-12
    )
    differences = reference.compute_central_differences(model.log_posterior, points[0], 1e-6)
    np.testing.assert_allclose(gradients[0], differences, rtol=1e-5, atol=1e-5)


def test_prior_matches_normalised_density(small):
    priors = {"H0": fl.Range(50, 100), "Z_W": fl.Normal(-0.2, 0.1)}
    model = fl.Model(small, h0_prior="linear", distance_prior="volume", priors=priors)
    theta, expected = model.initial_points(1)[0], 0.0
    for name, value, (low, high) in zip(model.names, theta, model.bounds, strict=True):
        power = 3 if name.startswith("mu_") else 1 if name == "5logH0" else 0  # of 10^(x / 5)
        if power:
            low, x, high = 10 ** (power * np.array([low, value, high]) / 5)
            expected += np.log(x * power * np.log(10) / 5 / (high - low))
        else:
            expected += (
                stats.norm.logpdf(value, -0.2, 0.1) if name == "Z_W" else -np.log(high - low)
            )
    assert model.log_prior(theta) == pytest.approx(expected)
    assert 10 ** (model.prior_transform(np.full(model.ndim, 0.5))[-1] / 5) == pytest.approx(75)


def test_evidence_equals_marginal_density(small):
    centre = fl.Model(small).laplace.point + 0.3
    model = fl.Model(
        small,
        priors={name: fl.Normal(mean, 0.5) for name, mean in zip(small.names, centre, strict=True)},
    )
    design = small.design.toarray()
    marginal = stats.multivariate_normal(
        design @ centre, small.covariance.matrix() + 0.25 * design @ design.T
    )
    assert model.log_evidence == pytest.approx(marginal.logpdf(small.y), abs=1e-6)


def test_likelihood_is_finite_far_from_mode(example):
    model = fl.Model(
        reference.replace_covariance(example, example.covariance.variances), robust=True
    )
    theta = model.laplace.point + 1e4
    sigma, robust = np.sqrt(example.covariance.variances), model.likelihood.noise.robust
    expected = reference.compute_log_likelihood(example.y - example.design @ theta, sigma, robust)
    assert model.log_likelihood(theta) == pytest.approx(expected, rel=1e-10)
    assert model.log_posterior(theta) == -np.inf
