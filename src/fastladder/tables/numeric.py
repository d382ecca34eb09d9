"""Read files of numbers, for matrices and spectra: delimited text, and ``.npy``."""

import io
import math
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from fastladder.errors import InputError
from fastladder.files import has_signature, is_zip, open_decompressed
from fastladder.linalg.structure import MAX_DENSE_ROWS
from fastladder.tables.cells import read_cells
from fastladder.tables.delimited import SPREADSHEET_ERROR, WHITESPACE, Layout, TextFile, is_comment
from fastladder.tables.layout import detect_layout
from fastladder.tables.numbers import is_number, normalise_numbers
from fastladder.tables.sizes import get_max_entries, require_memory, validate_array_size
from fastladder.tables.text_files import read_text_file
from fastladder.validation import Floats


def is_npy(path: Path) -> bool:
    return has_signature(path, np.lib.format.MAGIC_PREFIX)


def validate_npy_header(path: Path, file: IO[bytes] | io.BufferedIOBase, row_count: int) -> None:
    """Raise ``InputError`` if the array in ``file`` is too large for ``row_count`` rows."""
    is_version_1 = np.lib.format.read_magic(file) == (1, 0)
    start: Any = io.BytesIO(file.read(2**16))  # the header declares its own length
    shape, _, dtype = (
        np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
    )(start)
    validate_array_size(path, shape, row_count)
    require_memory(path, math.prod(shape) * dtype.itemsize)


def read_npy(path: Path, row_count: int = MAX_DENSE_ROWS) -> Any:
    """Return the array in a ``.npy`` file, if its size is plausible for ``row_count`` rows."""
    with open_decompressed(path) as file:
        try:
            validate_npy_header(path, file, row_count)
            file.seek(0)
            return np.load(file)
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"{path} is not a usable .npy file: {error}") from None


def _read_plain_numbers(text: TextFile, layout: Layout) -> pd.DataFrame | None:
    """Return a file of only plain numbers, which NumPy reads many times faster; otherwise None."""
    first_line = next(filter(str.strip, text.iterate_lines(layout.start)), "#")
    has_error_cells = "#" in text.content and re.search(f"#{SPREADSHEET_ERROR}", text.content)
    if all(layout.header) and not (is_comment(first_line) or has_error_cells):
        delimiter: Any = None if layout.separator == WHITESPACE else layout.separator
        options: dict[str, Any] = {"skiprows": layout.start, "encoding": "utf-8-sig"}
        with suppress(ValueError, TypeError, OSError):
            values = np.loadtxt(text.path, delimiter=delimiter, ndmin=2, **options)
            return pd.DataFrame(values, columns=list(layout.header), copy=False)
    return None


def _read_numbers(text: TextFile, layout: Layout, has_labels: bool = False) -> pd.DataFrame:
    """Return the columns as floats. A row of units is appended to the headings, in brackets.

    A cell that is not a number raises in a required column, and is otherwise NaN. Unnamed columns
    are omitted if they are empty and first, or have no number and are last. With ``has_labels``, a
    first column that has no number or no heading becomes the index.
    """
    if (frame := _read_plain_numbers(text, layout)) is not None:
        return frame
    table = read_cells(text, layout)
    required_names = {layout.header[k] for k in layout.required_indices}
    cells = [normalise_numbers(column, layout.separator) for column in table.columns]
    is_unnamed = [not name or name.isdigit() for name in table.header]
    is_text = [not any(map(is_number, column)) for column in cells]
    indices = list(range(len(cells)))
    while len(indices) > 1 and is_unnamed[indices[0]] and not any(cells[indices[0]]):
        del indices[0]
    while len(indices) > 2 and is_unnamed[indices[-1]] and is_text[indices[-1]]:
        del indices[-1]
    is_label = has_labels and (is_text[indices[0]] or not table.header[indices[0]])
    labels = table.columns[indices.pop(0)] if is_label else None
    columns = {k: _parse_floats(cells[k]) for k in indices}
    for k, values in columns.items():
        if table.header[k] in required_names and (has_labels or not (is_text[k] and is_unnamed[k])):
            for row in np.flatnonzero(np.isnan(values)):
                if cells[k][row].lower().strip("+-") != "nan":
                    raise InputError(
                        f"{text.path}, row {table.line_numbers[row]}, column {k + 1}: "
                        f"{cells[k][row]!r} is not a number."
                    )
    names = [table.header[k] for k in indices]
    headings = [f"{name} ({table.units[name]})" if name in table.units else name for name in names]
    return pd.DataFrame(columns, index=labels).set_axis(headings, axis=1)


def _parse_floats(cells: list[str]) -> Floats:
    try:
        return np.array(cells, dtype=float)  # unlike to_numeric, this rounds correctly
    except ValueError:
        return np.asarray(pd.to_numeric(cells, errors="coerce"), dtype=float)


def read_numeric_table(path: Path, is_known_heading: Callable[[str], object]) -> pd.DataFrame:
    """Return a text table of two or more columns as floats, with NaN for text in unknown columns.

    Unless two headings are known, the columns are named by their 1-based positions.
    """
    text = read_text_file(path)
    layout = detect_layout(text, [[is_known_heading]], min_numbers=2)
    if len(layout.required_indices) > 1:
        return _read_numbers(text, layout)
    table = _read_numbers(text, layout._replace(required_indices=range(len(layout.header))[:3]))
    return table.set_axis([str(k + 1) for k in range(table.shape[1])], axis=1)


def _read_matrix_table(path: Path, row_count: int) -> pd.DataFrame:
    """Return the numbers in a text file. Headings that repeat the row labels order the columns."""
    text = read_text_file(path, max_entries=get_max_entries(row_count))
    layout = detect_layout(text, min_numbers=1)
    layout = layout._replace(required_indices=range(len(layout.header)))
    table = _read_numbers(text, layout, has_labels=True)
    if not isinstance(table.index, pd.RangeIndex) and not all(map(str.isdigit, table.index)):
        labels = list(table.index)
        if len(labels) != table.shape[1]:
            raise InputError(f"{path}, column 1: {labels[0]!r} is not a number.")
        if table.index.is_unique and sorted(labels) == sorted(table.columns):
            return table[labels]
    return table


def read_labelled_matrix(path: Path, names: Collection[str]) -> pd.DataFrame | None:
    """Return the square matrix in a text file whose row labels are ``names``, or else None."""
    with open_decompressed(path) as file:
        prefix = file.read(2**17).replace(b'"', b"")
    is_workbook = is_zip(path) and b"xl/" in prefix
    has_name = b"\0" not in prefix and any(
        name.encode() in prefix for name in names if not is_number(name)
    )
    if not (is_workbook or has_name):  # so that a large matrix without labels is read only once
        return None
    table = _read_matrix_table(path, len(names))
    return table if sorted(map(str, table.index)) == sorted(names) else None


def read_text_matrix(path: Path, row_count: int) -> Floats:
    """Return the numbers in a text file, shape (rows, fields), without any labels."""
    return _read_matrix_table(path, row_count).to_numpy(float, copy=True)
