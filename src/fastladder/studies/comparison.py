"""What all studies share: published values, R22's ladder, and the rule that compares values.

A study is a module of this package with a function
``reproduce(seed=0, threads=None, progress=None) -> list[Comparison]``.
"""

import math
import tomllib
from collections.abc import Callable
from decimal import Decimal
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np

from fastladder.datasets.loading import load
from fastladder.errors import DataUnavailableError
from fastladder.ladder.data.ladder import Ladder
from fastladder.validation import Floats

# A value with its printed digits, or a list of such values that represents their sum.
type Printed = Decimal | int | list[Decimal]

STANDARD_ERROR_COUNT = 3
UNKNOWN_CAUSE = "The cause is not established."
_BATCH_COUNT = 64


class SampledValue(NamedTuple):
    """A computed value and its Monte Carlo standard error, which is 0 for an exact value."""

    value: float
    error: float = 0.0


class Comparison(NamedTuple):
    """One row of a study.

    Attributes
    ----------
    tolerance
        Half a unit of the last printed digit, plus 3 times ``monte_carlo_error``.
    monte_carlo_error
        The standard error of ``computed - published``. It includes the published value's own
        error only where ``note`` gives the basis for it.
    relative_difference
        ``(computed - published) / abs(published)``; None if ``published`` is 0.
    status
        "agrees" or "differs"; "no-data" if either value is unavailable; "other-setup" if the two
        values come from different set-ups; "circular" if they match but the published value was
        an input, or was used to infer a setting.
    cause
        Why the row differs; empty for any other status.
    """

    name: str
    published: float | None
    computed: float | None
    tolerance: float | None = None
    monte_carlo_error: float | None = None
    relative_difference: float | None = None
    status: str = "no-data"
    note: str = ""
    cause: str = ""


def load_published(name: str) -> dict[str, Any]:
    """Read ``<name>.toml`` of ``fastladder_data``, with decimals that keep their printed digits."""
    text = files("fastladder_data").joinpath(f"{name}.toml").read_text(encoding="utf-8")
    return tomllib.loads(text, parse_float=Decimal)


def estimate_statistic(statistic: Callable[..., Any], *draws: Any) -> SampledValue:
    """Return ``statistic(*draws)``, with its standard error from consecutive batches of draws."""
    arrays: list[Floats] = [np.asarray(column) for column in draws]
    batches = zip(*(np.array_split(array, _BATCH_COUNT) for array in arrays), strict=True)
    error = np.std([statistic(*batch) for batch in batches], ddof=1) / math.sqrt(_BATCH_COUNT)
    return SampledValue(float(statistic(*arrays)), float(error))


def compare_value(
    name: str,
    published: Printed | None,
    computed: SampledValue | float | None,
    note: str = "",
    *,
    cause: str = UNKNOWN_CAUSE,
    published_error: float = 0.0,
    circular: bool = False,
    same_setup: bool = True,
) -> Comparison:
    """Compare ``computed`` with ``published``; either is None if it is unavailable.

    ``published_error`` is the published value's Monte Carlo standard error. ``cause`` is reported
    only if the row differs, which a ``circular`` row can.
    """
    terms = [] if published is None else published if isinstance(published, list) else [published]
    expected = float(sum(terms)) if terms else None
    if computed is None:
        return Comparison(name, expected, None, note=note)
    value, error = computed if isinstance(computed, SampledValue) else (float(computed), 0.0)
    if expected is None:
        return Comparison(name, None, value, monte_carlo_error=error, note=note)
    rounding = sum(10.0 ** int(Decimal(term).as_tuple().exponent) / 2 for term in terms)
    error = math.hypot(error, published_error)
    tolerance = rounding + STANDARD_ERROR_COUNT * error
    if not same_setup:
        status = "other-setup"
    elif abs(value - expected) <= tolerance:
        status = "circular" if circular else "agrees"
    else:
        status = "differs"
    relative_difference = (value - expected) / abs(expected) if expected else None
    cause = cause if status == "differs" else ""
    return Comparison(
        name, expected, value, tolerance, error, relative_difference, status, note, cause
    )


def load_r22(covariance: Any, flow: str | None = None) -> tuple[Ladder | None, str]:
    """Return the ladder and its warning, or None and the reason if the data are unavailable."""
    try:
        ladder = load("r22", covariance=covariance, flow=flow)
    except DataUnavailableError as error:
        return None, str(error)
    return ladder, ladder.source.caution
