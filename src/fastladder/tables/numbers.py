"""Recognise numbers in the notations of journals, spreadsheets and Fortran."""

import re
import unicodedata
from itertools import filterfalse

_MINUS_TRANSLATION = str.maketrans(dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{HYPHEN}", "-"))
_SUPERSCRIPT_PATTERN = re.compile("[⁺⁻]?[⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_FLOAT_CHARACTERS = b"0123456789eE.+-"
_NON_NUMERIC_PATTERN = re.compile(r"[a-cf-wyzA-CF-Z_]")  # letters that occur in no number
_EXPONENT_PATTERN = re.compile(
    r"(?<=[\d.])(?:[dD]|\s*[x*\N{MULTIPLICATION SIGN}]\s*10\^)(?=[+-]?\d+$)"
)
_DIGIT_GROUPING_PATTERN = re.compile(
    r"[+-]?[1-9]\d{0,2}(?:([,.' ])\d{3})(?:\1\d{3})*(?!\1)([.,]\d+)?"
)
_DECIMAL_COMMA_PATTERN = re.compile(r"[+-]?\d*,\d+(?:[eE][+-]?\d+)?")
_LEADING_NUMBER_PATTERN = re.compile(r"[+-]?\d*[.,]?\d+\s*(?:[±(^*]|\+/?-|\+or-)")
_DECIMAL_POINT_PATTERN = re.compile(r"[+-]?\d*\.\d+(?:[eE][+-]?\d+)?")


def _is_float_literal(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def _normalise_typography(cell: str) -> str:
    cell = _SUPERSCRIPT_PATTERN.sub(r"^\g<0>", cell)
    cell = unicodedata.normalize("NFKC", cell).translate(_MINUS_TRANSLATION)
    cell = re.sub(r"^([+-]) ", r"\1", re.sub("[${}]", "", cell).strip())
    return _EXPONENT_PATTERN.sub("e", cell)


def _detect_decimal_comma(cells: list[str], separator: object) -> bool | None:
    """Return whether the comma in "1,234" is a decimal mark in ``cells``; None if ambiguous."""
    if any(
        _DECIMAL_COMMA_PATTERN.fullmatch(cell) and not _DIGIT_GROUPING_PATTERN.fullmatch(cell)
        for cell in cells
    ):
        return True
    if any(map(_DECIMAL_POINT_PATTERN.fullmatch, cells)):
        return False
    return None if separator == "," else True


def _normalise_number(cell: str, comma_is_decimal: bool | None) -> str:
    if _DECIMAL_COMMA_PATTERN.fullmatch(cell) and comma_is_decimal is not False:
        return cell.replace(",", ".") if comma_is_decimal else cell
    if not _is_float_literal(cell) and (grouped := _DIGIT_GROUPING_PATTERN.fullmatch(cell)):
        return cell.replace(grouped[1], "").replace(",", ".")
    return cell


def normalise_numbers(cells: list[str], separator: object) -> list[str]:
    """Return a column's ``cells`` with numbers as Python float literals, and the rest unchanged.

    Typographic signs, Fortran exponents, decimal commas and digit grouping are recognised.
    """
    joined = "".join(cells)
    if not joined.encode().translate(None, _FLOAT_CHARACTERS):
        return cells
    distinct = list(set(filterfalse(_NON_NUMERIC_PATTERN.search, cells)))
    if not distinct:
        return cells
    typeset_cells = list(map(_normalise_typography, distinct))
    comma_is_decimal = _detect_decimal_comma(typeset_cells, separator) if "," in joined else None
    normalised = (_normalise_number(cell, comma_is_decimal) for cell in typeset_cells)
    replacements = {
        old: new for old, new in zip(distinct, normalised, strict=True) if _is_float_literal(new)
    }
    return [replacements.get(cell, cell) for cell in cells]


def has_leading_number(cell: str) -> bool:
    """Return whether ``cell`` is a number or starts with one, as "1.2 ± 0.1" does."""
    return bool(_LEADING_NUMBER_PATTERN.match(cell)) or is_number(cell)


def is_number(cell: str) -> bool:
    """Return whether ``cell`` is a number in any notation that ``normalise_numbers`` accepts."""
    return _is_float_literal(cell) or (
        not _NON_NUMERIC_PATTERN.search(cell)
        and _is_float_literal(_normalise_number(_normalise_typography(cell), True))
    )
