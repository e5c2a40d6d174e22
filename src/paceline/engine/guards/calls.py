"""Says what code written in C reads when it is called, since no tracer can look into it."""

import functools
import gc
import re
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from types import CodeType, FunctionType, GeneratorType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.engine.guards import known
from paceline.engine.guards.reads import NotUnderstood, Reads
from paceline.engine.guards.stamps import ABSENT
from paceline.engine.internals import DisableTorchDispatch, DisableTorchFunction

Consumer = Callable[[Any], None] | None
"""What C code goes on to do with the results of any Python code that it calls."""

SEEDING = "seeds or resets a torch generator"
_SHARE_ARRAYS = (torch.from_numpy, torch.as_tensor, torch.asarray)
_FIELD_WITH_ATTRIBUTE = re.compile(r"\{[^{}:!]*\.")


class Calls:
    def __init__(self, reads: Reads) -> None:
        self._reads = reads
        self.callee = 0
        """The id of what the last call names."""
        self.handed_over: set[CodeType] = set()
        """The code of the functions that C code or an operation was given."""
        self.has_saved_a_generator = False
        self.queries: dict[Any, Callable[[], Any]] = {}
        """Questions to PyTorch about its own state. Their guards wait until the recording has left that state."""

    def call(self, function: Any, args: Sequence[Any]) -> Consumer:
        """`args` ends with the values of any keyword arguments."""
        reads, kind, self.callee = self._reads, type(function), id(function)
        if function is torch.manual_seed:
            raise NotUnderstood(SEEDING)
        if kind is FunctionType:
            return None
        if kind is MethodType:
            return self.call(function.__func__, [function.__self__, *args])
        if kind is functools.partial:
            reads.contents(function.keywords)
            return self.call(function.func, [*function.args, *args, *function.keywords.values()])
        if self._is_overridden(function, "__call__", *args):
            return None
        if isinstance(function, type):
            return self._construct(function, args)
        if isinstance(function, known.BUILTINS):
            return self._call_builtin(function, [*_receiver(function), *args])
        return self.use_all([function, *args])

    def _construct(self, cls: type, args: Sequence[Any]) -> Consumer:
        new, init = (self._reads.class_attribute(cls, name) for name in ("__new__", "__init__"))
        is_new_in_python = isinstance(new, staticmethod) or new is object.__new__
        if cls is bool and args:
            self.truth(args[0])
        elif cls in (type, super, functools.partial):  # a partial's parts are looked at when it is called
            self._classes_of(args[:1])
        elif not (is_new_in_python and (isinstance(init, FunctionType) or init is object.__init__)):
            _require_pure(cls)
            return self.use_all(args, deep=cls.__name__ not in known.SHALLOW)
        return None

    def _call_builtin(self, function: Any, args: Sequence[Any]) -> Consumer:
        """A method has no module, and its object comes first in `args`."""
        module = getattr(function, "__module__", None)
        match module and module.partition(".")[0], function.__name__, args:
            case "builtins", "getattr" | "hasattr", [owner, str(name), *_]:
                self.get_attribute(owner, name)
            case "builtins", "setattr" | "delattr", [owner, str(name), *value]:
                self.set_attribute(owner, name, *value)
            case None, "__getattribute__" | "__setattr__" | "__delattr__", [owner, str(name), *value]:
                self._reads.attribute(owner, name, *value)
            case "builtins", "vars", [owner]:
                self.get_attribute(owner, "__dict__")
            case "builtins", "isinstance" | "issubclass" | "callable" | "id", [value, *_]:
                self._classes_of([value])
            case "builtins", "len", [value]:
                self.truth(value, measure=int)
            case None, "get" | "setdefault" | "pop" | "__getitem__" | "__contains__", [dict() as container, key, *_]:
                self._native_item(container, key)
            case None, "__setitem__", [dict() as container, key, value]:
                self._native_item(container, key, value)
            case None, "get_state", [torch.Generator()]:
                self.has_saved_a_generator = True
            case None, "set_state", [torch.Generator() as generator, state] if self._is_unmoved(generator, state):
                pass  # as after checkpointed code that draws nothing
            case None, "format", [str(template), *_] if _FIELD_WITH_ATTRIBUTE.search(template):
                raise NotUnderstood("reads an attribute through str.format")
            case _, _, [np.ndarray() as array, *_] if function in _SHARE_ARRAYS:
                self._reads.array(array, with_values=False)  # the recording guards them if they get copied
            case "torch", name, _ if known.TORCH_QUERY.match(name):
                if all(type(each) in known.ATOMS for each in args):
                    self.queries[function, *args] = functools.partial(function, *args)
                return self.use_all(args)
            case "torch", _, _ if any(isinstance(each, Tensor) for each in args):
                return self.use_all(args)
            case _:
                _require_pure(function, args)
                return self.use_all(args, deep=function.__name__ not in known.SHALLOW)
        return None

    def _is_unmoved(self, generator: torch.Generator, state: Tensor) -> bool:
        with DisableTorchFunction(), DisableTorchDispatch():
            return self.has_saved_a_generator and id(state) in self._reads.fresh and generator.get_state().equal(state)

    def _classes_of(self, values: Iterable[Any]) -> None:
        for value in values:
            self._reads.bases(value if isinstance(value, type) else self._reads.class_of(value))

    def _is_overridden(self, value: Any, method: str, *args: Any) -> bool:
        """Whether the class has replaced a special method. If so, that is followed as a call."""
        found = self._reads.class_attribute(self._reads.class_of(value), method)
        is_native = isinstance(found, known.UNBOUND_BUILTINS)
        if found is ABSENT or (is_native and found.__name__ == method):
            return False
        if is_native:  # as in `__getattr__ = dict.__getitem__`
            self.call(found, [value, *args])
        elif type(found) is not FunctionType:
            self.use_all([found, value, *args])
        return True

    def get_attribute(self, owner: Any, name: str) -> None:
        if not self._is_overridden(owner, "__getattribute__", name):
            self._reads.attribute(owner, name)
        self._is_overridden(owner, "__getattr__", name)

    def set_attribute(self, owner: Any, name: str, *value: Any) -> None:
        """Without a value, it deletes."""
        if not self._is_overridden(owner, "__setattr__" if value else "__delattr__", name, *value):
            self._reads.attribute(owner, name, *value)

    def item(self, method: str, container: Any, key: Any, *value: Any) -> Consumer:
        if self._is_overridden(container, method, key, *value):
            return None
        if method == "__contains__" and isinstance(container, set):
            self._reads.member(container, key)
            return self.use_all([key])
        if method == "__contains__" and not isinstance(container, dict | MappingProxyType):
            return self.use_all([container, key])
        is_grouping = method == "__getitem__" and id(container) in self._reads.fresh and type(container) is defaultdict
        if is_grouping and key not in container and container.default_factory in (list, dict, set):
            self._reads.fresh.add(id(container[key]))  # made a moment early, so as to know that it is new
        self._native_item(container, key, *value)
        return None

    def _native_item(self, container: Any, key: Any, assigned: Any = ABSENT) -> None:
        reads = self._reads
        self.use(key)
        if isinstance(container, MappingProxyType):
            self.item("__getitem__", gc.get_referents(container)[0], key)
        elif isinstance(container, dict):
            if reads.entry(container, key, assigned=assigned if type(container) is dict else ABSENT) is ABSENT:
                reads.class_attribute(reads.class_of(container), "__missing__")
        elif isinstance(container, list | deque) and type(key) is int:
            reads.element(container, key)
        elif isinstance(container, np.ndarray) and assigned is ABSENT and (count := _basic_indices(key)) is not None:
            reads.array(container, with_values=count == container.ndim, index=key)
        else:
            self.use_all([container, assigned], deep=isinstance(container, np.ndarray))

    def truth(self, value: Any, measure: Callable[[int], Any] = bool) -> None:
        """Also serves `len`."""
        cls = self._reads.class_of(value)
        methods = [self._reads.class_attribute(cls, name) for name in ("__bool__", "__len__")]
        if issubclass(cls, known.CONTAINERS):
            self._reads.length(value, measure)
        elif issubclass(cls, np.ndarray):
            self._reads.array(value, with_values=measure is bool)
        elif any(isinstance(method, known.UNBOUND_BUILTINS) for method in methods):
            self.use(value, deep=False)

    def use_all(self, values: Iterable[Any], deep: bool = True) -> Consumer:
        for value in values:
            self.use(value, deep)
        return self.use if deep else functools.partial(self.use, deep=False)

    def use(self, value: Any, deep: bool = True, visited: set[tuple[int, bool]] | None = None) -> None:
        """C code gets `value`. It may call it or its special methods, and read its items, and if `deep` theirs too."""
        if type(value) in known.ATOMS or (visited and (id(value), deep) in visited):
            return
        visited = visited or set()
        visited.add((id(value), deep))
        reads = self._reads
        reads.methods(cls := reads.class_of(value), "__")
        reads.require_known(value)
        parts: Iterable[Any] = ()
        if issubclass(cls, np.ndarray):
            reads.array(value)
        elif issubclass(cls, known.CONTAINERS):
            items = reads.contents(value)
            parts = items if deep else ()
        elif issubclass(cls, type):
            reads.methods(value, "")
            _require_pure(value)
        elif issubclass(cls, known.BUILTINS):
            _require_pure(value)
            parts = _receiver(value)
        elif issubclass(cls, weakref.ref):
            reads.guard((id(value), "target"), "a weak reference", functools.partial(weakref.ref.__call__, value))
        elif cls is known.LRU_CACHE and id(value) not in reads.fresh:
            parts, deep = [x for x in gc.get_referents(value) if type(x) is dict or x is value.__wrapped__], False
        elif issubclass(cls, SimpleNamespace):
            reads.attribute(value, "__dict__")
            parts = [vars(value)]
        elif cls is FunctionType:
            self.handed_over.add(value.__code__)
        elif cls is MethodType:
            parts = [value.__func__] if type(value.__func__) is FunctionType else [value.__func__, value.__self__]
        elif issubclass(cls, (*known.VIEWS, slice, functools.partial)) or (
            known.is_opaque(cls) and cls is not GeneratorType
        ):
            parts = self._wrapped_by(value)
            deep = deep or cls in (map, filter) or cls.__module__ == "itertools"
        for part in parts:
            self.use(part, deep, visited)

    def _wrapped_by(self, value: Any) -> list[Any]:
        """The parts of a view or of a fresh iterator. Iterators among them were made for it, or are known already."""
        parts = [each for each in gc.get_referents(value) if each is not type(value)]
        if type(value) in (map, zip):
            parts = [each for part in parts for each in (part if type(part) is tuple else [part])]
        if hasattr(type(value), "__next__"):
            self._reads.fresh.update(
                id(each) for each in parts if known.is_opaque(type(each)) and hasattr(each, "__next__")
            )
        return parts


def _require_pure(function: Any, args: Sequence[Any] = ()) -> None:
    if known.is_pure(function):
        return
    if function is torch.Generator or any(isinstance(each, torch.Generator) for each in args):
        raise NotUnderstood(SEEDING)
    if any(isinstance(each, Tensor) for each in args):
        raise NotUnderstood("reads a tensor's value in Python")
    module = getattr(function, "__module__", None)
    name = f"{module}.{function.__name__}".removeprefix("builtins.") if module else function.__qualname__
    raise NotUnderstood(f"calls {name}, which a tape can't repeat,")


def _receiver(function: Any) -> list[Any]:
    """The object that a method written in C is bound to, if any."""
    owner = getattr(function, "__self__", None)
    return [] if owner is None or isinstance(owner, ModuleType) or getattr(function, "__module__", None) else [owner]


def _basic_indices(key: Any) -> int | None:
    """How many integers there are in an index of integers and slices. None for any other index."""
    kinds = [*map(type, key if type(key) is tuple else [key])]
    return kinds.count(int) if set(kinds) <= {int, slice, type(None), type(...)} else None
