"""Envs whose images are laid out as a policy expects. SB3 saves an agent with its images channels first."""

from collections.abc import Callable, Sequence
from typing import Any

from gymnasium import Space

from paceline.envs.protocol import Envs
from paceline.spaces import Tree, in_image_layout, turned

_ABOUT_OBSERVATIONS = ("observation", "next_observation", "observation_space", "observation_layout", "frame_stack")


def in_layout(envs: Envs, model: Space) -> Envs:
    """`envs` themselves, unless their images have the channels at the other end from `model`'s."""
    space = in_image_layout(envs.observation_space, model)
    return envs if space == envs.observation_space else _Turned(envs, space)


def as_given(envs: Envs) -> Envs:
    """The batch that `in_layout` was given."""
    return envs.inner if isinstance(envs, _Turned) else envs


class _Turned(Envs):
    def __init__(self, inner: Envs, observation_space: Space) -> None:
        super().__init__(inner.num_envs, observation_space, inner.action_space, inner.name)
        # The rewards, end flags and all else are the inner batch's own arrays.
        vars(self).update({name: getattr(inner, name) for name in vars(self) if name not in _ABOUT_OBSERVATIONS})
        self.restarts_on_resume = inner.restarts_on_resume
        self.inner, layout = inner, self.observation_layout
        targets = [*layout.flatten(self.observation), *layout.flatten(self.next_observation)]
        sources = [*layout.flatten(inner.observation), *layout.flatten(inner.next_observation)]
        self._copies = list(zip(targets, map(turned, sources, 2 * [*layout.leaves.values()]), strict=True))

    def _take_observations(self) -> None:
        for target, source in self._copies:
            target[:] = source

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
