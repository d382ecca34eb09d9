"""A model inside a user's own compiled code."""

import gc
import sys
import weakref

import numba
import numpy as np
import pytest
from numba.experimental import jitclass

import fastladder as fl
from fastladder_kernels.cache import SOURCE_VERSION


@numba.njit
def evaluate_densities(model, theta):
    value, gradient = model.log_posterior_and_gradient(theta)
    values = model.log_likelihood(theta), model.log_prior(theta), model.log_posterior(theta), value
    return values, gradient, model.ndim


def test_one_compilation_serves_every_model(gaussian, complex_model):
    for model in (gaussian, complex_model):
        theta = model.initial_points(1)[0]
        value, gradient = model.log_posterior_and_gradient(theta)
        expected = model.log_likelihood(theta), model.log_prior(theta), model.log_posterior(theta)
        np.testing.assert_equal(
            evaluate_densities(model, theta), ((*expected, value), gradient, model.ndim)
        )
    assert len(evaluate_densities.signatures) == 1


def test_invalid_points_give_minus_infinity_or_raise(gaussian):
    assert evaluate_densities(gaussian, np.full(gaussian.ndim, np.nan))[0] == (-np.inf,) * 4
    with pytest.raises(ValueError, match="must have shape"):
        evaluate_densities(gaussian, np.zeros(gaussian.ndim + 1))
    with pytest.raises(numba.TypingError, match="theta must be a vector"):
        evaluate_densities(gaussian, gaussian.initial_points(2))


def test_compiled_metropolis_matches_closed_form(gaussian, assert_agrees):
    @numba.njit
    def run_metropolis(model, theta, steps, thresholds):
        chain, current = np.empty_like(steps), model.log_posterior(theta)
        for k in range(len(steps)):
            proposal = theta + steps[k]
            value = model.log_posterior(proposal)
            if value - current > thresholds[k]:
                theta, current = proposal, value
            for i in range(len(theta)):
                chain[k, i] = theta[i]
        return chain

    generator, (mode, covariance) = np.random.default_rng(0), gaussian.laplace
    steps = generator.multivariate_normal(0 * mode, 0.6 * covariance, 400_000)
    chain = run_metropolis(gaussian, mode, steps, -generator.exponential(size=len(steps)))
    assert_agrees(gaussian, chain, ess=8000)


def test_captured_model_stays_alive_and_is_not_cached(tiny):
    model = fl.Model(tiny, robust=True)
    theta = model.initial_points(1)[0]

    def compute_likelihood(theta):
        return model.log_likelihood(theta)

    compiled, expected = numba.njit(compute_likelihood), compute_likelihood(theta)
    assert compiled(theta) == expected
    assert compiled.overloads[compiled.signatures[0]].library.has_dynamic_globals
    model = None
    gc.collect()
    fl.Model(tiny, selection="host").log_likelihood(np.zeros(len(theta) + 3))  # reuses memory
    assert compiled(theta) == expected


def test_numba_type_key_includes_kernel_version(gaussian):
    assert SOURCE_VERSION in numba.typeof(gaussian).key


def test_boxing_preserves_identity_and_reference_count(gaussian):
    identity = numba.njit(lambda model: model)
    assert identity(gaussian) is gaussian
    theta = gaussian.initial_points(1)[0]
    evaluate_densities(gaussian, theta)
    gc.collect()
    reference_count = sys.getrefcount(gaussian)
    for _ in range(10):
        identity(gaussian)
        evaluate_densities(gaussian, theta)
    assert sys.getrefcount(gaussian) == reference_count


def store_in_generators(models):
    @numba.njit
    def compute_likelihoods(model, theta):
        for _ in range(1):
            yield model.log_likelihood(theta)

    generators = [compute_likelihoods(model, theta) for model, theta in models]
    # Numba releases a generator's arguments only once it is exhausted.
    return lambda: [value for generator in generators for value in generator]


def store_in_jitclasses(models):
    @jitclass([("model", fl.Model._numba_type_), ("theta", numba.float64[::1])])
    class Walker:
        def __init__(self, model, theta):
            self.model = model
            self.theta = theta

        def compute_likelihood(self):
            return self.model.log_likelihood(self.theta)

    walkers = [Walker(model, theta) for model, theta in models]
    return lambda: [walker.compute_likelihood() for walker in walkers]


def store_in_typed_list(models):
    @numba.njit
    def compute_likelihoods(pairs):
        return [model.log_likelihood(theta) for model, theta in pairs]

    pairs = numba.typed.List()
    for pair in models:
        pairs.append(pair)
    return lambda: compute_likelihoods(pairs)


@pytest.mark.parametrize("store", [store_in_generators, store_in_jitclasses, store_in_typed_list])
def test_model_lives_while_compiled_code_references_it(store):
    expected, references = [], []

    def generate_models():
        for seed in range(3):
            model = fl.Model(fl.simulate_ladder(seed=seed, hosts=2, cepheids=40))
            theta = model.initial_points(1)[0]
            expected.append(model.log_likelihood(theta))
            references.append(weakref.ref(model))
            yield model, theta

    compute_likelihoods = store(generate_models())
    gc.collect()
    assert all(reference() is not None for reference in references)
    assert compute_likelihoods() == expected and len(set(expected)) == 3
    del compute_likelihoods
    gc.collect()
    assert all(reference() is None for reference in references)
