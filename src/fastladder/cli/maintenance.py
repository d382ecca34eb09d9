"""The commands that manage an installation: ``data``, ``reproduce`` and ``warmup``."""

import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Typer

from fastladder.cli.options import CovarianceFile, LadderOptions, Seed, Threads, make_command
from fastladder.cli.output import Output, format_table_with_notes, show_progress
from fastladder.datasets.catalogue import get_required_files
from fastladder.provenance import make_run_record
from fastladder.studies import Study
from fastladder_data import load_catalogue
lazy import fastladder as fl
lazy from fastladder import type2
lazy from fastladder.datasets.ladder_files import export_ladder
lazy from fastladder.errors import FastladderError
lazy from fastladder.samplers.nested import make_floored_likelihood
lazy from fastladder_kernels.cache import get_cache_directory

app = Typer(help="List, download and export data.", no_args_is_help=True)


@app.command("list")
def list_datasets() -> None:
    """Show the data sets, their credit, and which files are missing."""
    print("example: a simulated ladder of SH0ES's size, built in")
    for name, entry in load_catalogue().items():
        missing = [file.name for file in get_required_files(name) if not file.find_local_path()]
        print(f"\n{name}: {entry['title']}")
        print(f"  {'To download: ' + ', '.join(missing) if missing else 'On disk'}")
        print(*(f"  Credit: {credit}" for credit in entry["credit"]), sep="\n")


@app.command("fetch")
def fetch_datasets(names: Annotated[list[str], Argument(help="Data sets, such as r16.")]) -> None:
    """Download data sets into your cache, and verify them."""
    for file in [file for name in names for file in get_required_files(name.lower())]:
        print(file.fetch())


@app.command("export")
@make_command
def export_dataset(
    options: LadderOptions,
    folder: Annotated[Path | None, Argument(help="The output directory. Default: DATA.")] = None,
) -> None:
    """Write a ladder as a ladder.toml and its tables, as a template for other data."""
    print(export_ladder(options.load_ladder(), folder or Path(options.data)))


_STATUS_LEGENDS = {
    "circular": "a match that is no evidence, since the published value is one of its inputs.",
    "other-setup": "not the paper's set-up, so it neither agrees nor differs.",
}


@make_command
def reproduce_study(
    study: Annotated[Study, Argument()],
    output: Output,
    covariance: CovarianceFile = None,
    seed: Seed = 0,
    threads: Threads = None,
) -> None:
    """Recompute a paper's results, and compare them with the published values."""
    with show_progress() as progress:
        table = fl.studies.reproduce(
            study, covariance=covariance, seed=seed, threads=threads, progress=progress
        )
    counts = ", ".join(
        f"{count} {status}" for status, count in table["status"].value_counts().items()
    )
    displayed_table = table.set_index("name").drop(columns="hindsight")
    displayed_table["note"] = (
        displayed_table["note"] + " " + displayed_table.pop("cause")
    ).str.strip()
    displayed_table["relative_difference"] *= 100
    headings = {"monte_carlo_error": "MC error", "relative_difference": "difference %"}
    statuses = set(table["status"])
    lines = [
        format_table_with_notes(displayed_table.rename(columns=headings), decimals=5),
        "tolerance: half a unit of the last published digit, plus 3 times the Monte Carlo error.",
        *(
            f"{status}: {legend}"
            for status, legend in _STATUS_LEGENDS.items()
            if status in statuses
        ),
        counts,
    ]
    text = "\n".join(lines)
    record = {"rows": table.to_dict("records"), "provenance": make_run_record(seed, study=study)}
    output.write_output(record, text, lambda: {"comparison.csv": table})


def _compile_ladder_kernels() -> None:
    ladder = fl.simulate_ladder(hosts=3, cepheids=90, shared_fraction=0.2)
    dense = fl.Ladder.from_matrices(ladder.y, ladder.design.toarray(), ladder.covariance.matrix())
    fl.Model(dense).fit().simulate(1)
    fl.Model(ladder, robust="cepheids", selection="hierarchical").fit(1000).simulate(1)
    for robust in (False, "cepheids"):
        fl.null_test(fl.Model(ladder, robust=robust, selection="shared"), mocks=8)
    fl.scan(fl.Model(ladder), lambda rows, x: rows["period"] > x, [20], mocks=8)
    fl.leave_one_out(fl.Model(ladder, robust="cepheids"), "supernova", draws=0)


def _compile_component_kernels() -> None:
    terms = [fl.Term(lambda p, data: -(p[0] ** 2), "x"), fl.Shift(lambda p, row: p[0], "x")]
    priors = {"x": fl.Normal(0, 1), "H0": fl.Normal(70, 5)}
    fl.Model(fl.simulate_ladder(hosts=2, cepheids=40), terms=terms, priors=priors).initial_points(1)
    limits = [fl.MagnitudeLimit(), fl.RedshiftLimit()]
    hosts = fl.simulate_hosts(limits, hosts=4)
    fl.Model(hosts, host_limit=limits, velocities=True).initial_points(1)
    flow = fl.HubbleFlow({"redshift": [0.03, 0.3], "magnitude": [16.3, 21.7], "error": 0.1})
    ladder = fl.simulate_ladder(hosts=2, cepheids=40).with_hubble_flow(flow)
    for expansion in ("q0", "lcdm"):
        fl.Model(ladder, expansion=expansion)


def _compile_sampler_kernels() -> None:
    model = fl.Model(fl.simulate_ladder(hosts=2, cepheids=40))
    model.prior.make_transform()
    make_floored_likelihood(model)
    fl.samplers.Unconstrained(model)


def _compile_type2_kernels() -> None:
    sample = type2.simulate(hubble_flow=40, calibrators=6)
    type2.Model(sample, scatter="shared").fit(1000)
    type2.bootstrap(type2.Model(sample, hierarchical=False, scatter="shared"))
    type2.measure(type2.simulate_observations(type2.simulate(hubble_flow=1, calibrators=0)))


def _compile_cosmography_kernels() -> None:
    diagram = fl.load_supernovae("example").calibrate()
    fl.cosmography.DistanceCurve(diagram, method="binned")
    curve = fl.cosmography.DistanceCurve(diagram)
    lenses = fl.load_lenses("example")
    fl.cosmography.analyse(curve, lenses, fl.load_bao("example"), mocks=100)
    assert lenses.time_delay is not None
    fl.cosmography.FlatLCDM(lenses.time_delay).log_posterior([9.3, 0.3])


def compile_all_kernels() -> None:
    """Compile every kernel now, so that later jobs load them from the cache.

    On a cluster, set NUMBA_CACHE_DIR to a shared directory, and run this on each processor type.
    """
    cache_directory = get_cache_directory()
    if cache_directory is None:
        raise FastladderError(
            "Kernels cannot be cached. Set NUMBA_CACHE_DIR to a writable directory."
        )
    stages = {
        "Distance ladders": _compile_ladder_kernels,
        "Further physics": _compile_component_kernels,
        "Other samplers": _compile_sampler_kernels,
        "Type II-P supernovae": _compile_type2_kernels,
        "Cosmography": _compile_cosmography_kernels,
    }
    for name, compile_kernels in stages.items():
        start_time = time.perf_counter()
        compile_kernels()
        print(f"{name}: {time.perf_counter() - start_time:.1f} s", flush=True)
    print(f"The kernels are in {cache_directory}")
