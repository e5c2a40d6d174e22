"""Shapes of network that only agents from Stable-Baselines have."""

from collections.abc import Sequence
from typing import Any

from gymnasium import Space
from torch import Tensor, nn

from paceline.policies.actions import BoxActions, actions_for
from paceline.policies.families.actor_critic import ActorCriticPolicy
from paceline.policies.families.deterministic import TD3Policy
from paceline.policies.families.q_values import DQNPolicy
from paceline.policies.families.soft import SACPolicy
from paceline.policies.networks.base import NetworkPolicy
from paceline.policies.networks.encoders import Activation, BaseFeaturesExtractor, hidden_layers
from paceline.policies.policy import Carry, Decision
from paceline.spaces import Tree

_TENSORFLOW_EPSILON = 1e-12


class _WithSharedLayers(BaseFeaturesExtractor):
    def __init__(self, space: Space, inner: Any, widths: Sequence[int], activation_fn: Activation) -> None:
        layers, width = hidden_layers(inner.features_dim, widths, activation_fn)
        super().__init__(space, width)
        self.inner, self.shared_net = inner, nn.Sequential(*layers)

    def forward(self, observations: Tree) -> Tensor:
        return self.shared_net(self.inner(observations))


class SharedLayersPolicy(ActorCriticPolicy):
    """Actor and critic share layers of the widths in `shared_arch`: what `net_arch` meant before SB3 1.8."""

    def __init__(self, observation_space: Space, action_space: Space, *, shared_arch: list[int], **common: Any) -> None:
        self.shared_arch = shared_arch
        super().__init__(observation_space, action_space, **common)

    def make_features_extractor(self, for_critic: bool = False) -> Any:
        inner = super().make_features_extractor(for_critic)
        return _WithSharedLayers(self.observation_space, inner, self.shared_arch, self.activation_fn)


class _LayerNormed(NetworkPolicy):
    """Stable-Baselines 2's `LnMlpPolicy`: every hidden layer outside an extractor is normalised before activation."""

    def _finish(self) -> None:
        for name, network in list(self.named_modules()):
            if isinstance(network, nn.Sequential) and "features_extractor" not in name:
                for i in reversed(range(0, len(network) - (1 if name.endswith("latent_pi") else 2), 2)):
                    layer: Any = network[i]
                    norm = nn.LayerNorm(layer.out_features, _TENSORFLOW_EPSILON)
                    network.insert(i + 1, norm.requires_grad_(layer.weight.requires_grad))
        super()._finish()


class LayerNormDQNPolicy(_LayerNormed, DQNPolicy):
    pass


class LayerNormSACPolicy(_LayerNormed, SACPolicy):
    pass


class LayerNormTD3Policy(_LayerNormed, TD3Policy):
    pass


class ARSPolicy(NetworkPolicy):
    """A perceptron whose output is the action, or a score for each discrete one. It never explores."""

    takes_masks = False

    def __init__(
        self, observation_space: Space, action_space: Space, *, net_arch: list[int], squash_output: bool, **common: Any
    ) -> None:
        super().__init__(observation_space, action_space, **common)
        self.features_extractor, self.actions = self.make_features_extractor(), actions_for(action_space)
        layers, width = hidden_layers(self.features_extractor.features_dim, net_arch, self.activation_fn)
        self.action_net, self._squashes = nn.Sequential(*layers, nn.Linear(width, self.actions.size)), squash_output

    def act(self, observation: Tree, carry: Carry, deterministic: bool) -> Decision:
        output = self.action_net(self.features_extractor(self._prepare(observation)))
        if not isinstance(self.actions, BoxActions):
            return Decision(self.actions.to_env(output.argmax(dim=1)))
        unit = output.tanh() if self._squashes else self.actions.from_env(output)
        return Decision(self.actions.to_env(unit))
