"""The commands that run mocks: ``null``, ``scan`` and ``check``."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from typer import Option
lazy import numpy as np
lazy import pandas as pd

from fastladder.cli.options import ModelOptions, Seed, Threads, make_command
from fastladder.cli.output import Output, ResumableOutput, format_table, show_progress
from fastladder.datasets.settings import resolve_velocity_covariance
from fastladder.errors import InputError, require_choice
from fastladder.options.variants import parse_setting_entries
lazy import fastladder as fl
lazy from fastladder.extras import import_extra
lazy from fastladder.inference.p_values import format_p_value
lazy from fastladder.ladder.model.model import Model
lazy from fastladder.ladder.predictive.null import NullTest
lazy from fastladder.ladder.predictive.scan import MAX_GRID_SIZE
lazy from fastladder.validation import as_count

MockCount = Annotated[
    int, Option(metavar="N", parser=float, help="The number of mocks, such as 1e6.")
]
NoiseOption = Annotated[
    Literal["residuals", "model", "gaussian"] | None,
    Option(help="The noise of the mocks' robust rows. Default: resampled residuals."),
]
SchedulerAddress = Annotated[str | None, Option(help="The address of a Dask scheduler.")]
NullModelOption = Annotated[
    list[str] | None,
    Option(
        metavar="OPTION=VALUE",
        help="How the null model differs, such as fixed=Z_W=0 or expansion=none. Default: "
        "selection=none. May be repeated.",
    ),
]
_NOISE_DESCRIPTIONS = {
    "residuals": "noise drawn from the data's residuals",
    "model": "the model's own noise, whose tails make p-values conservative",
    "gaussian": "Gaussian noise",
}


@contextmanager
def _open_dask_executor(address: str | None) -> Iterator[Executor | None]:
    if address is None:
        yield None
        return
    with import_extra("distributed", "dask").Client(address) as client:
        yield client.get_executor(pure=False)


def _format_failures(failure_count: int) -> list[str]:
    return (
        [f"{failure_count:,} refits failed; each counts against a detection"]
        if failure_count
        else []
    )


def _format_null_test(test: NullTest) -> list[str]:
    record = test.to_dict()
    addition = "the selection terms" if test.provenance["against"] is None else "the addition"
    lines = [
        f"{record['mocks']:,} mocks without {addition}, with {_NOISE_DESCRIPTIONS[test.noise]}",
        *_format_failures(test.failures),
    ]
    chi2_line = f"Gain in chi-square: {test.observed_chi2:.2f}"
    if len(test.delta_chi2):
        chi2_line += f", {test.format_chi2_p_value(4, with_error=True)}"
    if "H0" in test.provenance["options"]["fixed"]:  # a fixed H0 has no shift
        return [*lines, chi2_line]
    lines.insert(0, f"Shift of H0 from {addition}: {test.observed:+.3f} km/s/Mpc")
    if test.failures < record["mocks"]:
        lines.append("  mocks:       mean {mean:+.3f}, sd {sd:.3f}".format(**record["delta_H0"]))
    if test.exact:
        mean, sd, p_value = test.exact
        lines.append(
            f"  closed form: mean {mean:+.3f}, sd {sd:.3f}, {format_p_value(p_value, digits=4)}"
        )
    lines.append(f"{test.format_p_value(4, with_error=True)} (two-sided)")
    return [*lines, chi2_line]


def _build_null_model(model: Model, entries: list[str]) -> Model:
    """Return the variant that the ``--against`` entries describe, on the rows of ``model``."""
    changes = parse_setting_entries("--against", entries)
    return model.vary_on_same_sample(**resolve_velocity_covariance(changes))


@make_command
def run_null_test(
    options: ModelOptions,
    output: ResumableOutput,
    mocks: MockCount = 100_000,
    against: NullModelOption = None,
    two_step: Annotated[
        bool, Option("--two-step", help="Fit the selection terms first, then fix them.")
    ] = False,
    noise: NoiseOption = None,
    scheduler: SchedulerAddress = None,
    seed: Seed = 0,
    threads: Threads = None,
) -> None:
    """Test what an addition does to H0 and chi-square in mocks that lack it.

    The default addition is a shared selection term. With --out, the same command resumes an
    interrupted run.
    """
    model = options.build_model() if against else options.build_model(selection="shared")
    null_model = _build_null_model(model, against) if against else None
    with _open_dask_executor(scheduler) as executor, show_progress() as progress:
        execution_options: dict[str, Any] = {
            "out": output.out,
            "progress": progress,
            "noise": noise,
        }
        test = fl.null_test(
            model,
            mocks,
            seed,
            threads,
            executor,
            against=null_model,
            two_step=two_step,
            **execution_options,
        )

    def build_files() -> dict[str, Any]:
        shifts = pd.DataFrame({"delta_H0": test.delta_h0}).rename_axis("mock")
        output_files = {"delta_H0.csv": shifts, "null.png": fl.plots.null_distribution(test)}
        if len(test.delta_chi2):
            delta_chi2 = pd.DataFrame({"delta_chi2": test.delta_chi2}).rename_axis("mock")
            output_files |= {"delta_chi2.csv": delta_chi2, "gains.png": fl.plots.null_gains(test)}
        return output_files

    output.write_output(test.to_dict(), "\n".join(_format_null_test(test)), build_files, model)


@make_command
def run_scan(
    options: ModelOptions,
    output: ResumableOutput,
    column: Annotated[
        str, Option(help="A column of the rows, such as period or redshift.")
    ] = "period",
    grid: Annotated[
        str, Option(metavar="LOW:HIGH:COUNT", help="Evenly spaced values of the column.")
    ] = "5:60:56",
    shape: Annotated[
        Literal["step", "bend"],
        Option(help="Rows above each value gain a constant, or a slope in the column."),
    ] = "step",
    mocks: MockCount = 100_000,
    noise: NoiseOption = None,
    scheduler: SchedulerAddress = None,
    seed: Seed = 0,
    threads: Threads = None,
) -> None:
    """Search for a step or a bend along a column, with its local and global p-values.

    With --out, the same command resumes an interrupted run.
    """
    try:
        low, high, count = grid.split(":")
        grid_values = np.linspace(
            float(low), float(high), as_count("The grid's count", int(count), maximum=MAX_GRID_SIZE)
        )
    except ValueError as error:
        raise InputError(f"--grid takes LOW:HIGH:COUNT, such as 5:60:56: {error}") from None
    model = options.build_model()
    require_choice("column of numbers", column, list(model.ladder.rows.select_dtypes("number")))

    def evaluate_column(rows: Any, x: float) -> Any:
        is_above = rows[column] > x  # unfilled, so that scan detects a missing covariate
        return is_above * (rows[column] - x).fillna(0.0) if shape == "bend" else is_above

    with _open_dask_executor(scheduler) as executor, show_progress() as progress:
        execution_options: dict[str, Any] = {
            "out": output.out,
            "progress": progress,
            "noise": noise,
        }
        result = fl.scan(
            model, evaluate_column, grid_values, mocks, seed, threads, executor, **execution_options
        )
    best = result.table.iloc[result.table["delta_chi2"].argmax()]
    lines = [
        f"Best {shape}: at {column} = {result.best:g}, amplitude {best['amplitude']:+.3g} ± "
        f"{best['sd']:.2g}, H0 = {best['H0']:.2f}",
        f"Gain in chi-square: {result.observed_chi2:.2f}",
        f"{len(result.largest_chi2):,} mocks without it, with {_NOISE_DESCRIPTIONS[result.noise]}",
        *_format_failures(result.failures),
        f"Local {result.format_local_p_value(4)}",
        f"Global {result.format_global_p_value(4, with_error=True)}",
    ]

    def build_files() -> dict[str, Any]:
        return {"scan.csv": result.table, "scan.png": fl.plots.scan(result, column)}

    output.write_output(result.to_dict(), "\n".join(lines), build_files, model)


@make_command
def run_checks(
    options: ModelOptions,
    output: Output,
    mocks: MockCount = 100_000,
    replicas: Annotated[
        int, Option(help="The number of replicas for the magnitude and chi-square tests.")
    ] = 3000,
    noise: NoiseOption = None,
    seed: Seed = 0,
    threads: Threads = None,
) -> None:
    """Run the four posterior-predictive tests; --out saves their figures."""
    model = options.build_model()
    with show_progress() as progress:
        checks = fl.predictive_checks(
            model, mocks, seed, replicas=replicas, noise=noise, threads=threads, progress=progress
        )
    record = checks.to_dict()
    lines = []
    for name, replication in checks.replications.items():
        lines += [
            f"\n1. Mean magnitudes, with selection: {name}",
            format_table(replication.means, 3),
        ]
    lines.append("\n2. Mean chi-square")
    for name, replication in record["replications"].items():
        chi2 = replication["chi2"]
        p_value_text = format_p_value(chi2["p_value"], len(checks.replications[name].chi2))
        text = f"data {chi2['data']:.1f}, replicas {chi2['replica']:.1f}, {p_value_text}"
        lines.append(f"With selection: {name}: {text}")
    if checks.null:
        lines += ["\n3. Null test", *_format_null_test(checks.null), "\n4. Amplitude"]
        lines.append(
            "Mean correction {mean_correction:+.3f} mag; replicas have sd {replica_sd:.3f}, and "
            "{replicas_larger:.0%} of them more".format(**record["amplitude"])
        )
    else:
        lines.append("\nTests 3 and 4 are of selection among Cepheids, and this ladder has none.")

    def build_files() -> dict[str, Any]:
        return {f"{name}.png": figure for name, figure in fl.plots.check_figures(checks).items()}

    output.write_output(record, "\n".join(lines), build_files, model)
