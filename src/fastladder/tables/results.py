"""Write a result directory: ``run.json``, with tables, figures and text beside it.

The command line's help imports this module, so pandas is imported lazily.
"""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fastladder.output_directory import write_atomically
lazy from fastladder.tables.reader import write_table

RECORD_FILENAME = "run.json"


def _to_json_value(value: Any) -> Any:
    """Return ``value`` with NumPy's types converted, and non-finite floats replaced by None."""
    if isinstance(value, Mapping):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return list(map(_to_json_value, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def to_json(record: Mapping[str, Any]) -> str:
    """Return ``record`` as indented, strictly valid JSON."""
    return json.dumps(_to_json_value(record), indent=2)


def write_result(
    directory: Path,
    build_record: Callable[[Path], Mapping[str, Any]],
    files: Mapping[str, Any],
    replace: bool = False,
) -> None:
    """Write ``files`` and then a record into ``directory`` atomically.

    ``files`` maps file names to DataFrames, Matplotlib figures or text. A table's index is written
    if it has a name. ``build_record`` receives the temporary directory that holds those files.
    """
    with write_atomically(
        directory, replace=replace, last_filename=RECORD_FILENAME
    ) as staging_directory:
        for name, content in files.items():
            _write_file(content, staging_directory / name)
        text = to_json(build_record(staging_directory)) + "\n"
        _write_file(text, staging_directory / RECORD_FILENAME)


def _write_file(content: Any, path: Path) -> None:
    if isinstance(content, str):
        path.write_text(content, encoding="utf-8")
    elif hasattr(content, "savefig"):
        content.savefig(path)
    else:
        write_table(content.reset_index() if content.index.name else content, path)
