"""Distances in a flat universe, by SciPy's adaptive quadrature."""

import numpy as np
from scipy import integrate

SPEED_OF_LIGHT = 299_792.458


def compute_comoving_distance(z, omega_m=0.3, w0=-1.0, wa=0.0):
    """Return H0 D_M in km/s."""

    def evaluate_integrand(fraction):
        one_plus_z = 1 + fraction * np.asarray(z)
        dark_energy = one_plus_z ** (3 * (1 + w0 + wa)) * np.exp(-3 * wa * (1 - 1 / one_plus_z))
        return z / np.sqrt(omega_m * one_plus_z**3 + (1 - omega_m) * dark_energy)

    return SPEED_OF_LIGHT * integrate.quad_vec(evaluate_integrand, 0, 1, epsabs=0, epsrel=1e-12)[0]


def compute_series_distance(z, q0, j0=1.0):
    """Return H0 d_L in km/s."""
    return SPEED_OF_LIGHT * z * (1 + (1 - q0) * z / 2 - (1 - q0 - 3 * q0**2 + j0) * z**2 / 6)


def compute_modulus(z, h0, *cosmology):
    return 25 + 5 * np.log10((1 + z) * compute_comoving_distance(z, *cosmology) / h0)
