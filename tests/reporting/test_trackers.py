"""MLflow on a local file, and Weights & Biases offline, both with their own reporting turned off."""

import json
import sys

import pytest

import paceline
from paceline.errors import MissingExtraError
from paceline.reporting.tables import read_numbers
from tests.probes import small


def train_and_resume(folder, format):
    small(paceline.A2C, "CartPole-v1", engine="eager").learn(10, paceline.RunFolder(folder, log_formats=format), 1)
    first = json.loads((folder / "trackers.json").read_text())["ids"][format]
    paceline.resume(folder, total_timesteps=20)
    assert json.loads((folder / "trackers.json").read_text())["ids"] == {format: first}
    return first, read_numbers(folder / "progress.csv")


def test_mlflow_gets_the_settings_and_the_rows_of_a_resumed_run(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.chdir(tmp_path)
    mlflow = pytest.importorskip("mlflow")
    run_id, rows = train_and_resume(tmp_path / "first", "mlflow")
    run, history = mlflow.get_run(run_id), mlflow.MlflowClient().get_metric_history(run_id, "train/value_loss")
    assert (run.info.run_name, run.info.status, run.data.params["gamma"]) == ("first", "FINISHED", "0.99")
    assert [each.step for each in history] == [5, 10, 15, 20]
    assert [each.value for each in history] == pytest.approx(rows["train/value_loss"])


def test_wandb_gets_the_rows_of_a_resumed_run(tmp_path, monkeypatch):
    places = dict.fromkeys(("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"), str(tmp_path))
    for name, value in (
        {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"} | places
    ).items():
        monkeypatch.setenv(name, value)
    wandb = pytest.importorskip("wandb")
    try:
        run_id, rows = train_and_resume(tmp_path / "first", "wandb")
    finally:
        wandb.teardown()
    stored = b"".join(file.read_bytes() for file in tmp_path.glob(f"first/wandb/offline-*/run-{run_id}.wandb"))
    assert all(repr(loss)[:7].encode() in stored for loss in rows["train/value_loss"])


@pytest.mark.parametrize("format", ["mlflow", "wandb"])
def test_a_missing_tracker_is_asked_for_before_anything_is_written(format, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, format, None)
    with pytest.raises(MissingExtraError, match=rf"\[{format}\]"):
        paceline.RunFolder(tmp_path / "run", log_formats=format)
    assert not [*tmp_path.iterdir()]
