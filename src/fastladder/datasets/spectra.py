"""Read spectra from text files, FITS images and FITS tables."""

import io
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fastladder.datasets.spectrum_fits import read_fits_pixels, tabulate_pixels
from fastladder.errors import InputError, format_names, require_choice
from fastladder.files import is_fits, open_decompressed
from fastladder.tables.column_log import ColumnLog
from fastladder.tables.columns import Columns, normalise_column_name
from fastladder.tables.frames import InputTable, with_origin
from fastladder.tables.numeric import read_numeric_table
from fastladder.tables.reader import ColumnMap, read_astropy_table, rename_columns
from fastladder.tables.text_files import read_text_file
from fastladder.type2.reduction.spectrum import Spectrum
from fastladder.units import (
    FLUX_UNIT,
    convert_fluxes,
    convert_wavelengths,
    is_flux_density,
    is_spectral_unit,
    parse_unit,
)
from fastladder.validation import Floats

MEDIA = ("air", "vacuum")

# By standard name, a pattern of the headings that files use. The first match takes the column.
_COLUMN_PATTERNS = {
    "log_wavelength": r"log(10)?_?(lam|wav).*",
    "wavelength": r"(obs_|rest_|air_|vac_|vacuum_)?(w|wl|a?wav.*|lam.*|ang.*|freq.*|spectral_axis)",
    "inverse_variance": r".*(ivar|inv.*var).*",
    "variance": r"(.*_|flux)?var(iance)?(_.*)?",
    "error": r"(?!wav|lam|sky|signal).*(err|sig|unc|std|noise).*|[de]_?f(l.*)?",
    "flux": r"f|fl|f_?lam.*|flux.*|spec(trum)?|counts|intensity|signal",
}
# The power that converts each quantity to an error.
_ERROR_EXPONENTS = frozendict(error=1.0, variance=0.5, inverse_variance=-0.5)
_MIN_AIR_WAVELENGTH = 2000.0  # Angstrom; shorter ones are always quoted in vacuum


def _is_spectrum_column(name: str) -> bool:
    return bool(re.fullmatch("|".join(_COLUMN_PATTERNS.values()), normalise_column_name(name)))


def _convert_vacuum_to_air(vacuum: Floats) -> Floats:
    """Return wavelengths in standard air, in Angstrom (Morton 2000, ApJS 130, 403)."""
    wavenumber_squared = (1e4 / vacuum.clip(_MIN_AIR_WAVELENGTH)) ** 2
    dispersion = 0.02406147 / (130 - wavenumber_squared) + 0.00015998 / (38.9 - wavenumber_squared)
    return vacuum / (1 + 8.34254e-5 + dispersion)


def _identify_column(heading: str) -> str | None:
    """Return the standard name of the column ``heading``, or None if it is not recognised."""
    key = normalise_column_name(heading)
    return next(
        (name for name, pattern in _COLUMN_PATTERNS.items() if re.fullmatch(pattern, key)), None
    )


def _read_spectrum_table(path: Path) -> tuple[InputTable, str | None]:
    """Return the pixels, and "air" or "vacuum" if the file's header declares either."""
    medium = None
    table: pd.DataFrame
    if is_fits(path):
        table, medium = read_fits_pixels(path, _identify_column)
    else:
        with open_decompressed(path) as file:
            prefix = file.read(20_000)
        if prefix.startswith(b"# %ECSV"):
            text = read_text_file(path).content
            table = tabulate_pixels(read_astropy_table(path, text, format="ascii.ecsv"))
        elif b"<VOTABLE" in prefix:
            content = io.BytesIO(read_text_file(path).content.encode())
            table = tabulate_pixels(read_astropy_table(path, content, format="votable"))
        else:
            table = read_numeric_table(path, _is_spectrum_column)
    return with_origin(table, path=str(path)), medium


def _resolve_columns(table: pd.DataFrame, user_columns: ColumnMap) -> dict[str, str | int]:
    """Return ``user_columns``, and the other columns that headings or positions imply."""
    keys = list(map(normalise_column_name, table.columns))
    detected: dict[str, str | int] = {}
    for position, key in enumerate(keys, 1):
        name = _identify_column(key)
        if name and (name not in detected or key == name):
            detected[name] = position
    if not detected and len(keys) <= 3:
        detected = {"wavelength": 1, "flux": 2}
    for alternatives in (("wavelength", "log_wavelength"), tuple(_ERROR_EXPONENTS)):
        selected_name = next(
            (name for names in (user_columns, detected) for name in alternatives if name in names),
            None,
        )
        detected = {
            name: position
            for name, position in detected.items()
            if name == selected_name or name not in alternatives
        }
    return detected | dict(user_columns)


def _infer_error_kind(flux: Floats, values: Floats) -> str:
    """Return whether an unnamed third column is the error, variance or inverse variance.

    It is the error, unless the flux's own scatter rules that out.
    """
    steps = np.abs(np.diff(flux, 2))
    noise = np.median(steps) / (0.6745 * math.sqrt(6)) if len(steps) >= 20 else 0.0
    median = np.median(values) if noise > 0 else 0.0
    if median <= 0:
        return "error"
    log_discrepancies = {
        name: abs(power * math.log10(median) - math.log10(noise))
        for name, power in _ERROR_EXPONENTS.items()
    }
    best = min(log_discrepancies, key=log_discrepancies.__getitem__)
    return best if log_discrepancies["error"] > max(1.3, 4 * log_discrepancies[best]) else "error"


def _read_error_file(path: Path, wavelength: Floats) -> Floats | None:
    error_path = path.with_stem(f"{path.stem}_error")
    if not error_path.is_file():
        return None
    errors = _read_spectrum_table(error_path)[0].to_numpy()
    if errors.shape != (len(wavelength), 2) or not np.allclose(errors[:, 0], wavelength):
        raise InputError(f"{error_path} needs the wavelengths of {path}, and one column of errors.")
    return errors[:, 1]


def _get_unit(pixels: Columns, name: str, is_valid: Callable[[Any], bool]) -> str:
    """Return the unit of the column ``name``. Text in brackets counts only if ``is_valid``."""
    unit_text, is_certain = pixels.get_unit_text(name)
    return unit_text if is_certain or (unit_text and is_valid(parse_unit(unit_text))) else ""


def _infer_medium(heading: str) -> str | None:
    """Return the medium that the heading of the wavelengths names. SDSS's loglam is in vacuum."""
    words = re.findall(r"[a-z]+", heading.lower())
    if "loglam" in words or any(re.fullmatch(r"(wave|lam)?vac(uum)?", word) for word in words):
        return "vacuum"
    return "air" if {"air", "awav", "waveair"} & set(words) else None


def _read_wavelengths(pixels: Columns, name: str, validate_order: bool) -> Floats:
    """Return wavelengths in Angstrom. Use ``validate_order`` if the header might be prose."""
    description = f"{pixels.source}, column '{pixels.get_heading(name)}',"
    unit_text = _get_unit(pixels, name, is_spectral_unit)
    values = pixels.coerce_numbers(name)
    if name == "log_wavelength":
        unit_text = re.sub(r"^(?:dex|log(?:10)?)\(?(.*?)\)?$", r"\1", unit_text)
        return convert_wavelengths(description, 10**values, unit_text)
    wavelength = convert_wavelengths(description, values, unit_text)
    steps = np.diff(wavelength)
    if validate_order and max((steps > 0).sum(), (steps < 0).sum()) < 0.75 * len(steps):
        raise InputError(
            f"{pixels.source}: '{pixels.get_heading('wavelength')}' is not in order, as "
            "wavelengths are. Identify the columns in its columns setting, such as "
            "wavelength = 1, flux = 2."
        )
    return wavelength


def _read_fluxes(
    pixels: Columns, wavelength: Floats, error_kind: str | None, errors: Floats | None
) -> list[Floats]:
    """Return the flux per Angstrom, and its error from the column ``error_kind`` or ``errors``."""
    flux_unit = _get_unit(pixels, "flux", is_flux_density)
    error_unit = ""
    if error_kind:
        values = pixels.coerce_numbers(error_kind)
        if error_kind == "inverse_variance":
            values = np.where(values == 0, np.nan, values)
        exponent = _ERROR_EXPONENTS[error_kind]
        errors = np.sign(values) * np.abs(values) ** exponent
        if error_kind == "error":
            error_unit = _get_unit(pixels, error_kind, is_flux_density)
        else:
            heading = pixels.get_heading(error_kind)
            pixels.add_note(f"column {heading} is the {error_kind.replace('_', ' ')}")
            unit_text, _ = pixels.get_unit_text(error_kind)
            # Any other unit is ignored, since files often repeat the flux's own there.
            unit = parse_unit(unit_text) if unit_text else None
            if unit is not None and not is_flux_density(unit) and is_flux_density(unit**exponent):
                error_unit = str(unit**exponent)
    description = f"{pixels.source}, column '{pixels.get_heading('flux')}',"
    flux = pixels.coerce_numbers("flux")
    converted = convert_fluxes(description, wavelength, flux, errors, flux_unit, error_unit)
    if not np.array_equal(converted[0], flux, equal_nan=True):
        pixels.add_note(f"flux converted from {flux_unit or error_unit} to {FLUX_UNIT}")
    elif flux_unit and not is_flux_density(parse_unit(flux_unit)):
        pixels.add_note(f"flux in '{flux_unit}' taken to be per unit wavelength")
    return [values for values in converted if values is not None]


def read_spectrum(
    path: str | os.PathLike[str],
    columns: ColumnMap | None = None,
    *,
    medium: str | None = None,
    column_log: ColumnLog | None = None,
) -> Spectrum:
    """Read a spectrum from text or FITS. A pixel with NaN in any column is omitted.

    Parameters
    ----------
    path
        A file with wavelengths, fluxes and optionally errors. Columns are identified by their
        names, or else by their positions. Declared units are converted to Angstrom and to flux per
        Angstrom. As in Sccala, the errors of ``x.dat`` may be in ``x_error.dat``.
    columns
        The heading or 1-based position of any of ``wavelength``, ``log_wavelength``, ``flux``,
        ``error``, ``variance`` and ``inverse_variance``. ``{"error": ""}`` reads no errors.
    medium
        Whether the file's wavelengths are in "air" or "vacuum". Default: what the file declares,
        or else air. The result is always in air.
    column_log
        Records which columns are read, for a run record.
    """
    path = Path(path)
    for name in columns or {}:
        require_choice("column of a spectrum", name, _COLUMN_PATTERNS)
    if medium is not None:
        require_choice("medium", medium, MEDIA)
    table, header_medium = _read_spectrum_table(path)
    names = _resolve_columns(table, columns or {})
    if "flux" not in names or not names.keys() & {"wavelength", "log_wavelength"}:
        raise InputError(
            f"{path} has the columns {format_names(table.columns, 20)}. Say which are which in its "
            "columns setting, such as wavelength = 1, flux = 2 and error = 4."
        )
    if list(table.columns) == ["1", "2", "3"] and not columns:
        complete_rows = table.dropna().to_numpy()
        names[_infer_error_kind(complete_rows[:, 1], complete_rows[:, 2])] = 3
    pixels = Columns(
        "spectrum", rename_columns(table, names), column_log=column_log, units={"error": None}
    )
    wavelength_name = "log_wavelength" if names.get("log_wavelength") else "wavelength"
    wavelength = _read_wavelengths(
        pixels, wavelength_name, validate_order=names.get("wavelength", 1) != 1 and not columns
    )
    error_kind = next((name for name in _ERROR_EXPONENTS if names.get(name)), None)
    errors = None
    if not error_kind and "error" not in names:
        errors = _read_error_file(path, pixels.coerce_numbers(wavelength_name))
    fluxes = _read_fluxes(pixels, wavelength, error_kind, errors)
    declared_medium = _infer_medium(pixels.get_heading(wavelength_name)) or header_medium
    if medium and declared_medium not in (None, medium):
        pixels.add_note(f"medium = {medium} overrides the file, which declares {declared_medium}")
    if (medium or declared_medium) == "vacuum":
        pixels.add_note("wavelengths converted from vacuum to air")
        wavelength = _convert_vacuum_to_air(wavelength)
    values = [wavelength, *fluxes]
    masked = np.isnan(values).any(axis=0)
    try:
        return Spectrum(*(column[~masked] for column in values))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
