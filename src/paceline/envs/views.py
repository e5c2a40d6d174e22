"""A batch of envs with other observations."""

from collections.abc import Callable, Sequence
from typing import Any

from gymnasium import Space

from paceline.envs.protocol import Envs
from paceline.spaces import Tree

_ABOUT_OBSERVATIONS = ("observation", "next_observation", "observation_space", "observation_layout", "frame_stack")


class View(Envs):
    def __init__(self, inner: Envs, observation_space: Space) -> None:
        super().__init__(inner.num_envs, observation_space, inner.action_space, inner.name)
        # The rewards, end flags and all else are the inner batch's own arrays.
        vars(self).update({name: getattr(inner, name) for name in vars(self) if name not in _ABOUT_OBSERVATIONS})
        self.inner, self.restarts_on_resume = inner, inner.restarts_on_resume

    def _take_observations(self) -> None:
        """Unless they are the inner batch's arrays too."""

    def _reset(self, seed: int | None) -> None:
        self.inner.reset(seed)
        self._take_observations()

    def step(self, action: Tree) -> list[int]:
        ended = self.inner.step(action)
        self._take_observations()
        return ended

    def restore(self, states: list[Any]) -> list[bool]:
        repeated = self.inner.restore(states)
        self._take_observations()
        return repeated

    def snapshot(self) -> list[Any] | None:
        return self.inner.snapshot()

    def identities(self) -> set[int]:
        return self.inner.identities()

    def innermost(self) -> Envs:
        return self.inner.innermost()

    def seed_next_reset(self, seed: int) -> None:
        self.inner.seed_next_reset(seed)

    def info(self, index: int) -> dict[str, Any]:
        return self.inner.info(index)

    def method(self, name: str) -> Callable[..., Any] | None:
        return self.inner.method(name)

    def action_masks(self) -> Sequence[Any]:
        return self.inner.action_masks()

    def keep_final_masks(self) -> None:
        self.inner.keep_final_masks()

    def final_action_mask(self, index: int) -> Any:
        return self.inner.final_action_mask(index)

    def close(self) -> None:
        self.inner.close()
