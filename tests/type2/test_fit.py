"""Posteriors against Stan's, the recovery of simulations, variants and comparisons."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fastladder as fl
from fastladder.type2 import Model, Sample

STAN = {  # Sccala's model, with all its latents, in CmdStan: the median and its tolerance
    "H0": (72.26, 0.2),
    "M": (-17.358, 0.006),
    "alpha": (3.00, 0.03),
    "beta": (0.59, 0.02),
    "gamma": (-1.43, 0.025),
    "log10_scatter": (-1.14, 0.04),
    "log10_scatter_calibrators": (-0.75, 0.03),
    "velocity_mean": (0.714, 0.003),
    "colour_mean": (0.493, 0.003),
    "ae_mean": (0.333, 0.003),
    "velocity_width": (0.127, 0.003),
    "colour_width": (0.138, 0.003),
    "ae_width": (0.131, 0.003),
    "depth": (18.53, 0.05),
    "roll_off": (0.665, 0.02),
}


@pytest.fixture(scope="module")
def nuts_fit(sample):
    return Model(sample).fit(40_000, sampler="nuts")


@pytest.mark.parametrize(
    ("fixture_name", "method"), [("fiducial", "importance resampling"), ("nuts_fit", "NUTS")]
)
def test_posterior_matches_stan(request, fixture_name, method):
    fit = request.getfixturevalue(fixture_name)
    assert (fit.statistics()["method"], fit.divergences) == (method, 0)
    for name, (median, tolerance) in STAN.items():
        assert fit.estimate(name).q50 == pytest.approx(median, abs=tolerance), name
    assert (fit.h0.q16, fit.h0.q84) == pytest.approx((69.90, 74.85), abs=0.25)


def test_samplers_agree_in_tails(fiducial, nuts_fit):
    for probability in (0.01, 0.99):
        below = (fiducial.draws < nuts_fit.draws.quantile(probability)).mean()
        np.testing.assert_allclose(below, probability, atol=0.005)


def test_h0_without_selection_matches_reference(sample):
    assert Model(sample, selection=False).fit().h0[2:] == pytest.approx((70.3, 72.6, 75.1), abs=0.2)


def test_draws_depend_only_on_seed(sample):
    one, three, other = (
        Model(sample).fit(2000, *seed_and_threads).draws
        for seed_and_threads in ((5, 1), (5, 3), (6, 1))
    )
    pd.testing.assert_frame_equal(one, three, check_exact=True)
    assert not one.equals(other)


def test_min_ess_is_reached(sample):
    assert Model(sample).fit(100, min_ess=8000).summary().loc["H0", "ess"] >= 8000


def test_fit_uses_nuts_for_many_parameters():
    table = fl.type2.simulate(40, 35).table
    pairs = pd.concat([table[:40], table[40:], table[40:]], ignore_index=True)
    pairs["host"] = pairs["name"].where(pairs["calibrator"], "")
    fit = Model(Sample.from_table(pairs), hierarchical=False).fit(2000)
    assert (fit.model.ndim, fit.statistics()["method"]) == (42, "NUTS")
    assert abs(fit.h0.mean - 70) < 3 * fit.h0.sd


def test_fit_uses_nuts_for_narrow_population():
    sample = fl.type2.simulate(10, 5, survey=fl.type2.Survey(colour=(0.5, 0.02, 0.05)))
    fit = Model(sample, terms="colour", selection=False).fit(2000)
    assert fit.statistics()["method"] == "NUTS"
    assert "beta" in fit.shaped_by_bounds


def test_velocity_prior_excludes_spurious_mode():
    survey = fl.type2.Survey(
        scatter=0.5, velocity=(7100, 1500, 250), colour=(0.5, 0.15, 0.04), depth=19.5
    )
    model = Model(fl.type2.simulate(18, 0, survey=survey, seed=720))
    spurious_mode = [
        -1.31,
        -18.2,
        -2.4,
        0.5,
        -0.03,
        2.44,
        0.42,
        0.33,
        0.68,
        0.14,
        0.17,
        19.76,
        0.36,
    ]
    unlimited = model.variant(priors={"velocity_mean": fl.Range(0, 100)})
    assert (
        unlimited.log_posterior(spurious_mode) > unlimited.log_posterior(model.laplace.point) + 10
    )
    assert model.log_posterior(spurious_mode) == -np.inf
    assert model.fit(sampler="nuts").medians["velocity_mean"] == pytest.approx(0.7, abs=0.03)


def test_outlier_mixture_is_robust(table, fiducial):
    table.loc[3, "m"] -= 3
    gaussian, mixed = (
        Model(Sample.from_table(table), outliers=outliers).fit() for outliers in (False, True)
    )
    assert gaussian.h0.sd > 1.5 * fiducial.h0.sd
    assert mixed.h0.q50 == pytest.approx(fiducial.h0.q50, abs=1)
    assert mixed.h0.q84 - mixed.h0.q16 < 1.3 * (fiducial.h0.q84 - fiducial.h0.q16)


def test_user_priors_are_applied(sample):
    priors = {"H0": fl.Range(73, 80), "beta": fl.Normal(0, 0.01), "depth": fl.Normal(20, 0.1)}
    fit = Model(sample, priors=priors).fit(2000)
    assert fit.draws["H0"].between(73, 80).all()
    assert (fit.medians["beta"], fit.medians["depth"]) == pytest.approx((0, 20), abs=0.02)


def test_residuals_match_definition(fiducial):
    medians, table, pivots = fiducial.medians, fiducial.model.sample.table, fiducial.model.pivots
    standardised = table["magnitude"] + medians["alpha"] * np.log10(
        table["velocity"] / pivots["velocity"]
    )
    standardised -= medians["beta"] * (table["colour"] - 0.49) + medians["gamma"] * (
        table["ae"] - pivots["ae"]
    )
    np.testing.assert_allclose(fiducial.residuals()["standardised_magnitude"], standardised)
    calibrator_residuals = (standardised - table["modulus"] - medians["M"])[18:]
    np.testing.assert_allclose(fiducial.residuals()["residual"][18:], calibrator_residuals)
    quality = fiducial.quality()
    assert quality["calibrators"]["residual_sd"] == pytest.approx(calibrator_residuals.std())
    assert fiducial.mse == pytest.approx(
        0.6 * quality["hubble_flow"]["mse"] + 0.4 * (calibrator_residuals**2).mean()
    )


def test_chi2_matches_residuals(fiducial):
    rows = fiducial.residuals()
    pulls = rows["residual"] / np.hypot(rows["error"], rows["scatter"])
    assert fiducial.chi2 == fiducial.statistics()["chi2"] == pytest.approx(pulls @ pulls)
    rows["residual"] = 0.0
    assert fiducial.mse > 0


def test_ladder_features_raise_input_error(fiducial):
    with pytest.raises(fl.InputError, match="no posterior-predictive mocks"):
        fiducial.simulate(10)
    with pytest.raises(fl.InputError, match="no exact evidence"):
        _ = fiducial.model.log_evidence
    with pytest.raises(fl.InputError, match="Unknown option 'robust'"):
        fiducial.model.variant(robust=True)


def test_type2_analyses_reject_ladder_model():
    ladder = fl.Model(fl.Ladder.from_matrices([9.2, 9.3], np.ones((2, 1)), [0.01, 0.01]))
    for function, argument in [
        (fl.type2.bootstrap, ladder),
        (fl.type2.variants, ladder),
        (fl.type2.variants, {"mine": ladder}),
        (fl.type2.compare_samples, ladder.fit()),
    ]:
        with pytest.raises(fl.InputError, match="of Type II-P supernovae, not"):
            function(argument)


def test_shared_host_matches_generalised_least_squares():
    table = {
        "standardised_magnitude": [17.0, 18.1, 12.0, 12.4, 13.0],
        "magnitude_error": [0.3, 0.4, 0.1, 0.2, 0.3],
        "redshift": [0.015, 0.025, None, None, None],
        "modulus": [None, None, 29.2, 29.2, 30.0],
        "modulus_error": [None, None, 0.3, 0.3, 0.1],
        "host": ["", "", "NGC 6946", "N6946", "M74"],
    }
    fit = Model(Sample.from_table(table)).fit()
    covariance = np.array([[0.1, 0.09, 0], [0.09, 0.13, 0], [0, 0, 0.1]])
    weights = np.linalg.solve(covariance, np.ones(3))
    expected = weights @ [-17.2, -16.8, -17.0] / weights.sum(), weights.sum() ** -0.5
    assert not fit.sampled
    assert fit.estimate("M")[:2] == pytest.approx(expected)


def test_only_hierarchical_model_recovers_coefficients():
    table = fl.type2.recovery_test()
    assert table.loc["hierarchical", "pull"].abs().max() < 3.5
    diluted = table.loc["non-hierarchical"].loc["beta"]
    assert diluted["mean"] == pytest.approx(1.06, abs=3.5 * diluted["scatter"] / 24**0.5)


def test_h0_is_recovered_under_strong_selection():
    survey = fl.type2.Survey(depth=19.5)
    pull = fl.type2.recovery_test(12, 200, 50, survey=survey)["pull"]
    assert abs(pull["hierarchical", "H0"]) < 3.5 < pull["non-hierarchical", "H0"]


def test_simulations_are_reproducible_and_labelled():
    first, repeat, other = (fl.type2.simulate(20, 3, index=k) for k in (0, 0, 1))
    assert first.fingerprint == repeat.fingerprint != other.fingerprint
    assert Model(first.select(drop="simulated-1")).describe()["data"]["simulated"]
    with pytest.raises(fl.InputError, match="too few"):
        fl.type2.simulate(20, survey=fl.type2.Survey(depth=10))


def test_provenance_reproduces_simulation():
    sample = fl.type2.simulate(20, 3, survey=fl.type2.Survey(h0=60), seed=4, index=2)
    data = json.loads(json.dumps(Model(sample).describe()["data"]))
    options = data["options"] | {"survey": fl.type2.Survey(**data["options"]["survey"])}
    reproduced = fl.type2.simulate(**options, seed=data["seed"], index=data["index"])
    assert reproduced.fingerprint == data["sha256"]


def test_generic_variants_accept_cuts_and_options(sample):
    model = Model(sample, hierarchical=False, priors={"beta": fl.Normal(0, 0.1)})
    narrow = {"H0": fl.Range(72, 90)}
    changes = {"mine": {"drop": "row 3", "terms": fl.type2.CLASSICAL, "priors": narrow}}
    table = fl.variants(model, changes, draws=2000)
    priors = model.options.priors | narrow
    fit = model.variant(sample.select(drop="row 3"), terms=fl.type2.CLASSICAL, priors=priors).fit(
        2000
    )
    expected = fit.h0.q50, fit.h0.q50 - model.fit(2000).h0.q50, 29, fit.chi2, fit.mse
    assert tuple(table.loc["mine", ["q50", "shift", "rows", "chi2", "mse"]]) == expected
    standard = fl.standard_variants(model)
    assert standard["classical"].options.priors == model.options.priors
    assert standard["no colour"].options.priors == {}
    with pytest.raises(fl.InputError, match="Unknown cut or option 'max_period'"):
        fl.variants(model, {"mine": {"max_period": 60}})


def test_standard_variants_apply_cuts_and_options(table, fiducial):
    table.loc[24, "v"] = 4000
    sample = Sample.from_table(table.assign(method=[""] * 18 + ["Cepheid"] * 7 + ["TRGB"] * 5))
    models = fl.type2.standard_variants(Model(sample), without="row 3")
    counts = {
        name: (len(model.sample), int(model.sample.calibrator.sum()))
        for name, model in models.items()
    }
    assert counts["without row 3"] == (29, 12)
    assert counts["trgb calibrators"] == (23, 5)
    assert counts["no slow calibrators"] == (29, 11)
    assert models["common velocity range"].sample["velocity"].min() == 4360
    assert models["common ae range"].sample["ae"].max() == 0.46
    result = fl.type2.variants(fiducial.model, draws=2000)
    assert result.loc["fiducial", "H0"] == pytest.approx(fiducial.h0.q50, abs=0.25)
    assert result.loc["classical", "mse"] > 2 * result.loc["fiducial", "mse"]
    assert np.isnan(result.loc["no colour", "beta"])


def test_ks_tests_match_scipy(fiducial):
    result, sample = fl.type2.compare_samples(fiducial, draws=200), fiducial.model.sample
    for name in ("velocity", "colour", "ae", "luminosity"):
        values = fiducial.residuals()["raw"].to_numpy() if name == "luminosity" else sample[name]
        expected = stats.ks_2samp(values[:18], values[18:], method="exact")
        assert tuple(result.loc[name, ["D", "p_value"]]) == pytest.approx(expected[:2])


def test_large_errors_raise_perturbed_p_value(table):
    table.loc[18:, "c"] += 0.2
    fit = Model(Sample.from_table(table.assign(c_err=0.5)), hierarchical=False).fit(2000)
    colour = fl.type2.compare_samples(fit, draws=200).loc["colour"]
    assert colour["p_value"] < 0.01 < 0.1 < colour["perturbed_p_value"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outlier": True}, "Did you mean 'outliers'"),
        ({"terms": ["color"]}, "Did you mean 'colour'"),
        ({"hierarchical": False, "selection": True}, "needs a hierarchical fit"),
        ({"pivots": {"velocity": 0.72}}, r"pivots\['velocity'\] must be"),
        ({"depth": 14.0, "roll_off": 0.2}, "depth cannot be near 14"),
        ({"common_error": -0.1}, "common_error must be a number >= 0 and <= 1"),
        ({"common_error": {"trgb": 0.1}}, "Unknown calibrators' method 'trgb'"),
        ({"priors": {"alfa": fl.Range(0, 1)}}, "Did you mean 'alpha'"),
        ({"priors": {"ae_width": fl.Range(-1, 1)}}, "must lie within"),
    ],
)
def test_invalid_options_raise_input_error(sample, options, message):
    with pytest.raises(fl.InputError, match=message):
        Model(sample, **options)
