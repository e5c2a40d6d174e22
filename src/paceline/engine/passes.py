"""Improvements to a list of instructions, and the placing of its buffers in memory."""

from collections import Counter, defaultdict
from typing import Any

from paceline.engine.codes import Kernel, Op
from paceline.engine.program import Buffer, Instruction, View

ALIGNMENT = 64
_ACTIVATIONS = (Op.MAX, Op.GATE, Op.TANH_GRAD)


def remove_dead_code(instructions: list[Instruction], kept: set[Buffer]) -> list[Instruction]:
    live, needed = set(kept), []
    for step in reversed(instructions):
        if step.essential or any(out.buffer.storage is not None or out.buffer in live for out in step.outputs):
            live.update([view.buffer for view in step.views])
            needed.append(step)
    return needed[::-1]


def share_copies(instructions: list[Instruction], kept: set[Buffer]) -> list[Instruction]:
    """Drops a copy or conversion whose result is at hand, such as a weight's transpose at every step of a loop."""
    writes = Counter(out.buffer for step in instructions for out in step.outputs)
    regions = regions_of({view.buffer for step in instructions for view in step.views})
    versions: Counter[Buffer | None] = Counter()  # of each region, and under None of all that Python may change
    at_hand: dict[tuple[Any, ...], Buffer] = {}
    truths: set[Buffer] = set()
    twins: dict[Buffer, Buffer] = {}
    needed = []

    def is_settled(buffer: Buffer) -> bool:
        return writes[buffer] == 1 and buffer.storage is None and buffer not in kept

    def name(out: View, x: View) -> tuple[Any, ...]:
        version = versions[regions.get(x.buffer, x.buffer)], versions[None]
        return out.buffer.nbytes, out.geometry, x.buffer, x.geometry, version

    for step in instructions:
        step.inputs = [x.moved(twins[x.buffer]) if x.buffer in twins else x for x in step.inputs]
        for out in step.outputs:
            versions[regions.get(out.buffer, out.buffer)] += 1
        if not isinstance(step.kernel, Kernel):
            versions[None] += step.essential
        elif (
            step.kernel == Kernel.MAP and step.op in (Op.EQ, Op.NE, Op.LT, Op.LE) and is_settled(step.outputs[0].buffer)
        ):
            truths.add(step.outputs[0].buffer)
        elif (step.op == Op.COPY or step.kernel == Kernel.TRANSPOSE) and is_settled(step.outputs[0].buffer):
            out, x = step.views
            twin = at_hand.setdefault(name(out, x), out.buffer)
            if twin is not out.buffer:
                twins[out.buffer] = twin
                continue
            if x.buffer in truths and x.is_whole and out.is_whole:
                at_hand[name(x, out)] = x.buffer  # zeros and ones come back from any dtype as they were
        needed.append(step)
    return needed


def regions_of(buffers: set[Buffer]) -> dict[Buffer, Buffer]:
    """For each buffer outside the arena, one that stands for all whose memory overlaps with it."""
    starts = {each: each.storage.data_ptr() for each in buffers if each.storage is not None}
    regions, end = {}, -1
    for buffer in sorted(starts, key=starts.__getitem__):
        if starts[buffer] >= end:
            first = buffer
        regions[buffer], end = first, max(end, starts[buffer] + buffer.nbytes)
    return regions


def fuse_activations(instructions: list[Instruction], kept: set[Buffer]) -> list[Instruction]:
    """Moves a ReLU, or the gradient of a ReLU or a tanh, into the matrix products that feed it."""
    uses = Counter(view.buffer for step in instructions for view in step.views)
    products: dict[Buffer, list[Instruction]] = {}
    first_use: dict[Buffer, int] = {}
    last_write: dict[Buffer, int] = {}
    fused = set()
    for position, step in enumerate(instructions):
        views = step.views
        if step.kernel == Kernel.MATMUL:
            products.setdefault(views[0].buffer, []).append(step)
        elif step.kernel == Kernel.MAP and step.op in _ACTIVATIONS and (feeders := products.get(views[1].buffer)):
            out, x, y, *z = views
            is_private = uses[x.buffer] == len(feeders) + 1 and x.buffer not in kept
            movable = is_private and _lie_alike(x, out) and out.buffer not in first_use
            is_relu = step.op == Op.MAX and _is_zero(y)
            is_gate = step.op != Op.MAX and all(map(_is_zero, z)) and _lie_alike(x, y)
            if movable and (is_relu or (is_gate and last_write.get(y.buffer, position) < first_use[x.buffer])):
                for product in feeders:
                    (part,) = product.outputs
                    product.outputs = [part.moved(out.buffer)]
                    product.inputs[3] = y if is_relu else part.moved(y.buffer)
                    product.options = product.options | {"activation": step.op}
                fused.add(step)
        for view in views:
            first_use.setdefault(view.buffer, position)
        for out in step.outputs:
            last_write[out.buffer] = position
    return [step for step in instructions if step not in fused]


def _lie_alike(x: View, y: View) -> bool:
    """Whether each is the whole of a buffer in the arena, with its elements in the same order."""
    in_arena = x.buffer.storage is None and y.buffer.storage is None
    return in_arena and x.shape == y.shape and x.layout == y.layout and x.is_whole and y.is_whole


def _is_zero(view: View) -> bool:
    return view.buffer.constant == 0


def place_buffers(instructions: list[Instruction], kept: set[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Each temporary buffer's offset in the arena, and the arena's size.

    A buffer takes the block of its size that its lane freed last, which is likely still in the cache. One that both
    lanes use has a block to itself.
    """
    last_use = {view.buffer: step for step in instructions for view in step.views}
    lanes: defaultdict[Buffer, int] = defaultdict(int)  # a bit for each
    for step in instructions:
        for view in step.views:
            lanes[view.buffer] |= 1 << step.lane
    free: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
    offsets: dict[Buffer, int] = {}
    end = 0

    def size_of(buffer: Buffer) -> int:
        return -(-buffer.nbytes // ALIGNMENT) * ALIGNMENT

    def place(buffer: Buffer) -> None:
        nonlocal end
        if buffer.storage is None and buffer not in offsets:
            blocks = free[size_of(buffer), lanes[buffer]]
            offsets[buffer], end = (blocks.pop(), end) if blocks else (end, end + size_of(buffer))

    for buffer in kept:
        place(buffer)
    for step in instructions:
        buffers = dict.fromkeys(view.buffer for view in step.views)
        for buffer in buffers:
            place(buffer)
        for buffer in buffers:
            if buffer in offsets and buffer not in kept and last_use[buffer] is step and lanes[buffer] != 0b11:
                free[size_of(buffer), lanes[buffer]].append(offsets[buffer])
    return offsets, end
