"""Writes one function of LLVM's text. Every value is an i64, and LLVM sees through the casts."""

import operator
from dataclasses import dataclass, field
from typing import Any

Word = Any
"""A register's name, or an int. Flags are words of one bit."""

_FOLDS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "and": operator.and_, "or": operator.or_}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "or": 0, "shl": 0}
_ORDERS: dict[str, Any] = {"eq": operator.eq, "ne": operator.ne, "slt": operator.lt, "sle": operator.le}
_ORDERS |= {"sgt": operator.gt, "sge": operator.ge, "ult": lambda a, b: a % 2**64 < b % 2**64}


@dataclass(eq=False)
class Block:
    label: str
    phis: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    end: str = "unreachable"


class Builder:
    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.block = self.new_block()
        self.declarations: dict[str, str] = {}
        self._registers = 0

    def new_block(self) -> Block:
        self.blocks.append(block := Block(f"b{len(self.blocks)}"))
        return block

    def name(self) -> str:
        self._registers += 1
        return f"%v{self._registers}"

    def emit(self, instruction: str) -> str:
        self.block.lines.append(f"{(name := self.name())} = {instruction}")
        return name

    def do(self, instruction: str) -> None:
        self.block.lines.append(instruction)

    def op(self, name: str, a: Word, b: Word) -> Word:
        if type(b) is int:
            if type(a) is int and name in _FOLDS:
                return (_FOLDS[name](a, b) + 2**63) % 2**64 - 2**63
            if _NEUTRAL.get(name) == b:
                return a
        return self.emit(f"{name} i64 {a}, {b}")

    def compare(self, order: str, a: Word, b: Word) -> Word:
        if type(a) is int and type(b) is int and order in _ORDERS:
            return int(_ORDERS[order](a, b))
        return self.emit(f"icmp {order} i64 {a}, {b}")

    def both(self, a: Word, b: Word) -> Word:
        return (
            (b if a else 0) if type(a) is int else (a if b else 0) if type(b) is int else self.emit(f"and i1 {a}, {b}")
        )

    def either(self, a: Word, b: Word) -> Word:
        return (
            (1 if a else b) if type(a) is int else (1 if b else a) if type(b) is int else self.emit(f"or i1 {a}, {b}")
        )

    def negate(self, flag: Word) -> Word:
        return 1 - flag if type(flag) is int else self.emit(f"xor i1 {flag}, 1")

    def select(self, flag: Word, yes: Word, no: Word) -> Word:
        if type(flag) is int or yes == no:
            return yes if flag else no
        return self.emit(f"select i1 {flag}, i64 {yes}, i64 {no}")

    def pointer(self, address: Word, offset: Word = 0) -> str:
        base = self.emit(f"inttoptr i64 {address} to ptr")
        return base if offset == 0 else self.emit(f"getelementptr i8, ptr {base}, i64 {offset}")

    def load(self, address: Word, offset: Word = 0) -> str:
        return self.emit(f"load i64, ptr {self.pointer(address, offset)}")

    def store(self, word: Word, address: Word, offset: Word = 0) -> None:
        self.do(f"store i64 {word}, ptr {self.pointer(address, offset)}")

    def register(self, index: int) -> str:
        """A pointer to that word of the context."""
        return self.emit(f"getelementptr i64, ptr %context, i64 {index}")

    def scratch(self, words: list[Word]) -> Word:
        """The address of these words, on the stack."""
        self.blocks[0].phis.append(f"{(name := self.name())} = alloca i64, i32 {len(words)}, align 16")
        address = self.emit(f"ptrtoint ptr {name} to i64")
        for i, word in enumerate(words):
            self.store(word, address, 8 * i)
        return address

    def external(self, name: str, result: str, *arguments: tuple[str, Word], attributes: str = "") -> Word:
        """Calls a function of C's or of LLVM's. Each argument is a pair of its LLVM type and its word."""
        self.declarations[name] = f"declare {result} @{name}({', '.join(kind for kind, _ in arguments)}) {attributes}"
        call = f"call {result} @{name}({', '.join(f'{kind} {word}' for kind, word in arguments)})"
        return self.do(call) if result == "void" else self.emit(call)

    def text(self) -> str:
        return "\n".join("\n".join((f"{b.label}:", *b.phis, *b.lines, b.end)) for b in self.blocks)
