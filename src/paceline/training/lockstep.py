"""Keeps the ranks of a data-parallel run in step between their updates.

Each rank fills a rollout of its own. They pool counts, episodes and normalisers after it, and
decide together before the next whether to stop, so a rollout is never paused.
"""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from paceline.envs.vec.base import normalizer_of
from paceline.errors import SettingError
from paceline.policies.normalizer import RunningMoments
from paceline.reporting.episodes import Episode
from paceline.training.team import Team

if TYPE_CHECKING:
    from paceline.training.on_policy import OnPolicyAgent

_MAY_DIFFER = ("seed", "verbose", "tensorboard_log", "policy_kwargs")


class Lockstep:
    def __init__(self, agent: "OnPolicyAgent", team: Team) -> None:
        self._agent, self._team = agent, team
        self._moments = [each for each in agent.policy.normalizer.modules() if isinstance(each, RunningMoments)]
        self._seeded: Any = None
        self.wish_to_stop: str | None = None

    def start(self) -> None:
        """At the start of `learn`: checks that the ranks agree, and gives them the leader's weights."""
        agent, team = self._agent, self._team
        if normalizer_of(getattr(agent.envs, "venv", None)) is not None:
            raise SettingError("Each rank's VecNormalize would have its own statistics. Use normalize=True instead.")
        tensors = agent.policy.state_dict()
        plain = {name: "a function" if callable(x) else x for name, x in vars(agent.settings).items()}
        facts = {name: value for name, value in plain.items() if name not in _MAY_DIFFER}
        facts |= {"algorithm": type(agent).__name__, "n_envs": agent.n_envs, "num_timesteps": agent.num_timesteps}
        facts |= {"budget": agent.budget, "network": [tuple(each.shape) for each in tensors.values()]}
        first, *others = team.gather(facts)
        for name in (name for other in others for name in first if other.get(name) != first[name]):
            raise SettingError(
                f"The ranks train one agent, but differ in {name}. If each is to train its own, pass distributed=False."
            )
        team.follow_leader(list(tensors.values()))
        self.wish_to_stop = None
        if self._seeded is not agent.sampler:
            self._seeded = agent.sampler
            self._take_own_streams()

    def _take_own_streams(self) -> None:
        """Ranks start from one seed or one checkpoint, and must not all see the same episodes."""
        agent = self._agent
        agent.set_random_seed(
            int(agent._seed_for("sampler", agent.num_timesteps, self._team.rank).generate_state(1)[0])
        )
        agent.sampler.reset()

    def collect(self, on_step: Any) -> bool:
        """A whole rollout on every rank, or False if any rank wishes to stop."""
        agent, tally, store = self._agent, self._agent._tally, self._agent.rollout.store
        if wishes := [wish for wish in self._team.gather(self.wish_to_stop) if wish]:
            agent.stop_reason = wishes[0]
            return False
        steps, episodes, recent, before = tally.steps, tally.episodes, list(tally.recent), self._statistics()
        finished: list[Episode] = []

        def note(ended: list[Episode]) -> None:
            finished.extend(ended)
            on_step(ended) if on_step else agent._loop.report_episodes(ended)

        agent.sampler._pause_at = math.inf
        agent.sampler.collect(store.length, None, note if on_step else None, note)

        shares = self._team.gather((tally.steps - steps, finished, self._statistics()))
        tally.steps, tally.episodes = (
            steps + sum(share[0] for share in shares),
            episodes + sum(len(x[1]) for x in shares),
        )
        tally.recent.clear()
        tally.recent.extend([*recent, *(episode for share in shares for episode in share[1])])
        for rank, (_, theirs, _) in enumerate(shares):
            agent._loop.report_episodes([] if rank == self._team.rank else theirs)
        for i, moments in enumerate(self._moments):
            for buffer, value in zip(_buffers(moments), pooled(before[i], [x[2][i] for x in shares]), strict=True):
                buffer.copy_(torch.as_tensor(value))
        return True

    def after_update(self) -> None:
        """Batch norm's statistics, for one, have followed each rank's own batches."""
        policy = self._agent.policy
        stored = policy.state_dict().keys()
        buffers = [x for name, x in policy.named_buffers() if name in stored and not name.startswith("normalizer.")]
        self._team.follow_leader(buffers)

    def _statistics(self) -> list[list[np.ndarray]]:
        return [[each.numpy(force=True).copy() for each in _buffers(moments)] for moments in self._moments]


def _buffers(moments: RunningMoments) -> tuple[torch.Tensor, ...]:
    return moments.count, moments.mean, moments.var


def pooled(before: list[np.ndarray], afters: list[list[np.ndarray]]) -> list[np.ndarray]:
    """The (count, mean, variance) of all the data, from that of a common part and of it with each rank's own."""
    repeats, (count, origin, variance) = len(afters) - 1, before
    total = sum(n for n, _, _ in afters) - repeats * count
    # About the first rank's mean, which is near the result even where `origin` is only a prior.
    centre = afters[0][1]
    shift = (sum(n * (mean - centre) for n, mean, _ in afters) - repeats * count * (origin - centre)) / total
    squares = sum(n * (var + (mean - centre) ** 2) for n, mean, var in afters)
    squares = squares - repeats * count * (variance + (origin - centre) ** 2)
    return [total, centre + shift, np.maximum(squares / total - shift**2, 0)]
