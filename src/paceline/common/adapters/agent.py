"""What SB3's scripts read from a model, set on it and call, beyond an agent's own interface."""

import contextlib
import copy
import dataclasses
import math
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from paceline import archive
from paceline.common import overrides
from paceline.common.adapters.arguments import as_callable
from paceline.common.adapters.callbacks import is_sb3_callback
from paceline.common.adapters.monitor import Monitor, promote
from paceline.common.callbacks import CallbackList, ConvertCallback, ProgressBarCallback
from paceline.common.overrides import overridden
from paceline.common.policies import aliases_of
from paceline.common.save_util import name_of_optimizer, recursive_getattr
from paceline.common.subclassing import building
from paceline.common.subclassing.feeds import sb3_feed
from paceline.common.subclassing.session import Sb3Session, close_any
from paceline.common.vec_env.base import CUT, VecEnv, is_vec_env, normalizer_of
from paceline.common.vec_env.batches import DummyVecEnv
from paceline.common.vec_env.view import EnvsView, copied
from paceline.envs.image_layout import as_given
from paceline.envs.serial import SerialEnvs
from paceline.errors import SettingError, suggest
from paceline.extensions import is_a
from paceline.reporting.episodes import Episode, success_in
from paceline.reporting.logger import Logger
from paceline.reporting.monitor import monitored_envs
from paceline.schedules import ScheduleFunction
from paceline.training import Agent, Callback, OffPolicyAgent, model_file
from paceline.training.callbacks.base import as_list
from paceline.training.callbacks.progress import Progress


class _Aliases:
    def __get__(self, agent: Agent, owner: type) -> dict[str, Any]:
        return overrides.aliases(owner, aliases_of)


class _Prepared(CallbackList):
    """Holds what an overridden `_init_callback` has initialised."""

    def _init_callback(self) -> None:
        pass


def _of_the_position(part: str) -> property:
    """Scripts set these when they have stepped or reset the env, or want that done."""
    return property(lambda self: self._position(part), lambda self, x: sb3_feed(self).move(**{part: x}))


def _of_the_clock(name: str) -> property:
    return property(lambda self: getattr(self._parts.clock, name), lambda self, x: setattr(self._parts.clock, name, x))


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

    def _assign_env(self, env: Any) -> None:
        if (draft := building.draft_of(self)) is not None:
            draft.envs = None if env is None else monitored_envs(env, None)
        elif env is not None:
            self.set_env(env)
        elif self._parts.session is None:
            self._parts.feed.disconnect()
        else:
            raise SettingError("The env can't be taken from an agent during learn.")

    env = property(get_env, _assign_env, lambda self: setattr(self, "env", None))

    @staticmethod
    def _wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return env if is_vec_env(env) else DummyVecEnv([lambda: Monitor(env) if monitor_wrapper else env])

    policy_aliases: Any = _Aliases()

    def _get_policy_from_name(self, policy_name: str) -> Any:
        if policy_name not in self.policy_aliases:
            raise SettingError(f"There is no policy {policy_name!r}. {suggest(policy_name, self.policy_aliases)}")
        return self.policy_aliases[policy_name]

    def _setup_model(self: Any) -> None:
        """Builds the policy, the optimisers and the buffer from the settings."""
        own, was_built = overridden(self, overrides.IN_BUILDING), building.draft_of(self) is None
        for name, arguments in {"_setup_lr_schedule": (), "set_random_seed": (self.seed,)}.items():
            if name in own:
                getattr(self, name)(*arguments)
        building.build(self)
        for name in ("_convert_train_freq", "_create_aliases", "_maybe_recommend_cpu"):
            if name in own and hasattr(overrides.own_class(type(self)), name):
                getattr(self, name)()
        if was_built:
            building.finish(self)

    def _setup_learn(
        self: Any,
        total_timesteps: int,
        callback: Any = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[Any, Any]:
        """Starts the clock and the log. Gives the step to end at, and one callback that stands for all."""
        close_any(self)
        feed = sb3_feed(self)
        arguments, built_in, totals = feed.opening or (
            {"log_interval": None},
            list[Callback]([Progress()] * progress_bar),
            {},
        )
        given, prepared = as_list(callback), _Prepared([])
        if initialises := overridden(self, ["_init_callback"]):
            callback = [*(each for each in given if isinstance(each, Callback)), prepared]
        arguments = arguments | {"total_timesteps": total_timesteps, "callback": callback, "tb_log_name": tb_log_name}
        arguments |= {"reset_num_timesteps": reset_num_timesteps, "progress_bar": progress_bar}
        if overridden(self, ["logger"]) and is_a(self.logger, "Logger") and self.logger is not self._parts.log.logger:
            self.set_logger(self.logger)
        with contextlib.ExitStack() as stack:
            session = stack.enter_context(self._opened(Sb3Session, arguments, built_in, totals))
            if initialises:
                others = [each for each in given if not isinstance(each, Callback)]
                prepared.callbacks.append(self._init_callback(others[0] if len(others) == 1 else others or None, False))
            session.opened = stack.pop_all()
        feed.steps_at_start = self.num_timesteps
        if feed.is_by_hand:
            feed.mark()
        return (int(steps) if (steps := self.budget.steps) < math.inf else None), session.handle

    def _init_callback(self, callback: Any, progress_bar: bool = False) -> Any:
        given = [each if is_sb3_callback(each) else ConvertCallback(each) for each in as_list(callback)]
        given += [ProgressBarCallback()] * progress_bar
        (one := given[0] if len(given) == 1 else CallbackList(given)).init_callback(self)
        return one

    def _update_learning_rate(self, optimizers: Any) -> None:
        self.logger.record("train/learning_rate", rate := self.lr_schedule(self._current_progress_remaining))
        critics = self.numbers.get("critic_learning_rate")
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            is_critics = critics is not None and optimizer is self.optimizers.get("critic")
            for group in optimizer.param_groups:
                group["lr"] = critics if is_critics or (critics is not None and "setting" in group) else rate

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: float) -> None:
        clock = self._parts.clock
        is_as_counted = (num_timesteps, total_timesteps) == (clock.steps, clock.budget.steps)
        self._current_progress_remaining = None if is_as_counted else 1 - num_timesteps / total_timesteps

    @property
    def _current_progress_remaining(self) -> Any:
        own = getattr(self._parts.feed, "progress", None)
        return self.progress_remaining if own is None else own

    @_current_progress_remaining.setter
    def _current_progress_remaining(self, progress: float | None) -> None:
        sb3_feed(self).progress = progress

    def _update_info_buffer(self, infos: Any, dones: Any = None) -> None:
        """Notes the episodes that a Monitor has reported. SB3's off-policy loop counts them for itself."""
        clock, session = self._parts.clock, self._parts.session
        for i, info in enumerate(infos):
            if isinstance(info.get("episode"), Mapping):
                count, is_cut = clock.episodes, bool(info.get(CUT))
                episode = clock.add(Episode(0.0, 0, i, not is_cut, is_cut, success_in(info)), info, False)
                if isinstance(session, Sb3Session) and episode is not None:
                    session.note_episode(episode)
                clock.episodes = count if isinstance(self, OffPolicyAgent) else clock.episodes

    def _excluded_save_params(self) -> list[str]:
        return ["policy", "device", "env", "replay_buffer", "rollout_buffer", "_vec_normalize_env", "_logger"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        """The parts that have a `state_dict`, and the trained tensors outside those."""
        return ["policy", *map(name_of_optimizer, self.optimizers)], [*self.variables.keys() & {"log_ent_coef"}]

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
        self._parts.log.logger, self._parts.log.has_users_logger = logger, True

    _logger = property(lambda self: self._parts.log.logger, set_logger)
    _custom_logger = property(
        lambda self: self._parts.log.has_users_logger, lambda self, x: setattr(self._parts.log, "has_users_logger", x)
    )

    def dump_logs(self, iteration: int = 0) -> None:
        if (session := self._parts.session) is None:
            self.logger.dump(self.num_timesteps)
        else:
            session.iterations = iteration or session.iterations
            session.write_row()

    _dump_logs = dump_logs

    @property
    def ep_info_buffer(self) -> deque[Mapping[str, Any]]:
        """The latest episodes, each with `r` and `l`, and whatever else its Monitor noted."""
        recent, records = list(self._parts.clock.recent), self._parts.clock.records
        loaded = recent[: max(len(recent) - len(records), 0)]
        records.extendleft({"r": each.total_reward, "l": each.length} for each in reversed(loaded))
        return records

    @ep_info_buffer.setter
    def ep_info_buffer(self, records: Any) -> None:
        """Scripts assign an empty one to forget the episodes, or to keep more."""
        clock, records = (
            self._parts.clock,
            records if isinstance(records, deque) else deque(records or (), self.settings.stats_window_size),
        )
        episodes = (Episode(each["r"], each["l"], 0, True, False, None) for each in records)
        clock.records, clock.recent = records, deque(episodes, records.maxlen)

    @property
    def ep_success_buffer(self) -> deque[bool]:
        return deque(each.success for each in self._parts.clock.recent if each.success is not None)

    @ep_success_buffer.setter
    def ep_success_buffer(self, successes: Any) -> None:
        if successes:
            raise SettingError("ep_success_buffer follows the episodes, so only an empty one can be assigned.")
        recent = self._parts.clock.recent
        self._parts.clock.recent = deque((each._replace(success=None) for each in recent), recent.maxlen)

    @property
    def lr_schedule(self) -> ScheduleFunction:
        return as_callable(self.settings.learning_rate)

    @lr_schedule.setter
    def lr_schedule(self, schedule: ScheduleFunction) -> None:
        self.learning_rate = schedule

    def _setup_lr_schedule(self) -> None:
        """Scripts call it after assigning `learning_rate`."""
        self._parts.feed.sync()

    def _position(self, part: str) -> Any:
        """Within a callback's step, that of the observation that was acted on."""
        feed, session = self._parts.feed, self._parts.session
        if session is not None and session.in_step and part == "observation":
            return copied(feed.sampler.live.observation)
        if self.envs is None or (session is None and not self.num_timesteps):
            return None
        return getattr(sb3_feed(self).peek(is_stepping=session is not None), part)

    _last_obs, _last_episode_starts, _last_original_obs = map(_of_the_position, ("observation", "starts", "original"))
    _total_timesteps = property(
        lambda self: int(steps) if (steps := self.budget.steps) < math.inf else 0,
        lambda self, steps: setattr(self, "budget", dataclasses.replace(self.budget, steps=steps)),
    )
    _episode_num, _n_updates = _of_the_clock("episodes"), _of_the_clock("n_updates")
    _num_timesteps_at_start = property(lambda self: getattr(self._parts.feed, "steps_at_start", 0))
    _stats_window_size = property(lambda self: self.settings.stats_window_size)
    start_time = property(lambda self: time.time_ns() - int(1e9 * self._parts.clock.seconds_since_start))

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
    own = {*agent.policy.modules()}
    added = {name: x for name, x in vars(agent).items() if isinstance(x, nn.Module) and x not in own}
    if overridden(agent, ["_get_torch_save_params"]):
        return {name: recursive_getattr(agent, name) for name in agent._get_torch_save_params()[0]}  # type: ignore[attr-defined]  # noqa: SLF001
    return {"policy": agent.policy, **added} | {name_of_optimizer(name): x for name, x in agent.optimizers.items()}


def _load_parts(parts: dict[str, Any], states: dict[str, Any], strict: bool) -> None:
    for name, state in states.items():
        if isinstance(part := parts[name], nn.Module):
            part.load_state_dict(state, strict)
        elif not isinstance(part, Optimizer):
            part.load_state_dict(state)
        else:  # its rate and other settings stay the agent's
            part.load_state_dict(part.state_dict() | {"state": copy.deepcopy(state["state"])})
