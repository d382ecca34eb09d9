"""Host selection and the hosts' redshifts, in SciPy."""

import numpy as np
from scipy import integrate, stats

SPEED_OF_LIGHT = 299_792.458
LOG_VOLUME_PER_MAGNITUDE = 0.6 * np.log(10)


def compute_cosmological_redshift(modulus, five_log_h0, q0=-0.55, j0=1.0):
    x = 10 ** ((modulus + five_log_h0 - 25) / 5) / SPEED_OF_LIGHT
    a = (1 - q0) / 2
    b = (1 - q0 - 3 * q0**2 + j0) / 6
    return x - a * x**2 + (2 * a**2 + b) * x**3


def compute_redshift_log_density(
    hosts, moduli, five_log_h0, dispersion, flow, corrections, student, covariance
):
    """Return the log-density of the observed c z. ``hosts`` is a table with their redshifts."""
    ra, dec = np.radians(hosts[["ra", "dec"]].to_numpy().T)
    velocity = flow @ np.array([np.cos(dec) * np.cos(ra), np.cos(dec) * np.sin(ra), np.sin(dec)])
    if corrections:
        velocity = velocity + hosts["peculiar_velocity"].to_numpy()
    predicted = (1 + compute_cosmological_redshift(moduli, five_log_h0)) * (
        1 + velocity / SPEED_OF_LIGHT
    ) - 1
    residuals = SPEED_OF_LIGHT * (hosts["redshift"].to_numpy() - predicted)
    variances = dispersion**2 + (SPEED_OF_LIGHT * hosts["redshift_error"].to_numpy()) ** 2
    if student:
        return stats.t.logpdf(residuals, student, scale=np.sqrt(variances)).sum()
    matrix = np.diag(variances) + (0 if covariance is None else covariance)
    return stats.multivariate_normal.logpdf(residuals, cov=matrix)


def compute_log_yield(five_log_h0, limit, width, brightest_modulus=None, magnitude_width=None):
    """Return ln(k S), by quadrature over distance. A redshift limit alone takes c z = H0 d."""

    def evaluate_integrand(modulus):
        if brightest_modulus is None:
            probability = stats.norm.cdf(limit, 10 ** ((modulus + five_log_h0 - 25) / 5), width)
        else:
            cz = SPEED_OF_LIGHT * compute_cosmological_redshift(modulus, five_log_h0)
            probability = stats.norm.cdf(limit, cz, width)
            probability *= stats.norm.cdf(brightest_modulus, modulus, magnitude_width)
        return (
            LOG_VOLUME_PER_MAGNITUDE
            * np.exp(LOG_VOLUME_PER_MAGNITUDE * (modulus - 25))
            * probability
        )

    moduli = np.linspace(15, 40, 25_001)
    return np.log(integrate.simpson(evaluate_integrand(moduli), x=moduli))
