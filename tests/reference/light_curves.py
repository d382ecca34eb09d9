"""Simulated supernovae with several light curves each, and their posterior by Gibbs sampling."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, special, stats

import fastladder as fl
from reference.ladder import compute_hp_log_density

HOST_COUNT, FLOW_COUNT = 12, 40
INTRINSIC_SD = 0.1


class Sample(NamedTuple):
    """The noise of ``y`` is ``diag(variances)``, ``factors``, and 0.1 mag for each supernova."""

    y: np.ndarray
    design: np.ndarray
    rows: pd.DataFrame
    variances: np.ndarray
    factors: np.ndarray
    membership: np.ndarray  # (rows, supernovae)

    @property
    def matrix(self):
        shared = np.c_[self.factors, INTRINSIC_SD * self.membership]
        return np.diag(self.variances) + shared @ shared.T

    def build_ladder(self, form="dense"):
        shared = np.c_[self.factors, INTRINSIC_SD * self.membership]
        covariance = (
            self.matrix if form == "dense" else fl.factor_covariance(self.variances, shared)
        )
        names = [*(f"mu_h{k}" for k in range(HOST_COUNT)), "M_B", "5logH0"]
        return fl.Ladder.from_matrices(self.y, self.design, covariance, names, self.rows)


def simulate_sample(seed=0, intrinsic_sd=INTRINSIC_SD):
    """Return an anchor and a calibrator for each host, and a flow, from three surveys."""
    generator = np.random.default_rng(seed)
    supernovae = np.arange(HOST_COUNT + FLOW_COUNT)
    surveys = np.concatenate([np.roll([0, 1, 2], k // 3)[: 1 + k % 3] for k in supernovae])
    supernovae = supernovae.repeat(1 + supernovae % 3)
    hosts = np.r_[np.arange(HOST_COUNT), supernovae]
    is_supernova = np.arange(len(hosts)) >= HOST_COUNT
    design = np.c_[np.eye(HOST_COUNT + FLOW_COUNT)[hosts, :HOST_COUNT], is_supernova]
    design = np.c_[design, -1.0 * (hosts >= HOST_COUNT)]
    rows = pd.DataFrame(
        {
            "kind": np.where(is_supernova, "supernova", "anchor"),
            "host": [f"h{k}" if k < HOST_COUNT else "" for k in hosts],
            "name": [f"row{k}" for k in range(len(hosts))],
            "supernova": np.where(is_supernova, [f"sn{k}x" for k in hosts], ""),
            "survey": np.r_[np.full(HOST_COUNT, -1), surveys],
        }
    )
    membership = np.eye(HOST_COUNT + FLOW_COUNT)[hosts] * is_supernova[:, None]
    factors = 0.03 * (rows["survey"].to_numpy()[:, None] == np.arange(3))
    sd = generator.uniform(0.04, 0.08, len(hosts))
    noise = np.c_[np.diag(sd), factors, intrinsic_sd * membership]
    y = design @ np.r_[np.linspace(30, 33, HOST_COUNT), -19.25, 5 * np.log10(73.0)]
    y += noise @ generator.standard_normal(noise.shape[1])
    return Sample(y, design, rows, sd**2, factors, membership)


def collapse_light_curves(sample):
    """Return each supernova's weights, (supernovae, rows), and the variance of that mean."""
    weights = sample.membership.T / sample.variances
    return weights / weights.sum(axis=1)[:, None], INTRINSIC_SD**2 + 1 / weights.sum(axis=1)


def compute_log_likelihood(sample, residuals, scatter=0.0):
    """Return the Gaussian log-density given the factors, with each mean's density replaced."""
    covariance = sample.matrix - sample.factors @ sample.factors.T
    weights, variances = collapse_light_curves(sample)
    means, sd = weights @ residuals, np.sqrt(variances + scatter**2)
    return (
        stats.multivariate_normal.logpdf(residuals, cov=covariance)
        - stats.norm.logpdf(means, scale=np.sqrt(variances)).sum()
        + np.sum(compute_hp_log_density(means / sd) - np.log(sd))
    )


def sample_log_h0(sample, draw_count=4000):
    """Return draws of 5 log10 H0, alternating the parameters and each supernova's alpha."""
    generator = np.random.default_rng(0)
    weights, variances = collapse_light_curves(sample)
    design = np.c_[sample.design, sample.factors]
    precision = linalg.inv(sample.matrix - sample.factors @ sample.factors.T)
    contrast_precision = precision - weights.T / variances @ weights
    is_factor = np.arange(design.shape[1]) >= sample.design.shape[1]
    fixed_matrix = design.T @ contrast_precision @ design + np.diag(is_factor)
    fixed_vector = design.T @ contrast_precision @ sample.y
    mean_design, means = weights @ design, weights @ sample.y
    alpha = np.ones(len(means))
    draws = []
    for _ in range(draw_count):
        weighted = mean_design.T * alpha / variances
        factor = np.linalg.cholesky(fixed_matrix + weighted @ mean_design)
        whitened = np.linalg.solve(factor, fixed_vector + weighted @ means)
        theta = np.linalg.solve(factor.T, whitened + generator.standard_normal(len(whitened)))
        rate = (means - mean_design @ theta) ** 2 / variances / 2
        quantiles = generator.random(len(means)) * special.gammainc(1.5, rate)
        alpha = special.gammaincinv(1.5, quantiles) / rate
        draws.append(theta[sample.design.shape[1] - 1])
    return np.array(draws[draw_count // 20 :])
