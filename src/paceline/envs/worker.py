"""The program of one worker process: steps its envs on request, and shares their arrays with the parent."""

import contextlib
import faulthandler
import math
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
from paceline.spaces import Tree, map_tree

_ALIGNMENT = 64


class SharedArrays:
    """The arrays of a whole batch in one block of memory, laid out alike in every process."""

    def __init__(self, descriptor: int, envs: Envs, n_envs: int) -> None:
        observations, actions = envs.observation_layout, envs.action_layout
        leaves = [*observations.leaves.values(), *observations.leaves.values(), *actions.leaves.values()]
        kinds: list[tuple[Any, Any]] = [((n_envs, *leaf.shape), leaf.dtype) for leaf in leaves]
        kinds += [((n_envs,), dtype) for dtype in (np.float64, bool, bool)]
        offsets, size = [], 0
        for shape, dtype in kinds:
            offsets.append(size)
            size += math.ceil(math.prod(shape) * np.dtype(dtype).itemsize / _ALIGNMENT) * _ALIGNMENT
        os.ftruncate(descriptor, size)
        memory = mmap.mmap(descriptor, size)
        arrays = (np.ndarray(*kind, memory, offset) for kind, offset in zip(kinds, offsets, strict=True))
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
    np.random.seed(seed % 2**32)


def main(connection: Connection, memory: int, stack_file: int) -> None:
    """`memory` is the shared block, and `stack_file` gets the traceback of a crash or a hang."""
    signal.signal(signal.SIGTERM, lambda *_: None)  # the parent needs its workers for a last checkpoint
    faulthandler.enable(stack_file, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stack_file, all_threads=False)
    worker = Worker(memory)
    with contextlib.suppress(EOFError, ConnectionError):
        request = None
        while request != "close":
            request, *args = connection.recv()
            try:
                reply = pickle.dumps((True, getattr(worker, request)(*args)))
            except Exception:
                reply = pickle.dumps((False, traceback.format_exc()))
            connection.send_bytes(reply)
