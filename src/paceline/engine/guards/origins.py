"""Whose code is whose. A library's variables are taken to be constant, and its code is not read."""

import functools
import sys
from types import FunctionType, ModuleType
from typing import Any

_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "gymnasium"}


@functools.cache
def is_engine(module: str | None) -> bool:
    return (module or "").startswith("paceline.engine")


def is_engine_object(value: Any) -> bool:
    """Of a class of the engine's, or of Paceline's own subclass of one. Such objects ask for their own guards."""
    modules = [base.__module__ for base in type(value).__mro__]
    return any(map(is_engine, modules)) and not any(map(is_users, modules))


@functools.cache
def is_library(module: str | None) -> bool:
    return (module or "builtins").partition(".")[0] in _LIBRARIES or is_engine(module)


@functools.cache
def is_users(module: str | None) -> bool:
    return not is_library(module) and not (module or "").startswith("paceline.")


def is_ours_or_torchs(owner: Any) -> bool:
    """Whether it is a tensor, a layer or an optimiser of PyTorch's, a space, or an object or function of Paceline's."""
    module = owner.__module__ if isinstance(owner, FunctionType | type) else type(owner).__module__
    return f"{module}.".startswith(("torch.", "paceline.", "gymnasium.spaces."))


def is_library_namespace(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return is_library(value.__name__)
    return isinstance(value, type) and is_library(value.__module__)


def classes_of(owner: Any) -> tuple[type, ...]:
    """Where the methods of `owner`, a class or an instance, come from."""
    return (owner if isinstance(owner, type) else type(owner)).__mro__


def definition(owner: Any, name: str, default: Any) -> Any:
    """What the classes of `owner` hold under `name`, without running a descriptor."""
    for base in classes_of(owner) + (type(owner).__mro__ if isinstance(owner, type) else ()):
        if name in base.__dict__:
            return base.__dict__[name]
    return default


def users_methods(owner: Any) -> list[str]:
    """The names of the methods of `owner` that a user wrote."""
    return [
        name
        for base in classes_of(owner)
        if is_users(base.__module__)
        for name, member in vars(base).items()
        if isinstance(member, FunctionType | staticmethod | classmethod)
    ]
