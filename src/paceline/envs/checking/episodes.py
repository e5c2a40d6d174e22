"""What shows only over whole episodes: how they end, and the sizes of their numbers."""

import time
from typing import Any

import gymnasium as gym
import numpy as np

from paceline.envs.checking.player import Player, Step

_ENOUGH_STEPS, _ENOUGH_EPISODES = 300, 5
_ENDLESS = 1000  # steps; fewer say nothing, however long they took
_SHORTEST_LIMIT, _REPEATS_OF_A_LIMIT = 5, 3
_LARGE_OBSERVATION, _LARGE_REWARD, _SMALL_REWARD = 200, 1000, 1e-4
_MAX_KEPT_SIZE = 1024  # of a part of an observation; a larger one is no vector of features


def check_episodes(player: Player, max_steps: int, max_seconds: float) -> None:
    def without_pictures(step: Step) -> Step:
        return step._replace(parts=[part if part.size <= _MAX_KEPT_SIZE else np.zeros(1) for part in step.parts])

    ended: list[list[Step]] = []
    episode: list[Step] = []
    deadline = time.monotonic() + max_seconds
    player.reset(seed=1)
    for count in range(1, max_steps + 1):
        episode.append(without_pictures(player.step()))
        if episode[-1].is_last:
            ended.append(episode)
            episode = []
            player.reset()
        if (count >= _ENOUGH_STEPS and len(ended) >= _ENOUGH_EPISODES) or time.monotonic() > deadline:
            break
    if ended:
        _check_time_limit(player, ended)
    elif len(episode) >= _ENDLESS and not _has_time_limit(player.env):
        player.findings.advise(
            "endless",
            f"No episode ended in {len(episode):,} random steps, so training would log no returns. Return "
            "truncated=True at a limit, or wrap the env in gymnasium.wrappers.TimeLimit.",
        )
    if steps := [step for each in (*ended, episode) for step in each]:
        _check_scales(player, steps)


def _has_time_limit(env: Any) -> bool:
    return isinstance(env, gym.wrappers.TimeLimit) or (isinstance(env, gym.Wrapper) and _has_time_limit(env.env))


def _check_time_limit(player: Player, episodes: list[list[Step]]) -> None:
    limit = max(map(len, episodes))
    longest = [episode for episode in episodes if len(episode) == limit]
    is_a_limit = limit >= _SHORTEST_LIMIT and len(longest) >= max(_REPEATS_OF_A_LIMIT, len(episodes) / 4)
    if is_a_limit and all(episode[-1].terminated for episode in longest) and not _shows_the_time(longest):
        player.findings.advise(
            "time limit",
            f"{len(longest)} of {len(episodes)} episodes terminated at exactly {limit} steps, which looks like a time "
            "limit. The agent would learn that nothing can follow such a state. Return terminated=False and "
            "truncated=True there, or else put the time left in the observation.",
        )


def _shows_the_time(episodes: list[list[Step]]) -> bool:
    """Whether a number in the observation, or the count of filled cells, runs the same one way in every episode."""
    if not all(step.parts for episode in episodes for step in episode):
        return False
    rows = np.array([[np.concatenate([part.ravel() for part in step.parts]) for step in each] for each in episodes])
    rows = np.dstack([rows, np.count_nonzero(rows, axis=2)]).astype(float)
    changes = np.diff(rows[0], axis=0)
    return bool((((changes > 0).all(axis=0) | (changes < 0).all(axis=0)) & (rows == rows[0]).all(axis=(0, 1))).any())


def _check_scales(player: Player, steps: list[Step]) -> None:
    if _LARGE_REWARD < (size := np.median([abs(step.reward) for step in steps])) < np.inf:
        player.findings.advise(
            "large reward",
            f"Rewards are typically of size {size:.3g}, and value functions learn best near 1. Scale them in the env, "
            "or give the agent normalize=True.",
        )
    if 0 < (size := max(abs(step.reward) for step in steps)) < _SMALL_REWARD:
        player.findings.advise(
            "small reward",
            f"The largest reward is of size {size:.3g}, and value functions learn best near 1. Scale them in the env.",
        )
    formed = [step.parts for step in steps if step.parts]
    for i, (name, leaf) in enumerate(player.layout.leaves.items() if player.layout and formed else ()):
        are_labels = leaf.dtype.kind != "f" and (len(leaf.shape) > 1 or leaf.dtype == np.uint8)
        if isinstance(leaf, gym.spaces.Box) and not are_labels:
            size = np.median(np.abs([parts[i] for parts in formed], dtype=float), axis=0).max(initial=0)
            if _LARGE_OBSERVATION < size < np.inf:
                player.findings.advise(
                    f"large {name}",
                    f"{name} has values typically of size {size:.3g}, and networks learn best near 1. Scale them in "
                    "the env, or give the agent normalize=True.",
                )
