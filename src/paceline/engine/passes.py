"""Improvements to a list of instructions, and the placing of its buffers in memory."""

from collections import Counter, defaultdict

from paceline.engine.codes import Epilogue, Kernel, Op
from paceline.engine.program import Buffer, Instruction, View

ALIGNMENT = 64


def remove_dead_code(instructions: list[Instruction], kept: set[Buffer]) -> list[Instruction]:
    live, needed = set(kept), []
    for step in reversed(instructions):
        if step.essential or any(out.buffer.storage is not None or out.buffer in live for out in step.outputs):
            live.update([view.buffer for view in step.views])
            needed.append(step)
    return needed[::-1]


def fuse_activations(instructions: list[Instruction], kept: set[Buffer]) -> list[Instruction]:
    """Moves a ReLU, or its gradient, into the matrix product that feeds it."""
    uses = Counter(view.buffer for step in instructions for view in step.views)
    products: dict[Buffer, int] = {}
    first_use: dict[Buffer, int] = {}
    last_write: dict[Buffer, int] = {}
    fused = set()
    for position, step in enumerate(instructions):
        source = step.inputs[0].buffer if step.inputs else None
        if step.kernel == Kernel.MAP and source in products and uses[source] == 2 and source not in kept:
            at = products[source]
            product, (out,), (x, y, z) = instructions[at], step.outputs, step.inputs
            movable = _covers(x) and _covers(out) and out.size == x.size and out.buffer not in first_use
            ready = _covers(y) and y.size == x.size and last_write.get(y.buffer, at) < at
            if movable and step.numbers[0] == Op.MAX and _is_zero(y):
                product.numbers = (*product.numbers[:-1], Epilogue.RELU)
            elif movable and step.numbers[0] == Op.GATE and _is_zero(z) and ready:
                product.numbers, product.inputs[-1] = (*product.numbers[:-1], Epilogue.GATE), y
            if product.numbers[-1] != Epilogue.NONE:
                product.outputs = [out]
                fused.add(step)
        elif step.kernel == Kernel.MATMUL and _covers(step.outputs[0]):
            products[step.outputs[0].buffer] = position
        for view in step.views:
            first_use.setdefault(view.buffer, position)
        last_write.update((out.buffer, position) for out in step.outputs)
    return [step for step in instructions if step not in fused]


def _covers(view: View) -> bool:
    """Whether `view` is the whole of a buffer in the arena, in order."""
    whole = view.size * view.dtype.itemsize == view.buffer.nbytes
    return whole and view.is_contiguous and view.buffer.storage is None


def _is_zero(view: View) -> bool:
    return view.buffer.constant == 0


def place_buffers(instructions: list[Instruction], kept: set[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Each temporary buffer's offset in the arena, and the arena's size.

    A buffer takes the most recently freed block of its size, which is likely still in the cache.
    """
    last_use = {view.buffer: step for step in instructions for view in step.views}
    free: defaultdict[int, list[int]] = defaultdict(list)
    offsets: dict[Buffer, int] = {}
    end = 0

    def size_of(buffer: Buffer) -> int:
        return -(-buffer.nbytes // ALIGNMENT) * ALIGNMENT

    def place(buffer: Buffer) -> None:
        nonlocal end
        if buffer.storage is None and buffer not in offsets:
            size = size_of(buffer)
            offsets[buffer], end = (free[size].pop(), end) if free[size] else (end, end + size)

    for buffer in kept:
        place(buffer)
    for step in instructions:
        buffers = dict.fromkeys(view.buffer for view in step.views)
        for buffer in buffers:
            place(buffer)
        for buffer in buffers:
            if buffer in offsets and buffer not in kept and last_use[buffer] is step:
                free[size_of(buffer)].append(offsets[buffer])
    return offsets, end
