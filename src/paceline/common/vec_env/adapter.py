"""Any VecEnv, ours or SB3's, with any wrappers, as a batch."""

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from paceline.common.vec_env.base import CUT, FINAL, is_vec_env, layers_of, normalizer_of
from paceline.common.vec_env.normalization import normalization_of
from paceline.common.vec_env.view import EnvsView, copied
from paceline.envs.protocol import Envs, RawSteps, as_array
from paceline.errors import SpaceError
from paceline.extensions import is_a
from paceline.spaces import Tree, is_image, map_tree

_ALL = slice(None)


_CHANGE_NOTHING = ("VecMonitor", "VecCheckNan", "VecVideoRecorder")


def as_batch(env: Any) -> Envs | None:
    """One of our batches, which needs no adapter if `env` only shows it. None if `env` is no VecEnv."""
    if isinstance(env, EnvsView) and env.is_plain:
        return env.batch
    return VecEnvs(env) if is_vec_env(env) else None


class VecEnvs(Envs):
    restarts_on_resume = True

    def __init__(self, venv: Any) -> None:
        self.venv, self._bottom = venv, [*layers_of(venv)][-1]
        is_ours = isinstance(self._bottom, EnvsView) and self._bottom.num_envs == venv.num_envs
        self._inner: Envs | None = self._bottom.batch if is_ours else None
        """Our own batch below the wrappers, if that is what they wrap."""
        self.envs = getattr(self._bottom, "envs", [self._bottom])
        spec = getattr(self.envs[0], "spec", None)
        name = self._inner.name if self._inner else getattr(spec, "id", type(self._bottom).__name__)
        super().__init__(venv.num_envs, venv.observation_space, venv.action_space, name)
        self.vec_env, self.normalization = venv, normalization_of(venv)
        self.frame_stack = _frame_stack_of(venv) or (self._inner.frame_stack if self._inner else 1)
        self._infos: Sequence[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        flatten = self.observation_layout.flatten
        self._copies = list(zip(flatten(self.next_observation), flatten(self.observation), strict=True))
        # Floats of this shape need no further checks.
        self._plain = self.observation.shape if str(self.observation_space.dtype).startswith("float") else None
        self._asks_for_masks = False
        self._has_monitor = self.method("get_episode_rewards") is not None
        self._normalizer = normalizer_of(venv)
        above = itertools.takewhile(lambda layer: layer is not self._normalizer, layers_of(venv))
        self._records_are_rescaled = any(is_a(x, "VecMonitor") and not hasattr(x, "sees_raw_rewards") for x in above)
        """Whether SB3's own VecMonitor is outside the VecNormalize, where it sums the rescaled rewards."""
        self._keeps_raw_observation = False
        self._raw_observation: Tree = None
        """What the last action was taken on, before the VecNormalize, if that is kept."""
        self._returns, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, np.int64)

    def _reset(self, seed: int | None) -> None:
        if seed is not None:
            self.venv.seed(seed)
        self._write(self.observation, _ALL, self.venv.reset())
        self._returns[:] = self._lengths[:] = 0

    def step(self, action: Tree) -> list[int]:
        if self._keeps_raw_observation:
            self._raw_observation = self._normalizer.get_original_obs()
        observation, rewards, dones, self._infos = self.venv.step(copied(action))
        self.reward[:], self.terminated[:] = as_array(rewards), as_array(dones)
        self.stepped[:], self.truncated[:] = True, False
        ended = self.terminated.nonzero()[0].tolist()
        finals = [self._end(i) for i in ended]
        if type(observation) is np.ndarray and observation.shape == self._plain and observation.dtype.kind == "f":
            self.observation[:] = observation
        else:
            self._write(self.observation, _ALL, observation)
        for target, source in self._copies:
            target[...] = source
        for i, final in zip(ended, finals, strict=True):
            self._write(self.next_observation, i, final)
        if self._normalizer is not None:
            self._count_raw_rewards(ended)
        return ended

    def _end(self, i: int) -> Tree:
        """Sets the env's flags, and gives its final observation. The last but one stands in for a lost one."""
        info = self._infos[i]
        if info.get(CUT):
            self.terminated[i], self.truncated[i] = False, True
        last = map_tree(lambda part: part[i].copy(), self.observation)
        if (final := info.get(FINAL)) is None:
            return last
        try:
            self._write(self.next_observation, i, final)
        except SpaceError as error:
            if self.terminated[i]:  # nothing is bootstrapped from it
                return last
            raise SpaceError(
                f"A VecEnvWrapper that changes observations must change info[{FINAL!r}] too. {error}"
            ) from None
        return final

    def _count_raw_rewards(self, ended: list[int]) -> None:
        """Without a Monitor below it, nothing else knows the returns that a VecNormalize has rescaled."""
        self._returns += self._normalizer.get_original_reward()
        self._lengths += 1
        for i in ended:
            info, totals = self._infos[i], {"r": self._returns.item(i), "l": self._lengths.item(i)}
            if self._records_are_rescaled:
                info["episode"] = info["episode"] | totals
            elif not isinstance(info.get("episode"), Mapping) and (self.truncated[i] or not self._has_monitor):
                info["episode"] = totals
            self._returns[i] = self._lengths[i] = 0

    def info(self, index: int) -> dict[str, Any]:
        return self._infos[index]

    def method(self, name: str) -> Callable[..., Any] | None:
        return method_of(self.venv, name)

    def keep_final_masks(self) -> None:
        self._asks_for_masks = self._inner is None and _has(self._bottom, "action_masks")
        if self._inner is not None:
            self._inner.keep_final_masks()

    def action_masks(self) -> Sequence[Any]:
        if self._inner is not None:
            return self._inner.action_masks()
        if self._asks_for_masks:
            return self.venv.env_method("action_masks")
        firsts = getattr(self._bottom, "reset_infos", None) or [{}] * self.num_envs
        goes_on = self.stepped & ~(self.terminated | self.truncated)
        return [(self._infos if goes_on[i] else firsts)[i].get("action_mask") for i in range(self.num_envs)]

    def final_action_mask(self, index: int) -> Any:
        return super().final_action_mask(index) if self._inner is None else self._inner.final_action_mask(index)

    def innermost(self) -> Envs:
        return self if self._inner is None else self._inner.innermost()

    def close(self) -> None:
        self.venv.close()

    def raw_steps(self) -> RawSteps | None:
        changing = (layer for layer in layers_of(self.venv) if type(layer).__name__ not in _CHANGE_NOTHING)
        self._keeps_raw_observation = is_a(next(changing, None), "VecNormalize")
        return self if self._keeps_raw_observation else None

    def unnormalize(self, step: Any) -> None:
        normalizer = self._normalizer
        self._copy(step.observation, ..., self._raw_observation)
        step.reward[:] = normalizer.get_original_reward()
        ends = np.flatnonzero(step.terminated | step.truncated).tolist()
        finals = [self._raw_final(step.next_observation, i) for i in ends]
        self._copy(step.next_observation, ..., normalizer.old_obs)
        for i, final in zip(ends, finals, strict=True):
            self._copy(step.next_observation, i, final)

    def _raw_final(self, finals: Tree, i: int) -> Tree:
        """SB3's wrapper doesn't keep the raw one, so there it is worked back, as far as clipping allows."""
        if i in (kept := getattr(self._normalizer, "old_final_obs", ())):
            return kept[i]
        return self._normalizer.unnormalize_obs(map_tree(lambda part: part[i].copy(), finals))

    def normalize(self, observations: list[Tree], rewards: np.ndarray) -> None:
        for observation in observations:
            self._copy(observation, ..., self._normalizer.normalize_obs(observation))
        rewards[:] = self._normalizer.normalize_reward(rewards)

    def _copy(self, target: Tree, index: Any, source: Tree) -> None:
        flatten = self.observation_layout.flatten
        for array, part in zip(flatten(target), flatten(source), strict=True):
            array[index] = part


def method_of(venv: Any, name: str) -> Callable[..., Any] | None:
    """A method of the first env, or None."""
    *_, bottom = layers_of(venv)
    if isinstance(bottom, EnvsView):
        return bottom.batch.method(name)
    # A batched simulator may answer any name with None. From a worker, an attribute may be too much to fetch.
    if not _has(bottom, name) or not (is_a(bottom, "SubprocVecEnv") or callable(bottom.get_attr(name)[0])):
        return None
    return lambda *args: venv.env_method(name, *args, indices=[0])[0]


def _has(venv: Any, name: str) -> bool:
    """Asking SB3's worker for what it lacks would end it."""
    with contextlib.suppress(AttributeError, NotImplementedError, LookupError):
        return bool(venv.has_attr(name) if is_a(venv, "SubprocVecEnv") else venv.get_attr(name))
    return False


def _frame_stack_of(venv: Any) -> int | None:
    """The depth of a VecFrameStack whose frames lie as replay expects: along the first axis, or as channels."""
    for layer in layers_of(venv):
        if is_a(layer, "VecFrameStack"):
            space = layer.observation_space
            leaves = getattr(space, "spaces", {"": space}).values()
            return layer.stacked_obs.n_stack if all(is_image(x) or len(x.shape) == 1 for x in leaves) else 1
    return None
