"""Whose code is whose. A library's variables are taken to be constant, and its code is not read."""

import sys
from types import FunctionType, ModuleType
from typing import Any

_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "gymnasium"}


def is_engine(module: str | None) -> bool:
    return (module or "").startswith("paceline.engine")


def is_library(module: str | None) -> bool:
    return (module or "builtins").partition(".")[0] in _LIBRARIES or is_engine(module)


def is_users(module: str | None) -> bool:
    return not is_library(module) and not (module or "").startswith("paceline.")


def is_library_namespace(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return is_library(value.__name__)
    return isinstance(value, type) and is_library(value.__module__)


def classes_of(owner: Any) -> tuple[type, ...]:
    """Where the methods of `owner`, a class or an instance, come from."""
    return (owner if isinstance(owner, type) else type(owner)).__mro__


def users_methods(owner: Any) -> list[str]:
    """The names of the methods of `owner` that a user wrote."""
    return [
        name
        for base in classes_of(owner)
        if is_users(base.__module__)
        for name, member in vars(base).items()
        if isinstance(member, FunctionType | staticmethod | classmethod)
    ]
