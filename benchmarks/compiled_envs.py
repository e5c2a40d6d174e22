"""Compiled envs: do they keep in lockstep with `SyncVectorEnv`, and how much faster are they?

python benchmarks/compiled_envs.py [--mujoco] [ID ...]

It needs: pip install --no-deps gym-anytrading gymnasium-2048 minatar
"""

import argparse
import importlib
import os
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import SyncVectorEnv

import paceline

CLASSIC = ["Acrobot-v1", "CartPole-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Pendulum-v1"]
TOY_TEXT = ["Blackjack-v1", "CliffWalking-v1", "FrozenLake-v1", "Taxi-v4"]
MINATAR = [f"MinAtar/{game}-v1" for game in ("Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders")]
OTHERS = ["inventory:Shop-v0", "gym_anytrading:stocks-v0", "gymnasium_2048:gymnasium_2048/TwentyFortyEight-v0"]
MUJOCO = [f"{name}-v5" for name in ("HalfCheetah", "Hopper", "Walker2d", "Ant", "Humanoid", "Swimmer", "Reacher")]
MUJOCO += [f"{name}-v5" for name in ("Pusher", "InvertedPendulum", "InvertedDoublePendulum", "HumanoidStandup")]


def are_equal(a: Any, b: Any) -> bool:
    """To the last bit."""
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(are_equal(a[key], b[key]) for key in a)
    if isinstance(a, tuple):
        return all(are_equal(*pair) for pair in zip(a, b, strict=True))
    return a.dtype == b.dtype and np.array_equal(a, b)


def timed(function: Any, *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def measure(name: str, n_envs: int, steps: int) -> tuple[str, float]:
    first, compiled = timed(paceline.compile_env, name, n_envs)
    again, _ = timed(paceline.compile_env, name, n_envs)
    plain = SyncVectorEnv([lambda: gym.make(name)] * n_envs)
    plain.action_space.seed(0)
    is_exact = are_equal(compiled.reset(seed=0), plain.reset(seed=0))
    mine: list[tuple[float, Any]] = []
    its: list[tuple[float, Any]] = []
    for _ in range(10):  # in turns, since the machine's speed drifts
        actions = [plain.action_space.sample() for _ in range(steps // 10)]
        mine += [timed(compiled.step, action) for action in actions]
        its += [timed(plain.step, action) for action in actions]
    is_exact &= all(are_equal(a[1], b[1]) for a, b in zip(mine, its, strict=True))
    fast, slow = (statistics.median(seconds for seconds, _ in each) / n_envs * 1e6 for each in (mine, its))
    cells = [name.rpartition(":")[2], f"{slow:.1f}", f"{fast:.2f}", f"**{slow / fast:.1f}x**"]
    cells += [f"{first + mine[0][0]:.1f} / {again:.1f}", "yes" if is_exact else "**no**"]
    return f"| {' | '.join(cells)} |", slow / fast


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ids", nargs="*")
    parser.add_argument("--mujoco", action="store_true", help="16 envs and 200 steps, not 64 and 1,000")
    options = parser.parse_args()
    names = options.ids or (MUJOCO if options.mujoco else [*CLASSIC, *TOY_TEXT, *OTHERS, *MINATAR])
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    warnings.simplefilter("ignore")
    if set(names) & set(MINATAR):
        importlib.import_module("minatar.gym").register_envs()
    print("| Env | Python, µs | Compiled, µs | Gain | Compiling / cached, s | Same bits |\n|---|--:|--:|--:|--:|---|")
    gains = []
    with tempfile.TemporaryDirectory() as os.environ["PACELINE_CACHE_DIR"]:
        for name in names:
            row, gain = measure(name, *((16, 200) if options.mujoco else (64, 1000)))
            gains.append(gain)
            print(row, flush=True)
    print(f"The median gain is {statistics.median(gains):.1f}.")


if __name__ == "__main__":
    main()
