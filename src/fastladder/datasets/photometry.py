"""Read light curves: magnitudes or fluxes, with a row per point or two columns per band."""

import re

import numpy as np
import pandas as pd

from fastladder.datasets.dates import DATE_SYNONYMS, read_mjd
from fastladder.errors import InputError, format_names
from fastladder.tables.column_log import ColumnLog
from fastladder.tables.column_units import get_unit_text
from fastladder.tables.columns import Columns, normalise_column_name
from fastladder.tables.frames import get_origin
from fastladder.tables.specification import TableFile, TableSchema
from fastladder.units import convert_values, parse_unit
from fastladder.validation import Floats, Mask

PHOTOMETRY_COLUMNS = ("name", "mjd", "band", "magnitude", "magnitude_error")

_PHOTOMETRY_SYNONYMS = {
    "name": ("event", "sn", "object"),
    "mjd": DATE_SYNONYMS,
    "band": ("filter", "filt", "flt", "passband"),
    "magnitude": ("mag",),
    "magnitude_error": ("e_magnitude", "e_mag", "mag_err", "magerr", "mag_error", "dmag", "error"),
    "upper_limit": ("upperlimit", "limit", "l_mag", "l_magnitude"),
    "flux": ("fluxcal", "ujy"),
    "flux_error": ("fluxerr", "flux_err", "e_flux", "dflux", "flux_unc", "fluxcalerr", "dujy"),
    "zero_point": ("zp", "zeropoint", "zpt"),
    "magnitude_system": ("magsys", "zpsys"),
}
_PHOTOMETRY_SCHEMA = TableSchema(
    "photometry", [PHOTOMETRY_COLUMNS, ("mjd",)], tuple(_PHOTOMETRY_SYNONYMS), _PHOTOMETRY_SYNONYMS
)
_BAND_PATTERN = re.compile(r"([A-Za-z][A-Za-z0-9']*?)_?(?:mag)?")
_ERROR_COLUMN_TEMPLATES = (
    "e_{}",
    "e{}",
    "d{}",
    "{}_err",
    "{}err",
    "{}_error",
    "err_{}",
    "sig_{}",
    "sigma_{}",
)
_MAGNITUDE_RANGE = (0, 35)
_MIN_SIGNAL_TO_NOISE = 3.0  # of a flux that is a detection
_AB_ZERO_POINT = 23.9  # of fluxes in microjanskys
_SNANA_ZERO_POINT = 27.5  # of the column FLUXCAL
_MIN_SENTINEL_MAGNITUDE = 90  # a table with a column per band marks gaps with 99


def _find_upper_limits(table: Columns, magnitude_column: str, flag_column: str) -> Mask:
    """Return the mask of the upper limits, marked by a flag or a sign before the magnitude."""
    limits = np.char.startswith(table.read_text(magnitude_column).astype(str), ">")
    limits |= np.char.startswith(table.read_text(magnitude_column).astype(str), "<")
    if flag_column in table:
        sign_mask = np.isin(table.read_text(flag_column), ("<", ">"))
        limits |= sign_mask
        limits[~sign_mask] |= table.select_rows(~sign_mask).read_flags(flag_column)
    if limits.any():
        table.add_note(f"upper limits left out: rows {format_names(table.table.index[limits])}")
    return limits


def _build_measurements(
    table: Columns, band: np.ndarray | str, magnitudes: Floats, errors: Floats, system: str = ""
) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "name": table.read_text("name"),
            "mjd": read_mjd(table, "mjd"),
            "band": band,
            "magnitude": magnitudes,
            "magnitude_error": errors,
            "magnitude_system": table.read_optional_text("magnitude_system", system),
        }
    )


def _read_magnitudes(table: Columns, band: np.ndarray | str, error_column: str) -> pd.DataFrame:
    magnitudes = table.read_in_range("magnitude", *_MAGNITUDE_RANGE)
    return _build_measurements(table, band, magnitudes, table.read_in_range(error_column, 0, 2))


def _get_microjansky_scale(frame: pd.DataFrame, heading: str) -> float | None:
    """Return the unit of the column ``heading`` in microjanskys, or None if it has no such unit."""
    is_atlas = normalise_column_name(heading) in ("ujy", "dujy")
    unit = parse_unit("uJy" if is_atlas else get_unit_text(get_origin(frame), heading)[0])
    scale = convert_values(1.0, unit, "uJy")
    return None if scale is None else float(scale)


def _read_fluxes(frame: pd.DataFrame, table: Columns) -> pd.DataFrame:
    """Return the detections as magnitudes, from a zero point or a unit of flux density."""
    if "magnitude" not in table:  # then a column "error" belongs to the flux
        table = table.apply_synonyms({"flux_error": ("magnitude_error",)})
    if not (present_mask := table.get_nonempty_mask("flux")).all():
        table.add_note(f"no flux in rows {format_names(table.table.index[~present_mask])}")
    table = table.select_rows(present_mask)
    table = table.select_rows(~_find_upper_limits(table, "flux", "upper_limit"))
    scale, error_scale = (
        _get_microjansky_scale(frame, table.get_heading(name)) for name in ("flux", "flux_error")
    )
    errors = table.read_numbers("flux_error", positive=True)
    errors = errors * error_scale / scale if scale and error_scale else errors
    signal_to_noise = table.read_numbers("flux") / errors
    detected_mask = signal_to_noise >= _MIN_SIGNAL_TO_NOISE
    if not detected_mask.all():
        rows = format_names(table.table.index[~detected_mask])
        table.add_note(f"fluxes below {_MIN_SIGNAL_TO_NOISE:g} sigma left out: rows {rows}")
    table = table.select_rows(detected_mask)
    zero_point: Floats | float
    if scale:
        zero_point = _AB_ZERO_POINT - 2.5 * np.log10(scale)
    elif "zero_point" in table:
        zero_point = table.read_numbers("zero_point")
    elif normalise_column_name(table.get_heading("flux")) == "fluxcal":
        zero_point = _SNANA_ZERO_POINT
    else:
        raise InputError(
            f"{table.source} has fluxes with neither a column zero_point nor a unit such as uJy. "
            "Give the magnitude of a flux of 1 in its settings, as fill = { zero_point = 23.9 }."
        )
    magnitudes = zero_point - 2.5 * np.log10(table.read_numbers("flux"))
    low, high = _MAGNITUDE_RANGE
    problem = f"gives a magnitude outside {low} to {high}; check the zero point"
    table.raise_if_any((magnitudes < low) | (magnitudes > high), "flux", problem)
    errors = 2.5 / np.log(10) / signal_to_noise[detected_mask]
    points = _build_measurements(
        table, table.read_text("band"), magnitudes, errors, "AB" if scale else ""
    )
    systems = format_names(sorted(set(points["magnitude_system"].str.upper()) - {""}))
    table.add_note(f"fluxes converted to magnitudes{f' ({systems})' if systems else ''}")
    return points


def _read_band_columns(frame: pd.DataFrame, table: Columns) -> list[pd.DataFrame]:
    """Return the measurements in each column that has a matching column of errors.

    Band names are case-sensitive: r is not R.
    """
    headings = [
        re.sub(r"\s*[(\[].*", "", str(heading)).replace(" ", "_") for heading in frame.columns
    ]
    parts = []
    for index, heading in enumerate(headings):
        match = _BAND_PATTERN.fullmatch(heading)
        error_headings = (
            [
                template.format(name)
                for name in match.group(0, 1)
                for template in _ERROR_COLUMN_TEMPLATES
            ]
            if match
            else []
        )
        error_indices = [k for k, other in enumerate(headings) if other in error_headings]
        if not (match and error_indices) or normalise_column_name(heading) in (
            "mjd",
            *_PHOTOMETRY_SYNONYMS["mjd"],
        ):
            continue
        indices = {"magnitude": index, "error": error_indices[0]}
        if f"l_{heading}" in headings:
            indices["limit"] = headings.index(f"l_{heading}")
        band = table.select_columns(indices)
        band = band.select_rows(
            band.get_nonempty_mask("magnitude")
            & ~(band.coerce_numbers("magnitude") >= _MIN_SENTINEL_MAGNITUDE)
        )
        band = band.select_rows(~_find_upper_limits(band, "magnitude", "limit"))
        parts.append(_read_magnitudes(band, match[1], "error"))
    if not parts:
        raise InputError(
            f"{table.source} needs the columns band, magnitude and magnitude_error, or two for "
            f"each band, such as Vmag and e_Vmag. It has: {format_names(frame.columns, 20)}."
        )
    return parts


def read_photometry(
    file: TableFile, names: np.ndarray, column_log: ColumnLog | None = None
) -> pd.DataFrame:
    """Return light curves without their upper limits, from a row per point or a column per band.

    If ``names`` has one supernova, the table needs no column ``name``.
    """
    frame = file.read(_PHOTOMETRY_SCHEMA, column_log)
    if len(names) == 1 and "name" not in Columns("photometry", frame).apply_synonyms(
        _PHOTOMETRY_SYNONYMS
    ):
        frame["name"] = names[0]
    table = Columns("photometry", frame).apply_synonyms(_PHOTOMETRY_SYNONYMS)
    table.raise_if_any(
        ~np.isin(table.read_text("name"), names), "name", "is not in the table of supernovae"
    )
    if "flux" in table and ("magnitude" not in table or table.is_user_selected("flux")):
        return _read_fluxes(frame, table)
    if "band" not in table:
        return pd.concat(_read_band_columns(frame, table), ignore_index=True)
    table = table.select_rows(~_find_upper_limits(table, "magnitude", "upper_limit"))
    return _read_magnitudes(table, table.read_text("band"), "magnitude_error")


def concatenate_photometry(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Return the ``PHOTOMETRY_COLUMNS`` of ``tables``, in which a band has one magnitude system."""
    points = pd.concat(tables, ignore_index=True)
    for band, systems in points.groupby("band")["magnitude_system"]:
        if len(names := set(systems.str.upper()) - {""}) > 1:
            raise InputError(
                f"The photometry in the band {band} mixes the magnitude systems "
                f"{format_names(sorted(names))}. Convert it to one system."
            )
    return points[list(PHOTOMETRY_COLUMNS)]
