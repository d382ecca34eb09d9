"""The two-rung ladder under a redshift limit, compared with NumPyro."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from arviz_stats.base import array_stats
from jax.scipy.stats import norm
from scipy import linalg

import fastladder as fl
from peers import make_whitened_nuts
from timing import Runner

SPEED_OF_LIGHT = 299_792.458
VOLUME_PRIOR_SLOPE = 0.6 * math.log(10)
LIMIT = fl.RedshiftLimit(3300, width=300)


class MarginalisedModel:
    """The hosts' moduli, 5 log10 H0 and ln sigma_v, with the Cepheids integrated out beforehand."""

    def __init__(self, model):
        hosts = model.ladder.host_redshifts()
        moduli, covariance = fl.Model(model.ladder).fit().host_distances()
        self.moduli = moduli[hosts.index].to_numpy()
        self.whiten = linalg.inv(np.linalg.cholesky(covariance.loc[hosts.index, hosts.index]))
        self.cz, self.errors = SPEED_OF_LIGHT * hosts[["redshift", "redshift_error"]].to_numpy().T

        names = [*(f"mu_{host}" for host in hosts.index), "5logH0", "sigma_v"]
        indices = [model.names.index(name) for name in names]
        mode = model.laplace.point[indices]
        scale = np.r_[np.ones(len(names) - 1), 1 / mode[-1]]
        covariance = model.laplace.covariance[np.ix_(indices, indices)] * np.outer(scale, scale)
        self.laplace = np.r_[mode[:-1], np.log(mode[-1])], covariance

    def log_posterior(self, theta):
        moduli, five_log_h0, dispersion = theta[:-2], theta[-2], jnp.exp(theta[-1])
        whitened = self.whiten @ (moduli - self.moduli)
        x = jnp.exp((moduli + five_log_h0 - 25) * (math.log(10) / 5)) / SPEED_OF_LIGHT
        a, b = 1.55 / 2, (2.55 - 3 * 0.55**2) / 6
        residuals = self.cz - SPEED_OF_LIGHT * x * (1 - x * (a - (2 * a**2 + b) * x))
        variances = dispersion**2 + self.errors**2
        u, s = LIMIT.cz, jnp.hypot(LIMIT.width, dispersion)
        volume = (u**3 + 3 * u * s**2) * norm.cdf(u / s) + s * (u**2 + 2 * s**2) * norm.pdf(u / s)
        chi2 = whitened @ whitened + jnp.sum(residuals**2 / variances + jnp.log(variances))
        return (
            VOLUME_PRIOR_SLOPE * jnp.sum(moduli + five_log_h0)
            - len(moduli) * jnp.log(volume)
            - chi2 / 2
        )


def test_two_rungs(r22, compare_speed, is_untimed):
    ladder = r22.select(drop_hosts=["n105", "n976"]).two_rungs()
    draws = 2000 if is_untimed else 20_000

    def build_model():
        return fl.Model(ladder, host_limit=LIMIT, velocities=fl.Velocities())

    peer = MarginalisedModel(build_model())
    run_chain = make_whitened_nuts(jax.jit(peer.log_posterior), *peer.laplace, draws)
    compare_speed(
        "Two rungs, redshift limit, free dispersion; warm-up included",
        Runner(
            "fastladder",
            lambda: build_model().fit(draws, threads=1),
            lambda fit: fit.h0[:2],
            work_units=lambda fit: fit.summary()["ess"]["H0"],
        ),
        Runner(
            "NumPyro NUTS, whitened, Cepheids marginalised",
            lambda: 10 ** (run_chain()[:, -2] / 5),
            lambda h0: (h0.mean(), h0.std()),
            work_units=lambda h0: array_stats.ess(h0[None], method="bulk"),
            target=3,
        ),
        unit="effective draw of H0",
        atol=0.4 if is_untimed else 0.15,
    )
