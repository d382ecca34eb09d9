"""Type II-P supernovae: the hierarchical fit, the bootstrap, a line fit, and the cost's growth."""

import time
import timeit
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from arviz_stats.base import array_stats
from numpyro import handlers

import fastladder as fl
from fastladder.type2.reduction.simulation import simulate_spectrum
from timing import Runner, restrict_cores
from type2_peers import (
    build_latent_model,
    build_marginal_model,
    fit_line_with_george,
    make_numpyro_runner,
)

FIXTURE = Path(__file__).parents[1] / "tests" / "type2" / "simulated_fixture.csv"


@cache
def load_fixture_sample():
    return fl.type2.Sample.from_table(pd.read_csv(FIXTURE, comment="#"))


@cache
def make_peer(form, draws, full_dense_mass=False):
    return make_numpyro_runner(
        *form(fl.type2.Model(load_fixture_sample())), min(draws, 1000), draws, full_dense_mass
    )


def test_marginal_peer_matches_likelihood():
    model = fl.type2.Model(load_fixture_sample())
    density, start = build_marginal_model(model)
    factor = handlers.trace(handlers.substitute(density, start)).get_trace()["data"]["fn"]
    theta = np.hstack([start["M"], 5 * np.log10(start["H0"]), *list(start.values())[2:]])
    assert float(factor.log_factor) == pytest.approx(model.log_likelihood(theta), abs=1e-4)


@pytest.mark.parametrize("sampler", ["auto", "nuts"])
@pytest.mark.parametrize(("which", "target"), [("H0", 30), ("the worst parameter", 10)])
def test_hierarchical_fit(compare_speed, is_untimed, which, target, sampler):
    """All times include warm-up and exclude compilation. fastladder's also includes diagnostics.

    fastladder's NUTS and NumPyro's on the marginal model use the same algebra and algorithm.
    """

    def get_ess(fit):
        return fit.summary()["ess"]["H0"] if which == "H0" else fit.summary()["ess"].min()

    def compute_peer_ess(draws):
        ess = array_stats.ess(draws, method="bulk")
        return ess[0] if which == "H0" else ess.min()

    def compute_quantiles(draws):
        return np.quantile(draws[0], [0.1587, 0.5, 0.8413])

    if is_untimed and (which, sampler) != ("H0", "auto"):
        pytest.skip("one case shows that this runs")
    draws = 1000 if is_untimed else 20_000
    by_nuts = sampler == "nuts"
    best = make_peer(build_marginal_model, draws, full_dense_mass=which == "H0" and not is_untimed)
    marginal = "NumPyro NUTS, marginal model", best, compute_quantiles, compute_peer_ess
    peers = [Runner(*marginal, target=2, speedup_source="compilation" if by_nuts else "both")]
    if not (by_nuts or is_untimed):  # it takes long to compile
        latent = (
            "NumPyro NUTS, all latents",
            make_peer(build_latent_model, draws),
            compute_quantiles,
            compute_peer_ess,
        )
        peers.append(Runner(*latent, target=target, speedup_source="both"))
    compare_speed(
        f"Type II-P, 30 supernovae{', by our NUTS' if by_nuts else ''}: effective draws of {which}",
        Runner(
            "fastladder",
            lambda: fl.type2.Model(load_fixture_sample()).fit(draws, threads=1, sampler=sampler),
            lambda fit: fit.h0[2:],
            work_units=get_ess,
        ),
        *peers,
        unit="effective draw",
        rtol=0,
        atol=0.8 if is_untimed else 0.2,
    )


def test_bootstrap(measure, is_untimed):
    sample = load_fixture_sample()
    model = fl.type2.Model(sample.select(drop=sample["name"][20:] if is_untimed else ()))
    if not is_untimed:
        fl.type2.bootstrap(model, max_multisets=0, samples=100)  # compiles
    with restrict_cores(2):
        start_time = time.perf_counter()
        result = fl.type2.bootstrap(model, threads=2)
        seconds = time.perf_counter() - start_time
    assert len(result.h0) == (3 if is_untimed else 1_352_078)
    if not is_untimed:
        assert result.estimate()[:2] == pytest.approx((72.27, 1.88), abs=0.15)
        assert result.estimate("equal")[:2] == pytest.approx((72.22, 2.53), abs=0.15)
    measure("Type II-P bootstrap, all 1,352,078 multisets with refits, two cores", seconds, "s", 60)


@pytest.mark.parametrize("line", ["hbeta", "halpha"])
def test_line_fit(compare_speed, is_untimed, line):
    if is_untimed and line != "hbeta":
        pytest.skip("one line shows that this runs")
    spectrum = simulate_spectrum(7000, 0.3, np.random.default_rng(0).standard_normal(800))
    first = fl.type2.fit_line(spectrum, line)
    errors = np.array([*[first.velocity.sd] * 3, first.ae.sd])
    compare_speed(
        f"Line fit, {line}, 10,000 curves, simulated spectrum",
        Runner(
            "fastladder",
            lambda: fl.type2.fit_line(spectrum, line),
            lambda fit: [*fit.velocity[2:], fit.ae.q50] / errors,
        ),
        Runner(
            "george with emcee",
            lambda: fit_line_with_george(spectrum, line),
            lambda answer: answer / errors,
            target=20,
            speedup_source="algebra",
        ),
        rtol=0,
        atol=0.1,  # of the posterior's width
    )


def test_cost_is_linear(measure, is_untimed):
    seconds_per_supernova = {}
    for count in (100, 1000) if is_untimed else (100, 1000, 10_000):
        model = fl.type2.Model(fl.type2.simulate(count * 9 // 10, count // 10))
        points = model.initial_points(100)
        assert np.isfinite(model.log_posterior_and_gradient(points)[0]).all()
        with restrict_cores(1):
            call = min(
                timeit.repeat(
                    lambda m=model, p=points: m.log_posterior_and_gradient(p), number=1, repeat=9
                )
            )
            start_time = time.perf_counter()
            fit = model.fit(1 if is_untimed else 10_000, threads=1)
            measure(f"Type II-P fit of {count:,} supernovae", time.perf_counter() - start_time, "s")
        assert abs(fit.h0.mean - 70) < 4 * fit.h0.sd
        seconds_per_supernova[count] = call / (100 * count)
        measure(
            f"Type II-P gradient, per supernova of {count:,}", seconds_per_supernova[count], "s"
        )
    measure(
        "Type II-P cost per supernova, largest sample over 100",
        seconds_per_supernova[count] / seconds_per_supernova[100],
        "x",
        1.2,
    )
