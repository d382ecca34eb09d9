"""Account for the rows that a table of covariates leaves without a value."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from fastladder.errors import InputError, format_names
from fastladder.ladder.data.system import align_to_rows
from fastladder.validation import Mask

type RowFunction = Callable[[pd.DataFrame], Any]


def count_unmatched_rows(rows: pd.DataFrame, names: Iterable[str]) -> list[dict[str, Any]]:
    """Return a JSON entry for each column in ``names`` and kind of row that it covers in part."""
    return [
        {"column": name, "kind": kind, "missing": int(missing_count), "rows": int(row_count)}
        for name in names
        for kind, missing_count, row_count in rows[name]
        .isna()
        .groupby(rows["kind"], sort=False)
        .agg(["sum", "size"])
        .itertuples()
        if 0 < missing_count < row_count
    ]


def _evaluate(function: RowFunction, rows: pd.DataFrame) -> np.ndarray:
    return np.asarray(align_to_rows("The result", function(rows), rows))


def _find_undefined_rows(function: RowFunction, rows: pd.DataFrame, name: str) -> Mask:
    """Return the rows in which a missing value of the column ``name`` decides the result.

    With a nullable dtype, a comparison with a missing value is NA instead of False, unless the
    function fills or excludes such values.
    """
    column = rows[name]
    is_numeric = pd.api.types.is_float_dtype(column)
    try:
        nullable = column.astype("Float64" if is_numeric else "string")
        return np.asarray(pd.isna(_evaluate(function, rows.assign(**{name: nullable}))))
    except TypeError, ValueError:  # NA reached NumPy, as in the condition of np.where
        ordered = column.dropna().sort_values()
        substitutes = ordered.iloc[[0, -1]] if is_numeric else ordered.unique()
        result = _evaluate(function, rows.copy(deep=False))
        differences = [
            _evaluate(function, rows.assign(**{name: column.fillna(value)})) != result
            for value in substitutes
        ]
        return np.asarray(np.any(differences, axis=0))


def require_covariate_values(
    description: str, function: RowFunction, values: Any, rows: pd.DataFrame, names: Iterable[str]
) -> None:
    """Raise ``InputError`` if ``function`` takes a missing covariate for a measured one.

    Parameters
    ----------
    description
        The subject of the error message.
    function, values
        A function of ``rows``, and its result. Only the kinds of row in which that result is
        non-zero somewhere are checked.
    names
        The columns of ``rows`` that are covariates.
    """
    for name in (name for name in names if name in rows):
        affected_kinds = rows["kind"][np.asarray(values) != 0].unique()
        missing_mask = (rows[name].isna() & rows["kind"].isin(affected_kinds)).to_numpy()
        if not missing_mask.any() or rows[name].isna().all():
            continue
        undefined = rows[missing_mask & _find_undefined_rows(function, rows, name)]
        if len(undefined):
            raise InputError(
                f"{description} depends on the covariate {name!r}, which {len(undefined)} "
                f"{format_names(undefined['kind'].unique())} rows lack "
                f"({format_names(undefined['name'].astype(str).unique(), 3)}). Join values for "
                'those rows (Hubble-flow rows have no host: use on="supernova" or on="name"), '
                f"drop them, or give them a value with rows[{name!r}].fillna(value)."
            )
