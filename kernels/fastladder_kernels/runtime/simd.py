"""A SIMD type of eight numbers, so that kernels are vectorised by construction.

``Vector`` lowers to an LLVM vector: one AVX-512 register, two of AVX2 or four of NEON. It supports
the arithmetic and bitwise operators, and a scalar operand is broadcast to all eight lanes.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, overload, register_model

from fastladder_kernels.runtime.compilation import compile_inline

WIDTH = 8
CPU_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
REGISTER_COUNT = 32 if "+avx512f" in CPU_FEATURES else 8  # each holds one ``Vector``
type Vector = Any


class VectorType(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(name=f"Vector({dtype})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        element = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element, WIDTH))


_FLOAT_VECTOR = VectorType(types.float64)
_UINT_VECTOR = VectorType(types.uint64)


def _shuffle_vector(builder: Any, vector: Any, order: list[int]) -> Any:
    mask = ir.Constant(ir.VectorType(ir.IntType(32), WIDTH), order)
    return builder.shuffle_vector(vector, vector, mask)


def _build_elementwise(instruction: Callable[..., Any], *operands: Any, result: Any = None) -> Any:
    """Return the signature and code for ``instruction(builder, *vectors)``; scalars broadcast."""
    vector_type = next((operand for operand in operands if isinstance(operand, VectorType)), result)

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        vectors = []
        for value, operand in zip(arguments, operands, strict=True):
            if not isinstance(operand, VectorType):
                scalar = context.cast(builder, value, operand, vector_type.dtype)
                empty = context.get_value_type(vector_type)(ir.Undefined)
                first = builder.insert_element(empty, scalar, ir.IntType(32)(0))
                value = _shuffle_vector(builder, first, [0] * WIDTH)
            vectors.append(value)
        return instruction(builder, *vectors)

    return (result or vector_type)(*operands), emit


def _make_llvm_call(name: str) -> Callable[..., Any]:
    def call(builder: Any, *vectors: Any) -> Any:
        signature = ir.FunctionType(vectors[0].type, [vector.type for vector in vectors])
        function = cgutils.get_or_insert_function(
            builder.module, signature, f"llvm.{name}.v{WIDTH}f64"
        )
        return builder.call(function, vectors)

    return call


def _define_operator(
    operators: tuple[Any, Any], float_instruction: str, integer_instruction: str
) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        return _build_elementwise(
            getattr(
                ir.IRBuilder, float_instruction if _FLOAT_VECTOR in (a, b) else integer_instruction
            ),
            a,
            b,
        )

    def resolve_overload(a, b):  # type: ignore[no-untyped-def]  # must match the lambda
        if isinstance(a, VectorType) or isinstance(b, VectorType):
            return lambda a, b: apply(a, b)
        return None

    for python_operator in operators:
        overload(python_operator, jit_options={"forceinline": True})(resolve_overload)


_define_operator((operator.add, operator.iadd), "fadd", "add")
_define_operator((operator.sub, operator.isub), "fsub", "sub")
_define_operator((operator.mul, operator.imul), "fmul", "mul")
_define_operator((operator.truediv, operator.itruediv), "fdiv", "")
_define_operator((operator.and_, operator.iand), "", "and_")
_define_operator((operator.or_, operator.ior), "", "or_")
_define_operator((operator.xor, operator.ixor), "", "xor")
_define_operator((operator.rshift, operator.irshift), "", "lshr")
_define_operator((operator.lshift, operator.ilshift), "", "shl")


@intrinsic
def broadcast(_: Any, scalar: Any) -> Any:
    """Return eight copies of a float, or of an integer as uint64."""
    vector_type = _FLOAT_VECTOR if isinstance(scalar, types.Float) else _UINT_VECTOR
    return _build_elementwise(lambda _, vector: vector, scalar, result=vector_type)


@intrinsic
def get_lane_indices(_: Any) -> Any:
    """Return the uint64 values 0 to 7."""
    return _UINT_VECTOR(), lambda *_: ir.Constant(
        ir.VectorType(ir.IntType(64), WIDTH), [*range(WIDTH)]
    )


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return ``a * b + c``, fused if the processor supports it."""
    return _build_elementwise(_make_llvm_call("fmuladd"), a, b, c)


@intrinsic
def sqrt(_: Any, a: Any) -> Any:
    return _build_elementwise(_make_llvm_call("sqrt"), a)


@intrinsic
def select_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """Return ``then if a < b else otherwise`` for each lane."""

    def select(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)

    return _build_elementwise(select, a, b, then, otherwise)


@intrinsic
def is_all_less(_: Any, a: Any, b: Any) -> Any:
    """Return whether ``a < b`` in every lane; false for NaN."""

    def compare(builder: Any, a: Any, b: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered("<", a, b), ir.IntType(WIDTH))
        return builder.icmp_signed("==", bits, bits.type(-1))

    return _build_elementwise(compare, a, b, result=types.boolean)


@intrinsic
def mask_unequal(_: Any, a: Any, b: Any) -> Any:
    """Return an integer whose bit k is set if ``a != b`` in lane k, or either is NaN."""

    def compare(builder: Any, a: Any, b: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_unordered("!=", a, b), ir.IntType(WIDTH))
        return builder.zext(bits, ir.IntType(64))

    return _build_elementwise(compare, a, b, result=types.int64)


@intrinsic
def count_trailing_zeros(_: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit of a non-zero integer."""

    def emit(_context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(1))

    return types.int64(types.int64), emit


@intrinsic
def cast_bits(_: Any, a: Any) -> Any:
    """Reinterpret float64 lanes as uint64, or the reverse."""
    vector_type = _UINT_VECTOR if a == _FLOAT_VECTOR else _FLOAT_VECTOR

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(vector_type))

    return vector_type(a), emit


@intrinsic
def sum_lanes(_: Any, a: Any) -> Any:
    """Return the sum of the lanes, added in a fixed order."""

    def emit(_context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        vector = arguments[0]
        add = builder.fadd if a == _FLOAT_VECTOR else builder.add
        for stride in (4, 2, 1):
            vector = add(
                vector, _shuffle_vector(builder, vector, [i ^ stride for i in range(WIDTH)])
            )
        return builder.extract_element(vector, ir.IntType(32)(0))

    return a.dtype(a), emit


def _get_vector_pointer(context: Any, builder: Any, pointer: Any, offset: Any) -> Any:
    vector = context.get_value_type(_FLOAT_VECTOR)
    return builder.bitcast(builder.gep(pointer, [offset]), vector.as_pointer())


@intrinsic
def load(_: Any, pointer: Any, offset: Any) -> Any:
    """Return ``pointer[offset : offset + 8]``."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.load(_get_vector_pointer(context, builder, *arguments), align=8)

    return _FLOAT_VECTOR(types.CPointer(pointer.dtype), types.int64), emit


@intrinsic
def store(_: Any, pointer: Any, offset: Any, value: Any) -> Any:
    """Set ``pointer[offset : offset + 8] = value``."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _get_vector_pointer(context, builder, *arguments[:2]), align=8)

    return types.void(types.CPointer(pointer.dtype), types.int64, value), emit


@compile_inline
def pad_size(count: int) -> int:
    """Return ``count`` rounded up to a multiple of ``WIDTH``."""
    return (count + WIDTH - 1) // WIDTH * WIDTH
