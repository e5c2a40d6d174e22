"""Identity envs in which some wrong choices are masked."""

from typing import Any

import numpy as np
from gymnasium import spaces

from paceline.common.envs.identity_env import IdentityEnv
from paceline.errors import SettingError
from paceline.spaces import choice_counts


class _Masked(IdentityEnv):
    def __init__(self, space: Any, ep_length: int, n_invalid_actions: int) -> None:
        counts = choice_counts(space)
        if n_invalid_actions > (wrong := sum(counts) - len(counts)):
            raise SettingError(f"Only {wrong} choices are wrong, so {n_invalid_actions} can't be masked.")
        self.n_invalid_actions, self.possible_actions = n_invalid_actions, np.arange(sum(counts))
        self._firsts = np.cumsum([0, *counts[:-1]])
        super().__init__(None, space, ep_length)

    def _choose_next_state(self) -> None:
        super()._choose_next_state()
        wrong = np.delete(self.possible_actions, self._firsts + self.state)
        self.invalid_actions = self.np_random.choice(wrong, self.n_invalid_actions, replace=False).tolist()

    def action_masks(self) -> list[bool]:
        mask = np.ones(len(self.possible_actions), bool)
        mask[self.invalid_actions] = False
        return mask.tolist()


class InvalidActionEnvDiscrete(_Masked):
    def __init__(self, dim: int | None = None, ep_length: int = 100, n_invalid_actions: int = 0) -> None:
        super().__init__(spaces.Discrete(dim or 1), ep_length, n_invalid_actions)


class InvalidActionEnvMultiDiscrete(_Masked):
    def __init__(self, dims: list[int] | None = None, ep_length: int = 100, n_invalid_actions: int = 0) -> None:
        super().__init__(spaces.MultiDiscrete(dims or [1, 1]), ep_length, n_invalid_actions)


class InvalidActionEnvMultiBinary(_Masked):
    def __init__(self, dims: int | None = None, ep_length: int = 100, n_invalid_actions: int = 0) -> None:
        super().__init__(spaces.MultiBinary(dims or 1), ep_length, n_invalid_actions)
