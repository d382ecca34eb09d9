"""The priors that a user passes as options."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from fastladder.errors import InputError
from fastladder.options.parsing import parse_number
from fastladder.options.values import Number, ValueType

_FINITE = Number()


@dataclass(frozen=True)
class Normal:
    """A normal prior."""

    mean: float
    sd: float

    def __post_init__(self) -> None:
        if not (_FINITE.accepts(self.mean) and _FINITE.accepts(self.sd) and self.sd > 0):
            raise InputError(f"{self} needs a finite mean and a positive, finite sd.")


@dataclass(frozen=True)
class Range:
    """A prior that is zero outside ``[low, high]``. Inside, it keeps the model's shape."""

    low: float
    high: float

    def __post_init__(self) -> None:
        if not (_FINITE.accepts(self.low) and _FINITE.accepts(self.high) and self.low < self.high):
            raise InputError(f"{self} needs finite limits with low < high.")


_SEPARATORS = ((Normal, "+-"), (Range, ":"))


class PriorType(ValueType):
    """An instance of one of ``classes``. Its text form is ``MEAN+-SD`` or ``LOW:HIGH``."""

    def __init__(self, *classes: type[Normal | Range]) -> None:
        self.classes = classes
        self.description = " or ".join(f"a {prior_class.__name__}" for prior_class in classes)

    def accepts(self, value: Any) -> bool:
        return isinstance(value, self.classes)

    def parse(self, name: str, value: Any) -> Normal | Range:
        if isinstance(value, Normal | Range):
            return value
        for prior_class, separator in _SEPARATORS:
            keys = [field.name for field in fields(prior_class)]
            if isinstance(value, Mapping):
                parts = [value[key] for key in keys] if set(value) == set(keys) else []
            else:
                parts = str(value).replace("±", "+-").split(separator)
            numbers = [parse_number(part) for part in parts]
            if len(numbers) == 2 and all(map(_FINITE.accepts, numbers)):
                return prior_class(*map(float, numbers))
        raise InputError(
            f"{name} needs mean and sd (-0.2+-0.05), low and high (60:80), or none; got {value!r}."
        )
