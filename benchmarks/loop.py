"""Times what Paceline's loop adds to the env and the tapes, feature by feature, and one `predict`. On one thread.

    python benchmarks/loop.py [--steps 20000] [--turns 15]

The envs only hand back the same arrays, in episodes of 200 steps, and the networks have one layer of 8. What is left
of a step after the env's own time and the tapes' is then the loop's.
"""

import argparse
import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from paceline import A2C, DQN, PPO, TD3, HerReplayBuffer
from paceline.policies import NormalActionNoise
from paceline.training.parts import parts_of

VECTOR, CHOICE = spaces.Box(-1, 1, (4,)), spaces.Discrete(2)
PARTS = spaces.Dict(observation=VECTOR, achieved_goal=VECTOR, desired_goal=VECTOR)


class Idle(gym.Env):
    def __init__(self, observations: spaces.Space = VECTOR, actions: spaces.Space = CHOICE) -> None:
        self.observation_space, self.action_space = observations, actions
        self.observation, self.mask, self.steps = observations.sample(), np.ones(2, bool), 0

    def reset(self, **arguments: Any) -> tuple[Any, ...]:
        self.steps = 0
        return self.observation, {}

    def step(self, action: Any) -> tuple[Any, ...]:
        self.steps += 1
        return self.observation, 1.0, False, self.steps == 200, {}

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, infos: Any) -> np.ndarray:
        return np.zeros(achieved.shape[:-1])


class Masked(Idle):
    def action_masks(self) -> np.ndarray:
        return self.mask


class Outside(DQN):
    """An algorithm from outside the package, with an update in Python around its tape."""

    def update(self, batch: Any) -> None:
        super().update(batch)


def agent(cls: Any, env: gym.Env, memory: dict[str, Any] | None = None, **settings: Any) -> Any:
    policy = "MultiInputPolicy" if env.observation_space is PARTS else "MlpPolicy"
    return cls(policy, env, seed=0, policy_kwargs={"net_arch": [8], **(memory or {})}, **settings)


CASES: dict[str, Callable[[], Any]] = {
    "PPO": lambda: agent(PPO, Idle()),
    "A2C": lambda: agent(A2C, Idle()),
    "DQN": lambda: agent(DQN, Idle()),
    "PPO, Dict": lambda: agent(PPO, Idle(PARTS)),
    "PPO, masks": lambda: agent(PPO, Masked(), use_masking=True),
    "PPO, normalisation": lambda: agent(PPO, Idle(), normalize=True),
    "PPO, memory": lambda: agent(PPO, Idle(), {"memory": "gru", "lstm_hidden_size": 8}),
    "TD3, noise": lambda: agent(
        TD3, Idle(actions=VECTOR), action_noise=NormalActionNoise(np.zeros(4), np.ones(4)), batch_size=32, train_freq=4
    ),
    "DQN, priorities": lambda: agent(DQN, Idle(), prioritized_replay=True),
    "DQN, hindsight": lambda: agent(DQN, Idle(PARTS), replay_buffer_class=HerReplayBuffer, learning_starts=200),
    "DQN, an `update` of one's own": lambda: agent(Outside, Idle()),
}


def least(function: Callable[[], Any], number: int = 100) -> float:
    return min(timeit.repeat(function, number=number, repeat=20)) / number


def time_loop(model: Any, steps: int, turns: int) -> list[float]:
    """The seconds of a step, and of those the env's and the tapes'. Each is the least that was seen."""
    model.learn(4096)
    variants = [each for function in parts_of(model).feed.captured_functions() for each in function._variants]
    runs, first, wholes = [each.runs for each in variants], model.num_timesteps, []
    for _ in range(turns):
        before, start = model.num_timesteps, time.perf_counter()
        model.learn(steps, reset_num_timesteps=False)
        wholes.append((time.perf_counter() - start) / (model.num_timesteps - before))
    shares = [(each.runs - count) / (model.num_timesteps - first) for each, count in zip(variants, runs, strict=True)]
    tapes = sum(
        share * least(partial(x._unchecked.repeat, 20), 1) / 20
        for x, share in zip(variants, shares, strict=True)
        if share
    )
    return [min(wholes), least(partial(Idle().step, 0)), tapes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--only", default="", metavar="TEXT", help="cases whose name holds it")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print("| Case | A step, µs | The env | The tapes | The loop |\n|---|--:|--:|--:|--:|")
    for name in (name for name in CASES if args.only in name):
        whole, env, tapes = (1e6 * each for each in time_loop(CASES[name](), args.steps, args.turns))
        print(f"| {name} | {whole:.1f} | {env:.1f} | {tapes:.1f} | {whole - env - tapes:.1f} |", flush=True)
    predict, observation = PPO("MlpPolicy", Idle()).predict, VECTOR.sample()
    plain, masked = (1e6 * least(partial(predict, observation, action_masks=x)) for x in (None, np.ones(2, bool)))
    print(f"\nOne predict of PPO's default policy takes {plain:.1f} µs, and with a mask {masked:.1f} µs.")


if __name__ == "__main__":
    main()
