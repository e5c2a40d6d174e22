"""Statements."""

import ast
import contextlib
import operator
import sys
from typing import Any

import numpy as np

from paceline.translator.calls import call
from paceline.translator.code import Code, Dead, Path
from paceline.translator.layout import FUEL
from paceline.translator.program import Cause, syntax
from paceline.translator.rules.primitives import known
from paceline.translator.rules.sequences import iterate
from paceline.translator.source import assigned_in
from paceline.translator.syntax.expressions import branch, evaluate_to_read, inner_function, operator_of
from paceline.translator.syntax.names import assign, bind, key_of, look_up
from paceline.translator.values import NONE, UNBOUND, UNUSABLE, Value


@syntax(ast.Pass, ast.Global, ast.Nonlocal)
def _nothing(code: Code, node: ast.stmt) -> None:
    pass


@syntax(ast.Expr)
def _expression(code: Code, node: ast.Expr) -> None:
    if not isinstance(node.value, ast.Constant):
        code.evaluate(node.value)


@syntax(ast.Assign, ast.AnnAssign)
def _assign(code: Code, node: Any) -> None:
    if node.value is not None:
        value = code.evaluate(node.value)
        for target in getattr(node, "targets", None) or [node.target]:
            assign(code, target, value)


@syntax(ast.AugAssign)
def _update(code: Code, node: ast.AugAssign) -> None:
    target, op = node.target, operator_of(node.op, "i")
    if isinstance(target, ast.Name):
        return bind(code, target.id, call(code, op, look_up(code, target.id), code.evaluate(node.value)))
    owner = code.evaluate(target.value)
    is_attribute = isinstance(target, ast.Attribute)
    get, put = (getattr, setattr) if is_attribute else (operator.getitem, operator.setitem)
    key = target.attr if isinstance(target, ast.Attribute) else code.evaluate(target.slice)
    call(code, put, owner, key, call(code, op, call(code, get, owner, key), code.evaluate(node.value)))
    return None


@syntax(ast.Delete)
def _delete(code: Code, node: ast.Delete) -> None:
    for target in node.targets:
        if isinstance(target, ast.Subscript):
            call(code, operator.delitem, code.evaluate(target.value), code.evaluate(target.slice))
        elif isinstance(target, ast.Name):
            bind(code, target.id, UNBOUND)
        else:
            code.refuse("an attribute can't be deleted. Set it to None")


@syntax(ast.FunctionDef)
def _define(code: Code, node: ast.FunctionDef) -> None:
    if node.decorator_list:
        code.refuse("an inner function can't have a decorator")
    bind(code, node.name, inner_function(code, node))


@syntax(ast.Import, ast.ImportFrom)
def _import(code: Code, node: ast.Import | ast.ImportFrom) -> None:
    for alias in node.names:
        name = alias.name if isinstance(node, ast.Import) else node.module
        if name not in sys.modules or (isinstance(node, ast.ImportFrom) and node.level):
            code.refuse("import it at the top of the file")
        module = sys.modules[name if alias.asname or isinstance(node, ast.ImportFrom) else name.partition(".")[0]]
        value = code.lift(module) if isinstance(node, ast.Import) else call(code, getattr, module, alias.name)
        bind(code, alias.asname or alias.name.partition(".")[0], value)


@syntax(ast.Return)
def _return(code: Code, node: ast.Return) -> None:
    result = code.evaluate(node.value) if node.value else NONE
    code.frame.returns.append(code.leave(result))
    raise Dead


def _rejoin(code: Code, node: ast.stmt, paths: list[Path], frames: set[int] | None = None) -> None:
    code.keep_only(code.frame.source.needed_after.get(node), paths)
    code.merge(paths, frames)


@syntax(ast.If)
def _if(code: Code, node: ast.If) -> None:
    yes, no = branch(code, node.test)
    paths = code.follow(yes, lambda: code.execute(node.body)) + code.follow(no, lambda: code.execute(node.orelse))
    _rejoin(code, node, paths)


@syntax(ast.Match)
def _match(code: Code, node: ast.Match) -> None:
    subject, going, done = code.evaluate(node.subject), [code.leave()], []
    for case in node.cases:
        if going:
            code.merge(going)
            yes, going = _matches(code, case.pattern, subject)
            if case.guard and yes:
                code.merge(yes)
                yes, no = branch(code, case.guard)
                going += no
            done += code.follow(yes, lambda case=case: code.execute(case.body))  # type: ignore[misc]
    _rejoin(code, node, done + going)


def _matches(code: Code, pattern: ast.pattern, subject: Value) -> tuple[list[Path], list[Path]]:
    if isinstance(pattern, ast.MatchAs) and pattern.pattern is None:
        if pattern.name:
            bind(code, pattern.name, subject)
        return code.fork(1)
    if isinstance(pattern, ast.MatchValue | ast.MatchSingleton):
        if isinstance(pattern, ast.MatchValue):
            test = call(code, operator.eq, subject, code.evaluate(pattern.value))
        else:
            test = call(code, operator.is_, subject, pattern.value)
        return code.fork(code.compare("ne", code.word(call(code, bool, test)), 0))
    if isinstance(pattern, ast.MatchOr):
        order, pairs = -1, [(each, subject) for each in pattern.patterns]
    elif (
        isinstance(pattern, ast.MatchSequence)
        and subject.cls is tuple
        and len(subject.parts or ()) == len(pattern.patterns)
    ):
        order, pairs = 1, list(zip(pattern.patterns, subject.parts, strict=True))
    else:
        code.refuse("only values, names, tuples and | are supported as patterns")
    going, decided = [code.leave()], []
    for pair in pairs:
        if going:
            code.merge(going)
            going, out = _matches(code, *pair)[::order]
            decided += out
    return (going, decided)[::order]  # type: ignore[return-value]


def _assigned(code: Code, node: ast.stmt) -> list[Any]:
    return [key for name in assigned_in(node) if (key := key_of(code.frame, name))]


def _one_round(code: Code, node: ast.For | ast.While, breaks: list[Path]) -> None:
    frame = code.frame
    continues: list[Path] = []
    frame.loops.append((breaks, continues))
    try:
        paths = code.follow([code.leave()], lambda: code.execute(node.body)) + continues
    finally:
        frame.loops.pop()
    code.keep_only(frame.source.needed_by_loop.get(node), paths)
    code.merge(paths)


@syntax(ast.For)
def _for(code: Code, node: ast.For) -> None:
    items, frame = evaluate_to_read(code, node.iter), code.frame
    code.keep_only(frame.source.needed_by_loop.get(node))
    frames = code.open_frames()
    breaks: list[Path] = []

    def body(item: Value) -> None:
        producing, code.assigned = code.assigned, outer
        try:
            with code.within(frame):
                assign(code, node.target, item)
                _one_round(code, node, breaks)
        finally:
            code.assigned = producing

    outer, code.assigned = code.assigned, [*code.assigned, _assigned(code, node)]
    finished = code.follow([code.leave()], lambda: iterate(code, items, body))
    code.assigned = outer
    _rejoin(code, node, code.follow(finished, lambda: code.execute(node.orelse)) + breaks, frames)


@syntax(ast.While)
def _while(code: Code, node: ast.While) -> None:
    finished: list[Path] = []
    breaks: list[Path] = []

    def one_round() -> None:
        if not code.frame.source.is_library:  # so that Ctrl-C can end a loop that never does
            fuel = code.op("sub", code.emit(f"load i64, ptr {code.register(FUEL)}"), 1)
            code.assume(code.compare("sgt", fuel, 0), "this loop doesn't seem to end", Cause.ERROR)
            code.do(f"store i64 {fuel}, ptr {code.register(FUEL)}")
        yes, no = branch(code, node.test)
        finished.extend(no)
        code.merge(yes)
        _one_round(code, node, breaks)

    code.keep_only(code.frame.source.needed_by_loop.get(node))
    code.loop(_assigned(code, node), one_round)
    _rejoin(code, node, code.follow(finished, lambda: code.execute(node.orelse)) + breaks)


@syntax(ast.Break, ast.Continue)
def _jump(code: Code, node: ast.stmt) -> None:
    code.frame.loops[-1][isinstance(node, ast.Continue)].append(code.leave())
    raise Dead


@syntax(ast.Assert)
def _assert(code: Code, node: ast.Assert) -> None:
    if not sys.flags.optimize:
        yes, no = branch(code, node.test)
        code.follow(no, lambda: _raise_with(code, AssertionError, [node.msg]))
        code.merge(yes)


@syntax(ast.Raise)
def _raise(code: Code, node: ast.Raise) -> None:
    raised = node.exc
    cls = code.evaluate(raised.func if isinstance(raised, ast.Call) else raised).known if raised else None
    if not (isinstance(cls, type) and issubclass(cls, BaseException)):
        code.refuse("it raises an exception", Cause.ERROR)
    _raise_with(code, cls, [*raised.args, *raised.keywords] if isinstance(raised, ast.Call) else [])


def _raise_with(code: Code, cls: type[BaseException], arguments: list[Any]) -> None:
    """The arguments aren't translated. If they might do something, the exception is left to Python."""
    if any(isinstance(each, ast.Call) for argument in arguments if argument for each in ast.walk(argument)):
        code.refuse(f"it raises {cls.__name__}", Cause.ERROR)
    code.throw(cls)


@syntax(ast.Try)
def _try(code: Code, node: ast.Try) -> None:
    frame, frames = code.frame, code.open_frames()
    jumps = (ast.Return, ast.Break, ast.Continue, ast.Yield)
    if node.finalbody and any(isinstance(each, jumps) for each in ast.walk(node)):
        code.refuse("a try with a finally can't be left by return, break or continue")
    caught = [
        (known(code, code.evaluate(each.type), "an exception") if each.type else BaseException, [])
        for each in node.handlers
    ]  # type: ignore[var-annotated]
    outer = frame.handlers
    guarded = [*outer, (BaseException, None)] if node.finalbody else outer
    frame.handlers = [*guarded, *reversed(caught)]
    paths = code.follow([code.leave()], lambda: code.execute(node.body))
    frame.handlers = guarded
    paths = code.follow(paths, lambda: code.execute(node.orelse))
    for handler, (_, raising) in zip(node.handlers, caught, strict=True):
        with contextlib.suppress(Dead):
            code.merge(raising, frames)
            if handler.name:
                bind(code, handler.name, UNUSABLE)
            code.execute(handler.body)
            paths.append(code.leave())
    frame.handlers = outer
    code.merge(paths, frames)
    code.execute(node.finalbody)


@syntax(ast.With)
def _with(code: Code, node: ast.With) -> None:
    match node.items:
        case [ast.withitem(ast.Call(function, [], keywords), None)] if code.evaluate(function).known is np.errstate:
            if all(code.evaluate(each.value).known == "ignore" for each in keywords):
                code.execute(node.body)
                return
    code.refuse("`with` isn't supported")
