"""Reparameterisations change the efficiency of NUTS, and not its stationary distribution."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import optimize

import fastladder as fl
from fastladder.inference.adaptation import QuadraticDependence, Reparameterisation
from fastladder.inference.density import LogDensity
from fastladder.inference.nuts import sample_with_nuts
from fastladder.inference.sampling import SamplingSettings


@pytest.fixture(scope="module")
def ladder():
    return fl.simulate_ladder(hosts=6, cepheids=240)


@pytest.fixture(scope="module")
def model(ladder):
    return fl.Model(ladder, selection="hierarchical")


@pytest.mark.parametrize("whitened", [False, True])
@pytest.mark.parametrize("tau", [0.003, 0.4])
def test_transformed_density_includes_jacobian(model, tau, whitened):
    last = model.ndim - 1
    quadratic_terms = np.array([[0, last - 2, last], [1, 0, 0], [2, 1, last]])
    reparameterisation = Reparameterisation(
        model.initial_estimate.point - 0.1,
        {last: 0.05},
        quadratic_terms,
        np.array([0.3, -0.2, 0.5]),
    )
    if whitened:
        reparameterisation = replace(
            reparameterisation, population=model.make_reparameterisation().population
        )
    theta = np.r_[model.initial_estimate.point[:-1], tau]
    u = reparameterisation.to_coordinates(theta)
    np.testing.assert_allclose(reparameterisation.to_parameters(u), theta, rtol=1e-12)

    density = LogDensity(model.ndim, reparameterisation.transform_density(model.density).terms)
    value, gradient = density.evaluate_with_gradient(u)
    log_volume = np.linalg.slogdet(
        optimize.approx_fprime(u, reparameterisation.to_parameters, 1e-7)
    )[1]
    assert value == pytest.approx(model.log_posterior(theta) + log_volume, abs=1e-4)
    assert density.evaluate(u) == pytest.approx(value, abs=1e-9)
    steps = 1e-6 * np.eye(model.ndim)
    differences = (density.evaluate(u + steps) - density.evaluate(u - steps)) / 2e-6
    np.testing.assert_allclose(gradient, differences, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("tau", [0.01, 0.3, 1.4])
def test_gaussian_hierarchy_has_same_conditional_density_at_any_tau(model, tau):
    reparameterisation = model.make_reparameterisation()
    density = LogDensity(model.ndim, reparameterisation.transform_density(model.density).terms)
    points = reparameterisation.to_coordinates(
        model.initial_estimate.draw(5, model.bounds, np.random.default_rng(0))
    )
    expected = density.evaluate_with_gradient(points)[1][:, :-1]
    points[:, -1] = reparameterisation.to_coordinates(
        np.r_[model.initial_estimate.point[:-1], tau]
    )[-1]
    gradients = density.evaluate_with_gradient(points)[1][:, :-1]
    np.testing.assert_allclose(gradients, expected, atol=1e-6)
    etas = reparameterisation.population.deviation_indices
    np.testing.assert_allclose(gradients[:, etas], -points[:, etas], atol=1e-6)


@pytest.mark.parametrize("priors", [{}, {"tau": fl.Range(0.02, 0.2)}])
def test_hierarchy_matches_exact_mixture_in_few_steps(ladder, priors):
    model = fl.Model(ladder, selection="hierarchical", priors=priors)
    exact = model.fit().summary()
    for seed in range(10):
        chains = sample_with_nuts(model, SamplingSettings(10_000, seed=seed))
        summary = chains.summarise()
        expected = exact.loc[summary.index]
        assert chains.divergences == 0, seed
        assert chains.steps < 8 * chains.pooled_draws.shape[1], seed
        for column in "mean", "sd", "q16", "q84":
            errors = (summary[column] - expected[column]) / expected["sd"]
            assert errors.abs().max() < 0.1, (seed, column)


@pytest.mark.parametrize(
    "options",
    [
        {"robust": True},
        {"student": 4},
        {"priors": {"eta_sim01": fl.Range(-1, 1), "eta_sim02": fl.Normal(1, 0.5)}},
        {"fixed": {"eta_sim03": 0.5, "s_mean": 0.0}},
    ],
    ids=["robust", "student", "eta_priors", "fixed"],
)
def test_hierarchy_without_closed_form_rarely_diverges(ladder, options):
    model = fl.Model(ladder, selection="hierarchical", **options)
    runs = [sample_with_nuts(model, SamplingSettings(10_000, seed=seed)) for seed in range(4)]
    # An eta with its own prior is not whitened, and diverges in about 1 of 80,000 draws.
    assert sum(chains.divergences for chains in runs) <= 4
    assert all(chains.steps < 10 * chains.pooled_draws.shape[1] for chains in runs)


def test_parameter_near_its_bounds_is_not_transformed(ladder, model):
    assert np.isinf(model.make_reparameterisation().transform_bounds(model.bounds)[0]).all()
    centre = model.initial_estimate.point[0]
    priors = {model.names[0]: fl.Range(centre - 0.02, centre + 1)}
    bounded = fl.Model(ladder, selection="hierarchical", priors=priors)
    reparameterisation = bounded.make_reparameterisation()
    np.testing.assert_array_equal(
        reparameterisation.transform_bounds(bounded.bounds)[0], bounded.bounds[0]
    )
    assert (
        reparameterisation.to_coordinates(bounded.initial_estimate.point)[0]
        == bounded.initial_estimate.point[0]
    )


def test_quadratic_dependence_is_removed_unless_near_bound():
    x, y, noise = np.random.default_rng(0).standard_normal((3, 500))
    draws = np.c_[x, x**2 - 0.5 * x * y + y + 0.01 * noise, y]
    reparameterisation = Reparameterisation(
        np.zeros(3), dependences=[QuadraticDependence(1, [0, 2])]
    )
    u = reparameterisation.fit_quadratic_terms(
        draws, np.tile([-99.0, 99.0], (3, 1))
    ).to_coordinates(draws)
    np.testing.assert_allclose(u[:, 1], y, atol=0.05)
    assert reparameterisation.fit_quadratic_terms(draws, np.tile([-5.0, 99.0], (3, 1))).is_identity


@pytest.mark.public_data("r22", "pantheon_plus")
def test_dark_energy_has_same_posterior_in_fewer_steps():
    model = fl.Model(fl.load("r22", flow="pantheon_plus"), expansion="w0wa")
    transformed = sample_with_nuts(model, SamplingSettings(6000))
    model.make_reparameterisation = lambda: Reparameterisation(model.laplace.point)
    untransformed = sample_with_nuts(model, SamplingSettings(6000))
    actual, expected = transformed.summarise(), untransformed.summarise()
    errors = expected["sd"] * np.sqrt(1 / actual["ess"] + 1 / expected["ess"])
    assert ((actual["mean"] - expected["mean"]) / errors).abs().max() < 4
    np.testing.assert_allclose(actual["sd"], expected["sd"], rtol=0.1)
    assert actual["ess"].min() / transformed.steps > 2 * expected["ess"].min() / untransformed.steps
