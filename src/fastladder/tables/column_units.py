"""The unit of each standard column, and the conversion of a column that declares another."""

import re
from typing import Any

import pandas as pd

from fastladder.tables.frames import TableOrigin
from fastladder.units import convert_values, normalise_unit_text, parse_unit

_DATE_COLUMNS = ("mjd", "explosion", "last_non_detection", "first_detection")
_COLUMNS_BY_UNIT = {
    "mag": (
        *("magnitude", "standardised_magnitude", "absolute_magnitude", "modulus", "host_modulus"),
        *("colour", "color", "error", "shared_error", "common_error", "grey_error", "depth"),
        "roll_off",
    ),
    "mag2": ("magnitude_colour_covariance",),
    "d": ("period", "log_period", "phase", "window_start", "window_end", *_DATE_COLUMNS),
    "km/s": ("velocity", "peculiar_velocity", "host_velocity"),
    "Mpc": ("distance", "d_dt", "d_lens"),
    "deg": ("ra", "dec", "host_ra", "host_dec"),
    "mas": ("parallax",),
    "": ("redshift", "heliocentric_redshift", "host_redshift", "z_lens", "z_source", "ae"),
}
_UNIT_BY_COLUMN = {name: unit for unit, names in _COLUMNS_BY_UNIT.items() for name in names}
_ERROR_SUFFIX_PATTERN = re.compile(r"_(error|error_floor|sys|plus|minus)$")
# A unit starts with a letter or a power of ten. "(2)", "(2019)" and "(a)" are notes.
_HEADING_UNIT_PATTERN = re.compile(
    r"(?<=\S)\s*[(\[](?!a[)\]])((?:(?:1[eE]-?\d+|10(?:\^|\*\*)\S+)[ *]*)?[^\W\d].*)[)\]]\s*$"
)
_MJD_EPOCH = pd.Timestamp("1858-11-17", tz="UTC")


def get_standard_unit(name: str) -> str | None:
    """Return the unit in which the column ``name`` is read, or None if it has no fixed unit."""
    return _UNIT_BY_COLUMN.get(name, _UNIT_BY_COLUMN.get(_ERROR_SUFFIX_PATTERN.sub("", name)))


def get_unit_text(origin: TableOrigin, heading: str) -> tuple[str, bool]:
    """Return the unit of the column ``heading``, or "", and whether it is certainly a unit.

    Text in brackets after the name may be something else, such as a band.
    """
    if heading in origin.units:
        return origin.units[heading], True
    match = _HEADING_UNIT_PATTERN.search(heading) if heading.endswith((")", "]")) else None
    return match[1] if match else "", False


def convert_dates(column: pd.Series, name: str) -> pd.Series:
    """Return timestamps as MJDs if ``name`` is a date, and any other column unchanged."""
    if column.dtype.kind != "M" or name not in _DATE_COLUMNS:
        return column
    return (pd.to_datetime(column, utc=True) - _MJD_EPOCH) / pd.Timedelta(days=1)


def convert_column(
    column: pd.Series, name: str, heading: str, unit_text: str, target_unit: Any
) -> pd.Series | None:
    """Return ``column`` in ``target_unit``, or None if ``unit_text`` has no conversion to it.

    ``column`` itself is returned if no value changes. Cells that are not numbers are kept.
    """
    if normalise_unit_text(unit_text) in ("", target_unit):
        return column
    unit = parse_unit(unit_text)
    is_logarithm = name == "log_period" or (name == "period" and "log" in heading.lower())
    if is_logarithm and unit is not None:
        if unit == "dex":
            return column
        unit = parse_unit(f"dex({getattr(unit, 'physical_unit', unit)})")
        target_unit = parse_unit(f"dex({target_unit})")
    converted_one = convert_values(1.0, unit, target_unit)
    if converted_one is None or (target_unit == "mag" and converted_one < 0):  # from dex
        return None
    if converted_one == 1:
        return column
    numbers = pd.to_numeric(column, errors="coerce").astype(float)
    converted = pd.Series(convert_values(numbers, unit, target_unit), column.index)
    is_text = numbers.isna() & column.notna()
    return converted.astype(object).mask(is_text, column) if is_text.any() else converted
