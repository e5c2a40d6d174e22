"""sb3-contrib's names for PPO with memory and with action masks, both of which PPO has as options."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from paceline.algorithms.ppo import PPO, PPOSettings
from paceline.training import kinds


@dataclass(frozen=True, kw_only=True, repr=False)
class RecurrentPPOSettings(PPOSettings):
    n_steps: kinds.Count = 128
    batch_size: kinds.Count = 128


class RecurrentPPO(PPO):
    """PPO with memory, under sb3-contrib's name and defaults."""

    Settings = RecurrentPPOSettings
    default_policy_kwargs: ClassVar[dict[str, Any]] = {"memory": "lstm"}


@dataclass(frozen=True, kw_only=True, repr=False)
class MaskablePPOSettings(PPOSettings):
    use_masking: kinds.OptionalFixedFlag = True


class MaskablePPO(PPO):
    """PPO with `use_masking` on."""

    Settings = MaskablePPOSettings

    def learn(self, *args: Any, use_masking: bool = True, **kwargs: Any) -> Self:
        """With `use_masking=False`, all actions count as legal for this call."""
        if masks := self._parts.feed.sampler.masks:
            masks.is_on = use_masking
        return super().learn(*args, **kwargs)
