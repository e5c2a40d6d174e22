"""Outputs for MLflow and Weights & Biases. Where they send their rows is set by those libraries' own variables."""

import importlib
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from paceline.errors import MissingExtraError

_PROJECT = "paceline"
_SECONDS_BETWEEN_BATCHES, _LARGEST_BATCH = 2, 900
_LONGEST_PARAMETER = 500


def require(format: str) -> Any:
    """The library of that name."""
    try:
        return importlib.import_module(format)
    except ImportError as error:
        raise MissingExtraError(f"Logging to {format}", format) from error


def _numbers(values: Mapping[str, Any]) -> dict[str, float]:
    """Text, arrays and media stay in the other logs."""
    plain = {key: x.item() if getattr(x, "shape", None) == () else x for key, x in values.items()}
    return {key: float(x) for key, x in plain.items() if isinstance(x, int | float | np.number) and not math.isnan(x)}


class MlflowOutput:
    """A run in the experiment that MLFLOW_EXPERIMENT_NAME names, or in "paceline". It needs the `mlflow` extra."""

    formats = ("mlflow",)

    def __init__(self, folder: str | Path, settings: Mapping[str, Any], run_id: str | None = None) -> None:
        """It is named after the `folder`. With a `run_id`, that run goes on."""
        self._mlflow = mlflow = require("mlflow")
        self._client, self._sent_at = mlflow.MlflowClient(), time.monotonic()
        self._waiting: list[Any] = []
        self.run_id: str = run_id or self._start(Path(folder).name, settings)
        self._client.update_run(self.run_id, status="RUNNING")

    def _start(self, name: str, settings: Mapping[str, Any]) -> str:
        title = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        known = self._client.get_experiment_by_name(title)
        run = self._client.create_run(
            known.experiment_id if known else self._client.create_experiment(title), run_name=name
        )
        parameters = [self._mlflow.entities.Param(key, str(x)[:_LONGEST_PARAMETER]) for key, x in settings.items()]
        self._client.log_batch(run.info.run_id, params=parameters)
        return run.info.run_id

    def write(self, values: dict[str, Any], step: int) -> None:
        """In batches, since each call costs as much as thousands of steps."""
        now = int(1000 * time.time())
        self._waiting += [self._mlflow.entities.Metric(key, x, now, step) for key, x in _numbers(values).items()]
        if len(self._waiting) > _LARGEST_BATCH or time.monotonic() > self._sent_at + _SECONDS_BETWEEN_BATCHES:
            self._send()

    def _send(self) -> None:
        waiting, self._waiting, self._sent_at = self._waiting, [], time.monotonic()
        self._client.log_batch(self.run_id, metrics=waiting)

    def close(self) -> None:
        self._send()
        self._client.set_terminated(self.run_id)


class WandbOutput:
    """A run in the project that WANDB_PROJECT names, or in "paceline". It needs the `wandb` extra."""

    formats = ("wandb",)

    def __init__(self, folder: str | Path, settings: Mapping[str, Any], run_id: str | None = None) -> None:
        """It is named after the `folder`, and keeps its files there. With a `run_id`, that run goes on."""
        self._run = require("wandb").init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=Path(folder).name,
            dir=folder,
            config=dict(settings),
            id=run_id,
            resume="allow" if run_id else None,
            reinit="create_new",
        )
        self.run_id: str = self._run.id
        # W&B drops a row whose own step goes back, as it does after a kill, so the steps are a column.
        self._run.define_metric("*", step_metric="step")

    def write(self, values: dict[str, Any], step: int) -> None:
        self._run.log(_numbers(values) | {"step": step})

    def close(self) -> None:
        self._run.finish()


TRACKERS: dict[str, type[MlflowOutput | WandbOutput]] = {"mlflow": MlflowOutput, "wandb": WandbOutput}
