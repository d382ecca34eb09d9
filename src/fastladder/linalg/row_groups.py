"""Groups of rows that measure one object, such as the light curves of one supernova.

A group's noise is a weighted mean, which an outlier or an intrinsic scatter changes, and contrasts
that are uncorrelated with that mean and with each other.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from fastladder.linalg.covariance import Covariance, Dense, assemble_sparse
from fastladder.linalg.structure import group_rows_by_label
from fastladder.validation import Floats, Integers, Mask

_MAX_MERGED_BLOCK_ROWS = 256


class RowGroup(NamedTuple):
    """The indices of one object's rows, and their covariance."""

    rows: Integers
    matrix: Floats

    def restrict_rows(self, retained_mask: Mask) -> RowGroup:
        """Return the group of the rows in ``retained_mask``, which covers every row index."""
        is_retained = retained_mask[self.rows]
        return RowGroup(self.rows[is_retained], self.matrix[np.ix_(is_retained, is_retained)])


def find_connected_rows(links: sparse.csr_array) -> list[Integers]:
    """Return the indices of each set of two or more rows that the entries of ``links`` connect."""
    return group_rows_by_label(csgraph.connected_components(links, directed=False)[1])


def _diagonalise_group(matrix: Floats) -> tuple[Floats, Floats]:
    """Return T, whose first row is the weighted mean, and the diagonal ``T @ matrix @ T.T``."""
    transform = np.eye(len(matrix))
    transform[1:, 0] = -1.0
    transform = np.roll(transform, -1, axis=0)  # the differences from row 0, then row 0
    factor = np.linalg.cholesky(transform @ matrix @ transform.T)
    sd = factor.diagonal()
    return np.roll(np.linalg.solve(factor / sd, transform), 1, axis=0), np.roll(sd**2, 1)


class GroupTransform:
    """The map of unit determinant from rows to their groups' means and contrasts.

    A group's first row becomes its mean. A row that is in no group is unchanged.

    Attributes
    ----------
    variances
        The variance of each transformed row; for a row in no group, the one that was passed.
    mean_indices
        For each row, the index of the transformed row that is its group's mean.
    grouped_mask, contrast_mask
        The rows that are in a group, and those of them that become contrasts.
    """

    def __init__(self, groups: Sequence[RowGroup], variances: Floats) -> None:
        row_count = len(variances)
        self.groups = tuple(groups)
        self.variances = variances.copy()
        self.mean_indices = np.arange(row_count)
        self.grouped_mask = np.zeros(row_count, dtype=bool)
        self._parts = []
        for rows, matrix in groups:
            transform, self.variances[rows] = _diagonalise_group(matrix)
            self._parts.append((transform, rows))
            self.mean_indices[rows] = rows[0]
            self.grouped_mask[rows] = True
        self.contrast_mask = self.mean_indices != np.arange(row_count)

    def _assemble(self, parts: list[tuple[Floats, Integers]]) -> sparse.csr_array:
        identity = sparse.diags_array((~self.grouped_mask).astype(float), format="csr")
        return identity + assemble_sparse(
            [(part, rows, rows) for part, rows in parts], identity.shape
        )

    @cached_property
    def matrix(self) -> sparse.csr_array:
        """The map, shape (rows, rows)."""
        return self._assemble(self._parts)

    @cached_property
    def inverse(self) -> sparse.csr_array:
        """The inverse map, shape (rows, rows)."""
        return self._assemble([(np.linalg.inv(part), rows) for part, rows in self._parts])

    def apply[Values: (Floats, sparse.csr_array)](self, values: Values) -> Values:
        """Return the transformed ``values``, shape (rows, ...)."""
        return self.matrix @ values if self.groups else values

    def compute_means(self, values: Floats) -> Floats:
        """Return ``values``, shape (rows, ...), with each row replaced by its group's mean."""
        return self.apply(values)[self.mean_indices] if self.groups else values

    @property
    def mean_variances(self) -> Floats:
        """The variance of each row of ``compute_means``."""
        return self.variances[self.mean_indices] if self.groups else self.variances

    def extend_mask(self, row_mask: Mask) -> Mask:
        """Return ``row_mask`` with every row of the groups that it includes in part."""
        return np.isin(self.mean_indices, self.mean_indices[row_mask]) if self.groups else row_mask

    def restrict_rows(self, retained_mask: Mask) -> GroupTransform:
        """Return the map for the groups' retained rows, without renumbering any row."""
        groups = [
            group.restrict_rows(retained_mask)
            for group in self.groups
            if retained_mask[group.rows].any()
        ]
        return GroupTransform(groups, self.variances)


def _batch_groups(groups: Sequence[RowGroup]) -> Iterator[list[RowGroup]]:
    batch: list[RowGroup] = []
    row_count = 0
    for group in groups:
        batch.append(group)
        row_count += len(group.rows)
        if row_count >= _MAX_MERGED_BLOCK_ROWS:
            yield batch
            batch, row_count = [], 0
    if batch:
        yield batch


def merge_into_blocks(groups: Sequence[RowGroup]) -> list[Dense]:
    """Return the groups' covariance as a few blocks, which is faster than one block for each."""
    blocks = []
    for batch in _batch_groups(groups):
        rows = np.sort(np.concatenate([group.rows for group in batch]))
        matrix = np.zeros((len(rows), len(rows)))
        for group in batch:
            indices = np.searchsorted(rows, group.rows)
            matrix[np.ix_(indices, indices)] = group.matrix
        blocks.append(Dense(rows, matrix))
    return blocks


def add_object_variances(
    covariance: Covariance, added_variances: Floats, object_indices: Integers
) -> Covariance:
    """Return ``covariance`` plus noise that is common to rows of equal ``object_indices``.

    Both arrays have shape (rows,). The rows of one object must lie in one block.
    """
    is_shared = (np.bincount(object_indices)[object_indices] > 1) & (added_variances != 0)
    if not is_shared.any():
        return covariance.add_diagonal(added_variances)
    diagonal = added_variances.copy()
    blocks = list(covariance.blocks)
    for block_index, block in enumerate(blocks):
        if is_shared[block.rows].any():
            indices = object_indices[block.rows]
            added = (indices[:, None] == indices) * added_variances[block.rows]
            blocks[block_index] = Dense(block.rows, block.to_dense() + added)
            diagonal[block.rows] = 0.0
    return Covariance(covariance.variances, blocks).add_diagonal(diagonal)
