"""Read the tables that a ``ladder.toml`` names, for ``Ladder.from_tables`` and its routes.

Routes are the sections ``[indicator.NAME]``, ``[direct.NAME]`` and ``[cluster.NAME]``.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fastladder.cosmography.supernovae import add_systematics
from fastladder.errors import InputError, format_names
from fastladder.ladder.data import tables
from fastladder.ladder.data.hubble_flow import HubbleFlow
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.routes import Cluster, DirectDistances, Indicator, Route
from fastladder.options.parsing import (
    TOML_ARRAY,
    TOML_BOOLEAN,
    TOML_NUMBER,
    TOML_STRING,
    TOML_TABLE,
    validate_table,
)
from fastladder.tables import supernova_columns
from fastladder.tables.column_log import ColumnLog
from fastladder.tables.columns import Columns
from fastladder.tables.matrices import (
    read_matrix,
    resolve_covariance,
    resolve_matrix,
    select_submatrix,
)
from fastladder.tables.matrix_checks import align_covariance, validate_row_order
from fastladder.tables.specification import (
    TOML_FILES,
    TableFile,
    TableSchema,
    concatenate_tables,
    filter_rows,
    parse_table_files,
)

_ROUTE_SCHEMAS = {
    "calibrators": TableSchema("calibrators", [("host", "magnitude", "error")], ("name",)),
    "flow": TableSchema(
        "Hubble flow",
        [("redshift", "magnitude")],
        ("error", "heliocentric_redshift", "peculiar_velocity", "name"),
    ),
    "table": TableSchema(
        "distances", [("distance", "error", "redshift")], ("name", "redshift_error")
    ),
    "supernovae": TableSchema("supernovae", [("magnitude", "error")], ("name",)),
    "groups": TableSchema("groups", [("group", "host", "depth")]),
}
# By section: the route's class, its required keys, and the type of each key.
_ROUTE_SECTIONS: dict[str, tuple[Callable[..., Route], tuple[str, ...], dict[str, Any]]] = {
    "indicator": (
        Indicator,
        ("calibrators",),
        {
            "calibrators": TOML_FILES,
            "flow": TOML_FILES,
            "covariance": TOML_STRING,
            "intercept": TOML_ARRAY,
            "scatter": TOML_NUMBER,
            "velocity_error": TOML_NUMBER,
            "type_ia": TOML_BOOLEAN,
        },
    ),
    "direct": (
        DirectDistances,
        ("table",),
        {"table": TOML_FILES, "measure": TOML_STRING, "velocity_error": TOML_NUMBER},
    ),
    "cluster": (
        Cluster,
        ("velocity",),
        {"velocity": TOML_ARRAY, "supernovae": TOML_FILES, "modulus": TOML_ARRAY},
    ),
}
ROUTE_SETTING_TYPES = {**dict.fromkeys(_ROUTE_SECTIONS, TOML_TABLE), "groups": TOML_FILES}


class RouteTables:
    """The arguments of ``Ladder.with_routes``, from the ``settings`` of the TOML file ``path``.

    Attributes
    ----------
    routes, groups
        Those arguments.
    paths
        The files that were read.
    """

    def __init__(self, path: Path, settings: Mapping[str, Any], column_log: ColumnLog) -> None:
        self._path = path
        self._column_log = column_log
        self.paths: list[Path] = []
        self.routes = [
            self._read_route(section, name, entry)
            for section in _ROUTE_SECTIONS
            for name, entry in settings.get(section, {}).items()
        ]
        self.groups: pd.DataFrame | None = None
        if "groups" in settings:
            self.groups = self._parse_table_file("groups", settings["groups"]).read(
                _ROUTE_SCHEMAS["groups"], column_log
            )

    def __bool__(self) -> bool:
        return bool(self.paths or self.routes)

    def _parse_table_file(self, key: str, entry: Any) -> TableFile:
        file, *others = parse_table_files(self._path, key, entry)
        if others:
            raise InputError(f"{self._path}: {key} takes one table.")
        self.paths.append(file.file)
        return file

    def _read_route(self, section: str, name: str, entry: Any) -> Route:
        route_type, required_keys, types = _ROUTE_SECTIONS[section]
        if not isinstance(entry, dict):
            raise InputError(f"{self._path}: a route needs a name, as in [{section}.NAME].")
        error_context = f"[{section}.{name}] of {self._path}"
        arguments = validate_table(error_context, entry, types)
        if "covariance" in arguments:
            required_keys = (*required_keys, "flow")
        if missing := [key for key in required_keys if key not in arguments]:
            raise InputError(f"{error_context} is missing {format_names(missing)}.")
        for key in [key for key in _ROUTE_SCHEMAS if key in arguments]:
            file = self._parse_table_file(key, arguments[key])
            table = file.read_all_rows(_ROUTE_SCHEMAS[key], self._column_log)
            retained_mask = file.get_retained_mask(_ROUTE_SCHEMAS[key], table)
            arguments[key] = filter_rows(table, retained_mask)
            if key == "flow" and "covariance" in arguments:
                self.paths.append(self._path.parent / arguments["covariance"])
                arguments["covariance"] = select_submatrix(
                    read_matrix(self.paths[-1], len(retained_mask)), retained_mask
                )
        return route_type(name, **arguments)


FLOW_SETTINGS = ("q0", "j0", "velocity_error")
TABLE_SCHEMAS = {
    "cepheids": TableSchema(
        "cepheids",
        [tables.REQUIRED_CEPHEID_COLUMNS],
        tables.OPTIONAL_CEPHEID_COLUMNS,
        tables.CEPHEID_HEADER_SYNONYMS,
    ),
    "supernovae": TableSchema("supernovae", [("host", "magnitude", "error")], ("name",)),
    "anchors": TableSchema("anchors", [("host", "modulus", "error")], ("name",)),
    "distances": TableSchema(
        "distances", [("host", "modulus", "error", "method", "anchor")], ("source",)
    ),
    "hubble_flow": TableSchema(
        "Hubble flow",
        [("redshift", "magnitude")],
        ("error", "heliocentric_redshift", "peculiar_velocity", "name"),
        supernova_columns.SYNONYMS,
    ),
}

_FLOW_FLAG_COLUMN = "used_in_sh0es_hf"
_MIN_FLOW_REDSHIFT = 0.003  # a table with lower redshifts is a full release, not only its flow
_MAX_METALLICITY_RANGE = 5.0  # dex: 12 + log(O/H) is near 9, and [O/H] near 0


def _read_cepheid_file(
    file: TableFile, reddening: float | None, column_log: ColumnLog
) -> pd.DataFrame:
    table = Columns("cepheids", file.read(TABLE_SCHEMAS["cepheids"], column_log))
    if "host" not in table:
        raise InputError(
            f"{file.file} needs one column 'host', and has 0. If it is one galaxy's catalogue, "
            f'give it as {{ file = "{file.file.name}", fill = {{ host = "LMC" }} }}. If not, name '
            'the column in [columns.cepheids], as host = "its name".'
        )
    return tables.read_cepheids(table, reddening).assign(host=table.read_hosts())


def _read_cepheid_files(
    files: Sequence[TableFile], reddening: float | None, column_log: ColumnLog
) -> pd.DataFrame:
    parts = [_read_cepheid_file(file, reddening, column_log) for file in files]
    if reddening and not any(
        "colour" in part or part["applied_reddening"].notna().any() for part in parts
    ):
        raise InputError(
            f"reddening = {reddening:g} has no effect, since no table of Cepheids has a column "
            "'colour'. Name that column in [columns.cepheids], or remove reddening."
        )
    if any("metallicity" in part for part in parts):
        for file, part in zip(files, parts, strict=True):
            if "metallicity" not in part:
                raise InputError(
                    f"{file.file} has no metallicity, and other Cepheids have. Name its column, or "
                    "give one for all its stars, as fill = { metallicity = -0.3 }."
                )
        if np.ptp([part["metallicity"].median() for part in parts]) > _MAX_METALLICITY_RANGE:
            raise InputError(
                "Some Cepheids' metallicities are 12 + log(O/H), and others' are relative to the "
                "Sun's. Give the former's file add = { metallicity = -8.69 }."
            )
    stars = concatenate_tables(parts, [str(file.file) for file in files])
    return stars.fillna({"shared_error": 0.0, "rejected": False})


def _read_combined_table(
    key: str, files_by_key: Mapping[str, Sequence[TableFile]], column_log: ColumnLog
) -> pd.DataFrame | None:
    if key not in files_by_key:
        return None
    schema = TABLE_SCHEMAS[key]
    files = files_by_key[key]
    if len(files) == 1:
        return files[0].read(schema, column_log)
    parts = []
    for file in files:
        table = Columns(schema.description, file.read(schema, column_log))
        names = [
            *schema.required_columns[0],
            *(name for name in schema.optional_columns or () if name in table),
        ]
        parts.append(
            pd.DataFrame({name: table.read_text(name) for name in names}, table.table.index)
        )
    return concatenate_tables(parts, [str(file.file) for file in files])


def _read_hubble_flow(
    files: Sequence[TableFile],
    paths: Mapping[str, Path],
    settings: Mapping[str, Any],
    column_log: ColumnLog,
) -> HubbleFlow:
    if len(files) > 1:
        raise InputError("hubble_flow takes one table, in the order of its covariance.")
    schema = TABLE_SCHEMAS["hubble_flow"]
    file = files[0]
    table = file.read_all_rows(schema, column_log)
    columns = supernova_columns.resolve_supernova_columns(schema.description, table)
    is_full_release = (
        _FLOW_FLAG_COLUMN in columns
        and (columns.coerce_numbers("redshift") < _MIN_FLOW_REDSHIFT).any()
    )
    if is_full_release and not file.keep:
        file = replace(file, keep={_FLOW_FLAG_COLUMN: True})
    retained_mask = file.get_retained_mask(schema, table)
    inverse_key = "flow_inverse_covariance"
    covariance, inverse, systematics = (
        align_covariance(columns, paths.get(key))
        for key in ("flow_covariance", inverse_key, "flow_systematics")
    )
    matrix = resolve_covariance(covariance, inverse, len(table))
    validate_row_order(columns, matrix)  # before the cut, which would pair different rows
    matrix = select_submatrix(matrix, retained_mask)
    if matrix is not None:
        supernova_columns.validate_covariance_scale(
            columns.select_rows(retained_mask), matrix, True, inverse_key
        )
    if "flow_systematics" in paths:
        if matrix is not None:
            raise InputError("Give the flow's total covariance or its systematics, not both.")
        matrix = select_submatrix(resolve_matrix(systematics, len(table)), retained_mask)
        supernova_columns.validate_covariance_scale(
            columns.select_rows(retained_mask), matrix, False, inverse_key
        )
        matrix = add_systematics(
            supernova_columns.read_supernova_errors(columns.select_rows(retained_mask)) ** 2, matrix
        )
    return HubbleFlow(
        filter_rows(table, retained_mask),
        matrix,
        magnitude_system=settings.get(
            "flow_magnitude_system", settings.get("magnitude_system", "B")
        ),
        **{key: settings[key] for key in FLOW_SETTINGS if key in settings},
    )


def read_table_ladder(
    files: Mapping[str, Sequence[TableFile]],
    paths: Mapping[str, Path],
    settings: Mapping[str, Any],
    column_log: ColumnLog,
) -> Ladder:
    """Return the ladder of a TOML file that gives tables.

    ``files`` has the tables and ``paths`` the matrices, by their keys in ``settings``.
    """
    stars = (
        _read_cepheid_files(files["cepheids"], settings.get("reddening"), column_log)
        if "cepheids" in files
        else None
    )
    flow = (
        _read_hubble_flow(files["hubble_flow"], paths, settings, column_log)
        if "hubble_flow" in files
        else None
    )
    return Ladder.from_tables(
        stars,
        _read_combined_table("supernovae", files, column_log),
        _read_combined_table("anchors", files, column_log),
        settings.get("intercept"),
        hubble_flow=flow,
        distances=_read_combined_table("distances", files, column_log),
        zero_point_error=settings.get("zero_point_error", 0.0),
        magnitude_system=settings.get("magnitude_system", "B"),
    )


def read_route_ladder(
    files: Mapping[str, Sequence[TableFile]],
    routes: RouteTables,
    settings: Mapping[str, Any],
    column_log: ColumnLog,
) -> Ladder:
    """Return the ladder of a TOML file that gives only routes."""
    return Ladder.from_routes(
        *routes.routes,
        anchors=_read_combined_table("anchors", files, column_log),
        distances=_read_combined_table("distances", files, column_log),
        groups=routes.groups,
        **{key: settings[key] for key in ("q0", "j0", "magnitude_system") if key in settings},
    )
