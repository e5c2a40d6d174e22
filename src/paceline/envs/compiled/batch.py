"""An agent's envs, stepped by compiled code within the driver."""

import functools
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from paceline.envs.compiled.seat import STEP_AND_RESET, Seat
from paceline.envs.compiled.seats import Seats
from paceline.envs.compiled.trail import Trail
from paceline.envs.compiled.trial import Trial, pass_over_checks
from paceline.envs.protocol import Envs
from paceline.envs.serial import SerialEnvs
from paceline.spaces import Tree
from paceline.translator import NotCompiled


def compile_in_place(envs: Envs, with_masks: bool, threads: int) -> None:
    """In place, since a VecEnv and its wrappers may already hold the batch. It is unchanged if this raises."""
    batch = envs.innermost()
    if isinstance(batch, CompiledEnvs) or getattr(
        getattr(getattr(batch, "env", None), "unwrapped", None), "is_compiled", False
    ):
        return
    if type(batch) is not SerialEnvs:
        raise NotCompiled(
            f"{envs.name} is a batch that steps itself, or in other processes, so it can't be compiled. Pass an id, a "
            "function that makes one env, or a DummyVecEnv, and use no workers."
        )
    machine = Trial(batch.envs[0]).compile(_equip_for_trial, with_masks)
    batch.__class__ = CompiledEnvs
    batch.begin(machine, threads)  # type: ignore[attr-defined]


def _equip_for_trial(seat: Seat, envs: SerialEnvs, seats: Seats) -> None:
    seat.trail = Trail(envs.journals[0], envs.action_layout.flatten(seat.rows.action))


class CompiledEnvs(SerialEnvs):
    """A reset of the whole batch stays in Python, and so does the repeating of episodes on resuming."""

    def begin(self, machine: Any, threads: int) -> None:
        self._seats, self._threads = Seats(self, self._equip), threads
        self._seats.machine = machine
        self._seats.keeps_final_mask[:] = self._mask_methods is not None
        self._seat_anew()

    def _equip(self, seat: Seat, i: int) -> None:
        pass_over_checks(seat.env)
        seat.trail = Trail(self.journals[i], self.action_layout.flatten(seat.rows.action))
        seat.info, seat.first_info = self._infos[i], self._first_infos[i]
        self._seats.has_info[i] = True

    def _seat_anew(self) -> None:
        self._seats.fill(self.envs, threads=self._threads)

    def _catch_up(self) -> None:
        """Brings the journals and the infos up to date."""
        for i, journal in enumerate(self.journals):
            seat = self._seats.machine.lend(i)
            seat.trail.give_to(journal)
            self._infos[i], self._first_infos[i] = seat.info, seat.first_info

    def replace_envs(self, envs: Sequence[gym.Env]) -> None:
        self._catch_up()
        super().replace_envs(envs)
        self._seat_anew()

    def _reset(self, seed: int | None) -> None:
        self._catch_up()
        super()._reset(seed)
        self._seat_anew()

    def snapshot(self) -> list[Any]:
        self._catch_up()
        return super().snapshot()

    def restore(self, states: list[Any]) -> list[bool]:
        self._catch_up()
        try:
            return super().restore(states)
        finally:
            self._seat_anew()

    def step(self, action: Tree) -> list[int]:
        self.action_layout.copy(self._seats.action, action)
        self.stepped.fill(True)
        self._seats.give(STEP_AND_RESET)
        return self._ended()

    def _ended(self) -> list[int]:
        return (self.terminated | self.truncated).nonzero()[0].tolist()

    def stage(self, action: Tree, ended: list[int]) -> Any:
        from paceline.engine.driver import Stage  # not above, since a VectorEnv does without PyTorch and Numba
        from paceline.envs.kernels import step_compiled

        flatten, machine = self.action_layout.flatten, self._seats.machine
        pairs = zip(flatten(self._seats.action), flatten(action), strict=True)
        copies = np.array([(to.ctypes.data, origin.ctypes.data, origin.nbytes) for to, origin in pairs], np.int64)
        arguments = machine.entry, copies, self.stepped, self.terminated, self.truncated, ended, action
        return Stage(functools.partial(self._finish, ended), step_compiled, arguments)

    def _finish(self, ended: list[int]) -> None:
        self._seats.machine.finish()
        ended += self._ended()

    def info(self, index: int) -> dict[str, Any]:
        return self._seats.machine.read(index, "info") if self._seats.has_info[index] else {}

    def first_info(self, index: int) -> dict[str, Any] | None:
        return self._seats.machine.read(index, "first_info")

    def keep_final_masks(self) -> None:
        self._seats.keeps_final_mask[:] = True

    def action_masks(self) -> list[Any]:
        return self._seats.masks()

    def final_action_mask(self, index: int) -> Any:
        return self._seats.machine.read(index, "final_mask")

    def close(self) -> None:
        self._seats.machine.lend_all()
        super().close()
