"""CPython's own hashes, on which the order of a set depends."""

import ctypes
import math
from typing import Any

from paceline.translator.layout import CHARACTERS, HASH, RAW
from paceline.translator.program import SYMBOLS, implements
from paceline.translator.rules.objects import is_same_object
from paceline.translator.rules.primitives import address, call_c, new_memory, peek, poke, shift_right

_MODULUS = 2**61 - 1
_PRIMES = (11400714785074694791 - 2**64, 14029467366897019727 - 2**64, 2870177450012600261)

_definition = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p))(("PyHash_GetFuncDef", ctypes.pythonapi))
SYMBOLS["python.hash_bytes"] = _definition()[0]


def same(a: Any, b: Any) -> bool:
    """As containers compare their items."""
    return is_same_object(a, b) or bool(a == b)


def _valid(code: int) -> int:
    return -2 if code == -1 else code


@implements((hash, int))
def of_integer(number: int) -> int:
    return _valid(number % _MODULUS if number >= 0 else -(-number % _MODULUS))


@implements((hash, float))
def of_float(number: float) -> int:
    if not math.isfinite(number):
        return 314159 if number > 0 else -314159 if number < 0 else 0
    exponent, mantissa = shift_right(address(number), 52) & 2047, address(number) & 2**52 - 1
    mantissa += 2**52 if exponent else 0
    turn = (max(exponent, 1) - 1075) % 61
    code = (mantissa << turn) & _MODULUS | mantissa >> (61 - turn)
    return _valid(-code if number < 0 else code)


@implements(tuple.__hash__)
def of_tuple(items: Any) -> int:
    code = _PRIMES[2]
    for item in items:
        code += hash(item) * _PRIMES[1]
        code = (code << 31 | shift_right(code, 33)) * _PRIMES[0]
    code += len(items) ^ (_PRIMES[2] ^ 3527539)
    return 1546275796 if code == -1 else code


@implements(str.__hash__, bytes.__hash__)
def of_text(text: Any) -> int:
    if peek(address(text) + HASH) == -1:
        poke(address(text) + HASH, _of_characters(address(text) + CHARACTERS, len(text)))
    return peek(address(text) + HASH)


def _of_characters(at: int, length: int) -> int:
    widest = max([peek(at + 8 * i) for i in range(length)], default=0)
    width, packed = 1 if widest < 2**8 else 2 if widest < 2**16 else 4, new_memory(length + 1, RAW) + 8
    for i in range(length):
        poke(packed + width * i, peek(at + 8 * i))
    return _valid(call_c("python.hash_bytes", int, packed, width * length)) if length else 0
