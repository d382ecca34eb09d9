"""Read the cells of a text table among comments, units, rules and repeated headers.

No data row is skipped unless it is commented out, and that is reported in a note.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import compress, count
from operator import itemgetter
from typing import NamedTuple

from fastladder.errors import InputError, format_names
from fastladder.tables.columns import normalise_column_name
from fastladder.tables.delimited import (
    ROW_ID_PATTERN,
    WHITESPACE,
    Layout,
    Row,
    TextFile,
    is_comment,
    is_rule,
    split_fields,
)
from fastladder.tables.headers import UNIT_PATTERN, is_units_row, split_header
from fastladder.tables.numbers import has_leading_number, is_number
from fastladder.tables.ragged import regularise_rows
from fastladder.tables.sizes import validate_table_size

_FOOTNOTE_PATTERN = re.compile(r"\W*(Notes?|References?)\b")
_COMMENT_OR_RULE_PATTERN = re.compile(r"\s*[#`]|END|[-=_+|:,;\s]+$")  # a fast prefilter


class TableCells(NamedTuple):
    header: list[str]
    line_numbers: list[int]
    columns: list[list[str]]
    notes: list[str]
    units: dict[str, str]  # by heading, from a row under the header


def _is_header(fields: list[str], keys: list[str]) -> bool:
    return 2 * len({normalise_column_name(field) for field in fields} & {*keys} - {""}) > len(
        {*keys}
    )


def _collect_rows(text: TextFile, layout: Layout, notes: list[str]) -> list[Row]:
    """Return the rows, including those that only look like comments: headers, and IDs as "#1"."""
    lines = text.content.split("\n")
    body = lines[layout.start :]
    comments = {}
    for k in compress(count(), map(_COMMENT_OR_RULE_PATTERN.match, body)):
        if is_comment(body[k]):
            comments[layout.start + k + 1] = body[k]
            body[k] = ""
        elif is_rule(body[k]):
            body[k] = ""
    rows = list(text.iterate_rows(body, layout))
    if not comments:
        return rows
    keys = list(map(normalise_column_name, layout.header))
    first_line = rows[0][0] if rows else 0
    width = len(split_fields(lines[first_line - 1], layout.separator)) if rows else 0
    has_row_numbers = any(is_number(fields[0]) for _, fields in rows[:2])  # then "#1" is a comment
    commented_lines = []
    for line_number, line in comments.items():
        fields = split_fields(line, layout.separator)
        names = split_header(line, layout.separator)
        is_repeated = sorted(map(normalise_column_name, names)) == sorted(keys) or (
            is_comment(lines[layout.start - 1])
            and len(names) == len(keys)
            and _is_header(names, keys)
        )
        if (is_repeated and line_number > first_line and not any(map(is_number, names))) or (
            line_number < first_line and len(names) == len(keys) and is_units_row(names)
        ):
            rows.append((line_number, names))
        elif len(fields) >= min(width or len(keys), len(keys)) and any(
            map(has_leading_number, fields[1:])
        ):
            has_id_mark = ROW_ID_PATTERN.fullmatch(fields[0]) and not has_row_numbers
            all_marked = not width and fields[0] != "#" and keys[0] != "host"
            if has_id_mark or all_marked:
                rows += text.iterate_rows([line], layout._replace(start=line_number - 1))
            else:
                commented_lines.append(line_number)
    if commented_lines:
        notes.append(f"rows commented out: {format_names(commented_lines)}")
    return sorted(rows, key=itemgetter(0))


def _skip_header_rows(
    text: TextFile, rows: Iterable[Row], layout: Layout, units: dict[str, str]
) -> Iterator[Row]:
    """Yield the data rows, without repeated headers, which may reorder the columns.

    A row of units is copied to ``units`` if its fields can be matched with the columns.
    """
    keys = list(map(normalise_column_name, layout.header))
    order = None
    under_header = True
    numeric_index = 0  # where the last row had a number, which no header has
    for line_number, fields in rows:
        if under_header or numeric_index >= len(fields) or not is_number(fields[numeric_index]):
            numeric_index = max(
                (k for k, field in enumerate(fields) if is_number(field)), default=0
            )
            names = [field.strip() for field in fields]
            if layout.separator == WHITESPACE:
                names = split_header(" ".join(names), WHITESPACE)
            if _is_header(names, keys) and not any(map(is_number, names)):
                order = _get_column_order(
                    text, line_number, list(map(normalise_column_name, names)), keys
                )
                under_header = True
                continue
            if under_header and is_units_row([field.strip() for field in fields]):
                if layout.separator != WHITESPACE or len(fields) == len(keys):
                    units |= {
                        name: unit
                        for name, field in zip(layout.header, fields, strict=False)
                        if UNIT_PATTERN.fullmatch(unit := field.strip(" ()[]"))
                    }
                continue
        under_header = False
        if order and len(fields) >= len(order):
            fields = [*(fields[k] for k in order), *fields[len(order) :]]
        yield line_number, fields


def _get_column_order(
    text: TextFile, line_number: int, repeated_keys: list[str], keys: list[str]
) -> list[int] | None:
    while len(repeated_keys) > len(keys) and not repeated_keys[-1]:
        repeated_keys.pop()
    if repeated_keys == keys:
        return None
    if sorted(repeated_keys) != sorted(keys) or len(set(keys)) < len(keys):
        raise InputError(
            f"{text.path}, row {line_number}: a second header, with other columns than the "
            "first. Give each table in a separate file, or choose one with the table's lines "
            "setting."
        )
    return [repeated_keys.index(key) for key in keys]


def _drop_footnotes(rows: list[Row], layout: Layout) -> list[Row]:
    """Return ``rows`` without the single-field notes that end a journal's table."""
    end = len(rows)
    while layout.separator != WHITESPACE and end and not "".join(rows[end - 1][1][1:]).strip():
        end -= 1
    has_footnotes = (
        end < len(rows) and len(layout.header) > 1 and _FOOTNOTE_PATTERN.match(rows[end][1][0])
    )
    return rows[:end] if has_footnotes else rows


def read_cells(text: TextFile, layout: Layout) -> TableCells:
    """Return the stripped cells of each column in the header."""
    line_count = text.content.count("\n")
    validate_table_size(text.path, line_count, line_count * len(layout.header), len(text.content))
    notes: list[str] = []
    units: dict[str, str] = {}
    rows = list(_skip_header_rows(text, _collect_rows(text, layout, notes), layout, units))
    rows = _drop_footnotes(rows, layout)
    header, rows = regularise_rows(text.path, rows, layout, notes)
    columns = [[fields[k].strip() for _, fields in rows] for k in range(len(header))]
    return TableCells(header, [line_number for line_number, _ in rows], columns, notes, units)
