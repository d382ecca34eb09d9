"""Null tests of any nested pair, against models that are built for each mock."""

import json
import pickle

import cloudpickle
import numpy as np
import pytest
from scipy import optimize, stats

import fastladder as fl
from fastladder.ladder.model.mode_finder import ModeFinder
from reference import ladder as reference

STEP_PRIORS = {"height": fl.Normal(0, 0.2), "location": fl.Range(10, 60)}


def compute_soft_step(p, row):
    return p[0] / (1 + np.exp((p[1] - row[0]) / 2.0))


def compute_planck_log_likelihood(p, data):
    return -0.5 * ((10 ** (p[0] / 5) - data[0]) / data[1]) ** 2


def add_step(model):
    shift = fl.Shift(
        compute_soft_step, [*STEP_PRIORS], lambda rows: rows["kind"] == "cepheid", "period"
    )
    return model.variant(terms=[shift], priors=STEP_PRIORS)


def add_planck(model):
    return model.variant(
        terms=[fl.Term(compute_planck_log_likelihood, ["5logH0"], data=[67.4, 0.5])]
    )


def compute_h0_and_objective(model, y):
    model = model.with_data(y)
    point = model.laplace.point
    log_h0 = model.likelihood.coefficients(point)[model.ladder.names.index("5logH0")]
    return 10 ** (log_h0 / 5), 2 * model.log_likelihood(point) - model.prior.compute_chi2(point)


PAIRS = {
    "selection": lambda base: (base.variant(selection="host"), base.variant(selection="shared")),
    "fixed": lambda base: (base, base.variant(fixed={"Z_W": 0.0, "H0": 70.0})),
    "prior": lambda base: (
        base.variant(period_break=20, priors={"db_W_short": fl.Normal(0.05, 0.1)}),
        base,
    ),
    "term": lambda base: (base, add_planck(base)),
}


@pytest.mark.parametrize("robust", [False, True])
@pytest.mark.parametrize("case", PAIRS)
def test_null_test_matches_direct_fits(small, case, robust):
    model, against = PAIRS[case](fl.Model(small, robust=robust))
    test = fl.null_test(model, 40, seed=3, against=against)
    data = [small.y, *test.baseline.simulate(2, seed=3, start=38, noise=test.noise)]
    expected = [
        np.subtract(compute_h0_and_objective(model, y), compute_h0_and_objective(against, y))
        for y in data
    ]
    actual = [[test.observed, *test.delta_h0[38:]], [test.observed_chi2, *test.delta_chi2[38:]]]
    np.testing.assert_allclose(np.transpose(actual), expected, atol=1e-3 if robust else 1e-4)


def test_gaussian_delta_chi2_follows_chi_square(small):
    model = fl.Model(small, selection="host")
    test = fl.null_test(model, 20_000)
    distribution = stats.chi2(len(model.selection_names))
    assert stats.kstest(test.delta_chi2, distribution.cdf).pvalue > 1e-3
    assert test.chi2_p_value == pytest.approx(distribution.sf(test.observed_chi2), abs=0.003)


def test_volume_prior_adds_no_constant_to_delta_chi2(small):
    model = fl.Model(small, selection="shared", distance_prior="volume")
    s = model.fit().estimate("s")
    assert fl.null_test(model, 10).observed_chi2 == pytest.approx((s.mean / s.sd) ** 2)


def test_free_scatter_delta_chi2_matches_reference(small):
    base = fl.Model(small)
    model = base.variant(scatter="free")
    test = fl.null_test(model, 2, against=base)

    def compute_objective(
        variant, y
    ):  # with the shared factors integrated out, at the fitted scatters
        variant = variant.with_data(y)
        scatter_variances = variant.likelihood.system.compute_scatter_variances(
            variant.laplace.point
        )
        covariance = small.covariance.matrix() + np.diag(scatter_variances)
        variances = model.likelihood.noise.conditional.variances + scatter_variances
        return (
            -reference.solve_least_squares(y, small.design.toarray(), covariance)[2]
            - np.log(variances).sum()
        )

    delta_chi2 = [test.observed_chi2, *test.delta_chi2]
    for y, value in zip([small.y, *test.baseline.simulate(2)], delta_chi2, strict=True):
        assert value == pytest.approx(
            compute_objective(model, y) - compute_objective(base, y), abs=1e-3
        )


def test_step_location_is_searched_over_its_prior(small):
    base = fl.Model(small)
    test = fl.null_test(add_step(base), 8, against=base)
    whitening = np.linalg.inv(np.linalg.cholesky(small.covariance.matrix()))
    basis = np.linalg.qr(whitening @ small.design.toarray())[0]
    periods = small.rows["period"].to_numpy()[:, None]
    columns = whitening @ np.nan_to_num(
        compute_soft_step([1.0, np.linspace(10, 60, 2001)], [periods])
    )
    columns -= basis @ (basis.T @ columns)
    data = np.vstack([small.y, test.baseline.simulate(8)])
    delta_chi2 = (data @ whitening.T @ columns) ** 2 / ((columns**2).sum(axis=0) + 0.2**-2)
    np.testing.assert_allclose(
        [test.observed_chi2, *test.delta_chi2], delta_chi2.max(axis=1), atol=1e-3
    )


def test_shift_enters_mocks_and_refits(small):
    model = add_step(fl.Model(small, fixed={"Z_W": -0.1}))
    mocks = fl.Mocks(model, truth={"height": 0.5, "location": 30.0})
    data, truths = mocks.draw_with_truth(2000)
    truth = dict(zip(mocks.names, truths[0], strict=True))
    assert (truth["Z_W"], truth["M_W"]) == (-0.1, model.laplace.point[model.names.index("M_W")])
    mean = small.design @ [truth[name] for name in small.names]
    mean += np.nan_to_num(compute_soft_step([0.5, 30.0], [small.rows["period"].to_numpy()]))
    errors = np.sqrt(small.covariance.variances / len(data))
    assert np.abs((data.mean(axis=0) - mean) / errors).max() < 4.5

    finder = pickle.loads(cloudpickle.dumps(ModeFinder(model)))
    mode, direct = finder.find_modes(data[:1])[0], model.with_data(data[0])
    refined = optimize.minimize(
        lambda theta: -direct.log_posterior(theta), mode, bounds=direct.bounds
    )
    assert -refined.fun < direct.log_posterior(mode) + 1e-6


def test_complete_truth_implies_no_selection(small):
    model = fl.Model(small, selection="shared")
    mocks = fl.Mocks(model, truth={name: small.truth[name] for name in small.names})
    assert mocks.draw_with_truth(1)[1][0, -1] == 0
    assert fl.Mocks(model, truth={"H0": 70}).draw_with_truth(1)[1][0, -1] == model.laplace.point[-1]
    with pytest.raises(fl.InputError, match="fixes Z_W"):
        fl.Mocks(model.variant(fixed={"Z_W": 0}), truth={"Z_W": 1})


def test_hierarchical_null_test_matches_posterior(small):
    model = fl.Model(small, selection="hierarchical")
    test = fl.null_test(model, 1)
    taus = np.linspace(0, 1.5, 151)
    columns = model.likelihood.selection_design.toarray()
    design = np.c_[small.design.toarray(), columns.sum(axis=1)]
    covariance = small.covariance.matrix()
    shared = reference.solve_least_squares(small.y, design, covariance)
    flat = reference.solve_least_squares(small.y, design[:, :-1], covariance)
    # The ladder's parameters are integrated out too, and the population's mean is at its best.
    delta_chi2 = []
    for tau in taus[:60]:
        total_covariance = covariance + tau**2 * columns @ columns.T
        _, parameter_covariance, chi2 = reference.solve_least_squares(
            small.y, design, total_covariance
        )
        log_volume = (
            np.linalg.slogdet(total_covariance)[1]
            + np.linalg.slogdet(np.linalg.inv(parameter_covariance)[:-1, :-1])[1]
        )
        delta_chi2.append(-chi2 - log_volume)
    assert test.observed_chi2 == pytest.approx(
        max(delta_chi2) - delta_chi2[0] + flat[2] - shared[2]
    )
    for y, shift in (small.y, test.observed), (test.baseline.simulate(1)[0], test.delta_h0[0]):
        means = [
            variant.with_data(y).fit().estimate("5logH0").mean
            for variant in (model, test.baseline.model)
        ]
        assert shift == pytest.approx(np.subtract(*10 ** (np.array(means) / 5)), abs=1e-3)


def test_robust_hierarchical_shift_approximates_posterior(small):
    model = fl.Model(small, robust=True, selection="hierarchical")
    test = fl.null_test(model, 100)
    assert test.failures == 0 and test.delta_chi2.min() > -1e-6
    assert test.observed == pytest.approx(model.fit().h0.q50 - test.baseline.h0.q50, abs=0.4)


def test_clipped_null_test_matches_direct_fits(small):
    model = fl.Model(small, selection="host", clip=2.5)
    test = fl.null_test(model, 3)
    data = np.vstack([small.y, test.baseline.simulate(3, noise=test.noise)])
    shifts = [test.observed, *test.delta_h0]
    for y, shift in zip(data[::3], shifts[::3], strict=True):
        direct = model.variant(small.with_data(y))
        assert len(direct.ladder.y) < len(y)
        assert shift == pytest.approx(
            direct.fit().h0.q50 - direct.variant(selection=None).fit().h0.q50
        )


def test_nested_models_share_one_split(small):
    model = fl.Model(
        reference.replace_covariance(small, reference.perturb_covariance(small, 0.02)), robust=True
    )
    test = fl.null_test(model.variant(selection="host"), 50, against=model)
    assert test.delta_chi2.min() > 0 and test.delta_chi2.mean() < 7


@pytest.mark.parametrize(
    ("options", "null_options", "message"),
    [
        ({}, {"selection": "shared"}, "cannot represent the parameter 's'"),
        ({"selection": "host"}, {"period_break": 20}, "parameter 'db_W_short'"),
        ({"selection": "shared", "fixed": {"Z_W": 2.0}}, {"fixed": {"Z_W": 0.0}}, "best fit"),
        ({"selection": "shared", "priors": {"s": fl.Range(1, 2)}}, {}, "within its priors"),
        ({"selection": "shared", "robust": True}, {}, "robust"),
        ({"selection": "shared", "scatter": 0.1}, {}, "scatter"),
        ({"selection": "shared", "distance_prior": "volume"}, {}, "distance_prior"),
        ({"selection": "shared", "clip": 3}, {}, "same rows"),
        ({"selection": "shared", "student": 4}, {"robust": True}, "noise distributions differ"),
        ({}, {}, "adds no"),
    ],
)
def test_non_nested_pair_raises(small, options, null_options, message):
    with pytest.raises(fl.InputError, match=message):
        fl.null_test(fl.Model(small, **options), 10, against=fl.Model(small, **null_options))


def test_different_rows_raise(small):
    model = fl.Model(small, selection="shared")
    for other in small.select(max_period=40), small.with_data(small.y + 0.01):
        with pytest.raises(fl.InputError, match="same rows"):
            fl.null_test(model, 10, against=fl.Model(other))


def test_recovery_reports_power_for_any_parameter(small):
    model = fl.Model(small)
    error = model.fit().estimate("Z_W").sd
    source = fl.Mocks(model, truth={"Z_W": 2.5 * error})
    power = fl.recovery_test(model, source, 4000, parameter="Z_W").power
    assert power == pytest.approx(stats.norm.sf(1.96 - 2.5), abs=0.03)
    size = fl.recovery_test(model, source, 4000, parameter={"Z_W": 2.5 * error}).power
    assert size == pytest.approx(0.05, abs=0.015)
    stepped = add_step(model)
    strong = fl.Mocks(stepped, truth={"height": 0.6, "location": 30.0})
    assert fl.recovery_test(stepped, strong, 2, parameter="height").power == 1


def test_null_command_accepts_against(cli, small, tmp_path):
    fl.export_ladder(small, tmp_path)
    arguments = "null", tmp_path / "ladder.toml", "--against", "fixed=Z_W=0", "--mocks", 2000
    record = json.loads(cli(*arguments, "--json").stdout)
    slope = fl.Model(small).fit().estimate("Z_W")
    assert record["observed_chi2"] == pytest.approx((slope.mean / slope.sd) ** 2, rel=1e-4)


@pytest.mark.public_data("h0dn")
@pytest.mark.parametrize("variant", ["V13", "V99"])
def test_network_checks_classify_rows_by_route(variant):
    checks = fl.predictive_checks(fl.Model(fl.load("h0dn", variant=variant)), replicas=50)
    part = checks.replications["none"]
    assert checks.null is None and "sbf flow" in part.means.index
    assert list(fl.plots.check_figures(checks)) == ["magnitudes", "chi2"]


def test_normalised_weights_support_fixed_values(small):
    free = fl.Model(small, robust=True).fit(1000)
    constrained = free.model.variant(fixed={"Z_W": free.mode["Z_W"]}).fit(1000)
    weights = [fl.normalised_weights(fit, 2)["weight"] for fit in (free, constrained)]
    np.testing.assert_allclose(*weights, rtol=1e-4)
