"""Spectra: their errors, the masking of host-galaxy lines, and synthetic Vega photometry."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import ndimage

from fastladder.errors import InputError
from fastladder.units import convert_fluxes, convert_wavelengths, split_unit
from fastladder.validation import Floats, Mask, as_floats, format_position, require_finite

_SMOOTHING_SD_PIXELS = 4
_NOISE_WINDOW_PIXELS = 75


def as_columns(description: str, **columns: ArrayLike) -> list[Floats]:
    """Return ``columns`` as finite vectors of one length; errors start with ``description``."""
    vectors = [
        require_finite(f"{description}'s {name}", as_floats(name, values))
        for name, values in columns.items()
    ]
    if len({vector.shape for vector in vectors}) > 1 or vectors[0].ndim != 1:
        shapes = ", ".join(
            f"{name} {values.shape}" for name, values in zip(columns, vectors, strict=True)
        )
        raise InputError(f"{description} needs vectors of one length, not {shapes}.")
    return vectors


def compute_running_mean(values: Floats) -> Floats:
    """Return the mean over ``_NOISE_WINDOW_PIXELS``.

    This uses a correlation, because a running sum would accumulate a spike's rounding error.
    """
    return ndimage.correlate1d(values, np.full(_NOISE_WINDOW_PIXELS, 1 / _NOISE_WINDOW_PIXELS))


@dataclass(init=False, repr=False, eq=False)
class Spectrum:
    """Wavelengths in air, in Angstrom, and flux per unit wavelength.

    For photometry the flux is in erg/s/cm2/Angstrom; line fits take any unit. Quantities are
    converted to these units, also from frequency and from flux per frequency.
    """

    wavelength: Floats
    flux: Floats
    given_error: Floats | None

    def __init__(self, wavelength: ArrayLike, flux: ArrayLike, error: ArrayLike | None = None):
        (wavelength, wavelength_unit), (flux, flux_unit), (error, error_unit) = map(
            split_unit, (wavelength, flux, error)
        )
        errors = {} if error is None else {"error": error}
        columns = as_columns("A spectrum", wavelength=wavelength, flux=flux, **errors)
        columns[0] = convert_wavelengths("A spectrum's wavelength", columns[0], wavelength_unit)
        fluxes = convert_fluxes(
            "A spectrum's flux",
            columns[0],
            columns[1],
            columns[2] if errors else None,
            flux_unit,
            error_unit,
        )
        columns[1:] = [values for values in fluxes if values is not None]
        order = columns[0].argsort(kind="stable")
        self.wavelength, self.flux, *supplied = (column[order] for column in columns)
        self.given_error = supplied[0] if supplied else None
        if len(order) < 3 or self.wavelength[0] <= 0:
            raise InputError("A spectrum needs at least three pixels, at positive wavelengths.")
        if supplied and (supplied[0] < 0).any():
            raise InputError(
                f"A spectrum's error is negative at {format_position(columns[2] < 0)}."
            )

    @cached_property
    def error(self) -> Floats:
        """The supplied error, or else the running scatter of the flux about a smoothed copy."""
        if self.given_error is not None:
            return self.given_error
        residuals = self.flux - ndimage.gaussian_filter1d(self.flux, _SMOOTHING_SD_PIXELS)
        return np.sqrt(
            (compute_running_mean(residuals**2) - compute_running_mean(residuals) ** 2).clip(0)
        )

    def in_rest_frame(self, redshift: float) -> Spectrum:
        """Return the observed spectrum in the rest frame, at the luminosity distance."""
        if not -0.01 < redshift < 10:
            raise InputError(f"The redshift must be -0.01 to 10, not {redshift}.")
        stretch = 1 + redshift
        error = None if self.given_error is None else self.given_error * stretch
        return Spectrum(self.wavelength / stretch, self.flux * stretch, error)

    def scaled(self, factor: float) -> Spectrum:
        """Return the spectrum with its flux and error multiplied by ``factor``."""
        error = None if self.given_error is None else self.given_error * factor
        return Spectrum(self.wavelength, self.flux * factor, error)

    def require_coverage(self, description: str, low: float, high: float, max_gap: float) -> None:
        """Raise ``InputError`` unless the pixels span ``low`` to ``high`` with no larger gap."""
        first, last = self.wavelength[[0, -1]]
        if first > low or last < high:
            raise InputError(
                f"The spectrum covers {first:.6g} to {last:.6g} Angstrom, but {description} needs "
                f"{low:.0f} to {high:.0f}."
            )
        gaps = np.diff(self.wavelength.clip(low, high))
        if gaps.max() > max_gap:
            start = max(self.wavelength[gaps.argmax()], low)
            raise InputError(f"The spectrum has a gap in {description}, from {start:.0f} Angstrom.")

    def __repr__(self) -> str:
        first, last = self.wavelength[[0, -1]]
        return f"<Spectrum: {len(self.flux)} pixels, {first:.0f} to {last:.0f} Angstrom>"


# For each blend: the lines whose strengths are free, as rest wavelengths with relative fluxes.
_HOST_LINE_BLENDS = (
    ({4861.3: 1.0},),  # H-beta
    ({6562.8: 1.0}, {6548.1: 1 / 3, 6583.5: 1.0}),  # H-alpha and [N II]
    ({6716.4: 1.0}, {6730.8: 1.0}),  # [S II]
)
_LINE_WIDTHS = np.geomspace(1.0, 13.0, 10)  # standard deviations, in Angstrom
_MAX_LINE_WIDTH = 8.0  # a feature that is best fitted by a wider line is the supernova's own
_LINE_SHIFTS = np.linspace(-7.0, 7.0, 15)  # Angstrom: about 300 km/s of the host's rotation
_SEARCH_HALF_WIDTH = 80.0  # Angstrom to each side, over which the supernova is a polynomial
_CONTINUUM_DEGREE = 8
_MAX_SEARCH_PIXELS = 400  # more pixels are binned
_MIN_LINE_SIGNIFICANCE = 5.0
_MIN_RELATIVE_LINE_FLUX = 0.04  # relative to the median flux in the window
_MASK_HALF_WIDTH_SD = 3.5


def _build_line_profiles(x: Floats, blend: tuple[dict[float, float], ...]) -> Floats:
    """Return Gaussian profiles, shape (widths times shifts, free strengths, pixels)."""
    shifted = x - _LINE_SHIFTS[:, None]
    scale = -0.5 / _LINE_WIDTHS[:, None, None] ** 2
    profiles = [
        sum(
            flux * np.exp((scale * (shifted - centre) ** 2).clip(-30))
            for centre, flux in lines.items()
        )
        for lines in blend
    ]
    return np.stack(profiles, axis=2).reshape(-1, len(blend), len(x))


def _detect_blend(
    spectrum: Spectrum, blend: tuple[dict[float, float], ...]
) -> list[tuple[float, float]]:
    """Return the wavelength ranges of ``blend`` if it is detected, in emission or absorption."""
    centres = [centre for lines in blend for centre in lines]
    middle = np.mean(centres)
    in_window = abs(spectrum.wavelength - middle) < _SEARCH_HALF_WIDTH
    if in_window.sum() < 2 * _CONTINUUM_DEGREE + 4:
        return []
    bin_size = math.ceil(in_window.sum() / _MAX_SEARCH_PIXELS)
    pixel_count = in_window.sum() // bin_size * bin_size
    x, y = (
        values[in_window][:pixel_count].reshape(-1, bin_size).mean(axis=1)
        for values in (spectrum.wavelength, spectrum.flux)
    )
    continuum_basis = np.linalg.qr(
        np.vander((x - middle) / _SEARCH_HALF_WIDTH, _CONTINUUM_DEGREE + 1)
    )[0]
    profiles = _build_line_profiles(x, blend)
    projected_profiles = profiles - profiles @ continuum_basis @ continuum_basis.T
    residuals = y - continuum_basis @ (y @ continuum_basis)
    projections = projected_profiles @ residuals
    normal_matrix = projected_profiles @ projected_profiles.swapaxes(1, 2) + 1e-3 * np.eye(
        len(blend)
    )  # for lines between pixels
    strengths = np.linalg.solve(normal_matrix, projections[..., None])[..., 0]
    delta_chi2 = (strengths * projections).sum(axis=1)
    best = delta_chi2.argmax()
    # Use the fit's residuals for the noise: errors estimated from the flux include the lines.
    variance = (residuals @ residuals - delta_chi2[best]) / (
        len(x) - _CONTINUUM_DEGREE - len(blend) - 3
    )
    amplitude = abs(strengths[best] @ profiles[best]).max()
    is_insignificant = delta_chi2[best] <= _MIN_LINE_SIGNIFICANCE**2 * variance
    if is_insignificant or amplitude < _MIN_RELATIVE_LINE_FLUX * abs(np.median(y)):
        return []
    width, shift = np.unravel_index(best, (len(_LINE_WIDTHS), len(_LINE_SHIFTS)))
    if _LINE_WIDTHS[width] > _MAX_LINE_WIDTH:
        return []
    half_width = _MASK_HALF_WIDTH_SD * _LINE_WIDTHS[width] + 1.0
    return [
        (float(centre - half_width), float(centre + half_width))
        for centre in np.add(centres, _LINE_SHIFTS[shift])
    ]


def find_host_lines(spectrum: Spectrum, low: float, high: float) -> tuple[tuple[float, float], ...]:
    """Return the wavelength ranges to mask, for the blends between ``low`` and ``high``.

    A narrow line of the host galaxy would otherwise be taken for the supernova's emission peak.
    """
    blends = [
        blend for blend in _HOST_LINE_BLENDS if any(low < centre < high for centre in blend[0])
    ]
    return tuple(
        sorted(interval for blend in blends for interval in _detect_blend(spectrum, blend))
    )


def get_range_mask(wavelength: Floats, ranges: tuple[tuple[float, float], ...]) -> Mask:
    """Return whether each wavelength lies inside any of ``ranges``."""
    low, high = np.reshape(ranges, (-1, 2)).T[..., None]
    return ((low < wavelength) & (wavelength < high)).any(axis=0)


def remove_wavelength_ranges(
    spectrum: Spectrum, ranges: tuple[tuple[float, float], ...]
) -> Spectrum:
    """Return ``spectrum`` without the pixels in ``ranges``, which errors are estimated without."""
    if not ranges:
        return spectrum
    x = spectrum.wavelength
    retained = ~get_range_mask(x, ranges)
    interpolated = Spectrum(
        x, np.interp(x, x[retained], spectrum.flux[retained]), spectrum.given_error
    )
    error = interpolated.error[retained]
    if spectrum.given_error is None:  # the interpolated pixels have no noise
        error = error / np.sqrt(compute_running_mean(retained.astype(float))[retained])
    return Spectrum(x[retained], spectrum.flux[retained], error)


VEGA_MAGNITUDE = 0.03
REPEATABILITY_ERROR = 0.014  # magnitudes: a grey error that every spectrum has
_MAX_PASSBAND_GAP = 100.0  # Angstrom


def compute_simpson_weights(x: Floats) -> Floats:
    """Return the weights w for which ``w @ y`` is Simpson's rule, on an odd number of points."""
    left, right = np.diff(x)[::2], np.diff(x)[1::2]
    sixth = (left + right) / 6
    weights = np.zeros(len(x))
    weights[:-1:2] += sixth * (2 - right / left)
    weights[1::2] += sixth * (left + right) ** 2 / (left * right)
    weights[2::2] += sixth * (2 - left / right)
    return weights


@dataclass(frozen=True, eq=False, repr=False)
class Passband:
    """A photon response, linear between its points and zero outside, and Vega's spectrum."""

    name: str
    wavelength: Floats
    response: Floats
    vega: Spectrum

    def _compute_photon_weights(self, spectrum: Spectrum) -> Floats:
        """Return the photon count per unit flux of each pixel."""
        nonzero = np.flatnonzero(self.response > 0)
        blue, red = self.wavelength[
            np.clip([nonzero[0] - 1, nonzero[-1] + 1], 0, len(self.response) - 1)
        ]
        spectrum.require_coverage(f"the {self.name} band", blue, red, _MAX_PASSBAND_GAP)
        x = spectrum.wavelength
        if (is_duplicate := np.diff(x) == 0).any():
            raise InputError(
                f"The spectrum has two pixels at {x[is_duplicate.argmax()]:g} Angstrom."
            )
        odd_count = len(x) - 1 + len(x) % 2
        weights = np.r_[compute_simpson_weights(x[:odd_count]), np.zeros(len(x) - odd_count)]
        weights[odd_count - 1 :] += (
            x[-1] - x[odd_count - 1]
        ) / 2  # a trapezium covers a pixel left over
        return weights * x * np.interp(x, self.wavelength, self.response, left=0, right=0)

    @cached_property
    def _vega_photons(self) -> float:
        return float(self._compute_photon_weights(self.vega) @ self.vega.flux)

    def magnitude(self, spectrum: Spectrum) -> tuple[float, float]:
        """Return the Vega magnitude of ``spectrum``, and its error from the pixel errors alone."""
        weights = self._compute_photon_weights(spectrum)
        photons = float(weights @ spectrum.flux)
        if photons <= 0:
            raise InputError(f"The spectrum has no positive flux in the {self.name} band.")
        error = 2.5 / math.log(10) * float(np.linalg.norm(weights * spectrum.error)) / photons
        return VEGA_MAGNITUDE - 2.5 * math.log10(photons / self._vega_photons), error

    def __repr__(self) -> str:
        return f"<Passband: {self.name}>"
