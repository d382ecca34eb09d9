"""Robust noise on covariances of full rank."""

import pickle

import numpy as np
import pytest

import fastladder as fl
from fastladder.ladder.model import block_splits
from reference import ladder as reference
from reference.perturbed_covariance import PERTURBATIONS, build_perturbed_ladder


def build_split_matrix(model):
    noise = model.likelihood.noise
    return noise.conditional.matrix() + (noise.factors @ noise.factors.T).toarray()


def assert_gaussian_fit_is_preserved(model, data):
    design = model.design.toarray()
    for y in data:
        expected_mean, expected_covariance, _ = reference.solve_least_squares(
            y, design, model.likelihood.noise.marginal.matrix()
        )
        mean, covariance, _ = reference.solve_least_squares(y, design, build_split_matrix(model))
        sd = np.sqrt(expected_covariance.diagonal())
        assert (np.abs(mean - expected_mean) < 0.01 * sd).all()
        np.testing.assert_allclose(np.sqrt(covariance.diagonal()), sd, rtol=0.01)


@pytest.fixture(scope="module")
def perturbed(small):
    return build_perturbed_ladder(small, "across")


@pytest.fixture
def split_sizes(monkeypatch):
    """The sizes of the blocks that have been split."""
    sizes = []
    split_block = block_splits.split_block

    def record_split(block, *arguments, **keywords):
        sizes.append(len(block.rows))
        return split_block(block, *arguments, **keywords)

    monkeypatch.setattr(block_splits, "split_block", record_split)
    return sizes


@pytest.mark.parametrize("kind", PERTURBATIONS)
@pytest.mark.parametrize("options", [{"selection": "host"}, {"scatter": 0.1}], ids=str)
def test_split_makes_all_stars_robust_and_preserves_gaussian_fit(small, kind, options):
    ladder = build_perturbed_ladder(small, kind)
    colour = np.where(ladder.star_mask, np.random.default_rng(0).normal(size=len(ladder.y)), 0)
    model = fl.Model(ladder, robust=True, columns={"colour": colour}, **options)
    noise = model.likelihood.noise
    assert noise.robust[ladder.star_mask].all()
    assert noise.describe(ladder)["variance_error"] < 0.03
    assert_gaussian_fit_is_preserved(
        model, [ladder.y, *fl.Mocks(model.variant(robust=False)).draw(2)]
    )


@pytest.mark.parametrize("labelled", [True, False])
def test_split_accepts_shuffled_fully_correlated_rows(small, labelled):
    generator = np.random.default_rng(0)
    order = generator.permutation(len(small.y))
    factors = generator.normal(size=(len(order), 400)) * small.covariance.variances[:, None] ** 0.5
    matrix = (small.covariance.matrix() + factors @ factors.T / 4000)[np.ix_(order, order)]
    rows = small.rows.iloc[order] if labelled else None
    ladder = fl.Ladder.from_matrices(small.y[order], small.design[order], matrix, small.names, rows)
    model = fl.Model(ladder, robust=True)
    robust = model.likelihood.noise.robust
    assert robust[ladder.star_mask].all()
    assert robust[ladder.rows["kind"] == "supernova"].all()
    assert_gaussian_fit_is_preserved(model, [ladder.y])


def test_split_is_computed_once_per_design(small, split_sizes):
    ladder = build_perturbed_ladder(small, "across")
    model = fl.Model(ladder, robust=True, scatter=0.05)
    model.with_data(ladder.y + 0.01)
    model.variant(student=4, distance_prior="volume")
    pickle.loads(pickle.dumps(model)).likelihood.noise  # noqa: B018
    assert split_sizes == [300]
    model.variant(selection="shared")
    assert split_sizes == [300, 300]


def test_split_is_independent_of_earlier_models(small, perturbed):
    fl.Model(perturbed, robust=True, selection="shared")
    later, first = (
        fl.Model(ladder, robust=True)
        for ladder in (perturbed, build_perturbed_ladder(small, "across"))
    )
    np.testing.assert_array_equal(build_split_matrix(later), build_split_matrix(first))


def test_subset_reuses_split(perturbed, split_sizes):
    model = fl.Model(perturbed, robust=True, selection="shared", scatter=0.05)
    split_sizes.clear()
    retained_mask = (perturbed.rows["host"] != "sim02").to_numpy() & (
        np.arange(len(perturbed.y)) != 0
    )
    reduced = model.variant(
        model.likelihood.noise.attach_cached_split(perturbed).subset(retained_mask)
    )
    assert not split_sizes
    submatrix = np.ix_(retained_mask, retained_mask)
    np.testing.assert_allclose(
        build_split_matrix(reduced), build_split_matrix(model)[submatrix], atol=1e-14
    )
    marginal = reduced.variant(robust=False, scatter=0).likelihood.noise.marginal
    np.testing.assert_allclose(
        marginal.matrix(), perturbed.covariance.matrix()[submatrix], atol=1e-14
    )
    assert_gaussian_fit_is_preserved(reduced.variant(selection="host"), [reduced.ladder.y])


def test_attached_split_serves_any_design(perturbed):
    alternative_model = fl.Model(perturbed, robust=True, selection="shared")
    null_model = fl.Model(
        alternative_model.likelihood.noise.attach_cached_split(perturbed, any_design=True),
        robust=True,
    )
    np.testing.assert_array_equal(
        build_split_matrix(null_model), build_split_matrix(alternative_model)
    )


def test_stars_without_independent_noise_raise_with_remedy(small):
    stars = np.flatnonzero(small.star_mask)
    factors = np.random.default_rng(0).normal(size=(len(stars), len(stars) + 5))
    factors *= np.sqrt(small.covariance.variances[stars, None] / len(stars))
    matrix = small.covariance.matrix()
    matrix[np.ix_(stars, stars)] = factors @ factors.T
    ladder = reference.replace_covariance(small, matrix)
    remedy = r"cannot be robust.* pass robust=\('supernovae', 'anchors'\)"
    with pytest.raises(fl.InputError, match=remedy):
        fl.Model(ladder, robust=True)
    with pytest.raises(fl.InputError, match="pass robust=False"):
        fl.Model(ladder, robust="cepheids")
    noise = fl.Model(ladder, robust=("supernovae", "anchors")).likelihood.noise
    assert noise.describe(ladder)["gaussian_rows"][0] == [0, 299]


@pytest.mark.parametrize(
    ("kind", "mode"), [("rounded", 72.275), ("medium", 72.263), ("across", 72.265)]
)
def test_split_of_perturbed_r22_reproduces_mode(r22, kind, mode):
    """The modes are those of an independent split with dense factors."""
    ladder = build_perturbed_ladder(r22, kind)
    model = fl.Model(ladder, robust=("cepheids", "anchors"), selection="shared")
    assert model.likelihood.noise.robust[ladder.star_mask].sum() == 3130
    assert model.reported(model.laplace.point)["H0"] == pytest.approx(mode, abs=0.03)

    gaussian_model = model.variant(robust=False)
    system = model.likelihood.system
    design = system.design.toarray()
    weighted = system.noise.conditional.solve(design)
    precision = design.T @ weighted + np.diag(model.prior.precision)
    shared = [model.names.index(name) for name in gaussian_model.names]
    mean = np.linalg.solve(precision, ladder.y @ weighted)[shared]
    sd = np.sqrt(gaussian_model.laplace.covariance.diagonal())
    assert (np.abs(mean - gaussian_model.laplace.point) < 0.01 * sd).all()
    np.testing.assert_allclose(np.linalg.inv(precision).diagonal()[shared] ** 0.5, sd, rtol=0.01)


def test_strongly_correlated_star_pairs_are_robust(small):
    matrix = small.covariance.matrix()
    hosts = small.rows["host"].to_numpy()
    first = np.array([k for k in range(0, 299, 2) if hosts[k] == hosts[k + 1]])
    shared = 0.5 * np.sqrt(matrix[first, first] * matrix[first + 1, first + 1])
    matrix[first, first + 1] = matrix[first + 1, first] = shared
    model = fl.Model(reference.replace_covariance(small, matrix), robust=True, selection="shared")
    assert model.likelihood.noise.robust[small.star_mask].all()
    assert_gaussian_fit_is_preserved(model, [small.y])
