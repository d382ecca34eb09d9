"""Validate and label a linear system that is given as matrices."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from fastladder.errors import InputError, format_names
from fastladder.galaxies import MILKY_WAY, normalise_host_name
from fastladder.ladder.data import schema
from fastladder.ladder.data.schema import Kind, Parameter, Role
from fastladder.ladder.data.system import LinearSystem, validate_system_size
from fastladder.linalg.structure import as_covariance
from fastladder.tables.columns import Columns
from fastladder.tables.matrix_checks import align_to_labels
from fastladder.validation import as_floats, require_finite
from fastladder_kernels.matrices.sparse_rows import SparseRows, compress_rows

PARALLAX_COLUMNS = ("log_period", "magnitude", "error", "iron", "parallax", "parallax_error")
_NUMERIC_ROW_COLUMNS = (
    *("period", "metallicity", "redshift", "colour", "reddening", "ra", "dec"),
    *("colour_error", "colour_noise", "parallax", "parallax_error"),
    *("host_redshift", "host_redshift_error", "host_velocity", "host_ra", "host_dec"),
)
_STANDARD_PARAMETERS = {
    parameter.name: parameter
    for parameter in (
        schema.CEPHEID_MAGNITUDE,
        schema.SLOPE,
        schema.METALLICITY,
        schema.ZERO_POINT,
        schema.SUPERNOVA_MAGNITUDE,
    )
}


def _has_named_columns(design: Any) -> bool:
    return isinstance(design, pd.DataFrame) and all(isinstance(name, str) for name in design)


def _align_labelled_inputs(
    y: Any, design: Any, covariance: Any, names: Sequence[str | Parameter] | None, rows: Any
) -> tuple[Any, Any, Any]:
    """Return pandas objects in one order of rows, and the design's columns in that of ``names``.

    The order is that of ``rows``, or else of the first of ``y`` and ``design`` that has labels.
    """
    candidates = [
        item.index for item in (rows, y, design) if isinstance(item, pd.Series | pd.DataFrame)
    ]
    if isinstance(rows, pd.DataFrame) and "name" in rows:
        candidates.insert(1, rows["name"])
    if names is not None and _has_named_columns(design):
        keys = [entry.name if isinstance(entry, Parameter) else str(entry) for entry in names]
        if sorted(keys) == sorted(design.columns):  # other names rename the columns
            design = design[keys]
    return (
        align_to_labels("y", y, *candidates),
        align_to_labels("design", design, *candidates),
        align_to_labels("covariance", covariance, *candidates, square=True),
    )


def validate_system(
    y: ArrayLike, design: Any, covariance: Any, names: Sequence[str | Parameter] | None, rows: Any
) -> LinearSystem:
    """Return the validated system. See ``Ladder.from_matrices`` for the arguments."""
    y, design, covariance = _align_labelled_inputs(y, design, covariance, names, rows)
    if names is None and _has_named_columns(design):
        names = list(design.columns)
    data = as_floats("y", y).copy()
    if data.ndim != 1 or not len(data):
        raise InputError(f"y must be a vector with at least one row, not of shape {data.shape}.")
    matrix: Any = design if sparse.issparse(design) else as_floats("design", design)
    if matrix.ndim != 2 or matrix.shape[0] != len(data) or not matrix.shape[1]:
        hint = " Is it transposed?" if matrix.shape[-1:] == data.shape else ""
        raise InputError(
            f"design must have shape ({len(data)}, parameters), not {matrix.shape}.{hint}"
        )
    validate_system_size(*matrix.shape)
    require_finite("y", data)
    matrix = _to_csr(matrix)
    if not np.isfinite(matrix.data).all():
        row, column = np.transpose(matrix.tocoo().coords)[np.isfinite(matrix.data).argmin()]
        raise InputError(f"design is not finite at row {row}, column {column}.")
    parameters = _resolve_parameters(None if names is None else tuple(names), matrix.shape[1])
    labels = _validate_rows(rows, len(data))
    return LinearSystem(data, matrix, as_covariance(covariance, len(data)), parameters, labels)


def validate_parallaxes(parallaxes: Any, rows: pd.DataFrame) -> pd.DataFrame:
    """Return the validated Milky Way Cepheids, from which that rung of ``rows`` can be refitted."""
    if not (rows["host"] == MILKY_WAY).any():
        raise InputError(
            f"parallaxes replaces the rows whose host is '{MILKY_WAY}', but there are none."
        )
    stars = Columns("parallaxes", parallaxes)
    names = {"name": stars.read_text("name")} if "name" in stars else {}
    numbers = {column: stars.read_numbers(column) for column in PARALLAX_COLUMNS}
    colour = (
        {"colour": stars.read_optional("colour", allow_missing=True)} if "colour" in stars else {}
    )
    return pd.DataFrame(names | numbers | colour)


def _to_csr(design: Any) -> sparse.csr_array:
    if sparse.issparse(design):
        matrix = sparse.csr_array(design, dtype=float, copy=True)
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        return matrix
    capacity = design.size  # only the pages that are written take memory
    out = SparseRows(
        np.empty(len(design) + 1, np.int64), np.empty(capacity, np.int64), np.empty(capacity)
    )
    view = np.ascontiguousarray(design).view()
    view.flags.writeable = False  # one type, so one compilation
    compress_rows(view, out)
    entry_count = out.starts[-1]
    values, columns = out.values[:entry_count], out.columns[:entry_count]
    if 2 * entry_count < capacity:  # release the unused memory
        values, columns = values.copy(), columns.copy()
    matrix = sparse.csr_array((values, columns, out.starts), design.shape)
    matrix.has_canonical_format = True
    return matrix


def _infer_h0_name(names: list[str]) -> str:
    """Return the name that contains "H0", or else the last name."""
    if schema.H0.name in names:
        return schema.H0.name
    candidates = [name for name in names if "h0" in name.lower().replace("_", "")]
    if len(candidates) > 1:
        raise InputError(
            f"Several names contain H0: {format_names(candidates)}. Name the one that is "
            f"5 log10 H0 '{schema.H0.name}'."
        )
    return candidates[0] if candidates else names[-1]


def parse_parameter_name(name: str) -> Parameter:
    """Return the parameter that ``name`` implies. Only unlabelled input infers roles from names."""
    prefix, _, suffix = name.partition("_")
    if prefix.lower() == "mu" and suffix:
        return Parameter(name, Role.DISTANCE, normalise_host_name(suffix))
    if prefix == "zp" and suffix:
        return schema.make_zero_point_parameter(suffix)
    return _STANDARD_PARAMETERS.get(name, Parameter(name, Role.USER))


@lru_cache(maxsize=4)
def _resolve_parameters(
    entries: tuple[Any, ...] | None, column_count: int
) -> tuple[Parameter, ...]:
    if entries is None:
        return (*(Parameter(f"q{k}", Role.USER) for k in range(column_count - 1)), schema.H0)
    parameters = [
        entry if isinstance(entry, Parameter) else parse_parameter_name(str(entry))
        for entry in entries
    ]
    names = [schema.H0.name if entry.name == "H0" else entry.name for entry in parameters]
    if len(names) != column_count or len(set(names)) != column_count:
        raise InputError(
            f"names must hold {column_count} different names, one per column of the design; it has "
            f"{len(names)}, of which {len(set(names))} differ."
        )
    parameters = [entry._replace(name=name) for entry, name in zip(parameters, names, strict=True)]
    h0_names = [entry.name for entry in parameters if entry.role is Role.H0]
    if len(h0_names) > 1:
        raise InputError(f"Only one parameter can be 5 log10 H0, not {format_names(h0_names)}.")
    unlabelled_names = [
        name for name, entry in zip(names, entries, strict=True) if not isinstance(entry, Parameter)
    ]
    if unlabelled_names and not h0_names:
        h0 = _infer_h0_name(unlabelled_names)
        parameters[names.index(h0)] = Parameter(h0, Role.H0)
    return tuple(parameters)


@lru_cache(maxsize=4)
def _make_default_rows(row_count: int) -> pd.DataFrame:
    return pd.DataFrame({"kind": Kind.MEASUREMENT.value, "host": "", "name": np.arange(row_count)})


def _validate_rows(rows: Any, row_count: int) -> pd.DataFrame:
    if rows is None:
        return _make_default_rows(row_count).copy(deep=False)
    table = Columns("rows", rows)
    if len(table) != row_count:
        raise InputError(f"{table.source} has {len(table)} rows, but y has {row_count}.")
    kinds = pd.Series(table.read_text("kind")).str.lower()
    valid_kinds = [kind.value for kind in Kind]
    table.raise_if_any(
        ~kinds.isin(valid_kinds).to_numpy(), "kind", f"is not one of {format_names(valid_kinds)}"
    )
    result = (
        pd.DataFrame(table.table)
        .reset_index(drop=True)
        .assign(
            kind=kinds,
            host=table.read_hosts(required=False) if "host" in table else "",
            name=table.read_text("name") if "name" in table else np.arange(row_count),
        )
    )
    for name in set(_NUMERIC_ROW_COLUMNS) & set(result):
        result[name] = table.read_optional(name, allow_missing=True)
    return result
