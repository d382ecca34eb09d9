"""Option declarations, and the validator, parser and merge rule that all of them share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache
from typing import Any, NamedTuple, Self, get_args

from fastladder.errors import require_choice
from fastladder.options.parsing import is_none_literal
from fastladder.options.values import ValueType


class Declaration(NamedTuple):
    """The definition of one option, for every interface.

    Attributes
    ----------
    help, metavar
        The command line's help. An option without ``help`` is available in Python only.
    default
        If it is None, False or empty, then None selects it.
    is_verbatim
        Whether the text "none" is an ordinary value of the option.
    """

    value_type: ValueType
    help: str = ""
    metavar: str | None = None
    default: Any = None
    is_verbatim: bool = False

    def validate(self, name: str, value: Any) -> Any:
        """Return the immutable form of ``value``, or raise ``InputError``."""
        if value is self.default or (value is None and not self.default):
            return self.default
        return self.value_type.validate(name, value)

    def parse(self, name: str, value: Any) -> Any:
        """Return the Python form of a value from a configuration file or a command line."""
        if value is None or (is_none_literal(value) and not self.is_verbatim):
            return None
        return self.value_type.parse(name, value)

    def merge(self, name: str, current: Any, change: Any) -> Any:
        """Return the validated value of a variant that applies ``change`` to ``current``."""
        if change is None:
            return self.validate(name, None)
        return self.value_type.merge(name, current, change)


type Declarations = Mapping[str, Declaration]


def declare_option(
    default: Any, value_type: ValueType, help: str = "", metavar: str | None = None, **flags: Any
) -> Any:
    """Return a field of a ``BaseOptions`` dataclass. ``flags`` go to ``dataclasses.field``."""
    declaration = Declaration(value_type, help, metavar, default)
    return field(default=default, metadata={"declaration": declaration}, **flags)


def _collect_declarations(definition: type) -> Declarations:
    """Return the options of ``definition`` by name.

    ``definition`` is a ``BaseOptions`` dataclass, or a ``TypedDict`` of keyword arguments whose
    annotations are ``Annotated[type, Declaration(...)]``.
    """
    if is_dataclass(definition):
        return frozendict({item.name: item.metadata["declaration"] for item in fields(definition)})
    annotations = definition.__annotations__.items()
    return frozendict({name: get_args(annotation)[1] for name, annotation in annotations})


get_declarations: Callable[[type], Declarations] = cache(_collect_declarations)


def get_text_declarations(definition: type) -> Declarations:
    """Return those options of ``definition`` that can be set outside Python."""
    declarations = get_declarations(definition).items()
    return {name: declaration for name, declaration in declarations if declaration.help}


def validate_options(
    definition: type, values: Mapping[str, Any], noun: str = "option"
) -> dict[str, Any]:
    """Return ``values`` in immutable form, after checking them against ``definition``.

    An unknown name raises ``UnknownNameError``, whose message calls it a ``noun``.
    """
    declarations = get_declarations(definition)
    for name in values:
        require_choice(noun, name, declarations)
    return {name: declarations[name].validate(name, value) for name, value in values.items()}


def parse_options(
    declarations: Declarations, settings: Mapping[str, Any], noun: str = "option"
) -> dict[str, Any]:
    """Convert ``settings`` from TOML, YAML, an ini file or a command line to keyword arguments.

    The function that receives the result validates it.
    """
    for name in settings:
        require_choice(noun, name, declarations)
    return {name: declarations[name].parse(name, value) for name, value in settings.items()}


def _are_equal(first: Any, second: Any) -> bool:
    """Compare option values, which may contain arrays and tables."""
    if first is second:
        return True
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(
            _are_equal(value, second[key]) for key, value in first.items()
        )
    if hasattr(first, "equals"):
        return bool(first.equals(second))
    if hasattr(first, "shape") or hasattr(second, "shape"):
        return (
            type(first) is type(second)
            and first.shape == second.shape
            and not (first != second).sum()
        )
    return bool(first == second)


@dataclass(frozen=True, eq=False)
class BaseOptions:
    """A validated, immutable set of options that holds no derived values.

    A subclass is a ``dataclass(frozen=True, eq=False)`` whose fields come from ``declare_option``.
    """

    def __post_init__(self) -> None:
        values = vars(self)
        for name, declaration in get_declarations(type(self)).items():
            values[name] = declaration.validate(self._qualify_name(name), values[name])
        self._validate_combination()

    def _qualify_name(self, name: str) -> str:
        """Return the name of a field as error messages show it."""
        return name

    def _validate_combination(self) -> None:
        """Raise ``InputError`` if individually valid fields contradict each other."""

    def _add_implied_changes(self, changes: dict[str, Any]) -> None:
        """Add to the validated ``changes`` any others that they imply."""

    def _get_declaration(self, name: str) -> Declaration:
        declarations = get_declarations(type(self))
        require_choice("option", name, declarations)
        return declarations[name]

    def _copy_with(self, changes: dict[str, Any]) -> Self:
        """Return a copy with the validated ``changes``.

        It bypasses the frozen ``__init__``, which would take a tenth of a Gaussian fit's time.
        """
        self._add_implied_changes(changes)
        options = object.__new__(type(self))
        vars(options).update(vars(self), **changes)
        options._validate_combination()
        return options

    def replace(self, **changes: Any) -> Self:
        """Return a copy in which each named option is overwritten. See also ``merge_options``."""
        for name, value in changes.items():
            changes[name] = self._get_declaration(name).validate(name, value)
        return self._copy_with(changes)

    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Convert values from a configuration file or a command line to keyword arguments."""
        return parse_options(get_text_declarations(cls), settings)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and _are_equal(vars(self), vars(other))

    def __hash__(self) -> int:
        scalars = (value for value in vars(self).values() if isinstance(value, str | int | float))
        return hash((type(self), *scalars))


def merge_options[OptionSet: BaseOptions](
    options: OptionSet, changes: Mapping[str, Any]
) -> OptionSet:
    """Return the options of a variant.

    An option that ``changes`` does not name is kept. ``priors``, ``fixed`` and ``columns`` merge
    by name, and ``fixed={"x": None}`` frees one parameter. A ``Term`` or ``Shift`` replaces any of
    the same class on the same parameters, and is otherwise appended. An empty collection clears
    its option. Every other value overwrites the current one.
    """
    if not changes:
        return options
    current = vars(options)
    return options._copy_with(
        {
            name: options._get_declaration(name).merge(name, current[name], change)
            for name, change in changes.items()
        }
    )
