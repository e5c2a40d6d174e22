"""Measures a policy on fresh episodes."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline import engine
from paceline.envs import EnvLike, make_envs
from paceline.reporting.episodes import Episode
from paceline.training.agent import Agent
from paceline.training.kinds import Whole
from paceline.training.sampler import Sampler
from paceline.training.settings import convert


@dataclass(frozen=True)
class Evaluation:
    episodes: list[Episode]
    capped: int
    """How many of them were ended by `max_episode_steps`."""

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
        names = "mean_return", "std_return", "mean_length", "success_rate", "capped"
        return {"episodes": len(self.episodes), **{name: getattr(self, name) for name in names}}

    def __str__(self) -> str:
        text = f"return {self.mean_return:.1f} ± {self.std_return:.1f} (mean ± SD of {len(self.episodes)} episodes)"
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
) -> Evaluation:
    """Plays `episodes` with an agent or anything that a `Sampler` takes. Nothing about the policy changes.

    Each env of a batch has a fixed share of the episodes, so that short ones aren't favoured.
    """
    episodes = convert("episodes", episodes, Whole(1))
    max_episode_steps = convert("max_episode_steps", max_episode_steps, Whole(1))
    envs = make_envs(env)
    eager = isinstance(policy, Agent) and policy.settings.engine == "eager"
    policy = policy.policy if isinstance(policy, Agent) else policy
    sampler = Sampler(envs, policy, seed=seed, deterministic=deterministic, history=0, eager=eager)
    wanted = np.array([math.ceil((episodes - i) / envs.num_envs) for i in range(envs.num_envs)])
    stuck = np.zeros(envs.num_envs, bool)
    results: list[Episode] = []
    capped = 0

    def note(finished: list[Episode]) -> bool:
        for episode in finished:
            if wanted[episode.env_index] and not stuck[episode.env_index]:
                wanted[episode.env_index] -= 1
                results.append(episode)
        return not wanted[~stuck].any()

    try:
        with engine.steady():
            while wanted.any():
                if not wanted[~stuck].any():  # a batch can only be reset as a whole, so the stuck wait for the rest
                    sampler.reset()
                    stuck[:] = False
                    longest = 0
                else:
                    longest = sampler.open_episodes[1][(wanted > 0) & ~stuck].max()
                sampler.collect(max_episode_steps - longest, on_episodes=note)
                returns, lengths = sampler.open_episodes
                for i in np.flatnonzero((lengths >= max_episode_steps) & (wanted > 0) & ~stuck).tolist():
                    note([Episode(returns.item(i), lengths.item(i), i, False, None)])
                    stuck[i], capped = True, capped + 1
    finally:
        if isinstance(env, str):
            envs.close()
    return Evaluation(results, capped)
