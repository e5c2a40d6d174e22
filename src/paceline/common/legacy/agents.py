"""An old agent in Paceline's terms, and as the content of a model or policy file."""

import itertools
import math
import secrets
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import Space

from paceline import engine, spaces
from paceline.common.legacy.functions import as_schedule
from paceline.common.legacy.pickles import Inert
from paceline.policies import NormalActionNoise, OrnsteinUhlenbeckActionNoise, Policy, recipes

Weights = dict[str, np.ndarray]

_ALSO_OF_THE_POLICY = ("use_sde", "dueling", "normalize", "use_masking")


@dataclass
class OldAgent:
    """Settings and arguments are in the form that `recipes.decode` takes: a user's class is only named."""

    origin: str
    """The library and the algorithm, for messages."""
    algorithm: str | None
    """None if Paceline lacks it, so that the policy can only act."""
    observation_space: Space
    action_space: Space
    policy_class: str = ""
    """As `recipes.class_name` gives it."""
    policy_name: str | None = None
    """Such as "MlpPolicy", unless the class is a special one."""
    policy_kwargs: dict[str, Any] = field(default_factory=dict)
    weights: Weights = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    """A setting that the algorithm lacks is passed over."""
    training: dict[str, Any] = field(default_factory=dict)
    """Parts of a model file that say how far training had got."""
    losses: dict[str, str] = field(default_factory=dict)
    """What training will lack, under the setting that can supply it."""

    def use(self, policy_class: type[Policy], name: str | None = None) -> None:
        self.policy_class, self.policy_name = recipes.class_name(policy_class), name

    def take_schedules(self, **saved: Any) -> None:
        for name, value in saved.items():
            self.settings[name] = schedule = as_schedule(value)
            if isinstance(schedule, recipes.LostSchedule):
                self.losses[name] = schedule.complaint(name)

    def take_action_noise(self, noise: Inert | None) -> None:
        match noise:
            case Inert(name="VectorizedActionNoise", state={"_base_noise": each}):
                self.take_action_noise(each)
            case Inert(name="NormalActionNoise", state={"_mu": mean, "_sigma": sigma}):
                self.settings["action_noise"] = NormalActionNoise(mean, sigma)
            case Inert(
                name="OrnsteinUhlenbeckActionNoise", state={"_mu": mean, "_sigma": sigma, "_theta": theta, "_dt": dt}
            ):
                self.settings["action_noise"] = OrnsteinUhlenbeckActionNoise(mean, sigma, theta, dt)
            case Inert():
                self.losses["action_noise"] = f"action_noise was a {noise}, which is code, so training would add none."

    def start_critics_afresh(self) -> None:
        """For critics that don't carry over, so that the weights are complete."""
        with engine.Generator(0).lent_to_torch(), recipes.no_larger_than(self.weights, leeway=2**24):
            cls, kwargs = recipes.find_class(self.policy_class, Policy), recipes.decode(self._policy_arguments())
            fresh = cls(self.observation_space, self.action_space, **kwargs).state_dict()
        self.weights |= {name: each.numpy() for name, each in fresh.items() if name.startswith("critic")}

    def _policy_arguments(self) -> dict[str, Any]:
        options = {name: self.settings[name] for name in _ALSO_OF_THE_POLICY if self.settings.get(name)}
        return options | {name: value for name, value in self.policy_kwargs.items() if "optimizer_" not in name}

    def as_file(self) -> tuple[str, dict[str, Any]]:
        """The kind and the content."""
        both = [self.observation_space, self.action_space]
        recipe = {"name": self.policy_class, "args": both, "kwargs": self._policy_arguments()}
        content = {"origin": self.origin, "policy": {"recipe": recipe, "weights": self.weights}}
        if self.algorithm is None:
            return "policy", content
        seed = self.settings.get("seed")
        return "model", content | {
            "algorithm": f"paceline.algorithms.{self.algorithm.lower()}:{self.algorithm}",
            "settings_class": None,
            "settings": self.settings | {"policy_kwargs": self.policy_kwargs},
            "losses": self.losses,
            "policy_choice": self.policy_name or {"@": "class", "name": self.policy_class},
            "observation_space": spaces.describe(self.observation_space),
            "action_space": spaces.describe(self.action_space),
            "env": None,
            "n_envs": 1,
            "entropy": secrets.randbits(62) if seed is None else seed,
            "generator": None,
            "variables": {},
            "optimizers": {},
            "n_updates": 0,
            "tally": {"steps": 0, "episodes": 0, "recent": []},
            "budget": {"steps": math.inf},
            "learning_rates": {},
            "seconds": 0.0,
            "evaluations": [],
            **self.training,
        }


def widths(weights: Weights, prefix: str) -> list[int]:
    """Of the linear layers of the `nn.Sequential` called `prefix`, in which every other module is an activation."""
    names = (f"{prefix}.{i}.weight" for i in itertools.count(0, 2))
    return [len(weights[name]) for name in itertools.takewhile(weights.__contains__, names)]


def renamed(weights: Weights, prefixes: dict[str, str | None]) -> Weights:
    """Each name has the first of `prefixes` that it starts with replaced, or is dropped for None."""
    result = {}
    for name, array in weights.items():
        old = next((prefix for prefix in prefixes if name.startswith(prefix)), "")
        if (new := prefixes.get(old, "")) is not None:
            result[new + name.removeprefix(old)] = array
    return result


def clips_off_centre(action_space: Any) -> dict[str, bool]:
    """The argument that has a Gaussian policy only clip its actions to their bounds, as Stable-Baselines does."""
    is_off_centre = hasattr(action_space, "low") and (action_space.low != -action_space.high).any()
    return {"centre_actions": False} if is_off_centre else {}
