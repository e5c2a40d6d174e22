"""What recording every 100th episode of NetHack costs, and whether exactly those episodes are written.

    python benchmarks/recording.py [--episodes 700] [--every 100] [--format ttyrec.bz2]

A bare env and a recorded one play the same games with the same random actions, taking turns every
50 steps, so that both meet the same load on the machine. Times are CPU time, and include resets,
the recorded episodes and closing their files. There is no agent, which would hide the cost.
With --control neither env is recorded, which shows the noise of the method.
"""

import argparse
import itertools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import gymnasium as gym
import nle  # noqa: F401  (registers the envs)
import numpy as np

from paceline.reporting.recording import RecordEpisodes, read_ttyrec

TURN = 50


def play(env: gym.Env, seed: int, actions: list[int]) -> Iterator[int]:
    """Plays one game. Pauses after each turn, and gives the steps so far."""
    env.unwrapped.seed(seed, seed, False)
    env.reset()
    for steps, action in enumerate(actions, 1):
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            yield steps
            return
        if steps % TURN == 0:
            yield steps


def race(envs: list[gym.Env], seed: int) -> tuple[int, list[float]]:
    """The length of one game, and the seconds that each env took over it."""
    actions = np.random.default_rng(seed).integers(envs[0].action_space.n, size=10_000).tolist()
    games, seconds, length = [play(env, seed, actions) for env in envs], [0.0, 0.0], 0
    for turn in itertools.count(seed):
        steps = [None, None]
        for i in (0, 1) if turn % 2 else (1, 0):
            start = time.process_time()
            steps[i] = next(games[i], None)
            seconds[i] += time.process_time() - start
        assert steps[0] == steps[1], "the two envs played different games"
        if steps[0] is None:
            break
        length = steps[0]
    return length, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--episodes", type=int, default=700)
    parser.add_argument("--every", type=int, default=100)
    parser.add_argument("--format", default="ttyrec.bz2", choices=["ttyrec", "ttyrec.bz2"])
    parser.add_argument("--control", action="store_true")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        envs = [gym.make("NetHackScore-v0", fix_moon_phase=True, disable_env_checker=True) for _ in range(2)]
        if not args.control:
            envs[1] = RecordEpisodes(envs[1], folder, args.every, format=args.format)
        # Each loaded copy of the game has a speed of its own, so the two swap places after every episode.
        results = []
        for seed in range(args.episodes):
            results.append(race(envs, seed))
            if args.control:
                envs.reverse()
            else:
                envs[0], envs[1].env = envs[1].env, envs[0]
        for env in envs:
            env.close()
        lengths, seconds = (np.array(column) for column in zip(*results, strict=True))
        due = np.arange(args.episodes) % args.every == 0
        if not args.control:
            frames = {path.name: sum(1 for _ in read_ttyrec(path)) for path in Path(folder).iterdir()}
            assert frames == {f"episode-{i:06}.{args.format}": lengths[i] + 1 for i in np.flatnonzero(due)}, frames
            size = sum(path.stat().st_size for path in Path(folder).iterdir())
            print(f"Wrote exactly {', '.join(sorted(frames))}: {size:,} bytes")

    print("| Episodes | Steps | Bare, µs a step | Wrapped, µs a step | Cost |\n|---|---|---|---|---|")
    for name, rows in ("Recorded", due), ("Others", ~due), ("All", due | ~due):
        if steps := lengths[rows].sum():
            bare, wrapped = seconds[rows].sum(axis=0) / steps * 1e6
            print(f"| {name}: {rows.sum()} | {steps:,} | {bare:.2f} | {wrapped:.2f} | {wrapped / bare - 1:+.2%} |")


if __name__ == "__main__":
    main()
