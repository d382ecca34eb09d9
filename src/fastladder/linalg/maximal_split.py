"""Split a block that has no structure by host, with as much independent noise as it allows.

The factors are Nystrom's, as in ``splitting``. A design with a column for nearly every row, as
calibrators have, leaves D undetermined, since any smaller D is matched by larger factors. So D
starts at its upper bound, each row's variance given the others, and is reduced only where
``V^T (C - D) V`` is not positive definite. The split is then continuous in the correlations.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from fastladder.linalg.cholesky import Cholesky
from fastladder.linalg.covariance import Dense, LowRank, find_nonzero_columns
from fastladder.linalg.splitting import (
    MAX_DISTORTION,
    MAX_VARIANCE_ERROR,
    MIN_INDEPENDENT_FRACTION,
    MIN_LEADING_EXCESS,
    compute_leading_eigenpairs,
    compute_orthonormal_basis,
)
from fastladder.validation import Floats, Mask

_MAX_EIGENVECTOR_COUNTS = (48, 192, 768)  # tried in turn, while every one is significant
_MARGIN = 1e-3  # by which V^T C V exceeds V^T D V, as a fraction
_MIN_REDUCTION_COST = 0.02  # of a row within V, relative to one that is orthogonal to V
_MAX_STEP_FRACTION = 0.5  # of a row's independent variance
_BULK_LOADING_THRESHOLDS = (0.1, 0.03, 0.02, 0.01, 0.005, 0.002)  # in units of sqrt(D), in turn
_DAMPING = 0.7
_ITERATION_COUNT = 8
_MAX_REDUCTION_STEPS = 30
_MAX_EXTENSIONS = 4  # of V, by the rows whose variance is least accurate


class _Candidate(NamedTuple):
    diagonal: Floats
    factors: Floats
    errors: Floats  # the absolute relative error of each row's variance


def split_maximally(block: Dense, design: sparse.csr_array, bulk_mask: Mask) -> LowRank | None:
    """Return a split that preserves each row's variance and the Gaussian fit, or None.

    The fit of ``design``, which has the block's rows, is preserved for any data. As few factors as
    possible act on the rows of ``bulk_mask``, whose cost dominates the likelihood's.
    """
    scale = np.sqrt(block.compute_precision_diagonal())[:, None]
    matrix = block.to_dense()
    matrix *= scale  # to units of the conditional variances
    matrix *= scale.T
    solved = block.solve(design[:, find_nonzero_columns(design)].toarray()) / scale
    columns = np.hstack([_find_eigenvectors(matrix), solved])
    for _ in range(1 + _MAX_EXTENSIONS):
        candidates = _generate_candidates(matrix, compute_orthonormal_basis(columns))
        best = min(candidates, key=lambda item: np.sum(item.errors**4), default=None)
        if best is None:
            break
        if best.errors.max() < MAX_VARIANCE_ERROR:
            diagonal, factors = _absorb_negligible_factors(best.diagonal, best.factors)
            factors = _confine_factors(matrix, solved, diagonal, factors, bulk_mask)
            factors *= np.where(np.cos(np.arange(len(factors))) @ factors < 0, -1.0, 1.0)  # unique
            return LowRank(block.rows, diagonal / scale[:, 0] ** 2, factors / scale)
        # A row whose unit vector is in V has its exact covariance.
        inaccurate_rows = np.flatnonzero(best.errors > MAX_VARIANCE_ERROR)
        columns = np.hstack([columns, np.arange(len(matrix))[:, None] == inaccurate_rows])
    return None


def _find_eigenvectors(matrix: Floats) -> Floats:
    """Return the leading eigenvectors whose eigenvalues exceed 1 by ``MIN_LEADING_EXCESS``."""
    for count in _MAX_EIGENVECTOR_COUNTS:
        excesses, eigenvectors = compute_leading_eigenpairs(
            lambda columns: matrix @ columns - columns, len(matrix), count
        )
        if excesses[-1] < MIN_LEADING_EXCESS:
            break
    return eigenvectors[:, excesses > MIN_LEADING_EXCESS]


def _generate_candidates(matrix: Floats, directions: Floats) -> Iterator[_Candidate]:
    """Yield splits that are exact in ``directions``, iterating D towards diag(C - F F^T)."""
    products = matrix @ directions
    gram = directions.T @ products
    # F holds the part of C V outside V, divided by V^T (C - D) V. This margin bounds that ratio.
    outside = products - directions @ gram
    gram -= outside.T @ outside
    variances = matrix.diagonal()
    diagonal = np.ones(len(matrix))
    for _ in range(_ITERATION_COUNT):
        diagonal = _reduce_diagonal(gram, directions, diagonal)
        if (diagonal < MIN_INDEPENDENT_FRACTION * variances).any():
            return
        excess = products - diagonal[:, None] * directions
        cholesky_factor = np.linalg.cholesky(directions.T @ excess)
        factors = linalg.solve_triangular(cholesky_factor, excess.T, lower=True).T
        errors = variances - diagonal - np.vecdot(factors, factors)
        yield _Candidate(diagonal, factors, np.abs(errors / variances))
        if np.abs(errors / variances).max() < _MARGIN:
            return
        diagonal = diagonal + np.maximum(_DAMPING * errors, -_MAX_STEP_FRACTION * diagonal)


def _reduce_diagonal(gram: Floats, directions: Floats, diagonal: Floats) -> Floats:
    """Return a D for which ``gram - V^T D V`` is positive definite, reduced where that fails.

    The factors restore the variance of a row that lies within V, so such rows are reduced most.
    """
    costs = (1 - np.vecdot(directions, directions)) ** 2 + _MIN_REDUCTION_COST
    for _ in range(_MAX_REDUCTION_STEPS):
        ratios, eigenvectors = linalg.eigh(gram, directions.T * diagonal @ directions)
        deficits = (1 - ratios / (1 + _MARGIN)).clip(0)
        if deficits.max(initial=0.0) < _MARGIN / 2:
            return diagonal
        row_deficits = (directions @ eigenvectors) ** 2 @ deficits * diagonal
        steps = row_deficits / costs
        steps *= (deficits @ deficits) / (row_deficits @ steps)
        diagonal = diagonal * (1 - steps.clip(max=min(2 * deficits.max(), _MAX_STEP_FRACTION)))
    ratios = linalg.eigvalsh(gram, directions.T * diagonal @ directions)
    return diagonal * min(1.0, ratios[0] / (1 + _MARGIN))


def _confine_factors(
    matrix: Floats, solved: Floats, diagonal: Floats, factors: Floats, bulk_mask: Mask
) -> Floats:
    """Return rotated factors, with zeros on the bulk rows where that barely changes the fit.

    ``solved`` is inverse(C) X.
    """
    if bulk_mask.all() or bulk_mask.sum() <= factors.shape[1]:
        return factors
    basis = compute_orthonormal_basis(solved)
    probes = Cholesky(basis.T @ matrix @ basis).whiten(basis.T).T  # X^T inverse(C) X = 1
    sd = np.sqrt(diagonal)[:, None]
    _, singular_values, axes = np.linalg.svd((factors / sd)[bulk_mask], full_matrices=False)
    for threshold in _BULK_LOADING_THRESHOLDS:
        is_confined = singular_values < threshold
        # The principal axes of the confined factors are unique, unlike a basis of a null space.
        confined = factors @ axes[is_confined].T * ~bulk_mask[:, None]
        confined = confined @ np.linalg.eigh(confined.T @ confined)[1]
        result = np.hstack([factors @ axes[~is_confined].T, confined])
        changes = result @ (result.T @ probes) - factors @ (factors.T @ probes)
        if np.linalg.norm(changes / sd, 2) < MAX_DISTORTION:
            return result
    return factors


def _absorb_negligible_factors(diagonal: Floats, factors: Floats) -> tuple[Floats, Floats]:
    """Return the factors' principal axes, with the variance of negligible ones on the diagonal."""
    eigenvalues, eigenvectors = np.linalg.eigh(factors.T / diagonal @ factors)
    axes = factors @ eigenvectors[:, ::-1]
    is_negligible = eigenvalues[::-1] < MAX_DISTORTION
    return diagonal + np.sum(axes[:, is_negligible] ** 2, axis=1), axes[:, ~is_negligible]
