"""The methods of strings, and turning numbers into them and back."""

import enum
from typing import Any

import numpy as np

from paceline.translator.program import PURE, implements
from paceline.translator.rules.primitives import for_each_kind, unsupported
from paceline.translator.runtime.strings import code_at, from_codes

PURE.update(each for name, each in vars(str).items() if callable(each) and name[0] != "_")
PURE.update({format, repr})


@implements(str)
def to_text(thing: Any = "") -> str:
    return for_each_kind(_to_text, thing)


def _to_text(thing: Any) -> Any:
    if type(thing) is str:
        return thing
    if isinstance(thing, np.integer | np.bool_):
        return repr(thing.item())
    if hasattr(type(thing).__str__, "__code__"):
        return thing.__str__()
    return repr(int(thing)) if isinstance(thing, enum.IntEnum) else repr(thing)


@implements(repr)
def spelling(thing: Any) -> str:
    return for_each_kind(_spelling, thing)


def _spelling(thing: Any) -> Any:
    if thing is None or isinstance(thing, bool):
        return "None" if thing is None else "True" if thing else "False"
    if type(thing) is int:
        return _digits(thing)
    if type(thing) in (tuple, list):
        inside = ", ".join([repr(item) for item in thing])
        return "[" + inside + "]" if type(thing) is list else "(" + inside + ("," if len(thing) == 1 else "") + ")"
    if type(thing) is str and thing.isalnum():
        return "'" + thing + "'"
    if hasattr(type(thing).__repr__, "__code__"):
        return thing.__repr__()
    return unsupported("only integers, and floats with a format such as .2f, can be made strings")


def _digits(number: int) -> str:
    text, rest = chr(48 + abs(number) % 10), abs(number) // 10
    while rest:
        text, rest = chr(48 + rest % 10) + text, rest // 10
    return "-" + text if number < 0 else text


implements(enum.Enum.__str__)(lambda member: type(member).__name__ + "." + member.name)


@implements(format)
def formatted(thing: Any, spec: str = "") -> Any:
    if spec == "":
        return str(thing)
    if spec[-1] == "d" and isinstance(thing, int | np.integer) and (spec == "d" or spec[:-1].isdigit()):
        width, sign = int(spec[:-1] or "0"), "-" if thing < 0 else ""
        return (
            sign + str(abs(int(thing))).rjust(width - len(sign), "0")
            if spec[0] == "0"
            else str(int(thing)).rjust(width)
        )
    if not (len(spec) == 3 and spec[0] == "." and spec[2] == "f" and abs(thing) < 1e6):
        return unsupported("the only formats that compile are those like d, 02d and .2f")
    places, number = int(spec[1]), float(thing)
    digits = _digits(round(round(abs(number), places) * 10**places)).rjust(places + 1, "0")
    return ("-" if np.signbit(number) else "") + (digits[:-places] + "." + digits[-places:] if places else digits)


@implements((int, "parse"))
def parse_integer(text: Any) -> int:
    digits = text[1:] if text.startswith("-") else text
    if not digits.isdigit():
        if all(each.isalpha() or each.isdigit() for each in digits):
            raise ValueError
        unsupported("only plain digits can be made an integer")
    number = 0
    for i in range(len(digits)):
        number = 10 * number + code_at(digits, i) - 48
    return -number if len(digits) < len(text) else number


implements((float, "parse"))(
    lambda text: float(int(text)) if text.isdigit() else unsupported("this string can't be made a float")
)


def _ascii(text: str) -> Any:
    for i in range(len(text)):
        if code_at(text, i) > 127:
            unsupported("this method of strings is supported for ASCII only")
        yield code_at(text, i)


implements(str.isdigit, str.isnumeric, str.isdecimal)(
    lambda text: text != "" and all(48 <= c <= 57 for c in _ascii(text))
)
implements(str.isalpha)(lambda text: text != "" and all(97 <= c | 32 <= 122 for c in _ascii(text)))
implements(str.isalnum)(lambda text: text != "" and all(each.isalpha() or each.isdigit() for each in text))
implements(str.upper)(lambda text: from_codes(str, len(text), (c - 32 * (97 <= c <= 122) for c in _ascii(text))))
implements(str.lower)(lambda text: from_codes(str, len(text), (c + 32 * (65 <= c <= 90) for c in _ascii(text))))
implements(str.isupper)(lambda text: text == text.upper() and text != text.lower())
implements(str.islower)(lambda text: text == text.lower() and text != text.upper())
implements(str.encode)(lambda text, encoding="utf-8": from_codes(bytes, len(text), _ascii(text)))
implements(bytes.decode)(lambda text, encoding="utf-8": from_codes(str, len(text), _ascii(text)))
implements(bytes)(lambda text: text if type(text) is bytes else unsupported("only bytes can be made bytes"))
implements(str.__contains__, bytes.__contains__)(lambda text, part: text.find(part) >= 0)
implements(str.index, bytes.index)(lambda text, part: text.find(part) if part in text else [].index(0))
implements(str.__mul__, str.__rmul__)(lambda text, times: "".join([text] * times))
implements(str.rjust)(lambda text, width, fill=" ": fill * (width - len(text)) + text)
implements(str.ljust)(lambda text, width, fill=" ": text + fill * (width - len(text)))
implements(str.replace)(lambda text, old, new: new.join(text.split(old)))
implements(str.count)(lambda text, part: len(text.split(part)) - 1)


@implements(str.strip)
def strip(text: str, chars: Any = None) -> str:
    spaces = "\t\n\v\f\r\x1c\x1d\x1e\x1f " if chars is None and all(c < 128 for c in _ascii(text)) else chars
    kept = [i for i in range(len(text)) if text[i] not in spaces]
    return text[kept[0] : kept[-1] + 1] if kept else ""


@implements(str.startswith)
def starts_with(text: str, start: Any) -> bool:
    return any(text[: len(each)] == each for each in (start if isinstance(start, tuple) else (start,)))


@implements(str.endswith)
def ends_with(text: str, end: Any) -> bool:
    return any(each == "" or text[-len(each) :] == each for each in (end if isinstance(end, tuple) else (end,)))


@implements(str.join)
def join(separator: str, parts: Any) -> str:
    text = None
    for part in parts:
        text = "" + part if text is None else text + separator + part
    return text or ""


@implements(str.split)
def split(text: str, sep: Any = None) -> Any:
    if sep is None:
        spaced = from_codes(str, len(text), (32 if 9 <= c <= 13 or 28 <= c <= 31 else c for c in _ascii(text)))
        return [part for part in spaced.split(" ") if part]
    if not sep:
        unsupported("the separator is empty")
    parts, start = [], 0
    while (found := text.find(sep, start)) >= 0:
        parts.append(text[start:found])
        start = found + len(sep)
    parts.append(text[start:])
    return parts


@implements(str.format)
def fill_in(template: str, *things: Any) -> str:
    pieces = template.split("{}")
    if len(pieces) != len(things) + 1 or any("{" in piece or "}" in piece for piece in pieces):
        unsupported("str.format is supported with plain {} only. Use an f-string")
    return pieces[0] + "".join([format(thing) + pieces[i + 1] for i, thing in enumerate(things)])
