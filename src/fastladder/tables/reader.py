"""Read users' tables from text, LaTeX, workbook, FITS and CDS files, and write them as CSV."""

import csv
import io
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
lazy from astropy.table import Table
lazy from astropy.utils.exceptions import AstropyWarning

from fastladder.errors import InputError, format_names
from fastladder.files import is_fits, is_zip, read_text
from fastladder.tables.catalogues import read_cds_table, read_fits_table
from fastladder.tables.cells import read_cells
from fastladder.tables.column_log import ColumnLog
from fastladder.tables.columns import Synonyms, normalise_column_name
from fastladder.tables.delimited import WHITESPACE, Layout, TextFile
from fastladder.tables.frames import InputTable, get_origin, with_origin
from fastladder.tables.ingestion import convert_astropy_table
from fastladder.tables.latex_input import convert_latex_to_tsv, is_latex
from fastladder.tables.layout import RequiredColumns, detect_layout
from fastladder.tables.numbers import normalise_numbers
from fastladder.tables.numeric import is_npy, read_npy
from fastladder.tables.sizes import report_memory_error, require_memory, validate_table_size
from fastladder.tables.text_files import read_sheets, read_text_file

# By standard name: the file's heading, a 1-based position, or "" to ignore the column.
ColumnMap = Mapping[str, str | int]

_CDS_HEADING_PATTERN = re.compile(r"(?m)^ *Byte-by-byte Description")
_TEXT_COLUMNS = (
    *("host", "name", "kind", "group", "method", "source"),
    *("anchor", "supernova", "route", "file"),
)
# Includes leading apostrophes, so that adding one is reversible.
_FORMULA_PREFIX = r"'*[=+\-@\t\r]"
_VALUE_WITH_ERROR_PATTERN = re.compile(
    r"([^±]*\d)\s*(?:±|\+/-|\+or-|\+-|\((?=\d*\.\d+\)$))\s*([^)]+)\)?"
)


def read_table(
    path: Path,
    *column_sets: Collection[str],
    names: ColumnMap | None = None,
    synonyms: Synonyms | None = None,
    sheet: str | None = None,
    lines: Sequence[int] | None = None,
    column_log: ColumnLog | None = None,
) -> InputTable:
    """Read a table for ``Columns``, indexed by line number. Cells of delimited text stay strings.

    Parameters
    ----------
    column_sets, synonyms
        The header is the line that has the columns of one set, under any of their names.
    names
        The file's heading or position of any column, which is renamed to the standard name.
    sheet
        The sheet of a workbook, or the extension of a FITS file.
    lines
        The first and last lines of the table, its header included, in a file that holds more.
    column_log
        The log in which ``Columns`` records which of the table's columns it reads.
    """
    names = {normalise_column_name(name): heading for name, heading in (names or {}).items()}
    required_columns = [
        _build_required_columns(column_set, names, synonyms or {})
        for column_set in column_sets or [()]
    ]
    with report_memory_error(path):
        if is_fits(path):
            table = _read_with_astropy(path, str(path), format="fits", hdu=sheet)
        elif is_npy(path):
            table = _read_array_table(path)
        else:
            text = (
                _select_sheet(path, required_columns)
                if sheet is None and is_zip(path)
                else read_text_file(path, sheet)
            )
            table = _parse_text_table(text, required_columns, lines)
    return rename_columns(with_origin(table, path=str(path), column_log=column_log), names)


def read_headerless(
    path: Path, header: Sequence[str], column_log: ColumnLog | None = None
) -> InputTable:
    """Read whitespace-separated columns that have only comments above them, as releases do."""
    table = _build_dataframe(
        read_text_file(path), Layout(0, WHITESPACE, header, range(len(header)))
    )
    return with_origin(table, path=str(path), column_log=column_log)


def _build_required_columns(
    column_set: Collection[str], names: ColumnMap, synonyms: Synonyms
) -> RequiredColumns:
    """Return the columns that identify the header.

    A position, or the ``_error`` column split from cells such as "1.2 ± 0.1", is in no header.
    """
    user_values = [str(name) for name in names.values()]
    headings = [name for name in user_values if name and not name.isdigit()]
    headings = [
        name for name in headings if not any(name == f"{other}_error" for other in headings)
    ]
    unmapped = [{name, *synonyms.get(name, ())} for name in column_set if name not in names]
    mapped = [{normalise_column_name(name)} for name in headings]
    return [allowed_names.__contains__ for allowed_names in (*unmapped, *mapped)]


def _read_array_table(path: Path) -> pd.DataFrame:
    """Return a ``.npy`` file's records, or else its columns, named by their 1-based positions."""
    array = read_npy(path)
    if array.ndim not in (1, 2) or any(array.dtype[name].shape for name in array.dtype.names or ()):
        raise InputError(
            f"{path} has shape {array.shape} and dtype {array.dtype}, so it is no table."
        )
    validate_table_size(path, len(array), 0)
    table = pd.DataFrame(np.array(array, array.dtype.newbyteorder("=")), range(1, len(array) + 1))
    return table if array.dtype.names else table.rename(columns=lambda index: str(index + 1))


def _select_sheet(path: Path, column_sets: Sequence[RequiredColumns]) -> TextFile:
    """Return the only sheet that has the required columns, or else the workbook's only sheet."""
    sheets = [TextFile(path, content) for content in read_sheets(path).values()]
    matches = []
    for text in sheets:
        with suppress(InputError):
            keys = set(map(normalise_column_name, detect_layout(text, column_sets).header))
            if any(all(any(map(test, keys)) for test in column_set) for column_set in column_sets):
                matches.append(text)
    return matches[0] if len(matches) == 1 else read_text_file(path)


def _parse_text_table(
    text: TextFile, column_sets: Sequence[RequiredColumns], lines: Sequence[int] | None
) -> pd.DataFrame:
    path = text.path
    prefix = text.content[:20_000]
    if prefix.startswith("# %ECSV"):
        return _read_with_astropy(path, text.content, format="ascii.ecsv")
    if prefix.lstrip().startswith("<") and "<VOTABLE" in prefix:
        require_memory(path, 10 * len(text.content))
        return _read_with_astropy(path, io.BytesIO(text.content.encode()), format="votable")
    if _CDS_HEADING_PATTERN.search(prefix):
        return _read_with_astropy(path, text.content, format="ascii.cds")
    readme = path.with_name("ReadMe")
    cds_table_name = path.name.removesuffix(".gz")
    if cds_table_name.endswith(".dat") and readme.is_file() and cds_table_name in read_text(readme):
        return _read_with_astropy(
            path, text.content, cds_table_name, format="ascii.cds", readme=readme
        )
    if is_latex(text.content):
        text = TextFile(path, convert_latex_to_tsv(text.content))
    if lines:
        first, last = (min(line, len(text.content) + 2) for line in lines)
        text = TextFile(path, "\n" * (first - 1) + "\n".join(text.iterate_lines(first - 1, last)))
    return _build_dataframe(text, detect_layout(text, column_sets))


def read_astropy_table(path: Path, content: Any, cds_table_name: str = "", **options: Any) -> Any:
    """Return an astropy table. ``cds_table_name`` is its name in a CDS ReadMe."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", AstropyWarning)  # about names and units
            warnings.filterwarnings("error", "hdu= was not specified")
            if options["format"] == "ascii.cds":
                return read_cds_table(content, cds_table_name, options.get("readme"))
            if options["format"] == "fits":
                return read_fits_table(path, options["hdu"])
            return Table.read(content, **options)
    except AstropyWarning:
        raise InputError(
            f"{path} holds several tables. Choose one with the setting sheet."
        ) from None
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} could not be read as a table: {error}") from None


def _read_with_astropy(path: Path, content: Any, cds_table_name: str = "", **options: Any) -> Any:
    if str(options.get("hdu")).isdigit():
        options["hdu"] = int(options["hdu"])
    table = read_astropy_table(path, content, cds_table_name, **options)
    return convert_astropy_table(table).set_axis(range(1, len(table) + 1))


def _build_dataframe(text: TextFile, layout: Layout) -> pd.DataFrame:
    header, lines, columns, notes, units = read_cells(text, layout)
    for k, name in enumerate(list(header)):
        if normalise_column_name(name) in _TEXT_COLUMNS:
            columns[k] = _normalise_text_cells(columns[k])
            continue
        joined = "\0".join(columns[k])
        has_error_mark = any(mark in joined for mark in ("±", "+/-", "+-", "+or-", "("))
        if has_error_mark and any(map(_VALUE_WITH_ERROR_PATTERN.fullmatch, columns[k])):
            pairs = [_VALUE_WITH_ERROR_PATTERN.fullmatch(cell) for cell in columns[k]]
            errors = [pair[2] if pair else "" for pair in pairs]
            columns[k] = [
                pair[1] if pair else cell for pair, cell in zip(pairs, columns[k], strict=True)
            ]
            header.append(f"{normalise_column_name(name)}_error")
            columns.append(normalise_numbers(errors, layout.separator))
        columns[k] = normalise_numbers(columns[k], layout.separator)
    table = pd.DataFrame(dict(enumerate(columns)), index=lines, dtype=object)
    return with_origin(table.set_axis(header, axis=1), notes=tuple(notes), units=units)


def get_column_index(table: pd.DataFrame, selector: str | int, setting: str) -> int:
    """Return the index of the column that ``selector`` gives by name or by 1-based position."""
    origin = get_origin(table)
    headings = [origin.file_headings.get(name, name) for name in table.columns]
    indices = [k for k, name in enumerate(headings) if name == selector]
    for names in (headings, table.columns):
        indices = indices or [
            k
            for k, name in enumerate(names)
            if normalise_column_name(name) == normalise_column_name(selector)
        ]
    if not indices and str(selector).isdigit() and 1 <= int(selector) <= len(headings):
        return int(selector) - 1
    source = origin.path
    if not indices:
        raise InputError(f"{source} has no column {selector}, only {format_names(headings, 20)}.")
    if len(indices) > 1:
        choices = " or ".join(str(k + 1) for k in indices)
        raise InputError(
            f"{source} has {len(indices)} columns called {selector}. For {setting}, give the "
            f"position of the intended one: {choices}."
        )
    return indices[0]


def rename_columns(table: InputTable, names: ColumnMap) -> InputTable:
    """Return ``table`` with the columns that ``names`` selects under their standard names.

    A column that already has one of those names, but was not selected for it, loses the name.
    """
    if not names:
        return table
    indices = {
        name: get_column_index(table, selector, name)
        for name, selector in names.items()
        if selector != ""
    }
    headings = {}
    labels = list(table.columns)
    for k, heading in enumerate(table.columns):
        if list(table.columns).count(heading) > 1:
            heading = f"{heading} (column {k + 1})"
        new_names = [name for name, index in indices.items() if index == k]
        if new_names or normalise_column_name(heading) in indices or heading != labels[k]:
            labels[k] = new_names[0] if new_names else f"column {k + 1}"
            headings[labels[k]] = heading
    renamed = table.set_axis(labels, axis=1)
    for name, index in indices.items():  # one column may serve twice, as host and as name
        renamed[name] = renamed[labels[index]]
        headings[name] = headings[labels[index]]
    excluded_names = tuple(sorted(names.keys() - indices.keys()))
    return with_origin(renamed, file_headings=headings, excluded_names=excluded_names)


def unescape_formula(cell: str) -> str:
    """Return ``cell`` without the apostrophe that ``write_table`` may have put before it."""
    return re.sub(f"^'(?={_FORMULA_PREFIX})", "", cell)


def _normalise_text_cells(cells: list[str]) -> list[str]:
    """Undo typographic minus signs and formula escapes. Both are rare, so test for them first."""
    joined = "".join(cells)
    if "\N{MINUS SIGN}" in joined:
        cells = [cell.replace("\N{MINUS SIGN}", "-") for cell in cells]
    return list(map(unescape_formula, cells)) if "'" in joined else cells


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Write CSV in which no text can be taken for a spreadsheet formula.

    ``read_table`` undoes the escaping.
    """

    def escape_formula(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and re.match(_FORMULA_PREFIX, cell) else cell

    text = table.select_dtypes(exclude=["number", "bool"]).map(escape_formula)
    has_comment_mark = text.map(lambda cell: str(cell).lstrip().startswith("#")).to_numpy().any()
    quoting = csv.QUOTE_NONNUMERIC if has_comment_mark else csv.QUOTE_MINIMAL
    table.assign(**text).rename(columns=escape_formula).to_csv(path, index=False, quoting=quoting)
