"""Colour errors in fits of the reddening ratio, on simulated stars whose true ratio is known."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import fastladder as fl
from fastladder.linalg.structure import as_covariance
from fastladder.linalg.updates import update_covariance

RATIO = 0.386
HOST_COUNT, STAR_COUNT = 12, 60


def simulate_tables(seed, true_ratio=RATIO):
    """Return tables in which hosts differ in their mean colour, its scatter and its errors."""
    generator = np.random.default_rng(seed)
    host = np.repeat(np.arange(HOST_COUNT), STAR_COUNT)
    log_period = generator.normal(0.4, 0.25, len(host))
    colour_error = np.linspace(0.03, 0.3, HOST_COUNT)[host] * generator.uniform(0.6, 1.4, len(host))
    colour = 0.3 * log_period + generator.normal(
        generator.normal(1.0, 0.1, HOST_COUNT)[host], generator.uniform(0.1, 0.25, HOST_COUNT)[host]
    )
    band = generator.normal(31 - 5.9 - 3.3 * log_period + true_ratio * colour, 0.15)
    observed = generator.normal(colour, colour_error)
    names = np.array([f"sim{index}" for index in range(HOST_COUNT)])
    stars = {
        "host": names[host],
        "period": 10 ** (1 + log_period),
        "magnitude": band - RATIO * observed,
        "error": np.hypot(0.15, RATIO * colour_error),
        "colour": observed,
        "colour_error": colour_error,
        "applied_reddening": RATIO,
    }
    supernovae = {"host": names[1:], "magnitude": generator.normal(11.75, 0.1, 11), "error": 0.1}
    return pd.DataFrame(stars), supernovae, {"host": names[:1], "modulus": 31.0, "error": 0.03}


def simulate_ladder(seed, true_ratio=RATIO):
    return fl.Ladder.from_tables(*simulate_tables(seed, true_ratio), (0.714, 0.002))


def test_ratio_and_slope_are_unbiased_with_correct_errors():
    fits = [fl.Model(simulate_ladder(seed, 0.3), reddening="free").fit() for seed in range(30)]
    for name, truth in {"R_W": 0.3, "b_W": -3.3}.items():
        pulls = np.array(
            [(fit.estimate(name).mean - truth) / fit.estimate(name).sd for fit in fits]
        )
        assert abs(pulls.mean()) < 3.5 / np.sqrt(len(fits))
        assert 0.6 < pulls.std() < 1.4


def test_null_test_of_host_ratios_has_uniform_p_values():
    p_values = []
    for seed in range(20):
        base = fl.Model(simulate_ladder(seed))
        test = fl.null_test(base.variant(reddening="host"), against=base, mocks=300, threads=1)
        p_values.append(test.chi2_p_value)
    assert stats.kstest(p_values, "uniform").pvalue > 0.001


def test_compare_conditions_fixed_ratio_model_too():
    base = fl.Model(simulate_ladder(0))
    priors = {f"R_W_sim{index}": fl.Normal(RATIO, 1e-5) for index in range(HOST_COUNT)}
    table = fl.compare({"one": base, "by host": base.variant(reddening="host", priors=priors)})
    assert table["log_evidence"].diff().iloc[1] == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize("options", [{}, {"robust": True}, {"clip": 3.0}, {"selection": "shared"}])
def test_colour_noise_is_applied_once_in_derived_models(options, tmp_path):
    ladder = simulate_ladder(1)
    model = fl.Model(ladder, reddening="host", **options)
    reloaded = fl.Model(fl.load(fl.export(ladder, tmp_path)), reddening="host", **options)
    for other in model.with_data(model.ladder.y), reloaded:
        np.testing.assert_allclose(other.laplace.point, model.laplace.point, atol=1e-5)
    test = fl.null_test(model, against=model.variant(reddening=None), mocks=10, threads=1)
    assert test.failures == 0


def test_result_names_hosts_whose_colours_are_taken_as_exact():
    stars, *others = simulate_tables(0)

    def get_warnings(table):
        ladder = fl.Ladder.from_tables(table, *others, (0.714, 0.002))
        return " ".join(fl.Model(ladder, reddening="free").describe().get("cautions", ()))

    assert not get_warnings(stars)
    assert "taken as exact" in get_warnings(stars.drop(columns="colour_error"))
    partial = stars.assign(colour_error=stars["colour_error"].mask(stars["host"] == "sim3"))
    assert "60 Cepheids in sim3 have no colour_error" in get_warnings(partial)
    assert "scatter less" in get_warnings(stars.assign(colour_error=0.6))


def test_r22_has_colour_errors_that_leave_its_plain_fit_unchanged(r22):
    assert r22.rows["colour_error"].count() == 3130
    assert fl.Model(r22).ladder is r22


@pytest.mark.parametrize("is_dense", [False, True])
def test_covariance_update_matches_dense_formula(is_dense):
    generator = np.random.default_rng(0)
    shared, added = generator.normal(size=(2, 30, 2))
    covariance = fl.factor_covariance(np.ones(30), shared)
    if is_dense:
        covariance = as_covariance(np.cov(generator.normal(size=(30, 300))), 30)
    updated = update_covariance(covariance, np.full(30, 0.2), sparse.csr_array(added))
    expected = covariance.matrix() - 0.2 * np.eye(30) + added @ added.T
    np.testing.assert_allclose(updated.matrix(), expected, atol=1e-10)
    limited = update_covariance(covariance, np.full(30, 5.0), sparse.csr_array((30, 0)))
    assert np.linalg.eigvalsh(limited.matrix()).min() > 0


@pytest.mark.parametrize("has_colour", [True, False])
def test_added_cepheids_follow_reddening_option(r22, has_colour):
    period, colour = np.geomspace(15, 80, 50), np.linspace(0.8, 1.4, 50)
    wesenheit = 32 - 5.894 - 3.299 * (np.log10(period) - 1)
    table = {"host": "new", "period": period, "error": 0.1, "metallicity": 0.0}
    table |= {"magnitude": wesenheit + has_colour * RATIO * colour}
    table |= {"colour": colour} if has_colour else {}
    ladder = fl.load("r22", add_cepheids=pd.DataFrame(table), reddening=RATIO)
    assert fl.Model(ladder).fit().mode["mu_new"] == pytest.approx(32, abs=0.005)
