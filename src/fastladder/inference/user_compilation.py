"""Compile the snapshot of a user's functions once, and cache it on disk by its fingerprint."""

import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from numba import types
from numba.core.errors import NumbaError, NumbaWarning, UnsupportedBytecodeError

from fastladder.errors import InputError
from fastladder_kernels.cache import get_cache_directory
from fastladder_kernels.terms.user_functions import compile_with_bounds_check, wrap_user_function
from fastladder_kernels.terms.vector_functions import compile_vector_function
lazy from fastladder.user_code.snapshot import Snapshot


class _Compilation(NamedTuple):
    """The dispatchers of a restored snapshot, and the vector function that calls them."""

    function: Any
    gradient: Any
    wrapper: Callable[..., bool]


_compilations: dict[str, _Compilation] = {}  # by fingerprint


def _extract_error_cause(error: Exception) -> str:
    """Return Numba's reason for ``error``, without the lines about this library's wrappers."""
    text = re.sub(r"\x1b\[[\d;]*m", "", str(error))
    lines = [line.strip() for line in text.partition("During:")[0].splitlines()]
    wrappers = ("Failed in", "There are", "- Of which", "- Resolution")
    reasons = [line for line in lines if line and not line.startswith(wrappers)]
    return "\n  ".join(reasons[:12])


def _delete_cache_entries(fingerprint: str) -> None:
    if directory := get_cache_directory():
        for entry in Path(directory).glob(f"*_{fingerprint}-*.nb[ic]"):
            with suppress(OSError):  # a worker with the same snapshot deleted it
                entry.unlink()


def compile_user_function(function: Any, gradient: Any, matrix_rows: bool) -> CompiledUserFunction:
    """Take a snapshot of ``function`` and ``gradient``, which may be None, and compile it."""
    functions = tuple(getattr(item, "py_func", item) for item in (function, gradient))
    name = function.__name__
    snapshot = Snapshot.from_value(
        (*functions, matrix_rows), f"the function {name}", is_compiled=True
    )
    return CompiledUserFunction(name, snapshot, matrix_rows)


class CompiledUserFunction:
    """A function ``f(p, row)`` and its optional gradient, in the form that kernels take.

    It pickles as its snapshot, so every process compiles the same code with the same constants.
    ``function`` and ``gradient`` are Numba dispatchers that check array bounds.
    """

    def __init__(self, name: str, snapshot: Snapshot, matrix_rows: bool) -> None:
        self.name = name
        self.snapshot = snapshot
        self.has_matrix_rows = matrix_rows
        if snapshot.fingerprint not in _compilations:
            _compilations[snapshot.fingerprint] = self._compile()
        self.function, self.gradient, self.py_func = _compilations[snapshot.fingerprint]

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledUserFunction, (self.name, self.snapshot, self.has_matrix_rows)

    def _compile(self) -> _Compilation:
        fingerprint = self.snapshot.fingerprint
        function, gradient, _ = self.snapshot.restore()
        function = compile_with_bounds_check(function, fingerprint)
        if gradient:
            gradient = compile_with_bounds_check(gradient, f"{fingerprint}_gradient")
        wrapper = wrap_user_function(function, gradient, self.has_matrix_rows)
        wrapper.fingerprint = fingerprint  # type: ignore[attr-defined]
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Cannot cache", NumbaWarning)
                compile_vector_function(wrapper)
        except NumbaError, UnsupportedBytecodeError, TypeError:
            raise self._make_compile_error(function, gradient) from None
        if not self.snapshot.is_content_hashed:  # no later run has its random fingerprint
            _delete_cache_entries(fingerprint)
        return _Compilation(function, gradient, wrapper)

    def _make_compile_error(self, function: Any, gradient: Any) -> InputError:
        arguments = tuple(
            types.Array(types.float64, ndim, "C", readonly=True)
            for ndim in (1, 2 if self.has_matrix_rows else 1)
        )
        for dispatcher in filter(None, (function, gradient)):
            try:
                dispatcher.compile(arguments)
            except (NumbaError, UnsupportedBytecodeError, TypeError) as error:
                return InputError(
                    f"Numba cannot compile {dispatcher.__name__}. It takes two read-only arrays, "
                    "and may use numbers, math, most of NumPy, and functions under @numba.njit, "
                    f"but not SciPy or pandas. Numba says:\n  {_extract_error_cause(error)}"
                )
        return_type = function.overloads[arguments].signature.return_type
        if not isinstance(return_type, types.Float | types.Integer | types.Boolean):
            return InputError(
                f"{self.name} must return one number on every path, not {return_type}."
            )
        return InputError(
            f"The gradient of {self.name} must return a tuple or array of floats, one for each "
            "parameter."
        )
