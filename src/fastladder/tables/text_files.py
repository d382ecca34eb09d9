"""Read a text file, or a sheet of a workbook, within the size limits."""

import csv
import io
import zipfile
from contextlib import closing
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

lazy import openpyxl  # type: ignore[import-untyped]

from fastladder.errors import InputError, format_names, require_choice
from fastladder.files import is_zip, open_decompressed, read_text
from fastladder.tables import sizes
from fastladder.tables.delimited import TextFile

_MAX_WORKBOOK_BYTES = 200_000_000
_XML_MEMORY_FACTOR = 20  # of parsed XML, relative to its text


def _convert_sheet(path: Path, sheet: Any) -> str:
    """Return ``sheet`` as tab-separated text, with each row on the line of its number."""
    sheet.reset_dimensions()  # the declared ones are often wrong
    rows = {}
    width = cell_count = byte_count = 0
    for index, row in enumerate(sheet.iter_rows(values_only=True)):
        sizes.require_within_limit(path, index, sizes.MAX_TABLE_ROWS, "rows")
        cell_count += len(row)
        sizes.require_within_limit(path, cell_count, sizes.MAX_TABLE_CELLS, "cells")
        if len(row) > row.count(None):
            if row[-1] is None:  # cells that are only formatted
                row = row[: next(k for k in range(len(row), 0, -1) if row[k - 1] is not None)]
            rows[index] = row
            byte_count += sum(len(cell) for cell in row if isinstance(cell, str))  # may be shared
            width = max(width, len(row))
            unit = f"cells (sheet {sheet.title} reaches row {index + 1:,} and column {width:,})"
            sizes.require_within_limit(path, (index + 1) * width, sizes.MAX_TABLE_CELLS, unit)
    row_count = max(rows, default=-1) + 1
    sizes.require_within_limit(path, byte_count, sizes.MAX_TEXT_BYTES, "characters")
    sizes.validate_table_size(path, row_count, row_count * width, byte_count)
    writer = csv.writer(content := io.StringIO(), delimiter="\t", lineterminator="\n")
    for row in map(rows.get, range(row_count)):
        writer.writerow([*row, *[None] * (width - len(row))] if row else ())
    return content.getvalue()


def read_sheets(path: Path) -> dict[str, str]:
    """Return each non-empty sheet of a workbook as tab-separated text, by name."""
    try:
        byte_count = sizes.measure_archive(path)
        sizes.require_within_limit(path, byte_count, _MAX_WORKBOOK_BYTES, "bytes for a workbook")
        sizes.require_memory(path, _XML_MEMORY_FACTOR * byte_count)
        with (
            open_decompressed(path) as file,
            closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as workbook,
        ):
            sheets = {sheet.title: _convert_sheet(path, sheet) for sheet in workbook.worksheets}
    except InputError:
        raise
    except (ValueError, KeyError, OSError, ParseError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is a zip archive, but not an .xlsx workbook: {error}") from None
    return {name: content for name, content in sheets.items() if content}


def read_text_file(path: Path, sheet: str | None = None, max_entries: int = 0) -> TextFile:
    """Return a text file, gzipped or not, or the ``sheet`` of a workbook.

    The limits are those of a table, unless it is an array of up to ``max_entries`` numbers.
    """
    if not is_zip(path):
        sizes.validate_text_size(path, max_entries)
        return TextFile(path, read_text(path, sizes.MAX_TEXT_BYTES))
    sheets = read_sheets(path)
    if sheet is None and len(sheets) != 1:
        raise InputError(
            f"{path} has the sheets {format_names(sheets)}. Choose one with the setting sheet."
        )
    sheet = sheet or next(iter(sheets))
    require_choice(f"sheet of {path}:", sheet, sheets)
    return TextFile(path, sheets[sheet])
