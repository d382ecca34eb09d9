"""Split correlated rows into independent noise and shared factors: C = D + F F^T.

Given the factors' amplitudes the rows are independent, so each can have its own hyper-parameter.

A matrix of full rank has no such form, but a fit of the design X needs only inverse(C) X. With
K = C - D and any directions V, Nystrom's ``F F^T = K V inverse(V^T K V) V^T K`` has
``(D + F F^T) V = C V``. So if V spans inverse(C) X, the Gaussian fit is exactly that of C, for any
D. V also holds C's leading eigenvectors, and D is chosen to preserve each row's variance.

The kernels' cost grows with the non-zero entries of F, so the correlation between hosts is removed
first, as a few factors of all the rows. Most of the other factors then act on one host only.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.linalg import blas, lapack

from fastladder.errors import InputError
from fastladder.linalg.cholesky import Cholesky
from fastladder.linalg.covariance import CachedSplit, Dense, LowRank, Split, find_nonzero_columns
from fastladder.validation import Floats, Integers

MAX_DISTORTION = 0.003  # the largest rms shift of a Gaussian estimate, in standard deviations
_TARGET_VARIANCE_ERROR = 0.03  # the largest relative error of a row's variance that ends the search
MAX_VARIANCE_ERROR = 0.25  # the largest that is accepted
_CROSS_HOST_THRESHOLDS = (0.01, 0.003, 0.001)  # eigenvalues of the cross-host correlation, in turn
_CROSS_HOST_BATCH_SIZE = 12
_MIN_DESIGN_FACTOR_EIGENVALUE = 0.05  # such a factor counts as one more column of the design
MIN_LEADING_EXCESS = 0.1  # a host's leading eigenvalue gets a factor if it exceeds 1 by this much
_MIN_MARGIN = 0.005  # fraction of each row's independent variance that is left to the factors
MIN_INDEPENDENT_FRACTION = 1e-3  # of a row's variance
_OVERSAMPLING_COLUMNS = 8  # columns beyond the rank, which speed up subspace iteration
_MAX_ITERATIONS = 40
_SWEEP_COUNT = 8
_SPLIT_CACHE_SIZE = 4  # splits of one block


class _RankLimits(NamedTuple):
    """Which of a host's eigenvectors become factors, in units of the conditional variances."""

    max_rank: int
    rows_per_factor: int
    min_excess: float  # of the eigenvalue over 1


_LOW_RANK_LIMITS = _RankLimits(max_rank=8, rows_per_factor=3, min_excess=1.0)
_HIGH_RANK_LIMITS = _RankLimits(max_rank=96, rows_per_factor=2, min_excess=MIN_LEADING_EXCESS)


class _HostBlock(NamedTuple):
    """One host's rows, and their correlations after subtracting the cross-host factors."""

    span: slice
    matrix: Floats
    cholesky: Cholesky
    conditional_variances: Floats  # each row's variance, given the others
    eigenvectors: Floats


def get_cached_split(
    block: Dense, design: sparse.csr_array, added_variance: Floats, is_grouped: bool = False
) -> Split | None:
    """Return the block's split for ``design`` and ``added_variance`` if it is cached, else None.

    An entry of ``cached_splits`` must have exactly these columns, so that no result depends on
    earlier fits. ``is_grouped`` says whether the split must have ``within_groups``.
    """
    inherited = block.split if isinstance(block, CachedSplit) else None
    if inherited and (inherited.within_groups is not None) != is_grouped:
        inherited = None
    if inherited and inherited.design is None:
        return inherited
    column_keys = _get_column_keys(design)
    for split in block.cached_splits:
        if (
            (split.within_groups is not None) == is_grouped
            and np.array_equal(split.added_variance, added_variance)
            and _get_column_keys(split.design) == column_keys
        ):
            return split
    if inherited and np.array_equal(inherited.added_variance, added_variance):
        return inherited if column_keys <= _get_column_keys(inherited.design) else None
    return None


def cache_split(
    block: Dense,
    design: sparse.csr_array,
    added_variance: Floats,
    low_rank: LowRank,
    within_groups: sparse.csr_array | None = None,
) -> Split:
    """Store and return the result of ``split_block`` for ``block`` plus ``added_variance``."""
    split = Split(
        design,
        added_variance,
        low_rank.independent_variance - added_variance,
        sparse.csr_array(low_rank.factors),
        within_groups,
    )
    block.cached_splits[:] = [split, *block.cached_splits[: _SPLIT_CACHE_SIZE - 1]]
    return split


def _get_column_keys(design: sparse.csr_array | None) -> set[bytes]:
    """Return one hashable key per non-empty column."""
    columns = sparse.csc_array(design)
    rows = columns.indices.astype(np.int64)
    spans = (slice(first, last) for first, last in pairwise(columns.indptr) if last > first)
    return {rows[span].tobytes() + columns.data[span].tobytes() for span in spans}


def split_block(
    block: Dense, design: sparse.csr_array, hosts: np.ndarray, exact_only: bool = False
) -> LowRank | None:
    """Return a split that preserves each row's variance and the Gaussian fit, or None.

    The fit of ``design`` is preserved for any data. ``design`` and ``hosts`` have the block's rows.
    ``exact_only`` forbids factors derived from the design, so only a low-rank block splits.
    """
    codes = pd.factorize(hosts)[0]
    order = np.argsort(codes, kind="stable")
    inverse_order = np.argsort(order)
    sigma = np.sqrt(block.variances)
    columns = design[:, find_nonzero_columns(design)].toarray()
    solved = block.whiten(compute_orthonormal_basis(block.whiten(columns)), transposed=True)
    probes = (solved * sigma[:, None])[order]  # inverse(C) X, with X^T inverse(C) X = 1
    correlation = block.to_dense()
    if (np.diff(order) < 0).any():
        correlation = correlation[np.ix_(order, order)]
    correlation /= sigma[order]
    correlation /= sigma[order, None]
    products = correlation @ probes

    scaled = (columns / sigma[:, None])[order]
    best = None
    min_error = MAX_VARIANCE_ERROR
    for variances, factors in _generate_candidate_splits(
        correlation, scaled, codes[order], exact_only
    ):
        if variances.min() <= MIN_INDEPENDENT_FRACTION:
            continue
        split = LowRank(order, variances, factors)
        residuals = split.whiten(
            products - variances[:, None] * probes - factors @ (factors.T @ probes)
        )
        distortion = np.sqrt(np.linalg.eigvalsh(residuals.T @ residuals).max(initial=0.0))
        error = np.abs(split.variances - 1).max()
        if distortion < MAX_DISTORTION and error < min_error:
            best = LowRank(
                block.rows,
                variances[inverse_order] * block.variances,
                factors[inverse_order] * sigma[:, None],
            )
            min_error = error
        if min_error < _TARGET_VARIANCE_ERROR:
            break
    return best


def _generate_candidate_splits(
    correlation: Floats, design: Floats, codes: Integers, exact_only: bool
) -> Iterator[tuple[Floats, Floats]]:
    """Yield (D, F) for rows sorted by host, from the cheapest to evaluate to the most general."""
    for attempt, (spans, cross_factors, limits) in enumerate(_generate_layouts(correlation, codes)):
        if exact_only:  # beyond a third of the rows, D is barely determined
            limits = limits._replace(rows_per_factor=3)
        try:
            hosts = [_build_host_block(correlation, cross_factors, span, limits) for span in spans]
        except InputError:  # subtracting the cross-host factors made a block indefinite
            continue
        eigenvalues, eigenvectors = np.linalg.eigh(cross_factors.T @ cross_factors)
        extended_design = np.hstack(
            [design, cross_factors @ eigenvectors[:, eigenvalues > _MIN_DESIGN_FACTOR_EIGENVALUE]]
        )
        designs = [] if exact_only else [extended_design]
        if exact_only or attempt == 0:  # a block of low rank needs no factors for the design
            designs.insert(0, design[:, :0])
        for columns in designs:
            if split := _factorise_hosts(hosts, columns):
                variances, factors = split
                yield variances, np.hstack([factors, cross_factors])


def _generate_layouts(
    correlation: Floats, codes: Integers
) -> Iterator[tuple[list[slice], Floats, _RankLimits]]:
    """Yield the hosts' row ranges, cross-host factors and rank limits, in order of rising cost.

    The last layout treats all rows as one host.
    """
    edges = np.r_[0, np.cumsum(np.bincount(codes))]
    spans = [slice(first, last) for first, last in pairwise(edges)]
    cross_factors = no_factors = np.empty((len(codes), 0))
    if len(spans) == 1:
        yield spans, no_factors, _LOW_RANK_LIMITS
    else:
        for threshold in _CROSS_HOST_THRESHOLDS:
            extended = _extend_cross_host_factors(correlation, spans, cross_factors, threshold)
            if extended.shape[1] > cross_factors.shape[1] or cross_factors is no_factors:
                yield spans, extended, _LOW_RANK_LIMITS
            cross_factors = extended
        yield spans, cross_factors, _HIGH_RANK_LIMITS
    yield [slice(0, len(codes))], no_factors, _HIGH_RANK_LIMITS


def compute_orthonormal_basis(columns: Floats) -> Floats:
    """Return orthonormal columns with the same span, dropping linearly dependent ones."""
    lengths = np.linalg.norm(columns, axis=0)
    return _compute_principal_axes(columns[:, lengths > 0] / lengths[lengths > 0], 1e-7)


def _compute_principal_axes(columns: Floats, min_singular_value: float) -> Floats:
    axes, singular_values, _ = np.linalg.svd(columns, full_matrices=False)
    return axes[:, singular_values > min_singular_value]


def compute_leading_eigenpairs(
    multiply: Callable[[Floats], Floats], size: int, count: int
) -> tuple[Floats, Floats]:
    """Approximate the largest eigenpairs of a symmetric matrix, by subspace iteration."""
    product = np.random.default_rng(0).standard_normal(
        (size, min(count + _OVERSAMPLING_COLUMNS, size))
    )
    for _ in range(4):
        basis = np.linalg.qr(product)[0]
        product = multiply(basis)
    eigenvalues, eigenvectors = np.linalg.eigh(basis.T @ product)
    return eigenvalues[::-1][:count], basis @ eigenvectors[:, ::-1][:, :count]


def _extend_cross_host_factors(
    correlation: Floats, spans: list[slice], cross_factors: Floats, threshold: float
) -> Floats:
    """Extend ``cross_factors`` to a G for which G G^T is the correlation between hosts."""
    diagonal_blocks = [correlation[span, span].copy() for span in spans]
    for span in spans:
        correlation[span, span] = 0.0

    def multiply_residual(columns: Floats) -> Floats:
        result = correlation @ columns - cross_factors @ (cross_factors.T @ columns)
        for span in spans:
            result[span] += cross_factors[span] @ (cross_factors[span].T @ columns[span])
        return result

    eigenvalues, eigenvectors = compute_leading_eigenpairs(
        multiply_residual, len(cross_factors), _CROSS_HOST_BATCH_SIZE
    )
    cross_factors = np.hstack(
        [
            cross_factors,
            eigenvectors[:, eigenvalues > threshold]
            * np.sqrt(eigenvalues[eigenvalues > threshold]),
        ]
    )
    # Least squares for one host at a time. The ridge stops a factor collapsing onto one host.
    ridge = 1e-3 * threshold * np.eye(cross_factors.shape[1])
    for _ in range(_SWEEP_COUNT):
        gram = cross_factors.T @ cross_factors
        for span in spans:
            gram -= cross_factors[span].T @ cross_factors[span]
            cross_factors[span] = np.linalg.solve(
                gram + ridge, (correlation[span] @ cross_factors).T
            ).T
            gram += cross_factors[span].T @ cross_factors[span]
    for span, part in zip(spans, diagonal_blocks, strict=True):
        correlation[span, span] = part
    return cross_factors


def _build_host_block(
    correlation: Floats, cross_factors: Floats, span: slice, limits: _RankLimits
) -> _HostBlock:
    matrix = correlation[span, span] - cross_factors[span] @ cross_factors[span].T
    block = Dense(np.arange(len(matrix)), matrix.copy())
    conditional = 1 / block.compute_precision_diagonal()
    scale = conditional[:, None] ** -0.5
    count = min(limits.max_rank, len(matrix) // limits.rows_per_factor)
    excess = matrix * scale * scale.T - np.eye(len(matrix))
    eigenvalues, eigenvectors = compute_leading_eigenpairs(excess.dot, len(matrix), count)
    is_selected = eigenvalues > limits.min_excess
    is_selected[:1] = eigenvalues[:1] > MIN_LEADING_EXCESS
    return _HostBlock(span, matrix, block, conditional, eigenvectors[:, is_selected] * scale)


def _build_directions(hosts: list[_HostBlock], design: Floats) -> Floats:
    """Return V, with orthonormal columns: each host's directions, then the shared ones."""
    is_used = np.array([design[host.span].any(axis=0) for host in hosts])
    shared = is_used.sum(axis=0) > 1
    local = []
    solved = np.empty((len(design), np.count_nonzero(shared)))
    for host, used in zip(hosts, is_used, strict=True):
        host_solved = host.cholesky.solve(design[host.span])
        solved[host.span] = host_solved[:, shared]
        basis = compute_orthonormal_basis(
            np.hstack([host.eigenvectors, host_solved[:, used & ~shared]])
        )
        local.append(np.zeros((len(design), basis.shape[1])))
        local[-1][host.span] = basis
    host_directions = np.hstack(local)
    shared_basis = compute_orthonormal_basis(solved)
    return np.hstack(
        [
            host_directions,
            _compute_principal_axes(
                shared_basis - host_directions @ (host_directions.T @ shared_basis), 1e-6
            ),
        ]
    )


def _factorise_hosts(hosts: list[_HostBlock], design: Floats) -> tuple[Floats, Floats] | None:
    """Return D and F, exact for ``design``, by iterating D = (1 - margin) diag(C - F F^T).

    The Cholesky factor of V^T K V is an arrowhead, so F has the zeros of V. If that matrix is not
    positive definite, the rows of the failing direction get a smaller D and a wider margin. Return
    None if it never is.
    """
    directions = _build_directions(hosts, design)
    products = np.vstack([host.matrix @ directions[host.span] for host in hosts])
    variances = np.concatenate([host.matrix.diagonal() for host in hosts])
    if not directions.shape[1]:
        return variances, directions
    diagonal = 0.9 * np.concatenate([host.conditional_variances for host in hosts])
    margin = np.full(len(diagonal), _MIN_MARGIN if design.shape[1] else 0.0)
    best = None
    min_error = np.inf
    transposed = sparse.csr_array(directions.T)
    for _ in range(_MAX_ITERATIONS + len(hosts)):
        excess = products - diagonal[:, None] * directions  # K V
        cholesky_factor, info = lapack.dpotrf(transposed @ excess, lower=True)
        if info:
            failing_rows = directions[:, info - 1] != 0
            if best is None:
                diagonal[failing_rows] *= 0.8
            else:
                margin[failing_rows] = np.clip(2 * margin[failing_rows], _MIN_MARGIN, 0.5)
                diagonal[failing_rows] *= 1 - margin[failing_rows]
            continue
        factors = blas.dtrsm(1.0, cholesky_factor, excess.T, lower=True, overwrite_b=True).T
        remaining = variances - np.vecdot(factors, factors)
        error = np.mean((diagonal - remaining) ** 2)
        if error < min_error:
            best = diagonal.copy(), factors
            min_error = error
        change = np.maximum((1 - margin) * remaining, MIN_INDEPENDENT_FRACTION) - diagonal
        if (np.abs(change) < np.maximum(margin / 5, 1e-9)).all():
            break
        diagonal += change / 2
    return best


def localise_factors(block: LowRank, hosts: np.ndarray) -> Floats:
    """Return the factors, rotated so that as many as possible act on one host only.

    A recovered F is a dense, arbitrary rotation of the true one, and the kernels' cost grows with
    its non-zero entries.
    """
    codes, unique_hosts = pd.factorize(hosts)
    if len(unique_hosts) == 1 or (block.factors == 0).mean() > 0.5:
        return block.factors
    scale = np.sqrt(block.independent_variance)[:, None]
    remaining = block.factors / scale
    host_factors = []
    tolerance = 1e-11 * np.sum(remaining**2)
    for code in range(len(unique_hosts)):
        outside = remaining[codes != code]
        eigenvalues, eigenvectors = np.linalg.eigh(outside.T @ outside)
        is_local = eigenvalues < tolerance
        host_factors.append(
            np.where((codes == code)[:, None], remaining @ eigenvectors[:, is_local], 0.0)
        )
        remaining = remaining @ eigenvectors[:, ~is_local]
    factors = np.hstack([*host_factors, remaining]) * scale
    return factors[:, factors.any(axis=0)]
