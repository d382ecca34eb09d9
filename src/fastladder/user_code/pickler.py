"""A pickler that stores a user's functions, classes and modules by value.

cloudpickle stores anything importable by name, so a worker would import the file as it is then.
"""

import functools
import io
import pickle
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib.machinery import EXTENSION_SUFFIXES
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numba
import numpy as np
from cloudpickle.cloudpickle import _dynamic_class_reduce

from fastladder.errors import InputError
from fastladder.user_code.functions import (
    FunctionHeader,
    FunctionState,
    create_function,
    rename_code,
    set_module_attributes,
)
from fastladder.user_code.numba_objects import (
    OverloadRegistry,
    Reduction,
    get_python_function,
    is_registered_by_identity,
    reduce_numba_object,
    set_overloaded_function_state,
)
from fastladder.user_code.references import (
    OWN_PACKAGES,
    AttributePaths,
    Origin,
    find_attribute_paths,
    get_module_origin,
    get_package_name,
    iterate_code,
    make_lazy_import_error,
    read_closure,
    read_globals,
)

_BUILTIN_VALUE_TYPES = frozenset(
    {type(None), bool, int, float, complex, str, bytes, tuple, list, dict, set, frozenset}
)
_CACHED_FUNCTION_TYPE = type(functools.cache(abs))
_COMPILED_MODULE_NAME = __name__  # Numba imports a function's module to load it from the disk cache


class _PartialModule(NamedTuple):
    """The attributes of a module that one function reads. It is unpickled as a module."""

    name: str
    attributes: Mapping[str, Any]


_CONTAINER_TYPES = _BUILTIN_VALUE_TYPES | {FunctionHeader, FunctionState, _PartialModule}


def _restore_cached_function(function: FunctionType, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _is_extension_module(module_name: str) -> bool:
    path = getattr(sys.modules.get(module_name), "__file__", None) or ""
    return path.endswith(tuple(EXTENSION_SUFFIXES))


def _is_own_object(item: Any) -> bool:
    """Return whether ``item`` is a ladder, a model, a kernel or the like, which never changes."""
    if isinstance(item, type | tuple) or hasattr(type(item), "shape"):  # a result table is mutable
        return False
    module_name = (get_python_function(item) or type(item)).__module__
    is_snapshot_part = str(module_name).startswith(f"{__package__}.")
    return get_package_name(module_name) in OWN_PACKAGES and not is_snapshot_part


class SnapshotPickler(cloudpickle.Pickler):
    """A pickler whose result is ``payload``. Create it with ``from_value``.

    Parameters
    ----------
    is_compiled
        Whether Numba will compile the result. Then the constants and helpers of installed packages
        are copied too, since they become part of the machine code, and helpers check array bounds.

    Attributes
    ----------
    shared_objects
        What the payload refers to by index: code objects and this library's objects, which are
        immutable, and objects that cannot be pickled.
    imported_modules
        The modules outside the core packages from which the payload takes something by name.
    has_numba_objects
        Whether a restored copy has helpers to compile.
    uses_object_mode
        Whether a helper has a ``numba.objmode`` block, which cannot be loaded from the disk cache.
    """

    def __init__(self, is_compiled: bool, unpicklable_objects: Mapping[int, Any]) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file)
        self._is_compiled = is_compiled
        self._unpicklable_objects = unpicklable_objects
        self._overloads = OverloadRegistry()
        self._shared_indices: dict[int, int] = {}
        self._root_ids: set[int] = set()  # of functions to copy even from an installed package
        self._used_names: set[str] = set()
        self._last_item: Any = None
        self.shared_objects: list[Any] = []
        self.imported_modules: set[str] = set()
        self.has_numba_objects = False
        self.uses_object_mode = False

    @classmethod
    def from_value(cls, value: Any, is_compiled: bool) -> SnapshotPickler:
        """Return a pickler that has dumped ``value``, sharing each part that it cannot pickle."""
        unpicklable_objects: dict[int, Any] = {}
        while True:
            pickler = cls(is_compiled, unpicklable_objects)
            pickler._root_ids.update(map(id, value if isinstance(value, tuple) else [value]))
            try:
                pickler.dump(value)
            except InputError:
                raise
            except Exception as error:  # a __reduce__ may raise any exception
                item = pickler._last_item
                # A temporary object is a new one in each attempt, so the count is limited too.
                if id(item) in unpicklable_objects or len(unpicklable_objects) > 100:
                    raise InputError(
                        f"Cannot copy the values that {value!r} references: {error!r}. Make the "
                        "function reference only the arrays and numbers that it needs."
                    ) from error
                unpicklable_objects[id(item)] = item
            else:
                pickler._add_library_extensions()
                return pickler

    @property
    def payload(self) -> bytes:
        return self._file.getvalue()

    def _add_library_extensions(self) -> None:
        if self._is_compiled:
            self.imported_modules.update(
                module_name
                for name, module_name in self._overloads.iterate_library_extensions()
                if name in self._used_names
            )

    def _note_import(self, item: Any) -> None:
        """Record that the function, class or module ``item`` is taken by name."""
        name = getattr(item, "__name__", "")
        module_name = name if isinstance(item, ModuleType) else getattr(item, "__module__", None)
        if module_name is None:  # a ufunc or a built-in method may have no module
            is_foreign = isinstance(item, np.ufunc) and getattr(np, name, None) is not item
            module_name = pickle.whichmodule(item, name) if is_foreign else "builtins"  # type: ignore[attr-defined]
        self._used_names.add(name)
        if get_module_origin(module_name) is not Origin.CORE:
            self.imported_modules.add(module_name)

    def _is_shared(self, item: Any) -> bool:
        if isinstance(item, FunctionType):
            is_core = get_module_origin(item.__module__) is Origin.CORE
            return not is_core and self._overloads.has_custom_lowering(item)
        return isinstance(item, CodeType) or _is_own_object(item) or is_registered_by_identity(item)

    def persistent_id(self, item: Any) -> int | None:
        if type(item) in _CONTAINER_TYPES:
            return None
        self._last_item = item
        if id(item) not in self._unpicklable_objects and not self._is_shared(item):
            return None
        if id(item) not in self._shared_indices:
            self._shared_indices[id(item)] = len(self.shared_objects)
            self.shared_objects.append(item)
            if isinstance(item, FunctionType | type):
                self._note_import(item)
        return self._shared_indices[id(item)]

    def _is_module_copied(self, module_name: str | None) -> bool:
        origin = get_module_origin(module_name)
        return origin is Origin.USER or (origin is Origin.INSTALLED and self._is_compiled)

    def _is_function_copied(self, function: FunctionType) -> bool:
        # functools.wraps gives a wrapper the __module__ of another function.
        module_names = function.__module__, function.__globals__.get("__name__")
        origins = set(map(get_module_origin, module_names))
        if Origin.USER in origins or (
            Origin.INSTALLED in origins and id(function) in self._root_ids
        ):
            return True
        return self._is_module_copied(function.__module__) and bool(
            self._overloads.list_overloads(function, self._is_compiled)
        )

    def reducer_override(self, item: Any) -> Any:
        if reduction := reduce_numba_object(item, self._split_function, self._is_compiled):
            self.has_numba_objects = True
            return reduction
        if isinstance(item, FunctionType) and self._is_function_copied(item):
            header, state = self._split_function(item)
            overloads = self._overloads.list_overloads(item, self._is_compiled)
            self.has_numba_objects |= bool(overloads)
            self._root_ids.update(id(overload.implementation) for overload in overloads)
            full_state = state, overloads
            return create_function, (header,), full_state, None, None, set_overloaded_function_state
        if isinstance(item, _PartialModule):
            return self._reduce_module(item.name, item.attributes)
        if isinstance(item, ModuleType) and get_module_origin(item.__name__) is Origin.USER:
            return self._reduce_module(item.__name__, _read_all_attributes(item))
        if isinstance(item, type | _CACHED_FUNCTION_TYPE) and (
            get_module_origin(item.__module__) is Origin.USER
            and not _is_extension_module(item.__module__)
        ):
            return _reduce_class(item) if isinstance(item, type) else _reduce_cached_function(item)
        if isinstance(item, type | FunctionType | BuiltinFunctionType | ModuleType | np.ufunc):
            self._note_import(item)
        return super().reducer_override(item)

    @staticmethod
    def _reduce_module(name: str, attributes: Mapping[str, Any]) -> Reduction:
        return ModuleType, (name,), attributes, None, None, set_module_attributes

    def _split_function(self, function: FunctionType) -> tuple[FunctionHeader, FunctionState]:
        code = function.__code__
        names = {name for nested_code in iterate_code(code) for name in nested_code.co_names}
        self._used_names |= names
        paths = find_attribute_paths(code)

        def select_attributes(values: Mapping[str, Any]) -> dict[str, Any]:
            return {
                name: self._select_attributes(value, paths.get(name, {()}))
                for name, value in values.items()
            }

        global_names = [name for name in paths if name not in code.co_freevars]
        try:
            global_values = select_attributes(read_globals(function, global_names))
            enclosed_values = select_attributes(read_closure(function))
        except ImportError as error:
            raise make_lazy_import_error(function, error) from error
        module_name: str | None = (
            _COMPILED_MODULE_NAME if self._is_compiled else function.__module__
        )
        if "objmode" in names or any(value is numba.objmode for value in global_values.values()):
            module_name = None  # otherwise object mode reads the globals of the imported module
            self.uses_object_mode = True
        header = FunctionHeader(
            code, function.__name__, module_name, function.__defaults__, function.__kwdefaults__
        )
        return header, FunctionState(global_values, enclosed_values, dict(vars(function)))

    def _select_attributes(self, value: Any, paths: AttributePaths) -> Any:
        """Return ``value``, reduced to the attributes in ``paths`` if it is a module to copy."""
        is_copied = isinstance(value, ModuleType) and self._is_module_copied(value.__name__)
        if not is_copied or () in paths:
            return value
        attributes = {
            name: self._select_attributes(
                getattr(value, name), {path[1:] for path in paths if path[0] == name}
            )
            for name in sorted({path[0] for path in paths})
            if hasattr(value, name)
        }
        return _PartialModule(value.__name__, attributes)


class _StandalonePickler(SnapshotPickler):
    """A pickler that shares nothing, so that ``pickle.loads`` reads its payload."""

    def persistent_id(self, item: Any) -> None:
        return None

    def reducer_override(self, item: Any) -> Any:
        if self._is_shared(item):
            return cloudpickle.Pickler.reducer_override(self, item)
        return super().reducer_override(item)


def pickle_by_value(value: Any) -> bytes:
    """Return a pickle of ``value`` that holds the user's code as this process has it now.

    If that code references an object that cannot be pickled, such as a module's open file, then
    importable code is stored by name instead.
    """
    pickler = _StandalonePickler(is_compiled=False, unpicklable_objects={})
    try:
        pickler.dump(value)
    except Exception:  # a __reduce__ may raise any exception
        return cloudpickle.dumps(value)
    return pickler.payload


def _read_all_attributes(module: ModuleType) -> dict[str, Any]:
    attributes = {}
    for name in list(vars(module)):
        if not name.startswith("__") or name in ("__file__", "__getattr__", "__version__"):
            with suppress(ImportError):  # a lazy import, which the function may never use
                attributes[name] = getattr(module, name)
    return attributes


def _reduce_class(item: type) -> Reduction:
    """Omit cloudpickle's tracking id, by which a copy would resolve to the original class."""
    constructor, (*arguments, _tracking_id, extra), *rest = _dynamic_class_reduce(item)
    return constructor, (*arguments, None, extra), *rest


def _reduce_cached_function(item: Any) -> Reduction:
    return _restore_cached_function, (item.__wrapped__, item.cache_parameters())


class SnapshotUnpickler(pickle.Unpickler):
    """Load a payload. Every function's qualified name gains ``name_suffix``, if there is one."""

    def __init__(self, payload: bytes, shared_objects: tuple[Any, ...], name_suffix: str) -> None:
        super().__init__(io.BytesIO(payload))
        self._shared_objects = shared_objects
        self._name_suffix = name_suffix
        self._code_count = 0

    def persistent_load(self, index: int) -> Any:
        item = self._shared_objects[index]
        if not (self._name_suffix and isinstance(item, CodeType)):
            return item
        self._code_count += 1
        return rename_code(item, f"{self._name_suffix}_{self._code_count}")
