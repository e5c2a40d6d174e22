"""Working with a GPU without waiting for it."""

import numpy as np
import torch
from torch import Tensor

from paceline.errors import DivergedError

CPU = torch.device("cpu")
_MAX_MESSAGES = 64


class Mirror:
    """Host arrays, each with a tensor at a fixed address on a device. On the CPU the two are one memory."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_apart = device.type != "cpu"
        self._pairs: list[tuple[Tensor, Tensor]] = []

    def add(self, array: np.ndarray) -> Tensor:
        host = torch.from_numpy(array)
        if not self.is_apart:
            return host
        self._pairs.append((host, uploaded(array, self.device)))
        return self._pairs[-1][1]

    def upload(self) -> None:
        for host, tensor in self._pairs:
            tensor.copy_(host, non_blocking=True)

    def download(self) -> None:
        """Waits for the device."""
        for host, tensor in self._pairs:
            host.copy_(tensor)


def uploaded(array: np.ndarray, device: torch.device) -> Tensor:
    """The array may be reused at once: memory that isn't pinned is staged before such a copy returns."""
    return torch.from_numpy(array).to(device, non_blocking=True)


class PendingChecks:
    """The checks made on one device. To raise at once would be to wait, so a failure only sets a flag there."""

    def __init__(self, device: torch.device) -> None:
        self._rows: dict[str, int] = {}
        self._failed = torch.zeros(_MAX_MESSAGES, dtype=torch.bool, device=device)

    def note(self, condition: Tensor, message: str) -> None:
        row = self._rows.setdefault(message, min(len(self._rows), _MAX_MESSAGES - 1))
        self._failed[row].logical_or_(~condition.all())

    def raise_failure(self) -> None:
        failed = self._failed.tolist() if self._rows else []
        for message, row in self._rows.items():
            if failed[row]:
                self._failed.zero_()
                raise DivergedError(message)


_pending: dict[torch.device, PendingChecks] = {}


def pending_checks(device: torch.device) -> PendingChecks:
    if device not in _pending:
        with torch.inference_mode(False):
            _pending[device] = PendingChecks(device)
    return _pending[device]


def raise_failed_checks() -> None:
    """Waits for each device that a `check` has run on, and raises if one failed."""
    for checks in _pending.values():
        checks.raise_failure()
