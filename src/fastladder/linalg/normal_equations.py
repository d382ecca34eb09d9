"""The normal equations of a Gaussian linear system: construction, solution and downdating."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from fastladder.errors import InputError, format_names
from fastladder.linalg.covariance import (
    Covariance,
    LowRank,
    extract_dense_rows,
    multiply_sparse,
    multiply_transposed,
    stack_sparse_columns,
    to_sparse_rows,
)
from fastladder.validation import Floats, Integers
from fastladder_kernels.density import Density, DensityTerm
from fastladder_kernels.maths.noise_distributions import GAUSSIAN_SHAPE
from fastladder_kernels.terms.quadratic import make_quadratic_term
from fastladder_kernels.terms.tiling import RowNoise, tile_rows
from fastladder_kernels.terms.transforms import make_negation_term

_SINGULARITY_RTOL = 1e-12  # minimum conditional precision of a parameter, relative to its diagonal


class SingularSystemError(InputError):
    """Normal equations leave some combination of parameters unconstrained."""


class NormalPrior(Protocol):
    """Per parameter, ln p(q) = log_density_slope q - precision (q - mean)^2 / 2 + constant."""

    @property
    def mean(self) -> Floats: ...

    @property
    def precision(self) -> Floats: ...

    @property
    def log_density_slope(self) -> Floats: ...


class Solution(NamedTuple):
    """A normal posterior, with an upper triangular square root of its covariance."""

    mean: Floats
    covariance_sqrt: Floats

    @property
    def covariance(self) -> Floats:
        return self.covariance_sqrt @ self.covariance_sqrt.T

    @property
    def sd(self) -> Floats:
        return np.sqrt(np.vecdot(self.covariance_sqrt, self.covariance_sqrt))


class NormalEquations(NamedTuple):
    """chi2(q) = chi2 - 2 information_vector @ d + d @ matrix @ d, with d = q - centre.

    Expanding about a centre near the solution keeps chi2 free of cancellation.
    """

    centre: Floats
    chi2: float
    information_vector: Floats
    matrix: Floats
    log_normalisation: float

    @classmethod
    def build(
        cls,
        design: sparse.csr_array,
        y: Floats,
        covariance: Covariance,
        centre: Floats,
        matrix: Floats | None = None,
    ) -> NormalEquations:
        """Return the equations of ``y = design @ q + noise``.

        ``centre`` may omit the last columns, for which it is zero. Pass ``matrix`` if the normal
        matrix is already computed.
        """
        matrix = covariance.compute_gram(design) if matrix is None else matrix
        centre = np.concatenate([centre, np.zeros(design.shape[1] - len(centre))])
        residuals = y - multiply_sparse(design, centre)
        weighted = covariance.solve(residuals)
        constant = -(covariance.log_determinant + len(y) * math.log(2 * math.pi)) / 2
        chi2 = float(residuals @ weighted)
        return cls(centre, chi2, multiply_transposed(weighted, design), matrix, constant)

    def combine_columns(self, leading_count: int, mixing: Floats) -> NormalEquations:
        """Keep ``leading_count`` columns, and multiply the others by ``mixing``."""
        size = leading_count + mixing.shape[1]
        cross = self.matrix[:, leading_count:] @ mixing
        matrix = np.empty((size, size))
        matrix[:leading_count, :leading_count] = self.matrix[:leading_count, :leading_count]
        matrix[:leading_count, leading_count:] = cross[:leading_count]
        matrix[leading_count:, :leading_count] = cross[:leading_count].T
        matrix[leading_count:, leading_count:] = mixing.T @ cross[leading_count:]
        information = np.concatenate(
            [
                self.information_vector[:leading_count],
                self.information_vector[leading_count:] @ mixing,
            ]
        )
        centre = np.concatenate([self.centre[:leading_count], np.zeros(size - leading_count)])
        return NormalEquations(centre, self.chi2, information, matrix, self.log_normalisation)

    def compute_chi2(self, point: Floats) -> float:
        """Return chi2 at the parameters ``point``."""
        offset = point - self.centre
        return float(self.chi2 + offset @ (self.matrix @ offset - 2 * self.information_vector))

    def solve(self, prior: NormalPrior, names: Sequence[str]) -> Solution:
        """Return the posterior under the normal and linear terms of ``prior``; ignore bounds."""
        size = len(self.information_vector)
        precision = prior.precision[:size]
        matrix = self.matrix.copy()
        diagonal = matrix.ravel()[:: size + 1]
        diagonal += precision
        information = (
            self.information_vector
            + prior.log_density_slope[:size]
            + precision * (prior.mean[:size] - self.centre)
        )
        factor, info = lapack.dpotrf(matrix.T, lower=True)
        if info or (factor.diagonal() ** 2 / diagonal).min() < _SINGULARITY_RTOL:
            raise _make_singular_error(matrix, names)
        covariance_sqrt = lapack.dtrtri(factor, lower=True, overwrite_c=True)[0].T
        return Solution(
            self.centre + covariance_sqrt @ (information @ covariance_sqrt), covariance_sqrt
        )

    @property
    def nonzero_columns(self) -> Integers:
        """The columns that some row depends on."""
        return np.flatnonzero(self.matrix.diagonal())

    def make_term(self) -> DensityTerm:
        """Return the normalised log-likelihood as a density term."""
        used = self.nonzero_columns
        value = self.log_normalisation - self.chi2 / 2
        precision = self.matrix[np.ix_(used, used)]
        return make_quadratic_term(
            used, self.centre[used], value, self.information_vector[used], precision
        )


def solve_damped(matrix: Floats, information_vector: Floats) -> Floats:
    """Solve normal equations, damped so that a solution exists for any design."""
    diagonal = matrix.diagonal()
    damped = matrix.copy()
    damped.ravel()[:: len(information_vector) + 1] += np.where(diagonal > 0, 1e-11 * diagonal, 1.0)
    _, solution, info = lapack.dposv(damped.T, information_vector, lower=True, overwrite_a=True)
    return np.zeros(len(information_vector)) if info else solution


def _make_singular_error(matrix: Floats, names: Sequence[str]) -> SingularSystemError:
    scale = np.sqrt(np.where(matrix.diagonal() > 0, matrix.diagonal(), 1.0))
    direction = np.linalg.eigh(matrix / np.outer(scale, scale))[1][:, 0]
    degenerate_names = [names[i] for i in np.flatnonzero(np.abs(direction) > 1e-5).tolist()][::-1]
    problem = (
        "no row depends on it" if len(degenerate_names) == 1 else "they are exactly degenerate"
    )
    return SingularSystemError(
        f"The data cannot fix {format_names(degenerate_names)}: {problem}. Add an anchor, a "
        "Term or other data that constrain them, or give one a normal prior."
    )


def make_woodbury_terms(
    design: sparse.csr_array, y: Floats, covariance: Covariance, centre: Floats
) -> list[DensityTerm]:
    """Return terms that sum to the log-likelihood, for wide designs with a low-rank covariance.

    Correlations fill in the normal matrix, and an evaluation then costs the square of its size.
    But with ``inverse(C) = inverse(D) - W @ W.T``, chi2 is that of uncorrelated rows, whose normal
    matrix stays sparse, minus that of the few rows ``W.T @ design``.
    """
    low_rank = [block for block in covariance.blocks if isinstance(block, LowRank)]
    others = [block for block in covariance.blocks if not isinstance(block, LowRank)]
    variances = covariance.variances.copy()
    for block in low_rank:
        variances[block.rows] = block.independent_variance
    equations = NormalEquations.build(design, y, Covariance(variances, others), centre)
    shared = stack_sparse_columns(
        [(block.woodbury_factor, block.rows) for block in low_rank], len(y)
    ).T.tocsr()
    rank = shared.shape[0]
    if not rank:
        return [equations.make_term()]

    noise = RowNoise(np.ones(rank), np.zeros(rank, dtype=bool), np.full(rank, -1), GAUSSIAN_SHAPE)
    column_count = design.shape[1]
    rows = tile_rows(
        column_count, to_sparse_rows(shared @ design), shared @ y, noise, np.zeros(rank)
    )
    # Subtracting those rows subtracts their normalisation too, so add it back.
    constant = (len(y) + rank) * GAUSSIAN_SHAPE.log_density_at_zero - covariance.log_determinant / 2
    normalised = equations._replace(log_normalisation=constant)
    return [normalised.make_term(), make_negation_term(Density(column_count, [rows.term]))]


class Downdate(NamedTuple):
    """The terms to subtract from the normal equations, on the columns ``column_indices``."""

    column_indices: Integers
    matrix: Floats
    information_vector: Floats


class DowndateCalculator:
    """A callable that returns the ``Downdate`` for removing some rows of correlated data.

    Removing rows S is equivalent to giving each a free offset. With P = inverse(C) and W = P X,
    that subtracts ``W[S].T inverse(P[S, S]) W[S]`` from the normal matrix, so no large matrix is
    refactorised.
    """

    def __init__(self, covariance: Covariance, design: sparse.csr_array, residuals: Floats) -> None:
        self._covariance = covariance
        self._design = to_sparse_rows(design)
        self._column_count = design.shape[1]
        self._residuals = residuals
        self._block_indices = np.full(len(covariance), -1)
        self._indices_in_block = np.zeros(len(covariance), dtype=np.int64)
        self._weighted_columns = []
        for block_index, block in enumerate(covariance.blocks):
            self._block_indices[block.rows] = block_index
            self._indices_in_block[block.rows] = np.arange(len(block.rows))
            used, columns = self._extract_columns(block.rows)
            self._weighted_columns.append((used, np.ascontiguousarray(block.solve(columns))))

    def _extract_columns(self, rows: Integers) -> tuple[Integers, Floats]:
        """Return the columns that ``rows`` use, and their entries followed by the residuals."""
        used, entries = extract_dense_rows(self._design, rows, self._column_count)
        return used, np.concatenate([entries, self._residuals[rows, None]], axis=1)

    def _compute_gram(self, block_index: int, rows: Integers) -> tuple[Integers, Floats]:
        if block_index < 0:
            used, columns = self._extract_columns(rows)
            return used, columns.T / self._covariance.variances[rows] @ columns
        used, weighted = self._weighted_columns[block_index]
        indices = self._indices_in_block[rows]
        return used, self._covariance.blocks[block_index].compute_conditional_gram(
            indices, weighted[indices]
        )

    def __call__(self, rows: Integers) -> Downdate:
        block_indices = self._block_indices[rows]
        parts = [
            self._compute_gram(block_index, rows[block_indices == block_index])
            for block_index in sorted({*block_indices.tolist()})
        ]
        is_used = np.zeros(self._column_count, dtype=bool)
        for columns, _ in parts:
            is_used[columns] = True
        used = is_used.nonzero()[0]
        matrix = np.zeros((len(used), len(used)))
        information = np.zeros(len(used))
        for columns, gram in parts:
            indices = used.searchsorted(columns)
            matrix[indices[:, None], indices] += gram[:-1, :-1]
            information[indices] += gram[:-1, -1]
        return Downdate(used, matrix, information)
