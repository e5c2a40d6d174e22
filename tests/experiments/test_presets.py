import importlib.util
import tomllib
from importlib import resources

import gymnasium as gym
import pytest
from torch import nn

from paceline import Schedule
from paceline.algorithms import ALGORITHMS
from paceline.errors import SettingError
from paceline.experiments import presets
from paceline.experiments.runs import Run
from paceline.experiments.values import merge, parse_assignments

OPTIONAL_IDS = {"atari": "ALE/Pong-v5", "NetHackScore": "NetHackScore-v0"}
PACKAGES = {"atari": "ale_py", "NetHackScore": "nle"}


def envs_of(algorithm):
    tables = tomllib.loads((resources.files(presets) / f"{algorithm}.toml").read_text())
    return sorted({name for envs in tables for name in envs.split()})


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_preset_builds_its_agent(algorithm):
    newest = {spec.id.rsplit("-v", 1)[0]: spec.id for spec in gym.registry.values()}
    for name in envs_of(algorithm):
        run = Run(algorithm, (newest | OPTIONAL_IDS).get(name, f"{name}-v4"))
        assert run.steps == run.preset["steps"]
        if name in PACKAGES and not importlib.util.find_spec(PACKAGES[name]):
            continue
        if name == "atari":
            run.settings |= {"n_envs": 1} | ({"buffer_size": 100} if "dqn" in algorithm else {})
            run.settings = merge(run.settings, {"policy_kwargs": {"features_extractor_kwargs": {"features_dim": 4}}})
        if not name.startswith(("FetchReach", "MinAtar/")):  # their packages aren't dependencies
            assert run.make_agent().num_timesteps == 0


def test_changes_are_laid_over_the_preset():
    run = Run("QR-DQN", "CartPole-v1", steps="1e3", settings=parse_assignments(["policy_kwargs.net_arch=[8]"]))
    assert (run.steps, run.settings["policy_kwargs"]) == (1000, {"net_arch": [8], "n_quantiles": 10})
    assert Run("ppo", "CartPole-v1", use_preset=False).settings == {}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("learning-rate = 3e-4", {"learning_rate": 3e-4}),
        ("normalize=TRUE", {"normalize": True}),
        ("target_kl=none", {"target_kl": None}),
        ("ent_coef=auto_0.1", {"ent_coef": "auto_0.1"}),
        ("gradient_steps=-1", {"gradient_steps": -1}),
        ("train_freq=1,episode", {"train_freq": (1, "episode")}),
        ("tensorboard_log=logs/a-b", {"tensorboard_log": "logs/a-b"}),
        ("gamma=Schedule.linear(0.9, end=1)", {"gamma": Schedule.linear(0.9, 1)}),
        ("policy_kwargs.activation_fn=relu", {"policy_kwargs": {"activation_fn": nn.ReLU}}),
        ('k={"net_arch": [1], activation_fn: "Tanh"}', {"k": {"net_arch": [1], "activation_fn": nn.Tanh}}),
        ("k=dict(activation_fn=nn.ELU)", {"k": {"activation_fn": nn.ELU}}),
    ],
)
def test_values_as_people_type_them(text, expected):
    assert parse_assignments([text]) == expected


@pytest.mark.parametrize(
    "text",
    ["gamma", "=1", "k=[1, 2", "k=open('x', 'w')", "activation_fn=ReLOO", "k=" + "[" * 5000, "k=" + "1" * 20_000],
)
def test_what_cannot_be_read_is_refused(text):
    with pytest.raises(SettingError):
        parse_assignments([text])


def test_a_hash_sign_in_a_value_starts_no_comment():
    assert parse_assignments(["tag=run#1", "file=a.b#c"]) == {"tag": "run#1", "file": "a.b#c"}
