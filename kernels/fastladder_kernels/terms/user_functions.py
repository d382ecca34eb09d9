"""Wrap a user's function ``f(p, row)`` as a vector function with one value per row of its data.

floats      the last p at which the function raised; each parameter's step; the rows of data
integers    whether it has raised; the counts of rows and of parameters; the shape of one row
"""

import math
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numba
import numpy as np
from numba.core.imputils import impl_ret_borrowed
from numba.extending import intrinsic

from fastladder_kernels.density import pad_array
from fastladder_kernels.runtime.compilation import compile_inline
from fastladder_kernels.runtime.memory import Array, Pointer, get_address, get_pointer
from fastladder_kernels.runtime.simd import pad_size
from fastladder_kernels.terms.vector_functions import VectorFunction

_RELATIVE_STEP = 1e-8  # keeps a step above the parameter's rounding error


def pack_user_function(function: Callable[..., bool], rows: Array, steps: Array) -> VectorFunction:
    """Return the vector function. ``steps`` are for central differences, if it has no gradient."""
    floats = pad_array(np.concatenate([np.zeros(len(steps)), steps, rows.ravel()]))
    integers = np.array([0, len(rows), len(steps), *rows.shape[1:]], dtype=np.int64)
    return VectorFunction(function, floats, integers, len(rows))


def get_failure_point(function: VectorFunction) -> Array | None:
    """Return the parameters at which the user's function raised, or None if it has not."""
    return function.floats[: function.integers[2]].copy() if function.integers[0] else None


def compile_with_bounds_check(function: Any, fingerprint: str = "") -> Any:
    """Return ``function`` for compiled callers, raising on an index out of bounds.

    It is moved to this module, since Numba imports a cached function's module, and is given a
    unique name, since the linker resolves by name.
    """
    original = getattr(function, "py_func", function)
    namespace = {**original.__globals__, "__name__": __name__}
    renamed = FunctionType(
        original.__code__, namespace, None, original.__defaults__, original.__closure__
    )
    renamed.__qualname__ = f"{original.__name__}_{fingerprint}"
    return numba.njit(renamed, boundscheck=True, error_model="numpy")


@intrinsic
def _as_read_only(_: Any, array: Any) -> Any:
    result = array.copy(readonly=True)

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return impl_ret_borrowed(context, builder, result, arguments[0])

    return result(array), emit


@compile_inline
def _get_vector_row(data: Pointer, integers: Pointer, k: int) -> Array:
    return _as_read_only(numba.carray(get_pointer(data, k * integers[3]), integers[3]))


@compile_inline
def _get_matrix_row(data: Pointer, integers: Pointer, k: int) -> Array:
    shape = integers[3], integers[4]
    return _as_read_only(numba.carray(get_pointer(data, k * shape[0] * shape[1]), shape))


def wrap_user_function(function: Any, gradient: Any, matrix_rows: bool) -> Callable[..., bool]:
    """Return a vector function of two ``compile_with_bounds_check`` functions.

    ``gradient`` may be None, for central differences.
    """
    get_row = _get_matrix_row if matrix_rows else _get_vector_row

    @compile_inline
    def differentiate_numerically(
        p: Pointer, values: Pointer, jacobian: Pointer, floats: Pointer, integers: Pointer
    ) -> None:
        count, arity = integers[1], integers[2]
        data = get_pointer(floats, 2 * arity)
        point = _as_read_only(numba.carray(p, arity))
        for j in range(arity):
            derivatives = get_pointer(jacobian, j * pad_size(count))
            centre = p[j]
            step = floats[arity + j] + _RELATIVE_STEP * abs(centre)
            p[j] = centre + step
            for k in range(count):
                derivatives[k] = function(point, get_row(data, integers, k))
            p[j] = centre - step
            for k in range(count):
                above = derivatives[k]
                below = function(point, get_row(data, integers, k))
                if not math.isfinite(above):  # one-sided at the edge of the domain
                    above = 2.0 * values[k] - below
                elif not math.isfinite(below):
                    below = 2.0 * values[k] - above
                derivatives[k] = (above - below) * (0.5 / step)
            p[j] = centre

    @compile_inline
    def call_gradient(
        p: Pointer, _: Pointer, jacobian: Pointer, floats: Pointer, integers: Pointer
    ) -> None:
        count, arity = integers[1], integers[2]
        point = _as_read_only(numba.carray(p, arity))
        for k in range(count):
            derivatives = gradient(point, get_row(get_pointer(floats, 2 * arity), integers, k))
            if len(derivatives) != arity:
                raise ValueError
            for j in range(arity):
                jacobian[j * pad_size(count) + k] = derivatives[j]

    differentiate = differentiate_numerically if gradient is None else call_gradient

    @compile_inline
    def evaluate(
        p: Pointer, values: Pointer, jacobian: Pointer, floats: Pointer, integers: Pointer
    ) -> None:
        count, arity = integers[1], integers[2]
        point = _as_read_only(numba.carray(p, arity))
        for k in range(count):
            values[k] = function(point, get_row(get_pointer(floats, 2 * arity), integers, k))
        if get_address(jacobian):
            differentiate(p, values, jacobian, floats, integers)

    def evaluate_safely(
        p: Pointer, values: Pointer, jacobian: Pointer, floats: Pointer, integers: Pointer
    ) -> bool:
        try:
            evaluate(p, values, jacobian, floats, integers)
        except Exception:  # a C function cannot raise, so it records the failure
            integers[0] = 1
            for j in range(integers[2]):
                floats[j] = p[j]
            return False
        return True

    return evaluate_safely
