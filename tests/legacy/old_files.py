"""Files of Stable-Baselines, made by the installed SB3 or put together as its older versions wrote them."""

import base64
import inspect
import io
import json
import pickle
import sys
import types
import zipfile
from unittest import mock

import cloudpickle
import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

VECTOR = spaces.Box(-5, 5, (3,))
IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
MIXED = spaces.Dict(
    [("z", VECTOR), ("picture", IMAGE), ("count", spaces.Discrete(3)), ("grid", spaces.Box(0, 3, (8, 8), np.int64))]
)
CHOICE = spaces.Discrete(3)
OFF_CENTRE = spaces.Box(np.float32([-1, -0.25]), np.float32([3, 0.5]))


class Noise(gym.Env):
    """Random observations. Episodes last 5 steps, and are ended and cut by turns."""

    def __init__(self, observation_space=VECTOR, action_space=CHOICE):
        self.observation_space, self.action_space = observation_space, action_space
        self.time, self.steps = 0, []
        observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        self.last = self.observation_space.sample()
        return self.last, {}

    def step(self, action):
        self.time += 1
        before, self.last = self.last, self.observation_space.sample()
        ends = self.time % 10 == 5, self.time % 10 == 0
        self.steps.append((before, np.copy(action), float(self.time), self.last, *ends))
        return self.last, float(self.time), *ends, {}


def made_by_sb3(cls, env, policy="MlpPolicy", **settings):
    """A tiny agent with random weights, so that every weight shows in its actions."""
    kwargs = {"net_arch": [6, 5]} if policy != "LinearPolicy" else {}
    kwargs |= {"features_extractor_kwargs": {"features_dim": 4}} if policy.startswith("Cnn") else {}
    kwargs |= {"features_extractor_kwargs": {"cnn_output_dim": 4}} if policy.startswith("Multi") else {}
    takes = inspect.signature(cls).parameters
    small = {"buffer_size": 50, "n_steps": 1 if "buffer_size" in takes else 8, "batch_size": 8, "learning_starts": 4}
    settings = {name: value for name, value in small.items() if name in takes} | settings
    agent = cls(policy, env, seed=0, **settings | {"policy_kwargs": kwargs | settings.get("policy_kwargs", {})})
    with torch.no_grad():
        for weights in agent.policy.parameters():
            weights.normal_(0, 1.5 / weights[0].numel() ** 0.5 if weights.ndim > 1 else 0.2)
    return agent


def saved(agent):
    agent.save(file := io.BytesIO())
    return file


def members_of(file):
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file


def serialized(pickled):
    return {":type:": "", ":serialized:": base64.b64encode(pickled).decode()}


def with_data(members, **entries):
    return members | {"data": json.dumps(json.loads(members["data"]) | entries).encode()}


def torch_bytes(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


_MODULES = {}


def old(name, **attributes):
    """The class of that dotted name in a library that isn't installed, or with attributes an instance of it."""
    module, _, short = name.rpartition(".")
    parents = module.split(".")
    for i in range(len(parents)):
        _MODULES.setdefault(path := ".".join(parents[: i + 1]), types.ModuleType(path))
    cls = vars(_MODULES[module]).setdefault(short, type(short, (), {"__module__": module}))
    vars(instance := cls()).update(attributes)
    return instance if attributes else cls


def dumps(value, protocol=4):
    with mock.patch.dict(sys.modules, _MODULES):
        return cloudpickle.dumps(value, protocol) if protocol > 3 else pickle.dumps(value, protocol)


def gym_space(space):
    """As Gym 0.10 had it."""
    if isinstance(space, spaces.Box):
        return old("gym.spaces.box.Box", low=space.low, high=space.high, shape=space.shape, dtype=space.dtype)
    return old("gym.spaces.discrete.Discrete", n=int(space.n), shape=(), dtype=np.dtype(np.int64))


def sb2_file(data, parameters, observation_space=VECTOR, action_space=CHOICE, form="pkl"):
    """`form` is "zip", "pkl", or "unnamed" for a pickle from before version 2.6."""
    data = {"policy": old("stable_baselines.common.policies.MlpPolicy"), "gamma": 0.9, "n_envs": 2} | data
    data |= {"observation_space": gym_space(observation_space), "action_space": gym_space(action_space)}
    if form != "zip":
        return io.BytesIO(dumps((data, list(parameters.values()) if form == "unnamed" else parameters)))
    np.savez(arrays := io.BytesIO(), **parameters)
    entries = {key: x if isinstance(x, int | float | str) else serialized(dumps(x)) for key, x in data.items()}
    members = {"data": json.dumps(entries), "parameters": arrays.getvalue()}
    return zipped(members | {"parameter_list": json.dumps(list(parameters))})


def observations(space, count=16):
    space.seed(1)
    samples = [space.sample() for _ in range(count)]
    if isinstance(space, spaces.Dict):
        return {key: np.array([each[key] for each in samples]) for key in space}
    return np.array(samples)
