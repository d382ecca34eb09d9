"""Synthetic full-rank covariances, like a user's matrix, with an unchanged diagonal."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial.distance import cdist

from fastladder.linalg.structure import as_covariance

_LOCAL_GROUP = ("m31", "lmc", "smc")
_CROWDING_ARCSEC = 15.0
_METALLICITY_SCALE = 0.2  # dex


@dataclass(frozen=True)
class CovariancePerturbation:
    """The covariance among Cepheids that is added to the ladder's."""

    host_offset_sd: float = 0.0  # magnitudes
    pairwise_fraction: float = 0.0  # of the smaller variance, for two stars of one host
    neighbour_correlation: float = 0.0  # their correlation, at no separation
    cross_host_sd: float = 0.0  # magnitudes, for any two stars of like metallicity


PERTURBATIONS = {
    "rounded": CovariancePerturbation(),
    "slight": CovariancePerturbation(neighbour_correlation=0.002),
    "weak": CovariancePerturbation(0.01, 0.002, 0.002),
    "medium": CovariancePerturbation(0.01, 0.03, 0.05),
    "across": CovariancePerturbation(0.01, 0.01, 0.01, 0.005),
}


def _get_sky_positions(stars):
    """Return positions in arcseconds, random for stars that have none."""
    if "ra" not in stars:
        return np.random.default_rng(0).uniform(0, 120, (len(stars), 2))
    return 3600 * np.column_stack([stars["ra"] * np.cos(np.radians(stars["dec"])), stars["dec"]])


def build_perturbed_covariance(ladder, kind):
    """Return the matrix in single precision, as the release's file is."""
    perturbation = PERTURBATIONS[kind]
    matrix = ladder.covariance.matrix()
    variances = ladder.covariance.variances
    cepheids = ladder.rows[ladder.rows["kind"] == "cepheid"]
    separations = cdist(*[cepheids[["metallicity"]]] * 2) / _METALLICITY_SCALE
    matrix[np.ix_(cepheids.index, cepheids.index)] += perturbation.cross_host_sd**2 * np.exp(
        -separations
    )
    for _, stars in cepheids[~cepheids["host"].isin(_LOCAL_GROUP)].groupby("host"):
        star_variances = variances[stars.index]
        proximity = np.exp(-cdist(*[_get_sky_positions(stars)] * 2) / _CROWDING_ARCSEC)
        shared = perturbation.host_offset_sd**2 + perturbation.pairwise_fraction * np.minimum(
            star_variances, star_variances[:, None]
        )
        shared += (
            perturbation.neighbour_correlation
            * proximity
            * np.sqrt(star_variances * star_variances[:, None])
        )
        matrix[np.ix_(stars.index, stars.index)] += shared
    np.fill_diagonal(matrix, variances)
    return matrix.astype(np.float32)


def build_perturbed_ladder(ladder, kind):
    return replace(
        ladder, covariance=as_covariance(build_perturbed_covariance(ladder, kind), len(ladder.y))
    )
