"""Check a covariance against its table: the order of its rows, and the errors that it holds."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fastladder.errors import InputError, format_names
from fastladder.linalg.covariance import Covariance
from fastladder.tables.columns import Columns
from fastladder.tables.numeric import read_labelled_matrix
from fastladder.validation import Floats, as_floats, decode_text

# A permutation: sorted, the two sets of errors agree to their rounding, and unsorted they do not.
_MAX_ROUNDING_ERROR = 0.02
_MIN_PERMUTED_DEVIATION = 0.1
_MIN_DEVIATION_RATIO = 10.0
# For errors that agree only roughly. In order, Pantheon+ and DES have scatter ratios of 5 and 4,
# and rank correlations above 0.9.
_MIN_ROW_COUNT = 20
_MIN_SCATTER = 0.05
_MIN_SCATTER_RATIO = 6.0
_MIN_RANK_CORRELATION = 0.8
# The independent error of a row, relative to the table's: Pantheon+'s total covariance has 0.70,
# and the systematics of Pantheon's bins have 0.18.
_MAX_INDEPENDENT_FRACTION = 0.5
_MAX_FACTORISED_ROWS = 300


def _as_labels(index: Any) -> pd.Index:
    return pd.Index([str(decode_text(label)).strip() for label in index])


def align_to_labels(description: str, values: Any, *candidates: Any, square: bool = False) -> Any:
    """Return a Series or DataFrame in the order of the first of ``candidates`` that it labels.

    Each candidate is a sequence with a label per row. Anything else, and an object with pandas'
    default index, is returned unchanged. With ``square``, the columns are reordered too.
    """
    if not isinstance(values, pd.Series | pd.DataFrame):
        return values
    labels = _as_labels(values.index)
    if square and values.ndim == 2:
        column_labels = _as_labels(values.columns)
        if labels.is_unique and sorted(labels) == sorted(column_labels):
            values = values.iloc[:, column_labels.get_indexer(labels)]
        elif values.index.equals(pd.RangeIndex(values.shape[1])) and any(
            set(column_labels) == set(_as_labels(candidate)) for candidate in candidates
        ):  # a header, but no row labels
            labels = column_labels
    if labels.equals(_as_labels(range(len(labels)))):
        return values
    for candidate in map(_as_labels, candidates):
        if labels.equals(candidate):
            return values
        if labels.is_unique and candidate.is_unique and candidate.isin(labels).all():
            order = labels.get_indexer(candidate)
            return values.iloc[order, order] if square and values.ndim == 2 else values.iloc[order]
    if not candidates:
        return values
    raise InputError(
        f"{description} is read by its labels, {format_names(labels, 3)}, which must be those of "
        f"the rows, {format_names(_as_labels(candidates[0]), 3)}, each once and in any order. To "
        "match by position, pass its to_numpy()."
    )


def align_covariance(columns: Columns, matrix: Any) -> Any:
    """Return a labelled ``matrix`` in the order of the table, by its names or else its index.

    The path of a text file that the table's names label is replaced by its matrix.
    """
    if isinstance(matrix, str | os.PathLike) and "name" in columns:
        labelled = read_labelled_matrix(Path(matrix), list(columns.read_text("name")))
        matrix = matrix if labelled is None else labelled
    if not isinstance(matrix, pd.Series | pd.DataFrame):
        return matrix
    names = [columns.read_text("name")] if "name" in columns else []
    return align_to_labels("The covariance", matrix, *names, columns.table.index, square=True)


def _get_paired_errors(columns: Columns, matrix: Any) -> tuple[Floats, Floats]:
    """Return the table's positive errors and the matrix's, or empty arrays if there are none."""
    if matrix is None or "error" not in columns:
        return np.empty(0), np.empty(0)
    values = matrix.variances if isinstance(matrix, Covariance) else as_floats("covariance", matrix)
    variances = values.diagonal() if values.ndim == 2 else values
    if variances.shape != (len(columns),):  # reported when the matrix is factorised
        return np.empty(0), np.empty(0)
    errors = columns.coerce_numbers("error")
    valid_mask = (errors > 0) & (variances > 0) & np.isfinite(errors + variances)
    return errors[valid_mask], np.sqrt(variances[valid_mask])


def _compute_rank_correlation(first: Floats, second: Floats) -> float:
    """Return Spearman's coefficient, or 0 if either array is constant."""
    if not (np.ptp(first) and np.ptp(second)):
        return 0.0
    return float(np.corrcoef(pd.Series(first).rank(), pd.Series(second).rank())[0, 1])


def validate_row_order(columns: Columns, matrix: Any) -> None:
    """Raise ``InputError`` if a total covariance has the table's errors, but in another order."""
    errors, matrix_errors = _get_paired_errors(columns, matrix)
    if len(errors) < 3:
        return
    sorted_ratios = np.log(np.sort(matrix_errors) / np.sort(errors))
    ratios = np.log(matrix_errors / errors)
    rounding_error = np.abs(sorted_ratios).max()
    is_permutation = rounding_error < _MAX_ROUNDING_ERROR and np.abs(ratios).max() > max(
        _MIN_PERMUTED_DEVIATION, _MIN_DEVIATION_RATIO * rounding_error
    )
    is_shuffled = (
        len(errors) >= _MIN_ROW_COUNT
        and ratios.std() > max(_MIN_SCATTER, _MIN_SCATTER_RATIO * sorted_ratios.std())
        and _compute_rank_correlation(errors, matrix_errors) < _MIN_RANK_CORRELATION
    )
    if is_permutation or is_shuffled:
        index = np.abs(ratios).argmax()
        raise InputError(
            f"{columns.source} is not in the order of its covariance: their errors agree once "
            f"sorted, but a row with '{columns.get_heading('error')}' = {errors[index]:.3g} has "
            f"{matrix_errors[index]:.3g} in the matrix (rank correlation "
            f"{_compute_rank_correlation(errors, matrix_errors):.2f}). Use the table that has the "
            'matrix\'s order or, if the order is right, give error = "" in its columns setting.'
        )


def _compute_independent_errors(matrix: Any, count: int) -> Floats:
    """Return the error of each of the first ``count`` rows, given those before it; else zeros."""
    if isinstance(matrix, Covariance):
        matrix = matrix.select_rows(np.arange(len(matrix)) < count).matrix()
    values = as_floats("systematics", matrix)
    if values.ndim == 1:
        return np.sqrt(values[:count])
    try:
        return np.linalg.cholesky(values[:count, :count]).diagonal()
    except np.linalg.LinAlgError:  # systematics are often singular
        return np.zeros(count)


def validate_systematics(columns: Columns, matrix: Any) -> None:
    """Raise ``InputError`` if a matrix of systematics already holds the table's own errors.

    Those are independent from row to row and follow the table's, as systematics do not.
    """
    errors, matrix_errors = _get_paired_errors(columns, matrix)
    if len(errors) < 3 or len(errors) < len(columns):
        return
    is_equal = np.ptp(errors) > 0 and np.allclose(matrix_errors, errors, _MAX_ROUNDING_ERROR, 0)
    follows_errors = (
        len(errors) >= _MIN_ROW_COUNT
        and _compute_rank_correlation(errors, matrix_errors) > _MIN_RANK_CORRELATION
    )
    if not (is_equal or follows_errors):
        return
    count = min(len(errors), _MAX_FACTORISED_ROWS)
    fraction = np.median(_compute_independent_errors(matrix, count) / errors[:count])
    if fraction > _MAX_INDEPENDENT_FRACTION:
        raise InputError(
            f"The matrix of systematics already holds the errors of {columns.source}: its "
            f"independent part is {fraction:.2f} times '{columns.get_heading('error')}', row by "
            "row, so they would be counted twice. Give it as the total covariance."
        )
