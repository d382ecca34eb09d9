"""The calling convention that lets one compiled sampler serve every model.

A log-density is a sum of *terms*. Each is a C function of one signature,
``term(theta, gradient, floats, integers)``, with its data packed in two flat arrays. It returns its
value and adds to ``gradient``, unless that is null. ``theta`` is finite, and both vectors are
zero-padded to a multiple of ``WIDTH``.

Kernels receive a density as a *handle*: the address of the integers
``[ndim, terms, (function, floats, integers) * terms]``. So they are compiled and cached once,
for every model, and have almost no call overhead.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fastladder_kernels.runtime.compilation import compile_c_function, compile_helper
from fastladder_kernels.runtime.memory import (
    FLOAT_POINTER,
    INTEGER_POINTER,
    Array,
    Pointer,
    as_integer_pointer,
    get_address,
)
from fastladder_kernels.runtime.simd import WIDTH, broadcast, fma, load, pad_size, store, sum_lanes

_SIGNATURE = types.float64(FLOAT_POINTER, FLOAT_POINTER, FLOAT_POINTER, INTEGER_POINTER)


class DensityTerm(NamedTuple):
    """One summand of a log-density: a function in the convention above, and its data.

    A term that wraps an ``inner`` density finds its handle in ``integers[0]``, and one made of
    ``vector_functions`` finds theirs in ``integers[1]``.
    """

    function: Callable[..., float]
    floats: Array
    integers: Array
    inner: Density | None = None
    vector_functions: Any = None


def get_c_function(function: Any, signature: Any = _SIGNATURE) -> Any:
    """Return the C function, compiled once. User code is the ``py_func`` of a picklable wrapper."""
    return _compile_cached(getattr(function, "py_func", function), signature)


@cache
def _compile_cached(function: Callable[..., Any], signature: Any) -> Any:
    return compile_c_function(function, signature, getattr(function, "fingerprint", ""))


def allocate_aligned_zeros(*shape: int) -> Array:
    """Return zeros that start on a cache line, where vector loads are fastest."""
    size = math.prod(shape)
    buffer = np.zeros(size + WIDTH)
    offset = -buffer.ctypes.data % 64 // 8
    return buffer[offset : offset + size].reshape(shape)


def pad_array(array: Array) -> Array:
    """Return an aligned copy with every axis zero-padded to a multiple of ``WIDTH``."""
    result = allocate_aligned_zeros(*map(pad_size, array.shape))
    result[tuple(map(slice, array.shape))] = array
    return result


def _bind_term(term: DensityTerm) -> DensityTerm:
    """Return ``term`` with aligned floats and with this process's handles of its callees."""
    if term.floats.ctypes.data % 64:
        term = term._replace(floats=pad_array(term.floats))
    if term.inner is None and term.vector_functions is None:
        return term
    integers = term.integers.copy()  # an unpickled array may be read-only or shared
    for slot, callee in enumerate((term.inner, term.vector_functions)):
        if callee is not None:
            integers[slot] = callee.handle
    return term._replace(integers=integers)


class Density:
    """A sum of terms. ``handle`` is valid in this process for as long as this object lives."""

    def __init__(self, ndim: int, terms: Sequence[DensityTerm]) -> None:
        self.ndim = ndim
        self.terms = [_bind_term(term) for term in terms]
        table = [ndim, len(terms)]
        for term in self.terms:
            address = get_c_function(term.function).address
            table += [address, term.floats.ctypes.data, term.integers.ctypes.data]
        self._table = np.array(table, dtype=np.int64)
        self.handle: int = self._table.ctypes.data

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.ndim, self.terms)


@intrinsic
def _call_term(_: Any, function: Any, theta: Any, gradient: Any, floats: Any, integers: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        argument_types = [context.get_value_type(numba_type) for numba_type in _SIGNATURE.args]
        target = builder.inttoptr(
            arguments[0], ir.FunctionType(ir.DoubleType(), argument_types).as_pointer()
        )
        data = [builder.inttoptr(arguments[k], argument_types[k - 1]) for k in (3, 4)]
        return builder.call(target, [*arguments[1:3], *data])

    return types.float64(types.int64, FLOAT_POINTER, FLOAT_POINTER, types.int64, types.int64), emit


@compile_helper
def evaluate_log_density(handle: int, theta: Pointer, gradient: Pointer) -> float:
    """Return the sum of the terms, or -inf with a zero gradient; never NaN."""
    table = as_integer_pointer(handle)
    size = pad_size(table[0])
    zero_if_finite = broadcast(0.0)
    for i in range(0, size, WIDTH):
        zero_if_finite = fma(load(theta, i), 0.0, zero_if_finite)
    value = sum_lanes(zero_if_finite)
    _clear_gradient(gradient, size)
    for entry in range(2, 2 + 3 * table[1], 3):
        if not math.isfinite(value):
            break
        value += _call_term(table[entry], theta, gradient, table[entry + 1], table[entry + 2])
    if math.isfinite(value):
        return value
    _clear_gradient(gradient, size)
    return -math.inf


@compile_helper
def _clear_gradient(gradient: Pointer, size: int) -> None:
    if get_address(gradient):
        for i in range(0, size, WIDTH):
            store(gradient, i, broadcast(0.0))
