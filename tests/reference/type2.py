"""Reference likelihoods of Type II-P supernovae by direct quadrature, and dense GP mixtures."""

import numpy as np
from scipy import special, stats

SPEED_OF_LIGHT = 299_792.458


def compute_modulus_and_error(row, h0):
    if row["calibrator"]:
        return row["modulus"], row["modulus_error"]
    z = row["redshift"]
    luminosity = SPEED_OF_LIGHT * z / h0 * (1 + 0.775 * z - (1 + 0.55 - 3 * 0.55**2 + 1) * z**2 / 6)
    derivative = 5 * (1 + z) / (z * (1 + z / 2) * np.log(10))
    variance = (
        derivative**2 * (row["redshift_error"] ** 2 + (150 / SPEED_OF_LIGHT) ** 2)
        + (0.055 * z) ** 2
    )
    return 5 * np.log10(luminosity) + 25, np.sqrt(variance)


def predict_magnitude(p, pivots, distance, v, c, a):
    """Return the true magnitude, for velocities in 10,000 km/s."""
    mean = p["M"] + distance - p["alpha"] * np.log10(v * 1e4 / pivots["velocity"])
    return mean + p["beta"] * (c - pivots["colour"]) + p["gamma"] * (a - pivots["ae"])


def compute_non_hierarchical_log_likelihood(row, p, pivots):
    distance, error = compute_modulus_and_error(row, p["H0"])
    mean = predict_magnitude(p, pivots, distance, row["velocity"] / 1e4, row["colour"], row["ae"])
    errors = [
        *(row["magnitude_error"], error, p["scatter"]),
        p["alpha"] * row["velocity_error"] / row["velocity"] / np.log(10),
        *(p["beta"] * row["colour_error"], p["gamma"] * row["ae_error"]),
    ]
    return stats.norm.logpdf(row["magnitude"], mean, np.linalg.norm(errors))


def _integrate_latents(row, p, pivots, distance, covariance, nodes):
    """Integrate over the true v, c and a by Gauss-Legendre, within 8 sd of their posteriors."""
    observed = np.array([row["magnitude"], row["velocity"] / 1e4, row["colour"], row["ae"]])
    x, w = np.polynomial.legendre.leggauss(nodes)
    axes, weights = [], []
    for k, name in enumerate(("velocity", "colour", "ae"), 1):
        mean, width = p[f"{name}_mean"], p[f"{name}_width"]
        precision = 1 / covariance[k, k] + width**-2
        centre = (observed[k] / covariance[k, k] + mean / width**2) / precision
        low, high = centre - 8 / precision**0.5, centre + 8 / precision**0.5
        low = low if name == "colour" else max(low, 0)
        axes.append(low + (high - low) * (x + 1) / 2)
        weights.append(w * (high - low) / 2 * stats.norm.pdf(axes[-1], mean, width))
    v, c, a = np.meshgrid(*axes, indexing="ij")
    true = np.stack([predict_magnitude(p, pivots, distance, v, c, a), v, c, a], axis=-1)
    density = stats.multivariate_normal(observed, covariance).pdf(true)
    return np.einsum("ijk,i,j,k", density, *weights)


def compute_hierarchical_log_likelihood(row, p, pivots, nodes=48):
    """Return one row's log-likelihood; ``p`` may have ``depth``, ``roll_off`` and ``outliers``."""
    distance, error = compute_modulus_and_error(row, p["H0"])
    variance = row["magnitude_error"] ** 2 + error**2 + p["scatter"] ** 2
    errors = np.array([row["velocity_error"] / 1e4, row["colour_error"], row["ae_error"]])
    covariance = np.diag([variance, *errors**2])
    covariance[0, 2] = covariance[2, 0] = row["magnitude_colour_covariance"]
    value = _integrate_latents(row, p, pivots, distance, covariance, nodes)
    if "depth" in p and not row["calibrator"]:
        mean_magnitude = predict_magnitude(
            p, pivots, distance, p["velocity_mean"], p["colour_mean"], p["ae_mean"]
        )
        widths = [
            p["alpha"] * p["velocity_width"] / p["velocity_mean"] / np.log(10),
            *(p["beta"] * p["colour_width"], p["gamma"] * p["ae_width"], p["roll_off"]),
        ]
        total_sd = np.sqrt(variance + np.sum(np.square(widths)))
        value *= special.ndtr((p["depth"] - row["magnitude"]) / p["roll_off"])
        value /= special.ndtr((p["depth"] - mean_magnitude) / total_sd) + 1e-4
    if "outliers" in p:
        outlier_density = _integrate_latents(row, p, pivots, distance, np.eye(4), nodes)
        value = (1 - p["outliers"]) * value + p["outliers"] * outlier_density
    return np.log(value)


def evaluate_squared_exponential(left, right, length):
    return np.exp(-0.5 * (np.subtract.outer(left, right) / length) ** 2)


def predict_gp_mixture(y, cases):
    """Return the mean and sd at some targets, over dense processes weighted by their evidence.

    Each case is a log prior mass, the covariance of the data, that of the data with the targets,
    and the targets' prior variances.
    """
    log_weights, means, variances = [], [], []
    for log_prior, total, cross, prior in cases:
        gain = np.linalg.solve(total, np.column_stack([y, cross]))
        log_weights.append(log_prior - (y @ gain[:, 0] + np.linalg.slogdet(total)[1]) / 2)
        means.append(gain[:, 0] @ cross)
        variances.append(prior - np.sum(cross * gain[:, 1:], axis=0))
    weights, means = special.softmax(log_weights), np.array(means)
    mean = weights @ means
    return mean, np.sqrt(weights @ (variances + (means - mean) ** 2))
