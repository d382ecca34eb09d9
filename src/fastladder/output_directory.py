"""Lock an output directory, and write files into it atomically.

The command line's help imports this module, so it must not import NumPy.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

lazy import filelock

from fastladder.errors import InputError, WriteError

LOCK_TIMEOUT_SECONDS = 2.0  # long enough for a competing call that is about to be rejected
_LOCK_FILENAME = ".fastladder.lock"
_STAGING_PREFIX = ".partial-"
_JOURNAL_FILENAME = ".journal"


@contextmanager
def _convert_os_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        write_error = WriteError(
            f"Cannot write to {directory}: {error.strerror or error}. Check the path, its "
            "permissions and its free space, or choose another output directory."
        )
        write_error.errno = error.errno
        raise write_error from None


def raise_if_exists(*paths: Path) -> None:
    for path in paths:
        if path.exists():
            raise InputError(
                f"{path} already exists. Choose another directory, or remove it first."
            )


def require_writable(directory: Path) -> None:
    """Raise ``WriteError`` unless files can be created in ``directory``, which need not exist."""
    with _convert_os_errors(directory):
        existing_ancestor = next(
            path for path in (directory, *directory.absolute().parents) if path.exists()
        )
        tempfile.TemporaryFile(dir=existing_ancestor).close()


@contextmanager
def lock_directory(directory: Path, *, wait: bool = False) -> Iterator[None]:
    """Create ``directory``, exclude other writers from it, and undo any interrupted write.

    The lock is the operating system's, so it ends with the process, even after a kill. If another
    process or thread holds it, raise ``WriteError``, or with ``wait``, block until it is free.
    """
    path = directory / _LOCK_FILENAME
    lock = filelock.FileLock(path, timeout=-1 if wait else LOCK_TIMEOUT_SECONDS)
    with _convert_os_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise WriteError(
                f"{directory} is locked by another run that is writing to it. Wait until that run "
                "ends, or choose another output directory."
            ) from None
    try:
        discard_interrupted_writes(directory)
        yield
    finally:
        # Unlink before releasing: a waiting process then detects it, and creates a new file.
        with suppress(OSError):
            path.unlink()
        lock.release()


def discard_interrupted_writes(directory: Path) -> None:
    """Remove what killed writers left in ``directory``. The caller must hold its lock."""
    with _convert_os_errors(directory):
        for staging_directory in directory.glob(f"{_STAGING_PREFIX}*/"):
            _discard_staging_directory(staging_directory)


def _get_file_identity(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _discard_staging_directory(staging_directory: Path) -> None:
    """Remove ``staging_directory`` and, if only some of its files were moved out, those files.

    A kill at any point leaves a state from which another call completes the removal.
    """
    journal_path = staging_directory / _JOURNAL_FILENAME
    identities = {}
    with suppress(FileNotFoundError, ValueError):  # no file moves before the journal is complete
        identities = json.loads(journal_path.read_bytes())
    moved_names = [name for name in identities if not (staging_directory / name).exists()]
    if len(moved_names) < len(identities):
        for name in moved_names:
            path = staging_directory.parent / Path(name).name
            if path.is_file() and _get_file_identity(path) == identities[name]:
                path.unlink()
    journal_path.unlink(missing_ok=True)
    shutil.rmtree(staging_directory, ignore_errors=True)


def _flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())  # a full disk may be reported only here


@contextmanager
def stage_files(directory: Path, *, replace: bool, last_filename: str = "") -> Iterator[Path]:
    """Do the work of ``write_atomically`` for a caller that holds the lock already."""
    with _convert_os_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        staging_directory = Path(tempfile.mkdtemp(prefix=_STAGING_PREFIX, dir=directory))
        try:
            yield staging_directory
            paths = sorted(staging_directory.iterdir(), key=lambda path: path.name == last_filename)
            for path in paths:
                _flush_to_disk(path)
            if not replace:
                raise_if_exists(*(directory / path.name for path in paths))
                journal_path = staging_directory / _JOURNAL_FILENAME
                identities = {path.name: _get_file_identity(path) for path in paths}
                journal_path.write_text(json.dumps(identities))
                _flush_to_disk(journal_path)
            for path in paths:
                path.replace(directory / path.name)
        finally:
            _discard_staging_directory(staging_directory)


@contextmanager
def write_atomically(
    directory: Path, *, replace: bool = False, last_filename: str = ""
) -> Iterator[Path]:
    """Lock ``directory``, and yield a temporary directory whose files move into it at the end.

    No file is ever partial. Without ``replace``, an existing file raises ``InputError``, and a
    write is all or nothing: after a kill, the next writer removes the files that had been moved.
    The file ``last_filename`` moves last, so its presence tells a reader that the write finished.
    """
    with (
        lock_directory(directory),
        stage_files(directory, replace=replace, last_filename=last_filename) as staging_directory,
    ):
        yield staging_directory
