"""Elementary functions of float32, to a few units in the last place, keeping NaN and infinity."""

import math

import torch

from paceline.engine.kernels.language import Value, absolute, copysign, mul_add, sqrt, where

# ln 2 in two parts, the first so short that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23 + 127  # adding this rounds a float32 to an integer, in the form that `_power_of_two` takes


def maximum(x: Value, y: Value) -> Value:
    return where(y != y, y, where(x < y, y, x))


def minimum(x: Value, y: Value) -> Value:
    return where(y != y, y, where(y < x, y, x))


def _power_of_two(biased: Value) -> Value:
    """The low bits of `biased` become the exponent's."""
    return (biased.view(torch.int32) << 23).view(torch.float32)


def _small_expm1(r: Value) -> Value:
    """For |r| <= ln 2 / 2. The coefficients minimise the largest relative error, which is 1.3e-8."""
    p = mul_add(mul_add(mul_add(r, 0.00138825216, 0.00836652068), r, 0.0416671999), r, 0.166665436)
    return mul_add(mul_add(p, r, 0.499999982), r * r, r)


def _reduce_exponential(x: Value) -> tuple[Value, Value]:
    """(k, p) such that e^x = 2^k (1 + p). NaN gives a NaN p."""
    k = mul_add(x, 1 / math.log(2), _ROUNDER) - _ROUNDER
    return k, _small_expm1(mul_add(k, -_LN2_LOW, mul_add(k, -_LN2_HIGH, x)))


def exp(x: Value) -> Value:
    k, p = _reduce_exponential(where(x < -104.0, -104.0, where(x > 89.0, 89.0, x)))
    # Scaling in two steps lets the result overflow to infinity and underflow to a true zero.
    half = mul_add(k, 0.5, _ROUNDER)
    return (p + 1.0) * _power_of_two(half) * _power_of_two(k - (half - _ROUNDER) + _ROUNDER)


def expm1(x: Value) -> Value:
    k, p = _reduce_exponential(x)
    scale = _power_of_two(k + _ROUNDER)
    return where(absolute(x) > 20.0, exp(x) - 1.0, mul_add(scale, p, scale - 1.0))


def tanh(x: Value) -> Value:
    """g / (g + 2), with g = e^2|x| - 1. Where a one-part ln 2 makes g inexact, the quotient hardly depends on it."""
    size = absolute(x)
    size = where(size > 10.0, 10.0, size)
    rounded = mul_add(size, 2 / math.log(2), _ROUNDER)
    p, scale = _small_expm1(mul_add(rounded - _ROUNDER, -math.log(2), size + size)), _power_of_two(rounded)
    grown = mul_add(scale, p, scale - 1.0)
    return copysign(grown / (grown + 2.0), x)


def log(x: Value) -> Value:
    """With x = 2^k m and s = (m - 1) / (m + 1): log x = k ln 2 + 2 artanh s."""
    bits = x.view(torch.int32)
    m, k = (bits & 0x7FFFFF | 0x3F800000).view(torch.float32), ((bits >> 23) - 127).to(torch.float32)
    high = math.sqrt(2) < m
    m, k = where(high, m * 0.5, m), where(high, k + 1.0, k)
    s = (m - 1.0) / (m + 1.0)
    t = s * s
    series = mul_add(mul_add(mul_add(t, 2 / 9, 2 / 7), t, 2 / 5), t, 2 / 3)
    result = mul_add(k, _LN2_HIGH, mul_add(k, _LN2_LOW, mul_add(series * t, s, s + s)))
    result = where(x < math.inf, result, x)
    return where(x == 0.0, -math.inf, where(x < 0.0, math.nan, result))


def log1p(x: Value) -> Value:
    """The quotient undoes the rounding of 1 + x (Goldberg 1991, theorem 4)."""
    u = x + 1.0
    return where(u == 1.0, x, where(u == math.inf, u, log(u) * (x / (u - 1.0))))


def erf(x: Value) -> Value:
    """Abramowitz and Stegun's 7.1.26, and Taylor's series near zero, where that loses precision."""
    square = x * x
    t = 1.0 / mul_add(absolute(x), 0.3275911, 1.0)
    p = mul_add(mul_add(mul_add(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736)
    far = copysign(1.0 - mul_add(p, t, 0.254829592) * t * exp(-square), x)
    q = mul_add(mul_add(mul_add(square, -1 / 1320, 1 / 216), square, -1 / 42), square, 1 / 10)
    near = mul_add(mul_add(q, square, -1 / 3), square, 1.0) * x * (2 / math.sqrt(math.pi))
    return where(square < 0.25, near, far)


def erfinv(x: Value) -> Value:
    """The single-precision polynomials of Giles (2010), "Approximating the erfinv function"."""
    w = -log((1.0 - x) * (1.0 + x))
    t = w - 2.5
    centre = mul_add(mul_add(mul_add(t, 2.81022636e-08, 3.43273939e-07), t, -3.5233877e-06), t, -4.39150654e-06)
    centre = mul_add(mul_add(mul_add(centre, t, 0.00021858087), t, -0.00125372503), t, -0.00417768164)
    centre = mul_add(mul_add(centre, t, 0.246640727), t, 1.50140941)
    t = sqrt(w) - 3.0
    tail = mul_add(mul_add(mul_add(t, -0.000200214257, 0.000100950558), t, 0.00134934322), t, -0.00367342844)
    tail = mul_add(mul_add(mul_add(tail, t, 0.00573950773), t, -0.0076224613), t, 0.00943887047)
    tail = mul_add(mul_add(tail, t, 1.00167406), t, 2.83297682)
    return where(w < 5.0, centre, where(w == math.inf, w, tail)) * x
