"""Add the tables that loader options such as ``add_cepheids`` name to a ladder."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastladder.files import hash_files
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.tables import has_colours
from fastladder.tables.columns import Columns
from fastladder.tables.reader import read_table

_COVARIATE_JOIN_KEYS = ("host", "name", "supernova")


def _join_covariates(ladder: Ladder, table: Any) -> Ladder:
    columns = Columns("covariates", table)
    return ladder.with_covariates(table, [key for key in _COVARIATE_JOIN_KEYS if key in columns])


# By option: the function that adds the table, and the column sets that identify its header.
# The tables that can add hosts come first, since later ones may refer to those hosts.
EXTRA_TABLES: dict[str, tuple[Callable[[Ladder, Any], Ladder], list[tuple[str, ...]]]] = {
    "add_cepheids": (Ladder.with_cepheids, [("host", "period", "magnitude", "error")]),
    "add_anchors": (Ladder.with_anchors, [("host", "modulus", "error")]),
    "add_distances": (Ladder.with_distances, [("host", "modulus", "error", "method", "anchor")]),
    "add_supernovae": (Ladder.with_supernovae, [("host", "magnitude", "error")]),
    "covariates": (_join_covariates, [(key,) for key in _COVARIATE_JOIN_KEYS]),
}


def add_extra_tables(ladder: Ladder, options: Mapping[str, Any]) -> Ladder:
    """Return ``ladder`` with each of ``EXTRA_TABLES`` that ``options`` gives as a file or table.

    The option ``reddening`` applies to added Cepheids that have colours, as to the ladder's own.
    """
    for name, (add_table, column_sets) in EXTRA_TABLES.items():
        table = options.get(name)
        if isinstance(table, str | os.PathLike):
            path = Path(table)
            table = read_table(path, *column_sets)
            files = {**ladder.source.files, **hash_files(path)}
            ladder = replace(ladder, source=replace(ladder.source, files=files))
        if table is None:
            continue
        if name == "add_cepheids" and has_colours(table):
            ladder = ladder.with_cepheids(table, reddening=options.get("reddening"))
        else:
            ladder = add_table(ladder, table)
    return ladder
