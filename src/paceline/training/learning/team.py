"""The processes that train one agent together, and the few things that they do in common."""

import atexit
import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline import engine
from paceline.errors import WorkerError
from paceline.pools.keepalive import probing_new_connections


def launched_ranks() -> tuple[int, int]:
    """This process's rank and the number of ranks, by an existing process group or by what torchrun has set."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    is_launched = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))
    return (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if is_launched else (0, 1)


def _leave() -> None:
    """Gloo's threads can abort a process that ends while its group is still there."""
    if dist.is_initialized():
        dist.destroy_process_group()


class Alone:
    """A team of one, which has nothing to share."""

    rank, size = 0, 1

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Sets each tensor to its mean over the ranks. Captured code may call it."""

    def mean_and_std(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation of the values of all ranks together."""
        return values.mean(), values.std()


class Team(Alone):
    """On the default process group, which is made with gloo if there is none. All ranks must make the same calls."""

    def __init__(self) -> None:
        self.rank, self.size = launched_ranks()
        if not dist.is_initialized():
            with self._in_touch(), probing_new_connections():
                dist.init_process_group("gloo")
            atexit.register(_leave)

    def average(self, tensors: Sequence[Tensor]) -> None:
        flat = torch.cat([each.reshape(-1) for each in tensors])
        engine.uncaptured(self._add_up, flat)
        for each, total in zip(tensors, flat.split([each.numel() for each in tensors]), strict=True):
            each.copy_(total.view_as(each) / self.size)

    def mean_and_std(self, values: Tensor) -> tuple[Tensor, Tensor]:
        moments, count = torch.stack([values.double().mean(), values.double().square().mean()]), len(values) * self.size
        self.average([moments])
        variance = (moments[1] - moments[0].square()).clamp(min=0) * (count / (count - 1))
        return moments[0].float(), variance.sqrt().float()

    def _add_up(self, tensor: Tensor) -> None:
        with self._in_touch():
            dist.all_reduce(tensor)

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value, in the order of the ranks."""
        values: list[Any] = [None] * self.size
        with self._in_touch():
            dist.all_gather_object(values, value)
        return values

    def follow_leader(self, tensors: Sequence[Tensor]) -> None:
        with self._in_touch(), torch.no_grad():
            for each in tensors:
                dist.broadcast(each.detach(), 0)

    @contextlib.contextmanager
    def _in_touch(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise WorkerError(
                f"Rank {self.rank} of {self.size} has lost touch with the others, so it stops: one of them has died, "
                f"failed or hung. Look at their output, then resume the run. PyTorch said: {str(error).splitlines()[0]}"
            ) from None
