"""Decides what to guard, by following a function's code to the Python state that it may read."""

import argparse
import dataclasses
import functools
import inspect
import io
import operator
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import ClassMethodDescriptorType, CodeType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from paceline.engine.guards import Guards, bytecode, origins
from paceline.engine.guards.snapshots import CONTAINERS, GENERATORS, PLAIN
from paceline.engine.helpers import thread_count
from paceline.engine.primitives import state

_MAX_FUNCTIONS = 1000
_MISSING = object()
_GLOBAL_HOOKS = [
    hooks for name, hooks in vars(nn.modules.module).items() if name.startswith("_global_") and name.endswith("_hooks")
]
_NEVER_IMPLICIT = {"__init__", "__post_init__", "__repr__", "__str__", "__eq__", "__hash__", "__del__"}
_NEVER_IMPLICIT |= {"__getstate__", "__setstate__", "__reduce__", "__copy__", "__deepcopy__"}
_IMMUTABLE = (*PLAIN, np.dtype)
_FOLLOWED_WHEN_USED = (nn.Module, torch.optim.Optimizer, Iterator)
_describe_tensor = operator.attrgetter("shape", "requires_grad")
_describe_parameter = operator.attrgetter("shape", "requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


class Watch:
    """Adds to `guards` the globals, closures, attributes and modules that it comes across.

    Where code takes an attribute from an object of unknown origin, such as a local variable, that
    name is *loose*: it is guarded on every object that the code passes around.
    """

    def __init__(self, skipped: frozenset[CodeType] = frozenset()) -> None:
        """`skipped` is code that runs in Python on every call, and so needs no guards."""
        self.guards = Guards()
        self.has_user_code = False
        self._skipped = skipped
        self._seen: dict[Any, Any] = {}
        self._functions = 0
        self._class_names: dict[type, set[str]] = {}
        self._loose_objects: list[tuple[Any, Any, Any, Any]] = []
        """Each with the three places that may hold a name: its classes, its attributes and its submodules."""
        self._loose_names = dict.fromkeys(["__call__", "__getitem__", "__next__"])
        self._any_name_is_loose = False
        self.follow_all(self.guard(lambda: _GLOBAL_HOOKS, "a global module hook", nn.Module))
        self.guard(thread_count, "the number of threads", state)
        self.guard(torch.get_default_dtype, "the default dtype")
        self.guard(functools.partial(getattr, state, "stream"), "the active Generator", state)

    def guard(self, getter: Callable[[], Any], label: str, owner: Any = None) -> list[Any]:
        """Expects `getter()`, which reads from `owner`, to stay as it is. Gives the objects found in its value."""
        objects = self.guards.add_value(getter, label, is_users=not origins.is_ours_or_torchs(owner))
        for each in objects:
            if isinstance(each, torch.Tensor):
                self.guard_tensor(each)
        return objects

    def guard_tensor(self, tensor: torch.Tensor) -> None:
        if tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor) and self._is_new("tensor", tensor):
            self.guards.add_address(tensor)
            if isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf):
                getter = functools.partial(_describe_parameter, tensor)
                self.follow_all(self.guard(getter, "a parameter's requires_grad or hooks", tensor))

    def guard_module(self, module: nn.Module) -> None:
        """Watches a module that gets called. Its children are watched when they are."""
        if self._is_new("module", module):
            self.guard_attributes(module)
            self._link(module, "forward")

    def guard_attributes(self, owner: Any) -> None:
        if hasattr(owner, "__dict__") and not isinstance(owner, type) and self._is_new("attributes", owner):
            objects = self.guard(functools.partial(vars, owner), f"{type(owner).__name__}.", owner)
            self.follow_all(each for each in objects if not isinstance(each, _FOLLOWED_WHEN_USED))

    def follow(self, value: Any) -> None:
        """Watches `value`, which the code may use in any way."""
        if value is _MISSING or isinstance(value, _IMMUTABLE) or not self._is_new("follow", value):
            return
        if isinstance(value, torch.Tensor):
            self.guard_tensor(value)
        elif isinstance(value, (*CONTAINERS, np.ndarray)):
            self.follow_all(self.guard(lambda: value, f"a {type(value).__name__}"))
            self._follow_subclass(value)
        elif isinstance(value, GENERATORS):
            self.guards.add_generator(value)
        elif isinstance(value, MethodType):
            self._read_method(value.__self__, value.__func__)
        elif isinstance(value, FunctionType):
            self._read(value)
        elif isinstance(value, functools.partial):
            self.follow_all([value.func, *value.args, *value.keywords.values()])
        elif inspect.isbuiltin(value) and isinstance(value.__self__, type):
            self._read_method(value.__self__, value)  # a class method in C, as autograd's `apply` is in PyTorch 2.16
        elif inspect.isbuiltin(value):
            self.follow(value.__self__)
        elif origins.is_engine_object(value):
            self.follow(getattr(value, "__wrapped__", None))
        elif isinstance(value, weakref.ref):
            self.follow(value())
        elif _is_opaque_iterator(value):
            self.guard(object, "an iterator")  # nothing shows whether it has moved, so this never holds
        elif not origins.is_library_namespace(value):
            self._follow_object(value)

    def follow_all(self, values: Iterable[Any]) -> None:
        for value in values:
            self.follow(value)

    def _follow_subclass(self, container: Any) -> None:
        if origins.is_users(type(container).__module__):
            self._follow_object(container)

    def _follow_object(self, value: Any) -> None:
        if isinstance(value, nn.Module):
            self.follow_all(value.children())
            self.guard_module(value)
        elif isinstance(value, type) and (origins.is_users(value.__module__) or not issubclass(value, nn.Module)):
            # Paceline's own networks are built beforehand, and their constructors reach half of the library.
            self._link(value, "__init__")
        for name in origins.users_methods(value):
            if name.startswith("__") and name not in _NEVER_IMPLICIT:  # operators, `len`, `with` and so on
                self._link(value, name)
        places = self._names_in_classes(value), getattr(value, "__dict__", ()), _submodules(value)
        self._loose_objects.append((value, *places))
        self._guard_if_record(value)
        for name in [name for name in self._loose_names if name in places[0] or name in places[1] or name in places[2]]:
            self.follow(self._link(value, name))

    def _is_new(self, role: str, *values: Any) -> bool:
        key = role, *map(id, values)
        if key in self._seen:
            return False
        self._seen[key] = values  # held, so that their ids stay theirs
        return True

    def _read_method(self, owner: Any, function: Any) -> None:
        definition = inspect.unwrap(function)
        if getattr(definition, "__code__", None) in self._skipped:
            return
        if isinstance(owner, GENERATORS) or origins.is_engine_object(owner):
            self.follow(owner)
        elif not origins.is_library(getattr(definition, "__module__", None)):
            self._read(function, owner)
        elif isinstance(owner, nn.Module):
            self.guard_attributes(owner)
            if getattr(function, "__name__", None) != "forward":
                self.follow(owner)
        elif self._is_new("unread", owner):  # so it may use any attribute, and call any method
            self.guard_attributes(owner)
            for name in origins.users_methods(owner):
                self._link(owner, name)

    def _read(self, function: Any, owner: Any = _MISSING) -> None:
        """Follows the chains in a function's code. `owner` is its first argument, if that is known."""
        if not self._is_new("read", function, owner) or self._functions >= _MAX_FUNCTIONS:
            return
        if hasattr(function, "__wrapped__"):
            self._read(function.__wrapped__, owner)
        if not isinstance(function, FunctionType) or function.__code__ in self._skipped:
            return
        module = function.__globals__.get("__name__")
        if origins.is_library(module):
            return
        self._functions += 1
        self.has_user_code |= origins.is_users(module)
        uses = bytecode.uses(function.__code__, self._skipped)
        if uses.reflects and origins.is_users(module):
            self._loosen_all_names()
        self.follow_all([*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()])
        self.follow_all(map(sys.modules.get, uses.imports))
        if "__class__" in function.__code__.co_freevars:  # super() passes the owner on without naming it
            self.follow(owner)
        for chain in uses.chains:
            value = self._root(chain, function, owner)
            for name in chain.attributes:
                if value is _MISSING:
                    self._add_loose_name(name)
                else:
                    value = self._link(value, name)
            self.follow(value)

    def _root(self, chain: bytecode.Chain, function: FunctionType, owner: Any) -> Any:
        name, code = chain.root, function.__code__
        if name and chain.is_global and name in function.__globals__:
            if origins.is_library_namespace(function.__globals__[name]):  # an import, taken to stay
                return function.__globals__[name]
            getter = functools.partial(function.__globals__.get, name)
            return self._variable(function.__globals__, name, getter, f"the global {name}", function)
        if name and not chain.is_global and function.__closure__ and name in code.co_freevars:
            cell = function.__closure__[code.co_freevars.index(name)]
            getter = functools.partial(getattr, cell, "cell_contents")
            return self._variable(cell, name, getter, f"the variable {name}", function)
        return owner if code.co_argcount and name == code.co_varnames[0] else _MISSING

    def _variable(self, holder: Any, name: str, getter: Callable[[], Any], label: str, owner: Any = None) -> Any:
        """`owner` is whose namespace `holder` is, if it is one."""
        try:
            value = getter()
        except (ValueError, AttributeError, KeyError):  # not assigned yet
            return _MISSING
        if self._is_new(f"variable {name}", holder):
            is_shareable = isinstance(value, (*CONTAINERS, np.ndarray))  # a user's code may hold it too
            owner = None if is_shareable else holder if owner is None else owner
            objects = self.guard(getter, label, owner)
            if type(value) is torch.Tensor and self.has_user_code:
                self.guard(functools.partial(_describe_tensor, value), f"the shape or requires_grad of {label}", owner)
            if is_shareable and self._is_new("follow", value):
                self.follow_all(objects)
                self._follow_subclass(value)
        return value

    def _link(self, owner: Any, name: str) -> Any:
        """Guards `owner.name`, and gives its value unless that is code or out of sight."""
        if isinstance(owner, (*_IMMUTABLE, *CONTAINERS, *GENERATORS, torch.Tensor, np.ndarray)):
            self.follow(owner)
            if not origins.is_users(type(owner).__module__) and name not in getattr(owner, "__dict__", ()):
                return _MISSING
        if origins.is_library_namespace(owner):
            return owner
        named = owner if inspect.ismodule(owner) or inspect.isclass(owner) else type(owner)
        label = f"{named.__name__}.{name}"
        if isinstance(owner, nn.Module):
            for members in (owner._modules, owner._parameters, owner._buffers):
                if name in members:
                    return self._variable(members, name, functools.partial(members.get, name), label, owner)
        in_instance = name in getattr(owner, "__dict__", ()) and not isinstance(owner, type)
        found = None if in_instance else origins.definition(owner, name, _MISSING)
        if isinstance(found, FunctionType | property | classmethod | ClassMethodDescriptorType | staticmethod):
            if hasattr(owner, "__dict__") and not isinstance(owner, type | nn.Module):
                self._variable(owner, name, functools.partial(vars(owner).get, name), label)
            self._read_definitions(owner, name)
            return _MISSING
        if inspect.ismethoddescriptor(found) and not isinstance(found, MemberDescriptorType):
            self._read(getattr(found, "func", found), owner)  # such as a cached_property
            return _MISSING
        if found is _MISSING and "__getattr__" in origins.users_methods(owner):
            self._link(owner, "__getattr__")
        elif found is _MISSING and isinstance(owner, nn.Module) and type(owner).__getattr__ is nn.Module.__getattr__:
            self._variable(owner, name, functools.partial(_has_attribute, owner, name), label)
            return None
        is_covered = in_instance and ("attributes", id(owner)) in self._seen
        if is_covered and name not in self._names_in_classes(owner) and isinstance(vars(owner)[name], PLAIN):
            return vars(owner)[name]
        return self._variable(owner, name, functools.partial(getattr, owner, name, None), label)

    def _read_definitions(self, owner: Any, name: str) -> None:
        for base in origins.classes_of(owner):  # all of them, because of super()
            definition = vars(base).get(name)
            if definition and origins.is_users(base.__module__) and self._is_new(f"method {name}", base):
                self.guard(functools.partial(vars(base).get, name), f"{base.__name__}.{name}")
            if isinstance(definition, staticmethod) or (isinstance(owner, type) and inspect.isfunction(definition)):
                self._read(getattr(definition, "__func__", definition))
            elif function := getattr(definition, "fget", None) or getattr(definition, "__func__", definition):
                self._read_method(owner, function)

    def _add_loose_name(self, name: str) -> None:
        if name not in self._loose_names:
            self._loose_names[name] = None
            for owner, in_classes, attributes, submodules in list(self._loose_objects):
                if name in in_classes or name in attributes or name in submodules:
                    self.follow(self._link(owner, name))

    def _names_in_classes(self, owner: Any) -> set[str]:
        cls = owner if isinstance(owner, type) else type(owner)
        if cls not in self._class_names:
            self._class_names[cls] = set().union(*map(vars, cls.__mro__))
        return self._class_names[cls]

    def _loosen_all_names(self) -> None:
        self._any_name_is_loose = True
        for owner, *_ in list(self._loose_objects):
            self._guard_if_record(owner)

    def _guard_if_record(self, owner: Any) -> None:
        """Other objects are spared, since most hold some counter that would cause a capture on every call."""
        is_record = dataclasses.is_dataclass(owner) or isinstance(owner, SimpleNamespace | argparse.Namespace)
        if self._any_name_is_loose and is_record:
            self.guard_attributes(owner)


def _has_attribute(module: nn.Module, name: str) -> bool:
    """As `hasattr`, without the slow error that a module makes for a missing name."""
    is_member = name in module._parameters or name in module._buffers or name in module._modules
    return is_member or name in module.__dict__ or hasattr(type(module), name)


def _submodules(value: Any) -> Any:
    return value._modules if isinstance(value, nn.Module) else ()


def _is_opaque_iterator(value: Any) -> bool:
    is_iterator = isinstance(value, Iterator) and not isinstance(value, io.IOBase)
    return is_iterator and origins.is_library(type(value).__module__)
