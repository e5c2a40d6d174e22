"""Element-wise functions over a grid of rows and columns, with broadcasting along either."""

from typing import Any

import numpy as np

from paceline.engine.codes import Dtype, Op
from paceline.engine.kernels import maths, simd
from paceline.engine.kernels.memory import Pointer, Row, arguments, floats, inline, kernel, pointer
from paceline.engine.kernels.simd import LANES, Vector, load, mul_add, splat, store, where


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
    if op == Op.MUL_ADD:
        return mul_add(x, y, z)
    if op == Op.LERP:  # exact at both ends
        return where(simd.absolute(z) < 0.5, mul_add(z, y - x, x), mul_add(z - 1.0, y - x, y))
    if op == Op.GATE:
        return where(y <= z, 0.0, x)
    if op == Op.TANH_GRAD:
        return x * (1.0 - y * y)
    if op == Op.TANH:
        return maths.tanh(x)
    if op == Op.EXP:
        return maths.exp(x)
    if op == Op.SIGMOID:
        return 1.0 / (maths.exp(-x) + 1.0)
    return _apply_rare(op, x, y)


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
def _operand(source: Pointer, column: int, count: int, varies: int, first: Vector) -> Vector:
    return load(source, column, count, first) if varies else first


@kernel
def map_floats(row: Row) -> None:
    """Bit i of `varying` is set if operand i changes from column to column. Steps are in bytes."""
    out, x, y, z, op, rows, columns, out_step, x_step, y_step, z_step, varying = arguments(row, 12)
    for i in range(rows):
        target = floats(out + i * out_step)
        xs, ys, zs = floats(x + i * x_step), floats(y + i * y_step), floats(z + i * z_step)
        x0, y0, z0 = splat(xs[0], LANES), splat(ys[0], LANES), splat(zs[0], LANES)
        j = 0
        while j < columns:
            count = columns - j
            a = _operand(xs, j, count, varying & 1, x0)
            b = _operand(ys, j, count, varying & 2, y0)
            c = _operand(zs, j, count, varying & 4, z0)
            store(target, j, count, _apply(op, a, b, c))
            j += LANES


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
    out, x, y, z, op, rows, columns, out_step, x_step, y_step, z_step, varying, dtype = arguments(row, 13)
    for i in range(rows):
        for j in range(columns):
            to = out + i * out_step + 8 * j
            a = x + i * x_step + 8 * j * (varying & 1)
            b = y + i * y_step + 8 * j * (varying >> 1 & 1)
            c = z + i * z_step + 8 * j * (varying >> 2)
            if dtype == Dtype.INT64:
                k, m, n = pointer(a, np.int64)[0], pointer(b, np.int64)[0], pointer(c, np.int64)[0]
                pointer(to, np.int64)[0] = apply_exact(op, k, m, n)
            else:
                u, v, w = pointer(a, np.float64)[0], pointer(b, np.float64)[0], pointer(c, np.float64)[0]
                result = u / v if op == Op.DIV else np.sqrt(u) if op == Op.SQRT else apply_exact(op, u, v, w)
                pointer(to, np.float64)[0] = result
