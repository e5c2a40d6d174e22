"""Envs whose images are laid out as a policy expects. SB3 saves an agent with its images channels first."""

from gymnasium import Space

from paceline.envs.protocol import Envs
from paceline.envs.views import View
from paceline.spaces import in_image_layout, turned


def in_layout(envs: Envs, model: Space) -> Envs:
    """`envs` themselves, unless they can show more of `model`, or their images have the channels at the other end."""
    envs = envs.fitted_to(model)
    space = in_image_layout(envs.observation_space, model)
    return envs if space == envs.observation_space else _Turned(envs, space)


def as_given(envs: Envs) -> Envs:
    """The batch that `in_layout` was given."""
    return as_given(envs.inner) if isinstance(envs, View) else envs


class _Turned(View):
    def __init__(self, inner: Envs, observation_space: Space) -> None:
        super().__init__(inner, observation_space)
        layout = self.observation_layout
        targets = [*layout.flatten(self.observation), *layout.flatten(self.next_observation)]
        sources = [*layout.flatten(inner.observation), *layout.flatten(inner.next_observation)]
        self._copies = list(zip(targets, map(turned, sources, 2 * [*layout.leaves.values()]), strict=True))

    def _take_observations(self) -> None:
        for target, source in self._copies:
            target[:] = source
