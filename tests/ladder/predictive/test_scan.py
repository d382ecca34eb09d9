"""Scans, against a NumPy reference and against models that are built for each mock."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

import fastladder as fl
from fastladder.ladder.predictive.screening import RefitScreen

GRID = np.linspace(8, 50, 15)


def step(rows, x):
    return rows["period"] > x


def add_step(model, x):
    return model.variant(columns={"step": lambda rows: step(rows, x)})


@pytest.mark.parametrize(
    "options",
    [{}, {"distance_prior": "volume", "priors": {"b_W": fl.Normal(-3.2, 0.02)}}],
    ids=["flat", "priors"],
)
def test_gaussian_scan_matches_numpy_reference(small, options):
    model = fl.Model(small, **options)
    result = fl.scan(model, step, GRID, 100_000)
    whitening = np.linalg.inv(np.linalg.cholesky(small.covariance.matrix()))
    data = np.vstack([small.y, model.fit().simulate(10_000, seed=1)]) @ whitening.T
    delta_chi2 = []
    for x, row in result.table.iterrows():
        alternative = add_step(model, x)
        design, prior = whitening @ alternative.design.toarray(), alternative.prior
        covariance = np.linalg.inv(design.T @ design + np.diag(prior.precision))
        modes = (
            data @ design + prior.log_density_slope + prior.precision * prior.mean
        ) @ covariance
        delta_chi2.append(modes[:, -1] ** 2 / covariance[-1, -1])
        h0 = 10 ** (modes[0, alternative.names.index("5logH0")] / 5)
        expected = modes[0, -1], covariance[-1, -1] ** 0.5, delta_chi2[-1][0], h0
        np.testing.assert_allclose(row, expected, rtol=1e-6)
    observed, mocks = np.array(delta_chi2)[:, 0], np.array(delta_chi2)[:, 1:]
    assert result.best == GRID[observed.argmax()]
    local_p_value = np.mean(mocks[observed.argmax()] > observed.max())
    assert result.local_p_value == pytest.approx(
        local_p_value, abs=4 * (local_p_value / 10_000) ** 0.5
    )
    assert result.global_p_value == pytest.approx(np.mean(mocks.max(0) > observed.max()), abs=0.017)
    assert stats.ks_2samp(result.largest_chi2, mocks.max(axis=0)).pvalue > 1e-3


def test_global_p_value_is_uniform_on_null_data(small):
    model = fl.Model(small)
    scans = [
        fl.scan(model.with_data(y), step, GRID[::2], 999, seed=k, threads=1)
        for k, y in enumerate(fl.Mocks(model).draw(120, seed=9))
    ]
    assert stats.kstest([result.global_p_value for result in scans], "uniform").pvalue > 0.01
    assert stats.kstest([result.local_p_value for result in scans], "uniform").pvalue < 1e-6


def test_robust_scan_matches_direct_fits(small):
    model = fl.Model(small, robust=True)
    result = fl.scan(model, step, GRID[::4], 20, seed=2)

    def compute_objective(variant):
        return 2 * variant.log_likelihood(variant.laplace.point) - variant.prior.compute_chi2(
            variant.laplace.point
        )

    def compute_delta_chi2(y):
        null_model = model.with_data(y)
        return [
            compute_objective(add_step(null_model, x)) - compute_objective(null_model)
            for x in GRID[::4]
        ]

    np.testing.assert_allclose(result.table["delta_chi2"], compute_delta_chi2(small.y), atol=1e-6)
    best = add_step(model, result.best).fit(1000).mode
    np.testing.assert_allclose(
        result.table.loc[result.best, ["amplitude", "H0"]], best[["step", "H0"]], 1e-4
    )
    mocks = model.fit(seed=2).simulate(2, seed=2, start=18, noise="residuals")
    np.testing.assert_allclose(
        result.largest_chi2[18:], [max(compute_delta_chi2(y)) for y in mocks], atol=1e-5
    )
    assert result.local_p_value <= result.global_p_value


@pytest.mark.parametrize("robust", [False, True])
def test_result_is_independent_of_threads_executor_and_resuming(small, robust, tmp_path):
    model = fl.Model(small, robust=robust)
    expected = fl.scan(model, step, GRID[::4], 200, threads=1).largest_chi2
    with ThreadPoolExecutor(2) as pool:
        result = fl.scan(model, step, GRID[::4], 200, executor=pool, chunk=37, out=tmp_path)
    assert (result.largest_chi2 == expected).all()
    max(tmp_path.glob("chunks/*.npy")).unlink()
    assert (fl.scan(model, step, GRID[::4], 200, out=tmp_path).largest_chi2 == expected).all()
    assert fl.load_mocks(tmp_path).result["global_p_value"] == result.global_p_value
    with pytest.raises(fl.InputError, match="other settings"):
        fl.scan(model, lambda rows, x: step(rows, x + 5), GRID[::4], 200, out=tmp_path)


def test_redundant_columns_are_skipped(small):
    model = fl.Model(small)
    result = fl.scan(model, step, [0.0, 20.0, 1e4], 100)  # all, some and none of the stars
    assert result.table["delta_chi2"].isna().tolist() == [True, False, True]
    assert len(fl.plots.scan(result).axes) == 4
    with pytest.raises(fl.InputError, match="holds already"):
        fl.scan(model, step, [1e4])


@pytest.mark.parametrize(
    ("column", "grid", "message"),
    [
        (lambda rows, x: rows["period"] - x, [10], "x = 10"),
        (lambda rows, x: [x], [10], "each of the"),
        (step, [], "grid"),
        (step, [np.nan], "grid"),
        ("period", [10], "function"),
    ],
)
def test_invalid_input_raises(small, column, grid, message):
    with pytest.raises(fl.InputError, match=message):
        fl.scan(fl.Model(small), column, grid)


@pytest.mark.parametrize("noise", ["residuals", "model"])
def test_screening_preserves_largest_delta_chi2(monkeypatch, noise):
    model = fl.Model(fl.simulate_ladder(hosts=4, cepheids=1200), robust="cepheids")
    screened = fl.scan(model, step, GRID, 300, noise=noise)
    monkeypatch.setattr(RefitScreen, "supports_model", lambda null_model: False)
    unscreened = fl.scan(model, step, GRID, 300, noise=noise)
    assert (screened.largest_chi2 == unscreened.largest_chi2).all()
    assert screened.local_p_value == unscreened.local_p_value


def test_scan_supports_priors_and_fixed_values(small):
    model = fl.Model(small, fixed={"Z_W": -0.2}, priors={"H0": fl.Normal(70, 2)})
    result = fl.scan(model, step, GRID[::4], 50)
    expected = add_step(model, result.best).fit(1000).mode[["step", "H0"]]
    np.testing.assert_allclose(result.table.loc[result.best, ["amplitude", "H0"]], expected, 1e-4)


def test_scan_command_matches_function(cli, small, tmp_path):
    fl.export_ladder(small, tmp_path / "data")
    arguments = "scan", tmp_path / "data" / "ladder.toml", "--grid", "8:50:15", "--mocks", 1000
    record = json.loads(cli(*arguments, "--json", "--out", tmp_path / "out").stdout)
    expected = fl.scan(fl.Model(small), step, GRID, 1000)
    assert record["best"] == expected.best
    assert record["global_p_value"] == pytest.approx(expected.global_p_value, abs=0.002)
    assert {"scan.csv", "scan.png"} <= {path.name for path in (tmp_path / "out").iterdir()}
    assert "Best bend" in cli(*arguments, "--shape", "bend").stdout
    assert "LOW:HIGH:COUNT" in cli("scan", "--grid", "8:50").stderr
