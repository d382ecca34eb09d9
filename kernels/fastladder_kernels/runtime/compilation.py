"""The decorators that compile kernels, which own all the compile options."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import numba
from numba import types
from numba.core.ccallback import CFunc
from numba.extending import is_jitted, register_jitable

from fastladder_kernels.cache import KernelCache, get_cache_directory

# No fast-math: NaN and infinity keep their meaning, and sums keep their order.
_JIT_OPTIONS = {"error_model": "numpy"}

# A user's arrays may be strided, read-only or unaligned; outputs are contiguous.
INPUT_VECTOR_TYPE, INPUT_MATRIX_TYPE = (
    types.Array(types.float64, n, "A", readonly=True, aligned=False) for n in (1, 2)
)
OUTPUT_VECTOR_TYPE, OUTPUT_MATRIX_TYPE = types.float64[::1], types.float64[:, ::1]


def _attach_cache(compiled: Any, function: Callable[..., Any], fingerprint: str = "") -> Any:
    """Enable caching as ``cache=True`` does, with ``KernelCache``, if a directory is writable."""
    if get_cache_directory():
        compiled._cache = KernelCache(function, fingerprint)
    return compiled


def _create_dispatcher(function: Callable[..., Any], **options: Any) -> Any:
    dispatcher = numba.njit(function, **_JIT_OPTIONS, no_cfunc_wrapper=True, **options)
    return _attach_cache(dispatcher, function)


def compile_kernel(function: Callable[..., Any]) -> Any:
    """Decorate a serial entry point that releases the GIL and is compiled on its first call."""
    return _create_dispatcher(function, nogil=True)


def compile_entry_point(*arguments: Any, nogil: bool) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that compiles one signature at import. The function cannot allocate."""

    def compile_now(function: Callable[..., Any]) -> Any:
        # Without Numba's runtime, an array argument is unboxed with no malloc.
        dispatcher = _create_dispatcher(function, nogil=nogil, _nrt=False)
        if is_jitted(dispatcher):  # NUMBA_DISABLE_JIT must not stop an import
            dispatcher.compile(arguments)
            dispatcher.disable_compile()
        return dispatcher

    return compile_now


def compile_c_function(function: Callable[..., Any], signature: Any, fingerprint: str = "") -> Any:
    """Compile a function for calls through its ``address``, valid while the result lives.

    A function with code from outside this package, such as a closure over a user's function,
    needs a ``fingerprint``: letters and digits that change whenever that code or its constants do.
    """
    if fingerprint:
        # The linker resolves by name, and must distinguish closures from other processes.
        name = f"{function.__name__}_{fingerprint}"
        function = FunctionType(
            function.__code__, function.__globals__, closure=function.__closure__
        )
        function.__qualname__ = name
    compiled = CFunc(function, (signature.args, signature.return_type), {}, dict(_JIT_OPTIONS))
    _attach_cache(compiled, function, fingerprint).compile()
    return compiled


def compile_helper(function: Callable[..., Any]) -> Any:
    """Decorate a function that only kernels call. It is cached as part of its callers."""
    return register_jitable(**_JIT_OPTIONS, no_cfunc_wrapper=True)(function)


def compile_inline(function: Callable[..., Any]) -> Any:
    """Decorate a helper that is always inlined, so that its values stay in registers."""
    return register_jitable(**_JIT_OPTIONS, no_cfunc_wrapper=True, forceinline=True)(function)
