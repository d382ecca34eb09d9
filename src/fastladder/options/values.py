"""The types of option values. Each type validates, parses and merges its own values."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from numbers import Real
from typing import Any, Literal

from fastladder.errors import InputError, require_choice
from fastladder.options.parsing import (
    is_none_literal,
    parse_assignments,
    parse_boolean,
    parse_number,
)
lazy from fastladder.user_code.snapshot import snapshot_function

REPEATED_FLAG = list[str]
_BUILTIN_SCALARS = frozenset({bool, int, float, str})


def unwrap_scalar(value: Any) -> Any:
    """Return the Python value of a NumPy scalar or 0-d array, and any other value unchanged."""
    if type(value) not in _BUILTIN_SCALARS and getattr(value, "shape", None) == ():
        return value.item()
    return value


def is_number(value: Any) -> bool:
    """Return whether ``value`` is a real number of Python or NumPy. A bool is not."""
    value = unwrap_scalar(value)
    return type(value) is float or (isinstance(value, Real) and not isinstance(value, bool))


def is_sequence(value: Any) -> bool:
    """Return whether ``value`` is an iterable other than text or a mapping."""
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def freeze_value(value: Any) -> Any:
    """Return a snapshot of ``value`` that later changes to the original cannot affect.

    Mappings become ``frozendict``, lists tuples, and arrays read-only copies. pandas objects and
    sparse matrices have no read-only form and are only copied. A function is copied with the values
    that it references.
    """
    if callable(value):
        return snapshot_function(value)
    if isinstance(value, Mapping):
        return frozendict({key: freeze_value(item) for key, item in value.items()})
    if type(value) in (list, tuple):
        return tuple(map(freeze_value, value))
    if not (hasattr(value, "shape") and hasattr(value, "copy")):
        return value
    snapshot = value.copy()
    if hasattr(snapshot, "setflags"):
        snapshot.setflags(write=False)
    return snapshot


class ValueType(ABC):
    """The set of valid values of an option.

    Attributes
    ----------
    description
        Completes the sentence "``name`` must be ..." in error messages.
    flag_type
        The annotation from which Typer builds the command-line flag.
    """

    description: str
    flag_type: Any = str

    @abstractmethod
    def accepts(self, value: Any) -> bool:
        """Return whether ``value`` has this type. ``convert`` may still reject its contents."""

    def convert(self, name: str, value: Any) -> Any:
        """Return the immutable form of an accepted ``value``."""
        return value

    def validate(self, name: str, value: Any) -> Any:
        """Return the immutable form of ``value``, or raise an ``InputError`` that names it."""
        value = unwrap_scalar(value)
        if not self.accepts(value):
            raise InputError(f"{name} must be {self.description}; got {value!r}.")
        return self.convert(name, value)

    def parse(self, name: str, value: Any) -> Any:
        """Convert a value from a file or a command line. Leave invalid ones to ``validate``."""
        return value

    def merge(self, name: str, current: Any, change: Any) -> Any:
        """Return the validated value of a variant that applies ``change`` to ``current``."""
        return self.validate(name, change)


class Boolean(ValueType):
    """True or False."""

    description = "True or False"
    flag_type = bool

    def accepts(self, value: Any) -> bool:
        return value is True or value is False

    def parse(self, name: str, value: Any) -> Any:
        return parse_boolean(value)


class Number(ValueType):
    """A number from ``minimum`` to ``maximum``, or above ``minimum`` if ``excludes_minimum``.

    It is finite unless ``allows_infinity``. An integer stays one unless ``as_float``.
    """

    flag_type: Any = float

    def __init__(
        self,
        minimum: float = -math.inf,
        maximum: float = math.inf,
        unit: str = "",
        *,
        excludes_minimum: bool = False,
        allows_infinity: bool = False,
        as_float: bool = False,
    ) -> None:
        self.minimum = minimum
        self.maximum = maximum
        self._excludes_minimum = excludes_minimum
        self._allows_infinity = allows_infinity
        self._as_float = as_float
        bounds = []
        if minimum > -math.inf:
            bounds.append(f"{'>' if excludes_minimum else '>='} {minimum:g}")
        if maximum < math.inf:
            bounds.append(f"<= {maximum:g}")
        noun = "a number" if bounds else "a finite number"
        self.description = " ".join(filter(None, (noun, " and ".join(bounds), unit)))

    def accepts(self, value: Any) -> bool:
        return (
            is_number(value)
            and self.minimum <= value <= self.maximum
            and not (self._excludes_minimum and value == self.minimum)
            and (self._allows_infinity or abs(value) < math.inf)
        )

    def convert(self, name: str, value: Any) -> float:
        return value if type(value) is int and not self._as_float else float(value)

    def parse(self, name: str, value: Any) -> Any:
        return parse_number(value)


class Count(Number):
    """A non-negative integer. A float with an integer value, such as ``1e6``, is converted."""

    flag_type = int

    def __init__(self) -> None:
        super().__init__(0)
        self.description = "an integer >= 0"

    def accepts(self, value: Any) -> bool:
        return super().accepts(value) and value == int(value)

    def convert(self, name: str, value: Any) -> int:
        return int(value)

    def parse(self, name: str, value: Any) -> Any:
        return int(value) if isinstance(value, str) and value.isdecimal() else parse_number(value)


class Text(ValueType):
    """Any string."""

    description = "a string"

    def accepts(self, value: Any) -> bool:
        return isinstance(value, str)


class Choice(Text):
    """One of some strings."""

    def __init__(self, *choices: str) -> None:
        self.choices = choices
        self.description = " or ".join(map(repr, choices))
        self.flag_type = Literal[choices]

    def convert(self, name: str, value: Any) -> Any:
        require_choice(name, value, self.choices)
        return value


class Names(ValueType):
    """One name or an iterable of names, held as a tuple. A catalogue number is a name too.

    Any ``choices`` are the valid names, each of which is a ``noun``. With ``splits_text``, a
    configuration file may separate the names by whitespace.
    """

    description = "a list of names"
    flag_type: Any = REPEATED_FLAG

    def __init__(
        self, choices: Collection[str] = (), noun: str = "", *, splits_text: bool = False
    ) -> None:
        self.choices = choices
        self._noun = noun
        self._splits_text = splits_text

    def accepts(self, value: Any) -> bool:
        return isinstance(value, str) or is_sequence(value)

    def convert(self, name: str, value: Any) -> tuple[str, ...]:
        names = (value,) if isinstance(value, str) else tuple(map(unwrap_scalar, value))
        for entry in names:
            if isinstance(entry, bool) or not isinstance(entry, str | int):
                raise InputError(f"{name} must be {self.description}; it contains {entry!r}.")
            if self.choices:
                require_choice(self._noun, entry, self.choices)
        return tuple(map(str, names))

    def parse(self, name: str, value: Any) -> Any:
        if type(value) is int:  # ini and YAML readers convert a catalogue number
            return str(value)
        return value.split() if self._splits_text and isinstance(value, str) else value


class DataSource(ValueType):
    """A path or name, or the data itself: a table, a matrix or a mapping. Its reader checks it."""

    description = "a path, a table or an array"

    def accepts(self, value: Any) -> bool:
        return isinstance(value, str | os.PathLike) or not isinstance(value, Real | None)


class AnyOf(ValueType):
    """A union of types. The first one that accepts a value handles it."""

    def __init__(self, *members: ValueType, flag_type: Any = str) -> None:
        self.members = members
        self.description = ", or ".join(member.description for member in members)
        self.flag_type = flag_type

    def accepts(self, value: Any) -> bool:
        return any(member.accepts(value) for member in self.members)

    def convert(self, name: str, value: Any) -> Any:
        member = next(member for member in self.members if member.accepts(value))
        return member.convert(name, value)

    def parse(self, name: str, value: Any) -> Any:
        for member in self.members:
            if isinstance(member, ByName) and not member.is_parseable(value):
                continue
            if (parsed := member.parse(name, value)) is not value:
                return parsed
        return value


class ByName(ValueType):
    """A mapping from names to values of ``value_type``, held as a ``frozendict``.

    Parameters
    ----------
    value_type
        The type of every entry that ``entry_types`` does not list. If it is None, ``entry_types``
        lists all the valid names.
    allows_none
        Whether None is a valid entry. Otherwise None in a variant removes the entry.
    merges
        Whether a variant's entries update the current ones, instead of replacing them all.
    syntax
        The text form of one entry.
    """

    flag_type = REPEATED_FLAG

    def __init__(
        self,
        value_type: ValueType | None,
        entry_types: Mapping[str, ValueType] = frozendict(),
        *,
        allows_none: bool = False,
        merges: bool = False,
        syntax: str = "NAME=VALUE",
    ) -> None:
        self.value_type = value_type
        self.entry_types = entry_types
        self.syntax = syntax
        self._allows_none = allows_none
        self._merges = merges
        self.description = "a mapping of names to values"

    def accepts(self, value: Any) -> bool:
        return hasattr(value, "items") or (isinstance(value, list | tuple) and not value)

    def get_entry_name(self, name: str, key: Any) -> str:
        """Return the name by which the entry ``key`` of the option ``name`` is identified."""
        if not isinstance(key, str):
            raise InputError(f"The keys of {name} must be names; got {key!r}.")
        return key

    def _get_entry_type(self, name: str, entry_name: str) -> ValueType:
        if self.value_type is not None:
            return self.entry_types.get(entry_name, self.value_type)
        require_choice(f"key of {name}", entry_name, self.entry_types)
        return self.entry_types[entry_name]

    def convert(self, name: str, value: Any) -> Mapping[Any, Any]:
        entries = {}
        entry_names = set()
        for key, entry in value.items() if len(value) else ():
            entry_name = self.get_entry_name(name, key)
            if entry_name in entry_names:
                raise InputError(f"{name} sets {entry_name!r} twice. Pass each name once.")
            entry_names.add(entry_name)
            entry_type = self._get_entry_type(name, entry_name)
            if entry is not None or not self._allows_none:
                entry = entry_type.validate(f"{name}[{entry_name!r}]", entry)
            entries[key] = entry
        return frozendict(entries)

    def is_parseable(self, value: Any) -> bool:
        """Return whether ``value`` is a mapping, or looks like ``NAME=VALUE`` entries."""
        return isinstance(value, Mapping | list | tuple) or "=" in str(value)

    def parse(self, name: str, value: Any) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            value = parse_assignments(name, value, self.syntax)
        return {
            key: None
            if entry is None or is_none_literal(entry)
            else self._get_entry_type(name, key).parse(f"{name}[{key!r}]", entry)
            for key, entry in value.items()
        }

    def merge(self, name: str, current: Any, change: Any) -> Any:
        if not (self._merges and self.accepts(change) and len(change)):
            return self.validate(name, change)
        changed = dict(change.items())
        if not self._allows_none:
            changed = {key: entry for key, entry in changed.items() if entry is not None}
        changed = dict(self.convert(name, changed))
        changed_names = {self.get_entry_name(name, key) for key, _ in change.items()}
        # An entry whose key is unchanged keeps its position, which is the order of the parameters.
        retained = {
            key: entry
            for key, entry in current.items()
            if key in changed or self.get_entry_name(name, key) not in changed_names
        }
        return frozendict(retained | changed)


COLUMN_MAP = ByName(AnyOf(Text(), Count()), syntax="COLUMN=FILE_COLUMN")
