"""Read a saved fit: CSV tables, and a ``run.json`` that lists them. None of it is code."""

import io
import json
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fastladder.errors import InputError, require_choice
from fastladder.files import read_text
from fastladder.inference.base_fit import (
    FORMAT_VERSION,
    compute_record_checksum,
    compute_table_checksum,
)
from fastladder.inference.closed_form import Estimate
from fastladder.inference.saved_fit import SavedFit
from fastladder.ladder import format1
from fastladder.ladder.model.base_fit import BaseLadderFit
from fastladder.tables.reader import unescape_formula
from fastladder.tables.results import RECORD_FILENAME
from fastladder.type2.base_fit import BaseCandleFit


class SavedLadderFit(SavedFit, BaseLadderFit):
    """A ladder's fit, as ``load_fit`` returns it."""

    @property
    def significance(self) -> float | None:
        return self.record.get("significance")

    @property
    def robust_rows(self) -> np.ndarray:
        return self.table("residuals")["robust"].to_numpy(copy=True)

    def parameters(self) -> pd.DataFrame:
        return self.table("parameters")

    def rungs(self) -> pd.DataFrame:
        return self.table("rungs")

    def host_distances(self, *, joint: bool = False) -> tuple[pd.Series, pd.DataFrame]:
        table = self.table("joint_distances" if joint else "host_distances").rename_axis(None)
        return table["modulus"], table.drop(columns=["modulus", "sd"]).set_axis(table.index, axis=1)


class SavedCandleFit(SavedFit, BaseCandleFit):
    """A fit of Type II-P supernovae, as ``load_fit`` returns it."""

    @property
    def medians(self) -> pd.Series:
        return self.summary()["q50"].drop("H0", errors="ignore").rename(None)

    @property
    def mse(self) -> float:
        return float(self.record["mse"])

    def quality(self) -> dict[str, dict[str, Any]]:
        record = self.to_dict()
        return {part: record[part] for part in ("hubble_flow", "calibrators") if part in record}


_SAVED_CLASSES = frozendict(
    {saved_class.family: saved_class for saved_class in (SavedLadderFit, SavedCandleFit, SavedFit)}
)
_FIRST_CHECKSUM_FORMAT = 3
_BOOLEANS = frozendict({"True": True, "False": False})


def _parse_column(cells: pd.Series) -> pd.Series:
    """Convert text to numbers or booleans, with Python's parser: pandas' rounds incorrectly."""
    for number_type in (int, float):
        with suppress(ValueError, OverflowError):
            return pd.Series(cells.to_numpy().astype(number_type))
    return cells.map(lambda cell: _BOOLEANS.get(cell, cell))


def _read_table(path: Path, layout: Mapping[str, Any]) -> pd.DataFrame:
    if not path.is_file():
        raise InputError(f"{path} is missing from this saved fit.")
    content = path.read_bytes()
    if "sha256" in layout and layout["sha256"] != compute_table_checksum(content):
        raise InputError(
            f"{path} is damaged, edited or from another fit: its SHA-256 differs from that in "
            f"{RECORD_FILENAME}. Copy the directory again, or repeat the fit."
        )
    try:
        table = pd.read_csv(
            io.BytesIO(content), dtype=object, keep_default_na=False, na_values=[""]
        )
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from None
    table = table.rename(columns=unescape_formula)
    if layout["rows"] not in (None, len(table)):
        raise InputError(f"{path} is damaged: it has {len(table)} of {layout['rows']} rows.")
    if layout["index"] and layout["index"] not in table:
        raise InputError(f"{path} is damaged: it has no column '{layout['index']}'.")
    columns = {}
    for name, cells in table.items():
        if name in layout["text"]:
            cells = cells if name in layout["gaps"] else cells.fillna("")
            columns[name] = cells.map(unescape_formula, na_action="ignore")
        else:
            columns[name] = _parse_column(cells)
    table = pd.DataFrame(columns)
    if layout["index"]:
        table = table.set_index(layout["index"])
    if path.stem in ("draws", "summary"):
        _require_numeric(table.filter(Estimate._fields) if path.stem == "summary" else table, path)
    if not content.endswith(b"\n"):
        raise InputError(f"{path} is damaged: its last line is truncated.")
    return table


def _require_numeric(table: pd.DataFrame, path: Path) -> None:
    """Raise ``InputError`` unless every cell of ``table`` is a number."""
    is_invalid = table.apply(pd.to_numeric, errors="coerce").isna().to_numpy()
    if is_invalid.any():
        row, column = np.argwhere(is_invalid)[0]
        raise InputError(f"{path}, row {row + 2}, column '{table.columns[column]}': not a number.")


def _read_record(directory: Path) -> dict[str, Any]:
    path = directory / RECORD_FILENAME
    if not path.is_file():
        raise InputError(
            f"{directory} has no {RECORD_FILENAME}. Pass the output directory of fit.save or "
            "fit --out."
        )
    try:
        record = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is damaged: {error}") from None
    if not (isinstance(record, dict) and record.keys() & {"folder", "parameters"}):
        raise InputError(f"{path} is not the record of a fit: another command wrote it.")
    return record


def _read_manifest(directory: Path, record: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the ``folder`` entry of ``record``, after verifying its format and any checksum."""
    if "folder" not in record and not (directory / "mode.csv").exists():
        return format1.build_fit_manifest(directory, record)
    manifest = record["folder"]
    if manifest["format"] > FORMAT_VERSION:
        raise InputError(
            f"{directory} has format {manifest['format']}, and this version reads up to "
            f"{FORMAT_VERSION}. Upgrade fastladder."
        )
    has_checksum = manifest["format"] >= _FIRST_CHECKSUM_FORMAT or "sha256" in manifest
    if has_checksum and manifest["sha256"] != compute_record_checksum(record):
        raise InputError(
            f"{directory / RECORD_FILENAME} is damaged or edited: its content does not match its "
            "SHA-256. Copy the directory again, or repeat the fit."
        )
    return dict(manifest)


def _require_matching_summary(fit: SavedFit, directory: Path) -> None:
    """Compare the summary with its copy in the record: formats 1 and 2 have no checksums."""
    estimates = fit.record["parameters"] | {
        key: fit.record[key] for key in fit.record.keys() & {"H0"}
    }
    for name, row in fit.summary()[list(Estimate._fields)].to_dict("index").items():
        for column, value in row.items():
            expected = estimates[name][column]  # None for an infinite value
            if expected is not None and not math.isclose(value, expected, rel_tol=1e-12):
                raise InputError(
                    f"{directory} is damaged: the {column} of {name} is {value} in summary.csv, "
                    f"but {expected} in {RECORD_FILENAME}."
                )


def load_fit(folder: str | os.PathLike[str]) -> SavedFit:
    """Read the fit that ``fit.save`` or ``--out`` wrote into the directory ``folder``.

    It needs neither the data nor the code of any ``Term``, and it runs no code from the directory.

    Returns
    -------
    SavedFit
        The fit's tables, statistics and figures, without its model.

    Raises
    ------
    InputError
        If the record or a table is missing, damaged or edited.
    """
    directory = Path(folder)
    record = _read_record(directory)
    try:
        return _build_saved_fit(directory, record)
    except (KeyError, TypeError, AttributeError) as error:
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else error
        raise InputError(
            f"{directory / RECORD_FILENAME} is damaged, or is not the record of a fit: {cause}."
        ) from None


def _build_saved_fit(directory: Path, record: dict[str, Any]) -> SavedFit:
    manifest = _read_manifest(directory, record)
    record.pop("folder", None)
    require_choice("family of fits", manifest["family"], _SAVED_CLASSES)
    tables = {
        name: _read_table(directory / f"{Path(name).name}.csv", layout)
        for name, layout in manifest["tables"].items()
    }
    if manifest["format"] == 1:
        tables |= format1.derive_fit_tables(manifest["family"], tables["draws"], record)
    figures = {
        path.stem: path for extension in ("png", "pdf") for path in directory.glob(f"*.{extension}")
    }
    saved_class = _SAVED_CLASSES[manifest["family"]]
    fit = saved_class(record, tables, dict(sorted(figures.items())), manifest["omitted"])
    _require_matching_summary(fit, directory)
    # These members read the remaining required keys, so that a missing one raises here.
    _ = fit.draws, fit.notes(), record["method"], isinstance(fit, SavedCandleFit) and fit.mse
    return fit
