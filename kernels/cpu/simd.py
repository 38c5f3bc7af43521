"""Sixteen float32 lanes as a Numba type, and the pointers they are loaded through.

The width is the same on every CPU. LLVM splits a vector over as many registers as it needs, so AVX2,
AVX-512 and NEON do the same arithmetic in the same order.

NumPy has no bfloat16 and Numba no float16, so 16-bit floats travel as integers: uint16 holds bfloat16
and int16 holds float16. uint8 holds the FP8 of a KV cache.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

# What these stand for exists only in compiled code.
Vector = Any
Pointer = Any
Value = Any

LANES = 16
MAX_STACK_FLOATS = 2048
BFLOAT16 = types.uint16
FLOAT16 = types.int16
FLOAT8 = types.uint8

I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(I32, LANES)


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(name="float32x16")


VECTOR = _VectorType()
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Value]], Callable[..., Any]]:
    """Turn `emit(builder, types, *values)` into a function that compiled code can call.

    Arguments are cast to `parameters`, where None leaves one as it is. `result` is a type, or an index
    naming the argument that it is derived from: a pointer to that argument's elements.
    """

    def decorate(emit: Callable[..., Value]) -> Callable[..., Any]:
        def typer(context: Any, *given: Any) -> Any:
            kinds = [want or have for want, have in zip(parameters, given, strict=True)]
            returned = types.CPointer(kinds[result].dtype) if isinstance(result, int) else result

            def lower(target: Any, builder: Any, signature: Any, arguments: Any) -> Value:
                packed = cgutils.unpack_tuple(builder, arguments[0])
                values = [target.cast(builder, *each) for each in zip(packed, given, kinds, strict=True)]
                for index, kind in enumerate(kinds):
                    if isinstance(kind, types.Array):
                        values[index] = target.make_array(kind)(target, builder, values[index]).data
                value = emit(builder, kinds, *values)
                return target.get_dummy_value() if value is None else value

            return returned(types.StarArgTuple(given)), lower

        typer.__name__ = emit.__name__
        compiled: Callable[..., Any] = intrinsic(typer)
        return compiled

    return decorate


def emit_call(builder: Any, name: str, result: Any, *arguments: Value) -> Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def emit_fma(builder: Any, a: Value, b: Value, c: Value) -> Value:
    return emit_call(builder, "llvm.fma.v16f32", FLOATS, a, b, c)


def emit_shuffle(builder: Any, a: Value, b: Value, lanes: list[int]) -> Value:
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(lanes))(lanes))


def emit_splat(builder: Any, scalar: Value) -> Value:
    one = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, I32(0))
    return emit_shuffle(builder, one, one, [0] * LANES)


def emit_read(builder: Any, pointer: Value, kind: Any) -> Value:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=2)


def _emit_widened_float8(builder: Any, codes: Value) -> Value:
    """An E4M3 code's bits, at their places in a float16, are 2^-8 of its value."""
    shorts = ir.VectorType(I16, LANES)
    moved = builder.shl(builder.sext(codes, shorts), shorts([7] * LANES))
    halves = builder.bitcast(
        builder.and_(moved, shorts([-0x4080] * LANES)), ir.VectorType(ir.HalfType(), LANES)
    )
    return builder.fmul(builder.fpext(halves, FLOATS), FLOATS([256.0] * LANES))


def _emit_float8(builder: Any, value: Value) -> Value:
    """The nearest E4M3 code. A sum with 2^14 has a subnormal's code in its lowest bits."""
    kind = ir.FloatType()
    size = emit_call(builder, "llvm.fabs.f32", kind, value)
    size = builder.select(builder.fcmp_ordered("<", size, kind(448)), size, kind(448))
    bits = builder.bitcast(size, I32)
    half = builder.add(builder.and_(builder.lshr(bits, I32(20)), I32(1)), I32(0x7FFFF))
    normal = builder.sub(builder.lshr(builder.add(bits, half), I32(20)), I32(120 << 3))
    subnormal = builder.bitcast(builder.fadd(size, kind(2**14)), I32)
    code = builder.select(builder.fcmp_ordered("<", size, kind(2**-6)), subnormal, normal)
    sign = builder.and_(builder.lshr(builder.bitcast(value, I32), I32(24)), I32(0x80))
    return builder.trunc(builder.or_(code, sign), I8)


def emit_load(builder: Any, dtype: Any, pointer: Value) -> Value:
    if dtype == FLOAT8:
        kind = ir.VectorType(I8, LANES)
        return _emit_widened_float8(
            builder, builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)
        )
    if dtype == BFLOAT16:
        words = builder.zext(emit_read(builder, pointer, ir.VectorType(I16, LANES)), WORDS)
        return builder.bitcast(builder.shl(words, WORDS([16] * LANES)), FLOATS)
    if dtype == FLOAT16:
        return builder.fpext(emit_read(builder, pointer, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    return emit_read(builder, pointer, FLOATS)


def emit_store(builder: Any, pointer: Value, vector: Value) -> None:
    builder.store(vector, builder.bitcast(pointer, FLOATS.as_pointer()), align=4)


def emit_prefetch(builder: Any, address: Value, level: int = 2) -> None:
    """Into the cache of that level."""
    pointer = builder.bitcast(address, cgutils.voidptr_t)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(4 - level), I32(1))


def _first_lanes(builder: Any, count: Value) -> Value:
    return builder.icmp_signed("<", WORDS(list(range(LANES))), emit_splat(builder, count))


@primitive(0, None, types.int64)
def at(builder: Any, kinds: Any, base: Value, offset: Value) -> Value:
    """A pointer `offset` elements into a contiguous array, or past another pointer.

    It does not keep the array alive, so take it only from a kernel's arguments.
    """
    return builder.gep(base, [offset])


@primitive(types.CPointer(types.float32))
def stack_floats(builder: Any, kinds: Any) -> Value:
    """Room for MAX_STACK_FLOATS, until the caller returns."""
    return cgutils.alloca_once(builder, ir.FloatType(), MAX_STACK_FLOATS)


@primitive(VECTOR, None, types.int64)
def load(builder: Any, kinds: Any, base: Value, offset: Value) -> Value:
    """Sixteen elements, widened to float32."""
    return emit_load(builder, kinds[0].dtype, builder.gep(base, [offset]))


@primitive(VECTOR, None, types.int64, types.int32, types.float32)
def load_first(builder: Any, kinds: Any, base: Value, offset: Value, count: Value, fill: Value) -> Value:
    """Up to `count` floats, then `fill`. Memory past them is not touched."""
    pointer = builder.bitcast(builder.gep(base, [offset]), FLOATS.as_pointer())
    mask = _first_lanes(builder, count)
    rest = emit_splat(builder, fill)
    return emit_call(builder, "llvm.masked.load.v16f32.p0", FLOATS, pointer, I32(4), mask, rest)


@primitive(VECTOR, None, types.int64, types.int64, types.int64)
def load_strided(builder: Any, kinds: Any, base: Value, offset: Value, stride: Value, count: Value) -> Value:
    """Up to `count` floats that lie `stride` apart. Further lanes repeat the first."""
    vector = FLOATS(ir.Undefined)
    for lane in range(LANES):
        step = builder.select(
            builder.icmp_signed("<", I64(lane), count), builder.mul(I64(lane), stride), I64(0)
        )
        vector = builder.insert_element(
            vector, builder.load(builder.gep(base, [builder.add(offset, step)])), I32(lane)
        )
    return vector


@primitive(types.void, None, types.int64, VECTOR)
def store(builder: Any, kinds: Any, base: Value, offset: Value, vector: Value) -> None:
    emit_store(builder, builder.gep(base, [offset]), vector)


@primitive(types.void, None, types.int64, types.int32, VECTOR)
def store_first(builder: Any, kinds: Any, base: Value, offset: Value, count: Value, vector: Value) -> None:
    """Write up to `count` lanes."""
    pointer = builder.gep(base, [offset])
    with builder.if_else(builder.icmp_signed(">=", count, I32(LANES)), likely=True) as (whole, part):
        with whole:  # Masked stores are slow on some CPUs even when every lane is on.
            emit_store(builder, pointer, vector)
        with part:
            target = builder.bitcast(pointer, FLOATS.as_pointer())
            mask = _first_lanes(builder, count)
            emit_call(builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), vector, target, I32(4), mask)


@primitive(types.float32, None, types.int64)
def read(builder: Any, kinds: Any, base: Value, offset: Value) -> Value:
    """One element, widened to float32."""
    value = builder.load(builder.gep(base, [offset]))
    if kinds[0].dtype == FLOAT8:
        return builder.extract_element(_emit_widened_float8(builder, emit_splat(builder, value)), I32(0))
    if kinds[0].dtype == BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(value, I32), I32(16)), ir.FloatType())
    if kinds[0].dtype == FLOAT16:
        return builder.fpext(builder.bitcast(value, ir.HalfType()), ir.FloatType())
    return value


@primitive(types.void, None, types.int64, types.float32)
def write(builder: Any, kinds: Any, base: Value, offset: Value, value: Value) -> None:
    """Store one element, rounded to nearest even."""
    if kinds[0].dtype == BFLOAT16:
        bits = builder.bitcast(value, I32)
        half = builder.add(builder.and_(builder.lshr(bits, I32(16)), I32(1)), I32(0x7FFF))
        rounded = builder.trunc(builder.lshr(builder.add(bits, half), I32(16)), I16)
        value = builder.select(builder.fcmp_unordered("uno", value, value), I16(0x7FC0), rounded)
    elif kinds[0].dtype == FLOAT16:
        value = builder.bitcast(builder.fptrunc(value, ir.HalfType()), I16)
    elif kinds[0].dtype == FLOAT8:
        value = _emit_float8(builder, value)
    builder.store(value, builder.gep(base, [offset]))


@primitive(types.void, None, types.int64)
def prefetch(builder: Any, kinds: Any, base: Value, offset: Value) -> None:
    emit_prefetch(builder, builder.gep(base, [offset]))


@primitive(types.int64, None)
def take_ticket(builder: Any, kinds: Any, counter: Value) -> Value:
    """Atomically add one to an int64, and return what it was."""
    return builder.atomic_rmw("add", counter, I64(1), "monotonic")


@primitive(VECTOR, types.float32)
def splat(builder: Any, kinds: Any, scalar: Value) -> Value:
    return emit_splat(builder, scalar)


@primitive(VECTOR, VECTOR, VECTOR, VECTOR)
def fma(builder: Any, kinds: Any, a: Value, b: Value, c: Value) -> Value:
    """a * b + c, rounded once."""
    return emit_fma(builder, a, b, c)


@primitive(VECTOR, VECTOR, VECTOR, VECTOR, VECTOR)
def where_less(builder: Any, kinds: Any, a: Value, b: Value, then: Value, otherwise: Value) -> Value:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@primitive(VECTOR, VECTOR, types.int32, types.float32)
def keep_first(builder: Any, kinds: Any, vector: Value, count: Value, fill: Value) -> Value:
    return builder.select(_first_lanes(builder, count), vector, emit_splat(builder, fill))


@primitive(VECTOR, VECTOR, VECTOR)
def even_lanes(builder: Any, kinds: Any, a: Value, b: Value) -> Value:
    return emit_shuffle(builder, a, b, list(range(0, 2 * LANES, 2)))


@primitive(VECTOR, VECTOR, VECTOR)
def odd_lanes(builder: Any, kinds: Any, a: Value, b: Value) -> Value:
    return emit_shuffle(builder, a, b, list(range(1, 2 * LANES, 2)))


@primitive(types.boolean, VECTOR, types.float32)
def any_at_least(builder: Any, kinds: Any, vector: Value, bound: Value) -> Value:
    lanes = builder.fcmp_ordered(">=", vector, emit_splat(builder, bound))
    return builder.icmp_unsigned("!=", builder.bitcast(lanes, I16), I16(0))


@primitive(VECTOR, VECTOR)
def low_bits_to_exponent(builder: Any, kinds: Any, vector: Value) -> Value:
    """2 to the power of the signed integer in each lane's lowest bits."""
    shifted = builder.shl(builder.bitcast(vector, WORDS), WORDS([23] * LANES))
    return builder.bitcast(builder.add(shifted, WORDS([127 << 23] * LANES)), FLOATS)


def _fold(builder: Any, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    for width in (8, 4, 2, 1):
        low = emit_shuffle(builder, vector, vector, list(range(width)))
        high = emit_shuffle(builder, vector, vector, list(range(width, 2 * width)))
        vector = combine(low, high)
    return builder.extract_element(vector, I32(0))


@primitive(types.float32, VECTOR)
def lane_sum(builder: Any, kinds: Any, vector: Value) -> Value:
    """The lanes added in a fixed tree."""
    return _fold(builder, vector, builder.fadd)


@primitive(types.float32, VECTOR)
def lane_max(builder: Any, kinds: Any, vector: Value) -> Value:
    return _fold(builder, vector, lambda a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a))


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    type_callable(function)(lambda context: lambda a, b: VECTOR if a == b == VECTOR else None)
    lower_builtin(function, VECTOR, VECTOR)(
        lambda target, builder, signature, arguments: getattr(builder, instruction)(*arguments)
    )


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@primitive(types.CPointer(types.uint8), None)
def as_bytes(builder: Any, kinds: Any, base: Value) -> Value:
    return builder.bitcast(base, I8.as_pointer())


@primitive(types.CPointer(types.uint16), None)
def as_shorts(builder: Any, kinds: Any, base: Value) -> Value:
    return builder.bitcast(base, I16.as_pointer())


@primitive(types.CPointer(types.uint32), None)
def as_words(builder: Any, kinds: Any, base: Value) -> Value:
    return builder.bitcast(base, I32.as_pointer())


@primitive(types.void, None, types.int64, VECTOR)
def store_bfloat16(builder: Any, kinds: Any, base: Value, offset: Value, vector: Value) -> None:
    """Sixteen elements, rounded to nearest even."""
    bits = builder.bitcast(vector, WORDS)
    is_odd = builder.and_(builder.lshr(bits, WORDS([16] * LANES)), WORDS([1] * LANES))
    raised = builder.add(bits, builder.add(is_odd, WORDS([0x7FFF] * LANES)))
    kept = builder.select(builder.fcmp_unordered("uno", vector, vector), WORDS([0x7FC00000] * LANES), raised)
    shorts = builder.trunc(builder.lshr(kept, WORDS([16] * LANES)), ir.VectorType(I16, LANES))
    builder.store(shorts, builder.bitcast(builder.gep(base, [offset]), shorts.type.as_pointer()), align=2)
