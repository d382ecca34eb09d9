"""Flat Lambda-CDM distances, likelihoods and fits against dense references."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import fastladder as fl
from fastladder import InputError, Range
from fastladder.cosmography import Cosmology, FlatLCDM
from reference import cosmography as reference


@pytest.fixture(params=["supernovae", "time_delay", "lens"])
def model_and_reference(request, simulated, curve):
    """A model, and its reference log-likelihood as a function of H0 and Omega_m."""
    if request.param == "supernovae":
        data = curve.diagram
        noise = stats.multivariate_normal(data.modulus, data.covariance)
        return FlatLCDM(data), lambda *theta: noise.logpdf(
            reference.compute_modulus(data.redshift, *theta)
        )
    data = getattr(simulated.lenses, request.param)
    return FlatLCDM(data), lambda *theta: reference.compute_lens_log_likelihood(data, *theta)


@given(z=st.floats(1e-4, 10), omega_m=st.floats(0, 1))
def test_distances_match_adaptive_quadrature(z, omega_m):
    integral = integrate.quad(
        lambda x: (omega_m * (1 + x) ** 3 + 1 - omega_m) ** -0.5, 0, z, epsabs=0, epsrel=1e-13
    )[0]
    expected = np.log10(299792.458 / 70 * integral)
    assert Cosmology(70, omega_m).log_distance(z)[0] == pytest.approx(expected, abs=1e-10)


def test_million_redshifts_do_not_overflow_stack():
    z = np.linspace(0.01, 2, 10**6)
    assert_allclose(
        Cosmology(70, 0.3).modulus(z)[::9999], reference.compute_modulus(z[::9999], 70, 0.3)
    )


def test_likelihood_and_gradient_match_reference(model_and_reference):
    model, reference_likelihood = model_and_reference
    for h0, omega_m in [(72, 0.3), (60, 0.06), (85, 0.49)]:
        theta = np.array([5 * np.log10(h0), omega_m])
        assert model.log_likelihood(theta) == pytest.approx(
            reference_likelihood(h0, omega_m), abs=1e-7
        )
        steps = 1e-6 * np.eye(2)
        expected = (model.log_posterior(theta + steps) - model.log_posterior(theta - steps)) / 2e-6
        assert_allclose(model.log_posterior_and_gradient(theta)[1], expected, rtol=1e-5, atol=1e-5)
    assert pickle.loads(pickle.dumps(model)).log_posterior(theta) == model.log_posterior(theta)
    assert model.log_posterior([9.3, -0.5]) == model.log_posterior([np.nan, 0.3]) == -np.inf


def test_closed_form_matches_grid_posterior(model_and_reference):
    model, cells = model_and_reference[0], (np.arange(300) + 0.5) / 300
    h0, omega_m = np.meshgrid(30 + 110 * cells, np.interp(cells, (0, 1), model.bounds[1]))
    points = np.column_stack([5 * np.log10(h0.ravel()), omega_m.ravel()])
    weights, fit = special.softmax(model.log_likelihood(points)), model.fit()
    assert not fit.sampled
    for name, values in (("H0", h0.ravel()), ("Omega_m", omega_m.ravel())):
        mean = weights @ values
        expected = mean, np.sqrt(weights @ (values - mean) ** 2)
        assert_allclose(fit.estimate(name)[:2], expected, rtol=1e-4)


def test_truncated_posterior_is_sampled(simulated):
    full = FlatLCDM(simulated.lenses.time_delay).fit(200_000)
    truncated = FlatLCDM(simulated.lenses.time_delay, h0=Range(full.h0.q50, 150)).fit(4000)
    assert truncated.sampled
    assert truncated.h0.mean == pytest.approx(
        full.draws.query("H0 > @full.h0.q50").H0.mean(), abs=0.15
    )


def test_best_fit_minimises_chi2(curve, dense_process):
    assert_allclose(curve.lcdm.cosmology, dense_process.cosmology, rtol=1e-6)
    chi2 = dense_process.residuals @ np.linalg.solve(
        dense_process.covariance, dense_process.residuals
    )
    assert curve.lcdm.chi2 == pytest.approx(chi2)


def test_residuals_and_chi2_match_likelihood(model_and_reference):
    model, reference_likelihood = model_and_reference
    fit = model.fit()
    table = fit.residuals()
    covariance = model.data.covariance
    density = stats.multivariate_normal(cov=covariance).logpdf(table["residual"])
    assert density == pytest.approx(
        reference_likelihood(fit.mode["H0"], fit.mode["Omega_m"]), abs=1e-7
    )
    expected = table["residual"] @ np.linalg.solve(covariance, table["residual"])
    assert fit.chi2 == pytest.approx(expected, abs=1e-6)
    assert_allclose(table["observed"] - table["predicted"], table["residual"])
    assert_allclose(table["sigma"] ** 2, covariance.diagonal())


def test_variant_keeps_supplied_options_but_not_defaults(simulated, curve):
    model = FlatLCDM(simulated.lenses.time_delay, h0=Range(40, 120))
    other = model.variant(curve.diagram)
    assert other.describe()["options"] == {"H0": [40, 120], "Omega_m": [0.01, 1]}
    assert other.variant(omega_m=Range(0.2, 0.4)).data is curve.diagram


def test_standard_variants_match_direct_fits(simulated):
    lenses = simulated.lenses.time_delay
    table = fl.variants(FlatLCDM(lenses))
    assert table["rows"].tolist() == [5, 5, 4, 4, 4, 4, 4]
    wide = FlatLCDM(lenses, omega_m=Range(0.01, 1)).fit()
    assert table.loc["Omega_m from 0.01 to 1", "mean"] == wide.h0.mean
    fewer = FlatLCDM(lenses.subset(np.arange(5) != 1)).fit()
    assert table.loc["without sim02", "chi2"] == fewer.chi2


def test_emcee_matches_closed_form(simulated):
    model = FlatLCDM(simulated.lenses.time_delay)
    exact = model.fit().h0
    sampled = model.fit(2000, sampler="emcee")
    assert sampled.sampled
    assert sampled.h0.mean == pytest.approx(exact.mean, abs=0.2 * exact.sd)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.variant(robust=True), "robust"),
        (lambda model: model.variant(h0=(60, 80)), "h0 must be a Range"),
        (lambda model: model.chi2([9.3]), "theta must be"),
        (lambda model: model.residuals([9.3, np.nan]), "theta must be"),
        (lambda model: model.fit().simulate(1), "mocks"),
    ],
)
def test_unsupported_calls_raise_input_error(simulated, call, message):
    with pytest.raises(InputError, match=message):
        call(FlatLCDM(simulated.lenses.time_delay))


def test_invalid_data_and_ranges_are_rejected(simulated):
    with pytest.raises(InputError, match="no H0"):
        FlatLCDM(simulated.bao)
    with pytest.raises(InputError, match="not Lenses"):
        FlatLCDM(simulated.lenses)
    with pytest.raises(InputError, match="within 0 to 1"):
        FlatLCDM(simulated.lenses.lens, omega_m=Range(-1, 1))


def test_variant_equals_directly_built_model(simulated, curve):
    generator = np.random.default_rng(0)
    values = {
        "data": [curve.diagram, simulated.lenses.time_delay, simulated.lenses.lens],
        "h0": [Range(40, 120), Range(10, 400), Range(65, 80)],
        "omega_m": [None, Range(0.2, 0.4), Range(0, 1)],
    }

    def draw_arguments():
        names = [name for name in values if generator.random() < 0.5]
        return {name: values[name][generator.integers(3)] for name in names}

    theta = [5 * np.log10(72), 0.3]
    for _ in range(30):
        arguments, changes = {"data": curve.diagram} | draw_arguments(), draw_arguments()
        variant = FlatLCDM(**arguments).variant(**changes)
        expected = FlatLCDM(**arguments | changes)
        assert (variant.options, variant.describe()) == (expected.options, expected.describe())
        assert variant.data is expected.data
        assert variant.log_posterior(theta) == pytest.approx(expected.log_posterior(theta))


def test_fingerprint_depends_on_data_but_not_on_ranges_or_row_order(simulated, curve):
    lenses = simulated.lenses.time_delay
    is_first = np.arange(len(lenses)) < 2
    model = FlatLCDM(lenses)
    reordered = lenses.subset(~is_first).joined(lenses.subset(is_first))
    for variant in (model.variant(h0=Range(60, 80), omega_m=Range(0, 1)), model.variant(reordered)):
        assert variant.data_fingerprint == model.data_fingerprint
    data_sets = [
        lenses,
        lenses.subset(is_first),
        lenses.biased(1.01),
        simulated.lenses.lens,
        curve.diagram,
        simulated.supernovae.calibrate(h0=(68.0, 1.0)),
    ]
    assert len({FlatLCDM(data).data_fingerprint for data in data_sets}) == len(data_sets)
