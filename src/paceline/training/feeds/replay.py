"""Updates from a replay of the latest transitions."""

import dataclasses
import functools
import math
import operator
import warnings
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from paceline import engine
from paceline.engine.captured import stage_of
from paceline.engine.driver import Routine
from paceline.engine.driver.stages import Watch, assign, attributes, increment, resolving
from paceline.envs import Envs
from paceline.envs.protocol import RawSteps
from paceline.errors import SettingError, UnknownSettingError, suggest
from paceline.experience import Batch, Replay
from paceline.experience.batch import ERROR
from paceline.experience.draws import new_stream
from paceline.experience.reader import Reader
from paceline.experience.replay import Draws, draws_from
from paceline.experience.situation import MASK
from paceline.policies import ActionNoise, NoisyPolicy, Policy, RandomPolicy, recipes
from paceline.schedules import Schedule
from paceline.spaces import require_same
from paceline.training.clock import Clock, RolloutProgress
from paceline.training.feeds.base import Configurable, Cycle, Feed
from paceline.training.learning.learner import Learner
from paceline.training.sampling.sampler import Listener

_RISING_BETA = Schedule.linear(0.4, 1.0)
_SET_BY_THE_AGENT = ("gamma", "beta", "capacity", "observation_space", "action_space", "n_envs", "use_masking")
_PRIORITY_FLOOR = 1e-6  # so that no transition becomes impossible to draw


UNDECORATED: dict[Any, Any] = {}
"""For each `update` that also takes samples, the method that takes only tensors."""


def without_samples(update: Any) -> Any:
    method = UNDECORATED.get(getattr(update, "__func__", None))
    return update if method is None else method.__get__(update.__self__)


class OffPolicyAlgorithm(Configurable, Protocol):
    def update(self, batch: Batch) -> None: ...

    def after_rollout(self, first_step: int) -> None: ...


class ReplayFeed(Feed):
    _algorithm: OffPolicyAlgorithm

    def __init__(self, algorithm: OffPolicyAlgorithm, learner: Learner, clock: Clock, n_envs: int) -> None:
        super().__init__(algorithm, learner, clock, n_envs)
        self._replay: Replay | None = None
        self._draws: Draws | None = None
        self._raw_steps: RawSteps | None = None
        self._is_warm, self._is_prioritized = False, learner.settings.prioritized_replay
        self._normalized_up_to = 0
        """The replay's rows before this one have counted toward the policy's statistics."""
        self._random_policy = RandomPolicy(learner.observation_space, learner.action_space).to(learner.device)
        self._explorer: Policy = learner.policy
        self._explorer_parts: tuple[Policy, ActionNoise | None] = learner.policy, None

    @property
    def replay(self) -> Replay:
        """Made on first use, so that an agent that is only loaded to act needs no memory for it."""
        if self._replay is None:
            self._replay = self._make_replay()
        return self._replay

    @replay.setter
    def replay(self, replay: Replay) -> None:
        if not isinstance(replay, Replay):
            raise SettingError(
                f"replay_buffer must be a paceline.Replay, not {replay!r}. load_replay_buffer opens SB3's."
            )
        require_same("replay's observation", replay.observation_space, self.learner.observation_space)
        require_same("replay's action", replay.action_space, self.learner.action_space)
        replay.store.cut()
        self._replay, self._draws, self._is_warm = replay, None, False
        if self._sampler:
            self._fill_from(self._sampler.envs)
        self.note_restored_replay()

    def note_restored_replay(self) -> None:
        """A replay from elsewhere is taken to be in the policy's statistics already, unless it has none yet."""
        self._normalized_up_to = 0 if self.learner.policy.normalizer.is_blank else self.replay.store.written

    def _make_replay(self) -> Replay:
        learner, settings = self.learner, self.learner.settings
        cls: Any = settings.replay_buffer_class or Replay
        options = settings.replay_buffer_kwargs or {}
        alpha = settings.prioritized_replay_alpha if settings.prioritized_replay else 0.0
        ours = {"n_steps": settings.n_steps, "alpha": alpha, "seed": learner.seed_for("draws", self.clock.steps)}
        ours |= {"use_masking": True} if learner.policy.use_masking else {}
        known = recipes.keywords_of(cls) - {*ours, *_SET_BY_THE_AGENT}
        for name in options.keys() - known:
            raise UnknownSettingError(
                f"replay_buffer_kwargs can't hold {name!r} for {cls.__name__}. {suggest(name, known)}"
            )
        spaces = learner.observation_space, learner.action_space
        return cls(settings.buffer_size, *spaces, n_envs=self.n_envs, **ours, **options)

    def connect(self, envs: Envs) -> None:
        """The depth of the envs' frame stack becomes a setting, so that a loaded agent's replay is as compact."""
        settings = self.learner.settings
        options = settings.replay_buffer_kwargs or {}
        can_stack = "frame_stack" in recipes.keywords_of(settings.replay_buffer_class or Replay)
        if envs.frame_stack > 1 and can_stack and "frame_stack" not in options:
            options = options | {"frame_stack": envs.frame_stack}
            self.learner.settings = dataclasses.replace(settings, replay_buffer_kwargs=options)
        super().connect(envs)

    def reseed(self, seed: int) -> None:
        super().reseed(seed)
        if self._replay is not None:
            self._get_draws().stream[:] = new_stream(self.learner.seed_for("draws"))

    def _configure(self) -> None:
        super()._configure()
        settings, policy = self.learner.settings, self.learner.policy
        self._period = settings.train_freq if isinstance(settings.train_freq, tuple) else (settings.train_freq, "step")
        if sde := getattr(policy, "sde", None):
            rollout = self._period[0] if self._period[1] == "step" else math.inf
            sde.period = settings.sde_sample_freq if settings.sde_sample_freq > 0 else rollout
        noise = getattr(settings, "action_noise", None)
        if policy is not self._explorer_parts[0] or noise is not self._explorer_parts[1]:
            self._explorer = policy if noise is None else NoisyPolicy(policy, noise)
            self._explorer_parts = policy, noise
        self._random_policy.use_masking = policy.use_masking
        self._random_until = 0 if getattr(settings, "use_sde_at_warmup", False) else settings.learning_starts
        self._normalizes = policy.normalizer.is_active
        if self._sampler and self._sampler.buffer is None:
            self._fill_from(self._sampler.envs)

    def _fill_from(self, envs: Envs) -> None:
        if self.replay.n_envs != self.n_envs:
            self._normalize_imported()
            old, self._replay = self.replay, self._make_replay()
            self._replay.load_state_dict(old.state_dict())
            self.note_restored_replay()
        self._draws = None
        self._get_draws()
        self.sampler.buffer = self.replay
        self.sampler.store_raw_steps()
        self._raw_steps = self.sampler.raw_steps
        if self.learner.keeps_store_on_device and self._raw_steps:
            raise SettingError(
                "VecNormalize works on the host, so it rules out store_on_device. Use normalize=True in its place."
            )

    def _get_draws(self) -> Draws:
        if self._draws is None:
            learner = self.learner
            options = learner.device, learner.keeps_store_on_device, learner.settings.prioritized_replay
            self._draws = draws_from(self.replay, self.envs, *options)
        return self._draws

    def _normalize_imported(self) -> None:
        """Transitions that the sampler didn't push, such as demonstrations, count toward the statistics too."""
        store, learner = self.replay.store, self.learner
        if self._normalizes and store.written > self._normalized_up_to:
            learner.policy.normalizer.observe_stored(store, self._normalized_up_to, learner.numbers["gamma"])
        self._normalized_up_to = store.written

    def _is_warming_up(self) -> bool:
        """Whether it is too early to learn: also after loading without the replay, until that has filled again."""
        learning_starts = self.learner.settings.learning_starts
        if self.clock.steps <= learning_starts:
            return True
        if not self._is_warm:
            self._is_warm = len(self.replay) >= max(min(learning_starts, self.replay.capacity // 2), 1)
        return not self._is_warm

    def begin(self, from_zero: bool) -> None:
        super().begin(from_zero)
        if self.clock.steps > self.learner.settings.learning_starts and self._is_warming_up():
            warnings.warn(
                "The replay is nearly empty, so the policy gathers learning_starts steps before it learns again. "
                "Use save_replay_buffer and load_replay_buffer to go on without a pause.",
                stacklevel=3,
            )

    def start_rollout(self) -> None:
        super().start_rollout()
        self._prepare_to_act()

    def _prepare_to_act(self) -> None:
        self._sampler.act_with(self._random_policy if self.clock.steps < self._random_until else self._explorer)
        self._algorithm.before_rollout()

    def check_policy(self, policy: Any) -> None:
        if policy.use_masking and self._replay is not None and MASK not in self._replay.store.extras:
            raise SettingError("This policy acts under masks, which the replay lacks. Make the agent with use_masking.")

    def _interrupt(self) -> None:
        """Within `learn` the rollout goes on, since its steps are in the replay whoever took them."""
        rollout = self.clock.rollout
        super()._interrupt()
        if rollout and self.clock.is_running:
            self.clock.rollout = rollout
            self._prepare_to_act()

    def collect(self, on_step: Listener, on_episodes: Listener) -> bool:
        if not self._normalizes:
            return self._collect(on_step, on_episodes)
        self._normalize_imported()
        try:
            return self._collect(on_step, on_episodes)
        finally:
            self._note_normalized()

    def _note_normalized(self) -> None:
        self._normalized_up_to = self.replay.store.written

    def _collect(self, on_step: Listener, on_episodes: Listener) -> bool:
        clock, (count, unit) = self.clock, self._period
        if (rollout := clock.rollout) is None:
            return False
        if unit == "step":
            rollout.taken += self._sampler.collect(count - rollout.taken, None, on_step, on_episodes)
            return rollout.taken >= count
        # An episode may never end, so the budget bounds it too.
        last_step, last_episode = clock.budget.steps, rollout.first_episode + count
        limit = None if last_step == math.inf else math.ceil((last_step - clock.steps) / self.n_envs)
        self.sampler.collect(limit, last_episode - clock.episodes, on_step, on_episodes)
        return clock.episodes >= last_episode or clock.steps >= last_step

    def _learn(self, first_step: int) -> None:
        self._algorithm.after_rollout(first_step)
        self._update_if_warm(first_step)

    def _update_if_warm(self, first_step: int) -> None:
        if not self._is_warming_up():
            settings = self.learner.settings
            count = settings.gradient_steps if settings.gradient_steps >= 0 else self.clock.steps - first_step
            self._update(count, settings.batch_size)

    def _own_cycle(self, progress: RolloutProgress) -> Cycle | None:
        learner, algorithm, (count, unit) = self.learner, self._algorithm, self._period
        if type(self) is not ReplayFeed or unit != "step" or self._is_warming_up():
            return None
        self._sampler.act_with(self._explorer)
        steps, reads = self.sampler.steps_stage(count, increment(progress, "taken"))
        reads += attributes(self, "_replay", "_draws", "_is_warm")
        sampling = [functools.partial(operator.methodcaller("before_rollout"), algorithm), *steps]
        if self._normalizes:
            sampling = [sampling[0], self._normalize_imported, *steps, self._note_normalized]
        learning = [
            assign(self.clock, "rollout", None),
            learner.schedules and self.sync,
            lambda: algorithm.after_rollout(progress.first_step),
            Routine(self._updating()).as_stage(lambda: self._update_if_warm(progress.first_step)),
        ]
        return Cycle(sampling, learning, reads)

    def _updating(self) -> list[Any] | None:
        """The stages of `_update_if_warm`, if the batches need no Python. They stop at once after an assignment."""
        learner, settings, draws = self.learner, self.learner.settings, self._get_draws()
        if learner.has_memory or self._raw_steps or settings.gradient_steps < 0:
            return None
        reader = draws.reader(settings.batch_size)
        if not reader.shares_memory:
            return None
        reads = attributes(learner, "settings") + attributes(self, "_draws") + resolving(self._algorithm, "update")
        update: Any = functools.partial(operator.methodcaller("update", reader.tensors), self._algorithm)
        if isinstance(tape := without_samples(self._algorithm.update), engine.Captured):
            key = next(key for key, each in learner.tapes.items() if each is tape)
            update, reads = stage_of(tape, reader.tensors), [*reads, functools.partial(learner.tapes.get, key)]
        step = [draws.drawing(reader), update, increment(self.clock, "n_updates")]
        if self._is_prioritized:
            step += self._prioritizing(reader, draws)
        self._set_horizon()
        varies = learner.schedules or self._is_prioritized
        steps = Routine(step).as_stage(times=settings.gradient_steps)
        return [Watch(reads).stage(), varies and self._set_horizon, steps]

    def _prioritizing(self, reader: Reader, draws: Draws) -> list[Any]:
        in_python = functools.partial(self._update_priorities, reader)
        if draws.prioritizing is None:
            return [in_python]
        errors, priorities = reader.tensors.extras[ERROR].numpy(), np.zeros(len(reader.last))
        add_floor = functools.partial(np.add, errors, np.float32(_PRIORITY_FLOOR), priorities)
        return [add_floor, *draws.prioritizing(reader.arrays.index, priorities, in_python)]

    def train(self, gradient_steps: int, batch_size: int) -> None:
        """Updates outside the course of `learn`, on what the replay holds."""
        self._catch_up()
        self._update(gradient_steps, batch_size)

    def train_on(self, arrays: Batch, update: Callable[[Batch], None]) -> None:
        """One update on a user's batch, which is copied to where the tapes read."""
        if self.learner.has_memory:
            raise SettingError("A policy with memory learns from sequences, which a sample lacks. Call train.")
        self._catch_up()
        reader = self._get_draws().reader(len(arrays.reward))
        reader.take(arrays)
        self._step(reader, update)

    def _catch_up(self) -> None:
        self.learner.notice_changes(is_thorough=False)
        self.sync()
        self._normalize_imported()

    def _set_horizon(self) -> None:
        settings, numbers, replay = self.learner.settings, self.learner.numbers, self.replay
        replay.n_steps, replay.gamma = settings.n_steps, numbers["gamma"]
        if settings.prioritized_replay:
            beta = numbers.get("prioritized_replay_beta")
            replay.beta = _RISING_BETA(self.clock.progress_remaining) if beta is None else beta

    def _update(self, count: int, batch_size: int) -> None:
        self._set_horizon()
        for _ in range(count):
            self._step(self._draw(batch_size), self._algorithm.update)

    def _step(self, reader: Reader, update: Callable[[Batch], None]) -> None:
        if self._raw_steps is not None:
            batch = reader.arrays
            self._raw_steps.normalize([batch.observation, batch.next_observation, *reader.surroundings()], batch.reward)
        update(reader.deliver())
        self.clock.n_updates += 1
        if self._is_prioritized:
            self._update_priorities(reader)

    def _draw(self, batch_size: int) -> Reader:
        draws, settings = self._draws or self._get_draws(), self.learner.settings
        if self.learner.has_memory:
            length = min(settings.sequence_length, batch_size)
            return draws.sequences(batch_size // length, length, settings.burn_in)
        return draws.batch(batch_size)

    def _update_priorities(self, reader: Reader) -> None:
        errors = reader.tensors.extras[ERROR].numpy(force=True)
        if np.isnan(errors).any():
            engine.raise_failed_checks()
            name = type(self._algorithm).__name__
            raise SettingError(f"For prioritized_replay, {name}.update must call batch.prioritize.")
        self.replay.update_priorities(*reader.priorities(errors + _PRIORITY_FLOOR))

    def log_count(self, iterations: int) -> int:
        return self.clock.episodes

    def _own_position(self) -> dict[str, Any]:
        warm_at = self.replay.store.written if self._is_warm else None
        return {"at_random": self.sampler.policy is self._random_policy, "warm_at": warm_at}

    def _go_to_own(self, position: dict[str, Any]) -> None:
        self.sampler.act_with(self._random_policy if position["at_random"] else self._explorer)
        self._is_warm = position["warm_at"] == self.replay.store.written
