"""The lists of what a recording understands. Whatever is on none of them keeps a function off the tape."""

import builtins
import collections
import enum
import functools
import operator
import os
import re
import sysconfig
import types
import typing
import weakref
from typing import Any

import numpy as np
import torch

Classes = tuple[type, ...]

CONTAINERS: Classes = (collections.OrderedDict, dict, list, collections.deque, set, frozenset, tuple)
VIEWS: Classes = (types.MappingProxyType, *map(type, ({}.keys(), {}.values(), {}.items())))
LRU_CACHE = type(functools.cache(abs))
UNBOUND_BUILTINS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
BUILTINS = (types.BuiltinFunctionType, types.MethodWrapperType, *UNBOUND_BUILTINS)
ATOMS = {type(None), bool, int, float, complex, str, bytes, range, type(...), torch.Size, torch.dtype, torch.device}
"""Their instances never change, and hold nothing that could."""

CONSTANTS: Classes = (*ATOMS, slice, type(NotImplemented), types.UnionType, types.GenericAlias, types.CodeType)
CONSTANTS += (types.GetSetDescriptorType, types.MemberDescriptorType, re.Pattern, operator.itemgetter, BaseException)
CONSTANTS += (np.number, np.bool_, np.dtype, np.ufunc, type(np.sum))
CONSTANTS += (torch.layout, torch.memory_format, torch.finfo, torch.iinfo, torch.jit.ScriptFunction)
_MODELLED: Classes = (*CONTAINERS, *VIEWS, *BUILTINS, type, super, property, staticmethod, classmethod, LRU_CACHE)
_MODELLED += (types.ModuleType, types.SimpleNamespace, types.FunctionType, types.MethodType, functools.partial)
_MODELLED += (weakref.ref, np.ndarray, torch.Tensor, torch.autograd.function.FunctionCtx, torch.Generator)

SHALLOW = {"append", "copy", "extend", "insert", "items", "keys", "pop", "values", "__iter__", "__new__"}
SHALLOW |= {"enumerate", "iter", "list", "next", "reversed", "tuple", "zip"}
"""The names of functions and methods that pass a container's items on, and don't look into them."""
_PURE = "abs all any bin chr divmod enumerate filter format hash hex iter map max min next ord pow repr reversed round"
_PURE_BUILTINS = {getattr(builtins, name) for name in f"{_PURE} sorted sum zip".split()}
_PURE_MODULES = {"math", "cmath", "operator", "_operator", "itertools", "_functools", "_bisect", "_heapq", "_warnings"}
_TORCH_OPERATIONS = {"torch._C._nn", "torch._C._linalg", "torch._C._fft", "torch._C._special"}
_TORCH_HELPERS = {"_log_api_usage_once", "_group_tensors_by_device_and_dtype", "_accelerator_getAccelerator"}
_TORCH_HELPERS |= {"_disabled_torch_function_impl"}
_IMPURE = {"attrgetter", "methodcaller", "call", "fromfile", "from_file", "tofile", "dump", "datetime64"}
_IMPURE |= {"__reduce__", "__reduce_ex__", "__getstate__", "__dir__", "__subclasses__", "__getattribute__"}
_IMPURE |= {"__setattr__", "__delattr__", "format_map", "cache_clear", "cache_info"}
TORCH_QUERY = re.compile("_?(is|get|has|are|len)_")
"""The names of functions such as `torch.is_grad_enabled`, which change nothing, so that a guard can ask again."""


class Role(enum.Enum):
    """How the tracer treats the Python code of a file."""

    USERS = enum.auto()
    LIBRARY = enum.auto()
    """Followed like a user's, but trusted not to hide the errors of operations."""
    OPERATION = enum.auto()
    """PyTorch's operations, and the engine's hooks around them. Only their arguments and callbacks are followed."""
    SEALED = enum.auto()
    """Nothing is followed until it returns: the recorder itself, an import or a warning."""


_TORCH, _ENGINE = (os.path.dirname(file) + os.sep for file in (torch.__file__, os.path.dirname(__file__)))
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_ROLES = [
    (Role.LIBRARY, _ENGINE, "optim.py"),
    (Role.OPERATION, _ENGINE, "captured.py random.py recording/modes.py"),
    (Role.SEALED, _ENGINE, ""),
    (Role.SEALED, _TORCH, "_library/simple_registry.py"),  # which the dispatcher asks before each operation
    (Role.OPERATION, _TORCH, "_tensor.py functional.py nn/functional.py overrides.py _VF.py _ops.py _library/"),
    (Role.OPERATION, _TORCH, "autograd/ amp/autocast_mode.py _functorch/ _jit_internal.py _compile.py _dynamo/"),
    (Role.OPERATION, _TORCH, "compiler/ utils/checkpoint.py utils/hooks.py utils/_pytree.py utils/_python_dispatch.py"),
    (Role.LIBRARY, _TORCH, ""),
    (Role.LIBRARY, os.path.dirname(np.__file__) + os.sep, ""),
    (Role.SEALED, "<frozen ", "importlib abc>"),
    (Role.LIBRARY, "<frozen ", ""),
    (Role.SEALED, _STANDARD, "warnings.py _py_warnings.py"),
    (Role.USERS, _STANDARD, "site-packages/ dist-packages/"),
    (Role.LIBRARY, _STANDARD, ""),
]
"""The first row counts whose folder, followed by one of its words, starts a file's path."""


@functools.cache
def role_of(path: str) -> Role:
    if os.path.basename(path) == "typing_extensions.py":
        return Role.LIBRARY
    for role, folder, files in _ROLES:
        if path.startswith(tuple(folder + file.replace("/", os.sep) for file in files.split(" "))):
            return role
    return Role.USERS


def is_in_torch(path: str) -> bool:
    return path.startswith(_TORCH)


def is_immutable(cls: type) -> bool:
    return bool(cls.__flags__ & 1 << 8)


@functools.lru_cache(maxsize=4096)
def native_bases(cls: Any) -> list[type]:
    """The classes written in C that `cls` is or derives from, other than `object`."""

    def is_native(base: type) -> bool:
        owners = (each.__objclass__ for each in vars(base).values() if isinstance(each, UNBOUND_BUILTINS))
        return is_immutable(base) or base in owners or getattr(vars(base).get("__new__"), "__self__", None) is base

    return [base for base in cls.__mro__ if base not in (object, typing.Generic) and is_native(base)]


def is_opaque(cls: Any) -> bool:
    """Whether its instances may hold state that no guard can see, as an iterator, a file or a lock does."""
    return bool(native_bases(cls)) and not issubclass(cls, CONSTANTS + _MODELLED)


def is_pure(function: Any) -> bool:
    """Whether a function, method or class written in C depends only on its arguments, and changes nothing else."""
    name, module = getattr(function, "__name__", ""), getattr(function, "__module__", None)
    if isinstance(function, type) and function not in native_bases(function):
        return not is_opaque(function)
    if name in _IMPURE:
        return False
    is_numpys = f"{module}.".startswith("numpy.") and not f"{module}.".startswith("numpy.random.")
    if isinstance(function, type):
        is_listed = not is_opaque(function) or function in _PURE_BUILTINS or module in _PURE_MODULES or is_numpys
        return function is not torch.Generator and (is_listed or isinstance(function, type(torch.FloatTensor)))
    if module in _TORCH_OPERATIONS or function.__qualname__.startswith("_VariableFunctionsClass."):
        return True
    if module is None:  # a method, which is as pure as the object that it is called on
        return "." in function.__qualname__ and not function.__qualname__.startswith("Generator.")
    return function in _PURE_BUILTINS or module in _PURE_MODULES or is_numpys or name in _TORCH_HELPERS
