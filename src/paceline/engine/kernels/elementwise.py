"""Element-wise functions over planes, rows and columns, with broadcasting along any of them."""

from typing import Any

import numpy as np

from paceline.engine.codes import Dtype, Op
from paceline.engine.kernels import maths, simd
from paceline.engine.kernels.memory import Row, arguments, floats, inline, kernel, pointer
from paceline.engine.kernels.simd import LANES, Vector, load, mul_add, splat, store, where

_WIDE = 4 * LANES  # so that choosing the function costs little beside applying it


@inline
def _apply(op: int, x: Vector, y: Vector, z: Vector) -> Vector:
    if op == Op.ADD:
        return x + y
    if op == Op.SUB:
        return x - y
    if op == Op.MUL:
        return x * y
    if op == Op.MIN:
        return maths.minimum(x, y)
    if op == Op.MAX:
        return maths.maximum(x, y)
    if op == Op.EQ:
        return where(x == y, 1.0, 0.0)
    if op == Op.NE:
        return where(x != y, 1.0, 0.0)
    if op == Op.LT:
        return where(x < y, 1.0, 0.0)
    if op == Op.LE:
        return where(x <= y, 1.0, 0.0)
    if op == Op.WHERE:
        return where(x != 0.0, y, z)
    if op == Op.DIV:
        return x / y
    if op == Op.SQRT:
        return simd.sqrt(x)
    if op == Op.ABS:
        return simd.absolute(x)
    if op == Op.CLAMP:
        return maths.minimum(maths.maximum(x, y), z)
    if op == Op.HUBER:
        error = simd.absolute(x - y)
        near = where(z < error, z, error)
        return near * mul_add(near, -0.5, error)
    if op == Op.MUL_ADD:
        return mul_add(x, y, z)
    if op == Op.LERP:  # exact at both ends
        return where(simd.absolute(z) < 0.5, mul_add(z, y - x, x), mul_add(z - 1.0, y - x, y))
    if op == Op.GATE:
        return where(y <= z, 0.0, x)
    if op == Op.TANH_GRAD:
        return x * (1.0 - y * y)
    if op == Op.SIGMOID_GRAD:
        return x * (1.0 - y) * y
    if op == Op.TANH:
        return maths.tanh(x)
    if op == Op.EXP:
        return maths.exp(x)
    return 1.0 / (maths.exp(-x) + 1.0)


@kernel
def _apply_rare(op: int, x: Vector, y: Vector) -> Vector:
    if op == Op.LOG:
        return maths.log(x)
    if op == Op.LOG1P:
        return maths.log1p(x)
    if op == Op.EXPM1:
        return maths.expm1(x)
    if op == Op.ERF:
        return maths.erf(x)
    if op == Op.ERFINV:
        return maths.erfinv(x)
    if op == Op.FLOOR:
        return simd.floor(x)
    if op == Op.SIN:
        return simd.sin(x)
    if op == Op.COS:
        return simd.cos(x)
    return simd.power(x, y)


@inline
def _starts(row: Row, plane: int) -> tuple[int, int, int, int]:
    """Where a plane of the result and of each operand begins. Steps are in bytes."""
    out, x, y, z, _, _, _, _, out_plane, x_plane, y_plane, z_plane = arguments(row, 12)
    return out + plane * out_plane, x + plane * x_plane, y + plane * y_plane, z + plane * z_plane


@inline
def _wide(source: int, column: int, varies: int) -> Vector:
    if varies:
        return load(floats(source), column, _WIDE, splat(0.0, _WIDE))
    return splat(floats(source)[0], _WIDE)


@inline
def _narrow(source: int, column: int, count: int, varies: int) -> Vector:
    if varies:
        return load(floats(source), column, count, splat(1.0, LANES))
    return splat(floats(source)[0], LANES)


@kernel
def map_floats(row: Row) -> None:
    """Bit i of `varying` is set if operand i changes from column to column."""
    op, planes, rows, columns = arguments(row, 8)[4:]
    out_row, x_row, y_row, z_row, varying = arguments(row, 17)[12:]
    is_common = op <= Op.EXP
    for plane in range(planes):
        out, x, y, z = _starts(row, plane)
        for _ in range(rows):
            j = 0
            while is_common and j + _WIDE <= columns:
                wide = _apply(op, _wide(x, j, varying & 1), _wide(y, j, varying & 2), _wide(z, j, varying & 4))
                store(floats(out), j, _WIDE, wide)
                j += _WIDE
            while j < columns:
                count = columns - j
                a, b = _narrow(x, j, count, varying & 1), _narrow(y, j, count, varying & 2)
                narrow = _apply(op, a, b, _narrow(z, j, count, varying & 4)) if is_common else _apply_rare(op, a, b)
                store(floats(out), j, count, narrow)
                j += LANES
            out, x, y, z = out + out_row, x + x_row, y + y_row, z + z_row


@inline
def apply_exact(op: int, x: Any, y: Any, z: Any) -> Any:
    if op == Op.ADD:
        return x + y
    if op == Op.SUB:
        return x - y
    if op == Op.MUL:
        return x * y
    if op == Op.MIN:
        return y if y < x or y != y else x
    if op == Op.MAX:
        return y if x < y or y != y else x
    if op == Op.EQ:
        return np.int64(x == y)
    if op == Op.NE:
        return np.int64(x != y)
    if op == Op.LT:
        return np.int64(x < y)
    if op == Op.LE:
        return np.int64(x <= y)
    return y if x != 0 else z


@kernel
def map_exact(row: Row) -> None:
    """As `map_floats`, one int64 or float64 at a time."""
    op, planes, rows, columns = arguments(row, 8)[4:]
    out_row, x_row, y_row, z_row, varying, dtype = arguments(row, 18)[12:]
    for plane in range(planes):
        out, x, y, z = _starts(row, plane)
        for _ in range(rows):
            for j in range(0, 8 * columns, 8):
                a, b, c = x + j * (varying & 1), y + j * (varying >> 1 & 1), z + j * (varying >> 2)
                if dtype == Dtype.INT64:
                    k, m, n = pointer(a, np.int64)[0], pointer(b, np.int64)[0], pointer(c, np.int64)[0]
                    pointer(out + j, np.int64)[0] = apply_exact(op, k, m, n)
                else:
                    u, v, w = pointer(a, np.float64)[0], pointer(b, np.float64)[0], pointer(c, np.float64)[0]
                    result = u / v if op == Op.DIV else np.sqrt(u) if op == Op.SQRT else apply_exact(op, u, v, w)
                    pointer(out + j, np.float64)[0] = result
            out, x, y, z = out + out_row, x + x_row, y + y_row, z + z_row
