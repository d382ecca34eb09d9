"""Read and write supernovae, lenses and BAO: a table, or a TOML file that names one."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fastladder.cosmography.distances import Distances, bao_distances, build_bao_table
from fastladder.cosmography.lenses import CHAIN_SYNONYMS, Lenses, is_chain, summarise_chain
from fastladder.cosmography.supernovae import Supernovae
from fastladder.errors import InputError
from fastladder.files import hash_files, is_fits
from fastladder.linalg.covariance import Covariance
from fastladder.linalg.structure import as_covariance
from fastladder.options.parsing import (
    TOML_ARRAY,
    TOML_BOOLEAN,
    TOML_NUMBER,
    TOML_STRING,
    TOML_TABLE,
    read_toml,
    validate_table,
    write_toml,
)
from fastladder.provenance import Source
from fastladder.tables.column_log import ColumnLog
from fastladder.tables.columns import Columns, normalise_column_name
from fastladder.tables.frames import get_origin, with_origin
from fastladder.tables.matrices import (
    read_fits_array,
    read_fits_shape,
    resolve_covariance,
    resolve_matrix,
    select_submatrix,
    write_covariance,
)
from fastladder.tables.matrix_checks import align_covariance, validate_row_order
from fastladder.tables.reader import ColumnMap, write_table
from fastladder.tables.specification import (
    SHARED_TABLE_SETTINGS,
    TOML_FILES,
    TableFile,
    TableSchema,
    concatenate_tables,
    filter_rows,
    parse_table_files,
)
from fastladder.tables.supernova_columns import (
    SYNONYMS,
    read_host_moduli,
    resolve_supernova_columns,
)
from fastladder.validation import Floats

SUPERNOVAE_FILENAME = "supernovae_ia.toml"
LENSES_FILENAME = "lenses.toml"
BAO_FILENAME = "bao.toml"

_SUPERNOVA_SCHEMA = TableSchema(
    "supernovae",
    [("redshift", "magnitude")],
    ("error", "heliocentric_redshift", "host_modulus", "is_calibrator", "name"),
    SYNONYMS,
)
_LENS_SCHEMA = TableSchema(
    "lenses",
    [("name", "z_lens", "z_source"), ("d_dt",), ("d_lens",)],
    ("d_dt_plus", "d_dt_minus", "d_lens_plus", "d_lens_minus", "weight"),
    CHAIN_SYNONYMS,
)
_BAO_SCHEMA = TableSchema("BAO", [("redshift", "value")], ("error", "quantity"))
_FILE_KEYS = ("covariance", "inverse_covariance", "systematics", "binned")
_SETTING_TYPES = {
    **dict.fromkeys((*_FILE_KEYS, "caution"), TOML_STRING),
    **dict.fromkeys(("fiducial", "fiducial_magnitude"), TOML_NUMBER),
    **dict.fromkeys(SHARED_TABLE_SETTINGS, TOML_TABLE),
    "table": TOML_FILES,
    "simulated": TOML_BOOLEAN,
    "ladders": TOML_ARRAY,
}
# The columns of the releases, which have no header, by their count. The last is a label.
_BAO_RELEASE_COLUMNS = {
    3: ("redshift", "value", "quantity"),
    4: ("redshift", "value", "error", "quantity"),
}


class _DatasetSpec(NamedTuple):
    files: list[TableFile]
    settings: dict[str, Any]
    source: Source

    @property
    def file(self) -> TableFile:
        if len(self.files) > 1:
            raise InputError(f"{self.source.name} takes one table, in the order of its matrix.")
        return self.files[0]


def _read_dataset_spec(
    path: Path, columns: ColumnMap | None = None, keep: Any = None, **arguments: Any
) -> _DatasetSpec:
    """Return the table files, and the settings named in ``arguments``, which override a file's."""
    settings: dict[str, Any] = {"table": path.name}
    if path.suffix.lower() == ".toml":
        keys = ("table", "caution", "simulated", *SHARED_TABLE_SETTINGS, *arguments)
        settings = validate_table(
            str(path), read_toml(path), {key: _SETTING_TYPES[key] for key in keys}
        )
        if "table" not in settings:
            raise InputError(f"{path} is missing the key 'table'.")
        settings |= {key: path.parent / settings[key] for key in _FILE_KEYS if key in settings}
    settings = arguments | settings | {k: v for k, v in arguments.items() if v is not None}
    shared = {key: settings.get(key) for key in SHARED_TABLE_SETTINGS}
    files = parse_table_files(path, "table", settings["table"], **shared)
    files = [file.merge_settings(columns=columns, keep=keep) for file in files]
    source = Source(
        path.name,
        files=hash_files(path, *(file.file for file in files), *map(settings.get, _FILE_KEYS)),
        caution=settings.get("caution", ""),
        simulated=settings.get("simulated", False),
    )
    return _DatasetSpec(files, settings, source)


def read_supernovae(
    path: Path,
    covariance: Any = None,
    systematics: Any = None,
    inverse_covariance: Any = None,
    columns: ColumnMap | None = None,
    keep: Mapping[str, Any] | None = None,
) -> Supernovae:
    """Return the supernovae in a table or TOML file. See ``load_supernovae``."""
    matrices = {
        "covariance": covariance,
        "inverse_covariance": inverse_covariance,
        "systematics": systematics,
    }
    keys = dict.fromkeys((*matrices, "fiducial_magnitude", "ladders"))
    spec = _read_dataset_spec(path, columns, keep, binned=None, **keys | matrices)
    sample = _read_supernova_table(spec)
    if spec.settings["binned"] is None:
        return sample
    return replace(
        sample, binned=_read_supernova_table(_read_dataset_spec(spec.settings["binned"], **keys))
    )


def _read_bordered_matrix(path: Path, column_log: ColumnLog) -> tuple[pd.DataFrame, Floats]:
    """Return the table and inverse covariance in Union3's format.

    The first row of the image has the redshifts, and the first column the moduli.
    """
    image = read_fits_array(path)
    if image.ndim != 2 or image.shape[0] != image.shape[1] or image[0, 0] != 0:
        raise InputError(
            f"{path} is an image of shape {image.shape}. It must be a table, or a square with 0 in "
            "its corner, redshifts in its first row, and moduli in its first column."
        )
    table = pd.DataFrame({"redshift": image[0], "magnitude": image[:, 0]}).iloc[1:]
    notes = ("the matrix within is the inverse covariance",)
    return with_origin(table, path=str(path), notes=notes, column_log=column_log), image[1:, 1:]


def _read_supernova_table(spec: _DatasetSpec) -> Supernovae:
    file = spec.file
    settings = spec.settings
    inverse = settings["inverse_covariance"]
    column_log = ColumnLog()
    if is_fits(file.file) and file.sheet is None and len(read_fits_shape(file.file)) > 1:
        table, inverse = _read_bordered_matrix(file.file, column_log)
    else:
        table = file.read_all_rows(_SUPERNOVA_SCHEMA, column_log)
    columns = resolve_supernova_columns("supernovae", table, moduli=True)
    host_moduli = read_host_moduli(columns)
    # Calibrators are exempt from keep, such as a range in redshift, but not from drop.
    retained_mask = file.get_retained_mask(_SUPERNOVA_SCHEMA, table)
    retained_mask |= np.isfinite(host_moduli) & replace(file, keep={}).get_retained_mask(
        _SUPERNOVA_SCHEMA, table
    )
    total = resolve_covariance(
        align_covariance(columns, settings["covariance"]),
        align_covariance(columns, inverse),
        len(table),
    )
    validate_row_order(columns, total)  # before the cut, which would pair different rows
    systematics = resolve_matrix(align_covariance(columns, settings["systematics"]), len(table))
    sample = Supernovae.from_table(
        filter_rows(table, retained_mask),
        select_submatrix(total, retained_mask),
        systematics=select_submatrix(systematics, retained_mask),
    )
    return replace(
        sample,
        fiducial_magnitude=settings["fiducial_magnitude"],
        ladders=tuple(settings["ladders"] or ()),
        source=spec.source.set_history(columns=column_log.get_entries()),
    )


def _read_lens_table(file: TableFile, column_log: ColumnLog) -> pd.DataFrame:
    """Return a table of lenses, or one row that summarises a chain and has its file's name."""
    table = file.read(_LENS_SCHEMA, column_log)
    if not is_chain(table):
        return table
    if "name" not in Columns("lenses", table):
        table["name"] = file.file.name.partition(".")[0]
    return summarise_chain(table)


def _standardise_lens_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return ``table`` with normalised names, after checking units, which a join discards."""
    columns = Columns("lenses", table)
    for name in ("d_dt", "d_lens", "d_dt_plus", "d_dt_minus", "d_lens_plus", "d_lens_minus"):
        if name in columns:
            columns.coerce_numbers(name)
    return table.rename(columns=normalise_column_name)


def read_lenses(
    path: Path, columns: ColumnMap | None = None, redshifts: tuple[float, float] | None = None
) -> Lenses:
    """Return the lenses in a table or TOML file. See ``load_lenses``."""
    files, _, source = _read_dataset_spec(path, columns)
    if redshifts is not None:
        fill = dict(zip(("z_lens", "z_source"), redshifts, strict=True))
        files = [file.merge_settings(fill=fill) for file in files]
    column_log = ColumnLog()
    tables = [_read_lens_table(file, column_log) for file in files]
    if len(files) > 1 or not get_origin(tables[0]).path:
        normalised_tables = [_standardise_lens_table(table) for table in tables]
        tables = [concatenate_tables(normalised_tables, [str(file.file) for file in files])]
    lenses = Lenses.from_table(tables[0])
    source = source.set_history(columns=column_log.get_entries())
    parts: dict[str, Any] = {"time_delay": lenses.time_delay, "lens": lenses.lens}
    return replace(
        lenses,
        **{key: replace(distances, source=source) for key, distances in parts.items() if distances},
    )


def _name_release_columns(table: pd.DataFrame, file: TableFile) -> pd.DataFrame:
    """Return ``table`` with standard names, if it has a release's columns but not their names."""
    names = _BAO_RELEASE_COLUMNS.get(table.shape[1])
    is_named = file.columns or {"redshift", "value"} <= set(map(normalise_column_name, table))
    if not names or is_named or not table.iloc[:, -1].astype(str).str.match("[A-Za-z]").all():
        return table
    return table.set_axis(names, axis=1)


def read_bao(
    path: Path,
    covariance: Any = None,
    fiducial: float | None = None,
    columns: ColumnMap | None = None,
) -> Distances:
    """Return the BAO distances in a table or TOML file. See ``load_bao``."""
    spec = _read_dataset_spec(
        path, columns, covariance=covariance, inverse_covariance=None, fiducial=fiducial
    )
    file = spec.file
    settings = spec.settings
    column_log = ColumnLog()
    table = _name_release_columns(file.read_all_rows(_BAO_SCHEMA, column_log), file)
    retained_mask = file.get_retained_mask(_BAO_SCHEMA, table)
    matrix = resolve_covariance(settings["covariance"], settings["inverse_covariance"], len(table))
    distances = bao_distances(
        filter_rows(table, retained_mask),
        select_submatrix(matrix, retained_mask),
        fiducial=settings["fiducial"],
    )
    return replace(distances, source=spec.source.set_history(columns=column_log.get_entries()))


def _write_dataset(
    path: Path, table: pd.DataFrame, noise: Covariance | None, source: Source, **settings: Any
) -> None:
    files = {"table": f"{path.stem}.csv"}
    write_table(table, path.with_name(files["table"]))
    if noise is not None:
        files["covariance"] = f"{path.stem}.npz"
        write_covariance(noise, path.with_name(files["covariance"]))
    write_toml({**files, **settings, "simulated": source.simulated or None}, source, path)


def write_supernovae(sample: Supernovae, path: Path) -> None:
    """Write the TOML file ``path``, with the table and covariance beside it."""
    settings: dict[str, Any] = {"fiducial_magnitude": sample.fiducial_magnitude}
    if sample.ladders:
        settings["ladders"] = sample.ladders
    if sample.binned is not None:
        settings["binned"] = f"binned_{path.name}"
        write_supernovae(sample.binned, path.with_name(settings["binned"]))
    _write_dataset(path, sample.to_table(), sample.noise, sample.source, **settings)


def write_lenses(lenses: Lenses, path: Path) -> None:
    """Write the TOML file ``path``, with the table beside it."""
    sources = [distances.source for distances in (lenses.time_delay, lenses.lens) if distances]
    _write_dataset(path, lenses.to_table(), None, sources[0])


def write_bao(distances: Distances, path: Path) -> None:
    """Write the TOML file ``path``, with the table and covariance beside it."""
    table, matrix = build_bao_table(distances)
    _write_dataset(path, table, as_covariance(matrix, len(table)), distances.source)
