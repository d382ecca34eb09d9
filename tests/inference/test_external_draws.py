"""``fit_from_draws`` computes its diagnostics along the chains, whatever layout it receives."""

import numpy as np
import pytest
from pandas.testing import assert_frame_equal
from scipy import signal

import fastladder as fl
from fastladder.inference.external_draws import to_chain_array


@pytest.fixture(scope="module")
def model():
    return fl.Model(fl.simulate_ladder(hosts=2, cepheids=200))


@pytest.fixture(scope="module")
def sampler(model):
    sampler = fl.samplers.emcee_sampler(model, 32)
    sampler.run_mcmc(model.initial_points(32), 500)
    return sampler


def simulate_chains(chain_count, length, correlation):
    """Return independent autoregressive chains of ten parameters."""
    noise = np.random.default_rng(0).standard_normal((chain_count, length + 200, 10))
    return signal.lfilter([1.0], [1.0, -correlation], noise, axis=1)[:, 200:]


def test_sampler_and_declared_axis_match_transposed_array(model, sampler):
    chain = sampler.get_chain()
    expected = model.fit_from_draws(chain[100::2].swapaxes(0, 1), "emcee")
    for fit in (
        model.fit_from_draws(sampler, discard=100, thin=2),
        model.fit_from_draws(sampler.backend, discard=100, thin=2),
        model.fit_from_draws(chain, "emcee", discard=100, thin=2, chain_axis=1),
    ):
        assert_frame_equal(fit.summary(), expected.summary())
        assert fit.statistics()["method"] == "emcee"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "chain_axis=1"),
        ({"discard": 480}, "chain_axis=1"),  # fewer steps than walkers
        ({"thin": 10}, "chain_axis=1"),
        ({"flat": True}, "interleave 32 chains"),
    ],
)
def test_result_of_get_chain_is_rejected(model, sampler, options, message):
    with pytest.raises(fl.InputError, match=message):
        model.fit_from_draws(sampler.get_chain(**options), "emcee")


def test_sampler_without_steps_is_rejected(model):
    with pytest.raises(fl.InputError, match="no steps"):
        model.fit_from_draws(fl.samplers.emcee_sampler(model))


@pytest.mark.parametrize("correlation", [-0.6, 0.0, 0.5, 0.99])
@pytest.mark.parametrize("shape", [(1, 5000), (2, 10), (4, 1000), (50, 50)])
def test_independent_chains_are_accepted_stacked_and_concatenated(shape, correlation):
    chains = simulate_chains(*shape, correlation)
    assert np.array_equal(to_chain_array(chains, 10, 0, 1, None), chains)
    assert to_chain_array(np.concatenate(chains), 10, 0, 1, None).shape == (1, np.prod(shape), 10)


def test_many_short_chains_need_correlation_or_declared_axis():
    assert len(to_chain_array(simulate_chains(200, 20, 0.5), 10, 0, 1, None)) == 200
    uncorrelated = simulate_chains(200, 20, 0.0)
    assert len(to_chain_array(uncorrelated, 10, 0, 1, 0)) == 200
    with pytest.raises(fl.InputError, match="more chains than draws"):
        to_chain_array(uncorrelated, 10, 0, 1, None)
