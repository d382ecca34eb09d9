"""The rule for variants: what is not named is kept, and the result is the model built directly."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastladder as fl
from reference import ladder as reference


def compute_normal_log_density(p, data):
    return -0.5 * ((p[0] - data[0]) / data[1]) ** 2


def compute_constant_offset(p, row):
    return p[0]


def get_crowding(rows):
    return rows["period"].rpow(0.9).fillna(0.0)


def get_centred_log_period(rows):
    """Return a column whose values depend on which rows it is evaluated on."""
    log_periods = np.log10(rows["period"])
    return ((log_periods - log_periods.mean()) ** 2).fillna(0.0)


def is_long_period(rows):
    return rows["period"] > 30


def solve_with_priors(ladder, priors):
    """Return dense least-squares parameters, with each (mean, sd) prior as one more row."""
    means, sds = np.array(list(priors.values())).T
    prior_rows = np.eye(len(ladder.names))[[ladder.names.index(name) for name in priors]]
    covariance = np.pad(ladder.covariance.matrix(), (0, len(priors)))
    covariance[-len(priors) :, -len(priors) :] = np.diag(sds**2)
    design = np.vstack([ladder.design.toarray(), prior_rows])
    return reference.solve_least_squares(np.r_[ladder.y, means], design, covariance)[0]


def assert_same_model(actual, expected):
    assert actual.names == expected.names
    assert actual.structure is expected.structure
    assert_array_equal(actual.ladder.row_ids, expected.ladder.row_ids)
    assert_allclose(actual.bounds, expected.bounds, rtol=1e-7)
    theta = expected.initial_estimate.point + 1e-3 * np.cos(np.arange(expected.ndim))
    assert actual.log_likelihood(theta) == pytest.approx(expected.log_likelihood(theta), abs=1e-6)
    assert actual.log_prior(theta) == pytest.approx(expected.log_prior(theta), abs=1e-6)


@pytest.fixture(scope="module")
def with_rejected_stars(small):
    rejected = (small.rows["kind"] == "cepheid") & (small.rows.index % 20 == 0)
    return replace(small, rows=small.rows.assign(rejected=rejected))


def test_variant_keeps_supernova_magnitude_prior(small):
    priors = {"M_B": (-19.40, 0.027), "Z_W": (-0.2, 0.05)}
    model = fl.Model(small, priors={"M_B": fl.Normal(*priors["M_B"])})
    changes = {"priors": {"Z_W": fl.Normal(*priors["Z_W"])}}
    expected = solve_with_priors(small, priors)
    assert_allclose(model.variant(**changes).laplace.point, expected, atol=1e-7)
    expected_h0 = 10 ** (expected[-1] / 5)
    assert fl.variants(model, {"Z_W": changes})["q50"]["Z_W"] == pytest.approx(expected_h0)
    assert abs(expected_h0 - fl.Model(small, **changes).fit().h0.q50) > 0.5


def test_variant_keeps_other_terms_and_replaces_same_parameters(small):
    def make_term(name, *data):
        return fl.Term(compute_normal_log_density, name, data)

    model = fl.Model(small, terms=[make_term("5logH0", 9.1, 0.02)])
    added = model.variant(terms=[make_term("Z_W", -0.2, 0.05)])
    expected = solve_with_priors(small, {"5logH0": (9.1, 0.02), "Z_W": (-0.2, 0.05)})
    assert_allclose(added.laplace.point, expected, atol=1e-4)
    replaced = added.variant(terms=[make_term("5logH0", 9.4, 0.02)])
    expected = solve_with_priors(small, {"5logH0": (9.4, 0.02), "Z_W": (-0.2, 0.05)})
    assert_allclose(replaced.laplace.point, expected, atol=1e-4)
    assert_same_model(replaced.variant(terms=[]), fl.Model(small))


def test_variant_frees_one_fixed_parameter(small):
    model = fl.Model(small, fixed={"Z_W": 0.0}).variant(fixed={"b_W": -3.3})
    assert set(small.names) - set(model.names) == {"Z_W", "b_W"}
    assert set(small.names) - set(model.variant(fixed={"Z_W": None}).names) == {"b_W"}
    assert list(model.variant(fixed={}).names) == small.names
    with pytest.raises(fl.InputError, match="Did you mean 'Z_W'"):
        model.variant(fixed={"Z_w": None})


@pytest.mark.parametrize("changes", [{"student": None}, {"robust": False}])
def test_variant_without_student_is_gaussian(small, changes):
    fit = fl.Model(small, student=4).variant(**changes).fit()
    expected = reference.solve_least_squares(
        small.y, small.design.toarray(), small.covariance.matrix()
    )[0]
    assert not fit.sampled
    assert_allclose(fit.point, expected, atol=1e-7)


def test_host_distances_keep_cepheids_gaussian_under_robust_supernovae(small):
    is_lower_rung = (small.rows["kind"] != "supernova").to_numpy() & ~small.flow_mask
    design = small.design.toarray()[is_lower_rung]
    is_used = design.any(axis=0)
    mean, covariance, _ = reference.solve_least_squares(
        small.y[is_lower_rung],
        design[:, is_used],
        small.covariance.matrix()[np.ix_(is_lower_rung, is_lower_rung)],
    )
    expected = pd.DataFrame({"mean": mean, "variance": covariance.diagonal()})
    expected.index = np.array(small.names)[is_used]
    fit = fl.Model(small, robust="supernovae", student=4).fit(1000)
    moduli, moduli_covariance = fit.host_distances()
    expected = expected.loc["mu_" + moduli.index]
    assert_allclose(moduli, expected["mean"], atol=1e-7)
    assert_allclose(np.diag(moduli_covariance), expected["variance"], rtol=1e-6)


def test_model_keeps_options_and_ladder_as_passed(with_rejected_stars):
    options = fl.Options(student=4, clip=3, period_break=10, columns={"k": get_crowding})
    model = fl.Model(with_rejected_stars, options)
    assert model.options is options
    assert model.input_ladder is with_rejected_stars
    assert (options.robust, options.keep_rejected) == (False, False)
    assert (model.resolved_options.robust, model.resolved_options.keep_rejected) == (True, True)


def test_same_sample_variant_keeps_rows_that_variant_changes(with_rejected_stars):
    gaussian, robust = (fl.Model(with_rejected_stars, robust=flag) for flag in (False, True))
    assert gaussian.row_count == robust.row_count - with_rejected_stars.rejected.sum()
    for model, other in (gaussian, robust), (robust, gaussian):
        changes = {"robust": other.options.robust}
        assert_same_model(model.variant(**changes), other)
        assert_array_equal(model.vary_on_same_sample(**changes).ladder.y, model.ladder.y)


def test_distance_prior_variant_refits_milky_way(r22):
    model = fl.Model(r22)
    assert_same_model(
        model.variant(distance_prior="volume"), fl.Model(r22, distance_prior="volume")
    )
    assert_array_equal(model.vary_on_same_sample(distance_prior="volume").ladder.y, r22.y)


def test_loader_option_variant_keeps_cuts_columns_and_blinding(r22):
    blinded = fl.load("r22", blind="secret").select(max_period=60)
    model = fl.Model(blinded, columns={"k": get_crowding(blinded.rows).to_numpy()})
    variant = model.variant(reddening=0.3, min_period=5)
    reloaded = fl.load("r22", reddening=0.3, blind="secret").select(min_period=5, max_period=60)
    assert variant.ladder.source.blinded
    assert_same_model(variant, fl.Model(reloaded, columns={"k": get_crowding}))


def test_variant_rejects_loader_option_for_ladder_not_from_load(small):
    with pytest.raises(fl.InputError, match="did not come from load"):
        fl.Model(small).variant(reddening=0.3)


def test_variant_drops_term_with_its_column(small):
    columns = {"k": lambda rows: rows["host"] == "sim01"}
    terms = [fl.Term(compute_normal_log_density, "k", [0, 0.1])]
    variant = fl.Model(small, columns=columns, terms=terms).variant(drop_hosts=["sim01"])
    assert_same_model(variant, fl.Model(small.select(drop_hosts=["sim01"])))


def test_subclass_variant_is_of_subclass(small):
    class LabelledModel(fl.Model):
        def __init__(self, label, ladder):
            super().__init__(ladder, clip=3)
            self.label = label

    model = LabelledModel("mine", small)
    model.fit()
    variant = model.variant(selection="shared")
    for derived in variant, model.unclipped, model.with_data(model.ladder.y):
        assert (type(derived), derived.label) == (LabelledModel, "mine")
    assert_same_model(variant, fl.Model(small, clip=3, selection="shared"))


def test_clipped_model_equals_model_of_retained_rows(small):
    options = {"columns": {"k": get_centred_log_period}, "period_break": 10}
    model = fl.Model(small, clip=3, **options)
    assert not model.retained_mask.all()
    assert_same_model(model, fl.Model(small.subset(model.retained_mask), **options))
    assert_same_model(model.unclipped, fl.Model(small, **options))


def test_subset_keeps_column_values_until_a_variant_changes_columns(small):
    model = fl.Model(small, columns={"k": get_centred_log_period}, period_break=10)
    keep = ~is_long_period(small.rows).to_numpy()
    subset = model.subset(keep).variant(selection="shared")
    assert subset.options.period_break == 10
    assert_array_equal(subset.ladder.design.toarray(), model.ladder.design.toarray()[keep])
    expected = fl.Model(small.subset(keep), model.options, selection="shared", period_break=20)
    assert_same_model(subset.variant(period_break=20), expected)


def test_with_data_keeps_data_of_refitted_milky_way(r22):
    model = fl.Model(r22, distance_prior="volume", columns={"k": np.cos(np.arange(len(r22.y)))})
    y = model.ladder.y + 0.1
    variant = model.with_data(y).variant(selection="shared", period_break=10)
    assert_array_equal(variant.ladder.y, y)
    assert_array_equal(variant.ladder.design[:, :-1].toarray(), model.ladder.design.toarray())


def make_option_pool():
    """Return, by option, the values from which the property test draws."""
    terms = [
        fl.Term(compute_normal_log_density, "5logH0", [9.2, 0.1]),
        fl.Term(compute_normal_log_density, "5logH0", [9.3, 0.2]),
        fl.Term(compute_normal_log_density, "M_B", [-19.3, 0.1]),
        fl.Shift(compute_constant_offset, "M_B", is_long_period),
    ]
    return {
        "robust": [True, "cepheids", "supernovae"],
        "student": [None, 4],
        "clip": [None, 3.0],
        "keep_rejected": [False, True],
        "scatter": [None, 0.05, "free"],
        "selection": [None, "shared", "host", "hierarchical"],
        "h0_prior": ["log", "linear"],
        "distance_prior": ["modulus", "volume"],
        "period_break": [None, 10, 20],
        "separate_slopes": [False, ["sim02"]],
        "host_limit": [None, "magnitude"],
        "priors": [{}, {"M_B": fl.Normal(-19.4, 0.03)}, {"Z_W": fl.Range(-1, 1)}, {"M_B": None}],
        "fixed": [{}, {"Z_W": 0.0}, {"b_W": -3.3}, {"Z_W": -0.2, "b_W": -3.2}],
        "columns": [{}, {"k": get_crowding}, {"k": get_centred_log_period}, {"j": is_long_period}],
        "terms": [[], *([term] for term in terms)],
    }


def merge_by_rule(options, changes):
    """Return the keywords of a variant, from the rule as the manual states it."""
    merged = options | changes
    for name in {"priors", "fixed", "columns"} & options.keys() & changes.keys():
        merged[name] = options[name] | changes[name] if changes[name] else {}
    if options.get("terms") and changes.get("terms"):
        terms = {
            (type(term), term.parameters): term for term in options["terms"] + changes["terms"]
        }
        merged["terms"] = list(terms.values())
    return merged


@pytest.mark.parametrize("seed", range(12))
def test_variant_equals_model_built_directly(with_rejected_stars, seed):
    generator, pool = np.random.default_rng(seed), make_option_pool()
    cut_pool = [{}, {}, {"max_period": 60}, {"drop_hosts": ["sim01"]}]

    def draw_options():
        names = generator.choice(list(pool), 5, replace=False).tolist()
        return {name: pool[name][generator.integers(len(pool[name]))] for name in names}

    ladder, options = with_rejected_stars, draw_options()
    model = fl.Model(ladder, **options)
    for cut_index in generator.choice(len(cut_pool), 3, replace=False):
        changes, cuts = draw_options(), cut_pool[cut_index]
        model = model.variant(**changes, **cuts)
        ladder, options = ladder.select(**cuts), merge_by_rule(options, changes)
        assert_same_model(model, fl.Model(ladder, **options))
        assert model.options == fl.Options(**options)
