"""Strings and bytes, and the elements of arrays of them."""

import operator
from typing import Any

import numpy as np

from paceline.translator.layout import CHARACTERS, HASH
from paceline.translator.program import implements
from paceline.translator.rules.primitives import address, move, new_text, peek, poke, unsupported


@implements(str.__len__, bytes.__len__)
def length(text: Any) -> int:
    return (peek(address(text)) >> 3) - 1


def code_at(text: Any, i: int) -> int:
    return peek(address(text) + CHARACTERS + 8 * i)


def from_codes(cls: Any, count: int, codes: Any) -> Any:
    text = new_text(cls, count)
    for i, code in enumerate(codes):
        poke(address(text) + CHARACTERS + 8 * i, code)
    return text


@implements(chr)
def character(code: Any) -> str:
    if not 0 <= code < 0x110000:
        raise ValueError
    return from_codes(str, 1, (operator.index(code),))


@implements(ord)
def code_of(text: Any) -> int:
    if len(text) != 1:
        raise TypeError
    return code_at(text, 0)


@implements(str.__getitem__, bytes.__getitem__)
def get_item(text: Any, index: Any) -> Any:
    places = range(len(text))[index]
    if isinstance(places, range):
        return from_codes(type(text), len(places), (code_at(text, i) for i in places))
    return character(code_at(text, places)) if isinstance(text, str) else code_at(text, places)


@implements(str.__eq__, bytes.__eq__)
def equal(a: Any, b: Any) -> Any:
    if type(a) is not type(b):
        return NotImplemented
    if address(a) == address(b):
        return True
    mine, its = peek(address(a) + HASH), peek(address(b) + HASH)
    return (mine == its or mine == -1 or its == -1) and len(a) == len(b) and _stands_at(a, b, 0)


def _stands_at(text: Any, part: Any, start: int) -> bool:
    for i in range(len(part)):  # noqa: SIM110 (a generator would be compiled anew for each caller)
        if code_at(text, start + i) != code_at(part, i):
            return False
    return True


@implements(str.find, bytes.find)
def find(text: Any, part: Any, start: int = 0) -> int:
    if type(text) is not type(part) or start < 0:
        unsupported("only a string can be looked for in a string, from a place that isn't negative")
    for i in range(start, len(text) - len(part) + 1):
        if _stands_at(text, part, i):
            return i
    return -1


@implements(str.__add__, bytes.__add__)
def concatenate(a: Any, b: Any) -> Any:
    if type(a) is not type(b):
        return NotImplemented
    text = new_text(type(a), len(a) + len(b))
    move(address(text) + CHARACTERS, address(a) + CHARACTERS, 8 * len(a))
    move(address(text) + CHARACTERS + 8 * len(a), address(b) + CHARACTERS, 8 * len(b))
    return text


@implements((np.flexible, "load"))
def load(at: int, dtype: Any) -> Any:
    width = 4 if dtype.kind == "U" else 1
    count = dtype.itemsize // width
    while count and peek(at + width * (count - 1), width) == 0:
        count -= 1
    return from_codes(str if width == 4 else bytes, count, (peek(at + width * i, width) for i in range(count)))


@implements((np.flexible, "store"))
def store(at: int, dtype: Any, text: Any) -> None:
    width = 4 if dtype.kind == "U" else 1
    for i in range(dtype.itemsize // width):
        code = code_at(text, i) if i < len(text) else 0
        if code > 127 and isinstance(text, str) != (width == 4):
            raise UnicodeError
        poke(at + width * i, code, width)


@implements((np.flexible, "dtype"))
def dtype_of(text: Any) -> Any:
    if len(text) > 1:
        unsupported("an array of strings of several characters needs a dtype, such as 'U8'")
    return np.dtype("U1") if isinstance(text, str) else np.dtype("S1")
