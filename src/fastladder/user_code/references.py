"""Find the values that a function references, and classify the modules that they come from."""

import dis
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from types import CodeType, FunctionType, LazyImportType
from typing import Any

from fastladder.errors import InputError

type AttributePaths = set[tuple[str, ...]]  # x.a.b is ("a", "b"), and x itself is ()

OWN_PACKAGES = frozenset({"fastladder", "fastladder_kernels", "fastladder_data"})
_CORE_PACKAGES = OWN_PACKAGES | {"cloudpickle", "llvmlite", "numba", "numpy"}
_STANDARD_LIBRARY_DIRECTORY = Path(sysconfig.get_path("stdlib"))
_NAME_LOADS = frozenset({"LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME"})
_STRING_EVALUATORS = frozenset({"eval", "globals", "query"})  # as in rows.query("period > @cut")


class Origin(Enum):
    """Where a module comes from, which determines whether a snapshot copies its contents."""

    CORE = auto()  # the standard library, NumPy, Numba and this project
    INSTALLED = auto()  # any other package in site-packages
    USER = auto()  # a script, a notebook, a local module or an editable installation


def get_package_name(module_name: str | None) -> str:
    """Return the top-level package of the module ``module_name``."""
    return str(module_name).partition(".")[0]


def get_module_origin(module_name: str | None) -> Origin:
    """Return the origin of an imported module. One that is not imported is the user's."""
    package_name = get_package_name(module_name)
    if package_name in _CORE_PACKAGES:
        return Origin.CORE
    if package_name == "__main__" or package_name not in sys.modules:
        return Origin.USER
    attributes = getattr(sys.modules[package_name], "__dict__", {})
    location = attributes.get("__file__") or next(iter(attributes.get("__path__", ())), None)
    if location and not {"site-packages", "dist-packages"}.isdisjoint(Path(location).parts):
        return Origin.INSTALLED
    is_standard = package_name in sys.stdlib_module_names and (
        not location or Path(location).is_relative_to(_STANDARD_LIBRARY_DIRECTORY)
    )
    return Origin.CORE if is_standard else Origin.USER


def iterate_code(code: CodeType) -> Iterator[CodeType]:
    """Yield ``code`` and the code of every function or class that is nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iterate_code(constant)


def find_attribute_paths(code: CodeType) -> dict[str, AttributePaths]:
    """Return, for each global or enclosed variable that ``code`` loads, the attributes it reads."""
    paths: dict[str, AttributePaths] = {}
    for nested_code in iterate_code(code):
        chain: list[str] = []
        for instruction in dis.get_instructions(nested_code):
            if instruction.opname == "LOAD_ATTR" and chain:
                chain.append(instruction.argval)
            elif instruction.opname != "EXTENDED_ARG":
                if chain:
                    paths.setdefault(chain[0], set()).add(tuple(chain[1:]))
                chain = [instruction.argval] if instruction.opname in _NAME_LOADS else []
    return paths


def read_globals(function: FunctionType, names: list[str]) -> dict[str, Any]:
    """Return those of ``names`` that are globals of ``function``, with lazy imports resolved.

    If the function evaluates strings, the globals that its strings name are included.
    """
    namespace = function.__globals__
    codes = list(iterate_code(function.__code__))
    if any(not _STRING_EVALUATORS.isdisjoint(code.co_names) for code in codes):
        values = [
            *(constant for code in codes for constant in code.co_consts),
            *map(namespace.get, names),
            *read_closure(function).values(),
            *(function.__defaults__ or ()),
        ]
        text = " ".join(value for value in values if isinstance(value, str))
        names = [*names, *re.findall(r"\w+", text)]
    try:
        return {name: _resolve_import(namespace[name]) for name in names if name in namespace}
    except ImportError as error:
        raise make_lazy_import_error(function, error) from error


def _resolve_import(value: Any) -> Any:
    return value.resolve() if isinstance(value, LazyImportType) else value


def make_lazy_import_error(function: FunctionType, error: ImportError) -> InputError:
    """Return the error for a lazy import that ``function`` uses and that raised ``error``."""
    return InputError(f"A lazy import that {function.__name__} uses failed: {error}")


def read_closure(function: FunctionType) -> dict[str, Any]:
    """Return the enclosed variables of ``function`` that have a value, by name."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable is not assigned yet
            values[name] = cell.cell_contents
    return values
