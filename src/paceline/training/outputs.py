"""The log outputs that an agent's settings ask for."""

from contextlib import AbstractContextManager
from typing import Any

from paceline.reporting.formats import TensorBoardOutputFormat
from paceline.reporting.logger import Logger, run_folder_in
from paceline.reporting.outputs import ConsoleOutput
from paceline.training.settings import Settings


def outputs_for(
    logger: Logger, settings: Settings, name: str, is_new_run: bool, is_users: bool
) -> AbstractContextManager[None]:
    """Adds those of `verbose` and `tensorboard_log` for one call of `learn`. A user's own logger gets no console."""
    outputs: list[Any] = [ConsoleOutput()] if settings.verbose and not is_users else []
    if settings.tensorboard_log is not None:
        folder = run_folder_in(settings.tensorboard_log, name, is_new_run)
        outputs.append(TensorBoardOutputFormat(folder))
        logger.dir = logger.dir if is_users else str(folder)
    return logger._also_writing_to(outputs)
