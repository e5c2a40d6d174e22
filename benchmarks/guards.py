"""Times a full check of each tape's guards, and PPO with a loss that calls `super()` against plain PPO.

python benchmarks/guards.py [--turns 15]
"""

import argparse
import statistics
import time
import timeit
from typing import Any

import torch

from paceline import DQN, PPO, SAC
from paceline.training.parts import parts_of


class CallsSuper(PPO):
    def value_loss(self, values: torch.Tensor, batch: Any) -> torch.Tensor:
        return super().value_loss(values, batch)


def time_checks(cls: Any, env: str) -> None:
    """Times what decides whether a tape applies, for each much-used tape."""
    agent = cls("MlpPolicy", env, seed=0).learn(2048 if cls is PPO else 400)
    for function in parts_of(agent).feed.captured_functions():
        for variant in [each for each in function._variants if each.runs > 50]:
            assert variant.applies()  # or the check would end early
            seconds = statistics.median(timeit.repeat(variant.applies, number=200, repeat=200)) / 200
            print(f"| {cls.__name__} | {function._name} | {len(variant.guards.all):,} | {seconds * 1e6:.1f} |")


def time_override(turns: int) -> None:
    def seconds(agent: PPO) -> float:
        start = time.perf_counter()
        agent.learn(4096, reset_num_timesteps=False)
        return time.perf_counter() - start

    plain, overriding = (cls("MlpPolicy", "CartPole-v1", seed=0) for cls in (PPO, CallsSuper))
    _, *ratios = [seconds(overriding) / seconds(plain) for _ in range(1 + turns)]
    print(f"\nWith super(), PPO takes {statistics.median(ratios):.2f} times as long.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=15)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print("| Agent | Tape | Guards | Full check, µs |\n|---|---|--:|--:|")
    for cls, env in ((PPO, "CartPole-v1"), (DQN, "CartPole-v1"), (SAC, "Pendulum-v1")):
        time_checks(cls, env)
    time_override(args.turns)


if __name__ == "__main__":
    main()
