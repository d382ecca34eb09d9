"""The ``what-if`` commands: planned rows, subsets of calibrators, and two sets of distances."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option, Typer

from fastladder.cli.options import ModelOptions, Seed, Threads, make_command
from fastladder.cli.output import (
    Output,
    format_table,
    show_progress,
    to_records,
)
from fastladder.provenance import make_run_record
lazy import fastladder as fl
lazy from fastladder.files import hash_files
lazy from fastladder.tables.reader import read_table

app = Typer(no_args_is_help=True, help="H0 with planned rows, or with a subset of the rows.")

ErrorDraws = Annotated[
    int, Option(help="The draws for each sd of H0 that has no closed form; 0 omits those.")
]
_DEFAULT_SUBSET_COUNT = 1000
_DISTANCE_SET_HELP = "cepheids, or a method or series such as 'trgb*'. May be repeated."


@app.command("forecast")
@make_command
def forecast_error(
    options: ModelOptions,
    output: Output,
    cepheids: Annotated[Path | None, Option("--plan-cepheids", help="host, error, count.")] = None,
    planned_anchors: Annotated[Path | None, Option("--plan-anchors", help="host, error.")] = None,
    distances: Annotated[
        Path | None, Option("--plan-distances", help="host, error, method, anchor.")
    ] = None,
    supernovae: Annotated[
        Path | None, Option("--plan-supernovae", help="host, error, count.")
    ] = None,
    planned_flow: Annotated[
        Path | None, Option("--plan-flow", help="redshift, error, count.")
    ] = None,
    seed: Seed = 0,
    threads: Threads = None,
) -> None:
    """Forecast H0's error from tables of planned rows."""
    paths = {
        "cepheids": cepheids,
        "anchors": planned_anchors,
        "distances": distances,
        "supernovae": supernovae,
        "flow": planned_flow,
    }
    required_columns = ("host", "error"), ("redshift", "error")
    plans = {part: read_table(path, *required_columns) for part, path in paths.items() if path}
    model = options.build_model()
    table = fl.forecast(model, **plans, seed=seed, threads=threads)
    provenance = make_run_record(seed, **model.describe(), plans=hash_files(*paths.values()))
    record = {"forecast": to_records(table), "provenance": provenance}
    output.write_output(record, format_table(table, 3), lambda: {"forecast.csv": table}, model)


@app.command("subsets")
@make_command
def fit_subsets(
    options: ModelOptions,
    output: Output,
    subset: Annotated[
        list[str] | None, Option(metavar="A,B,C", help="Calibrators to keep. May be repeated.")
    ] = None,
    size: Annotated[int | None, Option(help="Draw subsets of this size at random.")] = None,
    count: Annotated[int, Option(help="The number of random subsets.")] = _DEFAULT_SUBSET_COUNT,
    by: Annotated[
        Literal["supernova", "host"], Option(help="The unit that subsets consist of.")
    ] = "supernova",
    draws: ErrorDraws = 10_000,
    seed: Seed = 0,
    threads: Threads = None,
) -> None:
    """Compute H0 from listed or random subsets of the calibrator supernovae."""
    model = options.build_model()
    requested = [names.split(",") for names in subset] if subset else count
    with show_progress() as progress:
        table = fl.calibrator_subsets(
            model,
            requested,
            size=size,
            by=by,
            draws=draws,
            seed=seed,
            threads=threads,
            progress=progress,
        )
    displayed_table = table if subset else table[["H0", "sd", "shift"]].describe([0.16, 0.5, 0.84])
    provenance = make_run_record(seed, **model.describe(), by=by)
    record = {"subsets": to_records(table), "provenance": provenance}
    output.write_output(
        record, format_table(displayed_table, 2), lambda: {"subsets.csv": table}, model
    )


@app.command("distances")
@make_command
def compare_distances(
    options: ModelOptions,
    output: Output,
    first: Annotated[list[str], Option(help=_DISTANCE_SET_HELP)],
    second: Annotated[list[str], Option(help=_DISTANCE_SET_HELP)],
) -> None:
    """Compare two methods' host distances, and estimate the offset between them."""
    model = options.build_model()
    comparison = fl.compare_distances(model, first, second)
    record = {
        **{name: getattr(comparison, name) for name in ("offset", "error", "chi2")},
        "hosts": to_records(comparison.table),
        "provenance": make_run_record(None, **model.describe(), first=first, second=second),
    }

    def build_files() -> dict[str, object]:
        return {
            "distances.csv": comparison.table,
            "distances.png": fl.plots.distance_offsets(comparison),
        }

    output.write_output(
        record, f"{format_table(comparison.table, 3)}\n{comparison}", build_files, model
    )
