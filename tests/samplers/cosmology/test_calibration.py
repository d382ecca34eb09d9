"""The likelihood of M_B and the cosmology, behind the Cobaya and CosmoSIS adapters."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import fastladder as fl
from fastladder.samplers import Calibration
from reference.cosmology import compute_angular_diameter_distance
from reference.ladder import compute_hp_log_density, solve_least_squares


def compute_log_likelihood(calibration, magnitude, *cosmology):
    distance = compute_angular_diameter_distance(calibration.redshift, *cosmology)
    return calibration.log_likelihood(magnitude, distance)


def test_gaussian_ladder_is_marginalised_exactly(small):
    mean, covariance = solve_least_squares(
        small.y, small.design.toarray(), small.covariance.matrix()
    )[:2]
    normal = stats.multivariate_normal(mean[-2:], covariance[-2:, -2:])
    calibration = Calibration(fl.Model(small))
    for magnitude, h0 in [(-19.25, 72), (-19.4, 67.4), (-19.2, 73)]:
        distance = calibration.apparent_h0(1.0) / h0
        expected = normal.logpdf([magnitude, 5 * np.log10(h0)]) - normal.logpdf(normal.mean)
        assert calibration.log_likelihood(magnitude, distance) == pytest.approx(expected, abs=1e-6)


def test_apparent_h0_is_exact_for_assumed_cosmology(small):
    calibration = Calibration(fl.Model(small))
    distance = compute_angular_diameter_distance(calibration.redshift, 70.0)
    assert calibration.apparent_h0(distance) == pytest.approx(70.0, rel=5e-5)
    for magnitude, test_distance in [
        (-19, 0.0),
        (-19, np.nan),
        (np.nan, distance),
        (np.inf, distance),
    ]:
        assert calibration.log_likelihood(magnitude, test_distance) == -np.inf


def test_removing_flow_drops_covariance_with_calibrators():
    design = np.array([[1.0, 0], [1, 0], [1, -1]])
    covariance = 0.01 * np.array([[1, 0, 0.5], [0, 1, 0], [0.5, 0, 1]])
    ladder = fl.Ladder.from_matrices([-19.2, -19.4, -28.5], design, covariance, ["M_B", "5logH0"])
    calibration = Calibration(fl.Model(ladder), hubble_flow=False)
    assert (calibration.mean, calibration.sd) == pytest.approx((-19.3, 0.1 / np.sqrt(2)))
    assert calibration.log_likelihood(-19.1) == pytest.approx(-4.0)


def test_robust_ladder_keeps_skew_and_tails():
    """Two parameters, so that quadrature gives the marginal."""
    y = np.r_[30 + np.linspace(-0.1, 0.1, 6), 10.75 + np.array([-0.1, 0, 0.05, 0.1, 0.4, 0.5])]
    design = np.repeat([[1.0, 0], [1, 1]], 6, axis=0)
    ladder = fl.Ladder.from_matrices(
        np.r_[y, 9.3],
        np.block([[design, np.zeros((12, 1))], [0, 0, 1]]),
        np.full(13, 0.01),
        ["mu_a", "M_B", "5logH0"],
    )
    calibration = Calibration(fl.Model(ladder, robust=True), hubble_flow=False)
    magnitudes = calibration.mean + calibration.sd * np.arange(-8, 9)
    moduli = np.linspace(28, 32, 2001)[:, None, None]
    residuals = y - moduli - magnitudes[:, None] * design[:, 1]
    expected = special.logsumexp(compute_hp_log_density(residuals / 0.1).sum(axis=-1), axis=0)
    values = np.array([calibration.log_likelihood(magnitude) for magnitude in magnitudes])
    np.testing.assert_allclose(values - values[8], expected - expected[8], atol=0.1)
    assert expected[0] - expected[8] > -(8**2) / 2 + 5  # so a normal would fail


@pytest.mark.parametrize("options", [{"robust": "cepheids"}, {"scatter": "free"}], ids=str)
def test_sampled_ladder_recovers_h0_posterior(tiny, options):
    model = fl.Model(tiny, **options)  # free scatters lie against their limits
    calibration, expected = Calibration(model), model.fit(30_000).h0
    magnitudes = calibration.mean + calibration.sd * np.linspace(-6, 6, 400)
    h0 = np.geomspace(50, 105, 200)
    distances = compute_angular_diameter_distance(calibration.redshift, h0)
    table = [[calibration.log_likelihood(m, d) for m in magnitudes] for d in distances]
    weights = special.softmax(table).sum(axis=1)
    assert weights @ h0 == pytest.approx(expected.mean, abs=0.03 * expected.sd)
    assert np.sqrt(np.cov(h0, aweights=weights, ddof=0)) == pytest.approx(expected.sd, rel=0.03)


@pytest.mark.public_data("pantheon_plus")
@pytest.mark.parametrize("cosmology", [(0.15, -1.0), (0.5, -1.0), (0.3, -1.4), (0.3, -0.6)])
def test_single_redshift_approximates_r22_flow(r22, cosmology):
    """Compare with a refit in which each supernova has its own distance in that cosmology."""
    path = Path(os.environ["FASTLADDER_DATA"], "pantheon_plus", "Pantheon+SH0ES.dat")
    table = pd.read_csv(path, sep=r"\s+", dtype={"CID": str, "IDSURVEY": str})
    flow = r22.design.toarray()[:, -1] != 0
    z = table.set_index(table["CID"] + "_" + table["IDSURVEY"])["zHD"][r22.rows["name"][flow]]
    calibration, y = Calibration(fl.Model(r22)), r22.y.copy()
    theory, assumed = (
        compute_angular_diameter_distance(z.to_numpy(), 1, *c) for c in (cosmology, ())
    )
    y[flow] -= 5 * np.log10(theory / assumed)
    expected = fl.Model(r22.with_data(y)).fit().h0.q50
    h0_ratio = calibration.apparent_h0(
        compute_angular_diameter_distance(calibration.redshift, 1, *cosmology)
    )
    assert fl.Model(r22).fit().h0.q50 / h0_ratio == pytest.approx(expected, abs=0.03)


def test_r11_is_rejected_under_any_name(r11, tmp_path):
    for ladder in (r11, fl.load(fl.export_ladder(r11, tmp_path / "mine"))):
        with pytest.raises(fl.InputError, match="V band"):
            Calibration(fl.Model(ladder), hubble_flow=False)


def test_source_name_does_not_affect_calibration(tiny):
    renamed = replace(tiny, source=replace(tiny.source, name="r11"))
    assert Calibration(fl.Model(renamed)).mean == Calibration(fl.Model(tiny)).mean


def test_other_model_family_is_rejected():
    with pytest.raises(fl.InputError, match="Only a ladder's model"):
        Calibration(fl.type2.Model(fl.type2.simulate(20, 5)))


@pytest.mark.parametrize("reloaded", [False, True])
def test_calibration_uses_ladder_reduction_and_redshifts(tiny, tmp_path, reloaded):
    """Whatever q0 and j0 reduced the flow, the true cosmology must fit it best."""
    z = np.linspace(0.08, 0.14, 30)
    errors = np.linspace(0.02, 0.2, 30)
    magnitude = fl.Model(tiny).fit().estimate("M_B").mean
    moduli = 25 + 5 * np.log10((1 + z) ** 2 * compute_angular_diameter_distance(z, 70.0))
    table = pd.DataFrame({"redshift": z, "magnitude": magnitude + moduli, "error": errors})
    ladder = tiny.with_hubble_flow(fl.HubbleFlow(table, q0=0.2, j0=-3, velocity_error=0))
    if reloaded:
        ladder = fl.load(fl.export_ladder(ladder, tmp_path / "ladder"))
    calibration = Calibration(fl.Model(ladder))
    assert calibration.redshift == pytest.approx(np.average(z, weights=errors**-2))
    h0 = np.linspace(65, 75, 1001)
    best = h0[np.argmax([compute_log_likelihood(calibration, magnitude, value) for value in h0])]
    assert best == pytest.approx(70.0, abs=0.02)
    assert fl.Model(ladder).fit().h0.q50 < 68.5  # so the ladder's own H0 would not do


@pytest.mark.parametrize(
    "options", [{"h0_prior": "linear"}, {"priors": {"H0": fl.Range(60, 80)}}], ids=str
)
def test_h0_prior_is_rejected(tiny, options):
    with pytest.raises(fl.InputError, match="belong to the cosmological fit"):
        Calibration(fl.Model(tiny, **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": None}, "Set 'data'"),
        ({"robsut": True}, "Did you mean 'robust'"),
        ({"hubble_flow": "maybe"}, "hubble_flow must be True or False"),
        ({"clip": "T"}, "clip must be a number"),
        ({"redshift": 2}, "redshift must be"),
        ({"redshift": "near"}, "redshift must be"),
    ],
)
def test_invalid_setting_is_named(options, message):
    with pytest.raises(fl.InputError, match=message):
        Calibration.from_options({"data": "example", **options})


def test_settings_apply_cuts_and_model_options(example):
    settings = {"data": "example", "anchors": ["lmc"], "selection": "shared", "robust": None}
    expected = fl.Model(example.select(anchors=["lmc"]), selection="shared").fit().estimate("M_B")
    assert Calibration.from_options(settings).mean == pytest.approx(expected.mean, abs=1e-12)


def test_boolean_text_is_parsed(example):
    settings = {"data": "example", "hubble_flow": "no", "robust": "F", "selection": "none"}
    calibration = Calibration.from_options(settings)
    assert calibration.hubble_flow is False
    assert calibration.mean == Calibration(fl.Model(example), hubble_flow=False).mean
