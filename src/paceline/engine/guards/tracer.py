"""Follows a recorded call through Python, instruction by instruction, to find all that it reads.

An instruction that isn't listed here, or any failure on the way, makes the call not understood.
"""

import contextlib
import functools
import inspect
import re
import sys
from collections.abc import Callable
from types import CellType, FrameType, FunctionType, GeneratorType
from typing import Any

import torch
from torch import Tensor

from paceline.engine.guards import frames
from paceline.engine.guards.calls import Calls, Consumer
from paceline.engine.guards.known import Role, is_in_torch, role_of
from paceline.engine.guards.reads import NotUnderstood, Reads
from paceline.engine.guards.stamps import ABSENT
from paceline.engine.internals import get_frame
from paceline.engine.places import place

MAX_STEPS = 100_000

_HARMLESS = re.compile(
    r"BUILD_|CHECK_E|CLEANUP_THROW|COPY|END_|JUMP_(BACK|FOR)WARD|KW_NAMES|LIST_(APPEND|TO_TUPLE)|MAKE_|MAP_ADD|NOP"
    r"|LOAD_(ASSERTION_ERROR|CLOSURE|COMMON_CONSTANT|CONST|SMALL_INT)|(LOAD|STORE|DELETE)_FAST|NOT_TAKEN|POP_.*_NONE"
    r"|POP_(EXCEPT|ITER|TOP)|PRECALL|PUSH_|RAISE_VARARGS|RERAISE|RESUME|RETURN_|SEND|SET_(ADD|FUNCTION_ATTRIBUTE)"
    r"|SWAP|WITH_EXCEPT_START|YIELD_VALUE"
)
"""Instructions that only move objects about."""
_TESTING = re.compile(r".*JUMP.*_IF_(TRUE|FALSE)|TO_BOOL|UNARY_NOT")
_ITERATING = re.compile(r"GET_(YIELD_FROM_)?ITER|GET_LEN|UNPACK_|LIST_EXTEND|SET_UPDATE|DICT_|MATCH_(MAPPING|SEQUENCE)")
_COMPUTING = re.compile(r"BINARY_OP|COMPARE_OP|UNARY_|FORMAT_|CONVERT_VALUE|CALL_INTRINSIC_1")
_MAKING = ("BUILD_", "BINARY_", "CALL", "GET_", "MAKE_FUNCTION", "UNARY_", "COMPARE_OP", "LOAD_ATTR", "FOR_", "UNPACK_")
"""These may leave new objects on the stack."""
_LOST = "could not be followed, perhaps because another thread ran the same code,"
_RAISED = frames.Instruction("RAISED", None, 0, 0, False, ())
_CELL = vars(CellType)["cell_contents"]
_FUNCTION_PARTS = [vars(FunctionType)[name] for name in ("__code__", "__defaults__", "__kwdefaults__")]


def enter(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """A call that is traced like any other, whatever kind of object `function` is."""
    return function(*args, **kwargs)


class Tracer:
    def __init__(self, reads: Reads, refuse: Callable[[str, bool], None], inputs: list[Tensor]) -> None:
        """`refuse` gets the obstacle, and whether it may be a one-off."""
        self.reads, self.calls, self.input_ids = reads, Calls(reads), {*map(id, inputs)}
        self.catching: set[_Frame] = set()
        """The frames of users' code that would catch an error raised now."""
        self.steps = 0
        """The instructions of users' code since the last operation."""
        self._refuse = refuse
        self._followed_code: set[int] = set()
        self.is_importing = self._is_sealed = self._has_stopped = False

    def run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if not frames.IS_SUPPORTED:
            self._refuse(f"its guards can't be found on this build of Python {sys.version.split()[0]}", False)
            return function(*args, **kwargs)
        self.reads.fresh.add(id(kwargs))
        outer, get_frame().f_trace_opcodes = sys.gettrace(), True  # without this, Python 3.12 sends no opcodes
        sys.settrace(None if self._has_stopped else self._on_call)
        try:
            return enter(function, args, kwargs)
        finally:
            sys.settrace(outer)
            if not self._followed_code:
                self._refuse("it was called from a debugger or a profiler", True)

    def stop(self) -> None:
        """The rest of the call runs at full speed."""
        self._has_stopped = True
        if sys.gettrace() == self._on_call:
            sys.settrace(None)

    def fail(self, error: Exception, frame: FrameType) -> None:
        if isinstance(error, NotUnderstood):  # within a library, that may only be to fill a cache
            self._refuse(f"it {error} at {place()}", role_of(frame.f_code.co_filename) is Role.LIBRARY)
        else:
            self._refuse(f"the search for its guards failed at {place()} ({type(error).__name__}: {error})", False)

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        # Since Python 3.13, a frame that runs without this turns it off for all frames of the same code.
        frame.f_trace_opcodes = id(frame.f_code) in self._followed_code
        if self._is_sealed:
            return None
        frame.f_trace_lines, path = False, frame.f_code.co_filename
        role = Role.USERS if frame.f_code is enter.__code__ else role_of(path)
        if role is Role.SEALED:
            self.is_importing = path.startswith("<frozen importlib")
            return self._seal()
        try:
            if frame.f_trace is None and (role is not Role.OPERATION or is_in_torch(path)):  # not a resumed generator
                arguments, caller = self._arguments(frame), _caller_of(frame)
                if arguments and arguments[-1] is frame.f_back:  # a signal's handler, which is no part of the call
                    return self._seal()
                if role is Role.OPERATION:
                    self.calls.use_all(arguments if caller else ())
                elif role is Role.USERS or caller or self._is_callback(frame, arguments):
                    frame.f_trace = _Frame(self, frame, role)
                    frame.f_trace_opcodes = True
                    self._followed_code.add(id(frame.f_code))
        except Exception as error:
            self.fail(error, frame)
        return frame.f_trace

    def _is_callback(self, frame: FrameType, arguments: list[Any]) -> bool:
        """Whether library code that an operation calls works on what it was given, and isn't just part of it."""
        is_handed_over = frame.f_code in self.calls.handed_over or any(map(self.reads.has_met, arguments[:1]))
        return is_handed_over or frame.f_code.co_filename == torch.random.__file__

    def _seal(self, _: Any = None, event: str = "call", __: Any = None) -> Any:
        """The trace function of a frame within which nothing is followed."""
        if event == "return":
            self.is_importing = False
        self._is_sealed = event != "return"
        return self._seal

    def _arguments(self, frame: FrameType) -> list[Any]:
        """Of a frame that is about to start. It also notes the objects that were made for that frame."""
        code, slots, fresh = frame.f_code, frames.Slots(frame), self.reads.fresh
        has_dict = bool(code.co_flags & inspect.CO_VARKEYWORDS)
        count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARARGS) + has_dict
        values = slots.take(0, count)
        for slot, name in enumerate(frames.own_variables(code) if code.co_cellvars else ()):
            for cell in slots.take(slot, slot + 1) if name in code.co_cellvars else ():
                fresh.add(id(cell))
                if slot < count:
                    values[slot] = cell.cell_contents
        if has_dict:
            fresh.add(id(values[-1]))
        # Its object is new, unless someone calls `__init__` by name, or a `__new__` in Python chose that object.
        is_constructing = code.co_name == "__init__" and values and self.calls.callee != id(slots.function())
        if is_constructing and not isinstance(type(values[0]).__new__, FunctionType):
            fresh.add(id(values[0]))
        return values


class _Frame:
    """The trace function of one frame."""

    def __init__(self, tracer: Tracer, frame: FrameType, role: Role) -> None:
        self._tracer, self._reads, self._calls = tracer, tracer.reads, tracer.calls
        self._slots, self._instructions = frames.Slots(frame), frames.decode(frame.f_code)
        self._is_users, self._is_in_with = role is Role.USERS, False
        self._last: frames.Instruction | None = None
        self.consume: Consumer = None
        if id(function := self._slots.function()) not in self._reads.fresh:
            for part in _FUNCTION_PARTS:
                if part.__get__(function) is not None:  # this call needs no default that isn't there
                    value = self._reads.field(function, part, f"{function.__qualname__}.{part.__name__}")
                    self._calls.use(value if type(value) is dict else None, deep=False)

    def __call__(self, frame: FrameType, event: str, result: Any) -> Any:
        try:
            if event == "opcode":
                self._before(frame, self._instructions[frame.f_lasti])
            elif event == "exception":
                self._last, (_, error, _) = _RAISED, result
                if not self._reads.has_met(error):  # a guard on it would keep its traceback's tensors alive
                    self._reads.fresh.add(id(error))
            else:
                self._leave(frame, result)
        except Exception as failure:
            self._tracer.fail(failure, frame)
        return self

    def _before(self, frame: FrameType, instruction: frames.Instruction) -> None:
        if (last := self._last) and frame.f_lasti not in last.successors and not self._leads_to(last, instruction):
            raise NotUnderstood(_LOST)
        if last and last.name.startswith(_MAKING) and instruction.top == last.top + last.effect:
            first = last.top if last.name.startswith("UNPACK_") else instruction.top
            self._reads.fresh.update(map(self._slots.newborn, range(first - 1, instruction.top)))
        if self._is_users:
            self._tracer.steps += 1
            if self._tracer.steps > MAX_STEPS:
                raise NotUnderstood(f"runs over {MAX_STEPS:,} Python instructions between two operations")
            catching = self._tracer.catching
            (catching.add if instruction.is_in_try or self._is_in_with else catching.discard)(self)
        self._last, self.consume = instruction, None
        if not _is_harmless(instruction.name):
            self.consume = self._follow(frame, *instruction[:4])

    def _leads_to(self, last: frames.Instruction, instruction: frames.Instruction) -> bool:
        """Whether Python has left out only harmless instructions between the two."""
        reached = [*last.successors]
        for offset in reached:
            if _is_harmless((each := self._instructions[offset]).name):
                reached += set(each.successors).difference(reached)
        has_raised = not last.successors
        return has_raised or last is instruction or any(self._instructions[x] is instruction for x in reached)

    def _leave(self, frame: FrameType, result: Any) -> None:
        if self._last is None or (result is not None and not self._last.name.startswith(("RETURN_", "YIELD_"))):
            raise NotUnderstood(_LOST)
        if self._last.name != "YIELD_VALUE":
            self._tracer.catching.discard(self)
        if (caller := _caller_of(frame)) is None:  # PyTorch has called it, or the engine
            self._calls.use(None if frame.f_code is enter.__code__ else result)
        elif caller.consume:
            caller.consume(result)

    def _follow(self, frame: FrameType, name: str, argument: Any, top: int, effect: int) -> Consumer:
        reads, calls = self._reads, self._calls

        def operands(count: int) -> list[Any]:
            return self._slots.take(top - count, top)

        match name:
            case "LOAD_ATTR" | "LOAD_METHOD" | "IMPORT_FROM":
                calls.get_attribute(operands(1)[0], argument)
            case "LOAD_GLOBAL" | "STORE_GLOBAL" | "DELETE_GLOBAL":
                if reads.entry(frame.f_globals, argument, f"the global {argument}") is ABSENT:
                    reads.entry(frame.f_builtins, argument, f"the builtin {argument}")
            case "CALL" | "CALL_KW":
                function, *args = self._slots.take(top + effect - 1, top - (name == "CALL_KW"))
                return calls.call(function, args)
            case "CALL_FUNCTION_EX":
                return self._call_unpacking(*operands(1 - effect))
            case "LOAD_DEREF" | "STORE_DEREF" | "DELETE_DEREF":
                (cell,), own = self._slots.take(argument, argument + 1), frames.own_variables(frame.f_code)
                if argument < len(own):
                    reads.fresh.add(id(cell))
                else:
                    reads.field(cell, _CELL, f"the variable {frame.f_code.co_freevars[argument - len(own)]}")
            case "STORE_ATTR" | "DELETE_ATTR":
                *value, owner = operands(-effect)
                calls.set_attribute(owner, argument, *value)
            case "LOAD_SUPER_ATTR":
                _, cls, owner = operands(3)
                reads.inherited(cls, owner, argument)
            case "BINARY_SUBSCR" | "DELETE_SUBSCR":
                return calls.item("__getitem__" if name == "BINARY_SUBSCR" else "__delitem__", *operands(2))
            case "STORE_SUBSCR":
                value, container, key = operands(3)
                return calls.item("__setitem__", container, key, value)
            case "CONTAINS_OP":
                return calls.item("__contains__", *reversed(operands(2)))
            case "IS_OP":
                self._compare_identities(*operands(2))
            case "FOR_ITER":
                return None if type(*operands(1)) is GeneratorType else calls.use
            case "BEFORE_WITH" | "LOAD_SPECIAL":
                self._enter_block(*operands(1))
            case "IMPORT_NAME":
                reads.entry(sys.modules, argument.partition(".")[0], f"the module {argument}")
                reads.entry(sys.modules, argument, f"the module {argument}")
            case "MATCH_CLASS":
                subject, cls, names = operands(3)
                reads.class_of(subject)
                for attribute in (*getattr(cls, "__match_args__", ())[:argument], *names):
                    calls.get_attribute(subject, attribute)
            case "BINARY_SLICE" | "STORE_SLICE" | "MATCH_KEYS":
                return calls.use_all(operands(2 if name == "MATCH_KEYS" else 3 + (name == "STORE_SLICE")), deep=False)
            case _ if _TESTING.match(name):
                calls.truth(*operands(1))
            case _ if _ITERATING.match(name):
                return calls.use_all(operands(1), deep=False)
            case _ if _COMPUTING.match(name):
                return calls.use_all(operands(1 - effect))
            case _:
                raise NotUnderstood(f"uses Python's instruction {name}")
        return None

    def _call_unpacking(self, function: Any, args: Any, kwargs: Any = None) -> Consumer:
        keywords = self._reads.contents(kwargs)[len(kwargs) :] if kwargs else ()
        if type(args) in (tuple, list):
            return self._calls.call(function, [*self._reads.contents(args), *keywords])
        self._calls.call(function, keywords)
        return self._calls.use_all([args])

    def _compare_identities(self, *pair: Any) -> None:
        are_inputs = [id(each) in self._tracer.input_ids for each in pair]
        if any(are_inputs) and any(isinstance(each, Tensor) and not self._reads.is_fresh(each) for each in pair):
            raise NotUnderstood("asks whether an argument is some other tensor")  # it only gets a copy

    def _enter_block(self, manager: Any) -> None:
        self._calls.use(manager, deep=False)
        code = getattr(self._reads.class_attribute(type(manager), "__exit__"), "__code__", None)
        is_users = code is not None and role_of(code.co_filename) is Role.USERS
        self._is_in_with |= is_users or isinstance(manager, contextlib.suppress | contextlib.ExitStack)


def _caller_of(frame: FrameType) -> _Frame | None:
    caller = frame.f_back and frame.f_back.f_trace
    return caller if isinstance(caller, _Frame) else None


@functools.cache
def _is_harmless(name: str) -> bool:
    return bool(_HARMLESS.match(name))
