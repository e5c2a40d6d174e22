"""Replay under a VecNormalize: experience is stored raw, and normalised with the statistics of when it is drawn."""

from typing import Any

import numpy as np

from paceline.envs.vec.base import is_a, layers_of
from paceline.experience import Transition
from paceline.experience.reader import Reader
from paceline.spaces import Layout, Tree, map_tree
from paceline.training.sampler import Sampler, StepProcessor

_CHANGE_NOTHING = ("VecMonitor", "VecCheckNan", "VecVideoRecorder")


class Unnormalized(StepProcessor):
    def __init__(self, normalizer: Any, sampler: Sampler) -> None:
        self._normalizer, self._envs = normalizer, sampler.envs
        self._layout: Layout = sampler.envs.observation_layout

    @classmethod
    def for_sampler(cls, sampler: Sampler) -> "Unnormalized | None":
        """None unless a VecNormalize has the last word on what the agent sees."""
        for layer in layers_of(getattr(sampler.envs, "venv", None)):
            if is_a(layer, "VecNormalize"):
                sampler.envs.keeps_raw_observation = True  # type: ignore[attr-defined]
                return cls(layer, sampler)
            if type(layer).__name__ not in _CHANGE_NOTHING:
                break
        return None

    def process(self, step: Transition) -> Transition:
        normalizer = self._normalizer
        self._copy(step.observation, ..., self._envs.raw_observation)  # type: ignore[attr-defined]
        step.reward[:] = normalizer.get_original_reward()
        ends = np.flatnonzero(step.terminated | step.truncated).tolist()
        finals = [self._final(step, i) for i in ends]
        self._copy(step.next_observation, ..., normalizer.old_obs)
        for i, final in zip(ends, finals, strict=True):
            self._copy(step.next_observation, i, final)
        return step

    def _final(self, step: Transition, i: int) -> Tree:
        """SB3's wrapper doesn't keep the raw one, so there it is worked back, as far as clipping allows."""
        if i in (kept := getattr(self._normalizer, "old_final_obs", ())):
            return kept[i]
        return self._normalizer.unnormalize_obs(map_tree(lambda part: part[i].copy(), step.next_observation))

    def _after_draw(self, reader: Reader) -> None:
        batch = reader.arrays
        for observation in (batch.observation, batch.next_observation, *reader.surroundings()):
            self._copy(observation, ..., self._normalizer.normalize_obs(observation))
        batch.reward[:] = self._normalizer.normalize_reward(batch.reward)

    def _copy(self, target: Tree, index: Any, source: Tree) -> None:
        for array, part in zip(self._layout.flatten(target), self._layout.flatten(source), strict=True):
            array[index] = part
