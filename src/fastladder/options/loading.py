"""The keyword arguments that load a ladder and that cut it."""

import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypedDict

from fastladder.errors import InputError
from fastladder.options.base import Declaration
from fastladder.options.parsing import parse_assignments, parse_number
from fastladder.options.values import (
    REPEATED_FLAG,
    AnyOf,
    Boolean,
    ByName,
    DataSource,
    Names,
    Number,
    Text,
    ValueType,
    is_sequence,
    unwrap_scalar,
)


class _ColumnSelector(ValueType):
    """The values of one column that a cut matches: one, several, or a range (low, high)."""

    description = "a value, a list of values, or a range (low, high)"

    def accepts(self, value: Any) -> bool:
        return value is not None and not isinstance(value, Mapping)

    def convert(self, name: str, value: Any) -> Any:
        if not is_sequence(value):
            return value
        entries = tuple(map(unwrap_scalar, value))
        # Only a Boolean column has Boolean values, and it has no others.
        if len({isinstance(entry, bool) for entry in entries}) > 1:
            raise InputError(f"{name} must be {self.description}; got {entries!r}.")
        return entries


class ColumnCuts(ByName):
    """Selectors by column. In text they are ``method=trgb,jagb`` or ``redshift=0.03:``."""

    def __init__(self) -> None:
        super().__init__(_ColumnSelector(), syntax="COLUMN=A,B or COLUMN=LOW:HIGH")

    def parse(self, name: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return value
        entries = parse_assignments(name, value, self.syntax)
        return {column: self._parse_selector(name, text) for column, text in entries.items()}

    def _parse_selector(self, name: str, text: str) -> list[Any]:
        if ":" not in text:
            return text.split(",")
        bounds = [parse_number(bound) if bound else None for bound in text.split(":")]
        if any(isinstance(bound, str) for bound in bounds):
            raise InputError(f"{name} needs numbers in a range LOW:HIGH; got {text!r}.")
        return bounds


class _Secret(Text):
    def parse(self, name: str, value: Any) -> Any:
        return str(value) if type(value) is int else value  # ini and YAML readers convert digits


def _declare_period(help: str) -> Declaration:
    days = Number(0, math.inf, "days", excludes_minimum=True, allows_infinity=True)
    return Declaration(days, help)


def _declare_names(help: str) -> Declaration:
    return Declaration(AnyOf(Text(), Names(), flag_type=REPEATED_FLAG), help, "NAME")


def _declare_column_cuts(help: str) -> Declaration:
    return Declaration(ColumnCuts(), help, "COLUMN=A,B|LOW:HIGH")


def _declare_switch(help: str) -> Declaration:
    return Declaration(Boolean(), help, default=False)


def _declare_file(help: str) -> Declaration:
    return Declaration(DataSource(), help)


class Cuts(TypedDict, total=False):
    """The keyword arguments of ``Ladder.select``. Objects' names ignore case and spaces.

    Milky Way stars belong to the anchor ``"mw"``. In ``keep`` and ``drop``, a range includes its
    bounds, either of which may be None, and rows that have no value in the column are unaffected.
    In a column of identifiers, two integers are two values.
    A ``keep`` affects neither the hosts of the named ``anchors`` nor a Hubble flow in which it
    names nothing. Rows that depend on a removed row are removed too.
    """

    min_period: Annotated[
        float | None, _declare_period("Keep Cepheids with at least this period, in days.")
    ]
    max_period: Annotated[
        float | None, _declare_period("Keep Cepheids below this period, in days.")
    ]
    drop_hosts: Annotated[
        Iterable[str], _declare_names("Remove these hosts' Cepheids, supernovae and distances.")
    ]
    drop_supernovae: Annotated[
        Iterable[str], _declare_names("Remove every light curve of these supernovae.")
    ]
    anchors: Annotated[
        Iterable[str] | None, _declare_names("Keep only these anchors, by host or by name.")
    ]
    drop_anchors: Annotated[
        Iterable[str], _declare_names("Remove these anchors; their hosts keep their Cepheids.")
    ]
    keep: Annotated[
        Mapping[str, Any], _declare_column_cuts("Keep rows by column: values, or a range.")
    ]
    drop: Annotated[
        Mapping[str, Any], _declare_column_cuts("Remove rows by column: values, or a range.")
    ]
    two_rungs: Annotated[
        bool, _declare_switch("Remove the Hubble flow and the supernovae: see --velocities.")
    ]
    keep_calibrators: Annotated[
        bool, _declare_switch("With --two-rungs, keep the hosts' supernovae.")
    ]


class LoadOptions(TypedDict, total=False):
    """The keyword arguments of ``load``. None selects the data set's default."""

    covariance: Annotated[
        Any, _declare_file("Replaces R22's covariance: FITS, text, .npy, or .npz with d and F.")
    ]
    reddening: Annotated[
        float | None,
        Declaration(
            Number(), "R in H - R (V - I). Default: 0.41 for R11, 0.39 for R16, else 0.386."
        ),
    ]
    zero_point_error: Annotated[
        float | None,
        Declaration(
            Number(0, unit="mag"),
            "Error of the ground-to-HST zero point, in mag. Default: 0.04 for R11, 0.03 for R16.",
        ),
    ]
    flow: Annotated[
        str | None, Declaration(Text(), "For R22: pantheon_plus replaces its supernovae.")
    ]
    variant: Annotated[
        Any, _declare_file("For h0dn: a variant of the network (V00, V99, ...), or a TOML file.")
    ]
    as_published: Annotated[
        bool | None, _declare_switch("For h0dn: reproduce the published code's known bugs.")
    ]
    add_cepheids: Annotated[Any, _declare_file("A table of additional Cepheids.")]
    add_anchors: Annotated[
        Any, _declare_file("A table of anchors, which replace those of the same hosts.")
    ]
    add_distances: Annotated[Any, _declare_file("A table of host distances from other indicators.")]
    add_supernovae: Annotated[Any, _declare_file("A table of additional calibrator supernovae.")]
    covariates: Annotated[
        Any, _declare_file("A table to join onto the rows, by its host, name or supernova.")
    ]
    blind: Annotated[
        str | None,
        Declaration(_Secret(), "Shift H0 by an offset derived from this secret.", is_verbatim=True),
    ]
