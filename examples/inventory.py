"""An env of your own, with Dict observations and action masks: check it, tune, train, evaluate and export to C.

It needs the `tune` extra and a C compiler. The command line can do the same, from this folder:

    paceline check inventory:Shop-v0
    paceline train maskableppo inventory:Shop-v0 --set normalize=true --out runs/shop
    paceline diagnose runs/shop
    paceline export runs/shop shop.c
"""

import ctypes
import os
import subprocess
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import paceline

SHELF, CASE, MOST_CASES = 40, 4, 7
MEAN_DEMAND = 3, 3, 4, 4, 8, 12, 2  # by weekday
PRICE, UNIT_COST, DELIVERY_FEE, HOLDING_COST = 3.0, 1.0, 8.0, 0.2


def orders_that_fit(units: float) -> np.ndarray:
    return units + CASE * np.arange(MOST_CASES + 1) <= SHELF


class Shop(gym.Env):
    """Each day, order some cases. They arrive after two more days, and all that is on order must fit on the shelf."""

    def __init__(self) -> None:
        self.observation_space = spaces.Dict(
            stock=spaces.Box(0, SHELF, (1,)), on_order=spaces.Box(0, SHELF, (2,)), weekday=spaces.Discrete(7)
        )
        self.action_space = spaces.Discrete(MOST_CASES + 1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.stock, self.on_order, self.weekday = 12, [0, 0], 0
        return self._observe(), {}

    def action_masks(self) -> np.ndarray:
        return orders_that_fit(self.stock + sum(self.on_order))

    def step(self, action: int) -> tuple[dict, float, bool, bool, dict]:
        ordered = CASE * int(action)
        sold = min(self.stock, self.np_random.poisson(MEAN_DEMAND[self.weekday]))
        self.stock += self.on_order[0] - sold
        self.on_order, self.weekday = [self.on_order[1], ordered], (self.weekday + 1) % 7
        profit = PRICE * sold - UNIT_COST * ordered - DELIVERY_FEE * (ordered > 0) - HOLDING_COST * self.stock
        return self._observe(), profit, False, False, {}  # the shop never closes: the time limit below truncates

    def _observe(self) -> dict:
        return {"stock": np.float32([self.stock]), "on_order": np.float32(self.on_order), "weekday": self.weekday}


gym.register("Shop-v0", Shop, max_episode_steps=91)


def units_in(observations: dict) -> np.ndarray:
    """In stock or on order, for each of a batch."""
    return observations["stock"].sum(axis=1) + observations["on_order"].sum(axis=1)


def reorder_rule(observations: dict) -> np.ndarray:
    """The textbook's (s, S) rule, with the best pair of a grid search: at 18 units or fewer, order up to 40."""
    units = units_in(observations)
    return np.where(units <= 18, (40 - units) // CASE, 0).clip(max=MOST_CASES).astype(int)


def compiled_policy(parts: list[str]) -> Callable[[dict], np.ndarray]:
    """Builds shop.c, and calls it as any C program would. shop.h lists the `parts` of the observation."""
    subprocess.run(["cc", "-O2", "-Wall", "-Werror", "-shared", "-fPIC", "shop.c", "-o", "shop.so", "-lm"], check=True)
    shop_act = ctypes.CDLL(os.path.abspath("shop.so")).shop_act

    def act(observations: dict) -> np.ndarray:
        rows = np.column_stack([observations[key] for key in parts]).astype(np.float32)
        actions = np.zeros((len(rows), 1), np.float32)
        for row, units, action in zip(rows, units_in(observations), actions, strict=True):
            shop_act(row.ctypes, orders_that_fit(units).ctypes, None, action.ctypes)
        return actions[:, 0].astype(int)

    return act


def main(steps: int = 100_000, trials: int = 8, episodes: int = 100, processes: int | None = None) -> None:
    print(paceline.examine_env("Shop-v0"))

    # A quick search, on short runs. Started again, it goes on where it stopped.
    tuned = paceline.tune(
        "maskableppo",
        "Shop-v0",
        space={"learning_rate": "log(1e-4, 3e-3)", "gamma": "1-log(0.01, 0.2)"},
        settings={"normalize": True, "n_steps": 256},
        steps=steps // 10,
        trials=trials,
        seeds=1,
        confirm=0,
        eval_episodes=max(1, episodes // 10),
        out="runs/shop-tuning",
        processes=processes,
        progress_bar=True,
    )
    print("Tuned:", tuned.settings)

    model = paceline.from_config(tuned.file, seed=0).learn(steps, progress_bar=True)
    model.save("shop")
    print("Diagnosis:", *model.diagnose() or ["no fault"])
    parts = [part["name"].removeprefix("observation.") for part in model.policy.export("shop.c")["observation"]]
    for name, policy in {"Rule": reorder_rule, "Agent": model, "C": compiled_policy(parts)}.items():
        print(f"{name}: {paceline.evaluate(policy, 'Shop-v0', episodes, seed=1)}")


if __name__ == "__main__":
    main()
