"""The Milky Way rung: its refit, the parallax offset, users' parallaxes, and R22's SMC stars."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import special

import fastladder as fl

REFITS = [{"distance_prior": "volume"}, {"milky_way": "refit"}]
PERIODS = np.geomspace(4, 40, 17)
ABSOLUTE_STARS = {
    "host": "MW",
    "period": PERIODS,
    "magnitude": -5.80 - 3.3 * (np.log10(PERIODS) - 1),
    "error": 0.07,
    "metallicity": 0.0,
    "ground": False,
}


def fit_h0(ladder, **options):
    return fl.Model(ladder, **options).fit().h0


def is_gaia(rows):
    return (rows["name"] == "mw_gaia").to_numpy(float)


@pytest.mark.parametrize("options", REFITS)
def test_refit_retains_added_stars(r22, options):
    prior = options.get("distance_prior", "modulus")
    refitted = fl.with_milky_way(r22, fl.fit_milky_way(r22, prior))
    expected = fit_h0(refitted.with_cepheids(ABSOLUTE_STARS), distance_prior=prior)
    assert fit_h0(r22.with_cepheids(ABSOLUTE_STARS), **options) == pytest.approx(expected)
    assert expected.q50 > fit_h0(r22, **options).q50 + 1


@pytest.mark.parametrize("options", REFITS)
def test_refit_does_not_restore_cut_rows(r22, options):
    without_gaia = r22.select(drop_anchors=["mw_gaia"])
    fit = fl.Model(without_gaia, **options).fit()
    np.testing.assert_array_equal(fit.model.ladder.y, without_gaia.y)
    assert "mw_hst is used as published" in fit.provenance["cautions"][0]
    names = fl.Model(r22.select(anchors=["mw_gaia"]), **options).ladder.rows["name"]
    assert "mw_metallicity" not in names.to_numpy()


@pytest.mark.parametrize("options", REFITS)
def test_refit_retains_replaced_data(r22, options):
    shift = 0.1 * is_gaia(r22.rows)
    expected = fl.Model(r22, **options).ladder
    expected_y = expected.y + 0.1 * is_gaia(expected.rows)
    np.testing.assert_allclose(
        fl.Model(r22.with_data(r22.y + shift), **options).ladder.y, expected_y
    )
    rows = r22.rows.drop(columns="parallax_summary")
    rebuilt = fl.Ladder.from_matrices(
        r22.y, r22.design, r22.covariance, r22.parameters, rows, parallaxes=r22.parallaxes
    )
    model = fl.Model(rebuilt.with_data(r22.y + shift), **options)
    np.testing.assert_allclose(model.ladder.y, expected_y)


def test_user_column_acts_on_refitted_row(r22):
    options = {"distance_prior": "volume", "fixed": {"k": 0.1}}
    expected = fit_h0(r22.with_data(r22.y - 0.1 * is_gaia(r22.rows)), distance_prior="volume")
    for column in is_gaia, is_gaia(r22.rows):
        assert fit_h0(r22, columns={"k": column}, **options) == pytest.approx(expected)
    assert fit_h0(r22.with_columns({"k": is_gaia}), **options) == pytest.approx(expected)


@pytest.mark.parametrize(("prior", "sd"), [(fl.Normal(0, 0.002), 0.002), (None, np.inf)])
def test_parallax_offset_prior_matches_nonlinear_fit(r22, prior, sd):
    expected = fit_h0(fl.with_milky_way(r22, fl.fit_milky_way(r22, parallax_offset_sd=sd)))
    assert fit_h0(r22, priors={"parallax_offset": prior}) == pytest.approx(expected, abs=0.02)


def test_refit_works_in_null_test_and_export(r22, tmp_path):
    model = fl.Model(r22.select(min_period=30), milky_way="refit")
    test = fl.null_test(model, against=model.variant(fixed={"parallax_offset": 0.0}), mocks=500)
    assert test.delta_chi2.mean() == pytest.approx(1, abs=0.25)
    reloaded = fl.load(fl.export(model.ladder, tmp_path))
    assert fit_h0(reloaded) == pytest.approx(model.fit().h0)


def make_parallax_table(count=40, fractional_error=0.05):
    """Return simulated stars whose parallaxes are too large by 0.01 mas."""
    generator = np.random.default_rng(0)
    period, parallax = generator.uniform(4, 40, count), generator.uniform(0.3, 1.2, count)
    magnitude = -5.9 - 3.3 * (np.log10(period) - 1) + 10 - 5 * np.log10(parallax)
    error = fractional_error * 0.4
    columns = {
        "host": "MW",
        "period": period,
        "magnitude": generator.normal(magnitude, 0.07),
        "error": 0.07,
        "parallax": generator.normal(parallax + 0.01, error),
        "parallax_error": error,
    }
    return pd.DataFrame(columns)


def build_ladder(milky_way):
    period = np.geomspace(10, 60, 12)
    magnitude = 31 - 5.9 - 3.3 * (np.log10(period) - 1)
    host = pd.DataFrame({"host": "n1", "period": period, "magnitude": magnitude, "error": 0.2})
    supernovae = {"host": ["n1"], "magnitude": 11.75, "error": 0.1}
    stars = pd.concat([host, milky_way], ignore_index=True)
    return fl.Ladder.from_tables(stars, supernovae, None, (0.714, 0.002))


def test_parallax_table_equals_converted_table(tmp_path):
    stars = make_parallax_table()
    converted = stars[["host", "period"]].assign(
        magnitude=stars["magnitude"] + 5 * np.log10(stars["parallax"]) - 10,
        error=np.hypot(0.07, 5 / np.log(10) * stars["parallax_error"] / stars["parallax"]),
    )
    expected = fit_h0(build_ladder(converted))
    ladder = build_ladder(stars)
    assert fit_h0(ladder) == pytest.approx(expected)
    assert fit_h0(build_ladder(stars[:5]).with_cepheids(stars[5:])) == pytest.approx(expected)
    assert fit_h0(build_ladder(stars.assign(**converted))) == pytest.approx(expected)
    for index, exported in enumerate([ladder, replace(ladder, tabular=False)]):
        reloaded = fl.load(fl.export(exported, tmp_path / str(index)))
        assert fit_h0(reloaded, **REFITS[0]) == pytest.approx(fit_h0(ladder, **REFITS[0]))


@pytest.mark.parametrize(("prior", "slope"), [("modulus", 0.0), ("volume", 0.6 * np.log(10))])
def test_parallax_table_refit_matches_quadrature(prior, slope):
    stars = make_parallax_table()
    magnitudes, offsets = np.linspace(-6.15, -5.7, 61), np.linspace(-0.045, 0.025, 57)
    log_posterior = np.zeros((61, 57)) - (offsets / 0.01) ** 2 / 2
    nodes = np.linspace(-6, 6, 61)
    for star in stars.itertuples():
        relation = magnitudes[:, None, None] - 3.3 * (np.log10(star.period) - 1)
        modulus = star.magnitude - relation + star.error * nodes
        z_scores = (
            star.parallax + offsets[:, None] - 10 ** (2 - modulus / 5)
        ) / star.parallax_error
        log_posterior += special.logsumexp(slope * modulus - (nodes**2 + z_scores**2) / 2, axis=2)
    log_posterior -= slope * magnitudes[:, None]  # the prior on the other host's modulus
    weights = special.softmax(log_posterior)
    options = {"milky_way": "refit", "distance_prior": prior, "fixed": {"b_W": -3.3}}
    fit = fl.Model(build_ladder(stars), **options).fit()
    for name, grid, axis in ("M_W", magnitudes, 1), ("parallax_offset", offsets, 0):
        mean = np.average(grid, weights=weights.sum(axis))
        sd = np.average((grid - mean) ** 2, weights=weights.sum(axis)) ** 0.5
        assert fit.estimate(name).mean == pytest.approx(mean, abs=0.15 * sd)
        assert fit.estimate(name).sd == pytest.approx(sd, rel=0.05)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"parallax_error": 0.5}, "less than 5 times its error"),
        ({"parallax": 5e-4, "parallax_error": 1e-5}, "Give parallaxes in mas"),
        ({"parallax": np.nan}, "these are apparent"),
    ],
)
def test_invalid_parallaxes_raise(changes, message):
    stars = make_parallax_table()
    with pytest.raises(fl.InputError, match=message):
        build_ladder(stars.assign(**changes))
    with pytest.raises(fl.InputError, match=message):
        build_ladder(stars).with_cepheids(stars.assign(**changes))


@pytest.mark.parametrize("options", [*REFITS, {"priors": {"parallax_offset": fl.Normal(0, 0.002)}}])
def test_forecast_with_planned_parallaxes_matches_fit(r22, options):
    stars = make_parallax_table().assign(metallicity=0.0, ground=False)
    table = fl.forecast(fl.Model(r22, **options), cepheids=stars.drop(columns="magnitude"))
    expected = fit_h0(r22.with_cepheids(stars), **options)
    assert table["percent"].iloc[-1] == pytest.approx(100 * expected.sd / expected.mean, rel=0.01)


def test_smc_anchor_gives_smc_its_own_distance(r22):
    fit = fl.Model(r22.with_anchors({"host": ["SMC"], "modulus": 18.977, "error": 0.032})).fit()
    is_smc = (r22.rows["host"] == "smc").to_numpy()
    design = np.c_[r22.design.toarray(), is_smc]
    design[is_smc, r22.names.index("mu_lmc")] = 0
    weighted = r22.covariance.solve(design)
    matrix, vector = design.T @ weighted, (r22.y + 0.5 * is_smc) @ weighted
    matrix[-1, -1] += 0.032**-2
    vector[-1] += 18.977 / 0.032**2
    expected = np.linalg.solve(matrix, vector)
    np.testing.assert_allclose(fit.mode[[*r22.names, "mu_smc"]], expected, atol=1e-6)


def test_smc_stars_are_not_reported_as_lmc(r22):
    moduli = fl.Model(r22.select(drop_hosts=["lmc"])).fit().host_distances()[0]
    assert "lmc" not in moduli
    assert moduli["smc"] == pytest.approx(18.977, abs=0.2)
