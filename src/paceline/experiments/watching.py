"""A policy's episodes, shown in a window or the terminal as they are played."""

import contextlib
import warnings
from collections.abc import Iterator

from paceline.envs import wrapping
from paceline.experiments.env_plan import EnvPlan
from paceline.policies import Policy
from paceline.reporting.recording import making, sources, viewing
from paceline.training import Sampler


def watch(policy: Policy, plan: EnvPlan, episodes: int, seed: int, stochastic: bool, speed: float) -> None:
    rendered = (sources.PIXELS, sources.TEXT) if viewing.has_display() else (sources.TEXT, sources.PIXELS)
    env = making.make_showing(plan.make_bare, plan.kwargs, (sources.TTY, *rendered))
    try:
        env = viewer = viewing.ShowEpisodes(env, speed)
        env = wrapping.wrap(env, plan.wrappers)
        policy = policy.fitted_to(env.observation_space, env.action_space)
        sampler = Sampler(env, policy, seed=seed, deterministic=not stochastic, history=1)
        with _warnings_afterwards(), contextlib.suppress(viewing.WindowClosed):
            for number in range(1, episodes + 1):
                sampler.collect(episodes=1)
                episode = sampler.episodes[-1]
                print(f"episode {number}: return {episode.total_reward:g}, length {episode.length}", flush=True)
                if number < episodes:
                    viewer.linger()
    finally:
        env.close()


@contextlib.contextmanager
def _warnings_afterwards() -> Iterator[None]:
    """Only changed cells are redrawn, so a warning printed over a terminal's picture would stay in it."""
    try:
        with warnings.catch_warnings(record=True) as held:
            yield
    finally:
        for warning in held:
            warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)
