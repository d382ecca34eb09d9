"""Nested samplers' evidences and draws, against the closed form."""

import multiprocessing

import numpy as np
import pytest
from dynesty.utils import resample_equal

import fastladder as fl
from fastladder.samplers import dynesty_sampler, nautilus_sampler, ultranest_sampler


def run_dynesty(model, **options):
    sampler = dynesty_sampler(model, nlive=200, bound="single", sample="unif", enlarge=2, **options)
    sampler.run_nested(print_progress=False)
    results = sampler.results
    draws = results.samples_equal(np.random.default_rng(0))
    return results.logz[-1], results.logzerr[-1], draws


def run_nautilus(model, **options):
    sampler = nautilus_sampler(model, n_live=300, n_networks=0, split_threshold=1e9, **options)
    sampler.run(n_eff=2000, discard_exploration=True)
    points, log_weights, _ = sampler.posterior()
    weights = np.exp(log_weights)
    draws = resample_equal(points, weights / weights.sum(), np.random.default_rng(0))
    return sampler.log_z, sampler.n_eff**-0.5, draws


def run_ultranest(model, **options):
    np.random.seed(0)  # noqa: NPY002 (UltraNest has no seed of its own)
    sampler = ultranest_sampler(model, **options)
    results = sampler.run(min_num_live_points=200, show_status=False, viz_callback=False)
    return results["logz"], results["logzerr"], results["samples"]


@pytest.mark.parametrize("run", [run_dynesty, run_nautilus, run_ultranest])
def test_evidence_matches_closed_form(gaussian, assert_agrees, run):
    log_evidence, error, draws = run(gaussian)
    assert error < 0.7
    assert log_evidence == pytest.approx(gaussian.log_evidence, abs=3.5 * error)
    assert_agrees(gaussian, draws, ess=600)


@pytest.mark.parametrize("run", [run_dynesty, run_ultranest])
def test_prior_transform_replaces_model_prior(gaussian, run):
    wider = gaussian.variant(priors={"Z_W": fl.Range(-100, 100)})
    log_evidence, error, _ = run(gaussian, prior_transform=wider.prior_transform)
    assert abs(wider.log_evidence - gaussian.log_evidence) > 7 * error
    assert log_evidence == pytest.approx(wider.log_evidence, abs=3.5 * error)


def test_nautilus_uses_prior_transform(gaussian):
    sampler = nautilus_sampler(gaussian, prior_transform=lambda unit: unit - 5)
    sampler.run(n_like_max=200)
    points, _, values = sampler.posterior()
    assert len(points) and points.max() <= -4
    np.testing.assert_array_equal(values, gaussian.log_likelihood(points))


def test_dynamic_dynesty_runs_on_pool(gaussian):
    with multiprocessing.Pool(2) as pool:
        sampler = dynesty_sampler(gaussian, dynamic=True, pool=pool, queue_size=2)
        sampler.run_nested(nlive_init=30, maxiter=50, print_progress=False)
    results = sampler.results
    np.testing.assert_array_equal(results.logl, gaussian.log_likelihood(results.samples))
    np.testing.assert_array_equal(results.samples, gaussian.prior_transform(results.samples_u))


def test_ultranest_tolerates_region_of_zero_likelihood(gaussian):
    def transform_with_overflow(unit):
        theta = gaussian.prior_transform(unit)
        theta[unit[:, 0] > 0.8, 0] *= 1e200 * unit[unit[:, 0] > 0.8, 0]  # overflows chi-square
        return theta

    assert (
        gaussian.log_likelihood(transform_with_overflow(np.full((1, gaussian.ndim), 0.9)))
        == -np.inf
    )
    log_evidence, error, _ = run_ultranest(
        gaussian, prior_transform=transform_with_overflow, num_test_samples=100
    )
    assert log_evidence == pytest.approx(gaussian.log_evidence, abs=3.5 * error)
