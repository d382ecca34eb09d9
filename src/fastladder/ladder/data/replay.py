"""The record of how a ladder was loaded and changed, which ``Ladder.reload`` replays."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fastladder.errors import InputError
from fastladder.ladder.data.row_ids import find_row_indices
from fastladder.validation import Integers
lazy from fastladder.user_code.snapshot import snapshot_function


class RowValues(NamedTuple):
    """An argument with one value per row. A replay matches the values to rows by id."""

    description: str
    values: np.ndarray

    def reindex(self, original_ids: Integers, row_ids: Integers) -> np.ndarray:
        """Return the values, which belong to ``original_ids``, in the order of ``row_ids``."""
        indices = find_row_indices(row_ids, original_ids)
        if new_row_count := np.count_nonzero(indices < 0):
            raise InputError(
                f"{self.description} was given row by row, and has no value for {new_row_count:,} "
                "rows of the reloaded ladder. Pass the option to load, and then repeat that step."
            )
        return self.values[indices]


class RowFunction:
    """The snapshot of an argument that is a function of the rows.

    If it references an object that cannot be pickled, the ladder is pickled without it.
    """

    def __init__(self, description: str, function: Callable[[pd.DataFrame], Any] | None) -> None:
        self.description = description
        self.function = None if function is None else snapshot_function(function)

    def __call__(self, rows: pd.DataFrame) -> Any:
        if self.function is None:
            raise InputError(
                f"{self.description} is a function that could not be pickled with the ladder. Pass "
                "the option to load, and then repeat that step."
            )
        return self.function(rows)

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return _unpickle_row_function, (self.description, pickle.dumps(self.function))
        except InputError:
            return RowFunction, (self.description, None)


def _unpickle_row_function(description: str, state: bytes) -> RowFunction:
    return RowFunction(description, pickle.loads(state))


@dataclass(frozen=True, eq=False, repr=False)  # an argument may be the blinding offset
class Step:
    """One call of a method of ``Ladder`` that returns a ladder."""

    method_name: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def replay[Ladder](self, ladder: Ladder, original_ids: Integers, row_ids: Integers) -> Ladder:
        """Repeat the call, first made on rows with ``original_ids``, on rows with ``row_ids``."""

        def resolve_argument(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: resolve_argument(item) for key, item in value.items()}
            return value.reindex(original_ids, row_ids) if isinstance(value, RowValues) else value

        method: Callable[..., Ladder] = getattr(ladder, self.method_name)
        return method(*map(resolve_argument, self.args), **self.kwargs)


@dataclass(frozen=True, eq=False, repr=False)
class LoadRecord[Ladder]:
    """A picklable ``loader``, the ``options`` that it was called with, and the later ``steps``."""

    loader: Callable[..., Ladder]
    options: Mapping[str, Any]
    steps: tuple[Step, ...] = ()

    def append_step(
        self, method_name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> LoadRecord[Ladder]:
        """Return the record with one more step."""
        step = Step(
            method_name,
            tuple(map(snapshot_argument, args)),
            {name: snapshot_argument(value) for name, value in kwargs.items()},
        )
        return LoadRecord(self.loader, self.options, (*self.steps, step))


def snapshot_argument(value: Any) -> Any:
    """Return ``value``, as a copy-on-write copy if it is a DataFrame that the user may edit."""
    return value.copy(deep=False) if isinstance(value, pd.DataFrame) else value
