"""The flags that the ``fastladder type2`` commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import fastladder as fl
from fastladder.cli.options import (
    ColumnNames,
    add_option_flags,
    parse_column_map,
)
from fastladder.cli.output import show_progress
from fastladder.errors import InputError
from fastladder.options.base import get_text_declarations
from fastladder.options.type2 import Options
from fastladder.provenance import Source
lazy from fastladder.tables.column_log import ColumnLog
lazy from fastladder.type2 import Measurements, Model

CorrelatedNoiseFlag = Annotated[
    bool, Option("--correlated-noise", help="Fit a second, short kernel to the spectra's noise.")
]
MaskHostFlag = Annotated[bool, Option(help="Mask the host's narrow lines where detected.")]


@add_option_flags(get_text_declarations(Options))
class MethodOptions:
    """The flags that select the form of the standardised candle method."""

    classical: Annotated[bool, Option("--classical", help="Velocity and colour, no a/e.")] = False

    def get_model_options(self) -> dict[str, Any]:
        """Return the flags as keyword arguments of ``Model``."""
        options = Options.parse(
            {name: getattr(self, name) for name in get_text_declarations(Options)}
        )
        if not self.classical:
            return options
        if options["terms"] is not None:
            raise InputError("Pass --classical or --terms, not both.")
        return options | {"terms": list(fl.type2.CLASSICAL)}

    def get_selected_terms(self) -> list[str] | None:
        """Return the standardisation terms, or None for all that the sample has."""
        return self.get_model_options().get("terms")


@dataclass
class TableOptions(MethodOptions):
    """The flags that load a sample, cut it and define its model."""

    table: Annotated[
        str,
        Argument(
            help="A table in fastladder's or Sccala's format, dejaeger, or example (simulated)."
        ),
    ] = "example"
    columns: ColumnNames = None
    drop: Annotated[list[str] | None, Option(help="Exclude this supernova. May be repeated.")] = (
        None
    )
    calibrators: Annotated[
        str, Option(help="all, none (for an H0-free fit), or a method such as cepheid or trgb.")
    ] = "all"
    correlation: Annotated[
        float | None,
        Option(
            help="The correlation of the Hubble flow's magnitude and colour errors. "
            "Default: as for I, V - I."
        ),
    ] = None

    def build_model(self) -> Model:
        sample = fl.load_type2(
            self.table,
            terms=self.get_selected_terms(),
            correlation=self.correlation,
            columns=parse_column_map("columns", self.columns),
        )
        calibrators = {"all": True, "none": False}.get(self.calibrators, self.calibrators)
        sample = sample.select(drop=self.drop or (), calibrators=calibrators)
        return fl.type2.Model(sample, **self.get_model_options())


@dataclass
class RawDataOptions:
    """The flags that locate raw data and control their reduction."""

    folder: Annotated[
        Path | None, Argument(help="A directory with supernovae.csv. Default: a simulated example.")
    ] = None
    bands: Annotated[
        tuple[str, str], Option(help="The colour's two bands; the second is the magnitude's.")
    ] = ("V", "I")
    window: Annotated[tuple[float, float], Option(help="Use data at these phases.")] = (20.0, 60.0)
    correlated_noise: CorrelatedNoiseFlag = False
    extrapolate: Annotated[
        bool, Option("--extrapolate", help="Keep supernovae whose data do not bracket the phase.")
    ] = False
    mask_host: MaskHostFlag = True
    power_law: Annotated[
        bool,
        Option(help="Interpolate velocities about a power law, not about zero as Sccala does."),
    ] = True

    def make_source(self, measurements: Measurements) -> Source:
        history = {"columns": self._column_log_entries} if self.folder else {}
        return Source(
            str(self.folder or "example"), simulated=measurements.simulated, history=history
        )

    def measure(self, phases: Any, terms: list[str] | None, seed: int) -> Measurements:
        log = ColumnLog()
        if self.folder:
            supernovae = fl.load_type2_folder(self.folder, column_log=log)
        else:
            supernovae = fl.type2.simulate_observations()
        self._column_log_entries = log.get_entries()
        needs_passbands = any(supernova.needs_passbands for supernova in supernovae)
        with show_progress() as progress:
            return fl.type2.measure(
                supernovae,
                phases,
                terms=terms,
                bands=self.bands,
                passbands={band: fl.load_passband(band) for band in self.bands if needs_passbands},
                window=self.window,
                correlated_noise=self.correlated_noise,
                extrapolate=self.extrapolate,
                mask_host=self.mask_host,
                power_law=self.power_law,
                seed=seed,
                progress=progress,
            )
