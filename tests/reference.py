"""Holds docs/reference.md against the code. `python -m tests.reference` brings the page up to date.

The page decides what is promised, and its descriptions are written there. This fills in the signatures and the
settings' defaults, and says what the page lacks. It reads:

- a heading `## paceline.module`, for each public module;
- tables that start with "Name", whose first cells hold `name`, or `.member` of the last class or function's result.
  One with brackets, such as `name()`, gets its signature;
- tables that start with "Setting", under the headings in FAMILIES.
"""

import ast
import dataclasses
import functools
import importlib
import inspect
import re
import sys
import typing
from collections import defaultdict
from pathlib import Path

from paceline import Agent
from paceline.algorithms import ALGORITHMS
from paceline.training import OffPolicyAgent, OnPolicyAgent

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
FAMILIES = {"Every algorithm": Agent, "On-policy algorithms": OnPolicyAgent, "Off-policy algorithms": OffPolicyAgent}
SAME_AS = {"RecurrentPPO": "PPO", "MaskablePPO": "PPO"}

# The members of these are a protocol within Paceline, or layers. Users need no more than the page lists.
OPAQUE = {"Envs", "Table", "LogFile", "ConsoleOutput", "CsvOutput", "JsonLinesOutput", "TensorBoardOutput", "Settings"}
OPAQUE |= {"_PictureEncoder", "NatureCNN", "ImpalaCNN", "SymbolEncoder", "CombinedExtractor", "captured"}


class Reference:
    """`text` is the page as it should be, and `problems` is what only a person can mend."""

    def __init__(self, text):
        self.modules, self.problems = {}, []
        self._names, self._members, self._settings = set(), defaultdict(set), defaultdict(set)
        self._module = self._heading = self._table = self._owner = None
        self.text = "".join(map(self._read, text.splitlines(keepends=True)))
        self._find_missing()

    def _read(self, line):
        if heading := re.match(r"#+ (.*)", line):
            self._heading = heading[1]
            if line.startswith("## paceline"):
                self._module = self.modules[heading[1]] = importlib.import_module(heading[1])
        if not line.startswith("| `"):
            self._table = self._table if line.startswith("|-") else line.removeprefix("| ").partition(" |")[0]
            return line
        first, *others = line[2:].split(" | ")
        if self._table == "Name":
            first = re.sub(r"`(\.?\w+)(\([^`]*\))?`", self._entry, first)
        elif self._table == "Setting":
            first, others[0] = self._setting(first.split("`")[1])
        return "| " + " | ".join([first, *others])

    def _entry(self, span):
        name, is_member = span[1].lstrip("."), span[1].startswith(".")
        if name not in (_members_of(self._owner) if is_member else self._module.__all__):
            self.problems.append(f"{(self._owner if is_member else self._module).__name__} has no public {name}")
            return span[0]
        if is_member:
            self._members[self._owner].add(name)
            return f"`.{name}{_signature_of_method(self._owner, name)}`" if span[2] else span[0]
        value = getattr(self._module, name)
        self._names.add((name, id(value)))
        self._owner = _result_of(value) if inspect.isfunction(value) else value
        return f"`{name}{_signature(value)}`" if span[2] else span[0]

    def _setting(self, name):
        family = FAMILIES[self._heading]
        self._settings[family].add(name)
        members = [cls for cls in ALGORITHMS.values() if issubclass(cls, family)]
        defaults = {cls.__name__: _defaults(cls)[name] for cls in members if name in _defaults(cls)}
        if not defaults:
            self.problems.append(f"{self._heading}: there is no setting {name}")
            return f"`{name}`", ""
        groups = defaultdict(list)
        for algorithm, default in defaults.items():
            if default != defaults.get(SAME_AS.get(algorithm)):
                groups[default].append(algorithm)
        usual = max(groups, key=lambda default: len(groups[default])) if len(defaults) == len(members) else None
        parts = [f"{', '.join(names)}: `{default}`" for default, names in groups.items() if default != usual]
        is_fixed = ALGORITHMS[next(iter(defaults)).lower()].Settings.is_fixed(name)
        return f"`{name}`" + " (fixed)" * is_fixed, "; ".join([f"`{usual}`"] * bool(usual) + parts)

    def public(self):
        """Each public name in full, with its value."""
        return {f"{path}.{name}": getattr(each, name) for path, each in self.modules.items() for name in each.__all__}

    def _find_missing(self):
        missing, classes = set(), set(self._members)
        for path, value in self.public().items():
            if (path.rpartition(".")[2], id(value)) not in self._names:
                missing.add(path)
            if inspect.isclass(value):
                classes.add(value)
        for cls in classes:
            listed = set().union(*(self._members[base] for base in cls.__mro__ if base in self._members))
            for name, owner in _members_of(cls).items():
                if not (name in listed or owner in OPAQUE):
                    missing.add(f"{owner}.{name}")
        for cls in ALGORITHMS.values():
            listed = set().union(*(names for family, names in self._settings.items() if issubclass(cls, family)))
            missing.update(f"the setting {name}" for name in _defaults(cls).keys() - listed)
        self.problems += [f"{name} isn't on the page: list it there, or make it private" for name in sorted(missing)]


def _shown(value):
    return value.__name__ if inspect.isclass(value) else repr(value).replace("'", '"')


def _defaults(algorithm):
    return {field.name: _shown(field.default) for field in dataclasses.fields(algorithm.Settings)}


def _signature(function, skip=0):
    """Without annotations, and with the keys of a TypedDict in place of its `**`."""
    parts = []
    for each in list(inspect.signature(function).parameters.values())[skip:]:
        if each.kind is each.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        if typing.get_origin(each.annotation) is typing.Unpack:
            parts += (f"{key}=..." for key in typing.get_args(each.annotation)[0].__annotations__)
            continue
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        parts.append(stars + each.name + ("" if each.default is each.empty else f"={_shown(each.default)}"))
    return f"({', '.join(parts)})"


def _signature_of_method(cls, name):
    method = getattr(cls, name)
    return _signature(getattr(method, "func", method), skip=not inspect.ismethod(method))


def _result_of(function):
    result = inspect.signature(function).return_annotation
    return typing.get_args(result)[0] if typing.get_origin(result) is list else result


@functools.cache
def _members_of(cls):
    """Those without an underscore that Paceline adds, each with the name of the first class that has it."""
    members, foreign = {}, set()
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("paceline."):
            members = dict.fromkeys(_defined_in(base.__module__)[base.__name__], base.__name__) | members
        else:
            foreign.update(dir(base))
    if issubclass(cls, Agent) or hasattr(cls, "is_fixed"):  # settings have tables of their own
        foreign.update(field.name for field in dataclasses.fields(getattr(cls, "Settings", cls)))
    return {name: owner for name, owner in members.items() if name not in foreign and not name.startswith("_")}


@functools.cache
def _defined_in(module):
    """For each class, what its body defines and what its methods assign to self."""
    found = defaultdict(set)
    for cls in ast.parse(Path(sys.modules[module].__file__).read_bytes()).body:
        for statement in cls.body if isinstance(cls, ast.ClassDef) else ():
            found[cls.name].update(_names_bound_by(statement))
    return found


def _names_bound_by(statement):
    match statement:
        case ast.AnnAssign(ast.Name(name)):
            yield name
        case ast.Assign(targets):
            yield from (node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name))
        case ast.FunctionDef(name):
            yield name
            for node in ast.walk(statement):
                match node:
                    case ast.Attribute(ast.Name("self"), attribute, ast.Store()):
                        yield attribute


if __name__ == "__main__":
    reference = Reference(PAGE.read_text(encoding="utf-8"))
    PAGE.write_text(reference.text, encoding="utf-8")
    sys.exit("\n".join(reference.problems) or None)
