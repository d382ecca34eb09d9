"""Each noise distribution's kernels and constants agree with its NumPy log-density."""

import numpy as np
import pytest
from scipy import integrate, stats

import fastladder as fl

# One entry per distribution: the options that select it.
OPTIONS = [{"robust": True}, {"student": 4}, {"student": 1.5}]


def build_model(row_count, **options):
    """Return a model of independent rows that all have chi = -theta."""
    ones = np.ones(row_count)
    ladder = fl.Ladder.from_matrices(0 * ones, ones[:, None], ones)
    return fl.Model(ladder, priors={"5logH0": fl.Range(-1e3, 1e3)}, **options)


@pytest.fixture(scope="module", params=OPTIONS, ids=str)
def model(request):
    return build_model(43, **request.param)  # more than the four tiles that are summed together


@pytest.fixture(scope="module")
def compute_log_density(model):
    return lambda chi: model.likelihood.noise.distribution.compute_log_density(np.square(chi))


def test_density_is_normalised(compute_log_density):
    half = integrate.quad(lambda chi: np.exp(compute_log_density(chi)), 0, np.inf)[0]
    assert half == pytest.approx(0.5, abs=1e-7)


def test_kernel_matches_log_density_and_its_derivative(model, compute_log_density):
    chi, row_count = np.array([0.0, 0.3, -1.4, 2.0, 3.5, -9.0, 200.0]), len(model.ladder.y)
    values, gradients = model.log_likelihood_and_gradient(chi[:, None])
    expected = row_count * compute_log_density(chi)
    np.testing.assert_allclose(values, expected, rtol=1e-11)
    np.testing.assert_allclose(model.log_likelihood(chi[:, None]), expected, rtol=1e-11)
    derivatives = (compute_log_density(chi + 1e-5) - compute_log_density(chi - 1e-5)) / 2e-5
    np.testing.assert_allclose(gradients[:, 0] / row_count, derivatives, atol=1e-8)


def test_precision_at_mode_matches_second_difference(model, compute_log_density):
    expected = 2 * (compute_log_density(0.0) - compute_log_density(1e-3)) / 1e-6
    assert model.likelihood.noise.distribution.precision_at_mode == pytest.approx(expected, 1e-5)


def test_student_approximation_has_same_tail_power(model, compute_log_density):
    power = model.likelihood.noise.distribution.student_approximation.power
    expected = (compute_log_density(1e3) - compute_log_density(1e4)) / np.log(100)
    assert power == pytest.approx(expected, rel=1e-3)


def test_mock_noise_follows_density(model, compute_log_density):
    noise = fl.Mocks(model, truth={"5logH0": 0.0}, noise="model").draw(2000, seed=1).ravel()
    edges = np.array([-10, -4, -2, -1, -0.4, 0, 0.4, 1, 2, 4, 10])
    cdf = [
        0.5 + integrate.quad(lambda chi: np.exp(compute_log_density(chi)), 0, edge)[0]
        for edge in edges
    ]
    counts = np.bincount(np.searchsorted(edges, noise))
    assert stats.chisquare(counts, np.diff([0, *cdf, 1]) * len(noise)).pvalue > 1e-4


def test_distributions_are_equal_only_for_equal_options():
    first, second = (
        [build_model(1, **options).likelihood.noise.distribution for options in OPTIONS]
        for _ in range(2)
    )
    assert first == second
    assert len({*first, *second}) == len(OPTIONS)
