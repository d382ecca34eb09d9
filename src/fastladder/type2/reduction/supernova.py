"""One supernova's spectra and light curves, and their reduction to m, c, v and a/e by phase."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fastladder.errors import InputError
from fastladder.tables.columns import convert_standard_columns
from fastladder.tables.ingestion import as_dataframe
from fastladder.type2.reduction.interpolation import Explosion, Interpolation, interpolate
from fastladder.type2.reduction.lines import LineFit, fit_line
from fastladder.type2.reduction.spectrum import REPEATABILITY_ERROR, Passband, Spectrum
from fastladder.type2.tables import COVARIANCE_COLUMN
from fastladder.validation import Floats

LINE_BY_TERM = frozendict({"velocity": "hbeta", "ae": "halpha"})
_DRAW_COUNT = 10_000
_PLOT_PHASE_COUNT = 41
_MAX_SAME_NIGHT_GAP = 0.5  # days
_MIN_COLOUR_ERROR = 0.001


class Epoch(NamedTuple):
    """A rest-frame spectrum. Only a ``flux_calibrated`` one can replace a light curve.

    Its flux must then be the observed one times 1 + z, as ``Spectrum.in_rest_frame`` makes it;
    ``flux_in_doubt`` marks one that may not be. ``grey_error``, in magnitudes, is the night's
    error that is common to all bands.
    """

    mjd: float
    spectrum: Spectrum
    label: str = ""
    flux_calibrated: bool = False
    grey_error: float = 0.0
    flux_in_doubt: bool = False


@dataclass(frozen=True)
class Supernova:
    """The raw data of one supernova.

    Attributes
    ----------
    heliocentric_redshift
        It sets the phases, so it is not corrected for any motion.
    photometry
        The columns mjd, band, magnitude and magnitude_error, corrected for Milky Way dust and to
        the rest frame. Without any, the magnitudes come from the spectra.
    columns
        The other columns of its row in the fit's table, such as redshift, modulus and host.
    error_floors, error_scales
        By "velocity", "ae" or "magnitude", for the interpolation.
    window, correlated_noise, extrapolate
        Overrides of the arguments of ``measure``, for this supernova.
    """

    name: str
    heliocentric_redshift: float
    explosion: Explosion
    spectra: Sequence[Epoch]
    photometry: pd.DataFrame | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    error_floors: Mapping[str, float] = field(default_factory=dict)
    error_scales: Mapping[str, float] = field(default_factory=dict)
    window: tuple[float, float] | None = None
    correlated_noise: bool | None = None
    extrapolate: bool | None = None

    def __post_init__(self) -> None:
        if self.photometry is not None:
            table = convert_standard_columns(as_dataframe("photometry", self.photometry))
            vars(self)["photometry"] = table

    def phase(self, mjd: float) -> float:
        """Return the rest-frame days from the explosion to ``mjd``."""
        return (mjd - self.explosion.mjd) / (1 + self.heliocentric_redshift)

    @property
    def has_light_curves(self) -> bool:
        return self.photometry is not None and len(self.photometry) > 0

    @property
    def needs_passbands(self) -> bool:
        return not self.has_light_curves and any(epoch.flux_calibrated for epoch in self.spectra)


class ReductionSettings(NamedTuple):
    """The settings of ``measure``. The colour is the first band minus the second."""

    phases: Floats
    window: tuple[float, float]
    terms: tuple[str, ...]
    bands: tuple[str, str]
    passbands: Mapping[str, Passband]
    correlated_noise: bool
    extrapolate: bool
    mask_host: bool
    power_law: bool
    seed: int

    def apply_overrides(self, supernova: Supernova) -> ReductionSettings:
        """Return these settings with the overrides that ``supernova`` sets."""
        overrides: dict[str, Any] = {
            "window": supernova.window,
            "correlated_noise": supernova.correlated_noise,
        }
        overrides["extrapolate"] = supernova.extrapolate
        return self._replace(
            **{name: value for name, value in overrides.items() if value is not None}
        )


class Reduction:
    """A supernova's line fits and interpolations.

    Attributes
    ----------
    settings
        The settings with the supernova's overrides applied.
    lines
        For each spectrum in the window and each line: a row of results, and the fit if any.
    table
        The observables, their errors, and whether any is ``extrapolated``, by phase. It is None
        if the reduction failed, and ``error_message`` then gives the reason.
    """

    def __init__(self, supernova: Supernova, settings: ReductionSettings) -> None:
        self.supernova = supernova
        self.settings = settings.apply_overrides(supernova)
        low, high = self.settings.window
        self._epochs = [e for e in supernova.spectra if low < supernova.phase(e.mjd) < high]
        self.lines = [
            self._fit_epoch_line(epoch, term)
            for term in LINE_BY_TERM
            if term in settings.terms
            for epoch in self._epochs
        ]
        self.interpolations: dict[str, Interpolation] = {}
        self._measurements: dict[str, tuple[str, Floats]] = {}
        self.table: pd.DataFrame | None = None
        self.error_message = ""
        try:
            self.table = self._tabulate()
        except InputError as error:
            self.error_message = str(error)

    def _fit_epoch_line(self, epoch: Epoch, term: str) -> tuple[dict[str, Any], LineFit | None]:
        supernova = self.supernova
        settings = self.settings
        row = {"name": supernova.name, "spectrum": epoch.label, "mjd": epoch.mjd}
        row |= {"phase": supernova.phase(epoch.mjd), "quantity": term, "host_masked": False}
        try:
            fit = fit_line(
                epoch.spectrum,
                LINE_BY_TERM[term],
                correlated_noise=settings.correlated_noise,
                mask_host=settings.mask_host,
                seed=settings.seed,
            )
        except InputError as error:
            return row | {"value": np.nan, "error": np.nan, "flag": str(error)}, None
        _, _, low, value, high = getattr(fit, term)
        larger_error = max(value - low, high - value)
        row["host_masked"] = bool(fit.masked)
        return row | {"value": value, "error": larger_error, "flag": "; ".join(fit.flags)}, fit

    def _interpolate_at(self, phases: Floats, name: str, draws: int) -> Interpolation:
        supernova = self.supernova
        settings = self.settings
        quantity, points = self._measurements[name]
        low, high = settings.window
        days = (points[:, 0] - supernova.explosion.mjd) / (1 + supernova.heliocentric_redshift)
        mjd, values, errors = points[(low < days) & (days < high)].T
        return interpolate(
            quantity,
            mjd,
            values,
            errors,
            explosion=supernova.explosion,
            redshift=supernova.heliocentric_redshift,
            phases=phases,
            window=(
                min(low, phases.min()),
                max(high, phases.max()),
            ),  # an override may miss a phase
            error_floor=supernova.error_floors.get(quantity, 0.0),
            error_scale=supernova.error_scales.get(quantity, 1.0),
            power_law=settings.power_law,
            draws=draws,
            seed=settings.seed,
        )

    def _interpolate(self, name: str, quantity: str, points: ArrayLike) -> Interpolation:
        """Interpolate ``points``, rows of MJD, value and error, and store them under ``name``."""
        self._measurements[name] = quantity, np.reshape(points, (-1, 3))
        try:
            self.interpolations[name] = self._interpolate_at(
                self.settings.phases, name, _DRAW_COUNT
            )
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        return self.interpolations[name]

    def interpolate_window(self) -> dict[str, Interpolation]:
        """Repeat the ``interpolations`` across the whole window, for figures."""
        ends = [*self.settings.window, *self.settings.phases]
        phases = np.linspace(min(ends), max(ends), _PLOT_PHASE_COUNT)
        return {
            name: self._interpolate_at(phases, name, _DRAW_COUNT // 5)
            for name in self.interpolations
        }

    def _interpolate_light_curve(self, band: str) -> Interpolation:
        table: pd.DataFrame = self.supernova.photometry
        points = table.loc[table["band"] == band, ["mjd", "magnitude", "magnitude_error"]]
        return self._interpolate(band, "magnitude", points.to_numpy(float))

    def _interpolate_synthetic_photometry(self, bands: Sequence[str]) -> Interpolation:
        """Interpolate one band, or the difference of two, in which the grey errors cancel."""
        name = "-".join(bands)
        failure_reason = "no light curve or flux-calibrated spectrum"
        points = []
        for epoch in (epoch for epoch in self._epochs if epoch.flux_calibrated):
            try:
                magnitudes = [
                    self.settings.passbands[band].magnitude(epoch.spectrum) for band in bands
                ]
            except InputError as error:
                failure_reason = f"{epoch.label}: {error}"
                continue
            values, errors = np.transpose(magnitudes)
            extra_errors = (
                [REPEATABILITY_ERROR, epoch.grey_error] if len(bands) == 1 else [_MIN_COLOUR_ERROR]
            )
            points.append(
                (epoch.mjd, values[0] - values[1:].sum(), np.linalg.norm([*errors, *extra_errors]))
            )
        if len(points) < 2:
            raise InputError(f"{name}: {failure_reason}")
        return self._interpolate(name, "magnitude", _average_by_night(np.array(sorted(points))))

    def _compute_photometry_columns(self) -> dict[str, Any]:
        bands = self.settings.bands
        has_light_curves = self.supernova.has_light_curves
        magnitude = (
            self._interpolate_light_curve(bands[1])
            if has_light_curves
            else self._interpolate_synthetic_photometry(bands[1:])
        )
        columns = {
            "magnitude": magnitude.table["value"],
            "magnitude_error": magnitude.table["error"],
        }
        if "colour" not in self.settings.terms:
            return columns
        colour = (
            self._interpolate_light_curve(bands[0])
            if has_light_curves
            else self._interpolate_synthetic_photometry(bands)
        )
        if has_light_curves:  # both bands' draws have the same explosion times
            colour = Interpolation(colour.phases, colour.draws - magnitude.draws, colour.points, 0)
        first, second = (
            (draws - draws.mean(0)) / draws.std(0) for draws in (magnitude.draws, colour.draws)
        )
        error = colour.table["error"].clip(_MIN_COLOUR_ERROR)
        covariance = (first * second).mean(0) * error * columns["magnitude_error"]
        return columns | {
            "colour": colour.table["value"],
            "colour_error": error,
            COVARIANCE_COLUMN: covariance,
        }

    def _tabulate(self) -> pd.DataFrame:
        columns = self._compute_photometry_columns()
        for term in (term for term in LINE_BY_TERM if term in self.settings.terms):
            unflagged = [
                row for row, _ in self.lines if row["quantity"] == term and not row["flag"]
            ]
            points = [(row["mjd"], row["value"], row["error"]) for row in unflagged]
            table = self._interpolate(LINE_BY_TERM[term], term, points).table
            columns |= {term: table["value"], f"{term}_error": table["error"]}
        extrapolated = [curve.table["extrapolated"] for curve in self.interpolations.values()]
        return pd.DataFrame(columns).assign(extrapolated=np.any(extrapolated, axis=0))


def _average_by_night(points: Floats) -> Floats:
    """Average each night's ``points``, rows of MJD, value and error sorted by date, by weight."""
    starts = np.flatnonzero(np.diff(points[:, 0], prepend=-np.inf) > _MAX_SAME_NIGHT_GAP)
    weights = points[:, 2:] ** -2
    total = np.add.reduceat(weights, starts)
    return np.hstack([np.add.reduceat(points[:, :2] * weights, starts) / total, total**-0.5])
