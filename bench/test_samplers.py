"""Runs of emcee and dynesty on the robust R16 ladder, and the overhead of each adapter."""

import timeit

import dynesty
import emcee
import jax
import numba
import numpy as np
import pytest
from scipy import special

import fastladder as fl
from peers import ReferenceLadder
from timing import Runner, restrict_cores

WALKER_COUNT = 64


class NumPyModel(ReferenceLadder):
    """The reference ladder, with the methods that these samplers call."""

    def __init__(self, model):
        super().__init__(model)
        self.normal = np.flatnonzero(self.precision)
        self.sd = self.precision[self.normal] ** -0.5
        self.origin = np.where(self.precision, 0.0, self.lower)
        self.width = np.where(self.precision, 0.0, self.upper - self.lower)
        self.prior_constant = model.log_prior(np.where(self.precision, self.mean, self.lower))
        self.offset = self.constant - self.prior_constant

    def log_likelihood(self, theta):
        return (
            self.offset
            + self._compute_row_log_density(self._compute_residuals(theta, self.whitened_y))[0]
        )

    def log_posteriors(self, points):
        # A few rows at a time: a whole batch's temporaries fall out of the cache.
        parts = (points[k : k + 4] @ self.whitened_design for k in range(0, len(points), 4))
        values = np.concatenate(
            [self._compute_row_log_density(self.whitened_y - part)[0] for part in parts]
        )
        values += self._compute_prior_and_constant(points)
        return np.where(((points < self.lower) | (points > self.upper)).any(1), -np.inf, values)

    def prior_transform(self, unit):
        theta = self.origin + unit * self.width
        theta[self.normal] = self.mean[self.normal] + self.sd * special.ndtri(unit[self.normal])
        return theta


@pytest.fixture(scope="module")
def model(r16):
    """Return a model with ranges of 8 sd on each side, as suits a nested sampler."""
    wide = fl.Model(r16, robust=True)
    point, sd = wide.laplace.point, np.sqrt(wide.laplace.covariance.diagonal())
    ranges = dict(
        zip(wide.names, map(fl.Range, point - 8 * sd, point + 8 * sd, strict=True), strict=True)
    )
    return wide.variant(priors=ranges | r16.priors)


def measure_seconds_per_call(call):
    with restrict_cores(1):
        return min(timeit.repeat(call, number=1000, repeat=15)) / 1000


def compute_overhead_percent(seconds, calls_seconds):
    return 100 * (1 - calls_seconds / seconds)


def test_emcee(model, compare_speed, measure, is_untimed):
    start, steps, reference = (
        model.initial_points(WALKER_COUNT),
        20 if is_untimed else 500,
        NumPyModel(model),
    )
    seeded = fl.samplers.emcee_sampler(model).random_state

    def run(sampler):
        sampler.random_state = seeded
        sampler.run_mcmc(start, steps)
        return sampler.get_chain()[..., -1].mean()

    def make_peer(function, vectorize):
        return lambda: run(
            emcee.EnsembleSampler(WALKER_COUNT, model.ndim, function, vectorize=vectorize)
        )

    batched = jax.jit(
        jax.vmap(lambda theta: reference.compute_jax_log_posterior(theta, product=True))
    )
    in_jax = make_peer(lambda points: np.asarray(batched(points)), True)
    seconds = compare_speed(
        f"emcee, {WALKER_COUNT} walkers for {steps:,} steps, robust R16",
        Runner("fastladder", lambda: run(fl.samplers.emcee_sampler(model, WALKER_COUNT))),
        Runner(
            "NumPy, vectorised",
            make_peer(reference.log_posteriors, True),
            target=5,
            speedup_source="both",
        ),
        Runner("JAX jit(vmap)", in_jax, target=2, speedup_source="algebra"),
        unit="run",
        rtol=1e-3,
    )
    if seconds:
        half = start[: WALKER_COUNT // 2]
        likelihood_seconds = 2 * steps * measure_seconds_per_call(lambda: model.log_posterior(half))
        measure(
            "emcee's overhead in that run",
            compute_overhead_percent(seconds, likelihood_seconds),
            "%",
        )


@pytest.mark.filterwarnings("ignore:The sampling was stopped short")
def test_dynesty(model, compare_speed, measure, is_untimed):
    """Time the first 100,000 calls, because a complete run takes the peer over a minute."""
    reference = NumPyModel(model)
    settings = {"nlive": 100, "bound": "single"}

    def make_runner(name, make, **options):
        def run():
            sampler = make()
            sampler.run_nested(print_progress=False, maxcall=500 if is_untimed else 100_000)
            return sampler

        # Rounding may make the runs diverge later.
        return Runner(name, run, lambda s: s.results.logl[:100], lambda s: s.ncall, **options)

    def make_peer_sampler():
        functions = reference.log_likelihood, reference.prior_transform
        rstate = np.random.default_rng(0)
        return dynesty.NestedSampler(*functions, model.ndim, rstate=rstate, **settings)

    seconds = compare_speed(
        "dynesty, 100 live points, robust R16",
        make_runner("fastladder", lambda: fl.samplers.dynesty_sampler(model, **settings)),
        make_runner("NumPy, SciPy", make_peer_sampler, target=3, speedup_source="both"),
    )
    if seconds:
        unit = np.full(model.ndim, 0.45)
        call_seconds = measure_seconds_per_call(
            lambda: model.log_likelihood(model.prior_transform(unit))
        )
        measure(
            "dynesty's overhead in that run", compute_overhead_percent(seconds, call_seconds), "%"
        )


@numba.njit
def evaluate_repeatedly(model, theta, count):
    total = 0.0
    for _ in range(count):
        total += model.log_likelihood(theta)
    return total / count


def test_call_overhead(model, measure, is_untimed):
    """Measure each interface against the same likelihood called from compiled code."""
    theta, objective = model.initial_points(1)[0], fl.samplers.Objective(model, prior=False)
    likelihood = model.log_likelihood
    assert evaluate_repeatedly(model, theta, 2) == likelihood(theta) == -objective(theta)
    if is_untimed:
        return
    with restrict_cores(1):
        compiled_seconds = (
            min(timeit.repeat(lambda: evaluate_repeatedly(model, theta, 2000), number=1, repeat=15))
            / 2000
        )
    measure("A likelihood call from njit code, robust R16", compiled_seconds, "s")
    view, z = fl.samplers.Unconstrained(model), np.full(model.ndim, 0.5)
    gradient = measure_seconds_per_call(lambda: model.log_posterior_and_gradient(theta))
    for name, call, base in [
        (
            "a call from Python, as emcee, zeus, dynesty and nautilus make",
            lambda: likelihood(theta),
            compiled_seconds,
        ),
        ("the minimisers' objective", lambda: objective(theta), compiled_seconds),
        (
            "the unconstrained view, to a gradient",
            lambda: view.log_density_and_gradient(z),
            gradient,
        ),
        ("the prior's transform", lambda: model.prior_transform(z), 0.0),
    ]:
        measure(f"Added by {name}", measure_seconds_per_call(call) - base, "s", limit=1e-6)
