"""A model's options and columns, and its use of parameters' roles instead of their names."""

import dataclasses
import inspect
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastladder as fl


def get_crowding(rows):
    return rows["period"].rpow(0.9).fillna(0.0)


def test_column_named_like_selection_term_keeps_prior(small):
    def compute_shift(name):
        priors = {name: fl.Normal(0, 0.01)}
        model = fl.Model(small, selection="shared", columns={name: get_crowding}, priors=priors)
        assert name in model.variant(selection=None).options.priors
        return fl.selection_shift(model)

    assert compute_shift("s_crowd") == pytest.approx(compute_shift("k_crowd"), abs=1e-10)


def test_column_named_like_distance_is_not_host(small):
    fits = [
        fl.Model(small, columns={name: get_crowding}, distance_prior="volume").fit()
        for name in ("mu_curv", "k_curv")
    ]
    assert fits[0].h0 == pytest.approx(fits[1].h0, abs=1e-10)
    assert_allclose(fits[0].model.bounds, fits[1].model.bounds)
    assert "curv" not in fits[0].host_distances()[0].index


@pytest.mark.parametrize("as_values", [False, True])
def test_variant_on_other_ladder_keeps_columns(small, as_values):
    column = get_crowding(small.rows).to_numpy() if as_values else get_crowding
    other = small.select(max_period=40)
    variant = fl.Model(small, columns={"k": column}).variant(other)
    assert variant.fit().h0 == pytest.approx(fl.Model(other, columns={"k": get_crowding}).fit().h0)


def test_model_with_lambda_column_pickles(small):
    model = pickle.loads(
        pickle.dumps(fl.Model(small, columns={"k": lambda rows: get_crowding(rows)}))
    )
    assert "k" in model.variant(small.select(max_period=40)).names


def test_array_column_raises_for_uncovered_rows(small):
    cut_ladder = small.select(max_period=40)
    model = fl.Model(cut_ladder, columns={"k": get_crowding(cut_ladder.rows).to_numpy()})
    with pytest.raises(fl.InputError, match="function of the rows"):
        model.variant(small)


def test_volume_prior_requires_parallaxes(r22):
    matrices = (r22.y, r22.design, r22.covariance, r22.names, r22.rows)
    with pytest.raises(fl.InputError, match="parallaxes"):
        fl.Model(fl.Ladder.from_matrices(*matrices), distance_prior="volume")
    with_parallaxes = fl.Ladder.from_matrices(*matrices, parallaxes=r22.parallaxes)
    assert fl.Model(with_parallaxes, distance_prior="volume").fit().h0.q50 == pytest.approx(
        70.97, abs=0.01
    )


def test_options_are_frozen_documented_and_validated(small):
    options = fl.Options(robust=["cepheids"], student=4)
    assert fl.Model(small, options).options == fl.Model(small, **vars(options)).options
    with pytest.raises(dataclasses.FrozenInstanceError):
        options.clip = 3
    with pytest.raises(fl.InputError, match="Did you mean 'selection'"):
        fl.Model(small, selektion="host")
    assert all(f"\n{name}\n" in inspect.getdoc(fl.Options) for name in vars(options))


@pytest.mark.parametrize(
    "value",
    [
        {"Z_W": {"mean": -0.2, "sd": 0.05}, "H0": {"low": 60, "high": 80}, "b_W": "none"},
        ["Z_W=-0.2+-0.05", "H0=60:80", "b_W=none"],
        "Z_W=-0.2±0.05 H0=60:80 b_W=None",
    ],
)
def test_options_parse_priors(value):
    expected = {"Z_W": fl.Normal(-0.2, 0.05), "H0": fl.Range(60, 80), "b_W": None}
    assert fl.Options.parse({"priors": value}) == {"priors": expected}


@pytest.mark.parametrize("options", [{}, {"robust": True}, {"student": 3, "scatter": "free"}])
def test_data_terms_accept_other_data(small, options):
    model = fl.Model(small, selection="shared", **options)
    likelihood = model.likelihood
    step = np.random.default_rng(0).normal(0, 0.1, len(small.y))
    perturbed = model.with_data(small.y + step)
    terms = [
        data_term.term._replace(floats=data_term.term.floats.copy())
        for data_term in likelihood.build_data_terms()
    ]
    for term, (_, slots, matrix) in zip(terms, likelihood.build_data_terms(), strict=True):
        term.floats[slots] += matrix @ step
    theta = model.initial_points(1)[0]
    gradient = type(model.density)(model.ndim, terms).evaluate_with_gradient(theta)[1]
    assert_allclose(gradient, perturbed.log_likelihood_and_gradient(theta)[1], rtol=1e-7, atol=1e-6)


def test_model_keeps_user_milky_way_fit(r22):
    refitted = fl.with_milky_way(r22, fl.fit_milky_way(r22, "volume", scatter=0.2))
    model = fl.Model(refitted, distance_prior="volume")
    assert_allclose(model.ladder.y, refitted.y)
    assert abs(model.fit().h0.q50 - fl.Model(r22, distance_prior="volume").fit().h0.q50) > 0.05


def test_volume_prior_raises_for_weakly_constrained_host():
    ladder = fl.Ladder.from_tables(
        {"host": ["a"] * 20 + ["b"], "period": np.arange(10, 31), "magnitude": 20, "error": 0.5},
        {"host": ["a", "b"], "magnitude": 7, "error": 0.5},
        {"host": ["a"], "modulus": [26], "error": [0.03]},
        intercept=(0.71, 0.002),
    )
    with pytest.raises(fl.InputError, match="outweighs the few robust rows of b,"):
        fl.Model(ladder, robust=True, distance_prior="volume").fit()
