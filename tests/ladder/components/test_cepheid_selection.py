"""Selection terms and distance priors: exact identities, and reference values on R22."""

import numpy as np
import pytest
from scipy import stats

import fastladder as fl
from reference import ladder as reference
from reference.r22 import CEPHEID_COUNT, fit_release, make_selection_columns, read_release


def test_truncated_bivariate_matches_reference_values():
    cut = fl.TruncatedBivariate(alpha=1.2, rho=0.5)
    actual = (
        cut.kept_fraction,
        cut.mills_ratio,
        cut.mean * 0.143**0.5,
        cut.variance,
        cut.mean - cut.median,
    )
    np.testing.assert_allclose(
        actual, [0.884930, 0.219437, -0.041490, 0.922131, -0.006816], atol=1e-6
    )


@pytest.mark.parametrize(("alpha", "rho"), [(0, 0.9), (-3, -0.6), (-45, 0.2)])
def test_truncated_moments_match_quadrature(alpha, rho):
    cut, z = fl.TruncatedBivariate(alpha, rho), np.linspace(-20, 20, 40_001)
    mass = cut.density(z) * (z[1] - z[0])
    moments = [mass.sum(), mass @ z, mass @ (z - cut.mean) ** 2, mass @ (z - cut.mean) ** 3]
    np.testing.assert_allclose(moments, [1, cut.mean, cut.variance, cut.third_cumulant], atol=1e-8)


@pytest.mark.parametrize("prior", ["modulus", "volume"])
def test_shared_selection_matches_dense_least_squares(small, prior):
    rows, matrix = small.rows, small.covariance.matrix()
    column = np.sqrt(matrix.diagonal()) * ((rows["kind"] == "cepheid") & (rows["host"] != "lmc"))
    prior_slopes = [
        0.6 * np.log(10) * (prior == "volume" and name.startswith("mu_"))
        for name in [*small.names, "s"]
    ]
    mean, covariance, chi2 = reference.solve_least_squares(
        small.y, np.column_stack([small.design.toarray(), column]), matrix, prior_slopes
    )
    fit = fl.Model(small, selection="shared", distance_prior=prior).fit()
    np.testing.assert_allclose(fit.summary()["mean"][:-1], mean, atol=1e-8)
    np.testing.assert_allclose(fit.summary()["sd"][:-1], np.sqrt(covariance.diagonal()), rtol=1e-8)
    assert fit.chi2 == pytest.approx(chi2)
    assert fit.h0.sd == pytest.approx(
        stats.lognorm(covariance[-2, -2] ** 0.5 * np.log(10) / 5, scale=10 ** (mean[-2] / 5)).std()
    )


@pytest.mark.parametrize("prior", ["modulus", "volume"])
def test_significance_is_equal_for_shared_and_host_terms(small, prior):
    shared, host = (
        fl.Model(small, selection=s, distance_prior=prior).fit() for s in ("shared", "host")
    )
    assert shared.significance == pytest.approx(host.significance, rel=1e-8)


def test_shared_term_lowers_chi2_by_z_squared(small):
    shared = fl.Model(small, selection="shared").fit()
    assert fl.Model(small).fit().chi2 - shared.chi2 == pytest.approx(shared.significance**2)


@pytest.mark.parametrize(("tau", "limit"), [((0, 1e-5), "shared"), ((1e3, 2e3), "host")])
def test_hierarchy_limits_are_shared_and_host_models(small, tau, limit):
    model = fl.Model(
        small,
        selection="hierarchical",
        priors={"tau": fl.Range(*tau), "s_mean": fl.Range(-1e5, 1e5)},
    )
    np.testing.assert_allclose(model.fit().h0, fl.Model(small, selection=limit).fit().h0, atol=1e-3)


def test_two_step_shift_equals_joint_shift_under_flat_prior(small):
    model = fl.Model(small, selection="host")
    assert fl.selection_shift(model, two_step=True) == pytest.approx(fl.selection_shift(model))


@pytest.mark.parametrize("prior", ["modulus", "volume"])
def test_r22_selection_matches_reference_fit(r22, prior):
    variants = [(None, False), ("shared", False), ("host", False), ("host", True)]
    expected = [
        fit_release(make_selection_columns(*variant), distance_prior=prior) for variant in variants
    ]
    fits = [
        fl.Model(
            r22,
            selection=selection,
            local_selection=local,
            distance_prior=prior,
            milky_way="release",
        ).fit()
        for selection, local in variants
    ]
    assert [fit.model.ndim for fit in fits] == [46, 47, 84, 88]
    np.testing.assert_allclose(
        [(fit.h0.q50, fit.h0.sd) for fit in fits], [solution.h0 for solution in expected], atol=1e-4
    )
    assert fits[2].significance == pytest.approx(expected[2].significance, abs=1e-4)


@pytest.mark.parametrize(
    ("prior", "mode", "errors"),
    [
        ("modulus", [-5.9131, -3.285, -0.1946, -0.0158], [0.0340, 0.062, 0.1258, 0.0060]),
        ("volume", [-5.9826, -3.388, -0.1653, -0.0291], [0.0349, 0.065, 0.1283, 0.0060]),
    ],
)
def test_milky_way_fit_matches_reference_values(r22, prior, mode, errors):
    fit, rounding = fl.fit_milky_way(r22, prior), [1e-4, 1e-3, 1e-4, 1e-4]
    assert (np.abs(fit.mode - mode) < rounding).all()
    assert (np.abs(np.sqrt(np.diag(fit.covariance)) - errors) < rounding).all()
    assert len(fl.with_milky_way(r22, fit).y) - len(r22.names) == 3443


@pytest.mark.parametrize(
    ("options", "shift"),
    [({}, -1.88), ({"metallicity_offset": 0}, -1.90), ({"parallax_offset_sd": np.inf}, -2.12)],
)
def test_milky_way_options_give_expected_h0_shift(r22, options, shift):
    def fit_h0(prior):
        ladder = fl.with_milky_way(r22, fl.fit_milky_way(r22, prior, **options))
        return fl.Model(ladder, distance_prior=prior, milky_way="release").fit().h0.q50

    assert fit_h0("volume") - fit_h0("modulus") == pytest.approx(shift, abs=0.01)


def test_volume_prior_refits_milky_way_by_default(r22):
    assert fl.Model(r22, distance_prior="volume").fit().h0.q50 == pytest.approx(70.968, abs=0.002)


def test_diagonal_covariance_reverses_significance(r22):
    matrix, stars = read_release().covariance, slice(CEPHEID_COUNT)
    matrix[stars, stars] = np.diag(matrix.diagonal()[stars])
    columns = make_selection_columns("shared")
    fit = fl.Model(fl.load("r22", covariance=matrix), selection="shared").fit()
    expected = fit_release(columns, covariance=matrix).significance
    assert fit.significance == pytest.approx(expected, abs=1e-4)
    assert fit_release(columns).significance < 0 < fit.significance


@pytest.mark.parametrize("host", ["M33", "IC 1613", "NGC 6822", "WLM"])
def test_local_group_host_has_no_selection_term(small, host):
    period = np.geomspace(6, 60, 10)
    stars = {"host": host, "period": period, "magnitude": 19, "error": 1 / period}
    ladder = small.with_cepheids(stars | {"metallicity": small.rows["metallicity"].median()})
    expected = fl.Model(small, selection="host").selection_names
    assert fl.Model(ladder, selection="host").selection_names == expected
