"""Compiled envs as a Gymnasium vector env."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from paceline.envs.compiled import seat as orders
from paceline.envs.compiled.infos import InfoTable
from paceline.envs.compiled.seat import Seat
from paceline.envs.compiled.seats import Seats
from paceline.envs.compiled.trial import Trial, pass_over_checks
from paceline.envs.serial import SerialEnvs
from paceline.errors import EnvError, SpaceError
from paceline.spaces import Tree, map_tree

_ORDERS = {
    AutoresetMode.DISABLED: orders.STEP,
    AutoresetMode.SAME_STEP: orders.STEP_AND_RESET,
    AutoresetMode.NEXT_STEP: orders.STEP_OR_RESET,
}


class CompiledVectorEnv(SyncVectorEnv):
    """What it inherits, such as `get_attr` and `render`, works on the envs, which are brought up to date if touched."""

    is_compiled = True

    def __init__(self, env_fns: Sequence[Callable[[], gym.Env]], autoreset_mode: Any, threads: int) -> None:
        self._seats: Any = None
        super().__init__(env_fns, autoreset_mode=autoreset_mode)
        self._batch, self._threads, self._order = SerialEnvs(self.envs), threads, _ORDERS[self.autoreset_mode]
        trial = Trial(self.envs[0])
        self._infos, self._final_infos = (InfoTable(trial.infos, self.num_envs) for _ in range(2))
        machine = trial.compile(lambda seat, *_: self._equip(seat, 0), with_masks=False)
        self._forget_infos()
        self._everyone = np.ones(self.num_envs, bool)
        self._seats = Seats(self._batch, self._equip)
        self._seats.machine = machine
        self._seat_anew()

    @property
    def envs(self) -> list[gym.Env]:
        return self._envs

    @envs.setter
    def envs(self, envs: list[gym.Env]) -> None:
        self._envs = envs
        if self._seats is not None:
            self._seat_anew()

    def _seat_anew(self) -> None:
        self._seated = [*self._envs]
        self._seats.fill(self._envs, threads=self._threads)

    def _equip(self, seat: Seat, i: int) -> None:
        pass_over_checks(seat.env)
        seat.columns = self._infos.rows(i)
        seat.final_columns = self._final_infos.rows(i) if self._order == orders.STEP_AND_RESET else None

    def _forget_infos(self) -> None:
        self._infos.clear()
        self._final_infos.clear()

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Tree, dict[str, Any]]:
        batch, chosen = self._batch, (options or {}).get("reset_mask", self._everyone)
        is_mask = (
            type(chosen) is np.ndarray and (chosen.shape, chosen.dtype) == ((self.num_envs,), bool) and chosen.any()
        )
        if seed is None and options is not None and options.keys() == {"reset_mask"} and is_mask:
            self._seats.is_chosen[:] = options.pop("reset_mask")
            self._give(orders.RESET_IF_CHOSEN)
            return map_tree(np.copy, batch.observation), self._infos.drain(self._latest_info, self._add_info, chosen)
        rows = range(self.num_envs)
        self._env_obs = [_row(batch.observation, i) for i in rows]
        observation, infos = super().reset(seed=seed, options=options)
        batch.observation_layout.copy(batch.observation, observation)
        batch.terminated[chosen] = batch.truncated[chosen] = False
        self._seat_anew()
        return observation, infos

    def step(self, actions: Any) -> tuple[Tree, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        batch, target = self._batch, self._seats.action
        if self._order == orders.STEP and (batch.terminated | batch.truncated).any():
            raise EnvError("An episode has ended, and autoreset is disabled. Call reset with a reset_mask first.")
        if type(actions) is np.ndarray is type(target) and (actions.dtype, actions.shape) == (
            target.dtype,
            target.shape,
        ):
            target[...] = actions
        else:
            self._take(actions)
        self._give(self._order)
        infos = self._infos.drain(self._latest_info, self._add_info, self._everyone)
        if self._order == orders.STEP_AND_RESET and (ended := batch.terminated | batch.truncated).any():
            infos |= self._endings(ended)
        observation = map_tree(np.ndarray.copy, batch.observation)
        return observation, batch.reward.copy(), batch.terminated.copy(), batch.truncated.copy(), infos

    def _give(self, order: int) -> None:
        if self._envs != self._seated:
            self._seat_anew()
        try:
            self._seats.give(order)
        except BaseException:
            self._forget_infos()
            raise

    def _take(self, actions: Any) -> None:
        """The envs get actions of the dtype that they are given in, as they would in Python."""
        layout = self._batch.action_layout
        given, targets = [*map(np.asarray, layout.flatten(actions))], layout.flatten(self._seats.action)
        for name, part, target in zip(layout.leaves, given, targets, strict=True):
            if part.shape != target.shape or part.dtype.kind not in "biuf":
                raise SpaceError(f"{name} must be numbers of shape {target.shape}, not {part!r:.200}.")
        if [part.dtype for part in given] != [target.dtype for target in targets]:
            self._seats.action = layout.nest(targets := [np.zeros(part.shape, part.dtype) for part in given])
            self._seat_anew()
        for part, target in zip(given, targets, strict=True):
            target[...] = part

    def _latest_info(self, i: int) -> dict[str, Any]:
        first = self._seats.machine.read(i, "first_info")
        return self._seats.machine.read(i, "info") if first is None else first

    def _endings(self, ended: np.ndarray) -> dict[str, Any]:
        finals = np.full(self.num_envs, None, object)
        for i in ended.nonzero()[0].tolist():
            finals[i] = _row(self._batch.next_observation, i)
        infos = self._final_infos.drain(functools.partial(self._seats.machine.read, name="info"), self._add_info, ended)
        return {"final_obs": finals, "_final_obs": ended, "final_info": infos, "_final_info": ended.copy()}

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Masks are asked for at every step, so those don't go through Python."""
        machine = self._seats.machine
        if name != "action_masks" or args or kwargs or machine.read(0, "mask_method") is None:
            return super().call(name, *args, **kwargs)
        self._give(orders.FIND_MASK)
        return tuple(machine.read(i, "mask") for i in range(self.num_envs))

    def env_method(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """SB3's name for `call`."""
        return self.call(name, *args, **kwargs)


def _row(tree: Tree, i: int) -> Tree:
    return map_tree(lambda part: part[i].copy(), tree)
