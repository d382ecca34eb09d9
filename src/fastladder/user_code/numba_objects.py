"""Copy the objects of Numba's decorators as source code that is not compiled yet.

Numba freezes a helper's globals at its first compilation, and its own pickles resolve to the
original object. A copy has neither compiled code nor a disk cache.
"""

from collections.abc import Callable, Iterator, Mapping
from types import FunctionType
from typing import Any, NamedTuple

import numba
from numba.core.ccallback import CFunc
from numba.core.registry import CPUDispatcher
from numba.core.typing.templates import Signature, builtin_registry
from numba.experimental.jitclass.base import JitClassType
from numba.extending import _Intrinsic, intrinsic, overload, typeof_impl
from numba.np.ufunc.dufunc import DUFunc
from numba.np.ufunc.gufunc import GUFunc

from fastladder.user_code.functions import (
    FunctionHeader,
    FunctionState,
    create_function,
    set_function_state,
)
from fastladder.user_code.references import Origin, get_module_origin, get_package_name

type Reduction = tuple[Any, ...]  # a return value of __reduce__
type FunctionSplitter = Callable[[FunctionType], tuple[FunctionHeader, FunctionState]]


def _make_options(options: Mapping[str, Any], is_checked: bool) -> dict[str, Any]:
    """Return a copy's compile options, which report every invalid index if ``is_checked``.

    A parallel loop would lose exceptions, and sum in an order that depends on the thread count.
    """
    if not is_checked:
        return dict(options)
    retained = {name: value for name, value in options.items() if name != "parallel"}
    return dict(sorted((retained | {"boundscheck": True}).items()))


def _create_dispatcher(header: FunctionHeader, options: dict[str, Any]) -> Any:
    return numba.jit(**options)(create_function(header))


def _set_dispatcher_state(dispatcher: Any, state: tuple[FunctionState, list[Any]]) -> None:
    function_state, signatures = state
    set_function_state(dispatcher.py_func, function_state)
    for signature in signatures:
        dispatcher.compile(signature)
    if signatures:
        dispatcher.disable_compile()


def _decorate(
    decorator: Any, arguments: tuple[Any, ...], options: dict[str, Any], function: FunctionType
) -> Any:
    return decorator(*arguments, **options)(function)


def _create_ufunc(
    decorator: Any, arguments: tuple[Any, ...], options: dict[str, Any], function: FunctionType
) -> Any:
    """Return a ufunc whose exceptions reach a compiled caller. Numba's own discards them."""
    ufunc = _decorate(decorator, arguments, options, function)

    def generate(kernel: Any, *values: Any) -> Any:
        inner, outer = kernel.inner_sig, kernel.outer_sig
        kernel.context.add_linking_libs([kernel.cres.library])
        inputs = list(map(kernel.cast, values, outer.args, inner.args, strict=False))
        result = kernel.context.call_internal(kernel.builder, kernel.cres.fndesc, inner, inputs)
        return kernel.cast(result, inner.return_type, outer.return_type)

    ufunc._lower_me.kernel.generate = generate  # each ufunc has a kernel class of its own
    return ufunc


def _create_jitclass(name: str, fields: list[Any], members: dict[str, Any]) -> Any:
    implicit_members = {"__firstlineno__": 1, "__static_attributes__": ()}  # Numba removes these
    jitclass = numba.experimental.jitclass(fields)(type(name, (), implicit_members | members))
    class_type = jitclass.class_type
    for dispatcher in (
        *class_type.jit_methods.values(),
        *class_type.jit_static_methods.values(),
        *(accessor for pair in class_type.jit_props.values() for accessor in pair.values()),
    ):
        dispatcher.targetoptions["boundscheck"] = True
    return jitclass


def _reduce_jitclass(class_type: Any) -> Reduction:
    members = {name: method.py_func for name, method in class_type.jit_methods.items()}
    for name, method in class_type.jit_static_methods.items():
        members[name] = staticmethod(method.py_func)
    for name, accessors in class_type.jit_props.items():
        members[name] = property(
            *(accessors[key].py_func for key in ("get", "set") if key in accessors)
        )
    return _create_jitclass, (class_type.class_name, list(class_type.struct.items()), members)


def _list_signatures(dispatcher: Any) -> list[Any]:
    return [result.signature for result in dispatcher.overloads.values()]


def get_python_function(item: Any) -> Any:
    """Return the function under a Numba decorator, or None if ``item`` is something else."""
    if isinstance(item, CPUDispatcher):
        return item.py_func
    if isinstance(item, DUFunc | GUFunc):
        return item._dispatcher.py_func
    return item.__wrapped__ if isinstance(item, CFunc | _Intrinsic) else None


def reduce_numba_object(
    item: Any, split_function: FunctionSplitter, is_checked: bool
) -> Reduction | None:
    """Return the reduction of a decorated function or class, or None for any other ``item``."""
    if isinstance(item, JitClassType):
        return _reduce_jitclass(item.class_type)
    if (function := get_python_function(item)) is None:
        return None
    if isinstance(item, CPUDispatcher):
        header, state = split_function(function)
        options = _make_options(item.targetoptions, is_checked) | {"locals": dict(item.locals)}
        signatures = [] if item._can_compile else _list_signatures(item)
        arguments = header, options
        return _create_dispatcher, arguments, (state, signatures), None, None, _set_dispatcher_state
    if isinstance(item, DUFunc):
        signatures = _list_signatures(item._dispatcher) if item._frozen else []
        options = _make_options(item._dispatcher.targetoptions, is_checked) | {
            "identity": item.identity
        }
        return _create_ufunc, (numba.vectorize, (signatures,), options, function)
    if isinstance(item, GUFunc):
        builder = item.gufunc_builder
        layout = (builder.signature,) if item.is_dynamic else (builder._sigs, builder.signature)
        options = _make_options(builder.targetoptions, is_checked) | {
            "writable_args": builder.writable_args
        }
        return _create_ufunc, (numba.guvectorize, layout, options, function)
    if isinstance(item, CFunc):
        signature, compiler = vars(item)["_sig"], vars(item)["_compiler"]
        return _decorate, (numba.cfunc, (signature,), dict(compiler.targetoptions), function)
    options = {"prefer_literal": item._prefer_literal, **item._ctor_kwargs}
    return _decorate, (intrinsic, (), options, function)


def is_registered_by_identity(item: Any) -> bool:
    """Return whether ``item`` has state in Numba that a copy would lack, like a custom type."""
    if isinstance(item, JitClassType) or get_python_function(item):
        return False
    if not isinstance(item, type):
        is_numba_instance = get_package_name(type(item).__module__) == "numba"
        return is_numba_instance and not isinstance(item, numba.types.Type | Signature)
    return get_module_origin(item.__module__) is not Origin.CORE and (
        item in typeof_impl.registry
        or any(get_package_name(base.__module__) == "numba" for base in item.__mro__)
    )


class Overload(NamedTuple):
    """The arguments of one ``@overload`` or ``@register_jitable``."""

    implementation: FunctionType
    options: dict[str, Any]


def set_overloaded_function_state(
    function: FunctionType, state: tuple[FunctionState, list[Overload]]
) -> None:
    """Fill the copy of a function, and register the copies of its overloads."""
    function_state, overloads = state
    set_function_state(function, function_state)
    for implementation, options in overloads:
        overload(function, **options)(implementation)


class OverloadRegistry:
    """An index of the functions and methods that Numba's extension API has registered."""

    def __init__(self) -> None:
        self._templates: dict[int, list[Any]] = {}
        self._indexed_count = 0

    def _find_templates(self, function: FunctionType) -> list[Any]:
        for template in builtin_registry.functions[
            self._indexed_count :
        ]:  # a lazy import adds some
            self._templates.setdefault(id(getattr(template, "key", None)), []).append(template)
            self._indexed_count += 1
        return self._templates.get(id(function), [])

    def has_custom_lowering(self, function: FunctionType) -> bool:
        """Return whether ``function`` is registered by other means than ``@overload``."""
        templates = self._find_templates(function)
        return not all(hasattr(template, "_overload_func") for template in templates)

    def list_overloads(self, function: FunctionType, is_checked: bool) -> list[Overload]:
        """Return the overloads of ``function``, with the compile options of a copy."""
        return [
            Overload(
                template._overload_func,
                {
                    "jit_options": _make_options(template._jit_options, is_checked),
                    "strict": template._strict,
                    "inline": template._inline.value,
                    "prefer_literal": template.prefer_literal,
                    **template.metadata,
                },
            )
            for template in self._find_templates(function)
        ]

    def iterate_library_extensions(self) -> Iterator[tuple[str, str]]:
        """Yield the name and the implementing module of each overload that cannot be copied.

        Those are the overloads of a method or of a library's function, outside the core packages.
        """
        for template in (*builtin_registry.functions, *builtin_registry.attributes):
            implementation = getattr(template, "_overload_func", None)
            module_name = getattr(implementation, "__module__", None) or "numba"
            if get_module_origin(module_name) is Origin.CORE:
                continue
            if name := getattr(template, "_attr", None):
                yield name, module_name
            elif not (
                isinstance(template.key, FunctionType)
                and get_module_origin(template.key.__module__) is not Origin.CORE
            ):
                yield getattr(template.key, "__name__", ""), module_name
