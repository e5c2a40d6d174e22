"""Algorithms that learn from one rollout, then throw it away."""

from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from paceline.experience import Batch
from paceline.experience.draws import new_stream
from paceline.experience.rollout import Rollout
from paceline.experience.situation import MASK, mask_columns
from paceline.policies import ActorCriticPolicy
from paceline.policies.actions import is_supported
from paceline.training import kinds
from paceline.training.agent import Agent, Hook
from paceline.training.learner import captured_in_eval_mode
from paceline.training.settings import Settings

_NO_CUSTOM_BUFFER = kinds.Custom(kinds.NONE.convert, "None: to change what is stored, set agent.sampler.processor")


@dataclass(frozen=True, kw_only=True, repr=False)
class OnPolicySettings(Settings):
    """What every algorithm that learns from rollouts has. A subclass adds fields, or changes defaults."""

    n_steps: kinds.Count = 2048
    gae_lambda: kinds.Fraction = 0.95
    normalize_advantage: kinds.Flag = True
    critic_learning_rate: kinds.OptionalWeight = None
    use_sde: kinds.FixedFlag = False
    sde_sample_freq: kinds.CountOrAuto = -1
    use_masking: kinds.OptionalFixedFlag = None
    sequence_length: kinds.SequenceLength = 128
    """With memory, gradients flow through so many steps, but never more than `n_steps` or `batch_size`."""
    rollout_buffer_class: Annotated[None, _NO_CUSTOM_BUFFER] = None
    rollout_buffer_kwargs: Annotated[None, _NO_CUSTOM_BUFFER] = None


class OnPolicyAgent(Agent):
    """A subclass writes `update`, which reads `self.rollout`."""

    Settings = OnPolicySettings
    policy_class = ActorCriticPolicy
    action_spaces = {"Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of those": is_supported}  # noqa: RUF012

    policy: ActorCriticPolicy
    rollout: Rollout
    _starts_episodes: Any = False
    """For each env, whether the rollout's first step is also an episode's."""
    _appraised_with: Any = None

    def update(self) -> None:
        raise NotImplementedError

    def advantages(self, batch: Batch) -> Tensor:
        advantages = batch.extras["advantage"]
        if self.now.normalize_advantage and len(advantages) * self.team.size > 1:
            mean, std = self.team.mean_and_std(advantages)
            return (advantages - mean) / (std + 1e-8)
        return advantages

    def default_optimizer(self) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
        return torch.optim.Adam, {"eps": 1e-5}

    def optimized_parameters(self) -> list[nn.Parameter]:
        return list(self.policy.parameters())

    def setup(self) -> None:
        self.policy.optimizer = self.add_optimizer("policy", self.optimized_parameters())
        self._stream = new_stream(self._seed_for("draws"))

    def configure(self) -> None:
        super().configure()
        settings, optimizer = self.settings, self.policy.optimizer
        if self.policy.sde:
            self.policy.sde.period = settings.sde_sample_freq if settings.sde_sample_freq > 0 else settings.n_steps
        if settings.critic_learning_rate is not None and len(optimizer.param_groups) == 1:
            critic, group = self.policy.critic_parameters(), optimizer.param_groups[0]
            group["params"] = [weights for weights in group["params"] if weights not in set(critic)]
            optimizer.add_param_group({"params": critic, "setting": "critic_learning_rate"})
        if self._sampler and self._sampler.buffer is None:
            self._new_rollout(settings.n_steps)

    def _new_rollout(self, length: int) -> None:
        spaces = self.observation_space, self.action_space
        extras = self.policy.extras() | (mask_columns(self.action_space, MASK) if self.policy.use_masking else {})
        placement = self._device, self._keeps_store_on_device
        self.rollout = Rollout(length, *spaces, self.n_envs, extras, self._stream, *placement)
        self.sampler.buffer, self._appraised_with = self.rollout.store, None

    def _start_rollout(self) -> None:
        super()._start_rollout()
        if self.rollout.store.length != self.settings.n_steps:
            self._new_rollout(self.settings.n_steps)
        self.rollout.store.clear()
        self._starts_episodes, self._appraised_with = self.sampler.open_episodes[1] == 0, None

    def _collect(self, on_step: Hook, on_episodes: Hook) -> bool:
        store = self.rollout.store
        self.sampler.collect(store.length - store.written, None, on_step, on_episodes)
        return store.written == store.length

    def _position(self) -> dict[str, Any]:
        store = self.rollout.store
        return {"stream": self._stream} | (
            {"length": store.length, "store": store.state_dict()} if self._in_rollout else {}
        )

    def _take_position(self, position: dict[str, Any]) -> None:
        self._stream[:] = position["stream"]
        if self._in_rollout:
            self._new_rollout(position["length"])
            self.rollout.store.load_state_dict(position["store"])

    def _learn_from_rollout(self, first_step: int) -> None:
        if len(self.rollout.store):
            self._estimate_advantages()
            self.update()

    def _estimate_advantages(self, anew: bool = False) -> None:
        """Estimates the advantages, unless that was done for a callback, which may have changed them since."""
        store, discounts = self.rollout.store, (self.numbers["gamma"], self.numbers["gae_lambda"])
        self.rollout.sequence_length = self.settings.sequence_length if self.policy._memory_plan else None
        if len(store) and (anew or self._appraised_with != (store.written, discounts)):
            self._appraised_with = store.written, discounts
            self.rollout.estimate_advantages(self._appraise, self._appraise_next, *discounts)

    @captured_in_eval_mode
    @torch.no_grad()
    def _appraise(self, batch: Batch) -> None:
        batch.extras["value"].copy_(self.policy.predict_values(batch.observation).squeeze(1))
        batch.reward.copy_(self.rewards(batch))

    @captured_in_eval_mode
    @torch.no_grad()
    def _appraise_next(self, batch: Batch) -> None:
        batch.extras["value"].copy_(self.policy.predict_values(batch.next_observation).squeeze(1))

    def train_statistics(self) -> dict[str, float]:
        statistics = super().train_statistics()
        if self.n_updates and not self._in_rollout and len(self.rollout.store):
            statistics["explained_variance"] = self.rollout.explained_variance()
        if hasattr(self.policy, "log_std"):
            statistics["std"] = self.policy.log_std.detach().exp().mean().item()
        return statistics
