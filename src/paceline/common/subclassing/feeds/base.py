"""What is overridden, and the state that SB3's methods share, for either kind of feed."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from paceline.common import overrides
from paceline.common.overrides import OF_ALGORITHMS, OF_DISTRIBUTIONS, OF_POLICIES, overridden, patched
from paceline.common.policies import networks
from paceline.common.policies.base import BasePolicy, promote
from paceline.common.vec_env.base import normalizer_of
from paceline.common.vec_env.view import copied
from paceline.errors import SettingError
from paceline.experience import Batch
from paceline.experience.situation import MASK, Situation
from paceline.policies import Network
from paceline.spaces import Layout, Tree, map_tree
from paceline.training.feeds.base import Feed
from paceline.training.parts import parts_of


@dataclass
class Position:
    """Where the envs are, once code other than the sampler steps them."""

    observation: Tree
    starts: np.ndarray
    original: Tree
    """The observation before any VecNormalize."""


class Sb3Feed(Feed):
    """A plain feed becomes one of these in place, so all its own state starts from the values here."""

    _algorithm: Any
    overridden: frozenset[str] = frozenset()
    is_altered = False
    """Whether anything is overridden that the loop has to call."""
    step_by_step: str | None = None
    """Why each step must be collected in Python, if it must."""
    position: Position | None = None
    marked: Position | None = None
    """Where the sampler left them, in case other code is about to."""
    progress: float | None = None
    """What remains of training, if a subclass has said otherwise than the clock."""
    buffer: Any = None
    """What `rollout_buffer` or `replay_buffer` gives, if that isn't the core's."""
    n_calls = 0
    opening: Any = None
    """What `learn` has for `_setup_learn`, beyond SB3's arguments."""
    steps_at_start = 0
    _batches: dict[int, Batch]

    def review(self) -> None:
        """Finds what is overridden now, and refuses what can't be called."""
        agent, policy = self._algorithm, self.learner.policy
        overrides.refuse_uncalled(agent)
        self.overridden = overridden(agent, OF_ALGORITHMS) - self._not_called_here()
        if self.overridden or self._has_own_buffer() or patched(OF_POLICIES) or patched(OF_DISTRIBUTIONS):
            promote(policy)
        self._review_policy(policy)
        causes = [*sorted(self.overridden & overrides.AT_EACH_STEP), *self._causes_of_steps()]
        self.step_by_step = causes[0] if causes else None
        self.is_altered = bool(causes or self.overridden & overrides.IN_THE_LOOP or self._needs_loop())
        self.learner.optimizers.follows_settings = self.overridden.isdisjoint(overrides.SETTING_RATES)
        if self.is_altered and getattr(policy, "keeps_own_form", False) and self._reads_samples():
            policy.route()

    def notice(self) -> None:
        """After an assignment, which a callback may have made."""
        self.review()
        if (session := parts_of(self._algorithm).session) is not None and self.is_altered:
            if not hasattr(session, "handle"):
                name = min(self.overridden, default="a buffer")
                raise SettingError(f"Within learn, {name} can be assigned only from a BaseCallback.")
            self.clock.pause()

    def _review_policy(self, policy: Any) -> None:
        overrides.refuse_idle(policy)
        if BasePolicy in type(policy).__mro__:
            policy.note_overrides()
        ours = [each for each in policy.children() if isinstance(each, Network)]
        for cls, names in patched(OF_POLICIES).items() if ours else ():
            if cls.__module__ == networks.__name__ and any(isinstance(each, cls) for each in ours):
                raise overrides.refuse(
                    cls, min(names), " in networks that exist already", "Patch it before you make the agent"
                )

    def _not_called_here(self) -> set[str]:
        return set()

    def _has_own_buffer(self) -> bool:
        return False

    def _causes_of_steps(self) -> list[str]:
        return []

    def _needs_loop(self) -> bool:
        return False

    def _reads_samples(self) -> bool:
        return bool(self.step_by_step or self.overridden & {"train", "collect_rollouts"})

    def sync(self) -> None:
        if self.progress is None:
            super().sync()
        else:
            self._refresh(max(self.progress, 0.0))

    def begin(self, from_zero: bool) -> None:
        self.review()
        self.progress = self.marked = None
        if from_zero or not self.is_altered:
            self.position = None
        super().begin(from_zero)

    def connect(self, envs: Any) -> None:
        self.position = self.marked = None
        super().connect(envs)

    def mark(self) -> None:
        """Notes where the sampler has left the envs, before code that may step them for itself."""
        if self.position is None and (self.is_by_hand or "collect_rollouts" in self.overridden):
            self.marked = self._present()

    def _present(self, is_stepping: bool = True) -> Position:
        if is_stepping:
            self.sampler.reset_if_due()
        observation, normalizer = copied(self.sampler.envs.observation), normalizer_of(self.sampler.envs.vec_env)
        original = observation if normalizer is None else normalizer.get_original_obs()
        return Position(observation, self.sampler.open_episodes[1] == 0, original)

    def peek(self, is_stepping: bool = True) -> Position:
        return self.position or self.marked or self._present(is_stepping)

    def hold_position(self) -> Position:
        """Takes the envs over from the sampler, which will reset them if it ever steps them again."""
        if self.position is None:
            self.position, self.marked = self.peek(), None
            self.sampler.reset()
        return self.position

    def move(self, **parts: Any) -> None:
        """Other code has stepped or reset the envs. A loop in Python goes on from there. The sampler resets them."""
        is_lost = "observation" in parts and parts["observation"] is None
        if (self.position or self.marked) and not is_lost:
            vars(self.hold_position()).update(parts)
        elif "observation" in parts:
            self.forget_position()
            self.position = self.marked = None
            if self.envs is not None:
                self.sampler.reset()

    @property
    def is_by_hand(self) -> bool:
        """Whether a `learn` of the user's is running."""
        return not getattr(parts_of(self._algorithm).session, "is_run", True)

    def check_steps_in_python(self) -> None:
        """SB3's way of collecting knows nothing of what Paceline's sampler does besides stepping."""
        learner, sampler = self.learner, self.sampler
        features = {
            "a policy with memory": learner.has_memory,
            "normalize": learner.policy.normalizer.is_active,
            "sampler.processor": sampler.processor is not None,
            "sampler.policy": sampler.has_users_policy,
            "a Dict or Tuple of actions": isinstance(learner.action_space, spaces.Dict | spaces.Tuple),
        }
        for feature in (name for name, is_used in (features | self._own_features()).items() if is_used):
            raise SettingError(
                f"With its own {self.step_by_step or 'collect_rollouts'}, {type(self._algorithm).__name__} collects "
                f"steps as SB3 does, which rules out {feature}. Use a callback or a paceline.StepProcessor instead."
            )

    def _own_features(self) -> dict[str, bool]:
        return {}

    def _set_rates(self) -> None:
        """As SB3's `train` does first."""
        optimizers = self.learner.optimizers
        if "_update_learning_rate" not in self.overridden:
            optimizers.set_rates(self.learner.numbers, force=True)
        elif chosen := [*optimizers.values()]:
            self._algorithm._update_learning_rate(chosen if len(chosen) > 1 else chosen[0])  # noqa: SLF001

    def _report(self) -> None:
        """SB3's `train` leaves its values in the logger."""
        if (session := parts_of(self._algorithm).session) is not None:
            session.record_training()

    def _in_place(self, batch: Batch) -> Batch:
        """The same values in tensors that never move, so that one tape serves every batch of a size."""
        batches, tensors = vars(self).setdefault("_batches", {}), _tensors_in(batch)
        if (size := len(batch.action)) not in batches:
            batches[size] = batch = batch.map(lambda x: x.clone() if isinstance(x, Tensor) else x)
            batch.index = _tensors_in(batch)
            if MASK in batch.extras:
                batch.observation = Situation(batch.observation, batch.extras[MASK])
        else:
            torch._foreach_copy_(batches[size].index, tensors)
        return batches[size]

    def _observations(self, tensors: Tree) -> Tree:
        """SB3's buffers give a Discrete an axis of its own."""
        layout = self._layout = vars(self).get("_layout") or Layout(self.learner.observation_space, "observation")
        parts = zip(layout.flatten(tensors), layout.leaves.values(), strict=True)
        return layout.nest(part if leaf.shape else part.reshape(-1) for part, leaf in parts)


def _tensors_in(batch: Batch) -> list[Tensor]:
    found: list[Tensor] = []
    parts = batch.observation, batch.action, batch.reward, batch.next_observation, batch.discount, batch.extras
    map_tree(lambda x: found.append(x) if isinstance(x, Tensor) else None, parts)
    return found
