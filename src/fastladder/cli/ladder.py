"""The commands that fit a ladder: ``fit``, ``network``, ``variants`` and ``influence``."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from fastladder.cli.options import Draws, ModelOptions, Seed, Threads, make_command
from fastladder.cli.output import (
    Output,
    format_fit,
    format_table,
    show_progress,
    to_records,
    write_variants_output,
)
from fastladder.cli.what_if import ErrorDraws
from fastladder.datasets.settings import resolve_velocity_covariance, split_settings
from fastladder.provenance import make_run_record
lazy import fastladder as fl
lazy from fastladder.ladder.analysis.influence import list_groupings
lazy from fastladder.ladder.data.schema import Kind
lazy from fastladder.ladder.model.fit import LadderFit


@make_command
def fit_ladder(
    options: ModelOptions,
    output: Output,
    draws: Draws = 10_000,
    sampler: Annotated[
        Literal["auto", "nuts", "emcee"],
        Option(help="auto and nuts use the closed form if one exists."),
    ] = "auto",
    hosts: Annotated[bool, Option("--hosts", help="Print each host's parameters too.")] = False,
    seed: Seed = 0,
    threads: Threads = None,
) -> None:
    """Fit a distance ladder for H0."""
    model = options.build_model()
    with show_progress() as progress:
        result = model.fit(draws, seed, threads, sampler=sampler, progress=progress)
    hidden_names = result.summary().index.difference(result.get_main_names(hosts))
    text = format_fit(
        result, _format_fit_notes(result), hidden_names, "" if hosts else "; see also --hosts"
    )
    output.write_fit_output(result, text, lambda: _build_extra_fit_files(result))


def _format_fit_notes(result: LadderFit) -> list[str]:
    model = result.model
    statistics = result.statistics()
    lines = ["chi2 = {chi2:.2f} for {rows:,} rows".format(**statistics)]
    if rank := statistics.get("factor_rank"):
        lines.append(f"The robust rows' correlations are kept, as {rank} shared factors")
    if fixed := result.provenance["options"].get("fixed"):
        lines.append("Fixed: " + ", ".join(f"{name} = {value:g}" for name, value in fixed.items()))
    if model.options.clip:
        star_count = model.input_ladder.star_mask.sum()
        clipped_count = star_count - model.ladder.star_mask.sum()
        noun = "Cepheids" if model.ladder.get_row_mask(Kind.CEPHEID).any() else "rows"
        lines.append(f"Clipped {clipped_count} of {star_count} {noun}")
    if result.significance is not None:
        lines.append(f"Selection terms: Z = {result.significance:+.2f}")
    truth = model.ladder.truth
    if truth and "H0" in truth:
        lines.append(f"Simulated with H0 = {truth['H0']:g}")
    return lines


def _build_extra_fit_files(result: LadderFit) -> dict[str, Any]:
    files = {}
    if result.robust_rows.any():
        files["weights.csv"] = fl.normalised_weights(result, seed=result.seed).rename_axis("kind")
    return files | {f"{name}.png": figure for name, figure in fl.plots.fit_figures(result).items()}


_SHARED_LOAD_OPTIONS = ("as_published", "blind")


@make_command
def show_network(
    options: ModelOptions, output: Output, seed: Seed = 0, threads: Threads = None
) -> None:
    """Show the weight in H0 of each link between anchors, methods and routes."""
    model = options.build_model()
    with show_progress() as progress:
        fit = model.fit(seed=seed, threads=threads, progress=progress)
    links = fl.network_links(fit)
    record = {
        "H0": fit.h0._asdict(),
        "links": links.to_dict("records"),
        "provenance": make_run_record(seed, **model.describe()),
    }
    text = f"H0 = {fit.h0} km/s/Mpc\n{format_table(links.set_index('stage'), 3)}"
    files = {"links.csv": links.set_index("stage")}
    output.write_output(
        record, text, lambda: {**files, "network.png": fl.plots.network(fit)}, model
    )


def has_named_variants(options: ModelOptions) -> bool:
    """Return whether the flags select the whole h0dn network, and not one ladder of it."""
    load_options = split_settings(options.get_settings()).load_options
    return options.data.lower() == "h0dn" and load_options.keys() <= {*_SHARED_LOAD_OPTIONS}


def show_named_variants(
    options: ModelOptions, output: Output, seed: int, threads: int | None
) -> None:
    """Tabulate and plot the collaboration's 43 variants, under any cuts and options."""
    load_options, cuts, model_options = split_settings(options.get_settings())
    changes = resolve_velocity_covariance(model_options) | cuts
    with show_progress() as progress:
        table = fl.studies.network_variants(
            changes, **load_options, seed=seed, threads=threads, progress=progress
        )
    provenance = make_run_record(
        seed, **table.to_run_record(), options=repr(changes), variants="network"
    )
    write_variants_output(output, table, provenance, hidden=("mean",))


_MAX_DISPLAYED_SHIFTS = 8


@make_command
def tabulate_variants(
    options: ModelOptions,
    output: Output,
    file: Annotated[
        Path | None,
        Option("--list", help="A TOML file of variants. Default: a standard set, or h0dn's 43."),
    ] = None,
    noise_models: Annotated[
        bool, Option("--noise-models", help="Compare the four noise models by their evidence.")
    ] = False,
    seed: Seed = 0,
    threads: Threads = None,
) -> None:
    """Tabulate H0 under other cuts and options."""
    if file and noise_models:
        raise fl.InputError("Pass --list or --noise-models, not both.")
    if not (file or noise_models) and has_named_variants(options):
        show_named_variants(options, output, seed, threads)
        return
    changes = fl.read_variants(file) if file else None
    model = options.build_model()
    with show_progress() as progress:
        if noise_models:
            table = fl.compare_noise(model, seed=seed, threads=threads)
        else:
            table = fl.variants(model, changes, seed=seed, threads=threads, progress=progress)
    description = repr(changes) if changes else "standard"
    write_variants_output(
        output, table, make_run_record(seed, **model.describe(), variants=description)
    )


@make_command
def show_influence(
    options: ModelOptions,
    output: Output,
    draws: ErrorDraws = 10_000,
    seed: Seed = 0,
    threads: Threads = None,
) -> None:
    """Show the error budget, and which hosts, anchors, supernovae and rows shift H0 most."""
    model = options.build_model()
    with show_progress() as progress:
        budget = fl.error_budget(model.fit(seed=seed, threads=threads, progress=progress))
        tables = {
            by: fl.leave_one_out(model, by, progress, draws=draws, seed=seed, threads=threads)
            for by in list_groupings(model.ladder)
        }
        tables["row"] = fl.influence(model, progress).rename_axis("row")
    record = {
        "budget": budget.to_dict("index"),
        "provenance": make_run_record(seed, **model.describe()),
    }
    lines = ["\nError budget", format_table(budget, 3)]
    for by, table in tables.items():
        record[by] = to_records(table)
        largest_shifts = table.loc[
            table["shift"].abs().sort_values(ascending=False).index[:_MAX_DISPLAYED_SHIFTS]
        ]
        displayed_table = largest_shifts.filter(
            ["kind", "host", "name", "rows", "H0", "sd", "shift"]
        )
        lines += [f"\nLargest shifts of H0 without one {by}", format_table(displayed_table, 3)]
    files = {"budget.csv": budget, **{f"without_{by}.csv": table for by, table in tables.items()}}
    output.write_output(record, "\n".join(lines), lambda: files, model)
