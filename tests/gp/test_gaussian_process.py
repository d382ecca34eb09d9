"""Kernels, conditioning and the hyperparameter grid against dense references."""

from functools import partial

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastladder.errors import InputError
from fastladder.gp import GaussianProcess, HyperparameterGrid, Kernel
from reference import gaussian_process as reference

PARAMETERS = {
    "constant": (0.7,),
    "squared_exponential": (0.7, 1.3),
    "matern32": (0.7, 1.3),
    "matern92": (0.7, 1.3),
    "rational_quadratic": (0.7, 1.3, 0.05),
    "cubic": (0.01, 1.3),
}
parametrize_kernels = pytest.mark.parametrize("name", PARAMETERS)
TARGETS = np.linspace(-1, 7, 9)


def make_kernel_pair(name):
    values = PARAMETERS[name]
    return getattr(Kernel, name)(*values), lambda a, b: reference.compute_covariance(
        name, a, b, *values
    )


def make_reference_kernel(amplitude, length, constant=0.0):
    covariance = partial(
        reference.compute_covariance, "squared_exponential", amplitude=amplitude, length=length
    )
    return lambda left, right: covariance(left, right) + constant**2


@pytest.fixture
def data():
    generator = np.random.default_rng(1)
    x = generator.uniform(0, 6, 25)
    noise = np.diag(generator.uniform(0.01, 0.03, 25)) + Kernel.matern32(0.1, 0.2)(x)
    return x, np.sin(x) + generator.normal(0, 0.15, 25), noise


@parametrize_kernels
def test_conditioning_matches_reference(name, data):
    (kernel, reference_kernel), (x, y, noise) = make_kernel_pair(name), data
    assert_allclose(kernel(x, TARGETS), reference_kernel(x, TARGETS), rtol=1e-12)
    process = GaussianProcess(kernel, x, noise)
    mean, covariance = reference.predict(reference_kernel, x, y, noise, TARGETS)
    assert_allclose(process.predict(y, TARGETS).mean, mean, atol=1e-10)
    assert_allclose(process.predict(y, TARGETS).covariance, covariance, atol=1e-10)
    assert_allclose(process.compute_prediction_matrix(TARGETS) @ y, mean, atol=1e-10)
    assert_allclose(
        process.compute_log_likelihood(y),
        reference.compute_log_likelihood(reference_kernel, x, y, noise),
    )


@parametrize_kernels
def test_gradients_match_finite_differences(name):
    values, factory = np.array(PARAMETERS[name]), getattr(Kernel, name)
    gradients = factory(*values).compute_gradients(0.4, TARGETS)[0]
    for gradient, step in zip(gradients, np.exp(1e-5 * np.eye(len(values))), strict=False):
        difference = factory(*values * step)(0.4, TARGETS) - factory(*values / step)(0.4, TARGETS)
        assert_allclose(gradient, difference[0] / 2e-5, rtol=1e-6, atol=1e-9)


@parametrize_kernels
def test_features_reproduce_covariance(name):
    kernel, points = make_kernel_pair(name)[0] + Kernel.constant(0.2), np.linspace(0, 6, 301)
    features, matrix = kernel.compute_features(points), kernel(points)
    assert_allclose(features @ features.T, matrix, rtol=0, atol=2e-13 * matrix.max())
    assert features.shape[1] < 25 or name.startswith(("matern", "rational"))


def test_whitened_design_matches_direct_noise(data):
    (x, y, noise), (kernel, _) = data, make_kernel_pair("matern92")
    whitening = np.linalg.inv(np.linalg.cholesky(noise))
    whitened = GaussianProcess(kernel, x, np.ones(len(x)), whitening).predict(
        whitening @ y, TARGETS
    )
    direct = GaussianProcess(kernel, x, noise).predict(y, TARGETS)
    assert_allclose(whitened.mean, direct.mean, atol=1e-10)
    assert_allclose(whitened.covariance, direct.covariance, atol=1e-10)


@pytest.mark.parametrize("free_mean", [False, True])
def test_grid_likelihoods_match_reference(data, free_mean):
    (x, y, noise), lengths, amplitudes = data, [0.1, 1.0, 9.0], [0.05, 2.0]
    kernels = [Kernel.squared_exponential(1, length) for length in lengths]
    noises = [noise, noise.diagonal()]
    grid = HyperparameterGrid(x, y, noises, kernels, amplitudes, free_mean=free_mean)
    constant_sd = 100.0 * free_mean  # a normal prior on the constant that is nearly flat
    for (j, k, i), value in np.ndenumerate(grid.log_likelihood):
        matrix = [noise, np.diag(noise.diagonal())][j]
        expected = reference.compute_log_likelihood(
            make_reference_kernel(amplitudes[i], lengths[k], constant_sd), x, y, matrix
        )
        expected += np.log(constant_sd * np.sqrt(2 * np.pi)) if free_mean else 0
        assert value == pytest.approx(expected, abs=1e-3 if free_mean else 1e-8)


def test_cubic_kernel_matches_high_precision_likelihood():
    x, y = np.linspace(21, 59, 8), np.array([0.2, 0.24, 0.27, 0.33, 0.35, 0.41, 0.42, 0.47])
    grid = HyperparameterGrid(x, y, [np.full(8, 1e-4)], [Kernel.cubic(1, 100)], [0.5])
    with mpmath.workdps(50):
        t, values = [mpmath.mpf(value) for value in x], mpmath.matrix(y.tolist())
        total = mpmath.matrix([[(a * b + 100**2) ** 3 / 4 for b in t] for a in t])
        total += mpmath.eye(8) / 10**4
        deviance = (values.T * total**-1 * values)[0] + mpmath.log(
            mpmath.det(2 * mpmath.pi * total)
        )
    assert grid.log_likelihood.item() == pytest.approx(-float(deviance) / 2, abs=1e-6)


@pytest.mark.parametrize(("rows", "free_mean"), [(25, False), (25, True), (2, True)])
def test_drawn_curves_match_mixture_moments(data, rows, free_mean):
    x, y, noise = data[0][:rows], data[1][:rows], data[2][:rows, :rows]
    lengths, amplitudes, count = [1.0, 2.0], [0.5, 1.5], 100_000
    kernels = [Kernel.squared_exponential(1, length) for length in lengths]
    grid = HyperparameterGrid(x, y, [noise, 2 * noise], kernels, amplitudes, free_mean=free_mean)
    generator, curves = np.random.default_rng(2), np.full((count, len(TARGETS)), np.nan)
    cells = grid.draw_cells(np.log([0.9, 0.1]), count, generator)
    for indices, batch in grid.draw_curves(cells, TARGETS, generator):
        curves[indices] = batch

    mass, mean, square = np.exp(grid.log_likelihood) * [0.9, 0.1], 0, 0
    for (j, k, i), weight in np.ndenumerate(mass / mass.sum()):
        reference_kernel = make_reference_kernel(amplitudes[i], lengths[k], 100.0 * free_mean)
        centre, covariance = reference.predict(reference_kernel, x, y, (j + 1) * noise, TARGETS)
        mean += weight * centre
        square += weight * (covariance + np.outer(centre, centre))
    covariance = square - np.outer(mean, mean)
    sd = np.sqrt(covariance.diagonal())
    assert_allclose(curves.mean(axis=0) / sd, mean / sd, atol=0.015)
    assert_allclose(np.cov(curves.T / sd[:, None]), covariance / np.outer(sd, sd), atol=0.03)


def make_grid(noise, y=(0, 0)):
    return HyperparameterGrid([1, 2], y, [noise], [Kernel.constant(1)], [1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Kernel.matern32(1, 0), "positive and finite"),
        (lambda: Kernel.constant(1)([1, np.nan]), "not finite at row 1"),
        (lambda: make_grid([1, 0]), "not positive definite: row 1"),
        (lambda: make_grid([[1, 2], [2, 1]]), "not positive definite: row 1"),
        (lambda: make_grid([[1, np.nan], [np.nan, 1]]), "not positive definite"),
        (lambda: make_grid([[1, 0], [0, np.inf]]), "not positive definite: row 1"),
        (lambda: make_grid(np.ones((2, 3))), "noise must have shape"),
        (lambda: make_grid([1, 1], y=np.ones(4)), "4 rows"),
        (lambda: GaussianProcess(Kernel.constant(1), [1, 2], [1, 1]).predict([1], 0), "1 rows"),
        (lambda: GaussianProcess(Kernel.constant(1), [1, 2], [1, 1, 1]), "noise must have shape"),
    ],
)
def test_invalid_input_raises_input_error(call, message):
    with pytest.raises(InputError, match=message):
        call()
