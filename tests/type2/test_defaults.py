"""The defaults for a table that is not Sccala's: depths, covariances, scatters and errors."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fastladder as fl
from fastladder.type2 import Model, Sample
from reference import type2 as reference
from type2.points import (
    assert_gradient,
    compute_row_log_likelihoods,
    make_theta,
    to_reference_parameters,
)

WIDE_SURVEY = fl.type2.Survey(velocity=(7100, 1300, 250), colour=(0.5, 0.13, 0.04))


@pytest.fixture
def native_table(table):
    methods = [""] * 18 + ["Cepheid"] * 7 + ["TRGB"] * 5
    return table.drop(columns="sccala_conventions").assign(method=methods)


def format_assumptions(model):
    return "\n".join(model.describe()["assumptions"])


def test_selection_requires_depth(native_table):
    sample = Sample.from_table(native_table)
    model = Model(sample)
    assert model.names == Model(sample, selection=False).names
    assert "Selection: not modelled" in format_assumptions(model)
    assert "about a depth of 19" in format_assumptions(Model(sample, depth=19))
    assert Model(sample, priors={"depth": fl.Normal(20, 0.1)}).form.limits[0].depth == 20
    for options in ({"selection": True}, {"roll_off": 0.3}):
        with pytest.raises(fl.InputError, match="needs the survey's depth"):
            Model(sample, **options)


def test_options_reproduce_sccala_defaults(native_table, sample):
    explicit = Model(Sample.from_table(native_table, correlation=1), depth=18.5, scatter="separate")
    assert explicit.log_posterior(make_theta(explicit)) == Model(sample).log_posterior(
        make_theta(explicit)
    )


def test_limits_are_per_survey_and_field(native_table):
    depths = [18.0, 18.4] * 3 + [22.0] * 6 + [np.nan] * 18
    model = Model(
        Sample.from_table(native_table.assign(depth=depths, survey=["ZTF"] * 6 + [""] * 24))
    )
    assert model.names[-4:] == ("depth_ZTF", "depth_22", "roll_off_ZTF", "roll_off_22")
    assert "not modelled for 6 supernovae" in format_assumptions(model)
    point = make_theta(model, depth_ZTF=18.3, depth_22=19.0, roll_off_ZTF=0.4, roll_off_22=0.7)
    limits = {0: (18.1, 0.4), 1: (18.5, 0.4), 6: (19.0, 0.7), 14: ()}
    expected = []
    for k, limit in limits.items():
        row = model.sample.table.iloc[k]
        parameters = to_reference_parameters(model, point, row) | dict(
            zip(("depth", "roll_off"), limit, strict=False)
        )
        expected.append(
            reference.compute_hierarchical_log_likelihood(row, parameters, model.pivots)
        )
    assert compute_row_log_likelihoods(model, point)[list(limits)] == pytest.approx(
        expected, abs=1e-5
    )
    assert_gradient(model, point)


def test_separate_survey_limits_give_unbiased_h0():
    shallow, deep = (
        fl.type2.simulate(3000, count, survey=fl.type2.Survey(depth=depth), index=depth).table
        for depth, count in ((18, 0), (22, 3000))
    )
    sample = Sample.from_table(pd.concat([shallow, deep], ignore_index=True))
    models = Model(sample), Model(sample, depth=20)
    separate_h0, averaged_h0 = (model.reported(model.laplace.point)["H0"] for model in models)
    assert abs(separate_h0 - 70) < 0.6 < averaged_h0 - separate_h0


def test_too_bright_depth_gives_warning(sample, fiducial):
    fit = Model(sample, depth=16.5).fit(2000)
    assert any("too faint for a depth of 16.5" in note for note in fit.notes())
    assert fit.medians["depth"] > 16.5  # pulled towards the data
    assert not fiducial.provenance["cautions"]


def test_sharp_limit_is_not_reported_as_shaped_by_bounds():
    fit = Model(fl.type2.simulate(40, 0, survey=WIDE_SURVEY)).fit(4000)
    assert fit.draws["roll_off"].min() < 0.11
    assert "roll_off" not in fit.shaped_by_bounds


def test_default_covariance_gives_unbiased_beta():
    survey = fl.type2.Survey(beta=1, magnitude_error=0, colour=(0.5, 0.1, 0), depth=30, scatter=0.1)
    table = fl.type2.simulate(3000, 10, survey=survey).table
    v_noise, i_noise = 0.08 * np.random.default_rng(0).standard_normal((2, len(table)))
    table = table.drop(columns=["magnitude_colour_covariance", "depth", "roll_off"]).assign(
        magnitude=table["magnitude"] + i_noise,
        magnitude_error=0.08,
        colour=table["colour"] + v_noise - i_noise,
        colour_error=0.08 * 2**0.5,
    )
    sample = Sample.from_table(table)
    np.testing.assert_allclose(sample["magnitude_colour_covariance"], -(0.08**2))
    models = Model(sample), Model(Sample.from_table(table, correlation=1))
    default_beta, sccala_beta = (model.reported(model.laplace.point)["beta"] for model in models)
    assert default_beta == pytest.approx(1, abs=0.15)
    assert sccala_beta < 0.5
    shared = Sample.from_table(table.assign(colour_error=0.02))  # the bands' errors mostly cancel
    np.testing.assert_allclose(shared["magnitude_colour_covariance"], -(0.02**2) / 2)


def test_only_large_groups_get_separate_scatter(native_table):
    model = Model(Sample.from_table(native_table.assign(group=["many"] * 28 + ["few"] * 2)))
    assert model.names[5:8] == ("log10_scatter", "log10_scatter_many", "velocity_mean")
    assert "2 of 12 calibrators share" in format_assumptions(model)
    assert "log10_scatter_few" in fl.type2.standard_variants(model)["separate scatters"].names


def test_interval_has_nominal_coverage_with_one_calibrator():
    default = fl.type2.coverage_test([1], 30, survey=WIDE_SURVEY).loc[1]
    separate = fl.type2.coverage_test([1], 6, survey=WIDE_SURVEY, scatter="separate").loc[1]
    assert default["error"] < 0.02
    assert default["coverage"] == pytest.approx(0.683, abs=0.05)
    assert separate["coverage"] < 0.6


def test_common_error_shifts_moduli_of_its_method(native_table):
    model = Model(Sample.from_table(native_table), common_error={"TRGB": 0.04})
    assert model.names[-1] == "modulus_bias_trgb"
    assert "0.04 mag for trgb, none for the other 7" in format_assumptions(model)
    native_table.loc[25:, "mu"] -= 0.03
    shifted = Model(Sample.from_table(native_table))
    assert "none given" in format_assumptions(shifted)
    point = make_theta(model, modulus_bias_trgb=0.03)
    expected = shifted.log_posterior(make_theta(shifted)) + stats.norm.logpdf(0.03, 0, 0.04)
    assert model.log_posterior(point) == pytest.approx(expected)
    assert_gradient(model, point)
    assert "modulus_bias_trgb" not in fl.standard_variants(model)["cepheid calibrators"].names


def test_common_errors_match_generalised_least_squares(native_table):
    names = {"m": "standardised_magnitude", "m_err": "magnitude_error", "z": "redshift"}
    table = native_table.rename(columns=names | {"mu": "modulus", "mu_err": "modulus_error"})
    table = table.assign(common_error=[None] * 18 + [0.03] * 7 + [0.2] * 5).drop(range(20, 28))
    model = Model(Sample.from_table(table))
    calibrators = table[18:]
    covariance = np.diag(calibrators["magnitude_error"] ** 2 + calibrators["modulus_error"] ** 2)
    covariance += np.kron(np.diag([0.03, 0.2]) ** 2, np.ones((2, 2)))
    weights = np.linalg.solve(covariance, np.ones(4))
    mean = (
        weights @ (calibrators["standardised_magnitude"] - calibrators["modulus"]) / weights.sum()
    )
    assert model.fit().estimate("M")[:2] == pytest.approx((mean, weights.sum() ** -0.5))

    result = fl.type2.bootstrap(model)
    assert result.h0[(result.counts == 1).all(axis=1)] == pytest.approx([result.fit.h0.q50])
    method_weights = weights.reshape(2, 2).sum(axis=1) / weights.sum()
    common = np.linalg.norm(method_weights * [0.03, 0.2]) * np.log(10) / 5 * result.estimate().mean
    assert result.errors()["common"] == pytest.approx(common, rel=0.05)

    table.loc[29, "common_error"] = 0.1
    with pytest.raises(fl.InputError, match=r"row 29, column 'common_error'.*of its method"):
        Sample.from_table(table)


def test_compare_with_matches_scipy_on_external_sample(fiducial, tmp_path):
    generator = np.random.default_rng(0)
    external = pd.DataFrame({"Absolute magnitude": generator.normal(-16.5, 0.8, 40)})
    external["velocity"] = np.r_[generator.normal(7000, 900, 30), np.full(10, np.nan)]
    result = fl.type2.compare_with(fl.load_fit(fiducial.save(tmp_path / "fit")), external)
    expected = stats.ks_2samp(fiducial.model.sample["velocity"][18:], external["velocity"][:30])
    assert tuple(result.loc[("calibrators", "velocity"), ["D", "p_value"]]) == expected[:2]
    assert result.loc[("hubble_flow", "luminosity"), "p_value"] < 0.01
    with pytest.raises(fl.InputError, match=r"row 0, column 'velocity'.*is outside"):
        fl.type2.compare_with(fiducial, 1000 * external[["velocity"]])
    with pytest.raises(fl.InputError, match="needs one of the columns"):
        fl.type2.compare_with(fiducial, {"mass": [1.0]})


def test_plots_accept_saved_fit(fiducial, tmp_path):
    saved = fl.load_fit(fiducial.save(tmp_path / "fit"))
    assert saved.notes() == fiducial.notes()
    labels = [panel.get_xlabel() for panel in fl.plots.corner(saved).axes[-7:]]
    assert labels[:5] == ["$H_0$", "$M$", r"$\alpha$", r"$\beta$", r"$\gamma$"]
    assert all("sigma" in label for label in labels[5:])
    (axes,) = fl.plots.type2.calibrators(saved).axes
    assert [tick.get_text() for tick in axes.get_yticklabels()] == [
        f"row {k}" for k in range(18, 30)
    ]
    figure = fl.plots.type2.distributions(saved, {"ae": [0.2, 0.3]})
    assert [len(panel.lines) for panel in figure.axes[4:]] == [2, 2, 3, 2]
