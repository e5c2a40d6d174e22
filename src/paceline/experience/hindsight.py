"""Hindsight Experience Replay: Andrychowicz et al. (2017), https://arxiv.org/abs/1707.01495."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from gymnasium import Space, spaces

from paceline.envs import Envs
from paceline.errors import EnvError, SettingError, SpaceError, suggest
from paceline.experience.draws import Prioritized
from paceline.experience.energy import trajectory_energy
from paceline.experience.episodic import EpisodicReplay
from paceline.experience.reader import Reader

GoalFunction = Callable[[np.ndarray, np.ndarray, Any], Any]

_ACHIEVED = "observation.achieved_goal"
_STRATEGIES = ("future", "final", "episode")
_ENERGY_FLOOR = 1e-6  # so that there is something to draw while nothing has moved


class HerReplayBuffer(EpisodicReplay):
    """Replays most transitions as if their goal had been one that the episode achieved.

    Args:
        n_sampled_goal: Relabelled transitions in a batch for each unchanged one.
        goal_selection_strategy: The goal is achieved at or after the transition ("future"), at the
            episode's end ("final"), or anywhere in it ("episode"). An open episode counts as far as it goes.
        energy_based: Draws episodes in proportion to the work done on the achieved goal (Zhao and Tresp 2018).
        max_transition_energy: The most that one step adds to that.
        compute_reward, compute_terminated: Functions of (achieved goal, desired goal, info), with an
            empty info. An agent takes them from its env. Without the second, end flags stay as they were.
    """

    _REWRITTEN = ("observation.desired_goal",)

    def __init__(
        self,
        capacity: int,
        observation_space: Space,
        action_space: Space,
        n_envs: int = 1,
        *,
        n_sampled_goal: int = 4,
        goal_selection_strategy: str = "future",
        energy_based: bool = False,
        max_transition_energy: float = 0.5,
        compute_reward: GoalFunction | None = None,
        compute_terminated: GoalFunction | None = None,
        **options: Any,
    ) -> None:
        _check_goal_space(observation_space)
        strategy = str(getattr(goal_selection_strategy, "name", goal_selection_strategy)).lower()
        if strategy not in _STRATEGIES:
            raise SettingError(f"There is no goal_selection_strategy {strategy!r}. {suggest(strategy, _STRATEGIES)}")
        if not (n_sampled_goal >= 0 and max_transition_energy > 0):
            raise SettingError("n_sampled_goal must be at least 0, and max_transition_energy above 0.")
        if energy_based and (options.get("alpha") or not options.get("replace", True)):
            raise SettingError("energy_based sets the priorities itself. Turn off prioritised or distinct draws.")
        super().__init__(capacity, observation_space, action_space, n_envs, **options)
        self._own_options = {
            "n_sampled_goal": n_sampled_goal,
            "goal_selection_strategy": strategy,
            "energy_based": energy_based,
            "max_transition_energy": max_transition_energy,
        }
        self._choice = n_sampled_goal / (n_sampled_goal + 1), _STRATEGIES.index(strategy)
        self._energy_based = energy_based
        if energy_based:
            self._draw = Prioritized(self.store, self._stream, alpha=1.0, new_priority=_ENERGY_FLOOR)
            self.store.after_push.append(self._weigh_ended)
        self._given = compute_reward, compute_terminated
        self._use(compute_reward, compute_terminated)

    def _use(self, reward: GoalFunction | None, terminated: GoalFunction | None) -> None:
        self._reward = reward and _Batched(reward, "compute_reward")
        self._terminated = terminated and _Batched(terminated, "compute_terminated")

    def _connect(self, envs: Envs) -> None:
        reward = self._given[0] or envs.method("compute_reward")
        if reward is None:
            raise EnvError(f"Hindsight replay needs {envs.name} to have compute_reward(achieved, desired, info).")
        self._use(reward, self._given[1] or envs.method("compute_terminated"))

    def _weigh_ended(self) -> None:
        newest = self.store.slot_at(self.store.written - 1, self._envs)
        for slot in newest[self.store.is_filled(newest) & ~self._is_open()]:
            self._weigh_episode(slot)

    def _weigh_episode(self, slot: int) -> None:
        store = self.store
        _, (start,), (stop,) = self._span(np.array([slot]))
        slots = self._slots(slot % store.n_envs, start, stop)
        goals = np.concatenate([store.values(_ACHIEVED, slots[:1]), store.successors(_ACHIEVED, slots)])
        assert isinstance(self._draw, Prioritized)
        energy = trajectory_energy(goals, self._own_options["max_transition_energy"])
        self._draw.update(slots, np.full(len(slots), max(energy / len(slots), _ENERGY_FLOOR)))

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        if self._energy_based:
            slots = self.store.filled_slots()
            times, _, stops = self._span(slots)
            is_open = self._is_open()[slots % self.store.n_envs] & (stops == self.store.written)
            for slot in slots[(times == stops - 1) & ~is_open]:
                self._weigh_episode(slot)

    def _draw_sequences(self, count: int, length: int, burn_in: int = 0, readers: Any = None) -> NoReturn:
        raise SettingError(
            "Hindsight changes the goal of single transitions, which a policy with memory can't learn from. "
            "Stack frames instead, or use plain replay."
        )

    def _filling(self, reader: Reader) -> list[Any]:
        beta = np.zeros(1) if self._energy_based else self._numbers[2:]
        picking = self._draw.picking(reader.arrays.index, reader.arrays.weight, beta)
        reading = reader.read.as_stage(), reader.looking_ahead(self._numbers)
        picks = np.zeros((2, len(reader.last)), np.int64)
        return [*picking, *reading, functools.partial(self._relabel_share, reader, picks)]

    def _relabel_share(self, reader: Reader, picks: np.ndarray) -> None:
        if self._reward is None:
            raise SettingError("HerReplayBuffer needs compute_reward, unless an agent supplies its env's.")
        batch, episodes = reader.arrays, (self._episode_numbers, self._starts, self._stops, self.store.counters)
        # The transitions come in random order, so the first are as good as any.
        count = self._kernels.pick_goals(picks, batch.index, *episodes, self._stream, *self._choice)
        goals = self.store.successors(_ACHIEVED, picks[0, :count])
        if count:
            self._look_ahead(reader, goals, picks[1, :count])
        reader.read_successors()
        batch.observation["desired_goal"][:count] = batch.next_observation["desired_goal"][:count] = goals

    def _look_ahead(self, reader: Reader, goals: np.ndarray, steps_left: np.ndarray) -> None:
        """Works out the n steps of the first transitions again, under their new goals."""
        store, batch, count, gamma, n_steps = self.store, reader.arrays, len(goals), self.gamma, self.n_steps
        total, now = np.zeros(count), batch.index[:count]
        going: Any = slice(count)
        for step in range(1, n_steps + 1):
            achieved, desired = store.successors(_ACHIEVED, now), goals[going]
            total[going] += gamma ** (step - 1) * self._reward(achieved, desired)  # type: ignore[misc]
            ended = self._terminated(achieved, desired) > 0 if self._terminated else store.columns["terminated"][now]
            reader.last[going], batch.discount[going] = now, np.where(ended, 0.0, gamma**step)
            if step == n_steps or not (goes_on := ~ended & (step < steps_left[going])).any():
                break
            going, now = np.arange(count)[going][goes_on], store.after(now[goes_on])
        batch.reward[:count] = total


class _Batched:
    """A function of goals, called once a batch if that has proved to give the same as once a goal."""

    _CHECKED_BATCHES = 16

    def __init__(self, function: GoalFunction, name: str) -> None:
        self._function, self._name = function, name
        self._takes_batches, self._checks = True, 0

    def __call__(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        result = self._at_once(achieved, desired) if self._takes_batches else None
        if result is None or self._checks < self._CHECKED_BATCHES:
            self._checks += 1
            singly = self._one_by_one(achieved, desired)
            if result is None or not (singly is None or np.allclose(result, singly, rtol=1e-4, atol=1e-6)):
                self._takes_batches, result = False, singly
        if result is None or not np.isfinite(result).all():
            raise EnvError(f"{self._name} must give one finite number for each pair of goals.")
        return result

    def _at_once(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray | None:
        try:
            result = np.asarray(self._function(achieved, desired, np.array([{} for _ in achieved])), np.float64)
        except Exception:  # written for one goal; a true fault shows again there
            return None
        return result.reshape(-1) if result.shape in ((len(achieved),), (len(achieved), 1)) else None

    def _one_by_one(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray | None:
        try:
            return np.array(
                [np.asarray(self._function(a, d, {})).item() for a, d in zip(achieved, desired, strict=True)],
                np.float64,
            )
        except KeyError as error:
            raise EnvError(
                f"{self._name} wants info[{error}], but replay keeps no infos. Put it in the goal."
            ) from error
        except Exception:
            if self._at_once(achieved, desired) is None:
                raise
            return None  # written for batches only


def _check_goal_space(space: Space) -> None:
    parts = space.spaces if isinstance(space, spaces.Dict) else {}
    achieved, desired = parts.get("achieved_goal"), parts.get("desired_goal")
    if achieved is None or desired is None or achieved.shape is None or achieved.shape != desired.shape:
        raise SpaceError(f"Hindsight needs a Dict with an achieved_goal and a desired_goal of one shape, not {space}.")
