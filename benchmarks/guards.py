"""Times a full check of each tape's guards, and PPO with a loss that calls `super()` against plain PPO.

python benchmarks/guards.py [--turns 15]
"""

import argparse
import collections
import statistics
import time
import timeit
from typing import Any
from unittest import mock

import torch

from paceline import DQN, PPO, SAC
from paceline.engine.variant import Variant


class CallsSuper(PPO):
    def value_loss(self, values: torch.Tensor, batch: Any) -> torch.Tensor:
        return super().value_loss(values, batch)


def time_checks(cls: Any, env: str) -> None:
    """Times what decides whether a tape applies, for the tapes that a short run has used most."""
    with mock.patch.object(Variant, "run", autospec=True, side_effect=Variant.run) as run:
        cls("MlpPolicy", env, seed=0).learn(2048 if cls is PPO else 400)
    counts = collections.Counter(call.args[0] for call in run.call_args_list)
    for job, takes_a_batch in (("act", False), ("update", True)):
        variant = max((each for each in counts if bool(each.given.args) == takes_a_batch), key=counts.get)
        assert variant.applies()
        seconds = statistics.median(timeit.repeat(variant.applies, number=200, repeat=200)) / 200
        print(f"| {cls.__name__}, {job} | {len(variant.guards.all):,} | {seconds * 1e6:.1f} |")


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
    print("| Tape | Guards | Full check, µs |\n|---|--:|--:|")
    for cls, env in ((PPO, "CartPole-v1"), (DQN, "CartPole-v1"), (SAC, "Pendulum-v1")):
        time_checks(cls, env)
    time_override(args.turns)


if __name__ == "__main__":
    main()
