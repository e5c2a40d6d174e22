"""Guards on the Python state that a captured function depends on.

A tape has the values of Python variables baked in. A `Watch` follows the function's code to the
globals, closures, attributes and modules that it may read, and notices when one of them changes.
"""

import functools
import inspect
import operator
import random
import sys
from collections.abc import Callable
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from paceline.engine.bytecode import chains
from paceline.engine.snapshots import CONTAINERS, GENERATORS, PLAIN, generator_state, snapshot

_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "gymnasium"}
_MAX_FUNCTIONS = 1000
_MISSING = object()
_GLOBAL_HOOKS = [name for name in vars(nn.modules.module) if name.startswith("_global_") and name.endswith("_hooks")]
_describe_parameter = operator.attrgetter("shape", "requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


def _is_engine(module: str | None) -> bool:
    return (module or "").startswith("paceline.engine")


def _is_library(module: str | None) -> bool:
    return (module or "builtins").partition(".")[0] in _LIBRARIES or _is_engine(module)


class Watch:
    def __init__(self) -> None:
        self.has_user_code = False
        self._getters: list[Callable[[], Any]] = []
        self._expected: list[Any] = []
        self._labels: list[str] = []
        self._tensors: list[torch.Tensor] = []
        self._addresses: list[int] = []
        self._generators = [(module, generator_state(module)) for module in (np.random, random)]
        self._seen: dict[Any, Any] = {}
        self._functions = 0
        # Objects that the code passes around, and the attributes that it takes from who knows what.
        self._loose_objects: list[Any] = []
        self._loose_names = ["__call__", "__getitem__", "__next__"]

    def guard_global_hooks(self) -> None:
        hooks = [vars(nn.modules.module)[name] for name in _GLOBAL_HOOKS]
        self._follow_all(self.guard(lambda: hooks, "a global module hook"))

    def holds(self) -> bool:
        try:
            addresses_hold = self._addresses == [*map(torch.Tensor.data_ptr, self._tensors)]
            return addresses_hold and self._expected == [*map(operator.call, self._getters)]
        except Exception:
            return False

    def change(self) -> str | None:
        """Names something that is no longer as it was, random generators included."""
        for generator, before in self._generators:
            if generator_state(generator) != before:
                return "the state of a Python or NumPy random generator"
        if self._addresses != [*map(torch.Tensor.data_ptr, self._tensors)]:
            return "the memory behind a tensor"
        for getter, expected, label in zip(self._getters, self._expected, self._labels, strict=True):
            if not _equal(expected, getter):
                if label.endswith("."):
                    now = getter()
                    differing = (k for k in {**expected, **now} if not _equal([expected.get(k)], lambda: [now[k]]))  # noqa: B023
                    return label + next(differing, "")
                return label
        return None

    def guard(self, getter: Callable[[], Any], label: str) -> list[Any]:
        """Expects `getter()` to stay as it is. Gives the objects found in its value."""
        leaves: list[Any] = []
        self._expected.append(snapshot(getter(), leaves))
        self._getters.append(getter)
        self._labels.append(label)
        for leaf in leaves:
            if isinstance(leaf, torch.Tensor):
                self.guard_tensor(leaf)
        return leaves

    def guard_tensor(self, tensor: torch.Tensor) -> None:
        if tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor) and self._is_new("tensor", tensor):
            self._tensors.append(tensor)
            self._addresses.append(tensor.data_ptr())
            if isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf):
                getter = functools.partial(_describe_parameter, tensor)
                self._follow_all(self.guard(getter, "a parameter's requires_grad or hooks"))

    def follow(self, value: Any) -> None:
        """Watches `value`, which the code may use in any way."""
        if isinstance(value, PLAIN) or not self._is_new("follow", value):
            return
        if isinstance(value, torch.Tensor):
            self.guard_tensor(value)
        elif isinstance(value, CONTAINERS):
            self._follow_all(self.guard(lambda: value, f"a {type(value).__name__}"))
        elif isinstance(value, GENERATORS):
            self._generators.append((value, generator_state(value)))
        elif isinstance(value, MethodType):
            self._read_method(value.__self__, value.__func__)
        elif isinstance(value, FunctionType):
            self._read(value)
        elif isinstance(value, functools.partial):
            self._follow_all([value.func, *value.args, *value.keywords.values()])
        elif inspect.isbuiltin(value):
            self.follow(value.__self__)
        elif _is_engine(type(value).__module__):
            self.follow(getattr(value, "__wrapped__", None))
        elif not _is_library_namespace(value):
            if isinstance(value, nn.Module):
                self._follow_all([*value.children()])
                self.guard_module(value)
            elif isinstance(value, type):
                self._link(value, "__init__")
            self._loose_objects.append(value)
            for name in list(self._loose_names):
                self._link_loosely(value, name)

    def guard_module(self, module: nn.Module) -> None:
        """Watches a module that gets called. Its children are watched when they are."""
        if self._is_new("module", module):
            self._guard_attributes(module)
            self._link(module, "forward")

    def _follow_all(self, values: list[Any]) -> None:
        for value in values:
            self.follow(value)

    def _is_new(self, role: str, *values: Any) -> bool:
        key = role, *map(id, values)
        is_new = key not in self._seen
        self._seen[key] = values  # held, so that their ids stay theirs
        return is_new

    def _guard_attributes(self, owner: Any) -> None:
        if hasattr(owner, "__dict__") and not isinstance(owner, type) and self._is_new("attributes", owner):
            leaves = self.guard(functools.partial(vars, owner), f"{type(owner).__name__}.")
            self._follow_all([leaf for leaf in leaves if not isinstance(leaf, nn.Module | torch.optim.Optimizer)])

    def _read_method(self, owner: Any, function: Any) -> None:
        module = getattr(inspect.unwrap(function), "__module__", None)
        if isinstance(owner, GENERATORS) or _is_engine(type(owner).__module__):
            self.follow(owner)
        elif _is_library(module):  # unread, so it may use any attribute
            self._guard_attributes(owner)
            if isinstance(owner, nn.Module) and function.__name__ != "forward":
                self.follow(owner)
        else:
            self._read(function, owner)

    def _read(self, function: Any, owner: Any = _MISSING) -> None:
        """Follows the chains in a function's code. `owner` is its first argument, if that is known."""
        if not self._is_new("read", function, owner) or self._functions >= _MAX_FUNCTIONS:
            return
        if hasattr(function, "__wrapped__"):
            self._read(function.__wrapped__, owner)
        if not isinstance(function, FunctionType) or _is_library(module := function.__globals__.get("__name__")):
            return
        self._functions += 1
        self.has_user_code |= not (module or "").startswith("paceline.")
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self._follow_all([*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()])
        for root, is_global, attributes in chains(code):
            value = _MISSING
            if root and is_global and root in function.__globals__:
                getter = functools.partial(function.__globals__.get, root)
                value = self._variable(function.__globals__, root, getter, f"the global {root}")
            elif root in cells and not is_global:
                getter = functools.partial(getattr, cells[root], "cell_contents")
                value = self._variable(cells[root], root, getter, f"the variable {root}")
            elif code.co_argcount and root == code.co_varnames[0]:
                value = owner
            for name in attributes:
                if value is _MISSING:
                    self._add_loose_name(name)
                else:
                    value = self._link(value, name)
            if value is not _MISSING:
                self.follow(value)

    def _variable(self, holder: Any, name: str, getter: Callable[[], Any], label: str) -> Any:
        try:
            value = getter()
        except (ValueError, AttributeError):  # not assigned yet
            return _MISSING
        if not _is_library_namespace(value) and self._is_new(f"variable {name}", holder):
            leaves = self.guard(getter, label)
            if isinstance(value, CONTAINERS):
                self._is_new("follow", value)
                self._follow_all(leaves)
        return value

    def _link(self, owner: Any, name: str) -> Any:
        """Guards `owner.name`, and gives its value unless that is code or out of sight."""
        if isinstance(owner, (*PLAIN, *CONTAINERS, *GENERATORS, torch.Tensor, np.ndarray)):
            self.follow(owner)
            return _MISSING
        if _is_library_namespace(owner):
            return owner
        label = f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"
        if isinstance(owner, nn.Module):
            for members in (owner._modules, owner._parameters, owner._buffers):
                if name in members:
                    return self._variable(members, name, functools.partial(members.get, name), label)
        found = inspect.getattr_static(owner, name, _MISSING)
        in_instance = name in getattr(owner, "__dict__", ()) and not isinstance(owner, type)
        if in_instance or not isinstance(found, FunctionType | property | classmethod | staticmethod):
            if not in_instance and inspect.ismethoddescriptor(found) and not isinstance(found, MemberDescriptorType):
                self._read(getattr(found, "func", None), owner)  # such as a cached_property
                return _MISSING
            return self._variable(owner, name, functools.partial(getattr, owner, name, None), label)
        if hasattr(owner, "__dict__") and not isinstance(owner, type | nn.Module):
            self._variable(owner, name, functools.partial(vars(owner).get, name), label)
        for base in (owner if isinstance(owner, type) else type(owner)).__mro__:  # for super()
            definition = vars(base).get(name)
            if isinstance(definition, staticmethod) or (isinstance(owner, type) and inspect.isfunction(definition)):
                self._read(getattr(definition, "__func__", definition))
            elif function := getattr(definition, "fget", None) or getattr(definition, "__func__", definition):
                self._read_method(owner, function)
        return _MISSING

    def _add_loose_name(self, name: str) -> None:
        if name not in self._loose_names:
            self._loose_names.append(name)
            for owner in list(self._loose_objects):
                self._link_loosely(owner, name)

    def _link_loosely(self, owner: Any, name: str) -> None:
        members = owner._modules if isinstance(owner, nn.Module) else {}
        if name in members or inspect.getattr_static(owner, name, _MISSING) is not _MISSING:
            value = self._link(owner, name)
            if value is not _MISSING:
                self.follow(value)


def _is_library_namespace(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return _is_library(value.__name__)
    return isinstance(value, type) and _is_library(value.__module__)


def _equal(expected: Any, getter: Callable[[], Any]) -> bool:
    try:
        return [expected] == [getter()]
    except Exception:
        return False
