"""Stamps: what native code can compare, in a nanosecond or two, to see that a guarded value is untouched.

In Python, each read of a dict or of a tensor's address would take 50 to 200 ns, and a policy has hundreds. A stamp
may break without cause, since Python then decides. An empty stamp leaves every check to Python.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.engine.codes import Lookup
from paceline.engine.internals import DisableTorchFunction, TensorBase, address_of

ABSENT: Any = object()
"""Stands for the value of a name or key that isn't there."""

_SIZE, _LIST_ITEMS, _DICT_VERSION, _CLASS_VERSION = 16, 24, 24, 384  # where CPython has them, in bytes
_HAS_DICT_VERSIONS = sys.version_info < (3, 13)  # PEP 509. Later, assigning an attribute leaves the version as it is.
_MANAGED_DICT = 1 << 4  # a flag of classes whose instances keep their `__dict__` three words before themselves
_COUNTED = 16  # bytes with which PyTorch's objects start: a table of methods, and counts of references
_LONGEST_LIST = 256
_MOST_INLINE_DIMENSIONS = 5


class Stamp(NamedTuple):
    kind: Lookup
    owner: int
    version_address: int
    """Of a number that changes whenever the dict or class `owner` does, or 0."""
    rows: list[tuple[int, int]]
    """An address or a key, and the word or the address that is expected there."""


def word_at(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def of_entry(namespace: dict[Any, Any], key: Any, value: Any) -> Stamp:
    version = id(namespace) + _DICT_VERSION if _HAS_DICT_VERSIONS else 0
    return Stamp(Lookup.DICT, id(namespace), version, [(id(key), 0 if value is ABSENT else id(value))])


def of_class_attribute(cls: type, name: str, value: Any) -> Stamp:
    return Stamp(Lookup.CLASS, id(cls), id(cls) + _CLASS_VERSION, [(id(name), 0 if value is ABSENT else id(value))])


def of_field(owner: Any, value: Any) -> Stamp:
    """For a value that `owner` points to directly, such as its class or a slot."""
    start = id(owner) - 24 * bool(type(owner).__flags__ & _MANAGED_DICT)
    return _words(x for x in range(start, id(owner) + type(owner).__basicsize__, 8) if word_at(x) == id(value))


def of_size(container: Any, _: Any = None) -> Stamp:
    return _words([id(container) + _SIZE] if isinstance(container, dict | list) else [])


def of_contents(container: Any, _: Any = None) -> Stamp:
    if isinstance(container, list) and (length := list.__len__(container)) <= _LONGEST_LIST:
        items = word_at(id(container) + _LIST_ITEMS)  # compared first, so that freed memory is never read
        return _words([id(container) + _SIZE, id(container) + _LIST_ITEMS, *range(items, items + 8 * length, 8)])
    if isinstance(container, dict) and not dict.__len__(container):
        return of_size(container)
    return _words([id(container) + _DICT_VERSION] if type(container) is dict and _HAS_DICT_VERSIONS else [])


def of_tensor(tensor: Tensor, _: Any = None) -> Stamp:
    with DisableTorchFunction():
        layout = _tensor_layout()
        return _words(layout.words_of(tensor) if layout and tensor.ndim <= _MOST_INLINE_DIMENSIONS else [])


def _words(addresses: Iterable[int]) -> Stamp:
    return Stamp(Lookup.WORD, 0, 0, [(address, word_at(address)) for address in addresses])


def version_addresses(tensors: list[Tensor]) -> np.ndarray | None:
    """Of the counts by which autograd notices that a tensor has changed. None if they can't be found."""
    layout = _tensor_layout()
    return layout and np.array([*map(layout.version_of, tensors)], np.int64)


class _TensorLayout(NamedTuple):
    """Offsets in bytes, in a tensor's C++ object and in the `autograd` record that it points to."""

    end: int
    autograd: int
    requires_grad: int

    def words_of(self, tensor: Tensor) -> list[int]:
        """Those that describe it, each after the pointer that leads there."""
        start, storage = address_of(tensor), address_of(tensor.untyped_storage())
        flag = [record + self.requires_grad] if (record := word_at(start + self.autograd)) else []
        python_object = range(id(tensor) + 8, id(tensor) + TensorBase.__basicsize__, 8)
        return [*python_object, *range(start + _COUNTED, start + self.end, 8), storage + _COUNTED, *flag]

    def version_of(self, tensor: Tensor) -> int:
        """The address of its count of changes, whose pointer comes two words after autograd's."""
        return word_at(address_of(tensor) + self.autograd + 16) + _COUNTED

    def notices(self, change: Callable[[Tensor], Any]) -> bool:
        tensor = torch.zeros(2, 3, device="cpu").requires_grad_().requires_grad_(False)
        stamp = _words(self.words_of(tensor))
        change(tensor)
        return any(word_at(address) != expected for address, expected in stamp.rows)


@functools.cache
@torch.inference_mode(False)
def _tensor_layout() -> _TensorLayout | None:
    """PyTorch promises no layout, so this finds it by experiment, and gives up if any kind of change slips through."""

    def changed_words(start: int, count: int, change: Callable[[], Any]) -> list[int]:
        before = [word_at(start + 8 * i) for i in range(count)]
        change()
        return [8 * i for i in range(count) if word_at(start + 8 * i) != before[i]]

    start = address_of(probe := torch.zeros(7, 11, device="cpu"))
    try:  # two words follow the count of elements, with the dtype, the device and flags
        end = 24 + next(offset for offset in range(_COUNTED, 256, 8) if word_at(start + offset) == probe.numel())
        (autograd,) = changed_words(start, end // 8, probe.requires_grad_)
        (requires_grad,) = changed_words(word_at(start + autograd), 20, lambda: probe.requires_grad_(False))
    except (StopIteration, ValueError):
        return None
    layout = _TensorLayout(end, autograd, requires_grad)
    changes: list[Callable[[Tensor], Any]] = [
        Tensor.requires_grad_,
        Tensor.t_,
        lambda x: x.untyped_storage().resize_(4096),
        lambda x: setattr(x, "data", x.view(torch.int32)),
        lambda x: x.requires_grad_().register_hook(abs) and x.requires_grad_(False),
    ]
    counts = layout.version_of(probe) > _COUNTED and changed_words(layout.version_of(probe), 1, probe.zero_)
    return layout if counts and all(map(layout.notices, changes)) else None
