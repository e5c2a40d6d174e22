"""Updates from one rollout, which is then thrown away."""

import functools
import operator
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from paceline.engine.driver import Routine
from paceline.engine.driver.stages import Watch, assign, attributes, resolving
from paceline.errors import SettingError
from paceline.experience import Batch
from paceline.experience.draws import new_stream
from paceline.experience.rollout import Rollout
from paceline.experience.situation import MASK, NEXT_MASK, mask_columns
from paceline.training.clock import Clock, RolloutProgress
from paceline.training.feeds.base import Configurable, Cycle, Feed
from paceline.training.feeds.lockstep import Lockstep, join_ranks
from paceline.training.learning.learner import Learner
from paceline.training.sampling.sampler import Listener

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
        self.starts_episodes = np.zeros(n_envs, bool)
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
        if getattr(policy, "sde", None):
            policy.sde.period = settings.sde_sample_freq if settings.sde_sample_freq > 0 else settings.n_steps
        if self._sampler and self._sampler.buffer is None:
            self._new_rollout(settings.n_steps)

    def _new_rollout(self, length: int) -> None:
        learner, policy = self.learner, self.learner.policy
        spaces = learner.observation_space, learner.action_space
        masks = (MASK, NEXT_MASK) if policy.values_need_masks else (MASK,)
        extras = policy.extras() | (mask_columns(learner.action_space, *masks) if policy.use_masking else {})
        placement = learner.device, learner.keeps_store_on_device
        self.rollout = Rollout(length, *spaces, self.n_envs, extras, self._stream, *placement)
        self.sampler.buffer, self._estimated_with = self.rollout.store, None
        self.starts_episodes = np.zeros(self.n_envs, bool)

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
        self.sampler.note_episode_starts(self.starts_episodes)()
        self._estimated_with = None
        self._algorithm.before_rollout()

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
        learner, store = self.learner, self.rollout.store
        self.rollout.sequence_length = learner.settings.sequence_length if learner.has_memory else None
        if len(store) and (anew or self._estimated_with != (store.written, self._discounts())):
            self._estimated_with = store.written, self._discounts()
            self._estimation()()

    def _discounts(self) -> tuple[float, float]:
        return self.learner.numbers["gamma"], self.learner.numbers["gae_lambda"]

    def _estimation(self) -> Routine:
        tapes = self.learner.tape(self._value, training=False), self.learner.tape(self._value_next, training=False)
        estimator = self._algorithm.advantage_estimates
        is_usual = getattr(estimator, "__func__", None) in _DONE_BY_KERNEL
        return self.rollout.estimation(*tapes, *self._discounts(), None if is_usual else estimator)

    def _own_cycle(self, progress: RolloutProgress) -> Cycle | None:
        learner, store, sampler = self.learner, self.rollout.store, self.sampler
        if type(self) is not RolloutFeed or self._lockstep or store.length != learner.settings.n_steps:
            return None
        (clearing, of_store), (steps, of_sampler) = store.clearing(), sampler.steps_stage(store.length)
        sampling = [*clearing, sampler.note_episode_starts(self.starts_episodes), assign(self, "_estimated_with", None)]
        sampling.append(functools.partial(operator.methodcaller("before_rollout"), self._algorithm))
        learning = [
            Watch(attributes(self, "_estimated_with"), [None]).stage(),
            learner.schedules and self._follow_schedules,
            self._estimation().as_stage(),
            assign(self.clock, "rollout", None),
            not learner.schedules and assign(self, "_estimated_with", (store.length, self._discounts())),
            functools.partial(operator.methodcaller("update"), self._algorithm),
        ]
        reads = [
            *attributes(self, "rollout"),
            *resolving(self._algorithm, "advantage_estimates"),
            *of_store,
            *of_sampler,
        ]
        return Cycle([*sampling, *steps], learning, [*reads, functools.partial(learner.tapes.get, self._value)])

    def _follow_schedules(self) -> None:
        self.sync()
        self._estimated_with = self.rollout.store.written, self._discounts()
        self._estimation()  # which takes the discounts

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
