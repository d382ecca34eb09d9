"""Read and write the input files of Type II-P supernovae.

They are either a directory of spectra and light curves (see docs/type2-spectra.md), or one table
with the columns of fastladder, Sccala or the Local Distance Network.
"""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fastladder.datasets.dates import DATE_SYNONYMS, read_mjd
from fastladder.datasets.photometry import (
    PHOTOMETRY_COLUMNS,
    concatenate_photometry,
    read_photometry,
)
from fastladder.datasets.spectra import MEDIA, read_spectrum
from fastladder.errors import InputError
from fastladder.files import hash_files, open_decompressed
from fastladder.options import parsing
from fastladder.options.parsing import TOML_TABLE, read_toml, validate_table
from fastladder.output_directory import write_atomically
from fastladder.tables.column_log import ColumnLog
from fastladder.tables.columns import Columns
from fastladder.tables.reader import ColumnMap, read_headerless, write_table
from fastladder.tables.specification import (
    SHARED_TABLE_SETTINGS,
    TOML_FILES,
    TableFile,
    TableSchema,
    filter_rows,
    parse_table_files,
    parse_table_files_by_key,
)
from fastladder.type2.comparisons import QUANTITY_COLUMNS
from fastladder.type2.reduction.interpolation import (
    MAX_DETECTION_GAP,
    MAX_EXPLOSION_ERROR,
    Explosion,
)
from fastladder.type2.reduction.supernova import Epoch, Supernova
from fastladder.type2.sample import Sample
from fastladder.type2.tables import COLUMNS, HOST_COLUMNS, STANDARDISED_COLUMN, read_host_columns

TYPE2_SUPERNOVAE_FILENAME = "supernovae.csv"
SPECTRA_FILENAME = "spectra.csv"
PHOTOMETRY_FILENAME = "photometry.csv"
TYPE2_SETTINGS_FILENAME = "type2.toml"

_MAX_ERROR_FLOORS = {"velocity": 5000.0, "ae": 1.0, "magnitude": 1.0}
_EXPLOSION_COLUMNS = ("explosion", "explosion_error")
_DETECTION_COLUMNS = ("last_non_detection", "first_detection")
_WINDOW_COLUMNS = ("window_start", "window_end")
_FLAG_COLUMNS = ("correlated_noise", "extrapolate")
_SUPERNOVA_SCHEMA = TableSchema(
    "supernovae",
    [
        ("name", "heliocentric_redshift", *dates)
        for dates in (_EXPLOSION_COLUMNS, _DETECTION_COLUMNS)
    ],
    (
        *HOST_COLUMNS,
        *_EXPLOSION_COLUMNS,
        *_DETECTION_COLUMNS,
        *_WINDOW_COLUMNS,
        *_FLAG_COLUMNS,
        *(f"{name}_error_{part}" for name in _MAX_ERROR_FLOORS for part in ("floor", "scale")),
    ),
)
_SPECTRA_SCHEMA = TableSchema(
    "spectra",
    [("name", "mjd", "file", "frame")],
    ("flux_calibrated", "flux_frame", "grey_error", "medium"),
    {"mjd": DATE_SYNONYMS},
)
_EXPORTED_HEADER = "wavelength flux error"
_DEFAULT_FILENAMES = {
    "supernovae": TYPE2_SUPERNOVAE_FILENAME,
    "spectra": SPECTRA_FILENAME,
    "photometry": PHOTOMETRY_FILENAME,
}
_SETTING_TYPES = {
    **dict.fromkeys(_DEFAULT_FILENAMES, TOML_FILES),
    **dict.fromkeys((*SHARED_TABLE_SETTINGS, "spectrum_columns"), TOML_TABLE),
}


def _read_settings(directory: Path) -> dict[str, Any]:
    """Return the settings in any ``type2.toml``, with default file names for the other tables."""
    path = directory / TYPE2_SETTINGS_FILENAME
    defaults = {
        key: name for key, name in _DEFAULT_FILENAMES.items() if (directory / name).is_file()
    }
    settings = defaults | (
        validate_table(str(path), read_toml(path), _SETTING_TYPES) if path.is_file() else {}
    )
    for key in ("supernovae", "spectra"):
        if key not in settings:
            raise InputError(
                f"{directory} has no {_DEFAULT_FILENAMES[key]}. "
                "'fastladder type2 simulate --raw' writes an example."
            )
    return settings


def _read_explosions(table: Columns) -> list[Explosion]:
    """Return each explosion time, from its date and error, or else from two detections."""
    has_date = table.get_nonempty_mask("explosion") | (_DETECTION_COLUMNS[0] not in table)
    explosions = np.empty(len(table), dtype=object)
    if has_date.any():
        rows = table.select_rows(has_date)
        errors = rows.read_in_range("explosion_error", 0, MAX_EXPLOSION_ERROR)
        explosions[has_date] = list(
            map(
                Explosion,
                read_mjd(rows, "explosion"),
                errors,
                strict=True,
            )
        )
    if not has_date.all():
        rows = table.select_rows(~has_date)
        last, first = (read_mjd(rows, name) for name in _DETECTION_COLUMNS)
        problem = f"must follow the last non-detection by 0 to {MAX_DETECTION_GAP:g} days"
        rows.raise_if_any(
            (first < last) | (first > last + MAX_DETECTION_GAP), "first_detection", problem
        )
        explosions[~has_date] = list(map(Explosion.between, last, first, strict=True))
    return list(explosions)


def _read_option_overrides(table: Columns) -> list[dict[str, Any]]:
    """Return each supernova's window and flags, for the cells that are not empty."""
    overrides: list[dict[str, Any]] = [{} for _ in range(len(table))]
    start, end = (table.read_optional(name, 0, 200, allow_missing=True) for name in _WINDOW_COLUMNS)
    has_window = np.isfinite(start) | np.isfinite(end)
    table.raise_if_any(
        has_window & np.isnan(start), "window_start", "must be given with window_end"
    )
    table.raise_if_any(
        has_window & ~(start < end), "window_end", "must be a phase after window_start"
    )
    for k in np.flatnonzero(has_window):
        overrides[k]["window"] = float(start[k]), float(end[k])
    for name in filter(table.has_column, _FLAG_COLUMNS):
        present_mask = table.get_nonempty_mask(name)
        for k, value in zip(
            np.flatnonzero(present_mask),
            table.select_rows(present_mask).read_flags(name),
            strict=True,
        ):
            overrides[k][name] = bool(value)
    return overrides


def _is_exported(path: Path) -> bool:
    """Return whether fastladder wrote ``path``. With no ``flux_frame``, its flux is rest-frame."""
    if not re.fullmatch(r"spectrum_\d{3,}\.dat", path.name):
        return False
    with path.open("rb") as file:
        return file.readline(100).strip().endswith(_EXPORTED_HEADER.encode())


def _read_epochs(
    directory: Path,
    file: TableFile,
    redshifts: pd.Series,
    columns: ColumnMap | None,
    column_log: ColumnLog | None,
) -> Iterator[tuple[str, Epoch]]:
    """Yield the name of a supernova with each of its spectra."""
    table = Columns(_SPECTRA_SCHEMA.description, file.read(_SPECTRA_SCHEMA, column_log))
    table = table.apply_synonyms({"mjd": DATE_SYNONYMS})
    names = table.read_text("name")
    table.raise_if_any(
        ~np.isin(names, redshifts.index), "name", f"is not in {TYPE2_SUPERNOVAE_FILENAME}"
    )
    frames = np.char.lower(table.read_text("frame").astype(str))
    table.raise_if_any(~np.isin(frames, ("observer", "rest")), "frame", "must be observer or rest")
    flux_frames = np.char.lower(table.read_optional_text("flux_frame").astype(str))
    valid_mask = (flux_frames == frames) | np.isin(flux_frames, ("", "observer"))
    table.raise_if_any(
        ~valid_mask, "flux_frame", "must be observer, or rest where the frame is rest"
    )
    media = np.char.lower(table.read_optional_text("medium").astype(str))
    table.raise_if_any(~np.isin(media, ("", *MEDIA)), "medium", "must be air or vacuum")
    files = table.read_text("file")
    missing = np.array([not (directory / file).is_file() for file in files], dtype=bool)
    table.raise_if_any(missing, "file", f"is not a file in {directory}")
    calibrated = table.read_flags("flux_calibrated")
    grey_errors = table.read_optional("grey_error", 0, 2, 0.0, allow_missing=True)
    for k, mjd in enumerate(read_mjd(table, "mjd")):
        spectrum_log = ColumnLog()  # its own, so that spectra that are read alike share one note
        spectrum = read_spectrum(
            directory / files[k], columns, medium=media[k] or None, column_log=spectrum_log
        )
        for note in spectrum_log.get_entries()[0]["notes"]:
            table.add_note(f"in spectra, {note}")
        is_flux_frame_unknown = False
        if frames[k] == "observer":
            spectrum = spectrum.in_rest_frame(redshifts[names[k]])
        elif flux_frames[k] == "observer":
            spectrum = spectrum.scaled(1 + redshifts[names[k]])
        elif not flux_frames[k]:
            is_flux_frame_unknown = not _is_exported(directory / files[k])
        yield (
            names[k],
            Epoch(mjd, spectrum, files[k], calibrated[k], grey_errors[k], is_flux_frame_unknown),
        )


def load_type2_folder(
    folder: str | os.PathLike[str], *, column_log: ColumnLog | None = None
) -> list[Supernova]:
    """Load supernovae with their spectra and light curves, for ``type2.measure``.

    Parameters
    ----------
    folder
        The directory that holds ``supernovae.csv`` and ``spectra.csv``, or a ``type2.toml``.
    column_log
        Records which columns are read, for a run record.
    """
    directory = Path(folder)
    settings = _read_settings(directory)
    files = parse_table_files_by_key(
        directory / TYPE2_SETTINGS_FILENAME, settings, list(_DEFAULT_FILENAMES)
    )
    if len(files["supernovae"]) > 1:
        raise InputError(f"{directory / TYPE2_SETTINGS_FILENAME}: supernovae takes one table.")
    table = Columns(
        _SUPERNOVA_SCHEMA.description, files["supernovae"][0].read(_SUPERNOVA_SCHEMA, column_log)
    )
    names = table.read_text("name")
    table.raise_if_any((names == "") | pd.Index(names).duplicated(), "name", "is not a unique name")
    redshifts = pd.Series(table.read_in_range("heliocentric_redshift", -0.005, 1), names)
    explosions = _read_explosions(table)
    overrides = _read_option_overrides(table)
    floors = {}
    scales = {}
    for quantity, max_floor in _MAX_ERROR_FLOORS.items():
        floors[quantity] = table.read_optional(
            f"{quantity}_error_floor", 0, max_floor, 0.0, allow_missing=True
        )
        scales[quantity] = table.read_optional(
            f"{quantity}_error_scale", 0.01, 100, 1.0, allow_missing=True
        )
    hosts = read_host_columns(table)
    spectra: dict[str, list[Epoch]] = {name: [] for name in names}
    for file in files["spectra"]:
        for name, epoch in _read_epochs(
            directory, file, redshifts, settings.get("spectrum_columns"), column_log
        ):
            spectra[name].append(epoch)
    photometry_tables = [
        read_photometry(file, names, column_log) for file in files.get("photometry", ())
    ]
    curves = {}
    if photometry_tables:
        photometry = concatenate_photometry(photometry_tables)
        curves = dict(iter(photometry.drop(columns="name").groupby(photometry["name"])))
    return [
        Supernova(
            name,
            redshifts[name],
            explosions[k],
            spectra[name],
            curves.get(name),
            hosts.iloc[k].to_dict(),
            {quantity: values[k] for quantity, values in floors.items()},
            {quantity: values[k] for quantity, values in scales.items()},
            **overrides[k],
        )
        for k, name in enumerate(names)
    ]


def export_type2_folder(supernovae: Sequence[Supernova], folder: str | os.PathLike[str]) -> Path:
    """Write supernovae as ``load_type2_folder`` reads them, and return the directory ``folder``.

    No existing file is replaced.
    """
    rows = []
    spectra: list[dict[str, Any]] = []
    curves = []
    with write_atomically(Path(folder)) as temporary_directory:
        for sn in supernovae:
            row = {"name": sn.name, "heliocentric_redshift": sn.heliocentric_redshift}
            if sn.explosion.bounds:
                row |= zip(_DETECTION_COLUMNS, sn.explosion.bounds, strict=True)
            else:
                row |= {"explosion": sn.explosion.mjd, "explosion_error": sn.explosion.error}
            if sn.window:
                row |= zip(_WINDOW_COLUMNS, sn.window, strict=True)
            row |= {
                name: getattr(sn, name) for name in _FLAG_COLUMNS if getattr(sn, name) is not None
            }
            row |= {f"{quantity}_error_floor": v for quantity, v in sn.error_floors.items()}
            row |= {f"{quantity}_error_scale": v for quantity, v in sn.error_scales.items()}
            rows.append({**row, **sn.columns})
            if sn.photometry is not None:
                curves.append(sn.photometry.assign(name=sn.name)[list(PHOTOMETRY_COLUMNS)])
            for mjd, spectrum, _, flux_calibrated, grey_error, is_flux_frame_unknown in sn.spectra:
                file = f"spectrum_{len(spectra) + 1:03}.dat"
                values = np.column_stack([spectrum.wavelength, spectrum.flux, spectrum.error])
                label = "Simulated. " if sn.columns.get("simulated") else ""
                header = f"{label}{_EXPORTED_HEADER}"
                if is_flux_frame_unknown:
                    header = f"{label}The flux's frame is unknown.\n{_EXPORTED_HEADER}"
                np.savetxt(temporary_directory / file, values, "%.9g", header=header)
                entry = {"name": sn.name, "mjd": mjd, "file": file, "frame": "rest"}
                entry["flux_frame"] = "" if is_flux_frame_unknown else "rest"
                spectra.append(
                    entry | {"flux_calibrated": flux_calibrated, "grey_error": grey_error}
                )
        write_table(pd.DataFrame(rows), temporary_directory / TYPE2_SUPERNOVAE_FILENAME)
        write_table(pd.DataFrame(spectra), temporary_directory / SPECTRA_FILENAME)
        if curves:
            write_table(pd.concat(curves), temporary_directory / PHOTOMETRY_FILENAME)
    return Path(folder)


SAMPLE_FILENAME = "table.csv"
NETWORK_FLOW_COLUMNS = ("name", "redshift", STANDARDISED_COLUMN, "magnitude_error")

_NETWORK_HEADER = b"#name\tz_corr\tm0_i\tem0_i"
_SAMPLE_REQUIRED_COLUMNS = (  # the columns by which to find the header
    ("magnitude", "magnitude_error"),
    (STANDARDISED_COLUMN, "magnitude_error"),
    ("mag", "mag_err"),
    ("m", "m_err"),
)
_SAMPLE_SCHEMA = TableSchema("supernova", _SAMPLE_REQUIRED_COLUMNS, COLUMNS)


def _resolve_table_file(path: Path) -> TableFile:
    if path.suffix.lower() != ".toml":
        return TableFile(path)
    types = {"table": TOML_FILES, **dict.fromkeys(SHARED_TABLE_SETTINGS, parsing.TOML_TABLE)}
    settings = parsing.validate_table(str(path), parsing.read_toml(path), types)
    files = parse_table_files(path, "table", settings.pop("table", []), **settings)
    if len(files) > 1:
        raise InputError(f"{path} takes one table.")
    return files[0]


def read_sample(
    path: Path,
    terms: Collection[str] | None,
    correlation: float | None,
    columns: ColumnMap | None = None,
) -> Sample:
    """Return the sample in a table or TOML file. See ``load_type2``."""
    file = _resolve_table_file(path).merge_settings(columns=columns)
    with open_decompressed(file.file) as content:
        is_network_table = _NETWORK_HEADER in content.read(10_000)
    column_log = ColumnLog()
    if is_network_table:
        table = read_headerless(file.file, NETWORK_FLOW_COLUMNS, column_log)
    else:
        table = file.read_all_rows(_SAMPLE_SCHEMA, column_log)
    table = filter_rows(table, file.get_retained_mask(_SAMPLE_SCHEMA, table))
    sample = Sample.from_table(table, terms=terms, correlation=correlation)
    source = replace(sample.source, name=str(path), files=hash_files(path, file.file))
    return replace(sample, source=source.set_history(columns=column_log.get_entries()))


def read_external_sample(path: Path) -> pd.DataFrame:
    """Return another survey's supernovae, for ``type2.compare_with``."""
    return TableFile(path).read_all_rows(
        TableSchema("outside sample", [(name,) for name in QUANTITY_COLUMNS], QUANTITY_COLUMNS)
    )


def write_sample(sample: Sample, path: Path) -> None:
    write_table(sample.table, path)
