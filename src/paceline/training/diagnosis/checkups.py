"""Now and then, a look at what training has left lying around. It runs no network and draws no random number."""

import contextlib
import itertools
import logging
import math
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import nn

from paceline.experience import Replay
from paceline.experience.store import Store
from paceline.training.callbacks.base import QuietCallback
from paceline.training.diagnosis import faults
from paceline.training.diagnosis.case import Case
from paceline.training.diagnosis.columns import Columns
from paceline.training.diagnosis.record import Endings, Reading, Record, Returns
from paceline.training.feeds.rollout import RolloutFeed
from paceline.training.parts import AgentLike, Parts, session_of

LOGGER = logging.getLogger("paceline.diagnosis")

_CHECKUPS, _FIRST_GAP, _SHORTEST_USUAL_GAP = 16, 64, 500
_SAMPLES, _PICTURES = 256, 16
_KEPT_ACTIONS = 400
_MOST_LOOKS = 40
_NARROWEST_LAYER = 8
_SPREAD = np.arange(1, _SAMPLES + 1) * (math.sqrt(5) - 1) / 2 % 1
"""Even in (0, 1), and in step with no period that an env may have."""


@contextlib.contextmanager
def kept_quiet() -> Iterator[None]:
    """For runs side by side, whose findings would be mixed up. Their folders have them."""
    before, LOGGER.disabled = LOGGER.disabled, True
    try:
        yield
    finally:
        LOGGER.disabled = before


def record_of(parts: Parts, is_new_run: bool) -> Record:
    """What was seen of one env says nothing of another. Nor of a new copy in a new run, since that may be mended."""
    envs, log = parts.feed.sampler.envs, parts.log
    shapes = [leaf.shape for layout in (envs.observation_layout, envs.action_layout) for leaf in layout.leaves.values()]
    if log.checkups.env != (env := f"{envs.name} {shapes}") or (is_new_run and log.checked_envs() is not envs):
        log.checkups = Record(env, not parts.clock.n_updates, due=_FIRST_GAP)
    log.checked_envs = weakref.ref(envs)
    return log.checkups


class Checkups(QuietCallback):
    def __init__(self, parts: Parts, is_new_run: bool) -> None:
        self._parts, self._record, clock = parts, record_of(parts, is_new_run), parts.clock
        self._first_step = self._step = self._read_at = clock.steps
        self._episodes, self._totals = clock.episodes, parts.learner.metrics.totals()
        self._written = store.written if (store := self._store()) else 0
        self._biases: dict[str, np.ndarray] = {}
        envs = parts.feed.sampler.envs
        self._inputs, self._actions = Columns(envs.observation_layout), Columns(envs.action_layout)
        self._schedule(self._record)

    def on_interval(self, agent: AgentLike) -> None:
        record = self._catch_up()
        self._look_at_last_steps(record)
        if record.steps >= record.due:
            self._examine(record)
            self._conclude(record)
        self._schedule(record)

    def on_training_end(self, agent: AgentLike) -> None:
        record = self._catch_up()
        if session_of(agent).failure is None and self._step > self._first_step:
            if self._step - self._read_at > record.steps / (4 * _CHECKUPS):
                self._examine(record)
            self._conclude(record)

    def _catch_up(self) -> Record:
        record, steps = self._record, self._parts.clock.steps
        record.steps, self._step = record.steps + steps - self._step, steps
        return record

    def _schedule(self, record: Record) -> None:
        """An interval beyond the present step is due at just that step."""
        sampler, gap = self._parts.feed.sampler, record.due - record.steps
        if faults.looks_like_a_limit(record) and self._wants_last_steps(record.endings):
            record.endings.looks += 1
            waits = (record.endings.length - 2 - sampler.open_episodes[1]) % record.endings.length + 1
            gap = min(gap, int(waits.min()) * sampler.envs.num_envs)
        self.interval = self._step + max(gap, 1)

    def _wants_last_steps(self, endings: Endings) -> bool:
        wrapper = self._parts.feed.sampler.envs.normalization  # under which no value ever comes twice
        is_enough = endings.last_inputs.count >= 2 * faults.ENDINGS or endings.looks >= _MOST_LOOKS
        return not (is_enough or (wrapper and wrapper.of_observations))

    def _look_at_last_steps(self, record: Record) -> None:
        sampler, endings = self._parts.feed.sampler, record.endings
        if endings.looks and (are_last := sampler.open_episodes[1] == endings.length - 1).any():
            parts = sampler.envs.observation_layout.flatten(sampler.envs.observation)
            endings.last_inputs.add(_with_filled_cells(self._inputs.rows([part[are_last] for part in parts])))

    def _gap(self, record: Record) -> int:
        """It doubles at first, so that the untrained agent's episodes stand apart. A short rollout is seen whole."""
        clock, feed = self._parts.clock, self._parts.feed
        budget = clock.budget.steps - self._first_step
        usual = record.steps / 4 if budget == math.inf else max(budget, record.steps) / _CHECKUPS
        gap = int(min(record.steps, max(usual, _SHORTEST_USUAL_GAP) + len(record.readings)))
        if isinstance(feed, RolloutFeed) and (store := self._store()) and (size := store.length * store.n_envs) < gap:
            gap += -(gap + (clock.steps - clock.rollout.first_step if clock.rollout else 0)) % size
        return gap

    def _store(self) -> Store | None:
        buffer = self._parts.feed.sampler.buffer
        store = buffer.store if isinstance(buffer, Replay) else buffer
        return store if isinstance(store, Store) and len(store) else None

    def _examine(self, record: Record) -> None:
        clock, feed = self._parts.clock, self._parts.feed
        with np.errstate(all="ignore"):
            if store := self._store():
                self._sample(store, record)
            has_estimates = isinstance(feed, RolloutFeed) and clock.n_updates and store
            explained = feed.rollout.explained_variance() if has_estimates else math.nan  # type: ignore[attr-defined]
            record.readings.append(
                Reading(clock.n_updates, self._returns(record), self._means(), explained, *self._moves())
            )
        record.due, self._read_at = record.steps + self._gap(record), self._step

    def _sample(self, store: Store, record: Record) -> None:
        is_ring = not isinstance(self._parts.feed, RolloutFeed) and self._written <= store.written
        first, self._written = max(self._written * is_ring, store.written - store.length), store.written
        count, wanted = (store.written - first) * store.n_envs, _PICTURES if self._inputs.has_pictures else _SAMPLES
        picks = np.arange(count) if count <= wanted else (_SPREAD[:wanted] * count).astype(int)
        slots = store.slot_at(first + picks // store.n_envs, picks % store.n_envs)
        if not len(slots := slots[store.is_filled(slots)]):
            return
        inputs = self._inputs.rows([store.values(name, slots) for name in store.observations.leaves])
        record.inputs.add(inputs)
        record.is_binary = record.is_binary & ((inputs == 0) | (inputs == 1)).all(axis=0)
        if (endings := record.endings).last_inputs.count:
            endings.alike = endings.alike + (_with_filled_cells(inputs) == endings.last_inputs.low).sum(axis=0)
            endings.others += len(slots)
        record.rewards.add(store.columns["reward"][slots].astype(float))
        actions = self._actions.rows([store.columns[name][slots] for name in store.actions.leaves])
        record.actions.append(actions.astype(np.float32))
        while len(record.actions) > _CHECKUPS // 2 or sum(map(len, record.actions[1:])) > _KEPT_ACTIONS:
            del record.actions[0]

    def _returns(self, record: Record) -> Returns:
        clock = self._parts.clock
        episodes = [*itertools.islice(reversed(clock.recent), max(clock.episodes - self._episodes, 0))]
        self._episodes = clock.episodes
        record.returns.add(np.array([each.total_reward for each in episodes]))
        if (longest := max((each.length for each in episodes), default=0)) > record.endings.length:
            record.endings = Endings(longest)
        for each in (each for each in episodes if each.length == record.endings.length):
            record.endings.terminated += each.terminated and not each.truncated
            record.endings.truncated += each.truncated
        return Returns.of(episodes)

    def _means(self) -> dict[str, float]:
        before, self._totals = self._totals, self._parts.learner.metrics.totals()
        gains = {name: now - before.get(name, 0) for name, now in self._totals.items() if name in faults.METRICS}
        return {name: float(total / count) for name, (total, count) in gains.items() if count > 0}

    def _moves(self) -> tuple[float, float, str]:
        """A unit's bias moves whenever any gradient reaches the unit, so the biases tell enough, and are few."""
        layers = dict(_layers(self._parts.learner.policy))
        before, self._biases = self._biases, {name: x.bias.numpy(force=True).copy() for name, (x, _) in layers.items()}
        moves = {name: x - before[name] for name, x in self._biases.items() if len(before.get(name, ())) == len(x)}
        if not moves:
            return math.nan, math.nan, ""
        hidden = ((1 - np.count_nonzero(x) / len(x), name) for name, x in moves.items() if layers[name][1])
        every = np.concatenate([*moves.values()], dtype=float)
        return math.sqrt(every @ every / len(every)), *max(hidden, default=(math.nan, ""))

    def _conclude(self, record: Record) -> None:
        with np.errstate(all="ignore"):
            record.diagnosis = faults.diagnose(Case(record, self._parts, self._inputs, self._actions))
        for finding in (each for each in record.diagnosis.findings if each.kind not in record.said):
            record.said.append(finding.kind)
            LOGGER.warning("diagnosis: %s", finding.message)


def _with_filled_cells(rows: np.ndarray) -> np.ndarray:
    """On a board, their count tells the time."""
    return np.column_stack([rows, np.count_nonzero(rows, axis=1)])


def _layers(module: nn.Module, path: str = "policy") -> Iterator[tuple[str, tuple[Any, bool]]]:
    """The trained ones that have a bias, by name, each with whether it is a hidden one."""
    children = [*module.named_children()]
    for name, child in children:
        if not isinstance(child, nn.Linear | nn.Conv2d):
            yield from _layers(child, f"{path}.{name}")
        elif isinstance(child.bias, nn.Parameter) and child.bias.requires_grad and not nn.parameter.is_lazy(child.bias):
            is_followed = isinstance(module, nn.Sequential) and child is not children[-1][1]
            yield f"{path}.{name}", (child, is_followed and len(child.bias) >= _NARROWEST_LAYER)
