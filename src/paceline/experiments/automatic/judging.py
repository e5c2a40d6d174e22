"""Which of several policies is best. All play the same episodes, and as many of them as the time allows."""

import contextlib
import time
from pathlib import Path

from paceline.experiments.studies.setups import Setup
from paceline.policies import Policy
from paceline.training import Evaluation, Sampler
from paceline.training.evaluation import global_generators_set_aside, play_episodes

_LEAST_EPISODES, _MOST_EPISODES = 5, 2000


def judge(files: list[Path], setup: Setup, seed: int, seconds: float) -> dict[Path, Evaluation]:
    """In rounds that double in length, each from a seed of its own. The best comes first; copies are left out."""
    policies = _distinct({file: Policy.load(file) for file in files})
    played: dict[Path, list] = {file: [] for file in policies}
    rival = "random" if setup.settings.get("self_play", False) is not False else None
    with contextlib.closing(setup.run(seed).plan().for_evaluation().make()) as envs:
        samplers = {file: Sampler(envs, each, deterministic=True, history=0) for file, each in policies.items()}
        for sampler in samplers.values():
            sampler.collect(1)  # this records the policy, which would make the first round look slow
        deadline, count = time.monotonic() + seconds, _LEAST_EPISODES
        while count >= 1:
            start, seed = time.monotonic(), seed + 1
            for file, sampler in samplers.items():
                with global_generators_set_aside(seed):
                    envs.seed_next_reset(seed)
                    sampler.reset()
                    played[file] += play_episodes(sampler, count, setup.max_episode_steps, None, rival).episodes
            now = time.monotonic()
            affordable = int(count * (deadline - now) / (now - start))
            count = min(2 * count, affordable, _MOST_EPISODES - len(played[files[0]]))
    evaluations = {file: Evaluation(episodes) for file, episodes in played.items()}
    return dict(sorted(evaluations.items(), key=lambda item: -item[1].mean_return))


def _distinct(policies: dict[Path, Policy]) -> dict[Path, Policy]:
    """A run's best model is often its last."""
    first: dict[tuple[bytes, ...], Path] = {}
    for file, policy in policies.items():
        first.setdefault(tuple(each.numpy(force=True).tobytes() for each in policy.state_dict().values()), file)
    return {file: policies[file] for file in first.values()}
