"""Moves for the seats that aren't the learner's, made for many games at once."""

import copy
import os
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from paceline import engine
from paceline.envs.game import STATE, Sight, with_state
from paceline.envs.masks import MaskLayout
from paceline.errors import SettingError, SpaceError
from paceline.policies import Policy, RandomPolicy
from paceline.policies.policy import seed_predict
from paceline.policies.states import carry_of, state_of
from paceline.spaces import Layout, Tree, in_image_layout, map_tree, require_same
from paceline.training.evaluation import actor_of

RANDOM = "random"

Memory = dict[str, np.ndarray]


class Manner(NamedTuple):
    deterministic: bool = False
    use_masking: bool | None = None
    """By default a policy gets masks if it learned under them, and anything else if the game has them."""
    eager: bool = False


class Player:
    """`policy` is "random", a file, or anything that a `Sampler` takes. It acts with its weights of the moment."""

    def __init__(self, policy: Any, own: tuple[Space, Space], generator: engine.Generator, manner: Manner) -> None:
        self.source, self.manner = policy, manner
        self._observations, self._actions = Layout(own[0], "observation"), Layout(own[1], "action")
        self._state: Layout | None = None
        self._masks: MaskLayout | None = None
        self.policy = policy = _opened(policy, *own)
        self._use_masking = manner.use_masking
        if isinstance(policy, Policy):
            self._fit_to(policy, *own)
            self.policy = copy.copy(policy)  # it shares the weights, and leaves the original's random numbers alone
            seed_predict(self.policy, generator, manner.eager)
            if manner.use_masking is None and not isinstance(policy, RandomPolicy):
                self._use_masking = policy.use_masking

    def _fit_to(self, policy: Policy, observation_space: Space, action_space: Space) -> None:
        wanted = policy.observation_space
        if isinstance(wanted, spaces.Dict) and STATE in wanted.spaces and wanted != observation_space:
            self._state = Layout(wanted[STATE], STATE)
            observation_space = spaces.Dict([*with_state(observation_space, wanted[STATE]).items()])
        require_same("seat's observation", in_image_layout(observation_space, wanted), wanted)
        require_same("seat's action", action_space, policy.action_space)

    def move(self, sights: list[Sight], memories: list[Memory]) -> list[Tree]:
        """An action for each. It updates the `memories`, which are empty at the start of a game."""
        is_ours, count = isinstance(self.policy, Policy), len(sights)
        if is_ours:  # each size needs a recording of its own, so there are few
            sights = sights + sights[:1] * (4 ** (((count - 1).bit_length() + 1) // 2) - count)
        columns = zip(*(self._observations.flatten(each.observation) for each in sights), strict=True)
        observation = self._observations.nest(map(np.array, columns))
        if self._state:
            observation = with_state(observation, self._state.lowest(len(sights)))
        masks = {}
        if self._use_masking or (self._use_masking is None and sights[0].mask is not None):
            self._masks = self._masks or MaskLayout(self._actions.space)
            masks["action_masks"] = np.concatenate([self._masks.flatten(each.mask) for each in sights])
        action = self._decide(observation, masks, memories, len(sights)) if is_ours else self._ask(observation, masks)
        parts = [*map(np.asarray, self._actions.flatten(action))]
        for (name, leaf), part in zip(self._actions.leaves.items(), parts, strict=True):
            if part.shape != (len(sights), *leaf.shape):
                raise SpaceError(f"A player gave {name} of shape {part.shape}, not a row for each of {count} games.")
        return [self._actions.nest(part[row] for part in parts) for row in range(count)]

    def _decide(self, observation: Tree, masks: dict[str, Any], memories: list[Memory], size: int) -> Tree:
        carry = carry_of(None, shapes := self.policy.carry_shapes(), size, None)
        for row, memory in enumerate(memories if shapes else ()):
            for name in memory.keys() & carry.keys():
                carry[name][row] = memory[name]
        action, state = self.policy.predict(observation, state_of(carry), None, self.manner.deterministic, **masks)
        after = carry_of(state, shapes, size, None)
        for row, memory in enumerate(memories if shapes else ()):
            memory.update(map_tree(lambda part: part[row], after))  # noqa: B023
        return action

    def _ask(self, observation: Tree, masks: dict[str, Any]) -> Tree:
        if not hasattr(self.policy, "predict"):
            return self.policy(observation, **masks)
        action, state = self.policy.predict(observation, deterministic=self.manner.deterministic, **masks)
        if state is not None:
            raise SettingError("A player with memory must be one of Paceline's. Open its file with Policy.load.")
        return action


def _opened(player: Any, observation_space: Space, action_space: Space) -> Any:
    if isinstance(player, str) and player.lower() == RANDOM:
        return RandomPolicy(observation_space, action_space)
    policy = Policy.load(player) if isinstance(player, str | os.PathLike) else actor_of(player)[0]
    if not (hasattr(policy, "predict") or callable(policy)):
        raise SettingError(f'{player!r:.100} is no player. Pass "random", an agent, a policy, its file, or a function.')
    return policy
