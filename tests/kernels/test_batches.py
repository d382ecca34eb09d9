"""Batches of a quadratic form, and sparse designs, against NumPy."""

import numpy as np
import pytest
from scipy import sparse

import fastladder as fl
from fastladder.inference.density import LogDensity
from fastladder.linalg.covariance import compute_weighted_gram, multiply_sparse, multiply_transposed
from fastladder_kernels import evaluation
from fastladder_kernels.terms.quadratic import make_quadratic_term


@pytest.mark.parametrize("columns", [np.arange(19), np.arange(11), np.arange(1, 19, 2)], ids=len)
@pytest.mark.parametrize("order", ["C", "F"])
def test_batch_equals_single_points_bitwise(columns, order):
    generator = np.random.default_rng(0)
    centre, linear, *factor = generator.normal(size=(30, len(columns)))
    precision = np.transpose(factor) @ factor
    first = make_quadratic_term(np.array([0]), np.zeros(1), 2.0, np.ones(1), np.zeros((1, 1)))
    density = LogDensity(19, [first, make_quadratic_term(columns, centre, 1.0, linear, precision)])
    points = generator.normal(size=(7, 19)).copy(order)
    points[2, 18] = np.nan
    points[5, 1] = 1e200
    actual = np.empty(7)
    evaluation.evaluate_batch(density, points, actual)
    np.testing.assert_array_equal(actual, [density.evaluate(point) for point in points])

    finite_rows = [0, 1, 3, 4, 6]
    offsets = points[finite_rows][:, columns] - centre
    expected = (
        3 + points[finite_rows, 0] + offsets @ linear - np.vecdot(offsets @ precision, offsets) / 2
    )
    np.testing.assert_allclose(actual[finite_rows], expected, rtol=1e-12)
    assert (actual[[2, 5]] == -np.inf).all()


@pytest.mark.parametrize("fill_fraction", [0.05, 0.6, 1.0])
@pytest.mark.parametrize("column_count", [5, 27, 64, 131])
def test_sparse_products_match_dense(fill_fraction, column_count):
    generator = np.random.default_rng(0)
    design = generator.normal(size=(40, column_count)) * (
        generator.random((40, column_count)) < fill_fraction
    )
    design[3, -1] = -5e-324
    weights = generator.random(40) * (np.arange(40) > 2)
    matrix = fl.Ladder.from_matrices(weights, design, np.ones(40)).design
    assert (matrix != sparse.csr_array(design)).nnz == 0
    assert matrix.nnz == np.count_nonzero(design)
    point = generator.random(column_count)
    np.testing.assert_allclose(multiply_sparse(matrix, point), design @ point, atol=1e-13)
    np.testing.assert_allclose(multiply_transposed(weights, matrix), weights @ design, atol=1e-13)
    np.testing.assert_allclose(
        compute_weighted_gram(matrix, weights), design.T * weights @ design, atol=1e-13
    )
