"""How often the diagnosis names a fault, whether its cures work, how often it raises a false alarm, and what it costs.

python benchmarks/diagnosis.py planted [--only TEXT] [--seed S]    each fault in several envs, and then its cure
python benchmarks/diagnosis.py presets [--only TEXT] [--seed S]    the presets of benchmarks/learning.py
python benchmarks/diagnosis.py cost                                on a quiet machine
"""

import argparse
import functools
import time
import warnings
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from learning import CELLS, EVALUATION_SEED, LONG

import paceline
from paceline import A2C, DQN, PPO, SAC, TD3, NormalActionNoise, Schedule
from paceline.experiments.runs import Run
from paceline.training.diagnosis.checkups import kept_quiet
from paceline.training.parts import parts_of


class Battery(gym.Env):
    """A day of buying and selling power. It shows the charge, the price and the hour, so it rightly terminates."""

    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (3,)), gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.charge, self.hour = 0.0, 0
        return self._observe(), {}

    def _observe(self) -> np.ndarray:
        self.price = 1 + 0.6 * np.sin(self.hour / 2) + self.np_random.normal(0, 0.3)
        return np.float32([self.charge, self.price, self.hour / 24])

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        bought = min(max(float(action[0]), -self.charge), 2 - self.charge)
        self.charge, self.hour, reward = self.charge + bought, self.hour + 1, -bought * self.price - 0.02 * abs(bought)
        return self._observe(), float(reward), self.hour == 24, False, {}


class Planted(gym.Wrapper):
    """Each input becomes `gain * x + offset`, where a pair holds the first input's number and the others'."""

    def __init__(self, env: gym.Env, fault: dict[str, Any]) -> None:
        super().__init__(env)
        self.fault, size = fault, env.observation_space.shape[0]
        pairs = fault.get("gain", (1, 1)), fault.get("offset", (0, 0))
        self.gain, self.offset = (np.float32([first] + [others] * (size - 1)) for first, others in pairs)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,))

    def reset(self, **options: Any) -> tuple[np.ndarray, dict]:
        self.time, (observation, info) = 0, self.env.reset(**options)
        self.env.action_space.seed(int(self.np_random.integers(2**31))) if "deaf" in self.fault else None
        return observation * self.gain + self.offset, info

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        observation, reward, *ends, info = self.env.step(
            self.env.action_space.sample() if "deaf" in self.fault else action
        )
        self.time += 1
        if "limit" in self.fault:
            ends = [any(ends) or self.time == self.fault["limit"], False]
        return observation * self.gain + self.offset, float(reward) * self.fault.get("pay", 1), *ends, info


gym.register("Battery-v0", Battery)
ROLLOUTS = {"n_envs": 8, "n_steps": 128, "batch_size": 256, "learning_rate": 1e-3}
REPLAYS = {"n_envs": 4, "batch_size": 128, "learning_rate": 1e-3, "learning_starts": 1000, "n_steps": 3}
REPLAYS |= {"policy_kwargs": {"net_arch": [64, 64]}}
Q = REPLAYS | {"train_freq": 1, "target_update_interval": 500, "exploration_fraction": 0.3}
SETUPS: dict[str, tuple[Any, str, int, dict[str, Any]]] = {
    "ppo CartPole": (PPO, "CartPole-v1", 20_000, ROLLOUTS),
    "ppo Acrobot": (PPO, "Acrobot-v1", 30_000, ROLLOUTS),
    "ppo Battery": (PPO, "Battery-v0", 20_000, ROLLOUTS),
    "ppo Pendulum": (PPO, "Pendulum-v1", 40_000, ROLLOUTS | {"gamma": 0.9}),
    "a2c CartPole": (A2C, "CartPole-v1", 30_000, {"n_envs": 8}),
    "dqn CartPole": (DQN, "CartPole-v1", 20_000, Q),
    "sac Pendulum": (SAC, "Pendulum-v1", 16_000, REPLAYS | {"tau": 0.02}),
    "td3 Pendulum": (TD3, "Pendulum-v1", 16_000, REPLAYS | {"tau": 0.02, "action_noise": NormalActionNoise(0, 0.2)}),
    "td3 Battery": (TD3, "Battery-v0", 10_000, REPLAYS | {"action_noise": NormalActionNoise(0, 0.2)}),
}


class Plant(NamedTuple):
    kind: str
    setups: str
    env: dict[str, Any] = {}  # noqa: RUF012
    settings: dict[str, Any] = {}  # noqa: RUF012
    cure: dict[str, Any] | None = None
    """The settings that the message advises. None where it advises what undoes the fault."""


NORMALIZE, BREAKDOWN = {"normalize": True}, Schedule([(0.5, 1e-3), (0.55, 1.0)])
PLANTS = [
    Plant(
        "input_scale", "ppo CartPole, ppo Battery, sac Pendulum", {"gain": (1e4, 1), "offset": (3e4, 0)}, {}, NORMALIZE
    ),
    Plant("input_scale", "ppo CartPole, dqn CartPole, ppo Pendulum", {"gain": (1e-6, 1e-6)}),
    Plant("reward_scale", "ppo CartPole, ppo Battery, sac Pendulum", {"pay": 6e4}, {}, NORMALIZE),
    Plant("reward_scale", "a2c CartPole, ppo Battery, td3 Battery", {"pay": 6e-6}),
    Plant("constant_input", "ppo Battery, a2c CartPole, sac Pendulum", {"gain": (0, 1), "offset": (0.5, 0)}),
    Plant("no_reward", "ppo Battery, dqn CartPole, ppo Pendulum", {"pay": 0}),
    Plant("time_limit", "ppo Pendulum, sac Pendulum, a2c CartPole, ppo CartPole", {"limit": 100}),
    Plant("policy_still", "ppo Battery, a2c CartPole, sac Pendulum", {}, {"learning_rate": 1e-8}),
    Plant("policy_jumps", "ppo CartPole, ppo Pendulum, ppo Acrobot", {}, {"learning_rate": 0.1}),
    Plant("critic_diverges", "dqn CartPole", {}, {"gamma": 1.0, "target_update_interval": 1, "learning_rate": 0.01}),
    Plant("critic_diverges", "sac Pendulum, td3 Pendulum", {}, {"gamma": 1.0, "tau": 1.0, "learning_rate": 0.03}),
    Plant("critic_explains_nothing", "ppo CartPole, ppo Battery, ppo Pendulum", {}, {"vf_coef": 0}),
    Plant("entropy_collapse", "ppo CartPole, a2c CartPole, ppo Acrobot", {}, {"ent_coef": -5}, {"ent_coef": 0.01}),
    Plant("actions_at_bounds", "ppo Battery, ppo Pendulum", {"reach": 0.01}),
    Plant("actions_at_bounds", "td3 Battery", {}, {"learning_rate": 0.1}),
    Plant("action_scale", "ppo Battery, ppo Pendulum", {"reach": 1000}),
    Plant("dead_units", "dqn CartPole, sac Pendulum, td3 Battery", {}, {"learning_rate": 1.0}),
    Plant("fall_from_best", "ppo CartPole, ppo Battery, dqn CartPole", {}, {"learning_rate": BREAKDOWN}),
    Plant("no_gain", "ppo CartPole, ppo Battery, sac Pendulum", {"deaf": True}),
]


def make(env_id: str, fault: dict[str, Any]) -> gym.Env:
    env = Planted(gym.make(env_id, disable_env_checker=True), fault)
    reach = np.float32(fault.get("reach", 0))
    return gym.wrappers.RescaleAction(env, -reach, reach) if reach else env


def train(setup: str, fault: dict[str, Any], settings: dict[str, Any], seed: int) -> tuple[list[str], float]:
    """The kinds of its findings, and its return in the env's own units."""
    cls, env_id, steps, usual = SETUPS[setup]
    agent = cls("MlpPolicy", functools.partial(make, env_id, fault), seed=seed, **usual | settings)
    try:
        agent.learn(steps)
    except paceline.errors.DivergedError:
        return [*(each.kind for each in agent.diagnose()), "(raised)"], np.nan
    played = paceline.evaluate(agent, make(env_id, fault | {"pay": 1}), 5, seed=EVALUATION_SEED)
    return [each.kind for each in agent.diagnose()], played.mean_return


def planted(only: str, seed: int) -> None:
    sound = functools.cache(lambda setup: train(setup, {}, {}, seed))
    named = cured = count = 0
    for plant in (each for each in PLANTS if only in each.kind):
        for setup in plant.setups.split(", "):
            kinds, before = train(setup, plant.env, plant.settings, seed)
            left, after = train(setup, plant.env, plant.settings | plant.cure, seed) if plant.cure else sound(setup)
            is_named, is_cured = plant.kind in kinds, not {plant.kind, "no_gain", "(raised)"} & {*left}
            named, cured, count = named + is_named, cured + is_cured, count + 1
            verdicts = f"{'named' if is_named else 'MISSED':6} {'cured' if is_cured else 'UNCURED':7}"
            print(
                f"{plant.kind:23} {setup:12} {verdicts} {before:8.4g} to {after:8.4g}  {kinds} {left or ''}", flush=True
            )
    print(f"Of {count} planted faults, {named} were named, and {cured} were cured as advised.")


def presets(only: str, seed: int) -> None:
    """A run is healthy if it comes within 20% of the published return, or if there is none."""
    alarms = {True: [], False: []}
    for cell in CELLS:
        if cell.variant or cell.name in LONG or ":" in cell.env or "MinAtar" in cell.env or only not in cell.name:
            continue
        run = Run(cell.algorithm, cell.env, seed=seed, settings={"compile_env": "auto"})
        agent = run.make_agent().learn(run.steps)
        score = paceline.evaluate(agent, run.plan().for_evaluation().make, 20, seed=EVALUATION_SEED).mean_return
        is_healthy = cell.published is None or score >= cell.published - 0.2 * abs(cell.published)
        said, kinds = parts_of(agent).log.checkups.said, [each.kind for each in agent.diagnose()]
        alarms[is_healthy].append(bool(kinds))
        passing = f", and said along the way {[*{*said} - {*kinds}]}" if len(said) > len(kinds) else ""
        print(
            f"{cell.name:32} {score:8.4g} {'' if is_healthy else 'short':5} {agent.seconds:3.0f} s {kinds}{passing}",
            flush=True,
        )
    for name, flags in (("healthy runs", alarms[True]), ("runs that fell short", alarms[False])):
        print(f"Of {len(flags)} {name}, {sum(flags)} ended with a finding.")


def cost(only: str, seed: int) -> None:
    """The quickest of five runs each, by turns."""
    runs = {"ppo": (100_000, False), "ppo compiled": (1_000_000, True), "a2c": (200_000, False), "dqn": (20_000, False)}
    for name, (steps, compiled) in ((name, each) for name, each in runs.items() if only in name):
        times: dict[bool, list[float]] = {False: [], True: []}
        for is_on in (False, True) * 5:
            settings = {"compile_env": compiled, "diagnostics": is_on} | (
                {"n_epochs": 4, "n_steps": 256} if compiled else {}
            )
            agent, start = Run(name[:3], "CartPole-v1", seed=seed, settings=settings).make_agent(), time.process_time()
            agent.learn(steps)
            times[is_on].append(time.process_time() - start)
        off, on, own = min(times[False]), min(times[True]), parts_of(agent).clock.times()["callbacks"]
        print(f"{name:13} {off:.2f} s without, {on / off - 1:+.1%} with. Checkups: {1e3 * own:.0f} ms, {own / on:.1%}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=(parts := {"planted": planted, "presets": presets, "cost": cost}))
    parser.add_argument("--only", default="", metavar="TEXT")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    with kept_quiet(), warnings.catch_warnings(action="ignore"):
        parts[args.part](args.only, args.seed)


if __name__ == "__main__":
    main()
