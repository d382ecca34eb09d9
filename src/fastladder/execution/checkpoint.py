"""Store a run's finished chunks in an output directory, so that the same run can resume.

docs/clusters.md specifies the directory's format.
"""

import hashlib
import io
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from fastladder.errors import InputError, format_names
from fastladder.execution.job import ChunkedJob
from fastladder.files import compute_json_sha256
from fastladder.output_directory import discard_interrupted_writes, lock_directory, stage_files
from fastladder.validation import Floats, Mask

CHECKPOINT_FORMAT = 3
_FIRST_RUN_ID_FORMAT = 3  # from which checksums cover the run's settings
_SETTINGS_FILE = "settings.json"
_DRAWS_FILE = "draws.npy"
_RESULT_FILE = "result.json"
_RUN_RECORD_FILE = "run.json"
_CHUNK_DIRECTORY = "chunks"
_ROUNDING_RTOL = 1e-9  # relative to the largest absolute value of a column
_OPTIMISER_TOLERANCE_SD = 1e-3  # in standard deviations of a column: where a refit may stop
_MAX_MISMATCH_FRACTION = 0.02  # of refits, which rounding may send to another local mode
_SAMPLED_MOCK_COUNT = 4  # per chunk of format 2, regenerated to identify its run

type KeyPath = tuple[str, ...]  # the keys that lead to an entry of nested dictionaries

_IGNORED_KEYS = frozenset({"format", "version", "chunk", "data"})
_DERIVED_KEYS = frozenset(
    {"cite", "cautions", "robust_rows", "observed", "statistic", "draws_sha256"}
)
# A later version may add entries under these keys.
_EXTENSIBLE_KEYS = frozenset({"options", "generator", "inject", "against"})


class StoredArray(NamedTuple):
    """A two-dimensional array from a file, and whether the file has a valid checksum."""

    values: Floats
    has_checksum: bool


def _compute_run_id(settings: Mapping[str, Any]) -> str:
    """Return the digest of ``settings`` that every checksum covers; "" in formats 1 and 2."""
    if settings["format"] < _FIRST_RUN_ID_FORMAT:
        return ""
    return compute_json_sha256({key: settings[key] for key in settings.keys() - {"version"}})


def _compute_checksum(run_id: str, filename: str, content: bytes) -> bytes:
    return hashlib.sha256((run_id + filename).encode() + content).digest()


def _write_array(path: Path, values: Floats, run_id: str) -> None:
    """Write ``values`` and then their checksum, which ``np.load`` ignores, as one atomic file."""
    buffer = io.BytesIO()
    np.save(buffer, np.asarray(values, dtype=float))
    content = buffer.getvalue()
    _replace_file(path, content + _compute_checksum(run_id, path.name, content))


def _replace_file(path: Path, content: bytes) -> None:
    with stage_files(path.parent, replace=True) as staging_directory:
        (staging_directory / path.name).write_bytes(content)


def _read_array(path: Path, run_id: str) -> StoredArray | None:
    """Return None if the file is missing, is not a float64 table, or has a wrong checksum."""
    if not path.is_file():
        return None
    content = path.read_bytes()
    buffer = io.BytesIO(content)
    try:
        values = np.lib.format.read_array(buffer)
    except Exception:  # a damaged header raises anything from SyntaxError to MemoryError
        return None
    end = buffer.tell()
    if values.ndim != 2 or values.dtype != float:
        return None
    if end == len(content):
        return StoredArray(values, has_checksum=False)
    is_valid = content[end:] == _compute_checksum(run_id, path.name, content[:end])
    return StoredArray(values, has_checksum=True) if is_valid else None


def _iterate_differences(
    stored: Any, current: Any, key_path: KeyPath = ()
) -> Iterator[tuple[KeyPath, bool]]:
    """Yield each entry that differs, and False if another version may just have added it."""
    if not (isinstance(stored, dict) and isinstance(current, dict)):
        if not _are_settings_equal(stored, current, key_path):
            yield key_path, True
        return
    for key in sorted({*stored, *current}):
        if key in stored and key in current:
            yield from _iterate_differences(stored[key], current[key], (*key_path, key))
        else:
            yield (*key_path, key), bool(key_path) and key_path[-1] not in _EXTENSIBLE_KEYS


def _are_settings_equal(stored: Any, current: Any, key_path: KeyPath) -> bool:
    if key_path == ("first_mock_sum",):  # stored as text with ten digits
        return math.isclose(float(stored), float(current), rel_tol=2e-9)
    if isinstance(stored, float) and isinstance(current, float):
        return math.isclose(stored, current, rel_tol=1e-13)
    return bool(stored == current)


def _is_run_defining_key(key_path: KeyPath) -> bool:
    """Exclude hashes, which change with the last bit: sums and mocks identify the data instead."""
    is_ignored = key_path[0] in _IGNORED_KEYS | _DERIVED_KEYS
    return not is_ignored and key_path != ("generator", "sha256")


def load_settings(directory: str | os.PathLike[str] | None) -> dict[str, Any] | None:
    """Return the settings of the run in ``directory``, or None if it holds no run."""
    if directory is None or not (path := Path(directory, _SETTINGS_FILE)).exists():
        return None
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not the record of a run: {error}.") from None
    for key in ("format", "mocks", "chunk"):
        value = settings.get(key) if isinstance(settings, dict) else None
        if not (isinstance(value, int) and value > 0):
            raise InputError(
                f"{path} is not the record of a run: the key '{key}' must hold a positive integer; "
                f"got {value!r}. Choose another output directory."
            )
    if settings["format"] > CHECKPOINT_FORMAT:
        raise InputError(
            f"{directory} has format {settings['format']}: upgrade fastladder to open it."
        )
    return settings


def get_chunk_path(directory: Path, start: int) -> Path:
    """Return the path of the chunk whose first mock has the index ``start``."""
    return directory / _CHUNK_DIRECTORY / f"{start:012}.npy"


def read_chunks(
    directory: Path, settings: Mapping[str, Any], *, require_checksum: bool = True
) -> dict[int, Floats]:
    """Return the complete chunks, keyed by the index of their first mock."""
    chunks = {}
    run_id = _compute_run_id(settings)
    for start in range(0, settings["mocks"], settings["chunk"]):
        stored = _read_array(get_chunk_path(directory, start), run_id)
        length = min(settings["chunk"], settings["mocks"] - start)
        if (
            stored
            and len(stored.values) == length
            and (stored.has_checksum or not require_checksum)
        ):
            chunks[start] = stored.values
    return chunks


def load_draws(directory: Path) -> Floats | None:
    """Return the stored draws that the run's mocks take their parameters from, if any."""
    if (settings := load_settings(directory)) is None:
        return None
    stored = _read_array(directory / _DRAWS_FILE, _compute_run_id(settings))
    return stored.values if stored and stored.has_checksum else None


def load_result(directory: Path, settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the record of ``save_result`` or of the command line, or None if there is none."""
    run_id = _compute_run_id(settings)
    filenames = [_RESULT_FILE] if run_id else [_RESULT_FILE, _RUN_RECORD_FILE]
    for path in (directory / filename for filename in filenames):
        if path.is_file():
            try:
                result = dict(json.loads(path.read_bytes()))
            except (ValueError, TypeError) as error:
                raise InputError(f"{path} is damaged: {error}. Repeat the run.") from None
            if run_id and result.pop("sha256", None) != compute_json_sha256([run_id, result]):
                raise InputError(
                    f"{path} is damaged, edited or from another run: its SHA-256 does not match. "
                    "Repeat the run with this output directory, which reuses its mocks."
                )
            return result
    return None


def save_result(directory: str | os.PathLike[str] | None, result: Mapping[str, Any]) -> None:
    """Write a finished test's ``result`` to its output ``directory``, if it has one."""
    if directory is None:
        return
    # The stored chunks now exclude any other run, so a competing writer is only a brief delay.
    with lock_directory(Path(directory), wait=True):
        record = json.loads(json.dumps(result))
        if (settings := load_settings(directory)) and (run_id := _compute_run_id(settings)):
            record["sha256"] = compute_json_sha256([run_id, record])
        _replace_file(Path(directory, _RESULT_FILE), json.dumps(record, indent=2).encode())


def get_matching_mask(stored: Floats, regenerated: Floats, tolerance_sd: float = 0.0) -> Mask:
    """Return which rows agree to rounding, plus ``tolerance_sd`` of each column's deviation."""
    if stored.shape != regenerated.shape:
        return np.zeros(len(stored), dtype=bool)
    finite = np.ma.masked_invalid(regenerated)
    tolerance = _ROUNDING_RTOL * np.abs(finite.filled(0.0)).max(axis=0)
    tolerance += tolerance_sd * finite.std(axis=0).filled(0.0)
    is_close = np.isclose(stored, regenerated, rtol=0, atol=tolerance, equal_nan=True)
    return np.asarray(is_close.all(axis=1))


class Checkpoint:
    """An output ``directory`` that is new or holds a run with the same ``settings``.

    ``draws`` is an input of the run that another processor would not reproduce, so it is stored.
    The caller must hold the directory's lock for as long as it uses the checkpoint.

    Attributes
    ----------
    settings
        The directory's settings. Another version or call may have chosen their ``chunk``.
    """

    def __init__(self, directory: Path, settings: Mapping[str, Any], draws: Floats | None) -> None:
        self.directory = directory
        self._draws = draws
        if draws is not None:
            settings = {**settings, "draws_sha256": hashlib.sha256(draws.tobytes()).hexdigest()}
        text = json.dumps({"format": CHECKPOINT_FORMAT, **settings}, indent=2)
        self.settings: dict[str, Any] = json.loads(text)
        self._has_other_data_hash = False
        has_started = (directory / _CHUNK_DIRECTORY).exists()
        if (stored_settings := load_settings(directory)) is not None:
            self._require_same_settings(stored_settings)
            if has_started:
                self.settings = stored_settings
        elif has_started or (directory / _RUN_RECORD_FILE).exists():
            raise InputError(
                f"{directory} holds the results of another run. Choose another output directory."
            )
        if not has_started:
            _replace_file(directory / _SETTINGS_FILE, text.encode())
        discard_interrupted_writes(directory / _CHUNK_DIRECTORY)
        self._run_id = _compute_run_id(self.settings)

    def _require_same_settings(self, stored_settings: dict[str, Any]) -> None:
        differences = dict(_iterate_differences(stored_settings, self.settings))
        self._has_other_data_hash = ("data", "sha256") in differences
        if stored_settings["format"] < _FIRST_RUN_ID_FORMAT:
            # There, robust=True left correlated supernovae Gaussian, which now takes a list of
            # kinds. "gaussian_rows" and the regenerated mocks identify the robust rows instead.
            differences = {
                path: value for path, value in differences.items() if path[-1] != "robust"
            }
        if causes := [
            ".".join(key_path)
            for key_path, is_significant in differences.items()
            if is_significant and _is_run_defining_key(key_path)
        ]:
            self._raise_mismatch(causes)

    def _raise_mismatch(self, causes: list[str]) -> NoReturn:
        if self._has_other_data_hash:
            causes = ["data.sha256", *causes]
        raise InputError(
            f"{self.directory} holds a run with other settings ({format_names(causes)}). Repeat "
            "that run's settings to resume it, or choose another output directory."
        )

    def restore_chunks(self, job: ChunkedJob) -> dict[int, Floats]:
        """Return the stored chunks by first mock, after checking that ``job`` produced them.

        Settings cannot show that a function is unchanged, so one batch is regenerated.
        """
        chunks = read_chunks(self.directory, self.settings)
        if not chunks:
            return chunks
        # A built-in test may use an optimiser, whose stopping point depends on rounding.
        is_built_in = "test" in self.settings
        tolerance_sd = _OPTIMISER_TOLERANCE_SD if is_built_in else 0.0

        def compute_mismatch_fraction(start: int, regenerated: Floats) -> float:
            stored = chunks[start][: len(regenerated)]
            return float(np.mean(~get_matching_mask(stored, regenerated, tolerance_sd)))

        def regenerate_sample(start: int) -> Floats:
            return job.function(min(len(chunks[start]), _SAMPLED_MOCK_COUNT), job.seed, start)

        first_start = min(chunks)
        fraction = compute_mismatch_fraction(first_start, next(job.iterate_batches(first_start)))
        if fraction > (_MAX_MISMATCH_FRACTION if is_built_in else 0.0):
            self._raise_mismatch(["its mocks differ"])
        if self._run_id:
            return chunks
        # A chunk of format 2 may be from a concurrent run, which its checksum does not show.
        return {
            start: values
            for start, values in chunks.items()
            if start == first_start
            or compute_mismatch_fraction(start, regenerate_sample(start)) <= 0.5
        }

    def save_draws(self) -> None:
        """Store the draws. Call this only after ``restore_chunks`` has accepted the directory."""
        if self._draws is None:
            return
        stored = load_draws(self.directory)
        if stored is None or not np.array_equal(stored, self._draws):
            _write_array(self.directory / _DRAWS_FILE, self._draws, self._run_id)

    def write_chunk(self, start: int, values: Floats) -> None:
        _write_array(get_chunk_path(self.directory, start), values, self._run_id)
