"""Entry points that evaluate a density at a user's points.

Each has one signature, which accepts strided and read-only arrays, so no input recompiles it.
"""

import math

from numba import types

from fastladder_kernels.density import Density, evaluate_log_density
from fastladder_kernels.runtime.compilation import (
    INPUT_MATRIX_TYPE,
    INPUT_VECTOR_TYPE,
    OUTPUT_MATRIX_TYPE,
    OUTPUT_VECTOR_TYPE,
    compile_entry_point,
    compile_inline,
)
from fastladder_kernels.runtime.memory import (
    Array,
    Pointer,
    allocate_stack,
    as_float_pointer,
    as_integer_pointer,
    get_address,
    get_pointer,
)
from fastladder_kernels.runtime.simd import REGISTER_COUNT, WIDTH, broadcast, pad_size, store
from fastladder_kernels.terms.quadratic import (
    POINT_BATCH_SIZE,
    evaluate_quadratic_batch,
    is_quadratic,
    set_offset,
)

_HAS_BATCH_REGISTERS = REGISTER_COUNT >= 32  # a batch of points needs 16 for its sums


@compile_inline
def _copy_padded(point: Array, theta: Pointer) -> None:
    ndim = len(point)
    store(theta, pad_size(ndim) - WIDTH, broadcast(0.0))
    if point.strides[0] == point.itemsize:  # a loop that vectorises
        source = get_pointer(point, 0)
        for i in range(ndim):
            theta[i] = source[i]
    else:
        for i in range(ndim):
            theta[i] = point[i]


@compile_inline
def evaluate_point(handle: int, point: Array, gradient: Pointer) -> float:
    """Return the log-density at ``point``, and fill the padded ``gradient`` unless it is null."""
    theta = allocate_stack(pad_size(len(point)))
    _copy_padded(point, theta)
    return evaluate_log_density(handle, theta, gradient)


@compile_inline
def differentiate_point(handle: int, point: Array, out: Pointer) -> float:
    """Return the log-density at ``point``, and write the unpadded gradient to ``out``."""
    gradient = allocate_stack(pad_size(len(point)))
    result = evaluate_point(handle, point, gradient)
    for i in range(len(point)):
        out[i] = gradient[i]
    return result


@compile_entry_point(types.int64, INPUT_VECTOR_TYPE, nogil=False)
def compute_value(handle: int, point: Array) -> float:
    """Return the log-density at ``point``, shape (ndim,)."""
    return evaluate_point(handle, point, as_float_pointer(0))


@compile_entry_point(types.int64, INPUT_VECTOR_TYPE, OUTPUT_VECTOR_TYPE, nogil=False)
def compute_value_and_gradient(handle: int, point: Array, gradient: Array) -> float:
    """Return the log-density at ``point``, and fill ``gradient``; both have shape (ndim,)."""
    return differentiate_point(handle, point, get_pointer(gradient, 0))


@compile_entry_point(types.int64, INPUT_MATRIX_TYPE, OUTPUT_VECTOR_TYPE, nogil=True)
def compute_values(handle: int, points: Array, out: Array) -> None:
    """Fill ``out``, shape (n,), with the log-density at ``points``, shape (n, ndim)."""
    for k in range(len(points)):
        out[k] = evaluate_point(handle, points[k], as_float_pointer(0))


@compile_entry_point(types.int64, INPUT_MATRIX_TYPE, OUTPUT_VECTOR_TYPE, nogil=True)
def _compute_values_with_quadratic(handle: int, points: Array, out: Array) -> None:
    """Do as ``compute_values`` for a density whose last term is quadratic, batching that term."""
    table = as_integer_pointer(handle)
    last = 2 + 3 * (table[1] - 1)
    floats = as_float_pointer(table[last + 1])
    integers = as_integer_pointer(table[last + 2])
    reduced_table = as_integer_pointer(get_address(allocate_stack(last)))  # without the last term
    for i in range(last):
        reduced_table[i] = table[i]
    reduced_table[1] -= 1
    size = pad_size(integers[0])
    theta = allocate_stack(pad_size(points.shape[1]))
    offsets = allocate_stack(POINT_BATCH_SIZE * size)
    quadratic_values = allocate_stack(POINT_BATCH_SIZE)
    for first in range(0, len(points), POINT_BATCH_SIZE):
        for lane in range(POINT_BATCH_SIZE):
            k = min(first + lane, len(points) - 1)
            _copy_padded(points[k], theta)
            out[k] = evaluate_log_density(get_address(reduced_table), theta, as_float_pointer(0))
            set_offset(theta, floats, integers, get_pointer(offsets, lane * size))
        evaluate_quadratic_batch(offsets, floats, integers, quadratic_values)
        for k in range(first, min(first + POINT_BATCH_SIZE, len(points))):
            total = out[k] + quadratic_values[k - first]
            out[k] = total if math.isfinite(total) else -math.inf


def evaluate_batch(density: Density, points: Array, out: Array) -> None:
    """Fill ``out`` as ``compute_values`` does, with the fastest kernel for ``density``."""
    use_batches = _HAS_BATCH_REGISTERS and density.terms and is_quadratic(density.terms[-1])
    (_compute_values_with_quadratic if use_batches else compute_values)(density.handle, points, out)


@compile_entry_point(
    types.int64, INPUT_MATRIX_TYPE, OUTPUT_VECTOR_TYPE, OUTPUT_MATRIX_TYPE, nogil=True
)
def compute_values_and_gradients(handle: int, points: Array, out: Array, gradients: Array) -> None:
    """Fill ``out``, shape (n,), and ``gradients``, shape (n, ndim), for each of ``points``."""
    for k in range(len(points)):
        out[k] = differentiate_point(handle, points[k], get_pointer(gradients[k], 0))
