"""Algorithms that learn from replay."""

import math
import os
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from paceline import archive, engine
from paceline.envs import Envs
from paceline.errors import SettingError, UnknownSettingError, suggest
from paceline.experience import Batch, Replay
from paceline.experience.batch import ERROR
from paceline.experience.reader import Reader
from paceline.experience.readers import Readers
from paceline.policies import ActionNoise, NoisyPolicy, Policy, RandomPolicy, recipes
from paceline.schedules import Schedule
from paceline.spaces import require_same
from paceline.training import kinds
from paceline.training.agent import Agent, Hook
from paceline.training.kinds import FIXED, NONE, Custom, Either, Instance, Number, Whole
from paceline.training.settings import Settings
from paceline.training.unnormalized import Unnormalized

_RISING_BETA = Schedule.linear(0.4, 1.0)
_SET_BY_THE_AGENT = ("gamma", "beta", "capacity", "observation_space", "action_space", "n_envs", "use_masking")
_PRIORITY_FLOOR = 1e-6  # so that no transition becomes impossible to draw


def _replay_class(value: Any) -> type[Replay]:
    for cls in recipes.descendants(Replay):
        if value is cls or value == cls.__name__:
            return cls
    raise kinds.Unacceptable


def _with_pkl(file: archive.File) -> archive.File:
    is_bare = isinstance(file, str | os.PathLike) and not Path(file).suffix
    return Path(f"{file}.pkl") if is_bare else file


@dataclass(frozen=True, kw_only=True, repr=False)
class OffPolicySettings(Settings):
    """What every algorithm with replay has. A subclass adds fields, or changes defaults."""

    buffer_size: Annotated[int, Whole(1), FIXED] = 1_000_000
    learning_starts: kinds.CountFromZero = 100
    batch_size: kinds.Count = 256
    tau: kinds.Fraction = 0.005
    train_freq: kinds.Frequency = 1
    gradient_steps: Annotated[int, Whole(-1)] = 1
    n_steps: kinds.Count = 1
    sequence_length: kinds.SequenceLength = 16
    """With memory, a batch is made of stretches of so many steps."""
    burn_in: Annotated[int, Whole(0, kinds.MAX_UNROLLED)] = 8
    """So many steps before each stretch only warm the memory up (Kapturowski et al. 2019)."""
    prioritized_replay: kinds.FixedFlag = False
    prioritized_replay_alpha: Annotated[float, Number(0, 10, above=True, varies=False), FIXED] = 0.6
    prioritized_replay_beta: Annotated[kinds.Scheduled | None, Either(NONE, Number(0, 1))] = None
    """None rises from 0.4 to 1, as in Schaul et al. (2016)."""
    replay_buffer_class: Annotated[
        type[Replay] | None, Either(NONE, Custom(_replay_class, "a subclass of Replay")), FIXED
    ] = None
    replay_buffer_kwargs: Annotated[dict[str, Any] | None, kinds.KWARGS, FIXED] = None
    optimize_memory_usage: kinds.Flag = False
    """SB3's switch. Here each observation is stored once either way."""


@dataclass(frozen=True, kw_only=True, repr=False)
class ActorCriticSettings(OffPolicySettings):
    """With a learning rate of the critic's own, and action noise."""

    critic_learning_rate: kinds.OptionalWeight = None
    action_noise: Annotated[ActionNoise | None, Either(NONE, Instance(ActionNoise, "a paceline ActionNoise"))] = None


class OffPolicyAgent(Agent):
    """A subclass writes `update`, which takes one gradient step."""

    Settings = OffPolicySettings
    default_log_interval = 4

    def update(self, batch: Batch) -> None:
        """For prioritised replay to work, it also calls `batch.prioritize`."""
        raise NotImplementedError

    def before_rollout(self) -> None:
        """A place to adjust exploration."""

    def after_rollout(self, first_step: int) -> None:
        """A place for whatever is due every so many steps. The rollout began after `first_step`."""

    def _meet(self, envs: Envs) -> None:
        """The depth of the envs' frame stack becomes a setting, so that a loaded agent's replay is as compact."""
        super()._meet(envs)
        settings, options = self.settings, self.settings.replay_buffer_kwargs or {}
        can_stack = "frame_stack" in recipes.keywords_of(settings.replay_buffer_class or Replay)
        if envs.frame_stack > 1 and can_stack and "frame_stack" not in options:
            self.settings = replace(settings, replay_buffer_kwargs=options | {"frame_stack": envs.frame_stack})

    def add_actor_and_critic_optimizers(self) -> None:
        actor, critic = self.policy.actor, self.policy.critic
        actor.optimizer = self.add_optimizer("actor", actor.parameters())
        group = {"params": critic.trained_parameters(), "setting": "critic_learning_rate"}
        critic.optimizer = self.add_optimizer("critic", [group])

    def _assemble(self, *args: Any) -> None:
        self._replay: Replay | None = None
        self._readers: Readers | None = None
        self._noise: ActionNoise | None = None
        self._explorer: Policy | None = None
        self._is_warm = False
        super()._assemble(*args)
        self._random_policy = RandomPolicy(self.observation_space, self.action_space).to(self._device)
        self._random_policy.use_masking = self.policy.use_masking

    @property
    def replay_buffer(self) -> Replay:
        """Made on first use, so that an agent that is only loaded to act needs no memory for it."""
        if self._replay is None:
            self._replay = self._make_replay()
        return self._replay

    @replay_buffer.setter
    def replay_buffer(self, replay: Replay) -> None:
        if not isinstance(replay, Replay):
            raise SettingError(
                f"replay_buffer must be a paceline.Replay, not {replay!r}. load_replay_buffer opens SB3's."
            )
        require_same("replay's observation", replay.observation_space, self.observation_space)
        require_same("replay's action", replay.action_space, self.action_space)
        replay.store.cut()
        self._replay, self._is_warm = replay, False
        if self._sampler:
            self._sampler.buffer = None
            self.configure()

    def _make_replay(self) -> Replay:
        settings = self.settings
        cls, options = settings.replay_buffer_class or Replay, settings.replay_buffer_kwargs or {}
        alpha = settings.prioritized_replay_alpha if settings.prioritized_replay else 0.0
        ours = {"n_steps": settings.n_steps, "alpha": alpha, "seed": self._seed_for("draws", self.num_timesteps)}
        ours |= {"use_masking": True} if self.policy.use_masking else {}
        known = recipes.keywords_of(cls) - {*ours, *_SET_BY_THE_AGENT}
        for name in options.keys() - known:
            raise UnknownSettingError(
                f"replay_buffer_kwargs can't hold {name!r} for {cls.__name__}. {suggest(name, known)}"
            )
        return cls(
            settings.buffer_size, self.observation_space, self.action_space, n_envs=self.n_envs, **ours, **options
        )

    def save_replay_buffer(self, path: archive.File) -> None:
        """A path without a suffix gets `.pkl`, as in SB3, though the file is no pickle."""
        self.replay_buffer.save(_with_pkl(path))

    def load_replay_buffer(self, path: archive.File, truncate_last_traj: bool | None = None) -> None:
        """The file's open episodes are cut if the envs are in the middle of others, or as `truncate_last_traj` says."""
        named = _with_pkl(path)
        self.replay_buffer.restore(named if isinstance(named, Path) and named.is_file() else path)
        in_others = self._sampler and self._sampler.open_episodes[1].any()
        if in_others if truncate_last_traj is None else truncate_last_traj:
            self.replay_buffer.store.cut()

    def configure(self) -> None:
        super().configure()
        settings = self.settings
        self._period = settings.train_freq if isinstance(settings.train_freq, tuple) else (settings.train_freq, "step")
        if sde := getattr(self.policy, "sde", None):
            rollout = self._period[0] if self._period[1] == "step" else math.inf
            sde.period = settings.sde_sample_freq if settings.sde_sample_freq > 0 else rollout
        noise = getattr(settings, "action_noise", None)
        if self._explorer is None or noise is not self._noise:
            self._noise, self._explorer = noise, self.policy if noise is None else NoisyPolicy(self.policy, noise)
        if self._sampler and self._sampler.buffer is None:
            if self.replay_buffer.store.n_envs != self.n_envs:
                old, self._replay = self.replay_buffer, self._make_replay()
                self._replay._take_over(old)
            self.replay_buffer._connect(self._sampler.envs)
            self._sampler.buffer = self.replay_buffer
            self._sampler.processor = self._sampler.processor or Unnormalized.for_sampler(self._sampler)
            if self._keeps_store_on_device and isinstance(self._sampler.processor, Unnormalized):
                raise SettingError(
                    "VecNormalize works on the host, so it rules out store_on_device. Use normalize=True in its place."
                )
            self._readers = self.replay_buffer._move_to(
                self._device, self._keeps_store_on_device, settings.prioritized_replay
            )

    def _is_warming_up(self) -> bool:
        """Whether it is too early to learn: also after loading without the replay, until that has filled again."""
        settings = self.settings
        if self.num_timesteps <= settings.learning_starts:
            return True
        if not self._is_warm:
            needed = min(settings.learning_starts, self.replay_buffer.capacity // 2)
            self._is_warm = len(self.replay_buffer) >= max(needed, 1)
        return not self._is_warm

    def _carry_on(self) -> None:
        super()._carry_on()
        if self.num_timesteps > self.settings.learning_starts and self._is_warming_up():
            warnings.warn(
                "The replay is nearly empty, so the policy gathers learning_starts steps before it learns again. "
                "Use save_replay_buffer and load_replay_buffer to go on without a pause.",
                stacklevel=3,
            )

    def _start_rollout(self) -> None:
        super()._start_rollout()
        settings = self.settings
        self._behave(self._tally.steps < settings.learning_starts and not getattr(settings, "use_sde_at_warmup", False))
        self.before_rollout()

    def _behave(self, at_random: bool) -> None:
        behaviour = self._random_policy if at_random else self._explorer
        if self.sampler.policy is not behaviour:
            self.sampler.policy = behaviour

    def _collect(self, on_step: Hook, on_episodes: Hook) -> bool:
        rollout, tally, (count, unit) = self._under_way, self._tally, self._period
        assert rollout is not None
        if unit == "step":
            rollout.taken += self.sampler.collect(count - rollout.taken, None, on_step, on_episodes)
            return rollout.taken >= count
        # An episode may never end, so the budget bounds it too.
        limit = None if self.budget.steps == math.inf else math.ceil((self.budget.steps - tally.steps) / self.n_envs)
        self.sampler.collect(limit, rollout.first_episode + count - tally.episodes, on_step, on_episodes)
        return tally.episodes >= rollout.first_episode + count or tally.steps >= self.budget.steps

    def _position(self) -> dict[str, Any]:
        warm_at = self.replay_buffer.store.written if self._is_warm else None
        return {"at_random": self.sampler.policy is self._random_policy, "warm_at": warm_at}

    def _take_position(self, position: dict[str, Any]) -> None:
        self._behave(position["at_random"])
        self._is_warm = position["warm_at"] == self.replay_buffer.store.written

    def _learn_from_rollout(self, first_step: int) -> None:
        self.after_rollout(first_step)
        if self._is_warming_up():
            return
        settings, replay, numbers = self.settings, self.replay_buffer, self.numbers
        replay.n_steps, replay.gamma = settings.n_steps, numbers["gamma"]
        if settings.prioritized_replay:
            beta = numbers.get("prioritized_replay_beta")
            replay.beta = _RISING_BETA(self.progress_remaining) if beta is None else beta
        for _ in range(settings.gradient_steps if settings.gradient_steps >= 0 else self.num_timesteps - first_step):
            reader = self._draw(replay)
            self.update(reader.deliver())
            self.n_updates += 1
            if settings.prioritized_replay:
                self._update_priorities(reader)

    def _draw(self, replay: Replay) -> Reader:
        settings = self.settings
        if self.policy._memory_plan:
            length = min(settings.sequence_length, settings.batch_size)
            count = settings.batch_size // length
            reader: Reader = replay._draw_sequences(count, length, settings.burn_in, self._readers)
        else:
            reader = replay._draw_batch(settings.batch_size, self._readers)
        if processor := self.sampler.processor:
            processor._after_draw(reader)
        return reader

    def _update_priorities(self, reader: Reader) -> None:
        errors = reader.tensors.extras[ERROR].numpy(force=True)
        if np.isnan(errors).any():
            engine.raise_failed_checks()
            raise SettingError(f"For prioritized_replay, {type(self).__name__}.update must call batch.prioritize.")
        self.replay_buffer.update_priorities(*reader.priorities(errors + _PRIORITY_FLOOR))

    def _log_count(self, iterations: int) -> int:
        return self._tally.episodes
