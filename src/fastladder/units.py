"""Parse the units that files and astropy objects declare, and convert values between them."""

import re
import warnings
from functools import lru_cache
from typing import Any

import numpy as np
lazy from astropy import units

from fastladder.errors import InputError

FLUX_UNIT = "erg / (s cm2 Angstrom)"
H0_UNIT = "km / (s Mpc)"

# Without a named unit, a Quantity is converted to one of these, or must be in one of the next.
_CONVERTIBLE_UNITS = ("", "mag", "mag2", "mag-2", "km/s", "km2/s2", H0_UNIT)
_NATIVE_UNITS = ("d", "Mpc", "Mpc2", "deg", "dex", "Angstrom")
_NO_UNIT_PATTERN = re.compile(r"-*|none|n/a|unitless|dimensionless|redshift", re.IGNORECASE)
# Spellings that files use, but that astropy rejects or, like "A", reads as another unit.
_UNIT_ALIASES = {
    "Angstrom": r"A|AA|Å|Å|(?i:ang|angstroms?|angstroems?)",
    "nm": r"(?i:nanomet(?:er|re)s?)",
    "um": r"(?i:microns?|micromet(?:er|re)s?)",
    "d": r"(?i:days?|m?jd|[hb]jd)",
    "h": r"(?i:hours?|hrs)",
    "yr": r"(?i:years?)",
    "s": r"(?i:secs?|seconds?)",
    "mag(AB)": r"(?i:ab ?mag|mag ab)|^AB$",
    "mag(ST)": r"(?i:st ?mag)",
    "mag": r"(?i:vega ?mag|mag ?\(vega\)|mags?|magnitudes?)",
    "deg": r"(?i:deg|degrees?)",
    "erg": r"(?i:ergs?)",
    "Jy": r"(?i:jy|jansky)",
    FLUX_UNIT: r"(?i:flam)",
    "erg / (s cm2 Hz)": r"(?i:fnu)",
}


def get_declared_unit(values: Any) -> Any:
    """Return the astropy unit of a Quantity or Column, or None. This does not import astropy."""
    unit = getattr(values, "unit", None)
    return unit if type(unit).__module__.startswith("astropy") else None


def split_unit(values: Any) -> tuple[Any, str]:
    """Return the numbers of a Quantity or Column, masked where it is, and its unit as text."""
    if (unit := get_declared_unit(values)) is None:
        return values, ""
    return np.ma.masked_array(np.asarray(values, float), getattr(values, "mask", False)), str(unit)


def normalise_unit_text(text: str) -> str:
    """Return ``text`` in astropy's spelling, or "" if it means that there is no unit."""
    text = text.strip()
    for spelling, pattern in _UNIT_ALIASES.items():
        text = re.sub(rf"(?<![^\W\d])(?<!\w\()(?:{pattern})(?![^\W\d])", spelling, text)
    return "" if _NO_UNIT_PATTERN.fullmatch(text) else text


@lru_cache(maxsize=256)
def parse_unit(text: str) -> Any:
    """Return the unit that ``text`` names, or None if no format of astropy recognises it."""
    text = normalise_unit_text(text)
    with warnings.catch_warnings(action="ignore"):  # about several slashes
        for unit_format in ("generic", "cds", "ogip"):
            try:
                return units.Unit(text, format=unit_format)
            except ValueError, TypeError:
                continue
    return None


def convert_values(values: Any, unit: Any, target_unit: Any) -> Any:
    """Return ``values`` in ``target_unit``, or None if the astropy ``unit`` has no conversion.

    A magnitude keeps its zero point, whether that is AB, ST or Vega.
    """
    if isinstance(unit, units.MagUnit):
        unit = unit.function_unit
    if unit is None or not unit.is_equivalent(target_unit):
        return None
    return unit.to(target_unit, np.asarray(values, dtype=float))


def strip_unit(name: str, values: Any, target_unit: str | None = None) -> Any:
    """Return the numbers of a Quantity or Column in ``target_unit``, and other values unchanged.

    The default ``target_unit`` is fastladder's unit for that kind of quantity.
    """
    if isinstance(values, list | tuple) and values and get_declared_unit(values[0]) is not None:
        return [strip_unit(name, value, target_unit) for value in values]
    if (declared_unit := get_declared_unit(values)) is None:
        return values
    unit = parse_unit(str(declared_unit))
    if unit == "" or (target_unit is None and unit in _NATIVE_UNITS):
        return np.asarray(values)[()]
    for candidate in _CONVERTIBLE_UNITS if target_unit is None else (target_unit,):
        if (converted := convert_values(values, unit, candidate)) is not None:
            return converted
    remedy = "as plain numbers" if target_unit is None else f"in {target_unit or 'no unit'}"
    raise InputError(
        f"{name} has the unit '{declared_unit}', which cannot be converted. Pass it {remedy}."
    )


def is_spectral_unit(unit: Any) -> bool:
    """Return whether ``unit`` is one of wavelength, frequency, energy or wavenumber."""
    return unit is not None and unit.is_equivalent("Angstrom", units.spectral())


def convert_wavelengths(name: str, values: Any, unit_text: str) -> Any:
    """Return wavelengths, frequencies, energies or wavenumbers as wavelengths in Angstrom."""
    if normalise_unit_text(unit_text) in ("", "Angstrom"):
        return values
    unit = parse_unit(unit_text)
    if not is_spectral_unit(unit):
        raise InputError(f"{name} has the unit '{unit_text}', which is not one of wavelength.")
    with np.errstate(divide="ignore"):
        return unit.to("Angstrom", values, units.spectral())


def is_flux_density(unit: Any) -> bool:
    """Return whether ``unit`` is an energy or photon flux, per wavelength or per frequency."""
    return unit is not None and unit.is_equivalent(
        FLUX_UNIT, units.spectral_density(units.Quantity(1, "Angstrom"))
    )


def convert_fluxes(name: str, wavelength: Any, flux: Any, error: Any, *unit_texts: str) -> Any:
    """Return ``flux`` and its ``error``, which may be None, in erg/s/cm2/Angstrom.

    ``wavelength`` is in Angstrom. ``unit_texts`` are the units of the flux and the error; one that
    is "" is taken to equal the other. Fluxes in other units, such as counts, are not converted.
    """
    flux_text, error_text = unit_texts[0] or unit_texts[1], unit_texts[1] or unit_texts[0]
    if not flux_text:
        return flux, error
    flux_unit, error_unit = parse_unit(flux_text), parse_unit(error_text)

    def convert(values: Any, unit: Any) -> Any:
        if is_flux_density(flux_unit):
            density = units.spectral_density(units.Quantity(wavelength, "Angstrom"))
            return unit.to(FLUX_UNIT, values, density) if is_flux_density(unit) else None
        return values if unit == flux_unit else convert_values(values, unit, flux_unit)

    if not is_flux_density(flux_unit) and re.search("Jy|Hz|mag", normalise_unit_text(flux_text)):
        raise InputError(
            f"{name} has the unit '{flux_text}', which cannot be converted to {FLUX_UNIT}."
        )
    converted_flux = convert(flux, flux_unit)
    if error is None or flux_unit is None:
        return converted_flux, error
    if isinstance(flux_unit, units.MagUnit):
        error = convert_values(error, error_unit, "mag")
        converted_error = None if error is None else 0.4 * np.log(10) * converted_flux * error
    else:
        converted_error = convert(error, error_unit)
    if converted_error is None:
        raise InputError(f"{name} is in '{flux_text}', but its error is in '{error_text}'.")
    return converted_flux, converted_error
