"""Read the pixels of a spectrum from FITS images or tables, with their units and medium."""

import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
lazy from astropy.io import fits
lazy from astropy.wcs import WCS

from fastladder.errors import InputError
from fastladder.tables.frames import InputTable, with_origin
from fastladder.tables.matrices import read_fits_shape
from fastladder.tables.reader import read_astropy_table
from fastladder.units import normalise_unit_text
from fastladder.validation import Floats

# The FITS standard's spectral types that give a wavelength. All but AWAV are in vacuum.
_SPECTRAL_TYPE_PATTERN = re.compile(r"(WAVE|AWAV|FREQ|ENER|WAVN)(-\w{3})?")
_UNSUPPORTED_TYPE_PATTERN = re.compile(r"MULTISPE.*|(VRAD|VOPT|VELO|FELO|ZOPT|BETA)(-\w+)?")
_MEDIUM_KEYWORDS = ("VACUUM", "AIRORVAC", "AIR_VAC", "AIRVAC", "WAVETYPE")
_PYPEIT_KEYWORDS = ("PYP_SPEC", "PYPELINE")  # PypeIt writes vacuum wavelengths
_NAME_BY_EXTENSION = frozendict(PRIMARY="flux", SCI="flux", DATA="flux", STAT="variance")
_MAX_WAVELENGTH_METRES = 1e-3


def _find_stated_medium(headers: Sequence[Any]) -> str | None:
    """Return "air" or "vacuum" if a keyword of one of ``headers`` states the medium."""
    for header in headers:
        for keyword in _MEDIUM_KEYWORDS:
            value = str(header.get(keyword, "")).strip().lower()
            is_flag = keyword == "VACUUM"
            if value.startswith("vac") or (is_flag and value in ("true", "t", "yes", "1")):
                return "vacuum"
            if value == "air" or (is_flag and value in ("false", "f", "no", "0")):
                return "air"
    is_pypeit = any(keyword in header for header in headers for keyword in _PYPEIT_KEYWORDS)
    return "vacuum" if is_pypeit else None


def _build_axis_header(path: Path, header: Any, axis: int) -> Any:
    """Return the one-dimensional WCS header of the 1-based ``axis``, in the standard's spelling."""
    kind = str(header.get(f"CTYPE{axis}", "")).strip().upper()
    if _UNSUPPORTED_TYPE_PATTERN.fullmatch(kind):
        raise InputError(
            f"{path} has CTYPE{axis} = '{kind}', which is not supported. Resample it to a "
            "wavelength scale, or save it as a table."
        )
    templates = ["CRVAL{0}", "CRPIX{0}", "CDELT{0}", "CD{0}_{0}", "PC{0}_{0}"]
    templates += [f"{prefix}{{0}}_{k}" for prefix in ("PV", "PS") for k in range(7)]
    cards = {
        template.format(1): header[template.format(axis)]
        for template in templates
        if template.format(axis) in header
    }
    has_step = not cards.keys().isdisjoint(("CDELT1", "CD1_1", "PC1_1"))
    if not (kind.endswith("-TAB") or ("CRVAL1" in cards and has_step)):
        raise InputError(
            f"{path} has no wavelengths: it needs CRVAL{axis} and one of CDELT{axis}, "
            f"CD{axis}_{axis} and PC{axis}_{axis}, or an extension named WAVELENGTH."
        )
    iraf_unit = re.search(r"units=(\S+)", str(header.get(f"WAT{axis}_001", "")))
    unit = normalise_unit_text(str(header.get(f"CUNIT{axis}", iraf_unit[1] if iraf_unit else "")))
    if not unit and not kind.startswith(("FREQ", "ENER", "WAVN")):
        # The standard's default is the metre, but files without a unit are mostly in Angstrom.
        is_metres = 0 < float(cards.get("CRVAL1", 0)) < _MAX_WAVELENGTH_METRES
        unit = "m" if is_metres else "Angstrom"
    if _SPECTRAL_TYPE_PATTERN.fullmatch(kind) and header.get("DC-FLAG") != 1:
        cards["CTYPE1"] = kind
    elif kind.endswith("-LOG") and header.get("DC-FLAG") != 1:
        cards["CTYPE1"] = "AWAV-LOG"
    return fits.Header({"NAXIS": 1, "CUNIT1": unit, **cards})


def _compute_wavelengths(path: Path, hdus: Any, header: Any, axis: int) -> tuple[Floats, str]:
    """Return the world coordinate of each pixel along ``axis``, and its unit."""
    try:
        axis_header = _build_axis_header(path, header, axis)
        with warnings.catch_warnings(action="ignore"):  # about keywords that astropy repairs
            wcs = WCS(axis_header, hdus, fix="CTYPE1" in axis_header)
            (values,) = wcs.wcs_pix2world(np.arange(header[f"NAXIS{axis}"]), 0)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, MemoryError) as error:  # all are wcslib's
        raise InputError(f"{path} has an invalid wavelength scale: {error}") from None
    unit = str(wcs.wcs.cunit[0]) if "CTYPE1" in axis_header else axis_header["CUNIT1"]
    return 10**values if header.get("DC-FLAG") == 1 else values, unit


def _split_bands(hdu: Any, axis: int, is_only_image: bool) -> list[tuple[str, Floats]]:
    """Return the vectors of an image with their names: IRAF's BANDID, or the extension's name."""
    image = np.moveaxis(np.asarray(hdu.data, dtype=float), -axis, -1)
    bands = image.reshape(-1, image.shape[-1])
    if len(bands) == 1:
        name = _NAME_BY_EXTENSION.get(hdu.name or "PRIMARY", hdu.name)
        return [("flux" if is_only_image else name, bands[0])]
    labels = [str(hdu.header.get(f"BANDID{k + 1}", "")).split() for k in range(len(bands))]
    return [
        (labels[k][0] if all(labels) else f"band {k + 1}", band) for k, band in enumerate(bands)
    ]


def _read_images(
    path: Path, hdus: Any, images: Sequence[Any], identify_column: Callable[[str], str | None]
) -> tuple[InputTable, str | None]:
    """Return the first image, and those of its shape, as columns; and the medium of its WCS."""
    header, shape = images[0].header, images[0].shape
    is_vector = sum(length > 1 for length in shape) == 1
    axis = len(shape) - int(np.argmax(shape)) if is_vector else 1
    images = [hdu for hdu in images if hdu.shape == shape] if is_vector else images[:1]
    columns = []
    units: dict[str, str] = {}
    for hdu in images:
        for name, values in _split_bands(hdu, axis, len(images) == 1):
            columns.append(pd.Series(values, name=name))
            units.setdefault(name, str(hdu.header.get("BUNIT", "")))
    notes = []
    if not any(str(identify_column(name)).endswith("wavelength") for name in units):
        wavelength, units["wavelength"] = _compute_wavelengths(path, hdus, header, axis)
        columns.insert(0, pd.Series(wavelength, name="wavelength"))
        if f"CRPIX{axis}" not in header:
            notes.append(f"CRPIX{axis} is missing, so it is 0, as the FITS standard says")
    table = with_origin(pd.concat(columns, axis=1), units=units, notes=tuple(notes))
    kind = _SPECTRAL_TYPE_PATTERN.fullmatch(str(header.get(f"CTYPE{axis}", "")).strip().upper())
    return table, None if not kind else "air" if kind[1] == "AWAV" else "vacuum"


def tabulate_pixels(table: Any) -> InputTable:
    """Return an astropy table that has a row per pixel (SDSS), or one row of vectors (ESO)."""
    pixel_count = max(column.size for column in table.itercols())
    columns = {
        name: column
        for name, column in table.columns.items()
        if column.size == pixel_count and column.dtype.kind in "fiu"
    }
    values = {
        name: np.ma.filled(column.data.astype(float), np.nan).ravel()
        for name, column in columns.items()
    }
    units = {name: str(column.unit) for name, column in columns.items() if column.unit is not None}
    return with_origin(pd.DataFrame(values), units=units)


def _read_table(path: Path, hdus: Any, index: int) -> tuple[InputTable, str | None]:
    """Return a table extension, and the medium that the UCD of its wavelengths gives."""
    header = hdus[index].header
    table = tabulate_pixels(read_astropy_table(path, str(path), format="fits", hdu=index))
    # As written: astropy would read the "A" in a flux's unit as the ampere.
    units = {column.name: column.unit for column in hdus[index].columns if column.unit}
    descriptors = [str(value).lower() for value in header["TUCD*"].values()]
    wavelength_ucd = next((ucd for ucd in descriptors if ucd.startswith("em.wl")), None)
    medium = None
    if wavelength_ucd and "obs.atmos" in wavelength_ucd:
        medium = "air"
    elif wavelength_ucd and "PRODCATG" in hdus[0].header:  # ESO marks air, and not vacuum
        medium = "vacuum"
    return with_origin(table, units=units), medium


def read_fits_pixels(
    path: Path, identify_column: Callable[[str], str | None]
) -> tuple[InputTable, str | None]:
    """Return a table with a row per pixel, and "air" or "vacuum" if the file declares either.

    ``identify_column`` returns the standard name of a heading or extension, or None.
    """
    read_fits_shape(path)  # raises if the file exceeds the size limits
    with fits.open(path, memmap=False) as hdus:
        images = [hdu for hdu in hdus if hdu.is_image and hdu.shape]
        index = next((k for k, hdu in enumerate(hdus) if hasattr(hdu, "columns")), None)
        if images:
            first = next(
                (hdu for hdu in images if identify_column(hdu.name) in ("flux", None)), images[0]
            )
            images = [first, *(hdu for hdu in images if hdu is not first)]
            table, medium = _read_images(path, hdus, images, identify_column)
        elif index is not None:
            first = hdus[index]
            table, medium = _read_table(path, hdus, index)
        else:
            raise InputError(f"{path} holds neither an image nor a table.")
        return table, _find_stated_medium([first.header, hdus[0].header]) or medium
