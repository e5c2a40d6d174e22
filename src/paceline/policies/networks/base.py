"""The base of the trainable policies: normalisation, preprocessing, feature extractors and memory."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from paceline import extensions
from paceline.errors import SettingError, suggest
from paceline.experience.situation import Situation
from paceline.policies import recipes
from paceline.policies.networks.encoders import Activation, FlattenExtractor
from paceline.policies.networks.memory import Memory, MemoryPlan
from paceline.policies.networks.normalizer import Normalizer
from paceline.policies.networks.preprocessing import Preprocessor, encoded_space
from paceline.policies.policy import Policy
from paceline.spaces import Tree, map_tree


@extensions.extensible
class NetworkPolicy(Policy):
    """
    Args:
        critic_only_keys: Keys of a Dict observation that the actor never sees, and `predict` doesn't need.
        memory: "lstm", "gru" or "two_speed", between the feature extractor and the layers of `net_arch`.
        use_masking: It was trained under action masks, so samplers and evaluations apply them.
    """

    _default_activation: ClassVar[Any] = nn.ReLU
    takes_masks = True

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
        critic_only_keys: Sequence[str] = (),
        memory: str | None = None,
        lstm_hidden_size: int | None = None,
        n_lstm_layers: int | None = None,
        lstm_kwargs: dict[str, Any] | None = None,
        use_masking: bool = False,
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
        self.activation_fn = activation_fn or self._default_activation
        self._extractor = extractor, features_extractor_kwargs or {}
        options = normalize if isinstance(normalize, dict) else {"norm_obs": normalize, "norm_reward": normalize}
        self.normalizer = Normalizer(observation_space, **options)
        self._preprocess = Preprocessor(observation_space, normalize_images)
        self.critic_only_keys = _checked_keys(critic_only_keys, observation_space)
        memory_options = lstm_hidden_size, n_lstm_layers, lstm_kwargs
        if memory is None and any(option is not None for option in memory_options):
            raise SettingError('The lstm options need a policy with memory, such as "MlpLstmPolicy".')
        self._memory_plan = None if memory is None else MemoryPlan(memory, *memory_options)
        self.use_masking = use_masking

    def _prepare(self, observation: Tree, for_critic: bool = False) -> Tree:
        """What a feature extractor gets."""
        prepared = self._preprocess(self.normalizer.normalize_observation(observation))
        return prepared if for_critic else self._for_actor(prepared)

    def _for_actor(self, parts: Any) -> Any:
        hidden = self.critic_only_keys
        return {key: part for key, part in parts.items() if key not in hidden} if hidden else parts

    def make_features_extractor(self, for_critic: bool = False) -> Any:
        (cls, kwargs), space = self._extractor, encoded_space(self.observation_space)
        if self.critic_only_keys and not for_critic:
            space = spaces.Dict(list(self._for_actor(space).items()))
            if isinstance(embedded := kwargs.get("embed"), list | tuple):
                kwargs = kwargs | {"embed": [key for key in embedded if key.split(".")[0] in space.spaces]}
        extractor = cls(space, **kwargs)
        self.normalizer.exempt(getattr(extractor, "raw_parts", ()))
        return extractor

    def _pipeline(self) -> tuple[Callable[[Tree, bool], Tree], MemoryPlan | None]:
        """What a `Network` puts before its feature extractor, and after it."""
        return self._prepare, self._memory_plan

    def _feeds(self, network: nn.Module, is_critic: bool) -> bool:
        """Whether an actor, critic or Q-network gets its observations as it needs them."""
        is_bare = not any(isinstance(module, Network) for module in network.modules())
        return not is_bare or (is_critic and not len(self.normalizer.observations))

    def _acting_memory(self) -> Memory | None:
        return None

    def carry_shapes(self) -> dict[str, tuple[int, ...]]:
        parts = self._acting_memory(), getattr(self, "sde", None)
        return {name: shape for part in parts if part is not None for name, shape in part.carry_shapes().items()}

    # What scripts for SB3 call.

    def set_training_mode(self, mode: bool) -> None:
        self.train(mode)

    def parameters_to_vector(self) -> np.ndarray:
        return nn.utils.parameters_to_vector(self.parameters()).numpy(force=True)

    @torch.no_grad()
    def load_from_vector(self, vector: np.ndarray) -> None:
        sizes = [weights.numel() for weights in self.parameters()]
        if np.shape(vector) != (sum(sizes),):
            raise SettingError(f"This policy needs a vector of {sum(sizes)} weights, not of shape {np.shape(vector)}.")
        for weights, values in zip(self.parameters(), torch.tensor(np.asarray(vector)).split(sizes), strict=True):
            weights.copy_(values.view_as(weights))

    def obs_to_tensor(self, observation: Tree) -> tuple[Tree, bool]:
        """A batch of tensors, and whether `observation` was a batch."""
        batch, was_batch = self._as_batch(observation)
        return map_tree(lambda part: torch.tensor(part, device=self.device), batch), was_batch


def _checked_keys(keys: Sequence[str], space: Space) -> tuple[str, ...]:
    keys, known = (
        (keys,) if isinstance(keys, str) else tuple(keys),
        space.spaces if isinstance(space, spaces.Dict) else {},
    )
    for key in set(keys) - known.keys():
        hint = suggest(str(key), map(str, known))
        raise SettingError(f"critic_only_keys names {key!r}, which is no key of a Dict observation. {hint}")
    if keys and set(keys) == known.keys():
        raise SettingError("critic_only_keys must leave the actor something to see.")
    return keys


def extractor_for(policy: NetworkPolicy, is_critic: bool) -> Any:
    """An override of `make_features_extractor` needs to take an argument only if the critic sees more."""
    sees_more = is_critic and policy.critic_only_keys
    return policy.make_features_extractor(True) if sees_more else policy.make_features_extractor()


def policy_of(network: nn.Module) -> Any:
    """The policy that prepares a network's observations, if one does."""
    return getattr(vars(network).get("_prepare"), "__self__", None)


def has_memory(policy: nn.Module) -> bool:
    return any(isinstance(module, Memory) for module in policy.modules())


@extensions.extensible
class Network(nn.Module):
    """The base of an off-policy actor or critic, which has a feature extractor and a memory of its own.

    A subclass's `forward` passes the observation that it is given to `extract_features`. If it gets
    another network's `features_extractor`, it reads that and leaves the training of it to the other.
    """

    def __init__(
        self, policy: NetworkPolicy, features_extractor: nn.Module | None = None, is_critic: bool = False
    ) -> None:
        super().__init__()
        self._prepare, plan = policy._pipeline()  # noqa: SLF001
        self._is_critic, self._shares_extractor, self._is_target = is_critic, features_extractor is not None, False
        extractor: Any = features_extractor or extractor_for(policy, is_critic)
        self.features_extractor, features = extractor, extractor.features_dim
        self.memory = plan.make(features) if plan else None
        self.features_dim = plan.size if plan else features

    def extract_features(self, observation: Tree | Situation, features_extractor: nn.Module | None = None) -> Tensor:
        situation = Situation.of(observation)
        if features_extractor is not None and features_extractor is not self.features_extractor:
            return features_extractor(self._prepare(situation.observation, self._is_critic))
        if self.memory is None:
            return self._encode(situation.observation)
        return self.memory.recall(self._encode, situation)

    def _encode(self, observation: Tree) -> Tensor:
        features = self.features_extractor(self._prepare(observation, self._is_critic))
        return features.detach() if self._shares_extractor else features  # only its owner trains it

    def train(self, mode: bool = True) -> Any:
        """A target's extractor stays in eval mode: its running statistics are copied, not learned."""
        super().train(mode)
        self.features_extractor.train(mode and not self._is_target)
        return self


_Module = TypeVar("_Module", bound=nn.Module)


def as_target(target: _Module, online: nn.Module, policy: nn.Module) -> _Module:
    """Makes `target` a frozen twin of `online`. It gets its own copy of what they share, such as a given backbone."""
    if not {*online.parameters(), *online.buffers()}.isdisjoint([*target.parameters(), *target.buffers()]):
        target = copy.deepcopy(target, {id(policy): policy})
    target.load_state_dict(online.state_dict())
    vars(target)["_is_target"] = True
    return target.requires_grad_(False)


def check_networks(policy: NetworkPolicy) -> None:
    """Refuses an actor, critic or Q-network of a user's that couldn't act, or that its target couldn't follow."""
    for name in ("actor", "critic", "q_net"):
        online, target = getattr(policy, name, None), getattr(policy, f"{name}_target", None)
        if not isinstance(online, nn.Module) or not isinstance(target, nn.Module):
            continue
        if [x.shape for x in online.parameters()] != [x.shape for x in target.parameters()]:
            raise SettingError(
                f"{name} and {name}_target differ in form. Replace both, or override make_{name} in a policy's class."
            )
        if hasattr(policy, f"make_{name}") and not policy._feeds(online, name == "critic"):  # noqa: SLF001
            raise SettingError(f"{name} must be a paceline.policies.Network, which prepares the observations for it.")
