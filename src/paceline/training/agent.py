"""What users hold: learn, predict, save and load."""

import contextlib
import io
import math
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np

from paceline import archive, engine
from paceline.envs import EnvLike, Envs
from paceline.envs.image_layout import in_layout
from paceline.envs.vec.base import normalizer_of
from paceline.errors import SettingError
from paceline.policies.policy import tells_of_vec_normalize
from paceline.reporting.episodes import Tally
from paceline.reporting.logger import Logger
from paceline.reporting.system import get_system_info
from paceline.spaces import Tree, require_same
from paceline.training import continuation, hardware, model_file
from paceline.training.actors import StatisticsTracker
from paceline.training.callbacks import Callback, as_callbacks
from paceline.training.evaluator import Evaluator
from paceline.training.kinds import MAX_ENVS, NONE, Either, Whole
from paceline.training.learner import seed_globally
from paceline.training.loop import Budget, Loop, RolloutProgress
from paceline.training.outputs import outputs_for
from paceline.training.progress import Progress
from paceline.training.run_folder import RunFolder
from paceline.training.sampler import Sampler
from paceline.training.sb3_callbacks import adapted
from paceline.training.sb3_surface import Sb3Surface, batch_of, for_inference, in_our_terms, stood_for
from paceline.training.settings import convert, describe

Hook = Callable[..., bool] | None
_INFO_RECORDS = 10_000


class _ClassMethodOnly(classmethod):
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        method = super().__get__(instance, owner)

        def warn_and_load(*args: Any, **kwargs: Any) -> Any:
            name = type(instance).__name__
            warnings.warn(
                f"load gives a new agent and leaves this one as it is. Write model = {name}.load(...).", stacklevel=2
            )
            return method(*args, **kwargs)

        return method if instance is None else warn_and_load


class Agent(Sb3Surface):
    """The base of every algorithm. Each setting is a keyword argument here, and an attribute afterwards.

    Args:
        policy: "MlpPolicy", "MultiInputPolicy", "CnnPolicy", or a subclass of the algorithm's policy.
        env: An id, a Gymnasium env, a function that makes one, a Gymnasium vector env or a VecEnv.
        n_envs: How many envs to make from an id or a function.
    """

    default_log_interval: ClassVar[int] = 1

    def __init__(
        self, policy: Any, env: EnvLike, *learning_rate: Any, n_envs: int | None = None, **settings: Any
    ) -> None:
        if len(learning_rate) + ("learning_rate" in settings) > 1:
            raise TypeError(f"{type(self).__name__} takes only policy, env and learning_rate by position.")
        settings.update(zip(["learning_rate"], learning_rate, strict=False))
        checked = self.Settings.create(type(self).__name__, in_our_terms(settings))
        entropy = seed_globally(checked.seed)
        envs = batch_of(env, convert("n_envs", n_envs, Either(NONE, Whole(1, MAX_ENVS))))
        spaces = envs.observation_space, envs.action_space
        self._assemble(stood_for(policy), *spaces, checked, entropy, envs.num_envs)
        self.set_env(envs)
        if checked.seed is not None:
            self._seed_env(checked.seed)

    def _assemble(
        self, policy: Any, observation_space: Any, action_space: Any, settings: Any, entropy: int, n_envs: int
    ) -> None:
        self.n_envs, window = n_envs, settings.stats_window_size
        self._tally = Tally(recent=deque(maxlen=window), records=deque(maxlen=window))
        self.budget = Budget()
        self.logger, self._custom_logger = Logger(), False
        self.stop_reason: str | None = None
        self.evaluations: list[dict[str, Any]] = []
        """A row for each variant in each evaluation during training."""
        self.best_model: archive.File | None = None
        self._last_run: tuple[Path, dict[str, int]] | None = None
        """The folder that this agent last wrote a checkpoint to, and the rows in its logs then."""
        self._loop: Any = None
        self._earlier_seconds = 0.0
        self._under_way: RolloutProgress | None = None
        self._saved_position: dict[str, Any] | None = None
        self._sampler: Sampler | None = None
        self._vec_env = None
        self._has_explained_device = False
        self._env_recipe: dict[str, Any] | None = None
        self._build(policy, observation_space, action_space, settings, entropy)
        self._sync()

    def __repr__(self) -> str:
        env = self.envs.name if self.envs else "no env"
        policy = self._policy_name
        settings = describe({"n_envs": self.n_envs} | self.settings.changed())
        weights = sum(each.numel() for each in self.policy.parameters() if each.requires_grad)
        return (
            f"<{type(self).__name__}({policy}, {env}, {settings}): {weights:,} weights, {self.num_timesteps:,} steps>"
        )

    @property
    def num_timesteps(self) -> int:
        return self._tally.steps

    @num_timesteps.setter
    def num_timesteps(self, steps: int) -> None:
        """The counts go on from there, with a new rollout."""
        if self._loop is not None:
            raise SettingError("num_timesteps can't be assigned during learn.")
        self._tally.steps = convert("num_timesteps", steps, Whole(0))
        self._under_way = self._saved_position = None

    @property
    def seconds(self) -> float:
        """Spent in `learn`, over all the sittings of this run."""
        return self._earlier_seconds + (self._loop.seconds if self._loop else 0.0)

    @property
    def _policy_name(self) -> str:
        return getattr(self._policy_choice, "__name__", self._policy_choice)

    @property
    def progress_remaining(self) -> float:
        return self.budget.remaining(self._tally)

    @property
    def sampler(self) -> Sampler:
        if self._sampler is None:
            raise SettingError("This agent has no env. Pass env= to load, or call set_env.")
        return self._sampler

    @property
    def envs(self) -> Envs | None:
        return self._sampler.envs if self._sampler else None

    def set_env(self, env: EnvLike, force_reset: bool = True) -> None:
        """Trains on other envs from now on. They need the same spaces, and may be more or fewer."""
        if not force_reset and self._sampler:
            if env is self.get_env():
                return
            raise SettingError("Other envs always start with a reset. Leave out force_reset=False.")
        given = batch_of(env, self.n_envs if isinstance(env, str) else None)
        envs = in_layout(given, self.observation_space)
        if (wrapper := normalizer_of(getattr(given, "venv", None))) is not None:
            _refuse_double_normalization(self.policy.normalizer, wrapper)
            self.policy.was_normalized = bool(wrapper.norm_obs)
        require_same("env's observation", envs.observation_space, self.observation_space)
        require_same("env's action", envs.action_space, self.action_space)
        self._meet(envs)
        # A seed that depends on the step count keeps a continued run from seeing its first episodes again.
        seed = int(self._seed_for("sampler", self.num_timesteps).generate_state(1, np.uint64)[0])
        sampler = Sampler(envs, self.policy, seed=seed, history=_INFO_RECORDS, **self._engine_options)
        if self.settings.seed is None:
            sampler._seed_envs(None)  # the user may have seeded the envs
        sampler._tally = self._tally
        if self.policy.normalizer.is_active:
            sampler._tracker = StatisticsTracker(
                self.policy.normalizer, self.now.gamma, envs, sampler._live, **self._engine_options
            )
        self.n_envs, self._sampler, self._env_recipe, self._under_way = envs.num_envs, sampler, envs.recipe, None
        self._adopted, self._vec_env = None, given
        self._sync()

    def _sync(self) -> None:
        if self._adopted is not self.settings or self._current.schedules:
            self._refresh(self.progress_remaining)

    def configure(self) -> None:
        if self._sampler:
            self._sampler.info_interval = self.settings.info_interval

    def learn(
        self,
        total_timesteps: float | None = None,
        callback: Any = None,
        log_interval: int | Literal["default"] | None = "default",
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        total_episodes: int | None = None,
        eval_env: EnvLike | None = None,
        eval_freq: int = 10_000,
        n_eval_episodes: int = 10,
        out: str | Path | None = None,
        checkpoint_freq: int | None = None,
    ) -> Self:
        """Trains for `total_timesteps` steps or `total_episodes` episodes, whichever comes first.

        A budget of steps is rounded up to whole rollouts. With `reset_num_timesteps=False`, counts,
        schedules and open episodes go on from where they are, and the budget is additional; without
        a budget, the last one is finished. `eval_env` adds an `Evaluator`, and `out` a `RunFolder`.
        """
        model_file.require_schedules(self)
        budget = self._budget_for(total_timesteps, total_episodes, reset_num_timesteps)
        log_interval = self.default_log_interval if log_interval == "default" else log_interval
        interval = convert("log_interval", log_interval, Either(NONE, Whole(1)))
        name = tb_log_name or type(self).__name__
        arguments = {"log_interval": interval, "tb_log_name": name, "reset_num_timesteps": reset_num_timesteps}
        callbacks = adapted(as_callbacks(callback), arguments | {"progress_bar": progress_bar, "callback": callback})
        callbacks += _built_in_callbacks(progress_bar, eval_env, eval_freq, n_eval_episodes, out, checkpoint_freq)
        callbacks.sort(key=lambda each: isinstance(each, RunFolder))  # a checkpoint holds what the others did
        self._join_team()
        if self.team.rank:
            callbacks = [each for each in callbacks if not isinstance(each, Evaluator | RunFolder | Progress)]

        self.sampler.reset_rate()
        self._give_notices()
        if reset_num_timesteps:
            if callbacks and isinstance(folder := callbacks[-1], RunFolder):
                folder._require_usable()  # before the counts are lost
            self._restart()
        else:
            self._carry_on()
        self.budget, self.stop_reason = budget, None
        outputs = outputs_for(self.logger, self.settings, name, reset_num_timesteps, self._custom_logger)
        with contextlib.nullcontext() if self.team.rank else outputs:
            self._loop = Loop(self, callbacks, interval)
            try:
                self._loop.run()
            finally:
                self._earlier_seconds, self._loop = self.seconds, None
        return self

    def _give_notices(self) -> None:
        if self.settings.device == "auto" and not self._has_explained_device:
            self._has_explained_device = True
            hardware.explain_choice(self._device)
        if self.policy.was_normalized and self.get_vec_normalize_env() is None:
            warnings.warn("This agent was trained under VecNormalize, and now learns without it.", stacklevel=3)
            self.policy.was_normalized = False

    def _budget_for(self, steps: Any, episodes: Any, from_zero: bool) -> Budget:
        if steps is None and episodes is None:
            if from_zero or self.budget == Budget():
                raise SettingError("learn needs total_timesteps or total_episodes.")
            return self.budget
        done = Tally() if from_zero else self._tally
        return Budget(
            math.inf if steps is None else done.steps + convert("total_timesteps", steps, Whole(0)),
            math.inf if episodes is None else done.episodes + convert("total_episodes", episodes, Whole(0)),
        )

    def stop(self, reason: str = "a callback") -> None:
        """Ends `learn` after the current step, and any update that it completes."""
        self.stop_reason, self.sampler._pause_at = reason, 0

    def predict(
        self,
        observation: Tree,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, Any]:
        """See `Policy.predict`."""
        masks = {} if action_masks is None else {"action_masks": action_masks}
        return self.policy.predict(observation, state, episode_start, deterministic, **masks)

    def explain(self) -> str:
        """What runs natively, what goes through PyTorch, and why."""
        return "\n".join(str(function.explain()) for function in self._captured_functions())

    def _captured_functions(self) -> list[engine.Captured]:
        sampler = self._sampler
        acting = [each.function for each in (sampler._actor, sampler._tracker) if each] if sampler else []
        return [*filter(None, acting), *self._captured.values()]

    def save(
        self, path: archive.File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Writes all but the replay. A path without a suffix gets `.zip`. Of several ranks, only 0 writes."""
        if include or set(exclude or ()) & self.settings.kinds().keys() - {"tensorboard_log"}:
            raise SettingError(
                "A model file always has the same parts, so save can neither include more nor exclude a setting. "
                "Use save_replay_buffer for the replay, and the arguments of load to replace settings."
            )
        if not (self.team.rank and isinstance(path, str | os.PathLike)):
            archive.write(path, "model", model_file.describe(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """What saving and loading would give: an agent without an env or a replay."""
        self.save(file := io.BytesIO())
        return type(self).load(file, **{name: getattr(self.settings, name) for name in self.settings.functions()})

    @_ClassMethodOnly
    def load(
        cls: Any,
        path: archive.File,
        env: EnvLike | None = None,
        device: str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool | None = None,
        **overrides: Any,
    ) -> Any:
        """A saved agent. `custom_objects` and `overrides` both replace saved settings.

        With `force_reset`, training goes on with new episodes and a new rollout, not from where it was saved.
        """
        if print_system_info:
            get_system_info()
        overrides = for_inference(in_our_terms({"device": device, **(custom_objects or {}), **overrides}))
        with archive.reading(path, "model", "checkpoint") as content:
            agent = model_file.build(cls, path, content, overrides)
            agent.policy.was_normalized = tells_of_vec_normalize(content)
            if "replay" in content:
                agent.replay_buffer._restore_from(content["replay"])
        if force_reset:
            agent._saved_position = None
        if env is not None:
            agent.set_env(env)
        return agent

    # What the loop asks of an algorithm.

    def _restart(self) -> None:
        """Counts from zero again, with new episodes."""
        self._tally.steps = self._tally.episodes = 0
        self._tally.recent.clear()
        self._tally.records.clear()
        self.evaluations, self._earlier_seconds = [], 0.0
        self._under_way = self._saved_position = self._last_run = self.best_model = None
        self.sampler.reset()

    def _carry_on(self) -> None:
        """After loading, takes up the saved rollout and episodes."""
        if self._saved_position is not None:
            position, self._saved_position = self._saved_position, None
            continuation.restore(self, position)

    @property
    def _in_rollout(self) -> bool:
        return self._under_way is not None

    def _start_rollout(self) -> None:
        self._sync()
        self._under_way = RolloutProgress(self._tally.steps, self._tally.episodes, self.progress_remaining)

    def _collect(self, on_step: Hook, on_episodes: Hook) -> bool:
        """Samples on for the next update. False if it paused before there was enough."""
        raise NotImplementedError

    def _finish_rollout(self) -> None:
        """Learns from what has been sampled."""
        assert self._under_way is not None
        first_step, self._under_way = self._under_way.first_step, None
        self._sync()
        self._learn_from_rollout(first_step)

    def _learn_from_rollout(self, first_step: int) -> None:
        raise NotImplementedError

    def _position(self) -> dict[str, Any]:
        """What a family of algorithms needs, beyond its weights, to go on exactly."""
        return {}

    def _take_position(self, position: dict[str, Any]) -> None:
        """The reverse. `_under_way` has been set."""

    def _log_count(self, iterations: int) -> int:
        """What `log_interval` counts."""
        return iterations

    def rollout_statistics(self) -> dict[str, float]:
        return {}

    def train_statistics(self) -> dict[str, float]:
        rate = next(iter(self.optimizers.values())).param_groups[0]["lr"]
        return {"n_updates": self.n_updates, "learning_rate": rate, **self.metrics.drain()}


def _built_in_callbacks(
    progress_bar: bool, eval_env: Any, eval_freq: int, n_eval_episodes: int, out: Any, checkpoint_freq: int | None
) -> list[Callback]:
    """Those that the arguments of `learn` are short for."""
    if (eval_env is None and (eval_freq, n_eval_episodes) != (10_000, 10)) or (out is None and checkpoint_freq):
        raise SettingError("eval_freq and n_eval_episodes need eval_env, and checkpoint_freq needs out.")
    callbacks: list[Callback] = [Progress()] if progress_bar else []
    callbacks += [] if eval_env is None else [Evaluator(eval_env, eval_freq, n_eval_episodes)]
    return callbacks + ([] if out is None else [RunFolder(out, checkpoint_freq)])


def _refuse_double_normalization(own: Any, wrapper: Any) -> None:
    if (wrapper.norm_obs and len(own.observations)) or (wrapper.norm_reward and own.returns):
        raise SettingError("This agent normalises by itself, so VecNormalize would do it twice. Leave out one of them.")
