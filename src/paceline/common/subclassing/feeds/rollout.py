"""The feed of an on-policy agent, with SB3's `rollout_buffer` and `train`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from paceline.common.adapters.array_buffers import MaskableRolloutBuffer, RolloutBuffer
from paceline.common.adapters.rollout_buffer import MaskableRolloutView, RolloutView
from paceline.common.overrides import OF_BUFFERS, overridden, patched
from paceline.common.policies.base import ACTED_VALUE
from paceline.common.subclassing.feeds.base import Sb3Feed
from paceline.common.utils import explained_variance
from paceline.errors import SettingError
from paceline.experience import Batch
from paceline.experience.situation import MASK
from paceline.training.feeds.rollout import RolloutFeed


class _Drawing:
    """Stands in for a `Rollout` during an update, and takes its batches from a buffer's `get`."""

    def __init__(self, feed: "Sb3RolloutFeed") -> None:
        self._feed, self.store = feed, feed.rollout.store

    def epoch(self, batch_size: int | None) -> Iterator[Batch]:
        return map(self._feed.batch_of, self._feed.buffer.get(batch_size))

    def whole(self, keep_every: int = 1) -> Batch:
        samples = next(iter(self._feed.buffer.get(batch_size=None)))
        return self._feed.batch_of(samples, slice(None, None, keep_every))


class Sb3RolloutFeed(Sb3Feed, RolloutFeed):
    _made_with: Any = None
    """The steps and envs that `buffer` was made for. None if it was assigned."""
    _buffers_discounts: Any = None
    """The settings as they were when `buffer` last got them."""

    @property
    def rollout_buffer(self) -> Any:
        if self.buffer is None:
            self._make_buffer()
        return self.buffer

    @rollout_buffer.setter
    def rollout_buffer(self, buffer: Any) -> None:
        if not all(hasattr(buffer, name) for name in ("reset", "add", "get")):
            raise SettingError(f"rollout_buffer must be a RolloutBuffer, not {buffer!r:.100}.")
        self.buffer, self._made_with, self._buffers_discounts = buffer, None, self._settings_discounts()

    def _settings_discounts(self) -> dict[str, float]:
        return {name: self.learner.numbers[name] for name in ("gamma", "gae_lambda")}

    def _make_buffer(self) -> None:
        learner, settings = self.learner, self.learner.settings
        self._made_with, self._buffers_discounts = (settings.n_steps, self.n_envs), self._settings_discounts()
        if settings.rollout_buffer_class is None and not settings.rollout_buffer_kwargs:
            self.buffer = (MaskableRolloutView if learner.policy.use_masking else RolloutView)(self._algorithm)
            return
        cls = settings.rollout_buffer_class or (MaskableRolloutBuffer if learner.policy.use_masking else RolloutBuffer)
        options = {
            "device": learner.device,
            "n_envs": self.n_envs,
            **self._buffers_discounts,
            **(settings.rollout_buffer_kwargs or {}),
        }
        self.buffer = cls(settings.n_steps, learner.observation_space, learner.action_space, **options)

    def follow_settings(self) -> None:
        """Before a rollout, brings a buffer of plain arrays up to date with what has been assigned to the agent."""
        if self.is_viewed:
            return
        self.sync()
        if self._made_with not in (None, (self.learner.settings.n_steps, self.n_envs)):
            self._make_buffer()
        for name, value in self._settings_discounts().items() - self._buffers_discounts.items():
            setattr(self.buffer, name, value)
            self._buffers_discounts[name] = value

    @property
    def is_viewed(self) -> bool:
        """Whether the steps are in the core's rollout, which `rollout_buffer` only shows."""
        return RolloutView in type(self.rollout_buffer).__mro__

    def _not_called_here(self) -> set[str]:
        return {"predict", "_on_step", "_sample_action", "_store_transition", "_convert_train_freq", "_create_aliases"}

    def _has_own_buffer(self) -> bool:
        is_patched = any(issubclass(MaskableRolloutBuffer, cls) for cls in patched(OF_BUFFERS))
        return not self.is_viewed or is_patched or bool(overridden(self.buffer, OF_BUFFERS))

    def _causes_of_steps(self) -> list[str]:
        policy = self.learner.policy
        own: frozenset[str] = getattr(policy, "overridden", frozenset()) & {
            "obs_to_tensor",
            "unscale_action",
            "reset_noise",
        }
        return ["rollout buffer"] * self._has_own_buffer() + sorted(own)

    def _own_features(self) -> dict[str, bool]:
        estimator = overridden(self._algorithm, ["advantage_estimates"])
        return {"reward_clip": self.learner.settings.reward_clip is not None, "advantage_estimates": bool(estimator)}

    def review(self) -> None:
        super().review()
        policy = self.learner.policy
        if self.envs and self.sampler.policy is policy and policy.extras().keys() - self.rollout.store.extras.keys():
            self.follow_policy()  # it has been routed, and so notes more of each step

    @torch.no_grad()
    def _value(self, batch: Batch) -> None:
        if ACTED_VALUE not in batch.extras:
            return super()._value(batch)
        batch.extras["value"].copy_(batch.extras[ACTED_VALUE])
        batch.reward.copy_(self._algorithm.rewards(batch))

    def end_rollout(self) -> None:
        """What `finish_rollout` does before it updates."""
        self.clock.rollout = None
        self.sync()
        self.estimate_advantages()

    def train(self) -> None:
        if not self.is_altered and self.is_viewed:
            return super().train()
        self.learner.notice_changes(is_thorough=False)
        self.sync()
        self._set_rates()
        if self.is_viewed and self.envs and len(self.rollout.store):
            self._learn(self.clock.steps)
        elif self.is_viewed:
            super().train()
        else:
            self._update_from_buffer()
        self._report()

    def _update_from_buffer(self) -> None:
        rollout, self.rollout = self.rollout, _Drawing(self)  # type: ignore[assignment]
        rollout.store.clear()
        try:
            self._algorithm.update()
        finally:
            self.rollout = rollout
        fit = explained_variance(self.buffer.values.ravel(), self.buffer.returns.ravel())
        self._algorithm.logger.record("train/explained_variance", fit)

    def batch_of(self, samples: Any, rows: slice | None = None) -> Batch:
        (shape, dtype), masks = self.learner.policy.extras()["sample"], getattr(samples, "action_masks", None)
        sample = samples.actions.reshape(-1, *shape).to(torch.float32 if dtype is np.float32 else torch.int64)
        numbers = samples.old_log_prob, samples.old_values, samples.advantages, samples.returns
        extras = dict(zip(("log_prob", "value", "advantage", "target"), map(torch.flatten, numbers), strict=True))
        extras |= {"sample": sample} | ({} if masks is None else {MASK: masks.bool()})
        batch = Batch(self._observations(samples.observations), sample, None, None, None, None, None, extras)
        return self._in_place(batch if rows is None else batch.map(lambda x: x if x is None else x[rows]))
