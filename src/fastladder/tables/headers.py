"""Split a header line into names, and recognise units."""

import re
from collections.abc import Sequence

from fastladder.tables.delimited import WHITESPACE, Separator, split_fields
from fastladder.tables.numbers import has_leading_number

UNIT_PATTERN = re.compile(
    r"d|days?|hours?|hr|yr|mjd|mag|deg|dex|km ?/ ?s|km s.*|m/s|[kmg]?pc|mas|arcsec|pix"
    r"|angstroms?|aa|å|[nuµ]m|microns?|[mnuµ]?jy|ergs?[/ .].*",
    re.IGNORECASE,
)
BRACKETED_PATTERN = re.compile(r"\([^()]*\)|\[[^][]*\]")
_COMMENT_MARK_PATTERN = re.compile(
    r"^\s*(?:[#\s]*#|[%!]+(?=\s)|//)(?:\s*columns?:)?", re.IGNORECASE
)
_SUFFIX_PATTERN = re.compile(rf"(?<=\S)\s*({BRACKETED_PATTERN.pattern})|\s#(?!\S)")


def is_units_row(fields: Sequence[str]) -> bool:
    """Return whether a line under a header continues it: it has no number, and some unit."""
    has_unit = any(UNIT_PATTERN.fullmatch(f) or BRACKETED_PATTERN.fullmatch(f) for f in fields)
    is_blank = list(fields[:2]) == ["", ""] or not "".join(fields).strip("-")
    return (has_unit or is_blank) and not any(map(has_leading_number, fields))


def blank_comment_mark(line: str) -> str:
    """Return ``line`` with spaces for its comment mark, so that the names keep their offsets."""
    return _COMMENT_MARK_PATTERN.sub(lambda match: " " * len(match[0]), line)


def _join_suffix(match: re.Match[str]) -> str:
    is_name = match[1] and " " not in match[1] and not UNIT_PATTERN.fullmatch(match[1][1:-1])
    return match[0] if is_name else re.sub(r"\s+", "\0", match[0])  # "[O/H]" is a name


def split_header(line: str, separator: Separator) -> list[str]:
    """Return a header's names. With whitespace, a bracketed unit joins the name before it."""
    line = blank_comment_mark(line)
    line = _SUFFIX_PATTERN.sub(_join_suffix, line) if separator == WHITESPACE else line
    return [name.replace("\0", " ") for name in split_fields(line, separator)]
