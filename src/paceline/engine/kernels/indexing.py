"""Kernels along the middle axis of a contiguous [outer, length, inner] array: indexing, ordering and running sums."""

from collections.abc import Iterator
from typing import Any

import torch

from paceline.engine.codes import LONGEST_SORT, Op
from paceline.engine.kernels.language import (
    Pointer,
    Strip,
    Value,
    Variable,
    fail_if,
    full,
    lane_numbers,
    lesser,
    scratch,
    span,
    strips,
    where,
)
from paceline.engine.kernels.processor import LANES

_SORTED_AT_ONCE = 2 * LANES


def _parts(index: Pointer, sizes: tuple[Value, ...], ones: tuple[bool, ...]) -> Iterator[Any]:
    """Where each item lies among those picked and among all, with each part of it. Some sizes are known to be 1."""
    size, outer, length, picks, inner = (1 if is_one else n for n, is_one in zip(sizes, ones, strict=True))
    for i in span(0, outer):
        for k in span(0, picks):
            for j in span(0, inner):
                at = (i * picks + k) * inner + j
                place = index[at]
                fail_if((place < 0) | (place >= length))
                among_all = ((i * length + place) * inner + j) * size
                yield from ((at * size, among_all, part) for part in ([0] if ones[0] else strips(size)))


def gather(out: Pointer, x: Pointer, index: Pointer, *sizes: Value, ones: tuple[bool, ...]) -> None:
    """out[i, k, j] = x[i, index[i, k, j], j]."""
    for picked, source, part in _parts(index, sizes, ones):
        (out + picked)[part] = (x + source)[part]


def scatter(out: Pointer, x: Pointer, index: Pointer, *sizes: Value, ones: tuple[bool, ...], adds: bool) -> None:
    """out[i, index[i, k, j], j] = x[i, k, j], or +=."""
    for picked, target, part in _parts(index, sizes, ones):
        value = (x + picked)[part]
        (out + target)[part] = (out + target)[part] + value if adds else value


def arg_extreme(out: Pointer, x: Pointer, outer: Value, length: Value, inner: Value, *, op: Op) -> None:
    """The first position of the largest or smallest element. As in PyTorch, NaN wins either way."""
    for i in span(0, outer):
        for j in span(0, inner):
            source = x + (i * length * inner + j)
            best, position = Variable(source[0]), Variable(full(0, 0, torch.int64))
            for k in span(1, length):
                old, new = best.value, source[k * inner]
                stays = (old != old) | (new <= old if op == Op.MAX else new >= old)
                best.value, position.value = where(stays, old, new), where(stays, position.value, k)
            out[i * inner + j] = position.value


def cumsum(out: Pointer, x: Pointer, outer: Value, length: Value, inner: Value) -> None:
    """As in PyTorch, the running sum of floats is a float64."""
    dtype = torch.float64 if x.dtype.is_floating_point else x.dtype
    for i in span(0, outer):
        for j in span(0, inner):
            total = Variable(full(0, 0, dtype))
            for k in span(0, length):
                at = (i * length + k) * inner + j
                total.value += x[at].to(dtype)
                out[at] = total.value.to(x.dtype)


def _sort_key(x: Value) -> Value:
    """An integer with the order of `x`, in which -0 equals 0 and NaN is last."""
    bits = x.view(torch.int32)
    return where(x != x, 2**31 - 2, where(bits < 0, -(bits & 2**31 - 1), bits))


def sort(values: Pointer, indices: Pointer, x: Pointer, rows: Value, length: Value) -> None:
    """A stable sort of short rows: each element goes to the count of those before it."""
    keys, ranks = (scratch(LONGEST_SORT + _SORTED_AT_ONCE, torch.int32) for _ in range(2))
    for j in span(0, length, _SORTED_AT_ONCE):
        keys[Strip(j, _SORTED_AT_ONCE)] = 0
    for start in span(0, rows * length, length):
        for strip in strips(length):
            keys[Strip(strip.start, strip.lanes)] = _sort_key((x + start)[strip])
        for j in span(0, length, _SORTED_AT_ONCE):
            strip, end = Strip(j, _SORTED_AT_ONCE), lesser(j + _SORTED_AT_ONCE, length)
            mine, rank = keys[strip], Variable(full(0, strip.lanes, torch.int32))
            for k in span(0, j):
                rank.value += where(keys[k] < mine + 1, 1, 0, torch.int32)
            for k in span(j, end):
                is_later = lane_numbers(strip.lanes, torch.int32) > (k - j).to(torch.int32)
                rank.value += where(keys[k] < mine + where(is_later, 1, 0, torch.int32), 1, 0, torch.int32)
            for k in span(end, length):
                rank.value += where(keys[k] < mine, 1, 0, torch.int32)
            ranks[strip] = rank.value
        for j in span(0, length):
            place = start + ranks[j].to(torch.int64)
            values[place], indices[place] = x[start + j], j


def require(flags: Pointer, count: Value) -> None:
    for i in span(0, count):
        fail_if(flags[i] == 0)
