"""The ``type2`` command group, and its commands that read a table of supernovae."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option, Typer

import fastladder as fl
from fastladder.cli import type2_spectra
from fastladder.cli.options import Draws, Seed, Threads, make_command
from fastladder.cli.output import (
    Output,
    format_fit,
    format_table,
    format_table_with_notes,
    show_progress,
    to_records,
)
from fastladder.cli.type2_options import (
    TableOptions,
)
from fastladder.formatting import format_record_lines
from fastladder.provenance import Source, make_run_record
lazy from fastladder.datasets.type2_files import read_external_sample
lazy from fastladder.files import compute_sha256
lazy from fastladder.plots.style import MissingPlotDataError
lazy from fastladder.type2 import CandleFit, Model
lazy from fastladder.type2.parameters import Role

app = Typer(help="Type II-P supernovae: from spectra to H0.", no_args_is_help=True)

HubbleFlowCount = Annotated[int, Option(help="The number of supernovae in the Hubble flow.")]
CalibratorCount = Annotated[int, Option(help="The number of calibrators.")]


def _format_model(model: Model) -> list[str]:
    """Return lines that describe the data and the model's assumptions."""
    record = model.describe()
    return [*format_record_lines(record), *record["assumptions"]]


def _plot_fit_figures(result: CandleFit) -> dict[str, Any]:
    plots = fl.plots.type2
    figures = {}
    for plot_function in (
        plots.hubble_diagram,
        fl.plots.corner,
        plots.calibrators,
        plots.distributions,
    ):
        with suppress(MissingPlotDataError):
            figures[f"{plot_function.__name__}.png"] = plot_function(result)
    return figures


def _format_fit_notes(result: CandleFit) -> list[str]:
    model = result.model
    lines = [f"Model: {model.title}"]
    if pivots := ", ".join(f"{term} {value:.4g}" for term, value in model.pivots.items()):
        lines.append(f"Pivots: {pivots}")
    if model.form.hierarchical and "velocity" in model.form.terms:
        lines.append("The velocities' mean and width are in 10,000 km/s")
    for part, statistics in result.quality().items():
        lines.append(f"{part.replace('_', ' ').capitalize()}: {statistics['count']}")
        if statistics["residual_sd"] is not None:
            lines[-1] += ", residuals' sd {residual_sd:.3f} mag".format(**statistics)
            if model.form.terms:
                lines[-1] += ", from {raw_sd:.3f}".format(**statistics)
    lines.append(f"MSE = {result.mse:.4f} mag^2")
    if not model.h0_parameter:
        lines.append("H0 needs both calibrators and a Hubble flow, so it is not fitted")
    elif model.sample.truth:
        lines.append(f"Simulated with H0 = {model.sample.truth['H0']:g}")
    return lines


@app.command("fit")
@make_command
def fit_sample(
    options: TableOptions,
    output: Output,
    draws: Draws = 10_000,
    sampler: Annotated[
        Literal["auto", "nuts", "emcee"],
        Option(help="auto uses importance resampling where it is safe."),
    ] = "auto",
    seed: Seed = 0,
    threads: Threads = None,
) -> None:
    """Fit the standardised candle method to a table of supernovae."""
    model = options.build_model()
    with show_progress() as progress:
        result = model.fit(draws, seed, threads, progress=progress, sampler=sampler)

    text = format_fit(
        result,
        _format_fit_notes(result),
        hidden=model.likelihood.get_parameter_names(Role.HOST_OFFSET),
    )
    output.write_fit_output(result, text, lambda: _plot_fit_figures(result))


@app.command("bootstrap")
@make_command
def run_bootstrap(
    options: TableOptions,
    output: Output,
    max_multisets: Annotated[
        int, Option(help="Above this number of multisets, sample them.")
    ] = 2_000_000,
    samples: Annotated[int, Option(help="The sample size for each weighting.")] = 20_000,
    seed: Seed = 0,
    threads: Threads = None,
) -> None:
    """Resample the calibrators: H0 for every multiset."""
    model = options.build_model()
    with show_progress() as progress:
        result = fl.type2.bootstrap(
            model, seed, threads, max_multisets=max_multisets, samples=samples, progress=progress
        )
    record = result.to_dict()
    coverage = "All" if result.exhaustive else "A sample of"
    lines = [format_table(result.summary(), 3), "", *_format_model(model)]
    lines.append(f"{coverage} {len(result.h0):,} multisets of {len(result.names)} calibrators")
    if result.fit.sampled:
        lines.append(
            "{refitted:,} refitted; effective draws at least {min_ess:.0f}".format(**record)
        )
    lines.append("Equal weights are Sccala's; they overstate the spread")
    errors = record["errors"]
    error_template = "{calibrators:.2f} from resampling, {hubble_flow:.2f} from the Hubble flow"
    if errors["common"]:
        error_template += ", {common:.2f} common to the distances"
    h0 = f"{record['H0']['mean']:.2f} ± {errors['total']:.2f}"
    lines.append(f"\nH0 = {h0} km/s/Mpc ({error_template.format(**errors)})")

    def build_files() -> dict[str, Any]:
        return {"multisets.csv": result.table(), "bootstrap.png": fl.plots.type2.bootstrap(result)}

    output.write_output(record, "\n".join(lines), build_files)


@app.command("variants")
@make_command
def tabulate_variants(
    options: TableOptions,
    output: Output,
    without: Annotated[
        list[str] | None, Option(help="Add a variant without this supernova. May be repeated.")
    ] = None,
    draws: Draws = 10_000,
    seed: Seed = 0,
    threads: Threads = None,
) -> None:
    """Fit the model under each alternative option and cut."""
    model = options.build_model()
    with show_progress() as progress:
        models = fl.type2.standard_variants(model, without or ())
        table = fl.type2.variants(models, draws, seed, threads, progress=progress)
    record = {
        "variants": to_records(table),
        "provenance": make_run_record(seed, **model.describe()),
    }
    lines = [format_table_with_notes(table, 3), "", *_format_model(model)]
    lines.append("The variants share their data, so their spread is not a systematic error")
    output.write_output(record, "\n".join(lines), lambda: {"variants.csv": table})


@app.command("compare")
@make_command
def compare_samples(
    options: TableOptions,
    output: Output,
    against: Annotated[
        Path | None,
        Option(help="Test both against this table of velocity, colour, ae or absolute_magnitude."),
    ] = None,
    seed: Seed = 0,
    threads: Threads = None,
) -> None:
    """K-S tests of the calibrators against the Hubble flow, or of both against other data."""
    external_sample = read_external_sample(against) if against else None
    with show_progress() as progress:
        result = options.build_model().fit(seed=seed, threads=threads, progress=progress)
    provenance = result.provenance
    if against:
        table = fl.type2.compare_with(result, external_sample)
        provenance["against"] = {"name": against.name, "sha256": compute_sha256(against)}
    else:
        table = fl.type2.compare_samples(result, seed=seed)
    lines = [format_table(table), "", *_format_model(result.model)]

    def build_files() -> dict[str, Any]:
        figure = fl.plots.type2.distributions(result, external_sample)
        return {"tests.csv": table.reset_index(), "distributions.png": figure}

    output.write_output(
        {"tests": to_records(table), "provenance": provenance}, "\n".join(lines), build_files
    )


@app.command("recover")
@make_command
def run_recovery_test(
    output: Output,
    realisations: Annotated[int, Option(help="The number of simulated samples.")] = 24,
    hubble_flow: HubbleFlowCount = 250,
    calibrators: CalibratorCount = 0,
    seed: Seed = 0,
) -> None:
    """Fit simulations, and compare with their truth."""
    sizes = {"realisations": realisations, "hubble_flow": hubble_flow, "calibrators": calibrators}
    with show_progress() as progress:
        table = fl.type2.recovery_test(
            realisations, hubble_flow, calibrators, seed=seed, progress=progress
        )
    provenance = make_run_record(seed, options=sizes, data=Source(simulated=True).to_dict())
    record = {"rows": to_records(table), "provenance": provenance}
    footer = f"{realisations} simulated samples; pulls are in standard errors"
    text = f"{format_table(table, 3)}\n\n{footer}"
    output.write_output(record, text, lambda: {"recovery.csv": table.reset_index()})


@app.command("simulate")
@make_command
def simulate_sample(
    folder: Annotated[Path, Argument(help="The output directory.")],
    raw: Annotated[bool, Option("--raw", help="Write spectra and light curves.")] = False,
    hubble_flow: HubbleFlowCount = 18,
    calibrators: CalibratorCount = 12,
    seed: Seed = 0,
) -> None:
    """Write a simulated table or simulated raw data, as a template."""
    sample = fl.type2.simulate(hubble_flow, calibrators, seed=seed)
    print(fl.export(fl.type2.simulate_observations(sample, seed) if raw else sample, folder))


app.command("line")(type2_spectra.fit_lines)
app.command("measure")(type2_spectra.measure_sample)
app.command("scan")(type2_spectra.scan_phases)
