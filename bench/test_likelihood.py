"""One evaluation, a batch and a gradient of the hyper-parameter posterior; the Gaussian one."""

import runpy
from functools import partial

import jax
import numpy as np
import pytest

import fastladder as fl
from peers import ReferenceLadder
from timing import Runner

# Target speed-ups over NumPy's call, JAX's batch and JAX's gradient.
CALL_TARGETS = {"R16": 10, "SH0ES's size": 20}
BATCH_TARGETS = {"R16": 3, "SH0ES's size": 8}
GRADIENT_TARGETS = {"R16": 10, "SH0ES's size": 20}


@pytest.fixture(scope="module", params=["R16", "SH0ES's size"])
def job(request):
    """Return a name, a robust model and its reference implementation."""
    ladder = (
        request.getfixturevalue("r16")
        if request.param == "R16"
        else fl.simulate_ladder(outliers=0.03)
    )
    model = fl.Model(ladder, robust=True)
    return request.param, model, ReferenceLadder(model)


def make_jax_runners(name, transform, reference, points, **options):
    """Yield a runner for each form of the design, with the points already on the device."""
    on_device = jax.device_put(points)
    for form, product in {"indexed": False, "matrix product": True}.items():
        compiled = jax.jit(transform(partial(reference.compute_jax_log_posterior, product=product)))
        yield Runner(
            f"JAX {name}, {form}",
            lambda compiled=compiled: jax.block_until_ready(compiled(on_device)),
            speedup_source="algebra",
            **options,
        )


def test_one_call(job, compare_speed):
    name, model, reference = job
    theta = model.initial_points(1)[0]
    compare_speed(
        f"HP log-posterior, {name}",
        Runner("fastladder", lambda: model.log_posterior(theta)),
        Runner(
            "NumPy, SciPy",
            lambda: reference.log_posterior(theta),
            target=CALL_TARGETS[name],
            speedup_source="both",
        ),
        *make_jax_runners("jit", lambda function: function, reference, theta, target=2),
    )


def test_batch(job, compare_speed):
    name, model, reference = job
    points = model.initial_points(128)
    compare_speed(
        f"HP log-posterior, batch of 128, {name}",
        Runner("fastladder", lambda: model.log_posterior(points), work_units=128),
        *make_jax_runners(
            "jit(vmap)", jax.vmap, reference, points, work_units=128, target=BATCH_TARGETS[name]
        ),
        unit="point",
    )


def test_gradient(job, compare_speed):
    name, model, reference = job
    theta = model.initial_points(1)[0]
    options = {"extract_output": np.hstack, "target": GRADIENT_TARGETS[name]}
    compare_speed(
        f"HP value and gradient, {name}",
        Runner("fastladder", lambda: model.log_posterior_and_gradient(theta), np.hstack),
        *make_jax_runners("value_and_grad", jax.value_and_grad, reference, theta, **options),
        Runner(
            "NumPy, SciPy",
            lambda: reference.value_and_gradient(theta, reference.whitened_y),
            np.hstack,
            target=2,
            speedup_source="both",
        ),
        rtol=1e-6,
        atol=1e-3,
    )


def test_contenders(job, compare_speed, request):
    name, model, reference = job
    files = request.config.getoption("contender")
    if not files:
        pytest.skip("no --contender was given")
    theta, arrays = (
        model.initial_points(1)[0],
        (reference.y, reference.design, reference.sigma, reference.robust_mask),
    )
    built = {file: runpy.run_path(file)["build"](*arrays) for file in files}
    compare_speed(
        f"HP log-likelihood, {name}",
        Runner("fastladder", lambda: model.log_likelihood(theta)),
        *(
            Runner(file, lambda call=call: call(theta), speedup_source="both")
            for file, call in built.items()
        ),
        rtol=1e-7,
    )


def test_gaussian_call(r22, compare_speed):
    model = fl.Model(r22)
    theta, design = model.initial_points(1)[0], r22.design.toarray()
    inverse = r22.covariance.solve(np.eye(len(r22.y)))
    constant = -(r22.covariance.log_determinant + len(r22.y) * np.log(2 * np.pi)) / 2
    fisher = design.T @ inverse @ design
    best = np.linalg.solve(fisher, design.T @ inverse @ r22.y)

    def evaluate_dense(theta=theta):
        residuals = r22.y - design @ theta
        return constant - residuals @ inverse @ residuals / 2

    maximum, half_fisher = evaluate_dense(best), fisher / 2

    def evaluate_quadratic():
        offset = theta - best
        return maximum - offset.dot(half_fisher.dot(offset))

    compare_speed(
        "Gaussian log-likelihood, R22",
        Runner("fastladder", lambda: model.log_likelihood(theta)),
        Runner("NumPy, 46² form", evaluate_quadratic, target=2),
        Runner("NumPy, 3492² form", evaluate_dense, speedup_source="both"),
        rtol=1e-7,
    )
