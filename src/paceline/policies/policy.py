"""What every policy is: an observation and a carry in, an action and a carry out."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from paceline import archive, engine
from paceline.errors import FileError, SettingError, SpaceError
from paceline.experience.store import Extras
from paceline.policies import recipes
from paceline.spaces import Layout, Tree, map_tree

Carry = dict[str, Tensor]
"""What a policy remembers from one step to the next, with a row for each env. Zeros start an episode."""


class Decision(NamedTuple):
    action: Tensor
    """A batch of members of the action space."""
    carry: Carry = {}  # noqa: RUF012
    extras: dict[str, Tensor] = {}  # noqa: RUF012
    """What learning needs to know of how the action came about."""


class Policy(nn.Module, recipes.Recipe):
    """Subclasses write `act` in ordinary PyTorch. A policy rests in eval mode, and needs no agent or env."""

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space
        self._observations = Layout(observation_space, "observation")
        self.configure_predict(seed=None)

    def _finish(self) -> None:
        self.eval()

    def act(self, observation: Tree, carry: Carry, deterministic: bool) -> Decision:
        """Decides for a batch of observations, given as tensors just as the env gave them."""
        raise NotImplementedError

    def carry_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each float32 part of one env's carry."""
        return {}

    def extras(self) -> Extras:
        """The shape and dtype of each extra of one decision."""
        return {}

    def variants(self) -> dict[str, "Policy"]:
        """Other ways in which this policy can act, for `paceline evaluate --variant NAME`."""
        return {}

    def configure_predict(self, seed: int | np.random.SeedSequence | None, eager: bool = False) -> None:
        """Seeds `predict`, whose random numbers are apart from those of training."""
        self.generator = engine.Generator(seed)
        self._decide_captured = engine.capture(self._decide, generator=self.generator, eager=eager)

    def predict(
        self, observation: Tree, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[np.ndarray, Any]:
        """The action for one observation or the actions for a batch, and the state to pass in next time.

        The state is None for a policy without memory. `episode_start` marks the envs whose state to forget.
        """
        batch, was_batch = self._observations.as_batch(observation)
        parts = self._observations.flatten(batch)
        for name, part in zip(self._observations.leaves, parts, strict=True):
            if part.dtype.kind == "f" and not np.isfinite(part).all():
                raise SpaceError(f"{name} holds NaN or infinity.")
        carry = {
            name: np.zeros((len(parts[0]), *shape), np.float32) if state is None else np.array(state[name])
            for name, shape in self.carry_shapes().items()
        }
        if episode_start is not None:
            for part in carry.values():
                part[np.atleast_1d(episode_start).astype(bool)] = 0
        with self.in_mode(training=False) if self.training else contextlib.nullcontext():
            action, after = self._decide_captured(batch, carry, bool(deterministic))
        action = action.numpy().astype(self.action_space.dtype, copy=False)
        return action if was_batch else action.squeeze(0), map_tree(Tensor.numpy, after) or None

    def _decide(self, observation: Tree, carry: Carry, deterministic: bool) -> tuple[Tensor, Carry]:
        with torch.no_grad():
            return self.act(observation, carry, deterministic)[:2]

    @contextlib.contextmanager
    def in_mode(self, training: bool) -> Iterator[None]:
        """Train or eval mode for the block, after which every part is as it was."""
        before = [(module, module.training) for module in self.modules()]
        self.train(training)
        try:
            yield
        finally:
            for module, mode in before:
                module.training = mode

    def save(self, file: archive.File) -> None:
        archive.write(file, "policy", {"policy": self.describe()})

    def describe(self) -> dict[str, Any]:
        return {"recipe": recipes.encode(self), "weights": dict(self.state_dict())}

    @classmethod
    def load(cls, file: archive.File, **overrides: Any) -> Self:
        """The policy in a policy file or a model file. `overrides` replace saved constructor arguments."""
        with archive.reading(file, "policy", "model", "checkpoint") as content:
            recipe = content["policy"]["recipe"]
            kept = {name: value for name, value in recipe["kwargs"].items() if name not in overrides}
            found = recipes.find_class(recipe["name"], Policy)
            if not issubclass(found, cls):
                raise FileError(f"{file} holds a {found.__name__}, not a {cls.__name__}.")
            # Its own generator, so that the initial weights leave the global one alone.
            with engine.Generator(0).lent_to_torch(), recipes.no_larger_than(content["policy"]["weights"]):
                policy = found(*recipes.decode(recipe["args"]), **recipes.decode(kept), **overrides)
            policy.load_weights(content["policy"]["weights"])
        return policy

    def load_weights(self, weights: dict[str, np.ndarray]) -> None:
        try:
            self.load_state_dict({name: torch.from_numpy(array.copy()) for name, array in weights.items()})
        except RuntimeError as error:
            raise SettingError(f"The saved weights don't fit this policy. {error}") from None
