"""An env in which things go wrong on request, and ways to compare the runs of studies."""

import contextlib
import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv

ID = "Hazard-v0"
TINY = {"engine": "eager", "n_steps": 16, "policy_kwargs": {"net_arch": [4]}}


class Hazard(CartPoleEnv):
    """CartPole. At its 70th step it takes the file `trap` from the current folder, if there is one, and obeys it."""

    def __init__(self, broken=False):
        super().__init__()
        self.force_mag += np.random.rand()  # as careless envs do, before any seed reaches them
        self.broken, self.count = broken, 0

    def step(self, action):
        self.count += 1
        if self.broken:
            raise KeyError("no such joint")
        if self.count == 70:
            spring()
        return super().step(action)


def spring():
    try:
        order, *arguments = Path("trap").rename(f"sprung-{os.getpid()}-{os.getppid()}").read_text().split()
    except FileNotFoundError:
        return
    if order == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    elif order == "hang":
        time.sleep(120)
    elif order == "interrupt":
        study, deadline = int(arguments[0]), time.monotonic() + 30
        pulses = next(Path().glob("*/.live-*"))
        os.kill(study, signal.SIGINT)
        if study != os.getpid():
            while pulses.exists() and time.monotonic() < deadline:
                time.sleep(0.02)
            time.sleep(1)  # for the run's next beat


@contextlib.contextmanager
def ctrl_c_in_mid_run():
    """Also where the tests run in a shell's background, which ignores the signal."""
    Path("trap").write_text(f"interrupt {os.getpid()}")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


class Dial(gym.Env):
    """Its return is known from its argument: the nearer to 0.7, the higher."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, x=0.0):
        self.x = x

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        if self.x > 1:
            raise ValueError("off the dial")
        if self.x > 0.5:
            spring()
        return np.zeros(1, np.float32), -abs(self.x - 0.7), True, False, {}


gym.register(ID, Hazard, max_episode_steps=20, disable_env_checker=True)
gym.register("Dial-v0", Dial, disable_env_checker=True)


def essence(results):
    """All of each run that doesn't depend on the clock."""
    from paceline import archive
    from paceline.reporting.tables import read_numbers

    found = []
    for each in results:
        with archive.reading(each.folder / "model.zip", "model") as content:
            weights = {name: array.tobytes() for name, array in content["policy"]["weights"].items()}
        episodes, evaluations = (read_numbers(each.folder / f"{name}.csv") for name in ("monitor", "evaluations"))
        found.append((each[:5], weights, episodes["r"], evaluations["step"], evaluations["mean_return"]))
    return found
