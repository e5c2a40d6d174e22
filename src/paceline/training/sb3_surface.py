"""What SB3's scripts read from a model, set on it and call, beyond an agent's own interface."""

import copy
import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from paceline import archive, engine
from paceline.envs import EnvLike, Envs, make_envs
from paceline.envs.making import make_drawable
from paceline.envs.vec.base import VecEnv, is_a, normalizer_of
from paceline.envs.vec.batches import DummyVecEnv
from paceline.envs.vec.normalization import describe_normalizer
from paceline.envs.vec.view import EnvsView, wrappers_of
from paceline.errors import SettingError, suggest
from paceline.experience.draws import new_stream
from paceline.reporting.logger import Logger
from paceline.reporting.sb3_monitor import Monitor
from paceline.schedules import Schedule, ScheduleFunction
from paceline.spaces import map_tree
from paceline.training import rmsprop_tf_like  # noqa: F401 (a file can only name classes that are already defined)
from paceline.training.learner import Learner, seed_globally
from paceline.training.rollout_buffer import RolloutBuffer

_NEVER_CALLED = {
    "collect_rollouts": "Use a callback, or set model.sampler.processor",
    "train": "Override update, or the loss that it calls, as the files in paceline/algorithms do",
    "_store_transition": "Set model.sampler.processor to a paceline.StepProcessor",
    "_sample_action": "Use action_noise, or a paceline.Policy of your own",
    "_on_step": "Use a callback",
    "_setup_model": "Override setup",
    "_setup_learn": "Use a callback's _on_training_start",
    "_update_learning_rate": "Pass a schedule as learning_rate or critic_learning_rate",
    "dump_logs": "Record your values in a callback",
    "_dump_logs": "Record your values in a callback",
}
_ALWAYS_SO = {
    "handle_timeout_termination": (True, "Time-outs are always handled, and each observation is stored once."),
    "copy_info_dict": (False, "Replay keeps no infos: put what compute_reward needs in the goal."),
}


class _CallableNumber(float):
    """SB3 turns a number into a schedule, so scripts call it."""

    def __call__(self, progress_remaining: float) -> float:
        return float(self)


def _shown_as(setting: Any, show: Callable[[Any], Any]) -> property:
    return property(lambda agent: show(setting.__get__(agent)), setting.__set__)


def _refused(name: str, cure: str) -> property:
    def refuse(agent: Any, *_: Any) -> None:
        raise AttributeError(f"Paceline has no {name}. {cure}.")

    return property(refuse, refuse)


class Sb3Surface(Learner):
    _tally: Any
    budget: Any
    _loop: Any
    sampler: Any
    logger: Logger
    _sampler: Any
    _vec_env: Any
    """As the agent got it, and the VecEnv once that has been asked for."""
    _saved_position: dict[str, Any] | None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.device = property(lambda agent: agent._device, cls.device.__set__)  # type: ignore[attr-defined]
        if "clip_range" in cls.Settings.kinds():
            cls.clip_range = _shown_as(cls.clip_range, lambda x: x if callable(x) else _CallableNumber(x))  # type: ignore[attr-defined]
        for name in _NEVER_CALLED.keys() & vars(cls).keys():
            cure = _NEVER_CALLED[name]
            raise SettingError(f"{cls.__name__} overrides SB3's {name}, which Paceline's loop doesn't call. {cure}.")

    def get_env(self) -> VecEnv | None:
        """The VecEnv that the agent was given, or its envs as one."""
        if isinstance(self._vec_env, Envs):
            batch = self._vec_env
            self._vec_env = getattr(batch, "owner", None) or getattr(batch, "venv", None) or EnvsView(batch)
        return self._vec_env

    env = property(get_env, lambda self, env: self.set_env(env))

    def get_vec_normalize_env(self) -> Any:
        return normalizer_of(getattr(self._vec_env, "venv", None) if isinstance(self._vec_env, Envs) else self._vec_env)

    _vec_normalize_env = property(get_vec_normalize_env)

    def _wrapper_statistics(self) -> dict[str, Any] | None:
        """Those of the VecNormalize that the env is under, for a model file."""
        normalizer = self.get_vec_normalize_env()
        return None if normalizer is None else describe_normalizer(normalizer)

    def set_logger(self, logger: Any) -> None:
        """It takes the place of the console that `verbose` turns on."""
        if not isinstance(logger, Logger):
            if not is_a(logger, "Logger") or not hasattr(logger, "output_formats"):
                raise SettingError(f"set_logger needs what paceline.common.logger.configure gives, not {logger!r}.")
            theirs, logger = logger, Logger(logger.output_formats, logger.dir)
            for name in ("name_to_value", "name_to_count", "name_to_excluded"):
                setattr(logger, name, getattr(theirs, name))
        self.logger, self._custom_logger = logger, True

    _logger = property(lambda self: self.logger, set_logger)

    def dump_logs(self) -> None:
        if self._loop is None:
            self.logger.dump(self._tally.steps)
        else:
            self._loop.log()

    _dump_logs = dump_logs

    @property
    def ep_info_buffer(self) -> deque[Mapping[str, Any]]:
        """The latest episodes, each with `r` and `l`, and whatever else its Monitor noted."""
        recent, records = list(self._tally.recent), self._tally.records
        loaded = recent[: max(len(recent) - len(records), 0)]
        records.extendleft({"r": each.total_reward, "l": each.length} for each in reversed(loaded))
        return records

    @property
    def ep_success_buffer(self) -> deque[bool]:
        return deque(each.success for each in self._tally.recent if each.success is not None)

    @property
    def lr_schedule(self) -> ScheduleFunction:
        rate = self.settings.learning_rate
        return rate if callable(rate) else _CallableNumber(rate)

    @lr_schedule.setter
    def lr_schedule(self, schedule: ScheduleFunction) -> None:
        self.learning_rate = schedule

    def _setup_lr_schedule(self) -> None:
        """Scripts call it after assigning `learning_rate`."""
        self._sync()  # type: ignore[attr-defined]

    @property
    def rollout_buffer(self) -> RolloutBuffer:
        if not hasattr(self, "rollout"):
            raise AttributeError(f"Only an on-policy agent with an env has a rollout_buffer, and {self!r} doesn't.")
        return RolloutBuffer(self)

    @property
    def _last_obs(self) -> Any:
        """Within a callback's step, the observation that was acted on."""
        if self._sampler is None or not self._tally.steps:
            return None
        in_step = self._loop is not None and self._loop.in_step
        return map_tree(np.copy, (self.sampler._live if in_step else self.sampler.envs).observation)

    @_last_obs.setter
    def _last_obs(self, observation: Any) -> None:
        """Scripts set it when they have reset the env, or want that done."""
        self._saved_position = None
        if self._sampler is not None:
            self.sampler.reset()

    _current_progress_remaining = property(lambda self: self.progress_remaining)
    _total_timesteps = property(lambda self: int(steps) if (steps := self.budget.steps) < math.inf else 0)
    _episode_num = property(lambda self: self._tally.episodes)
    _n_updates = property(lambda self: self.n_updates)
    start_time = property(lambda self: time.time_ns() - int(1e9 * (self._loop.seconds if self._loop else 0)))
    exploration_schedule = _refused(
        "exploration_schedule", "Set exploration_initial_eps, exploration_final_eps and exploration_fraction"
    )
    collect_rollouts = _refused("collect_rollouts", "Call learn, or gather steps with paceline.Sampler")
    train = _refused("train", "Call learn, or update for one step of learning")
    _setup_learn = _refused("_setup_learn", "Call learn; model.logger works before it")
    _setup_model = _refused("_setup_model", "Assigning a setting is enough, and load takes the fixed ones")

    def set_random_seed(self, seed: int | None = None) -> None:
        """Starts all random streams anew, and seeds the envs at their next reset."""
        if seed is None:
            return
        self._entropy = seed_globally(seed)
        generators = {"updates": self._generator, "predict": self.policy._generator}
        generators |= {"sampler": self.sampler._generator} if self._sampler else {}
        for purpose, generator in generators.items():
            generator.load_state_dict(engine.Generator(self._seed_for(purpose)).state_dict())
        for owner in (self, getattr(self, "_replay", None)):
            if hasattr(owner, "_stream"):
                owner._stream[:] = new_stream(self._seed_for("draws"))  # type: ignore[union-attr]
        self._seed_env(seed)
        if self._sampler:
            self.sampler._seed_envs(int(self._seed_for("sampler").generate_state(1)[0] >> 2))

    def _seed_env(self, seed: int) -> None:
        """For a script that steps the agent's env itself."""
        self.action_space.seed(seed)
        if hasattr(self._vec_env, "owner") or hasattr(self._vec_env, "venv") or isinstance(self._vec_env, VecEnv):
            self.get_env().seed(seed)  # type: ignore[union-attr]

    def _parts(self) -> dict[str, Any]:
        names = {name: "ent_coef_optimizer" if name == "ent_coef" else f"{name}.optimizer" for name in self.optimizers}
        return {"policy": self.policy} | {names[name]: optimizer for name, optimizer in self.optimizers.items()}

    def get_parameters(self) -> dict[str, Any]:
        """A snapshot of the state dicts of the policy and the optimisers."""
        return {name: copy.deepcopy(part.state_dict()) for name, part in self._parts().items()}

    def set_parameters(
        self, load_path_or_dict: archive.File | dict[str, Any], exact_match: bool = True, device: Any = "auto"
    ) -> None:
        """From `get_parameters`, or from a model file. If they don't fit, nothing changes."""
        self.Settings.create(type(self).__name__, {"device": device})
        given, parts = load_path_or_dict, self._parts()
        if not isinstance(given, dict):
            given = type(self).load(given).get_parameters()  # type: ignore[attr-defined]
        for name in given.keys() - parts.keys():
            raise SettingError(f"This agent has no part {name!r}. {suggest(name, parts)}")
        if exact_match and (missing := parts.keys() - given.keys()):
            raise SettingError(
                f"The parameters lack {', '.join(sorted(missing))}. Add them, or pass exact_match=False."
            )
        before = self.get_parameters()
        try:
            self._load_parts(given, exact_match)
        except (RuntimeError, ValueError, LookupError) as error:
            self._load_parts(before, True)
            raise SettingError(f"The parameters don't fit this agent. {error}") from None

    def _load_parts(self, states: dict[str, Any], strict: bool) -> None:
        for name, state in states.items():
            part = self._parts()[name]
            if part is self.policy:
                part.load_state_dict(state, strict)
            else:  # its rate and other settings stay the agent's
                part.load_state_dict(part.state_dict() | {"state": copy.deepcopy(state["state"])})


def batch_of(env: EnvLike, n_envs: int | None) -> Envs:
    """As `make_envs`. One bare env gets the Monitor and the DummyVecEnv that SB3's scripts expect around it."""
    if env is None:
        raise SettingError("An agent needs an env for its spaces. To act without one, load a saved agent.")
    if n_envs not in (None, 1) or not isinstance(env, str | gym.Env):
        return make_envs(env, n_envs)
    one = make_drawable(env) if isinstance(env, str) else env
    has_monitor = any(is_a(wrapper, "Monitor", "RecordEpisodeStatistics") for wrapper in wrappers_of(one))
    return DummyVecEnv([lambda: one if has_monitor else Monitor(one)]).batch


def stood_for(choice: Any) -> Any:
    """Some of SB3's classes are only names for a choice of ours, which is what a file should hold."""
    return vars(choice).get("stands_for", choice) if isinstance(choice, type) else choice


def in_our_terms(settings: dict[str, Any]) -> dict[str, Any]:
    """Without those of SB3's arguments that only ask for what Paceline always does."""
    settings = dict(settings)
    if not settings.pop("_init_setup_model", True):
        raise SettingError(
            "An agent is always built whole. Leave out _init_setup_model, and use load or set_parameters."
        )
    if isinstance(options := settings.get("replay_buffer_kwargs"), dict):
        for name, (value, reason) in _ALWAYS_SO.items():
            if options.get(name, value) != value:
                raise SettingError(f"Leave {name} out of replay_buffer_kwargs. {reason}")
        settings["replay_buffer_kwargs"] = {name: x for name, x in options.items() if name not in _ALWAYS_SO}
    if "replay_buffer_class" in settings:
        settings["replay_buffer_class"] = stood_for(settings["replay_buffer_class"])
    if settings.get("rollout_buffer_class") is RolloutBuffer:
        del settings["rollout_buffer_class"]
    return settings


def for_inference(overrides: dict[str, Any]) -> dict[str, Any]:
    """Scripts that only act replace `clip_range` with 0, which as a plain setting would be a mistake."""
    return overrides | {"clip_range": Schedule.linear(0)} if overrides.get("clip_range") == 0 else overrides
