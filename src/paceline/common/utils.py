"""SB3's small helpers."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from paceline.common.logger import Logger, configure
from paceline.common.paths import submodule_getter
from paceline.reporting.logger import latest_run, run_folder_in
from paceline.reporting.system import get_system_info  # noqa: F401
from paceline.schedules import Schedule, ScheduleFunction
from paceline.spaces import Layout, Tree, map_tree, require_same
from paceline.training.learning import hardware
from paceline.training.learning.learner import seed_globally
from paceline.training.settings import Settings

__getattr__ = submodule_getter(__name__)


def set_random_seed(seed: int, using_cuda: bool = False) -> None:
    """Seeds Python, NumPy and PyTorch, and so any agent that is made afterwards without a seed of its own."""
    seed_globally(int(seed))
    torch.manual_seed(seed)
    if using_cuda:
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False


def get_device(device: Any = "auto") -> torch.device:
    """For "auto" it is the CPU. An agent makes that choice from its networks' size, and then moves them itself."""
    name = Settings(device=device).device
    return hardware.find("cpu" if name == "auto" else name)


def explained_variance(y_pred: np.ndarray, y_true: np.ndarray) -> float:
    total = np.var(y_true)
    return float(1 - np.var(y_true - y_pred) / total) if total else math.nan


def safe_mean(arr: Any) -> float:
    return float(np.mean(arr)) if len(arr) else math.nan


def update_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = learning_rate


class LinearSchedule(Schedule):
    def __init__(self, start: float, end: float, end_fraction: float) -> None:
        super().__init__([(0.0, start), (min(end_fraction, 1), start + (end - start) / max(end_fraction, 1))])
        self.start, self.end, self.end_fraction = start, end, end_fraction


class ConstantSchedule(Schedule):
    def __init__(self, val: float) -> None:
        super().__init__([(0.0, val)])
        self.val = val


def FloatSchedule(value_schedule: float | ScheduleFunction) -> ScheduleFunction:
    return value_schedule if callable(value_schedule) else ConstantSchedule(value_schedule)


get_schedule_fn, get_linear_fn, constant_fn = FloatSchedule, LinearSchedule, ConstantSchedule


def get_latest_run_id(log_path: str | Path = "", log_name: str = "") -> int:
    return latest_run(log_path, log_name)


def configure_logger(
    verbose: int = 0, tensorboard_log: str | None = None, tb_log_name: str = "", reset_num_timesteps: bool = True
) -> Logger:
    formats = ["stdout"] if verbose else []
    if tensorboard_log is None:
        return configure(None, formats)
    return configure(run_folder_in(tensorboard_log, tb_log_name, reset_num_timesteps), [*formats, "tensorboard"])


def check_for_correct_spaces(env: Any, observation_space: Space, action_space: Space) -> None:
    require_same("env's observation", env.observation_space, observation_space)
    require_same("env's action", env.action_space, action_space)


def is_vectorized_observation(observation: Tree, observation_space: Space) -> bool:
    return Layout(observation_space, "observation").as_batch(observation)[1]


def check_shape_equal(space1: Any, space2: Any) -> None:
    shapes = [{name: leaf.shape for name, leaf in Layout(each, "space").leaves.items()} for each in (space1, space2)]
    if shapes[0] != shapes[1]:
        raise AssertionError(f"The spaces differ in shape: {shapes[0]} and {shapes[1]}.")


def should_collect_more_steps(train_freq: Any, num_collected_steps: int, num_collected_episodes: int) -> bool:
    count, unit = train_freq if isinstance(train_freq, tuple) else (train_freq, "step")
    return (num_collected_steps if unit == "step" else num_collected_episodes) < count


def quantile_huber_loss(
    current_quantiles: Tensor, target_quantiles: Tensor, cum_prob: Tensor | None = None, sum_over_quantiles: bool = True
) -> Tensor:
    """Dabney et al. (2018), equation 10. `cum_prob` has the quantiles' levels, by default evenly spaced."""
    errors, count = target_quantiles.unsqueeze(-2) - current_quantiles.unsqueeze(-1), current_quantiles.shape[-1]
    levels = (torch.arange(count, device=errors.device)[:, None] + 0.5) / count if cum_prob is None else cum_prob
    losses = torch.where(errors < 0, 1 - levels, levels) * nn.functional.huber_loss(
        errors, torch.zeros_like(errors), reduction="none"
    )
    return losses.mean() * (count if sum_over_quantiles else 1)


is_vectorized_box_observation = is_vectorized_discrete_observation = is_vectorized_observation
is_vectorized_multidiscrete_observation = is_vectorized_multibinary_observation = is_vectorized_observation
is_vectorized_dict_observation = is_vectorized_observation


def get_parameters_by_name(model: nn.Module, included_names: Iterable[str]) -> list[Tensor]:
    parts = list(included_names)
    return [tensor for name, tensor in model.state_dict().items() if any(part in name for part in parts)]


def zip_strict(*iterables: Iterable[Any]) -> Iterable[tuple[Any, ...]]:
    return zip(*iterables, strict=True)


@torch.no_grad()
def polyak_update(params: Iterable[Tensor], target_params: Iterable[Tensor], tau: float) -> None:
    if pairs := [*zip(target_params, params, strict=True)]:
        torch._foreach_lerp_(*map(list, zip(*pairs, strict=True)), tau)  # type: ignore[call-overload]


def obs_as_tensor(obs: Tree, device: Any) -> Tree:
    return map_tree(lambda part: torch.as_tensor(part, device=device), obs)
