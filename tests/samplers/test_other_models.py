"""The adapters accept a Posterior of any model family."""

import pickle

import numpy as np
import pytest

import fastladder as fl
from fastladder import cosmography, type2


@pytest.fixture(scope="module", params=["Type II-P", "flat LCDM"])
def model(request):
    if request.param == "flat LCDM":
        return cosmography.FlatLCDM(fl.load_lenses("example").time_delay)
    return type2.Model(type2.simulate(100, 12), scatter="shared", selection=False)


def test_emcee_returns_fit_type_of_model(model, assert_agrees):
    fit = fl.samplers.fit_with_emcee(model)
    assert type(fit) is type(model.fit(1000))
    assert_agrees(model, fit.draws[list(model.names)].to_numpy(), fit.statistics()["min_ess"])


def test_prior_transform_matches_log_prior(model):
    unit = np.random.default_rng(0).uniform(0.01, 0.99, (20, model.ndim))
    transform = model.prior_transform
    derivatives = (transform(unit + 1e-7) - transform(unit - 1e-7)) / 2e-7
    expected = model.log_prior(transform(unit))
    np.testing.assert_allclose(-np.log(derivatives).sum(axis=1), expected, atol=1e-5)


def test_unconstrained_accepts_unpickled_model(model):
    unconstrained = fl.samplers.Unconstrained(pickle.loads(pickle.dumps(model)))
    z = unconstrained.initial_points(5)
    expected = model.log_posterior(unconstrained.constrain(z)) + unconstrained.log_jacobian(z)
    np.testing.assert_allclose(unconstrained.log_density(z), expected, atol=1e-8)
