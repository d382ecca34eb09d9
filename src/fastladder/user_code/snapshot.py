"""``Snapshot``: a user's code as an immutable value, which is hashed, pickled and restored."""

import hashlib
import importlib
import importlib.util
import pickle
import sys
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any, Self

import cloudpickle
import numpy as np

from fastladder.errors import InputError
from fastladder.user_code.functions import describe_constant
from fastladder.user_code.pickler import SnapshotPickler, SnapshotUnpickler
from fastladder.user_code.references import Origin, get_module_origin

_FINGERPRINT_LENGTH = 32


def _hash_module_file(module_name: str) -> str | None:
    """Return the digest of an imported module's file, or None if it has no readable file."""
    try:
        path = Path(sys.modules[module_name].__file__ or "")
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except AttributeError, KeyError, OSError:
        return None


@dataclass(frozen=True, eq=False, repr=False)
class Snapshot:
    """A value with all the code and data that it referenced when ``from_value`` was called.

    Attributes
    ----------
    name
        The name of the value in error messages.
    fingerprint
        A digest of the contents if ``is_content_hashed``, and otherwise a random identifier.
    is_content_hashed
        Whether the snapshot holds all that it references, apart from the core packages.
    module_digests
        The digests of the files from which it imports code. An unpickling process checks them.
    """

    name: str
    fingerprint: str
    is_content_hashed: bool
    is_compiled: bool
    has_numba_objects: bool
    module_digests: Mapping[str, str | None]
    payload: bytes
    shared_objects: tuple[Any, ...]

    @classmethod
    def from_value(cls, value: Any, name: str, *, is_compiled: bool = False) -> Self:
        """Take a snapshot. ``is_compiled`` says whether Numba will compile what it restores."""
        pickler = SnapshotPickler.from_value(value, is_compiled)
        payload, shared_objects = pickler.payload, tuple(pickler.shared_objects)
        is_content_hashed = not (pickler.imported_modules or pickler.uses_object_mode) and all(
            isinstance(item, CodeType) for item in shared_objects
        )
        fingerprint = uuid.uuid4().hex
        if is_content_hashed:
            digest = hashlib.sha256(payload)
            digest.update(repr((np.__version__, describe_constant(shared_objects))).encode())
            fingerprint = digest.hexdigest()[:_FINGERPRINT_LENGTH]
        module_digests = {
            module_name: _hash_module_file(module_name)
            for module_name in pickler.imported_modules - {"__main__", "__mp_main__"}
            if is_compiled or get_module_origin(module_name) is Origin.USER
        }
        return cls(
            name,
            fingerprint,
            is_content_hashed,
            is_compiled,
            pickler.has_numba_objects,
            module_digests,
            payload,
            shared_objects,
        )

    def restore(self) -> Any:
        """Return a new copy of the value."""
        # The linker resolves by name, also among functions that other processes have cached.
        name_suffix = self.fingerprint if self.is_compiled else ""
        try:
            return SnapshotUnpickler(self.payload, self.shared_objects, name_suffix).load()
        except Exception as error:  # a __setstate__ or a compilation may raise any exception
            raise InputError(
                f"Cannot restore the values that {self.name} references: {error!r}. Make it "
                "reference only the arrays, numbers and functions that it needs."
            ) from error

    def has_same_contents(self, other: Snapshot) -> bool:
        """Return whether the payloads are equal, and share the same objects or equal code."""
        if self.payload != other.payload:
            return False
        return all(
            first is second
            or (
                isinstance(first, CodeType)
                and repr(describe_constant(first)) == repr(describe_constant(second))
            )
            for first, second in zip(self.shared_objects, other.shared_objects, strict=True)
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            state = cloudpickle.dumps(vars(self))
        except Exception as error:  # a __reduce__ may raise any exception
            raise InputError(
                f"Cannot send {self.name} to another process, because it references an object "
                f"that cannot be pickled: {error}. Read the values from that object beforehand."
            ) from error
        requirements = importlib.util.MAGIC_NUMBER, self.module_digests
        return _unpickle_snapshot, (self.name, *requirements, state)


def _unpickle_snapshot(
    name: str, bytecode_version: bytes, module_digests: Mapping[str, str | None], state: bytes
) -> Snapshot:
    """Return a snapshot, after checking that this process would run the same code."""
    if bytecode_version != importlib.util.MAGIC_NUMBER:
        raise InputError(
            f"Another version of Python than {sys.version.split()[0]} pickled {name}. Use "
            "the same minor version in every process."
        )
    for module_name, digest in module_digests.items():
        try:
            importlib.import_module(module_name)
        except ImportError as error:
            raise InputError(
                f"This process cannot import the module {module_name}, which {name} needs: "
                f"{error}. Install it on the workers."
            ) from None
        if _hash_module_file(module_name) != digest:
            raise InputError(
                f"The file of the module {module_name} differs from the one that {name} used. "
                "Give every process the same version of it, and create the model again."
            )
    return Snapshot(**pickle.loads(state))


@dataclass(frozen=True, eq=False, repr=False)
class FunctionSnapshot:
    """A callable that runs the snapshot of a Python function.

    Each call runs a new copy, so that a function with state, such as a random generator, gives the
    same result in every variant and process. A copy with Numba helpers is reused instead, since
    they take long to compile.
    """

    snapshot: Snapshot
    _reusable_copies: list[Callable[..., Any]] = field(default_factory=list)

    def __call__(self, *arguments: Any) -> Any:
        if not self.snapshot.has_numba_objects:
            return self.snapshot.restore()(*arguments)
        if not self._reusable_copies:
            self._reusable_copies.append(self.snapshot.restore())
        return self._reusable_copies[0](*arguments)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FunctionSnapshot) and self.snapshot.has_same_contents(
            other.snapshot
        )

    def __hash__(self) -> int:
        return hash(self.snapshot.payload)

    def __repr__(self) -> str:
        return f"<snapshot of {self.snapshot.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return FunctionSnapshot, (self.snapshot,)


def snapshot_function(function: Callable[..., Any]) -> FunctionSnapshot:
    """Return a callable that later changes to globals, closures and files cannot affect."""
    if isinstance(function, FunctionSnapshot):
        return function
    name = getattr(function, "__name__", type(function).__name__)
    return FunctionSnapshot(Snapshot.from_value(function, f"the function {name}"))
