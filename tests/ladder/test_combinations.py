"""Interactions between features that are implemented independently."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fastladder as fl

MASERS = fl.DirectDistances(
    "masers", {"distance": [52, 110], "error": [4, 6], "redshift": [0.0125, 0.028]}
)


@pytest.fixture(scope="module")
def ladder():
    """Simulated, with a Hubble flow of single supernovae."""
    z = np.geomspace(0.02, 0.3, 20)
    magnitude = 5 * np.log10(4160 * z * (1 + 0.75 * z)) + 5.75
    flow = fl.HubbleFlow({"redshift": z, "magnitude": magnitude, "error": 0.1})
    return fl.simulate_ladder(hosts=5, cepheids=120).with_hubble_flow(flow)


def compute_m_b_log_prior(p, data):
    return -0.5 * ((p[0] + 19.3) / 0.05) ** 2


def compute_step(p, row):
    return p[0] / (1 + np.exp((p[1] - row[0]) / 0.1))


def get_log_h0_mode(model):
    return model.laplace.point[model.names.index("5logH0")]


def test_blinded_ladder_rejects_new_rows(ladder):
    blinded = ladder.blinded("secret")
    with pytest.raises(fl.InputError, match="Add them first"):
        blinded.with_supernovae({"host": ["sim01"], "magnitude": 12.0, "error": 0.1})
    with pytest.raises(fl.InputError, match="Add them first"):
        blinded.with_routes(MASERS)


def test_forecast_is_unchanged_by_blinding(ladder):
    plan = {"supernovae": {"host": ["sim01"], "error": 0.1, "count": 5}}
    unblinded = fl.forecast(fl.Model(ladder), **plan)
    blinded = fl.forecast(fl.Model(ladder.blinded("secret")), **plan)
    np.testing.assert_allclose(blinded["percent"], unblinded["percent"], rtol=1e-9)
    assert blinded.source.blinded


@pytest.mark.parametrize("reddening", ["free", "host"])
def test_free_reddening_requires_applied_ratio(reddening):
    stars = pd.DataFrame({"host": "a", "period": [10, 20, 30, 50], "colour": [0.8, 1, 1.3, 1.1]})
    stars = stars.assign(magnitude=[23.5, 22.5, 21.9, 21.2], error=0.1)
    supernovae = {"host": ["a"], "magnitude": 10.1, "error": 0.1}
    anchors = {"host": ["a"], "modulus": 29.4, "error": 0.03}

    def build_model(stars):
        ladder = fl.Ladder.from_tables(stars, supernovae, anchors, (0.71, 0.002))
        return fl.Model(ladder, reddening=reddening)

    with pytest.raises(fl.InputError, match="applied_reddening"):
        build_model(stars)
    assert build_model(stars.assign(applied_reddening=0.4)).ndim == 6


def compute_h0_link_weights(model):
    links = fl.network_links(model.fit(400))
    return links[links["to"] == "H0"].set_index("from")["weight"]


def test_link_weight_of_h0_prior_equals_response(ladder):
    def build_model(mean, **options):
        priors = {"5logH0": fl.Normal(mean, 0.06)}
        return fl.Model(ladder.with_routes(MASERS), priors=priors, **options)

    response = (get_log_h0_mode(build_model(9.4)) - get_log_h0_mode(build_model(9.3))) / 0.1
    weights = compute_h0_link_weights(build_model(9.3))
    assert weights["priors and terms"] == pytest.approx(response, abs=1e-9)
    # With so many degrees of freedom the rows are nearly Gaussian, but use the robust code path.
    pd.testing.assert_series_equal(
        compute_h0_link_weights(build_model(9.3, student=1e4)), weights, atol=2e-3
    )


def test_robust_links_with_term_match_gaussian_limit(ladder):
    model = fl.Model(
        ladder, priors={"H0": fl.Normal(72, 2.0)}, terms=[fl.Term(compute_m_b_log_prior, ["M_B"])]
    )
    weights = compute_h0_link_weights(model.variant(student=1e4))
    pd.testing.assert_series_equal(weights, compute_h0_link_weights(model), atol=2e-3)


def test_robust_links_with_expansion_match_gaussian_limit(ladder):
    model = fl.Model(ladder.with_routes(MASERS), expansion="q0")
    weights = compute_h0_link_weights(model.variant(student=1e4))
    pd.testing.assert_series_equal(weights, compute_h0_link_weights(model), atol=2e-3)
    assert weights.sum() == pytest.approx(1)


def test_two_rung_links_sum_to_one_per_stage():
    nearby = fl.simulate_hosts(fl.MagnitudeLimit(), hosts=8).two_rungs()
    fit = fl.Model(nearby, velocities=fl.Velocities(250)).fit(400)
    links = fl.network_links(fit).groupby("stage")["weight"].sum()
    np.testing.assert_allclose(links, 1, atol=0.01)
    assert fl.plots.network(fit).axes


@pytest.mark.parametrize(("near", "far", "removed_count"), [(3, 2, 2), (5, 5, 1)])
def test_leave_one_out_follows_highest_mode(near, far, removed_count):
    """Two groups of calibrators disagree, and removing part of the larger changes the best mode."""
    magnitudes = np.r_[np.full(near, 10.0), np.linspace(11.48, 11.52, far)]
    count = near + far
    y = np.array([30.0, *magnitudes, -29.0])
    design = np.array([[1, 0, 0], *[[1, 1, 0]] * count, [0, 1, -1]], float)
    rows = pd.DataFrame({"kind": ["anchor", *["supernova"] * (count + 1)], "host": "a"})
    rows["survey"] = ["", *["x"] * removed_count, *["y"] * (count - removed_count), ""]
    rows.loc[count + 1, "host"] = ""
    variances = np.array([0.2, *[0.1] * count, 0.01]) ** 2
    names = ["mu_a", "M_B", "5logH0"]
    ladder = fl.Ladder.from_matrices(y, design, variances, names=names, rows=rows)
    model = fl.Model(ladder, robust="supernovae", student=4)

    grid = np.linspace(9.5, 12, 25_001)
    density = stats.t.logpdf(magnitudes[removed_count:], 4, grid[:, None], 0.1).sum(axis=1)
    expected = 10 ** ((grid[density.argmax()] - 1) / 5)
    assert fl.leave_one_out(model, by="survey", draws=0)["H0"]["x"] == pytest.approx(
        expected, rel=1e-3
    )


def test_leave_one_out_refits_step_location():
    ladder = fl.simulate_ladder(seed=0, hosts=6, cepheids=120)
    moduli = ladder.rows["host"].map(lambda host: ladder.truth.get(f"mu_{host}", np.nan))
    calibrators = ladder.dependencies.calibrator_mask
    shift = fl.Shift(compute_step, ["dM", "mu_c"], rows=calibrators, data=moduli)
    priors = {"dM": fl.Normal(0, 0.2), "mu_c": fl.Range(30, 34)}
    model = fl.Model(ladder, terms=[shift], priors=priors)
    rows = np.arange(len(ladder.y))
    refits = [10 ** (get_log_h0_mode(model.subset(rows != row)) / 5) for row in rows[calibrators]]
    np.testing.assert_allclose(
        fl.leave_one_out(model, "supernova", draws=0)["H0"], refits, atol=2e-3
    )


def test_export_preserves_robust_rows_under_volume_prior(ladder, tmp_path):
    trgb = {"host": ["n4258", "sim01"], "modulus": [29.4, 30.0], "error": 0.05}
    joined = ladder.with_distances(trgb | {"method": "trgb", "anchor": "n4258"})
    reopened = fl.load(fl.export_ladder(joined, tmp_path / "ladder"))
    for candidate in (joined, reopened):
        robust = fl.Model(candidate, robust=True, distance_prior="volume").likelihood.noise.robust
        assert robust[candidate.flow_mask].all()
        assert robust[candidate.rows["kind"] == "indicator"].tolist() == [False, True]


def test_fixed_h0_has_no_estimate_but_variants_run(ladder, cli, tmp_path):
    with pytest.raises(fl.InputError, match="does not fit H0"):
        fl.Model(ladder, fixed={"H0": 70}).fit().estimate("H0")
    (tmp_path / "list.toml").write_text('[[variant]]\nname = "short"\nmax_period = 60\n')
    process = cli(
        "variants", "--fixed", "H0=70", "--list", tmp_path / "list.toml", "--out", tmp_path / "run"
    )
    assert process.returncode == 0, process.stderr
    assert pd.read_csv(tmp_path / "run/variants.csv")["chi2"].notna().all()


def test_null_command_with_fixed_h0_prints_no_shift(cli):
    process = cli("null", "--fixed", "H0=70", "--mocks", 50)
    assert "Gain in chi-square" in process.stdout
    assert "two-sided" not in process.stdout
