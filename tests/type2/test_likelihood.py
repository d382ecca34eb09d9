"""The kernels against reference values, brute-force integrals and finite differences."""

import pickle

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import fastladder as fl
from fastladder.type2 import Model, Sample
from fastladder_kernels.maths import normal
from fastladder_kernels.runtime.memory import get_pointer
from fastladder_kernels.runtime.simd import WIDTH, load, store
from reference import type2 as reference
from type2.points import (
    DEFAULT_PARAMETERS,
    assert_gradient,
    compute_row_log_likelihoods,
    make_theta,
    to_reference_parameters,
)


def test_vectorised_normal_functions_match_scipy():
    @numba.njit
    def evaluate(x, out):
        for i in range(0, len(x), WIDTH):
            vector = load(get_pointer(x, 0), i)
            for k, result in enumerate(
                (normal.exp(vector), *normal.compute_cdf(vector), *normal.compute_log_cdf(vector))
            ):
                store(get_pointer(out, k * len(x)), i, result)

    x, out = np.linspace(-37, 37, 4000), np.empty((5, 4000))
    evaluate(x, out)
    hazard = np.exp(stats.norm.logpdf(x) - special.log_ndtr(x))
    np.testing.assert_allclose(out[:3], [np.exp(x), special.ndtr(x), stats.norm.pdf(x)], rtol=1e-11)
    np.testing.assert_allclose(out[3:], [special.log_ndtr(x), hazard], rtol=1e-11, atol=1e-13)


def test_log_likelihood_matches_reference_values(sample):
    model, unselected = Model(sample), Model(sample, selection=False)
    assert list(model.pivots.values()) == pytest.approx([7240.6667, 0.49, 0.34333333])
    assert model.log_likelihood(make_theta(model)) == pytest.approx(68.325864, abs=1e-5)
    assert unselected.log_likelihood(make_theta(unselected)) == pytest.approx(68.305230, abs=1e-5)
    rows = compute_row_log_likelihoods(model, make_theta(model))[[0, 14, 18]]
    assert rows == pytest.approx([2.298059, -0.441802, 2.252490], abs=2e-6)


@pytest.mark.parametrize(
    ("options", "ndim"),
    [
        ({}, 15),
        ({"selection": False}, 13),
        ({"terms": fl.type2.CLASSICAL}, 12),
        ({"split": True}, 24),
        ({"outliers": True}, 16),
        ({"terms": "colour", "outliers": True}, 10),
        ({"terms": ["velocity", "ae"], "scatter": "shared"}, 11),
        ({"hierarchical": False}, 7),
        ({"hierarchical": False, "terms": (), "scatter": "shared"}, 3),
    ],
)
def test_options_give_expected_ndim_and_gradient(sample, options, ndim):
    model = Model(sample, **options)
    assert model.ndim == ndim
    assert_gradient(model, make_theta(model))


@pytest.mark.parametrize(
    ("options", "changes"),
    [
        ({}, {}),
        ({"split": True}, {"calibrator_alpha": 2.0, "calibrator_ae_mean": 0.1}),
        ({"outliers": True}, {"M": -16.8}),
        ({"outliers": True}, {"M": -15.0, "velocity_mean": 0.4, "velocity_width": 0.2}),
    ],
    ids=["default", "split", "outliers", "outliers that reach zero velocity"],
)
def test_hierarchical_likelihood_matches_quadrature(sample, options, changes):
    model = Model(sample, **options)
    point, rows = make_theta(model, **changes), [0, 6, 14, 23]  # the last two have a/e near zero
    expected = [
        reference.compute_hierarchical_log_likelihood(
            row, to_reference_parameters(model, point, row), model.pivots
        )
        for _, row in sample.table.iloc[rows].iterrows()
    ]
    assert compute_row_log_likelihoods(model, point)[rows] == pytest.approx(expected, abs=1e-5)
    assert_gradient(model, point)


@pytest.mark.parametrize(
    ("relative_error", "tolerance"), [(0.099, 1e-5), (0.19, 1e-5), (0.5, 1e-4)]
)
def test_likelihood_is_accurate_for_large_velocity_errors(table, relative_error, tolerance):
    model = Model(Sample.from_table(table.assign(v_err=relative_error * table["v"])))
    point, rows = make_theta(model), [4, 6, 24]
    expected = [
        reference.compute_hierarchical_log_likelihood(
            row, to_reference_parameters(model, point, row), model.pivots, 64
        )
        for _, row in model.sample.table.iloc[rows].iterrows()
    ]
    assert compute_row_log_likelihoods(model, point)[rows] == pytest.approx(expected, abs=tolerance)
    assert_gradient(model, make_theta(model, M=-12.0))  # a large residual clamps the nodes


def test_zero_errors_are_limit_of_small_errors(table):
    exact, small_errors = (
        Model(Sample.from_table(table.assign(v_err=v, a_err=a))) for v, a in ((0, 0), (1, 1e-6))
    )
    assert exact.log_likelihood(make_theta(exact)) == pytest.approx(
        small_errors.log_likelihood(make_theta(small_errors)), abs=1e-4
    )
    assert_gradient(exact, make_theta(exact))


def test_dropping_term_removes_only_its_density(table):
    sample = Sample.from_table(table, correlation=0)
    full, reduced = Model(sample), Model(sample, terms=["velocity", "ae"])
    colours = stats.norm.logpdf(sample["colour"], 0.5, np.hypot(0.12, sample["colour_error"])).sum()
    expected = full.log_likelihood(make_theta(full, beta=0.0)) - colours
    assert reduced.log_likelihood(make_theta(reduced)) == pytest.approx(expected, abs=1e-9)


def test_non_hierarchical_likelihood_matches_reference(sample):
    model = Model(sample, hierarchical=False)
    point = make_theta(model)
    expected = [
        reference.compute_non_hierarchical_log_likelihood(
            row, to_reference_parameters(model, point, row), model.pivots
        )
        for _, row in sample.table.iterrows()
    ]
    assert compute_row_log_likelihoods(model, point) == pytest.approx(expected, abs=1e-10)


def test_likelihood_without_calibrators_is_hubble_flow_term(sample):
    full = Model(sample)
    flow_only = Model(sample.select(calibrators=False), pivots=full.pivots)
    assert (flow_only.ndim, flow_only.names[0], flow_only.h0_parameter) == (13, "intercept", None)
    flow = compute_row_log_likelihoods(full, make_theta(full))[:18].sum()
    assert flow_only.log_likelihood(make_theta(flow_only)) == pytest.approx(flow, abs=1e-9)


@pytest.mark.parametrize("options", [{}, {"outliers": True}, {"hierarchical": False}])
def test_host_offset_shifts_all_its_supernovae(table, options):
    table.loc[[19, 20], ["mu", "mu_err"]] = 29.5, 0.1
    hosts = ["NGC 6946" if row == 19 else "n6946" if row == 20 else "" for row in table.index]
    shared = Model(Sample.from_table(table.assign(host=hosts)), **options)
    assert shared.names[-1] == "offset_n6946"
    table.loc[[19, 20], ["mu", "mu_err"]] = 29.5 + 0.3 * 0.1, 0.0
    shifted = Model(Sample.from_table(table), **options)
    assert shared.log_likelihood(make_theta(shared)) == pytest.approx(
        shifted.log_likelihood(make_theta(shifted))
    )
    assert_gradient(shared, make_theta(shared))


def test_hubble_flow_host_gets_shared_offset(table):
    table.loc[[15, 17], "z"] = 0.0243
    hosts = ["twin" if row in (15, 17) else "" for row in table.index]
    model = Model(Sample.from_table(table.assign(host=hosts)), outliers=True)
    assert model.names[-1] == "flow_offset_twin"
    assert_gradient(model, make_theta(model))


def test_each_calibrator_group_gets_scatter(table):
    model = Model(Sample.from_table(table.assign(group=["a"] * 24 + ["b"] * 6)))
    assert model.names[5:8] == ("log10_scatter", "log10_scatter_a", "log10_scatter_b")
    point = make_theta(model, log10_scatter_a=-0.5, log10_scatter_b=-0.5)
    assert model.log_likelihood(point) == pytest.approx(68.325864, abs=1e-5)


class TruncatedCauchy:
    """A truncated Cauchy distribution, with the ``logpdf`` and ``cdf`` of a frozen SciPy one."""

    def __init__(self, centre, width, lower, upper):
        self.untruncated = stats.cauchy(centre, width)
        self.lower_cdf = self.untruncated.cdf(lower)
        self.mass = self.untruncated.cdf(upper) - self.lower_cdf

    def logpdf(self, x):
        return self.untruncated.logpdf(x) - np.log(self.mass)

    def cdf(self, x):
        return (self.untruncated.cdf(x) - self.lower_cdf) / self.mass


def test_prior_and_transform_match_scipy(sample):
    model = Model(sample)
    distributions = {
        "velocity_mean": TruncatedCauchy(0.75, 0.15, 0, 1.4 * 0.7425),
        "colour_mean": TruncatedCauchy(0, 0.5, -100, 100),
        "ae_mean": TruncatedCauchy(0.5, 0.5, 0, 100),
        "velocity_width": stats.halfnorm(scale=0.15),
        **dict.fromkeys(("colour_width", "ae_width"), stats.halfnorm(scale=0.5)),
        "depth": stats.truncnorm(-9, 23, 18.5, 0.5),
        "roll_off": stats.truncnorm(-1.6, 10, 0.5, 0.25),
    }
    flat = -np.log(30 * 40**3 * 3**2) + np.log(70 * np.log(10) / 5 / 199)
    expected = flat + sum(
        distribution.logpdf(DEFAULT_PARAMETERS[name])
        for name, distribution in distributions.items()
    )
    assert model.log_prior(make_theta(model)) == pytest.approx(expected)
    unit = np.random.default_rng(0).random((5, model.ndim))
    draws = model.reported(pickle.loads(pickle.dumps(model)).prior_transform(unit))
    for name, distribution in distributions.items():
        np.testing.assert_allclose(
            distribution.cdf(draws[name]), unit[:, model.names.index(name)], 1e-6
        )
    np.testing.assert_allclose(draws["H0"], 1 + 199 * unit[:, 1])


@given(st.lists(st.floats(0, 1), min_size=16, max_size=16))
def test_density_is_never_nan_within_prior(sample, unit):
    model = Model(sample, outliers=True)
    value, gradient = model.log_posterior_and_gradient(model.prior_transform(unit))
    assert value < np.inf
    assert np.isfinite(gradient).all()


def test_density_survives_pickling(sample):
    model = Model(sample)
    copy = pickle.loads(pickle.dumps(model.log_posterior))
    assert copy(make_theta(model)) == model.log_posterior(make_theta(model))
    assert model.log_posterior(make_theta(model, velocity_width=-0.1)) == -np.inf
