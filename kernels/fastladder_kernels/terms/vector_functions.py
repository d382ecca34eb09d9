"""Terms made of *vector functions*, which compute K values from n of the parameters.

A vector function is a C function ``f(p, values, jacobian, floats, integers)``. It fills
``values[:K]`` and, unless ``jacobian`` is null, ``jacobian[j * pad_size(K) + k]``, the derivative
of value k by p[j]. Both start as aligned, padded zeros; ``p`` is a private copy. It returns False
outside its domain.

The values are either the coefficients of further columns of a linear model, which makes the model
non-linear at the cost of K more columns, or log-densities themselves.

Kernels receive a set of vector functions as the address of the integers
``[count, (function, floats, integers, K, n, the n indices in theta) * count]``.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fastladder_kernels.density import (
    Density,
    DensityTerm,
    allocate_aligned_zeros,
    evaluate_log_density,
    get_c_function,
    pad_array,
)
from fastladder_kernels.maths.elementary import dot
from fastladder_kernels.runtime.compilation import compile_helper, compile_inline, compile_kernel
from fastladder_kernels.runtime.memory import (
    FLOAT_POINTER,
    INTEGER_POINTER,
    Array,
    Pointer,
    allocate_stack,
    as_float_pointer,
    as_integer_pointer,
    get_address,
    get_pointer,
)
from fastladder_kernels.runtime.simd import WIDTH, broadcast, load, pad_size, store, sum_lanes

_SIGNATURE = types.uint8(
    FLOAT_POINTER, FLOAT_POINTER, FLOAT_POINTER, FLOAT_POINTER, INTEGER_POINTER
)
_OUTPUT_COUNT, _ARITY, _INDICES = 3, 4, 5  # within a function's entry


class VectorFunction(NamedTuple):
    """A function in the convention above, its data, and its number of values."""

    function: Callable[..., bool]
    floats: Array
    integers: Array
    size: int


def compile_vector_function(function: Callable[..., bool]) -> Any:
    """Return the C function of a vector function, compiled once."""
    return get_c_function(function, _SIGNATURE)


class VectorFunctionSet:
    """Vector functions with the indices of their parameters. Each one's values are padded."""

    def __init__(
        self, functions: Sequence[VectorFunction], indices: Sequence[Sequence[int]]
    ) -> None:
        self.functions = [
            entry._replace(floats=pad_array(entry.floats))
            if entry.floats.ctypes.data % 64
            else entry
            for entry in functions
        ]
        self.indices = indices
        table = [len(functions)]
        for (function, floats, integers, size), parameter_indices in zip(
            self.functions, indices, strict=True
        ):
            address = compile_vector_function(function).address
            table += [
                address,
                floats.ctypes.data,
                integers.ctypes.data,
                size,
                len(parameter_indices),
                *parameter_indices,
            ]
        self._table = np.array(table, dtype=np.int64)
        self.handle: int = self._table.ctypes.data
        pairs = zip(functions, indices, strict=True)
        self._jacobian_shapes = [
            (len(parameter_indices), pad_size(entry.size)) for entry, parameter_indices in pairs
        ]
        self.width = sum(size for _, size in self._jacobian_shapes)
        self.jacobian_size = sum(map(math.prod, self._jacobian_shapes))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.functions, self.indices)

    def compute_values(self, points: Array) -> Array:
        """Return shape (n, width) for ``points`` of shape (n, ndim); NaN outside the domain."""
        values = allocate_aligned_zeros(len(points), self.width)
        _evaluate_points(self.handle, np.array(points, order="C"), values, np.empty(0))
        return values

    def compute_jacobians(self, point: Array) -> list[Array]:
        """Return each function's Jacobian at ``point``, shape (parameters, padded values)."""
        flat = allocate_aligned_zeros(self.jacobian_size)
        _evaluate_points(
            self.handle, np.array([point]), allocate_aligned_zeros(1, self.width), flat
        )
        parts = np.split(flat, np.cumsum([*map(math.prod, self._jacobian_shapes[:-1])], dtype=int))
        return [
            part.reshape(shape) for part, shape in zip(parts, self._jacobian_shapes, strict=True)
        ]


def make_nonlinear_mean_term(
    inner: Density, ndim: int, functions: VectorFunctionSet
) -> DensityTerm:
    """Return ``inner`` evaluated at the padded theta followed by the values of ``functions``."""
    integers = np.array([0, 0, ndim, functions.jacobian_size], dtype=np.int64)
    return DensityTerm(_evaluate_nonlinear_mean, np.zeros(1), integers, inner, functions)


def make_sum_term(functions: VectorFunctionSet) -> DensityTerm:
    """Return the sum of the values of ``functions``."""
    integers = np.array([0, 0, functions.width, functions.jacobian_size], dtype=np.int64)
    return DensityTerm(_evaluate_sum, np.zeros(1), integers, None, functions)


@intrinsic
def _call_function(_: Any, entry: Any, p: Any, values: Any, jacobian: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        argument_types = [context.get_value_type(numba_type) for numba_type in _SIGNATURE.args]
        index = ir.IntType(64)
        addresses = [builder.load(builder.gep(arguments[0], [index(k)])) for k in range(3)]
        target = builder.inttoptr(
            addresses[0], ir.FunctionType(ir.IntType(8), argument_types).as_pointer()
        )
        data = [builder.inttoptr(addresses[k], argument_types[k + 2]) for k in (1, 2)]
        return builder.call(target, [*arguments[1:], *data])

    return types.uint8(INTEGER_POINTER, FLOAT_POINTER, FLOAT_POINTER, FLOAT_POINTER), emit


@compile_inline
def _fill_constant(vector: Pointer, size: int, value: float) -> None:
    for i in range(0, size, WIDTH):
        store(vector, i, broadcast(value))


@compile_helper
def _evaluate_function(entry: Pointer, theta: Pointer, values: Pointer, jacobian: Pointer) -> bool:
    p = allocate_stack(entry[_ARITY])
    for j in range(entry[_ARITY]):
        p[j] = theta[entry[_INDICES + j]]
    _fill_constant(values, pad_size(entry[_OUTPUT_COUNT]), 0.0)
    if get_address(jacobian):
        _fill_constant(jacobian, entry[_ARITY] * pad_size(entry[_OUTPUT_COUNT]), 0.0)
    return _call_function(entry, p, values, jacobian) != 0


@compile_helper
def _evaluate_functions(handle: int, theta: Pointer, values: Pointer, jacobian: Pointer) -> bool:
    entry = get_pointer(as_integer_pointer(handle), 1)
    for _ in range(as_integer_pointer(handle)[0]):
        if not _evaluate_function(entry, theta, values, jacobian):
            return False
        size = pad_size(entry[_OUTPUT_COUNT])
        values = get_pointer(values, size)
        if get_address(jacobian):
            jacobian = get_pointer(jacobian, entry[_ARITY] * size)
        entry = get_pointer(entry, _INDICES + entry[_ARITY])
    return True


@compile_helper
def _apply_chain_rule(
    handle: int, inner_gradient: Pointer, jacobian: Pointer, gradient: Pointer
) -> None:
    """Add ``jacobian @ inner_gradient`` to ``gradient``; ``inner_gradient`` is by the values."""
    entry = get_pointer(as_integer_pointer(handle), 1)
    for _ in range(as_integer_pointer(handle)[0]):
        size = pad_size(entry[_OUTPUT_COUNT])
        for j in range(entry[_ARITY]):
            gradient[entry[_INDICES + j]] += dot(jacobian, inner_gradient, size)
            jacobian = get_pointer(jacobian, size)
        inner_gradient = get_pointer(inner_gradient, size)
        entry = get_pointer(entry, _INDICES + entry[_ARITY])


@compile_kernel
def _evaluate_points(handle: int, points: Array, values: Array, jacobian: Array) -> None:
    jacobian_pointer = get_pointer(jacobian, 0) if len(jacobian) else as_float_pointer(0)
    for k in range(len(points)):
        if not _evaluate_functions(
            handle, get_pointer(points[k], 0), get_pointer(values[k], 0), jacobian_pointer
        ):
            values[k] = math.nan


def _evaluate_nonlinear_mean(
    theta: Pointer, gradient: Pointer, _: Pointer, integers: Pointer
) -> float:
    inner, functions, ndim, jacobian_size = integers[0], integers[1], integers[2], integers[3]
    size = as_integer_pointer(inner)[0]
    first = pad_size(ndim)
    point = allocate_stack(size)
    for i in range(0, first, WIDTH):
        store(point, i, load(theta, i))
    jacobian = allocate_stack(jacobian_size) if get_address(gradient) else as_float_pointer(0)
    if not _evaluate_functions(functions, theta, get_pointer(point, first), jacobian):
        return -math.inf
    if not get_address(gradient):
        return evaluate_log_density(inner, point, as_float_pointer(0))
    inner_gradient = allocate_stack(size)
    value = evaluate_log_density(inner, point, inner_gradient)
    for i in range(0, first, WIDTH):
        store(gradient, i, load(gradient, i) + load(inner_gradient, i))
    _apply_chain_rule(functions, get_pointer(inner_gradient, first), jacobian, gradient)
    return value


def _evaluate_sum(theta: Pointer, gradient: Pointer, _: Pointer, integers: Pointer) -> float:
    functions, width, jacobian_size = integers[1], integers[2], integers[3]
    values = allocate_stack(width)
    jacobian = allocate_stack(jacobian_size) if get_address(gradient) else as_float_pointer(0)
    if not _evaluate_functions(functions, theta, values, jacobian):
        return -math.inf
    sums = broadcast(0.0)
    for i in range(0, width, WIDTH):
        sums += load(values, i)
    if get_address(gradient):
        _fill_constant(values, width, 1.0)
        _apply_chain_rule(functions, values, jacobian, gradient)
    return sum_lanes(sums)
