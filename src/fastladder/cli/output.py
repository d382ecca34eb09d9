"""Format a command's result, and write it to standard output and to the output directory."""

import json
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option
lazy import pandas as pd
lazy from numba.core import event
lazy from rich.console import Console
lazy from rich.progress import Progress

from fastladder.errors import InputError
from fastladder.formatting import format_record_lines
from fastladder.output_directory import raise_if_exists, require_writable
from fastladder.tables.results import RECORD_FILENAME, to_json, write_result
lazy import fastladder as fl
lazy from fastladder.inference.base_fit import save_fit
lazy from fastladder.inference.closed_form import Estimate
lazy from fastladder.inference.fit import Fit
lazy from fastladder.ladder.model.fit import format_goodness_of_fit_warning
lazy from fastladder.ladder.model.model import Model
lazy from fastladder.tables.frames import ResultTable

type FileFactory = Callable[[], Mapping[str, Any]]  # by file name: tables, figures or text


def _is_replaceable(record_path: Path) -> bool:
    """Return False if ``record_path`` holds another command's record, such as a saved fit's."""
    try:
        record = json.loads(record_path.read_bytes())
    except OSError, ValueError:
        return True
    return isinstance(record, dict) and {"mocks", "failures"} <= record.keys()


@dataclass
class Output:
    """The output flags. An unusable output directory is rejected before any work is done."""

    json: Annotated[bool, Option("--json", help="Print the result as JSON, and only that.")] = False
    out: Annotated[
        Path | None,
        Option(help="The output directory for tables, figures and a record of the run."),
    ] = None
    pdf: Annotated[bool, Option("--pdf", help="Write the figures as PDF, not PNG.")] = False

    overwrite = False

    def __post_init__(self) -> None:
        if self.pdf and not self.out:
            raise InputError("--pdf needs --out, a directory for the figures.")
        if self.out:
            require_writable(self.out)
            if not (self.overwrite and _is_replaceable(self.out / RECORD_FILENAME)):
                raise_if_exists(self.out / RECORD_FILENAME)

    def write_output(
        self,
        record: Mapping[str, Any],
        text: str,
        build_files: FileFactory = dict,
        model: Model | None = None,
    ) -> None:
        """Print ``text`` or ``record``, and write ``record`` and the files to the output directory.

        A ladder's ``model`` adds its data, robust rows and warnings, including goodness of fit.
        """
        if model is not None:
            text = "\n".join([*format_record_lines(model.describe()), text])
            if warning := format_goodness_of_fit_warning(model):
                text += f"\n{warning}"
                record = {**record, "misfit": warning}
        self._print_result(record, text)
        if self.out:
            files = self._apply_figure_format(build_files())
            replace = self.overwrite and _is_replaceable(self.out / RECORD_FILENAME)
            write_result(self.out, lambda _: record, files, replace)

    def write_fit_output(self, fit: Fit, text: str, build_files: FileFactory = dict) -> None:
        """Print the fit, and save it as ``fit.save`` does, with the files of ``build_files``."""
        self._print_result(fit.to_dict(), text)
        if self.out:
            save_fit(fit, self.out, self._apply_figure_format(build_files()))

    def _print_result(self, record: Mapping[str, Any], text: str) -> None:
        print(to_json(record) if self.json else text, flush=True)

    def _apply_figure_format(self, files: Mapping[str, Any]) -> Mapping[str, Any]:
        if not self.pdf:
            return files
        return {name.replace(".png", ".pdf"): content for name, content in files.items()}


class ResumableOutput(Output):
    """The output of a run that checkpoints into the directory, and has validated its contents."""

    overwrite = True


_MIN_H0_DECIMALS = 2  # as the papers quote it


def format_table(table: pd.DataFrame, decimals: int = 4, **formats: str) -> str:
    """Return ``table`` in fixed-width columns; ``formats`` are format specifications by column."""
    formatters = {name: f"{{:{spec}}}".format for name, spec in formats.items()}
    default_formatter = f"{{:.{decimals}f}}".format
    return str(table.to_string(float_format=default_formatter, formatters=formatters, na_rep="-"))


def to_records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Return the rows of ``table`` as JSON objects, each with its index."""
    return list(table.reset_index().to_dict("records"))


def format_table_with_notes(table: pd.DataFrame, decimals: int = 4) -> str:
    """Return ``table`` as text, with the distinct values of its ``note`` column as footnotes."""
    marks = {
        note: f"[{number}]" for number, note in enumerate(filter(None, table["note"].unique()), 1)
    }
    displayed_table = table.assign(note=table["note"].map({"": "", **marks})).rename_axis(None)
    notes = [f"{mark} {note}" for note, mark in marks.items()]
    return "\n".join(
        [
            format_table(
                displayed_table if marks else displayed_table.drop(columns="note"), decimals
            ),
            *notes,
        ]
    )


def format_fit(
    fit: Fit, remarks: Sequence[str] = (), hidden: Collection[str] = (), hint: str = ""
) -> str:
    """Return the parameters not in ``hidden``, the convergence notes, ``remarks`` and H0 as text.

    ``hint`` follows the count of the hidden parameters.
    """
    summary = fit.summary()
    displayed_table = summary[~summary.index.isin(hidden)]
    lines = [format_table(displayed_table, ess=".0f", r_hat=".3f")]
    if len(displayed_table) < len(summary):
        lines.append(
            f"and {len(summary) - len(displayed_table)} more, which --json and --out give{hint}"
        )
    lines += ["", *fit.notes(), *remarks]
    if "H0" in summary.index:
        h0 = fit.h0
        lines.append(
            f"\nH0 = {h0.format_headline(_MIN_H0_DECIMALS)} km/s/Mpc "
            f"({h0.format_details(_MIN_H0_DECIMALS)})"
        )
    if fit.misfit:
        lines.append(fit.misfit)
    return "\n".join(lines)


_LOG_INTERVAL_SECONDS = 5.0


def report_compilation() -> AbstractContextManager[Any]:
    """Return a context in which the first kernel compilation is reported on standard error."""

    class CompilationListener(event.Listener):
        has_reported = False

        def on_start(self, _: Any) -> None:
            if not self.has_reported:
                print("Compiling kernels for this machine; later runs skip this.", file=sys.stderr)
            self.has_reported = True

        def on_end(self, _: Any) -> None:
            pass

    return event.install_listener("numba:compile", CompilationListener())


@contextmanager
def show_progress() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a ``progress`` callback that draws a bar on a terminal, and else logs periodically."""
    console = Console(stderr=True)
    last_logged = time.monotonic()
    last_job = ("", 0)
    last_done = 0
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", visible=False)

        def report_progress(stage: str, done: int, total: int) -> None:
            nonlocal last_logged, last_job, last_done
            if (stage, total) != last_job or done < last_done:
                bar.reset(task, total=total, completed=done, description=stage, visible=True)
            last_job = (stage, total)
            last_done = done
            bar.update(task, completed=done)
            if not console.is_terminal and time.monotonic() > last_logged + _LOG_INTERVAL_SECONDS:
                last_logged = time.monotonic()
                console.print(bar.get_renderable())

        yield report_progress


def write_variants_output(
    output: Output, table: ResultTable, provenance: dict[str, Any], hidden: tuple[str, ...] = ()
) -> None:
    """Write a table of variants. ``hidden`` columns are not printed; the figure requires H0."""

    def build_files() -> dict[str, Any]:
        files: dict[str, Any] = {"variants.csv": table, "variants.tex": fl.latex_table(table)}
        if "q50" in table:
            has_descriptions = "description" in table
            labels = table.index + ": " + table["description"] if has_descriptions else table.index
            files["variants.png"] = fl.plots.whisker(table.set_axis(labels))
        return files

    record = {"variants": to_records(table), "provenance": provenance}
    has_long_tails = "q50" in table and any(
        Estimate(*row).has_long_tails for row in table[list(Estimate._fields)].to_numpy()
    )
    interval_columns = () if has_long_tails else ("q16", "q84")
    displayed_table = table.drop(columns=[*interval_columns, *hidden], errors="ignore")
    output.write_output(
        record,
        "\n".join(
            [
                *format_record_lines(table.to_run_record()),
                format_table_with_notes(displayed_table, 2),
            ]
        ),
        build_files,
    )
