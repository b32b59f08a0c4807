"""Vectors of float32 for Numba, whose own vectoriser keeps no accumulator tile in registers.

LLVM splits a vector over as many registers as this CPU needs. `lanes` must be a constant.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

_INT = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        super().__init__(f"Vector({lanes})")
        self.lanes = lanes
        self.llvm = ir.VectorType(ir.FloatType(), lanes)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def _emit(result: Any, arguments: tuple[Any, ...], emit: Callable[..., Any]) -> tuple[Any, Any]:
    return result(*arguments), lambda _context, builder, _types, values: emit(builder, *values)


def _llvm(builder: Any, name: str, result: Any, *values: Any, **options: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}")
    return builder.call(function, values, **options)


@intrinsic(prefer_literal=True)
def splat(_: Any, value: Any, lanes: Any) -> Any:
    vector = Vector(lanes.literal_value)

    def emit(builder: Any, value: Any, _: Any) -> Any:
        first = builder.insert_element(vector.llvm(ir.Undefined), value, _INT(0))
        return builder.shuffle_vector(first, first, ir.VectorType(_INT, vector.lanes)(None))

    return _emit(vector, (types.float32, lanes), emit)


@intrinsic(prefer_literal=True)
def load(_: Any, pointer: Any, index: Any, lanes: Any) -> Any:
    """From float32, int8, or bfloat16 if the pointer is to 16-bit integers."""
    vector = Vector(lanes.literal_value)

    def emit(builder: Any, pointer: Any, index: Any, _: Any) -> Any:
        stored = ir.VectorType(pointer.type.pointee, vector.lanes)
        address = builder.bitcast(builder.gep(pointer, [index]), stored.as_pointer())
        values = builder.load(address, align=1)
        if stored.element == ir.IntType(16):
            int32s = ir.VectorType(_INT, vector.lanes)
            return builder.bitcast(
                builder.shl(builder.zext(values, int32s), int32s(16)), vector.llvm
            )
        return values if stored == vector.llvm else builder.sitofp(values, vector.llvm)

    return _emit(vector, (pointer, types.int64, lanes), emit)


@intrinsic
def store(_: Any, pointer: Any, index: Any, vector: Any) -> Any:
    def emit(builder: Any, pointer: Any, index: Any, value: Any) -> None:
        address = builder.bitcast(builder.gep(pointer, [index]), value.type.as_pointer())
        builder.store(value, address, align=1)

    return _emit(types.none, (pointer, types.int64, vector), emit)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c"""
    name = f"fmuladd.v{a.lanes}f32"
    return _emit(a, (a, b, c), lambda builder, *values: _llvm(builder, name, a.llvm, *values))


@intrinsic
def reduce_sum(_: Any, vector: Any) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        name, zero = f"vector.reduce.fadd.v{vector.lanes}f32", ir.FloatType()(-0.0)
        return _llvm(builder, name, zero.type, zero, value, fastmath=("reassoc",))

    return _emit(types.float32, (vector,), emit)


@intrinsic
def prefetch(_: Any, pointer: Any, index: Any) -> Any:
    """Prefetch into the L2 cache. Any address is allowed."""

    def emit(builder: Any, pointer: Any, index: Any) -> None:
        address = builder.bitcast(builder.gep(pointer, [index]), cgutils.voidptr_t)
        _llvm(builder, "prefetch.p0", ir.VoidType(), address, _INT(0), _INT(2), _INT(1))

    return _emit(types.none, (pointer, types.int64), emit)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    return _emit(a, (a, b), _maximum)


def _maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), b, a)


@intrinsic
def reduce_max(_: Any, vector: Any) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        name = f"vector.reduce.fmax.v{vector.lanes}f32"
        return _llvm(builder, name, ir.FloatType(), value, fastmath=("nnan",))

    return _emit(types.float32, (vector,), emit)


@intrinsic
def exp(_: Any, x: Any) -> Any:
    """Of a float32 or a vector, with relative error 2e-7. Zero below -60, clamped above 60."""
    is_vector = isinstance(x, Vector)
    suffix = f"v{x.lanes}f32" if is_vector else "f32"

    def emit(builder: Any, x: Any) -> Any:
        real, integer = x.type, ir.VectorType(_INT, x.type.count) if is_vector else _INT
        too_small = builder.fcmp_ordered("<", x, real(-60.0))
        x = _maximum(builder, x, real(-60.0))
        x = builder.select(builder.fcmp_ordered(">", x, real(60.0)), real(60.0), x)
        # exp(x) = 2**power * exp(r), with r = x - power * log(2), and a Taylor series for exp(r).
        power = _llvm(builder, f"rint.{suffix}", real, builder.fmul(x, real(1.44269504)))
        for part_of_log_2 in (0.693359375, -2.12194440e-4):
            x = _llvm(builder, f"fmuladd.{suffix}", real, power, real(-part_of_log_2), x)
        series = real(1 / 5040)
        for factorial in (720, 120, 24, 6, 2, 1, 1):
            series = _llvm(builder, f"fmuladd.{suffix}", real, series, x, real(1 / factorial))
        exponent = builder.shl(
            builder.add(builder.fptosi(power, integer), integer(127)), integer(23)
        )
        result = builder.fmul(series, builder.bitcast(exponent, real))
        return builder.select(too_small, real(0.0), result)

    kind = x if is_vector else types.float32
    return _emit(kind, (kind,), emit)


@intrinsic
def pointer_to(_: Any, array: Any) -> Any:
    """A pointer is indexed with no check for negative indices. The array must outlive it."""

    def emit(context: Any, builder: Any, _types: Any, values: Any) -> Any:
        return context.make_array(array)(context, builder, values[0]).data

    return types.CPointer(array.dtype)(array), emit
