"""Numba's disk cache, keyed on the source of all the kernels.

Numba validates an entry against the function's own file only. But a kernel contains code and
constants from other files, and pip leaves the cache behind on an upgrade. So every entry's name
starts with a digest of the whole package, and saving an entry deletes those of other versions.

All entries are in the directory that Numba selects for this file. The file is at the top of the
package because version 0.1.0 kept its entries in that directory, so they are deleted too.
"""

import hashlib
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile


def hash_files(files: Iterable[str | Path]) -> str:
    """Return a 12-digit hexadecimal digest of the contents of ``files``."""
    hashes = (hashlib.sha256(Path(file).read_bytes()).digest() for file in files)
    return hashlib.sha256(b"".join(hashes)).hexdigest()[:12]


def _hash_package_source() -> str:
    return hash_files(sorted(Path(__file__).parent.rglob("[!.]*.py")))


SOURCE_VERSION = _hash_package_source()


def get_cache_directory() -> str | None:
    """Return the directory of compiled kernels, or None if no candidate is writable."""
    try:
        return FunctionCache(get_cache_directory).cache_path
    except RuntimeError as error:
        if "no locator available" not in str(error):
            raise
        return None


class KernelCache(FunctionCache):
    """The cache entries of one function from any module. Requires ``get_cache_directory()``.

    A ``fingerprint`` replaces Numba's hash of the closure's contents, which differs between
    processes if they include a function.
    """

    def __init__(self, function: Callable[..., Any], fingerprint: str = "") -> None:
        super().__init__(get_cache_directory)
        self._py_func = function
        self._fingerprint = fingerprint
        code = function.__code__
        name = f"{Path(code.co_filename).stem}.{function.__qualname__}-{code.co_firstlineno}"
        abiflags = getattr(sys, "abiflags", "")
        stem = self._impl.get_filename_base(f"{SOURCE_VERSION}.{name}", abiflags)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = IndexDataCacheFile(self.cache_path, stem, stamp)

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        if self._fingerprint:
            return signature, codegen.magic_tuple(), self._fingerprint
        return super()._index_key(signature, codegen)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if _hash_package_source() != SOURCE_VERSION:
            return  # upgraded under a running process, which may have imported some of each version
        for entry in Path(self.cache_path).glob("*.nb[ic]"):
            if not entry.name.startswith(SOURCE_VERSION):
                with suppress(OSError):  # another process deleted it, or another user owns it
                    entry.unlink()
        super().save_overload(signature, compiled)
