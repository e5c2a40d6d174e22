"""What the tests of subclasses share. With LIB=stable_baselines3 they run on SB3 itself, which must pass them too."""

import importlib
import inspect
import io
import os
import sys
import textwrap

import gymnasium as gym
import numpy as np
import pytest
import torch

sb3, contrib = pytest.importorskip("stable_baselines3"), pytest.importorskip("sb3_contrib")
IS_OURS = os.environ.get("LIB", "paceline") == "paceline"
only_ours = pytest.mark.skipif(not IS_OURS, reason="about Paceline itself")
ON_POLICY = ("A2C", "PPO", "MaskablePPO", "RecurrentPPO", "TRPO")


def part(path):
    """A name of SB3's or sb3-contrib's, such as "common.buffers.RolloutBuffer", in the library under test."""
    return find(path, ["paceline"] if IS_OURS else ["stable_baselines3", "sb3_contrib"])


def theirs(path):
    return find(path, ["stable_baselines3", "sb3_contrib"])


def find(path, packages):
    module, _, name = path.rpartition(".")
    for package in packages:
        try:
            return getattr(importlib.import_module(f"{package}.{module}".rstrip(".")), name)
        except (ImportError, AttributeError):
            if package == packages[-1]:
                raise


def pasted(path, *methods, edits=(), base=None):
    """A subclass with SB3's own text of these methods, as if a user had pasted it and changed the imports."""
    original, sources, names = theirs(path), [], {}
    for method in methods:
        function = getattr(original, method)
        sources.append(textwrap.dedent(inspect.getsource(function)))
        names |= {name: in_library(value) for name, value in vars(sys.modules[function.__module__]).items()}
    text = "class Pasted(Base):\n" + textwrap.indent("\n".join(sources), "    ")
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    names |= {"Base": base or part(path), "__name__": __name__}
    exec(
        compile(text, "<pasted>", "exec", flags=importlib.import_module("__future__").annotations.compiler_flag), names
    )
    return names["Pasted"]


def in_library(value):
    package, _, module = getattr(value, "__module__", "").partition(".") if callable(value) else ("", "", "")
    if package not in ("stable_baselines3", "sb3_contrib") or not hasattr(value, "__name__"):
        return value
    return part(f"{module}.{value.__name__}")


class Probe(gym.Env):
    """Episodes of three steps and a time-out. The best action depends on the sign of the observation."""

    observation_space = gym.spaces.Box(-1, 1, (2,))

    def __init__(self, action_space=None):
        self.action_space, self.taken = action_space or gym.spaces.Discrete(2), []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._observe(), {}

    def _observe(self):
        self.sign = self.np_random.choice([-1.0, 1.0])
        return np.array([self.sign, self.t / 3], np.float32)

    def action_masks(self):
        return np.array([True, True, False])[: self.action_space.n]

    def step(self, action):
        assert self.action_space.contains(np.asarray(action, self.action_space.dtype)[()])
        self.taken.append(np.copy(action))
        if isinstance(self.action_space, gym.spaces.Box):
            unit = 2 * (action - self.action_space.low) / (self.action_space.high - self.action_space.low) - 1
            reward = -float(np.square(unit - self.sign / 2).sum())
        else:
            reward = float(np.ravel(action)[0] == (self.sign > 0))
        self.t += 1
        return self._observe(), reward, False, self.t == 3, {}


class Unmasked(Probe):
    action_masks = None


def env_for(name):
    if name == "MaskablePPO":
        return Probe(gym.spaces.Discrete(3))
    return Unmasked(gym.spaces.Box(-2, 2, (1,)) if name in ("SAC", "TD3", "DDPG", "TQC") else None)


def small(name, cls=None, policy=None, env=None, **settings):
    """A quick agent of the algorithm `name`, or of its subclass `cls`."""
    sizes = {"n_steps": 8} if name in ON_POLICY else {"learning_starts": 8, "batch_size": 8, "buffer_size": 512}
    sizes |= {"batch_size": 8} if name in ON_POLICY[1:] else {}
    sizes |= {"n_epochs": 1} if "PPO" in name else {}
    kwargs = {"net_arch": [8]} | ({"n_quantiles": 4} if name in ("QRDQN", "TQC") else {})
    settings["policy_kwargs"] = kwargs | settings.get("policy_kwargs", {})
    policy = policy or ("MlpLstmPolicy" if name == "RecurrentPPO" else "MlpPolicy")
    return (cls or part(name))(policy, env or env_for(name), **sizes | {"seed": 0} | settings)


def noting(base, name, calls):
    """A subclass whose method `name` only notes each call, and passes it on."""

    def method(self, *args, **kwargs):
        calls.append(name)
        return getattr(super(cls, self), name)(*args, **kwargs)

    return (cls := type(f"Noting{base.__name__}", (base,), {name: method}))


def reloaded(model, **options):
    model.save(file := io.BytesIO())
    file.seek(0)
    return type(model).load(file, **options)


def weights(model):
    return torch.cat([each.detach().flatten() for each in model.policy.parameters()])


def best_actions(model):
    """For the probe's two signs."""
    masks = {"action_masks": np.array([[True, True, False]] * 2)} if getattr(model.action_space, "n", 0) == 3 else {}
    return model.predict(np.array([[-1, 0], [1, 0]], np.float32), deterministic=True, **masks)[0].ravel()
