"""Calls: by a rule, inlined, or of a function that is compiled once for each set of argument types."""

import ast
import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import FunctionType, GeneratorType, MethodType
from typing import Any

from paceline.translator.code import Code, Dead, Frame, is_users
from paceline.translator.kinds import (
    UNKNOWN,
    Container,
    Fixed,
    TooDeep,
    Type,
    is_storable,
    join,
    name_of,
    signature,
    without_values,
)
from paceline.translator.layout import DEPTH, FIRST_SITE, SITE_BITS
from paceline.translator.program import LIBRARY, PURE, RULES, Cause, Program
from paceline.translator.source import NoSource, Source, is_foreign, source_of
from paceline.translator.survey import load_support
from paceline.translator.values import NONE, Lazy, Value, record, virtual

MAX_INLINING, MAX_RECURSION, MAX_FUNCTIONS, MAX_ROUNDS = 40, 800, 5000, 200
_OTHER_ARGUMENTS = "the function doesn't compile with these arguments. Use its plainest form"
Arguments = dict[str, Any]


def rule(*originals: Any, split: bool = True) -> Callable[[Any], Any]:
    """Registers what writes the code for these functions. With `split`, each argument that it gets has one kind.

    With no originals, the rule is a primitive, for the library to call by its name.
    """

    def register(function: Any) -> Any:
        function.splits, function.parameters = split, inspect.signature(function)
        RULES.update(dict.fromkeys([*originals, function], function))
        return function

    return register


@dataclass
class Inner:
    """A function defined within the one being translated."""

    source: Source
    parent: Frame
    defaults: dict[str, Value]


class Function:
    """A Python function, compiled for these types of its parameters."""

    def __init__(self, program: Program, source: Source, original: Any, parameters: dict[str, Type]) -> None:
        self.program, self.source, self.original, self.parameters = program, source, original, parameters
        self.name = f"f{len(program.functions)}"
        self.outcome = Container(Function)
        self.is_stale, self.is_recursive, self.allocates = True, False, False
        self.places: dict[Hashable, int] = {}
        self.loops: dict[int, Any] = {}
        self.containers: dict[int, Container] = {}
        self.callees: dict[Function, None] = {}
        self.declarations: dict[str, str] = {}
        self.text = self.result_form = ""

    def update(self) -> None:
        self.program.active.append(self)
        try:
            for _ in range(MAX_ROUNDS):
                if not self.is_stale:
                    return
                self.is_stale, self.callees = False, {}
                self._translate()
            raise TooDeep
        finally:
            self.program.active.pop()

    def _translate(self) -> None:
        code = Code(self.program, self)
        code.frame = frame = Frame(0, self.source, self.original, self.source.names | set(self.parameters))
        names = [f"%a{i}" for i in range(sum(map(code.width, self.parameters.values())))]
        words = iter(names)
        arguments = {name: code.unflatten(type_, words) for name, type_ in self.parameters.items()}
        returned = None
        with contextlib.suppress(Dead):
            self._change_depth(code, 1)
            result = _run(code, frame, arguments)
            self._change_depth(code, -1)
            if is_storable(result.type):
                self.outcome.widen("result", result.type)
                returned = code.flatten(result, self.outcome.cells.types["result"])
            else:
                self.program.inlined.add(self.source)
                self.outcome.widen("inlined", (Fixed(None),))
        self.result_form = form = _result_form(code.width(self.outcome.cells.types.get("result", ())))
        if returned is not None:
            _return(code, form, [0, *returned])
        if code.failures:
            code.block = code.failure
            status = code.emit(f"phi i64 {', '.join(f'[{word}, %{label}]' for word, label in code.failures)}")
            _return(code, form, [status])
        parameters = ", ".join(["ptr noalias %context", *(f"i64 {name}" for name in names)])
        self.text = f"define internal fastcc {form} @{self.name}({parameters}) nounwind {{\n{code.text()}\n}}"
        self.declarations = code.declarations

    def _change_depth(self, code: Code, step: int) -> None:
        if self.is_recursive:
            depth = code.op("add", code.emit(f"load i64, ptr {code.register(DEPTH)}"), step)
            code.assume(code.compare("slt", depth, MAX_RECURSION), "the recursion is too deep", Cause.ERROR)
            code.do(f"store i64 {depth}, ptr {code.register(DEPTH)}")


def _result_form(width: int) -> str:
    return "{" + ", ".join(["i64"] * (width + 1)) + "}"


def _return(code: Code, form: str, words: list[Any]) -> None:
    packed = "undef"
    for i, word in enumerate(words):
        packed = code.emit(f"insertvalue {form} {packed}, i64 {word}, {i}")
    code.block.end = f"ret {form} {packed}"


def specialize(program: Program, source: Source, original: Any, parameters: dict[str, Type]) -> Function:
    # In a recursion the types are joined, or each level might bring new ones.
    outer = [each for each in program.active if each.source is source and each.parameters.keys() == parameters.keys()]
    if len(outer) >= (1 if is_users(source) else 4):
        parameters = {name: join(outer[-1].parameters[name], type_) for name, type_ in parameters.items()}
    key = source, None if "#closure" in parameters else original, *parameters, *map(signature, parameters.values())
    if key not in program.functions:
        if len(program.functions) > MAX_FUNCTIONS:
            raise TooDeep
        program.functions[key] = Function(program, source, original, parameters)
    function = program.functions[key]
    if function not in program.active:
        function.update()
    elif not function.is_recursive:
        function.is_recursive = function.is_stale = True
    return function


def call(code: Code, callee: Any, /, *arguments: Any, **keywords: Any) -> Value:
    """Each of them is a value or a Python object."""
    lifted = {name: code.lift(each) for name, each in keywords.items()}
    return apply(code, code.lift(callee), [code.lift(each) for each in arguments], lifted)


def apply(code: Code, callee: Value, arguments: list[Value], keywords: dict[str, Value]) -> Value:
    kind = callee.kind
    if isinstance(kind, Fixed):
        return _apply_known(code, kind.value, arguments, keywords)
    if kind is None:
        return code.split([callee], lambda one: apply(code, one, arguments, keywords))
    if kind.cls is MethodType:
        return apply(code, callee.parts[0], [callee.parts[1], *arguments], keywords)
    if isinstance(callee.virtual, Inner):
        return _call_inner(code, callee.virtual, arguments, keywords)
    if isinstance(kind, Container) and kind.function is not None:
        return _call_python(code, kind.function, arguments, keywords, callee)
    return apply(code, call(code, getattr, callee, "__call__"), arguments, keywords)


def _apply_known(code: Code, callee: Any, arguments: list[Value], keywords: dict[str, Value]) -> Value:
    load_support(callee)
    if callee in PURE and not any(each.known is UNKNOWN for each in (*arguments, *keywords.values())):
        with contextlib.suppress(Exception):  # the rule then raises it where it belongs
            result = callee(*(each.known for each in arguments), **{name: v.known for name, v in keywords.items()})
            if not isinstance(result, list):
                return code.lift(result)
    if callee in RULES:
        return _apply_rule(code, RULES[callee], arguments, keywords)
    if callee in LIBRARY:
        return _apply_known(code, LIBRARY[callee], arguments, keywords)
    if isinstance(callee, FunctionType) and hasattr(callee, "registry") and arguments:  # functools.singledispatch
        return code.split(arguments[:1], lambda x: call(code, callee.dispatch(x.cls), x, *arguments[1:], **keywords))  # type: ignore[attr-defined]
    if isinstance(callee, FunctionType) and not is_foreign(callee):
        return _call_python(code, callee, arguments, keywords, None)
    for cls in type(callee).__mro__:  # such as any ufunc, or any class
        if (cls, "call") in RULES:
            return _apply_rule(code, RULES[cls, "call"], [Value((Fixed(callee),)), *arguments], keywords)
    return code.refuse(f"{name_of(callee)} isn't among the functions that compile")


def _apply_rule(code: Code, function: Any, arguments: list[Value], keywords: dict[str, Value]) -> Value:
    if not _accepts(function, len(arguments), tuple(keywords)):
        code.refuse(_OTHER_ARGUMENTS)
    if not function.splits:
        return function(code, *arguments, **keywords) or NONE

    def one_case(*values: Value) -> Value:
        return function(code, *values[: len(arguments)], **dict(zip(keywords, values[len(arguments) :], strict=True)))

    return code.split([*arguments, *keywords.values()], one_case)


@functools.cache
def _accepts(function: Any, count: int, names: tuple[str, ...]) -> bool:
    try:
        function.parameters.bind(None, *[None] * count, **dict.fromkeys(names))
    except TypeError:
        return False
    return True


def _bind(code: Code, source: Source, given: list[Value], keywords: dict[str, Value], default: Any) -> Arguments:
    """`default` gives a parameter's value from its name and its position among the last, or None."""
    declared: ast.arguments = source.node.args
    positional = [each.arg for each in declared.posonlyargs + declared.args]
    named = [each.arg for each in declared.args + declared.kwonlyargs]
    bound = dict(zip(positional, given, strict=False))
    others = {name: value for name, value in keywords.items() if name not in named}
    fits = (declared.vararg or len(given) <= len(positional)) and (declared.kwarg or not others)
    fits = fits and not bound.keys() & (keywords.keys() - others.keys())
    for i, name in enumerate([*positional, *(each.arg for each in declared.kwonlyargs)]):
        if name not in bound and fits:
            place = i - len(positional) if i < len(positional) else None
            bound[name] = keywords[name] if name in keywords and name in named else default(name, place)
            fits = bound[name] is not None
    if not fits:
        code.refuse(_OTHER_ARGUMENTS)
    if declared.vararg:
        bound[declared.vararg.arg] = record(tuple, given[len(positional) :])
    if declared.kwarg:
        bound[declared.kwarg.arg] = call(code, dict, **others)
    return bound


def _call_python(code: Code, function: Any, given: list[Value], keywords: Arguments, closure: Value | None) -> Value:
    try:
        source = source_of(function)
    except NoSource as error:
        code.refuse(str(error))

    def default(name: str, place: int | None) -> Value | None:
        defaults = getattr(function, field := "__kwdefaults__" if place is None else "__defaults__")
        if not defaults or (name not in defaults if place is None else -place > len(defaults)):
            return None
        if closure is None:
            return code.lift(defaults[name if place is None else place])
        return call(code, RULES["item"], call(code, RULES["own"], closure, field), name if place is None else place)

    arguments = _bind(code, source, given, keywords, default) | ({} if closure is None else {"#closure": closure})
    return _enter(code, source, function, arguments, None)


def _call_inner(code: Code, inner: Inner, given: list[Value], keywords: Arguments) -> Value:
    source, parent = inner.source, inner.parent
    arguments = _bind(code, source, given, keywords, lambda name, _: inner.defaults.get(name))
    if source.name not in source.used or source.nonlocals or source.is_generator:
        return _enter(code, source, parent.function, arguments, parent)
    # One that calls itself can't be inlined, so it gets the variables that it reads as further arguments.
    for name in sorted(source.used - source.names - {source.name}):
        scope: Frame | None = parent
        while scope is not None and name not in scope.names:
            scope = scope.parent
        if scope is not None and (scope.number, name) in code.variables:
            arguments[name] = code.variables[scope.number, name]
    if not all(is_storable(each.type) for each in arguments.values()) or parent.closure is not None:
        code.refuse("a recursive inner function can't use another. Make them methods")
    return _call_compiled(code, source, parent.function, arguments | {"#recursive": NONE}) or NONE


def _enter(code: Code, source: Source, function: Any, arguments: Arguments, parent: Frame | None) -> Value:
    if source.is_generator:
        return virtual(
            GeneratorType, Lazy(functools.partial(_inline, code, source, function, arguments, parent), code.depth)
        )
    is_catching = any(paths is not None for frame in code.frame.callers() for _, paths in frame.handlers)
    is_open = sum(frame.source is source for frame in code.frame.callers())
    if parent or not all(is_storable(each.type) for each in arguments.values()) or (is_catching and not is_open):
        return _inline(code, source, function, arguments, parent)
    if source not in code.program.inlined or is_open > 3:
        result = _call_compiled(code, source, function, arguments)
        if result is not None:
            return result
    return _inline(code, source, function, arguments, parent)


def _inline(code: Code, source: Source, function: Any, arguments: Arguments, parent: Any, on_yield: Any = None) -> Any:
    if sum(1 for _ in code.frame.callers()) > MAX_INLINING:
        code.refuse("a generator or an inner function calls itself. Use a loop or a method")
    number = code.place(
        (source, *(kind.variant for each in arguments.values() for kind in each.type[:1] if is_storable((kind,))))
    )
    caller = code.frame
    frame = Frame(number, source, function, source.names, caller, parent)

    def resume_consumer(value: Value) -> None:
        with code.within(caller):
            on_yield(value)

    frame.on_yield = on_yield and resume_consumer
    with code.within(frame):
        return _run(code, frame, arguments)


def _run(code: Code, frame: Frame, arguments: Arguments) -> Value:
    frames = code.open_frames()
    frame.closure, frame.receiver = arguments.get("#closure"), next(iter(arguments.values()), None)
    code.variables |= {(frame.number, name): value for name, value in arguments.items() if name[0] != "#"}
    if "#recursive" in arguments:
        frame.names |= {frame.source.name}
        frame.passed_on = frame.names - frame.source.names
        code.variables[frame.number, frame.source.name] = virtual(FunctionType, Inner(frame.source, frame, {}))
    with contextlib.suppress(Dead):
        code.execute(frame.source.body)
        frame.returns.append(code.leave(NONE))
    if len(frame.returns) > 1:
        code.keep_only(frozenset(), frame.returns)
    result = code.merge(frame.returns, frames)
    if is_storable(result.type):  # or it may still read the frame's variables
        code.keep_only(frozenset())
    return result


def _call_compiled(code: Code, source: Source, original: Any, arguments: Arguments) -> Value | None:
    """None if it turns out that the function must be inlined."""
    keeps_numbers = source.is_library and not source.is_runtime  # such as an axis
    types = {name: each.type if keeps_numbers else without_values(each.type) for name, each in arguments.items()}
    function = specialize(code.program, source, original, types)
    # Each line of the user's should get containers of its own kind, though the library makes them.
    if function.allocates and source.is_library and not function.is_recursive and source not in code.program.inlined:
        code.program.inlined.add(source)
        return None
    if code.cell(function.outcome, "inlined"):
        return None
    code.function.callees[function] = None
    words = [word for name, each in arguments.items() for word in code.flatten(each, function.parameters[name])]
    type_ = code.cell(function.outcome, "result")
    form = _result_form(code.width(type_))
    packed = code.emit(
        f"call fastcc {form} @{function.name}({', '.join(['ptr %context', *(f'i64 {w}' for w in words)])})"
    )
    status = reported = code.emit(f"extractvalue {form} {packed}, 0")
    if not is_users(source) and (site := code.site(Cause.UNKNOWN, "")).file:
        lacks_line = code.compare("ult", code.op("sub", status, FIRST_SITE), 2**SITE_BITS - FIRST_SITE)
        reported = code.select(lacks_line, code.op("or", status, code.program.status(site) << SITE_BITS), status)
    code.fail_unless(code.compare("eq", status, 0) if type_ else 0, reported)
    return code.unflatten(
        type_, (code.emit(f"extractvalue {form} {packed}, {i + 1}") for i in range(code.width(type_)))
    )
