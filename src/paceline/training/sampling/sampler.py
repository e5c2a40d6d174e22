"""The only code that steps environments."""

import array
import contextlib
import functools
import math
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from paceline import engine
from paceline.engine.driver import Routine, Stage
from paceline.envs import EnvLike, make_envs
from paceline.envs.image_layout import in_layout
from paceline.envs.masks import MaskWatcher
from paceline.envs.protocol import RawSteps, copy_info
from paceline.errors import EnvError, SettingError
from paceline.experience import Replay, Transition
from paceline.experience.situation import MASK, NEXT_MASK
from paceline.experience.store import Store, table
from paceline.policies import Policy
from paceline.reporting.episodes import Episode, is_monitored, success_in
from paceline.spaces import map_tree, require_same
from paceline.training.clock import Clock
from paceline.training.kinds import NONE, Either, Whole
from paceline.training.sampling.actors import StatisticsTracker, make_actor
from paceline.training.sampling.cells import Cell
from paceline.training.sampling.inspection import find_non_finite, numbers_in
from paceline.training.settings import convert

Listener = Callable[[list[Episode]], bool | None] | None
"""Gets the episodes that a step ended, and gives whether to stop sampling."""
# Python reads a plain number faster than a member of an enum.
_NEEDS_RESET, _TAKEN, _INFO_INTERVAL = map(int, (Cell.NEEDS_RESET, Cell.TAKEN, Cell.INFO_INTERVAL))


class StepProcessor:
    """Turns each step into the transition that is pushed. This one leaves it as it is."""

    def reset(self, env_index: int) -> None:
        """An env is about to take the first step of an episode."""

    def process(self, step: Transition) -> Transition | None:
        """`step` is the processor's to change or keep. None pushes nothing."""
        return step


class InfoRecord(NamedTuple):
    step: int
    env_index: int
    values: dict[str, float]


@dataclass(slots=True)
class Collection:
    """One call of `collect`."""

    on_step: Listener
    on_episodes: Listener
    last_episode: float
    is_over: bool


class Sampler:
    """Acts, steps the envs, and pushes the transitions to a buffer.

    Args:
        policy: A `Policy`, an object with SB3's `predict`, or a function from a batch of observations to actions.
        buffer: Anything with `add(transition)`, or a list. Its transitions are its own to keep.
        seed: Of the envs, and of a `Policy`'s random numbers.
        info_interval: Every so many steps, the numbers in each env's `info` go to `info_records`.
        history: How many `episodes` and `info_records` to keep. None keeps all.
        use_masking: Whether the policy gets the envs' action masks. By default, if it learned under masks.
        eager, cuda_graphs: As for `engine.capture`. The policy acts on its own device.
    """

    def __init__(
        self,
        env: EnvLike,
        policy: Any,
        buffer: Any = None,
        processor: StepProcessor | None = None,
        *,
        seed: int | None = None,
        deterministic: bool = False,
        info_interval: int | None = None,
        history: int | None = None,
        use_masking: bool | None = None,
        eager: bool = False,
        cuda_graphs: bool = False,
    ) -> None:
        self._cells = array.array("q", [0] * len(Cell))
        self.info_interval = info_interval
        envs = make_envs(env)
        self.envs = envs = in_layout(envs, policy.observation_space) if isinstance(policy, Policy) else envs
        self._clock = Clock(history, keeps_records=False)
        self.info_records: deque[InfoRecord] = deque(maxlen=history)
        self._tracker: StatisticsTracker | None = None
        self._masks: MaskWatcher | None = None
        self._use_masking = use_masking
        self._on_episode_start: Callable[[int, Any], None] | None = None
        self._raw_steps: RawSteps | None = None
        self._generator = engine.Generator(seed)
        self._deterministic = deterministic
        self._capture_options = {"generator": self._generator, "eager": eager, "cuda_graphs": cuda_graphs}
        # Hashed, so that the envs of neighbouring seeds share no stream.
        self._env_seed = None if seed is None else int(np.random.SeedSequence([seed, 1]).generate_state(1)[0] >> 2)
        self._cells[_NEEDS_RESET], self._has_monitor = True, is_monitored(envs)
        self._buffer, self._processor = buffer, processor
        self._routines: dict[bool, Routine] = {}
        self._collection = Collection(None, None, math.inf, True)
        self._announced_at: int | None = None
        self._ended: list[int] = []
        """The envs whose episode has ended in the step that is under way."""

        n, layout = envs.num_envs, envs.observation_layout
        observation, action, reward = layout.allocate(n), envs.action_layout.allocate(n), np.zeros(n, np.float32)
        self._live = Transition(
            observation, action, reward, envs.next_observation, envs.terminated, envs.truncated, np.arange(n)
        )
        """The step in progress, in arrays that are overwritten."""
        self._returns, self._lengths = np.zeros(n), np.zeros(n, np.int64)
        self.policy = policy
        self.reset_rate()

    @property
    def policy(self) -> Any:
        return self._policy

    @policy.setter
    def policy(self, policy: Any) -> None:
        envs, extras = self.envs, {}
        if isinstance(policy, Policy):
            require_same("env's observation", envs.observation_space, policy.observation_space)
            require_same("env's action", envs.action_space, policy.action_space)
            extras = policy.extras()
        self._live.extras = {name: np.zeros((envs.num_envs, *shape), dtype) for name, (shape, dtype) in extras.items()}
        if getattr(policy, "use_masking", False) if self._use_masking is None else self._use_masking:
            self._masks = self._masks or MaskWatcher(envs)
            self._live.extras |= {MASK: self._masks.current}
        else:
            self._masks = None
        self._actor = make_actor(policy, envs, self._live, self._deterministic, **self._capture_options)
        self._policy = policy
        self._lead()
        self._connect()

    def _lead(self) -> None:
        """In a game, has the seats that share this sampler's policy act by it. Another sampler may have led since."""
        eager = bool(self._capture_options["eager"])
        self.envs.company.follow(self._policy, self._deterministic, self._masks is not None, eager)

    @property
    def info_interval(self) -> int | None:
        return self._cells[_INFO_INTERVAL] or None

    @info_interval.setter
    def info_interval(self, steps: int | None) -> None:
        self._cells[_INFO_INTERVAL] = convert("info_interval", steps, Either(NONE, Whole(1))) or 0

    @property
    def buffer(self) -> Any:
        return self._buffer

    @buffer.setter
    def buffer(self, buffer: Any) -> None:
        self._buffer = buffer
        self._connect()

    @property
    def processor(self) -> StepProcessor | None:
        return self._processor

    @processor.setter
    def processor(self, processor: StepProcessor | None) -> None:
        self._processor = processor
        self._connect()

    def _connect(self) -> None:
        self._rewire()
        buffer = self._buffer
        store = buffer.store if isinstance(buffer, Replay) and type(buffer).add is Replay.add else buffer
        if self._masks:
            self._masks.needs_next = NEXT_MASK in store.extras if isinstance(store, Store) else buffer is not None
            self._live.extras.pop(NEXT_MASK, None)
            self._live.extras |= {NEXT_MASK: self._masks.next} if self._masks.needs_next else {}
        self._push: Stage | Callable[[], None] | None = self._push_copy
        if self._processor is not None or self._raw_steps is not None:
            return
        if isinstance(store, Store):
            self._push = store.attach(self._live, self.envs.stepped).as_stage()
        elif buffer is None:
            self._push = None

    def _push_copy(self) -> None:
        step = self.last_step()
        if not len(step):
            return
        if self._raw_steps is not None:
            self._raw_steps.unnormalize(step)
        pushed: Any = step
        if self._processor is not None:
            for env in step.env_index[self._lengths[step.env_index] == 1].tolist():
                self._processor.reset(env)
            pushed = self._processor.process(step)
        if pushed is not None and self._buffer is not None:
            (getattr(self._buffer, "add", None) or self._buffer.append)(pushed)

    def last_step(self) -> Transition:
        """A copy of the last step, without any env that only reset in it."""
        rows = np.flatnonzero(self.envs.stepped)
        step = self._live.take(rows)
        step.infos = [copy_info(self.envs.info(row)) for row in rows.tolist()]
        return step

    @property
    def episodes(self) -> deque[Episode]:
        return self._clock.recent

    @property
    def open_episodes(self) -> tuple[np.ndarray, np.ndarray]:
        """The return and length so far in each env."""
        return self._returns.copy(), self._lengths.copy()

    @property
    def steps_per_second(self) -> float:
        """Since `reset_rate`, counting only the time spent sampling."""
        seconds = self._clock.time_sampling.seconds - self._untimed_seconds
        return self._cells[Cell.TIMED_TRANSITIONS] / seconds if seconds > 0 else 0.0

    def reset_rate(self) -> None:
        self._cells[Cell.TIMED_TRANSITIONS], self._untimed_seconds = 0, self._clock.time_sampling.seconds

    def reset(self) -> None:
        """Drops the open episodes. The envs reset before the next step, and are seeded only the first time."""
        self._cells[_NEEDS_RESET], self._lengths[:] = True, 0

    def _cut(self, envs: list[int] | None = None) -> None:
        if isinstance(store := getattr(self._buffer, "store", self._buffer), Store):
            store.cut(envs)

    def _reset_now(self) -> None:
        self._cut()
        self._lead()
        self.envs.reset(self._env_seed)
        self._returns[:], self._lengths[:] = 0, 0
        self._ended.clear()
        self._env_seed = self._announced_at = None
        self._refuse_non_finite(after_reset=True)
        self._cells[_NEEDS_RESET] = False

    def step(self) -> Transition:
        """One step of every env. Gives it as it was before the processor saw it."""
        self.collect(1)
        return self.last_step()

    def collect(
        self,
        steps: int | None = None,
        episodes: int | None = None,
        on_step: Listener = None,
        on_episodes: Listener = None,
    ) -> int:
        """Steps all envs `steps` times, or until `episodes` more have ended. Gives the steps taken.

        `on_step` is called after each step with the episodes that ended in it, and `on_episodes`
        only if any did. Either can stop the collection by returning True.
        """
        if steps is None and episodes is None and not (on_step or on_episodes):
            raise SettingError("collect needs a number of steps or of episodes.")
        clock, cells, outer = self._clock, self._cells, self._collection
        last_episode = math.inf if episodes is None else clock.episodes + episodes
        self._collection = collection = Collection(on_step, on_episodes, last_episode, episodes == 0)
        first, start = cells[_TAKEN], time.perf_counter_ns()
        last = sys.maxsize if steps is None else first + math.ceil(min(steps, sys.maxsize - first))
        try:
            while cells[_TAKEN] < last and not collection.is_over and clock.steps < clock.pause_at:
                if cells[_NEEDS_RESET]:
                    self._reset_now()
                routine = self._routines.get(on_step is not None) or self._wire(on_step is not None)
                routine.repeat(last - cells[_TAKEN])
        finally:
            self._collection = outer
            clock.time_sampling.add_since(start)
        return cells[_TAKEN] - first

    def _wire(self, has_step_hook: bool) -> Routine:
        """The stages of one step. Each kernel leaves to Python what is rare."""
        from paceline.training.sampling import kernels

        envs, live, masks, clock, ended = self.envs, self._live, self._masks, self._clock, self._ended
        cells, flatten = np.frombuffer(self._cells, np.int64), envs.observation_layout.flatten
        pairs = zip(flatten(live.observation), flatten(envs.observation), strict=True)
        copies = table((target, source, source.nbytes) for target, source in pairs)
        floats = [x for x in (*flatten(envs.next_observation), *flatten(envs.observation)) if x.dtype.kind == "f"]
        checked = table((x, x.size, x.itemsize) for x in floats).reshape(-1, 3)
        counted = cells, envs.reward, envs.stepped, live.reward, self._returns, self._lengths, checked
        stages = [
            Stage(None, kernels.start_step, (cells, self._cells[Cell.WIRING], clock, "steps", "pause_at", copies)),
            self._on_episode_start and Stage(self._announce_episodes, can_stop=True),
            self._tracker and self._tracker.stage(),
            masks and masks.before_step,
            self._actor.stage(),
            *self._clock.time_in_envs.around(envs.stage(live.action, ended)),
            Stage(self._refuse_non_finite, kernels.count_step, counted),
            masks and masks.needs_next and functools.partial(masks.after_step, ended),
            self._push,
            Stage(self._finish_step, kernels.finish_step, (cells, clock, "steps", ended, has_step_hook), can_stop=True),
        ]
        self._routines[has_step_hook] = Routine(stages)
        return self._routines[has_step_hook]

    def _rewire(self) -> None:
        """From the next step on, even within `collect`."""
        self._routines.clear()
        self._cells[Cell.WIRING] += 1

    def _finish_step(self) -> bool:
        """Gives whether to stop."""
        cells, ended, collection, finished = self._cells, self._ended, self._collection, []
        if cells[_INFO_INTERVAL] and self._clock.steps % cells[_INFO_INTERVAL] < cells[Cell.TRANSITIONS]:
            self._record_infos()
        hook = collection.on_step
        if ended:
            finished, hook = [*filter(None, map(self._finish_episode, ended))], hook or collection.on_episodes
            ended.clear()
        cells[_NEEDS_RESET] = False
        if hook:
            start = time.perf_counter_ns()
            collection.is_over = bool(hook(finished))
            self._clock.time_sampling.nanoseconds[0] -= time.perf_counter_ns() - start
        collection.is_over |= self._clock.episodes >= collection.last_episode
        return collection.is_over

    def _announce_episodes(self) -> bool:
        """Gives whether to start the step anew, since the listener has changed the policy or the buffer."""
        listener, wiring, taken = self._on_episode_start, self._cells[Cell.WIRING], self._cells[_TAKEN]
        if not listener or 0 not in self._lengths.tolist() or self._announced_at == taken:
            return False
        self._announced_at = taken
        for env in np.flatnonzero((self._lengths == 0) & ~self.envs.only_resetting).tolist():
            listener(env, map_tree(lambda part: part[env].copy(), self._live.observation))  # noqa: B023
        self._cells[_NEEDS_RESET] = is_same = self._cells[Cell.WIRING] == wiring
        return not is_same

    def _finish_episode(self, env: int) -> Episode | None:
        """None if only a life was lost."""
        info = self.envs.info(env)
        ends = self.envs.terminated.item(env), self.envs.truncated.item(env)
        episode = Episode(self._returns.item(env), self._lengths.item(env), env, *ends, success_in(info))
        self._returns[env] = self._lengths[env] = 0
        return self._clock.add(episode, info, self._has_monitor)

    def _record_infos(self) -> None:
        for env in np.flatnonzero(self.envs.stepped).tolist():
            self.info_records.append(InfoRecord(self._clock.steps, env, numbers_in(self.envs.info(env))))

    def _refuse_non_finite(self, after_reset: bool = False) -> None:
        if complaint := find_non_finite(self.envs, None if after_reset else self._live.reward, self._lengths):
            raise EnvError(
                f"{complaint}, after {self._clock.steps:,} steps in all. Nothing was learned from it. "
                "Make the env give finite numbers."
            )

    def state_dict(self) -> dict[str, Any]:
        """What `load_state_dict` needs to go on with the open episodes."""
        state = {"generator": self._generator.state_dict(), "env_seed": self._env_seed}
        if self._cells[_NEEDS_RESET]:
            return state | {"cut": np.flatnonzero(self._lengths).tolist()}
        with self._arrays() as arrays:
            return state | {"envs": self.envs.snapshot(), "arrays": map_tree(np.copy, arrays)}

    def load_state_dict(self, state: dict[str, Any]) -> list[int]:
        """Gives the envs whose episode couldn't be repeated. Theirs are cut, and they start anew."""
        self._generator.load_state_dict(map_tree(torch.as_tensor, state["generator"]))
        self._cells[_NEEDS_RESET], envs = True, self.envs
        if "arrays" not in state:
            self._env_seed = state["env_seed"]
            return list(state.get("cut", []))
        if len(state["envs"] or ()) != envs.num_envs or envs.snapshot() is None:
            return list(range(envs.num_envs))
        lost = [env for env, restored in enumerate(envs.restore(state["envs"])) if not restored]
        with self._arrays() as arrays:
            for name, target in arrays.items():
                saved = state["arrays"].get(name)
                target[...] = saved if np.shape(saved) == target.shape else 0
                target[lost] = 0
        self._cut(lost)
        self._ended.clear()
        self._env_seed, self._cells[_NEEDS_RESET] = None, False
        return lost

    @contextlib.contextmanager
    def _arrays(self) -> Iterator[dict[str, np.ndarray]]:
        """All that passes from one step to the next, besides the observation. Each has a row for each env."""
        envs = self.envs
        flags = {"terminated": envs.terminated, "truncated": envs.truncated, "stepped": envs.stepped}
        counts = {"returns": self._returns, "lengths": self._lengths, "reward": self._live.reward}
        with contextlib.ExitStack() as stack:
            memories = [stack.enter_context(each.memory()) for each in (self._actor, self._tracker) if each]
            yield counts | flags | {name: part for memory in memories for name, part in memory.items()}
