"""Rebuild a function from its parts, in two steps so that it can reference itself."""

from collections.abc import Mapping
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple


class FunctionHeader(NamedTuple):
    """The parts of a function that determine its signature."""

    code: CodeType
    name: str
    module_name: str | None
    defaults: tuple[Any, ...] | None
    keyword_defaults: dict[str, Any] | None


class FunctionState(NamedTuple):
    """The values that a function references, by name."""

    global_values: Mapping[str, Any]
    enclosed_values: Mapping[str, Any]
    attributes: Mapping[str, Any]


def create_function(header: FunctionHeader) -> FunctionType:
    """Return a function with a namespace of its own, which ``set_function_state`` fills."""
    cells = tuple(CellType() for _ in header.code.co_freevars)
    namespace = {"__name__": header.module_name, "__builtins__": __builtins__}
    return FunctionType(
        header.code, namespace, header.name, header.defaults, cells, header.keyword_defaults
    )


def set_function_state(function: FunctionType, state: FunctionState) -> None:
    """Give a result of ``create_function`` the values that it references."""
    function.__globals__.update(state.global_values)
    vars(function).update(state.attributes)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name in state.enclosed_values:
            cell.cell_contents = state.enclosed_values[name]


def set_module_attributes(module: ModuleType, attributes: Mapping[str, Any]) -> None:
    """Fill the copy of a module."""
    vars(module).update(attributes)


def rename_code(code: CodeType, suffix: str) -> CodeType:
    """Return ``code`` with ``suffix`` after its qualified name, and after those nested in it."""
    constants = tuple(
        rename_code(constant, suffix) if isinstance(constant, CodeType) else constant
        for constant in code.co_consts
    )
    return code.replace(co_qualname=f"{code.co_qualname}_{suffix}", co_consts=constants)


def describe_constant(constant: Any) -> Any:
    """Return a form of a code object, or of one of its constants, whose ``repr`` identifies it.

    It omits the file and the line numbers, and does not depend on the process's hash seed.
    """
    if isinstance(constant, CodeType):
        code = constant
        return (
            (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags),
            (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars),
            (code.co_code, code.co_exceptiontable, describe_constant(code.co_consts)),
        )
    if isinstance(constant, tuple):
        return tuple(map(describe_constant, constant))
    return sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant
