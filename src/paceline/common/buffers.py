"""SB3's buffers, over our replay and rollout."""

from typing import Any

import numpy as np
from gymnasium import Space

from paceline.common.adapters.rollout_buffer import RolloutBuffer, RolloutBufferSamples
from paceline.common.adapters.store_names import ReplayBufferSamples, as_sb3_samples
from paceline.common.unsupported import stand_in
from paceline.common.utils import get_device
from paceline.envs import Envs
from paceline.errors import SettingError
from paceline.experience import Replay, Transition

__all__ = [
    "BaseBuffer",
    "DictReplayBuffer",
    "DictRolloutBuffer",
    "NStepReplayBuffer",
    "ReplayBuffer",
    "ReplayBufferSamples",
    "RolloutBuffer",
    "RolloutBufferSamples",
]

BaseBuffer = stand_in("BaseBuffer")


class _AnyReplay(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        """An agent's own replay has the same interface."""
        return isinstance(instance, Replay) if cls is ReplayBuffer else super().__instancecheck__(instance)


class ReplayBuffer(Replay, metaclass=_AnyReplay):
    """A `Replay` with SB3's arguments, for any kind of observation. Each is stored once, whatever is asked.

    Without `handle_timeout_termination`, every `done` that is added counts as a termination.
    """

    stands_for = Replay

    def __init__(
        self,
        buffer_size: int,
        observation_space: Space,
        action_space: Space,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        **options: Any,
    ) -> None:
        self.device = get_device(device)
        self.optimize_memory_usage, self.handle_timeout_termination = optimize_memory_usage, handle_timeout_termination
        options.setdefault("seed", np.random.randint(2**31))  # so that seeding NumPy fixes the draws, as in SB3
        super().__init__(buffer_size, observation_space, action_space, n_envs, **options)

    def _from_sb3(self, *step: Any, **named: Any) -> Transition:
        transition = super()._from_sb3(*step, **named)
        if not self.handle_timeout_termination:
            transition.terminated |= transition.truncated
            transition.truncated[:] = False
        return transition

    def sample(self, batch_size: int, env: Any = None) -> Any:
        return as_sb3_samples(super().sample(batch_size, env))

    def reset(self) -> None:
        self._take_over(Replay(1, self.observation_space, self.action_space))

    def _connect(self, envs: Envs) -> None:
        for name in ("add", "sample", "_get_samples"):
            if getattr(type(self), name, None) is not getattr(ReplayBuffer, name, None):
                raise SettingError(
                    f"{type(self).__name__} overrides {name}, which an agent doesn't call in SB3's way. Use "
                    "prioritized_replay or n_steps, set model.sampler.processor, or subclass paceline.Replay."
                )


class NStepReplayBuffer(ReplayBuffer):
    def __init__(self, *args: Any, n_steps: int = 3, **kwargs: Any) -> None:
        super().__init__(*args, n_steps=n_steps, **kwargs)

    def _connect(self, envs: Envs) -> None:
        raise SettingError("For n-step returns, leave out replay_buffer_class and pass n_steps to the agent.")


DictReplayBuffer, DictRolloutBuffer = ReplayBuffer, RolloutBuffer
