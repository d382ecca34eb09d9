"""Tokenise delimited or aligned text, for tables, matrices and spectra.

Reading has two steps. ``layout.detect_layout`` finds where the data start and how they are
separated. Then ``cells.read_cells`` reads every later row.
"""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

from fastladder.errors import InputError

WHITESPACE = " "  # as a separator: any run of white space
WIDE_GAP = "  "  # as a separator: a run of white space, other than a single space

SPREADSHEET_ERROR = r"(?:[A-Z/0]+[!?]|N/A|#+[,;\t])"  # after a #: #DIV/0! is no comment
ROW_ID_PATTERN = re.compile(r"#\d+\b")  # as a first cell, it need not open a comment

_WIDE_GAP_PATTERN = re.compile(r"\s{2,}|\t")
_LINE_PATTERN = re.compile(r"^.*$", re.MULTILINE)
_COMMENT_PATTERN = re.compile(rf"\s*#(?!{SPREADSHEET_ERROR})")
_INLINE_COMMENT_PATTERN = re.compile(r"\s#\s.*")
_RULE_PATTERN = re.compile(r"(?=[-=_+|:,;\s]+$).*[-=_]{3}.*|```\w*|END\w*:\s*")
_UNNAMED_FIELD_PATTERN = re.compile(r"\s{2,}|(?<=\d) (?=#|[+-]?[\d.]+(?:\s|$))")
# The spaces within a galaxy's name, a value with its error, and a date with its time.
_INNER_SPACE_PATTERN = re.compile(
    r"(?:\b(?:NGC|IC|UGCA?|PGC|ESO|Mrk|Messier|SN|AT)|±|\+/-|\+or-) (?=\d)"
    r"|\d (?=±|\+/-|\+or-|\d?\d:\d\d)"
    r"|\d+ (?:Jan|Feb|Mar|Apr|May|Ju[nl]|Aug|Sep|Oct|Nov|Dec)[a-z]*\.? (?=\d)"
)

Separator = str | tuple[int, ...]  # a delimiter, or the offsets at which aligned columns start
Row = tuple[int, Sequence[str]]  # a line's number and fields


class Layout(NamedTuple):
    """The position and format of the data in a text file."""

    start: int  # the number of lines above the data
    separator: Separator
    header: Sequence[str] = ()
    required_indices: Sequence[int] = ()  # of the columns that every row must have


def _split_at_offsets(line: str, offsets: tuple[int, ...]) -> list[str]:
    line = line.expandtabs()
    if any(re.fullmatch(r"\S\S", line[offset - 1 : offset + 1]) for offset in offsets if offset):
        return line.split()  # this row is not aligned
    last_cells = _UNNAMED_FIELD_PATTERN.split(line[offsets[-1] :].strip())
    return [*(line[start:stop].strip() for start, stop in pairwise(offsets)), *last_cells]


def split_lines(lines: Iterable[str], separator: Separator) -> Iterator[list[str]]:
    """Return an iterator over the fields of each row."""
    if isinstance(separator, tuple):
        return (_split_at_offsets(line, separator) for line in lines)
    if separator == WIDE_GAP:
        return (_WIDE_GAP_PATTERN.split(line.strip()) for line in lines)
    if separator == WHITESPACE:
        lines = (
            (_INLINE_COMMENT_PATTERN.sub("", line) if "#" in line and '"' not in line else line)
            for line in lines
        )
        lines = (
            (line.replace("\t", " ") if line.isascii() else re.sub(r"\s", " ", line)).strip()
            for line in lines
        )
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


def split_fields(line: str, separator: Separator) -> list[str]:
    """Return the stripped fields of ``line``, without trailing empty ones."""
    try:
        fields = [field.strip() for field in next(split_lines([line], separator), [])]
    except csv.Error:  # an unclosed quotation mark, which ``iterate_rows`` reports
        fields = line.split(None if separator == WHITESPACE else str(separator))
    while fields and not fields[-1]:
        fields.pop()
    return fields


def join_split_cells(fields: Sequence[str]) -> list[str]:
    """Return whitespace-separated ``fields``, with cells such as "NGC 4258" in one piece."""
    line = " ".join(field.replace(" ", "\0") for field in fields)
    line = _INNER_SPACE_PATTERN.sub(lambda match: match[0].replace(" ", "\0"), line)
    return [field.replace("\0", " ") for field in line.split(" ")]


def is_comment(line: str) -> bool:
    """Return whether ``line`` starts with "#", other than a spreadsheet error such as #N/A."""
    return bool(_COMMENT_PATTERN.match(line))


def is_rule(line: str) -> bool:
    """Return whether ``line`` is a horizontal rule, a Markdown code fence or SNANA's "END:"."""
    return bool(_RULE_PATTERN.fullmatch(line))


class TextFile:
    """The text of a file, or of a sheet of a workbook."""

    def __init__(self, path: Path, content: str) -> None:
        self.path = path
        self.content = content.replace("\ufeff", "")  # concatenated files have one each

    def iterate_lines(self, start: int = 0, stop: int | None = None) -> Iterator[str]:
        """Yield the lines with 0-based indices from ``start`` up to ``stop``."""
        return (match[0] for match in islice(_LINE_PATTERN.finditer(self.content), start, stop))

    def iterate_rows(self, lines: Iterable[str], layout: Layout) -> Iterator[Row]:
        """Yield the line number and fields of each non-empty row."""
        reader = split_lines(lines, layout.separator)
        line_number = layout.start
        try:
            for row_count, fields in enumerate(reader, 1):
                first_line = line_number + 1
                line_number = layout.start + getattr(reader, "line_num", row_count)
                if line_number > first_line:
                    self._raise_if_unclosed_quote(first_line, fields, str(layout.separator))
                if "".join(fields).strip():
                    yield line_number, tuple(fields)  # the collector untracks tuples
        except csv.Error as error:
            raise InputError(f"{self.path}, after row {line_number}: {error}.") from None

    def _raise_if_unclosed_quote(self, line_number: int, fields: list[str], delimiter: str) -> None:
        if any(field.count(delimiter) >= len(fields) - 1 for field in fields):
            raise InputError(
                f"{self.path}, row {line_number}: a quotation mark opens here and is not "
                "closed before the next row. Close it, or remove it."
            )
