"""What is left of arithmetic: rounding, integer powers, and the parts of `math` that aren't C's."""

import math
import operator
from typing import Any

import numpy as np

from paceline.translator.program import implements
from paceline.translator.rules.primitives import for_each_kind, leave_to_python


@implements((operator.pow, int))
def integer_power(base: int, exponent: int) -> Any:
    if exponent < 0:
        return float(base) ** exponent
    result = 1
    while exponent:
        result, exponent = result * base if exponent & 1 else result, exponent >> 1
        base = base * base if exponent else base
    return result


@implements((operator.abs, int))
def integer_magnitude(number: int) -> int:
    return -number if number < 0 else number


@implements(pow)
def power(base: Any, exp: Any) -> Any:
    return base**exp


@implements(divmod, np.divmod)
def divide(a: Any, b: Any) -> Any:
    return a // b, a % b


@implements(int.bit_length)
def bit_length(number: int) -> int:
    rest, length = abs(number), 0
    while rest:
        rest, length = rest >> 1, length + 1
    return length


@implements(int.bit_count)
def bit_count(number: int) -> int:
    return sum(abs(number) >> i & 1 for i in range(63))


@implements(round)
def rounded(number: Any, ndigits: Any = None) -> Any:
    return for_each_kind(_rounded, number, ndigits)


def _rounded(number: Any, digits: Any) -> Any:
    if digits is None:
        return int(number if isinstance(number, int | np.integer) else np.rint(number))
    if isinstance(number, np.generic):
        return np.round(number, digits)
    if isinstance(number, int) and digits >= 0:
        return int(number)
    if isinstance(number, int) or not 0 <= digits <= 22:
        return leave_to_python()
    scale = 10.0**digits
    scaled = number * scale
    if not abs(scaled) < 2.0**52:
        return number if abs(scaled) >= 2.0**55 or number != number else leave_to_python()
    nearest = float(np.rint(scaled))
    if abs(scaled - nearest) == 0.5 and (error := _product_error(number, scale)):  # it only looked like a tie
        nearest = scaled + math.copysign(0.5, error)
    return math.copysign(nearest / scale, number)


def _product_error(a: float, b: float) -> float:
    """What rounding takes from `a * b`, by Dekker's method."""
    a_high, b_high = (a * 134217729.0 - (a * 134217729.0 - a)), (b * 134217729.0 - (b * 134217729.0 - b))
    a_low, b_low = a - a_high, b - b_high
    return a_high * b_high - a * b + a_high * b_low + a_low * b_high + a_low * b_low


def _whole(ufunc: Any) -> Any:
    return lambda number: int(number) if isinstance(number, int) else int(ufunc(float(number)))


implements(math.floor)(_whole(np.floor))
implements(math.ceil)(_whole(np.ceil))
implements(math.trunc)(_whole(np.trunc))
implements(math.isnan)(lambda x: float(x) != float(x))
implements(math.isinf)(lambda x: abs(float(x)) == math.inf)
implements(math.isfinite)(lambda x: abs(float(x)) < math.inf)
implements(math.radians)(lambda x: float(x) * (math.pi / 180))
implements(math.degrees)(lambda x: float(x) * (180 / math.pi))
implements(float.is_integer)(lambda x: math.isfinite(x) and bool(np.floor(x) == x))


@implements(math.isclose)
def is_close(a: Any, b: Any, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> bool:
    a, b = float(a), float(b)
    return a == b or (math.isfinite(a - b) and bool(abs(a - b) <= max(rel_tol * max(abs(a), abs(b)), abs_tol)))


@implements(math.hypot)
def length(*coordinates: Any) -> float:
    """With twice a float's precision, so that it is rounded correctly, as Python's all but always is."""
    high = low = 0.0
    for each in coordinates:
        x = float(each)
        later = high + x * x
        low += (high - (later - (later - high))) + (x * x - (later - high)) + _product_error(x, x)
        high = later
    if not 1e-200 < high < 1e200:
        return 0.0 if not any(coordinates) else leave_to_python()
    root = math.sqrt(high)
    return root + (high - root * root - _product_error(root, root) + low) / (2 * root)


@implements(math.dist)
def distance(p: Any, q: Any) -> float:
    if len(p) != len(q) or len(p) not in (2, 3):
        leave_to_python()
    return length(
        float(p[0]) - float(q[0]), float(p[1]) - float(q[1]), float(p[2]) - float(q[2]) if len(p) == 3 else 0.0
    )


@implements(math.gcd)
def gcd(a: Any, b: Any) -> int:
    a, b = abs(operator.index(a)), abs(operator.index(b))
    while b:
        a, b = b, a % b
    return a


@implements(math.comb)
def combinations(n: Any, k: Any) -> int:
    count = 1 if n >= 0 and k >= 0 else leave_to_python()
    for i in range(k):
        count = count * (operator.index(n) - i) // (i + 1)
    return count


@implements(math.factorial)
def factorial(n: Any) -> int:
    return math.prod(range(1, n + 1)) if n >= 0 else leave_to_python()
