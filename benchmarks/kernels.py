"""Shows where the time of a training step's tape goes, kernel by kernel, on one thread.

    python benchmarks/kernels.py TEXT... [--rows 12]

Takes the cases whose name holds a TEXT: those of speed.py, and its SAC cases as "Critics with layer norm, 64x64" and
so on. Each call is timed in its place on the tape, as its least time over many runs,
so a busy machine does little harm.
"""

import argparse
import itertools
import math
import timeit
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
import torch
from numba import types
from speed_cases import CASES
from speed_contender import Contender
from torch import nn

from paceline import SAC
from paceline.engine import jit
from paceline.engine.codes import ROW_WIDTH, Kernel
from paceline.engine.driver import Routine
from paceline.engine.kernels.memory import call, pointer, scratch
from paceline.engine.kernels.walk import run_rows
from paceline.engine.program import Instruction
from paceline.policies import SACPolicy
from paceline.training.parts import parts_of

CRITICS = {"layer norm": nn.LayerNorm, "batch norm": nn.BatchNorm1d}

_clock_gettime = types.ExternalFunction("clock_gettime", types.int32(types.int32, types.int64))
_MONOTONIC = 1


def _time_rows(walk: int, table: int, least: np.ndarray, runs: int) -> None:
    """The last of `least` is for a table without rows, which is what the timing itself costs."""
    clock = scratch(32)
    for _ in range(runs):
        for row in range(len(least)):
            _clock_gettime(np.int32(_MONOTONIC), clock)
            call(walk, table + 8 * ROW_WIDTH * row, np.int64(row < len(least) - 1), 0, 0)
            _clock_gettime(np.int32(_MONOTONIC), clock + 16)
            cells = pointer(clock, np.int64)
            least[row] = min(least[row], (cells[2] - cells[0]) * 1e6 + (cells[3] - cells[1]) / 1e3)


def microseconds_of_rows(tape: Any) -> list[tuple[Instruction, float]]:
    time_rows, rows = jit.compiled(_time_rows, "void(int64, int64, float64[::1], int64)"), []
    for table in tape._tables:
        least = np.full(len(table._steps) + 1, np.inf)
        time_rows(jit.address_of(run_rows), table._cells.ctypes.data, least, 1)
        time_rows(jit.address_of(run_rows), table._cells.ctypes.data, least, min(int(4e5 / least.sum()) + 10, 400))
        rows += zip(table._steps, least[:-1] - least[-1], strict=True)
    return rows


def describe(step: Instruction) -> str:
    if step.kernel == Kernel.LOOP:
        plan = step.options["plan"]
        functions = [op.name for op, _, _ in plan.terms if op] + [f"reduce:{op.name}" for _, op in plan.results if op]
        return f"{step.outputs[0].shape} {' '.join(functions).lower()}"
    return str(tuple(step.numbers[: {Kernel.MATMUL: 4, Kernel.DOTS: 3}.get(step.kernel, 6)]))


def multiplications(step: Instruction) -> int:
    count = {Kernel.MATMUL: 4, Kernel.DOTS: 3}.get(step.kernel)
    return math.prod(step.numbers[:count]) if count else 0


def report(name: str, tape: Any, shown: int) -> None:
    rows = microseconds_of_rows(tape)
    kinds, calls = defaultdict(float), defaultdict(list)
    for step, time in rows:
        kinds[step.kernel.name.lower()] += time
        calls[f"{step.kernel.name.lower()} {describe(step)}", multiplications(step)].append(time)
    whole = 1e6 * min(timeit.repeat(Routine(tape.stages), number=1, repeat=max(int(4e5 / sum(kinds.values())), 3)))
    products = kinds["matmul"] + kinds["dots"]
    print(f"{name}: {whole:,.1f} µs in {len(rows)} calls, {whole / products:.2f} times its products")
    print("  " + ", ".join(f"{kind} {time:,.1f}" for kind, time in sorted(kinds.items(), key=lambda x: -x[1])))
    for (text, work), times in sorted(calls.items(), key=lambda x: -sum(x[1]))[:shown]:
        rate = f", {2e-3 * work * len(times) / sum(times):.0f} GFLOPS" if work else ""
        print(f"  {sum(times):9,.1f} µs in {len(times):3} of {text}{rate}")


def longest_tape(model: Any) -> Any:
    functions = parts_of(model).feed.captured_functions()
    return max((x.tape for each in functions for x in each._variants), key=lambda tape: len(tape.instructions))


def with_layer_in_critics(case: Any, layer: Any) -> Any:
    """SAC with `layer(width)` before each activation of its critics."""

    class Policy(SACPolicy):
        def make_critic(self, features_extractor: Any = None) -> Any:
            critic = super().make_critic(features_extractor)
            for network in critic.q_networks:
                for i in range(len(network) - 2, 0, -2):
                    network.insert(i, layer(network[i - 1].out_features))
            return critic

    return SAC(Policy, case.env, seed=0, **case.settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("texts", nargs="+", metavar="TEXT")
    parser.add_argument("--rows", type=int, default=12, help="how many kinds of call to list")
    args = parser.parse_args()
    torch.set_num_threads(1)
    models = {name: lambda case=case: Contender("paceline", case).model for name, case in CASES.items()}
    for (name, case), (kind, layer) in itertools.product(CASES.items(), CRITICS.items()):
        if case.algorithm == "SAC":
            models[f"Critics with {kind}, {name.split(', ')[2]}"] = partial(with_layer_in_critics, case, layer)
    for name, make in models.items():
        if any(text in name for text in args.texts):
            report(name, longest_tape(make().learn(112)), args.rows)


if __name__ == "__main__":
    main()
