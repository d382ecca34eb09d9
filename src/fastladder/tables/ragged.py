"""Match rows that have extra or missing fields with a table's columns.

Such a row is accepted only if its cells resemble those of the complete rows. Otherwise a cell may
have been split or omitted, which would move the later cells into the wrong columns.
"""

import re
from collections.abc import Sequence
from itertools import islice, pairwise
from pathlib import Path

from fastladder.errors import InputError, format_names
from fastladder.tables.columns import normalise_column_name
from fastladder.tables.delimited import WHITESPACE, Layout, Row, is_comment, join_split_cells
from fastladder.tables.numbers import has_leading_number, normalise_numbers

_REFERENCE_ROWS = 200
# The headings of columns that may count the rows, that hold numbers, and that identify the rows.
_COUNTER_PATTERN = re.compile(r".*id|n|no|nr|seq")
_NUMERIC_NAME_PATTERN = re.compile(r"(?i)period|log|mag|modulus|z$|redshift|d_|ra$|mjd|wav|lam")
_KEY_PATTERN = re.compile(r"id|name|host|gal|obj|star|field|sn|band|filt|wav|lam|jd|date|^n.?$|seq")
_PHRASE_PATTERN = re.compile(
    r"(?i)host|name|gal|obj|note|remark|comment|ref"
)  # cells may have spaces
_INTEGER_PATTERN = re.compile(r"[+-]?\d+")


def _classify_cell(cell: str) -> str:
    if _INTEGER_PATTERN.fullmatch(cell := cell.strip()):
        return "integer"
    return "real" if has_leading_number(cell) else "text" if cell.strip("-.…") else ""


def _compute_distance(cell: str, column: Sequence[str]) -> float:
    """Return the least difference between the number in ``cell`` and those in ``column``."""
    numbers = []
    for text in normalise_numbers([cell, *column], WHITESPACE):
        try:
            numbers.append(float(text))
        except ValueError:
            numbers.append(float("inf"))
    return min(abs(number - numbers[0]) for number in numbers[1:])


class _ReferenceRows:
    """A sample of the rows that have one field for each column."""

    def __init__(self, rows: Sequence[Sequence[str]]) -> None:
        self._columns = list(zip(*rows, strict=True))
        self._kinds = [set(map(_classify_cell, column)) - {""} for column in self._columns]

    def is_consistent(self, fields: Sequence[str], separator: object) -> bool:
        """Return whether ``fields`` belong to the first columns, in order."""
        kinds = list(map(_classify_cell, fields))
        for kind, next_kind, expected in zip(kinds, [*kinds[1:], ""], self._kinds, strict=False):
            # Otherwise an integer may end a name, or precede a decimal comma.
            is_real = kind == "integer" and separator == "," and next_kind != "integer"
            if kind and expected and kind not in expected and not (is_real and "real" in expected):
                return False
        last = min(len(fields), len(self._columns)) - 1
        if last < 0 or "text" in (kinds[last], kinds[-1]):
            return True
        # If the cells were shifted, the row's last cell would belong to the last column.
        unshifted_distance = _compute_distance(fields[last], self._columns[last])
        shifted_distance = _compute_distance(fields[-1], self._columns[-1])
        if len(fields) > len(self._columns):
            return not unshifted_distance > max(
                shifted_distance, _compute_distance("0", self._columns[-1])
            )
        return not unshifted_distance > shifted_distance


def _has_row_labels(path: Path, rows: list[Row], header: list[str]) -> bool:
    """Return whether the unnamed field of every row is its first, as R writes it, or its last."""
    labels = [fields[0].strip() for _, fields in rows]
    kinds = set(map(_classify_cell, labels))
    first_name = normalise_column_name(header[0])
    is_ascending = kinds == {"integer"} and all(int(a) < int(b) for a, b in pairwise(labels))
    is_counter = is_ascending and int(labels[0]) <= 1
    if labels == header or (is_counter and not _COUNTER_PATTERN.fullmatch(first_name)):
        return True
    # The first column that must hold real numbers shows on which side the extra field is.
    index = next((k for k, name in enumerate(header) if _NUMERIC_NAME_PATTERN.match(name)), None)
    cell_kinds = set() if index is None else {_classify_cell(fields[index]) for _, fields in rows}
    if cell_kinds == {"text"}:
        return True
    is_key = _KEY_PATTERN.search(first_name) and not (index and cell_kinds == {"integer"})
    is_key = is_key and not (is_ascending and re.match(r"host|gal|name", first_name))
    if is_key or "real" in kinds or (len(set(labels)) < len(labels) and cell_kinds != {"integer"}):
        return False
    raise InputError(
        f"{path}: every row has one more field than the header, which may be its first or its "
        "last. Add a heading for that column."
    )


def _trim_fields(fields: Sequence[str], header: list[str], separator: object) -> Sequence[str]:
    """Return ``fields`` with split names joined, less a comment or empty fields at the end."""
    width = len(header)
    fields = list(fields)
    if len(fields) > width and is_comment("".join(fields[width:])):
        del fields[width:]
    while len(fields) > width and not fields[-1].strip():
        fields.pop()
    if separator == WHITESPACE and len(fields) > width:
        fields = join_split_cells(fields)
        if _PHRASE_PATTERN.search(header[-1]) and "".join(fields[width - 1 : width]).isalpha():
            fields[width - 1 :] = [" ".join(fields[width - 1 :])]
    return fields


def regularise_rows(
    path: Path, rows: list[Row], layout: Layout, notes: list[str]
) -> tuple[list[str], list[Row]]:
    """Return the header, and ``rows`` with one field for each of its columns."""
    header = list(layout.header)
    width = len(header)
    if all(len(fields) == width for _, fields in rows):
        return header, rows
    rows = [(number, _trim_fields(fields, header, layout.separator)) for number, fields in rows]
    widths = {len(fields) for _, fields in rows}
    required_width = max(layout.required_indices, default=0) + 1
    if len(rows) > 1 and len(widths) == 1 and max(width / 2, required_width) <= min(widths) < width:
        notes.append(f"no row has a value for {format_names(header[min(widths) :])}")
        return header[: min(widths)], rows
    if widths == {width + 1} and _has_row_labels(path, rows, header):
        return ["", *header], rows
    reference_width = min((count for count in widths if count >= width), default=width)
    complete_rows = (fields[:width] for _, fields in rows if len(fields) == reference_width)
    reference = _ReferenceRows(list(islice(complete_rows, _REFERENCE_ROWS)))
    min_width = max(width // 2 + 1, required_width)
    ragged_rows = [row for row in rows if len(row[1]) != width]
    for line_number, fields in ragged_rows:
        # With no complete row to compare with, two integers may be a number with a decimal comma.
        is_unverified = width not in widths and (
            min(widths) < width
            or (layout.separator == "," and re.search(r"(^|,)-?\d+,\d+(,|$)", ",".join(fields)))
        )
        if (
            len(fields) < min_width
            or is_unverified
            or not reference.is_consistent(fields, layout.separator)
        ):
            raise InputError(
                f"{path}, row {line_number}: {len(fields)} fields, but the header has {width}. "
                "Fill empty cells, and quote any that holds the separator. If the table ends "
                "above, give its lines setting."
            )
    for description, is_long in (
        ("ignored the unnamed last fields", True),
        ("no last cells", False),
    ):
        if numbers := [
            number for number, fields in ragged_rows if (len(fields) > width) == is_long
        ]:
            notes.append(f"{description} in rows {format_names(numbers)}")
    return header, [(number, [*fields, *[""] * (width - len(fields))]) for number, fields in rows]
