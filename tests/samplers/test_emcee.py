"""The emcee adapter and the emcee fit."""

import json
import multiprocessing

import numpy as np
import pytest

import fastladder as fl
from fastladder.inference import ensemble
from fastladder.samplers import emcee_sampler, fit_with_emcee


def run_chain(model, steps, **options):
    sampler = emcee_sampler(model, **options)
    sampler.run_mcmc(model.initial_points(sampler.nwalkers), steps)
    return sampler.get_chain()


def test_stretch_move_matches_closed_form(gaussian, assert_agrees):
    assert_agrees(gaussian, run_chain(gaussian, 2500)[200:], ess=500)


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_pool_reproduces_vectorised_chain(robust, method):
    with multiprocessing.get_context(method).Pool(2) as pool:
        np.testing.assert_array_equal(run_chain(robust, 10, pool=pool), run_chain(robust, 10))


def test_seed_changes_chain(robust):
    assert not np.array_equal(run_chain(robust, 5, seed=1), run_chain(robust, 5, seed=2**40))


def test_invalid_settings_raise(robust):
    with pytest.raises(fl.InputError, match="ignores its pool"):
        emcee_sampler(robust, pool=object(), vectorize=True)
    with pytest.raises(fl.InputError, match="walkers must be"):
        emcee_sampler(robust, robust.ndim)


@pytest.mark.parametrize("name", ["gaussian", "robust"])
def test_emcee_fit_matches_default_fit(name, request, assert_agrees):
    model, stages = request.getfixturevalue(name), set()
    fit = fit_with_emcee(model, seed=3, progress=lambda stage, *_: stages.add(stage))
    statistics = fit.statistics()
    assert isinstance(fit, fl.LadderFit) and stages == {"Warming up", "Sampling"}
    assert statistics["method"] == "emcee" and statistics["max_r_hat"] <= 1.01
    assert statistics["draws"] >= 10_000
    assert_agrees(model, fit.draws[list(model.names)].to_numpy(), statistics["min_ess"])


def test_emcee_fit_samples_truncated_posterior(tiny, assert_agrees):
    median = fl.Model(tiny).fit().h0.q50
    model = fl.Model(tiny, priors={"H0": fl.Range(median, 120)})
    fit = fit_with_emcee(model)
    assert_agrees(model, fit.draws[list(model.names)].to_numpy(), fit.statistics()["min_ess"])


def test_unconverged_run_raises(robust, monkeypatch):
    for name, value in {
        "_MIN_RETAINED_DRAWS": 10,
        "_INITIAL_THINNING": 1,
        "_MAX_THINNING": 1,
    }.items():
        monkeypatch.setattr(ensemble, name, value)
    with pytest.raises(fl.ConvergenceError, match="emcee did not converge"):
        fit_with_emcee(robust, draws=100)


def test_command_line_selects_emcee(cli, example):
    report = json.loads(cli("fit", "--sampler", "emcee", "--json").stdout)
    expected = fl.Model(example).fit().h0
    assert report["method"] == "emcee"
    assert report["H0"]["mean"] == pytest.approx(expected.mean, abs=0.06 * expected.sd)
    assert report["H0"]["sd"] == pytest.approx(expected.sd, rel=0.05)
