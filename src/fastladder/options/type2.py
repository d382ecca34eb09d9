"""The options of a Type II-P model, and of its sample's loader and cuts."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypedDict

from fastladder.options.base import BaseOptions, Declaration, declare_option
from fastladder.options.priors import Normal, PriorType, Range
from fastladder.options.values import (
    COLUMN_MAP,
    REPEATED_FLAG,
    AnyOf,
    Boolean,
    ByName,
    Choice,
    Names,
    Number,
    Text,
)

TERMS = ("velocity", "colour", "ae")
PECULIAR_VELOCITY = 150.0  # km/s
VELOCITY_LIMITS = (500.0, 30_000.0)  # km/s
DEPTH_LIMITS = (14, 30)  # mag
ROLL_OFF_LIMITS = (0.1, 3)  # mag
COMMON_ERROR_LIMITS = (0, 1)  # mag


class _TermNames(Names):
    """Standardisation terms. Text separates them by commas or whitespace."""

    flag_type = str

    def __init__(self) -> None:
        super().__init__(TERMS, "term")

    def parse(self, name: str, value: Any) -> Any:
        return value.replace(",", " ").split() if isinstance(value, str) else value


class _ByMethod(ByName):
    """Values by distance method, whose names ignore case."""

    def get_entry_name(self, name: str, key: Any) -> str:
        return super().get_entry_name(name, key).lower()

    def convert(self, name: str, value: Any) -> Mapping[str, Any]:
        entries = super().convert(name, value).items()
        return frozendict({method.lower(): entry for method, entry in entries})


class _CommonError(AnyOf):
    """One error, or one for each method. The repeatable flag supplies either form as a list."""

    def __init__(self) -> None:
        error = Number(*COMMON_ERROR_LIMITS, "mag")
        by_method = _ByMethod(error, syntax="one number, or METHOD=NUMBER for each method")
        super().__init__(error, by_method, flag_type=REPEATED_FLAG)

    def parse(self, name: str, value: Any) -> Any:
        is_scalar = isinstance(value, list) and len(value) == 1 and "=" not in str(value[0])
        return super().parse(name, value[0] if is_scalar else value)


_PIVOT_TYPES = frozendict(
    velocity=Number(*VELOCITY_LIMITS, "km/s"), colour=Number(-5, 5), ae=Number(-5, 5)
)


@dataclass(frozen=True, kw_only=True, eq=False)
class Options(BaseOptions):
    """The keyword arguments of ``Model``, exactly as passed, validated and immutable.

    Attributes
    ----------
    terms
        Some of "velocity", "colour" and "ae"; default: all that the sample has. ``CLASSICAL`` is
        the first two.
    hierarchical
        Draw the true v, c and a from normal populations, and integrate them out. Otherwise their
        noise pulls the coefficients towards zero.
    selection
        Model each survey's magnitude limit. Default: in hierarchical fits, where a depth is given.
    scatter
        "separate" for the Hubble flow and each group of calibrators, or one "shared" by all. With
        "auto", a group of ten or more has a separate one, and smaller ones share the Hubble flow's.
    common_error
        The error that the calibrators' distance moduli share, in magnitudes: one for all, or
        independent ones by method, as ``{"cepheid": 0.03, "trgb": 0.04}``. Default: the table's.
    split
        Fit separate coefficients and populations for the calibrators. H0 then depends on pivots.
    outliers
        Mix in a population with unit variances, of a free fraction.
    share_hosts
        Supernovae that name one host share the error of its distance.
    pivots
        v0 (km/s), c0 and a0 by term. Default: the means over the sample.
    depth, roll_off
        The centres of the priors on the limiting magnitude and on its width, for the whole Hubble
        flow. Default: each survey's own, from those columns; a roll-off of 0.5 without one.
    peculiar_velocity
        The hosts' dispersion, in km/s.
    priors
        A ``Normal`` or ``Range`` by parameter name; "H0" takes a range in km/s/Mpc.
    """

    terms: str | Iterable[str] | None = declare_option(
        None, _TermNames(), "Some of velocity,colour,ae. Default: all that the sample has."
    )
    hierarchical: bool = declare_option(True, Boolean(), "Integrate out the true v, c and a/e.")
    selection: bool | None = declare_option(
        None, Boolean(), "Model the magnitude limit. Default: where there is a depth."
    )
    scatter: str = declare_option(
        "auto",
        Choice("auto", "separate", "shared"),
        "A scatter per sample, or one for all. auto: separate for ten or more calibrators.",
    )
    common_error: float | Mapping[str, float] | None = declare_option(
        None,
        _CommonError(),
        "The error shared by calibrators' moduli, in mag: 0.03, or trgb=0.04 for each method.",
    )
    split: bool = declare_option(
        False, Boolean(), "Fit separate coefficients and populations for the calibrators."
    )
    outliers: bool = declare_option(False, Boolean(), "Add a wide outlier population.")
    share_hosts: bool = declare_option(
        True, Boolean(), "Supernovae in one host share its distance error."
    )
    pivots: Mapping[str, float] = declare_option(frozendict(), ByName(None, _PIVOT_TYPES))
    depth: float | None = declare_option(
        None,
        Number(*DEPTH_LIMITS, "mag"),
        "One nominal magnitude limit for all surveys. Default: one for each survey.",
    )
    roll_off: float | None = declare_option(
        None,
        Number(*ROLL_OFF_LIMITS, "mag"),
        "The width of the magnitude limit. Default: the table's, else 0.5.",
    )
    peculiar_velocity: float = declare_option(
        PECULIAR_VELOCITY, Number(0, 3000, "km/s"), "The hosts' velocity dispersion, in km/s."
    )
    priors: Mapping[str, Normal | Range] = declare_option(
        frozendict(), ByName(PriorType(Normal, Range), merges=True)
    )


class Cuts(TypedDict, total=False):
    """The keyword arguments of ``Sample.select``."""

    drop: Annotated[str | Iterable[str], Declaration(Names(), default=())]
    calibrators: Annotated[bool | str, Declaration(AnyOf(Boolean(), Text()), default=True)]
    min_calibrator_velocity: Annotated[float | None, Declaration(Number(0, unit="km/s"))]
    common_range: Annotated[str | None, Declaration(Choice(*TERMS))]


class LoadOptions(TypedDict, total=False):
    """The keyword arguments of ``load_type2``."""

    terms: Annotated[Iterable[str] | None, Declaration(_TermNames())]
    correlation: Annotated[float | None, Declaration(Number(-1, 1))]
    columns: Annotated[Mapping[str, str | int] | None, Declaration(COLUMN_MAP)]
