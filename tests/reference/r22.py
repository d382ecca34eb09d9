"""R22's release in NumPy, read from its FITS files and indexed as they are."""

import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from astropy.io import fits
from scipy import linalg

HOST_COUNT = 37
CEPHEID_COUNT = 3130
DUMMY_ROW = 3210
FLOW_ROWS = np.arange(3215, 3492)
SUPERNOVA_ROWS = np.r_[3130:3207, FLOW_ROWS]
DISTANCE_COLUMNS = [*range(38), 39, 40]
H0_COLUMN = 46
# Boundaries of the Cepheids of M31, the LMC from the ground, the SMC and the LMC from HST.
LOCAL_GROUP_EDGES = (2593, 2648, 2918, 3061, 3130)


class Release(NamedTuple):
    y: np.ndarray
    design: np.ndarray
    covariance: np.ndarray


class Solution(NamedTuple):
    mean: np.ndarray
    covariance: np.ndarray

    @property
    def h0(self):
        """The median and the standard deviation of the log-normal H0."""
        median = 10 ** (self.mean[H0_COLUMN] / 5)
        log_variance = self.covariance[H0_COLUMN, H0_COLUMN] * (np.log(10) / 5) ** 2
        return median, median * np.sqrt(np.exp(log_variance) * np.expm1(log_variance))

    @property
    def significance(self):
        """Z of the added columns' weighted mean."""
        added = slice(H0_COLUMN + 1, None)
        weights = np.linalg.inv(self.covariance[added, added]).sum(axis=0)
        return weights @ self.mean[added] / np.sqrt(weights.sum())


def get_path(name):
    return Path(os.environ["FASTLADDER_DATA"], "r22", name)


def get_matrix_path(letter):
    """Return the path of y, L or C, for ``letter`` 'y', 'l' or 'c'."""
    return get_path(f"all{letter}_shoes_ceph_topantheonwt6.0_112221.fits")


def read_release():
    y, transposed_design, covariance = (
        fits.getdata(get_matrix_path(letter)).astype(float) for letter in "ylc"
    )
    return Release(y, transposed_design.T, covariance)


@cache
def _factorise_release():
    y, design, covariance = read_release()
    return y, design, np.sqrt(covariance.diagonal()), linalg.cholesky(covariance, lower=True)


def make_selection_columns(selection, local=False):
    """Return one column per selection term, with sqrt(C_jj) in the rows of its Cepheids."""
    _, design, errors, _ = _factorise_release()
    indices = np.arange(len(errors))
    masks = (design[:, : HOST_COUNT + 1] != 0) & (indices < CEPHEID_COUNT)[:, None]
    if selection is None:
        masks = masks[:, :0]
    elif selection == "shared":
        masks = masks.any(axis=1, keepdims=True)
    if local:
        groups = np.searchsorted(LOCAL_GROUP_EDGES, indices, side="right")
        masks = np.hstack([masks, groups[:, None] == np.arange(1, len(LOCAL_GROUP_EDGES))])
    return masks * errors[:, None]


def fit_release(*columns, distance_prior="modulus", covariance=None, row_mask=None):
    """Solve generalised least squares with ``columns`` appended to the release's design."""
    y, design, _, cholesky_factor = _factorise_release()
    system = np.column_stack([design, *columns, y])
    if row_mask is not None:
        covariance = read_release().covariance if covariance is None else covariance
        system, covariance = system[row_mask], covariance[np.ix_(row_mask, row_mask)]
    if covariance is not None:
        cholesky_factor = linalg.cholesky(covariance, lower=True)
    whitened = linalg.solve_triangular(cholesky_factor, system, lower=True)
    parameter_covariance = np.linalg.inv(whitened[:, :-1].T @ whitened[:, :-1])
    mean = np.linalg.lstsq(whitened[:, :-1], whitened[:, -1])[0]
    if distance_prior == "volume":  # a density proportional to 10^(0.6 mu)
        mean += 0.6 * np.log(10) * parameter_covariance[:, DISTANCE_COLUMNS].sum(axis=1)
    return Solution(mean, parameter_covariance)
