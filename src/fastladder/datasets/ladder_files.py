"""Read and write a ladder as a ``ladder.toml`` that names its tables or matrices."""

import os
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fastladder.datasets.ladder_tables import (
    FLOW_SETTINGS,
    ROUTE_SETTING_TYPES,
    TABLE_SCHEMAS,
    RouteTables,
    read_route_ladder,
    read_table_ladder,
)
from fastladder.errors import InputError, format_names, require_choice
from fastladder.files import hash_files, read_text
from fastladder.galaxies import normalise_host_name
from fastladder.ladder.data import hubble_flow
from fastladder.ladder.data.hubble_flow import Reduction
from fastladder.ladder.data.indicators import read_distances
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.matrices import PARALLAX_COLUMNS, validate_parallaxes
from fastladder.ladder.data.parallaxes import record_summary_data
from fastladder.ladder.data.row_ids import (
    concatenate_row_ids,
    derive_matrix_row_ids,
    derive_table_row_ids,
    get_invariant_values,
    hash_arrays,
    validate_row_ids,
)
from fastladder.ladder.data.schema import Kind, Parameter, Role
from fastladder.ladder.data.tables import APPLIED_COLUMNS, format_unused_distance_warning
from fastladder.linalg.structure import MAX_DENSE_ROWS, as_covariance
from fastladder.options.ladder import Options
from fastladder.options.parsing import (
    TOML_ANY,
    TOML_ARRAY,
    TOML_NUMBER,
    TOML_STRING,
    TOML_TABLE,
    read_toml,
    validate_table,
    write_toml,
)
from fastladder.output_directory import write_atomically
from fastladder.tables.column_log import ColumnLog
from fastladder.tables.columns import Columns, normalise_column_name
from fastladder.tables.matrices import (
    invert_precision,
    read_array,
    read_covariance,
    read_sparse_design,
    write_covariance,
)
from fastladder.tables.reader import read_table, write_table
from fastladder.tables.specification import (
    SHARED_TABLE_SETTINGS,
    TOML_FILES,
    TableFile,
    TableSchema,
    parse_table_files_by_key,
)
from fastladder.validation import Floats

ROW_SCHEMA = TableSchema("rows", [("kind", "y")], None)

_MIN_REDUCED_CHI2 = 0.5  # of a plausible fit


def _read_parameter_names(path: Path, setting: list[Any] | str) -> list[str]:
    if isinstance(setting, list):
        return list(map(str, setting))
    lines = read_text(path.parent / setting).splitlines()
    return " ".join(line.partition("#")[0] for line in lines).replace(",", " ").split()


def _parse_parameters(
    path: Path, names: list[str], settings: Mapping[str, Any]
) -> list[str | Parameter]:
    """Return the parameters. One with no stated role stays a name, for ``from_matrices``."""
    hosts = settings.get("hosts", {})
    parameters = {}
    for name, role in settings.get("roles", {}).items():
        require_choice(f"role of {name} in {path}:", role, [member.value for member in Role])
        parameters[name] = Parameter(name, Role(role), normalise_host_name(hosts.get(name, "")))
    return [parameters.get(name, name) for name in names]


def _read_data_vector(path: Path, column_log: ColumnLog) -> Floats:
    """Return the vector in ``path``, or the last column of a table whose others are labels."""
    try:
        values = read_array(path).squeeze()
    except InputError:
        table = Columns("y", read_table(path), column_log=column_log)
        return table.read_numbers("y" if "y" in table else table.table.columns[-1])
    if values.ndim != 1:
        raise InputError(f"{path} must hold one number for each row, not {values.shape}.")
    return values


def _transpose_to_rows(matrix: Any, row_count: int) -> Any:
    """Return ``matrix``, transposed if only its last axis has length ``row_count``."""
    return matrix.T if matrix.shape[0] != row_count == matrix.shape[-1] else matrix


def _read_design_matrix(
    path: Path, names: list[str], row_count: int, column_log: ColumnLog
) -> Floats | sparse.sparray:
    """Return the design from a table with a column per name, or a matrix or its transpose."""
    if (matrix := read_sparse_design(path, row_count)) is not None:
        return _transpose_to_rows(matrix, row_count)
    keys = list(map(normalise_column_name, names))
    table = None
    with suppress(InputError):  # if it is no table, read_array reads it or reports the error
        table = read_table(path, keys) if keys else None
    if table is not None and set(keys) & set(map(normalise_column_name, table.columns)):
        design = Columns("design", table, column_log=column_log)
        return np.column_stack([design.read_numbers(key) for key in keys])
    return _transpose_to_rows(read_array(path), row_count)


def _compute_min_chi2(ladder: Ladder) -> float:
    equations = ladder.equations
    step = np.linalg.lstsq(equations.matrix, equations.information_vector)[0]
    return float(equations.chi2 - step @ equations.information_vector)


def _raise_if_inverse_covariance(ladder: Ladder, path: Path) -> None:
    """Raise ``InputError`` if the covariance in ``path`` is evidently an inverse.

    An inverse makes errors below 0.5 look like errors above 2, and makes chi2 far too small.
    """
    row_count = len(ladder.y)
    dof = row_count - len(ladder.names)
    if dof < 10 or row_count > MAX_DENSE_ROWS or np.median(ladder.covariance.variances) < 4:
        return
    if 0 < (chi2 := _compute_min_chi2(ladder)) < _MIN_REDUCED_CHI2 * dof:
        covariance = as_covariance(invert_precision(ladder.covariance, row_count), row_count)
        inverse_chi2 = _compute_min_chi2(replace(ladder, covariance=covariance))
        if _MIN_REDUCED_CHI2 < inverse_chi2 / dof < dof / chi2:  # nearer to 1, as a ratio
            raise InputError(
                f"With {path} as their covariance, the data have a chi2 of {chi2:.3g} for "
                f"{dof} degrees of freedom, and with its inverse, {inverse_chi2:.4g}. If it is the "
                "inverse, give it as inverse_covariance."
            )


def read_matrix_ladder(
    path: Path,
    rows: TableFile | None,
    paths: Mapping[str, Path],
    settings: Mapping[str, Any],
    column_log: ColumnLog,
) -> Ladder:
    """Return the ladder of a TOML file that gives matrices.

    ``paths`` has the matrix files, by their keys in the ``settings`` read from ``path``.
    """
    labels: pd.DataFrame | None = None
    if rows is not None:
        labels = rows.read_all_rows(
            ROW_SCHEMA._replace(required_columns=[("kind",)]) if "y" in paths else ROW_SCHEMA,
            column_log,
        )
    y = (
        _read_data_vector(paths["y"], column_log)
        if "y" in paths
        else Columns("rows", labels).read_numbers("y")
    )
    if labels is not None:
        labels = labels.loc[:, [normalise_column_name(name) != "y" for name in labels]]
    names = _read_parameter_names(path, settings.get("parameters", []))
    is_inverse = "covariance" not in paths
    covariance_path = paths["inverse_covariance" if is_inverse else "covariance"]
    ladder = Ladder.from_matrices(
        y,
        _read_design_matrix(paths["design"], names, len(y), column_log),
        read_covariance(covariance_path, len(y), is_inverse),
        _parse_parameters(path, names, settings) or None,
        labels,
        magnitude_system=settings.get("magnitude_system", "B"),
    )
    if not is_inverse:
        _raise_if_inverse_covariance(ladder, covariance_path)
    return ladder


LADDER_FILENAME = "ladder.toml"

_ROW_IDS_FILENAME = "row_ids.npz"
_EXPORTED_KINDS = {"cepheids": Kind.CEPHEID, "supernovae": Kind.SUPERNOVA, "anchors": Kind.ANCHOR}
_AUXILIARY_SCHEMAS = {
    "rows": ROW_SCHEMA,
    "parallaxes": TableSchema("parallaxes", [PARALLAX_COLUMNS], ("name",)),
    "rescaled": TABLE_SCHEMAS["distances"],
    "host_redshifts": TableSchema(
        "hosts",
        [hubble_flow.REQUIRED_HOST_COLUMNS],
        hubble_flow.OPTIONAL_HOST_COLUMNS,
        hubble_flow.HOST_COLUMN_SYNONYMS,
    ),
}
_MATRIX_KEYS = ("y", "design", "covariance", "inverse_covariance")
_FLOW_MATRIX_KEYS = ("flow_covariance", "flow_inverse_covariance", "flow_systematics")
_SETTING_TYPES = {
    **dict.fromkeys(TABLE_SCHEMAS | _AUXILIARY_SCHEMAS, TOML_FILES),
    **dict.fromkeys((*_MATRIX_KEYS, *_FLOW_MATRIX_KEYS, "row_ids"), TOML_STRING),
    **dict.fromkeys(("caution", "magnitude_system", "flow_magnitude_system"), TOML_STRING),
    **dict.fromkeys((*FLOW_SETTINGS, "zero_point_error", "reddening"), TOML_NUMBER),
    **dict.fromkeys(
        ("priors", "truth", "roles", "hosts", "reduction", *SHARED_TABLE_SETTINGS), TOML_TABLE
    ),
    **ROUTE_SETTING_TYPES,
    "intercept": TOML_ARRAY,
    "parameters": (list | str, "a list, or the name of a file"),
    "scatter": TOML_ANY,
}


def _is_network(settings: dict[str, Any]) -> bool:
    """Return whether ``settings`` give only routes, with no Cepheids or Type Ia supernovae."""
    ladder_keys = {"design", "supernovae", "cepheids"}
    return ladder_keys.isdisjoint(settings) and not ROUTE_SETTING_TYPES.keys().isdisjoint(settings)


def _get_required_keys(settings: dict[str, Any]) -> list[str]:
    """Return the keys that a ladder of the form given in ``settings`` must have."""
    if _is_network(settings):
        return []
    if "design" in settings:
        data_keys = ["y"] if "y" in settings else ["rows", "parameters"]
        return [*data_keys, *([] if "inverse_covariance" in settings else ["covariance"])]
    cepheid_keys = [] if "distances" in settings and "reddening" not in settings else ["cepheids"]
    flow_keys = {*FLOW_SETTINGS, *_FLOW_MATRIX_KEYS, "hubble_flow", "flow_magnitude_system"}
    return [
        "supernovae",
        *cepheid_keys,
        "intercept" if flow_keys.isdisjoint(settings) else "hubble_flow",
    ]


def _validate_keys(path: Path, settings: dict[str, Any]) -> None:
    if missing := [key for key in _get_required_keys(settings) if key not in settings]:
        raise InputError(f"{path} is missing {format_names(missing)}.")
    if "design" in settings:
        form = "matrices"
        invalid_keys = {
            *TABLE_SCHEMAS,
            "intercept",
            "zero_point_error",
            "reddening",
            "keep",
            "drop",
        }
    else:
        form = "tables"
        invalid_keys = {*_MATRIX_KEYS, "rows", "roles", "hosts", "rescaled"}
    if _is_network(settings):
        form = "routes"
        invalid_keys |= {
            "intercept",
            "hubble_flow",
            "velocity_error",
            "zero_point_error",
            "reddening",
        }
        invalid_keys |= {*_FLOW_MATRIX_KEYS, "flow_magnitude_system", "reduction"}
    if conflicting_keys := invalid_keys & settings.keys():
        raise InputError(
            f"{path} gives its ladder as {form}, which take no "
            f"{format_names(sorted(conflicting_keys))}. Remove those keys."
        )
    if "hubble_flow" in settings and "reduction" in settings:
        raise InputError(f"{path}: a hubble_flow takes q0 and j0 beside it, and no [reduction].")
    if "covariance" in settings and "inverse_covariance" in settings:
        raise InputError(f"{path} takes either the covariance or its inverse, not both.")


def _resolve_parameter_names(ladder: Ladder, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``values`` by the ladder's own names. ``mu_`` may precede any alias of a host."""
    distances = {
        parameter.host: parameter.name
        for parameter in ladder.parameters
        if parameter.role is Role.DISTANCE
    }
    return {
        name
        if name in ladder.names
        else distances.get(normalise_host_name(name.removeprefix("mu_")), name): value
        for name, value in values.items()
        if value is not None
    }


def _parse_priors(path: Path, table: dict[str, Any]) -> Mapping[str, Any]:
    try:
        priors: Mapping[str, Any] = Options.parse({"priors": table})["priors"]
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return priors


def _parse_reduction(path: Path, table: dict[str, Any]) -> Reduction:
    types = dict.fromkeys(Reduction._fields, TOML_NUMBER)
    reduction = Reduction(**validate_table(f"[reduction] of {path}", table, types))
    if not (abs(reduction.q0) < 3 and abs(reduction.j0) < 10 and 0 < reduction.redshift < 1):
        raise InputError(f"{path}: [reduction] needs |q0| < 3, |j0| < 10 and 0 < redshift < 1.")
    return reduction


def _get_single_file(files: Mapping[str, list[TableFile]], key: str) -> TableFile:
    if len(files[key]) > 1:
        raise InputError(f"{key} must name one table, not {len(files[key])}.")
    return files[key][0]


def _compute_row_checksum(ladder: Ladder) -> int:
    return hash_arrays(get_invariant_values(ladder.y, ladder.rows))


def _write_row_ids(ladder: Ladder, directory: Path) -> dict[str, Any]:
    """Write the ids unless a reader derives the same ones; return the settings that name them."""
    derived_ids = (
        derive_table_row_ids(ladder.y, ladder.rows)
        if ladder.tabular
        else derive_matrix_row_ids(ladder.y, ladder.design)
    )
    if np.array_equal(ladder.row_ids, derived_ids):
        return {}
    checksum = _compute_row_checksum(ladder)
    np.savez(directory / _ROW_IDS_FILENAME, row_ids=ladder.row_ids, checksum=checksum)
    return {"row_ids": _ROW_IDS_FILENAME}


def _restore_row_ids(ladder: Ladder, path: Path) -> Ladder:
    """Give ``ladder`` the exported ids. If its tables were edited since, it keeps its new ones."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            stored_ids = validate_row_ids("row_ids", archive["row_ids"])
            checksum = int(archive["checksum"])
    except (OSError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(
            f"Cannot read the row ids in {path} ({error}). "
            "Remove the key row_ids to assign new ones."
        ) from None
    if checksum != _compute_row_checksum(ladder):
        return ladder
    # The last row, the zero point's constraint, comes and goes with zero_point_error.
    blocks = [stored_ids[: len(ladder.y)], ladder.row_ids[len(stored_ids) :]]
    return replace(ladder, row_ids=concatenate_row_ids(blocks))


def _assemble_ladder(
    path: Path,
    files: dict[str, list[TableFile]],
    paths: dict[str, Path],
    routes: RouteTables,
    settings: dict[str, Any],
    column_log: ColumnLog,
) -> Ladder:
    if _is_network(settings):
        return read_route_ladder(files, routes, settings, column_log)
    if "design" in paths:
        ladder = read_matrix_ladder(
            path,
            _get_single_file(files, "rows") if "rows" in files else None,
            paths,
            settings,
            column_log,
        )
    else:
        ladder = read_table_ladder(files, paths, settings, column_log)
    if "row_ids" in settings:
        ladder = _restore_row_ids(ladder, path.parent / settings["row_ids"])
    if "parallaxes" in files:
        stars = _get_single_file(files, "parallaxes").read(
            _AUXILIARY_SCHEMAS["parallaxes"], column_log
        )
        ladder = replace(
            ladder,
            rows=record_summary_data(ladder.rows, ladder.y),
            parallaxes=validate_parallaxes(stars, ladder.rows),
        )
    if "rescaled" in files:
        distances = _get_single_file(files, "rescaled").read(
            _AUXILIARY_SCHEMAS["rescaled"], column_log
        )
        ladder = replace(ladder, rescaled=read_distances(distances))
    if "reduction" in settings:
        ladder = replace(ladder, reduction=_parse_reduction(path, settings["reduction"]))
    return ladder.with_routes(*routes.routes, groups=routes.groups) if routes else ladder


def read_ladder(
    path: Path,
    covariance: Any = None,
    zero_point_error: float | None = None,
    reddening: float | None = None,
) -> Ladder:
    """Read a ``ladder.toml``, whose file names are relative to it. Arguments override its keys."""
    settings = validate_table(str(path), read_toml(path), _SETTING_TYPES)
    if covariance is not None:
        if not isinstance(covariance, str | os.PathLike):
            raise InputError(
                f"covariance must be a file for {path}; got {type(covariance).__name__}."
            )
        settings.pop("inverse_covariance", None)
        settings["covariance"] = Path(covariance).absolute()
    options = {"zero_point_error": zero_point_error, "reddening": reddening}
    options = {name: value for name, value in options.items() if value is not None}
    settings |= options
    _validate_keys(path, settings)
    files = parse_table_files_by_key(path, settings, list(TABLE_SCHEMAS | _AUXILIARY_SCHEMAS))
    matrices = (key for key in (*_MATRIX_KEYS, *_FLOW_MATRIX_KEYS) if key in settings)
    paths = {key: path.parent / settings[key] for key in matrices}

    column_log = ColumnLog()
    routes = RouteTables(path, settings, column_log)
    ladder = _assemble_ladder(path, files, paths, routes, settings, column_log)
    for file in files.get("host_redshifts", ()):
        hosts = file.read(_AUXILIARY_SCHEMAS["host_redshifts"], column_log)
        ladder = ladder.with_host_redshifts(hosts)
    unused_distance_warning = (
        "" if "design" in paths else format_unused_distance_warning(ladder.rows)
    )
    tables = (file.file for key_files in files.values() for file in key_files)
    source = replace(
        ladder.source.set_history(columns=column_log.get_entries()),
        name=path.name,
        options=options,
        files=hash_files(path, *tables, *paths.values(), *routes.paths),
        caution=" ".join(filter(None, (settings.get("caution"), unused_distance_warning))),
        simulated=bool(settings.get("truth")),
    )
    return replace(
        ladder,
        priors=_resolve_parameter_names(ladder, _parse_priors(path, settings.get("priors", {}))),
        scatter=settings.get("scatter"),
        truth=settings.get("truth") and _resolve_parameter_names(ladder, settings["truth"]),
        source=source,
    )


def _write_tables(ladder: Ladder, directory: Path) -> dict[str, Any]:
    rows = ladder.rows.assign(y=ladder.y, error=np.sqrt(ladder.covariance.variances))
    rows = rows.rename(columns={label: name for name, label in APPLIED_COLUMNS.items()})
    settings: dict[str, Any] = {}
    for key, kind in _EXPORTED_KINDS.items():
        columns = TABLE_SCHEMAS[key].required_columns[0]
        table = rows[ladder.get_row_mask(kind)].rename(columns={"y": columns[-2]})
        settings[key] = f"{key}.csv"
        optional = [name for name in TABLE_SCHEMAS[key].optional_columns or () if name in table]
        write_table(table[[*columns, *optional]], directory / settings[key])
    if len(redshifts := ladder.host_redshifts()):  # rows.csv has them for matrices
        settings["host_redshifts"] = "host_redshifts.csv"
        write_table(redshifts.reset_index(), directory / settings["host_redshifts"])
    intercept = rows[ladder.flow_mask].iloc[0]
    zero_point = rows["error"][ladder.get_row_mask(Kind.CONSTRAINT) & ~ladder.flow_mask]
    settings["intercept"] = [round(intercept["y"] - 5, 14), intercept["error"]]
    settings["zero_point_error"] = zero_point.iloc[0] if len(zero_point) else 0.0
    return settings


def _write_matrices(ladder: Ladder, directory: Path) -> dict[str, Any]:
    write_table(ladder.rows.assign(y=ladder.y), directory / "rows.csv")
    sparse.save_npz(directory / "design.npz", ladder.design)
    write_covariance(ladder.covariance, directory / "covariance.npz")
    files: dict[str, Any] = {
        "rows": "rows.csv",
        "design": "design.npz",
        "covariance": "covariance.npz",
    }
    if ladder.rescaled is not None:
        files["rescaled"] = "rescaled.csv"
        distances = ladder.rescaled.rename(columns={"y": "modulus"})
        write_table(
            distances[[*TABLE_SCHEMAS["distances"].required_columns[0], "source"]],
            directory / files["rescaled"],
        )
    return files | {
        "parameters": list(ladder.names),
        "roles": {parameter.name: parameter.role.value for parameter in ladder.parameters},
        "hosts": {
            parameter.name: parameter.host for parameter in ladder.parameters if parameter.host
        },
    }


def write_ladder(ladder: Ladder, path: Path) -> None:
    """Write ``ladder`` as tables if they describe it completely, and otherwise as matrices."""
    if ladder.source.blinded:
        raise InputError("A blinded ladder is not exported: its data would reveal the offset.")
    settings = (_write_tables if ladder.tabular else _write_matrices)(ladder, path.parent)
    settings |= _write_row_ids(ladder, path.parent)
    if ladder.parallaxes is not None:
        settings["parallaxes"] = "parallaxes.csv"
        write_table(ladder.parallaxes, path.parent / settings["parallaxes"])
    if ladder.reduction != Reduction():
        settings["reduction"] = ladder.reduction._asdict()
    settings |= {
        "magnitude_system": ladder.magnitude_system.value,
        "scatter": ladder.scatter,
        "priors": {name: asdict(prior) for name, prior in ladder.priors.items()},
        "truth": ladder.truth,
    }
    write_toml(settings, ladder.source, path)


def export_ladder(ladder: Ladder, folder: str | os.PathLike[str]) -> Path:
    """Write ``ladder.toml`` and its tables into the directory ``folder``, and return its path."""
    with write_atomically(Path(folder)) as temporary_directory:
        write_ladder(ladder, temporary_directory / LADDER_FILENAME)
    return Path(folder, LADDER_FILENAME)
