"""Moves values between registers and memory."""

from collections.abc import Callable, Hashable, Iterator
from types import MethodType
from typing import Any, NoReturn

from paceline.translator.builder import Builder, Word
from paceline.translator.kinds import (
    BOOL,
    TEXTS,
    UNKNOWN,
    Container,
    Fixed,
    Record,
    Scalar,
    Type,
    is_storable,
)
from paceline.translator.layout import CONSTANTS, FREE, LOG, SLOTS, YOUNG, word_of
from paceline.translator.program import Program
from paceline.translator.survey import leaf_kind, parts_of
from paceline.translator.values import FALSE, TRUE, Value, of, record

HELPERS = f"""
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)

define internal i64 @allocate(ptr noalias %context, i64 %bytes) {{
  %at_free = getelementptr i64, ptr %context, i64 {FREE}
  %at_log = getelementptr i64, ptr %context, i64 {LOG}
  %free = load i64, ptr %at_free
  %log = load i64, ptr %at_log
  %room = sub i64 %log, %free
  %fits = icmp ule i64 %bytes, %room
  br i1 %fits, label %yes, label %no, !prof !0
yes:
  %next = add i64 %free, %bytes
  store i64 %next, ptr %at_free
  %is_address = icmp ne i64 %free, 0
  call void @llvm.assume(i1 %is_address)
  ret i64 %free
no:
  ret i64 0
}}
declare void @llvm.assume(i1)

; An entry of the undo log is an address, a size, and the bytes that were there.
define internal i1 @remember(ptr noalias %context, i64 %address, i64 %bytes) {{
  %at_free = getelementptr i64, ptr %context, i64 {FREE}
  %at_log = getelementptr i64, ptr %context, i64 {LOG}
  %at_young = getelementptr i64, ptr %context, i64 {YOUNG}
  %free = load i64, ptr %at_free
  %young = load i64, ptr %at_young
  %offset = sub i64 %address, %young
  %allocated = sub i64 %free, %young
  %is_young = icmp ult i64 %offset, %allocated
  br i1 %is_young, label %done, label %old
old:
  %log = load i64, ptr %at_log
  %padded = add i64 %bytes, 23
  %size = and i64 %padded, -8
  %entry = sub i64 %log, %size
  %fits = icmp sge i64 %entry, %free
  br i1 %fits, label %write, label %full, !prof !0
write:
  store i64 %entry, ptr %at_log
  %to_address = inttoptr i64 %entry to ptr
  store i64 %address, ptr %to_address
  %to_size = getelementptr i64, ptr %to_address, i64 1
  store i64 %bytes, ptr %to_size
  %to_bytes = getelementptr i64, ptr %to_address, i64 2
  %from = inttoptr i64 %address to ptr
  call void @llvm.memcpy.p0.p0.i64(ptr %to_bytes, ptr %from, i64 %bytes, i1 0)
  br label %done
done:
  ret i1 1
full:
  ret i1 0
}}

!0 = !{{!"branch_weights", i32 2000, i32 1}}
"""


class Memory(Builder):
    def __init__(self, program: Program, function: Any) -> None:
        super().__init__()
        self.program, self.function = program, function

    def need_memory(self, flag: Word) -> None:
        raise NotImplementedError

    def refuse(self, reason: str) -> NoReturn:
        raise NotImplementedError

    def cell(self, kind: Container, name: Hashable) -> Type:
        return kind.cells.read(name, self.function)

    def lift(self, thing: Any) -> Value:
        """A Python object as a value. What may change within it is read from memory."""
        if type(thing) is Value:
            return thing
        kind = leaf_kind(thing)
        if isinstance(kind, Scalar):
            return of(Scalar(kind.cls, kind.cls(thing)))
        if isinstance(kind, Fixed) or type(thing) is type(_is_plain):
            return of(kind or Fixed(thing))
        if (found := parts_of(thing)) and (found[0] is MethodType or _is_plain(found[1])):
            return record(found[0], [self.lift(part) for part in found[1]])
        return self._constant(self.program.constant(thing))

    def binding(self, owner: Any, name: str, read: Callable[[], Any]) -> Value:
        """A global or a class attribute. It is watched from now on."""
        key, thing = (id(owner), name), read()
        self.program.bindings.setdefault(key, (read, thing))
        return self._constant(self.program.constant(thing, key)) if key in self.program.varying else self.lift(thing)

    def _constant(self, index: int) -> Value:
        return self.read_slot(self.cell(self.program.roots, index), self._constants(), 16 * index)

    def _constants(self) -> Word:
        return self.emit(f"load i64, ptr {self.register(CONSTANTS)}")

    def word(self, value: Value) -> Word:
        if value.word is not None:
            return value.word
        if value.parts is not None:
            address = self.allocate(2 * len(value.parts), SLOTS)
            for i, part in enumerate(value.parts):
                self.fill_slot(part, address, 8 + 16 * i)
            return address
        if not is_storable(value.type):
            self.refuse(
                "a generator, or a function defined within another, can't be stored. Make it a list or a method"
            )
        if isinstance(value.kind, Fixed):
            return 0
        if value.cls in TEXTS:
            return self.load(self._constants(), 16 * self.program.constant(value.known) + 8)
        return word_of(value.known)

    def tag(self, value: Value) -> Word:
        return self.program.tag(value.type[0]) if value.tag is None else value.tag

    def boolean(self, flag: Word) -> Value:
        return (TRUE if flag else FALSE) if type(flag) is int else of(BOOL, self.emit(f"zext i1 {flag} to i64"))

    def from_word(self, type_: Type, word: Word, tag: Word = None) -> Value:
        if len(type_) > 1:
            return Value(type_, word, tag)
        kind = type_[0]
        if isinstance(kind, Record) and not kind.repeats:
            parts = tuple(self.read_slot(part, word, 8 + 16 * i) for i, part in enumerate(kind.parts))
            return Value(type_, word, parts=parts)
        return Value(type_, word if self.width(type_) else None)

    def narrow(self, value: Value, type_: Type) -> Value:
        """Where it is known to have one of these of its kinds."""
        return value if len(value.type) == 1 else self.from_word(type_, value.word, value.tag)

    def width(self, type_: Type) -> int:
        if len(type_) != 1:
            return 2 if type_ else 0
        kind = type_[0]
        if isinstance(kind, Record) and not kind.repeats:
            return sum(map(self.width, kind.parts))
        return 0 if isinstance(kind, Fixed) or (isinstance(kind, Scalar) and kind.value is not UNKNOWN) else 1

    def flatten(self, value: Value, type_: Type) -> list[Word]:
        """The registers that hold it as a value of a type at least as wide as its own."""
        if len(type_) > 1:
            return [self.tag(value), self.word(value)]
        kind = type_[0]
        if isinstance(kind, Record) and not kind.repeats:
            return [word for pair in zip(value.parts, kind.parts, strict=True) for word in self.flatten(*pair)]
        return [self.word(value)] if self.width(type_) else []

    def unflatten(self, type_: Type, words: Iterator[Word]) -> Value:
        if len(type_) > 1:
            return Value(type_, tag=next(words), word=next(words))
        kind = type_[0]
        if isinstance(kind, Record) and not kind.repeats:
            return Value(type_, parts=tuple(self.unflatten(part, words) for part in kind.parts))
        return Value(type_, next(words) if self.width(type_) else None)

    def read_slot(self, type_: Type, address: Word, offset: Word = 0) -> Value:
        if not type_:
            self.refuse("it reads from a container in which nothing is ever put")
        tag = self.load(address, offset) if len(type_) > 1 else None
        return self.from_word(type_, self.load(address, self.op("add", offset, 8)), tag)

    def fill_slot(self, value: Value, address: Word, offset: Word = 0) -> None:
        """For an object that this call has made."""
        self.store(self.word(value), address, self.op("add", offset, 8))
        self.store(self.tag(value), address, offset)

    def write_slot(self, value: Value, address: Word, offset: Word = 0) -> None:
        self.remember(self.op("add", address, offset), 16)
        self.fill_slot(value, address, offset)

    def remember(self, address: Word, size: Word) -> None:
        """Before a write, so that the call can be undone."""
        self.need_memory(self.emit(f"call i1 @remember(ptr %context, i64 {address}, i64 {size})"))

    def is_young(self, address: Word) -> Word:
        """Whether this call has made the object there."""
        young, free = (self.emit(f"load i64, ptr {self.register(each)}") for each in (YOUNG, FREE))
        return self.compare("ult", self.op("sub", address, young), self.op("sub", free, young))

    def allocate(self, words: Word, form: int) -> Word:
        size = self.op("mul", words, 8)
        address = self.emit(f"call i64 @allocate(ptr %context, i64 {self.op('add', size, 8)})")
        self.need_memory(self.compare("ne", address, 0))
        self.store(self.op("or", size, form), address)
        return address

    def clear(self, address: Word, size: Word) -> None:
        self.external("llvm.memset.p0.i64", "void", ("ptr", self.pointer(address)), ("i8", 0), ("i64", size), ("i1", 0))

    def move(self, target: Word, source: Word, size: Word) -> None:
        pointers = [("ptr", self.pointer(address)) for address in (target, source)]
        self.external("llvm.memmove.p0.p0.i64", "void", *pointers, ("i64", size), ("i1", 0))


def _is_plain(parts: tuple[Any, ...]) -> bool:
    """Whether a tuple is small enough to keep in registers."""
    return len(parts) <= 12 and sum(len(part) if isinstance(part, tuple) else 1 for part in parts) <= 24
