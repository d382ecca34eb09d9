"""Whatever structure is detected in a covariance, the fit equals that of the dense matrix."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg

import fastladder as fl
from fastladder.linalg.covariance import Dense, LowRank
from reference import ladder as reference


def make_random_block(generator, size, rank):
    factors = generator.normal(size=(size, rank)) / np.sqrt(rank)
    return np.diag(generator.uniform(0.2, 2, size)) + factors @ factors.T


def assert_fit_matches_dense(covariance, tolerance=1e-8):
    generator = np.random.default_rng(0)
    design, y = generator.normal(size=(len(covariance), 3)), generator.normal(size=len(covariance))
    ladder = fl.Ladder.from_matrices(y, design, covariance)
    fit, dense = fl.Model(ladder).fit(), np.asarray(covariance, float)
    mean, expected_covariance, chi2 = reference.solve_least_squares(y, design, dense)
    np.testing.assert_allclose(fit.model.laplace.point, mean, atol=tolerance)
    np.testing.assert_allclose(
        fit.model.laplace.covariance,
        expected_covariance,
        atol=tolerance * expected_covariance.max(),
    )
    assert fit.chi2 == pytest.approx(chi2, rel=tolerance)
    assert ladder.covariance.log_determinant == pytest.approx(
        np.linalg.slogdet(dense)[1], abs=1e4 * tolerance
    )
    return ladder.covariance


@given(seed=st.integers(0, 999), sizes=st.lists(st.integers(1, 40), min_size=4, max_size=9))
def test_shuffled_blocks_are_detected(seed, sizes):
    generator = np.random.default_rng(seed)
    matrix = linalg.block_diag(*(make_random_block(generator, size, size) for size in sizes))
    order = generator.permutation(len(matrix))
    covariance = assert_fit_matches_dense(matrix[np.ix_(order, order)])
    assert sorted(len(block.rows) for block in covariance.blocks) == sorted(
        size for size in sizes if size > 1
    )


def test_tridiagonal_matrix_is_one_block():
    matrix = 2 * np.eye(300) + np.eye(300, k=1) * 0.5 + np.eye(300, k=-1) * 0.5
    order = np.random.default_rng(0).permutation(300)
    assert len(assert_fit_matches_dense(matrix[np.ix_(order, order)]).blocks) == 1


@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-8), (">f4", 1e-5)])
def test_low_rank_is_recovered(dtype, tolerance):
    matrix = make_random_block(np.random.default_rng(1), 600, 12).astype(dtype)
    (block,) = assert_fit_matches_dense(matrix, tolerance).blocks
    assert isinstance(block, LowRank)
    assert block.factors.shape[1] == 12


@pytest.mark.parametrize("perturbation", ["full rank", "one entry"])
def test_nearly_low_rank_block_is_not_truncated(perturbation):
    generator = np.random.default_rng(2)
    matrix = make_random_block(generator, 600, 12)
    if perturbation == "full rank":
        matrix += 1e-3 * make_random_block(generator, 600, 600)
    else:
        matrix[[17, 403], [403, 17]] += 1e-4
    (block,) = assert_fit_matches_dense(matrix).blocks
    assert isinstance(block, Dense) or block.factors.shape[1] > 12


def test_input_matrix_is_not_modified():
    matrix = np.asfortranarray(make_random_block(np.random.default_rng(3), 50, 50))
    original = matrix.copy()
    assert_fit_matches_dense(matrix)
    assert (matrix == original).all()
    assert matrix.flags.writeable


def test_cut_selects_covariance_submatrix(small):
    matrix = reference.perturb_covariance(small, 0.3)
    cut = reference.replace_covariance(small, matrix).select(max_period=40, drop_hosts=["SIM02"])
    retained_mask = (~(small.rows["period"] >= 40) & (small.rows["host"] != "sim02")).to_numpy()
    np.testing.assert_allclose(
        cut.covariance.matrix(), matrix[np.ix_(retained_mask, retained_mask)], atol=1e-15
    )
    assert set(small.names) - set(cut.names) == {"mu_sim02"}
