"""Convert users' numbers to the types that the kernels take, or raise ``InputError``."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastladder.errors import InputError, format_names
from fastladder.units import strip_unit

type Floats = NDArray[np.float64]
type Integers = NDArray[np.int64]
type Mask = NDArray[np.bool_]


def format_position(mask: Any) -> str:
    """Return the position of the first true entry of ``mask``, such as "row 3, column 1"."""
    index = np.argwhere(np.atleast_1d(mask))[0]
    return ", ".join(f"{axis} {i}" for axis, i in zip(("row", "column"), index, strict=False))


def decode_text(value: Any) -> Any:
    """Return bytes, in which astropy holds the text of FITS tables, as a string."""
    return value.decode(errors="replace").rstrip() if isinstance(value, bytes) else value


def as_floats(name: str, values: Any, unit: str | None = None) -> Floats:
    """Return ``values`` as native float64, without a copy if possible. Masked values raise.

    A Quantity is converted to ``unit``: see ``strip_unit``.
    """
    if np.ma.is_masked(values):
        raise InputError(
            f"{name} has a masked value at {format_position(np.ma.getmaskarray(values))}."
        )
    if type(values) is not np.ndarray:
        values = strip_unit(name, values, unit)
    try:
        return np.asarray(values).astype(np.float64, casting="unsafe", copy=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from None


def select_by_names(name: str, values: Any, names: Sequence[str]) -> Any:
    """Return the entries ``names`` of a mapping, a Series or a DataFrame's columns, in that order.

    Unlabelled ``values`` are returned unchanged, and so are any if ``names`` is empty.
    """
    if not (names and hasattr(values, "keys")):
        return values
    labels = list(values.keys())
    if not any(isinstance(label, str) for label in labels):
        return values
    if missing_names := [key for key in names if key not in labels]:
        raise InputError(
            f"{name} is read by its labels, and has none for {format_names(missing_names)}. To "
            "match by position, pass an array."
        )
    return np.stack([as_floats(name, values[key]) for key in names], axis=-1)


def require_finite(name: str, values: Floats) -> Floats:
    """Return ``values``, or raise ``InputError`` at the first entry that is NaN or infinite."""
    mask = ~np.isfinite(values)
    if mask.any():
        raise InputError(
            f"{name} is not finite at {format_position(mask)}: it is {values[mask][0]}."
        )
    return values


def as_count(name: str, value: Any, minimum: int = 1, maximum: int = 2**63 - 1) -> int:
    """Return ``value`` as an int from ``minimum`` to ``maximum``. A float such as 1e6 is valid."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not hasattr(value, "__index__") or not minimum <= value <= maximum:
        raise InputError(f"{name} must be an integer from {minimum} to {maximum:,}, not {value!r}.")
    return operator.index(value)


def as_seed(seed: Any) -> int:
    """Return ``seed`` as a non-negative int."""
    return as_count("seed", seed, minimum=0)
