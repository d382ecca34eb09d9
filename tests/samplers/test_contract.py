"""The guarantees that a model's callables give every sampler."""

import multiprocessing
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from arviz_stats.base import array_stats
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.mathtext import MathTextParser
from numba.core import event
from scipy import special, stats

import fastladder as fl
from fastladder.formatting import format_latex_label
from fastladder.inference.chains import Chains
from fastladder.inference.priors import Prior

CALLABLES = ["log_likelihood", "log_prior", "log_posterior", "prior_transform"]


def make_points(model, name, n):
    if name == "prior_transform":
        return np.random.default_rng(0).random((n, model.ndim))
    return model.initial_points(n)


def make_read_only(points):
    points = points.copy()
    points.flags.writeable = False
    return points


def make_unaligned(points):
    return np.frombuffer(b"." + points.tobytes(), offset=1).reshape(points.shape)


@pytest.mark.parametrize("name", CALLABLES)
def test_single_points_match_batch(complex_model, name):
    function, points = getattr(complex_model, name), make_points(complex_model, name, 3)
    original, batched = points.copy(), function(points)
    singles = [function(point) for point in points]
    np.testing.assert_array_equal(singles, batched)
    np.testing.assert_array_equal(function(points[:1]), batched[:1], strict=True)
    np.testing.assert_array_equal(points, original)
    assert type(singles[0]) is (np.ndarray if name == "prior_transform" else float)
    for invalid in (points.T, points[0, 1:], points[None], 1.0):
        with pytest.raises(ValueError, match="must have shape"):
            function(invalid)


@pytest.mark.parametrize("name", [*CALLABLES, "log_posterior_and_gradient"])
@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.astype(">f8"),
        lambda x: x.astype(np.float32),
        lambda x: x.round().astype(np.int32),
        lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
        np.asfortranarray,
        make_read_only,
        make_unaligned,
        np.ndarray.tolist,
    ],
    ids=["big-endian", "float32", "int", "strided", "Fortran", "read-only", "unaligned", "list"],
)
def test_callable_accepts_any_array_without_compiling(robust, name, convert):
    function, points = getattr(robust, name), make_points(robust, name, 4)
    function(points)
    with event.install_recorder("numba:compile") as compilations:
        for converted in (convert(points), convert(points[0])):
            contiguous = np.array(converted, dtype=float, order="C")
            np.testing.assert_equal(function(converted), function(contiguous))
    assert not compilations.buffer


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_parameter_affects_only_its_row(complex_model, value):
    finite_points = complex_model.initial_points(2 * complex_model.ndim)
    points = finite_points.copy()
    np.fill_diagonal(points[::2], value)
    for function in (
        complex_model.log_likelihood,
        complex_model.log_prior,
        complex_model.log_posterior,
    ):
        assert (function(points)[::2] == -np.inf).all()
        np.testing.assert_array_equal(function(points)[1::2], function(finite_points)[1::2])
    assert not complex_model.log_posterior_and_gradient(points)[1][::2].any()


@given(st.floats(0, 1))
def test_normal_quantiles_match_scipy(unit):
    prior = Prior(1)
    prior.set(0, fl.Normal(0.0, 1.0))
    units = np.array([0, 1e-300, 1e-12, 0.07, 0.08, unit, unit**30, 0.93, 1 - 1e-15, 1])[:, None]
    np.testing.assert_allclose(
        prior.make_transform().transform(units), special.ndtri(units), rtol=4e-15
    )


def test_prior_transform_matches_log_prior(complex_model):
    """A quantile function's derivative is one over the density, and it spans the range."""
    unit = np.random.default_rng(1).uniform(0.01, 0.99, (20, complex_model.ndim))
    transform = complex_model.prior_transform
    derivatives = (transform(unit + 1e-6) - transform(unit - 1e-6)) / 2e-6
    np.testing.assert_allclose(
        -np.log(derivatives).sum(1), complex_model.log_prior(transform(unit)), 1e-6
    )
    extremes = transform(np.outer([0, 1], np.ones(complex_model.ndim)))
    np.testing.assert_allclose(extremes.T, complex_model.bounds, rtol=1e-13)


def test_prior_transform_uses_user_priors(tiny):
    model = fl.Model(tiny, priors={"M_B": fl.Normal(-19.3, 0.2), "b_W": fl.Range(-4, -3)})
    theta = dict(zip(model.names, model.prior_transform(np.full(model.ndim, 0.1)), strict=True))
    assert theta["M_B"] == pytest.approx(stats.norm(-19.3, 0.2).ppf(0.1))
    assert theta["b_W"] == pytest.approx(-3.9)


def test_uncompiled_model_is_thread_safe(complex_model):
    points, model = complex_model.initial_points(64), complex_model.variant()

    def evaluate(_):
        singles = [model.log_posterior(point) for point in points]
        return singles, model.log_posterior(points), model.log_posterior_and_gradient(points)[1]

    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(evaluate, range(64)))
    for result in results:
        np.testing.assert_equal(result, evaluate(0))
    np.testing.assert_array_equal(results[0][0], complex_model.log_posterior(points))


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_pool_forks_after_threaded_mocks(small, robust):
    fl.null_test(fl.Model(small, selection="shared"), mocks=50_000, threads=2)
    points = robust.initial_points(8)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        values = pool.map_async(robust.log_posterior, points).get(timeout=60)
    np.testing.assert_array_equal(values, robust.log_posterior(points))


def test_pickles_are_small_and_reproduce_values_in_new_process(example, run_python, tmp_path):
    model = fl.Model(example.subset(np.ones(len(example.y), bool)), robust=True)
    theta, unit = model.initial_points(3), make_points(model, "prior_transform", 3)
    unconstrained = fl.samplers.Unconstrained(model)
    jobs = [
        (model.log_posterior, theta),
        (model.prior_transform, unit),
        (unconstrained.log_density, unit),
    ]
    assert max(len(pickle.dumps(item)) for item in [model, *jobs]) < 1_000_000
    (tmp_path / "jobs").write_bytes(pickle.dumps((model, jobs)))
    script = """if True:
        import pickle, sys
        model, jobs = pickle.load(open(sys.argv[1], "rb"))
        jobs.append((model.log_posterior, model.initial_points(3)))
        print([function(x).tolist() for function, x in jobs])"""
    expected = [function(x).tolist() for function, x in [*jobs, jobs[0]]]
    assert run_python(script, tmp_path / "jobs").strip() == str(expected)


def test_out_of_band_pickle_leaves_original_intact(complex_model):
    theta, buffers = complex_model.initial_points(2), []
    expected = complex_model.log_posterior(theta)
    data = pickle.dumps(complex_model.log_posterior, 5, buffer_callback=buffers.append)
    copy = pickle.loads(data, buffers=[buffer.raw().toreadonly() for buffer in buffers])
    np.testing.assert_array_equal(copy(theta), expected)
    del copy
    np.testing.assert_array_equal(complex_model.log_posterior(theta), expected)


def test_labels_are_valid_latex_for_any_name(complex_model):
    assert format_latex_label("mu_n4258") == r"\mu_{\mathrm{n4258}}"
    assert len(set(complex_model.labels)) == complex_model.ndim
    for label in [
        *complex_model.labels[-4:],
        *map(format_latex_label, ["a_b_c", r"mu_$\x{", "%", "_"]),
    ]:
        MathTextParser("path").parse(f"${label}$")


def test_fit_from_draws_accepts_flat_and_chain_shapes(gaussian):
    theta = gaussian.fit(4000).draws[list(gaussian.names)].to_numpy()
    for draws in (theta, theta.reshape(4, 1000, -1)):
        fit = gaussian.fit_from_draws(draws, "external")
        assert isinstance(fit, fl.LadderFit) and fit.to_dict()["method"] == "external"
        assert fit.h0.mean == pytest.approx(np.mean(10 ** (theta[:, -1] / 5)))
        assert fit.summary()["r_hat"].max() < 1.01
    with pytest.raises(fl.InputError, match="must have shape"):
        gaussian.fit_from_draws(theta.T, "external")
    with pytest.raises(fl.InputError, match="at least 8 draws"):
        gaussian.fit_from_draws(theta[:1], "external")
    with pytest.raises(fl.InputError, match="outside the model's bounds"):
        gaussian.fit_from_draws(theta[:, ::-1], "external")


@pytest.mark.parametrize("length", [9, 100, 101])
def test_diagnostics_match_arviz(length):
    values = np.random.default_rng(0).standard_normal((4, 4, length))
    values[0] = values[0].cumsum(axis=-1)
    values[1] = values[0].round()  # ties, as a Metropolis chain has
    values[2, :, 1:] -= 0.5 * values[2, :, :-1]  # antithetic, as NUTS is
    table = Chains(list("abcd"), values, 0, 0).diagnostics
    np.testing.assert_allclose(table["ess"], array_stats.ess(values, method="bulk"))
    np.testing.assert_allclose(table["r_hat"], array_stats.rhat(values, method="rank"))


@pytest.mark.parametrize(
    ("package", "extra", "call_adapter"),
    [
        ("zeus", "zeus", lambda model: fl.samplers.zeus_sampler(model)),
        ("dynesty", "dynesty", lambda model: fl.samplers.dynesty_sampler(model)),
        ("nautilus", "nautilus", lambda model: fl.samplers.nautilus_sampler(model)),
        ("ultranest", "ultranest", lambda model: fl.samplers.ultranest_sampler(model)),
        ("iminuit", "iminuit", lambda model: fl.samplers.minuit(model)),
        ("nutpie", "nutpie", lambda model: fl.samplers.nutpie_model(model)),
        ("pymc", "pymc", lambda model: fl.samplers.pymc_model(model)),
        ("pytensor", "pymc", lambda model: fl.samplers.for_pytensor(model)),
        ("jax", "jax", lambda model: fl.samplers.for_jax(model)),
        ("arviz", "arviz", lambda model: model.fit().to_arviz()),
        ("getdist", "getdist", lambda model: model.fit().to_getdist()),
    ],
)
def test_missing_package_error_names_extra(gaussian, monkeypatch, package, extra, call_adapter):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf"fastladder\[{extra}\]"):
        call_adapter(gaussian)


WITHOUT_COBAYA = """
import pydoc, sys

sys.modules["cobaya"] = None
import fastladder.samplers as samplers
from fastladder.samplers import *

assert "emcee_sampler" in pydoc.render_doc(samplers, renderer=pydoc.plaintext)
try:
    samplers.CobayaLadder
except ImportError as error:
    print(error)
"""


def test_missing_cobaya_raises_only_on_access_to_cobaya_ladder(run_python):
    """In a new process, because a lazy import is resolved only once."""
    assert "fastladder[cobaya]" in run_python(WITHOUT_COBAYA)
