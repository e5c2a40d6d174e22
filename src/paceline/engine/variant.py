"""A tape or a graph, with the conditions under which it stands for a captured function."""

import math
import operator
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from paceline.engine.driver import Routine, Stage
from paceline.engine.graph import Graph
from paceline.engine.guards.stamps import version_addresses
from paceline.engine.internals import address_of, increment_versions
from paceline.engine.primitives import state
from paceline.engine.recording import Recording
from paceline.engine.tape import Tape

VERIFYING_SHARE = 0.01
"""Of a tape's running time, for recording its call again and comparing the two."""
_TIMED_RUNS = 8

_grad_of = operator.attrgetter("grad")


class Variant:
    def __init__(self, signature: Any, recording: Recording) -> None:
        from paceline.engine.guards.kernels import count_run

        trace = recording.trace
        self.signature, self.given, self.guards = signature, recording.given, recording.guards
        self.tape = Tape(trace) if recording.device.type == "cpu" else Graph(trace, recording.device)
        self.due_at = math.inf
        """The count of runs at which to verify it."""
        self._counts = np.zeros(2, np.int64)
        """Its runs, and the count up to which `checked` may run it."""
        self._needs_generator = self.tape.uses_torch_generator or state.stream is not None
        self._verified_at, self._recording_seconds, self._run_seconds = 0, recording.seconds, math.inf
        self._fingerprint = trace.fingerprint()
        self._written_memory = {address_of(tensor.untyped_storage()) for tensor in recording.written.values()}
        self._leaves = [gradient.leaf for gradient in trace.gradients if gradient.needs_before]
        self._grads = [gradient.before for gradient in trace.gradients if gradient.needs_before]
        self._leaves_with_any_grad = [gradient.leaf for gradient in trace.gradients if gradient.needs_any]
        checks = [*self.guards.stages]
        if self._leaves or self._leaves_with_any_grad:
            checks.append(Stage(self._has_other_gradients, can_stop=True))

        # An autograd graph that saved one of these must refuse to use it, as after eager code. They share its count.
        self._written = [each.detach() for each in recording.written.values() if not each.is_inference()]
        self._versions = version_addresses(self._written)
        if self._versions is None:
            counting = [Stage(None, count_run, (self._counts, 0, 0)), Stage(lambda: increment_versions(self._written))]
        else:
            counting = [Stage(None, count_run, (self._counts, self._versions.ctypes.data, len(self._versions)))]
        self._checks, self._unchecked = Routine(checks), Routine(self.tape.stages)
        self.checked = Routine([*checks, *counting, *self.tape.stages])
        """Stops, with nothing done, unless the tape applies and needs neither timing, verifying nor a generator."""

    @property
    def runs(self) -> int:
        return self._counts.item(0)

    def applies(self) -> bool:
        return not self._checks()

    def _has_other_gradients(self) -> bool:
        are_same = all(map(operator.is_, map(_grad_of, self._leaves), self._grads))
        return not are_same or any(leaf.grad is None for leaf in self._leaves_with_any_grad)

    def run(self, inputs: Sequence[Tensor | np.ndarray]) -> Any:
        """For a caller that has seen that it applies, and has lent PyTorch's generator."""
        self._counts[0] += 1
        increment_versions(self._written)
        start = time.perf_counter()
        self.tape.take(inputs)
        self._unchecked()
        self._run_seconds = min(self._run_seconds, max(time.perf_counter() - start, 1e-6))
        if self.runs == _TIMED_RUNS:
            self._schedule()
        return self.tape.results()

    def overwrites(self, inputs: list[Tensor | np.ndarray]) -> bool:
        """Whether an input is also reached some other way and changed, which the tape's copy of it would miss."""
        if not self._written_memory:
            return False
        memory = [address_of(value.untyped_storage()) for value in inputs if type(value) is Tensor]
        return not self._written_memory.isdisjoint(memory)

    def is_nearly_due(self) -> bool:
        """Whether it has run for so long unverified that verifying it early would cost little."""
        return self.runs - self._verified_at > (self.due_at - self._verified_at) / 5

    def verify(self, recording: Recording) -> str | None:
        """Compares a new recording of the same call with the tape. Gives what is wrong, if they differ."""
        fingerprint = recording.trace.fingerprint()
        if fingerprint == self._fingerprint:
            self._verified_at = self.runs
            self._schedule()
            return None
        pairs = zip(recording.trace.nodes, self._fingerprint, fingerprint, strict=False)
        where = next((f" at {node.place}" for node, old, new in pairs if old != new), "")
        unverified = self.runs - self._verified_at - 1
        doubt = f", and up to {unverified} earlier calls may have used an outdated value" if unverified > 0 else ""
        return f"what it does{where} depends on state that no guard sees{doubt}"

    def _schedule(self) -> None:
        self.due_at = self.runs + self._recording_seconds / self._run_seconds / VERIFYING_SHARE
        self._counts[1] = 0 if self._needs_generator else min(self.due_at, 2**62)
