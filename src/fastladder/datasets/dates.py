"""Read a column of dates as modified Julian dates."""

import re

import numpy as np
import pandas as pd

from fastladder.tables.column_units import convert_dates
from fastladder.tables.columns import Columns
from fastladder.validation import Floats

DATE_SYNONYMS = ("time", "jd", "hjd", "date", "obs_date", "obsdate", "date_obs", "ut_date", "utc")

_MJD_RANGE = (10_000, 100_000)
_JULIAN_DATE_OF_MJD_0 = 2_400_000.5
_MAX_SERIAL_DATE = 50_000  # 2036 in a spreadsheet, and 1995 as an MJD
_MONTH = r"[A-Za-z]{3,9}\.?"
_DATE_PATTERN = re.compile(
    rf"(?P<date>\d{{4}}[-/. ](?:\d\d?|{_MONTH})[-/. ]\d\d?|\d\d?[-. ]+{_MONTH}[- ,]+\d{{4}}"
    rf"|{_MONTH} \d\d?,? \d{{4}}|(?:19|20)\d{{6}}|(?P<numeric>\d\d?[-/.]\d\d?[-/.]\d{{4}}))"
    r"(?:(?P<fraction>\.\d+)|(?P<time>[T ]\s*\d\d?:\d\d.*?))?(?:\s*UTC?)?"
)


def _parse_calendar_dates(cells: list[str], is_day_first: bool) -> Floats:
    """Return MJDs, with NaN for a cell that is no date. ``is_day_first`` applies to 01/02/2024."""
    texts = []
    fractions = []
    for match in map(_DATE_PATTERN.fullmatch, cells):
        date = match["date"] if match else ""
        if match and match["numeric"]:
            first, second, year = re.split("[-/.]", date)
            date = f"{year}-{second}-{first}" if is_day_first else f"{year}-{first}-{second}"
        texts.append(date + ((match and match["time"]) or ""))
        fractions.append(float((match and match["fraction"]) or 0))
    times = pd.to_datetime(pd.Series(texts), format="mixed", utc=True, errors="coerce")
    return np.asarray(convert_dates(times, "mjd").to_numpy(float) + fractions)


def read_mjd(table: Columns, name: str) -> Floats:
    """Return the column ``name`` as MJDs, from MJDs, Julian dates or calendar dates in UTC."""
    cells = [" ".join(cell.split()) for cell in table.read_text(name)]
    if "date" in table and all(re.match(r"\d\d?:\d\d", cell) for cell in cells):  # times of day
        cells = list(map(" ".join, zip(table.read_text("date"), cells, strict=True)))
    if any(map(_DATE_PATTERN.fullmatch, cells)):
        days, other_days = (_parse_calendar_dates(cells, order) for order in (True, False))
        if np.isnan(other_days).sum() < np.isnan(days).sum():
            days = other_days
        elif not np.isnan(other_days).any():
            problem = "may have the day or the month first; write it as YYYY-MM-DD"
            table.raise_if_any(days != other_days, name, problem)
        days = np.where(np.isnan(days), table.coerce_numbers(name), days)
        table.raise_if_any(np.isnan(days), name, "is not a date, such as 2020-06-20 12:00")
    else:
        days = table.read_numbers(name)
        if (
            name == "mjd"
            and "date" in table.get_heading(name).lower()
            and not table.is_user_selected(name)
        ):
            problem = (
                "may be a spreadsheet's serial date; write it as YYYY-MM-DD, or name the column mjd"
            )
            table.raise_if_any(days < _MAX_SERIAL_DATE, name, problem)
    days = np.where(days > _JULIAN_DATE_OF_MJD_0, days - _JULIAN_DATE_OF_MJD_0, days)
    first, last = _MJD_RANGE
    problem = (
        f"is outside {first} to {last}; if the days count from another date, give the add setting"
    )
    table.raise_if_any((days < first) | (days > last), name, problem)
    return days
