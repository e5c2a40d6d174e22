"""Times subclasses written for Stable-Baselines3, on Paceline and on SB3, on one thread and in turns.

    python -m benchmarks.subclasses [--turns 5] [--only TEXT]

"Wraps" is a `train` that only calls `super()`. "Pasted" is SB3's own text of a method, from the installed package.
"""

import argparse
import copy
import statistics
import time
from typing import Any

import torch

from tests.common.idioms import noting, part, pasted, theirs

WIDTHS = {"policy_kwargs": {"net_arch": [64, 64]}}
CASES = {
    "PPO": ("CartPole-v1", 2048, {}),
    "A2C": ("CartPole-v1", 1000, {}),
    "DQN": ("CartPole-v1", 1500, WIDTHS),
    "SAC": ("Pendulum-v1", 200, WIDTHS),
    "TD3": ("Pendulum-v1", 300, WIDTHS),
}


def seconds(model: Any, steps: int) -> float:
    start = time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    return (time.perf_counter() - start) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--only", default="", metavar="TEXT")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print("| | SB3, µs | Plain | Wraps | Pasted `train` | Pasted `collect_rollouts` | Both |\n|---|" + "--:|" * 6)
    for name, (env, steps, settings) in CASES.items():
        if args.only in name:
            classes = [theirs(name), part(name), noting(part(name), "train", [])]
            classes += [pasted(name, *x) for x in (["train"], ["collect_rollouts"], ["train", "collect_rollouts"])]
            models = [cls("MlpPolicy", env, seed=0, device="cpu", **copy.deepcopy(settings)) for cls in classes]
            _, *turns = [[seconds(model, steps) for model in models] for _ in range(1 + args.turns)]
            ratios = [statistics.median(turn[0] / turn[i] for turn in turns) for i in range(1, len(models))]
            cells = [name, f"{1e6 * statistics.median(turn[0] for turn in turns):,.0f}", *(f"{x:.1f}x" for x in ratios)]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
