"""Measure the fit's table from raw data, at one phase or at many."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fastladder.errors import InputError, format_names, require_choice
from fastladder.execution.threads import ProgressCallback, report_progress
from fastladder.inference.variants import fit_models
from fastladder.options.type2 import TERMS
from fastladder.type2.model import Model
from fastladder.type2.reduction.interpolation import DEFAULT_PHASE_WINDOW, as_phases
from fastladder.type2.reduction.spectrum import Passband
from fastladder.type2.reduction.supernova import Reduction, ReductionSettings, Supernova
from fastladder.type2.sample import Sample, as_terms
from fastladder.type2.variants import summarise_candle_fit
from fastladder.validation import Floats, as_seed

_LINE_COLUMNS = [
    "name",
    "spectrum",
    "mjd",
    "phase",
    "quantity",
    "value",
    "error",
    "flag",
    "host_masked",
]
_MIN_FLOW_COUNT = 3  # supernovae in the Hubble flow, for a phase to be fitted


@dataclass(frozen=True, repr=False)
class Measurements:
    """The result of ``measure``. Its methods need ``phase`` only if there are several phases."""

    reductions: list[Reduction]
    phases: Floats

    @property
    def simulated(self) -> bool:
        return any(reduction.supernova.columns.get("simulated") for reduction in self.reductions)

    @property
    def lines(self) -> pd.DataFrame:
        """A row per line fit. One with a ``flag`` was not used."""
        rows = [row for reduction in self.reductions for row, _ in reduction.lines]
        return pd.DataFrame(rows, columns=_LINE_COLUMNS)

    def _resolve_phase(self, phase: float | None) -> float:
        phase = self.phases[0] if phase is None and len(self.phases) == 1 else phase
        require_choice("phase", phase, self.phases.tolist())
        return float(phase or 0.0)

    def _get_exclusion_reason(self, reduction: Reduction, phase: float) -> str:
        """Return why a supernova is excluded at ``phase``, or "" if it is included."""
        if reduction.table is None or reduction.settings.extrapolate:
            return reduction.error_message
        tables = {name: curve.table for name, curve in reduction.interpolations.items()}
        extrapolated = [name for name, table in tables.items() if table.at[phase, "extrapolated"]]
        return (
            f"{format_names(extrapolated)}: the points do not bracket day {phase:g}"
            if extrapolated
            else ""
        )

    def left_out(self, phase: float | None = None) -> dict[str, str]:
        """Return the reason why each supernova is missing from ``table(phase)``, by name."""
        day = self._resolve_phase(phase)
        reasons = {
            reduction.supernova.name: self._get_exclusion_reason(reduction, day)
            for reduction in self.reductions
        }
        return {name: reason for name, reason in reasons.items() if reason}

    def table(self, phase: float | None = None) -> pd.DataFrame:
        """Return the table that ``Sample.from_table`` and ``fastladder type2 fit`` read."""
        day = self._resolve_phase(phase)
        excluded = self.left_out(phase)
        return pd.DataFrame(
            {
                "name": reduction.supernova.name,
                **reduction.supernova.columns,
                "phase": day,
                **reduction.table.loc[day],
            }
            for reduction in self.reductions
            if reduction.table is not None and reduction.supernova.name not in excluded
        )

    def sample(self, phase: float | None = None) -> Sample:
        """Return the ``Sample`` of the supernovae that are measured at ``phase``."""
        table = self.table(phase)
        if table.empty:
            name, reason = next(iter(self.left_out(phase).items()))
            raise InputError(f"No supernova is measured at this phase. For {name}, {reason}")
        return Sample.from_table(table.set_index(table["name"]))

    def __repr__(self) -> str:
        return f"<Measurements: {len(self.reductions)} supernovae, {len(self.phases)} phases>"


def _require_flux_frame(supernova: Supernova) -> None:
    ambiguous_labels = [
        epoch.label for epoch in supernova.spectra if epoch.flux_calibrated and epoch.flux_in_doubt
    ]
    if ambiguous_labels and supernova.needs_passbands:
        raise InputError(
            f"The magnitudes of {supernova.name} come from spectra in the rest frame "
            f"({format_names(ambiguous_labels)}). Set their flux_frame in the table of spectra: "
            "observer if only their wavelengths were shifted, "
            "or rest if their flux was also multiplied by 1 + z."
        )


def measure(
    supernovae: Sequence[Supernova],
    phases: ArrayLike = 30.0,
    *,
    terms: str | Iterable[str] | None = None,
    bands: tuple[str, str] = ("V", "I"),
    passbands: Mapping[str, Passband] | None = None,
    window: tuple[float, float] = DEFAULT_PHASE_WINDOW,
    correlated_noise: bool = False,
    extrapolate: bool = False,
    mask_host: bool = True,
    power_law: bool = True,
    seed: int = 0,
    progress: ProgressCallback | None = None,
) -> Measurements:
    """Fit every spectrum's lines, and interpolate them and the magnitudes to rest-frame phases.

    Parameters
    ----------
    terms
        Which of "velocity", "colour" and "ae" to measure. Default: all.
    bands
        The colour is the first minus the second, and the magnitude is the second.
    passbands
        By band, for supernovae whose magnitudes come from their spectra.
    window
        Only data between these phases are used.
    extrapolate
        Keep supernovae whose data do not bracket a phase.
    correlated_noise, mask_host, power_law
        As for ``fit_line`` and ``interpolate``.

    Returns
    -------
    Measurements
        The line fits, and a table of observables for each phase.
    """
    names = pd.Index([supernova.name for supernova in supernovae])
    if names.empty or names.has_duplicates:
        raise InputError(
            f"supernovae must be non-empty, with distinct names; "
            f"duplicates: {list(names[names.duplicated()])}."
        )
    passbands = passbands or {}
    for supernova in supernovae:
        if supernova.needs_passbands and not set(bands) <= set(passbands):
            raise InputError(
                f"{supernova.name} has no light curves, so passbands needs {' and '.join(bands)}."
            )
        if supernova.window:
            as_phases(supernova.window, supernova.window)
        _require_flux_frame(supernova)
    days = as_phases(phases, window)
    terms = as_terms(TERMS if terms is None else terms)
    settings = ReductionSettings(
        days,
        window,
        terms,
        bands,
        passbands,
        correlated_noise,
        extrapolate,
        mask_host,
        power_law,
        as_seed(seed),
    )
    reductions = [
        Reduction(supernova, settings)
        for supernova in report_progress(supernovae, "Measuring", progress)
    ]
    return Measurements(reductions, days)


@dataclass(frozen=True, repr=False)
class PhaseScan:
    """The result of ``phase_scan``.

    ``table`` has a row per phase, in the columns of ``variants``. ``hubble_flow`` is the number
    of Hubble-flow supernovae that are measured at any phase.
    """

    table: pd.DataFrame
    hubble_flow: int
    simulated: bool = False

    def spread(self) -> pd.DataFrame:
        """Summarise the median H0 over the phases with two thirds, and all, of the Hubble flow."""
        h0, flow_counts = self.table.reindex(columns=["H0", "hubble_flow"]).to_numpy(float).T
        rows = {}
        for name, min_count in (
            ("two thirds", 2 * self.hubble_flow / 3),
            ("all", self.hubble_flow),
        ):
            values = pd.Series(h0[flow_counts >= min_count])
            rows[name] = values.count(), values.std(), values.min(), values.max()
        table = pd.DataFrame.from_dict(rows, orient="index", columns=["phases", "sd", "min", "max"])
        return table.assign(range=table["max"] - table["min"]).rename_axis("hubble_flow_kept")

    def __repr__(self) -> str:
        return f"<PhaseScan: {len(self.table)} phases>"


def phase_scan(
    measurements: Measurements,
    draws: int = 4000,
    seed: int = 0,
    threads: int | None = None,
    *,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> PhaseScan:
    """Refit at each phase, with its own supernovae and pivots; ``options`` go to ``Model``.

    A phase is skipped if it has fewer than three supernovae in the Hubble flow, or no calibrator
    although another phase has one.
    """
    days = [day for day in measurements.phases.tolist() if not measurements.table(day).empty]
    samples = {day: measurements.sample(day) for day in days}
    has_calibrators = any(sample.calibrator.any() for sample in samples.values())
    models = {
        day: Model(sample, **options)
        for day, sample in samples.items()
        if (~sample.calibrator).sum() >= _MIN_FLOW_COUNT
        and sample.calibrator.any() == has_calibrators
    }
    if not models:
        raise InputError(
            f"No phase has {_MIN_FLOW_COUNT} supernovae in the Hubble flow and, if the sample has "
            "any, a calibrator."
        )
    flow_names = np.unique(np.concatenate([s["name"][~s.calibrator] for s in samples.values()]))
    table = fit_models(models, summarise_candle_fit, draws, seed, threads, progress).rename_axis(
        "phase"
    )
    return PhaseScan(table, len(flow_names), measurements.simulated)
