"""DataFrame subclasses that declare where their contents came from.

The metadata follow a table through slicing, copying and pickling by pandas' ``_metadata`` protocol.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import pandas as pd

from fastladder.provenance import Source
from fastladder.tables.column_log import ColumnLog


class _FrameWithMetadata(pd.DataFrame):
    """A DataFrame whose operations return the subclass, with its ``_metadata``."""

    @property
    def _constructor(self) -> type[Self]:
        return type(self)

    def __finalize__(self, other: Any, method: str | None = None, **kwargs: Any) -> Self:
        """Also keep metadata on which all the inputs of a ``concat`` or ``merge`` agree."""
        super().__finalize__(other, method, **kwargs)
        inputs = () if isinstance(other, pd.DataFrame) else getattr(other, "input_objs", ())
        for name in self._metadata:
            values = [getattr(table, name) for table in inputs if name in table._metadata]
            if values and values == values[:1] * len(inputs):
                setattr(self, name, values[0])
        return self


@dataclass(frozen=True)
class TableOrigin:
    """Where an input table came from, and what its reader did to it.

    Attributes
    ----------
    path
        The file that error messages name; "" for a table built in memory.
    file_headings
        The file's heading of each column that was renamed, by its new name.
    excluded_names
        The optional columns that the user's settings turn off.
    units
        The unit that each column declares, by its heading in the file.
    notes
        What the reader did that the user should know.
    column_log
        The log in which ``Columns`` records its use of the table, if any.
    """

    path: str = ""
    file_headings: Mapping[str, str] = frozendict()
    excluded_names: Collection[str] = ()
    units: Mapping[str, str] = frozendict()
    notes: tuple[str, ...] = ()
    column_log: ColumnLog | None = field(default=None, repr=False)


class InputTable(_FrameWithMetadata):
    """A DataFrame with an ``origin``. A reader's table is indexed by line number."""

    _metadata = ["origin"]  # noqa: RUF012
    origin: TableOrigin = TableOrigin()

    def __finalize__(self, other: Any, method: str | None = None, **kwargs: Any) -> Self:
        """Also move the unit of a renamed column to its new name."""
        super().__finalize__(other, method, **kwargs)
        if method == "rename" and (units := self.origin.units):
            headings = (self.origin.file_headings.get(name, name) for name in other.columns)
            renamed_units = {
                name: units[heading]
                for name, heading in zip(self.columns, headings, strict=True)
                if heading in units and name not in self.origin.file_headings
            }
            self.origin = replace(self.origin, units={**units, **renamed_units})
        return self


def get_origin(table: pd.DataFrame) -> TableOrigin:
    """Return the origin of ``table``, which is empty for a plain DataFrame."""
    return table.origin if isinstance(table, InputTable) else InputTable.origin


def with_origin(table: pd.DataFrame, **changes: Any) -> InputTable:
    """Return a shallow copy of ``table``, with ``changes`` to the fields of its origin."""
    result = InputTable(table)
    result.origin = replace(get_origin(table), **changes)
    return result


def with_notes(table: pd.DataFrame, notes: Iterable[str]) -> InputTable:
    """Return a shallow copy of ``table``, with ``notes`` appended to those of its origin."""
    return with_origin(table, notes=(*get_origin(table).notes, *notes))


class ResultSeries(pd.Series):
    """A row or column of a ``ResultTable``, with that table's ``source``."""

    _metadata = [*pd.Series._metadata, "source", "model_record"]  # noqa: RUF012
    source: Source = Source()
    model_record: Mapping[str, Any] = frozendict()

    @property
    def _constructor(self) -> type[Self]:
        return type(self)

    @property
    def _constructor_expanddim(self) -> type[ResultTable]:
        return ResultTable


class ResultTable(_FrameWithMetadata):
    """A DataFrame of results, which figures and ``latex_table`` label with its data source.

    Attributes
    ----------
    source
        The data behind the results: whether they are simulated or blinded, and any caution.
    model_record
        The other entries of the model's ``describe()``, such as its options. May be empty.
    """

    _metadata = ["source", "model_record"]  # noqa: RUF012
    source: Source = Source()
    model_record: Mapping[str, Any] = frozendict()

    @property
    def _constructor_sliced(self) -> type[ResultSeries]:
        return ResultSeries

    @classmethod
    def from_source(cls, table: pd.DataFrame, source: Source) -> Self:
        """Return a shallow copy of ``table`` that is labelled with ``source``."""
        result = cls(table)
        result.source = source
        return result

    @classmethod
    def from_run_record(cls, table: pd.DataFrame, record: Mapping[str, Any]) -> Self:
        """Return a shallow copy of ``table`` that is labelled with a model's ``describe()``."""
        result = cls.from_source(table, Source.from_dict(record.get("data", {})))
        result.model_record = {key: value for key, value in record.items() if key != "data"}
        return result

    def to_run_record(self) -> dict[str, Any]:
        """Return the source and ``model_record`` in the form of a model's ``describe()``."""
        return {"data": self.source.to_dict(), **self.model_record}


def get_source(table: pd.DataFrame | pd.Series) -> Source:
    """Return the data source of a result, or an empty ``Source`` for any other table."""
    return table.source if isinstance(table, ResultTable | ResultSeries) else Source()
