"""What reaches outside the program: printing and logging, which are left to Python, and clocks."""

import ast
import ctypes
import functools
import logging
import sys
import time
import warnings
from typing import Any

from paceline.translator.calls import rule
from paceline.translator.code import Code
from paceline.translator.layout import READINGS, SKEW
from paceline.translator.program import RULES, Cause, link_c
from paceline.translator.rules.numbers import from_real
from paceline.translator.values import Value

_PURE_CALLS = {"format", "str", "repr", "len", "int", "float", "round"}


def leave_as_chore(reason: str, *functions: Any) -> None:
    for function in functions:
        RULES[function, "unevaluated"] = lambda code, *_: code.refuse(reason, Cause.CHORE)


leave_as_chore("it prints. Do that less often, or only under a flag such as self.verbose", print)
leave_as_chore("it warns. Do that only once", warnings.warn)


def in_python() -> None:
    """Does nothing. Compiled code that gets here leaves its whole call to Python."""


@rule(in_python)
def _in_python(code: Code) -> None:
    code.refuse("it is left to Python", Cause.ERROR)


def _log(level: int, code: Code, node: ast.Call, callee: Value) -> None:
    logger = callee.parts[1].known if callee.parts else logging.getLogger()
    is_enabled = code.binding(logger, f"level {level}", functools.partial(logger.isEnabledFor, level))
    calls = [each.func for each in ast.walk(node) if isinstance(each, ast.Call) and each is not node]
    if not all(getattr(each, "id", getattr(each, "attr", "")) in _PURE_CALLS for each in calls):
        code.refuse("it logs the result of a call. Put that in a variable first", Cause.CHORE)
    code.assume(code.compare("eq", code.word(is_enabled), 0), "it logs. Raise the logger's level", Cause.CHORE)


for _name in ("debug", "info", "warning", "error"):
    for _owner in (logging, logging.Logger):
        RULES[getattr(_owner, _name), "unevaluated"] = functools.partial(_log, getattr(logging, _name.upper()))


def _clock(function: Any, identifier: int) -> None:
    def read(code: Code) -> Value:
        cell = code.scratch([0, 0])
        code.external("c.clock_gettime", "i32", ("i32", identifier), ("i64", cell))
        readings = code.op("add", code.emit(f"load i64, ptr {code.register(READINGS)}"), 1)
        code.do(f"store i64 {readings}, ptr {code.register(READINGS)}")
        seconds = code.op(
            "add", code.load(cell), code.op("mul", readings, code.emit(f"load i64, ptr {code.register(SKEW)}"))
        )
        nanoseconds = code.op("add", code.op("mul", seconds, 10**9), code.load(cell, 8))
        return from_real(code, code.emit(f"fdiv double {code.emit(f'sitofp i64 {nanoseconds} to double')}, 1.0e9"))

    if abs(time.clock_gettime(identifier) - function()) < 0.5:
        rule(function)(read)


if sys.platform != "win32":
    link_c(ctypes.CDLL(None), "c.", "clock_gettime")
    _clock(time.time, time.CLOCK_REALTIME)
    for _function in (time.perf_counter, time.monotonic):
        _clock(_function, getattr(time, "CLOCK_UPTIME_RAW", time.CLOCK_MONOTONIC))
