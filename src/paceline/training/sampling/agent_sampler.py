"""The sampler as a part of an agent."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from paceline import engine
from paceline.engine.driver import Routine, Stage
from paceline.engine.driver.stages import Read
from paceline.envs import Envs
from paceline.envs.masks import MaskWatcher
from paceline.envs.protocol import RawSteps
from paceline.experience import Transition
from paceline.policies import Policy
from paceline.training.clock import Clock
from paceline.training.learning.learner import Learner
from paceline.training.sampling.actors import StatisticsTracker
from paceline.training.sampling.cells import Cell
from paceline.training.sampling.sampler import Collection, Listener, Sampler

_INFO_RECORDS = 10_000


class AgentSampler(Sampler):
    """Counts on the agent's clock, and keeps the statistics of the learner's policy up to date."""

    def __init__(self, envs: Envs, learner: Learner, clock: Clock) -> None:
        # A seed that depends on the step count keeps a continued run from seeing its first episodes again.
        seed = int(learner.seed_for("sampler", clock.steps).generate_state(1, "uint64")[0])
        super().__init__(envs, learner.policy, seed=seed, history=_INFO_RECORDS, **learner.engine_options)
        self._learner, self._clock, self._chosen = learner, clock, self.policy
        if learner.settings.seed is None:
            self._env_seed = None  # the user may have seeded the envs
        self._track_statistics()
        self.reset_rate()

    @property
    def live(self) -> Transition:
        """The last step, in arrays that the next one overwrites."""
        return self._live

    @property
    def masks(self) -> MaskWatcher | None:
        return self._masks

    @property
    def raw_steps(self) -> RawSteps | None:
        return self._raw_steps

    @property
    def on_episode_start(self) -> Callable[[int, Any], None] | None:
        return self._on_episode_start

    @on_episode_start.setter
    def on_episode_start(self, listener: Callable[[int, Any], None] | None) -> None:
        was_heard, self._on_episode_start = self._on_episode_start is not None, listener
        if was_heard != (listener is not None):
            self._rewire()

    @property
    def has_users_policy(self) -> bool:
        """Whether a user has assigned `policy`, to act in place of the agent's."""
        return self._policy is not self._chosen and self._policy is not self._learner.policy

    @property
    def needs_reset(self) -> bool:
        """Also within a step, and after one that has failed."""
        return bool(self._cells[Cell.NEEDS_RESET])

    def steps_stage(self, count: int, after_each: Stage | None = None) -> tuple[list[Stage], list[Read]]:
        """The stages of `collect(count)` for use within `listening`, and what to watch for a change to them."""

        def stop() -> bool:
            self._clock.time_sampling.stop()
            return True

        step = self._routines.get(False) or self._wire(False)
        steps = Routine([step.as_stage(), after_each]).as_stage(stop, count)._replace(can_stop=True)
        return self._clock.time_sampling.around(steps), [functools.partial(self._routines.get, False)]

    @contextlib.contextmanager
    def listening(self, on_episodes: Listener) -> Iterator[None]:
        outer, self._collection = self._collection, Collection(None, on_episodes, math.inf, False)
        try:
            yield
        finally:
            self._collection = outer

    def note_episode_starts(self, target: np.ndarray) -> Callable[[], Any]:
        """A function that sets `target` to whether each env's next step is an episode's first."""
        return functools.partial(np.logical_not, self._lengths, target)

    def reset_if_due(self) -> None:
        """Does now the reset that the next step would start with, so that `envs.observation` can be read."""
        if self.needs_reset:
            self._reset_now()

    def act_with(self, behaviour: Policy) -> None:
        """Makes the feed's choice of how to act, unless a user has made one."""
        if self._policy is not behaviour and not self.has_users_policy:
            self.policy = self._chosen = behaviour

    def follow_learner(self) -> None:
        """After the learner's policy has been replaced or has grown. The buffer is for the feed to give again."""
        policy, carry = self._learner.policy, self._actor.carry
        is_same, self._buffer = self._policy is policy, None
        self.policy = self._chosen = policy
        for name, part in carry.items() if is_same else ():
            self._actor.carry[name].copy_(part)
        if not is_same:
            self._track_statistics()

    def _track_statistics(self) -> None:
        learner, self._tracker = self._learner, None
        if (normalizer := learner.policy.normalizer).is_active:
            options = learner.engine_options
            self._tracker = StatisticsTracker(normalizer, learner.now.gamma, self.envs, self._live, **options)
        self._rewire()

    def store_raw_steps(self) -> None:
        """Under a wrapper that normalises, has the buffer get the steps as they were before that."""
        self._raw_steps = self.envs.raw_steps()
        self._connect()

    def reseed(self) -> None:
        """Starts the random numbers anew from the learner's seed, and those of the envs at their next reset."""
        seed = self._learner.seed_for("sampler")
        self._generator.load_state_dict(engine.Generator(seed).state_dict())
        self._env_seed = int(seed.generate_state(1)[0] >> 2)

    def captured_functions(self) -> list[engine.Captured]:
        return [part.function for part in (self._actor, self._tracker) if part and part.function]
