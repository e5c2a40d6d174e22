"""Raw memory for Numba code: a table's addresses become typed pointers."""

import os
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from paceline.engine.kernels.processor import IS_X86

_WORD = ir.IntType(64)
_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
kernel = njit(**_OPTIONS)
inline = njit(forceinline=True, **_OPTIONS)


@intrinsic
def pointer(_: Any, address: Any, element: Any) -> Any:
    """`address` as a pointer to `element`, a NumPy scalar type."""
    result = types.CPointer(element.instance_type)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, element), emit


@intrinsic
def call(_: Any, address: Any, *numbers: Any) -> Any:
    """Calls the function at `jit.address_of(...)`, and gives its int64 result, or 0 if it has none."""
    words = types.StarArgUniTuple(types.int64, len(numbers))

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        kind = context.call_conv.get_function_type(types.int64, [*words])
        function = builder.inttoptr(args[0], kind.as_pointer())
        result, exception = (cgutils.alloca_once(builder, each.pointee, zfill=True) for each in kind.args[:2])
        builder.call(function, [result, exception, *cgutils.unpack_tuple(builder, args[1])])
        return builder.load(result)

    return types.int64(types.int64, words), emit


@intrinsic
def call_c(_: Any, address: Any, first: Any, second: Any) -> Any:
    """Calls the C function `int64 function(int64, int64)` at that address."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        kind = ir.FunctionType(args[0].type, [args[0].type] * 2)
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return types.int64(*[types.int64] * 3), emit


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        to, origin = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memcpy(builder, to, origin, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@inline
def copy_item(target: int, source: int, size: int) -> None:
    if size == 4:
        copy_bytes(target, source, 4)
    elif size == 8:
        copy_bytes(target, source, 8)
    elif size == 1:
        copy_bytes(target, source, 1)
    else:
        copy_bytes(target, source, size)


@intrinsic(prefer_literal=True)
def scratch(_: Any, size: Any) -> Any:
    """The address of `size` bytes on the stack."""

    def emit(_: Any, builder: Any, __: Any, ___: Any) -> Any:
        with builder.goto_entry_block():
            block = builder.alloca(ir.IntType(8), size.literal_value)
        block.align = 64
        return builder.ptrtoint(block, _WORD)

    return types.int64(size), emit


@intrinsic
def acquire(_: Any, address: Any) -> Any:
    """Reads an int64, and with it all that the thread that wrote it had written before."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(args[0], _WORD.as_pointer()), "acquire", 8)

    return types.int64(types.int64), emit


@intrinsic
def release(_: Any, address: Any, value: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        builder.store_atomic(args[1], builder.inttoptr(args[0], _WORD.as_pointer()), "release", 8)

    return types.void(types.int64, types.int64), emit


@intrinsic
def fetch_add(_: Any, address: Any, amount: Any) -> Any:
    """Adds to an int64 atomically, and gives its old value."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(args[0], _WORD.as_pointer()), args[1], "acq_rel")

    return types.int64(types.int64, types.int64), emit


@intrinsic
def yield_core(_: Any) -> Any:
    """Lets another thread run here, if one is waiting to."""

    def emit(_: Any, builder: Any, __: Any, ___: Any) -> None:
        if os.name == "posix":
            kind = ir.FunctionType(ir.IntType(32), [])
            builder.call(cgutils.get_or_insert_function(builder.module, kind, "sched_yield"), [])

    return types.void(), emit


def _on_x86(builder: Any, name: str, *cells: Any) -> None:
    if IS_X86:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * len(cells))
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.{name}")
        builder.call(function, [builder.bitcast(cell, cgutils.voidptr_t) for cell in cells])


@intrinsic
def pause(_: Any) -> Any:
    """Tells the processor that this thread is only waiting, so that it favours another on the same core."""
    return types.void(), lambda _, builder, *__: _on_x86(builder, "sse2.pause")


@intrinsic
def get_float_mode(_: Any) -> Any:
    """x86's MXCSR. Other processors need no such thing."""

    def emit(_: Any, builder: Any, __: Any, ___: Any) -> Any:
        _on_x86(builder, "sse.stmxcsr", cell := cgutils.alloca_once_value(builder, ir.IntType(32)(0)))
        return builder.load(cell)

    return types.int32(), emit


@intrinsic
def set_float_mode(_: Any, mode: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        _on_x86(builder, "sse.ldmxcsr", cgutils.alloca_once_value(builder, args[0]))

    return types.void(types.int32), emit


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Starts loading the cache line at `address`, without waiting for it."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], cgutils.voidptr_t), word(0), word(3), word(1)])

    return types.void(types.int64), emit
