"""Algorithms that learn from replay."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from paceline import archive, extensions
from paceline.experience import Batch, Replay
from paceline.policies import ActionNoise
from paceline.policies.families.critics import trained_parameters
from paceline.training import kinds
from paceline.training.agent import Agent
from paceline.training.feeds.replay import UNDECORATED, ReplayFeed
from paceline.training.kinds import FIXED, NONE, Either, Instance, Number, Whole
from paceline.training.settings import Settings, convert

_REPLAY_CLASS = Either(NONE, kinds.Subclass((Replay, extensions.Buffer), "a subclass of Replay"))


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
    gradient_steps: Annotated[int, Whole(-1), kinds.REPEATS] = 1
    n_steps: kinds.Count = 1
    sequence_length: kinds.SequenceLength = 16
    """With memory, a batch is made of stretches of so many steps."""
    burn_in: Annotated[int, Whole(0, kinds.MAX_UNROLLED)] = 8
    """So many steps before each stretch only warm the memory up (Kapturowski et al. 2019)."""
    prioritized_replay: kinds.FixedFlag = False
    prioritized_replay_alpha: Annotated[float, Number(0, 10, above=True, varies=False), FIXED] = 0.6
    prioritized_replay_beta: Annotated[kinds.Scheduled | None, Either(NONE, Number(0, 1))] = None
    """None rises from 0.4 to 1, as in Schaul et al. (2016)."""
    replay_buffer_class: Annotated[type[Replay] | None, _REPLAY_CLASS, FIXED] = None
    replay_buffer_kwargs: Annotated[dict[str, Any] | None, kinds.KWARGS, FIXED] = None
    offline: kinds.Flag = False
    """Whether `learn` only updates on what the replay holds, with a cloning term. A step is then one update."""
    optimize_memory_usage: kinds.Flag = False
    """SB3's switch. Here each observation is stored once either way."""


@dataclass(frozen=True, kw_only=True, repr=False)
class ActorCriticSettings(OffPolicySettings):
    """With a learning rate of the critic's own, and action noise."""

    critic_learning_rate: kinds.OptionalWeight = None
    action_noise: Annotated[ActionNoise | None, Either(NONE, Instance(ActionNoise, "a paceline ActionNoise"))] = None


def takes_samples(update: Any) -> Callable[[Any, Batch], None]:
    """Lets an `update` be called by hand with the arrays that `Replay.sample` gives, and counts that as an update."""

    @functools.wraps(getattr(update, "func", update))
    def dispatch(self: "OffPolicyAgent", batch: Batch) -> None:
        if isinstance(batch.reward, np.ndarray):
            self._feed.train_on(batch, update.__get__(self))
        else:
            update.__get__(self)(batch)

    UNDECORATED[dispatch] = update
    return dispatch


@extensions.extensible
class OffPolicyAgent(Agent):
    """A subclass writes `update`, which takes one gradient step."""

    Settings = OffPolicySettings
    default_log_interval = 4
    _feed_class = ReplayFeed

    @property
    def _feed(self) -> Any:
        return self._parts.feed

    @property
    @extensions.wrapped
    def replay_buffer(self) -> Replay:
        return self._feed.replay

    @replay_buffer.setter
    def replay_buffer(self, replay: Replay) -> None:
        self._feed.replay = replay

    def update(self, batch: Batch) -> None:
        """For prioritised replay to work, it also calls `batch.prioritize`."""
        raise NotImplementedError

    def after_rollout(self, first_step: int) -> None:
        """A place for whatever is due every so many steps. The rollout began after `first_step`."""

    def add_actor_and_critic_optimizers(self) -> None:
        self.policy.actor.optimizer = self.add_optimizer("actor", lambda: self.policy.actor.parameters())
        self.policy.critic.optimizer = self.add_optimizer("critic", lambda: trained_parameters(self.policy))
        self.optimizers.use_rate("critic", "critic_learning_rate")

    @extensions.wrapped
    def train(self, gradient_steps: int = 1, batch_size: int | None = None) -> None:
        """Takes so many updates on what the replay holds, without stepping any env."""
        size = convert("batch_size", self.settings.batch_size if batch_size is None else batch_size, Whole(1))
        self._feed.train(convert("gradient_steps", gradient_steps, Whole(0)), size)

    def save_replay_buffer(self, path: archive.File) -> None:
        """A path without a suffix gets `.pkl`, as in SB3, though the file is no pickle."""
        self.replay_buffer.save(_with_pkl(path))

    @extensions.wrapped
    def load_replay_buffer(self, path: archive.File, truncate_last_traj: bool | None = None) -> None:
        """The file's open episodes are cut if the envs are in the middle of others, or as `truncate_last_traj` says."""
        named = _with_pkl(path)
        self.replay_buffer.restore(named if isinstance(named, Path) and named.is_file() else path)
        self._feed.note_restored_replay()
        in_others = self.envs and self.sampler.open_episodes[1].any()
        if in_others if truncate_last_traj is None else truncate_last_traj:
            self.replay_buffer.store.cut()
