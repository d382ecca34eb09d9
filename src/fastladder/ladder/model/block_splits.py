"""Split one block of a ladder's covariance into independent objects and shared factors.

An object is a row, or the correlated light curves of one supernova.
"""

from typing import NamedTuple, cast

import numpy as np
import pandas as pd
from scipy import sparse

from fastladder.ladder.data.cuts import get_supernova_names
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.schema import Kind
from fastladder.linalg.covariance import (
    Block,
    Dense,
    LowRank,
    Split,
    assemble_sparse,
    find_nonzero_columns,
)
from fastladder.linalg.maximal_split import split_maximally
from fastladder.linalg.row_groups import GroupTransform, RowGroup, find_connected_rows
from fastladder.linalg.splitting import cache_split, get_cached_split, localise_factors, split_block
from fastladder.validation import Floats, Integers

# Rows of one name, with no common host or redshift, are one supernova if this correlated.
_MIN_LIGHT_CURVE_CORRELATION = 0.1


class BlockSplit(NamedTuple):
    """A block's covariance given its ``factors``: a diagonal, and ``groups`` of the ladder's rows.

    ``split`` is what a subset of a dense block reuses.
    """

    variances: Floats
    groups: list[RowGroup]
    factors: Floats
    split: Split | None = None


def find_light_curve_groups(ladder: Ladder, block: Block) -> list[Integers]:
    """Return the indices in ``block`` of each supernova that has several correlated rows."""
    rows = ladder.rows.iloc[block.rows]
    names = get_supernova_names(rows)
    labels = pd.MultiIndex.from_arrays([names, rows["host"]]).factorize()[0]
    is_repeated = (np.bincount(labels)[labels] > 1) & (names != "")
    if not is_repeated.any():
        return []
    indices = np.flatnonzero(is_repeated)
    matrix = block.restrict_rows(indices, is_repeated, np.zeros(len(indices))).to_dense()
    sigma = np.sqrt(matrix.diagonal())
    is_linked = matrix > _MIN_LIGHT_CURVE_CORRELATION * np.outer(sigma, sigma)
    is_linked |= (rows["host"] != "").to_numpy()[indices]
    if "redshift" in rows:
        redshifts = rows["redshift"].to_numpy(float)[indices]
        is_linked |= redshifts[:, None] == redshifts
    is_linked &= labels[indices, None] == labels[indices]
    return [indices[group] for group in find_connected_rows(sparse.csr_array(is_linked))]


def split_low_rank_block(ladder: Ladder, block: LowRank, group_light_curves: bool) -> BlockSplit:
    """Return the block's own factors, less those that act on one supernova only."""
    hosts = ladder.rows["host"].to_numpy()[block.rows]
    variances = block.independent_variance.copy()
    if not group_light_curves:
        return BlockSplit(variances, [], localise_factors(block, hosts))
    index_groups = find_light_curve_groups(ladder, block)
    labels = pd.factorize(hosts)[0]
    for indices in index_groups:
        labels[indices] = -1 - indices[0]
    factors = localise_factors(block, labels)
    entry_counts = np.count_nonzero(factors, axis=0)
    is_supernova = ladder.get_row_mask(Kind.SUPERNOVA)[block.rows]
    is_shared = (entry_counts > 1) | ~factors[is_supernova].any(axis=0)
    variances += np.sum(factors[:, ~is_shared] ** 2, axis=1)
    groups = []
    for indices in index_groups:
        is_local = is_shared & (np.count_nonzero(factors[indices], axis=0) == entry_counts)
        local_factors = factors[np.ix_(indices, is_local)]
        matrix = np.diag(variances[indices]) + local_factors @ local_factors.T
        groups.append(RowGroup(block.rows[indices], matrix))
        variances[indices] = matrix.diagonal()
        is_shared &= ~is_local
    return BlockSplit(variances, groups, factors[:, is_shared])


def split_dense_block(
    ladder: Ladder,
    block_index: int,
    marginal_block: Dense,
    design: sparse.csr_array,
    fixed_variances: Floats,
    group_light_curves: bool,
) -> BlockSplit | None:
    """Return the split of a block of ``ladder``, or None if it has none.

    ``marginal_block`` is that block plus ``fixed_variances``, shape (rows,), on its diagonal.
    """
    block = cast(Dense, ladder.covariance.blocks[block_index])
    rows = block.rows
    columns = design[rows]
    columns.eliminate_zeros()
    added_variances = fixed_variances[rows]
    split = get_cached_split(block, columns, added_variances, group_light_curves)
    if split is None:
        if group_light_curves:
            low_rank, within_groups = _split_supernovae(ladder, marginal_block, columns)
        else:
            low_rank, within_groups = _split_rows(ladder, marginal_block, columns), None
        if low_rank is None:
            return None
        split = cache_split(block, columns, added_variances, low_rank, within_groups)
    variances = split.independent_variance + added_variances
    groups = []
    if split.within_groups is not None:
        index_groups = find_connected_rows(split.within_groups)
        groups = [
            RowGroup(rows[indices], matrix + np.diag(variances[indices]))
            for indices, matrix in zip(
                index_groups, _extract_blocks(split.within_groups, index_groups), strict=True
            )
        ]
    factors = split.factors[:, find_nonzero_columns(split.factors)].toarray()
    return BlockSplit(variances, groups, factors, split)


def _extract_blocks(matrix: sparse.csr_array, index_groups: list[Integers]) -> list[Floats]:
    """Return the dense diagonal block of ``matrix`` for each group of indices."""
    if not index_groups:
        return []
    row_indices = np.concatenate([indices.repeat(len(indices)) for indices in index_groups])
    column_indices = np.concatenate([np.tile(indices, len(indices)) for indices in index_groups])
    sizes = np.array([len(indices) for indices in index_groups])
    parts = np.split(matrix[row_indices, column_indices], np.cumsum(sizes**2)[:-1])
    return [part.reshape(size, size) for part, size in zip(parts, sizes, strict=True)]


def _split_rows(ladder: Ladder, block: Dense, design: sparse.csr_array) -> LowRank | None:
    """Return a split in which every row is independent."""
    hosts = ladder.rows["host"].to_numpy()[block.rows]
    if ladder.star_mask[block.rows].any():
        return split_block(block, design, hosts)
    if ladder.get_row_mask(Kind.SUPERNOVA)[block.rows].any():
        return split_maximally(block, design, hosts == "")
    return split_block(block, design, hosts, exact_only=True) or split_maximally(
        block, design, hosts == ""
    )


def _split_supernovae(
    ladder: Ladder, block: Dense, design: sparse.csr_array
) -> tuple[LowRank | None, sparse.csr_array]:
    """Return a split, and the covariance within each supernova that it lacks off its diagonal.

    Each supernova's rows become their mean and contrasts, given the other rows. Those are split,
    and the result is transformed back.
    """
    size = len(block.rows)
    index_groups = find_light_curve_groups(ladder, block)
    if not index_groups:
        return _split_rows(ladder, block, design), sparse.csr_array((size, size))
    groups = [
        RowGroup(indices, block.compute_conditional_gram(indices, np.eye(len(indices))))
        for indices in index_groups
    ]
    transform = GroupTransform(groups, block.variances)
    matrix = transform.apply(transform.apply(block.to_dense()).T)
    split = _split_rows(ladder, Dense(block.rows, matrix), transform.apply(design))
    if split is None:
        return None, sparse.csr_array((size, size))
    inverse = transform.inverse
    conditional = inverse @ sparse.diags_array(split.independent_variance) @ inverse.T
    parts = [
        (matrix - np.diag(matrix.diagonal()), indices, indices)
        for matrix, indices in zip(
            _extract_blocks(conditional, index_groups), index_groups, strict=True
        )
    ]
    low_rank = LowRank(block.rows, conditional.diagonal(), inverse @ split.factors)
    return low_rank, assemble_sparse(parts, (size, size))
