"""Times replay beside cpprb and Stable-Baselines3, and RandomAccessQueue beside a deque.

    python benchmarks/replay.py

One round appends one transition to a full buffer and draws 64 as arrays that the caller may keep.
A prioritised round also sets their priorities. Episodes are 200 steps long. A figure is the median
of several blocks of rounds, in which the libraries take turns. Run it when nothing else does.
"""

import itertools
import random
import statistics
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import cpprb
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from paceline import RandomAccessQueue, Replay
from paceline.common import buffers

BATCH, EPISODE, BLOCKS = 64, 200, 9
Round = Callable[[], Any]
CASES = [((17,), 6, capacity) for capacity in (10_000, 100_000, 1_000_000)]
CASES += [((3, 50, 20), 40, capacity) for capacity in (10_000, 100_000)]
PRIORITIES = np.random.default_rng(0).uniform(0.1, 2, BATCH)


def episode(shape: tuple[int, ...], actions: int) -> list[tuple[Any, ...]]:
    rng = np.random.default_rng(0)
    observations, action = rng.random((EPISODE + 1, *shape), np.float32), rng.random(actions, np.float32)
    return [(observations[t], action, 1.0, observations[t + 1], t == EPISODE - 1) for t in range(EPISODE)]


def filled_rounds(append: Callable[..., Any], draw: Round, steps: list[tuple[Any, ...]], capacity: int) -> Round:
    stream = itertools.cycle(steps)
    for step in itertools.islice(stream, capacity):
        append(*step)

    def one_round() -> None:
        append(*next(stream))
        draw()

    return one_round


def ours(shape: tuple[int, ...], actions: int, capacity: int, prioritized: bool) -> Round:
    replay = Replay(capacity, spaces.Box(0, 1, shape), spaces.Box(0, 1, (actions,)), alpha=0.6 * prioritized, seed=0)

    def draw() -> None:
        batch = replay.sample(BATCH)
        if prioritized:
            replay.update_priorities(batch.index, PRIORITIES)

    return filled_rounds(replay.append, draw, episode(shape, actions), capacity)


def with_cpprb(shape: tuple[int, ...], actions: int, capacity: int, prioritized: bool) -> Round:
    columns = {"obs": {"shape": shape}, "act": {"shape": actions}, "rew": {}, "next_obs": {"shape": shape}, "done": {}}
    buffer = (cpprb.PrioritizedReplayBuffer if prioritized else cpprb.ReplayBuffer)(capacity, columns)

    def append(observation: Any, action: Any, reward: float, successor: Any, ended: bool) -> None:
        buffer.add(obs=observation, act=action, rew=reward, next_obs=successor, done=ended)

    def draw() -> None:
        batch = buffer.sample(BATCH)
        if prioritized:
            buffer.update_priorities(batch["indexes"], PRIORITIES)

    return filled_rounds(append, draw, episode(shape, actions), capacity)


def with_sb3(shape: tuple[int, ...], actions: int, capacity: int, prioritized: bool, cls: Any = ReplayBuffer) -> Round:
    buffer, infos = cls(capacity, spaces.Box(0, 1, shape), spaces.Box(0, 1, (actions,)), device="cpu"), [{}]

    def append(observation: Any, action: Any, reward: Any, successor: Any, ended: Any) -> None:
        buffer.add(observation, successor, action, reward, ended, infos)

    steps = [tuple(np.array(part)[None] for part in step) for step in episode(shape, actions)]  # as a VecEnv gives them
    return filled_rounds(append, lambda: buffer.sample(BATCH), steps, capacity)


def microseconds(contenders: list[Round], rounds: int) -> list[float]:
    def block(one_round: Round) -> float:
        start = time.perf_counter()
        for _ in range(rounds):
            one_round()
        return (time.perf_counter() - start) / rounds * 1e6

    blocks = [[block(contender) for contender in contenders] for _ in range(BLOCKS)]
    return [statistics.median(times) for times in zip(*blocks, strict=True)]


def queue_rounds(length: int) -> list[Round]:
    queue, plain = RandomAccessQueue(range(length), maxlen=length), deque(range(length), maxlen=length)
    return [lambda: (queue.append(0), queue.sample(BATCH)), lambda: (plain.append(0), random.sample(plain, BATCH))]


def main() -> None:
    torch.set_num_threads(1)
    print("| Observation | Capacity | Draw | Paceline, µs | cpprb, µs | SB3, µs |\n|---|--:|---|--:|--:|--:|")
    for (shape, actions, capacity), prioritized in itertools.product(CASES, (False, True)):
        makers = [ours, with_cpprb] if prioritized else [ours, with_cpprb, with_sb3]  # SB3 has no priorities
        contenders = [make(shape, actions, capacity, prioritized) for make in makers]
        mine, *others = microseconds(contenders, rounds=2000 if len(shape) == 1 else 200)
        cells = [f"{time:.0f} ({time / mine:.1f}x)" for time in others] + [""] * prioritized
        draw = "prioritised" if prioritized else "uniform"
        print(f"| {'x'.join(map(str, shape))} | {capacity:,} | {draw} | {mine:.1f} | {' | '.join(cells)} |", flush=True)
        del contenders

    print("\n| Capacity | Paceline's ReplayBuffer, µs | SB3's, µs |\n|--:|--:|--:|")
    for shape, actions, capacity in CASES[:3]:
        contenders = [with_sb3(shape, actions, capacity, False, cls) for cls in (buffers.ReplayBuffer, ReplayBuffer)]
        mine, other = microseconds(contenders, rounds=2000)
        print(f"| {capacity:,} | {mine:.1f} | {other:.0f} ({other / mine:.1f}x) |")

    print("\n| Length | RandomAccessQueue, µs | deque and random.sample, µs |\n|--:|--:|--:|")
    for length in (10_000, 100_000, 1_000_000):
        mine, other = microseconds(queue_rounds(length), rounds=1000 if length < 1_000_000 else 100)
        print(f"| {length:,} | {mine:.1f} | {other:.0f} ({other / mine:.1f}x) |")


if __name__ == "__main__":
    main()
