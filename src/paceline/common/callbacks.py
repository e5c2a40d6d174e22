"""SB3's callbacks. Their frequencies count steps of the whole VecEnv, unless they say timesteps."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from paceline import archive
from paceline.common.evaluation import play
from paceline.common.vec_env import DummyVecEnv, sync_envs_normalization
from paceline.envs import make_envs
from paceline.envs.vec.base import is_vec_env
from paceline.envs.vec.view import EnvsView
from paceline.errors import SettingError
from paceline.reporting.logger import Logger
from paceline.training import reach
from paceline.training.callbacks import is_sb3_callback
from paceline.training.kinds import Whole
from paceline.training.progress import Progress
from paceline.training.sb3_callbacks import goes_on
from paceline.training.settings import convert

Folder = str | os.PathLike[str]


class BaseCallback:
    """Override `_on_step`, and any other method that starts with `_on` or is `_init_callback`."""

    _noted_attributes = ("_own_model",)
    _own_model: Any

    def __init__(self, verbose: int = 0) -> None:
        super().__init__()
        self.verbose, self.n_calls, self.num_timesteps = verbose, 0, 0
        self.locals: dict[str, Any] = {}
        self.globals: dict[str, Any] = {}
        self.parent: Any = None

    @property
    def model(self) -> Any:
        reach.note_request()
        return self._own_model

    @model.setter
    def model(self, model: Any) -> None:
        self._own_model = model

    @property
    def training_env(self) -> Any:
        return self._own_model.get_env()

    @property
    def logger(self) -> Logger:
        return self._own_model.logger

    def _init_callback(self) -> None: ...

    def _on_training_start(self) -> None: ...

    def _on_rollout_start(self) -> None: ...

    def _on_step(self) -> bool:
        """False stops training."""
        return True

    def _on_rollout_end(self) -> None: ...

    def _on_training_end(self) -> None: ...

    def init_callback(self, model: Any) -> None:
        if not hasattr(self, "n_calls"):
            raise SettingError(f"{type(self).__name__}.__init__ must call super().__init__().")
        self.model = model
        self._init_callback()

    def on_training_start(self, locals_: dict[str, Any], globals_: dict[str, Any]) -> None:
        self.locals, self.globals, self.num_timesteps = locals_, globals_, self.model.num_timesteps
        self._on_training_start()

    def on_rollout_start(self) -> None:
        self._on_rollout_start()

    def on_step(self) -> bool:
        self.n_calls, self.num_timesteps = self.n_calls + 1, self._own_model.num_timesteps
        answer = self._on_step()
        return answer is True or goes_on(answer, self)

    def on_rollout_end(self) -> None:
        self._on_rollout_end()

    def on_training_end(self) -> None:
        self._on_training_end()

    def update_locals(self, locals_: dict[str, Any]) -> None:
        self.locals.update(locals_)
        self.update_child_locals(locals_)

    def update_child_locals(self, locals_: dict[str, Any]) -> None: ...

    def _say(self, text: str, verbosity: int = 1) -> None:
        if self.verbose >= verbosity:
            print(text)


def _checked(callback: Any) -> Any:
    if not is_sb3_callback(callback):
        raise SettingError(f"This needs a BaseCallback, not {callback!r}. Pass other kinds to learn, in a list.")
    return callback


class CallbackList(BaseCallback):
    """All are called at each step, and any can stop training."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        super().__init__()
        self.callbacks = [_checked(each) for each in callbacks]

    def _init_callback(self) -> None:
        for each in self.callbacks:
            each.parent = self.parent
            each.init_callback(self.model)

    def _on_training_start(self) -> None:
        for each in self.callbacks:
            each.on_training_start(self.locals, self.globals)

    def _on_rollout_start(self) -> None:
        for each in self.callbacks:
            each.on_rollout_start()

    def _on_step(self) -> bool:
        return all([goes_on(each.on_step(), each) for each in self.callbacks])  # noqa: C419 (none is skipped)

    def _on_rollout_end(self) -> None:
        for each in self.callbacks:
            each.on_rollout_end()

    def _on_training_end(self) -> None:
        for each in self.callbacks:
            each.on_training_end()

    def update_child_locals(self, locals_: dict[str, Any]) -> None:
        for each in self.callbacks:
            each.update_locals(locals_)


class EventCallback(BaseCallback):
    """Steps its child `callback` whenever a subclass calls `_on_event`."""

    def __init__(self, callback: Any = None, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.callback = callback
        if callback is not None:
            _checked(callback).parent = self

    def _children(self) -> list[Any]:
        return [] if self.callback is None else [self.callback]

    def init_callback(self, model: Any) -> None:
        super().init_callback(model)
        for child in self._children():
            child.init_callback(model)

    def on_training_start(self, locals_: dict[str, Any], globals_: dict[str, Any]) -> None:
        super().on_training_start(locals_, globals_)
        for child in self._children():
            child.on_training_start(locals_, globals_)

    def _on_event(self) -> bool:
        return self.callback is None or goes_on(self.callback.on_step(), self.callback)

    def update_child_locals(self, locals_: dict[str, Any]) -> None:
        for child in self._children():
            child.update_locals(locals_)


class ConvertCallback(BaseCallback):
    """Calls a function of the locals and the globals at each step."""

    def __init__(self, callback: Callable[[dict[str, Any], dict[str, Any]], Any] | None, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.callback = callback

    def _on_step(self) -> bool:
        return self.callback is None or self.callback(self.locals, self.globals)


class EveryNTimesteps(EventCallback):
    """Fires when the steps over all envs reach a multiple of `n_steps`."""

    def __init__(self, n_steps: int, callback: Any) -> None:
        super().__init__(callback)
        self.n_steps, self.last_time_trigger = convert("n_steps", n_steps, Whole(1)), 0

    def _init_callback(self) -> None:
        self.last_time_trigger = self.model.num_timesteps

    def _on_step(self) -> bool:
        if self.num_timesteps // self.n_steps == self.last_time_trigger // self.n_steps:
            return True
        self.last_time_trigger = self.num_timesteps
        return self._on_event()


class LogEveryNTimesteps(EveryNTimesteps):
    def __init__(self, n_steps: int) -> None:
        super().__init__(n_steps, None)

    def _on_event(self) -> bool:
        self.model.dump_logs()
        return True


class CheckpointCallback(BaseCallback):
    """Writes `<name_prefix>_<timesteps>_steps.zip`, and if asked the replay and the VecNormalize beside it."""

    def __init__(
        self,
        save_freq: int,
        save_path: Folder,
        name_prefix: str = "rl_model",
        save_replay_buffer: bool = False,
        save_vecnormalize: bool = False,
        verbose: int = 0,
    ) -> None:
        super().__init__(verbose)
        self.save_freq = convert("save_freq", save_freq, Whole(1))
        self.save_path, self.name_prefix = save_path, name_prefix
        self.save_replay_buffer, self.save_vecnormalize = save_replay_buffer, save_vecnormalize

    def _init_callback(self) -> None:
        os.makedirs(self.save_path, exist_ok=True)

    def _checkpoint_path(self, checkpoint_type: str = "", extension: str = "") -> str:
        name = f"{self.name_prefix}_{checkpoint_type}{self.num_timesteps}_steps.{extension}"
        return os.path.join(self.save_path, name)

    def _on_step(self) -> bool:
        if self.n_calls % self.save_freq:
            return True
        self.model.save(path := self._checkpoint_path(extension="zip"))
        self._say(f"Saved {path}", verbosity=2)
        if self.save_replay_buffer and hasattr(self.model, "save_replay_buffer"):
            self.model.save_replay_buffer(self._checkpoint_path("replay_buffer_", "pkl"))
        if self.save_vecnormalize and (normalizer := self.model.get_vec_normalize_env()) is not None:
            normalizer.save(self._checkpoint_path("vecnormalize_", "pkl"))
        return True


class EvalCallback(EventCallback):
    """Evaluates every `eval_freq` steps, under masks if the agent learns under them.

    It keeps `best_model.zip` in `best_model_save_path`, and all results in `log_path`'s `evaluations.npz`.
    """

    use_masking: bool | None = None

    def __init__(
        self,
        eval_env: Any,
        callback_on_new_best: Any = None,
        callback_after_eval: Any = None,
        n_eval_episodes: int = 5,
        eval_freq: int = 10_000,
        log_path: Folder | None = None,
        best_model_save_path: Folder | None = None,
        deterministic: bool = True,
        render: bool = False,
        verbose: int = 1,
        warn: bool = True,
    ) -> None:
        super().__init__(callback_after_eval, verbose)
        self.callback_on_new_best = callback_on_new_best
        if callback_on_new_best is not None:
            _checked(callback_on_new_best).parent = self
        if not is_vec_env(eval_env):
            is_one = hasattr(eval_env, "get_wrapper_attr")
            eval_env = DummyVecEnv([lambda: eval_env]) if is_one else EnvsView(make_envs(eval_env))
        self.eval_env, self.eval_freq = eval_env, eval_freq
        self.n_eval_episodes = convert("n_eval_episodes", n_eval_episodes, Whole(1))
        self.deterministic, self.render, self.warn = deterministic, render, warn
        self.best_model_save_path = best_model_save_path
        self.log_path = None if log_path is None else os.path.join(log_path, "evaluations")
        self.best_mean_reward = self.last_mean_reward = -np.inf
        self.evaluations_timesteps: list[int] = []
        self.evaluations_results: list[list[float]] = []
        self.evaluations_length: list[list[int]] = []
        self.evaluations_successes: list[list[bool]] = []
        self._is_success_buffer: list[bool] = []

    def _children(self) -> list[Any]:
        return [child for child in (self.callback, self.callback_on_new_best) if child is not None]

    def _init_callback(self) -> None:
        sync_envs_normalization(self.training_env, self.eval_env)  # a mismatch shows now, not after hours
        for folder in filter(None, (self.best_model_save_path, self.log_path and os.path.dirname(self.log_path))):
            os.makedirs(folder, exist_ok=True)

    def _log_success_callback(self, locals_: dict[str, Any], globals_: dict[str, Any]) -> None:
        """For a subclass that calls `evaluate_policy` itself."""
        if locals_["done"] and (success := locals_["info"].get("is_success")) is not None:
            self._is_success_buffer.append(success)

    def _on_step(self) -> bool:
        if self.eval_freq <= 0 or self.n_calls % self.eval_freq:
            return True
        self._evaluate()
        go_on = True
        if self.last_mean_reward > self.best_mean_reward:
            self._say("New best mean reward!")
            self.best_mean_reward = self.last_mean_reward
            if self.best_model_save_path is not None:
                self.model.save(os.path.join(self.best_model_save_path, "best_model"))
            if (child := self.callback_on_new_best) is not None:
                go_on = goes_on(child.on_step(), child)
        return go_on and self._on_event()

    def _evaluate(self) -> None:
        sync_envs_normalization(self.training_env, self.eval_env)
        options: dict[str, Any] = {"render": self.render, "warn": self.warn, "use_masking": self.use_masking}
        result = play(self.model, self.eval_env, self.n_eval_episodes, self.deterministic, **options)
        self.last_mean_reward = result.mean_return
        self._is_success_buffer = [each.success for each in result.episodes if each.success is not None]
        self.evaluations_timesteps.append(self.num_timesteps)
        self.evaluations_results.append(result.returns.tolist())
        self.evaluations_length.append([each.length for each in result.episodes])
        self.evaluations_successes += [self._is_success_buffer] if self._is_success_buffer else []
        if self.log_path is not None:
            self._save_results(Path(f"{self.log_path}.npz"))
        self._say(f"Eval at {self.num_timesteps:,} steps: {result}")
        self.logger.record("eval/mean_reward", result.mean_return)
        self.logger.record("eval/mean_ep_length", result.mean_length)
        if result.success_rate is not None:
            self.logger.record("eval/success_rate", result.success_rate)
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)

    def _save_results(self, path: Path) -> None:
        arrays: dict[str, Any] = {
            "timesteps": self.evaluations_timesteps,
            "results": self.evaluations_results,
            "ep_lengths": self.evaluations_length,
        }
        if len({len(row) for row in self.evaluations_successes}) == 1:  # a ragged array would need pickle
            arrays["successes"] = self.evaluations_successes
        with archive.atomic_writer(path) as stream:
            np.savez(stream, **arrays)


class _AfterEvaluation(BaseCallback):
    @property
    def _best(self) -> float:
        if not hasattr(self.parent, "best_mean_reward"):
            raise SettingError(
                f"{type(self).__name__} must be an EvalCallback's callback_on_new_best or callback_after_eval."
            )
        return self.parent.best_mean_reward


class StopTrainingOnRewardThreshold(_AfterEvaluation):
    def __init__(self, reward_threshold: float, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.reward_threshold = reward_threshold

    def _on_step(self) -> bool:
        if self._best < self.reward_threshold:
            return True
        self._say(f"Stopping: the mean reward {self._best:.2f} has reached {self.reward_threshold}.")
        return False


class StopTrainingOnNoModelImprovement(_AfterEvaluation):
    """Stops after more than `max_no_improvement_evals` in a row, not counting the first `min_evals`."""

    def __init__(self, max_no_improvement_evals: int, min_evals: int = 0, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.max_no_improvement_evals, self.min_evals = max_no_improvement_evals, min_evals
        self.last_best_mean_reward, self.no_improvement_evals = -np.inf, 0

    def _on_step(self) -> bool:
        is_idle = self.n_calls > self.min_evals and self._best <= self.last_best_mean_reward
        self.no_improvement_evals = self.no_improvement_evals + 1 if is_idle else 0
        self.last_best_mean_reward = self._best
        if self.no_improvement_evals <= self.max_no_improvement_evals:
            return True
        self._say(f"Stopping: the last {self.no_improvement_evals} evaluations brought no new best model.")
        return False


class StopTrainingOnMaxEpisodes(BaseCallback):
    """Stops after `max_episodes` times the number of envs."""

    def __init__(self, max_episodes: int, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.max_episodes, self.n_episodes = max_episodes, 0

    def _on_step(self) -> bool:
        dones = self.locals["dones"]
        self.n_episodes += int(np.count_nonzero(dones))
        if self.n_episodes < self.max_episodes * len(dones):
            return True
        self._say(f"Stopping after {self.n_episodes} episodes, at {self.num_timesteps:,} steps.")
        return False


class ProgressBarCallback(BaseCallback):
    """What `learn(progress_bar=True)` shows."""

    def __init__(self) -> None:
        super().__init__()
        self._progress = Progress()

    def _on_training_start(self) -> None:
        self._progress.on_training_start(self.model)
        self.model.loop.ending.callback(self._progress.on_training_end, self.model)

    def _on_step(self) -> bool:
        self._progress.on_update_end(self._own_model)
        return True
