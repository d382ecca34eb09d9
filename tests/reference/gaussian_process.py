"""Gaussian processes by the textbook formulae, with dense matrices."""

import numpy as np
from scipy import special, stats


def _evaluate_matern(order, x):
    s = np.sqrt(2 * order) * np.maximum(x, 1e-30)
    return 2 ** (1 - order) / special.gamma(order) * s**order * special.kv(order, s)


def compute_covariance(kernel_name, left, right, amplitude, length=1.0, alpha=1.0):
    x = np.abs(np.subtract.outer(left, right)) / length
    correlations = {
        "constant": lambda: np.ones_like(x),
        "squared_exponential": lambda: np.exp(-(x**2) / 2),
        "matern32": lambda: _evaluate_matern(1.5, x),
        "matern92": lambda: _evaluate_matern(4.5, x),
        "rational_quadratic": lambda: (1 + x**2 / (2 * alpha)) ** -alpha,
        "cubic": lambda: (np.outer(left, right) + length**2) ** 3,
    }
    return amplitude**2 * correlations[kernel_name]()


def compute_log_likelihood(kernel, x, y, noise):
    return stats.multivariate_normal(cov=kernel(x, x) + noise).logpdf(y)


def predict(kernel, x, y, noise, targets):
    gain = np.linalg.solve(kernel(x, x) + noise, kernel(x, targets)).T
    return gain @ y, kernel(targets, targets) - gain @ kernel(x, targets)
