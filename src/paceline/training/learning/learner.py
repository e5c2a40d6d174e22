"""What an algorithm works with: settings, a policy, optimisers, other trained things, and tapes. It sees no env."""

import dataclasses
import random
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import nn

from paceline import engine, spaces
from paceline.engine.primitives import GLOBALS_LOCK
from paceline.envs import generators
from paceline.policies import NetworkPolicy, recipes
from paceline.policies.alterations import note_structure
from paceline.policies.networks.base import check_networks, has_memory
from paceline.policies.policy import describe_policy, in_mode, load_weights, predict_generator, seed_predict
from paceline.training.learning import hardware
from paceline.training.learning.attributes import Attributes
from paceline.training.learning.building import Blueprint, fit_together
from paceline.training.learning.losses import AddedLosses
from paceline.training.learning.metrics import Metrics
from paceline.training.learning.optimizers import Optimizers
from paceline.training.learning.team import Alone
from paceline.training.settings import CurrentValues

_STREAMS = ("weights", "updates", "predict", "sampler", "draws", "evaluation")


class Learner:
    """`owner` is the agent, whose attributes are the home of whatever an algorithm or a user adds."""

    def __init__(self, owner: object, blueprint: Blueprint, settings: Any, entropy: int, n_envs: int) -> None:
        self.settings, self._entropy, self.blueprint = settings, entropy, blueprint
        self.observation_space, self.action_space = blueprint.observation_space, blueprint.action_space
        self.adopted = None
        """The settings that are in effect. None has them applied again, after some other change."""
        self.is_eager = settings.engine == "eager"
        self.engine_options = {"eager": self.is_eager, "cuda_graphs": settings.engine == "cuda_graphs"}
        self.team = Alone()
        self.generator = engine.Generator(self.seed_for("updates"))
        self.weights_generator = engine.Generator(self.seed_for("weights"))
        with self.weights_generator.lent_to_torch():
            policy = blueprint.make_policy(settings)  # on the CPU, so that a seed gives the same weights anywhere
            batch_size = getattr(settings, "batch_size", None) or getattr(settings, "n_steps", 1) * n_envs
            self.device = hardware.choose(settings.device, policy, batch_size)
        self.keeps_store_on_device = settings.store_on_device and self.device.type != "cpu"
        self._take(policy)
        self._current = CurrentValues(self.settings, self.device)
        self.now, self.numbers, self.schedules = self._current.now, self._current.numbers, self._current.schedules
        self.metrics = Metrics(self.device)
        self.variables: dict[str, nn.Parameter] = {}
        self.optimizers = Optimizers(owner, policy)
        self.attributes = Attributes(owner)
        self.losses = AddedLosses(self.metrics, self.device)
        self.tapes: dict[Hashable, engine.Captured] = {}

    def finish_setup(self) -> None:
        """From here on, what changes is a user's doing, which loading won't repeat."""
        self.attributes.finish_setup(self.device)
        self.optimizers.finish_setup()
        if self.policy is not self.blueprint.choice:
            note_structure(self.policy)

    def advance(self, progress_remaining: float) -> bool:
        """Brings `now` and `numbers` up to date. Gives whether something had been assigned."""
        if is_new := self.adopted is not self.settings:
            self._current.adopt(self.settings)
        self._current.advance(progress_remaining)
        self.adopted = self.settings
        return is_new

    def replace_policy(self, policy: NetworkPolicy) -> None:
        """The optimisers move to it, and the settings that describe a policy take its values."""
        old, self.blueprint = self.policy, self.blueprint.around(policy)
        self._take(policy)
        self.attributes.follow(old, policy)
        self.optimizers.follow(policy)
        self.tapes.clear()

    def _take(self, policy: Any) -> None:
        if policy is self.blueprint.choice:
            self.settings = dataclasses.replace(self.settings, **fit_together(policy, self.settings))
        seed_predict(policy, self.seed_for("predict"), self.is_eager)
        self.policy: Any = policy.to(self.device)
        self.has_memory = has_memory(policy)

    def notice_changes(self, is_thorough: bool = True) -> None:
        """Takes up an optimiser or a module that has been put in another's place."""
        if self.optimizers.notice_changes(self.numbers["learning_rate"], self.settings, is_thorough):
            self.policy.to(self.device)
            self.adopted, is_thorough = None, True
        if is_thorough and self.attributes.is_set_up:
            check_networks(self.policy)

    def tape(self, method: Callable[..., Any], training: bool, key: Hashable = None) -> engine.Captured:
        """`method`, captured with this learner's random numbers and with the policy in train or eval mode."""
        if (key := key or method) not in self.tapes:

            def run(*args: Any, **kwargs: Any) -> Any:
                with in_mode(self.policy, training):
                    return method(*args, **kwargs)

            run.__qualname__ = f"{self.blueprint.algorithm}.{method.__name__}"
            self.tapes[key] = engine.capture(run, generator=self.generator, device=self.device, **self.engine_options)
        return self.tapes[key]

    def seed_for(self, purpose: str, *more: int) -> np.random.SeedSequence:
        return np.random.SeedSequence(self._entropy, spawn_key=(_STREAMS.index(purpose), *more))

    def reseed(self, seed: int) -> None:
        self._entropy = seed_globally(seed)
        for purpose, generator in {"updates": self.generator, "predict": predict_generator(self.policy)}.items():
            generator.load_state_dict(engine.Generator(self.seed_for(purpose)).state_dict())

    def state_dict(self) -> dict[str, Any]:
        self.notice_changes()
        self.losses.warn_of_unsaved()
        recipes.warn_of_unsaved(recipes.unsaved_in(self.blueprint.choice, "policy"), "Pass policy_class= to load.")
        return {
            **self.settings.state_dict(self.numbers),
            "policy_choice": recipes.encode(self.blueprint.choice),
            "policy": describe_policy(self.policy),
            "observation_space": spaces.describe(self.observation_space),
            "action_space": spaces.describe(self.action_space),
            "entropy": self._entropy,
            "generator": self.generator.state_dict(),
            "predict_generator": predict_generator(self.policy).state_dict(),
            "variables": self.variables,
            **self.attributes.state_dict([*self.policy.modules(), *self.optimizers.values(), *self.variables.values()]),
            **self.optimizers.state_dict(self.variables),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The settings and the policy's class are those that this learner was built with."""
        load_weights(self.policy, state["policy"])
        for name, values in state["variables"].items():
            saved = torch.from_numpy(values.copy()).to(self.device)
            if name in self.variables:
                self.variables[name].data = saved  # whose shape may be another, if a user assigned the variable
            elif "origin" not in state:
                self.variables[name] = nn.Parameter(saved)
        self.settings.load_state_dict(state)
        self.attributes.load_state_dict(state, self.device)
        self.notice_changes()
        self.optimizers.load_state_dict(state, self.variables)
        if state["generator"] is not None:
            self.generator.load_state_dict(spaces.map_tree(torch.from_numpy, state["generator"]))
            predict_generator(self.policy).load_state_dict(
                spaces.map_tree(torch.from_numpy, state["predict_generator"])
            )


def global_states() -> dict[str, Any]:
    """Of Python's, NumPy's and PyTorch's global generators."""
    with GLOBALS_LOCK:
        return generators.get_states(generators.GLOBALS) | {"torch": torch.get_rng_state()}


def set_global_states(states: dict[str, Any]) -> None:
    with GLOBALS_LOCK:
        generators.set_states(generators.GLOBALS, states)
        torch.set_rng_state(torch.from_numpy(np.asarray(states["torch"]).copy()))


def seed_globally(seed: int | None) -> int:
    """Gives an agent's entropy. A seed also goes to the global generators once, since users' envs rely on them."""
    with GLOBALS_LOCK:  # or PyTorch's generator might be on loan to an agent in another thread
        if seed is None:
            return int(torch.randint(2**62, ()))
        torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    torch.cuda.manual_seed_all(seed)
    return seed
