"""Slow environments, stepped in worker processes."""

import contextlib
import functools
import itertools
import os
import select
import signal
import tempfile
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import IO, Any

import cloudpickle
import gymnasium as gym
import numpy as np

from paceline.envs import worker
from paceline.envs.making import make_one
from paceline.envs.protocol import Envs
from paceline.errors import SettingError, WorkerError
from paceline.pools.processes import ChildProcess
from paceline.spaces import Tree, require_same

_SECONDS_TO_START, _SECONDS_TO_CLOSE = 300, 10
_MAX_RESTARTS_IN_A_ROW = 3


class _Process:
    """The worker of the envs in `rows`. Each `send` of a request is followed by one `receive`."""

    def __init__(self, rows: range, memory: int) -> None:
        self.rows = rows
        self._stack: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        on_main_thread = threading.current_thread() is threading.main_thread()
        self._child = ChildProcess(worker.main, [memory, self._stack.fileno()], thread_lasts=on_main_thread)
        self._connection = self._child.connection
        self._poll = select.poll()
        self._poll.register(self._connection, select.POLLIN)
        self._is_busy = False

    def send(self, *request: Any) -> None:
        if self._connection.closed:
            raise WorkerError("These envs have been closed, and their workers are gone. Make new ones.")
        if self._is_busy:  # an interrupted request's reply must not be taken for this one's
            self.receive(_SECONDS_TO_START)
        with contextlib.suppress(OSError):  # `receive` reports a dead worker
            self._connection.send(request)
        self._is_busy = True

    def receive(self, timeout: float | None) -> Any:
        deadline = None if timeout is None else time.monotonic() + timeout
        while not self._poll.poll(100) and self._child.is_alive:
            if deadline is not None and time.monotonic() > deadline:
                self._child.send_signal(signal.SIGUSR1)  # has it write down where it is
                time.sleep(0.2)
                raise self._failure(f"gave no answer within {timeout:g} s")
        self._is_busy = False
        try:
            if not self._poll.poll(0):
                raise EOFError
            succeeded, result = self._connection.recv()
        except (EOFError, OSError):
            raise self._failure(self._child.how_it_ended()) from None
        if not succeeded:
            raise WorkerError(f"The worker of {self._envs} raised an exception:\n\n{result}")
        return result

    @property
    def _envs(self) -> str:
        return f"env {self.rows[0]}" if len(self.rows) == 1 else f"envs {self.rows[0]} to {self.rows[-1]}"

    def _failure(self, what: str) -> WorkerError:
        self.kill()
        self._stack.seek(0)
        return WorkerError(
            f"The worker of {self._envs} {what}.\n\n{self._stack.read().decode(errors='replace')}".strip()
        )

    def kill(self) -> None:
        self._child.kill()
        self._is_busy = False

    def close(self) -> None:
        if self._child.is_alive and not self._is_busy:
            with contextlib.suppress(WorkerError):
                self.send("close")
                self.receive(_SECONDS_TO_CLOSE)
        self.kill()
        self._connection.close()
        self._stack.close()


def _close_all(processes: list[_Process], memory: IO[bytes]) -> None:
    for process in processes:
        process.close()
    memory.close()


class WorkerEnvs(Envs):
    """`n_envs` envs shared out among `n_workers` processes, with their arrays in shared memory.

    Args:
        env: An id or a function that makes an env, or a list with one function for each env.
        timeout: Seconds that a worker may take for one step or reset.
        restart: If a worker raises, dies or hangs in a step, start another and warn, where
            otherwise there is a `WorkerError`. Its open episodes are dropped.
    """

    def __init__(
        self,
        env: str | Callable[[], gym.Env] | Sequence[Callable[[], gym.Env]],
        n_envs: int | None = None,
        n_workers: int | None = None,
        *,
        timeout: float | None = 600,
        restart: bool = False,
    ) -> None:
        if os.name != "posix":
            raise SettingError("Worker processes need Linux or macOS. Use gymnasium.vector.AsyncVectorEnv here.")
        if n_envs is not None and n_envs < 1:
            raise SettingError(f"n_envs must be at least 1, not {n_envs}.")
        if timeout is not None and timeout <= 0:
            raise SettingError(f"timeout must be above 0, or None, not {timeout}.")
        source = _factory_for(env) if isinstance(env, str) else env
        self._factories = [source] * (n_envs or n_workers or 1) if callable(source) else list(source)
        count = len(self._factories)
        n_workers = min(count, os.cpu_count() or 1) if n_workers is None else n_workers
        if n_envs not in (None, count):
            raise SettingError(f"n_envs is {n_envs}, but the list has {count} functions. Leave it out.")
        if not 1 <= n_workers <= count:
            raise SettingError(f"{count} envs need from 1 to {count} workers, not {n_workers}.")
        self._timeout, self._restart = timeout, restart
        self._seed: int | None = None
        self._restarts = self._restarts_in_a_row = 0
        self._memory = _anonymous_file()
        self._processes: list[_Process] = []
        self._finalizer = weakref.finalize(self, _close_all, self._processes, self._memory)
        try:
            bounds = [count * i // n_workers for i in range(n_workers + 1)]
            self._processes += (self._start(range(*pair)) for pair in itertools.pairwise(bounds))
            descriptions = [process.receive(_SECONDS_TO_START) for process in self._processes]
            observation_space, action_space, name, recipe, frame_stack = descriptions[0]
            for other in descriptions[1:]:
                require_same("observation", other[0], observation_space)
                require_same("action", other[1], action_space)
            super().__init__(count, observation_space, action_space, name)
            self.recipe, shared = recipe, worker.SharedArrays(self._memory.fileno(), self, count)
            self.frame_stack = frame_stack
            self._masks: list[tuple[Any, Any]] = []
            self.observation, self.next_observation = shared.observation, shared.next_observation
            self.reward, self.terminated, self.truncated = shared.reward, shared.terminated, shared.truncated
            self._actions = self.action_layout.flatten(shared.action)
            self._infos: list[dict[str, Any]] = [{}] * count
            self._ask_all("attach")
        except BaseException:
            self.close()
            raise

    def _start(self, rows: range) -> _Process:
        process = _Process(rows, self._memory.fileno())
        factories = cloudpickle.dumps(self._factories[rows.start : rows.stop])
        process.send("make", factories, rows.start, len(self._factories), int.from_bytes(os.urandom(4)))
        return process

    def _ask_all(self, *request: Any) -> list[Any]:
        for process in self._processes:
            process.send(*request)
        return [process.receive(self._timeout) for process in self._processes]

    def _reset(self, seed: int | None) -> None:
        self._seed = self._seed if seed is None else seed
        self._ask_all("reset", seed)

    def step(self, action: Tree) -> list[int]:
        for target, part in zip(self._actions, self.action_layout.flatten(action), strict=True):
            target[...] = part
        for process in self._processes:
            process.send("step")
        self.stepped[:] = True
        ended, restarts = [], self._restarts
        for i, process in enumerate(self._processes):
            rows = process.rows
            try:
                its_ended, self._infos[rows.start : rows.stop] = process.receive(self._timeout)
                ended += [rows[env] for env in its_ended]
            except WorkerError as error:
                if not self._restart or self._restarts_in_a_row >= _MAX_RESTARTS_IN_A_ROW:
                    raise
                warnings.warn(f"{error}\nAnother worker takes over, with new episodes.", stacklevel=1)
                self._replace(i)
        self._restarts_in_a_row = self._restarts_in_a_row + 1 if self._restarts > restarts else 0
        return ended

    def _replace(self, i: int) -> None:
        rows = self._processes[i].rows
        self._processes[i].kill()
        self._processes[i].close()
        self._restarts += 1
        process = self._processes[i] = self._start(rows)
        process.receive(_SECONDS_TO_START)
        seed = None if self._seed is None else int(np.random.default_rng([self._seed, self._restarts]).integers(2**30))
        for request in [("attach",), ("reset", seed)]:
            process.send(*request)
            process.receive(self._timeout)
        self.stepped[rows.start : rows.stop] = False

    def info(self, index: int) -> dict[str, Any]:
        return self._infos[index]

    def action_masks(self) -> list[Any]:
        self._masks = [pair for pairs in self._ask_all("masks") for pair in pairs]
        return [mask for mask, _ in self._masks]

    def final_action_mask(self, index: int) -> Any:
        """It comes with `action_masks`, which must have been called since the step."""
        return self._masks[index][1]

    def snapshot(self) -> list[Any]:
        return [state for states in self._ask_all("snapshot") for state in states]

    def restore(self, states: list[Any]) -> list[bool]:
        for process in self._processes:
            process.send("restore", states[process.rows.start : process.rows.stop])
        return [restored for process in self._processes for restored in process.receive(None)]

    def method(self, name: str) -> Callable[..., Any] | None:
        def ask(*request: Any) -> Any:
            self._processes[0].send(*request)
            return self._processes[0].receive(self._timeout)

        return functools.partial(ask, "call", name) if ask("has_method", name) else None

    def close(self) -> None:
        self._finalizer()


def _factory_for(env_id: str) -> Callable[[], gym.Env]:
    """It works in a process where the id isn't registered. Making an env here first gives a clearer error."""
    with contextlib.closing(make_one(env_id)) as env:
        return functools.partial(gym.make, gym.spec(env.unwrapped.spec.id))


def _anonymous_file() -> IO[bytes]:
    """Memory with no name, so that nothing is left behind however the processes end."""
    return open(os.memfd_create("paceline"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()
