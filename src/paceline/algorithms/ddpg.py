"""Deep Deterministic Policy Gradient: Lillicrap et al. (2016), https://arxiv.org/abs/1509.02971.

It is TD3 with one critic, no delay and no target smoothing.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

from paceline.algorithms.td3 import TD3, TD3Settings
from paceline.training import kinds


@dataclass(frozen=True, kw_only=True, repr=False)
class DDPGSettings(TD3Settings):
    policy_delay: kinds.Count = 1
    target_policy_noise: kinds.Weight = 0.0


class DDPG(TD3):
    """Deep Deterministic Policy Gradient: TD3 with one critic, no delay and no target noise."""

    Settings = DDPGSettings
    default_policy_kwargs: ClassVar[dict[str, Any]] = {"n_critics": 1}
