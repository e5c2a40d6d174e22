"""Updates from one rollout, which is then thrown away."""

from typing import Any, Protocol, TypeVar

import torch

from paceline.errors import SettingError
from paceline.experience import Batch
from paceline.experience.draws import new_stream
from paceline.experience.rollout import Rollout
from paceline.experience.situation import MASK, mask_columns
from paceline.training.clock import Clock
from paceline.training.feeds.base import Configurable, Feed, Listener
from paceline.training.feeds.lockstep import Lockstep, join_ranks
from paceline.training.learning.learner import Learner

_Method = TypeVar("_Method")
_DONE_BY_KERNEL: set[Any] = set()


def done_by_kernel(method: _Method) -> _Method:
    """Marks the usual estimator of advantages. Unless it is overridden, the rollout's kernel does the same, faster."""
    _DONE_BY_KERNEL.add(method)
    return method


class OnPolicyAlgorithm(Configurable, Protocol):
    def advantage_estimates(self, rewards: Any, values: Any, next_values: Any, continues: Any) -> Any: ...

    def update(self) -> None: ...

    def rewards(self, batch: Batch) -> torch.Tensor: ...


class RolloutFeed(Feed):
    _algorithm: OnPolicyAlgorithm
    rollout: Rollout
    """Made once there are envs."""

    def __init__(self, algorithm: OnPolicyAlgorithm, learner: Learner, clock: Clock, n_envs: int) -> None:
        super().__init__(algorithm, learner, clock, n_envs)
        self.starts_episodes: Any = False
        """For each env, whether the rollout's first step is also an episode's."""
        self._stream = new_stream(learner.seed_for("draws"))
        self._estimated_with: Any = None
        self._lockstep: Lockstep | None = None

    def reseed(self, seed: int) -> None:
        super().reseed(seed)
        self._stream[:] = new_stream(self.learner.seed_for("draws"))

    def _configure(self) -> None:
        super()._configure()
        settings, policy = self.learner.settings, self.learner.policy
        if policy.sde:
            policy.sde.period = settings.sde_sample_freq if settings.sde_sample_freq > 0 else settings.n_steps
        if self._sampler and self._sampler.buffer is None:
            self._new_rollout(settings.n_steps)

    def _new_rollout(self, length: int) -> None:
        learner, policy = self.learner, self.learner.policy
        spaces = learner.observation_space, learner.action_space
        extras = policy.extras() | (mask_columns(learner.action_space, MASK) if policy.use_masking else {})
        placement = learner.device, learner.keeps_store_on_device
        self.rollout = Rollout(length, *spaces, self.n_envs, extras, self._stream, *placement)
        self.sampler.buffer, self._estimated_with = self.rollout.store, None

    def join_ranks(self) -> None:
        self._lockstep = self._lockstep or join_ranks(self)

    def begin(self, from_zero: bool) -> None:
        if self._lockstep:  # a file holds only the leader's episodes, so after loading, all ranks start new ones
            self.forget_position()
            self.clock.rollout = None
        super().begin(from_zero)
        if self._lockstep:
            self._lockstep.start(type(self._algorithm).__name__)

    def stop(self, reason: str) -> None:
        if self._lockstep:
            self._lockstep.wish_to_stop = reason
        else:
            super().stop(reason)

    def start_rollout(self) -> None:
        super().start_rollout()
        if self.rollout.store.length != self.learner.settings.n_steps:
            self._new_rollout(self.learner.settings.n_steps)
        self.rollout.store.clear()
        self.starts_episodes, self._estimated_with = self.sampler.open_episodes[1] == 0, None

    def collect(self, on_step: Listener, on_episodes: Listener) -> bool:
        store = self.rollout.store
        if self._lockstep:
            self.rollout.fills_up = True
            return self._lockstep.collect(store.length, on_step, on_episodes)
        self.sampler.collect(store.length - store.written, None, on_step, on_episodes)
        return store.written == store.length and self.clock.rollout is not None

    def _learn(self, first_step: int) -> None:
        if len(self.rollout.store):
            self.estimate_advantages()
            self._algorithm.update()
        if self._lockstep:
            self._lockstep.after_update()

    def train(self) -> None:
        """One update outside the course of `learn`, on what the rollout holds."""
        if self._sampler is None or not len(self.rollout.store):
            raise SettingError("train needs a rollout to update from. Call learn or sampler.collect(n_steps) first.")
        self.learner.notice_changes()
        self.sync()
        self._learn(self.clock.steps)

    def estimate_advantages(self, anew: bool = False) -> None:
        """Does nothing if they were estimated for a callback, which may have changed them since."""
        learner, rollout = self.learner, self.rollout
        discounts = learner.numbers["gamma"], learner.numbers["gae_lambda"]
        rollout.sequence_length = learner.settings.sequence_length if learner.has_memory else None
        if len(rollout.store) and (anew or self._estimated_with != (rollout.store.written, discounts)):
            self._estimated_with = rollout.store.written, discounts
            steps, successors = (learner.tape(each, training=False) for each in (self._value, self._value_next))
            estimator = self._algorithm.advantage_estimates
            is_usual = getattr(estimator, "__func__", None) in _DONE_BY_KERNEL
            rollout.estimate_advantages(steps, successors, *discounts, None if is_usual else estimator)

    @torch.no_grad()
    def _value(self, batch: Batch) -> None:
        batch.extras["value"].copy_(self.learner.policy.predict_values(batch.observation).squeeze(1))
        batch.reward.copy_(self._algorithm.rewards(batch))

    @torch.no_grad()
    def _value_next(self, batch: Batch) -> None:
        batch.extras["value"].copy_(self.learner.policy.predict_values(batch.next_observation).squeeze(1))

    def _own_position(self) -> dict[str, Any]:
        store = self.rollout.store
        under_way = {"length": store.length, "store": store.state_dict()} if self.clock.rollout else {}
        return {"stream": self._stream} | under_way

    def _go_to_own(self, position: dict[str, Any]) -> None:
        self._stream[:] = position["stream"]
        if self.clock.rollout:
            self._new_rollout(position["length"])
            self.rollout.store.load_state_dict(position["store"])
