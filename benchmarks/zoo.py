"""Builds an agent from every entry of RL Zoo's settings files, and counts what the others are missing.

    python benchmarks/zoo.py FOLDER     # the Zoo's hyperparams folder

An entry whose env or wrapper is missing is built again on a stand-in env, which checks the rest of its settings.
"""

import collections
import sys
import warnings
from pathlib import Path

import gymnasium as gym

from paceline.envs.bit_flipping import BitFlipping
from paceline.errors import PacelineError
from paceline.experiments import documents
from paceline.experiments.configs import read_config


class Goals(BitFlipping):
    def __init__(self) -> None:
        super().__init__()
        self.action_space = gym.spaces.Box(-1, 1, (2,))


def outcome_of(file: Path, env: str) -> str:
    config = read_config(file, file.stem, env)
    is_on_policy = file.stem in ("a2c", "ppo", "ppo_lstm", "trpo")
    small = {"n_envs": 1} if is_on_policy else {"n_envs": 1, "buffer_size": 1000}
    try:
        config.run(small).make_agent().envs.close()
        return "built"
    except PacelineError as error:
        run = config.run(small | {"env_wrapper": None, "frame_stack": None})
        run.env = "Goals-v0" if "replay_buffer_class" in run.settings else "Pendulum-v1"
        run.make_agent()
        return str(error).partition(". ")[0]


def main(folder: Path) -> None:
    gym.register("Goals-v0", Goals)
    warnings.simplefilter("ignore")
    outcomes = collections.defaultdict(list)
    for file in sorted(folder.glob("*.yml")):
        unlisted = "FrozenLake-v1" if file.stem.endswith("dqn") else "InvertedPendulum-v5"
        for entry in documents.read(file):
            try:
                outcome = outcome_of(file, {"atari": "PongNoFrameskip-v4", "default": unlisted}.get(entry, entry))
            except PacelineError as error:
                outcome = f"REFUSED: {error}"
            outcomes[outcome].append(f"{file.stem} {entry}")
    for outcome, entries in sorted(outcomes.items(), key=lambda item: -len(item[1])):
        print(f"{len(entries):4} {outcome}" + (f" ({entries[0]})" if len(entries) == 1 else ""))
    print(f"{sum(map(len, outcomes.values())):4} entries in all")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
