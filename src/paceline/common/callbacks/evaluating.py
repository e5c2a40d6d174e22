"""`EvalCallback`, and the callbacks that stop training on its results."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from paceline import archive
from paceline.common.adapters.callbacks import goes_on
from paceline.common.callbacks.base import BaseCallback, EventCallback, checked
from paceline.common.evaluation import play
from paceline.common.vec_env.base import is_vec_env
from paceline.common.vec_env.batches import DummyVecEnv
from paceline.common.vec_env.normalization import sync_envs_normalization
from paceline.common.vec_env.view import EnvsView
from paceline.envs import make_envs
from paceline.errors import SettingError
from paceline.training.evaluation import require_room_for
from paceline.training.kinds import Whole
from paceline.training.settings import convert

Folder = str | os.PathLike[str]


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
            checked(callback_on_new_best).parent = self
        if not is_vec_env(eval_env):
            is_one = hasattr(eval_env, "get_wrapper_attr")
            eval_env = DummyVecEnv([lambda: eval_env]) if is_one else EnvsView(make_envs(eval_env))
        self.eval_env, self.eval_freq = eval_env, eval_freq
        self.n_eval_episodes = convert("n_eval_episodes", n_eval_episodes, Whole(1))
        require_room_for(self.n_eval_episodes)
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
        if self.best_model_save_path is not None:
            Path(self.best_model_save_path).mkdir(parents=True, exist_ok=True)
        if self.log_path is not None:
            Path(self.log_path).parent.mkdir(parents=True, exist_ok=True)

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
            if self.best_model_save_path is not None:
                self.model.save(os.path.join(self._anchored(self.best_model_save_path), "best_model"))
            self.best_mean_reward = self.last_mean_reward  # only now, or a failed save would never be made up
            if (child := self.callback_on_new_best) is not None:
                go_on = goes_on(child.on_step(), child)
        return go_on and self._on_event()

    def _evaluate(self) -> None:
        sync_envs_normalization(self.training_env, self.eval_env)
        result = play(
            self.model,
            self.eval_env,
            self.n_eval_episodes,
            self.deterministic,
            self.render,
            self.warn,
            self.use_masking,
        )
        self.last_mean_reward = result.mean_return
        self._is_success_buffer = [each.success for each in result.episodes if each.success is not None]
        self.evaluations_timesteps.append(self.num_timesteps)
        self.evaluations_results.append(result.returns.tolist())
        self.evaluations_length.append([each.length for each in result.episodes])
        if self._is_success_buffer:
            self.evaluations_successes.append(self._is_success_buffer)
        if self.log_path is not None:
            self._save_results(Path(self._anchored(f"{self.log_path}.npz")))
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
        return self._conclude(f"the mean reward {self._best:.2f} has reached {self.reward_threshold}")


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
        return self._conclude(f"the last {self.no_improvement_evals} evaluations brought no new best model")
