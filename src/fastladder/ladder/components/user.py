"""The components that hold a user's physics: ``Shift``, ``Term`` and linear columns."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from fastladder.errors import InputError, require_choice
from fastladder.galaxies import MILKY_WAY
from fastladder.inference.priors import get_prior_scale
from fastladder.inference.user_terms import BoundUserFunction, Term, UserFunction
from fastladder.ladder.components.base import (
    Component,
    Contribution,
    ModelContext,
    NamedTerm,
    NonlinearMean,
    OptionComponent,
    Stage,
)
from fastladder.ladder.components.prepared_ladder import PreparedLadder
from fastladder.ladder.components.resolved_options import ResolvedOptions
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.row_ids import find_row_indices
from fastladder.ladder.data.schema import Parameter, Role
from fastladder.ladder.data.system import evaluate_column
from fastladder.options.values import freeze_value
from fastladder.validation import Floats, Integers, as_floats
lazy from fastladder.user_code.snapshot import FunctionSnapshot


def _require_rows_covered(row_ids: Integers, ladder: Ladder, description: str) -> None:
    """Raise if the ladder has rows beyond ``row_ids``, other than those of a Milky Way refit."""
    is_summary = (ladder.rows["host"] == MILKY_WAY).to_numpy() & ~ladder.star_mask
    is_summary |= ladder.get_dependency_mask(Role.PARALLAX_OFFSET) & ~ladder.star_mask
    if count := np.count_nonzero((find_row_indices(ladder.row_ids, row_ids) < 0) & ~is_summary):
        raise InputError(
            f"{description} was given row by row, and the other ladder has {count} rows that it "
            "does not cover. Give it as a function of the rows."
        )


def _get_prior_scales(context: ModelContext) -> dict[str, float]:
    """Return the prior's scale for each parameter that is not a column of the ladder."""
    return {
        name: get_prior_scale(prior)
        for name, prior in context.resolve_priors().items()
        if name not in context.ladder.names
    }


class Shift(UserFunction, Component):
    """A change to the model of some rows, which may be any function of parameters.

    Parameters
    ----------
    function
        ``function(p, row)`` gives what one row's model gains. ``p`` holds the named
        ``parameters``, in order, and ``row`` is that row of ``data``.
    parameters
        A model's own, or new ones, each of which needs a prior.
    rows
        A boolean for each of the ladder's rows, or a function of ``ladder.rows`` that gives those.
        Default: every row.
    data
        A row of numbers for each selected row, or for each of the ladder's; or names of columns of
        ``ladder.rows``; or a function of the selected part of that table. The function is called
        once for each distinct row of data.
    gradient
        ``gradient(p, row)``: see ``Term``.

    Rows and data that are given as numbers follow their rows through any cut. Every argument is
    copied here, a function with the values that it references, so later changes have no effect.

    Examples
    --------
    >>> import fastladder as fl
    >>> def bend(p, row):
    ...     return p[0] * max(row[0] - p[1], 0.0)
    >>> shift = fl.Shift(bend, ["k", "P"], lambda rows: rows["kind"] == "cepheid", data="period")
    """

    def __init__(
        self,
        function: Callable[..., float],
        parameters: str | Sequence[str],
        rows: Any = None,
        data: Any = None,
        *,
        gradient: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(function, parameters, gradient)
        self.rows = freeze_value(rows)
        self.data = freeze_value(data)
        self._row_ids: Integers | None = None  # of the rows that per-row values refer to

    @property
    def _has_per_row_values(self) -> bool:
        column_names = np.asarray(self.data if isinstance(self.data, str | list | tuple) else 0)
        is_data_by_rule = self.data is None or callable(self.data) or column_names.dtype.kind == "U"
        return not (is_data_by_rule and (self.rows is None or callable(self.rows)))

    def bind_rows(self, ladder: Ladder) -> Self:
        """Return this shift with any per-row values bound to the ladder's ``row_ids``, once."""
        if self._row_ids is not None or not self._has_per_row_values:
            return self
        bound = copy.copy(self)
        bound.rows, bound.data = self._evaluate_rows(ladder)
        bound._row_ids = ladder.row_ids
        return bound

    def _evaluate_rows(self, ladder: Ladder) -> tuple[Integers, Floats]:
        """Return the indices of the selected rows, and their data, (selected rows, values)."""
        description = f"The Shift {self.compiled.name}"
        table = ladder.rows
        mask = self.rows(table) if callable(self.rows) else self.rows
        mask = (
            np.ones(len(table), bool) if mask is None else np.asarray(_align_by_index(mask, table))
        )
        if mask.dtype != bool or mask.shape != (len(table),):
            raise InputError(
                f"{description} needs {len(table)} booleans as rows, one for each of the "
                f"ladder's, not {mask.dtype} of shape {mask.shape}."
            )
        if callable(self.rows):
            ladder.require_covariates(description, self.rows, mask)
        rows = np.flatnonzero(mask)
        data = self.data(table[mask]) if callable(self.data) else self.data
        if data is None:
            return rows, np.empty((len(rows), 0))
        if isinstance(data, str | list | tuple) and np.asarray(data).dtype.kind == "U":
            names = np.atleast_1d(data).tolist()
            for name in names:
                require_choice("column of the rows", name, list(table))
            data = table[names]
        values = as_floats(f"{description}'s data", _align_by_index(data, table[mask]))
        if values.ndim not in (1, 2) or len(values) not in (len(rows), len(table)):
            raise InputError(
                f"{description} needs a row of data for each of its {len(rows)} rows, or for all "
                f"{len(table)} of the ladder's, not shape {values.shape}."
            )
        values = values[mask] if len(values) == len(table) else values
        values = values[:, None] if values.ndim == 1 else values
        if (missing := ~np.isfinite(values).all(axis=1)).any():
            raise InputError(
                f"{description}'s data is not finite for row {rows[missing.argmax()]}."
            )
        return rows, values

    def _resolve_rows(self, ladder: Ladder) -> tuple[Integers, Floats]:
        if self._row_ids is None:
            return self._evaluate_rows(ladder)
        data_indices = find_row_indices(ladder.row_ids, self._row_ids[self.rows])
        return np.flatnonzero(data_indices >= 0), self.data[data_indices[data_indices >= 0]]

    def restrict_to(self, old: Ladder, new: Ladder) -> Self | None:
        if self._row_ids is not None and not isinstance(new, PreparedLadder):
            _require_rows_covered(self._row_ids, new, f"The Shift {self.compiled.name}")
        return self if len(self._resolve_rows(new)[0]) else None

    def build_contribution(self, context: ModelContext) -> Contribution:
        function, columns = self.bind_data(context.ladder, context.get_cached(_get_prior_scales))
        mean = NonlinearMean(function.vector_function, self.parameters, columns)
        return Contribution(nonlinear_means=(mean,), user_functions=(function,))

    def describe(self) -> None:
        return None

    def bind_data(
        self, ladder: Ladder, scales: Mapping[str, float]
    ) -> tuple[BoundUserFunction, sparse.csr_array]:
        """Return the function on each distinct row of data, and its values' columns on the rows."""
        rows, data = self._resolve_rows(ladder)
        if not len(rows):
            raise InputError(f"The Shift {self.compiled.name} has no rows to act on.")
        distinct, first_indices, codes = np.unique(
            data, axis=0, return_index=True, return_inverse=True
        )
        # The columns of one correlated block stay together, which keeps their Hessian sparse.
        block_indices = np.full(len(ladder.y), -1)
        for block_index, block in enumerate(ladder.covariance.blocks):
            block_indices[block.rows] = block_index
        order = np.argsort(block_indices[rows[first_indices]], kind="stable")
        shape = len(ladder.y), len(distinct)
        columns = sparse.csr_array((np.ones(len(rows)), (rows, codes.ravel())), shape)
        return BoundUserFunction(self, distinct[order], scales), columns[:, order]


def _align_by_index(values: Any, table: pd.DataFrame) -> Any:
    """Return a pandas object in the order of ``table``, and anything else unchanged."""
    if not isinstance(values, pd.Series | pd.DataFrame):
        return values
    if not (values.index.is_unique and table.index.isin(values.index).all()):
        raise InputError(
            "A Shift reads a Series or DataFrame by its index, which must be that of ladder.rows. "
            "To go by position, give .to_numpy()."
        )
    return values.loc[table.index]


@dataclass(frozen=True)
class TermComponent(Component):
    """A ``Term``, which every model family takes, as a component of a ladder's model."""

    term: Term

    def build_contribution(self, context: ModelContext) -> Contribution:
        function = self.term.bind_data(context.get_cached(_get_prior_scales))
        named_term = NamedTerm(function.make_term(), self.term.parameters)
        return Contribution(terms=(named_term,), user_functions=(function,))

    def restrict_to(self, old: Ladder, new: Ladder) -> Self | None:
        removed_names = set(old.names) - set(new.names)
        return self if removed_names.isdisjoint(self.term.parameters) else None

    def get_option_value(self) -> Term:
        return self.term

    def describe(self) -> None:
        return None


def as_component(term: object, ladder: Ladder) -> Component:
    """Return an element of ``terms`` as a component of a model of the input ``ladder``."""
    if isinstance(term, Term):
        return TermComponent(term)
    if isinstance(term, Shift):
        return term.bind_rows(ladder)
    if not isinstance(term, Component):
        raise InputError(f"terms takes a list of fastladder.Term and Shift, not {term!r}.")
    return term


def get_column_name(key: str | Parameter) -> str:
    """Return the name of the parameter for a key of ``columns``."""
    return key.name if isinstance(key, Parameter) else str(key)


def _is_same_column(first: Any, second: Any) -> bool:
    if isinstance(first, FunctionSnapshot) and isinstance(second, FunctionSnapshot):
        return first == second
    return first is second


@dataclass(frozen=True, eq=False)
class UserColumns(OptionComponent):
    """The linear parameters of ``columns``.

    A function is evaluated on the model's final rows. An array has a value for each row of
    ``input_ladder``, which follows that row; a row that a component added gets 0.
    """

    input_ladder: Ladder
    option = "columns"
    stage = Stage.COLUMNS

    @classmethod
    def from_options(cls, options: ResolvedOptions, ladder: Ladder) -> Self | None:
        return cls(options.columns, ladder) if options.columns else None

    def __eq__(self, other: object) -> bool:
        """Compare functions by their snapshots, and arrays by identity."""
        return (
            isinstance(other, UserColumns)
            and list(self.value) == list(other.value)
            and all(_is_same_column(column, other.value[key]) for key, column in self.value.items())
        )

    def __hash__(self) -> int:
        return hash(tuple(self.value))

    def _evaluate(self, key: str | Parameter, ladder: Ladder) -> Floats:
        name, column = get_column_name(key), self.value[key]
        if callable(column):
            values = evaluate_column(name, column, ladder.rows)
            ladder.require_covariates(f"The column {name}", column, values)
            return values
        values = evaluate_column(name, column, self.input_ladder.rows)
        return np.r_[values, 0.0][find_row_indices(ladder.row_ids, self.input_ladder.row_ids)]

    def transform_ladder(self, ladder: Ladder) -> Ladder:
        return ladder.with_columns({key: self._evaluate(key, ladder) for key in self.value})

    def restrict_to(self, old: Ladder, new: Ladder) -> Self | None:
        columns = {
            key: column if callable(column) else self._evaluate(key, new)
            for key, column in self.value.items()
            if self._is_needed(key, new)
        }
        return type(self)(columns, new) if columns else None

    def _is_needed(self, key: str | Parameter, ladder: Ladder) -> bool:
        """Return whether a model of ``ladder`` has this column by virtue of ``columns``."""
        name = get_column_name(key)
        if isinstance(ladder, PreparedLadder) and self.key in ladder.applied_components:
            return name in ladder.names
        if name in ladder.names:
            return False
        if not callable(self.value[key]):
            _require_rows_covered(self.input_ladder.row_ids, ladder, f"The column {name}")
        return bool(self._evaluate(key, ladder).any())
