"""The adapters for SciPy's minimisers."""

import numpy as np
import pytest
from scipy import optimize

import fastladder as fl
from fastladder.samplers import Objective, minimize
from reference.ladder import solve_least_squares


def compute_max_z_score(model, point, expected):
    return np.abs((point - expected) / np.sqrt(model.laplace.covariance.diagonal())).max()


@pytest.mark.parametrize("name", ["gaussian", "robust"])
def test_minimize_finds_mode(name, request):
    model = request.getfixturevalue(name)
    result = minimize(model, model.initial_points(1)[0])
    assert result.success and compute_max_z_score(model, result.x, model.laplace.point) < 2e-3
    assert result.fun == -model.log_posterior(result.x)


def test_minimize_without_prior_finds_least_squares(gaussian, tiny):
    expected = solve_least_squares(tiny.y, tiny.design.toarray(), tiny.covariance.matrix())[0]
    assert compute_max_z_score(gaussian, minimize(gaussian, prior=False).x, expected) < 2e-3


def test_differential_evolution_passes_columns(gaussian):
    mode, sd = gaussian.laplace.point, np.sqrt(gaussian.laplace.covariance.diagonal())
    result = optimize.differential_evolution(
        Objective(gaussian).of_columns,
        np.c_[mode - 3 * sd, mode + 4 * sd],
        vectorized=True,
        updating="deferred",
        polish=False,
        tol=1e-6,
        seed=0,
    )
    assert compute_max_z_score(gaussian, result.x, mode) < 0.05


def test_minimize_rejects_start_outside_bounds(gaussian):
    with pytest.raises(fl.InputError, match="start must be one point, within"):
        minimize(gaussian, np.zeros(gaussian.ndim))
