"""The ``fastladder`` command."""

import atexit
import gc
import io
import sys
from typing import Annotated

from typer import Exit, Option, Typer

import fastladder
from fastladder.cli import cosmography, ladder, maintenance, predictive, type2, what_if
from fastladder.errors import FastladderError

app = Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # rendering the help with rich would dominate the start-up time
)
app.command("fit")(ladder.fit_ladder)
app.command("variants")(ladder.tabulate_variants)
app.command("influence")(ladder.show_influence)
app.command("null")(predictive.run_null_test)
app.command("scan")(predictive.run_scan)
app.command("check")(predictive.run_checks)
app.command("network")(ladder.show_network)
app.command("cosmography")(cosmography.run_cosmography)
app.command("reproduce")(maintenance.reproduce_study)
app.command("warmup")(maintenance.compile_all_kernels)
app.add_typer(type2.app, name="type2")
app.add_typer(what_if.app, name="what-if")
app.add_typer(maintenance.app, name="data")


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(fastladder.__version__)
        raise Exit


@app.callback()
def _define_global_options(
    _: Annotated[
        bool, Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """The Hubble constant from the distance ladder."""


def main() -> None:
    """Run the command line. An expected error is printed as one line, with exit status 1."""
    atexit.register(gc.freeze)  # skips a full garbage collection at interpreter exit
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # a legacy code page cannot encode some characters
    try:
        app(prog_name="fastladder")
    except (FastladderError, OSError) as error:
        sys.exit(f"Error: {error}")
    except MemoryError as error:
        sys.exit(f"Error: out of memory. {error}")
