"""Measures a policy on fresh episodes."""

import contextlib
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from paceline import engine
from paceline.envs import EnvLike, generators, make_envs
from paceline.policies import Policy
from paceline.reporting.confidence import confidence_interval
from paceline.reporting.episodes import Episode
from paceline.training.kinds import Whole
from paceline.training.learner import Learner, seed_globally
from paceline.training.sampler import Sampler
from paceline.training.settings import convert


@dataclass(frozen=True)
class Evaluation:
    episodes: list[Episode]

    @property
    def capped(self) -> int:
        """How many episodes `max_episode_steps` ended."""
        return sum(not (episode.terminated or episode.truncated) for episode in self.episodes)

    @property
    def confidence_interval(self) -> tuple[float, float]:
        """The 95% t interval of this one policy's mean return. It says nothing of other training seeds."""
        return confidence_interval(self.returns.tolist())

    @property
    def returns(self) -> np.ndarray:
        return np.array([episode.total_reward for episode in self.episodes])

    @property
    def mean_return(self) -> float:
        return float(self.returns.mean())

    @property
    def std_return(self) -> float:
        return float(self.returns.std())

    @property
    def mean_length(self) -> float:
        return statistics.fmean(episode.length for episode in self.episodes)

    @property
    def success_rate(self) -> float | None:
        known = [episode.success for episode in self.episodes if episode.success is not None]
        return statistics.fmean(known) if known else None

    def summary(self) -> dict[str, Any]:
        low, high = (None if math.isnan(end) else end for end in self.confidence_interval)
        return {
            "episodes": len(self.episodes),
            "mean_return": self.mean_return,
            "std_return": self.std_return,
            "ci_low": low,
            "ci_high": high,
            "mean_length": self.mean_length,
            "success_rate": self.success_rate,
            "capped": self.capped,
        }

    def __str__(self) -> str:
        text = f"return {self.mean_return:.1f} ± {self.std_return:.1f} (mean ± SD of {len(self.episodes)} episodes)"
        if len(self.episodes) > 1:
            text += ", 95% interval of the mean {:.1f} to {:.1f}".format(*self.confidence_interval)
        text += f", length {self.mean_length:.1f}"
        text += "" if self.success_rate is None else f", success {self.success_rate:.0%}"
        return text + (f"; {self.capped} were ended by the step cap" if self.capped else "")


def evaluate(
    policy: Any,
    env: EnvLike,
    episodes: int = 10,
    *,
    deterministic: bool = True,
    seed: int | None = None,
    max_episode_steps: int = 100_000,
    render: bool = False,
    use_masking: bool | None = None,
) -> Evaluation:
    """Plays `episodes` with an agent or anything that a `Sampler` takes. Nothing about the policy changes.

    Each env of a batch has a fixed share of the episodes, so that short ones aren't favoured. With a
    `seed`, the global generators are seeded too, and put back afterwards. `render` calls the first
    env's `render` after each step. A policy that learned under action masks gets them, unless
    `use_masking` says otherwise.
    """
    episodes = convert("episodes", episodes, Whole(1))
    max_episode_steps = convert("max_episode_steps", max_episode_steps, Whole(1))
    eager = isinstance(policy, Learner) and policy.is_eager
    policy = policy.policy if isinstance(policy, Learner) else policy
    with contextlib.ExitStack() as stack:
        if seed is not None:
            stack.enter_context(global_generators_set_aside(seed))
        envs = make_envs(env)
        if isinstance(env, str) or callable(env):  # made here
            stack.callback(envs.close)
        if isinstance(policy, Policy):
            policy = policy.fitted_to(envs.observation_space, envs.action_space)
        sampler = Sampler(
            envs, policy, seed=seed, deterministic=deterministic, history=0, use_masking=use_masking, eager=eager
        )
        stack.enter_context(engine.steady())
        return Evaluation(
            play_episodes(sampler, episodes, max_episode_steps, envs.method("render") if render else None)
        )


@contextlib.contextmanager
def global_generators_set_aside(seed: int) -> Iterator[None]:
    """So that an env which draws from them can't change the course of training."""
    states = generators.get_states(generators.GLOBALS)
    with torch.random.fork_rng(devices=[]):
        try:
            seed_globally(seed % 2**32)
            yield
        finally:
            generators.set_states(generators.GLOBALS, states)


def play_episodes(sampler: Sampler, episodes: int, max_episode_steps: int, render: Any) -> list[Episode]:
    n_envs = sampler.envs.num_envs
    wanted = np.array([math.ceil((episodes - i) / n_envs) for i in range(n_envs)])
    stuck = np.zeros(n_envs, bool)
    results: list[Episode] = []

    def note(finished: list[Episode]) -> bool:
        if render:
            render()
        for episode in finished:
            if wanted[episode.env_index] and not stuck[episode.env_index]:
                wanted[episode.env_index] -= 1
                results.append(episode)
        return not wanted[~stuck].any()

    while wanted.any():
        if not wanted[~stuck].any():  # a batch can only be reset as a whole, so the stuck wait for the rest
            sampler.reset()
            stuck[:] = False
            longest = 0
        else:
            longest = sampler.open_episodes[1][(wanted > 0) & ~stuck].max()
        sampler.collect(max_episode_steps - longest, None, note if render else None, note)
        returns, lengths = sampler.open_episodes
        for i in np.flatnonzero((lengths >= max_episode_steps) & (wanted > 0) & ~stuck).tolist():
            note([Episode(returns.item(i), lengths.item(i), i, False, False, None)])
            stuck[i] = True
    return results
