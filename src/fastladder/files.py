"""Read, identify and hash files.

The command line's help imports this module, so it must not import NumPy.
"""

import gzip
import hashlib
import io
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fastladder.errors import InputError

LFS_SIGNATURE = b"version https://git-lfs"
_MAX_SETTINGS_BYTES = 50_000_000  # of text that is not a table or a matrix


def compute_sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the file ``path``."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_json_sha256(value: Any) -> str:
    """Return the hexadecimal SHA-256 of the JSON ``value``, with sorted keys and no whitespace."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def hash_files(*candidates: Any) -> dict[str, str]:
    """Return the SHA-256, by file name, of those ``candidates`` that are paths."""
    paths = [
        Path(candidate) for candidate in candidates if isinstance(candidate, str | os.PathLike)
    ]
    return {path.name: compute_sha256(path) for path in paths}


@contextmanager
def open_decompressed(path: Path) -> Iterator[io.BufferedIOBase]:
    """Open ``path`` for binary reading, and decompress it if it is gzipped."""
    with path.open("rb") as file:
        try:
            yield gzip.GzipFile(fileobj=file) if file.peek().startswith(b"\x1f\x8b") else file
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{path} is corrupt or truncated ({error}).") from None


def has_signature(path: Path, signature: bytes) -> bool:
    """Return whether the decompressed content of ``path`` starts with ``signature``."""
    with open_decompressed(path) as file:
        return file.read(len(signature)) == signature


def is_fits(path: Path) -> bool:
    return has_signature(path, b"SIMPLE  =")


def is_zip(path: Path) -> bool:
    """Return whether ``path`` is a zip archive, as ``.xlsx`` and ``.npz`` files are."""
    return has_signature(path, b"PK\x03\x04")


def raise_if_lfs_pointer(path: Path) -> None:
    """Raise ``InputError`` if ``path`` is the stub that Git LFS leaves for a large file."""
    if has_signature(path, LFS_SIGNATURE):
        raise InputError(
            f"{path} is a Git LFS pointer, not the data. Run 'git lfs pull' in its repository, "
            "or download the file itself."
        )


def read_text(path: Path, max_bytes: int = _MAX_SETTINGS_BYTES) -> str:
    """Return the UTF-8 text of ``path``, which may be gzipped, with universal newlines."""
    raise_if_lfs_pointer(path)
    size_error = InputError(f"{path} exceeds the limit of {max_bytes / 1e6:.0f} MB for text.")
    if path.stat().st_size > max_bytes:
        raise size_error
    with open_decompressed(path) as file:
        content = bytearray()
        while chunk := file.read(2**24):
            content += chunk
            if len(content) > max_bytes:
                raise size_error
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text ({error}). If it is text, save it as UTF-8. The supported "
            "binary formats are FITS, gzip, .xlsx, .npy and .npz, depending on the kind of data."
        ) from None
