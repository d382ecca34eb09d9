"""The velocity and depth of a P Cygni line, from Gaussian-process curves through a spectrum."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from fastladder.distances import SPEED_OF_LIGHT
from fastladder.errors import InputError, require_choice
from fastladder.execution.threads import serial_blas
from fastladder.gp import HyperparameterGrid, Kernel
from fastladder.inference.closed_form import QUANTILES, Estimate
from fastladder.type2.reduction.spectrum import Spectrum, find_host_lines, remove_wavelength_ranges
from fastladder.validation import Floats, Integers, as_count, as_seed

_LOG_AMPLITUDE_STEP = 0.12
_LOG_POSTERIOR_CUTOFF = 9.0  # below the highest log-posterior


class HyperparameterAxis(NamedTuple):
    """The grid of a positive hyperparameter, uniform in its logarithm, and its prior."""

    low: float
    high: float
    cell_count: int
    log_prior: Callable[[Floats], Floats] = np.zeros_like  # per unit of the logarithm

    @property
    def edges(self) -> Floats:
        return np.geomspace(self.low, self.high, self.cell_count + 1)

    @property
    def centres(self) -> Floats:
        edges = self.edges
        return np.sqrt(edges[1:] * edges[:-1])

    def refine_range(self, log_posterior: Floats) -> HyperparameterAxis:
        """Return the axis cut to the nearest cells of negligible posterior, or to its ends."""
        is_significant = log_posterior > log_posterior.max() - _LOG_POSTERIOR_CUTOFF
        first, last = np.flatnonzero(is_significant)[[0, -1]]
        boundaries = np.r_[self.low, self.centres, self.high]
        return self._replace(low=boundaries[first], high=boundaries[last + 2])


def make_half_normal_prior(scale: float) -> Callable[[Floats], Floats]:
    """Return the unnormalised log density of a half-normal prior, per unit of ln x."""
    return lambda x: np.log(x) - (x / scale) ** 2 / 2


def make_inverse_gamma_prior(shape: float, scale: float) -> Callable[[Floats], Floats]:
    """Return the unnormalised log density of an inverse gamma prior, per unit of ln x."""
    return lambda x: -shape * np.log(x) - scale / x


def make_amplitude_axis(minimum: float, scale: float) -> HyperparameterAxis:
    """Return an axis with a half-normal prior. Amplitudes are cheap, so it needs no refinement."""
    cell_count = math.ceil(math.log(10 * scale / minimum) / _LOG_AMPLITUDE_STEP)
    return HyperparameterAxis(minimum, 10 * scale, cell_count, make_half_normal_prior(scale))


class Smoother:
    """``y = amplitude f(x) + noise``, where f has the covariance ``kernel_factory(1, length)``.

    ``noise`` takes one value from each of ``noise_axes``, and returns variances or a matrix. The
    hyperparameters are marginalised on a grid: a coarse grid over the priors locates the
    posterior, and a second one resolves it.
    """

    def __init__(
        self,
        x: Floats,
        y: Floats,
        kernel_factory: Callable[[float, float], Kernel],
        lengths: HyperparameterAxis,
        amplitudes: HyperparameterAxis,
        noise: Callable[..., Floats],
        noise_axes: Sequence[HyperparameterAxis] = (),
        free_mean: bool = False,
    ) -> None:
        axes = [*noise_axes, lengths, amplitudes]
        for _ in range(2):
            values = [axis.centres for axis in axes]
            noises = [
                noise(*(centres[k] for centres, k in zip(values, cell, strict=False)))
                for cell in np.ndindex(*map(len, values[:-2]))
            ]
            kernels = [kernel_factory(1.0, length) for length in values[-2]]
            self._grid = HyperparameterGrid(x, y, noises, kernels, values[-1], free_mean=free_mean)
            priors = np.ix_(*(axis.log_prior(axis.centres) for axis in axes))
            log_prior = sum(priors[1:], priors[0])
            log_posterior = self._grid.log_likelihood.reshape(log_prior.shape) + log_prior
            for k, axis in enumerate(axes[:-1]):
                other_axes = tuple(j for j in range(len(axes)) if j != k)
                axes[k] = axis.refine_range(special.logsumexp(log_posterior, axis=other_axes))
        self._log_prior = log_prior.reshape(self._grid.log_likelihood.shape)

    def draw_curves(
        self, targets: Floats, count: int, generator: np.random.Generator
    ) -> Iterator[tuple[Integers, Floats]]:
        """Draw noiseless posterior curves, as batches of indices and values (rows, targets)."""
        cells = self._grid.draw_cells(self._log_prior, count, generator)
        return self._grid.draw_curves(cells, targets, generator)


class SpectralLine(NamedTuple):
    """A rest wavelength and the window fitted about it, in Angstrom."""

    rest_wavelength: float
    min_wavelength: float
    max_wavelength: float


LINES = frozendict(
    {
        "hbeta": SpectralLine(4861.0, 4550.0, 4900.0),
        "halpha": SpectralLine(6563.0, 6250.0, 6650.0),
    }
)
LENGTH_PRIOR = (2.93854, 207.543)  # inverse gamma, with 98% between 25 and 500 Angstrom
SEARCH_MARGIN = 30.0  # Angstrom between the window's blue edge and the search
_WINDOW_TRIM_STEP = 20.0  # Angstrom by which the window's red end moves in
_MAX_PIXEL_GAP = 40.0  # Angstrom between pixels
_WAVELENGTH_STEP = 1.5  # Angstrom between the samples of a curve
_LENGTH_AXIS = HyperparameterAxis(8.0, 2000.0, 12, make_inverse_gamma_prior(*LENGTH_PRIOR))
_MAX_PIXELS = frozendict(
    {False: 20_000, True: 600}
)  # in the window, by whether the noise is correlated
_PLOT_CURVE_COUNT = 200  # curves behind the band of a figure


def summarise_draws(draws: Floats) -> Estimate:
    return Estimate(*map(float, (draws.mean(), draws.std(), *np.quantile(draws, QUANTILES))))


@dataclass(frozen=True, repr=False)
class LineFit:
    """The result of ``fit_line``.

    Attributes
    ----------
    velocity
        The velocity of the absorption minimum, in km/s.
    ae
        The flux at that minimum over the flux at the emission peak.
    flags
        The reasons to reject the fit; empty for a good fit.
    pixels
        The part of the spectrum that was fitted, over the whole spectrum's largest flux.
    wavelength, curves
        Some of the posterior's curves, (curves, wavelengths), for figures.
    masked
        The ranges, in Angstrom, that were masked for the host's narrow lines.
    """

    line: str
    velocity: Estimate
    ae: Estimate
    minimum: float
    flags: tuple[str, ...]
    pixels: Spectrum
    wavelength: Floats
    curves: Floats
    masked: tuple[tuple[float, float], ...] = ()

    def __repr__(self) -> str:
        flags = "".join(f"; {flag}" for flag in self.flags)
        return f"<LineFit: {self.line}, {self.velocity.q50:.0f} km/s, a/e {self.ae.q50:.3f}{flags}>"


def extract_window(spectrum: Spectrum, name: str, line: SpectralLine) -> Spectrum:
    """Return the line's window, with its red end trimmed until the minimum is in the trough."""
    wavelength, flux = spectrum.wavelength, spectrum.flux
    max_wavelength = line.max_wavelength
    while True:
        in_window = (wavelength > line.min_wavelength) & (wavelength < max_wavelength)
        if wavelength[in_window][flux[in_window].argmin()] < line.rest_wavelength:
            break
        max_wavelength -= _WINDOW_TRIM_STEP
    if (
        flux[in_window].max() <= 0
        or spectrum.error[in_window].min() <= 1e-9 * flux[in_window].max()
    ):
        raise InputError(f"The window of {name} needs positive flux, and errors above zero.")
    scale = flux.max()
    return Spectrum(
        wavelength[in_window], flux[in_window] / scale, spectrum.error[in_window] / scale
    )


def _build_smoother(pixels: Spectrum, correlated: bool) -> Smoother:
    x = pixels.wavelength
    variances = pixels.error**2
    max_flux = pixels.flux.max()
    arguments = (
        x,
        pixels.flux,
        Kernel.squared_exponential,
        _LENGTH_AXIS,
        make_amplitude_axis(max_flux / 50, 1.0),
    )
    if not correlated:
        return Smoother(*arguments, lambda: variances)

    def compute_noise(amplitude: float, length: float) -> Floats:
        return np.diag(variances) + Kernel.matern32(amplitude, length)(x)

    pixel_width = float(np.median(np.diff(np.unique(x))))
    amplitudes = HyperparameterAxis(
        min(pixels.error.min() / 20, 0.01), 0.5, 8, make_half_normal_prior(0.1)
    )
    return Smoother(
        *arguments, compute_noise, [amplitudes, HyperparameterAxis(pixel_width, 4 * pixel_width, 3)]
    )


def _interpolate_extremum(curves: Floats, indices: Integers) -> tuple[Floats, Floats]:
    """Return the fractional index and value of each curve's parabolic extremum at ``indices``."""
    rows = np.arange(len(curves))
    inner = indices.clip(1, curves.shape[1] - 2)
    left, middle, right = (curves[rows, inner + k] for k in (-1, 0, 1))
    second_difference = left - 2 * middle + right
    shift = np.divide(
        left - right,
        2 * second_difference,
        out=0 * second_difference,
        where=(indices == inner) & (second_difference != 0),
    )
    return indices + shift, curves[rows, indices] + shift * (right - left) / 4


def _compute_quality_flags(positions: Floats, last_index: int) -> tuple[str, ...]:
    """Return the reasons to reject a fit, from the ``positions`` of its curves' minima."""
    flags = []
    if np.mean((positions == 0) | (positions == last_index)) > 0.05:
        flags.append("minimum at the edge of the search")
    steps = np.diff(np.quantile(positions, np.linspace(0.05, 0.95, 46)))
    if steps.max() > 0.25 * steps.sum() > 0:  # a normal distribution's widest step is 0.05
        flags.append("several minima")
    return tuple(flags)


@serial_blas
def fit_line(
    spectrum: Spectrum,
    line: str = "hbeta",
    *,
    correlated_noise: bool = False,
    mask_host: bool = True,
    window: tuple[float, float] | None = None,
    draws: int = 10_000,
    seed: int = 0,
) -> LineFit:
    """Fit "hbeta" or "halpha" in a rest-frame spectrum.

    Parameters
    ----------
    correlated_noise
        Add a second kernel, 1 to 4 pixels long, which is excluded from the curves.
    mask_host
        Exclude the pixels of any detected narrow H-alpha, [N II], H-beta or [S II] line.
    window
        The range to fit, in Angstrom. Default: 4550 to 4900, or 6250 to 6650.

    Returns
    -------
    LineFit
        The posteriors of the velocity (km/s) and of a/e, and the quality flags.
    """
    require_choice("line", line, LINES)
    draws = as_count("draws", draws, 100, 10**7)
    spectral_line = SpectralLine(LINES[line].rest_wavelength, *window) if window else LINES[line]
    if not (
        100 <= spectral_line.rest_wavelength - spectral_line.min_wavelength <= 1000
        and 0 < spectral_line.max_wavelength - spectral_line.rest_wavelength <= 1000
    ):
        raise InputError(
            f"window must start 100 to 1000 Angstrom below {spectral_line.rest_wavelength:g} and "
            f"end up to 1000 above it; got {window}."
        )
    spectrum.require_coverage(
        f"the window of {line}",
        spectral_line.min_wavelength,
        spectral_line.max_wavelength,
        _MAX_PIXEL_GAP,
    )
    masked = (
        find_host_lines(spectrum, spectral_line.min_wavelength, spectral_line.max_wavelength)
        if mask_host
        else ()
    )
    pixels = extract_window(remove_wavelength_ranges(spectrum, masked), line, spectral_line)
    if len(pixels.flux) > (max_pixels := _MAX_PIXELS[bool(correlated_noise)]):
        raise InputError(
            f"The window has {len(pixels.flux)} pixels; bin them to at most {max_pixels}."
        )
    start = spectral_line.min_wavelength + SEARCH_MARGIN
    end = pixels.wavelength[-1]
    search_width = min(spectral_line.rest_wavelength, end) - start
    last_index = math.ceil(search_width / _WAVELENGTH_STEP)  # of the search for the minimum
    step = search_width / last_index
    wavelength = start + step * np.arange(max(int((end - start) / step), last_index) + 1)

    positions, ratios = np.empty((2, draws))
    plot_curves = []
    generator = np.random.default_rng(as_seed(seed))
    for rows, curves in _build_smoother(pixels, correlated_noise).draw_curves(
        wavelength, draws, generator
    ):
        trough = curves[:, : last_index + 1]
        positions[rows], min_flux = _interpolate_extremum(trough, trough.argmin(axis=1))
        ratios[rows] = min_flux / _interpolate_extremum(curves, curves.argmax(axis=1))[1]
        plot_curves.append(curves[rows < _PLOT_CURVE_COUNT])
    minima = start + step * positions
    velocity = (
        SPEED_OF_LIGHT
        * (spectral_line.rest_wavelength**2 - minima**2)
        / (spectral_line.rest_wavelength**2 + minima**2)
    )
    return LineFit(
        line,
        velocity=summarise_draws(velocity),
        ae=summarise_draws(ratios),
        minimum=float(np.median(minima)),
        flags=_compute_quality_flags(positions, last_index),
        pixels=pixels,
        wavelength=wavelength,
        curves=np.vstack(plot_curves),
        masked=masked,
    )
