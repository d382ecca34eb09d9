"""The flags that several commands share, and their generation from option declarations."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Option

from fastladder.cli.output import report_compilation
from fastladder.datasets.settings import build_model, load_ladder
from fastladder.options.base import (
    Declaration,
    Declarations,
    get_declarations,
    get_text_declarations,
)
from fastladder.options.ladder import ROBUST_KINDS, Options
from fastladder.options.loading import Cuts, LoadOptions
from fastladder.options.parsing import parse_assignments
from fastladder.options.values import COLUMN_MAP, REPEATED_FLAG
from fastladder.options.variants import get_setting_declarations
lazy from fastladder.ladder.data.ladder import Ladder
lazy from fastladder.ladder.model.model import Model

Seed = Annotated[int, Option(help="The random seed. Results do not depend on --threads.")]
Threads = Annotated[
    int | None,
    Option(help="Default: every available core, up to OMP_NUM_THREADS or NUMBA_NUM_THREADS."),
]
Draws = Annotated[int, Option(help="The minimum number of posterior draws.")]
CovarianceFile = Annotated[
    Path | None, Option(help="Replaces R22's covariance: FITS, text, .npy, or .npz with d and F.")
]


def make_columns_option(table: str) -> Any:
    """Return a flag that maps standard column names to those of a user's ``table``."""
    help = f"The name, or 1-based index, of a column in {table}. May be repeated."
    return Option(metavar=COLUMN_MAP.syntax, help=help)


ColumnNames = Annotated[list[str] | None, make_columns_option("your table")]


def parse_column_map(flag: str, entries: list[str] | None) -> dict[str, str] | None:
    """Return the file's column for each standard name, or None if there are no ``entries``."""
    return parse_assignments(f"--{flag}", entries, COLUMN_MAP.syntax) if entries else None


def make_command(function: Callable[..., None]) -> Callable[..., None]:
    """Return a Typer command in which each dataclass parameter becomes one flag per field."""
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(function).parameters.items():
        if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += inspect.signature(parameter.annotation).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(function)
    def run_command(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{key: values.pop(key) for key in group.__dataclass_fields__})
        with report_compilation():
            function(**values)

    signature = inspect.Signature([item.replace(kind=item.KEYWORD_ONLY) for item in parameters])
    run_command.__annotations__ = {item.name: item.annotation for item in parameters}
    run_command.__signature__ = signature  # type: ignore[attr-defined]
    return run_command


def _make_flag(name: str, declaration: Declaration) -> tuple[Any, Any]:
    """Return the annotation and the default from which Typer builds an option's flag."""
    flag_type, default = declaration.value_type.flag_type, declaration.default
    if flag_type is bool:
        flag = name.replace("_", "-")
        flags = f"--{flag}" if default is False else f"--{flag}/--no-{flag}"
        return Annotated[bool | None, Option(flags, help=declaration.help)], default
    if flag_type == REPEATED_FLAG:
        option = Option(help=f"{declaration.help} May be repeated.", metavar=declaration.metavar)
        return Annotated[flag_type | None, option], None
    option = Option(help=declaration.help, metavar=declaration.metavar)
    return Annotated[flag_type | None, option], default


def add_option_flags[OptionGroup: type](
    declarations: Declarations,
) -> Callable[[OptionGroup], OptionGroup]:
    """Return a decorator that makes a dataclass, with an added field for each declaration."""

    def add_fields(group: OptionGroup) -> OptionGroup:
        for name, declaration in declarations.items():
            group.__annotations__[name], default = _make_flag(name, declaration)
            setattr(group, name, default)
        return cast(OptionGroup, dataclass(group))

    return add_fields


@add_option_flags({**get_declarations(LoadOptions), **get_declarations(Cuts)})
class LadderOptions:
    """The flags that load a ladder and cut it."""

    data: Annotated[
        str, Argument(help="example (simulated), r11, r16, r22, h0dn, or a ladder.toml.")
    ] = "example"

    def get_settings(self) -> dict[str, Any]:
        """Return ``data`` and the unparsed values of the flags that differ from their defaults."""
        return {"data": self.data} | {
            name: value
            for name, declaration in get_setting_declarations().items()
            if (value := getattr(self, name, None)) not in (None, [], declaration.default)
        }

    def load_ladder(self) -> Ladder:
        return load_ladder(self.get_settings())


@add_option_flags(
    {name: get_setting_declarations()[name] for name in get_text_declarations(Options)}
)
class ModelOptions(LadderOptions):
    """The flags that load a ladder, cut it and define its model."""

    robust_rows: Annotated[
        list[str] | None,
        Option(
            help=f"As --robust, for one kind only: {', '.join(ROBUST_KINDS)}. May be repeated.",
            metavar="KIND",
        ),
    ] = None

    def get_settings(self) -> dict[str, Any]:
        settings = super().get_settings()
        return settings | {"robust": self.robust_rows} if self.robust_rows else settings

    def build_model(self, **defaults: Any) -> Model:
        """Build the model. ``defaults`` are the command's values for options not supplied."""
        return build_model(defaults | self.get_settings())
