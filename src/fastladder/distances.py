"""The distance-redshift relation of the Hubble flow, its constants and its interpolation."""

import math

import numpy as np
from numpy.polynomial import chebyshev

from fastladder.validation import Floats

SPEED_OF_LIGHT = 299_792.458  # km/s
DECELERATION = -0.55  # q0 of flat Lambda-CDM with Omega_m = 0.3
JERK = 1.0  # j0 of any flat Lambda-CDM
MAX_SERIES_REDSHIFT = 0.8  # the highest redshift at which the series in q0 and j0 may be fitted
LOG_H0_PER_MAGNITUDE = math.log(10) / 5  # ln H0 = this times 5 log10 H0


def compute_hubble_free_distance[Redshift: (float, Floats)](
    z: Redshift, q0: float = DECELERATION, j0: float = JERK
) -> Redshift:
    """Return H0 times the luminosity distance, in km/s, for a flat universe to third order in z.

    H0 d_L = c z [1 + (1 - q0) z / 2 - (1 - q0 - 3 q0^2 + j0) z^2 / 6].
    """
    series = 1 + (1 - q0) * z / 2 - (1 - q0 - 3 * q0**2 + j0) * z**2 / 6
    return SPEED_OF_LIGHT * z * series


def compute_reference_distance(z: Floats, q0: float, j0: float) -> Floats:
    """Return the H0 d_L, in km/s, by which a Hubble flow's rows are reduced.

    It is the series up to ``MAX_SERIES_REDSHIFT``. Beyond that, where the series would turn over,
    D_M grows as ln(1 + z). An expansion history is expressed relative to this distance.
    """
    series_redshift = np.minimum(z, MAX_SERIES_REDSHIFT)
    growth = (1 + z) * np.log1p(z) / ((1 + series_redshift) * np.log1p(series_redshift))
    return compute_hubble_free_distance(series_redshift, q0, j0) * growth


def build_chebyshev_basis(x: Floats, end: float, count: int) -> Floats:
    """Return the first ``count`` Chebyshev polynomials on (0, end), shape (len(x), count)."""
    return np.asarray(chebyshev.chebvander(2 * x / end - 1, count - 1), dtype=float)
