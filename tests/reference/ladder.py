"""The ladder's densities and fits in NumPy and SciPy, on dense matrices."""

import numpy as np
from scipy import linalg, special, stats

import fastladder as fl


def compute_hp_log_density(chi):
    """Return ln g, through the confluent hypergeometric and incomplete gamma functions."""
    x = np.asarray(chi, dtype=float) ** 2 / 2
    near = np.log(special.hyp1f1(1.5, 2.5, -np.minimum(x, 1)) * np.sqrt(2 / np.pi) / 3)
    far = np.log(special.gammainc(1.5, np.maximum(x, 1))) - 1.5 * np.log(2 * np.maximum(x, 1))
    return np.where(x < 1, near, far)


def compute_log_likelihood(residuals, sigma, robust):
    """Return the log-likelihood of independent rows."""
    z_scores = residuals / sigma
    return np.sum(
        np.where(robust, compute_hp_log_density(z_scores), stats.norm.logpdf(z_scores))
        - np.log(sigma)
    )


def solve_least_squares(y, design, covariance, log_prior_slope=0.0):
    """Return the mean, covariance and chi-square of generalised least squares."""
    cholesky_factor = linalg.cholesky(covariance, lower=True)
    whitened = linalg.solve_triangular(cholesky_factor, np.column_stack([design, y]), lower=True)
    parameter_covariance = np.linalg.inv(whitened[:, :-1].T @ whitened[:, :-1])
    mean = np.linalg.lstsq(whitened[:, :-1], whitened[:, -1])[
        0
    ] + parameter_covariance @ np.broadcast_to(log_prior_slope, len(parameter_covariance))
    return mean, parameter_covariance, np.sum((whitened[:, -1] - whitened[:, :-1] @ mean) ** 2)


def compute_central_differences(function, point, steps):
    offsets = np.diag(np.broadcast_to(steps, len(point)))
    return np.array([function(point + h) - function(point - h) for h in offsets]) / (
        2 * np.diag(offsets)
    )


def replace_covariance(ladder, covariance):
    return fl.Ladder.from_matrices(ladder.y, ladder.design, covariance, ladder.names, ladder.rows)


def perturb_covariance(ladder, size, seed=0):
    """Return the covariance plus a full-rank term of relative ``size`` among the Cepheids."""
    matrix, stars = ladder.covariance.matrix(), np.flatnonzero(ladder.rows["kind"] == "cepheid")
    factors = np.random.default_rng(seed).standard_normal((len(stars), len(stars)))
    factors *= np.sqrt(size * matrix.diagonal()[stars, None] / len(stars))
    matrix[np.ix_(stars, stars)] += factors @ factors.T
    return matrix
