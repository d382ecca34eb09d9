"""A labelled linear system, and the functions that add rows and columns to one."""

from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from fastladder.errors import InputError, format_names
from fastladder.ladder.data.row_ids import concatenate_row_ids, derive_matrix_row_ids
from fastladder.ladder.data.schema import Parameter, Role, make_distance_parameter
from fastladder.linalg.covariance import Covariance
from fastladder.validation import Floats, Integers, as_floats, require_finite

MAX_ROWS, MAX_PARAMETERS = 5_000_000, 5000
UNASSIGNED_ROW_IDS: Integers = np.empty(0, dtype=np.int64)

type Parameters = tuple[Parameter, ...]


def validate_system_size(row_count: int, parameter_count: int) -> None:
    """Raise ``InputError`` if the system exceeds ``MAX_ROWS`` or ``MAX_PARAMETERS``."""
    for count, description, limit in (
        (row_count, "rows", MAX_ROWS),
        (parameter_count, "parameters", MAX_PARAMETERS),
    ):
        if count > limit:
            raise InputError(f"{count:,} {description} exceeds the limit of {limit:,}.")


class LinearSystem(NamedTuple):
    """The first fields of a ``Ladder``. Leave ``row_ids`` out when the rows are new."""

    y: Floats
    design: sparse.csr_array
    covariance: Covariance
    parameters: tuple[Parameter, ...]
    rows: pd.DataFrame
    row_ids: Integers = UNASSIGNED_ROW_IDS

    def get_row_ids(self) -> Integers:
        """Return ``row_ids``, or ids derived from the content if none is assigned."""
        return self.row_ids if len(self.row_ids) else derive_matrix_row_ids(self.y, self.design)


def encode_one_hot(names: Any) -> tuple[sparse.csr_array, list[str]]:
    """Return a matrix with one indicator column per distinct name, and those names in order."""
    codes, distinct = pd.factorize(np.asarray(names, dtype=object))
    return sparse.csr_array((np.ones(len(codes)), (np.arange(len(codes)), codes))), list(distinct)


def _raise_if_duplicate_names(existing: Iterable[Parameter], added: list[Parameter]) -> None:
    existing_names = {"H0", *(parameter.name for parameter in existing)}
    if duplicates := existing_names.intersection(parameter.name for parameter in added):
        raise InputError(
            f"The ladder already has the parameter {format_names(sorted(duplicates))}."
        )


def build_design(
    terms: Iterable[tuple[Parameter, Any]], row_count: int
) -> tuple[sparse.csr_array, Parameters]:
    """Return a design and its parameters. Each term's coefficient is a scalar or one per row."""
    parameters, columns = zip(*terms, strict=True)
    dense = np.column_stack([np.broadcast_to(column, row_count) for column in columns])
    return sparse.csr_array(dense.astype(float)), parameters


def build_host_design(
    hosts: Any, terms: Iterable[tuple[Parameter, Any]] = ()
) -> tuple[sparse.csr_array, Parameters]:
    """Return the design of rows that each measure their host's modulus plus any ``terms``."""
    host_design, distinct = encode_one_hot(hosts)
    distances = tuple(map(make_distance_parameter, distinct))
    if not terms:
        return host_design, distances
    term_design, term_parameters = build_design(terms, len(hosts))
    return sparse.hstack([host_design, term_design], format="csr"), (*distances, *term_parameters)


def concatenate_systems(first: LinearSystem, *others: LinearSystem) -> LinearSystem:
    """Return the rows of all the systems, mutually independent, with shared parameters merged.

    A host has one distance parameter, whatever each system calls it.
    """
    systems = (first, *others)
    distances: dict[str, Parameter] = {}
    index_by_parameter: dict[Parameter, int] = {}
    indices = []
    for system in systems:
        parameters = [
            distances.setdefault(item.host, item) if item.role is Role.DISTANCE else item
            for item in system.parameters
        ]
        if system is first:
            parameters = list(first.parameters)
        else:
            _raise_if_duplicate_names(
                index_by_parameter, [item for item in parameters if item not in index_by_parameter]
            )
        columns = np.array(
            [index_by_parameter.setdefault(item, len(index_by_parameter)) for item in parameters]
        )
        indices.append(columns[system.design.indices])
    y = np.concatenate([item.y for item in systems])
    values = np.concatenate([item.design.data for item in systems])
    starts = np.cumsum(np.concatenate([[0], *(np.diff(item.design.indptr) for item in systems)]))
    design = sparse.csr_array(
        (values, np.concatenate(indices), starts), (len(y), len(index_by_parameter))
    )
    design.sort_indices()
    covariance = reduce(Covariance.concatenate, [item.covariance for item in systems])
    rows = pd.concat([item.rows for item in systems], ignore_index=True)
    row_ids = concatenate_row_ids([system.get_row_ids() for system in systems])
    return LinearSystem(y, design, covariance, tuple(index_by_parameter), rows, row_ids)


def align_to_rows(label: str, values: Any, rows: pd.DataFrame) -> Any:
    """Return a Series reordered to the index of ``rows``, and any other ``values`` unchanged."""
    if not isinstance(values, pd.Series) or values.index.equals(rows.index):
        return values
    if len(values) != len(rows) or not rows.index.isin(values.index).all():
        raise InputError(
            f"{label} is a Series, so it is read by its index, which must be that of the ladder's "
            f"{len(rows)} rows, in any order. It has {format_names(values.index, 3)}. Use "
            "reindex(ladder.rows.index, fill_value=0) to fill the gaps, ladder.with_covariates to "
            "join by host or name, or to_numpy() to match by position."
        )
    return values.reindex(rows.index)


def evaluate_column(name: str, column: Any, rows: pd.DataFrame) -> Floats:
    """Return a user's ``column``, given as values or as a function of ``rows``, shape (rows,)."""
    label = f"The column {name}"
    values = column(rows) if callable(column) else column
    values = as_floats(label, align_to_rows(label, values, rows))
    if values.shape != (len(rows),):
        raise InputError(f"{label} must have shape {(len(rows),)}, not {values.shape}.")
    return require_finite(label, values)


def append_columns(system: LinearSystem, columns: Mapping[Any, Any]) -> LinearSystem:
    """Return ``system`` with a parameter for each of ``columns``. See ``Ladder.with_columns``."""
    added = [
        key if isinstance(key, Parameter) else Parameter(str(key), Role.USER) for key in columns
    ]
    _raise_if_duplicate_names(system.parameters, added)
    blocks = [
        sparse.csr_array(evaluate_column(parameter.name, column, system.rows)[:, None])
        for parameter, column in zip(added, columns.values(), strict=True)
    ]
    design = sparse.hstack([system.design, *blocks], format="csr")
    return system._replace(design=design, parameters=(*system.parameters, *added))
