"""Read the directories of format 1: runs of mocks and saved fits. No other module knows it.

A run of mocks in format 1 has no checksums and does not store the posterior's draws, and a null
test has no ``delta_chi2``. A saved fit has no manifest of its tables and no parameter roles.
"""

import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fastladder.errors import InputError, format_names
from fastladder.execution.checkpoint import (
    Checkpoint,
    get_chunk_path,
    get_matching_mask,
    read_chunks,
)
from fastladder.execution.job import BatchFunction, ChunkedJob
from fastladder.ladder.data.matrices import parse_parameter_name
from fastladder.ladder.data.schema import Parameter, Role
from fastladder.ladder.model.base_fit import build_distance_table
from fastladder.validation import Floats, Integers, Mask

_NULL_TEST_COLUMN_COUNT = 2
_MAX_SHORT_RUN_BATCHES = 64  # up to this length, resuming regenerates every stored mock
_CHECKED_BATCH_DIVISOR = 32  # a longer run regenerates this part of a batch for each chunk

_INDEX_COLUMNS = frozendict(summary="parameter", draws=None, residuals=None, weights="kind")
_TEXT_COLUMNS = (
    *("parameter", "kind", "host", "name", "group"),
    *("method", "source", "anchor", "supernova"),
)
_ROLES_BY_PREFIX = frozendict(
    s_mean=Role.SELECTION_MEAN,
    tau=Role.SELECTION_SPREAD,
    s=Role.SELECTION,
    eta=Role.SELECTION_DEVIATION,
    factor=Role.FACTOR,
    log_scatter=Role.SCATTER,
)
_OMITTED_TABLES = ("mode", "modes", "host_distances", "rungs")
_OMISSION_REASON = (
    "Its directory has format 1, which holds neither the mode nor a fit without supernovae. Any "
    "figures that it holds are in fit.figures."
)


def has_mocks(directory: Path, settings: Mapping[str, Any] | None) -> bool:
    """Return whether ``settings`` are of a format-1 run that has written to ``directory``."""
    return is_format1(settings) and get_chunk_path(directory, 0).parent.exists()


def is_format1(settings: Mapping[str, Any] | None) -> bool:
    """Return whether ``settings``, read from an output directory, are of format 1."""
    return settings is not None and settings["format"] == 1


def _get_intact_mask(values: Floats, settings: Mapping[str, Any]) -> Mask:
    """Return which mocks show no sign of a crash, which leaves pages of zeros in a file.

    No built-in test of format 1 gives an exact zero, but a user's statistic may.
    """
    if "test" not in settings:
        return np.ones(len(values), dtype=bool)
    return np.asarray(values.all(axis=1))


def read_mocks(directory: Path, settings: Mapping[str, Any]) -> tuple[Integers, Floats]:
    """Return the indices, shape (n,), and values, (n, columns), of all intact stored mocks.

    The run may be unfinished. A warning names any damaged chunks.
    """
    chunks = read_chunks(directory, settings, require_checksum=False)
    masks = {start: _get_intact_mask(values, settings) for start, values in chunks.items()}
    if damaged_names := [
        path.name
        for start in range(0, settings["mocks"], settings["chunk"])
        if (path := get_chunk_path(directory, start)).exists()
        and not (start in masks and masks[start].all())
    ]:
        warnings.warn(
            f"{directory} has damaged chunks ({format_names(damaged_names, 3)}). Their damaged "
            "mocks are omitted; `indices` lists the remaining mocks.",
            stacklevel=3,
        )
    if not chunks:
        return np.empty(0, dtype=np.int64), np.empty((0, _NULL_TEST_COLUMN_COUNT))
    indices = [start + np.flatnonzero(mask) for start, mask in masks.items()]
    values = [chunks[start][mask] for start, mask in masks.items()]
    return np.concatenate(indices), np.concatenate(values)


@dataclass
class _NullTestColumns:
    function: BatchFunction

    def __call__(self, count: int, seed: int, start: int) -> Floats:
        return self.function(count, seed, start)[:, :_NULL_TEST_COLUMN_COUNT]


def restrict_columns(function: BatchFunction, settings: Mapping[str, Any]) -> BatchFunction:
    """Return ``function`` with only the columns that the run with these ``settings`` stores."""
    omits_delta_chi2 = settings.get("test") == "null" and "columns" not in settings
    return _NullTestColumns(function) if omits_delta_chi2 else function


class Format1Checkpoint(Checkpoint):
    """A format-1 run, which resumes only if its mocks regenerate up to rounding."""

    def restore_chunks(self, job: ChunkedJob) -> dict[int, Floats]:
        """Return the undamaged chunks, or raise ``InputError`` if any does not regenerate."""
        is_short_run = job.mock_count <= _MAX_SHORT_RUN_BATCHES * job.batch_size
        intact_chunks = {}
        chunks = read_chunks(self.directory, self.settings, require_checksum=False)
        for start, values in chunks.items():
            # Without a checksum, only regeneration tells a value of zero from damage.
            if is_short_run or not values.all():
                offset, regenerated = 0, job(start)
            else:
                count = max(min(len(values), job.batch_size) // _CHECKED_BATCH_DIVISOR, 1)
                offset = len(values) - count
                regenerated = job.function(count, job.seed, start + offset)
            intact_mask = _get_intact_mask(values, self.settings)
            if not get_matching_mask(values[offset:], regenerated)[intact_mask[offset:]].all():
                raise InputError(
                    f"{self.directory} has format 1 and is read-only: this call does not "
                    f"regenerate the mocks in {get_chunk_path(self.directory, start).name}. The "
                    "data or the statistic differ, the file is damaged, or the mocks came from "
                    "posterior draws, which format 1 does not store. fastladder.load_mocks reads "
                    "all the mocks that it holds; choose another output directory for a new run."
                )
            if intact_mask.all():
                intact_chunks[start] = values
        return intact_chunks


def build_fit_manifest(directory: Path, record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the ``folder`` entry, a list of tables, that a format-1 fit's ``record`` lacks."""
    layouts: dict[str, dict[str, Any]] = {
        name: {"rows": None, "index": index, "text": list(_TEXT_COLUMNS), "gaps": []}
        for name, index in _INDEX_COLUMNS.items()
        if name != "weights" or (directory / "weights.csv").exists()
    }
    layouts["draws"] |= {"rows": record.get("draws"), "text": []}
    layouts["summary"]["rows"] = len(record["parameters"].keys() | record.keys() & {"H0"})
    layouts["residuals"]["rows"] = record.get("rows")
    return {
        "format": 1,
        "family": "type2" if "mse" in record else "ladder",
        "tables": layouts,
        "omitted": dict.fromkeys(_OMITTED_TABLES, _OMISSION_REASON),
    }


def _parse_parameter(name: str, user_names: Collection[str]) -> Parameter:
    if name in user_names:
        return Parameter(name, Role.USER)
    for prefix, role in _ROLES_BY_PREFIX.items():
        if name == prefix or name.startswith(f"{prefix}_"):
            return Parameter(name, role, name[len(prefix) + 1 :])
    return parse_parameter_name(name)


def derive_fit_tables(
    family: str, draws: pd.DataFrame, record: Mapping[str, Any]
) -> dict[str, pd.DataFrame]:
    """Return the tables of the current format that follow from a format-1 fit, by name."""
    if family != "ladder":
        return {}
    user_names = record["provenance"]["data"].get("added_columns", ())
    parameters = [_parse_parameter(name, user_names) for name in draws if name != "H0"]
    rows = [(name, role.value, host, np.nan) for name, role, host in parameters]
    table = pd.DataFrame(rows, columns=["parameter", "role", "host", "mode"])
    tables = {"parameters": table.set_index("parameter")}
    if hosts := {name: host for name, role, host in parameters if role is Role.DISTANCE}:
        summaries = record["parameters"]
        moduli = pd.Series({host: summaries[name]["mean"] for name, host in hosts.items()})
        sd = np.array([summaries[name]["sd"] for name in hosts])
        covariance = draws[list(hosts)].rename(columns=hosts).corr() * np.outer(sd, sd)
        tables["joint_distances"] = build_distance_table(moduli, covariance)
    return tables
