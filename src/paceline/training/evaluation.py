"""Measures a policy on fresh episodes."""

import contextlib
import math
import statistics
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline import extensions
from paceline.envs import EnvLike, Envs, make_envs
from paceline.errors import SettingError
from paceline.experience.memory import require_memory
from paceline.policies import Policy
from paceline.reporting.confidence import confidence_interval
from paceline.reporting.episodes import Episode
from paceline.training.kinds import NONE, Either, Whole
from paceline.training.learning.learner import global_states, seed_globally, set_global_states
from paceline.training.parts import AgentLike, Parts, parts_of
from paceline.training.sampling.sampler import Sampler
from paceline.training.settings import convert

MAX_EPISODE_STEPS = 100_000
_BYTES_AN_EPISODE = 128


@dataclass(frozen=True)
class Evaluation:
    """The episodes that `evaluate` played, and their statistics."""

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

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        """For a notebook, which would otherwise list every episode."""
        printer.text(str(self))

    def __str__(self) -> str:
        if len(self.episodes) == 1:
            text = f"return {self.mean_return:.1f} (1 episode)"
        else:
            text = f"return {self.mean_return:.1f} ± {self.std_return:.1f} (mean ± SD of {len(self.episodes)} episodes)"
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
    max_episode_steps: int = MAX_EPISODE_STEPS,
    render: bool = False,
    use_masking: bool | None = None,
    against: Any = None,
) -> Evaluation:
    """Plays `episodes` with an agent or anything that a `Sampler` takes. Nothing about the policy changes.

    Each env of a batch has a fixed share of the episodes, so that short ones aren't favoured. With a
    `seed`, the global generators are seeded too, and put back afterwards. `render` calls the first
    env's `render` after each step. A policy that learned under action masks gets them, unless
    `use_masking` says otherwise.

    In a game the policy has every seat, or one side `against` "random" or another player, which gives a `Match`.
    For an agent that learns by self-play, that is "random" by default.
    """
    episodes = convert("episodes", episodes, Whole(1))
    max_episode_steps = convert("max_episode_steps", max_episode_steps, Whole(1))
    seed = convert("seed", seed, Either(NONE, Whole(0)))
    with contextlib.ExitStack() as stack:
        if seed is not None:
            stack.enter_context(global_generators_set_aside(seed))
        envs = stack.enter_context(envs_to_evaluate(policy, env))
        actor, eager = actor_of(policy)
        if isinstance(actor, Policy):
            actor = actor.fitted_to(envs.observation_space, envs.action_space)
        sampler = Sampler(
            envs, actor, seed=seed, deterministic=deterministic, history=0, use_masking=use_masking, eager=eager
        )
        if against is None and getattr(policy, "self_play", False) is not False:
            against = "random"
        return play_episodes(sampler, episodes, max_episode_steps, envs.method("render") if render else None, against)


def actor_of(player: Any) -> tuple[Any, bool]:
    """An agent's policy, or else `player` itself, and whether that is to run in plain PyTorch."""
    if isinstance(player, AgentLike):
        return parts_of(player).learner.policy, parts_of(player).learner.is_eager
    return player, False


@contextlib.contextmanager
def envs_to_evaluate(player: Any, env: EnvLike) -> Iterator[Envs]:
    """`env` as a batch, which is closed afterwards if it is made here. `player` may be an agent that trains on it."""
    envs = make_envs(env)
    with contextlib.ExitStack() as stack:
        if is_made_from(env):
            stack.callback(envs.close)
        if getattr(getattr(player, "policy", player), "was_normalized", False) and envs.normalization is None:
            warnings.warn(
                "This policy was trained under VecNormalize and this env has none, so it will act badly. "
                "Wrap the env with the statistics of training, as VecNormalize.load does.",
                stacklevel=1,
            )
        if isinstance(player, AgentLike) and trains_on(parts := parts_of(player), envs):
            stack.callback(parts.feed.sampler.reset)  # its open episodes end here, so it must go on with new ones
            for prepare in parts.session.before_envs_move if parts.session else ():
                prepare()
        yield envs


def is_made_from(env: EnvLike) -> bool:
    """Whether `make_envs` makes new envs from this, which are then the caller's to close."""
    return all(isinstance(each, str) or callable(each) for each in (env if isinstance(env, list | tuple) else [env]))


def trains_on(parts: Parts, envs: Envs) -> bool:
    return parts.feed.envs is not None and not parts.feed.envs.identities().isdisjoint(envs.identities())


@contextlib.contextmanager
def global_generators_set_aside(seed: int) -> Iterator[None]:
    """So that an env which draws from them can't change the course of training."""
    states = global_states()
    try:
        seed_globally(seed % 2**32)
        yield
    finally:
        set_global_states(states)


def require_room_for(episodes: int) -> None:
    require_memory(episodes, _BYTES_AN_EPISODE, "episodes", "Evaluate on fewer.")


@extensions.wrapped
def play_episodes(
    sampler: Sampler, episodes: int, max_episode_steps: int, after_step: Callable[[], Any] | None, against: Any = None
) -> Evaluation:
    if against is not None:
        raise SettingError(f"A match needs a PettingZoo game, and {sampler.envs.name} is for one agent.")
    require_room_for(episodes)
    n_envs = sampler.envs.num_envs
    owed = episodes // n_envs + (np.arange(n_envs) < episodes % n_envs)
    # A batch can only be reset as a whole, so an env whose episode was capped waits until the others are done.
    capped = np.zeros(n_envs, bool)
    results: list[Episode] = []

    def playing() -> np.ndarray:
        return (owed > 0) & ~capped

    def count(finished: list[Episode]) -> bool:
        """Gives whether to stop sampling."""
        for episode in finished:
            if playing()[episode.env_index]:
                owed[episode.env_index] -= 1
                results.append(episode)
        return not playing().any()

    def on_step(finished: list[Episode]) -> bool:
        assert after_step is not None
        after_step()
        return count(finished)

    while owed.any():
        if not playing().any():
            sampler.reset()
            capped[:] = False
        longest = sampler.open_episodes[1][playing()].max()
        sampler.collect(max_episode_steps - longest, on_step=on_step if after_step else None, on_episodes=count)
        returns, lengths = sampler.open_episodes
        for i in np.flatnonzero(playing() & (lengths >= max_episode_steps)).tolist():
            count([Episode(returns.item(i), lengths.item(i), i, terminated=False, truncated=False, success=None)])
            capped[i] = True
    return Evaluation(results)
