"""The ladder with all of Pantheon+: its log-posterior, a robust fit, loading, and Cobaya."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.polynomial import chebyshev
from scipy.linalg import blas

import fastladder as fl
from timing import Runner

SPEED_OF_LIGHT = 299_792.458
NODES = 16  # the minimum that keeps NumPy within 1e-5 mag
COSMOLOGIES = [(0.3, -0.9, -0.2), (0.35, -1.1, 0.3)]

pytestmark = pytest.mark.public_data("r22", "pantheon_plus")


@pytest.fixture(scope="module")
def ladder():
    return fl.load("r22", flow="pantheon_plus")


@pytest.fixture(scope="module")
def release():
    return Path(os.environ["FASTLADDER_DATA"], "pantheon_plus")


def make_log_distance(z):
    """Return a function from the cosmology to ln(H0 D_M / c) at ``z``, by quadrature."""
    end = np.log1p(z.max())
    nodes = chebyshev.chebpts1(24)
    x = end * (1 + nodes) / 2
    series = chebyshev.chebint(np.linalg.inv(chebyshev.chebvander(nodes, 23)), lbnd=-1, scl=end / 2)
    quadrature = chebyshev.chebvander(2 * np.log1p(z) / end - 1, 24) @ series * np.exp(x)
    matter, by_w0, by_wa = np.exp(3 * x), 3 * x, 3 * (x + np.expm1(-x))

    def log_distance(omega_m, w0, wa):
        dark = np.exp((1 + w0) * by_w0 + wa * by_wa)
        return np.log(quadrature @ (omega_m * matter + (1 - omega_m) * dark) ** -0.5)

    return log_distance


def is_in_bounds(theta, lower, upper):
    return ((theta >= lower) & (theta <= upper)).all()


def make_dense_posterior(model, magnitudes):
    """Return a log-posterior with the stars' normal equations and a dense supernova precision."""
    ladder = model.ladder
    supernovae = (ladder.rows["kind"] == "supernova").to_numpy()
    stars = ladder.subset(~supernovae)
    columns = np.array([ladder.names.index(name) for name in stars.names])
    equations = stars.equations
    precision = np.asfortranarray(np.linalg.inv(ladder.covariance.select_rows(supernovae).matrix()))
    design = ladder.design[np.flatnonzero(supernovae)]
    z = ladder.rows["redshift"].dropna().to_numpy()
    log_distance = make_log_distance(z)
    lower, upper = model.bounds.T

    def log_posterior(theta):
        if not is_in_bounds(theta, lower, upper):
            return -np.inf
        residuals = magnitudes[supernovae] - design @ theta[:-3]
        residuals[-len(z) :] -= 5 / np.log(10) * log_distance(*theta[-3:].tolist())
        chi2 = residuals @ blas.dsymv(1.0, precision, residuals)
        return -(chi2 + equations.compute_chi2(theta[columns])) / 2

    return log_posterior


def make_compressed_posterior(model, magnitudes):
    """Return a log-posterior with fastladder's compression: one column per Chebyshev node."""
    ladder = model.ladder
    z = ladder.rows["redshift"].dropna().to_numpy()
    end = np.log1p(z.max())
    nodes = chebyshev.chebpts1(NODES)
    at_nodes = np.expm1(end * (1 + nodes) / 2)
    interpolation = chebyshev.chebvander(2 * np.log1p(z) / end - 1, NODES - 1) @ np.linalg.inv(
        chebyshev.chebvander(nodes, NODES - 1)
    )
    columns = np.zeros((len(ladder.y), NODES))
    columns[ladder.flow_mask] = 5 / np.log(10) * interpolation
    y = magnitudes + columns @ np.log(at_nodes)
    y[ladder.flow_mask] -= 5 * np.log10(z)
    design = np.c_[ladder.design.toarray(), columns]
    log_distance = make_log_distance(at_nodes)
    centre = np.r_[model.laplace.point[:-3], log_distance(*model.laplace.point[-3:])]
    augmented_design = np.c_[design, y - design @ centre]
    eigenvalues, eigenvectors = np.linalg.eigh(
        augmented_design.T @ ladder.covariance.solve(augmented_design)
    )
    gram_sqrt = (eigenvectors * np.sqrt(eigenvalues.clip(0))).T
    factor = gram_sqrt[:, :-1].copy()
    target = gram_sqrt[:, -1] + factor @ centre
    lower, upper = model.bounds.T

    def log_posterior(theta):
        if not is_in_bounds(theta, lower, upper):
            return -np.inf
        point = np.concatenate([theta[:-3], log_distance(*theta[-3:].tolist())])
        residuals = target - factor @ point
        return -(residuals @ residuals) / 2

    return log_posterior


def test_log_posterior(ladder, release, compare_speed):
    model = fl.Model(ladder, expansion="w0wa")
    table = pd.read_csv(release / "Pantheon+SH0ES.dat", sep=r"\s+")
    flow = table[(table["IS_CALIBRATOR"] == 0) & (table["zHD"] > 0.01)]
    magnitudes = ladder.y.copy()
    magnitudes[ladder.flow_mask] = (
        flow["m_b_corr"] - 25 - 5 * np.log10(SPEED_OF_LIGHT * (1 + flow["zHEL"]))
    )
    theta, other = (np.r_[model.laplace.point[:-3], cosmology] for cosmology in COSMOLOGIES)

    def make_runner(name, function, **options):
        return Runner(
            name, lambda: function(theta), lambda value: value - function(other), **options
        )

    compare_speed(
        "w0wa log-posterior, R22 with all of Pantheon+",
        make_runner("fastladder", model.log_posterior),
        make_runner(
            "NumPy, dense",
            make_dense_posterior(model, magnitudes),
            target=100,
            speedup_source="both",
        ),
        make_runner(
            "NumPy, same compression", make_compressed_posterior(model, magnitudes), target=4
        ),
        atol=1e-3,
    )


@pytest.mark.parametrize("robust", [("cepheids", "anchors"), True], ids=str)
def test_robust_fit(ladder, compare_speed, measure, is_untimed, robust):
    fits = []

    def fit():
        model = fl.Model(ladder.with_data(ladder.y), robust=robust, expansion="w0wa")
        fits.append(model.fit(1000 if is_untimed else 10_000))
        return fits[-1]

    job = "Robust R22 with Pantheon+ and w0wa" + ("" if robust is True else ", Gaussian supernovae")
    runner = Runner("fastladder", fit)
    seconds = compare_speed(f"{job}: 10,000 draws", runner, cores=2, limit=5)
    effective = fits[-1].summary()["ess"]
    assert is_untimed or effective["H0"] >= 10_000
    if seconds:
        minimum_ess = effective[["Omega_m", "w0", "wa"]].min()
        measure(f"{job}: effective sample size of H0", effective["H0"], "effective draws")
        measure(f"{job}: minimum for Omega_m, w0 and wa", minimum_ess, "effective draws")


LOAD = """
import time
import fastladder as fl
fl.load("r22")
start = time.perf_counter()
fl.load("r22", flow="pantheon_plus")
print(time.perf_counter() - start)
"""


def test_loading(measure, is_untimed):
    """Time the load in a new process, after loading R22 alone has triggered the imports."""
    command = [sys.executable, "-c", LOAD]
    runs = [subprocess.check_output(command, text=True) for _ in range(1 if is_untimed else 3)]
    measure("Loading R22 with all of Pantheon+", min(map(float, runs)), "s", limit=1)


def test_cobaya(release, compare_speed, tmp_path, monkeypatch):
    """Time each ``logp``, including the lookup but not the computation of CAMB's distances."""
    cobaya = pytest.importorskip("cobaya")
    pytest.importorskip("camb")
    from cobaya.likelihoods.base_classes import SN

    directory = tmp_path / "data" / "sn_data"  # which Cobaya looks for, even when given other files
    directory.mkdir(parents=True)
    (directory / "version.dat").write_text(SN.install_options["github_release"])
    monkeypatch.setenv("COBAYA_PACKAGES_PATH", str(tmp_path))
    (tmp_path / "sn.dataset").write_text(
        f"data_file = {release}/Pantheon+SH0ES.dat\n"
        f"mag_covmat_file = {release}/Pantheon+SH0ES_STAT+SYS.cov\n"
    )

    def make_runner(label, name, options, **targets):
        magnitude = {"prior": {"min": -20, "max": -18}}
        info = {
            "theory": {"camb": {"path": "global"}},
            "likelihood": {name: options},
            "params": {"H0": 73.5, "ombh2": 0.0224, "omch2": 0.157, "Mb": magnitude},
        }
        model = cobaya.get_model(info)
        model.loglike({"Mb": -19.25})
        logp = model.likelihood[name].logp

        def compute_second_difference(
            middle,
        ):  # the slope depends on the release's rounding of its host distances
            return logp(Mb=-19.26) - 2 * middle + logp(Mb=-19.24)

        return Runner(label, lambda: logp(Mb=-19.25), compute_second_difference, **targets)

    ladder_options = {"data": "r22", "flow": "pantheon_plus"}
    peer_options = {"dataset_file": str(tmp_path / "sn.dataset"), "use_abs_mag": True}
    compare_speed(
        "Pantheon+SH0ES in Cobaya, theory excluded",
        make_runner("fastladder", "fastladder.samplers.CobayaLadder", ladder_options),
        make_runner(
            "sn.pantheonplusshoes",
            "sn.pantheonplusshoes",
            peer_options,
            target=10,
            speedup_source="algebra",
        ),
        rtol=1e-5,
    )
