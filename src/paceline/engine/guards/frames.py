"""Shows the operands of the instruction that a traced frame is about to run. Python itself shows only its variables."""

import dis
import functools
import itertools
import sys
from _ctypes import PyObj_FromPtr
from ctypes import POINTER, c_size_t, cast
from types import CodeType, FrameType
from typing import Any, NamedTuple

# In words, where CPython's `_PyInterpreterFrame` has its function, and its variables followed by its stack.
_LAYOUTS = {(3, 11): (0, 9), (3, 12): (2, 9), (3, 13): (2, 9), (3, 14): (2, 10)}
_FUNCTION, _VARIABLES = _LAYOUTS.get(sys.version_info[:2], (0, 0))
IS_SUPPORTED = _VARIABLES > 0 and object.__basicsize__ == 16  # not on 32 bits, nor without the GIL

_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_CATCHING, _PASSING_ON = ("CHECK_EXC_MATCH", "CHECK_EG_MATCH", "POP_EXCEPT"), ("RERAISE", "WITH_EXCEPT_START")


class Instruction(NamedTuple):
    name: str
    argument: Any
    """A name, or else a number, such as the slot of a cell."""
    top: int
    """The slot after the last operand."""
    effect: int
    is_in_try: bool
    """An `except` clause could catch what it raises."""
    successors: tuple[int, ...]
    """The offsets at which the code can go on."""


class Slots:
    """A running frame's variables, followed by its stack."""

    def __init__(self, frame: FrameType) -> None:
        self._words = cast(cast(id(frame), POINTER(c_size_t))[3], POINTER(c_size_t))

    def function(self) -> Any:
        return PyObj_FromPtr(self._words[_FUNCTION] & ~1)

    def take(self, start: int, end: int) -> list[Any]:
        """Without the empty slots. Since Python 3.14, the lowest bit marks a borrowed reference."""
        return [PyObj_FromPtr(word & ~1) for word in self._words[_VARIABLES + start : _VARIABLES + end] if word > 1]

    def newborn(self, slot: int) -> int:
        """The id of what is in `slot` if nothing else refers to it, or else 0."""
        address = self._words[_VARIABLES + slot]
        return address if address and not address & 1 and c_size_t.from_address(address).value == 1 else 0


def own_variables(code: CodeType) -> list[str]:
    """In the order of their slots. Those of enclosing functions follow."""
    return [*dict.fromkeys(code.co_varnames + code.co_cellvars)]


@functools.lru_cache(maxsize=4096)
def decode(code: CodeType) -> dict[int, Instruction]:
    """The instructions by their offsets. The height of the stack at each follows from the paths that lead there."""
    bytecode: Any = dis.Bytecode(code)
    listing = list(bytecode)
    position = {each.offset: i for i, each in enumerate(listing)}
    handlers = {x: entry.target for entry in bytecode.exception_entries for x in range(entry.start, entry.end, 2)}

    @functools.cache
    def catches(handler: int | None) -> bool:
        if handler is None:
            return False
        names = (each.opname for each in itertools.islice(listing, position[handler], None))
        is_except = (
            next(names) == "PUSH_EXC_INFO" and next(x for x in names if x in _CATCHING + _PASSING_ON) in _CATCHING
        )
        return is_except or catches(handlers.get(handler))

    decoded: dict[int, Instruction] = {}
    base = len(own_variables(code)) + len(code.co_freevars)
    pending = [(0, base), *((x.target, base + x.depth + x.lasti + 1) for x in bytecode.exception_entries)]
    while pending:
        offset, top = pending.pop()
        if offset in decoded:
            continue
        # An instruction with a long argument is announced at its prefix.
        each = next(x for x in itertools.islice(listing, position[offset], None) if x.opname != "EXTENDED_ARG")
        name = "BINARY_SUBSCR" if (each.opname, each.argrepr) == ("BINARY_OP", "[]") else each.opname
        argument, effect = each.argval if each.opcode in dis.hasname else each.arg, _effect(each, jump=False)
        ways = [] if name.startswith(_ENDS) else [(listing[position[each.offset] + 1].offset, top + effect)]
        ways += [(each.argval, top + _effect(each, jump=True))] if each.opcode in dis.hasjrel else []
        instruction = Instruction(
            name, argument, top, effect, catches(handlers.get(each.offset)), (*(x for x, _ in ways),)
        )
        decoded.update(dict.fromkeys(range(offset, each.offset + 1, 2), instruction))
        pending += ways
    return decoded


def _effect(instruction: dis.Instruction, jump: bool) -> int:
    """As `dis.stack_effect`, which in some versions books a change on the instruction beside the one that makes it."""
    if instruction.opname in ("PRECALL", "RETURN_GENERATOR"):
        return instruction.opname == "RETURN_GENERATOR"
    if instruction.opname == "CALL":
        return -1 - (instruction.arg or 0)
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)
