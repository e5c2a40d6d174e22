"""An agent's feed once SB3's methods have a part in it: what is overridden, and the state that those methods share."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from paceline.common import overrides
from paceline.common.adapters.array_buffers import BaseBuffer, MaskableRolloutBuffer, ReplayBuffer, RolloutBuffer
from paceline.common.adapters.rollout_buffer import MaskableRolloutView, RolloutView
from paceline.common.overrides import OF_ALGORITHMS, OF_BUFFERS, OF_DISTRIBUTIONS, OF_POLICIES, overridden, patched
from paceline.common.policies import networks
from paceline.common.policies.base import ACTED_VALUE, BasePolicy, promote
from paceline.common.utils import explained_variance
from paceline.common.vec_env.base import normalizer_of
from paceline.common.vec_env.view import copied
from paceline.errors import SettingError
from paceline.experience import Batch, HerReplayBuffer, Replay
from paceline.experience.situation import MASK, Situation
from paceline.policies import Network
from paceline.spaces import Layout, Tree, map_tree
from paceline.training import Agent
from paceline.training.feeds.base import Feed
from paceline.training.feeds.replay import ReplayFeed
from paceline.training.feeds.rollout import RolloutFeed
from paceline.training.parts import parts_of

SCHEDULE = "_assigned_exploration_schedule"


@dataclass
class Position:
    """Where the envs are, once code other than the sampler steps them."""

    observation: Tree
    starts: np.ndarray
    original: Tree
    """The observation before any VecNormalize."""


class Sb3Feed(Feed):
    """A plain feed becomes one of these in place, so all its own state starts from the values here."""

    _algorithm: Any
    overridden: frozenset[str] = frozenset()
    is_altered = False
    """Whether anything is overridden that the loop has to call."""
    step_by_step: str | None = None
    """Why each step must be collected in Python, if it must."""
    position: Position | None = None
    marked: Position | None = None
    """Where the sampler left them, in case other code is about to."""
    progress: float | None = None
    """What remains of training, if a subclass has said otherwise than the clock."""
    buffer: Any = None
    """What `rollout_buffer` or `replay_buffer` gives, if that isn't the core's."""
    n_calls = 0
    opening: Any = None
    """What `learn` has for `_setup_learn`, beyond SB3's arguments."""
    steps_at_start = 0
    _batches: dict[int, Batch]

    def review(self) -> None:
        """Finds what is overridden now, and refuses what can't be called."""
        agent, policy = self._algorithm, self.learner.policy
        overrides.refuse_uncalled(agent)
        self.overridden = overridden(agent, OF_ALGORITHMS) - self._not_called_here()
        if self.overridden or self._has_own_buffer() or patched(OF_POLICIES) or patched(OF_DISTRIBUTIONS):
            promote(policy)
        self._review_policy(policy)
        causes = [*sorted(self.overridden & overrides.AT_EACH_STEP), *self._causes_of_steps()]
        self.step_by_step = causes[0] if causes else None
        self.is_altered = bool(causes or self.overridden & overrides.IN_THE_LOOP or self._needs_loop())
        self.learner.optimizers.follows_settings = self.overridden.isdisjoint(overrides.SETTING_RATES)
        if self.is_altered and getattr(policy, "keeps_own_form", False) and self._reads_samples():
            policy.route()

    def notice(self) -> None:
        """After an assignment, which a callback may have made."""
        self.review()
        if (session := parts_of(self._algorithm).session) is not None and self.is_altered:
            if not hasattr(session, "handle"):
                name = min(self.overridden, default="a buffer")
                raise SettingError(f"Within learn, {name} can be assigned only from a BaseCallback.")
            self.clock.pause()

    def _review_policy(self, policy: Any) -> None:
        overrides.refuse_idle(policy)
        if BasePolicy in type(policy).__mro__:
            policy.note_overrides()
        ours = [each for each in policy.children() if isinstance(each, Network)]
        for cls, names in patched(OF_POLICIES).items() if ours else ():
            if cls.__module__ == networks.__name__ and any(isinstance(each, cls) for each in ours):
                raise overrides.refuse(
                    cls, min(names), " in networks that exist already", "Patch it before you make the agent"
                )

    def _not_called_here(self) -> set[str]:
        return set()

    def _has_own_buffer(self) -> bool:
        return False

    def _causes_of_steps(self) -> list[str]:
        return []

    def _needs_loop(self) -> bool:
        return False

    def _reads_samples(self) -> bool:
        return bool(self.step_by_step or self.overridden & {"train", "collect_rollouts"})

    def sync(self) -> None:
        if self.progress is None:
            super().sync()
        else:
            self._refresh(max(self.progress, 0.0))

    def begin(self, from_zero: bool) -> None:
        self.review()
        self.progress = self.marked = None
        if from_zero or not self.is_altered:
            self.position = None
        super().begin(from_zero)

    def connect(self, envs: Any) -> None:
        self.position = self.marked = None
        super().connect(envs)

    def mark(self) -> None:
        """Notes where the sampler has left the envs, before code that may step them for itself."""
        if self.position is None and (self.is_by_hand or "collect_rollouts" in self.overridden):
            self.marked = self._present()

    def _present(self, is_stepping: bool = True) -> Position:
        if is_stepping:
            self.sampler.reset_if_due()
        observation, normalizer = copied(self.sampler.envs.observation), normalizer_of(self.sampler.envs.vec_env)
        original = observation if normalizer is None else normalizer.get_original_obs()
        return Position(observation, self.sampler.open_episodes[1] == 0, original)

    def peek(self, is_stepping: bool = True) -> Position:
        return self.position or self.marked or self._present(is_stepping)

    def hold_position(self) -> Position:
        """Takes the envs over from the sampler, which will reset them if it ever steps them again."""
        if self.position is None:
            self.position, self.marked = self.peek(), None
            self.sampler.reset()
        return self.position

    def move(self, **parts: Any) -> None:
        """Other code has stepped or reset the envs. A loop in Python goes on from there. The sampler resets them."""
        is_lost = "observation" in parts and parts["observation"] is None
        if (self.position or self.marked) and not is_lost:
            vars(self.hold_position()).update(parts)
        elif "observation" in parts:
            self.forget_position()
            self.position = self.marked = None
            if self.envs is not None:
                self.sampler.reset()

    @property
    def is_by_hand(self) -> bool:
        """Whether a `learn` of the user's is running."""
        return not getattr(parts_of(self._algorithm).session, "is_run", True)

    def check_steps_in_python(self) -> None:
        """SB3's way of collecting knows nothing of what Paceline's sampler does besides stepping."""
        learner, sampler = self.learner, self.sampler
        features = {
            "a policy with memory": learner.has_memory,
            "normalize": learner.policy.normalizer.is_active,
            "sampler.processor": sampler.processor is not None,
            "sampler.policy": sampler.has_users_policy,
            "a Dict or Tuple of actions": isinstance(learner.action_space, spaces.Dict | spaces.Tuple),
        }
        for feature in (name for name, is_used in (features | self._own_features()).items() if is_used):
            raise SettingError(
                f"With its own {self.step_by_step or 'collect_rollouts'}, {type(self._algorithm).__name__} collects "
                f"steps as SB3 does, which rules out {feature}. Use a callback or a paceline.StepProcessor instead."
            )

    def _own_features(self) -> dict[str, bool]:
        return {}

    def _set_rates(self) -> None:
        """As SB3's `train` does first."""
        optimizers = self.learner.optimizers
        if "_update_learning_rate" not in self.overridden:
            optimizers.set_rates(self.learner.numbers, force=True)
        elif chosen := [*optimizers.values()]:
            self._algorithm._update_learning_rate(chosen if len(chosen) > 1 else chosen[0])  # noqa: SLF001

    def _report(self) -> None:
        """SB3's `train` leaves its values in the logger."""
        if (session := parts_of(self._algorithm).session) is not None:
            session.record_training()

    def _in_place(self, batch: Batch) -> Batch:
        """The same values in tensors that never move, so that one tape serves every batch of a size."""
        batches, tensors = vars(self).setdefault("_batches", {}), _tensors_in(batch)
        if (size := len(batch.action)) not in batches:
            batches[size] = batch = batch.map(lambda x: x.clone() if isinstance(x, Tensor) else x)
            batch.index = _tensors_in(batch)
            if MASK in batch.extras:
                batch.observation = Situation(batch.observation, batch.extras[MASK])
        else:
            torch._foreach_copy_(batches[size].index, tensors)
        return batches[size]

    def _observations(self, tensors: Tree) -> Tree:
        """SB3's buffers give a Discrete an axis of its own."""
        layout = self._layout = vars(self).get("_layout") or Layout(self.learner.observation_space, "observation")
        parts = zip(layout.flatten(tensors), layout.leaves.values(), strict=True)
        return layout.nest(part if leaf.shape else part.reshape(-1) for part, leaf in parts)


def _tensors_in(batch: Batch) -> list[Tensor]:
    found: list[Tensor] = []
    parts = batch.observation, batch.action, batch.reward, batch.next_observation, batch.discount, batch.extras
    map_tree(lambda x: found.append(x) if isinstance(x, Tensor) else None, parts)
    return found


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
    """The class, steps and envs that `buffer` was made for. None if it was assigned."""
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

    def _make_replay(self) -> Replay:
        """Beside a buffer of the user's, the core's is only there for the sampler to be connected to."""
        if self.buffer is None and self._own_class() is None:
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
        causes += ["replay buffer"] * (self.buffer is not None or self._own_class() is not None)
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
        self.draws_in_python = self.buffer is not None or self._own_class() is not None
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


_FOR = {Feed: Sb3Feed, RolloutFeed: Sb3RolloutFeed, ReplayFeed: Sb3ReplayFeed}


def sb3_class_of(feed_class: Any) -> Any:
    return _FOR.get(feed_class, feed_class)


def sb3_feed(agent: Agent) -> Any:
    """The agent's feed, which is one of these from now on."""
    feed = parts_of(agent).feed
    if type(feed) in _FOR:
        feed.__class__ = _FOR[type(feed)]
    return feed
