"""The program of one worker process: steps its envs on request, and shares their arrays with the parent."""

import contextlib
import faulthandler
import mmap
import os
import pickle
import random
import signal
import traceback
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from paceline.envs.protocol import Envs
from paceline.envs.serial import SerialEnvs
from paceline.pools.lifetime import die_with
from paceline.spaces import Tree, map_tree

_ALIGNMENT = 64


class SharedArrays:
    """The arrays of a whole batch in one block of memory, laid out alike in every process."""

    def __init__(self, descriptor: int, envs: Envs, n_envs: int) -> None:
        def leaves(layout: Any) -> list[tuple[tuple[int, ...], Any]]:
            return [((n_envs, *leaf.shape), leaf.dtype) for leaf in layout.leaves.values()]

        observations, actions = envs.observation_layout, envs.action_layout
        kinds = [*leaves(observations) * 2, *leaves(actions), ((n_envs,), np.float64), *[((n_envs,), bool)] * 2]
        sizes = [
            -(-int(np.prod(shape)) * np.dtype(dtype).itemsize // _ALIGNMENT) * _ALIGNMENT for shape, dtype in kinds
        ]
        os.ftruncate(descriptor, sum(sizes))
        memory = mmap.mmap(descriptor, sum(sizes))
        offsets = np.cumsum([0, *sizes]).tolist()
        arrays = (
            np.ndarray(shape, dtype, memory, offset) for (shape, dtype), offset in zip(kinds, offsets, strict=False)
        )
        self.observation, self.next_observation = observations.nest(arrays), observations.nest(arrays)
        self.action: Tree = actions.nest(arrays)
        self.reward, self.terminated, self.truncated = arrays


class Worker:
    """Each public method is a request that the parent can send."""

    def __init__(self, memory: int) -> None:
        self._memory = memory

    def make(self, pickled_factories: bytes, first: int, n_envs: int, global_seed: int) -> tuple[Any, ...]:
        _seed_global_generators(global_seed)
        envs = self._envs = SerialEnvs([factory() for factory in pickle.loads(pickled_factories)])
        self._first, self._n_envs = first, n_envs
        return envs.observation_space, envs.action_space, envs.name, envs.recipe, envs.frame_stack

    def attach(self) -> None:
        envs, rows = self._envs, slice(self._first, self._first + self._envs.num_envs)
        shared, flatten = SharedArrays(self._memory, envs, self._n_envs), envs.observation_layout.flatten
        self._action = map_tree(lambda array: array[rows], shared.action)
        targets, sources = (
            [*flatten(each.observation), *flatten(each.next_observation), each.reward, each.terminated, each.truncated]
            for each in (shared, envs)
        )
        self._copies = [(target[rows], source) for target, source in zip(targets, sources, strict=True)]

    def _publish(self) -> None:
        for target, source in self._copies:
            target[...] = source

    def reset(self, seed: int | None) -> None:
        if seed is not None:
            _seed_global_generators(seed + self._first)
        self._envs.reset(None if seed is None else seed + self._first)
        self._publish()

    def step(self) -> tuple[list[int], list[dict[str, Any]]]:
        ended = self._envs.step(self._action)
        self._publish()
        return ended, [self._envs.info(i) for i in range(self._envs.num_envs)]

    def masks(self) -> list[tuple[Any, Any]]:
        """Each env's mask, and the last one of its previous episode."""
        return [(mask, self._envs.final_action_mask(i)) for i, mask in enumerate(self._envs.action_masks())]

    def snapshot(self) -> Any:
        return self._envs.snapshot()

    def restore(self, states: list[Any]) -> list[bool]:
        restored = self._envs.restore(states)
        self._publish()
        return restored

    def has_method(self, name: str) -> bool:
        return self._envs.method(name) is not None

    def call(self, name: str, *args: Any) -> Any:
        return self._envs.envs[0].get_wrapper_attr(name)(*args)

    def close(self) -> None:
        self._envs.close()


def _seed_global_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)


def main(socket: int, memory: int, stack_file: int, parent: int, parent_is_main_thread: int) -> None:
    die_with(parent, bool(parent_is_main_thread))
    signal.signal(signal.SIGTERM, lambda *_: None)  # the parent needs its workers for a last checkpoint
    faulthandler.enable(stack_file, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stack_file, all_threads=False)
    connection, worker = Connection(socket), Worker(memory)
    with contextlib.suppress(EOFError, ConnectionError):
        request = None
        while request != "close":
            request, *args = connection.recv()
            try:
                reply = pickle.dumps((True, getattr(worker, request)(*args)))
            except Exception:
                reply = pickle.dumps((False, traceback.format_exc()))
            connection.send_bytes(reply)
