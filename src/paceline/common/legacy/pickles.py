"""Reads a pickle as a description of objects. Nothing that it names is imported, built or called.

Numbers, text, containers and NumPy arrays come out as themselves, and everything else as an `Inert`.
"""

import io
import math
import pickletools
import re
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from paceline.errors import TooLargeError

MAX_OPERATIONS = 2_000_000
"""Bounds the time and the memory that reading takes. An array is a few operations, whatever its size."""
MAX_NESTING = 100

_MAX_EXPANSION = 64  # a pickle can repeat a part by referring to it, and again the part that holds the repeats
_BYTES_PER_OBJECT = 8
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "LONG4", "BINFLOAT", "BYTEARRAY8"}
_LITERALS |= {"SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8", "SHORT_BINBYTES", "BINBYTES", "BINBYTES8"}
_SCALARS = (type(None), bool, int, float, str, bytes, bytearray)


@dataclass(eq=False, repr=False, slots=True)
class Inert:
    """Stands for a class or function that a pickle names, or for what calling one would have made."""

    module: str
    name: str
    args: tuple[Any, ...] | None = None
    """None for the class or function itself."""
    state: Any = None
    items: Any = None
    """The list or dict of what was put into it."""

    @property
    def attributes(self) -> dict[str, Any]:
        return self.state if isinstance(self.state, dict) else {}

    def __repr__(self) -> str:
        return f"{self.module:.100}.{self.name:.100}{'' if self.args is None else '(...)'}"


def loads(data: bytes) -> Any:
    return load(io.BytesIO(data))


def load(stream: IO[bytes], max_operations: int = MAX_OPERATIONS) -> Any:
    """The next pickle in `stream`, of protocol 2 or later. The result has no cycles, and a bounded depth and size."""
    source, machine = _Bounded(stream), _Machine()
    for count, (opcode, argument, _) in enumerate(pickletools.genops(source)):  # type: ignore[arg-type]
        if count == max_operations:
            raise TooLargeError(f"The file holds a pickle of more than {max_operations:,} operations.")
        machine.step(opcode.name, argument)
    return _Simplifier(2**22 + _MAX_EXPANSION * source.size).visit(machine.stack.pop(), 0)[0]


class _Bounded:
    """A stream that doesn't allocate whatever length a pickle claims."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, start = stream, stream.tell()
        self.size = stream.seek(0, io.SEEK_END) - stream.seek(start)

    def read(self, count: int) -> bytes:
        return self._stream.read(min(count, self.size))

    def readline(self) -> bytes:
        return self._stream.readline(1000)


class _Machine:
    """The stack machine of `pickle`, where a call only notes its arguments."""

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def step(self, operation: str, argument: Any) -> None:
        match operation:
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                self._memo[len(self._memo) if argument is None else argument] = self.stack[-1]
            case "MARK":
                self._below_marks.append(self.stack)
                self.stack = []
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = self._pop(1) if operation == "APPEND" else self._pop_to_mark()
                self._contents(list).extend(values)
            case "SETITEM" | "SETITEMS":
                values = self._pop(2) if operation == "SETITEM" else self._pop_to_mark()
                self._contents(dict).update(zip(map(_key, values[::2]), values[1::2], strict=True))
            case "BUILD":
                state = self.stack.pop()
                self.stack[-1].state = state
            case "POP":
                self.stack.pop()
            case "POP_MARK":
                self._pop_to_mark()
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case _:
                value = self._make(operation, argument)
                self.stack.append(value)

    def _make(self, operation: str, argument: Any) -> Any:
        match operation:
            case _ if operation in _LITERALS:
                return argument
            case _ if operation in _CONSTANTS:
                return _CONSTANTS[operation]
            case "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "EMPTY_DICT":
                return {}
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop(int(operation[-1])))
            case "TUPLE" | "FROZENSET":
                return tuple(self._pop_to_mark())
            case "GLOBAL" | "STACK_GLOBAL":
                return _named(*(self._pop(2) if argument is None else argument.split(" ", 1)))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                return _call(*self._pop(3 if operation == "NEWOBJ_EX" else 2)[:2])
            case "BINPERSID":
                return Inert("pickle", "persistent_id", (self.stack.pop(),))
        raise ValueError(f"{operation} is not an operation of the pickles that Stable-Baselines writes")

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Any]:
        values, self.stack = self.stack, self._below_marks.pop()
        return values

    def _contents(self, kind: type) -> Any:
        target = self.stack[-1]
        if isinstance(target, Inert):
            target.items = kind() if target.items is None else target.items
            target = target.items
        if not isinstance(target, kind):
            raise TypeError(f"a {type(target).__name__} in place of a {kind.__name__}")
        return target


def _key(value: Any) -> Any:
    """Hashing a nested tuple can take for ever, and long numbers can be chosen to collide."""
    is_safe = value.bit_length() <= 64 if isinstance(value, int) else isinstance(value, str | float | None)
    return value if is_safe else Inert("pickle", "key")


def _named(module: Any, name: Any) -> Inert:
    if not (isinstance(module, str) and isinstance(name, str)):
        raise TypeError("a class or function without a name")
    return Inert(module, name)


def _call(function: Inert, args: Any) -> Any:
    """Cloudpickle's helpers are followed, so that a class or function that it copied has its name and its state."""
    if not isinstance(args, tuple):
        raise TypeError("a call without a tuple of arguments")
    match function.name if function.module.startswith("cloudpickle") else None, args:
        case "_builtin_type", (name,):
            return _named("types", name)
        case "_make_skeleton_class", (_, name, _, {**members}, *_):
            return _named(members.get("__module__", "__main__"), name)
        case "_function_setstate" | "_class_setstate" | "_fill_function", (Inert() as target, state):
            target.state = state
            return target
    return Inert(function.module, function.name, args)


class _Simplifier:
    """Turns stand-ins for plain data into that data, and measures the result with every repeat written out."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._done: dict[int, tuple[Any, int, int]] = {}

    def visit(self, value: Any, depth: int) -> tuple[Any, int, int]:
        """The simplified value, its size and its height."""
        if isinstance(value, _SCALARS):
            length = len(value) if isinstance(value, str | bytes | bytearray) else 0
            return value, _BYTES_PER_OBJECT + length, 0
        if id(value) not in self._done and depth <= MAX_NESTING:
            self._done[id(value)] = Inert("pickle", "cycle"), _BYTES_PER_OBJECT, 0  # for its parts that lead back to it
            self._done[id(value)] = self._rebuild(value, depth)
        if depth > MAX_NESTING or depth + self._done[id(value)][2] > MAX_NESTING:
            raise TooLargeError(f"The file holds a pickle that is nested more than {MAX_NESTING} deep.")
        return self._done[id(value)]

    def _rebuild(self, value: Any, depth: int) -> tuple[Any, int, int]:
        is_inert = isinstance(value, Inert)
        parts = (value.args, value.state, value.items) if is_inert else value
        simple, size, height = [], _BYTES_PER_OBJECT, 0
        for part in parts.values() if isinstance(parts, dict) else parts:
            part, its_size, its_height = self.visit(part, depth + 1)
            simple.append(part)
            size, height = size + its_size, max(height, its_height + 1)
        if size > self._max_size:
            raise TooLargeError("The file holds a pickle that repeats its parts to an implausible size.")
        if is_inert:
            return _as_data(Inert(value.module, value.name, *simple)), size, height
        return dict(zip(value, simple, strict=True)) if isinstance(value, dict) else type(value)(simple), size, height


def _as_data(value: Inert) -> Any:
    match value.module.partition(".")[0], value.name, value.args, value.state:
        case "collections", "OrderedDict", (), _:
            return value.items or {}
        case "collections", "deque", tuple(), _:
            return value.items or []
        case "_codecs", "encode", (str(text), "latin1"), _:  # bytes, in protocol 2
            return text.encode("latin1")
        case "numpy", "dtype", (str(code), *_), (_, "<" | ">" | "|" as order, *_) if re.fullmatch(
            r"[biuf][1248]", code
        ):
            return np.dtype(order + code)
        case "numpy", "scalar", (np.dtype() as dtype, bytes(data)), _:
            return np.frombuffer(data, dtype).item()
        case "numpy", "_reconstruct", _, (_, shape, np.dtype() as dtype, is_fortran, bytes(data)):
            return _array(data, dtype, shape, "F" if is_fortran else "C")
        case "numpy", "_frombuffer", (bytes() | bytearray() as data, np.dtype() as dtype, shape, order), _:
            return _array(data, dtype, shape, order)
        case "numpy", "_frombuffer", (bytes() | bytearray() as data, np.dtype() as dtype, shape, "K", axes), _:
            return _array(data, dtype, shape, "C").transpose(axes)
    return value


def _array(data: bytes | bytearray, dtype: np.dtype, shape: Any, order: Any) -> np.ndarray:
    array = np.frombuffer(data, dtype).reshape(shape, order=order)
    if not array.size and math.prod(side or 1 for side in array.shape) > 2**20:
        raise ValueError(f"an empty array of shape {array.shape}")
    return array.astype(dtype.newbyteorder("="), copy=False)
