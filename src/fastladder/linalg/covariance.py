"""A covariance as independent blocks, each factorised once as low-rank or dense."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import blas, lapack

from fastladder.linalg.cholesky import Cholesky
from fastladder.validation import Floats, Integers, Mask
from fastladder_kernels.matrices.sparse_rows import (
    SparseRows,
    add_transposed_product,
    expand_rows,
    fill_gram,
)

_MIN_CONDITIONAL_VARIANCE_FRACTION = 1e-13  # rounding may leave this much to a duplicate row


def _compute_inverse_gram(matrix: Floats, columns: Floats) -> Floats:
    """Return ``columns.T @ inverse(matrix) @ columns``; NaN unless it is positive definite."""
    if not len(matrix):
        return columns.T @ columns
    cholesky_factor, info = lapack.dpotrf(matrix.T, lower=True, clean=False, overwrite_a=True)
    whitened = blas.dtrsm(
        np.nan if info else 1.0, cholesky_factor, columns.T, side=1, lower=True, trans_a=True
    )
    return whitened @ whitened.T


class LowRank:
    """The covariance ``diag(independent_variance) + factors @ factors.T`` of ``rows``."""

    def __init__(self, rows: Integers, independent_variance: Floats, factors: Floats) -> None:
        factors = np.ascontiguousarray(factors)  # as after a pickle, so that the last bits agree
        self.rows = rows
        self.independent_variance = independent_variance
        self.factors = factors
        self.variances = independent_variance + np.vecdot(factors, factors)
        self._inverse_sd = independent_variance[:, None] ** -0.5
        scaled = factors * self._inverse_sd
        eigenvalues, self._eigenvectors = np.linalg.eigh(scaled.T @ scaled)
        self._sqrt_eigenvalues = np.sqrt(1 + eigenvalues.clip(0))
        self.log_determinant = float(
            np.log(independent_variance).sum() + 2 * np.log(self._sqrt_eigenvalues).sum()
        )

    def __getstate__(self) -> tuple[Any, ...]:
        # Most factors act on one host only, so the sparse form is smaller.
        return self.rows, self.independent_variance, sparse.csc_array(self.factors)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        rows, independent_variance, factors = state
        LowRank.__init__(self, rows, independent_variance, factors.toarray())

    def _apply_low_rank_correction(self, columns: Floats, coefficients: Floats) -> Floats:
        """Return (1 - G A diag(coefficients) A^T G^T) D^-1/2 columns.

        Here G = D^-1/2 F, and A holds the eigenvectors of G^T G.
        """
        scaled = self.factors * self._inverse_sd
        columns = columns * self._inverse_sd
        return columns - scaled @ (
            self._eigenvectors * coefficients @ (self._eigenvectors.T @ (scaled.T @ columns))
        )

    def whiten(self, columns: Floats) -> Floats:
        """Return W columns, where W^T W is the inverse covariance."""
        return self._apply_low_rank_correction(
            columns, 1 / (self._sqrt_eigenvalues * (1 + self._sqrt_eigenvalues))
        )

    def solve(self, columns: Floats) -> Floats:
        """Return the inverse covariance times ``columns``."""
        return (
            self._apply_low_rank_correction(columns, self._sqrt_eigenvalues**-2) * self._inverse_sd
        )

    def compute_conditional_gram(self, indices: Integers, columns: Floats) -> Floats:
        """Return ``columns.T @ V @ columns``, for V the covariance of ``indices`` given others."""
        scale = np.sqrt(self.independent_variance[indices, None])
        scaled_factor = self.woodbury_factor[indices] * scale
        scaled = columns * scale
        if len(indices) <= scaled_factor.shape[1]:
            return _compute_inverse_gram(
                np.eye(len(indices)) - scaled_factor @ scaled_factor.T, scaled
            )
        core = np.eye(scaled_factor.shape[1]) - scaled_factor.T @ scaled_factor
        return scaled.T @ scaled + _compute_inverse_gram(core, scaled_factor.T @ scaled)

    def compute_precision_diagonal(self) -> Floats:
        return 1 / self.independent_variance - np.vecdot(self.woodbury_factor, self.woodbury_factor)

    @cached_property
    def woodbury_factor(self) -> Floats:
        """W, such that the inverse is ``diag(1 / independent_variance) - W @ W.T``."""
        return (
            self.factors
            / self.independent_variance[:, None]
            @ self._eigenvectors
            / self._sqrt_eigenvalues
        )

    def to_dense(self) -> Floats:
        return np.diag(self.independent_variance) + self.factors @ self.factors.T

    def restrict_rows(self, rows: Integers, retained_mask: Mask, added_variance: Floats) -> LowRank:
        """Return the retained rows, relabelled ``rows``, plus diagonal ``added_variance``."""
        factors = self.factors[retained_mask]
        return LowRank(
            rows,
            self.independent_variance[retained_mask] + added_variance,
            factors[:, factors.any(axis=0)],
        )


class Split(NamedTuple):
    """A diagonal plus low-rank matrix that replaces a dense block in a fit of ``design``.

    It was computed with ``added_variance`` on the block's diagonal, which ``independent_variance``
    excludes. If ``design`` is None it replaces the block in any fit. ``within_groups`` adds the
    off-diagonal covariance of each object's rows, and is None if rows were not grouped by object.
    """

    design: sparse.csr_array | None
    added_variance: Floats
    independent_variance: Floats
    factors: sparse.csr_array
    within_groups: sparse.csr_array | None = None

    def restrict_rows(self, retained_mask: Mask, increment: Floats) -> Split:
        """Return the split of the retained rows, with ``increment`` added to their diagonal."""
        rows = np.flatnonzero(retained_mask)
        design = None if self.design is None else self.design[rows]
        return Split(
            design,
            self.added_variance[rows] - increment,
            self.independent_variance[rows] + increment,
            self.factors[rows],
            None if self.within_groups is None else self.within_groups[rows][:, rows],
        )


class Dense(Cholesky):
    """Any symmetric positive definite covariance of ``rows``. It overwrites ``matrix``.

    ``cached_splits`` holds its most recent splits. Methods are as for ``LowRank``.
    """

    def __init__(self, rows: Integers, matrix: Floats) -> None:
        super().__init__(matrix, rows, _MIN_CONDITIONAL_VARIANCE_FRACTION, overwrite=True)
        self.rows = rows
        self.cached_splits: list[Split] = []

    def compute_conditional_gram(self, indices: Integers, columns: Floats) -> Floats:
        inverse_columns = self._inverse_factor[indices.min() :, indices]
        return _compute_inverse_gram(inverse_columns.T @ inverse_columns, columns)

    def compute_precision_diagonal(self) -> Floats:
        return np.vecdot(self._inverse_factor.T, self._inverse_factor.T)

    @cached_property
    def _inverse_factor(self) -> Floats:
        return lapack.dtrtri(np.triu(self._packed.T).T, lower=True, overwrite_c=True)[0]

    def restrict_rows(self, rows: Integers, retained_mask: Mask, added_variance: Floats) -> Dense:
        return Dense(
            rows, self.to_dense()[np.ix_(retained_mask, retained_mask)] + np.diag(added_variance)
        )


class CachedSplit(Dense):
    """A subset of a dense block's rows, which retain their part of its split under further cuts.

    A robust fit needs only the split, so the rows are factorised on demand.
    """

    def __init__(
        self,
        rows: Integers,
        full_block: Dense,
        indices: Integers,
        added_variance: Floats,
        split: Split,
    ) -> None:
        self.rows = rows
        self.variances = full_block.variances[indices] + added_variance
        self.split = split
        self.cached_splits = []
        self._full_block = full_block
        self._indices = indices
        self._added_variance = added_variance

    @classmethod
    def from_block(cls, block: Dense, split: Split) -> CachedSplit:
        if isinstance(block, CachedSplit):
            return cls(block.rows, block._full_block, block._indices, block._added_variance, split)
        size = len(block.rows)
        return cls(block.rows, block, np.arange(size), np.zeros(size), split)

    @cached_property
    def _factorised_block(self) -> Dense:
        retained_mask = np.zeros(len(self._full_block.rows), dtype=bool)
        retained_mask[self._indices] = True
        if retained_mask.all() and not self._added_variance.any():
            return self._full_block
        return self._full_block.restrict_rows(self.rows, retained_mask, self._added_variance)

    @property
    def _packed(self) -> Floats:
        return self._factorised_block._packed

    @property
    def log_determinant(self) -> float:  # type: ignore[override]
        return self._factorised_block.log_determinant

    def restrict_rows(
        self, rows: Integers, retained_mask: Mask, added_variance: Floats
    ) -> CachedSplit:
        split = self.split.restrict_rows(retained_mask, added_variance)
        return CachedSplit(
            rows,
            self._full_block,
            self._indices[retained_mask],
            self._added_variance[retained_mask] + added_variance,
            split,
        )


type Block = LowRank | Dense


def _relabel_rows(block: Block, rows: Integers) -> Block:
    """Return a shallow copy of ``block`` that applies to ``rows``."""
    relabelled = object.__new__(type(block))
    vars(relabelled).update(vars(block), rows=rows)
    return relabelled


def find_nonzero_columns(matrix: sparse.csr_array) -> Integers:
    """Return the indices of the columns that have a stored entry."""
    return np.flatnonzero(np.bincount(matrix.indices, minlength=matrix.shape[1]))


def assemble_sparse(
    parts: Iterable[tuple[Floats, Integers, Any]], shape: tuple[int, int]
) -> sparse.csr_array:
    """Return a sparse matrix from dense ``parts``, each with its row and column indices."""
    entries = [(np.empty(0), np.empty(0, int), np.empty(0, int))]
    for part, rows, columns in parts:
        i, j = np.nonzero(part)
        entries.append((part[i, j], rows[i], np.asarray(columns)[j]))
    values, rows, columns = map(np.concatenate, zip(*entries, strict=True))
    return sparse.csr_array((values, (rows, columns)), shape)


def stack_sparse_columns(
    parts: Iterable[tuple[Floats, Integers]], row_count: int
) -> sparse.csr_array:
    """Return the columns of all ``parts`` side by side; each part has its row indices."""
    indexed_parts = []
    column_count = 0
    for part, rows in parts:
        indexed_parts.append((part, rows, column_count + np.arange(part.shape[1])))
        column_count += part.shape[1]
    return assemble_sparse(indexed_parts, (row_count, column_count))


def to_sparse_rows(matrix: sparse.csr_array) -> SparseRows:
    """Convert ``matrix`` to the one index type that the kernels are compiled for."""
    rows = matrix if matrix.has_sorted_indices else matrix.sorted_indices()
    starts, columns = (np.asarray(array, dtype=np.int64) for array in (rows.indptr, rows.indices))
    return SparseRows(starts, columns, rows.data)


def extract_dense_rows(
    matrix: SparseRows, rows: Integers, column_count: int
) -> tuple[Integers, Floats]:
    """Return the columns that ``rows`` use, and the dense submatrix of those rows and columns."""
    return expand_rows(matrix, np.array(rows, dtype=np.int64), column_count)


def _get_dense_view(matrix: sparse.csr_array) -> Floats | None:
    """Return a dense view of ``matrix`` for BLAS if every entry is stored, else None."""
    rows, columns = matrix.shape
    if matrix.nnz == rows * columns and matrix.has_canonical_format:
        return matrix.data.reshape(rows, columns)
    return None


def multiply_sparse(matrix: sparse.csr_array, vector: Floats) -> Floats:
    """Return ``matrix @ vector``."""
    dense = _get_dense_view(matrix)
    return (matrix if dense is None else dense) @ vector


def multiply_transposed(vector: Floats, matrix: sparse.csr_array) -> Floats:
    """Return ``vector @ matrix``, without the transpose that SciPy would build."""
    if (dense := _get_dense_view(matrix)) is not None:
        return vector @ dense
    result = np.zeros(matrix.shape[1])
    add_transposed_product(to_sparse_rows(matrix), np.ascontiguousarray(vector), result)
    return result


def compute_weighted_gram(matrix: sparse.csr_array, weights: Floats) -> Floats:
    """Return ``matrix.T @ diag(weights) @ matrix``."""
    if matrix.nnz > matrix.shape[0] * max(8, 0.2 * matrix.shape[1]):
        dense = _get_dense_view(matrix)
        scaled = (matrix.toarray() if dense is None else dense) * np.sqrt(weights)[:, None]
        return scaled.T @ scaled
    result = np.zeros((matrix.shape[1],) * 2)
    fill_gram(to_sparse_rows(matrix), weights, result)
    return result


class Covariance:
    """The noise of a table's rows.

    Attributes
    ----------
    variances
        The diagonal.
    blocks
        The sets of correlated rows. Every other row is independent.
    """

    def __init__(self, variances: Floats, blocks: Iterable[Block] = ()) -> None:
        self.variances = np.array(variances, dtype=float)
        self.blocks = tuple(blocks)
        self.independent_mask = np.ones(len(variances), dtype=bool)
        for block in self.blocks:
            self.variances[block.rows] = block.variances
            self.independent_mask[block.rows] = False

    def __len__(self) -> int:
        return len(self.variances)

    def __repr__(self) -> str:
        correlated = len(self) - self.independent_mask.sum()
        return f"<Covariance: {len(self)} rows, {correlated} of them in {len(self.blocks)} blocks>"

    @cached_property
    def log_determinant(self) -> float:
        correlated = sum(block.log_determinant for block in self.blocks)
        return float(np.log(self.variances[self.independent_mask]).sum() + correlated)

    @property
    def _independent_weights(self) -> Floats:
        return np.where(self.independent_mask, 1 / self.variances, 0.0)

    def _iterate_blocks(
        self, columns: sparse.csr_array
    ) -> Iterator[tuple[Block, Integers, Floats]]:
        """Yield each block, the indices of the columns that its rows use, and their entries."""
        rows = to_sparse_rows(columns)
        for block in self.blocks:
            yield block, *extract_dense_rows(rows, block.rows, columns.shape[1])

    def compute_gram(self, columns: sparse.csr_array) -> Floats:
        """Return ``columns.T @ inverse(C) @ columns``."""
        result = compute_weighted_gram(columns, self._independent_weights)
        for block, used, part in self._iterate_blocks(columns):
            whitened = block.whiten(part)
            result[np.ix_(used, used)] += whitened.T @ whitened
        return result

    def solve(self, columns: Floats) -> Floats:
        """Return ``inverse(C) @ columns``, for a vector or a matrix."""
        matrix = columns.reshape(len(self), -1) if columns.ndim == 1 and len(self) else columns
        result = (matrix.T / self.variances).T
        for block in self.blocks:
            result[block.rows] = block.solve(matrix[block.rows])
        return result.reshape(columns.shape)

    def compute_precision_diagonal(self) -> Floats:
        """Return the diagonal of ``inverse(C)``, shape (rows,)."""
        result = 1 / self.variances
        for block in self.blocks:
            result[block.rows] = block.compute_precision_diagonal()
        return result

    def solve_sparse(self, columns: sparse.csr_array) -> sparse.csr_array:
        """Return ``inverse(C) @ columns``, as sparse as the blocks allow."""
        parts = [
            (block.solve(part), block.rows, used)
            for block, used, part in self._iterate_blocks(columns)
        ]
        independent = sparse.diags_array(self._independent_weights) @ columns
        return (independent + assemble_sparse(parts, columns.shape)).tocsr()

    def matrix(self) -> Floats:
        """Return the dense matrix, shape (rows, rows)."""
        result = np.diag(self.variances)
        for block in self.blocks:
            result[np.ix_(block.rows, block.rows)] = block.to_dense()
        return result

    def select_rows(self, retained_mask: Mask) -> Covariance:
        """Return the covariance of the retained rows; only affected blocks are refactorised."""
        return self._restrict_rows(retained_mask, np.zeros(len(self)))

    def add_diagonal(self, added_variance: Floats) -> Covariance:
        """Return the covariance with ``added_variance``, shape (rows,), added to the diagonal."""
        return (
            self._restrict_rows(np.ones(len(self), dtype=bool), added_variance)
            if added_variance.any()
            else self
        )

    def _restrict_rows(self, retained_mask: Mask, added_variance: Floats) -> Covariance:
        new_indices = np.cumsum(retained_mask) - 1
        blocks = []
        for block in self.blocks:
            block_mask = retained_mask[block.rows]
            old_rows = block.rows[block_mask]
            if block_mask.all() and not added_variance[old_rows].any():
                blocks.append(_relabel_rows(block, new_indices[old_rows]))
            elif len(old_rows) > 1:
                blocks.append(
                    block.restrict_rows(new_indices[old_rows], block_mask, added_variance[old_rows])
                )
        return Covariance((self.variances + added_variance)[retained_mask], blocks)

    def concatenate(self, other: Covariance) -> Covariance:
        """Return the block-diagonal covariance of these rows followed by those of ``other``."""
        added = [_relabel_rows(block, block.rows + len(self)) for block in other.blocks]
        return Covariance(np.r_[self.variances, other.variances], [*self.blocks, *added])
