"""A function's syntax tree, and what follows from it alone: its variables, and where each is still needed."""

import ast
import functools
import linecache
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

_HERE = Path(__file__).parent
LIBRARY_FOLDERS = [_HERE]
"""Code in these has globals that never change, and messages quote its caller."""
_FUNCTIONS = (ast.FunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_LIBRARIES = {
    "numpy",
    "pandas",
    "scipy",
    "torch",
    "jax",
    "numba",
    "matplotlib",
    "pygame",
    "PIL",
    "cv2",
    "mujoco",
    "Box2D",
}
_FOREIGN = (sys.stdlib_module_names | _LIBRARIES) - {"random", "__main__"}
Names = frozenset[str]


class NoSource(Exception):
    """Says why."""


def is_foreign(thing: Any) -> bool:
    """Whether a function or class belongs to a library whose insides aren't for translating."""
    name = getattr(thing, "__module__", None) or "builtins"
    top = name.partition(".")[0]
    if top in _LIBRARIES or top not in _FOREIGN:
        return top in _LIBRARIES
    file = getattr(sys.modules.get(top), "__file__", None)  # the user's own module may have such a name
    return file is None or file.startswith((sys.base_prefix, sys.base_exec_prefix))


@functools.cache
def is_library(file: str) -> bool:
    return any(Path(file).is_relative_to(each) for each in LIBRARY_FOLDERS)


def can_change(cls: type) -> bool:
    """Whether a user may assign to the class's attributes, so that they must be watched."""
    return not (is_foreign(cls) or is_library(getattr(sys.modules.get(cls.__module__), "__file__", None) or ""))


class Source:
    def __init__(self, node: Any, file: str) -> None:
        self.node, self.file = node, file
        is_lambda = isinstance(node, ast.Lambda)
        self.name = "lambda" if is_lambda else node.name
        self.body = [ast.copy_location(ast.Return(node.body), node.body)] if is_lambda else node.body
        own = [each for statement in self.body for each in _walk(statement, _FUNCTIONS)]
        self.is_generator = any(isinstance(each, ast.Yield | ast.YieldFrom) for each in own)
        self.nonlocals = {name for each in own if isinstance(each, ast.Nonlocal) for name in each.names}
        outer = self.nonlocals | {name for each in own if isinstance(each, ast.Global) for name in each.names}
        parameters = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
        self.names = frozenset(parameters.union(*map(assigned_in, self.body)) - outer)
        self.used = frozenset().union(*map(_used_in, self.body))
        self.is_library = is_library(file)
        self.is_runtime = Path(file).is_relative_to(_HERE / "runtime")
        """Integers wrap around there, as addresses and hashes need."""
        later = [each for each in own if isinstance(each, (*_FUNCTIONS, ast.GeneratorExp))]
        has_handlers = any(isinstance(each, ast.Try) for each in own)
        self._always = self.names if has_handlers else frozenset().union(*map(_used_in, later))
        self.needed_after: dict[ast.AST, Names] = {}
        self.needed_by_loop: dict[ast.AST, Names] = {}
        self._needed(self.body, self._always, frozenset(), frozenset())

    def _needed(self, body: list[ast.stmt], after: Names, on_break: Names, on_continue: Names) -> Names:
        """The variables that may be read before they are assigned again, from the start of `body`."""
        for node in reversed(body):
            self.needed_after[node] = after
            if isinstance(node, ast.If):
                sides = (self._needed(side, after, on_break, on_continue) for side in (node.body, node.orelse))
                after = _used_in(node.test).union(*sides)
            elif isinstance(node, ast.For | ast.While):
                after = self._needed_by_loop(node, after, self._needed(node.orelse, after, on_break, on_continue))
            elif isinstance(node, ast.Break | ast.Continue):
                after = on_break if isinstance(node, ast.Break) else on_continue
            elif isinstance(node, ast.Return | ast.Raise):
                after = _used_in(node)
            elif isinstance(node, ast.Assign):
                after = after.difference(*map(_bound_by, node.targets)) | _used_in(node)
            else:  # nothing is forgotten within any other statement
                after |= _used_in(node) | (on_break | on_continue if hasattr(node, "body") else frozenset())
            after |= self._always
        return after

    def _needed_by_loop(self, node: ast.For | ast.While, after: Names, at_end: Names) -> Names:
        head = at_end | _used_in(node.target if isinstance(node, ast.For) else node.test) | self._always
        bound = _bound_by(node.target) if isinstance(node, ast.For) else frozenset()
        while not (inside := self._needed(node.body, head, after, head) - bound) <= head:
            head |= inside
        self.needed_by_loop[node] = head
        return head | _used_in(node.iter) if isinstance(node, ast.For) else head


def _walk(node: ast.AST, closed: tuple[type, ...]) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, closed):
        for child in ast.iter_child_nodes(node):
            yield from _walk(child, closed)


def _bound_by(target: ast.AST) -> Names:
    return frozenset(n.id for n in ast.walk(target) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))


@functools.cache
def _used_in(node: ast.AST) -> Names:
    names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Store)}
    updated = (each.target for each in ast.walk(node) if isinstance(each, ast.AugAssign))
    return frozenset(names.union(target.id for target in updated if isinstance(target, ast.Name)))


@functools.cache
def assigned_in(node: ast.AST) -> Names:
    names = set()
    for each in _walk(node, _FUNCTIONS + _COMPREHENSIONS):
        if isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Load):
            names.add(each.id)
        elif isinstance(each, ast.FunctionDef | ast.ExceptHandler | ast.MatchAs) and each.name:
            names.add(each.name)
        elif isinstance(each, ast.alias):
            names.add(each.asname or each.name.partition(".")[0])
        elif isinstance(each, _COMPREHENSIONS):
            names.update(inner.target.id for inner in ast.walk(each) if isinstance(inner, ast.NamedExpr))
    return frozenset(names)


@functools.cache
def nested_source(node: ast.AST, file: str) -> Source:
    return Source(node, file)


def source_of(function: Any) -> Source:
    code = function.__code__
    return _source_of(code, code.co_filename)  # equal code objects can come from different files


@functools.cache
def _source_of(code: CodeType, file: str) -> Source:
    linecache.checkcache(file)
    if not (text := "".join(linecache.getlines(file))):
        raise NoSource(f"{code.co_qualname} has no source file. Define it in a file or a notebook")
    nodes = _functions_in(text).get((code.co_name, code.co_firstlineno), [])
    spans = [(a, c, b, d) for a, b, c, d in code.co_positions() if a and b and c is not None and d]
    fitting = [node for node in nodes if len(nodes) == 1 or all(_covers(node.body, span) for span in spans)]
    if not fitting or not (file.startswith(str(_HERE)) or _is_current(code, text)):
        raise NoSource(f"{file} has changed since {code.co_qualname} was imported. Start Python again")
    return nested_source(fitting[-1], file)


def _covers(node: Any, span: tuple[int, ...]) -> bool:
    return (node.lineno, node.col_offset) <= span[:2] and span[2:] <= (node.end_lineno, node.end_col_offset)


@functools.lru_cache(maxsize=64)
def _functions_in(text: str) -> dict[tuple[str, int], list[Any]]:
    """By name and first line."""
    found: dict[tuple[str, int], list[Any]] = {}

    def visit(node: Any, owner: str) -> None:
        field = {ast.Attribute: "attr", ast.Name: "id", ast.arg: "arg"}.get(type(node))
        if field and owner and (name := getattr(node, field)).startswith("__") and not name.endswith("__"):
            setattr(node, field, f"_{owner}{name}")  # as Python does with private names
        elif isinstance(node, _FUNCTIONS):
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            found.setdefault((getattr(node, "name", "<lambda>"), first), []).append(node)
        for child in ast.iter_child_nodes(node):
            visit(child, node.name.lstrip("_") if isinstance(node, ast.ClassDef) else owner)

    with warnings.catch_warnings(action="ignore"):
        try:
            visit(ast.parse(text), "")
        except SyntaxError:
            return {}
    return found


def _is_current(code: CodeType, text: str) -> bool:
    if any(name.startswith("@py") for name in code.co_names):  # pytest has rewritten its assertions
        return True
    return _essence(code) in _essences_in(text)


@functools.lru_cache(maxsize=64)
def _essences_in(text: str) -> set[Any]:
    with warnings.catch_warnings(action="ignore"):
        codes = [compile(text, "", "exec", dont_inherit=True)]
    for code in codes:
        codes.extend(each for each in code.co_consts if isinstance(each, CodeType))
    return set(map(_essence, codes))


def _essence(code: CodeType) -> Any:
    """Not its instructions, which differ in a notebook, where each statement is compiled alone."""
    constants = frozenset(each for each in code.co_consts if isinstance(each, int | float | tuple))
    return code.co_name, code.co_firstlineno, code.co_names, constants
