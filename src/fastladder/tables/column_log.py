"""The record of which columns of the input tables were used, and which were ignored."""

from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any


@dataclass
class ColumnUsage:
    """The headings of one table, those that were read, and notes. Each is an ordered set."""

    headings: dict[str, None] = field(default_factory=dict)
    used_headings: dict[str, None] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)


class ColumnLog:
    """The usage of each table that a loader reads. Pass it to the reader, or to ``Columns``."""

    def __init__(self) -> None:
        self._usage_by_table: dict[tuple[str, str], ColumnUsage] = {}

    def get_usage(self, description: str, path: str) -> ColumnUsage:
        """Return the mutable usage of the file ``path`` as a table of this ``description``."""
        return self._usage_by_table.setdefault((description, path), ColumnUsage())

    def get_entries(self) -> list[dict[str, Any]]:
        """Return the ``columns`` entry of a ``Source``'s history, with one item per table."""
        return [
            {
                "table": PurePath(path).name or description,
                "used": [name for name in usage.headings if name in usage.used_headings],
                "passed_over": [name for name in usage.headings if name not in usage.used_headings],
                "notes": list(usage.notes),
            }
            for (description, path), usage in self._usage_by_table.items()
        ]
