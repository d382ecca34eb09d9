"""The selection limits of hosts and of the Hubble flow, and the model of host velocities.

An option accepts each of them as an object, as a mapping of its fields, or as text such as
``redshift,cz=3300,width=300``.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, get_args

lazy import pandas as pd

from fastladder.errors import InputError, require_choice
from fastladder.galaxies import normalise_host_name
from fastladder.options.base import BaseOptions, declare_option, get_declarations, parse_options
from fastladder.options.parsing import (
    collect_unique,
    is_none_literal,
    parse_boolean,
    split_assignment,
)
from fastladder.options.values import (
    REPEATED_FLAG,
    AnyOf,
    Boolean,
    Choice,
    DataSource,
    Names,
    Number,
    ValueType,
    freeze_value,
    is_number,
)

Observable = Literal["magnitude", "redshift", "unlimited"]

MAX_VELOCITY = 15_000.0  # km/s: z = 0.05, where the inverted series of the distance ends


class _HostNames(Names):
    """At least one host, normalised and without repeats. Text separates them by "+"."""

    def convert(self, name: str, value: Any) -> tuple[str, ...]:
        names = super().convert(name, value.split("+") if isinstance(value, str) else value)
        if not names:
            raise InputError(f"{name} must name at least one host, or be None; got {value!r}.")
        return tuple(dict.fromkeys(map(normalise_host_name, names)))


class _Matrix(DataSource):
    """A snapshot of a matrix, or the name of its file."""

    def convert(self, name: str, value: Any) -> Any:
        if isinstance(value, Mapping):  # the form that ``to_dict`` gives a DataFrame
            return pd.DataFrame(_to_json_value(value))
        return freeze_value(value)


def _declare_float(default: float | None, minimum: float, maximum: float, unit: str) -> Any:
    return declare_option(default, Number(minimum, maximum, unit, as_float=True))


def _to_json_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return list(map(_to_json_value, value))
    if hasattr(value, "to_dict"):
        return value.to_dict()
    return value.tolist() if hasattr(value, "tolist") else value


@dataclass(frozen=True, eq=False)
class _CompoundOption(BaseOptions):
    """The value of one option, which has fields of its own."""

    def _qualify_name(self, name: str) -> str:
        return f"{type(self).__name__}.{name}"

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values. The option accepts that form too."""
        return {name: _to_json_value(value) for name, value in vars(self).items()}


@dataclass(frozen=True, eq=False, kw_only=True)
class HostLimit(_CompoundOption):
    """A limit on ``hosts`` or, by default, on all the hosts that no other limit names."""

    kind: ClassVar[Observable]
    hosts: Iterable[str] | None = declare_option(None, _HostNames())

    def to_dict(self) -> dict[str, Any]:
        return {"kind": self.kind, **super().to_dict()}


@dataclass(frozen=True, eq=False)
class MagnitudeLimit(HostLimit):
    """Hosts were selected if their supernova was brighter than ``magnitude``.

    The probability is Phi((magnitude - observed) / width), and ``error`` is that of a typical
    supernova. A fit depends on the three only for hosts that have a ``RedshiftLimit`` too.
    """

    kind = "magnitude"
    magnitude: float = _declare_float(14.0, 5, 30, "mag")
    width: float = _declare_float(0.15, 0, 2, "mag")
    error: float = _declare_float(0.13, 0.05, 2, "mag")


@dataclass(frozen=True, eq=False)
class RedshiftLimit(HostLimit):
    """Hosts were selected with probability Phi((cz - observed) / width); km/s in the CMB frame."""

    kind = "redshift"
    cz: float = _declare_float(3300.0, 100, MAX_VELOCITY, "km/s")
    width: float = _declare_float(300.0, 0, MAX_VELOCITY, "km/s")

    def _validate_combination(self) -> None:
        if self.width > self.cz:
            raise InputError(f"RedshiftLimit.width must be <= cz={self.cz:g}; got {self.width:g}.")


@dataclass(frozen=True, eq=False)
class Unlimited(HostLimit):
    """The volume prior on the hosts, with no limit. No real sample is like this."""

    kind = "unlimited"


@dataclass(frozen=True, eq=False)
class FlowLimit(_CompoundOption):
    """The observable that limits the Hubble flow: "magnitude", "redshift" or "unlimited".

    Peculiar velocities of this ``dispersion``, in km/s, scatter more supernovae into the sample
    than out of it. By default that small correction is omitted, and "redshift" is then the
    standard fit.
    """

    kind: Observable = declare_option("magnitude", Choice(*get_args(Observable)))
    dispersion: float = declare_option(0.0, Number(0, 2500, "km/s", as_float=True))


@dataclass(frozen=True, eq=False)
class Velocities(_CompoundOption):
    """Fit the hosts' redshifts too, as Hubble's law plus peculiar velocities.

    Attributes
    ----------
    dispersion
        The standard deviation of each host's independent velocity, in km/s; "free" fits
        ``sigma_v``.
    corrections
        Apply the hosts' tabulated peculiar velocities, such as those from a density map.
    bulk_flow
        Fit a bulk flow, as ``V_x``, ``V_y`` and ``V_z``: equatorial components in km/s.
    student
        Degrees of freedom, for velocities that follow Student's t.
    covariance
        The covariance of the line-of-sight velocities, in (km/s)^2, in addition to the dispersion.
        It is a DataFrame whose index and columns are hosts, or a matrix in the order of
        ``ladder.host_redshifts()``.
    """

    dispersion: float | Literal["free"] = declare_option(
        "free", AnyOf(Number(0, MAX_VELOCITY, "km/s", as_float=True), Choice("free"))
    )
    corrections: bool = declare_option(False, Boolean())
    bulk_flow: bool = declare_option(False, Boolean())
    student: float | None = _declare_float(None, 1, 1e6, "degrees of freedom")
    covariance: Any = declare_option(None, _Matrix(), repr=False)

    def _validate_combination(self) -> None:
        if self.student is not None and self.covariance is not None:
            raise InputError("Velocities accepts student or covariance, but not both.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Velocities) and self.to_dict() == other.to_dict()

    __hash__ = BaseOptions.__hash__


class _CompoundType(ValueType):
    """A ``_CompoundOption`` as an object, a mapping of its fields or text. False disables it.

    In text, a word without "=" sets a Boolean field, or else is the value of ``first_field``.
    """

    option_class: type[_CompoundOption]
    first_field = "kind"

    def accepts(self, value: Any) -> bool:
        return value is False or isinstance(value, self.option_class | Mapping | str)

    def convert(self, name: str, value: Any) -> Any:
        if value is False or is_none_literal(value):
            return None
        if isinstance(value, self.option_class):
            return value
        if isinstance(value, str):
            items = (self._split_field(name, entry) for entry in value.split(","))
            return self._build_option(name, collect_unique(name, items), is_text=True)
        return self._build_option(name, dict(value), is_text=False)

    def parse(self, name: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return self._build_option(name, dict(value), is_text=True)
        return parse_boolean(value)

    def _split_field(self, name: str, entry: str) -> tuple[str, str]:
        word, text = split_assignment(name, entry) if "=" in entry else (entry.strip(), None)
        field = word.lower().replace("-", "_")
        if text is not None:
            return field, text
        declaration = get_declarations(self.option_class).get(field)
        if declaration and isinstance(declaration.value_type, Boolean):
            return field, "true"
        return self.first_field, word.lower()

    def _pop_class(self, name: str, values: dict[str, Any]) -> type[_CompoundOption]:
        """Return the class to build, and remove from ``values`` any entry that selects it."""
        return self.option_class

    def _build_option(self, name: str, values: dict[str, Any], is_text: bool) -> _CompoundOption:
        option_class = self._pop_class(name, values)
        declarations = get_declarations(option_class)
        for field in values:
            require_choice(f"setting of {option_class.__name__}", field, declarations)
        return option_class(**parse_options(declarations, values) if is_text else values)


_LIMITS_BY_KIND = frozendict(
    {limit.kind: limit for limit in (MagnitudeLimit, RedshiftLimit, Unlimited)}
)


class _HostLimitType(_CompoundType):
    description = "a MagnitudeLimit, RedshiftLimit or Unlimited, or its text form"
    option_class = HostLimit

    def _pop_class(self, name: str, values: dict[str, Any]) -> type[_CompoundOption]:
        kind = values.pop("kind", None)
        require_choice(name, str(kind), _LIMITS_BY_KIND)
        return _LIMITS_BY_KIND[kind]


class HostLimitsType(ValueType):
    """One ``HostLimit`` or a list of them, held as a tuple, or as None if it is empty."""

    _entry_type = _HostLimitType()
    description = f"{_entry_type.description}, or a list of those"
    flag_type = REPEATED_FLAG

    def accepts(self, value: Any) -> bool:
        return isinstance(value, list | tuple) or self._entry_type.accepts(value)

    def convert(self, name: str, value: Any) -> tuple[HostLimit, ...] | None:
        entries = value if isinstance(value, list | tuple) else [value]
        limits = (self._entry_type.validate(name, entry) for entry in entries if entry is not None)
        return tuple(filter(None, limits)) or None

    def parse(self, name: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._entry_type.parse(name, entry) for entry in value]
        return self._entry_type.parse(name, value)


class FlowLimitType(_CompoundType):
    """A ``FlowLimit``. Of a ``HostLimit``, only the kind matters to the Hubble flow."""

    description = "'magnitude', 'redshift', 'unlimited' or a FlowLimit"
    option_class = FlowLimit

    def accepts(self, value: Any) -> bool:
        return isinstance(value, HostLimit) or super().accepts(value)

    def convert(self, name: str, value: Any) -> Any:
        if isinstance(value, HostLimit):
            return FlowLimit(value.kind)
        return super().convert(name, value)


class VelocitiesType(_CompoundType):
    """A ``Velocities``. True selects its defaults, and a number is its dispersion."""

    description = "True, False, a dispersion in km/s, a Velocities, or its text form"
    option_class = Velocities
    first_field = "dispersion"

    def accepts(self, value: Any) -> bool:
        return value is True or is_number(value) or super().accepts(value)

    def convert(self, name: str, value: Any) -> Any:
        if value is True:
            return Velocities()
        return Velocities(value) if is_number(value) else super().convert(name, value)


def as_host_limits(value: Any) -> tuple[HostLimit, ...] | None:
    """Return the limits that ``value`` denotes, in any form that ``host_limit`` accepts."""
    return None if value is None else HostLimitsType().validate("host_limit", value)
