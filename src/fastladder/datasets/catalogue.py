"""Locate or download public data files, and verify their checksums."""

import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

lazy import pooch
lazy import requests
lazy import urllib3

from fastladder.errors import DataUnavailableError, InputError, WriteError, require_choice
from fastladder.files import LFS_SIGNATURE, compute_sha256, raise_if_lfs_pointer
from fastladder.output_directory import require_writable
from fastladder.provenance import Source
from fastladder_data import load_catalogue

DATA_DIRECTORY_VARIABLE = "FASTLADDER_DATA"
TIMEOUT = 30.0  # seconds without a response from the server
RETRIES = 2  # per URL
MAX_RETRY_DELAY = 60.0  # seconds; a server that asks for a longer delay is not retried
_TRANSIENT_HTTP_STATUSES = frozenset({408, 425, 429, 500, 502, 503, 504})


class PublicFile(NamedTuple):
    """A file of a public data set, with its URL and SHA-256."""

    dataset: str
    url: str
    sha256: str
    path: str = ""  # relative to the data set's directory; by default the URL's last segment
    mirrors: Sequence[str] = ()  # other URLs of the same file

    @property
    def name(self) -> str:
        return self.path or unquote(self.url.rpartition("/")[2])

    def _find_user_copy(self) -> Path | None:
        directory = os.environ.get(DATA_DIRECTORY_VARIABLE)
        path = Path(directory, self.dataset, self.name) if directory else None
        return path if path and path.is_file() else None

    def _get_cache_path(self) -> Path:
        return Path(pooch.os_cache("fastladder"), self.dataset, self.name)

    def find_local_path(self) -> Path | None:
        """Return the path of a local copy, unverified, or None if there is none."""
        return self._find_user_copy() or (
            self._get_cache_path() if self._get_cache_path().is_file() else None
        )

    def fetch(self) -> Path:
        """Return the verified path: in ``$FASTLADDER_DATA``, else cached, else downloaded."""
        path = self._find_user_copy()
        if path is None:
            cache_path = self._get_cache_path()
            return (
                cache_path
                if cache_path.is_file() and compute_sha256(cache_path) == self.sha256
                else self._download()
            )
        raise_if_lfs_pointer(path)
        if (digest := compute_sha256(path)) != self.sha256:
            raise InputError(
                f"{path} has the wrong checksum: its SHA-256 is {digest}, not {self.sha256}. It is "
                f"damaged or edited, perhaps only in its line ends. Replace it from {self.url}"
            )
        return path

    def _download_from(self, url: str) -> None:
        target = self._get_cache_path()
        cache = pooch.create(
            target.parent, base_url="", registry={target.name: self.sha256}, urls={target.name: url}
        )
        cache.fetch(target.name, downloader=_download_with_retries)
        # Pooch downloads to a temporary file, which only its owner can read.
        target.chmod(target.parent.stat().st_mode & 0o666)

    def _make_cache_error(self, reason: str | None) -> DataUnavailableError:
        return DataUnavailableError(
            f"Cannot store {self.name} in the cache directory {self._get_cache_path().parent}: "
            f"{reason}. Make that directory writable, set XDG_CACHE_HOME to another (on Linux), or "
            f"save {self.url} as ${DATA_DIRECTORY_VARIABLE}/{self.dataset}/{self.name}."
        )

    def _download(self) -> Path:
        target = self._get_cache_path()
        try:
            require_writable(target.parent)
        except WriteError as error:
            raise self._make_cache_error(os.strerror(error.errno or 0)) from None
        failures = []
        for url in (self.url, *self.mirrors):
            try:
                self._download_from(url)
            except requests.RequestException as error:
                failures.append(f"{url} ({_format_download_error(error)})")
            except OSError as error:
                raise self._make_cache_error(error.strerror or str(error)) from None
            except InputError:
                failures.append(f"{url} (it is a Git LFS pointer, not the data)")
            except ValueError:
                failures.append(f"{url} (wrong checksum)")
            else:
                return target
        prefix = "The copy in the cache is damaged. " if target.is_file() else ""
        raise DataUnavailableError(
            f"{prefix}Could not download {', nor '.join(failures)}. Fetch it by other means and "
            f"save it as {target}, or as ${DATA_DIRECTORY_VARIABLE}/{self.dataset}/{self.name}."
        )


def _download_with_retries(url: str, output_path: str, cache: pooch.Pooch) -> None:
    """Download for Pooch, whose own retries repeat permanent failures and ignore Retry-After."""
    for attempt in range(1, RETRIES + 2):
        download = pooch.HTTPDownloader(sys.stderr.isatty(), chunk_size=2**16, timeout=TIMEOUT)
        try:
            download(url, output_path, cache)
        except requests.RequestException as error:
            delay = max(attempt, _get_retry_after(error))
            if attempt > RETRIES or delay > MAX_RETRY_DELAY or not _is_transient(error):
                raise
            time.sleep(delay)
        else:
            break
    with Path(output_path).open("rb") as file:
        if file.read(len(LFS_SIGNATURE)) == LFS_SIGNATURE:
            raise InputError(f"{url} is a Git LFS pointer.")


def _is_transient(error: requests.RequestException) -> bool:
    if error.response is None:
        return not isinstance(error, requests.exceptions.SSLError)
    return error.response.status_code in _TRANSIENT_HTTP_STATUSES


def _get_retry_after(error: requests.RequestException) -> float:
    """Return the delay in seconds that the response's Retry-After header requests, else 0."""
    header = "" if error.response is None else error.response.headers.get("Retry-After", "")
    try:
        return urllib3.Retry().parse_retry_after(header)
    except urllib3.exceptions.InvalidHeader:
        return 0.0


def _format_download_error(error: requests.RequestException) -> str:
    if (response := error.response) is not None:
        delay = _get_retry_after(error)
        suffix = f", retry after {delay:.0f} s" if delay else ""
        return f"HTTP {response.status_code} {response.reason}{suffix}"
    if isinstance(error, requests.exceptions.SSLError):
        return "the TLS handshake or the certificate check failed"
    if isinstance(error, requests.exceptions.ChunkedEncodingError):
        return "the connection closed before the end of the file"
    # A timeout in the body of a response is wrapped in a ConnectionError.
    timeout_types = requests.Timeout | urllib3.exceptions.ReadTimeoutError
    if any(isinstance(cause, timeout_types) for cause in (error, *error.args)):
        return f"Timeout: no data for {TIMEOUT:g} s"
    return "no connection" if isinstance(error, requests.ConnectionError) else type(error).__name__


def get_public_files(dataset: str) -> dict[str, PublicFile]:
    """Return the files of ``dataset``, by role."""
    require_choice("data set", dataset, load_catalogue())
    files = load_catalogue()[dataset]["files"]
    return {role: PublicFile(dataset, **entry) for role, entry in files.items()}


def get_required_files(dataset: str) -> list[PublicFile]:
    """Return the files of ``dataset``, and those of other data sets that its reader needs."""
    files = get_public_files(dataset).values()
    dependencies = load_catalogue()[dataset].get("needs", {})
    return [
        *files,
        *(get_public_files(other)[role] for other, roles in dependencies.items() for role in roles),
    ]


def make_dataset_source(dataset: str, files: dict[str, PublicFile], **options: Any) -> Source:
    """Return the ``Source`` of data that were read from ``files`` with ``options``."""
    hashes = {file.name: file.sha256 for file in files.values()}
    return Source(dataset, options, hashes, tuple(load_catalogue()[dataset]["credit"]))
