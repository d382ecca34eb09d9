"""Mocks, null tests and scans of R22's size.

Runners that draw different random numbers must agree in their standard deviation. Peers are given
every factorisation.
"""

import time

import numpy as np
import pytest
from scipy import linalg, optimize

import fastladder as fl
from fastladder.ladder.predictive.estimators.factory import build_estimator
from fastladder.ladder.predictive.likelihood_ratio import LikelihoodRatioStatistic
from fastladder.linalg.covariance import LowRank
from fastladder_kernels.simulation import mocks as mock_kernels
from fastladder_kernels.solvers import refit as refit_kernels
from peers import ReferenceLadder
from reference.ladder import replace_covariance
from timing import Runner

BATCH_SIZE = 256


def make_generator():
    return np.random.Generator(np.random.SFC64(0))  # NumPy's fastest


def draw_parameters(fit, random):
    mode, covariance = fit.model.laplace
    return mode + random.standard_normal((BATCH_SIZE, len(mode))) @ np.linalg.cholesky(covariance).T


def make_dense_sampler(fit):
    ladder, random = fit.model.ladder, make_generator()
    cholesky_factor, design = (
        np.asfortranarray(np.linalg.cholesky(ladder.covariance.matrix())),
        ladder.design.toarray(),
    )

    def draw():
        whitened = random.standard_normal((BATCH_SIZE, len(cholesky_factor)))
        return (
            linalg.blas.dtrmm(1, cholesky_factor, whitened.T, lower=True, overwrite_b=True).T
            + draw_parameters(fit, random) @ design.T
        )

    return draw


def make_low_rank_sampler(fit):
    """Return a sampler with factors for each low-rank block, and a Cholesky factor for the rest."""
    ladder, random = fit.model.ladder, make_generator()
    splits = fit.model.variant(robust="cepheids").likelihood.noise.splits
    independent_variance, columns = ladder.covariance.variances.copy(), [ladder.design.toarray()]
    dense_blocks = []
    for index, block in enumerate(ladder.covariance.blocks):
        # The small blocks of Cepheids are stored dense, but have low rank too.
        if isinstance(block, LowRank):
            independent_variance[block.rows], factors = block.independent_variance, block.factors
        elif split := splits.get(index):
            independent_variance[block.rows], factors = (
                split.independent_variance,
                split.factors.toarray(),
            )
        else:
            independent_variance[block.rows] = 1.0
            dense_blocks.append(
                (block.rows, np.asfortranarray(np.linalg.cholesky(block.to_dense())))
            )
            continue
        columns.append(np.zeros((len(independent_variance), factors.shape[1])))
        columns[-1][block.rows] = factors
    matrix, scale, rank = (
        np.asfortranarray(np.hstack(columns)),
        np.sqrt(independent_variance),
        sum(c.shape[1] for c in columns[1:]),
    )

    def draw():
        data = random.standard_normal((BATCH_SIZE, len(independent_variance)))
        data *= scale
        for rows, cholesky_factor in dense_blocks:
            noise = data.take(rows, axis=1).T
            data[:, rows] = linalg.blas.dtrmm(
                1, cholesky_factor, noise, lower=True, overwrite_b=True
            ).T
        weights = np.hstack(
            [draw_parameters(fit, random), random.standard_normal((BATCH_SIZE, rank))]
        )
        return linalg.blas.dgemm(1, matrix, weights.T, 1, data.T, overwrite_c=True).T

    return draw


def compute_mean_sd(data):
    return data.std(axis=0).mean()


def test_whole_mocks(r22, compare_speed):
    fit = fl.Model(r22).fit()
    compare_speed(
        "Whole correlated mocks, R22",
        Runner("fastladder", lambda: fit.simulate(BATCH_SIZE), compute_mean_sd, BATCH_SIZE),
        Runner(
            "NumPy, dense factor", make_dense_sampler(fit), compute_mean_sd, BATCH_SIZE, 30, "both"
        ),
        Runner(
            "NumPy, given the low rank", make_low_rank_sampler(fit), compute_mean_sd, BATCH_SIZE, 4
        ),
        unit="mock",
        rtol=0.01,
    )


def test_mocks_without_structure(r22, compare_speed, is_untimed):
    if is_untimed:
        pytest.skip("slow to set up, and its runners are those of the whole mocks")
    root = (
        make_generator().standard_normal((len(r22.y),) * 2)
        * np.sqrt(r22.covariance.variances)[:, None]
    )
    fit = fl.Model(
        replace_covariance(r22, r22.covariance.matrix() + 1e-3 / len(root) * root @ root.T)
    ).fit()
    compare_speed(
        "Whole mocks, no structure",
        Runner("fastladder", lambda: fit.simulate(BATCH_SIZE), compute_mean_sd, BATCH_SIZE),
        Runner("NumPy, dense factor", make_dense_sampler(fit), compute_mean_sd, BATCH_SIZE, 1),
        unit="mock",
        rtol=0.01,
    )


def test_gaussian_null(r22, compare_speed, is_untimed):
    model, count = fl.Model(r22, selection="shared"), 5000 if is_untimed else 200_000
    cholesky_factor, column, random = (
        np.linalg.cholesky(r22.covariance.matrix()),
        r22.names.index("5logH0"),
        make_generator(),
    )
    whitened = linalg.solve_triangular(cholesky_factor, model.design.toarray(), lower=True)
    weights = np.column_stack(
        [np.linalg.pinv(design)[column] for design in (whitened, whitened[:, :-1])]
    )
    fit, buffer = model.variant(selection=None).fit(), np.empty((32, len(cholesky_factor)))
    mean, sd = fit.estimate("5logH0")[:2]

    def run_numpy_null():
        noise = np.vstack([random.standard_normal(out=buffer) @ weights for _ in range(160)])
        return np.subtract(*10 ** ((random.normal(mean, sd, len(noise)) + noise.T) / 5))

    compare_speed(
        "Gaussian null test, R22",
        Runner("fastladder", lambda: fl.null_test(model, count, threads=1).delta_h0, np.std, len),
        Runner("NumPy, projected", run_numpy_null, np.std, len, 10),
        unit="mock",
        rtol=0.05,
    )


@pytest.fixture(scope="module")
def robust():
    return fl.Model(fl.simulate_ladder(cepheids=3450, outliers=0.03), robust=True)


class ReferenceRefit:
    """L-BFGS in coordinates that the data's Hessian whitens, as in fastladder's refits.

    It stops at a similar distance from the mode, where the whitened gradient is ``precision``.
    """

    def __init__(self, model, precision):
        self.reference = ReferenceLadder(model)
        self.root = np.linalg.cholesky(model.laplace.covariance)
        self.options = {"gtol": precision / 2, "ftol": 1e-14}  # gtol is of the largest entry

    def __call__(self, y, start):
        """Return the mode, and twice the unnormalised log-posterior at it."""
        reference, root = self.reference, self.root
        whitened = (y / reference.sigma)[reference.order]

        def compute_objective(point):
            value, gradient = reference.value_and_gradient(start + root @ point, whitened)
            return -value, -gradient @ root

        result = optimize.minimize(
            compute_objective, 0 * start, jac=True, method="L-BFGS-B", options=self.options
        )
        return start + root @ result.x, -2 * (result.fun + reference.constant)


@pytest.mark.parametrize(("noise", "name"), [("residuals", "data's"), ("model", "model's")])
def test_robust_refit(robust, compare_speed, noise, name):
    data = robust.fit(1000).simulate(32, noise=noise)
    estimator, peer = build_estimator(robust, robust.names), ReferenceRefit(robust, 1e-4)
    compare_speed(
        f"Robust refit of a mock with the {name} noise, R22's size",
        Runner("fastladder", lambda: estimator(data).stack_parameters(), work_units=len),
        Runner(
            "SciPy L-BFGS, whitened",
            lambda: [peer(y, robust.laplace.point)[0] for y in data],
            work_units=len,
            target=40,
            speedup_source="both",
        ),
        unit="refit",
        atol=1e-4,
    )


@pytest.mark.parametrize("robust_kinds", [("cepheids", "anchors"), True], ids=str)
def test_robust_null(r22, compare_speed, is_untimed, robust_kinds):
    """Time the complete call, including the fit from which the mocks are drawn."""
    model = fl.Model(r22, robust=robust_kinds, selection="shared")
    count = 100 if is_untimed else 30_000
    compare_speed(
        "Robust null test, R22" + ("" if robust_kinds is True else ", Gaussian supernovae"),
        Runner(
            "fastladder", lambda: fl.null_test(model, count, threads=1).delta_h0, work_units=len
        ),
        unit="mock",
        limit=128e-6,
    )


def compute_step(rows, x):
    return rows["period"] > x


def test_gaussian_scan(r22, compare_speed, is_untimed):
    model, grid = fl.Model(r22), np.geomspace(6, 80, 100)
    count = 20_000 if is_untimed else 10**6
    cholesky_factor = np.linalg.cholesky(r22.covariance.matrix())
    columns = np.column_stack([compute_step(r22.rows, x) for x in grid]).astype(float)
    basis = np.linalg.qr(
        linalg.solve_triangular(cholesky_factor, r22.design.toarray(), lower=True)
    )[0]
    whitened = linalg.solve_triangular(cholesky_factor, columns, lower=True)
    whitened -= basis @ (basis.T @ whitened)
    whitened /= np.linalg.norm(whitened, axis=0)
    random, buffer = make_generator(), np.empty((128, len(cholesky_factor)))

    def draw_full_mocks():  # already whitened, so they need no covariance
        batches = (random.standard_normal(out=buffer) @ whitened for _ in range(20))
        return np.concatenate([(scores**2).max(axis=1) for scores in batches])

    variances, eigenvectors = np.linalg.eigh(whitened.T @ whitened)
    covariance_sqrt = (eigenvectors * np.sqrt(variances.clip(0))).T

    def draw_scores():
        batches = (random.standard_normal((512, len(grid))) @ covariance_sqrt for _ in range(40))
        return np.concatenate([(scores**2).max(axis=1) for scores in batches])

    def run_scan():
        return fl.scan(model, compute_step, grid, count, threads=1).largest_chi2

    compare_speed(
        "Gaussian scan of 100 values, R22",
        Runner("fastladder", run_scan, np.mean, len),
        Runner(
            "NumPy, projected columns times whole mocks", draw_full_mocks, np.mean, len, 10, "both"
        ),
        Runner("NumPy, given the joint distribution", draw_scores, np.mean, len, 2),
        unit="mock",
        rtol=0.05,
    )


def test_gaussian_scan_on_two_cores(r22, compare_speed, is_untimed):
    model, grid = fl.Model(r22), np.geomspace(6, 80, 100)
    compare_speed(
        "Gaussian scan of 100 values, 1,000,000 mocks, two threads",
        Runner(
            "fastladder",
            lambda: (
                fl.scan(model, compute_step, grid, 1000 if is_untimed else 10**6, threads=2).best
            ),
        ),
        cores=2,
        limit=5.0,
    )


def test_robust_scan(robust, compare_speed, is_untimed):
    """Time fastladder's complete call. The peer is given the mocks and each model's Hessian."""
    grid = np.geomspace(6, 80, 3 if is_untimed else 30)
    data = robust.fit().simulate(4, noise="residuals")
    base = ReferenceRefit(robust, 1e-4)
    models = (robust.variant(columns={"step": compute_step(robust.ladder.rows, x)}) for x in grid)
    alternatives = [ReferenceRefit(model, 3e-3) for model in models]

    def compute_largest_delta_chi2(y):
        mode, maximum = base(y, robust.laplace.point)
        return max(refit(y, np.r_[mode, 0.0])[1] for refit in alternatives) - maximum

    def run_scan():
        return fl.scan(
            robust, compute_step, grid, 8 if is_untimed else 10**4, threads=1
        ).largest_chi2

    compare_speed(
        "Robust scan of 30 values, R22's size",
        Runner("fastladder", run_scan, lambda delta_chi2: delta_chi2[: len(data)], len),
        Runner(
            "SciPy L-BFGS, whitened",
            lambda: [compute_largest_delta_chi2(y) for y in data],
            work_units=len,
            target=30,
            speedup_source="both",
        ),
        unit="mock",
        atol=1e-3,
    )


@pytest.mark.parametrize(("robust", "count"), [(False, 8192), (True, 256)])
def test_serial_fraction(r22, measure, monkeypatch, robust, count):
    """Measure the fraction of a chunk's time that holds the GIL. 16 threads need less than 1/16."""
    base = fl.Model(r22, robust=robust)
    mocks = fl.Mocks(base.fit(1000), noise="residuals")
    statistic = LikelihoodRatioStatistic(base, [base.variant(selection="shared")]).bind_mocks(mocks)
    kernel_seconds = []

    def wrap_with_timer(kernel):
        def call(*arguments):
            start = time.thread_time()
            kernel(*arguments)
            kernel_seconds.append(time.thread_time() - start)

        return call

    for module, name in (
        (mock_kernels, "simulate_mocks"),
        (mock_kernels, "project_mocks"),
        (refit_kernels, "refit_batch"),
    ):
        monkeypatch.setattr(module, name, wrap_with_timer(getattr(module, name)))
    fractions = []
    for _ in range(5):
        kernel_seconds.clear()
        start = time.thread_time()
        statistic(count, 0, 0)
        fractions.append(1 - sum(kernel_seconds) / (time.thread_time() - start))
    assert kernel_seconds
    name = "robust" if robust else "Gaussian"
    measure(
        f"Serial fraction of a chunk of a {name} null test",
        100 * np.median(fractions),
        "%",
        100 / 16,
    )


@pytest.mark.parametrize(("robust", "count"), [(False, 10**6), (True, 30_000)])
def test_two_threads(r22, compare_speed, is_untimed, robust, count):
    model, count = (
        fl.Model(r22, robust=robust, selection="shared"),
        count // (100 if is_untimed else 1),
    )
    compare_speed(
        f"{'Robust' if robust else 'Gaussian'} null test, R22, {count:,} mocks, two threads",
        Runner(
            "fastladder", lambda: fl.null_test(model, count, threads=2).delta_h0, work_units=len
        ),
        Runner(
            "one thread",
            lambda: fl.null_test(model, count, threads=1).delta_h0,
            work_units=len,
            target=1.8,
            speedup_source="threads",
        ),
        unit="mock",
        rtol=0,
        cores=2,
    )
