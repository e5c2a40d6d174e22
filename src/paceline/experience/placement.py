"""Where batches go, and a copy of a store's observations on a GPU, so that a draw sends little but slot numbers."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from paceline.engine.devices import CPU, uploaded
from paceline.errors import SettingError
from paceline.experience.store import Store

_CHUNK_BYTES = 2**26  # sent at a time, so that catching up with a whole store needs no second copy of it


class ResidentObservations:
    """It follows the store, which stays the original: checkpoints, hindsight and n-step sums read that."""

    def __init__(self, store: Store, device: torch.device, left_out: Collection[str] = ()) -> None:
        self._store, self._device = store, device
        self.names = [name for name in store.observations.leaves if name not in left_out]
        self._tables: dict[str, Tensor] = {}
        """An observation for each slot or, of stacked ones, the frames."""
        self._seen = store.clearings, 0

    def gather(self, name: str, slots: np.ndarray, target: Tensor) -> None:
        if name in self._store.stacks:
            self._stack(name, self._store.columns[name][slots], target)
        else:
            torch.index_select(self._tables[name], 0, uploaded(slots, self._device), out=target)

    def gather_successors(self, name: str, slots: np.ndarray, target: Tensor) -> None:
        store = self._store
        if name in store.stacks:
            return self._stack(name, store.stored_successors(name, slots), target)
        self.gather(name, store.after(slots), target)
        if len(rows := np.flatnonzero(store.links[slots] >= 0)):  # the few final observations come from the host
            finals = store.pool[name][store.links[slots[rows]]]
            target.index_copy_(0, uploaded(rows, self._device), uploaded(finals, self._device))

    def _stack(self, name: str, numbers: np.ndarray, target: Tensor) -> None:
        (count, depth), pixels = numbers.shape, self._store.stacks[name].pixels
        frames = self._tables[name].index_select(0, uploaded(numbers.ravel(), self._device))
        by_piece = target.view(count, -1).view(torch.uint8).view(count, pixels, depth, -1)
        by_piece.copy_(frames.view(count, depth, pixels, -1).transpose(1, 2))

    def catch_up(self) -> None:
        """Sends what has been written since the last call."""
        store, (clearings, written) = self._store, self._seen
        if self._tables and self._seen == (store.clearings, store.written):
            return
        self._seen = store.clearings, store.written
        for name in self.names:
            source = store.stacks[name].pool if name in store.stacks else store.columns[name]
            is_current = name in self._tables and len(self._tables[name]) == len(source)
            if not is_current:
                self._allocate(name, source)
            # A push may also move the successor of the row before, and it writes that of its own into the row after.
            first = written - 1 if is_current and clearings == store.clearings else 0
            times = np.arange(max(first, store.written - store.length, 0), store.written + 1)
            items = store.slot_at(times[:, None], np.arange(store.n_envs)).ravel()
            if name in store.stacks:
                items = np.union1d(store.columns[name][items], store.stored_successors(name, items)).astype(np.int64)
            for chunk in np.array_split(items, 1 + len(items) * source[:1].nbytes // _CHUNK_BYTES):
                self._tables[name].index_copy_(0, uploaded(chunk, self._device), uploaded(source[chunk], self._device))

    def _allocate(self, name: str, source: np.ndarray) -> None:
        self._tables.pop(name, None)
        try:
            dtype = torch.from_numpy(source[:0]).dtype
            self._tables[name] = torch.zeros(source.shape, dtype=dtype, device=self._device)
        except torch.OutOfMemoryError:
            raise SettingError(
                f"{name} needs {source.nbytes / 1e9:.1f} GB, which {self._device} doesn't have free. "
                "Lower buffer_size (or n_steps), or leave out store_on_device."
            ) from None


@dataclass(frozen=True, eq=False)
class Placement:
    device: torch.device = CPU
    resident: ResidentObservations | None = None

    @classmethod
    def of(cls, store: Store, device: torch.device, resident: bool, left_out: Collection[str] = ()) -> Self:
        return cls(device, ResidentObservations(store, device, left_out) if resident else None)


HOST = Placement()
