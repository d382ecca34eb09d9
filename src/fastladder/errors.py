"""The exception classes, and helpers that format their messages."""

import difflib
from collections.abc import Collection, Iterable
from typing import Any


class FastladderError(Exception):
    """Base class. The message names the cause and, where there is one, the remedy."""


class InputError(FastladderError, ValueError):
    """Data or options that cannot be used."""


class UnknownNameError(InputError):
    """A name that is not among the allowed values, for example a misspelt one."""


class WriteError(InputError, OSError):
    """An output directory is locked by another writer, read-only or on a full disk."""


class DataUnavailableError(FastladderError, FileNotFoundError):
    """A public data file is neither on disk nor downloadable."""


class ConvergenceError(FastladderError, RuntimeError):
    """An optimiser or sampler did not converge."""


def format_names(names: Iterable[Any], max_count: int = 8) -> str:
    """Return ``names`` joined by commas, truncated after ``max_count`` of them."""
    items = [str(name) for name in names]
    suffix = f" and {len(items) - max_count} more" if len(items) > max_count else ""
    return ", ".join(items[:max_count]) + suffix


def require_choice(description: str, value: Any, allowed_values: Collection[Any]) -> None:
    """Raise ``UnknownNameError``, with the closest match, unless ``value`` is allowed."""
    if value not in allowed_values:
        names = [str(name) for name in allowed_values]
        case_matches = [name for name in names if name.lower() == str(value).lower()]
        suggestions = case_matches or difflib.get_close_matches(str(value), names, n=1)
        hint = f" Did you mean {suggestions[0]!r}?" if suggestions else ""
        raise UnknownNameError(
            f"Unknown {description} {value!r}.{hint} "
            f"Choose from: {format_names(allowed_values, 12)}."
        )
