"""Follows what a recorded call does to the `.grad` of leaf tensors from outside it."""

from collections.abc import Iterator

from torch import Tensor

from paceline.engine.recording.buffers import Buffers
from paceline.engine.trace import Gradient


class Gradients:
    def __init__(self) -> None:
        self._by_leaf: dict[int, Gradient] = {}

    def __iter__(self) -> Iterator[Gradient]:
        return iter(self._by_leaf.values())

    def note(self, leaf: Tensor, looked_at: bool, assigned: bool) -> None:
        gradient = self._by_leaf.setdefault(id(leaf), Gradient(leaf, leaf.grad))
        gradient.overwritten |= assigned and not gradient.looked_at and leaf.grad is gradient.before
        gradient.looked_at |= looked_at

    def replaced(self) -> list[Tensor]:
        """The leaves whose `.grad` the call has set so far."""
        return [each.leaf for each in self if each.overwritten or each.leaf.grad is not each.before]

    def settle(self, buffers: Buffers) -> list[Gradient]:
        """At the end of the call, gives those that a tape must check or set."""
        relevant = []
        for gradient in self:
            before, after = gradient.before, gradient.leaf.grad
            used = before is not None and buffers.find(before) is not None
            if after is before and not (used or gradient.looked_at or gradient.overwritten):
                continue
            gradient.after = after
            gradient.needs_before = used or (not gradient.overwritten and (before is None or after is before))
            gradient.needs_any = gradient.looked_at and not (gradient.overwritten or gradient.needs_before)
            if after is not None and (buffer := buffers.find(after)):
                buffer.storage = after.untyped_storage()  # it outlives the run, so it can't lie in the arena
            relevant.append(gradient)
        return relevant

    def undo(self) -> None:
        for gradient in self:
            gradient.leaf.grad = gradient.before
