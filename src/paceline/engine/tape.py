"""A trace made runnable on the CPU: a table of kernel calls at fixed addresses, with any calls to PyTorch between."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from paceline.engine import passes
from paceline.engine.codes import Kernel
from paceline.engine.driver import Stage
from paceline.engine.helpers import thread_count
from paceline.engine.lanes import into_lanes
from paceline.engine.loops import into_loops
from paceline.engine.lowering import lower
from paceline.engine.program import Buffer, Instruction, View
from paceline.engine.runner import Runner, output_buffers, tensor_on
from paceline.engine.sums import regroup_sums
from paceline.engine.table import Table
from paceline.engine.trace import Trace


class Tape(Runner):
    """Owns, or keeps alive, every buffer that its table points to."""

    def __init__(self, trace: Trace) -> None:
        kept = output_buffers(trace)
        program = lower(regroup_sums(trace.nodes, kept))
        self.native, self.foreign = program.native, program.foreign
        steps, threads = program.instructions, thread_count()
        for improve in (passes.share_copies, passes.remove_dead_code, passes.fuse_activations, into_loops):
            steps = improve(steps, kept)
        runs = [(native, [*run]) for native, run in itertools.groupby(steps, lambda x: isinstance(x.kernel, Kernel))]
        runs = [(native, into_lanes(run) if native and threads > 1 else run) for native, run in runs]
        self.instructions = [step for _, run in runs for step in run]
        self._offsets, size = passes.place_buffers(self.instructions, kept)
        self._arena = torch.zeros(size, dtype=torch.uint8).untyped_storage()
        self._tables: list[Table] = []
        stages: list[Stage | Callable[[], Any]] = []
        for native, run in runs:
            stages += [self._native_stage(run, threads)] if native else map(self._foreign_stage, run)
        super().__init__(trace, stages)

    @property
    def arena_bytes(self) -> int:
        return self._arena.nbytes()

    def _locate(self, buffer: Buffer) -> tuple[torch.UntypedStorage, int]:
        """The storage that holds `buffer`, and its offset there in bytes."""
        return (self._arena, self._offsets[buffer]) if buffer.storage is None else (buffer.storage, 0)

    def _tensor(self, view: View) -> torch.Tensor:
        storage, start = self._locate(view.buffer)
        return tensor_on(storage, view, start)

    def _address(self, view: View) -> int:
        storage, start = self._locate(view.buffer)
        return storage.data_ptr() + start + view.offset * view.dtype.itemsize

    def _foreign_stage(self, step: Instruction) -> Callable[[], None]:
        assert callable(step.kernel)
        return step.kernel(*map(self._tensor, step.inputs + step.outputs))

    def _native_stage(self, steps: list[Instruction], threads: int) -> Stage:
        self._tables.append(Table(steps, self._address, threads))
        return self._tables[-1].stage()
