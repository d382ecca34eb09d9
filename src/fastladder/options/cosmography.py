"""The options of ``FlatLCDM``, and of the loaders of cosmography's data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypedDict

from fastladder.errors import InputError
from fastladder.options.base import BaseOptions, Declaration, declare_option
from fastladder.options.loading import ColumnCuts
from fastladder.options.priors import PriorType, Range
from fastladder.options.values import (
    COLUMN_MAP,
    DataSource,
    Number,
    ValueType,
    is_number,
    is_sequence,
)

DEFAULT_H0_RANGE = Range(10.0, 400.0)


@dataclass(frozen=True, kw_only=True, eq=False)
class Options(BaseOptions):
    """The options of ``FlatLCDM``.

    Attributes
    ----------
    h0
        The prior range of H0, in km/s/Mpc.
    omega_m
        The prior range of Omega_m. None selects the default for the kind of data.
    """

    h0: Range = declare_option(DEFAULT_H0_RANGE, PriorType(Range))
    omega_m: Range | None = declare_option(None, PriorType(Range))

    def _validate_combination(self) -> None:
        if self.h0.low <= 0:
            raise InputError(f"h0 must be positive; got {self.h0}.")
        if self.omega_m and (self.omega_m.low < 0 or self.omega_m.high > 1):
            raise InputError(f"omega_m must lie within 0 to 1; got {self.omega_m}.")


class _RedshiftPair(ValueType):
    description = "two numbers: the redshifts of the lens and of the source"

    def accepts(self, value: Any) -> bool:
        is_pair = is_sequence(value) and hasattr(value, "__len__") and len(value) == 2
        return is_pair and all(map(is_number, value))

    def convert(self, name: str, value: Any) -> tuple[float, ...]:
        return tuple(map(float, value))


class LoadOptions(TypedDict, total=False):
    """The keyword arguments of ``load_supernovae``, ``load_lenses`` and ``load_bao`` together."""

    covariance: Annotated[Any, Declaration(DataSource())]
    systematics: Annotated[Any, Declaration(DataSource())]
    inverse_covariance: Annotated[Any, Declaration(DataSource())]
    columns: Annotated[Mapping[str, str | int] | None, Declaration(COLUMN_MAP)]
    keep: Annotated[Mapping[str, Any] | None, Declaration(ColumnCuts())]
    redshifts: Annotated[tuple[float, float] | None, Declaration(_RedshiftPair())]
    fiducial: Annotated[float | None, Declaration(Number(0, unit="Mpc", excludes_minimum=True))]
