"""Lowering rules for arithmetic, comparisons, activations and their gradients."""

import functools
import math
from collections.abc import Callable

import torch

from paceline.engine.codes import Op
from paceline.engine.lowering.algebra import Array, Operand, apply, as_array, float32_only, promote, where
from paceline.engine.lowering.rules import RULES, lowers
from paceline.engine.program import Unsupported

for _name, _op in {
    "mul": Op.MUL,
    "minimum": Op.MIN,
    "maximum": Op.MAX,
    "clamp_max": Op.MIN,
    "clamp_min": Op.MAX,
    "eq": Op.EQ,
    "ne": Op.NE,
    "lt": Op.LT,
    "le": Op.LE,
    "where.self": Op.WHERE,
    "sqrt": Op.SQRT,
    "exp": Op.EXP,
    "expm1": Op.EXPM1,
    "log": Op.LOG,
    "log1p": Op.LOG1P,
    "tanh": Op.TANH,
    "sigmoid": Op.SIGMOID,
    "erf": Op.ERF,
    "erfinv": Op.ERFINV,
    "sin": Op.SIN,
    "cos": Op.COS,
    "lerp": Op.LERP,
    "tanh_backward": Op.TANH_GRAD,
    "sigmoid_backward": Op.SIGMOID_GRAD,
    "threshold_backward": Op.GATE,
}.items():
    RULES[_name] = functools.partial(apply, _op)

RULES.update(
    gt=lambda x, y: apply(Op.LT, y, x),
    ge=lambda x, y: apply(Op.LE, y, x),
    neg=lambda x: -x,
    reciprocal=lambda x: 1.0 / x,
    rsqrt=lambda x: 1.0 / apply(Op.SQRT, x),
    isnan=lambda x: apply(Op.NE, x, x),
    relu=lambda x: apply(Op.MAX, x, 0),
    masked_fill=lambda x, mask, value: where(mask, as_array(value, x.dtype), x),
    addcmul=lambda x, y, z, value=1: x + y * value * z,
    addcdiv=lambda x, y, z, value=1: x + y * value / z,
    silu=lambda x: x * apply(Op.SIGMOID, x),
    leaky_relu=lambda x, slope=0.01: where(x > 0.0, x, x * slope),
    leaky_relu_backward=lambda grad, x, slope, is_result: where(x > 0.0, grad, grad * slope),
    hardtanh_backward=lambda grad, x, low, high: where((x <= low) + (x >= high), 0.0, grad),
)


@lowers("add")
def add(x: Array, y: Operand, alpha: float = 1) -> Array:
    if alpha != 1 and promote(x, y) == torch.float32:
        return apply(Op.MUL_ADD, as_array(y, torch.float32), alpha, x)
    return apply(Op.ADD, x, y if alpha == 1 else as_array(y, promote(x, y)) * alpha)


@lowers("sub")
def subtract(x: Operand, y: Operand, alpha: float = 1) -> Array:
    return apply(Op.SUB, x, y) if alpha == 1 else add(x, y, -alpha)


@lowers("rsub")
def subtract_from(x: Array, y: Operand, alpha: float = 1) -> Array:
    return subtract(y, x, alpha)


@lowers("div")
def divide(x: Array, y: Operand, rounding_mode: str | None = None) -> Array:
    if rounding_mode is not None:
        raise Unsupported("rounded division")
    return apply(Op.DIV, x, y)


@lowers("abs")
def absolute(x: Array) -> Array:
    return apply(Op.ABS, x) if x.dtype == torch.float32 else apply(Op.MAX, 0 - x, x)  # a tie of zeros gives +0


@lowers("isinf")
def is_infinite(x: Array) -> Array:
    return apply(Op.EQ, absolute(x), math.inf)


@lowers("floor")
def floor(x: Array) -> Array:
    return apply(Op.FLOOR, x) if x.dtype.is_floating_point else x


@lowers("round.default")
def nearest_whole(x: Array) -> Array:
    """From `whole` on a float has no fraction, so adding it rounds to the nearest, and a tie to the even one."""
    if not x.dtype.is_floating_point:
        return x
    whole, size = 1 / torch.finfo(x.dtype).eps, absolute(x)
    rounded = where(size < whole, (size + whole) - whole, size)
    return where(x < 0, -rounded, rounded)


@lowers("remainder.Scalar")
def fraction(x: Array, divisor: float) -> Array:
    """As far as `torch.distributions` needs it, to see that a value is whole."""
    if divisor != 1:
        raise Unsupported("no kernel")
    return x - floor(x)


@lowers("sign", "sgn")
def sign(x: Array) -> Array:
    return (x > 0) - (x < 0)


@lowers("pow")
def power(x: Operand, y: Operand) -> Array:
    dtype = promote(x, y)
    if not isinstance(y, Array):
        x = x.to(dtype)
        if y in (1, 2, 3):
            return functools.reduce(Array.__mul__, [x] * int(y))
        if y in (0.5, -0.5, -1, -2):
            root = apply(Op.SQRT, x) if abs(y) == 0.5 else power(x, int(-y))
            return root if y > 0 else 1.0 / root
    if dtype != torch.float32:
        raise Unsupported(f"powers of {dtype}")
    return apply(Op.POW, x, y)


@lowers("clamp")
def clamp(x: Array, min: Operand = None, max: Operand = None) -> Array:
    x = x.to(promote(*(operand for operand in (x, min, max) if operand is not None)))
    if x.dtype == torch.float32 and min is not None and max is not None:
        return apply(Op.CLAMP, x, min, max)
    x = x if min is None else apply(Op.MAX, x, min)
    return x if max is None else apply(Op.MIN, x, max)


@lowers("hardtanh")
def hardtanh(x: Array, low: float = -1, high: float = 1) -> Array:
    return clamp(x, low, high)


def _truth(x: Operand) -> Array:
    return as_array(x, torch.bool)


def _on_truths(formula: Callable[..., Array]) -> Callable[..., Array]:
    def rule(*operands: Operand) -> Array:
        if promote(*operands) != torch.bool:
            raise Unsupported("bitwise integer arithmetic")
        return formula(*operands)

    return rule


_LOGIC: dict[str, Callable[..., Array]] = {
    "and": lambda x, y: _truth(x) * _truth(y),
    "or": lambda x, y: apply(Op.MAX, _truth(x), _truth(y)),
    "xor": lambda x, y: apply(Op.NE, _truth(x), _truth(y)),
    "not": lambda x: apply(Op.EQ, x, 0),
}
for _name, _formula in _LOGIC.items():
    RULES[f"logical_{_name}"] = _formula
    RULES[f"bitwise_{_name}"] = _on_truths(_formula)


@lowers("softplus")
def softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    scaled = x * beta
    return where(scaled > threshold, x, apply(Op.LOG1P, apply(Op.EXP, scaled)) / beta)


@lowers("softplus_backward")
def softplus_backward(grad: Array, x: Array, beta: float, threshold: float) -> Array:
    scaled = x * beta
    return where(scaled > threshold, grad, grad * apply(Op.SIGMOID, scaled))


@lowers("silu_backward")
def silu_backward(grad: Array, x: Array) -> Array:
    s = apply(Op.SIGMOID, x)
    return grad * s * apply(Op.MUL_ADD, x, 1.0 - s, 1.0)


@lowers("mish")
def mish(x: Array) -> Array:
    return x * apply(Op.TANH, softplus(x))


@lowers("mish_backward")
def mish_backward(grad: Array, x: Array) -> Array:
    t = apply(Op.TANH, softplus(x))
    return grad * (t + apply(Op.TANH_GRAD, x * apply(Op.SIGMOID, x), t))


@lowers("elu")
def elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    return where(x > 0.0, x * scale, apply(Op.EXPM1, x * input_scale) * (alpha * scale))


@lowers("elu_backward")
def elu_backward(grad: Array, alpha: float, scale: float, input_scale: float, is_result: bool, x: Array) -> Array:
    slope = x + alpha * scale if is_result else apply(Op.EXP, x * input_scale) * (alpha * scale)
    return where(x <= 0.0, grad * input_scale * slope, grad * scale)


_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _gelu_gate(x: Array, approximate: str) -> Array:
    """2 Φ(x) - 1, or its approximation."""
    float32_only(x)
    if approximate == "tanh":
        return apply(Op.TANH, apply(Op.MUL_ADD, x * x * x, _GELU_CUBIC, x) * _GELU_SCALE)
    return apply(Op.ERF, x * math.sqrt(0.5))


@lowers("gelu")
def gelu(x: Array, approximate: str = "none") -> Array:
    return x * apply(Op.MUL_ADD, _gelu_gate(x, approximate), 0.5, 0.5)


@lowers("gelu_backward")
def gelu_backward(grad: Array, x: Array, approximate: str = "none") -> Array:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        density = apply(Op.TANH_GRAD, apply(Op.MUL_ADD, x * x, 3 * _GELU_CUBIC, 1.0) * (_GELU_SCALE / 2), gate)
    else:
        density = apply(Op.EXP, x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * apply(Op.MUL_ADD, x, density, apply(Op.MUL_ADD, gate, 0.5, 0.5))
