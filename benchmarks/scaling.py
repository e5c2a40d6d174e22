"""Times what speed.py doesn't: starting up, a long run with a large replay, and two runs at once."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

from speed import ENVIRONMENT

FIRST_UPDATE = """
from {library} import {algorithm}
{algorithm}("MlpPolicy", "{env}", seed=0, device="cpu").learn({steps})
"""
STEADY = """
import time
from paceline import {algorithm}
model = {algorithm}("MlpPolicy", "{env}", seed=0, **{settings}).learn({before})
times = []
for _ in range(5):
    start = time.perf_counter()
    model.learn({steps}, reset_num_timesteps=False)
    times.append((time.perf_counter() - start) / {steps})
print(sorted(times)[2])
"""


def seconds(*command: str) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=ENVIRONMENT)
    return time.perf_counter() - start


def microseconds_a_step(copies: int = 1, **case: object) -> list[float]:
    command = [sys.executable, "-c", STEADY.format(**case)]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, env=ENVIRONMENT) for _ in range(copies)]
    return [round(1e6 * float(process.communicate()[0]), 1) for process in processes]


def main() -> None:
    program = str(Path(sys.executable).with_name("paceline"))
    print(f"paceline --help: {statistics.median(seconds(program, '--help') for _ in range(5)):.2f} s")
    for case in (
        {"algorithm": "PPO", "env": "CartPole-v1", "steps": 1},
        {"algorithm": "SAC", "env": "Pendulum-v1", "steps": 101},
    ):
        scripts = [FIRST_UPDATE.format(library=library, **case) for library in ("paceline", "stable_baselines3")]
        rounds = [[seconds(sys.executable, "-c", script) for script in scripts] for _ in range(3)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        print(f"A script that ends after {case['algorithm']}'s first update: {ours:.1f} s, and {theirs:.1f} s with SB3")

    for size in (50_000, 500_000):
        times = microseconds_a_step(
            algorithm="DQN", env="CartPole-v1", settings={"buffer_size": size}, before=size, steps=10_000
        )
        print(f"DQN after {size:,} steps, all in its replay: {times[0]} µs a step")

    wide = {"algorithm": "SAC", "env": "HalfCheetah-v5", "settings": {}, "before": 200, "steps": 200}
    narrow = {"algorithm": "PPO", "env": "CartPole-v1", "settings": {}, "before": 20_480, "steps": 20_480}
    for case in (narrow, wide):
        alone, together = microseconds_a_step(1, **case), microseconds_a_step(2, **case)
        print(f"{case['algorithm']} on {case['env']}, default threads: {alone} µs a step alone, {together} two at once")


if __name__ == "__main__":
    main()
