"""Convert astropy tables, record arrays and mappings to DataFrames that keep their units."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
lazy from astropy.table import Table
lazy from astropy.units import Quantity

from fastladder.errors import InputError, format_names
from fastladder.tables.frames import get_origin, with_origin
from fastladder.units import get_declared_unit, split_unit
from fastladder.validation import decode_text


def convert_astropy_table(table: Any) -> pd.DataFrame:
    """Return the scalar columns of an astropy table, with their units in the ``origin``."""
    array_names = [name for name in table.colnames if len(table[name].shape) > 1]
    scalars = Table({name: table[name] for name in table.colnames if name not in array_names})
    declared_units = {
        name: str(unit)
        for name in scalars.colnames
        if (unit := get_declared_unit(table[name])) is not None
    }
    notes = (f"ignored the arrays in {format_names(array_names)}",) if array_names else ()
    frame = with_origin(scalars.to_pandas(index=False), units=declared_units, notes=notes)
    return _convert_cells(frame)


def _convert_record_array(records: Any) -> pd.DataFrame:
    """Return a NumPy record array, or the data of a FITS table with its TUNIT keywords."""
    fits_columns = getattr(records, "columns", ())
    declared_units = {column.name: column.unit for column in fits_columns if column.unit}
    table = Table({name: records[name] for name in records.dtype.names})
    return with_origin(convert_astropy_table(table), units=declared_units)


def _convert_mapping(description: str, mapping: Mapping[Any, Any]) -> pd.DataFrame:
    """Return the columns as a DataFrame. Series are aligned by their labels."""
    columns = dict(mapping)
    declared_units = {}
    for name, values in mapping.items():
        if get_declared_unit(values) is not None:
            numbers, declared_units[name] = split_unit(values)
            columns[name] = numbers.filled(np.nan)[()]
    try:
        frame = pd.DataFrame(columns)
    except ValueError as error:
        raise InputError(f"{description} must have columns of one length: {error}") from None
    return with_origin(frame, units=declared_units) if declared_units else frame


def _convert_cells(frame: pd.DataFrame) -> pd.DataFrame:
    """Decode bytes, and turn durations and cells that are Quantities into numbers with a unit."""
    for index, (name, dtype) in enumerate(zip(frame.columns, frame.dtypes, strict=True)):
        if dtype.kind not in "OSm" or isinstance(dtype, pd.StringDtype):
            continue
        column = frame.iloc[:, index]
        declared_units = dict(get_origin(frame).units)
        if dtype.kind == "m":
            column, declared_units[name] = column / pd.Timedelta(days=1), "d"
        elif pd.api.types.infer_dtype(column) not in ("bytes", "mixed", "categorical"):
            continue
        elif all(get_declared_unit(cell) is not None for cell in column) and len(column):
            quantity = Quantity(list(column))
            column, declared_units[name] = quantity.value, str(quantity.unit)
        elif any(isinstance(cell, bytes) for cell in column):
            column = column.astype(object).map(decode_text)
        else:
            continue
        frame = with_origin(frame, units=declared_units)
        frame.isetitem(index, column)
    return frame


def as_dataframe(description: str, table: Any) -> pd.DataFrame:
    """Return any supported table as a DataFrame, in which a named index is a column too."""
    if not isinstance(table, pd.DataFrame):
        if hasattr(table, "colnames"):
            return convert_astropy_table(table)
        if isinstance(table, np.ndarray) and table.dtype.names:
            return _convert_record_array(table)
        if isinstance(table, Mapping):
            table = _convert_mapping(description, table)
        elif isinstance(table, pd.Series) and table.name is not None and any(table.index.names):
            table = table.to_frame()
        elif hasattr(table, "to_pandas"):
            table = table.to_pandas()
        else:
            raise InputError(
                f"{description} must be a table with named columns, not {type(table)}."
            )
    for name in table.index.names:
        if isinstance(name, str) and name not in table.columns:
            table = table.assign(**{name: table.index.get_level_values(name)})
    return _convert_cells(table)
