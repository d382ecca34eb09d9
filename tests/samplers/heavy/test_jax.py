"""The JAX adapter, with NumPyro and BlackJAX."""

import blackjax
import jax
import numpy as np
import pytest
from numpyro.infer import MCMC, NUTS

import fastladder as fl
from fastladder.samplers import Unconstrained, for_jax

jax.config.update("jax_enable_x64", True)


def test_gradient_works_under_jit_and_vmap(robust):
    function, theta = for_jax(robust.log_likelihood_and_gradient), robust.initial_points(6)
    value_and_gradient = jax.jit(jax.vmap(jax.vmap(jax.value_and_grad(lambda x: 2 * function(x)))))
    results = value_and_gradient(theta.reshape(2, 3, -1))
    for result, expected in zip(results, robust.log_likelihood_and_gradient(theta), strict=True):
        np.testing.assert_array_equal(result.reshape(expected.shape), 2 * expected)


def test_float32_raises(robust):
    theta = jax.numpy.asarray(robust.laplace.point, dtype="float32")
    with pytest.raises(fl.InputError, match="jax_enable_x64"):
        for_jax(robust.log_posterior_and_gradient)(theta)


def test_numpyro_matches_default_fit(robust, assert_agrees):
    unconstrained = Unconstrained(robust)
    density = for_jax(unconstrained.log_density_and_gradient)
    mcmc = MCMC(
        NUTS(potential_fn=lambda z: -density(z)),
        num_warmup=200,
        num_samples=1500,
        progress_bar=False,
    )
    mcmc.run(jax.random.key(0), init_params=unconstrained.initial_points(1)[0])
    assert_agrees(robust, unconstrained.constrain(mcmc.get_samples()), ess=1000)


def test_blackjax_matches_closed_form(gaussian, assert_agrees):
    unconstrained = Unconstrained(gaussian)
    nuts = blackjax.nuts(
        for_jax(unconstrained.log_density_and_gradient), 0.7, np.ones(unconstrained.ndim)
    )
    _, (states, _) = blackjax.util.run_inference_algorithm(
        jax.random.key(0), nuts, 1500, initial_position=jax.numpy.zeros(unconstrained.ndim)
    )
    assert_agrees(gaussian, unconstrained.constrain(states.position), ess=1000)
