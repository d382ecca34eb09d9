"""Scan the priors of the parameters of a user's functions for the basins of further modes.

Nothing is known about those functions, so the scan covers their parameters jointly. An evaluation
costs far less than an optimisation, so only the points that suggest another basin become starts.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
lazy from scipy import spatial

from fastladder.inference.density import LogDensity
from fastladder.inference.optimisation import Laplace
from fastladder.validation import Floats

_LINE_POINT_COUNT = 512  # on each parameter's axis, and on the diagonal
_MIN_JOINT_POINT_COUNT, _MAX_JOINT_POINT_COUNT = 2048, 16_384  # doubled for each parameter
_MIN_CONTRACTION = 1e-3  # of a point's offset from the mode, in case the prior is very wide
_SLOPE_STEP = 1e-4  # as a fraction of the way to the mode
_LOG_DENSITY_RTOL = 1e-12
_NEIGHBOUR_COUNT = 8
_MAX_CLUSTERED_POINTS = 2048
_MAX_STARTS = 48


class ScanSpace(NamedTuple):
    """The parameters to scan.

    Attributes
    ----------
    indices
        Their indices in theta.
    regressor_indices
        Those among them that the remaining parameters follow, by their regression at the mode.
    """

    indices: Sequence[int] = ()
    regressor_indices: Sequence[int] = ()


def make_unit_points(dimension_count: int) -> Floats:
    """Return points in the unit cube, (n, dimension_count); NaN marks a coordinate not varied."""
    line = (np.arange(_LINE_POINT_COUNT) + 0.5) / _LINE_POINT_COUNT
    axes = np.where(np.eye(dimension_count, dtype=bool)[:, None], line[:, None], np.nan)
    count = min(_MIN_JOINT_POINT_COUNT * 2 ** (dimension_count - 1), _MAX_JOINT_POINT_COUNT)
    joint = np.random.default_rng(0).random((count, dimension_count))
    diagonal = np.tile(line[:, None], dimension_count)
    return np.vstack([*axes, diagonal, joint])


def scan_for_starts(
    density: LogDensity, bounds: Floats, mode: Laplace, space: ScanSpace, values: Floats
) -> Floats:
    """Return starts, (n, ndim), that appear to lie outside the basin of ``mode``, the best first.

    ``values``, (points, len(space.indices)), covers the prior; NaN stands for the mode's value.
    """
    offsets = np.nan_to_num(values - mode.point[list(space.indices)])
    contractions = _MIN_CONTRACTION ** np.random.default_rng(1).random((len(offsets[::2]), 1))
    offsets = np.vstack([offsets, contractions * offsets[::2]])
    loadings = _compute_loadings(mode.covariance, space)

    def make_points(selected_offsets: Floats) -> Floats:
        return (mode.point + selected_offsets @ loadings).clip(*bounds.T)

    def evaluate(all_offsets: Floats) -> Floats:
        batches = np.array_split(all_offsets, -(-len(all_offsets) // _MIN_JOINT_POINT_COUNT))
        return np.concatenate([density.evaluate(make_points(batch)) for batch in batches])

    log_densities = evaluate(offsets)
    is_finite = np.isfinite(log_densities)
    offsets, log_densities = offsets[is_finite], log_densities[is_finite]
    if not len(offsets):
        return np.empty((0, len(mode.point)))
    # Where the density decreases towards the mode, there is a barrier between the two.
    threshold = log_densities - _LOG_DENSITY_RTOL * np.abs(log_densities)
    candidates = np.flatnonzero(
        (evaluate((1 - _SLOPE_STEP) * offsets) < threshold)
        | (log_densities > density.evaluate(mode.point))
    )
    candidates = candidates[np.argsort(-log_densities[candidates], kind="stable")]
    candidates = candidates[:: max(1, len(candidates) // _MAX_CLUSTERED_POINTS)]
    if len(candidates) > _NEIGHBOUR_COUNT:
        scales = offsets.std(axis=0)
        scaled = offsets[candidates] / np.where(scales > 0, scales, 1.0)
        neighbours = spatial.KDTree(scaled).query(scaled, _NEIGHBOUR_COUNT)[1]
        candidates = candidates[neighbours.min(axis=1) >= np.arange(len(candidates))]
    return make_points(offsets[candidates[:_MAX_STARTS]])


def _compute_loadings(covariance: Floats, space: ScanSpace) -> Floats:
    """Return the change in theta per unit of each scanned parameter, (len(indices), ndim)."""
    indices, regressors = list(space.indices), list(space.regressor_indices)
    loadings = np.zeros((len(indices), len(covariance)))
    if regressors:
        loadings[[indices.index(index) for index in regressors]] = np.linalg.solve(
            covariance[np.ix_(regressors, regressors)], covariance[regressors]
        )
    loadings[:, indices] = np.eye(len(indices))
    return loadings
