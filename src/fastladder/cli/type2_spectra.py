"""The ``fastladder type2`` commands that start from spectra and light curves."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option
lazy import numpy as np

import fastladder as fl
from fastladder.cli.options import (
    Draws,
    Seed,
    Threads,
    make_columns_option,
    make_command,
    parse_column_map,
)
from fastladder.cli.output import (
    Output,
    format_table,
    format_table_with_notes,
    show_progress,
    to_records,
)
from fastladder.cli.type2_options import (
    CorrelatedNoiseFlag,
    MaskHostFlag,
    MethodOptions,
    RawDataOptions,
)
from fastladder.errors import InputError
from fastladder.formatting import format_data_lines
from fastladder.provenance import Source, make_run_record
lazy from fastladder.files import compute_sha256
lazy from fastladder.tables.column_log import ColumnLog
lazy from fastladder.type2 import Measurements, PhaseScan


@make_command
def fit_lines(
    spectrum: Annotated[Path, Argument(help="Text or FITS: wavelength, flux and any error.")],
    redshift: Annotated[float, Option(help="Heliocentric; 0 for a spectrum in the rest frame.")],
    output: Output,
    lines: Annotated[Literal["hbeta", "halpha", "both"], Option(help="The lines to fit.")] = "both",
    columns: Annotated[list[str] | None, make_columns_option("the spectrum")] = None,
    medium: Annotated[
        Literal["air", "vacuum"] | None,
        Option(help="Of the file's wavelengths. Default: what the file declares, or else air."),
    ] = None,
    correlated_noise: CorrelatedNoiseFlag = False,
    mask_host: MaskHostFlag = True,
    seed: Seed = 0,
) -> None:
    """Measure the H-beta velocity and H-alpha's a/e in one spectrum."""
    log = ColumnLog()
    observed = fl.read_spectrum(
        spectrum, parse_column_map("columns", columns), medium=medium, column_log=log
    )
    rest_frame_spectrum = observed.in_rest_frame(redshift)
    data = {"name": spectrum.name, "sha256": compute_sha256(spectrum), "columns": log.get_entries()}
    fits = {
        name: fl.type2.fit_line(
            rest_frame_spectrum,
            name,
            correlated_noise=correlated_noise,
            mask_host=mask_host,
            seed=seed,
        )
        for name in (("hbeta", "halpha") if lines == "both" else (lines,))
    }
    options = {"redshift": redshift, "correlated_noise": correlated_noise, "mask_host": mask_host}
    record = {"provenance": make_run_record(seed, options=options, data=data)}
    text = format_data_lines(data)
    for name, line_fit in fits.items():
        record[name] = {"velocity": line_fit.velocity._asdict(), "flags": line_fit.flags}
        record[name]["masked"] = line_fit.masked
        text.append(
            f"{name}: velocity {line_fit.velocity.q50:.0f} ± {line_fit.velocity.sd:.0f} km/s"
        )
        if name == "halpha":
            record[name]["ae"] = line_fit.ae._asdict()
            text[-1] += f", a/e {line_fit.ae.q50:.4f} ± {line_fit.ae.sd:.4f}"
        if line_fit.masked:
            text[-1] += "; narrow host lines masked"
        text[-1] += "".join(f"; BAD FIT: {flag}" for flag in line_fit.flags)
    titled_fits = [(spectrum.name, line_fit) for line_fit in fits.values()]
    output.write_output(
        record, "\n".join(text), lambda: {"lines.png": fl.plots.type2.line_fits(titled_fits)}
    )


def _make_provenance(
    raw: RawDataOptions, source: Source, seed: int, **extra_options: Any
) -> dict[str, Any]:
    options = {name: value for name, value in asdict(raw).items() if name != "folder"}
    data = source.to_dict() | {"simulated": source.simulated}
    return make_run_record(seed, options=options | extra_options, data=data)


def _plot_reductions(measurements: Measurements) -> dict[str, Any]:
    """Return two figures per supernova, numbered because a name may be invalid in a path."""
    figures = {}
    for number, reduction in enumerate(measurements.reductions, 1):
        title = "{name}, day {phase:.1f}, {spectrum}"
        fits = [
            (title.format(**row), line_fit) for row, line_fit in reduction.lines[:60] if line_fit
        ]
        if fits:
            figures[f"lines_{number:03}.png"] = fl.plots.type2.line_fits(
                fits, measurements.simulated
            )
        if reduction.interpolations:
            figure = fl.plots.type2.interpolation(measurements, reduction.supernova.name)
            figures[f"phases_{number:03}.png"] = figure
    return figures


@make_command
def measure_sample(
    raw: RawDataOptions,
    output: Output,
    phase: Annotated[float, Option(help="Rest-frame days after the explosion.")] = 30.0,
    classical: Annotated[bool, Option("--classical", help="Do not measure a/e.")] = False,
    figures: Annotated[bool, Option(help="With --out, draw line fits and interpolations.")] = True,
    seed: Seed = 0,
) -> None:
    """Reduce spectra and light curves to the input table of a fit.

    --out writes it as table.csv.
    """
    measurements = raw.measure(phase, list(fl.type2.CLASSICAL) if classical else None, seed)
    measurements.sample()  # raises for a table that no fit could use, such as an empty one
    table = measurements.table()
    lines = measurements.lines
    excluded = measurements.left_out()
    source = raw.make_source(measurements)
    flagged = lines[lines["flag"] != ""]
    record = {"table": table.to_dict("records"), "left_out": excluded}
    record |= {
        "flagged": flagged.to_dict("records"),
        "provenance": _make_provenance(raw, source, seed),
    }
    displayed_table = table.set_index("name").filter(
        regex="^(magnitude|colour|velocity|ae)(_error)?$"
    )
    text = [format_table(displayed_table, 3, velocity=".0f", velocity_error=".0f"), ""]
    text += format_data_lines(source)
    if masked := lines.loc[lines["host_masked"], "spectrum"].nunique():
        text.append(f"Narrow host lines masked in {masked} spectra")
    text += ["Not used: {spectrum}, {quantity}: {flag}".format(**row) for row in record["flagged"]]
    text += [f"Left out: {name}: {reason}" for name, reason in excluded.items()]

    def build_files() -> dict[str, Any]:
        return {
            "table.csv": table,
            "lines.csv": lines,
            **(_plot_reductions(measurements) if figures else {}),
        }

    output.write_output(record, "\n".join(text), build_files)


@make_command
def scan_phases(
    raw: RawDataOptions,
    method: MethodOptions,
    output: Output,
    step: Annotated[float, Option(help="Days between phases, across the window.")] = 1.0,
    with_classical: Annotated[
        bool, Option("--with-classical", help="Also scan without a/e, to compare.")
    ] = False,
    draws: Draws = 4000,
    seed: Seed = 0,
    threads: Threads = None,
) -> None:
    """Rebuild the table and refit at every phase."""
    if not 0.5 <= step <= 200:
        raise InputError(f"--step must be 0.5 to 200 days, not {step}.")
    if with_classical and "ae" not in (method.get_selected_terms() or ["ae"]):
        raise InputError("--with-classical compares with a scan that uses a/e; this one does not.")
    first, last = np.clip(raw.window, 0, 200)
    measurements = raw.measure(
        np.arange(first, last + 1e-9, step).clip(max=last), method.get_selected_terms(), seed
    )
    options_by_label = {"Extended": method.get_model_options()}
    if with_classical:
        terms = [term for term in method.get_selected_terms() or fl.type2.CLASSICAL if term != "ae"]
        options_by_label["Classical"] = method.get_model_options() | {"terms": terms}
    with show_progress() as progress:
        scans = {
            label: fl.type2.phase_scan(
                measurements, draws, seed, threads, progress=progress, **options
            )
            for label, options in options_by_label.items()
        }
    result = scans["Extended"]
    record = _serialise_scan(result)
    lines = _format_scan(result)
    if classical := scans.get("Classical"):
        record["classical"] = _serialise_scan(classical)
        lines += ["Without a/e:", *_format_scan(classical)]
    source = raw.make_source(measurements)
    record["provenance"] = _make_provenance(raw, source, seed, **method.get_model_options())
    first_model = fl.type2.Model(
        measurements.sample(result.table.index[0]), **method.get_model_options()
    )
    record["assumptions"] = first_model.describe()["assumptions"]
    lines += [*format_data_lines(source), "At the first phase:", *record["assumptions"]]

    def build_files() -> dict[str, Any]:
        files = {"phases.csv": result.table, "phase_scan.png": fl.plots.type2.phase_scan(result)}
        if classical:
            files["classical_phases.csv"] = classical.table
            files["compare_scans.png"] = fl.plots.type2.compare_scans(scans)
        return files

    output.write_output(record, "\n".join(lines), build_files)


def _serialise_scan(result: PhaseScan) -> dict[str, Any]:
    return {"phases": to_records(result.table), "spread": to_records(result.spread())}


def _format_scan(result: PhaseScan) -> list[str]:
    spread = format_table(result.spread(), 2)
    return [format_table_with_notes(result.table, 3), "", "The median H0 over phases:", spread, ""]
