"""A spectrum is read with the wavelength scale, medium and units that its file declares."""

import astropy.units as u
import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from numpy.testing import assert_allclose

import fastladder as fl

PIXELS = np.arange(5)
WAVELENGTHS = 6562.80 + 2 * PIXELS  # from H-alpha, in air
VACUUM_H_ALPHA = 6564.614
FLUXES = 1e-15 * np.arange(1.0, 6.0)
MILLIJANSKY = FLUXES * WAVELENGTHS**2 / 2.99792458e18 * 1e26
LINEAR_CARDS = {"CRVAL1": 6562.80, "CRPIX1": 1, "CDELT1": 2.0}


def read_image(directory, cards, image=FLUXES, **settings):
    fits.writeto(directory / "image.fits", image, fits.Header(cards), overwrite=True)
    return fl.read_spectrum(directory / "image.fits", **settings)


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        ({"CDELT1": 1.0, "PC1_1": 2.0, "CTYPE1": "LINEAR"}, WAVELENGTHS),
        ({"CDELT1": 4.0, "PC1_1": 0.5, "CTYPE1": "Wavelength"}, WAVELENGTHS),
        ({"CDELT1": 1.0, "CD1_1": 2.0, "CUNIT1": "Angstroms"}, WAVELENGTHS),
        ({"CTYPE1": "AWAV"}, WAVELENGTHS),
        ({"CTYPE1": "WAVE", "VACUUM": False, "CUNIT1": "A"}, WAVELENGTHS),
        ({"CTYPE1": "AWAV", "CRVAL1": 656.28, "CDELT1": 0.2, "CUNIT1": "nm"}, WAVELENGTHS),
        ({"CTYPE1": "AWAV", "CRVAL1": 6.5628e-7, "CDELT1": 2e-10}, WAVELENGTHS),
        ({"CRVAL1": 0.65628, "CDELT1": 2e-4, "WAT1_001": "units=microns"}, WAVELENGTHS),
        ({"CTYPE1": "AWAV-LOG"}, 6562.80 * np.exp(2 * PIXELS / 6562.80)),
        ({"CRVAL1": 3.8, "CDELT1": 1e-4, "DC-FLAG": 1}, 10 ** (3.8 + 1e-4 * PIXELS)),
    ],
)
def test_image_wavelengths_follow_wcs(tmp_path, cards, expected):
    assert_allclose(read_image(tmp_path, LINEAR_CARDS | cards).wavelength, expected)


@pytest.mark.parametrize(
    ("cards", "medium"),
    [
        ({"CTYPE1": "WAVE"}, None),
        ({"VACUUM": True}, None),
        ({"AIRORVAC": "vac"}, None),
        ({"PYP_SPEC": "simulated"}, None),
        ({"CTYPE1": "FREQ", "CRVAL1": 2.99792458e18 / VACUUM_H_ALPHA, "CDELT1": -1e11}, None),
        ({}, "vacuum"),
        ({"CTYPE1": "WAVE", "CRVAL1": 6562.80}, "air"),
    ],
)
def test_wavelengths_are_returned_in_air(tmp_path, cards, medium):
    cards = LINEAR_CARDS | {"CRVAL1": VACUUM_H_ALPHA} | cards
    spectrum = read_image(tmp_path, cards, medium=medium)
    assert spectrum.wavelength[0] == pytest.approx(6562.80, abs=0.01)


@pytest.mark.parametrize(
    ("cards", "message"),
    [
        ({"CTYPE1": "MULTISPE"}, "not supported"),
        ({"CTYPE1": "VOPT"}, "not supported"),
        ({"CUNIT1": "km/s"}, "not one of wavelength"),
        ({"CTYPE1": "WAVE", "CUNIT1": "kg"}, "invalid wavelength scale"),
        ({"BUNIT": "Jy/beam"}, "cannot be converted"),
    ],
)
def test_unusable_header_raises(tmp_path, cards, message):
    with pytest.raises(fl.InputError, match=message):
        read_image(tmp_path, LINEAR_CARDS | cards)


@pytest.mark.parametrize(
    ("unit", "image"),
    [
        ("1E-17 erg/cm^2/s/Ang", 1e17 * FLUXES),
        ("erg/cm2/s/A", FLUXES),
        ("10**(-20)*erg/s/cm**2/Angstrom", 1e20 * FLUXES),
        ("W m-2 nm-1", FLUXES / 100),
        ("mJy", MILLIJANSKY),
        ("mag(AB)", 16.4 - 2.5 * np.log10(MILLIJANSKY)),
        ("ADU", FLUXES),
    ],
)
def test_image_flux_is_converted(tmp_path, unit, image):
    assert_allclose(read_image(tmp_path, LINEAR_CARDS | {"BUNIT": unit}, image).flux, FLUXES)


def assert_expected_spectrum(spectrum):
    actual = spectrum.wavelength, spectrum.flux, spectrum.error
    assert_allclose(actual, [WAVELENGTHS, FLUXES, FLUXES / 10])


@pytest.mark.parametrize("file_format", ["fits", "ascii.ecsv", "votable"])
@pytest.mark.parametrize(
    "uncertainty",
    [
        {"err": MILLIJANSKY / 10},
        {"err": MILLIJANSKY * 100 * u.uJy},
        {"ivar": (MILLIJANSKY * 1e-4 * u.Jy) ** -2},
    ],
)
def test_table_units_are_converted(tmp_path, file_format, uncertainty):
    columns = {"wave": WAVELENGTHS / 10 * u.nm, "flux": MILLIJANSKY * u.mJy, **uncertainty}
    Table(columns).write(tmp_path / "spectrum", format=file_format)
    assert_expected_spectrum(fl.read_spectrum(tmp_path / "spectrum"))


def test_text_headings_and_quantities_are_converted(tmp_path):
    columns = WAVELENGTHS / 10, MILLIJANSKY, MILLIJANSKY / 10
    np.savetxt(tmp_path / "x.txt", np.transpose(columns), header="wave(nm) flux[mJy] err")
    assert_expected_spectrum(fl.read_spectrum(tmp_path / "x.txt"))
    assert_expected_spectrum(fl.type2.Spectrum(columns[0] * u.nm, columns[1] * u.mJy, columns[2]))


@pytest.mark.parametrize(
    "extensions",
    [
        {"WAVELENGTH": WAVELENGTHS, "FLUX": FLUXES, "ERROR": FLUXES / 10},
        {"SCI": FLUXES, "DQ": 0 * PIXELS, "VAR": (FLUXES / 10) ** 2},
    ],
)
def test_image_extensions_are_read_by_name(tmp_path, extensions):
    cards = {} if "WAVELENGTH" in extensions else LINEAR_CARDS
    images = [fits.ImageHDU(data, fits.Header(cards), name) for name, data in extensions.items()]
    fits.HDUList([fits.PrimaryHDU(), *images]).writeto(tmp_path / "x.fits")
    assert_expected_spectrum(fl.read_spectrum(tmp_path / "x.fits"))
