"""The variant rule and the data fingerprint of a Type II-P model."""

import numpy as np
import pytest

import fastladder as fl
from fastladder.type2 import CLASSICAL, Model, Sample
from type2.points import make_theta

OPTION_VALUES = {
    "terms": [None, CLASSICAL, "velocity"],
    "hierarchical": [True, False],
    "selection": [None, False],
    "scatter": ["auto", "separate", "shared"],
    "common_error": [None, 0.03, {"trgb": 0.04}],
    "split": [True, False],
    "share_hosts": [True, False],
    "pivots": [{}, {"velocity": 7000}, {"colour": 0.4}],
    "depth": [None, 19.0],
    "peculiar_velocity": [150, 300],
    "priors": [
        {},
        {"M": fl.Normal(-17.3, 0.1)},
        {"H0": fl.Range(60, 90)},
        {"M": fl.Range(-19, -16), "alpha": fl.Normal(3, 1)},
    ],
}
CUTS = [{}, {"drop": "row 3"}, {"min_calibrator_velocity": 6000, "common_range": "colour"}]


@pytest.fixture
def labelled_sample(table):
    """The sample with two distance methods, and two calibrators in one host."""
    table.loc[[19, 20], ["mu", "mu_err", "host"]] = 29.5, 0.1, "NGC 6946"
    return Sample.from_table(table.assign(method=[""] * 18 + ["Cepheid"] * 7 + ["TRGB"] * 5))


def draw_options(generator):
    return {
        name: values[generator.integers(len(values))]
        for name, values in OPTION_VALUES.items()
        if generator.random() < 0.5
    }


def assert_same_model(actual, expected):
    assert actual.options == expected.options
    assert actual.describe() == expected.describe()
    assert actual.names == expected.names
    theta = make_theta(expected)
    assert np.isfinite(expected.log_posterior(theta))
    assert actual.log_posterior(theta) == pytest.approx(expected.log_posterior(theta), rel=1e-12)


def test_variant_equals_directly_built_model(labelled_sample):
    generator = np.random.default_rng(0)
    for index in range(30):
        options, changes = draw_options(generator), draw_options(generator)
        cuts = CUTS[index % len(CUTS)]
        merged = options | changes
        if changes.get("priors"):
            merged["priors"] = options.get("priors", {}) | changes["priors"]
        expected = Model(labelled_sample.select(**cuts), **merged)
        model = Model(labelled_sample, **options)
        assert_same_model(model.variant(**changes, **cuts), expected)
        assert_same_model(model.apply_changes(changes | cuts), expected)


def test_variant_drops_inherited_options_with_their_subject(labelled_sample):
    priors = {"beta": fl.Normal(0, 0.1), "H0": fl.Range(60, 90)}
    model = Model(labelled_sample, priors=priors, common_error={"cepheid": 0.03, "trgb": 0.04})
    assert list(model.variant(terms="velocity").options.priors) == ["H0"]
    assert list(model.variant(calibrators=False).options.priors) == ["beta"]
    assert model.variant(calibrators="trgb").options.common_error == {"trgb": 0.04}
    with pytest.raises(fl.InputError, match="Unknown parameter in priors 'beta'"):
        model.variant(terms="velocity", priors={"beta": fl.Normal(0, 1)})


@pytest.mark.parametrize(
    "changes",
    [{"outliers": "no"}, {"depth": True}, {"calibrators": 0}, {"min_calibrator_velocity": "4500"}],
)
def test_variant_rejects_wrong_type(sample, changes):
    with pytest.raises(fl.InputError, match=f"{next(iter(changes))} must be"):
        Model(sample).variant(**changes)


def test_fingerprint_is_independent_of_assumptions(sample):
    model = Model(sample)
    for changes in ({"selection": False}, {"outliers": True}, {"priors": {"M": fl.Normal(-17, 1)}}):
        assert model.variant(**changes).data_fingerprint == model.data_fingerprint
    # Without the hierarchy, v, c and a are regressors and not data.
    regression = Model(sample, hierarchical=False)
    assert regression.variant(terms=CLASSICAL).data_fingerprint == regression.data_fingerprint


def test_fingerprint_differs_for_different_data(sample, table):
    model = Model(sample)
    models = [
        model,
        model.variant(drop="row 3"),
        Model(Sample.from_table(table.assign(m=table["m"] + 0.01))),
        model.variant(terms=CLASSICAL),  # a/e is no longer among the data
        model.variant(hierarchical=False),  # nor are v and c
    ]
    assert len({model.data_fingerprint for model in models}) == len(models)
