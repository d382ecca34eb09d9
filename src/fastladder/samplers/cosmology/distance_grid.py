"""Interpolation of a theory's distances to the ladder's redshifts."""

import numpy as np
from scipy import sparse

from fastladder.errors import InputError
from fastladder.validation import Floats

_STENCIL_SIZE = 6  # the number of nodes of each polynomial
_MAX_GRID_STEP = 0.1  # the maximum node spacing, divided by 1 + z


class DistanceGrid:
    """An interpolator of D_A from a theory's grid ``z`` to ``target_redshifts``.

    It fits local polynomials to the comoving distance, which is closer to linear than D_A. Local
    polynomials preserve the position of a sharp feature.
    """

    def __init__(self, z: Floats, target_redshifts: Floats) -> None:
        self.z = z
        grid, grid_indices = np.unique(z, return_index=True)
        is_covered = (
            len(grid) >= _STENCIL_SIZE
            and grid[0] <= target_redshifts.min()
            and target_redshifts.max() <= grid[-1]
        )
        first_indices = (np.searchsorted(grid, target_redshifts) - _STENCIL_SIZE // 2).clip(
            0, len(grid) - _STENCIL_SIZE
        )
        stencils = first_indices[:, None] + np.arange(_STENCIL_SIZE)
        max_width = 1.001 * (_STENCIL_SIZE - 1) * _MAX_GRID_STEP * (1 + target_redshifts)
        if not is_covered or (np.ptp(grid[stencils], axis=1) > max_width).any():
            raise InputError(
                f"The ladder needs distances from z = {target_redshifts.min():.3g} to "
                f"{target_redshifts.max():.3g}, at most {_MAX_GRID_STEP} apart. Start the theory "
                "module's grid at 0, end it beyond those, and give it more points."
            )
        nodes = grid[stencils]
        weights = (1 + nodes) / (1 + target_redshifts[:, None])
        for node_index in range(_STENCIL_SIZE):  # Lagrange's form
            other_nodes = np.delete(nodes, node_index, axis=1)
            weights[:, node_index] *= np.prod(
                (target_redshifts[:, None] - other_nodes) / (nodes[:, [node_index]] - other_nodes),
                1,
            )
        rows = np.repeat(np.arange(len(target_redshifts)), _STENCIL_SIZE)
        entries = weights.ravel(), (rows, grid_indices[stencils].ravel())
        self._matrix = sparse.csr_array(entries, (len(target_redshifts), len(z)))

    def interpolate(self, distances: Floats) -> Floats:
        """Return D_A at the target redshifts, from ``distances`` on the grid."""
        return self._matrix @ distances
