"""The unconstrained coordinates, and the likelihood floor for UltraNest."""

import numpy as np
import pytest

import fastladder as fl
from fastladder.inference.density import LogDensity
from fastladder.samplers import Unconstrained
from fastladder_kernels.terms.transforms import make_floored_term


@pytest.fixture(scope="module")
def unconstrained(complex_model):
    return Unconstrained(complex_model)


def compute_jacobian(function, z):
    steps = 1e-5 * np.eye(len(z))
    return (function(z + steps) - function(z - steps)) / 2e-5


def test_density_includes_jacobian(complex_model, unconstrained):
    for z in unconstrained.initial_points(3):
        log_jacobian = np.linalg.slogdet(compute_jacobian(unconstrained.constrain, z))[1]
        expected = complex_model.log_posterior(unconstrained.constrain(z)) + log_jacobian
        assert unconstrained.log_jacobian(z) == pytest.approx(log_jacobian, abs=1e-5)
        assert unconstrained.log_density(z) == pytest.approx(expected, abs=1e-5)


def test_gradient_matches_finite_differences(unconstrained):
    for z in unconstrained.initial_points(3):
        value, gradient = unconstrained.log_density_and_gradient(z)
        assert value == pytest.approx(unconstrained.log_density(z), abs=1e-9)
        np.testing.assert_allclose(
            gradient, compute_jacobian(unconstrained.log_density, z), atol=1e-5
        )


def test_constrain_stays_within_bounds(complex_model, unconstrained):
    z = 1e4 * unconstrained.initial_points(200)
    theta = unconstrained.constrain(z)
    np.testing.assert_array_equal(theta, theta.clip(*complex_model.bounds.T))
    assert not np.isnan(np.column_stack(unconstrained.log_density_and_gradient(z))).any()


def test_unconstrain_inverts_constrain(complex_model, unconstrained):
    z = unconstrained.initial_points(6).reshape(2, 3, -1)
    np.testing.assert_allclose(unconstrained.unconstrain(unconstrained.constrain(z)), z, atol=1e-9)
    with pytest.raises(fl.InputError, match="strictly within"):
        unconstrained.unconstrain(
            complex_model.laplace.point.clip(max=complex_model.bounds[:, 0].clip(0))
        )


@pytest.mark.parametrize("name", ["example", "r16"])  # R16 has long, thin ridges
def test_gaussian_ladder_maps_to_standard_normal_times_evidence(name, request):
    model = fl.Model(request.getfixturevalue(name))
    unconstrained = Unconstrained(model)
    z = unconstrained.initial_points(4000)
    ratios = (
        unconstrained.log_density(z)
        + (z**2 + np.log(2 * np.pi)).sum(axis=1) / 2
        - model.log_evidence
    )
    assert abs(ratios).max() < 1e-3


def test_floor_is_finite_and_increases_towards_mode(gaussian):
    mode, sd = gaussian.laplace.point, np.sqrt(gaussian.laplace.covariance.diagonal())
    floored = LogDensity(gaussian.ndim, [make_floored_term(gaussian.density, mode, sd)]).evaluate
    assert floored(mode) == gaussian.log_posterior(mode)
    values = floored(mode + np.outer([1e300, 100, 50, 20], sd))
    assert np.isfinite(values).all() and (np.diff(values) > 0).all() and values.max() < -1e100


def test_mode_on_bound_maps_to_interior(tiny):
    lower_bound = fl.Model(tiny).fit().h0.q84
    model = fl.Model(tiny, priors={"H0": fl.Range(lower_bound, 120)})
    unconstrained = Unconstrained(model)
    assert fl.samplers.minimize(model, model.initial_points(1)[0]).x[-1] == model.bounds[-1, 0]
    assert unconstrained.constrain(np.zeros(unconstrained.ndim))[-1] > model.bounds[-1, 0]
    assert abs(unconstrained.log_density_and_gradient(np.zeros(unconstrained.ndim))[1]).max() < 1e-2
