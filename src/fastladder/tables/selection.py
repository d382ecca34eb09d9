"""Interpret the criterion of a ``keep`` or ``drop`` cut on one column: a range, or values."""

import math
import re
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from fastladder.errors import InputError, require_choice
from fastladder.galaxies import normalise_host_name
from fastladder.options.values import is_number, is_sequence, unwrap_scalar
from fastladder.tables.column_units import get_standard_unit
from fastladder.validation import Floats, Mask, decode_text

_IDENTIFIER_PATTERN = re.compile(
    r"(.*_)?(name|host|galaxy|field|survey|group|supernova|object|(c|sn|obj|source)?id)"
    r"|id_.*|idsurvey"
)
_BAND_PATTERN = re.compile(r"(.*_)?(band|passband|filter|filt|flt)")
_CONTINUOUS_COLUMNS = ("metallicity", "reddening", "mag", "jd", "time")  # with no standard unit


def _list_values(description: str, criterion: Any) -> list[Any]:
    values = criterion if is_sequence(criterion := unwrap_scalar(criterion)) else [criterion]
    values = [decode_text(unwrap_scalar(value)) for value in values]
    for value in values:
        if not (value is None or is_number(value) or isinstance(value, str | bool)):
            raise InputError(f"A cut on {description} takes numbers or strings; got {value!r}.")
    return values


def _has_name(pattern: re.Pattern[str], names: Sequence[str]) -> bool:
    return any(map(pattern.fullmatch, names))


def parse_range(
    description: str, names: Sequence[str], criterion: Any, numbers: Floats
) -> tuple[float, float] | None:
    """Return the inclusive range that ``criterion`` gives, or None if it lists values.

    Two numbers are a range, except that two integers are values in a column of identifiers.
    ``names`` are the normalised names of the column, and ``numbers`` its cells, with NaN for text.
    Raise ``InputError`` for a reversed range, or if the two readings are plausible and differ.
    """
    values = _list_values(description, criterion)
    if len(values) != 2 or not all(value is None or is_number(value) for value in values):
        return None
    low = -math.inf if values[0] is None else values[0]
    high = math.inf if values[1] is None else values[1]
    is_measurement = any(
        name in _CONTINUOUS_COLUMNS or get_standard_unit(name) is not None for name in names
    )
    numbers = numbers[np.isfinite(numbers)]
    are_integers = all(isinstance(value, Integral) for value in values) and not (numbers % 1).any()
    if are_integers and not is_measurement:
        if _has_name(_IDENTIFIER_PATTERN, names):
            return None
        are_codes = np.isin(values, numbers).all()
        if are_codes and low > high:
            return None
        if are_codes and ((numbers > low) & (numbers < high)).any():
            raise InputError(
                f"The cut {values} on {description} is ambiguous, since the column holds integers. "
                f'Write [{low}.0, {high}.0] for the range, or ["{low}", "{high}"] for two values.'
            )
    if not low <= high:
        raise InputError(
            f"A cut on {description} needs two numbers with low <= high; got {values}. For two "
            f'values, write ["{low}", "{high}"].'
        )
    return low, high


def _match_text(names: Sequence[str], value: str, cells: np.ndarray) -> Mask:
    """Match ``value`` exactly, or else in any spelling. Only a band has no other spelling."""
    exact_mask = cells == value
    if _has_name(_BAND_PATTERN, names) or (exact_mask.any() and "host" not in names):
        return exact_mask
    codes, distinct = pd.factorize(cells)
    return (np.array(list(map(normalise_host_name, distinct))) == normalise_host_name(value))[codes]


def match_values(
    description: str,
    names: Sequence[str],
    criterion: Any,
    cells: np.ndarray,
    numbers: Floats,
    empty_mask: Mask,
) -> Mask:
    """Return the mask of the rows that hold one of the values in ``criterion``.

    ``cells`` is the column as text. "", None and NaN match the rows in ``empty_mask``. Raise
    ``UnknownNameError`` for a string or an identifier that no row holds.
    """
    is_identifier = _has_name(_IDENTIFIER_PATTERN, names)
    match_mask = np.zeros(len(cells), dtype=bool)
    for value in _list_values(description, criterion):
        if value == "" or pd.isna(value):
            match_mask |= empty_mask
            continue
        value_mask = _match_text(names, str(value).strip(), cells)
        number = pd.to_numeric(value, errors="coerce")
        # A float cannot tell long identifiers apart, such as Gaia's, nor "007" from "7".
        if not (is_identifier and value_mask.any()) and abs(number) < 2**53:
            value_mask = value_mask | (numbers == number)
        if not value_mask.any() and (is_identifier or isinstance(value, str)):
            require_choice(f"{description}:", str(value), sorted(set(cells)))
        match_mask |= value_mask
    return match_mask
