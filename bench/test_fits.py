"""Whole fits: sampled, in closed form, and of the published variants."""

import timeit
from functools import partial

import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy import linalg

import fastladder as fl
from fastladder.studies.hyperparameters import fit_cases, load_published_fits
from peers import (
    ReferenceLadder,
    fit_block_diagonal,
    fit_dense,
    make_whitened_nuts,
    solve_normal_equations,
    solve_whitened,
)
from timing import Runner, restrict_cores


def test_effective_draws(r16, compare_speed, is_untimed):
    """Both start from the mode and its Hessian. Only fastladder's time includes diagnostics."""
    draws = 2000 if is_untimed else 10_000
    model = fl.Model(r16, robust=True)

    def compute_h0(points):
        return 10 ** (points[:, model.names.index(model.h0_parameter)] / 5)

    compare_speed(
        "Fit 44, warm-up included",
        Runner(
            "fastladder",
            lambda: model.fit(draws, threads=1),
            lambda fit: fit.h0[:2],
            work_units=lambda fit: fit.summary()["ess"]["H0"],
        ),
        Runner(
            "NumPyro NUTS, whitened",
            make_whitened_nuts(
                ReferenceLadder(model).compute_jax_log_posterior, *model.laplace, draws
            ),
            lambda points: (compute_h0(points).mean(), compute_h0(points).std()),
            work_units=lambda points: array_stats.ess(compute_h0(points)[None], method="bulk"),
            target=10,
            speedup_source="both",
        ),
        unit="effective draw of H0",
        atol=0.25,
    )


def get_moments(fit):
    return fit.summary()[["mean", "sd"]][:-1].T


@pytest.mark.parametrize(("structure", "target"), [("low rank", 2), ("blocks", 1), ("none", 1)])
def test_arrays_to_a_fit(r22, compare_speed, is_untimed, structure, target):
    if is_untimed and structure == "none":
        pytest.skip("the same code as for blocks")
    y, design, covariance = r22.y, r22.design.toarray(), r22.covariance.matrix()
    if structure != "low rank":
        sigma = np.sqrt(covariance.diagonal())
        factors = np.random.default_rng(0).standard_normal(covariance.shape) * sigma[:, None]
        covariance += (
            1e-3
            / len(y)
            * (factors @ factors.T)
            * (covariance != 0 if structure == "blocks" else 1)
        )
    compare_speed(
        f"R22 from arrays to a fit; structure: {structure}",
        Runner(
            "fastladder",
            lambda: fl.Model(fl.Ladder.from_matrices(y, design, covariance)).fit(),
            get_moments,
        ),
        *(
            Runner(
                name, partial(fit, y, design, covariance), target=target, speedup_source="algebra"
            )
            for name, fit in {
                "SciPy, by blocks": fit_block_diagonal,
                "SciPy Cholesky": fit_dense,
            }.items()
        ),
        unit="fit",
        rtol=1e-6,
    )


@pytest.fixture(scope="module")
def r22_cholesky_factor(r22):
    return np.linalg.cholesky(r22.covariance.matrix())


@pytest.mark.parametrize("selection", [None, "shared", "host"])
def test_gaussian_variant(r22, r22_cholesky_factor, compare_speed, selection):
    """A ladder caches its Gram matrix between fits, so the first peer is given that too."""
    design, y = (
        linalg.solve_triangular(r22_cholesky_factor, array, lower=True)
        for array in (fl.Model(r22, selection=selection).design.toarray(), r22.y)
    )
    gram, information_vector = design.T @ design, design.T @ y
    compare_speed(
        f"Gaussian variant of R22; selection: {selection}",
        Runner("fastladder", lambda: fl.Model(r22, selection=selection).fit(), get_moments),
        Runner(
            "LAPACK, same Gram matrix",
            lambda: solve_normal_equations(gram, information_vector),
            target=2,
        ),
        Runner(
            "NumPy, from whitened rows", lambda: solve_whitened(design, y), speedup_source="algebra"
        ),
        unit="fit",
        rtol=1e-6,
    )


def test_robust_r22(r22, compare_speed, is_untimed):
    def fit():
        return fl.Model(r22, robust=True, selection="shared").fit(
            1000 if is_untimed else 10_000, min_ess=0 if is_untimed else 10_000
        )

    compare_speed(
        "Robust R22 with selection, 10,000 effective draws, 2 cores",
        Runner("fastladder", fit),
        cores=2,
        limit=5,
    )


def test_all_79_fits(r11, r16, measure, is_untimed):
    cases = [(name, False) for name in load_published_fits().index]
    fit_cases(cases[::40])  # compiles
    if not is_untimed:
        with restrict_cores(2):
            seconds = timeit.timeit(lambda: fit_cases(cases), number=1)
        measure("The 79 published fits, 10,000 effective draws each, 2 cores", seconds, "s", 60)
