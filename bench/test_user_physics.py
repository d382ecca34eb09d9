"""A user's Term and Shift, compared with the model without them and with NumPyro."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy import linalg, special

import fastladder as fl
from peers import make_whitened_nuts
from timing import Runner

WIDTH = 0.1  # of the step, in magnitudes
LOW, HIGH = 30, 34
LOCATION_PRIORS = {"narrowly known": fl.Normal(32, 0.02), "free in a range": fl.Range(LOW, HIGH)}


def compute_constraint(p, data):
    return -0.5 * (((10 ** (p[0] / 5) - data[0]) / data[1]) ** 2 + (p[1] - p[2] - data[2]) ** 2)


def compute_step(p, row):
    return p[0] / (1 + np.exp((p[1] - row[0]) / WIDTH))


def test_term(compare_speed):
    ladder = fl.simulate_ladder(outliers=0.03)
    data = np.array([67.4, 0.5, -13.0])
    names = ["5logH0", "M_B", "M_W"]
    base_model = fl.Model(ladder, robust=True)
    model = base_model.variant(terms=[fl.Term(compute_constraint, names, data)])
    theta = model.initial_points(1)[0]
    added = compute_constraint(theta[[model.names.index(name) for name in names]], data)
    compare_speed(
        "HP value and gradient, with a Term of three parameters",
        Runner("fastladder", lambda: model.log_likelihood_and_gradient(theta), lambda r: r[0]),
        Runner(
            "fastladder without it",
            lambda: base_model.log_likelihood_and_gradient(theta),
            lambda result: result[0] + added,
            target=1 / 1.2,
        ),
    )


def make_jax_step_posterior(model, mask, moduli):
    """Return a log-posterior with fastladder's compression: one column per distinct distance."""
    ladder = model.ladder
    distinct, codes = np.unique(moduli[mask], return_inverse=True)
    columns = np.zeros((len(ladder.y), len(distinct)))
    columns[np.flatnonzero(mask), codes] = 1.0
    cholesky_factor = np.linalg.cholesky(ladder.covariance.matrix())
    whitened = linalg.solve_triangular(
        cholesky_factor, np.column_stack([ladder.design.toarray(), columns, ladder.y]), lower=True
    )
    triangle = np.linalg.qr(whitened, mode="r")

    def log_posterior(theta):
        shifts = theta[-2] / (1 + jnp.exp((theta[-1] - distinct) / WIDTH))
        residuals = triangle[:, -1] - triangle[:, :-1] @ jnp.concatenate([theta[:-2], shifts])
        prior_chi2 = model.prior.precision @ (theta - model.prior.mean) ** 2
        return -0.5 * (residuals @ residuals + prior_chi2)

    return log_posterior


def make_numpyro_sampler(log_posterior, pilot, draws, is_bounded):
    """Return a sampler that is whitened by the draws of an untimed ``pilot`` run.

    NumPyro cannot reflect at a bound, so a bounded location has the usual logit transform. Every
    other bound is far from the posterior.
    """
    if not is_bounded:
        return make_whitened_nuts(log_posterior, pilot.mean(axis=0), np.cov(pilot.T), draws)

    def log_density(point):
        logit = point[-1]
        theta = point.at[-1].set(LOW + (HIGH - LOW) * jax.nn.sigmoid(logit))
        return log_posterior(theta) + jax.nn.log_sigmoid(logit) + jax.nn.log_sigmoid(-logit)

    unconstrained = np.c_[pilot[:, :-1], special.logit((pilot[:, -1] - LOW) / (HIGH - LOW))]
    run_chain = make_whitened_nuts(
        log_density, unconstrained.mean(axis=0), np.cov(unconstrained.T), draws
    )

    def run():
        points = run_chain()
        return np.c_[points[:, :-1], LOW + (HIGH - LOW) * special.expit(points[:, -1])]

    return run


@pytest.mark.parametrize("location", LOCATION_PRIORS)
def test_shift(r22, compare_speed, is_untimed, location):
    """Both start from compressed data. Only fastladder adapts its metric and runs diagnostics."""
    is_bounded = isinstance(LOCATION_PRIORS[location], fl.Range)
    if is_untimed and not is_bounded:
        pytest.skip("the other case runs all of this code")
    base = fl.Model(r22).fit().mode
    moduli = r22.rows["host"].map(lambda host: base.get(f"mu_{host}", 36.0)).to_numpy()
    mask = (r22.rows["kind"] == "supernova").to_numpy()
    shift = fl.Shift(compute_step, ["dM", "mu_c"], mask, moduli)
    model = fl.Model(
        r22, terms=[shift], priors={"dM": fl.Normal(0, 0.2), "mu_c": LOCATION_PRIORS[location]}
    )
    draws = 4000 if is_untimed else 10_000
    indices = [model.names.index(name) for name in (model.h0_parameter, "dM", "mu_c")]

    def get_draws(fit):
        return fit.draws[list(model.names)].to_numpy()

    pilot = get_draws(model.fit(draws, seed=1))

    def compute_moments(points):  # in units of the posterior's widths
        scaled = points[:, indices] / pilot[:, indices].std(axis=0)
        return scaled.mean(axis=0), scaled.std(axis=0)

    compare_speed(
        f"R22 with a Shift on its supernovae, the step's location {location}; warm-up included",
        Runner(
            "fastladder",
            lambda: model.fit(draws, threads=1),
            lambda fit: compute_moments(get_draws(fit)),
            work_units=lambda fit: fit.summary()["ess"]["H0"],
        ),
        Runner(
            "NumPyro NUTS, whitened, same compression",
            make_numpyro_sampler(
                make_jax_step_posterior(model, mask, moduli), pilot, draws, is_bounded
            ),
            compute_moments,
            work_units=lambda points: array_stats.ess(points[None, :, indices[0]], method="bulk"),
            target=10,
        ),
        unit="effective draw of H0",
        rtol=0,
        atol=0.2,  # four errors of the difference, at 800 effective draws each
    )
