"""What SB3's scripts read from a model, set on it and call, beyond an agent's own interface."""

import copy
import math
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import nn

from paceline import archive
from paceline.common.adapters.arguments import as_callable
from paceline.common.adapters.monitor import promote
from paceline.common.adapters.rollout_buffer import RolloutBuffer
from paceline.common.vec_env.base import VecEnv, normalizer_of
from paceline.common.vec_env.batches import DummyVecEnv
from paceline.common.vec_env.view import EnvsView
from paceline.envs.image_layout import as_given
from paceline.envs.serial import SerialEnvs
from paceline.errors import SettingError, suggest
from paceline.extensions import is_a
from paceline.reporting.logger import Logger
from paceline.schedules import ScheduleFunction
from paceline.spaces import map_tree
from paceline.training import Agent, model_file


def _refused(name: str, cure: str) -> property:
    def refuse(*_: Any) -> None:
        raise AttributeError(f"Paceline has no {name}. {cure}.")

    return property(refuse, refuse)


class _Sb3Logger(Logger):
    """Has the values and the formats of one of SB3's own loggers."""

    def __init__(self, theirs: Any) -> None:
        super().__init__(theirs.output_formats, theirs.dir)
        for name in ("name_to_value", "name_to_count", "name_to_excluded"):
            setattr(self, name, getattr(theirs, name))


class _Sb3LoggerSubclass(_Sb3Logger):
    """A user's subclass of SB3's logger records and writes for itself. This adds the outputs of `learn`."""

    def __init__(self, theirs: Any) -> None:
        super().__init__(theirs)
        self.outputs, self._theirs = [], theirs

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_theirs"), name)

    def record(self, *args: Any, **kwargs: Any) -> None:
        self._theirs.record(*args, **kwargs)

    def log(self, *args: Any, **kwargs: Any) -> None:
        self._theirs.log(*args, **kwargs)

    def dump(self, step: int = 0, keep: str | None = None) -> None:
        self._write({key: value for key, value in self.name_to_value.items() if not self._is_written(key)}, step)
        self._theirs.dump(step)


class Sb3Agent(Agent):
    """Nothing is an instance of this. `Agent` gets the members that `paceline.common.MEMBERS` lists from here."""

    def get_env(self) -> VecEnv | None:
        """The VecEnv that the agent was given, or its envs as one."""
        if self.envs is None:
            return None
        batch = as_given(self.envs)
        if batch.vec_env is None and type(batch) is SerialEnvs and batch.num_envs == 1:
            promote(batch.envs[0])
            DummyVecEnv.around(batch)
        batch.vec_env = batch.vec_env or EnvsView(batch)
        return batch.vec_env

    env = property(get_env, lambda self, env: self.set_env(env))

    def get_vec_normalize_env(self) -> Any:
        return normalizer_of(self.envs and self.envs.vec_env)

    _vec_normalize_env = property(get_vec_normalize_env)

    def set_logger(self, logger: Any) -> None:
        """It takes the place of the console that `verbose` turns on."""
        if not isinstance(logger, Logger):
            if not is_a(logger, "Logger") or not hasattr(logger, "output_formats"):
                raise SettingError(f"set_logger needs what paceline.common.logger.configure gives, not {logger!r}.")
            is_plain = type(logger).__module__.startswith("stable_baselines3.") and "dump" not in vars(logger)
            logger = _Sb3Logger(logger) if is_plain else _Sb3LoggerSubclass(logger)
        self.logger, self._parts.log.has_users_logger = logger, True

    _logger = property(lambda self: self.logger, set_logger)

    def dump_logs(self) -> None:
        if self._parts.session is None:
            self.logger.dump(self.num_timesteps)
        else:
            self._parts.session.write_row()

    _dump_logs = dump_logs

    @property
    def ep_info_buffer(self) -> deque[Mapping[str, Any]]:
        """The latest episodes, each with `r` and `l`, and whatever else its Monitor noted."""
        recent, records = list(self._parts.clock.recent), self._parts.clock.records
        loaded = recent[: max(len(recent) - len(records), 0)]
        records.extendleft({"r": each.total_reward, "l": each.length} for each in reversed(loaded))
        return records

    @property
    def ep_success_buffer(self) -> deque[bool]:
        return deque(each.success for each in self._parts.clock.recent if each.success is not None)

    @property
    def lr_schedule(self) -> ScheduleFunction:
        return as_callable(self.settings.learning_rate)

    @lr_schedule.setter
    def lr_schedule(self, schedule: ScheduleFunction) -> None:
        self.learning_rate = schedule

    def _setup_lr_schedule(self) -> None:
        """Scripts call it after assigning `learning_rate`."""
        self._parts.feed.sync()

    @property
    def rollout_buffer(self) -> RolloutBuffer:
        if not hasattr(self, "rollout"):
            raise AttributeError(f"Only an on-policy agent with an env has a rollout_buffer, and {self!r} doesn't.")
        return RolloutBuffer(self._parts.feed)

    @property
    def _last_obs(self) -> Any:
        """Within a callback's step, the observation that was acted on."""
        if self.envs is None or not self.num_timesteps:
            return None
        in_step = self._parts.session is not None and self._parts.session.in_step
        return map_tree(np.copy, (self._parts.feed.sampler.live if in_step else self.envs).observation)

    @_last_obs.setter
    def _last_obs(self, observation: Any) -> None:
        """Scripts set it when they have reset the env, or want that done."""
        self._parts.feed.forget_position()
        if self.envs is not None:
            self.sampler.reset()

    _current_progress_remaining = property(lambda self: self.progress_remaining)
    _total_timesteps = property(lambda self: int(steps) if (steps := self.budget.steps) < math.inf else 0)
    _episode_num = property(lambda self: self._parts.clock.episodes)
    _n_updates = property(lambda self: self.n_updates)
    start_time = property(lambda self: time.time_ns() - int(1e9 * self._parts.clock.seconds_since_start))
    exploration_schedule = _refused(
        "exploration_schedule", "Set exploration_initial_eps, exploration_final_eps and exploration_fraction"
    )
    collect_rollouts = _refused("collect_rollouts", "Call learn, or gather steps with paceline.Sampler")
    _setup_learn = _refused("_setup_learn", "Call learn; model.logger works before it")
    _setup_model = _refused("_setup_model", "Assigning a setting is enough, and load takes the fixed ones")

    def set_random_seed(self, seed: int | None = None) -> None:
        """Starts all random streams anew, and seeds the envs at their next reset."""
        if seed is not None:
            self._parts.feed.reseed(seed)

    def get_parameters(self) -> dict[str, Any]:
        """A snapshot of the state dicts of the policy and the optimisers."""
        return {name: copy.deepcopy(part.state_dict()) for name, part in _trained_parts(self).items()}

    def set_parameters(
        self, load_path_or_dict: archive.File | dict[str, Any], exact_match: bool = True, device: Any = "auto"
    ) -> None:
        """From `get_parameters`, or from a model file. If they don't fit, nothing changes."""
        self.Settings.create(type(self).__name__, {"device": device})
        given, parts = load_path_or_dict, _trained_parts(self)
        if not isinstance(given, dict):
            given = model_file.open_like(Agent, self, given).get_parameters()
        for name in given.keys() - parts.keys():
            raise SettingError(f"This agent has no part {name!r}. {suggest(name, parts)}")
        if exact_match and (missing := parts.keys() - given.keys()):
            raise SettingError(
                f"The parameters lack {', '.join(sorted(missing))}. Add them, or pass exact_match=False."
            )
        before = self.get_parameters()
        try:
            _load_parts(parts, given, exact_match)
        except (RuntimeError, ValueError, LookupError) as error:
            _load_parts(parts, before, True)
            raise SettingError(f"The parameters don't fit this agent. {error}") from None


def _trained_parts(agent: Agent) -> dict[str, Any]:
    """The policy, the modules that `setup` has added, and the optimisers, under SB3's names."""
    names = {name: "ent_coef_optimizer" if name == "ent_coef" else f"{name}.optimizer" for name in agent.optimizers}
    own = {*agent.policy.modules()}
    added = {name: x for name, x in vars(agent).items() if isinstance(x, nn.Module) and x not in own}
    return {"policy": agent.policy, **added} | {names[name]: each for name, each in agent.optimizers.items()}


def _load_parts(parts: dict[str, Any], states: dict[str, Any], strict: bool) -> None:
    for name, state in states.items():
        if isinstance(part := parts[name], nn.Module):
            part.load_state_dict(state, strict)
        else:  # its rate and other settings stay the agent's
            part.load_state_dict(part.state_dict() | {"state": copy.deepcopy(state["state"])})
