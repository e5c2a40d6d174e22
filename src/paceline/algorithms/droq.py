"""DroQ: Hiraoka et al. (2022), https://arxiv.org/abs/2110.02034.

It is SAC with twenty critic updates a step, which dropout and layer normalisation make safe. The
actor climbs the smaller of the two critics, as in SAC, where the paper takes their mean.
"""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from paceline.algorithms.sac import SAC, SACSettings
from paceline.training import kinds


@dataclass(frozen=True, kw_only=True, repr=False)
class DroQSettings(SACSettings):
    gradient_steps: Annotated[int, kinds.Whole(-1), kinds.REPEATS] = 20
    policy_delay: kinds.Count = 20


class DroQ(SAC):
    """SAC with 20 updates a step, and dropout and layer normalisation in the critics."""

    Settings = DroQSettings
    default_policy_kwargs: ClassVar[dict[str, Any]] = {"dropout_rate": 0.01, "layer_norm": True}
