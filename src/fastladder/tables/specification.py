"""A table file with its settings: column names, constant columns, offsets and row cuts."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fastladder.errors import InputError, require_choice
from fastladder.galaxies import normalise_host_name
from fastladder.options.parsing import TOML_ARRAY, TOML_STRING, TOML_TABLE, validate_table
from fastladder.tables.column_log import ColumnLog
from fastladder.tables.columns import (
    Columns,
    Synonyms,
    convert_standard_columns,
    normalise_column_name,
)
from fastladder.tables.frames import get_origin, with_notes, with_origin
from fastladder.tables.reader import ColumnMap, get_column_index, read_table
from fastladder.tables.selection import match_values, parse_range
from fastladder.validation import Mask

TOML_FILES = (str | dict | list, "a file's name, a table of its settings, or a list of those")
# The settings that can also be given once for all the files of a key.
SHARED_TABLE_SETTINGS = ("columns", "keep", "drop")

_SUMMARY_PATTERN = re.compile(r"(?i)(?:grand |weighted )?(?:totals?|sum|mean|average|median):?")
_TABLE_SETTING_TYPES = {
    **dict.fromkeys(("file", "sheet"), TOML_STRING),
    **dict.fromkeys((*SHARED_TABLE_SETTINGS, "fill", "add", "aliases", "units"), TOML_TABLE),
    "lines": TOML_ARRAY,
}


class TableSchema(NamedTuple):
    """The columns of one kind of table. Any set in ``required_columns`` identifies its header."""

    description: str
    required_columns: Sequence[Sequence[str]]
    optional_columns: Sequence[str] | None = ()  # None if a column may have any name
    synonyms: Synonyms | None = None

    def require_column(self, name: str, error_context: str) -> None:
        """Raise ``UnknownNameError`` unless this kind of table can have the column ``name``."""
        if self.optional_columns is not None:
            valid_names = [
                *(name for column_set in self.required_columns for name in column_set),
                *self.optional_columns,
            ]
            require_choice(
                f"column in {error_context}:",
                normalise_column_name(name),
                dict.fromkeys(valid_names),
            )


@dataclass(frozen=True)
class TableFile:
    """A file and its settings. See "A table's settings" in docs/files.md."""

    file: Path
    columns: ColumnMap = field(default_factory=dict)
    sheet: str | None = None
    lines: Sequence[int] | None = None
    fill: Mapping[str, Any] = field(default_factory=dict)
    add: Mapping[str, float] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)
    units: Mapping[str, str] = field(default_factory=dict)
    keep: Mapping[str, Any] = field(default_factory=dict)
    drop: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        error_context = f"The settings of {self.file.name}"
        for name in (*SHARED_TABLE_SETTINGS, "fill", "add", "aliases", "units"):
            if not isinstance(getattr(self, name), Mapping):
                raise InputError(
                    f"{error_context}: {name} must be a mapping, not {getattr(self, name)!r}."
                )
        for name, selector in self.columns.items():
            if isinstance(selector, bool) or not isinstance(selector, str | int):
                raise InputError(
                    f"{error_context}: columns.{name} must be a name or a position; "
                    f"got {selector!r}."
                )
        are_integers = self.lines and all(isinstance(line, int) for line in self.lines)
        if self.lines and not (
            are_integers and len(self.lines) == 2 and 0 < self.lines[0] < self.lines[1]
        ):
            raise InputError(
                f"{error_context}: lines must be [first, last] with 0 < first < last; "
                f"got {self.lines}."
            )
        if not all(isinstance(value, Real) for value in self.add.values()):
            raise InputError(f"{error_context}: add must map columns to numbers; got {self.add}.")
        if not all(isinstance(value, str) for value in self.units.values()):
            raise InputError(
                f"{error_context}: units must map columns to strings; got {self.units}."
            )
        if not all(isinstance(value, str | Real) for value in self.fill.values()):
            raise InputError(
                f"{error_context}: fill must map each column to one string or number; "
                f"got {self.fill}."
            )

    def merge_settings(self, **settings: Mapping[str, Any] | None) -> TableFile:
        """Return a copy with these entries merged into its mapping-valued settings."""
        merged: dict[str, Any] = {
            key: {**getattr(self, key), **(entries or {})} for key, entries in settings.items()
        }
        return replace(self, **merged)

    def read_all_rows(
        self, schema: TableSchema, column_log: ColumnLog | None = None
    ) -> pd.DataFrame:
        """Return the table uncut, in standard units, with its other settings applied."""
        for name in (*self.columns, *self.fill, *self.add):
            schema.require_column(name, f"the settings of {self.file.name} ({schema.description})")
        fill_values = {normalise_column_name(name): value for name, value in self.fill.items()}
        column_sets = [
            [name for name in column_set if name not in fill_values]
            for column_set in schema.required_columns
        ]
        table: pd.DataFrame = read_table(
            self.file,
            *column_sets,
            names=self.columns,
            synonyms=schema.synonyms,
            sheet=self.sheet,
            lines=self.lines,
            column_log=column_log,
        )
        for name, unit in self.units.items():
            heading = _select_column(schema, table, name).get_heading(name)
            table = with_origin(table, units={**get_origin(table).units, heading: unit})
        table = convert_standard_columns(table)
        for name, value in fill_values.items():
            if name in map(normalise_column_name, table.columns):
                raise InputError(
                    f"{self.file} already has the column '{name}'. Remove it from fill."
                )
            table[name] = value
        for name, offset in self.add.items():
            columns = _select_column(schema, table, name)
            values = columns.coerce_numbers(name) + offset
            table.isetitem(get_column_index(table, name, "add"), values)
        if self.aliases:
            aliases = {
                normalise_host_name(name): str(target) for name, target in self.aliases.items()
            }
            hosts = [
                aliases.get(host, host)
                for host in _select_column(schema, table, "host").read_hosts()
            ]
            table.isetitem(get_column_index(table, "host", "aliases"), hosts)
        return table

    def get_retained_mask(self, schema: TableSchema, table: pd.DataFrame) -> Mask:
        """Return the mask of the rows of the uncut ``table`` that pass ``keep`` and ``drop``."""
        retained_mask = np.ones(len(table), dtype=bool)
        for name, keep_criterion in self.keep.items():
            retained_mask &= _match_rows(schema, table, name, keep_criterion)
        for name, drop_criterion in self.drop.items():
            retained_mask &= ~_match_rows(schema, table, name, drop_criterion)
        if len(table) and not retained_mask.any():
            raise InputError(f"The cuts leave none of the {len(table)} rows of {self.file}.")
        if len(table) and retained_mask[-1]:
            _raise_if_summary_row(self.file, table)
        return retained_mask

    def read(self, schema: TableSchema, column_log: ColumnLog | None = None) -> pd.DataFrame:
        """Return the table with all its settings applied."""
        table = self.read_all_rows(schema, column_log)
        return filter_rows(table, self.get_retained_mask(schema, table))


def _raise_if_summary_row(path: Path, table: pd.DataFrame) -> None:
    """Raise ``InputError`` if ``table`` ends with a spreadsheet's totals or averages."""
    for heading, column in table.iloc[-2:, :2].items():
        cell = column.iloc[-1]
        if column.is_unique and isinstance(cell, str) and _SUMMARY_PATTERN.fullmatch(cell):
            raise InputError(
                f"{path}, row {table.index[-1]}, column '{heading}': {cell!r} is a summary of the "
                "other rows. Remove the row, or cut it with the table's drop or lines setting."
            )


def filter_rows(table: pd.DataFrame, retained_mask: Mask) -> pd.DataFrame:
    """Return the rows in ``retained_mask``, with a note of their count if any is removed."""
    if retained_mask.all():
        return table
    return with_notes(
        table[retained_mask], [f"kept {retained_mask.sum():,} of {len(table):,} rows"]
    )


def _select_column(schema: TableSchema, table: pd.DataFrame, name: str) -> Columns:
    """Return a one-column table for ``name``, which is a standard name or the file's heading."""
    columns = Columns(schema.description, table).apply_synonyms(schema.synonyms or {})
    is_standard_name = (
        normalise_column_name(name) in (schema.synonyms or {})
        and normalise_column_name(name) in columns
    )
    index = (
        columns.get_column_index(normalise_column_name(name))
        if is_standard_name
        else get_column_index(table, name, "the setting")
    )
    column = table.iloc[:, [index]]
    heading = get_origin(table).file_headings.get(column.columns[0], column.columns[0])
    column = column.set_axis([normalise_column_name(name)], axis=1)
    column = with_origin(
        column, file_headings={normalise_column_name(name): heading}, excluded_names=()
    )
    return Columns(schema.description, column, normalise_column_name, units={name: None})


def _match_rows(schema: TableSchema, table: pd.DataFrame, name: str, criterion: Any) -> Mask:
    """Return the mask of the rows whose column ``name`` matches ``criterion``.

    It is a flag, a range (see ``parse_range``) or values. An empty cell is in no range.
    """
    columns = _select_column(schema, table, name)
    if isinstance(criterion, bool):
        return columns.read_flags(name) == criterion
    heading = normalise_column_name(columns.get_heading(name))
    names = (normalise_column_name(name), heading)
    numbers = columns.coerce_numbers(name)
    if names[0] == "period" and heading.startswith("log"):
        numbers = 10**numbers
    nonempty_mask = columns.get_nonempty_mask(name)
    description = f"{name} in {columns.source}"
    if bounds := parse_range(description, names, criterion, numbers):
        columns.raise_if_any(nonempty_mask & np.isnan(numbers), name, "is not a number")
        return (numbers >= bounds[0]) & (numbers <= bounds[1])
    return match_values(
        description, names, criterion, columns.read_text(name), numbers, ~nonempty_mask
    )


def parse_table_files(path: Path, key: str, entry: Any, **shared: Any) -> list[TableFile]:
    """Return the files that the TOML file ``path`` names under ``key``.

    The ``shared`` settings apply to all of them.
    """
    files = []
    for item in entry if isinstance(entry, list) else [entry]:
        settings = validate_table(
            f"{key} of {path}",
            item if isinstance(item, dict) else {"file": item},
            _TABLE_SETTING_TYPES,
        )
        if "file" not in settings:
            raise InputError(f"{path}: {key} is missing the key 'file'.")
        merged: dict[str, Any] = {
            name: {**(shared.get(name) or {}), **settings.get(name, {})}
            for name in SHARED_TABLE_SETTINGS
        }
        files.append(TableFile(**settings | merged | {"file": path.parent / settings["file"]}))
    if not files:
        raise InputError(f"{path}: {key} names no file.")
    return files


def parse_table_files_by_key(
    path: Path, settings: Mapping[str, Any], keys: Sequence[str]
) -> dict[str, list[TableFile]]:
    """Return the files of each of ``keys``, with ``[columns.KEY]`` and the like applied."""
    types = dict.fromkeys(keys, TOML_TABLE)
    shared = {
        name: validate_table(f"[{name}] of {path}", settings.get(name, {}), types)
        for name in SHARED_TABLE_SETTINGS
    }
    return {
        key: parse_table_files(
            path,
            key,
            settings[key],
            **{name: shared[name].get(key) for name in SHARED_TABLE_SETTINGS},
        )
        for key in keys
        if key in settings
    }


def concatenate_tables(tables: Sequence[pd.DataFrame], paths: Sequence[str]) -> pd.DataFrame:
    """Concatenate tables that have standard columns. Rows keep their numbers and file names."""
    if len(tables) == 1:
        table = tables[0]
    else:
        table = pd.concat(
            part.set_axis([f"{row} of {Path(path).name}" for row in part.index])
            for part, path in zip(tables, paths, strict=True)
        )
    # A fresh origin, with no log: the columns of the parts are logged already.
    return with_origin(pd.DataFrame(table), path=" + ".join(dict.fromkeys(paths)))


def load_table(file: str | os.PathLike[str], **settings: Any) -> pd.DataFrame:
    """Read a table in any supported format, for ``Ladder.from_tables`` and similar methods.

    Parameters
    ----------
    file
        Delimited text, LaTeX, ``.xlsx``, FITS, VOTable, ECSV or CDS, optionally gzipped.
    settings
        A table's settings: ``columns``, ``sheet``, ``lines``, ``fill``, ``add``, ``aliases``,
        ``units``, ``keep`` and ``drop``.

    Returns
    -------
    DataFrame
        Indexed by line number. Cells of a text file stay strings. It remembers its file, so that
        later errors name the file, row and column.
    """
    for name in settings:
        require_choice("setting", name, [key for key in _TABLE_SETTING_TYPES if key != "file"])
    return TableFile(Path(file), **settings).read(TableSchema("table", [()], None))
