"""Every analysis, on random combinations of options, against models that are built directly.

Each seed gives ``CASES_PER_SEED`` cases that together use every entry of ``CHOICES``. For a wider
search, set ``FASTLADDER_TEST_SEEDS`` to other seeds, such as "3 4 5".
"""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pytest
from scipy import stats

import fastladder as fl
from reference.ladder import replace_covariance

SEEDS = [int(seed) for seed in os.environ.get("FASTLADDER_TEST_SEEDS", "2").split()]
CASES_PER_SEED = 8
DRAW_COUNT = 2000
# Tolerances, in posterior standard deviations.
MODE_TOLERANCE = 3e-3
SAMPLED_TOLERANCE = 0.25


def compute_log_h0_term(p, data):
    return -0.5 * ((10 ** (p[0] / 5) - data[0]) / data[1]) ** 2


def compute_curvature_shift(p, row):
    return np.sinh(p[0]) * (np.log10(row[0]) - 1) ** 2


def is_cepheid(rows):
    return rows["kind"] == "cepheid"


def make_interaction_column(rows):
    return (rows["metallicity"] * np.log10(rows["period"])).fillna(0.0)


def make_step_column(rows, period=25.0):
    return (rows["period"] > period).astype(float)


# By feature, the options that turn it on. The other cases of a seed leave it off.
CHOICES = {
    "noise": [
        {"robust": True},
        {"robust": "cepheids"},
        {"student": 4},
        {"robust": "supernovae", "student": 6},
    ],
    "scatter": [{"scatter": 0.05}, {"scatter": {"lmc": "free"}}],
    "clipping": [{"clip": 2.5}, {"clip": 3.0}, {"clip": 3.3}],
    "selection": [
        {"selection": "shared"},
        {"selection": "host"},
        {"selection": "hierarchical"},
        {"selection": "hierarchical", "local_selection": True},
    ],
    "priors": [
        {"priors": {"M_B": fl.Normal(-19.3, 0.05)}},
        {"priors": {"H0": fl.Normal(70, 4), "M_W": fl.Normal(-5.9, 0.05)}},
        {"priors": {"Z_W": fl.Normal(-0.2, 0.1)}},
    ],
    "fixed": [{"fixed": {"b_W": -3.3}}, {"fixed": {"b_W": -3.25}}],
    "columns": [{"columns": {"c_ZP": make_interaction_column}}] * 3,
    "Term": [{"terms": [fl.Term(compute_log_h0_term, "5logH0", data=[67, 5])]}] * 2,
    "Shift": [
        {
            "terms": [fl.Shift(compute_curvature_shift, "k", is_cepheid, "period")],
            "priors": {"k": fl.Normal(0, 1)},
        }
    ]
    * 2,
    "slopes": [{"period_break": 10}, {"separate_slopes": ["n4258"]}, {"separate_slopes": ["lmc"]}],
    "distance prior": [{"distance_prior": "volume"}] * 3,
}
STEP = {"columns": {"step": make_step_column}}


def merge(*option_sets):
    """Return the options of the documented variant rule, without the code that implements it."""
    merged = {}
    for options in option_sets:
        for name, value in options.items():
            if name in ("priors", "fixed", "columns"):
                value = merged.get(name, {}) | value
            elif name == "terms":
                value = [*(term for term in merged.get(name, []) if term not in value), *value]
            merged[name] = value
    return merged


def draw_options(seed, index):
    generator = np.random.default_rng(seed)
    positions = [generator.permutation(CASES_PER_SEED)[index] for _ in CHOICES]
    pairs = zip(CHOICES.values(), positions, strict=True)
    return merge(*(values[position] for values, position in pairs if position < len(values)))


def estimate_h0(model, statistic="q50"):
    """Return H0 and its sd: at the mode, or for a hierarchy at the posterior's ``statistic``."""
    index = model.names.index("5logH0")
    if model.options.selection == "hierarchical":
        estimate = model.fit(DRAW_COUNT).estimate("5logH0")
        value, sd = getattr(estimate, statistic), estimate.sd
    else:
        value, sd = model.laplace.point[index], model.laplace.covariance[index, index] ** 0.5
    return 10 ** (value / 5) * np.array([1, sd * np.log(10) / 5])


@dataclass
class Case:
    """A ladder whose rows have a column ``row``, options, and other options for a variant."""

    ladder: fl.Ladder
    options: dict[str, Any]
    changes: dict[str, Any]
    seed: int

    @cached_property
    def model(self):
        return fl.Model(self.ladder, **self.options)

    @cached_property
    def fit(self):
        return self.model.fit(DRAW_COUNT)

    @property
    def is_hierarchical(self):
        return self.options.get("selection") == "hierarchical"

    @cached_property
    def retained_ladder(self):
        """The rows that clipping retains."""
        return self.ladder.subset(self.ladder.rows["row"].isin(self.model.ladder.rows["row"]))

    @property
    def h0_tolerance(self):
        """The tolerance in km/s/Mpc of ``estimate_h0``."""
        is_sampled = self.is_hierarchical and self.fit.sampled
        return self.fit.h0.sd * (SAMPLED_TOLERANCE if is_sampled else MODE_TOLERANCE)

    def build_unclipped(self, ladder, *changes):
        return fl.Model(ladder, **merge(self.options, {"clip": None}, *changes))

    def refit_without(self, removed_mask):
        return estimate_h0(self.build_unclipped(self.retained_ladder.subset(~removed_mask)))

    def choose(self, values):
        return values[self.seed % len(values)]


def correlate_supernovae(ladder):
    """Return ``ladder`` with a calibration error of 0.05 mag that all supernovae share."""
    shared_sd = 0.05 * (ladder.rows["kind"] == "supernova").to_numpy()
    return replace_covariance(ladder, ladder.covariance.matrix() + np.outer(shared_sd, shared_sd))


@pytest.fixture(
    scope="module",
    params=[(seed, index) for seed in SEEDS for index in range(CASES_PER_SEED)],
    ids=lambda pair: "seed{}-case{}".format(*pair),
)
def case(request):
    seed, index = request.param
    case_seed = seed * CASES_PER_SEED + index
    ladder = fl.simulate_ladder(
        seed=case_seed, hosts=6, cepheids=200, outliers=0.03, selection=-0.2, shared_fraction=0.2
    )
    if index % 2 == 0:
        ladder = correlate_supernovae(ladder)
    ladder = replace(ladder, rows=ladder.rows.assign(row=ladder.rows.index))
    options, changes = (draw_options(seed, k % CASES_PER_SEED) for k in (index, index + 1))
    print(f"{options=}\n{changes=}")  # pytest shows this for a failure
    return Case(ladder, options, changes, case_seed)


def get_mode(model):
    return dict(zip(model.names, model.laplace.point, strict=True))


def compute_delta_chi2(alternative, null):
    """Return twice the log-posterior's rise from ``null``'s mode, with other parameters at 0."""
    null_point = np.array([get_mode(null).get(name, 0.0) for name in alternative.names])
    null_value, value = alternative.log_posterior(np.array([null_point, alternative.laplace.point]))
    return 2 * (value - null_value)


def assert_fits_agree(median, expected_fit):
    tolerance = SAMPLED_TOLERANCE if expected_fit.sampled else 1e-6
    assert median == pytest.approx(expected_fit.h0.q50, abs=tolerance * expected_fit.h0.sd)


def test_variants_match_direct_model(case):
    cuts = case.choose([{}, {"max_period": 60}, {"drop_hosts": ["sim02"]}])
    expected = fl.Model(case.ladder.select(**cuts), **merge(case.options, case.changes))
    variant = case.model.variant(**cuts, **case.changes)
    assert set(variant.names) == set(expected.names)
    point = [get_mode(expected)[name] for name in variant.names]
    assert variant.log_posterior(point) == pytest.approx(
        expected.log_posterior(expected.laplace.point), abs=1e-6
    )
    row = fl.variants(case.model, {"changed": cuts | case.changes}, draws=DRAW_COUNT).loc["changed"]
    assert row["rows"] == len(expected.ladder.y)
    assert_fits_agree(row["q50"], expected.fit(DRAW_COUNT))


def test_leave_one_out_matches_refit(case):
    by, label = case.choose([("anchor", "lmc"), ("host", "sim01"), ("supernova", "sim03")])
    rows = case.retained_ladder.rows
    removed_mask = (rows["host"] == label) & ((rows["kind"] == by) | (by == "host"))
    draws = 10_000 if case.is_hierarchical else 0  # test_posterior_errors.py tests a sampled sd
    row = fl.leave_one_out(case.model, by, draws=draws).loc[label]
    expected = case.refit_without(removed_mask.to_numpy())
    assert row["rows"] == removed_mask.sum()
    assert row["H0"] == pytest.approx(expected[0], abs=case.h0_tolerance)
    if case.is_hierarchical or not case.fit.sampled:
        tolerance = max(case.h0_tolerance, 0.01 * expected[1])
        assert row["sd"] == pytest.approx(expected[1], abs=tolerance)


def test_influence_matches_refit(case):
    table = fl.influence(case.model)
    assert list(table["row"]) == list(case.retained_ladder.rows["row"])
    full_h0 = estimate_h0(case.model)[0]
    for kind in "cepheid", "supernova":
        row = table["shift"][table["kind"] == kind].abs().idxmax()
        expected = case.refit_without(table.index == row)[0] - full_h0
        assert table.at[row, "shift"] == pytest.approx(expected, abs=case.h0_tolerance)


def test_calibrator_subsets_match_refit(case):
    hosts = ["sim01", "sim02", "sim04", "sim05", "sim06"][case.seed % 2 :]
    row = fl.calibrator_subsets(case.model, [hosts], by="host", draws=0).iloc[0]
    rows = case.retained_ladder.rows
    removed_mask = (rows["kind"] == "supernova") & ~rows["host"].isin(hosts)
    expected = case.refit_without(removed_mask.to_numpy())[0]
    assert row["H0"] == pytest.approx(expected, abs=case.h0_tolerance)


def test_error_budget_matches_response_of_refit(case):
    """An independent Gaussian row's share is (response * error / sd)^2, in 5 log10 H0."""
    budget = fl.error_budget(case.fit)
    assert budget["variance"].sum() == pytest.approx(case.fit.h0.sd**2)
    ladder = case.retained_ladder
    is_intercept = (ladder.rows["name"] == "intercept").to_numpy()
    error = np.sqrt(ladder.covariance.variances[is_intercept].item())
    step = 10 * error if case.is_hierarchical else error  # above any Monte Carlo error
    (low, low_sd), (high, high_sd) = (
        estimate_h0(case.build_unclipped(ladder.with_data(ladder.y + shift * is_intercept)))
        for shift in (-step, step)
    )
    expected = abs(high - low) / (low_sd + high_sd) * error / step
    tolerance = 0.15 if case.is_hierarchical else 0.03
    assert np.sqrt(budget.at["Hubble flow", "share"]) == pytest.approx(expected, rel=tolerance)


def test_forecast_matches_model_with_measured_rows(case):
    plan = {"host": ["sim01", "sim02", "sim03"], "error": 0.1}
    table = fl.forecast(case.model, supernovae=plan, mocks=1, draws=DRAW_COUNT, seed=case.seed)
    mode = get_mode(case.model)
    magnitudes = np.array([mode[f"mu_{host}"] + mode["M_B"] for host in plan["host"]])
    if case.is_hierarchical or "clip" in case.options or not case.model.likelihood.is_gaussian:
        noise = np.random.default_rng(case.seed).standard_normal(len(case.ladder.y) + 3)
        magnitudes += plan["error"] * noise[-3:]
    measured = case.ladder.with_supernovae(plan | {"magnitude": magnitudes, "name": list("abc")})
    for label, model in {
        "now": case.model,
        "with supernovae": fl.Model(measured, **case.options),
    }.items():
        h0, sd = estimate_h0(model)[0], model.fit(DRAW_COUNT, case.seed).h0.sd
        tolerance = SAMPLED_TOLERANCE if case.fit.sampled else MODE_TOLERANCE
        assert table.at[label, "percent"] == pytest.approx(100 * sd / h0, rel=tolerance)


def test_host_distances_match_model_without_supernovae(case):
    options = merge(case.options, {"clip": None})
    priors = options.get("priors", {})
    options["priors"] = {name: priors[name] for name in priors.keys() - {"H0", "M_B"}}
    options["terms"] = [term for term in options.get("terms", []) if isinstance(term, fl.Shift)]
    if options.get("robust") == "supernovae":
        options |= {"robust": False, "student": None}
    ladder = case.retained_ladder
    ladder = ladder.subset(ladder.rows["kind"].isin(["cepheid", "anchor"]))
    fit = fl.Model(ladder, **options).fit(DRAW_COUNT)
    moduli, covariance = case.fit.host_distances()
    expected = fit.summary().loc["mu_" + moduli.index]
    tolerance = SAMPLED_TOLERANCE if fit.sampled else 1e-6
    np.testing.assert_array_less(abs(moduli.array - expected["mean"]), tolerance * expected["sd"])
    np.testing.assert_allclose(np.diag(covariance) ** 0.5, expected["sd"], rtol=tolerance)


def test_compare_matches_direct_fits(case):
    """The Bayes factor of an added parameter is its Savage-Dickey density ratio."""
    prior_sd = 0.05
    step_prior = {"priors": {"step": fl.Normal(0, prior_sd)}}
    extended = case.build_unclipped(case.retained_ladder, STEP, step_prior)
    table = fl.compare({"base": case.model, "step": extended}, draws=DRAW_COUNT)
    fit = extended.fit(DRAW_COUNT)
    for name, expected in {"base": case.fit, "step": fit}.items():
        tolerance = SAMPLED_TOLERANCE if expected.sampled else 1e-6
        assert table.at[name, "H0"] == pytest.approx(
            expected.h0.mean, abs=tolerance * expected.h0.sd
        )
        assert table.at[name, "chi2"] == pytest.approx(expected.chi2, abs=0.05)
    assert table["parameters"].diff()["step"] == 1
    log_ratio = stats.norm.logpdf(0, 0, prior_sd) - stats.norm.logpdf(0, *fit.estimate("step")[:2])
    tolerance = 0.2 + 4 * np.hypot(*table["log_evidence_error"]) if fit.sampled else 0.01
    assert table["log_evidence"].diff()["step"] == pytest.approx(log_ratio, abs=tolerance)


def assert_step_statistics_match(case, y, delta_h0, delta_chi2):
    """Check the statistics of the column ``STEP`` for the data ``y`` of the unclipped rows."""
    ladder = case.ladder.with_data(y)
    data_case = replace(case, ladder=ladder)
    alternative = fl.Model(ladder, **merge(case.options, STEP))
    expected = estimate_h0(alternative, "mean")[0] - estimate_h0(data_case.model, "mean")[0]
    assert delta_h0 == pytest.approx(expected, abs=case.h0_tolerance)
    alternative = case.build_unclipped(data_case.retained_ladder, STEP)
    if case.is_hierarchical:  # the step's posterior is nearly normal
        mean, sd = alternative.fit(DRAW_COUNT).estimate("step")[:2]
        assert np.sqrt(max(delta_chi2, 0)) == pytest.approx(abs(mean) / sd, abs=0.5, rel=0.25)
    else:
        expected = compute_delta_chi2(alternative, data_case.model)
        assert delta_chi2 == pytest.approx(expected, abs=0.01)


def test_null_test_matches_refits_of_data_and_mock(case):
    alternative = fl.Model(case.ladder, **merge(case.options, STEP))
    test = fl.null_test(alternative, 2, case.seed, against=case.model, noise="gaussian")
    assert_step_statistics_match(case, case.ladder.y, test.observed, test.observed_chi2)
    mock = test.baseline.simulate(1, case.seed, noise="gaussian")[0]
    assert_step_statistics_match(case, mock, test.delta_h0[0], test.delta_chi2[0])


def test_default_null_test_matches_model_without_selection(case):
    model = case.model.variant(selection=case.options.get("selection", "shared"))
    null = fl.Model(case.ladder, **merge(case.options, {"selection": None}))
    expected = estimate_h0(model, "mean")[0] - estimate_h0(null)[0]
    observed = fl.null_test(model, 1, case.seed).observed
    assert observed == pytest.approx(expected, abs=case.h0_tolerance)


def test_scan_matches_refit(case):
    scan = fl.scan(case.model, make_step_column, [15.0, 25.0], mocks=2, seed=case.seed)
    row = scan.table.loc[25.0]
    delta_h0 = row["H0"] - estimate_h0(case.model, "mean")[0]
    assert_step_statistics_match(case, case.ladder.y, delta_h0, row["delta_chi2"])
    assert np.isfinite(scan.largest_chi2).all()


def test_recovery_matches_fit_of_mock(case):
    source = fl.Mocks(case.build_unclipped(case.ladder), truth={"H0": 70.0}, noise="gaussian")
    row = fl.recovery_test(case.model, source, mocks=1, seed=case.seed).table.iloc[0]
    mock = case.ladder.with_data(source.draw(1, case.seed)[0])
    assert row["true"] == pytest.approx(70)
    assert_fits_agree(row["q50"], fl.Model(mock, **case.options).fit(DRAW_COUNT))
