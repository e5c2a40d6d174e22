"""What a tape is made from: buffers, strided views of them, and instructions on those."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from paceline.engine.codes import Kernel, Op


class Unsupported(Exception):
    """No kernel does this, so PyTorch must."""


@dataclass(eq=False, slots=True, weakref_slot=True)
class Buffer:
    """A block of memory. Without `storage` it lives for part of one run, in the tape's arena."""

    nbytes: int
    storage: torch.UntypedStorage | None = None
    constant: float | None = None
    """Its value, if it holds one number that never changes."""
    pending: list["Instruction"] = field(default_factory=list)
    """The instructions that will fill it, until they join a program."""
    repeats: int = 1
    """How many matrix products take it in the same way, and so can share a rearranged copy."""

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
    def empty(cls, shape: Sequence[int], dtype: torch.dtype, strides: tuple[int, ...] | None = None) -> Self:
        """A new temporary. `strides` must be dense."""
        shape = tuple(shape)
        return cls(Buffer(math.prod(shape) * dtype.itemsize), dtype, shape, strides or dense_strides(shape))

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
    def layout(self) -> tuple[tuple[int, int], ...]:
        """Equal for two views of one shape whose elements lie in the same order."""
        return _layout(self.shape, self.strides)

    @property
    def is_contiguous(self) -> bool:
        dense = dense_strides(self.shape)
        return self.strides == dense or self.layout == _layout(self.shape, dense)

    @property
    def is_dense(self) -> bool:
        """Whether its elements fill a block of memory, in any order."""
        return self.layout == _layout(self.shape, dense_like(self.shape, self.strides))

    @property
    def is_whole(self) -> bool:
        """Whether its elements are all of its buffer, once each."""
        return self.offset == 0 and self.size * self.dtype.itemsize == self.buffer.nbytes and self.is_dense

    @property
    def geometry(self) -> tuple[Any, ...]:
        return self.dtype, self.shape, self.strides, self.offset

    def axis(self, dim: int) -> int:
        return dim % max(self.ndim, 1)

    def viewed_as(self, shape: Sequence[int]) -> Self:
        """The same elements in another shape, given that they are contiguous."""
        return self.strided(shape, dense_strides(tuple(shape)))

    def strided(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> Self:
        return type(self)(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset + skip)

    def moved(self, buffer: Buffer, skip: int = 0) -> Self:
        return type(self)(buffer, self.dtype, self.shape, self.strides, self.offset + skip)

    def expand(self, shape: Sequence[int]) -> Self:
        return self.strided(shape, expanded_strides(self.shape, self.strides, len(shape)))

    def permute(self, order: Sequence[int]) -> Self:
        return self.strided([self.shape[i] for i in order], [self.strides[i] for i in order])

    @property
    def T(self) -> Self:
        """With the last two dimensions swapped."""
        return self.permute([*range(self.ndim - 2), -1, -2])

    def narrow(self, dim: int, start: int, length: int, step: int = 1) -> Self:
        shape, strides = list(self.shape), list(self.strides)
        shape[dim], strides[dim] = length, strides[dim] * step
        return self.strided(shape, strides, start * self.strides[dim])

    def select(self, dim: int, index: int) -> Self:
        return self.narrow(dim, index, 1).permute([i for i in range(self.ndim) if i != self.axis(dim)])

    def unflatten(self, dim: int, count: int) -> Self:
        """Cuts `dim` into `count` equal parts."""
        shape, strides, length = [*self.shape], [*self.strides], self.shape[dim] // count
        shape[dim : dim + 1], strides[dim : dim + 1] = (count, length), (length * strides[dim], strides[dim])
        return self.strided(shape, strides)

    def unsqueeze(self, dim: int) -> Self:
        dim %= self.ndim + 1
        return self.strided((*self.shape[:dim], 1, *self.shape[dim:]), (*self.strides[:dim], 0, *self.strides[dim:]))


@dataclass(eq=False, slots=True)
class Instruction:
    """One kernel call, or one call back into Python with `inputs + outputs` as tensors."""

    kernel: Kernel | Callable[..., Any]
    outputs: list[View]
    inputs: list[View]
    numbers: Sequence[int] = ()
    tasks: int = 1
    """Into how many parts it falls, which threads may share."""
    essential: bool = False
    """It must run even if nothing reads its outputs."""
    error: tuple[type[Exception], str] | None = None
    """What to raise if the kernel reports a failure."""
    place: str = ""
    lane: int = 0
    after: int = 0
    """How many calls of the other lane must be done first."""
    op: Op | None = None
    """The function of a `MAP`, or of a `REDUCE`, where `MUL` stands for the sum of squares."""
    options: dict[str, Any] = field(default_factory=dict)
    """The kernel's keyword arguments. Each choice of them is compiled by itself."""

    @property
    def views(self) -> list[View]:
        return self.outputs + self.inputs


# A long tape has few distinct geometries, so each of these is worked out once.
Sizes = tuple[int, ...]
remembered = functools.lru_cache(maxsize=4096)


@remembered
def _layout(shape: Sizes, strides: Sizes) -> tuple[tuple[int, int], ...]:
    return tuple((length, stride) for length, stride in zip(shape, strides, strict=True) if length != 1)


@remembered
def dense_strides(shape: Sizes) -> Sizes:
    return tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))


def memory_order(strides: Sizes) -> list[int]:
    """The dimensions, outermost first."""
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


@remembered
def dense_like(shape: Sizes, strides: Sizes) -> Sizes:
    """Strides without gaps or repeats, that keep the order of `strides`."""
    order = memory_order(strides)
    return tuple(math.prod(shape[inner] for inner in order[order.index(dim) + 1 :]) for dim in range(len(shape)))


@remembered
def expanded_strides(shape: Sizes, strides: Sizes, ndim: int) -> Sizes:
    return (0,) * (ndim - len(shape)) + tuple(0 if n == 1 else step for n, step in zip(shape, strides, strict=True))


def merge_dimensions(shape: Sizes, *operands: Sizes) -> list[tuple[int, list[int]]]:
    """The fewest (length, stride of each operand) that walk `shape`, in the first operand's memory order."""
    merged: list[tuple[int, list[int]]] = []
    for dim in memory_order(operands[0]):
        length, strides = shape[dim], [operand[dim] for operand in operands]
        if length == 1:
            continue
        if merged and merged[-1][1] == [stride * length for stride in strides]:
            length *= merged.pop()[0]
        merged.append((length, strides))
    return merged
