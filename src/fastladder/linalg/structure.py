"""Validate a covariance, and detect its independent blocks and exact low-rank structure."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse import csgraph

from fastladder.errors import InputError
from fastladder.execution.threads import serial_blas
from fastladder.linalg.covariance import Block, Covariance, Dense, LowRank
from fastladder.validation import Floats, Integers, as_floats, format_position, require_finite
from fastladder_kernels.matrices.structure import label_blocks

MAX_DENSE_ROWS = 20_000  # 3.2 GB
_SYMMETRY_TOLERANCE = 1e-5  # in correlation: more than any release's rounding
_SINGLE_PRECISION_RTOL = 1e-6
_SKETCH_SIZE = 80  # columns; also bounds the rank that can be found
_MIN_SKETCH_ROWS = 400  # a smaller block is faster to factorise as a dense matrix


def _require_positive(name: str, variances: Floats) -> Floats:
    is_invalid = require_finite(name, variances) <= 0
    if is_invalid.any():
        raise InputError(
            f"The covariance is not positive definite: {name} is {variances[is_invalid][0]} at "
            f"{format_position(is_invalid)}, and must be positive."
        )
    return variances


def group_rows_by_label(labels: Integers) -> list[Integers]:
    """Return the row indices of each label that has more than one row."""
    shared = np.flatnonzero(np.bincount(labels)[labels] > 1)
    shared = shared[np.argsort(labels[shared], kind="stable")]
    return np.split(shared, 1 + np.flatnonzero(np.diff(labels[shared]))) if len(shared) else []


@serial_blas
def as_covariance(covariance: Any, row_count: int) -> Covariance:
    """Convert a matrix, a vector of variances or a ``Covariance`` of ``row_count`` rows."""
    if isinstance(covariance, Covariance):
        if len(covariance) != row_count:
            raise InputError(
                f"The covariance has {len(covariance)} rows, but the data have {row_count}."
            )
        return covariance
    if row_count > MAX_DENSE_ROWS and np.ndim(covariance) == 2:
        raise InputError(
            f"A covariance matrix of {row_count:,} rows is past the limit of {MAX_DENSE_ROWS:,}. "
            "Pass variances, or variances and factors (factor_covariance), which have no limit."
        )
    values = as_floats("covariance", covariance)
    if values.shape not in ((row_count,), (row_count, row_count)):
        raise InputError(
            f"The covariance must have shape ({row_count}, {row_count}), or ({row_count},) for "
            f"variances, not {values.shape}."
        )
    variances = _require_positive("the variance", values if values.ndim == 1 else values.diagonal())
    if values.ndim == 1:
        return Covariance(variances)
    matrix = _as_symmetric(values, variances**-0.5)
    labels = np.empty(row_count, dtype=np.int64)
    label_blocks(matrix, labels)
    blocks = [
        _detect_low_rank(matrix, rows) or _make_dense_block(matrix, rows)
        for rows in group_rows_by_label(labels)
    ]
    return Covariance(variances, blocks)


@serial_blas
def factor_covariance(variances: ArrayLike, factors: Any) -> Covariance:
    """Return the covariance ``diag(variances) + factors @ factors.T``, never formed as a matrix.

    Parameters
    ----------
    variances
        The independent variance of each row, shape (rows,).
    factors
        Shape (rows, rank), dense or SciPy sparse.

    Returns
    -------
    Covariance
        A value for any ``covariance=`` argument of a ladder.
    """
    independent_variance = _require_positive("d", as_floats("d", variances))
    factors = factors if sparse.issparse(factors) else require_finite("F", as_floats("F", factors))
    if (
        independent_variance.ndim != 1
        or factors.ndim != 2
        or factors.shape[0] != len(independent_variance)
    ):
        raise InputError(
            f"d and F must have shapes (n,) and (n, rank), not {independent_variance.shape} and "
            f"{factors.shape}."
        )
    factors = sparse.csr_array(factors, dtype=float, copy=True)
    factors.eliminate_zeros()
    require_finite("F", factors.data)
    adjacency = sparse.block_array([[None, factors], [factors.T, None]])
    labels = csgraph.connected_components(adjacency, directed=False)[1][: len(independent_variance)]
    blocks = []
    for rows in group_rows_by_label(labels):
        block_factors = factors[rows]
        blocks.append(
            LowRank(
                rows,
                independent_variance[rows],
                block_factors[:, np.unique(block_factors.indices)].toarray(),
            )
        )
    return Covariance(independent_variance + factors.power(2).sum(axis=1), blocks)


def _as_symmetric(matrix: Floats, scale: Floats) -> Floats:
    """Return a C-ordered, read-only view, or a symmetrised copy if rounding requires one."""
    matrix = np.ascontiguousarray(matrix.T if matrix.flags.f_contiguous else matrix)
    # Two products detect an asymmetric or non-finite entry faster than a transposed comparison.
    probe = np.random.default_rng(0).uniform(1, 2, len(matrix)) * scale
    with np.errstate(invalid="ignore", over="ignore"):
        is_symmetric = (np.abs(matrix @ probe - probe @ matrix) * scale < 1e-10).all()
    if not is_symmetric:
        asymmetry = (
            np.abs(require_finite("The covariance", matrix) - matrix.T) * scale * scale[:, None]
        )
        i, j = np.unravel_index(asymmetry.argmax(), asymmetry.shape)
        if asymmetry[i, j] > _SYMMETRY_TOLERANCE:
            raise InputError(
                f"The covariance is not symmetric: entry ({i}, {j}) is {matrix[i, j]:.6g}, but "
                f"({j}, {i}) is {matrix[j, i]:.6g}."
            )
        matrix = (matrix + matrix.T) / 2
    view = matrix.view()
    view.flags.writeable = False
    return view


def _make_dense_block(matrix: Floats, rows: Integers) -> Block:
    span = slice(rows[0], rows[-1] + 1)
    if span.stop - span.start == len(rows):
        return Dense(rows, matrix[span, span].copy())
    return Dense(rows, matrix[np.ix_(rows, rows)])


def _detect_low_rank(matrix: Floats, rows: Integers) -> LowRank | None:
    """Return the block as diagonal plus low rank if that holds to its precision, else None.

    Off the diagonal the correlations are R = F F^T. Partition the rows into three classes: a row's
    shared variance is R[i, b] R[a, b]^+ R[a, i], where a and b are the other two. F follows by
    Nystrom's method. One sparse sketch replaces the classes, so the matrix is read once.
    """
    if len(rows) < _MIN_SKETCH_ROWS:
        return None
    variances = matrix.diagonal()[rows]
    sigma = np.sqrt(variances)
    generator = np.random.default_rng(0)
    left, right = generator.choice(len(rows), (2, _SKETCH_SIZE), replace=False)
    sample = matrix[np.ix_(rows[left], rows[right])]
    single_precision = all(
        (values == values.astype(np.float32)).all() for values in (sample, variances)
    )
    tolerance = _SINGLE_PRECISION_RTOL if single_precision else 1e-12
    singular_values = np.linalg.svd(sample / np.outer(sigma[left], sigma[right]), compute_uv=False)
    if (
        singular_values[-4] > tolerance * singular_values[0]
    ):  # a sample off the diagonal has full rank
        return None

    # Each row's independent variance, from the two classes that it is not in.
    index = np.arange(len(rows))
    buckets = index % 3 * _SKETCH_SIZE + index // 3 % _SKETCH_SIZE
    weights = generator.uniform(0.5, 1.5, len(rows)) * generator.choice([-1, 1], len(rows))
    sketch = sparse.csr_array((weights, (buckets, index)))
    scaled_sketch = sparse.csr_array(
        (weights / sigma, (buckets, rows)), (3 * _SKETCH_SIZE, len(matrix))
    )
    sketched = (scaled_sketch @ matrix)[:, rows] / sigma
    classes = sketched.reshape(3, _SKETCH_SIZE, -1)
    cores = (sketch @ sketched.T).reshape(3, _SKETCH_SIZE, 3, _SKETCH_SIZE)
    independent_fraction = np.empty(len(rows))
    for this, a, b in ((0, 1, 2), (1, 2, 0), (2, 0, 1)):
        core_inverse = np.linalg.pinv(cores[a, :, b], rcond=tolerance)
        independent_fraction[this::3] = 1 - np.sum(
            classes[b, :, this::3] * (core_inverse @ classes[a, :, this::3]), 0
        )
    if independent_fraction.min() < 1e-6:
        return None

    # The factors, from the sketch with the diagonal subtracted.
    sketched[buckets, index] -= weights * independent_fraction
    shared = classes.sum(axis=0)
    core = (sketch @ shared.T).reshape(3, _SKETCH_SIZE, _SKETCH_SIZE).sum(axis=0)
    eigenvalues, eigenvectors = np.linalg.eigh((core + core.T) / 2)
    significant = eigenvalues > tolerance * eigenvalues[-1]
    factors = shared.T @ (eigenvectors[:, significant] / np.sqrt(eigenvalues[significant]))
    independent_fraction = 1 - np.vecdot(factors, factors)

    # Random probes of the whole block confirm the result.
    probes = generator.standard_normal((len(rows), 4))
    padded = np.zeros((4, len(matrix)))
    padded[:, rows] = probes.T / sigma
    span = slice(rows[0], rows[-1] + 1)
    actual = (padded[:, span] @ matrix[span, span]).T[rows - rows[0]] / sigma[:, None]
    residuals = actual - independent_fraction[:, None] * probes - factors @ (factors.T @ probes)
    if not (
        significant.any()
        and independent_fraction.min() > 1e-6
        and np.abs(residuals).max() < 10 * tolerance
    ):
        return None
    return LowRank(rows, independent_fraction * variances, factors * sigma[:, None])
