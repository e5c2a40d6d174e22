"""The callbacks of one `learn`, from its arguments."""

from pathlib import Path
from typing import Any

from paceline import extensions
from paceline.errors import SettingError
from paceline.training.callbacks.base import Callback, as_list
from paceline.training.callbacks.evaluator import Evaluator
from paceline.training.callbacks.progress import Progress
from paceline.training.callbacks.run_folder import RunFolder


def short_for(
    progress_bar: bool,
    eval_env: Any,
    eval_freq: int | str,
    n_eval_episodes: int,
    out: Any,
    checkpoint_freq: int | None,
    overwrite: bool,
) -> list[Callback]:
    """Those that some arguments of `learn` are short for."""
    if (eval_env is None and (eval_freq, n_eval_episodes) != (10_000, 10)) or (
        out is None and (checkpoint_freq or overwrite)
    ):
        raise SettingError(
            "eval_freq and n_eval_episodes need eval_env, and checkpoint_freq needs out, as does overwrite."
        )
    callbacks: list[Callback] = [Progress()] if progress_bar else []
    callbacks += [] if eval_env is None else [Evaluator(eval_env, eval_freq, n_eval_episodes)]
    return callbacks + ([] if out is None else [RunFolder(out, checkpoint_freq, overwrite=overwrite)])


def folder_among(callbacks: list[Callback]) -> Path | None:
    return next((each.path for each in callbacks if isinstance(each, RunFolder)), None)


def arrange(arguments: dict[str, Any], built_in: list[Callback], is_leader: bool) -> list[Callback]:
    """In the order in which they are called. Only the leader among several ranks evaluates, shows and saves."""
    given = as_list(arguments["callback"])
    callbacks = [each for each in given if isinstance(each, Callback)]
    if others := [each for each in given if not isinstance(each, Callback)]:
        callbacks.append(extensions.adapt_callbacks(others, arguments))
    callbacks += built_in
    callbacks.sort(key=lambda each: isinstance(each, RunFolder))  # a checkpoint holds what the others did
    if not is_leader:
        return [each for each in callbacks if not isinstance(each, Evaluator | RunFolder | Progress)]
    if arguments["reset_num_timesteps"] and callbacks and isinstance(folder := callbacks[-1], RunFolder):
        folder._files_in_the_way()  # noqa: SLF001 (it must refuse before the agent's counts are lost)
    return callbacks
