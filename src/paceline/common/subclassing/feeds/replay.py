"""The feed of an off-policy agent, with SB3's `replay_buffer`, exploration and `train`."""

import inspect
from typing import Any

import torch
from gymnasium import spaces

from paceline.common import overrides
from paceline.common.adapters.array_buffers import BaseBuffer, ReplayBuffer
from paceline.common.overrides import OF_BUFFERS, overridden, patched
from paceline.common.policies.base import promote
from paceline.common.subclassing.feeds.base import Sb3Feed
from paceline.errors import SettingError
from paceline.experience import Batch, HerReplayBuffer, Replay
from paceline.training.feeds.replay import ReplayFeed

SCHEDULE = "_assigned_exploration_schedule"


class Sb3ReplayFeed(Sb3Feed, ReplayFeed):
    draws_in_python = False
    """Whether batches come from the buffer's own `sample`."""

    @property
    def replay_buffer(self) -> Any:
        settings = self.learner.settings
        if self.buffer is None and self._replay is None and (cls := self._own_class()) is not None:
            spaces = self.learner.observation_space, self.learner.action_space
            options = {"n_envs": self.n_envs, "optimize_memory_usage": settings.optimize_memory_usage}
            options |= {name: x for name, x in (settings.replay_buffer_kwargs or {}).items() if name != "frame_stack"}
            self.buffer = cls(settings.buffer_size, *spaces, device=self.learner.device, **options)
        return self.replay if self.buffer is None else self.buffer

    @replay_buffer.setter
    def replay_buffer(self, buffer: Any) -> None:
        if isinstance(buffer, Replay) or not (hasattr(buffer, "add") and hasattr(buffer, "sample")):
            self.replay, self.buffer = buffer, None
        else:
            self.buffer = buffer

    def _own_class(self) -> Any:
        cls = self.learner.settings.replay_buffer_class or Replay
        if cls is Replay and patched(OF_BUFFERS).keys() & {BaseBuffer, ReplayBuffer}:
            return ReplayBuffer
        return None if issubclass(cls, Replay) else cls

    @property
    def _bypasses_replay(self) -> bool:
        """Whether steps go to a buffer that is no `Replay`, be that made yet or not."""
        return self.buffer is not None or self._own_class() is not None

    def _make_replay(self) -> Replay:
        """Beside a buffer of the user's, the core's is only there for the sampler to be connected to."""
        if not self._bypasses_replay:
            return super()._make_replay()
        _ = self.buffer is None and self.replay_buffer
        return Replay(self.n_envs, self.learner.observation_space, self.learner.action_space, self.n_envs)

    def _not_called_here(self) -> set[str]:
        return {"_maybe_recommend_cpu"}

    def _buffer_overrides(self) -> frozenset[str]:
        """Of a `Replay`. A subclass written for Paceline has an `add` of its own kind, which the sampler calls."""
        if (replay := self._replay) is None:
            return frozenset()
        overrides.refuse_uncalled(replay)
        for name in vars(replay).keys() & OF_BUFFERS - {"add", "sample", "extend", "size"}:
            raise overrides.refuse(replay, name, "", "Subclass ReplayBuffer, and pass that as replay_buffer_class")
        found = overridden(replay, ("add", "sample"))
        if not isinstance(replay, HerReplayBuffer):
            return found & vars(replay).keys()
        return (
            found - {"add"}
            if len(inspect.signature(replay.add).parameters) == 1 and not _takes_any(replay.add)
            else found
        )

    def _has_own_buffer(self) -> bool:
        if self.buffer is None and self._own_class() is not None:
            if self._replay is not None:
                raise SettingError("ReplayBuffer was patched after this agent was made. Patch it before.")
            return True
        return self.buffer is not None or bool(self._buffer_overrides())

    def _causes_of_steps(self) -> list[str]:
        agent, policy = self._algorithm, self.learner.policy
        causes = [
            *self.overridden & {"predict"},
            *sorted(getattr(policy, "overridden", set()) & overrides.AROUND_DECIDING),
        ]
        causes += ["predict"] * bool(overridden(policy, ["predict"]))
        causes += ["replay buffer"] * self._bypasses_replay
        causes += ["replay buffer"] * ("add" in self._buffer_overrides())
        has_loose_noise = "action_noise" not in self.learner.settings.kinds() and agent.action_noise is not None
        return causes + ["action_noise"] * has_loose_noise

    def _needs_loop(self) -> bool:
        return self.draws_in_python or SCHEDULE in vars(self._algorithm)

    def _own_features(self) -> dict[str, bool]:
        return {
            "use_masking": self.learner.policy.use_masking,
            "prioritized_replay": self.learner.settings.prioritized_replay and self.draws_in_python,
        }

    def review(self) -> None:
        policy = self.learner.policy
        self.draws_in_python = self._bypasses_replay
        self.draws_in_python |= "sample" in self._buffer_overrides()
        if overridden(policy, ["predict"]):
            promote(policy)
        super().review()
        if hasattr(type(policy), "is_greedy"):
            has_own = self.overridden & {"predict", "_sample_action"}
            has_own |= policy.overridden & {"predict", "is_vectorized_observation"}
            policy.is_greedy = bool(has_own) and "exploration_rate" in policy._buffers  # noqa: SLF001
        self._fit_entropy_optimizer()

    def _configure(self) -> None:
        super()._configure()
        self._fit_entropy_optimizer()

    def note_restored_replay(self) -> None:
        if self.buffer is None:
            super().note_restored_replay()

    def _fit_entropy_optimizer(self) -> None:
        """SB3's `train` takes an `ent_coef_optimizer` as the sign that the coefficient is learned."""
        agent, optimizers = self._algorithm, self.learner.optimizers
        if "log_ent_coef" not in self.learner.variables:
            return
        is_needed = isinstance(self.learner.settings.ent_coef, str)
        if is_needed and "ent_coef" not in optimizers:
            agent.ent_coef_optimizer = agent.add_optimizer("ent_coef", [agent.log_ent_coef], plain=True)
        elif not is_needed and "ent_coef" in optimizers and "train" in self.overridden:
            del optimizers["ent_coef"]
            agent.ent_coef_optimizer = None

    @property
    def keeps_raw_steps(self) -> bool:
        """Whether the buffer is to hold steps as they were before a VecNormalize."""
        return self.buffer is not None or self._raw_steps is not None

    def _prepare_to_act(self) -> None:
        """An overridden `_on_step` has the last word on exploration."""
        if "_on_step" in self.overridden:
            self._sampler.act_with(self._random_policy if self.clock.steps < self._random_until else self._explorer)
        else:
            super()._prepare_to_act()
            self.follow_schedule()

    def follow_schedule(self) -> None:
        agent = self._algorithm
        if (SCHEDULE in vars(agent) or self.progress is not None) and hasattr(type(agent), "exploration_rate"):
            agent.exploration_rate = agent.exploration_schedule(agent._current_progress_remaining)  # noqa: SLF001

    def end_rollout(self) -> None:
        """What `finish_rollout` does before it updates."""
        rollout, self.clock.rollout = self.clock.rollout, None
        self.sync()
        if rollout is not None and "_on_step" not in self.overridden:
            self.n_calls += rollout.taken
            self._algorithm.after_rollout(rollout.first_step)

    def is_ready(self) -> bool:
        """Whether there is enough to learn from. If so, `sample` discounts as the settings say from here on."""
        if self.buffer is not None:
            return self.clock.steps > self.learner.settings.learning_starts
        self.replay.n_steps, self.replay.gamma = self.learner.settings.n_steps, self.learner.numbers["gamma"]
        return not self._is_warming_up()

    def _is_warming_up(self) -> bool:
        return self.buffer is None and super()._is_warming_up()

    def train(self, gradient_steps: int, batch_size: int) -> None:
        if not self.is_altered:
            return super().train(gradient_steps, batch_size)
        self._catch_up()
        self._set_rates()
        if not self.draws_in_python:
            self._update(gradient_steps, batch_size)
        for _ in range(gradient_steps if self.draws_in_python else 0):
            samples = self.replay_buffer.sample(batch_size, env=self._algorithm.get_vec_normalize_env())
            self._algorithm.update(self._batch_of(samples))
            self.clock.n_updates += 1
        if "train" in self.overridden:
            self._report()

    def _batch_of(self, samples: Any) -> Batch:
        if self.learner.has_memory:
            raise SettingError("A policy with memory learns from sequences, which an overridden sample doesn't give.")
        discounts, is_box = getattr(samples, "discounts", None), isinstance(self.learner.action_space, spaces.Box)
        discount = (1 - samples.dones.float()) * (self.learner.numbers["gamma"] if discounts is None else discounts)
        action = self.learner.policy.actions.unclipped(samples.actions) if is_box else samples.actions.flatten()
        before, after = self._observations(samples.observations), self._observations(samples.next_observations)
        reward = samples.rewards.flatten().float()
        return self._in_place(Batch(before, action, reward, after, discount.flatten(), torch.ones_like(reward), None))


def _takes_any(function: Any) -> bool:
    return inspect.getfullargspec(function).varargs is not None
