"""Times PPO on CartPole beside Stable-Baselines3, with a callback that reads `self.locals` at each step.

    python benchmarks/callbacks.py [--repeats 3] [--steps 20480]

Both libraries run the same code, on one thread and in turns. The rate is that of a second `learn`
call, after a warm-up, by the process's CPU time. Run it when nothing else does.
"""

import argparse
import importlib
import statistics
import time
from typing import Any

import torch

LIBRARIES = ("paceline", "stable_baselines3")
WARM_UP = 4096


def make_callback(library: str, uses_model: bool) -> Any:
    class Totals(importlib.import_module(f"{library}.common.callbacks").BaseCallback):
        reward = monitored = 0.0

        def _on_step(self) -> bool:
            if uses_model:
                self.gamma = self.model.gamma
            self.reward += self.locals["rewards"][0]
            self.last = self.locals["actions"], self.locals["new_obs"]
            for done, info in zip(self.locals["dones"], self.locals["infos"], strict=True):
                if done:
                    self.monitored += info["episode"]["r"]
            return True

    return Totals()


def measure(library: str, steps: int, kind: str) -> float:
    callback = None if kind == "none" else make_callback(library, "model" in kind)
    model = importlib.import_module(library).PPO("MlpPolicy", "CartPole-v1", seed=0, device="cpu")
    before = model.learn(WARM_UP, callback).num_timesteps
    start = time.process_time()
    model.learn(steps, callback, reset_num_timesteps=False)
    seconds = time.process_time() - start
    if callback and not (callback.n_calls == callback.reward == model.num_timesteps and callback.monitored):
        raise RuntimeError(f"{library}'s callback didn't see every step")
    return (model.num_timesteps - before) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, default=20_480)
    options = parser.parse_args()
    torch.set_num_threads(1)
    cases = [("paceline", "none"), ("paceline", "uses the model"), *((library, "reads") for library in LIBRARIES)]
    rounds = [[measure(library, options.steps, used) for library, used in cases] for _ in range(options.repeats)]
    medians = [statistics.median(rates) for rates in zip(*rounds, strict=True)]
    print("| Library | Callback | Steps/s | Range | Ratio to SB3 |\n|---|---|--:|--:|--:|")
    for (library, used), median, rates in zip(cases, medians, zip(*rounds, strict=True), strict=True):
        spread = f"{min(rates):,.0f}-{max(rates):,.0f}"
        print(f"| {library} | {used} | {median:,.0f} | {spread} | {median / medians[-1]:.1f}x |")


if __name__ == "__main__":
    main()
