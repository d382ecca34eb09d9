"""Read a user's table by column, with errors that name the file, row and column."""

import copy
import difflib
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fastladder.errors import InputError, format_names
from fastladder.galaxies import normalise_host_name
from fastladder.tables.column_log import ColumnLog, ColumnUsage
from fastladder.tables.column_units import (
    convert_column,
    convert_dates,
    get_standard_unit,
    get_unit_text,
)
from fastladder.tables.frames import get_origin, with_origin
from fastladder.tables.ingestion import as_dataframe
from fastladder.validation import Floats, Mask

Synonyms = Mapping[str, Sequence[str]]  # by standard name, alternatives in order of preference

_MAGNITUDE_RANGE = (-9.5, 45.0)
_MAX_ERROR = 9.0
_MISSING_VALUE_HINT = (
    "if it marks a missing value, cut such rows with the table's keep or drop setting"
)
_MISSING_VALUE_TOKENS = ("", "nan", "na", "n/a", "-", "--", "---", "none", "...", "…", "⋯", "cdots")


def normalise_column_name(name: object) -> str:
    """Return ``name`` in lower case with underscores, and without a trailing unit in brackets."""
    text = re.sub(r"(?<=\S)\s*[(\[].*[)\]]\s*$", "", unicodedata.normalize("NFKC", str(name)))
    return re.sub(r"[\s_-]+", "_", text.strip().lower())


def convert_standard_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Return ``table`` with each standard column in its standard unit, if it has a conversion."""
    for index, label in enumerate(table.columns):
        origin = get_origin(table)
        heading = str(origin.file_headings.get(label, label))
        unit_text, is_certain = get_unit_text(origin, heading)
        name = normalise_column_name(label) if unit_text else ""
        if (target_unit := get_standard_unit(name)) is None:
            continue
        column = table.iloc[:, index]
        converted = convert_column(column, name, heading, unit_text, target_unit)
        if converted is not None and converted is not column:
            note = _format_conversion_note(heading, unit_text, target_unit)
            table = with_origin(
                table, units={**origin.units, heading: target_unit}, notes=(*origin.notes, note)
            )
            table.isetitem(index, converted)
            if not is_certain and label == heading:  # or a copy would be converted again
                labels = list(table.columns)
                labels[index] = f"{heading.rpartition(unit_text)[0]}{target_unit}{heading[-1]}"
                table = table.set_axis(labels, axis=1)
    return table


def _format_conversion_note(heading: str, unit_text: str, target_unit: str) -> str:
    return f"{heading} converted from {unit_text} to {target_unit or 'a pure number'}"


class Columns:
    """A table whose columns are read by name, with errors that name the file, row and column.

    Parameters
    ----------
    description
        What the table holds, such as "cepheids". Errors use it if the table has no file.
    table
        A DataFrame, astropy table, record array or mapping of columns. An ``InputTable`` brings
        its ``origin``.
    column_name_map
        Translates the name under which a column is requested to the table's name for it.
    column_log
        Records which columns are read. Default: the log of the table's origin, if it has one.
    units
        The unit in which a column is read, if it is not that of ``get_standard_unit``. A column
        that declares another unit is converted.
    """

    def __init__(
        self,
        description: str,
        table: Any,
        column_name_map: Callable[[str], str] = str,
        *,
        column_log: ColumnLog | None = None,
        units: Mapping[str, str | None] = frozendict(),
    ) -> None:
        table = as_dataframe(description, table)
        self._target_units = units
        self._origin = origin = get_origin(table)
        self.source = origin.path or f"The {description} table"
        self.table = table.rename(columns=normalise_column_name)
        self.column_name_map = column_name_map
        self._file_column_names = dict(origin.file_headings)
        self._excluded_names = origin.excluded_names
        self._headings = [str(self._file_column_names.get(name, name)) for name in table.columns]
        log = column_log or origin.column_log
        self._usage = log.get_usage(description, origin.path) if log else ColumnUsage()
        self._usage.headings |= dict.fromkeys(filter(None, self._headings))
        self._usage.notes |= dict.fromkeys(origin.notes)

    def __len__(self) -> int:
        return len(self.table)

    def __contains__(self, name: str) -> bool:
        return self.column_name_map(name) in self.table.columns and name not in self._excluded_names

    def apply_synonyms(self, synonyms: Synonyms) -> Self:
        """Return a view in which each missing column is replaced by its first synonym present."""
        keys = list(self.table.columns)
        indices = {}
        for name, alternatives in synonyms.items():
            matches = [alternative for alternative in alternatives if alternative in keys]
            if matches and name not in self and name not in self._excluded_names:
                indices[self.column_name_map(name)] = keys.index(matches[0])
        return self.select_columns(indices)

    def select_columns(self, indices: Mapping[str, int]) -> Self:
        """Return a view in which the columns at ``indices``, and no others, have these names."""
        labels = ["" if key in indices else key for key in self.table.columns]
        for name, index in indices.items():
            labels[index] = name
        view = copy.copy(self)
        view.table = self.table.set_axis(labels, axis=1)
        view._file_column_names = self._file_column_names | {
            name: self._headings[k] for name, k in indices.items()
        }
        return view

    def get_heading(self, name: str) -> str:
        """Return the file's heading of the column ``name``."""
        return self._headings[self.get_column_index(name)]

    def get_unit_text(self, name: str) -> tuple[str, bool]:
        """Return the unit that the column ``name`` declares, and whether it is certainly one."""
        return get_unit_text(self._origin, self.get_heading(name))

    def is_user_selected(self, name: str) -> bool:
        """Return whether the user's ``columns`` setting maps the column ``name``."""
        return name in self._origin.file_headings

    def add_note(self, text: str) -> None:
        """Record a note about this table in the column log."""
        self._usage.notes[text] = None

    def select_rows(self, mask: Mask) -> Self:
        """Return a view of the rows in ``mask``, which keep their row numbers."""
        view = copy.copy(self)
        view.table = self.table[mask]
        return view

    def raise_if_any(self, invalid_mask: Mask, name: str, problem: str) -> None:
        """Raise ``InputError`` if any row is in ``invalid_mask``, quoting the first one's cell."""
        if invalid_mask.any():
            row = int(np.argmax(invalid_mask))
            cell = self._get_column(name).iloc[row]
            cell_text = "an empty or NaN cell" if pd.isna(cell) or cell == "" else repr(str(cell))
            count_text = f" ({invalid_mask.sum()} rows in all)" if invalid_mask.sum() > 1 else ""
            key = self.column_name_map(name)
            column = self.get_heading(name) if key in self._file_column_names else key
            raise InputError(
                f"{self.source}, row {self.table.index[row]}, column '{column}': "
                f"{cell_text} {problem}{count_text}."
            )

    def get_column_index(self, name: str) -> int:
        """Return the index of the column ``name``, which must occur exactly once."""
        table_name = self.column_name_map(name)
        indices = [k for k, key in enumerate(self.table.columns) if key == table_name]
        if len(indices) != 1:
            example = (
                f"{table_name} = {indices[-1] + 1}" if indices else f'{table_name} = "its name"'
            )
            raise InputError(
                f"{self.source} needs one column '{table_name}', and has {len(indices)}. Its "
                f"columns are: {format_names(self._headings, 20)}. Choose one in the table's "
                f"columns setting, as {example}."
            )
        return indices[0]

    def _get_column(self, name: str) -> pd.Series:
        position = self.get_column_index(name)
        self._usage.used_headings[self._headings[position]] = None
        column = convert_dates(self.table.iloc[:, position], name)
        heading = self._headings[position]
        unit_text, is_certain = get_unit_text(self._origin, heading)
        if (
            not unit_text
            or (target := self._target_units.get(name, get_standard_unit(name))) is None
        ):
            return column
        converted = convert_column(column, name, heading, unit_text, target)
        if converted is None and is_certain:
            raise InputError(
                f"{self.source}, column '{heading}': its unit '{unit_text}' cannot be converted to "
                f"{target or 'a pure number'}, which {name} needs. If the unit is wrong, correct "
                f'it, or give the table the setting units = {{ "{heading}" = "{target}" }}.'
            )
        if converted is None or converted is column:
            return column
        self.add_note(_format_conversion_note(heading, unit_text, target))
        return converted

    def mark_unused(self, name: str) -> None:
        """List the column ``name`` as ignored in the column log, although it was read."""
        self._usage.used_headings.pop(self.get_heading(name), None)

    def coerce_numbers(self, name: str) -> Floats:
        """Return the column as floats, with NaN in each cell that is not a number."""
        column = self._get_column(name)
        try:
            return column.to_numpy().astype(float)  # unlike to_numeric, this rounds correctly
        except TypeError, ValueError:
            return pd.to_numeric(column, errors="coerce").to_numpy(float, True, np.nan)

    def read_numbers(self, name: str, positive: bool = False) -> Floats:
        """Return the column as finite floats, which must be above 0 if ``positive``."""
        values = self.coerce_numbers(name)
        self.raise_if_any(~np.isfinite(values), name, "is not a finite number")
        if positive:
            self.raise_if_any(values <= 0, name, "must be positive")
        return values

    def read_in_range(
        self, name: str, low: float, high: float, hint: str = _MISSING_VALUE_HINT
    ) -> Floats:
        """Return floats from ``low`` to ``high``, which rejects sentinels such as -99."""
        values = self.read_numbers(name)
        problem = f"is outside {low:g} to {high:g}; {hint}"
        self.raise_if_any((values < low) | (values > high), name, problem)
        return values

    def read_magnitudes(self, name: str) -> Floats:
        """Return apparent or absolute magnitudes, which must be in a physical range."""
        return self.read_in_range(name, *_MAGNITUDE_RANGE)

    def read_errors(self, name: str) -> Floats:
        """Return positive errors, in magnitudes."""
        self.read_numbers(name, positive=True)
        return self.read_in_range(name, 0, _MAX_ERROR)

    def read_text(self, name: str) -> np.ndarray:
        """Return the cells as stripped strings, with "" where a cell is missing."""
        codes, distinct = pd.factorize(self._get_column(name))
        return np.array([*(str(value).strip() for value in distinct.tolist()), ""], dtype=object)[
            codes
        ]

    def read_hosts(self, required: bool = True, column: str = "host") -> np.ndarray:
        """Return canonical host names. An empty cell raises if ``required``."""
        codes, distinct = pd.factorize(self._get_column(column))
        keys = np.array([*map(normalise_host_name, distinct), ""], dtype=object)
        has_control_character = [
            bool(re.search(r"[\x00-\x1f]", str(name).strip())) for name in distinct
        ]
        self.raise_if_any(
            np.array([*has_control_character, False])[codes], column, "contains a control character"
        )
        if required:
            self.raise_if_any((keys == "")[codes], column, "is not a name")
        return keys[codes]

    # Optional columns.

    def has_column(self, name: str, *synonyms: str) -> bool:
        """Return whether an optional column is present.

        Raise ``InputError`` if it is absent but a misspelling or one of ``synonyms`` is present.
        """
        if name in self or name in self._excluded_names:
            return name in self
        key = self.column_name_map(name)
        columns = list(self.table.columns)
        close_matches = difflib.get_close_matches(key, columns, 1, cutoff=0.85)
        if candidates := close_matches or [synonym for synonym in synonyms if synonym in columns]:
            raise InputError(
                f"{self.source}: rename the column '{candidates[0]}' to '{key}' to use it. Or, in "
                f'the table\'s columns setting, give {key} = "{candidates[0]}" to use it, or '
                f'{key} = "" to leave it out.'
            )
        return False

    def get_nonempty_mask(self, name: str) -> Mask:
        """Return the mask of cells that are not empty, NaN, "n/a" or a dash; False if absent."""
        if name in self and pd.api.types.is_numeric_dtype(self._get_column(name)):
            return self._get_column(name).notna().to_numpy(copy=True)
        return ~np.isin(self._read_lower_case(name), _MISSING_VALUE_TOKENS)

    def read_optional(
        self,
        name: str,
        low: float = -math.inf,
        high: float = math.inf,
        default: ArrayLike = math.nan,
        *,
        allow_missing: bool = False,
        synonyms: Collection[str] = (),
    ) -> Floats:
        """Return ``read_in_range`` of an optional column, or ``default`` if it is absent.

        With ``allow_missing``, empty cells also get ``default``.
        """
        values = np.full(len(self), default, dtype=float)
        if self.has_column(name, *synonyms):
            hint = (
                "if it marks a missing value, leave the cell empty"
                if allow_missing
                else _MISSING_VALUE_HINT
            )
            present_mask = (
                self.get_nonempty_mask(name) if allow_missing else np.ones(len(self), dtype=bool)
            )
            values[present_mask] = self.select_rows(present_mask).read_in_range(
                name, low, high, hint
            )
        return values

    def read_optional_text(self, name: str, default: ArrayLike = "") -> np.ndarray:
        """Return ``read_text`` of an optional column, or ``default`` if it is absent."""
        return self.read_text(name) if name in self else np.full(len(self), default, dtype=object)

    def read_flags(self, name: str) -> Mask:
        """Return the column as booleans. An empty cell, or an absent column, gives False."""
        cells = self._read_lower_case(name)
        true_mask = np.isin(cells, ("1", "1.0", "true", "yes", "t", "y"))
        false_mask = np.isin(cells, ("0", "0.0", "false", "no", "f", "n", ""))
        self.raise_if_any(~(true_mask | false_mask), name, "is neither 1 nor 0, true nor false")
        return true_mask

    def _read_lower_case(self, name: str) -> np.ndarray:
        return np.char.lower(self.read_optional_text(name).astype(str))
