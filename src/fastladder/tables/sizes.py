"""Size limits of input files. They apply to the decompressed content, before it is held."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from fastladder.errors import InputError
from fastladder.execution.resources import has_memory_for
from fastladder.files import open_decompressed
from fastladder.linalg.structure import MAX_DENSE_ROWS

MAX_TEXT_BYTES = 600_000_000
MAX_TABLE_ROWS = 5_100_000  # the largest ladder's, with some comments and empty lines
MAX_TABLE_CELLS = 100_000_000

_MAX_BINARY_BYTES = 4_000_000_000  # the largest dense matrix takes 3.2 GB
_CHUNK_BYTES = 2**22
_CELL_BYTES = 90  # the peak memory for one cell of a text table, as measured
_ROW_BYTES = 150


def require_memory(path: Path, byte_count: int) -> None:
    """Raise ``InputError`` unless ``byte_count`` bytes can be allocated to read ``path``."""
    if not has_memory_for(byte_count):
        raise InputError(
            f"Reading {path} takes at least {byte_count / 1e9:.1f} GB, which exceeds the "
            "available memory. Remove the rows and columns that are not needed, or use more memory."
        )


@contextmanager
def report_memory_error(path: Path) -> Iterator[None]:
    """Convert a ``MemoryError`` that the estimates did not predict to an ``InputError``."""
    try:
        yield
    except MemoryError:
        raise InputError(f"Reading {path} exceeds the available memory.") from None


def require_within_limit(path: Path, count: int, limit: int, unit: str) -> None:
    """Raise ``InputError`` if ``path`` holds ``count`` of ``unit``, and that exceeds ``limit``."""
    if count > limit:
        raise InputError(f"{path} exceeds the limit of {limit:,} {unit}: it has {count:,} or more.")


def validate_table_size(path: Path, row_count: int, cell_count: int, byte_count: int = 0) -> None:
    """Raise ``InputError`` for a table that is too large to hold with its cells as strings."""
    require_within_limit(path, row_count, MAX_TABLE_ROWS, "rows")
    require_within_limit(path, cell_count, MAX_TABLE_CELLS, "cells")
    require_memory(path, 3 * byte_count + _CELL_BYTES * cell_count + _ROW_BYTES * row_count)


def _iterate_chunks(path: Path) -> Iterator[bytes]:
    with open_decompressed(path) as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk


def validate_text_size(path: Path, max_entries: int = 0) -> None:
    """Raise ``InputError`` as soon as a text file exceeds a limit.

    The limits are those of a table, unless it is an array of up to ``max_entries`` numbers.
    """
    byte_count = line_count = cell_count = 0
    stored_bytes = path.stat().st_size
    for chunk in _iterate_chunks(path):
        codes = np.frombuffer(chunk, np.uint8)
        is_blank = codes <= ord(" ")
        byte_count += len(chunk)
        line_count += max(int(np.count_nonzero(codes == code)) for code in b"\r\n")
        cell_count += max(
            int(np.count_nonzero(is_blank[1:] > is_blank[:-1])),
            sum(int(np.count_nonzero(codes == code)) for code in b",;|\t\n"),
        )
        megabytes = math.ceil(max(byte_count, stored_bytes) / 1e6)
        require_within_limit(path, megabytes, MAX_TEXT_BYTES // 10**6, "MB for text")
        if max_entries:  # with an allowance for titles, labels and separators at the ends
            require_within_limit(path, cell_count, max_entries + max_entries // 10, "entries")
            require_memory(path, 3 * byte_count + 24 * cell_count)
        else:
            validate_table_size(path, line_count, cell_count, byte_count)


def validate_gzip_size(path: Path) -> None:
    """Raise ``InputError`` if ``path`` is a gzipped binary file that is too large to read."""
    with open_decompressed(path) as file:
        byte_count = 0
        while not hasattr(file, "raw") and (chunk := file.read(_CHUNK_BYTES)):
            byte_count += len(chunk)
            require_within_limit(path, byte_count, _MAX_BINARY_BYTES, "bytes")
            require_memory(path, 2 * byte_count)


def measure_archive(path: Path) -> int:
    """Return the decompressed size of a zip archive's members, which must be within the limit."""
    validate_gzip_size(path)
    with open_decompressed(path) as file, zipfile.ZipFile(file) as archive:
        # zipfile reads no more of a member than its declared size.
        byte_count = sum(member.file_size for member in archive.infolist())
    require_within_limit(path, byte_count, _MAX_BINARY_BYTES, "bytes")
    return byte_count


def get_max_entries(row_count: int) -> int:
    """Return the largest number of entries in an array for data with ``row_count`` rows."""
    return max(min(row_count, MAX_DENSE_ROWS) ** 2 + row_count, MAX_DENSE_ROWS**2 // 16)


def validate_array_size(path: Path, shape: tuple[int, ...], row_count: int) -> None:
    """Raise ``InputError`` for a shape too large to read. Other mismatches are reported later."""
    if len(shape) == 2 and min(shape) > MAX_DENSE_ROWS:
        raise InputError(
            f"{path}: a matrix of {shape[0]:,} rows exceeds the limit of {MAX_DENSE_ROWS:,}."
        )
    if math.prod(shape) > get_max_entries(row_count):
        raise InputError(f"{path} has shape {shape}, but the data have {row_count:,} rows.")
    require_memory(path, 12 * math.prod(shape))  # as stored in single precision, and as floats
