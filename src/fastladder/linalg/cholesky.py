"""The Cholesky factorisation C = L L^T of a covariance, for whitening and solving."""

import math
from typing import Any

import numpy as np
from scipy.linalg import blas, lapack

from fastladder.errors import InputError
from fastladder.validation import Floats

_TRANSPOSE_BATCH_SIZE = 128  # rows that are transposed at once, within the cache


def make_not_positive_definite_error(row: int) -> InputError:
    """Return the error for a factorisation that fails at ``row``."""
    return InputError(
        f"The covariance is not positive definite: row {row} has no conditional variance given "
        "the preceding rows. Check for duplicate rows or correlations beyond 1."
    )


class Cholesky:
    """A factorised symmetric positive definite matrix. Methods accept a vector or a matrix.

    Parameters
    ----------
    rows
        The row labels for error messages. The default is 0, 1, 2, ...
    min_variance_fraction
        Raise if a row's variance, given the preceding rows, is at most this fraction of its total.
    overwrite
        Whether to reuse the memory of ``matrix``.
    """

    def __init__(
        self,
        matrix: Floats,
        rows: Any = None,
        min_variance_fraction: float = 0.0,
        overwrite: bool = False,
    ) -> None:
        self.variances = matrix.diagonal().copy()
        # L replaces the lower triangle, and the upper one keeps the matrix. LAPACK takes the
        # transpose without a copy.
        self._packed, info = lapack.dpotrf(matrix.T, lower=True, clean=False, overwrite_a=overwrite)
        pivots = self._packed.diagonal()
        with np.errstate(all="ignore"):  # non-finite values fail the comparison too
            is_valid = pivots**2 / self.variances > min_variance_fraction
        if info or not is_valid.all():
            row = info - 1 if info else is_valid.argmin()
            raise make_not_positive_definite_error(row if rows is None else rows[row])
        self.log_determinant = float(2 * np.log(pivots).sum())

    def whiten(self, values: Floats, transposed: bool = False) -> Floats:
        """Return L^-1 values, or L^-T values if ``transposed``."""
        by_row = values.reshape(len(self.variances), -1).T if values.ndim == 1 else values.T
        whitened = blas.dtrsm(1.0, self._packed, by_row, side=1, lower=True, trans_a=not transposed)
        return whitened.T.reshape(values.shape)

    def solve(self, values: Floats) -> Floats:
        """Return C^-1 values."""
        return lapack.dpotrs(self._packed, values, lower=True)[0]

    def invert(self) -> Floats:
        """Return C^-1."""
        return self.solve(np.eye(len(self.variances)))

    def compute_log_density(self, residuals: Floats) -> float:
        """Return the log-density of ``residuals`` under a zero-mean normal with covariance C."""
        whitened = self.whiten(residuals)
        normalisation = self.log_determinant + len(whitened) * math.log(2 * math.pi)
        return -(float(whitened @ whitened) + normalisation) / 2

    def get_factor(self) -> Floats:
        """Return the lower triangular L."""
        return np.tril(self._packed)

    def to_dense(self) -> Floats:
        """Return C."""
        result = self._packed.T.copy()
        for first in range(0, len(result), _TRANSPOSE_BATCH_SIZE):
            rows = slice(first, first + _TRANSPOSE_BATCH_SIZE)
            lower = np.tril(result[rows, rows], -1)
            result[rows, rows.stop :] = result[rows.stop :, rows].T
            result[rows, rows] = lower + lower.T
        np.fill_diagonal(result, self.variances)
        return result
