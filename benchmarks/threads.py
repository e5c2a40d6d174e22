"""Times captured training steps on one thread and on two, alone and beside a second run.

    python benchmarks/threads.py [--seconds 2]

Each measurement is a process of its own. Two threads should beat one when a run is alone, and cost
little when two runs share two cores. Run it when nothing else does.
"""

import argparse
import statistics
import subprocess
import sys
import time
from typing import Any

CASES = ["64x64, batch 256", "256x256, batch 256", "NatureCNN, batch 32"]
COLUMNS = [(1, 1), (1, 2), (2, 1), (2, 2)]  # runs at once, and threads of each


def network_and_batch(case: str) -> tuple[Any, Any]:
    import torch
    from gymnasium.spaces import Box
    from torch import nn

    from paceline.policies.networks.encoders import NatureCNN

    if case.startswith("NatureCNN"):
        return NatureCNN(Box(0.0, 1.0, (4, 84, 84))), torch.rand(32, 4, 84, 84)
    width = int(case.partition("x")[0])
    layers = nn.Linear(23, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1)
    return nn.Sequential(*layers), torch.randn(256, 23)


def measure(case: str, threads: int, seconds: float) -> float:
    """The mean seconds that a step takes, from when a line arrives on standard input."""
    import torch

    from paceline import engine

    torch.set_num_threads(threads)
    network, batch = network_and_batch(case)
    optimizer = engine.Adam(network.parameters())
    step = engine.capture(lambda: engine.minimize((network(batch) - 1).square().mean(), optimizer, 10.0))
    for _ in range(70):  # past the first verifications
        step()
    print("ready", flush=True)
    input()
    start, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        step()
        steps += 1
    return elapsed / steps


def at_once(case: str, runs: int, threads: int, seconds: float) -> float:
    command = [sys.executable, __file__, "--seconds", str(seconds), "--measure", case, str(threads)]
    processes: list[Any] = [
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for _ in range(runs)
    ]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    return statistics.mean(float(process.communicate()[0]) for process in processes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--case", choices=CASES, action="append")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(measure(args.measure[0], int(args.measure[1]), args.seconds))
        return

    print("| Microseconds a step | 1 thread | 2 threads | Two runs, 1 thread each | Two runs, 2 threads each |")
    print("|---|--:|--:|--:|--:|")
    for case in args.case or CASES:
        cells = [f"{1e6 * at_once(case, runs, threads, args.seconds):,.0f}" for runs, threads in COLUMNS]
        print(f"| {case} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
