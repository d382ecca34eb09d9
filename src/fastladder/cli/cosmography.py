"""The ``cosmography`` command."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option
lazy import numpy as np
lazy import pandas as pd

from fastladder.cli.cosmography_text import (
    format_analysis,
    format_bias_table,
    format_forecast,
    format_lcdm_fit,
)
from fastladder.cli.options import (
    ColumnNames,
    Seed,
    Threads,
    make_columns_option,
    make_command,
    parse_column_map,
)
from fastladder.cli.output import Output, show_progress
from fastladder.errors import InputError
from fastladder.options.loading import ColumnCuts
from fastladder.provenance import make_run_record
from fastladder.tables.results import RECORD_FILENAME
lazy from fastladder.cosmography import (
    Analysis,
    AnchorError,
    DistanceCurve,
    Distances,
    FlatLCDM,
    HubbleDiagram,
    Lenses,
    Supernovae,
    analyse,
    bias_table,
    forecast_bias,
)
lazy from fastladder.cosmography.analysis import DISTANCE_KINDS
lazy from fastladder.datasets.loading import load_bao, load_lenses, load_supernovae
lazy from fastladder.plots.cosmography import bias_tensions, biased_distances, cosmography_figures
lazy from fastladder.tables.frames import ResultTable

OptionalFloatPair = tuple[float, float] | None
_TRGB_H0 = (69.8, 1.9)  # Freedman et al. 2019


@dataclass
class SupernovaOptions:
    """A sample of supernovae, and its calibration."""

    supernovae: Annotated[
        str, Argument(help="pantheon, pantheon_plus, example (simulated), or a table.")
    ] = "pantheon"
    covariance: Annotated[Path | None, Option(help="Your table's total covariance.")] = None
    inverse_covariance: Annotated[
        Path | None, Option(help="The inverse of your table's total covariance.")
    ] = None
    systematics: Annotated[
        Path | None, Option(help="A covariance to add to your table's errors.")
    ] = None
    columns: ColumnNames = None
    keep: Annotated[
        list[str] | None,
        Option(metavar="COLUMN=A,B|LOW:HIGH", help="Cut your table and matrix. May be repeated."),
    ] = None
    h0: Annotated[
        OptionalFloatPair,
        Option(
            metavar="VALUE ERROR",
            help="Calibrate by H0. Default: the sample's calibrators, else 74.03 1.42.",
        ),
    ] = None
    magnitude: Annotated[
        OptionalFloatPair,
        Option(metavar="VALUE ERROR", help="Calibrate by the absolute magnitude."),
    ] = None
    fit: Annotated[
        Path | None, Option(help="Calibrate by a fit: its --out directory, or its saved --json.")
    ] = None
    anchor: Annotated[
        Literal["curve", "lcdm"] | None,
        Option(help="What an H0 fixes: the curve at z = 0 (default), or a flat LCDM fit."),
    ] = None

    @cached_property
    def uncalibrated_sample(self) -> Supernovae:
        return load_supernovae(
            self.supernovae,
            covariance=self.covariance,
            inverse_covariance=self.inverse_covariance,
            systematics=self.systematics,
            columns=parse_column_map("columns", self.columns),
            keep=ColumnCuts().parse("--keep", self.keep) if self.keep else None,
        )

    def build_hubble_diagram(self) -> HubbleDiagram:
        record = _read_fit_record(self.fit) if self.fit else None
        return self.uncalibrated_sample.calibrate(
            record, h0=self.h0, magnitude=self.magnitude, anchor=self.anchor
        )


def _read_fit_record(path: Path) -> Any:
    path = path / RECORD_FILENAME if path.is_dir() else path
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not the JSON record of a fit: {error}.") from None


@dataclass
class DistanceOptions:
    """The distances to test."""

    lenses: Annotated[
        str | None, Option(help="h0licow (default), tdcosmo, example, none, or a table.")
    ] = None
    lens_columns: Annotated[list[str] | None, make_columns_option("your lenses")] = None
    lens_redshifts: Annotated[
        OptionalFloatPair,
        Option(metavar="LENS SOURCE", help="If your table is one lens's posterior samples."),
    ] = None
    bao: Annotated[
        str | None, Option(help="dr12 (default), dr16, desi, example, none, or a table.")
    ] = None
    bao_columns: Annotated[list[str] | None, make_columns_option("your BAO table")] = None
    bao_covariance: Annotated[Path | None, Option(help="The covariance of your BAO table.")] = None
    bao_fiducial: Annotated[
        float | None, Option(help="If your BAO values are D_M in Mpc: their sound horizon.")
    ] = None

    def load_distances(self, simulated: bool) -> tuple[Lenses | None, Distances | None]:
        lenses = self.lenses or ("example" if simulated else "h0licow")
        bao = self.bao or ("example" if simulated else "dr12")
        options: dict[str, Any] = {"covariance": self.bao_covariance, "fiducial": self.bao_fiducial}
        options["columns"] = parse_column_map("bao-columns", self.bao_columns)
        columns = parse_column_map("lens-columns", self.lens_columns)
        return (
            None
            if lenses.lower() == "none"
            else load_lenses(lenses, columns=columns, redshifts=self.lens_redshifts),
            None if bao.lower() == "none" else load_bao(bao, **options),
        )


@make_command
def run_cosmography(
    sample: SupernovaOptions,
    distances: DistanceOptions,
    output: Output,
    kernel: Annotated[
        Literal["rational_quadratic", "matern92", "squared_exponential"],
        Option(help="The kernel of the Gaussian process."),
    ] = "rational_quadratic",
    method: Annotated[
        Literal["marginal", "binned"] | None,
        Option(help="Default: binned, the paper's, for Pantheon or with --bins; else marginal."),
    ] = None,
    bins: Annotated[
        int | None, Option(help="The number of bins. Default: the release's, else up to 40.")
    ] = None,
    extrapolate: Annotated[
        bool, Option("--extrapolate", help="Also test distances beyond the supernovae.")
    ] = False,
    mocks: Annotated[
        int | None,
        Option(
            metavar="N",
            parser=float,
            help="The number of mocks; 0 for none. Default: 1e5, for up to 100 distances.",
        ),
    ] = None,
    forecast: Annotated[
        tuple[int, float] | None,
        Option(
            metavar="LENSES PRECISION",
            help="Forecast the bias detectable with, for example, 40 lenses of precision 0.05.",
        ),
    ] = None,
    biases: Annotated[
        bool, Option("--biases", help="Repeat the lenses' tests with injected biases.")
    ] = False,
    other_h0: Annotated[
        tuple[float, float],
        Option(metavar="VALUE ERROR", help="The calibration of one additional row of --biases."),
    ] = _TRGB_H0,
    seed: Seed = 0,
    threads: Threads = None,
) -> None:
    """Test calibrated supernovae against lenses and BAO, with no cosmological model."""
    lenses, bao = distances.load_distances(simulated=sample.supernovae.lower() == "example")
    if biases and not lenses:
        raise InputError("--biases needs lenses.")
    diagram = sample.build_hubble_diagram()
    try:
        curve = DistanceCurve(diagram, kernel, method=method, bins=bins)
    except AnchorError as error:
        if lenses or bao or forecast:
            raise
        _write_lcdm_output(diagram, str(error), output)
        return
    bias_forecast = forecast_bias(curve, *forecast) if forecast else None
    with show_progress() as progress:
        execution_options: dict[str, Any] = {"seed": seed, "threads": threads, "progress": progress}
        analysis = analyse(
            curve, lenses, bao, extrapolate=extrapolate, mocks=mocks, **execution_options
        )
    record = analysis.to_dict()
    lines = format_analysis(analysis)
    if bias_forecast:
        record["forecast"] = bias_forecast._asdict()
        lines.append(format_forecast(bias_forecast))
    table = None
    if biases and lenses:
        other_diagram = sample.uncalibrated_sample.calibrate(h0=other_h0, anchor=sample.anchor)
        name = "H0 = {:g} ± {:g}".format(*other_h0)
        curves = {}
        with suppress(AnchorError):  # the other rows need no H0
            curves[name] = DistanceCurve(other_diagram, kernel, method=method, bins=bins)
        tensions = bias_table(curve, lenses, curves=curves, extrapolate=extrapolate)
        table = ResultTable.from_source(tensions, analysis.source)
        record["biases"] = table.to_dict("index")
        lines += format_bias_table(table)

    def build_files() -> dict[str, Any]:
        files = _build_output_files(analysis)
        if table is not None and lenses:
            files["biases.csv"] = table.reset_index()
            if any(agreement.amplitudes for agreement in analysis.agreements.values()):
                files["biases.png"] = biased_distances(curve, lenses, extrapolate=extrapolate)
                files["tensions.png"] = bias_tensions(table)
        return files

    output.write_output(record, "\n".join(lines), build_files)


def _write_lcdm_output(diagram: HubbleDiagram, error_message: str, output: Output) -> None:
    """Write the flat LCDM fit alone, for supernovae that yield no curve and need none."""
    best = FlatLCDM(diagram).best_fit()
    record = {
        **dict.fromkeys([*DISTANCE_KINDS, "sound_horizon", "curve"]),
        "supernovae": {"count": len(diagram), **best.to_dict()},
        "refusal": error_message,
        "provenance": make_run_record(None, data={"supernovae": diagram.source.to_dict()}),
    }
    lines = [*format_lcdm_fit(diagram, best, diagram.source), f"No distance curve. {error_message}"]
    output.write_output(record, "\n".join(lines))


def _build_output_files(analysis: Analysis) -> dict[str, Any]:
    redshifts = analysis.curve.diagram.redshift
    curve = analysis.curve.predict(np.geomspace(redshifts.min(), redshifts.max(), 400))
    table = pd.DataFrame({"redshift": curve.redshift, "log_D_M": curve.mean, "sd": curve.sd})
    return {
        "curve.csv": table,
        **{f"{kind}.csv": agreement.table for kind, agreement in analysis.agreements.items()},
        **{f"{name}.png": figure for name, figure in cosmography_figures(analysis).items()},
    }
