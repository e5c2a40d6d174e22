"""Measures a long run's memory, and how worker processes scale on a slow env.

python benchmarks/endurance.py memory [--steps 1e7]
python benchmarks/endurance.py workers
"""

import argparse
import tempfile
import time
from typing import Any

import gymnasium as gym
import psutil

from paceline import PPO, Callback, WorkerEnvs


class Memory(Callback):
    def __init__(self, interval: int) -> None:
        self.interval = interval

    def on_interval(self, agent: PPO) -> None:
        print(f"{agent.num_timesteps:>12,} steps {psutil.Process().memory_info().rss / 1e6:8.1f} MB", flush=True)


def memory(steps: int) -> None:
    """PPO on CartPole, with logs, evaluation and checkpoints. Short episodes make for many log rows."""
    env = lambda: gym.make("CartPole-v1", max_episode_steps=100)  # noqa: E731
    with tempfile.TemporaryDirectory() as folder:
        agent = PPO("MlpPolicy", env, n_envs=8, n_epochs=1, batch_size=256, normalize=True, seed=0)
        agent.learn(steps, Memory(steps // 10), eval_env=env, eval_freq=100_000, out=folder, checkpoint_freq=100_000)


class Slow(gym.Wrapper):
    def step(self, action: Any) -> Any:
        time.sleep(0.005)
        return super().step(action)


def workers() -> None:
    """PPO on eight CartPoles that sleep 5 ms a step."""
    rates = {}
    for count in (1, 2, 4):
        envs = WorkerEnvs(lambda: Slow(gym.make("CartPole-v1")), n_envs=8, n_workers=count)
        agent = PPO("MlpPolicy", envs, n_steps=64, seed=0).learn(512)
        start = time.perf_counter()
        agent.learn(2048, reset_num_timesteps=False)
        rates[count] = 2048 / (time.perf_counter() - start)
        envs.close()
        print(f"{count} workers: {rates[count]:.0f} steps/s, {rates[count] / rates[1]:.2f}x", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["memory", "workers"])
    parser.add_argument("--steps", type=float, default=1e7)
    args = parser.parse_args()
    memory(int(args.steps)) if args.what == "memory" else workers()
