"""Change a covariance by a diagonal and a low-rank term, and keep its block structure."""

import numpy as np
from scipy import sparse

from fastladder.linalg.covariance import (
    Block,
    Covariance,
    Dense,
    LowRank,
    find_nonzero_columns,
    stack_sparse_columns,
)
from fastladder.linalg.structure import factor_covariance
from fastladder.validation import Floats

# The largest fraction of a row's independent variance that can be removed.
MAX_REMOVED_FRACTION = 0.9


def _update_dense_block(block: Block, removed_variance: Floats, factors: sparse.csr_array) -> Block:
    if not (removed_variance.any() or factors.nnz):
        return block
    matrix = np.array(block.to_dense())
    # Each row's variance given the others bounds it alone, and the eigenvalue bounds them jointly.
    limit = MAX_REMOVED_FRACTION / block.compute_precision_diagonal()
    removed_variance = np.minimum(removed_variance, limit)
    whitened = block.whiten(np.diag(np.sqrt(removed_variance)))
    largest_fraction = np.linalg.eigvalsh(whitened.T @ whitened)[-1]
    scale = MAX_REMOVED_FRACTION / max(largest_fraction, MAX_REMOVED_FRACTION)
    matrix[np.diag_indices_from(matrix)] -= scale * removed_variance
    columns = factors[:, find_nonzero_columns(factors)].toarray()
    return Dense(block.rows, matrix + columns @ columns.T)


def update_covariance(
    covariance: Covariance, removed_variance: Floats, factors: sparse.csr_array
) -> Covariance:
    """Return ``covariance - diag(removed_variance) + factors @ factors.T``.

    ``removed_variance`` is limited by ``MAX_REMOVED_FRACTION``, so the result is positive definite.
    A dense block stays independent of all other rows, even if a factor spans both.
    """
    variances = covariance.variances.copy()
    dense_mask = np.zeros(len(variances), dtype=bool)
    low_rank_parts, dense_blocks = [], []
    for block in covariance.blocks:
        if isinstance(block, LowRank):
            variances[block.rows] = block.independent_variance
            low_rank_parts.append((block.factors, block.rows))
        else:
            dense_mask[block.rows] = True
            rows = block.rows
            dense_blocks.append(_update_dense_block(block, removed_variance[rows], factors[rows]))
    variances -= np.minimum(removed_variance, MAX_REMOVED_FRACTION * variances)
    added_factors = sparse.diags_array(1.0 * ~dense_mask) @ factors
    all_factors = sparse.hstack(
        [stack_sparse_columns(low_rank_parts, len(variances)), added_factors]
    )
    low_rank = factor_covariance(variances, all_factors)
    return Covariance(low_rank.variances, [*low_rank.blocks, *dense_blocks])
