"""A tape or a graph, with the conditions under which it stands for a captured function."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.engine.graph import Graph
from paceline.engine.recording import Recording
from paceline.engine.tape import Tape
from paceline.engine.trace import Trace

_LONG_TRACE = 2000  # operations

_grad_of = operator.attrgetter("grad")


class Variant:
    def __init__(self, signature: Any, recording: Recording) -> None:
        trace, watch = recording.trace, recording.watch()
        self.signature = signature
        self.tape = Tape(trace) if recording.device.type == "cpu" else Graph(trace, recording.device)
        self.guards = watch.guards
        self.runs = 0
        self.is_routine = not self.tape.uses_torch_generator
        """The next call needs nothing global: neither PyTorch's generator nor a recording."""
        self._verified_at, self._verify_at = 0, 1
        self._verify_growth = 8 if watch.has_user_code and len(trace.nodes) < _LONG_TRACE else 64
        self._written = recording.written
        self._fingerprint = trace.fingerprint()
        self._written_memory = {tensor.untyped_storage()._cdata for tensor in self._written}
        self._leaves = [gradient.leaf for gradient in trace.gradients if gradient.needs_before]
        self._grads = [gradient.before for gradient in trace.gradients if gradient.needs_before]
        self._leaves_with_any_grad = [gradient.leaf for gradient in trace.gradients if gradient.needs_any]

    @property
    def is_due(self) -> bool:
        """Whether the next call is to be recorded again, and compared with the tape."""
        return self.runs == self._verify_at

    def verify_soon(self) -> None:
        if self.runs > 2 * self._verified_at + 4096:
            self._verify_at, self.is_routine = self.runs, False

    def applies(self) -> bool:
        if self._leaves and not all(map(operator.is_, map(_grad_of, self._leaves), self._grads)):
            return False
        if self._leaves_with_any_grad and any(leaf.grad is None for leaf in self._leaves_with_any_grad):
            return False
        return self.guards.hold()

    def run(self, inputs: Sequence[Tensor | np.ndarray]) -> Any:
        self.runs += 1
        if self.runs == self._verify_at:
            self.is_routine = False
        tape = self.tape
        if self._written:
            # An autograd graph that saved one of these must refuse to use it, as after eager code.
            torch.autograd.graph.increment_version(self._written)
        result = tape.run(inputs)
        if tape.has_gradients:
            tape.set_gradients()
        return result

    def overwrites(self, inputs: list[Tensor | np.ndarray]) -> bool:
        """Whether an input is also reached some other way and changed, which the tape's copy of it would miss."""
        if not self._written_memory:
            return False
        memory = [value.untyped_storage()._cdata for value in inputs if type(value) is Tensor]
        return not self._written_memory.isdisjoint(memory)

    def verify(self, trace: Trace) -> str | None:
        """Compares a new recording of the same call with the tape. Gives what is wrong, if they differ."""
        fingerprint = trace.fingerprint()
        if fingerprint == self._fingerprint:
            self._verified_at, self._verify_at = self.runs, self.runs * self._verify_growth
            self.is_routine = not self.tape.uses_torch_generator
            return None
        pairs = zip(trace.nodes, self._fingerprint, fingerprint, strict=False)
        where = next((f" at {node.place}" for node, old, new in pairs if old != new), "")
        unverified = self.runs - self._verified_at - 1
        doubt = f", and up to {unverified} earlier calls may have used an outdated value" if unverified else ""
        return f"what it does{where} depends on hidden Python state{doubt}"
