"""The policy of PPO, A2C and TRPO: a distribution over actions, and a state value."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from paceline import engine
from paceline.errors import SettingError
from paceline.experience import Batch
from paceline.experience.situation import Situation
from paceline.experience.store import Extras
from paceline.policies.actions import actions_for, is_bounded
from paceline.policies.arguments import number_in, split_net_arch
from paceline.policies.distributions import Distribution, Gaussian
from paceline.policies.exploration.sde import StateDependentNoise
from paceline.policies.networks.base import NetworkPolicy, extractor_for
from paceline.policies.networks.encoders import Activation, ImpalaCNN, NatureCNN, hidden_layers
from paceline.policies.networks.memory import Memory
from paceline.policies.policy import Carry, Decision
from paceline.schedules import Schedule
from paceline.spaces import Tree

Noise = Mapping[str, Tensor]


class MlpExtractor(nn.Module):
    def __init__(self, feature_dim: int, net_arch: Any, activation_fn: Activation, critic_dim: int = 0) -> None:
        super().__init__()
        actor, critic = split_net_arch(net_arch, "pi", "vf")
        actor_layers, self.latent_dim_pi = hidden_layers(feature_dim, actor, activation_fn)
        critic_layers, self.latent_dim_vf = hidden_layers(critic_dim or feature_dim, critic, activation_fn)
        self.policy_net, self.value_net = nn.Sequential(*actor_layers), nn.Sequential(*critic_layers)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return self.forward_actor(features), self.forward_critic(features)

    def forward_actor(self, features: Tensor) -> Tensor:
        return self.policy_net(features)

    def forward_critic(self, features: Tensor) -> Tensor:
        return self.value_net(features)


class ActorCriticPolicy(NetworkPolicy):
    """Feature extractor, memory if any, `mlp_extractor`, then `action_net` and `value_net`.

    Args:
        lr_schedule: Gives a policy that is used without an agent an `optimizer`.
        centre_actions: Off-centre bounds are mapped onto [-1, 1]. Samples are clipped to the bounds either way.
        squash_output: With gSDE, tanh keeps samples within the bounds instead.
        shared_lstm, enable_critic_lstm: The critic reads the actor's memory, has its own, or has none.
    """

    _default_activation = nn.Tanh
    optimizer: torch.optim.Optimizer

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        lr_schedule: Callable[[float], float] | None = None,
        net_arch: Any = None,
        activation_fn: Activation | None = None,
        *,
        ortho_init: bool = True,
        log_std_init: float = 0.0,
        share_features_extractor: bool = True,
        use_sde: bool = False,
        full_std: bool = True,
        use_expln: bool = False,
        squash_output: bool = False,
        centre_actions: bool = True,
        shared_lstm: bool = False,
        enable_critic_lstm: bool | None = None,
        **common: Any,
    ) -> None:
        super().__init__(observation_space, action_space, activation_fn=activation_fn, **common)
        if squash_output and not (use_sde and is_bounded(action_space)):
            raise SettingError("squash_output needs use_sde and a bounded Box of floats.")
        self.squash_output = squash_output
        self.actions = actions_for(
            action_space, stretch_symmetric=squash_output, stretch_off_centre=squash_output or centre_actions
        )
        self.share_features_extractor = share_features_extractor and not self.critic_only_keys
        self.features_extractor = self.make_features_extractor()
        self.vf_features_extractor = None if self.share_features_extractor else extractor_for(self, True)
        self.features_dim = self.features_extractor.features_dim
        self._critic_dim = (self.vf_features_extractor or self.features_extractor).features_dim
        self._build_memories(shared_lstm, enable_critic_lstm)
        has_own_layer = isinstance(self.features_extractor, NatureCNN | ImpalaCNN)
        self.net_arch = net_arch if net_arch is not None else [] if has_own_layer else [64, 64]
        if use_sde and not self.actions.continuous:
            raise SettingError("use_sde needs continuous (Box) actions.")
        self._options = ortho_init, number_in("log_std_init", log_std_init), use_sde, full_std, use_expln
        self._build_networks()
        if lr_schedule is not None:
            self._initial_rate = Schedule([(0.0, lr_schedule(1.0))])
            self.optimizer = engine.Adam(self.parameters(), lr=self._initial_rate(1.0), eps=1e-5)

    def _finish(self) -> None:
        """A function can't be saved, and all that this policy took from `lr_schedule` is its first value."""
        args, kwargs = self._arguments
        if (rate := getattr(self, "_initial_rate", None)) is not None:
            args = (*args[:2], rate, *args[3:]) if len(args) > 2 and inspect.isroutine(args[2]) else args
            self._arguments = args, kwargs | ({"lr_schedule": rate} if "lr_schedule" in kwargs else {})
        super()._finish()

    def _build_memories(self, shared: bool, separate: bool | None) -> None:
        plan = self._memory_plan
        if (shared or separate is not None) and plan is None:
            raise SettingError('shared_lstm and enable_critic_lstm need a policy with memory, such as "MlpLstmPolicy".')
        if shared and (separate or not self.share_features_extractor):
            raise SettingError("shared_lstm needs a shared feature extractor, and rules out enable_critic_lstm.")
        self.shared_lstm, separate = shared, not shared and separate is not False
        self.lstm_actor = plan.make(self.features_dim) if plan else None
        self.lstm_critic = plan.make(self._critic_dim, "critic_") if plan and separate else None
        self.critic = nn.Linear(self._critic_dim, plan.size) if plan and not (shared or separate) else None
        if plan:
            self.lstm_output_dim = plan.size

    def _build_networks(self) -> None:
        """All that follows the feature extractors and the memories."""
        ortho_init, log_std_init, use_sde, *sde_options = self._options
        self._build_mlp_extractor()
        latent, continuous = self.mlp_extractor.latent_dim_pi, self.actions.continuous
        self.sde = StateDependentNoise(latent, continuous, *sde_options) if use_sde else None
        if self.sde:
            self.log_std = self.sde.new_log_std(log_std_init)
        elif continuous:
            self.log_std = nn.Parameter(torch.full((continuous,), log_std_init))
        self._build_heads()
        if ortho_init:
            self._initialize_orthogonally()

    def _build_mlp_extractor(self) -> None:
        """Sets `mlp_extractor`, which has `forward_actor`, `forward_critic`, `latent_dim_pi` and `latent_dim_vf`."""
        actor, critic = [self._memory_plan.size] * 2 if self._memory_plan else (self.features_dim, self._critic_dim)
        self.mlp_extractor: Any = MlpExtractor(actor, self.net_arch, self.activation_fn, critic)

    def _build_heads(self) -> None:
        self.action_net: nn.Module = nn.Linear(self.mlp_extractor.latent_dim_pi, self.actions.size)
        self.value_net: nn.Module = nn.Linear(self.mlp_extractor.latent_dim_vf, 1)

    def _initialize_orthogonally(self) -> None:
        gains = dict.fromkeys(self.action_net.modules(), 0.01) | {self.value_net: 1.0}
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # the last bits of a QR factorisation depend on it
        try:
            for layer in self.modules():
                if isinstance(layer, nn.Linear | nn.Conv2d):
                    nn.init.orthogonal_(layer.weight, gains.get(layer, math.sqrt(2)))
                    if layer.bias is not None:
                        nn.init.zeros_(layer.bias)
        finally:
            torch.set_num_threads(threads)

    def critic_parameters(self) -> list[nn.Parameter]:
        """The parameters that the actor doesn't use."""
        hidden = getattr(self.mlp_extractor, "value_net", None)
        extractor = None if self.share_features_extractor else self.vf_features_extractor
        parts = [extractor, self.lstm_critic, self.critic, hidden, self.value_net]
        return [weights for part in parts if part is not None for weights in part.parameters()]

    def _acting_memory(self) -> Memory | None:
        return self.lstm_actor

    def _learning_carry_shapes(self) -> dict[str, tuple[int, ...]]:
        return self.lstm_critic.carry_shapes() if self.lstm_critic else {}

    def extras(self) -> Extras:
        memories = [memory.carry_shapes() for memory in (self.lstm_actor, self.lstm_critic) if memory]
        carry = {name: (shape, np.float32) for shapes in memories for name, shape in shapes.items()}
        return {"sample": self.actions.sample_kind, "log_prob": ((), np.float32), **carry}

    def act(self, observation: Tree | Situation, carry: Carry, deterministic: bool) -> Decision:
        situation = Situation.of(observation, carry)
        noise = self._draw_noise(self._observations.flatten(situation.observation)[0].shape[0], deterministic)
        actor_features, critic_features = self._features(situation, noise)
        latent, exploration = self.mlp_extractor.forward_actor(actor_features()), None
        if self._learning_carry_shapes().keys() & carry.keys():
            critic_features()  # only to move its memory on
        after = situation.carry or {}
        if self.sde and not deterministic:
            exploration, after = self.sde.explore(latent, self.log_std, after)
        distribution = self._distribution(latent, situation.action_mask, exploration)
        sample = distribution.mode() if deterministic else distribution.sample()
        extras = {"sample": sample, "log_prob": distribution.log_prob(sample), **carry, **noise}
        return Decision(self.actions.to_env(sample.tanh() if self.squash_output else sample), after, extras)

    def assess(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The values, the log-probabilities of the samples that were taken, and the entropies, each [batch]."""
        distribution, values = self._distribution_and_values(Situation.of(batch.observation), batch.extras)
        return values.squeeze(1), distribution.log_prob(batch.extras["sample"]), distribution.entropy()

    def distribution_in(self, batch: Batch) -> Distribution:
        return self._actor(Situation.of(batch.observation), batch.extras)

    def predict_values(
        self, observation: Tree | Situation, lstm_states: Any = None, episode_starts: Any = None
    ) -> Tensor:
        """[batch, 1]. With memory, `lstm_states` is the state of the one that the critic reads."""
        memory = self.lstm_critic or self.lstm_actor
        situation = Situation.of(observation)
        if lstm_states is not None:
            situation = self._with_state(observation, memory, lstm_states, episode_starts)
        return self.value_net(self.mlp_extractor.forward_critic(self._features(situation, {})[1]()))

    def _draw_noise(self, count: int, deterministic: bool) -> dict[str, Tensor]:
        """Random numbers that the extractor acts under. They become extras, so that a loss sees the same network."""
        return {}

    def _encode(self, extractor: nn.Module, prepared: Tree, noise: Noise) -> Tensor:
        return extractor(prepared)

    def _features(self, situation: Situation, noise: Noise) -> tuple[Callable[[], Tensor], Callable[[], Tensor]]:
        """Functions for the actor's and the critic's features, which compute what they share only once."""
        encoded: dict[tuple[bool, int], tuple[Tree, Tensor]] = {}

        def encode(is_critic: bool, observation: Tree) -> Tensor:
            is_own = is_critic and not self.share_features_extractor
            if (key := (is_own, id(observation))) not in encoded:
                extractor: Any = self.vf_features_extractor if is_own else self.features_extractor
                encoded[key] = observation, self._encode(extractor, self._prepare(observation, is_own), noise)
            return encoded[key][1]

        def through(memory: Memory | None, is_critic: bool) -> Tensor:
            if memory is None:
                return encode(is_critic, situation.observation)
            return memory.recall(functools.partial(encode, is_critic), situation)

        actor = functools.cache(functools.partial(through, self.lstm_actor, False))

        def critic() -> Tensor:
            features = actor().detach() if self.shared_lstm else through(self.lstm_critic, True)
            return features if self.critic is None else self.critic(features)

        return actor, critic

    def _actor(self, situation: Situation, noise: Noise) -> Distribution:
        latent = self.mlp_extractor.forward_actor(self._features(situation, noise)[0]())
        return self._distribution(latent, situation.action_mask)

    def _distribution_and_values(self, situation: Situation, noise: Noise) -> tuple[Distribution, Tensor]:
        actor, critic = self._features(situation, noise)
        distribution = self._distribution(self.mlp_extractor.forward_actor(actor()), situation.action_mask)
        return distribution, self.value_net(self.mlp_extractor.forward_critic(critic()))

    def _distribution(self, latent: Tensor, mask: Tensor | None, exploration: Tensor | None = None) -> Distribution:
        def gaussian(mean: Tensor) -> Gaussian:
            if self.sde:
                return self.sde.distribution(mean, latent.detach(), self.log_std, exploration)
            return Gaussian(mean, self.log_std)

        return self.actions.distribution(self.action_net(latent), gaussian, mask)

    # What scripts for SB3 call. Actions are in the env's terms, but not clipped.

    @property
    def pi_features_extractor(self) -> nn.Module:
        return self.features_extractor

    def __setattr__(self, name: str, value: Any) -> None:
        """PyTorch would register a module under the other name, where nothing reads it."""
        super().__setattr__("features_extractor" if name == "pi_features_extractor" else name, value)

    def forward(
        self, observation: Tree, deterministic: bool = False, action_masks: Any = None
    ) -> tuple[Tree, Tensor, Tensor]:
        """Actions, values and log-probabilities."""
        distribution, values = self._distribution_and_values(self._with_masks(observation, action_masks), {})
        sample = distribution.get_actions(deterministic)
        action = self.actions.unclipped(sample.tanh() if self.squash_output else sample)
        return action, values, distribution.log_prob(sample)

    def _predict(self, observation: Tree, deterministic: bool = False, action_masks: Any = None) -> Tree:
        return self(observation, deterministic, action_masks)[0]

    def evaluate_actions(self, observation: Tree, actions: Tree, action_masks: Any = None) -> tuple[Tensor, ...]:
        """Values, log-probabilities and entropies."""
        distribution, values = self._distribution_and_values(self._with_masks(observation, action_masks), {})
        sample = self.actions.from_env(actions)
        sample = sample.clamp(-1 + 1e-6, 1 - 1e-6).atanh() if self.squash_output else sample
        return values, distribution.log_prob(sample), distribution.entropy()

    def get_distribution(
        self,
        observation: Tree | Situation,
        action_masks: Any = None,
        episode_starts: Any = None,
        *,
        lstm_states: Any = None,
    ) -> Any:
        """With memory, as in sb3-contrib: it takes (observation, state, starts), and gives the next state too."""
        if lstm_states is None and episode_starts is None:
            return self._actor(self._with_masks(observation, action_masks), {})
        state, masks = (action_masks, None) if lstm_states is None else (lstm_states, action_masks)
        situation = self._with_state(observation, self.lstm_actor, state, episode_starts)
        situation.action_mask = self._with_masks(observation, masks).action_mask
        distribution, carry = self._actor(situation, {}), situation.carry or {}
        return distribution, tuple(part.transpose(0, 1) for part in carry.values())

    def _with_state(self, observation: Tree, memory: Memory | None, state: Any, episode_starts: Any) -> Situation:
        """`state` is as `predict` gives it, with a [layers, envs, units] array or tensor for each part of `memory`."""
        if memory is None:
            raise SettingError('A state needs a policy with memory, such as "MlpLstmPolicy".')
        starts = torch.as_tensor(False if episode_starts is None else episode_starts, device=self.device)
        parts = (torch.as_tensor(part, device=self.device).transpose(0, 1) for part in state)
        kept = (torch.where(starts.bool().reshape(-1, 1, 1), 0.0, part) for part in parts)
        return Situation.of(observation, dict(zip(memory.keys, kept, strict=False)))

    def extract_features(self, observation: Tree, features_extractor: nn.Module | None = None) -> Any:
        """With separate extractors and none named, the actor's and the critic's."""
        if features_extractor is None and self.vf_features_extractor is not None:
            extractors = self.features_extractor, self.vf_features_extractor
            return tuple(self.extract_features(observation, each) for each in extractors)
        extractor = self.features_extractor if features_extractor is None else features_extractor
        return extractor(self._prepare(observation, extractor is self.vf_features_extractor))

    def _with_masks(self, observation: Tree | Situation, action_masks: Any) -> Situation:
        if action_masks is None:
            return Situation.of(observation)
        rows = len(self._observations.flatten(observation)[0])
        return Situation(observation, torch.tensor(self._checked_masks(action_masks, rows), device=self.device))
