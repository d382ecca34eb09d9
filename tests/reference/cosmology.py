"""Flat wCDM distances by quadrature."""

import numpy as np

SPEED_OF_LIGHT = 299_792.458
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(24)


def compute_angular_diameter_distance(z, h0, matter=0.3, w=-1.0):
    """Return D_A in Mpc. The default has q0 = -0.55 and a jerk of 1, as SH0ES assumes."""
    scale = 1 + np.multiply.outer(z, (_NODES + 1) / 2)
    expansion = np.sqrt(matter * scale**3 + (1 - matter) * scale ** (3 + 3 * w))
    return SPEED_OF_LIGHT / h0 * z / (1 + z) * (1 / expansion @ _WEIGHTS) / 2
