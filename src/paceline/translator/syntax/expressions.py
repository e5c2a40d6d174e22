"""Expressions."""

import ast
import contextlib
import operator
from collections.abc import Callable
from types import FunctionType, GeneratorType
from typing import Any

import numpy as np

from paceline.translator.calls import Inner, apply, call
from paceline.translator.code import Code, Dead, Frame, Path
from paceline.translator.kinds import Container, Fixed, Kind
from paceline.translator.program import RULES, syntax
from paceline.translator.rules.objects import is_instance
from paceline.translator.rules.primitives import flag_of
from paceline.translator.rules.sequences import iterate, keys_of, known_items, new_dict, new_list
from paceline.translator.source import assigned_in, nested_source
from paceline.translator.syntax.names import assign, key_of, look_up, outermost
from paceline.translator.values import NONE, Lazy, Value, record, virtual

_NAMES = {
    "Add": "add",
    "Sub": "sub",
    "Mult": "mul",
    "Div": "truediv",
    "FloorDiv": "floordiv",
    "Mod": "mod",
    "Pow": "pow",
}
_NAMES |= {"LShift": "lshift", "RShift": "rshift", "BitAnd": "and", "BitOr": "or", "BitXor": "xor", "MatMult": "matmul"}
_NAMES |= {"Eq": "eq", "NotEq": "ne", "Lt": "lt", "LtE": "le", "Gt": "gt", "GtE": "ge"}
_NAMES |= {"USub": "neg", "UAdd": "pos", "Invert": "invert", "Not": "not"}
_ONLY_READ = {
    np.array,
    np.asarray,
    np.concatenate,
    np.stack,
    np.hstack,
    np.vstack,
    np.float32,
    np.float64,
    min,
    max,
    sum,
}
"""A list that is written as their first argument can as well be a tuple, whose items keep their own types."""
Branches = tuple[list[Path], list[Path]]


def operator_of(node: ast.AST, prefix: str = "") -> Any:
    return getattr(operator, f"__{prefix}{_NAMES[type(node).__name__]}__")


@syntax(ast.Constant)
def _constant(code: Code, node: ast.Constant) -> Value:
    if type(node.value) is int and 2**63 <= node.value < 2**64 and code.frame.source.is_runtime:
        return code.lift(node.value - 2**64)
    return code.lift(node.value)


@syntax(ast.Attribute)
def _attribute(code: Code, node: ast.Attribute) -> Value:
    return call(code, getattr, code.evaluate(node.value), node.attr)


@syntax(ast.Subscript)
def _subscript(code: Code, node: ast.Subscript) -> Value:
    return call(code, operator.getitem, code.evaluate(node.value), code.evaluate(node.slice))


@syntax(ast.Slice)
def _slice(code: Code, node: ast.Slice) -> Value:
    return record(slice, [code.evaluate(each) if each else NONE for each in (node.lower, node.upper, node.step)])


@syntax(ast.BinOp)
def _binary(code: Code, node: ast.BinOp) -> Value:
    return call(code, operator_of(node.op), code.evaluate(node.left), code.evaluate(node.right))


@syntax(ast.UnaryOp)
def _unary(code: Code, node: ast.UnaryOp) -> Value:
    return call(code, operator_of(node.op), code.evaluate(node.operand))


@syntax(ast.NamedExpr)
def _named(code: Code, node: ast.NamedExpr) -> Value:
    assign(code, node.target, value := code.evaluate(node.value))
    return value


@syntax(ast.BoolOp)
def _boolean(code: Code, node: ast.BoolOp) -> Value:
    def rest(i: int) -> Value:
        value = code.evaluate(node.values[i])
        if i + 1 == len(node.values):
            return value
        if isinstance(node.op, ast.And):
            return code.choose(
                flag_of(code, value), lambda: rest(i + 1), lambda: code.lift(False) if value.cls is bool else value
            )
        present = tuple(kind for kind in value.type if kind.cls is not type(None))
        return code.choose(flag_of(code, value), lambda: code.narrow(value, present), lambda: rest(i + 1))

    return rest(0)


@syntax(ast.Compare)
def _compare(code: Code, node: ast.Compare) -> Value:
    def rest(i: int, left: Value) -> Value:
        op, is_last = node.ops[i], i + 1 == len(node.ops)
        if isinstance(op, ast.In | ast.NotIn):
            right = (evaluate_to_read if is_last else Code.evaluate)(code, node.comparators[i])
            result = call(code, operator.contains, right, left)
        else:
            right = code.evaluate(node.comparators[i])
            result = call(code, operator.is_ if isinstance(op, ast.Is | ast.IsNot) else operator_of(op), left, right)
        if isinstance(op, ast.NotIn | ast.IsNot):
            result = call(code, operator.not_, result)
        return result if is_last else code.choose(flag_of(code, result), lambda: rest(i + 1, right), lambda: result)

    return rest(0, code.evaluate(node.left))


def branch(code: Code, node: ast.expr) -> Branches:
    """The paths on which a condition holds, and those on which it doesn't."""
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        return branch(code, node.operand)[::-1]
    if isinstance(node, ast.BoolOp):
        order = 1 if isinstance(node.op, ast.And) else -1
        going, decided = [code.leave()], []
        for each in node.values:
            if going:
                code.merge(going)
                going, out = branch(code, each)[::order]
                decided += out
        return (going, decided)[::order]  # type: ignore[return-value]
    try:
        paths = code.fork(flag_of(code, code.evaluate(node)))
    except Dead:
        return [], []
    if all(paths):
        _narrow(code, node, paths)
    return paths


def _narrow(code: Code, node: ast.expr, paths: Branches) -> None:
    """After `x is None` or `isinstance(x, ...)`, each path knows more of x."""
    holds: Callable[[Kind], bool | None]
    match node:
        case ast.Compare(ast.Name(name), [ast.Is() | ast.IsNot() as op], [ast.Constant(None)]):
            holds = lambda kind: (kind.cls is type(None)) == isinstance(op, ast.Is)  # noqa: E731
        case ast.Call(ast.Name("isinstance"), [ast.Name(name), classes]) if not any(
            isinstance(n, ast.Call) for n in ast.walk(classes)
        ):
            code.merge(paths[0])
            is_builtin, wanted = code.evaluate(node.func).known is isinstance, code.evaluate(classes).known
            paths[0][:] = [code.leave()]
            holds = lambda kind: is_instance(kind.cls, wanted) if is_builtin else None  # noqa: E731
        case _:
            return
    for (path,), outcome in zip(paths, (True, False), strict=True):
        key = key_of(code.frame, name)
        if key in path.variables and (
            kinds := tuple(k for k in path.variables[key].type if holds(k) in (outcome, None))
        ):
            code.block = path.block
            path.variables[key] = code.narrow(path.variables[key], kinds)
            path.block = code.block


@syntax(ast.IfExp)
def _conditional(code: Code, node: ast.IfExp) -> Value:
    yes, no = branch(code, node.test)
    return code.merge(
        code.follow(yes, lambda: code.evaluate(node.body)) + code.follow(no, lambda: code.evaluate(node.orelse))
    )


def _items(code: Code, nodes: list[ast.expr]) -> list[Value] | Value:
    """The items, or a list of them if their number isn't known."""
    items: list[Value] = []
    for i, node in enumerate(nodes):
        if not isinstance(node, ast.Starred):
            items.append(code.evaluate(node))
        elif (value := code.evaluate(node.value)).kind and (known := known_items(code, value)) is not None:
            items += known
        else:
            made = new_list(code, items)
            call(code, list.extend, made, value)
            later = _items(code, nodes[i + 1 :])
            call(code, list.extend, made, record(tuple, later) if isinstance(later, list) else later)
            return made
    return items


@syntax(ast.Tuple)
def _tuple(code: Code, node: ast.Tuple | ast.List) -> Value:
    items = _items(code, node.elts)
    return record(tuple, items) if isinstance(items, list) else call(code, tuple, items)


@syntax(ast.List)
def _list(code: Code, node: ast.List) -> Value:
    items = _items(code, node.elts)
    return new_list(code, items) if isinstance(items, list) else items


def evaluate_to_read(code: Code, node: ast.expr) -> Value:
    return _tuple(code, node) if isinstance(node, ast.List) else code.evaluate(node)


@syntax(ast.Set)
def _set(code: Code, node: ast.Set) -> Value:
    items = _tuple(code, node)
    with contextlib.suppress(ValueError):  # Python makes a frozen set of constants, which can change the order
        if len(node.elts) > 2 and ast.literal_eval(node):
            items = call(code, frozenset, items)
    return call(code, set, items)


@syntax(ast.Dict)
def _dict(code: Code, node: ast.Dict) -> Value:
    pairs: list[tuple[Value, Value]] = []
    made = None
    for key, each in zip(node.keys, node.values, strict=True):
        if key is None:
            made = made or new_dict(code, pairs)
            call(code, dict.update, made, code.evaluate(each))
        elif made is None:
            pairs.append((code.evaluate(key), code.evaluate(each)))
        else:
            call(code, operator.setitem, made, code.evaluate(key), code.evaluate(each))
    return made or new_dict(code, pairs)


@syntax(ast.GeneratorExp)
def _generator(code: Code, node: Any) -> Value:
    parent, first = code.frame, evaluate_to_read(code, node.generators[0].iter)
    names = frozenset().union(*(assigned_in(each.target) for each in node.generators))

    def run(on_yield: Callable[[Value], None]) -> None:
        caller = code.frame
        frame = Frame(code.place(node), parent.source, parent.function, names, caller, parent, node=node)

        def level(i: int) -> None:
            if i == len(node.generators):
                is_pair = isinstance(node, ast.DictComp)
                item = (
                    record(tuple, [code.evaluate(node.key), code.evaluate(node.value)])
                    if is_pair
                    else code.evaluate(node.elt)
                )
                with code.within(caller):
                    return on_yield(item)
            clause = node.generators[i]

            def body(item: Value) -> None:
                with code.within(frame):
                    assign(code, clause.target, item)
                    yes, no = branch(code, ast.BoolOp(ast.And(), clause.ifs))
                    paths = code.follow(yes, lambda: level(i + 1)) + no
                    for path in paths:
                        for name in assigned_in(clause.target):
                            path.variables.pop((frame.number, name), None)
                    code.merge(paths)

            return iterate(code, evaluate_to_read(code, clause.iter) if i else first, body)

        with code.within(frame):
            level(0)

    return virtual(GeneratorType, Lazy(run, code.depth))


@syntax(ast.ListComp, ast.SetComp, ast.DictComp)
def _comprehension(code: Code, node: ast.expr) -> Value:
    return call(code, {ast.ListComp: list, ast.SetComp: set, ast.DictComp: dict}[type(node)], _generator(code, node))


@syntax(ast.Lambda)
def inner_function(code: Code, node: Any) -> Value:
    declared = node.args
    last = (declared.posonlyargs + declared.args)[::-1][: len(declared.defaults)][::-1]
    pairs = zip([*last, *declared.kwonlyargs], [*declared.defaults, *declared.kw_defaults], strict=True)
    defaults = {parameter.arg: code.evaluate(default) for parameter, default in pairs if default}
    return virtual(FunctionType, Inner(nested_source(node, code.frame.source.file), code.frame, defaults))


@syntax(ast.Yield)
def _yield(code: Code, node: ast.Yield) -> Value:
    code.frame.on_yield(code.evaluate(node.value) if node.value else NONE)  # type: ignore[misc]
    return NONE


@syntax(ast.YieldFrom)
def _yield_from(code: Code, node: ast.YieldFrom) -> Value:
    iterate(code, code.evaluate(node.value), code.frame.on_yield)  # type: ignore[arg-type]
    return NONE


@syntax(ast.JoinedStr)
def _formatted(code: Code, node: ast.JoinedStr) -> Value:
    text = code.lift("")
    for each in node.values:
        text = call(code, operator.add, text, code.evaluate(each))
    return text


@syntax(ast.FormattedValue)
def _field(code: Code, node: ast.FormattedValue) -> Value:
    value = code.evaluate(node.value)
    if node.conversion != -1:
        value = call(code, {"s": str, "r": repr, "a": ascii}[chr(node.conversion)], value)
    return call(code, format, value, code.evaluate(node.format_spec) if node.format_spec else "")


@syntax(ast.Call)
def _call(code: Code, node: ast.Call) -> Value:
    if not isinstance(node.func, ast.Attribute):
        return _call_value(code, node, code.evaluate(node.func))
    owner, name = code.evaluate(node.func.value), node.func.attr
    if owner.kind is not None:
        return _call_value(code, node, call(code, getattr, owner, name))
    arguments = _arguments(code, node, code.evaluate)
    return code.split([owner], lambda one: apply(code, call(code, getattr, one, name), *arguments))


def _call_value(code: Code, node: ast.Call, callee: Value) -> Value:
    function = callee.parts[0] if callee.parts else callee
    known = function.known if isinstance(function.kind, Fixed) else None
    if known is super:
        frame = outermost(code.frame)
        after, receiver = map(code.evaluate, node.args) if node.args else (look_up(code, "__class__"), frame.receiver)
        return virtual(super, (after.known, receiver))
    if (known, "unevaluated") in RULES:  # such as print, whose arguments needn't compile
        return RULES[known, "unevaluated"](code, node, callee) or NONE
    return apply(
        code,
        callee,
        *_arguments(code, node, (lambda n: evaluate_to_read(code, n)) if known in _ONLY_READ else code.evaluate),
    )


def _arguments(code: Code, node: ast.Call, evaluate_first: Any) -> tuple[list[Value], dict[str, Value]]:
    is_plain = bool(node.args) and not isinstance(node.args[0], ast.Starred)
    given = [evaluate_first(node.args[0])] if is_plain else []
    rest = _items(code, node.args[is_plain:])
    if not isinstance(rest, list):
        rest = _spread(code, rest, node)
    keywords = {}
    for keyword in node.keywords:
        value = code.evaluate(keyword.value)
        if keyword.arg is not None:
            keywords[keyword.arg] = value
        elif value.cls is not dict or not isinstance(value.kind, Container) or (keys := keys_of(code, value)) is None:
            code.refuse("** needs a dict that always has the same keys")
        else:
            keywords |= {key: call(code, operator.getitem, value, key) for key in keys}
    return given + rest, keywords


def _spread(code: Code, items: Value, node: ast.Call) -> list[Value]:
    """Arguments whose number isn't known, which `zip` takes as they are. Otherwise they are taken to be a pair."""
    if isinstance(node.func, ast.Name) and code.evaluate(node.func).known is zip and len(node.args) == 1:
        return [virtual(ast.Starred, items)]
    count = len(node.args) + 1
    code.assume(
        code.compare("eq", code.word(call(code, len, items)), count - (not isinstance(node.args[0], ast.Starred))),
        "* needs a tuple, or a list that always has the same length",
    )
    return [call(code, operator.getitem, items, i) for i in range(count - (not isinstance(node.args[0], ast.Starred)))]
