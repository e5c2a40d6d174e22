"""A float32 vector type for Numba, so that kernels don't depend on a compiler's auto-vectoriser.

LLVM maps a vector of any length to the processor's registers. Nothing here uses fast-math:
NaN and infinity behave as IEEE 754 says.
"""

import operator
import platform
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

_FEATURES = (codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
_X86 = platform.machine().lower() in ("x86_64", "amd64")
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
REGISTERS = 16 if _X86 and LANES < 16 else 32
TILE_COLUMNS = LANES * REGISTERS // 8  # six sums of this width, and one row of a factor, fill the registers

Vector = Any
_FLOAT, _INT, _BIT = ir.FloatType(), ir.IntType(32), ir.IntType(1)


class VectorType(types.Type):
    def __init__(self, lanes: int, element: ir.Type = _FLOAT) -> None:
        self.lanes = lanes
        self.llvm = ir.VectorType(element, lanes)
        super().__init__(name=f"Vector({lanes} x {element})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, vector.llvm)


def _constant(element: ir.Type, values: Any) -> Any:
    values = list(values)
    return ir.Constant(ir.VectorType(element, len(values)), values)


def _splat(builder: Any, scalar: Any, lanes: int) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, lanes), None)
    first = builder.insert_element(empty, scalar, _INT(0))
    return builder.shuffle_vector(first, empty, _constant(_INT, [0] * lanes))


def _call(builder: Any, name: str, result: ir.Type, *args: Any) -> Any:
    declared = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, declared, name), args)


def _llvm(name: str) -> Callable[..., Any]:
    return lambda builder, x, *rest: _call(builder, f"llvm.{name}.v{x.type.count}f32", x.type, x, *rest)


def _define(function: Any, emit: Callable[..., Any], arity: int, element: ir.Type = _FLOAT) -> Any:
    """Teaches Numba `function` on vectors. Numbers among its operands fill every lane."""

    class Template(AbstractTemplate):
        key = function

        def generic(self, operands: Any, _: Any) -> Any:
            lanes = [operand.lanes for operand in operands if isinstance(operand, VectorType)]
            return VectorType(lanes[0], element)(*operands) if lanes else None

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors = [
            arg
            if isinstance(kind, VectorType)
            else _splat(builder, context.cast(builder, arg, kind, types.float32), signature.return_type.lanes)
            for arg, kind in zip(args, signature.args, strict=True)
        ]
        return emit(builder, *vectors)

    infer_global(function, types.Function(Template))
    for first_vector in range(arity):
        kinds = [types.Number] * first_vector + [VectorType] + [types.Any] * (arity - first_vector - 1)
        lower_builtin(function, *kinds)(lower)
    return function


def _function(emit: Callable[..., Any], arity: int) -> Any:
    return _define(lambda *operands: None, emit, arity)


def _power_of_two(builder: Any, biased: Any) -> Any:
    """The low bits of `biased` become the exponent's."""
    lanes = biased.type.count
    bits = builder.bitcast(biased, ir.VectorType(_INT, lanes))
    return builder.bitcast(builder.shl(bits, _constant(_INT, [23] * lanes)), biased.type)


def _exponent(builder: Any, x: Any) -> Any:
    lanes = x.type.count
    biased = builder.lshr(builder.bitcast(x, ir.VectorType(_INT, lanes)), _constant(_INT, [23] * lanes))
    return builder.sitofp(builder.sub(biased, _constant(_INT, [127] * lanes)), x.type)


def _mantissa(builder: Any, x: Any) -> Any:
    lanes = x.type.count
    fraction = builder.and_(builder.bitcast(x, ir.VectorType(_INT, lanes)), _constant(_INT, [0x7FFFFF] * lanes))
    return builder.bitcast(builder.or_(fraction, _constant(_INT, [0x3F800000] * lanes)), x.type)


_define(operator.add, ir.IRBuilder.fadd, 2)
_define(operator.sub, ir.IRBuilder.fsub, 2)
_define(operator.mul, ir.IRBuilder.fmul, 2)
_define(operator.truediv, ir.IRBuilder.fdiv, 2)
_define(operator.neg, ir.IRBuilder.fneg, 1)
_define(operator.eq, lambda builder, x, y: builder.fcmp_ordered("==", x, y), 2, _BIT)
_define(operator.ne, lambda builder, x, y: builder.fcmp_unordered("!=", x, y), 2, _BIT)
_define(operator.lt, lambda builder, x, y: builder.fcmp_ordered("<", x, y), 2, _BIT)
_define(operator.le, lambda builder, x, y: builder.fcmp_ordered("<=", x, y), 2, _BIT)
_define(operator.gt, lambda builder, x, y: builder.fcmp_ordered(">", x, y), 2, _BIT)
_define(operator.ge, lambda builder, x, y: builder.fcmp_ordered(">=", x, y), 2, _BIT)
where = _function(ir.IRBuilder.select, 3)
mul_add = _function(_llvm("fmuladd"), 3)
copysign = _function(_llvm("copysign"), 2)
power = _function(_llvm("pow"), 2)
absolute = _function(_llvm("fabs"), 1)
sqrt = _function(_llvm("sqrt"), 1)
floor = _function(_llvm("floor"), 1)
sin = _function(_llvm("sin"), 1)
cos = _function(_llvm("cos"), 1)
power_of_two = _function(_power_of_two, 1)
exponent = _function(_exponent, 1)
mantissa = _function(_mantissa, 1)


@intrinsic(prefer_literal=True)
def splat(_: Any, value: Any, lanes: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return _splat(builder, args[0], lanes.literal_value)

    return VectorType(lanes.literal_value)(types.float32, lanes), emit


def _first_lanes(builder: Any, count: Any, lanes: int) -> Any:
    limit = _splat(builder, builder.trunc(count, _INT), lanes)
    return builder.icmp_signed("<", _constant(_INT, range(lanes)), limit)


@intrinsic
def load(_: Any, source: Any, index: Any, count: Any, rest: Any) -> Any:
    """A vector like `rest`, with its first `count` lanes read from `source[index:]`."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        start = builder.bitcast(builder.gep(args[0], [args[1]]), rest.llvm.as_pointer())
        result = cgutils.alloca_once(builder, rest.llvm)
        with builder.if_else(builder.icmp_signed(">=", args[2], args[2].type(rest.lanes))) as (whole, part):
            with whole:
                builder.store(builder.load(start, align=4), result)
            with part:
                mask = _first_lanes(builder, args[2], rest.lanes)
                name = f"llvm.masked.load.v{rest.lanes}f32.p0"
                builder.store(_call(builder, name, rest.llvm, start, _INT(4), mask, args[3]), result)
        return builder.load(result)

    return rest(source, types.int64, types.int64, rest), emit


def _store_masked(builder: Any, start: Any, count: Any, vector: Any) -> None:
    mask = _first_lanes(builder, count, vector.type.count)
    _call(builder, f"llvm.masked.store.v{vector.type.count}f32.p0", ir.VoidType(), vector, start, _INT(4), mask)


def _store_in_pieces(builder: Any, start: Any, count: Any, vector: Any) -> None:
    """A half, a quarter and so on, by the bits of `count`. Before AVX-512, a masked store is slow or missing."""
    first, done = builder.bitcast(start, _FLOAT.as_pointer()), count.type(0)
    while (half := vector.type.count // 2) > 0:
        low = builder.shuffle_vector(vector, vector, _constant(_INT, range(half)))
        high = builder.shuffle_vector(vector, vector, _constant(_INT, range(half, 2 * half)))
        piece = builder.and_(count, count.type(half))
        is_stored = cgutils.is_not_null(builder, piece)
        with builder.if_then(is_stored):
            builder.store(low, builder.bitcast(builder.gep(first, [done]), low.type.as_pointer()), align=4)
        vector, done = builder.select(is_stored, high, low), builder.add(done, piece)


@intrinsic
def store(_: Any, target: Any, index: Any, count: Any, vector: Any) -> Any:
    """Writes the first `count` lanes of `vector`, at least one, to `target[index:]`."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        start = builder.bitcast(builder.gep(args[0], [args[1]]), vector.llvm.as_pointer())
        with builder.if_else(builder.icmp_signed(">=", args[2], args[2].type(vector.lanes))) as (whole, part):
            with whole:
                builder.store(args[3], start, align=4)
            with part:
                (_store_masked if "+avx512f" in _FEATURES else _store_in_pieces)(builder, start, args[2], args[3])

    return types.void(target, types.int64, types.int64, vector), emit


def _across_lanes(combine: Callable[..., Any]) -> Any:
    @intrinsic
    def fold(_: Any, vector: Any) -> Any:
        def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
            x = args[0]
            while (half := x.type.count // 2) > 0:
                low = builder.shuffle_vector(x, x, _constant(_INT, range(half)))
                high = builder.shuffle_vector(x, x, _constant(_INT, range(half, 2 * half)))
                x = combine(builder, low, high)
            return builder.extract_element(x, _INT(0))

        return types.float32(vector), emit

    return fold


total = _across_lanes(ir.IRBuilder.fadd)
largest = _across_lanes(_llvm("maximum"))


@intrinsic
def transpose_square(_: Any, target: Any, target_step: Any, source: Any, source_step: Any) -> Any:
    """Transposes `LANES` rows of `LANES` floats, by swapping the off-diagonal blocks of each size in turn."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        def row(base: Any, step: Any, i: int) -> Any:
            start = builder.gep(base, [builder.mul(step, step.type(i))])
            return builder.bitcast(start, VectorType(LANES).llvm.as_pointer())

        rows = [builder.load(row(args[2], args[3], i), align=4) for i in range(LANES)]
        for size in (1 << bit for bit in range(LANES.bit_length() - 1)):
            upper = _constant(_INT, (LANES + k - size if k & size else k for k in range(LANES)))
            lower = _constant(_INT, (LANES + k if k & size else k + size for k in range(LANES)))
            rows = [
                builder.shuffle_vector(rows[i & ~size], rows[i | size], lower if i & size else upper)
                for i in range(LANES)
            ]
        for i, vector in enumerate(rows):
            builder.store(vector, row(args[0], args[1], i), align=4)

    return types.void(target, types.int64, source, types.int64), emit


@intrinsic
def pause(_: Any) -> Any:
    """Tells the processor that this thread is only waiting, so that it favours another on the same core."""

    def emit(_: Any, builder: Any, __: Any, ___: Any) -> None:
        if _X86:
            _call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), emit


FLUSH_DENORMALS = 0x8040
"""The flush-to-zero and denormals-are-zero bits of x86's MXCSR. Other processors need neither."""


@intrinsic
def get_float_mode(_: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, ___: Any) -> Any:
        cell = cgutils.alloca_once_value(builder, _INT(0))
        if _X86:
            _call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), builder.bitcast(cell, cgutils.voidptr_t))
        return builder.load(cell)

    return types.int32(), emit


@intrinsic
def set_float_mode(_: Any, mode: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        if _X86:
            cell = builder.bitcast(cgutils.alloca_once_value(builder, args[0]), cgutils.voidptr_t)
            _call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), cell)

    return types.void(types.int32), emit
