"""What a tape is made from: buffers, strided views of them, and instructions on those."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from paceline.engine.codes import Kernel


class Unsupported(Exception):
    """No kernel does this, so PyTorch must."""


@dataclass(eq=False, slots=True)
class Buffer:
    """A block of memory. Without `storage` it lives for part of one run, in the tape's arena."""

    nbytes: int
    storage: torch.UntypedStorage | None = None
    constant: float | None = None
    """Its value, if it holds one number that never changes."""
    pending: list["Instruction"] = field(default_factory=list)
    """The instructions that will fill it, until they join a program."""

    def overlaps(self, other: "Buffer") -> bool:
        if self.storage is None or other.storage is None:
            return self is other
        start, other_start = self.storage.data_ptr(), other.storage.data_ptr()
        return start < other_start + other.nbytes and other_start < start + self.nbytes


@dataclass(eq=False, slots=True)
class View:
    """A tensor's geometry. Strides and offset count elements. Its methods move no data."""

    buffer: Buffer
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def empty(cls, shape: Sequence[int], dtype: torch.dtype) -> Self:
        return cls(Buffer(math.prod(shape) * dtype.itemsize), dtype, tuple(shape), dense_strides(shape))

    @classmethod
    def of(cls, tensor: torch.Tensor, buffer: Buffer) -> Self:
        return cls(buffer, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def layout(self) -> list[tuple[int, int]]:
        """Equal for two views of one shape whose elements lie in the same order."""
        return [(length, stride) for length, stride in zip(self.shape, self.strides, strict=True) if length != 1]

    @property
    def is_contiguous(self) -> bool:
        return self.layout == self.viewed_as(self.shape).layout

    def axis(self, dim: int) -> int:
        return dim % max(self.ndim, 1)

    def viewed_as(self, shape: Sequence[int]) -> Self:
        """The same elements in another shape, given that they are contiguous."""
        return self.strided(shape, dense_strides(shape))

    def strided(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> Self:
        return dataclasses.replace(self, shape=tuple(shape), strides=tuple(strides), offset=self.offset + skip)

    def expand(self, shape: Sequence[int]) -> Self:
        kept = [0 if length == 1 else stride for length, stride in zip(self.shape, self.strides, strict=True)]
        return self.strided(shape, [0] * (len(shape) - self.ndim) + kept)

    def permute(self, order: Sequence[int]) -> Self:
        return self.strided([self.shape[i] for i in order], [self.strides[i] for i in order])

    @property
    def T(self) -> Self:
        return self.permute((1, 0))

    def narrow(self, dim: int, start: int, length: int, step: int = 1) -> Self:
        shape, strides = list(self.shape), list(self.strides)
        shape[dim], strides[dim] = length, strides[dim] * step
        return self.strided(shape, strides, start * self.strides[dim])

    def select(self, dim: int, index: int) -> Self:
        return self.narrow(dim, index, 1).permute([i for i in range(self.ndim) if i != self.axis(dim)])

    def unsqueeze(self, dim: int) -> Self:
        dim %= self.ndim + 1
        return self.strided((*self.shape[:dim], 1, *self.shape[dim:]), (*self.strides[:dim], 0, *self.strides[dim:]))


@dataclass(eq=False, slots=True)
class Instruction:
    """One kernel call, or one call back into Python with `inputs + outputs` as tensors."""

    kernel: Kernel | Callable[..., Any]
    outputs: list[View]
    inputs: list[View]
    numbers: list[int] = field(default_factory=list)
    essential: bool = False
    """It must run even if nothing reads its outputs."""
    error: tuple[type[Exception], str] | None = None
    """What to raise if the kernel reports a failure."""
    place: str = ""

    @property
    def views(self) -> list[View]:
        return self.outputs + self.inputs


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))


def merge_dimensions(views: Sequence[View]) -> list[tuple[int, list[int]]]:
    """The fewest (length, stride in each view) that walk all `views`, the first in memory order."""
    lead = views[0]
    merged: list[tuple[int, list[int]]] = []
    for dim in sorted(range(lead.ndim), key=lambda dim: -lead.strides[dim]):
        length, strides = lead.shape[dim], [view.strides[dim] for view in views]
        if length == 1:
            continue
        if merged and merged[-1][1] == [stride * length for stride in strides]:
            length *= merged.pop()[0]
        merged.append((length, strides))
    return merged
