"""The few operations on raw memory and on types from which the runtime and the library are written."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from paceline.translator.builder import Word
from paceline.translator.calls import call, rule
from paceline.translator.code import Code
from paceline.translator.kinds import FLOAT, INT, UNKNOWN, YES, Container, Record, Scalar
from paceline.translator.layout import CHARACTERS, ENTRIES, HASH, POINTER_TAG, RAW, SHARED, SLOTS
from paceline.translator.program import Cause
from paceline.translator.values import Value, integer, of, record


def new_container(code: Code, cls: Any, slots: int) -> Value:
    kind = code.function.containers.setdefault(code.place(cls), Container(cls))
    code.function.allocates = True
    kind.widen("#born", YES)
    code.clear(code.op("add", address := code.allocate(2 * slots, SLOTS), 8), 16 * slots)
    return of(kind, address)


def new_collection(code: Code, cls: Any) -> Value:
    collection = new_container(code, cls, 4)
    code.store(POINTER_TAG, collection.word, ENTRIES - 8)
    return collection


def note_write(code: Code, owner: Value) -> None:
    owner.kind.widen("#written", YES)
    if code.cell(owner.kind, "#shared"):
        code.assume(
            code.compare("eq", code.op("and", code.load(owner.word), SHARED), 0),
            f"it changes a {owner.cls.__name__} that is global, or that other copies can reach. Give each its own",
        )


def flag_of(code: Code, value: Value) -> Word:
    return code.compare("ne", code.word(value if value.cls is bool else call(code, bool, value)), 0)


def known(code: Code, value: Value, what: str) -> Any:
    if value.known is UNKNOWN:
        code.refuse(f"{what} must be a constant")
    return value.known


@rule()
def new(code: Code, cls: Value) -> Value:
    """An empty list, dict or set, with no entries."""
    return new_collection(code, cls.known)


@rule()
def writes(code: Code, owner: Value, fact: Value | None = None) -> None:
    """Says that the container is changed, and that a fact such as "#length" no longer holds."""
    note_write(code, owner)
    if fact is not None:
        owner.kind.widen(fact.known, (INT if fact.known == "#length" else Scalar(tuple),))


@rule()
def has_length(code: Code, owner: Value, length: Value) -> None:
    """Says how long a new list is."""
    owner.kind.widen("#length", (Scalar(int, length.known),))


@rule()
def inherits(code: Code, heir: Value, other: Value, *names: Value) -> None:
    """Says that the heir's cells of these names, or all of them, may hold what the other's do."""
    cells: dict[Hashable, Any] = {each.known: code.cell(other.kind, each.known) for each in names}
    for name, type_ in (cells or other.kind.cells.read_all(code.function)).items():
        if name not in ("#shared", "#written"):
            heir.kind.widen(name, type_)


@rule()
def get_slot(code: Code, owner: Value, cell: Value, address: Value) -> Value:
    return code.read_slot(code.cell(owner.kind, cell.known), code.word(address))


@rule(split=False)
def put_slot(code: Code, owner: Value, cell: Value, address: Value, value: Value) -> None:
    code.write_slot(value, code.word(address))
    owner.kind.widen(cell.known, value.type)


@rule()
def new_memory(code: Code, words: Value, form: Value) -> Value:
    """The address of an object of that many words, all zero."""
    address = code.allocate(code.word(words), form.known if form.known is not UNKNOWN else code.word(form))
    code.clear(code.op("add", address, 8), code.op("mul", code.word(words), 8))
    return integer(address)


@rule()
def new_text(code: Code, cls: Value, length: Value) -> Value:
    address = code.allocate(code.op("add", code.word(length), CHARACTERS // 8 - 1), RAW)
    code.store(-1, address, HASH)
    return of(Scalar(cls.known), address)


@rule()
def tuple_at(code: Code, items: Value, address: Value) -> Value:
    """The slots at that address, as a tuple of what the list holds."""
    return of(Record(tuple, (code.cell(items.kind, "item"),), repeats=True), code.word(address))


@rule()
def address(code: Code, value: Value) -> Value:
    return integer(code.word(value))


@rule()
def bits_as_float(code: Code, word: Value) -> Value:
    return of(FLOAT, code.word(word))


@rule()
def peek(code: Code, at: Value, size: Value | None = None) -> Value:
    """A word, or that many bytes as an unsigned number."""
    if size is None:
        return integer(code.load(code.word(at)))
    narrow = code.emit(f"load i{8 * size.known}, ptr {code.pointer(code.word(at))}")
    return integer(code.emit(f"zext i{8 * size.known} {narrow} to i64"))


@rule()
def poke(code: Code, at: Value, word: Value, size: Value | None = None) -> None:
    """Without an entry in the undo log."""
    if size is None:
        return code.store(code.word(word), code.word(at))
    narrow = code.emit(f"trunc i64 {code.word(word)} to i{8 * size.known}")
    return code.do(f"store i{8 * size.known} {narrow}, ptr {code.pointer(code.word(at))}")


@rule()
def remember(code: Code, at: Value, size: Value) -> None:
    code.remember(code.word(at), code.word(size))


@rule()
def move(code: Code, target: Value, source: Value, size: Value) -> None:
    code.move(code.word(target), code.word(source), code.word(size))


@rule()
def scratch(code: Code, *words: Value) -> Value:
    """The address of these words, until the function returns."""
    return integer(code.scratch([code.word(each) for each in words]))


@rule()
def shift_right(code: Code, word: Value, bits: Value) -> Value:
    """As an unsigned number."""
    return integer(code.op("lshr", code.word(word), code.word(bits)))


@rule()
def high_product(code: Code, a: Value, b: Value) -> Value:
    """The upper half of the product of two unsigned words."""
    x, y = (code.emit(f"zext i64 {code.word(each)} to i128") for each in (a, b))
    high = code.emit(f"lshr i128 {code.emit(f'mul i128 {x}, {y}')}, 64")
    return integer(code.emit(f"trunc i128 {high} to i64"))


@rule()
def get_register(code: Code, index: Value) -> Value:
    return integer(code.emit(f"load i64, ptr {code.register(index.known)}"))


@rule()
def set_register(code: Code, index: Value, word: Value) -> None:
    code.do(f"store i64 {code.word(word)}, ptr {code.register(index.known)}")


@rule()
def call_entry(code: Code, function: Value, argument: Value) -> Value:
    pointer = code.pointer(code.word(function))
    return integer(code.emit(f"call i64 {pointer}(ptr %context, i64 {code.word(argument)})"))


@rule()
def call_c(code: Code, name: Value, result: Value, *arguments: Value) -> Value | None:
    """Calls one of the SYMBOLS. Floats are passed as doubles, and all else as words."""
    pairs = [
        ("double", code.emit(f"bitcast i64 {code.word(each)} to double"))
        if each.cls is float
        else ("i64", code.word(each))
        for each in arguments
    ]
    form = {float: "double", np.float32: "float", int: "i64", None: "void"}[result.known]
    word = code.external(name.known, form, *pairs)
    if form == "float":
        word = code.emit(f"fpext float {word} to double")
    if form in ("float", "double"):
        word = code.emit(f"bitcast double {word} to i64")
    return word and of(Scalar(result.known), word)


@rule()
def address_of_c(code: Code, name: Value) -> Value:
    code.declarations[name.known] = f"declare void @{name.known}()"
    return integer(code.emit(f"ptrtoint ptr @{name.known} to i64"))


@rule(split=False)
def make_record(code: Code, cls: Value, *parts: Value) -> Value:
    return record(cls.known, parts)


@rule()
def part(code: Code, whole: Value, index: Value) -> Value:
    return whole.parts[index.known]


@rule()
def tabulate(code: Code, count: Value, function: Value) -> Value:
    """`tuple(map(function, range(count)))`, with its length known."""
    return record(tuple, [call(code, function, i) for i in range(known(code, count, "the number of dimensions"))])


@rule(split=False)
def is_known(code: Code, value: Value) -> Value:
    return code.lift(value.known is not UNKNOWN)


@rule(split=False)
def for_each_kind(code: Code, function: Value, /, *arguments: Value, **keywords: Value) -> Value:
    """Calls the function with each positional argument narrowed to one kind."""
    return code.split(list(arguments), lambda *narrowed: call(code, function, *narrowed, **keywords))


@rule()
def unsupported(code: Code, reason: Value) -> None:
    code.refuse(reason.known)


@rule()
def chore(code: Code, reason: Value) -> None:
    code.refuse(reason.known, Cause.CHORE)


@rule()
def leave_to_python(code: Code) -> None:
    """Where Python raises or warns in some way that isn't spelt out here."""
    code.refuse("these values are a special case that only Python handles", Cause.ERROR)
