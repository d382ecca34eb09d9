"""Find where the data of a text file start, how they are separated, and their header."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, pairwise
from statistics import fmean, mode

from fastladder.errors import InputError
from fastladder.tables.columns import normalise_column_name
from fastladder.tables.delimited import (
    ROW_ID_PATTERN,
    WHITESPACE,
    WIDE_GAP,
    Layout,
    Separator,
    TextFile,
    is_comment,
    is_rule,
    join_split_cells,
    split_fields,
)
from fastladder.tables.headers import (
    BRACKETED_PATTERN,
    blank_comment_mark,
    is_units_row,
    split_header,
)
from fastladder.tables.numbers import has_leading_number, is_number, normalise_numbers

RequiredColumns = Sequence[Callable[[str], object]]  # for each column, a test of a normalised name

_MAX_SEARCH_LINES = 3000
_MAX_LINE_LENGTH = 1_000_000
_SAMPLE_ROWS = 30
_MAX_HEADER_LINES = 4
_DELIMITERS = ("\t", "|", ";", ",")  # the least common within cells first
_PROSE_PATTERN = re.compile(r"\s(?:and|against|are|at|for|from|in|is|of|the|versus|vs|with)\s|\s=")
# Lines with numbers that are no data: a keyword such as "EXPTIME = 60", and pandas' default header.
_KEYWORD_PATTERN = re.compile(r"[A-Za-z][\w -]*(?:=\s|:\s+\S+\s*$)|,0(,1)?$|[,\t]0.1.2(?![\d.])")
_COLUMN_RULE_PATTERN = re.compile(r" *[-=]+( +[-=]+)+ *")
_WORD_PATTERN = re.compile(r'(?<![\w.])[^\W\d][^\s,;|"]*')
_TOKEN_PATTERN = re.compile(r'[^\s,;|"]+')


def _mark_numbers(line: str, separator: Separator) -> list[bool]:
    return list(map(has_leading_number, split_fields(line, separator)))


def _is_numeric_line(line: str) -> bool:
    if _KEYWORD_PATTERN.match(line) or (is_comment(line) and not ROW_ID_PATTERN.match(line)):
        return False
    return any(has_leading_number(token[0]) for token in _TOKEN_PATTERN.finditer(line))


def _detect_separator(line: str) -> str:
    """Return the least common separator that splits ``line`` into numbers."""
    for separator in filter(line.__contains__, _DELIMITERS):
        fields = split_fields(line, separator)
        cells = [cell.split() for cell in fields if separator == "," or not is_number(cell)]
        is_unsplit = any(len(parts) > 1 and all(map(is_number, parts)) for parts in cells)
        if any(map(has_leading_number, fields)) and not is_unsplit:
            return separator
    return WHITESPACE


def _find_first_row(rows: dict[int, str], min_numbers: int) -> int | None:
    """Return the key of the first of ``rows`` that has the structure of the next, or is last."""
    for index, next_index in pairwise([*rows, *list(rows)[-1:]]):
        separator = _detect_separator(rows[index])
        marks, next_marks = (_mark_numbers(rows[k], separator) for k in (index, next_index))
        common_count = sum(map(min, marks, next_marks, strict=False))
        is_similar = 2 * common_count > max(sum(marks), sum(next_marks))
        is_numeric = 2 * sum(marks) > len(marks) or marks[:2] == [True, True]
        if min_numbers and not (is_numeric and sum(marks) >= min_numbers):
            continue
        if is_similar and (len(marks) == len(next_marks) or separator != WHITESPACE):
            return index
    return None


def _find_offsets(headings: str, rows: list[str]) -> tuple[int, ...]:
    """Return where the columns start, if all ``rows`` are blank between each two ``headings``."""
    spans = [match.span() for match in re.finditer(r"\S+", headings.expandtabs())] or [(0, 0)]
    lines = [line.expandtabs().ljust(spans[-1][1]) for line in rows]
    profile = "".join(" x"[bool("".join(cells).strip())] for cells in zip(*lines, strict=False))
    label = re.match(r" *x+  ", profile[: spans[0][0]])  # row labels, with no heading
    offsets = [0, label.end()] if label else [0]
    for (_, start), (stop, _) in pairwise(spans):
        gaps = list(re.compile(" +").finditer(profile, start, stop))
        if not gaps:
            return ()
        is_text = not any(is_number(line[offsets[-1] : gaps[0].end()].strip()) for line in lines)
        offsets.append(max(gaps[::-1] if is_text else gaps[:1], key=lambda gap: len(gap[0])).end())
    cells = (cell for row in rows for cell in split_fields(row, tuple(offsets)))
    # A cell may start with a number, as "1.0 m" does, only if a rule confirms the columns.
    starts = [list(map(is_number, cell.split()[:2])) for cell in cells]
    is_merged = [True, True] in starts or ([True, False] in starts and not is_rule(headings))
    return () if is_merged else tuple(offsets)


def _count_extra_fields(row: str, separator: Separator, width: int) -> int:
    """Return how many more fields than ``width`` the ``row`` has; negative if it has fewer."""
    fields = split_fields(row, separator)
    if len(fields) > width:
        return len(join_split_cells(fields) if separator == WHITESPACE else fields) - width
    if isinstance(separator, tuple) or separator in _DELIMITERS:  # the last cells may be empty
        return min((row.count(separator) + 1 if isinstance(separator, str) else width) - width, 0)
    return len(fields) - width


def _iterate_layouts(lines: list[str], index: int, rows: list[str]) -> Iterator[Layout]:
    """Yield each way to read ``lines[index]`` as the header of ``rows``, the likeliest first."""
    line = lines[index]
    separators: list[Separator] = [*filter(line.__contains__, _DELIMITERS), WHITESPACE, WIDE_GAP]
    if rows and not re.search(r'[,;|\t"]', BRACKETED_PATTERN.sub("", line)):
        rule = next(filter(_COLUMN_RULE_PATTERN.fullmatch, lines[index + 1 : index + 3]), "")
        offsets = _find_offsets(rule or blank_comment_mark(line), rows)
        is_ragged = len({len(row.split()) for row in rows}) > 1
        separators.insert(0 if is_ragged else len(separators), offsets)
        separators = [offsets] if rule and offsets else separators
    for separator in filter(None, separators):
        header = split_header(line, separator)
        if separator in _DELIMITERS or not _PROSE_PATTERN.search(" ".join(header)):
            if separator in _DELIMITERS or not rows or any(_mark_numbers(rows[0], separator)):
                yield Layout(index + 1, separator, header)
            if rows and is_comment(line):  # a comment need not have the data's separator
                yield Layout(index + 1, _detect_separator(rows[0]), header)


def _score_header(
    layout: Layout, rows: list[str], column_sets: Sequence[RequiredColumns], is_plain: bool
) -> tuple[float, float, list[int]] | None:
    """Return a header's evidence by name, its fit to ``rows``, and the required columns' indices.

    Return None for a title or a row of units. ``is_plain`` is false for a comment.
    """
    header = layout.header
    keys = list(map(normalise_column_name, header))
    indices = [k for k, key in enumerate(keys) if any(test(key) for test in chain(*column_sets))]
    has_set = any(tests and all(any(map(test, keys)) for test in tests) for tests in column_sets)
    counts = [_count_extra_fields(row, layout.separator, len(header)) for row in rows] or [0]
    if set(counts) == {1} and split_fields(rows[0], layout.separator)[0] in ("0", "1"):
        counts = [0]  # the rows are numbered
    has_number = any(is_number(name) and (header[0] or not name.isdigit()) for name in header)
    is_title = min(map(abs, counts)) > 1 or has_number
    # A comment may be a remark of two words, or a sentence that ends with the names.
    is_remark = (min(counts) > 0 and len(header) < 3) or (
        max(indices, default=-1) >= len(header) + max(counts)
    )
    if (is_title and not (is_plain and len(indices) > 1)) or (is_remark and not is_plain):
        return None
    if not indices and (
        min(counts) > 0 or 2 * sum(is_units_row([n]) for n in header) > len(header)
    ):
        return None
    fit = -fmean(map(abs, counts)) + (len(indices) - header[1:].count("")) / 1000
    return math.inf if has_set else len(indices) * (len(indices) > 1), fit, indices


def _find_header(
    lines: list[str], rows: dict[int, str], first_row: int, column_sets: Sequence[RequiredColumns]
) -> Layout | None:
    """Return the line that names most required columns, or else one just above ``first_row``.

    A title or a comment may name them too. Then the header is the line that best fits the rows.
    """
    indices = [k for k, line in enumerate(lines) if line.strip(" \t,;|") and not is_rule(line)]
    nearby_indices = [k for k in indices if k < first_row][-_MAX_HEADER_LINES:]
    best, best_rank = Layout(0, WHITESPACE), (-math.inf, 0, 0.0, False)
    for index in indices if any(column_sets) else nearby_indices:
        if best_rank[0] == math.inf and index > -best_rank[1]:
            break
        is_nearby, is_plain = index in nearby_indices, not is_comment(lines[index])
        words = map(normalise_column_name, _WORD_PATTERN.findall(lines[index]))
        if not (is_nearby or any(test(word) for word in words for test in chain(*column_sets))):
            continue
        below = [k for k in rows if k > index][:_SAMPLE_ROWS]
        row_index = first_row if is_nearby else min(below, default=len(lines))
        # Above the first row, a line such as "Run 2" is a title.
        sample = [rows[k] for k in below if k >= row_index or len(rows[k].split()) > 2]
        for layout in _iterate_layouts(lines, index, sample):
            score = _score_header(layout, sample, column_sets, is_plain)
            is_later = best.start <= index
            is_repeated = is_later and best.header == layout.header
            if not score or not (is_nearby or score[0]) or is_repeated:
                continue
            rank = (score[0], -row_index, score[1], is_plain)
            follows_comment = is_plain > best_rank[3] and rank[1] == best_rank[1] and rank[2] >= 0
            if rank > best_rank or (is_later and (rank == best_rank or follows_comment)):
                best, best_rank = layout._replace(required_indices=score[2]), rank
    return best if best.header else None


def _is_malformed(fields: list[str], next_fields: list[str]) -> bool:
    """Return whether a line above a row of numbers is a faulty data row rather than a title."""
    numeric, next_numeric = (list(map(is_number, row)) for row in (fields, next_fields))
    common_count = sum(map(min, numeric, next_numeric, strict=False))
    if len(fields) == 1 < len(next_fields):  # a count or a date, or a wavelength alone
        pair = normalise_numbers([fields[0], next_fields[0]], WHITESPACE)
        return all(map(is_number, pair)) and math.isclose(*map(float, pair), rel_tol=0.01)
    if len(fields) != len(next_fields):
        return common_count >= 2 and (numeric[0] or not next_numeric[0])
    if len(fields) == 1:
        return bool(re.fullmatch(r"[+-]?\d*[.,]\d\S*", fields[0]))
    is_title = len(fields) == 2 and fields[0][:1].isalpha() and fields[1].isdigit()  # as "Run 2"
    return numeric[0] or (2 * common_count >= sum(next_numeric) and not is_title)


def detect_layout(
    text: TextFile, column_sets: Sequence[RequiredColumns] = (), min_numbers: int = 0
) -> Layout:
    """Return the layout of a table, a matrix or a spectrum.

    Parameters
    ----------
    column_sets
        A line that names the columns of one set is the header. If there is no header, the columns
        are named by their 1-based positions.
    min_numbers
        If positive, the rows consist mostly of numbers, and have at least this many. Their header
        must then name two required columns, unless they have labels.
    """
    lines = [line[:_MAX_LINE_LENGTH] for line in text.iterate_lines(stop=_MAX_SEARCH_LINES)]
    rows = {k: line for k, line in enumerate(lines) if _is_numeric_line(line)}
    first_row = _find_first_row(rows, min_numbers)
    layout = _find_header(lines, rows, first_row or 0, column_sets)
    if layout and min_numbers and first_row and layout.header[0]:
        marks = _mark_numbers(rows[first_row], _detect_separator(rows[first_row]))
        if marks[0] and (len(layout.required_indices) < 2 or len(layout.header) < sum(marks) == 3):
            layout = None  # a title, or only two names for a spectrum that has errors
    if layout:
        first_row = next((k for k in rows if k >= layout.start), None)
    elif first_row is None:
        raise InputError(f"{text.path} holds no table: no line names its columns, or has numbers.")
    else:
        separator = _detect_separator(lines[first_row])
        fields = {k: split_fields(rows[k], separator) for k in rows if k < first_row + _SAMPLE_ROWS}
        widths = [len(fields[k]) for k in fields if k >= first_row]
        width = mode(widths) if separator == WHITESPACE else max(widths)
        start = next(
            k for k in fields if k == first_row or _is_malformed(fields[k], fields[first_row])
        )
        layout = Layout(start, separator, [str(k + 1) for k in range(width)])
    pattern = _mark_numbers(rows.get(first_row or 0, ""), layout.separator)
    for index in filter(rows.__contains__, range(layout.start - 1)):
        marks = _mark_numbers(rows[index], layout.separator)
        common_count = sum(map(min, marks, pattern, strict=False))
        if len(marks) == len(pattern) and common_count >= max(2, sum(pattern) - 1):
            raise InputError(
                f"{text.path}, row {index + 1}: this looks like data, but the table starts below "
                f"row {layout.start}. Put the header first, or use the table's lines setting."
            )
    return layout
