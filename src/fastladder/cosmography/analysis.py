"""Analyses of a distance curve: all tests at once, bias studies, and a polynomial baseline."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.polynomial import chebyshev
from numpy.typing import ArrayLike
from scipy import special

from fastladder.cosmography.agreement import (
    Agreement,
    MockTests,
    compute_unweighted_mean,
    compute_weighted_mean,
    mock_tests,
)
from fastladder.cosmography.curve import DistanceCurve
from fastladder.cosmography.distances import LN10, MAX_DISTANCES, Distances, as_redshifts
from fastladder.cosmography.lcdm import FlatLCDM
from fastladder.cosmography.lenses import Lenses
from fastladder.errors import InputError, require_choice
from fastladder.execution.threads import ProgressCallback, serial_blas
from fastladder.gp import Prediction
from fastladder.inference.fit import Fit
from fastladder.linalg.cholesky import Cholesky
from fastladder.provenance import Source, make_run_record
from fastladder.tables.frames import ResultTable
from fastladder.validation import Floats, as_count, as_seed

DISTANCE_KINDS = ("time_delay", "lens", "bao")
_DEFAULT_MOCK_COUNT = 100_000
_MAX_DEFAULT_MOCK_DISTANCES = 100

_CITATION = (
    "Pandey, Raveri & Jain, "
    "A model independent comparison of supernova and strong lensing cosmography"
)


@dataclass(frozen=True)
class Analysis:
    """The result of ``analyse``. Each dictionary is keyed by "time_delay", "lens" or "bao".

    Attributes
    ----------
    agreements
        The tests of each kind of distance.
    mocks
        The calibration of those tests on mocks.
    lcdm
        Flat Lambda-CDM fits to each kind of lens distance alone.
    """

    curve: DistanceCurve
    agreements: dict[str, Agreement]
    mocks: dict[str, MockTests]
    lcdm: dict[str, Fit]
    seed: int
    options: dict[str, Any]

    @property
    def local_h0(self) -> tuple[float, float]:
        """The calibration's H0 and error; if it has none, those of the calibrated supernovae."""
        return self.curve.local_h0

    def h0_tension(self, kind: str) -> float:
        """Return the difference of the lenses' flat Lambda-CDM H0 from ``local_h0``, in sigma."""
        return abs(self.lcdm[kind].tension(*self.local_h0))

    @property
    def sources(self) -> dict[str, Source]:
        """The ``Source`` of the "supernovae" and of each kind of distance."""
        distances = {kind: agreement.measured.source for kind, agreement in self.agreements.items()}
        return {"supernovae": self.curve.diagram.source, **distances}

    @property
    def source(self) -> Source:
        """The combined ``Source`` of all data, including those of a calibrating fit."""
        calibration = self.curve.diagram.calibration
        fit_source = calibration.fit_source if calibration else Source()
        all_sources = [*self.sources.values(), fit_source]
        return Source(
            name=", ".join(dict.fromkeys(source.name for source in self.sources.values())),
            credit=tuple(dict.fromkeys(paper for source in all_sources for paper in source.credit)),
            caution=fit_source.caution,
            simulated=any(source.simulated for source in all_sources),
            blinded=fit_source.blinded,
        )

    @property
    def provenance(self) -> dict[str, Any]:
        """The version, seed, options and data hashes that reproduce this analysis."""
        combined = self.source
        data: dict[str, Any] = {kind: source.to_dict() for kind, source in self.sources.items()}
        data["simulated"] = combined.simulated
        data |= Source(caution=combined.caution, blinded=combined.blinded).to_dict()
        cite = list(dict.fromkeys([_CITATION, *combined.credit]))
        return make_run_record(self.seed, options=self.options, data=data, cite=cite)

    def to_dict(self) -> dict[str, Any]:
        """Return all results as JSON values, with None for what was not measured."""
        record: dict[str, Any] = dict.fromkeys([*DISTANCE_KINDS, "sound_horizon"])
        for kind, agreement in self.agreements.items():
            record[kind] = agreement.to_dict()
            if kind in self.mocks:
                record[kind]["mocks"] = self.mocks[kind].to_dict()
            if kind in self.lcdm:
                record[kind]["H0"] = {
                    **self.lcdm[kind].h0._asdict(),
                    "tension": self.h0_tension(kind),
                }
            if horizon := agreement.sound_horizon:
                record["sound_horizon"] = {**horizon._asdict(), "tension": horizon.tension()}
        record["supernovae"] = {"count": len(self.curve.diagram), **self.curve.lcdm.to_dict()}
        return {**record, "curve": self.curve.describe(), "provenance": self.provenance}


def analyse(
    curve: DistanceCurve,
    lenses: Lenses | None = None,
    bao: Distances | None = None,
    *,
    extrapolate: bool = False,
    mocks: int | None = None,
    seed: int = 0,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
) -> Analysis:
    """Test lenses and BAO against the curve, calibrate the tests, and fit H0 to the lenses.

    Parameters
    ----------
    extrapolate
        Also test distances that lie beyond the supernovae.
    mocks
        The number of mocks; 0 for none. Default: 100,000 for each set of up to 100 distances.

    Returns
    -------
    Analysis
        The tests, mocks and fits, by kind of distance.
    """
    if not isinstance(lenses, Lenses | None):
        raise InputError(f"lenses must be Lenses or None, not {type(lenses).__name__}.")
    seed = as_seed(seed)
    mocks = None if mocks is None else as_count("mocks", mocks, minimum=0)
    distance_sets = [lenses.time_delay, lenses.lens, bao] if lenses else [bao]
    agreements, calibrations, fits = {}, {}, {}
    for distances in filter(None, distance_sets):
        kind = distances.kind
        agreements[kind] = agreement = Agreement(curve, distances, extrapolate=extrapolate)
        default_count = (
            _DEFAULT_MOCK_COUNT if len(agreement.measured) <= _MAX_DEFAULT_MOCK_DISTANCES else 0
        )
        if agreement.tests and (count := default_count if mocks is None else mocks):
            calibrations[kind] = mock_tests(agreement, count, seed, threads, progress=progress)
        if kind != "bao":
            fits[kind] = FlatLCDM(distances).fit(seed=seed, threads=threads, progress=progress)
    options = {"extrapolate": extrapolate, "mocks": mocks}
    return Analysis(curve, agreements, calibrations, fits, seed, options)


_INVERSE_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2  # its multiples fill an interval evenly
_MIN_FRACTIONAL_ERROR = 1e-4  # with zero error, the weights of a smooth curve are undefined


class Forecast(NamedTuple):
    """Biases at the threshold of detection.

    Attributes
    ----------
    constant
        The fractional bias of every distance that the amplitude test detects.
    slope
        The s in a factor exp(s (z_lens - mean z_lens)) that ``Agreement.trend`` detects. It is
        NaN for a single lens.
    slope_by_shape
        The s that the shape test detects, which spreads its power over all deviations.
    floor
        ``constant`` for lenses with errors of 0.01%: the limit set by the supernovae.
    plain_constant, plain_floor
        ``constant`` and ``floor`` for the paper's amplitude test, which is unweighted.
    """

    lenses: int
    precision: float
    sigma: float
    power: float
    constant: float
    slope: float
    slope_by_shape: float
    floor: float
    plain_constant: float
    plain_floor: float


def forecast_bias(
    curve: DistanceCurve,
    lenses: int,
    precision: float,
    *,
    kind: str = "time_delay",
    sigma: float = 3.0,
    power: float = 0.5,
    lens_redshifts: tuple[float, float] = (0.3, 0.75),
    source_redshifts: tuple[float, float] = (1.1, 1.8),
) -> Forecast:
    """Forecast the smallest biases detected at ``sigma`` in a fraction ``power`` of samples.

    Parameters
    ----------
    lenses
        The number of lenses. They fill ``lens_redshifts`` and ``source_redshifts`` evenly.
    precision
        Each distance's fractional error, such as 0.05.
    kind
        "time_delay" or "lens".

    Returns
    -------
    Forecast
        The detectable constant and redshift-dependent biases.
    """
    count = as_count("lenses", lenses, maximum=MAX_DISTANCES)
    require_choice("kind of distance", kind, ("time_delay", "lens"))
    if not 0 < precision < 1:
        raise InputError(f"precision is a fraction, such as 0.05, not {precision}.")
    if not (1 <= sigma <= 8 and 0.5 <= power < 1):
        raise InputError(f"sigma must be 1 to 8 and power 0.5 to under 1, not {sigma} and {power}.")
    lens_range, source_range = as_redshifts(lens_redshifts), as_redshifts(source_redshifts)
    if (
        len(lens_range) != 2
        or len(source_range) != 2
        or (kind == "time_delay" and source_range.min() <= lens_range.max())
    ):
        raise InputError(
            "lens_redshifts and source_redshifts must each be (low, high), with the sources "
            "beyond the lenses; got "
            f"{lens_redshifts} and {source_redshifts}."
        )
    indices = np.arange(count)
    z = np.interp((indices + 0.5) / count, (0, 1), lens_range)
    sources = np.interp((0.5 + indices * _INVERSE_GOLDEN_RATIO) % 1, (0, 1), source_range)
    rows = pd.DataFrame({"name": indices, "redshift": z, "source_redshift": sources})
    noise = np.eye(count) * (precision / LN10) ** 2
    agreement = Agreement(curve, Distances(kind, rows, np.zeros(count), noise))
    if len(agreement.measured) < count:
        raise InputError(
            f"The supernovae cover z = {curve.diagram.redshift.min():g} to "
            f"{curve.diagram.redshift.max():g}. Keep lens_redshifts and source_redshifts "
            "within that range."
        )

    def compute_detectable_shift(dof: int) -> float:
        """Return the square root of the non-centrality that is detected with this ``power``."""
        threshold = special.chdtri(dof, 2 * special.ndtr(-sigma))
        return math.sqrt(special.chndtrinc(threshold, dof, 1 - power))

    def compute_constant_bias(amplitude: tuple[float, float]) -> float:
        return 10 ** (compute_detectable_shift(1) * amplitude[1]) - 1

    min_noise = noise * min(_MIN_FRACTIONAL_ERROR / precision, 1) ** 2
    noiseless = Prediction(agreement.predicted.mean, agreement.predicted.covariance + min_noise)
    slope_error = agreement.trend[1] if agreement.trend else math.nan
    return Forecast(
        count,
        precision,
        sigma,
        power,
        constant=compute_constant_bias(compute_weighted_mean(agreement.differences)),
        slope=compute_detectable_shift(1) * slope_error,
        slope_by_shape=compute_detectable_shift(max(count - 1, 1)) * slope_error,
        floor=compute_constant_bias(compute_weighted_mean(noiseless)),
        plain_constant=compute_constant_bias(compute_unweighted_mean(agreement.differences)),
        plain_floor=compute_constant_bias(compute_unweighted_mean(noiseless)),
    )


Biases = Mapping[str, Mapping[str, Mapping[str, float]]]

# The cases of the paper. Its constant biases bring the H0 of its six lenses to Planck's.
BIASES: Biases = {
    "constant": {"time_delay": {"factor": 1.08}, "lens": {"factor": 1.15}},
    "redshift_dependent": {"time_delay": {"slope": 0.5}, "lens": {"slope": 0.5}},
    "inflated": {"time_delay": {"errors": 4.0}},
    "negative": {"time_delay": {"factor": 0.92}, "lens": {"factor": 0.85}},
}


def apply_bias(lenses: Lenses, bias: Mapping[str, Mapping[str, float]]) -> list[Distances]:
    """Return each kind of distance in ``lenses``, biased by its entry in ``bias``, if any."""
    for kind in bias:
        require_choice("kind of distance", kind, ("time_delay", "lens"))
    distance_sets = filter(None, (lenses.time_delay, lenses.lens))
    return [distances.biased(**bias.get(distances.kind, {})) for distances in distance_sets]


def bias_table(
    curve: DistanceCurve,
    lenses: Lenses,
    biases: Biases = BIASES,
    *,
    curves: Mapping[str, DistanceCurve] | None = None,
    extrapolate: bool = False,
) -> ResultTable:
    """Tabulate each test's tension for the "original" data and for each biased case.

    Parameters
    ----------
    biases
        The arguments of ``Distances.biased``, by case and then by kind of distance.
    curves
        Other curves to test against the unbiased lenses, by case: for example, of another
        calibration.

    Returns
    -------
    ResultTable
        Tensions in sigma, with a row per case. ``H0`` compares the time delays' flat Lambda-CDM
        fit with the calibration. The other columns are named like ``time_delay.amplitude``.
    """
    if not isinstance(lenses, Lenses):
        raise InputError(f"bias_table needs Lenses, not {type(lenses).__name__}.")
    other_curves = curves or {}
    names = ["original", *other_curves, *biases]
    if len(set(names)) < len(names):
        raise InputError(f"Case names in biases and curves must be unique; got {names}.")
    rows = {}
    for name in names:
        case_curve = other_curves.get(name, curve)
        row: dict[str, float] = {}
        for distances in apply_bias(lenses, biases.get(name, {})):
            if distances.kind == "time_delay":
                row["H0"] = abs(FlatLCDM(distances).fit().tension(*case_curve.local_h0))
            tests = Agreement(case_curve, distances, extrapolate=extrapolate).tests
            row |= {f"{distances.kind}.{test}": result.tension for test, result in tests.items()}
        rows[name] = row
    table = pd.DataFrame(list(rows.values()), index=pd.Index(names, name="case"))
    return ResultTable.from_source(table, curve.diagram.source)


MAX_POLYNOMIAL_DEGREE = 25


class PolynomialFit:
    """A generalised least-squares fit of a polynomial in ln z to ``curve.binned``.

    Its errors are too small between the bins and, at high degree, diverge beyond them.
    """

    @serial_blas
    def __init__(self, curve: DistanceCurve, degree: int) -> None:
        centres = curve.bins.centres
        self.degree = as_count("degree", degree, 0, min(MAX_POLYNOMIAL_DEGREE, len(centres) - 1))
        self._log_redshift_range = np.log(centres[[0, -1]])
        noise = Cholesky(curve.binned.covariance)
        design = noise.whiten(self._build_basis(centres))
        data = noise.whiten(curve.binned.mean)
        self._pseudo_inverse = np.linalg.pinv(design)
        self._coefficients = self._pseudo_inverse @ data
        self.chi2 = float(((data - design @ self._coefficients) ** 2).sum())

    def _build_basis(self, redshifts: Floats) -> Floats:
        limits = self._log_redshift_range
        x = 2 * (np.log(redshifts) - limits.mean()) / np.ptp(limits)
        return chebyshev.chebvander(x, self.degree)

    @serial_blas
    def residuals(self, redshifts: ArrayLike) -> Prediction:
        """Predict the modulus residuals in magnitudes, as ``DistanceCurve.residuals`` does."""
        basis = self._build_basis(as_redshifts(redshifts))
        covariance_sqrt = basis @ self._pseudo_inverse
        return Prediction(basis @ self._coefficients, covariance_sqrt @ covariance_sqrt.T)
