"""The expansion history, fitted along with the ladder, on simulated flows."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

import fastladder as fl
from reference import expansion as reference

MAGNITUDE = -19.25
OMEGA_M, W0, WA = st.floats(0.05, 0.9), st.floats(-2.5, 0), st.floats(-3, 2)


def make_flow_table(max_redshift, count=60, cosmology=(), noise=0.0):
    z = np.geomspace(0.02, max_redshift, count)
    heliocentric = z + 1e-3 * np.cos(np.arange(count))
    frame = 5 * np.log10((1 + heliocentric) / (1 + z))
    magnitude = MAGNITUDE + reference.compute_modulus(z, 72.0, *cosmology) + frame
    magnitude += noise * np.random.default_rng(3).standard_normal(count)
    columns = {"redshift": z, "heliocentric_redshift": heliocentric, "magnitude": magnitude}
    return pd.DataFrame(columns).assign(error=0.05)


def add_flow(ladder, table, **options):
    return ladder.with_hubble_flow(fl.HubbleFlow(table, velocity_error=0, **options))


def compute_flow_residuals(model, **values):
    theta = model.initial_estimate.point.copy()
    for name, value in {"M_B": MAGNITUDE, "5logH0": 5 * np.log10(72), **values}.items():
        theta[model.names.index(name)] = value
    return (model.ladder.y - model.likelihood.predict_mean(theta))[model.ladder.flow_mask]


@pytest.fixture(scope="module", params=[0.2, 0.8, 2.3, 3.0, 9.9])
def w0wa(request, small):
    return fl.Model(add_flow(small, make_flow_table(request.param), q0=-0.2), expansion="w0wa")


@pytest.fixture(scope="module")
def noisy(small):
    return add_flow(small, make_flow_table(1.5, 200, (0.35,), noise=0.05), q0=0.0)


@given(omega_m=OMEGA_M, w0=W0, wa=WA)
def test_distances_match_quadrature(w0wa, omega_m, w0, wa):
    z = w0wa.ladder.rows["redshift"].dropna().to_numpy()
    expected = reference.compute_modulus(z, 1) - reference.compute_modulus(z, 1, omega_m, w0, wa)
    actual = compute_flow_residuals(w0wa, Omega_m=omega_m, w0=w0, wa=wa)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("max_redshift", [0.2, 0.8])
@pytest.mark.parametrize("q0", [-3, -0.55, 0.5, 3])
def test_series_keeps_flow_jerk(small, max_redshift, q0):
    table = make_flow_table(max_redshift)
    model = fl.Model(add_flow(small, table, q0=0.1, j0=0.3), expansion="q0")
    z = table["redshift"].to_numpy()
    expected = 5 * np.log10(
        (1 + z)
        * reference.compute_comoving_distance(z)
        / reference.compute_series_distance(z, q0, 0.3)
    )
    np.testing.assert_allclose(compute_flow_residuals(model, q0=q0), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("expansion", "options"),
    [
        ("q0", {}),
        ("lcdm", {"robust": True}),
        ("wcdm", {"selection": "hierarchical"}),
        ("w0wa", {"robust": "cepheids", "selection": "shared", "fixed": {"w0": -0.9}}),
        ("w0wa", {}),
    ],
)
def test_gradient_matches_finite_differences(noisy, expansion, options):
    model = fl.Model(noisy.select(keep={"redshift": (None, 0.8)}), expansion=expansion, **options)
    theta = model.initial_estimate.point + 1e-3
    value, gradient = model.log_likelihood_and_gradient(theta)
    steps = 1e-6 * np.eye(model.ndim)
    expected = (model.log_likelihood(theta + steps) - model.log_likelihood(theta - steps)) / 2e-6
    assert value == pytest.approx(model.log_likelihood(theta), abs=1e-9)
    np.testing.assert_allclose(gradient, expected, rtol=1e-5, atol=1e-3)
    assert pickle.loads(pickle.dumps(model)).log_likelihood(theta) == pytest.approx(value)


def test_fit_matches_profile_least_squares(small, noisy):
    flow = noisy.flow_mask
    table = make_flow_table(1.5, 200, (0.35,), noise=0.05)
    z, heliocentric = table["redshift"].to_numpy(), table["heliocentric_redshift"].to_numpy()
    whitening = np.linalg.inv(np.linalg.cholesky(noisy.covariance.matrix()))
    design = whitening @ noisy.design.toarray()

    def solve_at(omega_m):
        y = noisy.y.copy()
        y[flow] = table["magnitude"] - 5 * np.log10(
            (1 + heliocentric) * reference.compute_comoving_distance(z, omega_m)
        )
        y[flow] -= 25
        return np.linalg.lstsq(design, whitening @ y)

    best = optimize.minimize_scalar(lambda x: solve_at(x)[1][0], bounds=(0.1, 0.6))
    fit = fl.Model(noisy, expansion="lcdm").fit(2000)
    assert fit.mode["Omega_m"] == pytest.approx(best.x, abs=1e-4)
    np.testing.assert_allclose(fit.mode[noisy.names], solve_at(best.x)[0], atol=1e-4)
    assert fit.chi2 == pytest.approx(best.fun, abs=1e-4)
    omega_m = fit.estimate("Omega_m")
    assert omega_m.mean == pytest.approx(0.35, abs=3 * omega_m.sd)


def test_undefined_distances_give_zero_density(noisy):
    model = fl.Model(noisy, expansion="lcdm", priors={"Omega_m": fl.Range(-1, 1)})
    theta = model.laplace.point.copy()
    theta[model.names.index("Omega_m")] = -0.9
    assert model.log_posterior(theta) == -np.inf


def test_mocks_follow_expansion_and_null_test_is_unbiased(noisy):
    model = fl.Model(noisy, expansion="lcdm", selection="shared")
    fit = model.fit(2000)
    mocks = fit.simulate(400)[:, noisy.flow_mask]
    best = model.likelihood.predict_mean(model.laplace.point)[noisy.flow_mask]
    np.testing.assert_allclose(mocks.mean(axis=0), best, atol=0.015)
    assert np.ptp(best) > 0.1
    shifts = fl.null_test(model, mocks=400).delta_h0
    assert abs(shifts.mean()) < 4 * shifts.std() / 20


@pytest.mark.parametrize("expansion", [None, "q0"])
def test_series_raises_beyond_maximum_redshift(noisy, expansion):
    with pytest.raises(fl.InputError, match=r"z = 1.5, but the series in q0 holds to 0.8"):
        fl.Model(noisy, expansion=expansion)


def test_expansion_raises_for_intercept(small):
    with pytest.raises(fl.InputError, match="needs the redshift of each row"):
        fl.Model(small, expansion="lcdm")


def test_flow_covariance_matrix_includes_peculiar_velocities(small):
    table, variances = make_flow_table(0.1, 5), np.full(5, 0.01)
    velocity_variances = (
        5 / np.log(10) * 240 / (reference.SPEED_OF_LIGHT * table["redshift"])
    ) ** 2

    def get_variances(*arguments, **options):
        ladder = small.with_hubble_flow(fl.HubbleFlow(table, *arguments, **options))
        return ladder.covariance.variances[ladder.flow_mask]

    np.testing.assert_allclose(get_variances(np.diag(variances) + 1e-3), variances + 1e-3)
    np.testing.assert_allclose(get_variances(variances), variances + velocity_variances, rtol=0.02)
    np.testing.assert_allclose(get_variances(), 0.05**2 + velocity_variances, rtol=0.04)
    singular = np.full((5, 5), 0.01)
    np.testing.assert_allclose(
        get_variances(singular, velocity_error=240), 0.01 + velocity_variances, rtol=0.02
    )


def test_cli_fits_and_plots_exported_flow(noisy, cli, tmp_path):
    path = fl.export(noisy, tmp_path / "ladder")
    process = cli("fit", path, "--expansion", "lcdm", "--json", "--out", tmp_path / "run")
    actual = json.loads(process.stdout)["parameters"]["Omega_m"]
    expected = fl.Model(noisy, expansion="lcdm").fit().estimate("Omega_m")
    assert actual["mean"] == pytest.approx(expected.mean, abs=0.05 * expected.sd)
    assert list((tmp_path / "run").rglob("hubble_diagram.*"))


def test_hubble_diagram_shows_moduli_against_redshift(small, noisy):
    fit = fl.Model(noisy, expansion="lcdm").fit(1000)
    axes = fl.plots.hubble_diagram(fit).axes[0]
    z, curve = axes.lines[-1].get_data()
    np.testing.assert_allclose(
        curve, reference.compute_modulus(z, *fit.mode[["H0", "Omega_m"]]), atol=1e-5
    )
    assert np.std(axes.lines[0].get_ydata() - curve) == pytest.approx(0.05, rel=0.15)
    with pytest.raises(fl.InputError, match="needs a Hubble flow with redshifts"):
        fl.plots.hubble_diagram(fl.Model(small).fit())
