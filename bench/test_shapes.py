"""Sizes and shapes that the kernels were not tuned to, against the best NumPy form of each."""

from functools import partial

import numpy as np
import pytest
from scipy import linalg, sparse

import fastladder as fl
from peers import ReferenceLadder, fit_dense, solve_normal_equations, solve_whitened
from timing import Runner


def simulate_shuffled_ladder():
    ladder = fl.simulate_ladder()
    order = np.random.default_rng(0).permutation(len(ladder.y))
    parts = ladder.y[order], ladder.design[order], ladder.covariance.variances[order]
    return fl.Ladder.from_matrices(*parts, ladder.names, ladder.rows.iloc[order])


def simulate_dense_ladder(columns):
    generator = np.random.default_rng(0)
    design = generator.standard_normal((3130, columns))
    return fl.Ladder.from_matrices(
        generator.standard_normal(3130) + 9 * design[:, -1], design, np.ones(3130)
    )


SHAPES = {
    "a tenth of the size": partial(fl.simulate_ladder, hosts=4, cepheids=313),
    "ten times the size": partial(fl.simulate_ladder, hosts=370, cepheids=31_300),
    "1000 tiny hosts": partial(fl.simulate_ladder, hosts=1000, cepheids=4000),
    "one huge host": partial(fl.simulate_ladder, hosts=1, cepheids=31_300),
    "half outliers": partial(fl.simulate_ladder, outliers=0.5),
    "shuffled rows": simulate_shuffled_ladder,
    "50 dense columns": partial(simulate_dense_ladder, 50),
    "300 dense columns": partial(simulate_dense_ladder, 300),
}
LARGE = {"ten times the size", "1000 tiny hosts", "one huge host", "300 dense columns"}
MAX_SPARSE_DENSITY = 0.1  # the non-zero fraction below which a sparse peer is timed too


@pytest.fixture(scope="module", params=SHAPES)
def shape(request, is_untimed):
    if is_untimed and request.param in LARGE:
        pytest.skip("the smaller shapes show that this runs")
    return request.param, SHAPES[request.param]()


def test_robust_gradient(shape, compare_speed):
    name, ladder = shape
    model = fl.Model(ladder, robust=True)
    theta, reference = model.initial_points(1)[0], ReferenceLadder(model)
    compare_speed(
        f"HP value and gradient: {name}",
        Runner("fastladder", lambda: model.log_posterior_and_gradient(theta), np.hstack),
        Runner(
            "NumPy, SciPy",
            lambda: reference.value_and_gradient(theta, reference.whitened_y),
            np.hstack,
            target=2,
            speedup_source="both",
        ),
        atol=1e-3,
    )


def test_gaussian_batch(shape, compare_speed):
    name, ladder = shape
    model = fl.Model(ladder)
    points, mode = model.initial_points(128), model.laplace.point
    maximum = model.log_likelihood(mode)
    factor = np.asfortranarray(linalg.cholesky(ladder.equations.matrix / 2))
    sparse_factor = sparse.csr_array(factor)

    def evaluate_dense():
        whitened = linalg.blas.dtrmm(1, factor, (points - mode).T, overwrite_b=True).T
        return maximum - np.vecdot(whitened, whitened)

    def evaluate_sparse():
        whitened = sparse_factor @ (points - mode).T
        return maximum - np.einsum("ij,ij->j", whitened, whitened)

    peers = {"NumPy, quadratic form": evaluate_dense}
    if sparse_factor.nnz < MAX_SPARSE_DENSITY * factor.size:
        peers["SciPy, sparse form"] = evaluate_sparse
    compare_speed(
        f"Gaussian likelihood, batch of 128: {name}",
        Runner("fastladder", lambda: model.log_likelihood(points), work_units=128),
        *(Runner(peer, run, work_units=128, target=1) for peer, run in peers.items()),
        unit="point",
    )


def test_gaussian_fit(shape, compare_speed):
    name, ladder = shape
    y, design, variances = ladder.y, ladder.design.toarray(), ladder.covariance.variances

    def solve_dense():
        scale = variances**-0.5
        return solve_whitened(design * scale[:, None], y * scale)[0]

    def solve_sparse():
        scale = variances**-0.5
        used = np.flatnonzero(design != 0)
        rows, columns = np.divmod(used, design.shape[1])
        whitened = sparse.csr_array(
            (design.take(used) * scale[rows], (rows, columns)), design.shape
        )
        return solve_normal_equations((whitened.T @ whitened).toarray(), whitened.T @ (y * scale))[
            0
        ]

    peers = {"NumPy": solve_dense}
    if ladder.design.nnz < MAX_SPARSE_DENSITY * design.size:
        peers["SciPy, sparse"] = solve_sparse
    compare_speed(
        f"Arrays to a Gaussian fit: {name}",
        Runner(
            "fastladder",
            lambda: fl.Model(fl.Ladder.from_matrices(y, design, variances)).fit(),
            lambda fit: fit.model.laplace.point,
        ),
        *(Runner(peer, run, target=1, speedup_source="algebra") for peer, run in peers.items()),
        unit="fit",
        atol=1e-6,
    )


@pytest.mark.parametrize("rows", [350, 1100])
def test_dense_covariance(compare_speed, rows):
    ladder = fl.simulate_ladder(hosts=rows // 80, cepheids=rows)
    y, design = ladder.y, ladder.design.toarray()
    factors = np.random.default_rng(0).standard_normal((len(y), len(y)))
    covariance = np.diag(ladder.covariance.variances) + 1e-3 / rows * factors @ factors.T
    compare_speed(
        f"Arrays to a Gaussian fit: dense covariance, {rows} Cepheids",
        Runner(
            "fastladder",
            lambda: fl.Model(fl.Ladder.from_matrices(y, design, covariance)).fit(),
            lambda fit: fit.model.laplace.point,
        ),
        Runner(
            "SciPy Cholesky",
            lambda: fit_dense(y, design, covariance)[0],
            target=1,
            speedup_source="algebra",
        ),
        unit="fit",
        atol=1e-6,
    )
