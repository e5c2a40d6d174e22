"""Exports every kind of policy in every format, and compares the actions with those of `predict`.

    python benchmarks/export.py [WORD [FORMAT...]]     # only the cases whose names hold WORD; c, py or onnx

Each policy gets random weights and statistics, and acts for several steps. The C is built with -Wall -Wextra -Werror,
and also for a Cortex-M4 if arm-none-eabi-gcc is there.
"""

import runpy
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import batch_space

import paceline
from paceline.algorithms import ALGORITHMS
from paceline.policies.export.source import in_library
from paceline.spaces import Layout, choice_counts

TOLERANCE, STEPS = 1e-4, 6
STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
CORTEX_M4 = ["arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16", "-Os", *STRICT]
VECTOR, CHOICE = Box(-3, 3, (5,)), Discrete(5, start=-2)
OFF_CENTRE = Box(np.float32([2, -10]), np.float32([4, 0]))
PIXELS, GLYPHS = Box(0, 255, (40, 44, 3), np.uint8), Box(0, 99, (12, 13), np.int16)
BOARD = Box(0, 1, (1, 6, 6), np.uint8)
NESTED = Dict(
    position=Box(-3, 3, (2, 2), np.float64),
    counts=Box(0, 9, (3,), np.int32),
    parts=Tuple([Discrete(3, start=1), MultiBinary((2, 2)), MultiDiscrete([[2, 3], [4, 2]])]),
    secret=VECTOR,
)
MIXED = Dict(force=OFF_CENTRE, gear=CHOICE, rest=Tuple([MultiBinary(2), MultiDiscrete([2, 3])]))


class Spaces(gym.Env):
    def __init__(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space


class UsersExtractor(paceline.BaseFeaturesExtractor):
    def __init__(self, space: gym.Space) -> None:
        super().__init__(space, 10)
        self.layers = torch.nn.Sequential(torch.nn.Linear(1, 2), torch.nn.BatchNorm1d(5), torch.nn.Dropout(0.5))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        paceline.engine.check(x.isfinite(), "not finite")
        return self.layers(x.view(len(x), 5, 1)).view(len(x), -1)


def case(algorithm: str, policy: str, seen: gym.Space, actions: gym.Space, **settings: Any) -> tuple[Any, ...]:
    """Settings that the algorithm lacks are the policy's."""
    known = ALGORITHMS[algorithm].Settings.kinds()
    own = {name: value for name, value in (settings | {"buffer_size": 100}).items() if name in known}
    policy_kwargs = {name: value for name, value in settings.items() if name not in known}
    return ALGORITHMS[algorithm], policy, Spaces(seen, actions), own | {"policy_kwargs": policy_kwargs}


SECRET, SMALL = {"critic_only_keys": ["secret"]}, {"lstm_hidden_size": 8}
CASES = {
    **{
        f"{name} discrete": case(name, "MlpPolicy", VECTOR, CHOICE)
        for name in ("ppo", "a2c", "dqn", "qrdqn", "sac", "pqn")
    },
    **{
        f"{name} continuous": case(name, "MlpPolicy", VECTOR, OFF_CENTRE, normalize=True)
        for name in ("ppo", "trpo", "ddpg", "td3", "sac", "tqc", "droq", "td7", "crossq")
    },
    "ppo gSDE": case("ppo", "MlpPolicy", VECTOR, OFF_CENTRE, use_sde=True, squash_output=True),
    "sac gSDE": case("sac", "MlpPolicy", VECTOR, OFF_CENTRE, use_sde=True),
    "ppo float64 actions": case("ppo", "MlpPolicy", CHOICE, Box(-1, 3, (2, 2), np.float64)),
    "ppo integer actions": case("ppo", "MlpPolicy", VECTOR, Box(-9, 9, (3,), np.int16)),
    "ppo Nature": case("ppo", "CnnPolicy", PIXELS, CHOICE),
    "dqn IMPALA": case("dqn", "ImpalaPolicy", Box(0, 255, (4, 12, 12), np.uint8), CHOICE),
    "dqn dueling, masks": case("dqn", "MlpPolicy", VECTOR, CHOICE, dueling=True, use_masking=True),
    "ppo Dict": case("ppo", "MultiInputPolicy", Dict(pixels=PIXELS, glyphs=GLYPHS, x=VECTOR), MIXED, normalize=True),
    "sac critic's keys": case("sac", "MultiInputPolicy", NESTED, OFF_CENTRE, **SECRET),
    "maskableppo": case("maskableppo", "MlpPolicy", CHOICE, MultiDiscrete([3, 4])),
    "recurrentppo gSDE": case("recurrentppo", "MlpLstmPolicy", VECTOR, OFF_CENTRE, use_sde=True, **SMALL),
    "dqn GRU": case("dqn", "MlpGruPolicy", VECTOR, CHOICE, n_lstm_layers=2, **SMALL),
    "sac LSTM": case("sac", "MlpLstmPolicy", VECTOR, OFF_CENTRE, **SMALL),
    "ppo two speeds": case("ppo", "MlpPolicy", VECTOR, CHOICE, memory="two_speed", **SMALL),
    "fractal": case("ppo", "FractalPolicy", BOARD, Discrete(36), channels=4),
    "fractal column, masks": case("ppo", "FractalPolicy", BOARD, Discrete(36), column=2, repeats=2, use_masking=True),
    "everything": case(
        "ppo", "MultiInputLstmPolicy", NESTED, MIXED, normalize=True, use_masking=True, **SMALL, **SECRET
    ),
    "user's extractor": case("td3", "MlpPolicy", VECTOR, OFF_CENTRE, features_extractor_class=UsersExtractor),
}
SAMPLED = ("ppo discrete", "sac continuous", "ppo gSDE")


def random_policy(name: str) -> paceline.Policy:
    cls, policy_name, env, settings = CASES[name]
    policy = cls(policy_name, env, seed=0, engine="eager", **settings).policy
    generator = torch.Generator().manual_seed(0)
    for key, tensor in policy.state_dict().items():
        if key.endswith(("mean", "var")):
            tensor += torch.rand(tensor.shape, generator=generator)
        elif tensor.ndim > 1 and tensor.is_floating_point():
            tensor.normal_(0, 1.5 * tensor[0].numel() ** -0.5, generator=generator)
    return policy


def session_for(file: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(file, options)


def masks_for(policy: paceline.Policy, rows: int, random: np.random.Generator) -> np.ndarray | None:
    leaves = Layout(policy.action_space, "action").leaves.values()
    draws = [random.random((rows, count)) for leaf in leaves for count in choice_counts(leaf)]
    return np.hstack([x >= np.minimum(0.5, x.max(1, keepdims=True)) for x in draws]) if policy.use_masking else None


def load_source(file: Path) -> Any:
    """Its function, which takes four arrays."""
    if file.suffix == ".py":
        return runpy.run_path(str(file))["act"]
    subprocess.run(["cc", "-O2", *STRICT, "-shared", "-fPIC", file, "-o", file.with_suffix(".so"), "-lm"], check=True)
    return in_library(file.with_suffix(".so"), file.stem)


def source_difference(policy: paceline.Policy, file: Path) -> float:
    """Exports it as C or Python, and plays one episode."""
    sizes, act, random = policy.export(file)["sizes"], load_source(file), np.random.default_rng(1)
    observations, actions = Layout(policy.observation_space, "observation"), Layout(policy.action_space, "action")
    memory, action = (np.zeros(sizes[name], np.float32) for name in ("memory", "action"))
    policy.observation_space.seed(1)
    state, gaps = None, []
    for _ in range(4 * STEPS):
        observation, mask = policy.observation_space.sample(), masks_for(policy, 1, random)
        expected, state = policy.predict(observation, state, None, True, mask)
        flat = np.hstack([*map(np.ravel, observations.flatten(observation))]).astype(np.float32)
        act(flat, np.zeros(0, np.uint8) if mask is None else mask[0].view(np.uint8), memory, action)
        gaps.append(np.abs(action - np.hstack([*map(np.ravel, actions.flatten(expected))])))
    return float(np.max(gaps))


def largest_difference(policy: paceline.Policy, file: Path) -> float:
    """Each side carries its own state."""
    session = session_for(file)
    observations, actions = Layout(policy.observation_space, "observation"), Layout(policy.action_space, "action")
    inputs, outputs = session.get_inputs(), [each.name for each in session.get_outputs()]
    random, largest = np.random.default_rng(0), 0.0
    for rows in (1, 7):
        space, state = batch_space(policy.observation_space, rows), None
        space.seed(rows)
        feed = {x.name: np.zeros((rows, *x.shape[1:]), np.float32) for x in inputs if x.name.startswith("state.")}
        for _ in range(STEPS):
            parts = zip(observations.flatten(space.sample()), observations.leaves.items(), strict=True)
            feed |= {name: part.astype(leaf.dtype) for part, (name, leaf) in parts}
            feed["episode_start"] = random.random(rows) < 0.3
            feed["action_mask"] = masks_for(policy, rows, random)
            observation = observations.nest(feed[name] for name in observations.leaves)
            expected, state = policy.predict(observation, state, feed["episode_start"], True, feed.get("action_mask"))
            found = dict(zip(outputs, session.run(None, {x.name: feed[x.name] for x in inputs}), strict=True))
            feed |= {name.removeprefix("next_"): part for name, part in found.items() if name.startswith("next_")}
            for name, part in zip(actions.leaves, actions.flatten(expected), strict=True):
                assert (found[name].shape, found[name].dtype) == (part.shape, part.dtype), name
                largest = float(np.max([largest, np.abs(found[name] - part).max()]))
    return largest


def sampling_difference(policy: paceline.Policy, file: Path, rows: int = 20_000) -> float:
    """Between the mean of sampled actions and `predict`'s, or their spreads, in units of the spread."""
    policy.export(file, deterministic=False)
    session, observation = session_for(file), np.full((rows, 5), 0.3, np.float32)
    feed = {x.name: np.zeros((rows, *x.shape[1:]), np.float32) for x in session.get_inputs()}
    feed |= {"observation": observation} | ({"episode_start": np.ones(rows, bool)} if "episode_start" in feed else {})
    found, expected = session.run(["action"], feed)[0].astype(float), policy.predict(observation)[0].astype(float)
    gaps = np.abs([found.mean(0) - expected.mean(0), found.std(0) - expected.std(0)])
    return float((gaps / expected.std(0)).max())


def difference_in(policy: paceline.Policy, file: Path) -> float:
    if file.suffix == ".onnx":
        policy.export(file)
        return largest_difference(policy, file)
    difference = source_difference(policy, file)
    if file.suffix == ".c" and shutil.which(CORTEX_M4[0]):
        subprocess.run([*CORTEX_M4, "-c", file, "-o", file.with_suffix(".o")], check=True)
    return difference


def main(word: str = "", *formats: str) -> None:
    torch.set_num_threads(1)
    failures = 0
    for name in (name for name in CASES if word in name):
        print(f"{name:22} differs by", end="")
        for format in formats or ("c", "py", "onnx"):
            with tempfile.TemporaryDirectory() as folder:
                start = time.monotonic()
                difference = difference_in(random_policy(name), Path(folder, f"policy.{format}"))
            failures += not difference <= TOLERANCE
            print(f"   {format} {difference:7.1e} ({time.monotonic() - start:4.1f} s)", end="", flush=True)
        print()
    for name in (name for name in SAMPLED if word in f"sampled {name}" and "onnx" in (formats or ["onnx"])):
        with tempfile.TemporaryDirectory() as folder:
            difference = sampling_difference(random_policy(name), Path(folder, "policy.onnx"))
        failures += not difference <= 0.05
        print(f"sampled {name}: the mean and the spread differ by {difference:.3f} spreads at most", flush=True)
    sys.exit(f"{failures} differ too much" if failures else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
