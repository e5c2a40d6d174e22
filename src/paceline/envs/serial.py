"""Ordinary Gymnasium environments, stepped one after another."""

import functools
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, NoReturn

import gymnasium as gym
import numpy as np

from paceline.envs.intake import KNOWN, Intake
from paceline.envs.journal import MAX_ACTION_BYTES, Journal
from paceline.envs.protocol import Envs, as_number, copy_info, write_part
from paceline.envs.recipe import recipe_of
from paceline.errors import EnvError
from paceline.spaces import Tree, require_same


class SerialEnvs(Envs):
    def __init__(self, envs: Sequence[gym.Env]) -> None:
        first = envs[0]
        name = first.spec.id if first.spec else type(first.unwrapped).__name__
        for kind in ("observation", "action"):
            if not hasattr(first, f"{kind}_space"):
                raise EnvError(f"{name} has no {kind}_space. Set it in __init__.")
            for env in envs[1:]:
                require_same(kind, getattr(env, f"{kind}_space"), getattr(first, f"{kind}_space"))
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise EnvError(f"The same {name} object is in the batch twice. The factory must make a new env each time.")
        super().__init__(len(envs), first.observation_space, first.action_space, name)
        self.envs = list(envs)
        self.recipe = recipe_of(first)
        self.frame_stack = frame_stack_of(first)
        self.journals = [Journal(env, owns_global_generators=len(envs) == 1) for env in envs]
        self._infos: list[dict[str, Any]] = [{} for _ in envs]
        self._first_infos: list[dict[str, Any] | None] = [None] * len(envs)
        self._mask_methods: list[Callable[[], Any] | None] | None = None
        self._final_masks: list[Any] = [None] * len(envs)
        layout = self.observation_layout
        forms = [_plain_form(leaf) for leaf in layout.leaves.values()]
        arrays = map(layout.flatten, (self.observation, self.next_observation))
        self._leaves = [*zip(layout.leaves, forms, *arrays, strict=True)]
        self._plain = _plain_form(self.observation_space)

    def replace_envs(self, envs: Sequence[gym.Env]) -> None:
        """By the same envs under further wrappers."""
        self.envs = list(envs)

    def _reset(self, seed: int | None) -> None:
        for i in range(self.num_envs):
            self._start_episode(i, None if seed is None else seed + i)

    def _start_episode(self, i: int, seed: int | None = None) -> None:
        self.journals[i].before_reset(seed)
        result = self.envs[i].reset() if seed is None else self.envs[i].reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            refuse_reset(self.name)
        self._observe(i, result[0], is_first=True)
        self._first_infos[i] = result[1]

    def step(self, action: Tree) -> list[int]:
        self.stepped.fill(True)
        self.terminated.fill(False)
        self.truncated.fill(False)
        ended: list[int] = []
        for i, env in enumerate(self.envs):
            if len(trail := self.journals[i].actions) < MAX_ACTION_BYTES:
                for part in self.action_layout.flatten(action):
                    trail += part[i : i + 1].tobytes()
            result, self._first_infos[i] = env.step(self._action_of(action, i)), None
            self._take(ended, i, result)
        return ended

    def _action_of(self, action: Tree, i: int) -> Any:
        """A copy, since the env may keep or change it."""
        if type(action) is np.ndarray:
            return action[i] if action.ndim == 1 else action[i].copy()
        return self.action_layout.nest(part[i].copy() for part in self.action_layout.flatten(action))

    def stage(self, action: Tree, ended: list[int]) -> Any:
        """A kernel takes the place of the loop in `step`. It calls `_take` only for an ending or an unusual result."""
        from paceline.engine.driver import Stage  # not above, since workers do without PyTorch and Numba
        from paceline.envs.kernels import step_envs

        if getattr(self.step, "__func__", None) is not SerialEnvs.step:
            return super().stage(action, ended)
        rows, parts = range(self.num_envs), self.action_layout.flatten(action)
        actions: list[Callable[[], Any]] = [functools.partial(self._action_of, action, i) for i in rows]
        if type(action) is np.ndarray:  # the same, without a call of Python code
            actions = [action[i].copy if action.ndim > 1 else functools.partial(action.__getitem__, i) for i in rows]
        trails = [journal.actions for journal in self.journals]
        records = [[part[i : i + 1].data for part in parts] for i in rows]
        intake = Intake(self.observation_layout, (self.observation, self.next_observation))
        take = functools.partial(self._take, ended)
        objects = self, "envs", "step", actions, trails, records, self._infos, self._first_infos, take, intake
        flags = np.array([each.ctypes.data for each in (self.stepped, self.terminated, self.truncated)])
        return Stage(None, step_envs, (objects, MAX_ACTION_BYTES, self.reward, flags, intake.table, KNOWN))

    def _take(self, ended: list[int], i: int, result: Any) -> None:
        try:
            observation, self.reward[i], terminated, truncated, self._infos[i] = result
            terminated, truncated = bool(terminated), bool(truncated)
        except (TypeError, ValueError, RuntimeError):
            observation, terminated, truncated = self._unpack_unusual(i, result)
        self._observe(i, observation, is_first=False)
        if terminated or truncated:
            ended.append(i)
            self._finish_episode(i, terminated, truncated)

    def _observe(self, i: int, observation: Tree, is_first: bool) -> None:
        if type(observation) is np.ndarray and (observation.shape, observation.dtype) == self._plain:
            self.observation[i] = observation
            if not is_first:
                self.next_observation[i] = observation
            return
        for leaf, part in enumerate(self.observation_layout.flatten(observation)):
            name, form, current, following = self._leaves[leaf]
            if type(part) is np.ndarray and (part.shape, part.dtype) == form:
                current[i] = part
            else:
                write_part(self.observation_layout, self.name, name, current, i, part)
                part = current[i]
            if not is_first:
                following[i] = part

    def _finish_episode(self, i: int, terminated: bool, truncated: bool) -> None:
        self.terminated[i], self.truncated[i] = terminated, truncated
        self._infos[i] = copy_info(self._infos[i])
        if self._mask_methods and not terminated:
            self._final_masks[i] = deepcopy(self._mask(i))
        self._start_episode(i)

    def _unpack_unusual(self, i: int, result: Any) -> tuple[Tree, bool, bool]:
        """Takes a reward or flag that comes as an array or a tensor of one element."""
        try:
            observation, *numbers, self._infos[i] = result
            self.reward[i], terminated, truncated = map(as_number, numbers)
        except (TypeError, ValueError, RuntimeError):
            refuse_step(self.name, result)
        return observation, bool(terminated), bool(truncated)

    def info(self, index: int) -> dict[str, Any]:
        return self._infos[index]

    def first_info(self, index: int) -> dict[str, Any] | None:
        """That of a reset that no step has followed yet."""
        return self._first_infos[index]

    def keep_final_masks(self) -> None:
        self._mask_methods = [method_of(env, "action_masks") for env in self.envs]

    def action_masks(self) -> list[Any]:
        if self._mask_methods is None:
            self.keep_final_masks()
        return [self._mask(i) for i in range(self.num_envs)]

    def _mask(self, i: int) -> Any:
        if self._mask_methods and (method := self._mask_methods[i]) is not None:
            return method() if callable(method) else method
        first = self._first_infos[i]
        return (self._infos[i] if first is None else first).get("action_mask")

    def final_action_mask(self, index: int) -> Any:
        return self._final_masks[index]

    def snapshot(self) -> list[Any]:
        parts = self.observation_layout.flatten(self.observation)
        return [
            journal.state_dict() | {"observation": [part[i : i + 1].copy() for part in parts]}
            for i, journal in enumerate(self.journals)
        ]

    def restore(self, states: list[Any]) -> list[bool]:
        restored = [self._repeat_episode(i, state) for i, state in enumerate(states)]
        for i in np.flatnonzero(np.logical_not(restored)).tolist():
            self.journals[i].rewind(states[i])  # the failed attempt is no episode
            self._start_episode(i)
        return restored

    def _repeat_episode(self, i: int, state: dict[str, Any]) -> bool:
        journal, layout = self.journals[i], self.action_layout
        journal.rewind(state)
        if state["actions"] is None:
            return False
        self._start_episode(i, state["seed"])
        records = state["actions"].view([(name, leaf.dtype, leaf.shape) for name, leaf in layout.leaves.items()])
        for record in records:
            action = layout.nest(record[name].copy() for name in layout.leaves)
            observation, _, terminated, truncated, self._infos[i] = self.envs[i].step(action)
            self._first_infos[i] = None
            if terminated or truncated:
                return False
            self._write(self.observation, i, observation)
        journal.actions += state["actions"].tobytes()
        parts = zip(self.observation_layout.flatten(self.observation), state["observation"], strict=True)
        return all(np.array_equal(part[i : i + 1], saved) for part, saved in parts)

    def method(self, name: str) -> Callable[..., Any] | None:
        return method_of(self.envs[0], name)

    def close(self) -> None:
        for env in self.envs:
            env.close()


def refuse_reset(name: str) -> NoReturn:
    raise EnvError(f"{name}.reset must return (observation, info), as in Gymnasium.")


def refuse_step(name: str, result: Any) -> NoReturn:
    raise EnvError(
        f"{name}.step must return (observation, reward, terminated, truncated, info), "
        f"with one number for the reward. It returned {result!r:.200}"
    ) from None


def _plain_form(leaf: gym.Space) -> tuple[Any, ...] | None:
    """The shape and dtype of an array that needs no further check. A category always does."""
    return (leaf.shape, leaf.dtype) if isinstance(leaf, gym.spaces.Box | gym.spaces.MultiBinary) else None


def method_of(env: gym.Env, name: str) -> Callable[..., Any] | None:
    return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None


def frame_stack_of(env: gym.Env) -> int:
    while isinstance(env, gym.Wrapper) and not isinstance(env, gym.wrappers.FrameStackObservation):
        env = env.env
    return env.stack_size if isinstance(env, gym.wrappers.FrameStackObservation) else 1
