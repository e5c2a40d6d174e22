"""sb3-contrib's distributions, which take action masks after they have been filled."""

from typing import Any, Self

import torch
from gymnasium import Space, spaces
from torch import Tensor
from torch.distributions import Categorical

from paceline.common.distributions import CategoricalDistribution, Distribution, MultiCategoricalDistribution
from paceline.common.overrides import OF_DISTRIBUTIONS, patchable
from paceline.common.preprocessing import get_action_dim
from paceline.errors import SpaceError
from paceline.policies import distributions as ours


class MaskableCategorical(Categorical):
    def __init__(self, probs: Any = None, logits: Any = None, validate_args: Any = None, masks: Any = None) -> None:
        super().__init__(probs, logits, bool(validate_args))
        self._original_logits = self.logits
        self.apply_masking(masks)

    def apply_masking(self, masks: Any) -> None:
        """In place of any earlier masks. None allows every action again."""
        logits = self._original_logits
        if masks is not None:
            masks = torch.as_tensor(masks, device=logits.device).bool().reshape(logits.shape)
            logits = ours.Categorical(logits.reshape(-1, logits.shape[-1]), masks.flatten(0, -2)).logits
        self.masks = masks
        self.logits = self._param = logits.reshape(self._original_logits.shape)
        self.probs = self.logits.exp()


class MaskableDistribution(Distribution):
    def apply_masking(self, masks: Any) -> None:
        raise NotImplementedError


@patchable(OF_DISTRIBUTIONS)
class MaskableCategoricalDistribution(CategoricalDistribution, MaskableDistribution):
    def proba_distribution(self, action_logits: Tensor) -> Self:
        self.distribution = MaskableCategorical(logits=action_logits.reshape(-1, self.action_dim))
        return self

    def apply_masking(self, masks: Any) -> None:
        self.distribution.apply_masking(masks)


@patchable(OF_DISTRIBUTIONS)
class MaskableMultiCategoricalDistribution(MultiCategoricalDistribution, MaskableDistribution):
    distributions: Any = property(lambda self: self.distribution, lambda self, x: setattr(self, "distribution", x))

    def proba_distribution(self, action_logits: Tensor) -> Self:
        self.distribution = [MaskableCategorical(logits=part) for part in self._by_component(action_logits)]
        return self

    def apply_masking(self, masks: Any) -> None:
        parts = [None] * len(self.action_dims) if masks is None else self._by_component(torch.as_tensor(masks))
        for each, part in zip(self.distribution, parts, strict=True):
            each.apply_masking(part)

    def _by_component(self, rows: Tensor) -> Any:
        return rows.reshape(-1, sum(self.action_dims)).split(self.action_dims, dim=1)


@patchable(OF_DISTRIBUTIONS)
class MaskableBernoulliDistribution(MaskableMultiCategoricalDistribution):
    """It takes two logits for each bit, or one, as Paceline's policies have."""

    def __init__(self, action_dim: int) -> None:
        super().__init__([2] * action_dim)

    def proba_distribution(self, action_logits: Tensor) -> Self:
        if action_logits.shape[1] == len(self.action_dims):
            action_logits = torch.stack([torch.zeros_like(action_logits), action_logits], dim=2).flatten(1)
        return super().proba_distribution(action_logits)


def make_masked_proba_distribution(action_space: Space) -> MaskableDistribution:
    match action_space:
        case spaces.Discrete():
            return MaskableCategoricalDistribution(int(action_space.n))
        case spaces.MultiDiscrete():
            return MaskableMultiCategoricalDistribution(action_space.nvec.ravel().tolist())
        case spaces.MultiBinary():
            return MaskableBernoulliDistribution(get_action_dim(action_space))
    raise SpaceError(f"Masks need a Discrete, MultiDiscrete or MultiBinary, not {action_space}.")
