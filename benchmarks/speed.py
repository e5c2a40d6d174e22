"""Times training beside Stable-Baselines3, with equal settings and Gymnasium's own envs.

    python benchmarks/speed.py [--repeats 3]

Each measurement is a process of its own, and the libraries take turns. The rate is that of the
second `learn` call, after a warm-up. SB3 is timed with one thread and with two, and its better
median counts. Run it when nothing else does.
"""

import argparse
import json
import platform
import statistics
import subprocess
import sys
import time
from typing import Any, NamedTuple


class Case(NamedTuple):
    algorithm: str
    env: str
    settings: dict[str, Any]
    warm_up: int
    steps: int


CASES = {
    "PPO, CartPole, defaults": Case("PPO", "CartPole-v1", {}, 4096, 20_480),
    "SAC, Pendulum, 64x64, batch 100": Case(
        "SAC", "Pendulum-v1", {"batch_size": 100, "policy_kwargs": {"net_arch": [64, 64]}}, 600, 2400
    ),
}
CONTENDERS = [("paceline", 1), ("stable_baselines3", 1), ("stable_baselines3", 2)]


def measure(name: str, library: str, threads: int) -> dict[str, float]:
    import importlib

    import torch

    torch.set_num_threads(threads)
    case = CASES[name]
    cls = getattr(importlib.import_module(library), case.algorithm)
    model = cls("MlpPolicy", case.env, seed=0, device="cpu", **case.settings).learn(case.warm_up)
    start = time.perf_counter()
    model.learn(case.steps, reset_num_timesteps=False)
    seconds = time.perf_counter() - start
    updates = model.n_updates if library == "paceline" else model._n_updates
    return {"rate": case.steps / seconds, "steps": model.num_timesteps, "updates": updates}


def in_new_process(name: str, library: str, threads: int) -> dict[str, float]:
    start = time.perf_counter()
    command = [sys.executable, __file__, "--measure", name, library, str(threads)]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return result | {"process": time.perf_counter() - start}


def median(runs: list[dict[str, float]], key: str) -> float:
    return statistics.median(run[key] for run in runs)


def spread(runs: list[dict[str, float]]) -> str:
    rates = [run["rate"] for run in runs]
    return f"{median(runs, 'rate'):,.0f} ({min(rates):,.0f}-{max(rates):,.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure(*args.measure[:2], int(args.measure[2]))))
        return

    in_new_process(next(iter(CASES)), "paceline", 1)  # builds the kernels, if this installation hasn't yet
    print(f"{platform.platform()}, Python {platform.python_version()}; median (range) of {args.repeats}\n")
    print("| Case | Paceline, steps/s | SB3, steps/s | Ratio | Whole process, Paceline | Whole process, SB3 |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in CASES:
        rounds = [[in_new_process(name, *contender) for contender in CONTENDERS] for _ in range(args.repeats)]
        if len({(run["steps"], run["updates"]) for runs in rounds for run in runs}) != 1:
            sys.exit(f"The libraries did unequal work: {rounds}")
        ours, *theirs = map(list, zip(*rounds, strict=True))
        best = max(theirs, key=lambda runs: median(runs, "rate"))
        ratio = median(ours, "rate") / median(best, "rate")
        times = f"{median(ours, 'process'):.1f} s | {median(best, 'process'):.1f} s"
        print(f"| {name} | {spread(ours)} | {spread(best)} | {ratio:.0f}x | {times} |", flush=True)


if __name__ == "__main__":
    main()
