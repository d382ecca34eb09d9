"""Terms, shifts and fixed values, against NumPy references and quadrature."""

import math
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import fastladder as fl
from reference.r22 import DUMMY_ROW, fit_release

STEP_PRIORS = {"dM": fl.Normal(0, 0.2), "mu_c": fl.Range(31, 33)}


def compute_h0_log_density(p, data):
    return -0.5 * ((10 ** (p[0] / 5) - data[0]) / data[1]) ** 2


def step(p, row):
    return p[0] / (1 + np.exp((p[1] - row[0]) / 0.3))


def step_gradient(p, row):
    fraction = 1 / (1 + np.exp((p[1] - row[0]) / 0.3))
    return fraction, -p[0] * fraction * (1 - fraction) / 0.3


def get_true_moduli(ladder):
    return ladder.rows["host"].map(lambda host: ladder.truth.get(f"mu_{host}", 35.0)).to_numpy()


def build_step_model(ladder, kind="supernova", gradient=None, **options):
    mask = (ladder.rows["kind"] == kind).to_numpy()
    data = get_true_moduli(ladder)[mask, None]
    shift = fl.Shift(step, ["dM", "mu_c"], rows=mask, data=data, gradient=gradient)
    return fl.Model(ladder, terms=[shift], priors=STEP_PRIORS, **options)


def compute_central_differences(function, theta, size=1e-5):
    steps = size * np.eye(len(theta))
    return (function(theta + steps) - function(theta - steps)) / (2 * size)


def compute_moments(grid, log_density):
    weights = np.exp(log_density - log_density.max())
    mean = np.average(grid, weights=weights)
    return mean, math.sqrt(np.average((grid - mean) ** 2, weights=weights))


@pytest.fixture(scope="module")
def h0_grid(small):
    """A grid of 5 log10 H0, and its log-density in the Gaussian fit without a Term."""
    base = fl.Model(small).fit().estimate("5logH0")
    grid = np.linspace(8.5, 10, 20_001)
    return grid, stats.norm.logpdf(grid, base.mean, base.sd)


def test_term_matches_quadrature(small, h0_grid):
    grid, base = h0_grid
    fit = fl.Model(small, terms=[fl.Term(compute_h0_log_density, ["5logH0"], data=[60, 2])]).fit(
        4000
    )
    mean, sd = compute_moments(10 ** (grid / 5), base + compute_h0_log_density([grid], [60, 2]))
    assert fit.sampled and (fit.h0.mean, fit.h0.sd) == pytest.approx((mean, sd), abs=0.06 * sd)


def test_normal_h0_prior_matches_quadrature(small, h0_grid):
    grid, base = h0_grid
    model = fl.Model(small, priors={"H0": fl.Normal(60, 4)})
    mean, sd = compute_moments(
        10 ** (grid / 5), base + compute_h0_log_density([grid], [60, 4]) + grid * math.log(10) / 5
    )
    assert model.fit(4000).h0[:2] == pytest.approx((mean, sd), abs=0.06 * sd)

    prior_only = fl.TermsPosterior(
        [fl.Term(compute_h0_log_density, "5logH0", [0, 1e9])], {"H0": fl.Normal(60, 4)}
    )
    mass = integrate.quad(
        lambda h: math.exp(prior_only.log_prior([h])), *prior_only.bounds[0], points=[8.9]
    )
    assert mass[0] == pytest.approx(1, abs=1e-8)
    assert 10 ** (prior_only.prior_transform([0.9])[0] / 5) == pytest.approx(
        stats.norm(60, 4).ppf(0.9)
    )


def test_shift_matches_quadrature(small):
    """At each location of the step the model is linear, so the posterior is a normal mixture."""
    mask, moduli = (small.rows["kind"] == "supernova").to_numpy(), get_true_moduli(small)
    base = fl.Model(small)
    shared = {name: fl.Range(*bounds) for name, bounds in zip(base.names, base.bounds, strict=True)}
    locations = np.linspace(31, 33, 41)[1:] - 0.025
    linear = [
        fl.Model(
            small,
            columns={"dM": mask * step([1, location], [moduli])},
            priors=shared | {"dM": STEP_PRIORS["dM"]},
        )
        for location in locations
    ]
    evidence = np.array([model.log_evidence for model in linear])
    weights = np.exp(evidence - evidence.max())
    fit = build_step_model(small).fit(6000)
    for name in "H0", "dM":
        means, sds = np.array([model.fit().estimate(name)[:2] for model in linear]).T
        mean = np.average(means, weights=weights)
        sd = math.sqrt(np.average(sds**2 + (means - mean) ** 2, weights=weights))
        assert fit.estimate(name)[:2] == pytest.approx((mean, sd), abs=0.06 * sd)
    assert fit.estimate("mu_c")[:2] == pytest.approx(compute_moments(locations, evidence), abs=0.04)


@pytest.mark.parametrize("kind", ["supernova", "cepheid"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"robust": True, "selection": "shared"},
        {"student": 3, "scatter": "free", "gradient": step_gradient},
        {"selection": "hierarchical", "fixed": {"Z_W": -0.1}},
    ],
)
def test_shift_equals_change_of_data(small, kind, options):
    model = build_step_model(small, kind, **options)
    theta = model.initial_estimate.point + 0.01 * np.random.default_rng(0).standard_normal(
        model.ndim
    )
    step_indices = [model.names.index(name) for name in STEP_PRIORS]
    theta[step_indices] = 0.15, 31.8
    offsets = (small.rows["kind"] == kind) * step(theta[step_indices], [get_true_moduli(small)])
    unshifted = model.variant(small.with_data(small.y - offsets.to_numpy()), terms=[])
    value, gradient = model.log_likelihood_and_gradient(theta)
    assert value == pytest.approx(
        unshifted.log_likelihood(np.delete(theta, step_indices)), abs=1e-7
    )
    assert model.chi2(theta) == pytest.approx(
        unshifted.chi2(np.delete(theta, step_indices)), abs=1e-6
    )
    assert_allclose(
        gradient, compute_central_differences(model.log_likelihood, theta), rtol=1e-5, atol=1e-4
    )
    coefficients = compute_central_differences(model.likelihood.coefficients, theta).T
    assert_allclose(model.likelihood.compute_jacobian(theta).toarray(), coefficients, atol=1e-7)
    assert pickle.loads(pickle.dumps(model)).log_posterior(theta) == model.log_posterior(theta)


def test_shift_follows_rows_through_cuts(small):
    cut_ladder = small.select(max_period=30, drop_hosts=[small.rows["host"].iloc[0]])
    variant, direct = (
        build_step_model(small, "cepheid").variant(cut_ladder),
        build_step_model(cut_ladder, "cepheid"),
    )
    theta = direct.initial_points(3)
    assert_allclose(variant.log_likelihood(theta), direct.log_likelihood(theta), rtol=1e-12)
    lower_rung_mask = (small.rows["kind"] != "supernova").to_numpy() & ~small.flow_mask
    assert "dM" not in build_step_model(small).subset(lower_rung_mask).names


def test_shift_reads_data_by_column_name(small):
    def compute_hinge(p, row):
        return p[0] * max(row[0] - 20.0, 0.0)

    stars = fl.Shift(compute_hinge, "k", lambda rows: rows["kind"] == "cepheid", data="period")
    column = (small.rows["period"] - 20).clip(0).fillna(0).to_numpy()
    priors = {"k": fl.Normal(0, 0.01)}
    shifted = fl.Model(small, terms=[stars], priors=priors)
    linear = fl.Model(small, columns={"k": column}, priors=priors)
    assert_allclose(shifted.laplace.point, linear.laplace.point, atol=1e-6)
    assert_allclose(shifted.laplace.covariance, linear.laplace.covariance, atol=1e-7)


@pytest.mark.parametrize("robust", [False, True])
def test_fixed_parameters_are_removed_from_theta(small, robust):
    free = fl.Model(small, robust=robust, selection="shared")
    model = free.variant(fixed={"Z_W": 0.1, "s": -0.2})
    assert [name for name in free.names if name not in model.names] == ["Z_W", "s"]
    theta = model.initial_points(1)[0]
    full_theta = [
        {**dict(zip(model.names, theta, strict=True)), "Z_W": 0.1, "s": -0.2}[name]
        for name in free.names
    ]
    assert model.log_likelihood(theta) == pytest.approx(free.log_likelihood(full_theta), abs=1e-8)
    narrow = free.variant(priors={"Z_W": fl.Normal(0.1, 1e-6), "s": fl.Normal(-0.2, 1e-6)})
    index = model.names.index("5logH0")
    assert model.laplace.point[index] == pytest.approx(narrow.laplace.point[index + 1], abs=1e-5)
    assert (model.closed_form() is None) == robust


def test_h0_can_be_fixed(small):
    model = fl.Model(small, fixed={"H0": 70})
    assert "5logH0" not in model.names and "H0" not in model.fit().summary().index
    assert model.fit().chi2 > fl.Model(small).fit().chi2


def test_terms_posterior_matches_polyfit():
    def compute_line_log_likelihood(p, data):
        return -0.5 * np.sum((data[:, 1] - p[0] - p[1] * data[:, 0]) ** 2) / 0.01

    x = np.linspace(0, 1, 20)
    y = 1 + 2 * x + np.random.default_rng(0).normal(0, 0.1, 20)
    term = fl.Term(compute_line_log_likelihood, ["a", "b"], np.column_stack([x, y]))
    fit = fl.TermsPosterior([term], dict.fromkeys("ba", fl.Range(-50, 50))).fit(4000)
    mean, covariance = np.polyfit(x, y, 1, w=np.full(20, 10), cov="unscaled")
    assert_allclose(
        fit.summary()[["mean", "sd"]].T, [mean, covariance.diagonal() ** 0.5], atol=5e-3
    )


def test_user_parameter_modes_get_correct_weights(small):
    def compute_bimodal_log_density(p, data):
        near, far = (-0.5 * ((p[0] - 2) / 0.1) ** 2, -0.5 * ((p[0] + 3) / 0.3) ** 2)
        return np.logaddexp(near, far)

    terms, priors = [fl.Term(compute_bimodal_log_density, "x")], {"x": fl.Range(-5, 5)}
    for model in fl.Model(small, terms=terms, priors=priors), fl.TermsPosterior(terms, priors):
        assert (model.fit(4000).draws["x"] < 0).mean() == pytest.approx(0.75, abs=0.04)


def read_out_of_bounds(p, data):
    return -data[2] * p[0]


def read_out_of_bounds_in_tail(p, data):
    return data[5] if p[0] < 9.2 else 0.0


def call_scipy(p, data):
    return stats.norm.logpdf(p[0])


@pytest.mark.parametrize(
    ("function", "gradient", "message"),
    [
        (read_out_of_bounds, None, "read_out_of_bounds reads out of bounds at 5logH0 = "),
        (call_scipy, None, "Numba cannot compile call_scipy"),
        (lambda p, data: p, None, "must return one number"),
        (
            compute_h0_log_density,
            lambda p, data: (1.0,),
            "The gradient of compute_h0_log_density is wrong",
        ),
        (compute_h0_log_density, lambda p, data: (1.0, 2.0), "must give 1 derivatives"),
    ],
)
def test_invalid_function_raises_input_error(small, function, gradient, message):
    with pytest.raises(fl.InputError, match=message):
        fl.Model(small, terms=[fl.Term(function, "5logH0", [67, 1], gradient=gradient)])


def test_error_during_sampling_is_reported(small):
    model = fl.Model(small, terms=[fl.Term(read_out_of_bounds_in_tail, "5logH0", [1.0])])
    with pytest.raises(fl.InputError, match="read_out_of_bounds_in_tail reads out of bounds"):
        model.fit(4000)


def test_unknown_parameter_names_raise(small):
    with pytest.raises(fl.InputError, match=r"needs a prior.*did you mean '5logH0'"):
        fl.Model(small, terms=[fl.Term(compute_h0_log_density, "5logh0", [67, 1])])
    with pytest.raises(fl.InputError, match="parameter in fixed 'Z_w'"):
        fl.Model(small, fixed={"Z_w": 0})


def test_changed_closure_constant_is_recompiled():
    def evaluate_scaled(factor):
        term = fl.Term(lambda p, data: factor * p[0], "x")
        return fl.TermsPosterior([term], {"x": fl.Range(0, 2)}).log_likelihood([1.0])

    assert [evaluate_scaled(2.0), evaluate_scaled(3.0)] == [2, 3]


def test_function_cache_is_independent_of_module(tmp_path):
    source = f"def gentle(p, data):\n    return -(p[0] ** 2) / {len(str(tmp_path))}\n"
    expression = (
        "fl.TermsPosterior([fl.Term(gentle, 'x')], {'x': fl.Range(0, 2)}).log_likelihood([1.0])"
    )
    module = {"__name__": "a_module_that_is_gone"}
    exec(source, module)
    expected = eval(expression, {"fl": fl, "gentle": module["gentle"]})
    script = f"import fastladder as fl\n{source}print({expression})"
    environment = {**os.environ, "NUMBA_DEBUG_CACHE": "1"}
    run = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert float(run.stdout.split()[-1]) == expected and "data saved" not in run.stdout


LAZY_HELPERS = """
import numba
from numba.extending import register_jitable
lazy import math
lazy from math import cosh, cosh as reexported_cosh

@numba.njit
def jitted(x):
    return math.cosh(x)

@register_jitable
def jitable(x):
    return cosh(x)

@numba.vectorize
def vectorized(x):
    return math.cosh(x)
"""


@pytest.fixture
def lazy_package(tmp_path, monkeypatch):
    """Create the importable package ``lazy_package``, and unload it after the test."""
    package = tmp_path / "lazy_package"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "helpers.py").write_text(LAZY_HELPERS)
    monkeypatch.syspath_prepend(tmp_path)
    yield package
    for name in ("lazy_package", "lazy_package.helpers"):
        sys.modules.pop(name, None)


def define_function(imports, expression):
    """Return ``function(p, data)``, defined in a script that starts with ``imports``."""
    namespace = {"__name__": "user_script"}
    exec(f"{imports}\ndef function(p, data):\n    return {expression}\n", namespace)
    return namespace["function"]


def evaluate_term(term, x):
    return fl.TermsPosterior([term], {"x": fl.Range(-1, 1)}).log_likelihood([x])


@pytest.mark.parametrize(
    ("imports", "call"),
    [
        ("lazy import math", "math.cosh(p[0])"),
        ("lazy import numpy as np", "np.cosh(p[0])"),
        ("lazy from math import cosh", "cosh(p[0])"),
        ("lazy from math import cosh", "(lambda x: cosh(x))(p[0])"),
        ("lazy from math import e", "(e ** p[0] + e ** -p[0]) / 2"),
        ("from lazy_package.helpers import jitted", "jitted(p[0])"),
        ("lazy from lazy_package.helpers import jitted", "jitted(p[0])"),
        ("lazy from lazy_package.helpers import jitable", "jitable(p[0])"),
        ("lazy from lazy_package.helpers import vectorized", "vectorized(p[0])"),
        ("lazy from lazy_package import helpers", "helpers.reexported_cosh(p[0])"),
        ("lazy import lazy_package.helpers", "lazy_package.helpers.jitted(p[0])"),
        ("lazy import math\nlazy from not_installed import cosh", "math.cosh(p[0])"),
    ],
)
def test_term_resolves_lazy_imports(lazy_package, imports, call):
    term = fl.Term(define_function(imports, f"-({call})"), "x")
    assert evaluate_term(term, 0.3) == pytest.approx(-math.cosh(0.3), rel=1e-14)
    unpickled = pickle.loads(pickle.dumps(term))
    assert evaluate_term(unpickled, 0.3) == evaluate_term(term, 0.3)


def test_shift_and_gradient_resolve_lazy_imports(small):
    function = define_function("lazy import math", "math.sinh(p[0])")
    gradient = define_function("lazy from math import cosh", "(cosh(p[0]),)")
    mask = (small.rows["kind"] == "supernova").to_numpy()
    shift = fl.Shift(function, "x", rows=mask, gradient=gradient)
    model = fl.Model(small, terms=[shift], priors={"x": fl.Range(-1, 1)})
    reference = fl.Model(small.with_data(small.y - mask * math.sinh(0.3)))
    point = dict(zip(reference.names, reference.laplace.point, strict=True)) | {"x": 0.3}
    expected = reference.log_likelihood(reference.laplace.point)
    assert model.log_likelihood([point[name] for name in model.names]) == pytest.approx(expected)


def test_fingerprint_includes_lazily_imported_value(lazy_package):
    for scale in (2.0, 30.0):
        (lazy_package / "__init__.py").write_text(f"SCALE = {scale}")
        sys.modules.pop("lazy_package", None)
        imports = "lazy from lazy_package import SCALE"
        function = define_function(imports, "SCALE * p[0]")
        assert evaluate_term(fl.Term(function, "x"), 0.5) == scale / 2


def test_failed_lazy_import_raises_input_error():
    function = define_function("lazy import not_installed", "not_installed.f(p[0])")
    with pytest.raises(fl.InputError, match=r"lazy import that function uses.*not_installed"):
        fl.Term(function, "x")


def test_subclass_cannot_override_density():
    with pytest.raises(fl.InputError, match="overrides log_likelihood"):

        class OverridingModel(fl.Model):
            def log_likelihood(self, theta):
                return 0.0


def test_r22_step_at_50_mpc_matches_reference(r22):
    base = fl.Model(r22).fit().mode
    moduli = r22.rows["host"].map(lambda host: base.get(f"mu_{host}", 40.0)).to_numpy()
    supernovae = (r22.rows["kind"] == "supernova").to_numpy()
    edge = 25 + 5 * math.log10(50)
    h0 = fl.Model(r22, columns={"dM": supernovae & (moduli > edge)}).fit().h0
    expected = fit_release(np.insert(supernovae & (moduli > edge), DUMMY_ROW, False)).h0
    assert (h0.q50, h0.sd) == pytest.approx(expected, abs=0.01)

    shift = fl.Shift(lambda p, row: p[0] * (row[0] > edge), "dM", supernovae, moduli)
    model = fl.Model(r22, terms=[shift], priors={"dM": fl.Range(-2, 2)})
    assert model.fit(4000).mode["H0"] == pytest.approx(expected[0], abs=0.01)


def test_period_break_keeps_m_w_at_ten_days(r22):
    fit = fl.Model(r22.select(anchors=["mw"]), period_break=20).fit()
    assert fit.h0[:2] == pytest.approx((72.72, 1.21), abs=0.015)


@pytest.mark.parametrize("prior", ["modulus", "volume"])
def test_prior_of_none_removes_r22_constraint_row(r22, prior):
    constrained = fl.Model(r22, distance_prior=prior)
    unconstrained = constrained.variant(priors={"Z_W": None})
    assert len(unconstrained.ladder.y) == len(constrained.ladder.y) - 1
    assert unconstrained.fit().estimate("Z_W").sd > 1.05 * constrained.fit().estimate("Z_W").sd
