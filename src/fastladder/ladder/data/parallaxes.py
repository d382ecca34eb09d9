"""The rows that rest on Milky Way parallaxes: single stars, and summaries of a fit to many."""

import numpy as np
import pandas as pd

from fastladder.distances import LOG_H0_PER_MAGNITUDE as LOG_DISTANCE_PER_MAGNITUDE
from fastladder.errors import InputError
from fastladder.galaxies import MILKY_WAY
from fastladder.ladder.data.schema import Kind, get_kind_mask
from fastladder.tables.columns import Columns
from fastladder.validation import Floats, Mask

PARALLAX_SYNONYMS = {
    "parallax": ("plx",),
    "parallax_error": ("e_plx", "plx_error", "plx_err", "parallax_err", "e_parallax"),
}
# By column of a table whose magnitudes and errors include the parallax: that of a ladder's rows.
APPLIED_PARALLAX_COLUMNS = {
    "applied_parallax": "parallax",
    "applied_parallax_error": "parallax_error",
}

# The column of a ladder's rows with the data that summarise ``Ladder.parallaxes`` as loaded.
SUMMARY_COLUMN = "parallax_summary"

_MAX_FRACTIONAL_ERROR = 0.2  # beyond it, a parallax gives no normal distance modulus
_MAX_PARALLAX = 1000.0  # mas
_ABSOLUTE_MAGNITUDE_RANGE = (-12.0, 1.0)
_APPARENT_MAGNITUDE_RANGE = (0.0, 20.0)  # of the median Cepheid in the Milky Way


def _read_parallaxes(
    table: Columns, star_mask: Mask, name: str, error_name: str
) -> tuple[Floats, Floats]:
    """Return the parallaxes and their errors in mas, with NaN outside ``star_mask``."""
    stars = table.select_rows(star_mask)
    parallax, error = np.full((2, len(table)), np.nan)
    parallax[star_mask] = stars.read_in_range(name, -_MAX_PARALLAX, _MAX_PARALLAX)
    error[star_mask] = stars.read_numbers(error_name, positive=True)
    problem = (
        f"is less than {1 / _MAX_FRACTIONAL_ERROR:g} times its error, so it gives no distance "
        "modulus. Cut such stars with the table's keep or drop setting"
    )
    table.raise_if_any(error > _MAX_FRACTIONAL_ERROR * parallax, name, problem)
    return parallax, error


def apply_parallaxes(table: Columns, magnitude: Floats, error: Floats) -> dict[str, Floats]:
    """Return the columns that change if the table has apparent magnitudes with parallaxes.

    ``magnitude`` becomes m + 5 log10(parallax / mas) - 10, and ``error`` gains the parallax's in
    quadrature. Parallaxes of other hosts than the Milky Way, or beside absolute magnitudes, are
    not used.
    """
    if "applied_parallax" in table:
        star_mask = table.get_nonempty_mask("applied_parallax")
        values = _read_parallaxes(table, star_mask, *APPLIED_PARALLAX_COLUMNS)
        return dict(zip(APPLIED_PARALLAX_COLUMNS, values, strict=True))
    if "parallax" not in table or "host" not in table:
        return {}
    star_mask = (table.read_hosts() == MILKY_WAY) & table.get_nonempty_mask("parallax")
    if not star_mask.any() or np.median(magnitude[star_mask]) <= _APPARENT_MAGNITUDE_RANGE[0]:
        return {}
    parallax, parallax_error = _read_parallaxes(table, star_mask, "parallax", "parallax_error")
    absolute = magnitude + 5 * np.log10(parallax) - 10
    low, high = _ABSOLUTE_MAGNITUDE_RANGE
    is_apparent = np.median(magnitude[star_mask]) < _APPARENT_MAGNITUDE_RANGE[1]
    if is_apparent and not low < (median := np.median(absolute[star_mask])) < high:
        raise InputError(
            f"{table.source}: the column '{table.get_heading('parallax')}' gives a median absolute "
            f"magnitude of {median:.1f}, outside {low:g} to {high:g}. Give parallaxes in mas."
        )
    table.add_note("absolute magnitudes from parallaxes in mas")
    modulus_error = parallax_error / parallax / LOG_DISTANCE_PER_MAGNITUDE
    return {
        "magnitude": np.where(star_mask, absolute, magnitude),
        "error": np.where(star_mask, np.hypot(error, modulus_error), error),
        "applied_parallax": parallax,
        "applied_parallax_error": parallax_error,
    }


def get_parallax_star_mask(rows: pd.DataFrame) -> Mask:
    """Return the mask of the Cepheids whose absolute magnitudes come from their own parallaxes."""
    if "parallax" not in rows or "parallax_error" not in rows:
        return np.zeros(len(rows), dtype=bool)
    has_parallax = pd.to_numeric(rows["parallax"], errors="coerce") > 0
    has_error = pd.to_numeric(rows["parallax_error"], errors="coerce") > 0
    is_selected = has_parallax & has_error & (rows["host"] == MILKY_WAY)
    return get_kind_mask(rows, Kind.CEPHEID) & is_selected.to_numpy()


def get_summary_mask(rows: pd.DataFrame) -> Mask:
    """Return the mask of the Milky Way's rows that are not single objects."""
    is_single_object = get_kind_mask(rows, Kind.CEPHEID, Kind.SUPERNOVA, Kind.CANDLE)
    return (rows["host"] == MILKY_WAY).to_numpy() & ~is_single_object


def record_summary_data(rows: pd.DataFrame, y: Floats) -> pd.DataFrame:
    """Return ``rows`` with ``SUMMARY_COLUMN``, from which a refit finds later changes to ``y``."""
    if SUMMARY_COLUMN in rows:
        return rows.assign(**{SUMMARY_COLUMN: pd.to_numeric(rows[SUMMARY_COLUMN], errors="coerce")})
    return rows.assign(**{SUMMARY_COLUMN: np.where(get_summary_mask(rows), y, np.nan)})


def validate_milky_way_stars(
    table: Columns, stars: pd.DataFrame, magnitude: Floats, has_modulus: bool
) -> None:
    """Raise unless each Milky Way star has exactly one distance: its own, or the host's modulus."""
    parallax_mask = get_parallax_star_mask(stars)
    if has_modulus:
        problem = "has parallaxes, and also a modulus among the anchors. Remove that anchor"
        table.raise_if_any(parallax_mask, "host", problem)
        return
    star_mask = (stars["host"] == MILKY_WAY).to_numpy() & ~parallax_mask
    low, high = _APPARENT_MAGNITUDE_RANGE
    problem = (
        "is the Milky Way, whose stars need absolute magnitudes, and these are apparent. Add the "
        "columns parallax and parallax_error in mas, or cut them with the table's drop setting"
    )
    table.raise_if_any(star_mask & (magnitude > low) & (magnitude < high), "host", problem)
