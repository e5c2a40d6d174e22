"""The base of the trainable policies: normalisation, preprocessing and feature extractors."""

from collections.abc import Callable
from typing import Any, ClassVar

from gymnasium import Space
from torch import Tensor, nn

from paceline.errors import SettingError
from paceline.policies import recipes
from paceline.policies.encoders import Activation, FlattenExtractor, Preprocessor, encoded_space
from paceline.policies.normalizer import Normalizer
from paceline.policies.policy import Policy
from paceline.spaces import Tree


class NetworkPolicy(Policy):
    default_activation: ClassVar[Activation] = nn.ReLU

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        activation_fn: Activation | None = None,
        features_extractor_class: type[nn.Module] = FlattenExtractor,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        normalize: bool | dict[str, Any] = False,
    ) -> None:
        super().__init__(observation_space, action_space)
        extractor = features_extractor_class
        if not (isinstance(extractor, type) and issubclass(extractor, tuple(recipes.extractor_bases()))):
            raise SettingError(
                f"features_extractor_class must be a subclass of BaseFeaturesExtractor, not {extractor!r}."
            )
        if isinstance(activation_fn, nn.Module) or not callable(activation_fn or nn.ReLU):
            raise SettingError(f"activation_fn must be a class such as torch.nn.ReLU, not {activation_fn!r}.")
        recipes.check_keywords(extractor, features_extractor_kwargs or {})
        self.activation_fn = activation_fn or type(self).default_activation
        self._extractor = extractor, features_extractor_kwargs or {}
        options = normalize if isinstance(normalize, dict) else {"norm_obs": normalize, "norm_reward": normalize}
        self.normalizer = Normalizer(observation_space, **options)
        self._preprocess = Preprocessor(observation_space, normalize_images)

    def prepare(self, observation: Tree) -> Tree:
        """What a feature extractor gets."""
        return self._preprocess(self.normalizer.normalize_observation(observation))

    def make_features_extractor(self) -> Any:
        extractor, kwargs = self._extractor
        return extractor(encoded_space(self.observation_space), **kwargs)


class Network(nn.Module):
    """An actor or critic with a feature extractor of its own. It takes observations as the env gives them."""

    def __init__(self, policy: NetworkPolicy, features_extractor: nn.Module | None = None) -> None:
        super().__init__()
        self._prepare: Callable[[Tree], Tree] = policy.prepare
        self.features_extractor: Any = features_extractor or policy.make_features_extractor()
        self._is_target = False

    def extract_features(self, observation: Tree) -> Tensor:
        return self.features_extractor(self._prepare(observation))

    def as_target_of(self, online: nn.Module) -> Any:
        self.load_state_dict(online.state_dict())
        self._is_target = True
        return self.requires_grad_(False)

    def train(self, mode: bool = True) -> Any:
        """A target's extractor stays in eval mode: its running statistics are copied, not learned."""
        super().train(mode)
        self.features_extractor.train(mode and not self._is_target)
        return self
