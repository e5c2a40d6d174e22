"""Makes a guard for each attribute, item, tensor and array that running code reads."""

import functools
import gc
import operator
import sys
from collections.abc import Callable
from types import GetSetDescriptorType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from paceline.engine.guards import Guard, known, stamps
from paceline.engine.guards.stamps import ABSENT
from paceline.engine.internals import DisableTorchFunction, TensorBase, hooks_of
from paceline.engine.places import place

MAX_GUARDS = 100_000
MAX_ITEMS = 4096
MAX_ARRAY_BYTES = 1 << 20

_CLASS, _BASES = vars(object)["__class__"], vars(type)["__mro__"]
_ARRAY_LAYOUT = ("shape", "strides", "dtype", "ndim", "size")


class NotUnderstood(Exception):
    """The code does something that no guard can cover. The message goes on from "it"."""


class Reads:
    """An object is guarded unless the call is known to have made it.

    A write is guarded like a read, before it happens, so that the recording finds it as a change when the call is over.
    """

    def __init__(self, is_temporary: Callable[[Tensor], bool], use_hooks: Callable[[Any], None]) -> None:
        self.guards: dict[Any, Guard] = {}
        self.fresh: set[int] = set()
        """The ids of objects that the call made. Only an object that is newer still can take such an id over."""
        self.stores: dict[Any, tuple[dict[Any, Any], Any, Any]] = {}
        """Where the call put one of its tensors without looking first: the dict, the key, and what was there."""
        self._is_temporary, self._use_hooks = is_temporary, use_hooks

    def guard(self, key: Any, label: str, read: Callable[[], Any], stamp: Any = None) -> Any:
        """Expects `read()` to go on giving what it gives now, and gives that."""
        if key not in self.guards:
            if len(self.guards) == MAX_GUARDS:
                raise NotUnderstood(f"reads over {MAX_GUARDS:,} Python values")
            self.guards[key] = Guard(label, place(), read, value := read(), stamp)
            # Another thread may have made it meanwhile, or Python on demand, as it does an object's `__dict__`.
            self.fresh.difference_update(map(id, value if type(value) is tuple else [value]))
        return self.guards[key].expected

    def is_fresh(self, value: Any) -> bool:
        if id(value) not in self.fresh and (
            self._is_temporary(value) if type(value) is Tensor else issubclass(type(value), FunctionCtx)
        ):
            self.fresh.add(id(value))
        return id(value) in self.fresh

    def has_met(self, value: Any) -> bool:
        return (id(value), _CLASS) in self.guards and not isinstance(value, Tensor)

    def entry(self, namespace: dict[Any, Any], key: Any, label: str = "", assigned: Any = ABSENT) -> Any:
        """Of the dict itself, whatever a subclass overrides. The code reads it, or is about to have it `assigned`."""
        value, location = dict.get(namespace, key, ABSENT), (id(namespace), key if type(key) is str else id(key))
        if id(namespace) in self.fresh or location in self.guards or location in self.stores:
            return value
        if type(key) is str and type(assigned) is Tensor and self.is_fresh(assigned):
            self.stores[location] = namespace, key, value
        else:
            label = label or (f"the item {key!r} of a dict" if type(key) in known.ATOMS else "an item of a dict")
            read = functools.partial(dict.get, namespace, key, ABSENT)
            self.guard(location, label, read, functools.partial(stamps.of_entry, namespace, key))
        return value

    def field(self, owner: Any, descriptor: Any, label: str = "", is_pointer: bool = True) -> Any:
        """What a descriptor written in C gives. With `is_pointer`, `owner` holds that value, and doesn't compute it."""
        read = functools.partial(_value_or_absent, descriptor.__get__, owner)
        if id(owner) in self.fresh:
            return read()
        label = label or f"{type(owner).__name__}.{descriptor.__name__}"
        return self.guard(
            (id(owner), descriptor), label, read, is_pointer and functools.partial(stamps.of_field, owner)
        )

    def class_of(self, value: Any) -> type:
        cls = type(value)
        if known.is_immutable(cls) or (id(value), _CLASS) in self.guards or self.is_fresh(value):
            return cls
        if issubclass(cls, Tensor):
            self.tensor(value)
        return self.field(value, _CLASS, f"the class of a {cls.__name__}")

    def bases(self, cls: type) -> tuple[type, ...]:
        return cls.__mro__ if known.is_immutable(cls) else self.field(cls, _BASES, f"the bases of {cls.__name__}")

    def class_attribute(self, cls: type, name: str) -> Any:
        """What `cls` or a base holds, without running a descriptor."""
        if known.is_immutable(cls):
            return _find_in(cls, name)
        if (key := (id(cls), name)) not in self.guards:
            name = sys.intern(name)
            stamp = functools.partial(stamps.of_class_attribute, cls, name)
            self.guard(key, f"{cls.__name__}.{name}", functools.partial(_find_in, cls, name), stamp)
        return self.guards[key].expected

    def methods(self, cls: type, prefix: str) -> None:
        """For C code, which looks methods up unseen: all that start with `prefix`, and that none is added."""
        for base in self.bases(cls):
            namespace = _namespace_of(base)
            if not known.is_immutable(base) and (key := (id(base), "methods", prefix)) not in self.guards:
                self.guard(
                    key,
                    f"the methods of {base.__name__}",
                    namespace.__len__,
                    lambda _, of=namespace: stamps.of_size(of),
                )
                for name in [
                    name for name, member in namespace.items() if name.startswith(prefix) and _is_code(member)
                ]:
                    self.entry(namespace, name, f"{base.__name__}.{name}")

    def attribute(self, owner: Any, name: str, assigned: Any = ABSENT) -> None:
        """Follows `object.__getattribute__`, or `object.__setattr__`. Python code that they run is traced in turn."""
        cls = self.class_of(owner)
        if cls is super:
            return self.inherited(owner.__thisclass__, owner.__self__, name)
        self.require_known(owner)
        self._descriptor(owner, found := self.class_attribute(cls, name))
        is_fresh, label = self.is_fresh(owner), f"{owner.__name__ if cls is ModuleType else cls.__name__}.{name}"
        if issubclass(cls, type):
            self._descriptor(None, self.class_attribute(owner, name))
        elif is_fresh and name == "__dict__" and assigned is not ABSENT:
            self.fresh.discard(id(owner))  # it may now share its state with older objects
        elif is_fresh and name == "__dict__" and cls.__dictoffset__:
            self.fresh.add(id(vars(owner)))
        elif cls is MethodType and found is ABSENT:
            self.attribute(owner.__func__, name)
        elif cls.__dictoffset__ and not is_fresh:
            namespace, has_setter = self.field(owner, _dict_descriptor(cls)), hasattr(type(found), "__set__")
            value = self.entry(namespace, name, label, ABSENT if has_setter else assigned)
            if value is ABSENT and issubclass(cls, ModuleType):
                self.entry(namespace, "__getattr__", label)

    def inherited(self, cls: type, owner: Any, name: str) -> None:
        """Follows `super(cls, owner)`."""
        bases = self.bases(owner if cls not in type(owner).__mro__ else self.class_of(owner))
        for base in bases[bases.index(cls) + 1 :]:
            namespace = _namespace_of(base)
            if not known.is_immutable(base):
                self.entry(namespace, name, f"{base.__name__}.{name}")
            if name in namespace:
                return self._descriptor(owner, namespace[name])

    def _descriptor(self, owner: Any, found: Any) -> None:
        kind = type(found)
        if not known.is_immutable(kind):
            self.class_attribute(kind, "__get__")
        elif owner is None:
            return
        elif kind is property and not hasattr(found.fget, "__code__"):
            raise NotUnderstood(f"reads a property of a {type(owner).__name__} that is written in C")
        elif kind not in (MemberDescriptorType, GetSetDescriptorType) or found.__name__ in ("__class__", "__dict__"):
            return
        elif found.__objclass__ is np.ndarray:
            self.array(owner, with_values=found.__name__ not in _ARRAY_LAYOUT)
        elif found.__objclass__ is TensorBase and found.__name__ == "_version":
            raise NotUnderstood("reads a tensor's version")
        elif found.__objclass__ is not TensorBase and not isinstance(owner, known.CONSTANTS):
            self.field(owner, found, is_pointer=not known.native_bases(found.__objclass__))

    def require_known(self, value: Any) -> None:
        if known.is_opaque(type(value)) and id(value) not in self.fresh:
            raise NotUnderstood(f"reads or changes Python state that no guard can see ({_name_of(value)})")

    def length(self, container: Any, measure: Callable[[int], Any] = int) -> None:
        length = _native_kind(container).__len__
        self._part(container, measure, lambda: measure(length(container)), stamps.of_size)

    def element(self, sequence: Any, index: int) -> None:
        read = functools.partial(_value_or_absent, _native_kind(sequence).__getitem__, sequence, index)
        self._part(sequence, index, read, stamps.of_contents)

    def member(self, container: set[Any], value: Any) -> None:
        self._part(container, ("has", id(value)), functools.partial(set.__contains__, container, value), None)

    def contents(self, container: Any) -> tuple[Any, ...]:
        """Gives the items in order, or a dict's keys and values."""
        kind = _native_kind(container)
        if kind.__len__(container) > MAX_ITEMS and kind is not tuple and id(container) not in self.fresh:
            raise NotUnderstood(f"reads all of a {kind.__name__} of over {MAX_ITEMS:,} items")

        def read() -> tuple[Any, ...]:
            return *kind.__iter__(container), *(dict.values(container) if issubclass(kind, dict) else ())

        self._part(container, "all", read, stamps.of_contents)
        return read()

    def _part(self, container: Any, part: Any, read: Callable[[], Any], stamp: Any) -> None:
        if id(container) not in self.fresh and not isinstance(container, tuple | frozenset):
            label = f"the contents of a {type(container).__name__}"
            self.guard((id(container), "part", part), label, read, stamp and functools.partial(stamp, container))

    def array(self, array: np.ndarray, with_values: bool = True, index: Any = ...) -> None:
        """Its layout, and the values at `index`. A view of it is guarded in turn, once something reads that."""
        if array.dtype.hasobject:
            raise NotUnderstood("reads a NumPy array of objects")
        self._part(array, "layout", functools.partial(operator.attrgetter(*_ARRAY_LAYOUT[:3]), array), None)
        owner = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        if with_values and (owner.base is not None or id(owner) not in self.fresh):
            if index is ... and array.nbytes > MAX_ARRAY_BYTES:
                raise NotUnderstood(f"reads all of a NumPy array of over {MAX_ARRAY_BYTES >> 20} MiB")
            self.guard((id(array), "values", repr(index)), "a NumPy array", lambda: np.asarray(array)[index].tobytes())

    def tensor(self, tensor: Tensor) -> None:
        """All but its values, which a tape reads where they lie."""
        if (id(tensor), "tensor") not in self.guards and not nn.parameter.is_lazy(tensor):
            label, stamp = (
                "a tensor's memory, shape, hooks or requires_grad",
                functools.partial(stamps.of_tensor, tensor),
            )
            *_, hooks, late_hooks = self.guard(
                (id(tensor), "tensor"), label, functools.partial(_describe, tensor), stamp
            )
            self._use_hooks((hooks, late_hooks))  # autograd calls them from C


def _describe(x: Tensor) -> tuple[Any, ...]:
    with DisableTorchFunction():
        memory = (x.data_ptr(), x.stride()) if x.layout == torch.strided else None
        return memory, x.shape, x.dtype, x.device, x.requires_grad, *hooks_of(x)


def _value_or_absent(get: Callable[..., Any], *args: Any) -> Any:
    try:
        return get(*args)
    except (AttributeError, IndexError, ValueError):  # the last is from an empty cell
        return ABSENT


def _find_in(cls: type, name: str) -> Any:
    for base in cls.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return ABSENT


def _namespace_of(cls: type) -> dict[str, Any]:
    """The dict behind the read-only view."""
    return gc.get_referents(cls.__dict__)[0]


def _dict_descriptor(cls: type) -> Any:
    for base in cls.__mro__:
        if isinstance(found := base.__dict__.get("__dict__"), GetSetDescriptorType | MemberDescriptorType):
            return found
    raise NotUnderstood(f"reads from a {cls.__name__}, which hides its __dict__,")


def _is_code(member: Any) -> bool:
    return callable(member) or isinstance(member, classmethod) or member is None


def _name_of(value: Any) -> str:
    return getattr(value, "__qualname__", None) or f"a {type(value).__name__}"


def _native_kind(container: Any) -> Any:
    return next(kind for kind in known.CONTAINERS if issubclass(type(container), kind))
