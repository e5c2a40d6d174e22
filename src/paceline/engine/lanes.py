"""Deals a run of kernel calls into two lanes that threads can walk side by side, such as an actor's and a critic's.

Each call goes where it would end soonest, by rough counts of cycles. Every call stays as it is, and
waits for all that it depends on, so the results are the same bits however the lanes are walked.
"""

import bisect
import math
from collections import defaultdict
from typing import NamedTuple

from paceline.engine.codes import Kernel
from paceline.engine.loops import cost_of
from paceline.engine.passes import regions_of
from paceline.engine.program import Buffer, Instruction, View

_SIGNAL = 1000  # cycles for one core to learn that the other is done
_CYCLES_PER_BYTE_MOVED = 0.3  # from one core's cache to the other's
_WORTH_A_THREAD = 40_000  # cycles saved
_LEAST_GAIN = 0.1
_SMALL = 500  # cycles
_GAPS_SEARCHED = 16
_STATE = Buffer(1)
"""Stands for all that outlives a run: a call that can fail must see the earlier changes done, and no later one."""


class _Access(NamedTuple):
    start: int
    end: int
    step: int


def into_lanes(steps: list[Instruction]) -> list[Instruction]:
    """The first lane's calls and then the second's, or `steps` as they are if that would gain little."""
    costs = [*map(_cycles, steps)]
    if sum(costs) < 2 * _WORTH_A_THREAD:
        return steps
    needs = _dependencies(steps)
    lanes, starts, ends = _schedule(steps, costs, needs)
    if sum(costs) - max(ends) < max(_WORTH_A_THREAD, _LEAST_GAIN * sum(costs)):
        return steps
    order = sorted(range(len(steps)), key=lambda i: (lanes[i], starts[i]))
    in_first = lanes.count(0)
    counts = {i: 1 + place - lanes[i] * in_first for place, i in enumerate(order)}
    for i, step in enumerate(steps):
        step.lane, step.after = lanes[i], max((counts[j] for j in needs[i] if lanes[j] != lanes[i]), default=0)
    return [steps[i] for i in order]


def _schedule(
    steps: list[Instruction], costs: list[float], needs: list[set[int]]
) -> tuple[list[int], list[float], list[float]]:
    """The lane, start and end of each."""
    lanes, starts, ends = [-1] * len(steps), [0.0] * len(steps), [0.0] * len(steps)
    gaps = [(0.0, math.inf)], [(float(_SIGNAL), math.inf)]
    cached_in: dict[Buffer, set[int]] = {}

    def fit(i: int, lane: int) -> tuple[float, int, float, int]:
        ready = max((ends[j] + _SIGNAL * (lanes[j] != lane) for j in needs[i] if lanes[j] >= 0), default=0.0)
        moved = sum(_bytes(view) for view in steps[i].views if lane not in cached_in.get(view.buffer, (lane,)))
        length = costs[i] + _CYCLES_PER_BYTE_MOVED * moved
        first = max(bisect.bisect(gaps[lane], (ready,)) - 1, len(gaps[lane]) - _GAPS_SEARCHED, 0)
        gap = next(k for k, (a, b) in enumerate(gaps[lane][first:], first) if max(a, ready) + length <= b)
        start = max(gaps[lane][gap][0], ready)
        return start + length, lane, start, gap

    def place(i: int, lane: int) -> None:
        for j in needs[i]:
            if lanes[j] < 0:
                place(j, lane)
        ends[i], lanes[i], starts[i], gap = fit(i, lane)
        opens, closes = gaps[lane][gap]
        gaps[lane][gap : gap + 1] = [(a, b) for a, b in ((opens, starts[i]), (ends[i], closes)) if b - a > _SMALL]
        for view in steps[i].inputs:
            cached_in.get(view.buffer, set()).add(lane)
        cached_in.update((view.buffer, {lane}) for view in steps[i].outputs)

    # A small call isn't worth a crossing. It follows what it waits for or, if that is nothing, what first needs it.
    for i, step in enumerate(steps):
        if step.error:
            place(i, 0)
        elif costs[i] >= _SMALL:
            place(i, min(fit(i, 0), fit(i, 1))[1])
        elif needs[i]:
            place(i, max(lanes[max(needs[i], key=ends.__getitem__)], 0))
    for i in range(len(steps)):
        if lanes[i] < 0:
            place(i, 0)
    return lanes, starts, ends


def _dependencies(steps: list[Instruction]) -> list[set[int]]:
    """For each call, the earlier ones that write what it touches, or read what it writes."""
    regions = regions_of({view.buffer for step in steps for view in step.views})
    reads, writes = defaultdict[Buffer, list[_Access]](list), defaultdict[Buffer, list[_Access]](list)
    needs = []
    for i, step in enumerate(steps):
        read = [(regions.get(x.buffer, x.buffer), *_extent(step, x)) for x in step.inputs]
        written = [(regions.get(x.buffer, x.buffer), *_extent(step, x)) for x in step.outputs]
        if step.error:
            written.append((_STATE, 0, 1))
        elif any(view.buffer.storage is not None for view in step.outputs):
            read.append((_STATE, 0, 1))
        conflicts = [(writes, read + written), (reads, written)]
        needs.append(
            {
                earlier.step
                for accesses, parts in conflicts
                for buffer, start, end in parts
                for earlier in accesses[buffer]
                if earlier.start < end and start < earlier.end
            }
        )
        for buffer, start, end in read:
            reads[buffer].append(_Access(start, end, i))
        for buffer, start, end in written:
            for accesses in (reads, writes):  # whatever comes after this one comes after those that it covers
                accesses[buffer] = [each for each in accesses[buffer] if each.start < start or end < each.end]
            writes[buffer].append(_Access(start, end, i))
    return needs


def _extent(step: Instruction, view: View) -> tuple[int, int]:
    """Bounds on the bytes that the call touches. Only the plainest kernels are trusted to keep within their views."""
    buffer = view.buffer
    origin = 0 if buffer.storage is None else buffer.storage.data_ptr()
    if step.kernel not in (Kernel.LOOP, Kernel.TRANSPOSE):
        return origin, origin + buffer.nbytes
    last = view.offset + sum((length - 1) * stride for length, stride in zip(view.shape, view.strides, strict=True))
    return origin + view.offset * view.dtype.itemsize, origin + (last + 1) * view.dtype.itemsize


def _bytes(view: View) -> int:
    return min(view.size * view.dtype.itemsize, view.buffer.nbytes)


def _cycles(step: Instruction) -> float:
    size = max(view.size for view in step.views)
    match step.kernel:
        case Kernel.MATMUL:
            count, m, n, depth = step.numbers[:4]
            work = count * m * max(n, 12) * (depth + 4) / 16
        case Kernel.DOTS:
            m, n, depth = step.numbers[:3]
            work = m * n * (depth / 8 + 6)
        case Kernel.LOOP:
            instructions = len(step.views) + sum(cost_of(op) for op, _, _ in step.options["plan"].terms if op)
            work = size * (instructions / 16 + 2 / step.inputs[0].shape[-1] if step.inputs else 0.1)
        case Kernel.TRANSPOSE:
            work = size * 0.3
        case Kernel.SORT:
            work = size * (4 + step.numbers[1] / 8)
        case _:
            work = size * 1.5
    return 30 + work
