"""Keeps one `Buffer` for each piece of memory that a recorded call touches."""

import gc
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from paceline.engine.internals import address_of, storage_from_weak_reference
from paceline.engine.program import Buffer, View


class Buffers:
    def __init__(self) -> None:
        self.identities: dict[Buffer, Any] = {}
        self.origins: dict[Buffer, str] = {}
        """Where the call made each of its own buffers."""
        self._known: dict[int, tuple[Buffer, StorageWeakRef]] = {}

    def find(self, tensor: Tensor) -> Buffer | None:
        if tensor.layout != torch.strided:
            return None
        known = self._known.get(address_of(tensor.untyped_storage()))
        return known[0] if known else None

    def view(self, tensor: Tensor) -> View | None:
        """Nothing, if the memory of `tensor` is new."""
        memory = tensor.untyped_storage()
        known = self._known.get(address_of(memory))
        if known is None:
            return None
        buffer = known[0]
        if (nbytes := memory.nbytes()) > buffer.nbytes:
            buffer.nbytes = nbytes
        return View.of(tensor, buffer)

    def is_from_outside(self, tensor: Tensor) -> bool:
        return self.find(tensor) not in self.origins

    def add_temporary(self, tensor: Tensor, origin: str) -> View:
        buffer = self._add(tensor, None, len(self._known))
        self.origins[buffer] = origin
        return View.of(tensor, buffer)

    def add_input(self, tensor: Tensor) -> Buffer:
        return self._add(tensor, tensor.untyped_storage(), len(self._known))

    def add_external(self, tensor: Tensor) -> View:
        memory = tensor.untyped_storage()
        return View.of(tensor, self._add(tensor, memory, ("address", memory.data_ptr())))

    def add_literal(self, tensor: Tensor) -> None:
        """Adds a tensor that was made from Python data or from a NumPy array."""
        self._add(tensor, tensor.untyped_storage(), _Contents(tensor))

    def is_literal(self, buffer: Buffer) -> bool:
        return isinstance(self.identities[buffer], _Contents)

    def has_changed_literal(self) -> bool:
        """Whether NumPy code has written to an array since a tensor began to share it."""
        return any(each.has_changed() for each in self.identities.values() if isinstance(each, _Contents))

    def first_leak(self) -> str | None:
        """The origin of a temporary that something still holds."""
        if self._live_temporaries():
            gc.collect()  # slow, so only when it can change the answer
        return next((self.origins[buffer] for buffer, _ in self._live_temporaries()), None)

    def pin_live_temporaries(self) -> None:
        """Has a tape work on the very memory that Python still holds."""
        for buffer, memory in self._live_temporaries():
            buffer.storage = storage_from_weak_reference(memory.cdata)

    def _live_temporaries(self) -> list[tuple[Buffer, StorageWeakRef]]:
        known = self._known.values()
        return [(buffer, memory) for buffer, memory in known if buffer.storage is None and not memory.expired()]

    def _add(self, tensor: Tensor, storage: torch.UntypedStorage | None, identity: Any) -> Buffer:
        memory = tensor.untyped_storage()
        buffer = Buffer(memory.nbytes(), storage)
        # The weak reference lets the memory go, but keeps its key from being used again.
        self._known[address_of(memory)] = buffer, StorageWeakRef(memory)
        self.identities[buffer] = identity
        return buffer


class _Contents:
    """Equal for two tensors that hold the same bits at the time of comparing."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.detach()
        self._first_bits = self._bits()

    def has_changed(self) -> bool:
        return not torch.equal(self._bits(), self._first_bits)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Contents) and torch.equal(self._bits(), other._bits())

    def _bits(self) -> Tensor:
        flat = self._tensor.new_empty(self._tensor.numel())
        flat.view(self._tensor.shape).copy_(self._tensor)
        return flat.view(torch.uint8)
