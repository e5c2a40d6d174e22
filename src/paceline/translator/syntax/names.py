"""Variables: a function's own, those of the functions around it, and globals."""

import ast
import builtins
import functools
import operator

from paceline.translator.calls import call
from paceline.translator.code import Code, Frame, Key
from paceline.translator.kinds import ABSENT, MISSING
from paceline.translator.program import RULES, syntax
from paceline.translator.rules.sequences import unpack
from paceline.translator.values import UNBOUND, UNUSABLE, Value, record


def key_of(frame: Frame | None, name: str) -> Key | None:
    while frame is not None and name not in frame.names:
        frame = frame.parent
    return None if frame is None else (frame.number, name)


def outermost(frame: Frame) -> Frame:
    return frame if frame.parent is None else outermost(frame.parent)


@syntax(ast.Name)
def _name(code: Code, node: ast.Name) -> Value:
    return look_up(code, node.id)


def look_up(code: Code, name: str) -> Value:
    if (key := key_of(code.frame, name)) is not None:
        return _local(code, key)
    frame = outermost(code.frame)
    function = frame.function
    if name in function.__code__.co_freevars:
        if frame.closure is not None:
            return call(code, RULES["own"], frame.closure, name)
        cell = function.__closure__[function.__code__.co_freevars.index(name)]
        if frame.source.is_library or name == "__class__":
            return code.lift(cell.cell_contents)
        return code.binding(cell, name, functools.partial(getattr, cell, "cell_contents"))
    if name not in (namespace := function.__globals__):
        return code.lift(getattr(builtins, name)) if hasattr(builtins, name) else code.throw(NameError)
    if frame.source.is_library:
        return code.lift(namespace[name])
    return code.binding(namespace, name, functools.partial(namespace.get, name, MISSING))


def _local(code: Code, key: Key) -> Value:
    value = code.variables.get(key, UNBOUND)
    if value is UNUSABLE:
        code.refuse(
            f"{key[1]} is a generator or an inner function that differs by the way here. Use a list or a method"
        )
    if ABSENT not in value.type:
        return value
    bound = tuple(kind for kind in value.type if kind is not ABSENT)
    code.require(code.compare("ne", code.tag(value), code.program.tag(ABSENT)) if bound else 0, UnboundLocalError)
    return code.narrow(value, bound)


def bind(code: Code, name: str, value: Value) -> None:
    if (key := key_of(code.frame, name)) is None:
        code.refuse(f"it assigns to {name}, which lives outside the object. Keep what changes in attributes")
    code.variables[key] = value


def assign(code: Code, target: ast.expr, value: Value) -> None:
    if isinstance(target, ast.Name):
        bind(code, target.id, value)
    elif isinstance(target, ast.Attribute):
        call(code, setattr, code.evaluate(target.value), target.attr, value)
    elif isinstance(target, ast.Subscript):
        call(code, operator.setitem, code.evaluate(target.value), code.evaluate(target.slice), value)
    elif isinstance(target, ast.Tuple | ast.List):
        parts = code.split([value], lambda one: record(tuple, _parts_for(code, target.elts, one)))
        for each, part in zip(target.elts, parts.parts, strict=True):
            assign(code, each.value if isinstance(each, ast.Starred) else each, part)


def _parts_for(code: Code, targets: list[ast.expr], value: Value) -> list[Value]:
    star = next((i for i, each in enumerate(targets) if isinstance(each, ast.Starred)), None)
    if star is None:
        return unpack(code, value, len(targets))
    after, items = len(targets) - star - 1, call(code, list, value)
    code.require(code.compare("sge", code.word(call(code, len, items)), star + after), ValueError)
    indices = [*range(star), slice(star, -after or None), *range(-after, 0)]
    whole = value if value.parts is not None and issubclass(value.cls, tuple) else items
    return [call(code, operator.getitem, items if isinstance(index, slice) else whole, index) for index in indices]
