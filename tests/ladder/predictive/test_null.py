"""Null tests of selection terms, against reference fits and the closed form."""

import numpy as np
import pytest
from scipy import optimize

import fastladder as fl
from fastladder.ladder.model.mode_finder import ModeFinder
from fastladder.ladder.predictive.null import NullTest
from reference import ladder as reference


def compute_best_h0(model, y):
    """Return the best-fit H0 by dense least squares, or by SciPy on the reference density."""
    if model.likelihood.is_gaussian:
        log_prior_slope = model.prior.log_density_slope
        point = reference.solve_least_squares(
            y, model.design.toarray(), model.ladder.covariance.matrix(), log_prior_slope
        )[0]
    else:
        system = model.likelihood.system
        design, noise = system.design.toarray(), system.noise
        start, cholesky_factor = model.laplace.point, np.linalg.cholesky(model.laplace.covariance)

        def compute_cost(whitened):
            theta = start + cholesky_factor @ whitened
            value = reference.compute_log_likelihood(
                y - design @ theta, np.sqrt(noise.conditional.variances), noise.robust
            )
            return theta[system.factor_slice] @ theta[system.factor_slice] / 2 - value

        point = (
            start + cholesky_factor @ optimize.minimize(compute_cost, 0 * start, jac="3-point").x
        )
    return 10 ** (point[model.names.index("5logH0")] / 5)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"selection": "shared"}, 1e-8),
        ({"selection": "host", "distance_prior": "volume"}, 1e-8),
        ({"selection": "shared", "robust": True}, 1e-3),
    ],
)
def test_null_test_matches_reference_refits(small, options, tolerance):
    model = fl.Model(small, **options)
    test = fl.null_test(model, mocks=50, seed=7, noise="gaussian")
    data = [small.y, *test.baseline.simulate(2, seed=7, start=48, noise="gaussian")]
    expected = [
        compute_best_h0(model, y) - compute_best_h0(model.variant(selection=None), y) for y in data
    ]
    np.testing.assert_allclose([test.observed, *test.delta_h0[48:]], expected, atol=tolerance)


@pytest.mark.parametrize("two_step", [False, True])
def test_mock_shifts_match_closed_form(small, two_step):
    test = fl.null_test(
        fl.Model(small, selection="shared", distance_prior="volume"), 100_000, two_step=two_step
    )
    assert test.delta_h0.mean() == pytest.approx(
        test.exact.mean, abs=4 * test.exact.sd / 100_000**0.5
    )
    assert test.delta_h0.std() == pytest.approx(test.exact.sd, rel=0.01)
    assert test.p_value == pytest.approx(test.exact.p_value, abs=0.02)


@pytest.mark.parametrize("robust", [False, True])
def test_result_is_independent_of_threads_and_chunks(small, robust):
    model = fl.Model(small, robust=robust, selection="shared")
    serial, threaded = (
        fl.null_test(model, 600, threads=1),
        fl.null_test(model, 600, threads=3, chunk=77),
    )
    assert (serial.delta_h0 == threaded.delta_h0).all()
    assert serial.noise == ("residuals" if robust else "gaussian")


def test_failed_refits_count_against_detection():
    shifts = np.r_[np.linspace(-1, 1, 989), [np.nan] * 10]
    for observed in (-5.0, 5.0):
        test = NullTest(shifts, observed, None, None, "model", {})
        assert (test.failures, test.to_dict()["mocks"]) == (10, 999)
        assert test.p_value == pytest.approx(2 * 11 / 1000)


def test_free_scatter_is_refitted(r11):
    test = fl.null_test(fl.Model(r11, robust=True, selection="shared"), 100)
    assert test.failures == 0
    mocks, column = test.baseline.simulate(15, noise=test.noise), r11.names.index("5logH0")
    h0, null_h0 = (
        10 ** (np.array([model.with_data(y).laplace.point[column] for y in mocks]) / 5)
        for model in (test.baseline.model.variant(selection="shared"), test.baseline.model)
    )
    errors = np.abs(test.delta_h0[:15] - (h0 - null_h0))
    assert errors.max() < 0.001


def test_refit_is_independent_of_term_order(small, monkeypatch):
    model = fl.Model(small, robust=True, selection="shared")
    data = fl.Mocks(model).draw(2)
    expected = [model.with_data(y).laplace.point for y in data]
    terms = model.likelihood.build_data_terms()
    assert len(terms) == 2
    for order in (terms, terms[::-1]):
        monkeypatch.setattr(model.likelihood, "build_data_terms", order.copy)
        np.testing.assert_allclose(ModeFinder(model).find_modes(data), expected, atol=1e-3)


@pytest.mark.parametrize("family", ["type2", "lcdm"])
def test_ladder_analyses_reject_other_families(small, family):
    if family == "type2":
        model = fl.type2.Model(fl.type2.simulate(hubble_flow=18, calibrators=4), terms="velocity")
    else:
        lenses = fl.simulate_cosmography(supernovae=150, lenses=5).lenses
        model = fl.cosmography.FlatLCDM(lenses.time_delay)
    fit = model.fit(1000)
    model_functions = fl.null_test, fl.selection_shift, fl.predictive_checks, fl.Mocks
    calls = [
        *((function, model) for function in (*model_functions, fl.influence, fl.leave_one_out)),
        *((function, fit) for function in (fl.error_budget, fl.normalised_weights, fl.Mocks)),
        (fl.mock_statistics, fit, np.sum, 10),
        (fl.recovery_test, model, fl.Mocks(fl.Model(small))),
    ]
    for function, *arguments in calls:
        with pytest.raises(fl.InputError, match=r"needs .*ladder"):
            function(*arguments)


def test_predictive_chi2_has_expected_means(small):
    checks = fl.predictive_checks(fl.Model(small), 1000)
    chi2, fit = checks.replications["none"].chi2.mean(), fl.Model(small).fit()
    assert chi2["replica"] == pytest.approx(len(small.y), abs=2)
    assert chi2["data"] == pytest.approx(fit.chi2 + fit.model.ndim, abs=0.5)
    assert checks.amplitude.replicas.shape == (100, 7)
