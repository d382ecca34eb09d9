"""Parsers of configuration text: scalars, ``NAME=VALUE`` entries and TOML files."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
lazy import tomllib

lazy import tomli_w

from fastladder.errors import InputError, require_choice
lazy from fastladder.files import read_text
lazy from fastladder.provenance import Source

_BOOLEAN_LITERALS = frozendict(
    dict.fromkeys(("true", "t", "yes", "y", "on"), True)
    | dict.fromkeys(("false", "f", "no", "n", "off"), False)
)


def parse_boolean(value: Any) -> Any:
    """Return the bool that text such as "T" or "no" denotes, or else ``value`` unchanged."""
    return _BOOLEAN_LITERALS.get(value.strip().lower(), value) if isinstance(value, str) else value


def parse_number(value: Any) -> Any:
    """Return the float that text denotes, or else ``value`` unchanged."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


def is_none_literal(value: Any) -> bool:
    """Return whether ``value`` is the text "none", in any letter case."""
    return isinstance(value, str) and value.strip().lower() == "none"


def split_assignment(option: str, entry: Any, syntax: str = "NAME=VALUE") -> tuple[str, str]:
    """Split ``entry`` at its first "=". ``option`` and ``syntax`` appear in the error message."""
    name, equals, text = entry.partition("=") if isinstance(entry, str) else ("", "", "")
    if not (equals and name.strip()):
        raise InputError(f"{option} takes {syntax}; got {entry!r}.")
    return name.strip(), text.strip()


def collect_unique(option: str, items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Return ``items`` as a dict. Raise ``InputError`` if a name is repeated."""
    values: dict[str, Any] = {}
    for name, value in items:
        if name in values:
            raise InputError(
                f"{option} sets {name!r} twice, to {values[name]!r} and {value!r}. "
                "Pass each name once."
            )
        values[name] = value
    return values


def parse_assignments(option: str, entries: Any, syntax: str = "NAME=VALUE") -> dict[str, str]:
    """Return the values of ``NAME=VALUE`` entries by name. A repeated name is an error.

    ``entries`` is a list, or one string with whitespace between the entries.
    """
    if not isinstance(entries, list | tuple):
        entries = entries.split() if isinstance(entries, str) else [entries]
    return collect_unique(option, (split_assignment(option, entry, syntax) for entry in entries))


TOML_STRING = (str, "text in quotes")
TOML_NUMBER = (int | float, "a number")
TOML_BOOLEAN = (bool, "true or false")
TOML_ARRAY = (list, "a list")
TOML_TABLE = (dict, "a table")
TOML_ANY = (object, "")


def read_toml(path: Path) -> dict[str, Any]:
    """Return the top-level table of a TOML file."""
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None


def _is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, dict | list) and not value)


def write_toml(settings: Mapping[str, Any], source: Source, path: Path) -> None:
    """Write the non-empty ``settings``, with the warning and the credit of ``source``."""
    comments = ["Simulated data."] if source.simulated else source.credit
    entries = {**settings, "caution": source.caution or None}
    table = {key: value for key, value in entries.items() if not _is_unset(value)}
    text = "".join(f"# {comment}\n" for comment in comments) + tomli_w.dumps(table)
    path.write_text(text, encoding="utf-8")


def normalise_keys(location: str, table: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``table`` with lower-case keys. ``location`` prefixes the error message."""
    result = {key.lower(): value for key, value in table.items()}
    if len(result) < len(table):
        raise InputError(f"{location} has the same key twice, in different letter case.")
    return result


def validate_table(
    location: str, table: Mapping[str, Any], types: Mapping[str, Any]
) -> dict[str, Any]:
    """Return ``table`` with lower-case keys, after checking each key and value against ``types``.

    ``types`` maps each valid key to a pair such as ``TOML_NUMBER``: a type and its description.
    """
    result = normalise_keys(location, table)
    for key, value in result.items():
        require_choice(f"key in {location}:", key, types)
        expected_type, description = types[key]
        is_misplaced_boolean = isinstance(value, bool) and expected_type in (int, int | float)
        if is_misplaced_boolean or not isinstance(value, expected_type):
            raise InputError(f"{location}: {key} must be {description}, not {value!r}.")
    return result
