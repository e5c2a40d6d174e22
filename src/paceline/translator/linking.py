"""Translates a function and all that it calls until no type changes, and puts the results together."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from paceline.translator.calls import MAX_ROUNDS, Function, call, rule, specialize
from paceline.translator.code import Code
from paceline.translator.kinds import INT, TooDeep
from paceline.translator.layout import SUBJECTS
from paceline.translator.memory import HELPERS
from paceline.translator.program import Program
from paceline.translator.source import source_of
from paceline.translator.values import Value

_STACK = 20_000


@contextlib.contextmanager
def deep_stack() -> Iterator[None]:
    """Each call that is being translated takes dozens of Python's frames."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, _STACK))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


@rule()
def _call_on_subject(code: Code, index: Value) -> None:
    program, table = code.program, code.emit(f"load i64, ptr {code.register(SUBJECTS)}")
    subject = code.read_slot(code.cell(program.roots, "subject"), table, code.op("mul", code.word(index), 16))
    call(code, code.cell(program.roots, "function")[0].value, subject)  # type: ignore[attr-defined]


def on_subject(index: int) -> None:
    _call_on_subject(index)


def entry_for(program: Program, function: Any) -> Function:
    """`function` takes one integer."""
    return specialize(program, source_of(function), function, {function.__code__.co_varnames[0]: (INT,)})


def reachable(entry: Function) -> list[Function]:
    found = {entry: None}
    for function in (waiting := [entry]):
        waiting += [callee for callee in function.callees if callee not in found]
        found.update(function.callees)
    return list(found)


def is_stale(entry: Function) -> bool:
    return any(function.is_stale for function in reachable(entry))


def update(entry: Function) -> None:
    for _ in range(MAX_ROUNDS):
        if not is_stale(entry):
            return
        for function in reachable(entry):
            function.update()
    raise TooDeep


def link(entries: dict[str, Function], gives_status: bool) -> str:
    """Each entry becomes `int64 name(context, int64)`, which gives either its status or its result."""
    functions = list({function: None for entry in entries.values() for function in reachable(entry)})
    parts = [HELPERS, *{text: None for function in functions for text in function.declarations.values()}]
    for name, entry in entries.items():
        form, index = entry.result_form, 0 if gives_status else 1
        parts.append(
            f"define i64 @{name}(ptr %context, i64 %argument) {{\n"
            f"%result = call fastcc {form} @{entry.name}(ptr %context, i64 %argument)\n"
            + (
                f"%word = extractvalue {form} %result, {index}\nret i64 %word\n}}"
                if form.count("i64") > index
                else "ret i64 0\n}"
            )
        )
    return "\n".join([*parts, *(function.text for function in functions)])
