"""Raw pointers, which avoid the reference counting and unboxing of arrays in frequent calls."""

from typing import Any

from numba import types
from numba.extending import intrinsic

type Array = Any  # a C-contiguous NumPy array
type Pointer = Any  # indexed like an array, with no length and no negative indices

FLOAT_POINTER = types.CPointer(types.float64)
INTEGER_POINTER = types.CPointer(types.int64)


def _make_pointer_cast(pointer: Any) -> Any:
    def cast(_: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(pointer))

        return pointer(types.int64), emit

    return intrinsic(cast)


as_float_pointer = _make_pointer_cast(FLOAT_POINTER)
as_integer_pointer = _make_pointer_cast(INTEGER_POINTER)


@intrinsic
def get_address(_: Any, pointer: Any) -> Any:
    """Return the pointer as an integer; 0 for a null pointer."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.ptrtoint(arguments[0], context.get_value_type(types.int64))

    return types.int64(pointer), emit


@intrinsic
def get_pointer(_: Any, memory: Any, offset: Any) -> Any:
    """Return a pointer to element ``offset`` of an array or pointer. It keeps no array alive."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        start = arguments[0]
        if isinstance(memory, types.Array):
            start = context.make_array(memory)(context, builder, start).data
        return builder.gep(start, [arguments[1]])

    return types.CPointer(memory.dtype)(memory, types.int64), emit


@intrinsic
def allocate_stack(_: Any, count: Any) -> Any:
    """Allocate ``count`` uninitialised, cache-aligned floats, valid until the caller returns."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        allocation = builder.alloca(context.get_value_type(types.float64), size=arguments[0])
        allocation.align = 64
        return allocation

    return FLOAT_POINTER(types.int64), emit
