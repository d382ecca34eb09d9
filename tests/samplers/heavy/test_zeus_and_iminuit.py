"""The zeus and iminuit adapters."""

import random

import numpy as np
import pytest

from fastladder.samplers import minuit, zeus_sampler


def test_zeus_matches_default_fit(robust, assert_agrees):
    np.random.seed(0)  # noqa: NPY002 (zeus has no seed of its own)
    random.seed(0)
    sampler = zeus_sampler(robust, verbose=False)
    sampler.run_mcmc(robust.initial_points(sampler.nwalkers), 500, progress=False)
    assert_agrees(robust, sampler.get_chain(discard=50), ess=500)


@pytest.mark.parametrize("name", ["gaussian", "robust"])
def test_migrad_and_hesse_match_laplace_approximation(name, request):
    model = request.getfixturevalue(name)
    mode, sd = model.laplace.point, np.sqrt(model.laplace.covariance.diagonal())
    result = minuit(model, mode + 2 * sd).migrad().hesse()
    assert result.valid and result.parameters == model.names and result.ngrad > 0
    np.testing.assert_array_equal(result.limits, model.bounds)
    np.testing.assert_array_less(abs(np.array(result.values) - mode), 0.02 * sd)
    np.testing.assert_allclose(result.errors, sd, rtol=0.02)


def test_minos_gives_exact_interval(gaussian):
    expected, result = gaussian.fit().estimate("5logH0"), minuit(gaussian).migrad().minos("5logH0")
    errors = result.merrors["5logH0"]
    assert (errors.lower, errors.upper) == pytest.approx((-expected.sd, expected.sd), rel=0.01)
