"""The folder of a run that `resume` continues."""

import contextlib
import warnings
from pathlib import Path
from typing import Any, Self

from paceline import archive
from paceline.errors import FileError
from paceline.training.callbacks import run_files
from paceline.training.callbacks.run_folder import RunFolder
from paceline.training.learning.team import launched_ranks
from paceline.training.log import RunState
from paceline.training.parts import AgentLike, parts_of, session_of


class ResumedFolder(RunFolder):
    """Use it within `with`, which keeps other processes out from before the checkpoint is read."""

    def __enter__(self) -> Self:
        if not self._checkpoints.folder.is_dir():
            raise FileError(f"{self.path} has no checkpoint to resume from. Give the folder of a run.")
        if not launched_ranks()[0]:  # the other ranks only read
            self._acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def read_checkpoint(self, is_changed: bool, is_extended: bool) -> tuple[Path, dict[str, Any]]:
        """The newest, whose options this folder takes. The flags tell of new settings, and of a new total."""
        self._file, content = self._checkpoints.read_newest()
        with archive.blaming(self._file):
            self._saved = content["run"]
            self._configure(**self._saved["folder"])
        self._is_changed, self._is_extended = is_changed, is_extended
        return self._file, content

    def state(self) -> RunState:
        saved, identity = self._saved, self._checkpoints.newest_identity()
        return RunState(identity, dict(saved["rows"]), list(saved["callbacks"]), dict(saved.get("departures", {})))

    def on_training_start(self, agent: AgentLike) -> None:
        self._progress_at_start = _progress(agent)
        with archive.blaming(self._file):
            if session := self._saved.get("session"):
                session_of(agent).load_state_dict(session | ({"conclusion": None} if self._is_extended else {}))
            departures = self._departures(agent)
        for each in departures:
            warnings.warn(each, stacklevel=5)
        self._restore_best_model(agent)
        if _is_from_after(self.path / run_files.MODEL, steps := parts_of(agent).clock.steps):
            self._gone_back_to = steps
        super().on_training_start(agent)

    def _departures(self, agent: AgentLike) -> list[str]:
        """How this won't be the run that it would have been."""
        run, saved = parts_of(agent).log.run, self._saved
        texts = list(run.departures.values())
        texts += [
            f"The run had a {name} callback, and goes on without. Its state is kept: pass one to paceline.resume."
            for name, _ in run.unclaimed or ()
        ]
        texts += [
            f"The run had a {name} callback whose state couldn't be saved, so that starts anew."
            for name in saved.get("unsaved_callbacks", ())
        ]
        if failure := saved.get("failure"):
            texts.append(
                f"The open episodes, or the callbacks' work, were cut short by {failure} at the step that the run goes "
                "on from. Training goes on soundly, but not bit for bit as an unbroken run would."
            )
        return texts

    def _restore_best_model(self, agent: AgentLike) -> None:
        """One from after the checkpoint goes, as do the evaluations that it won."""
        file, parts = self.path / run_files.BEST_MODEL, parts_of(agent)
        if (saved := self._saved.get("best_model")) is None:
            return
        if file.exists() and not _is_from_after(file, parts.clock.steps):
            return
        with archive.atomic_writer(file) as stream:
            stream.write(saved.tobytes())
        parts.log.best_model = parts.log.best_model or file

    def _has_news(self, agent: AgentLike) -> bool:
        """Until then the checkpoint stays as it is, with whatever this sitting couldn't restore."""
        return self._is_changed or _progress(agent) != self._progress_at_start


def _is_from_after(model: Path, step: int) -> bool:
    with contextlib.suppress(FileError), archive.reading(model, "model") as content:
        return "origin" not in content and content["tally"]["steps"] > step
    return False


def _progress(agent: AgentLike) -> tuple[int, int, int]:
    parts = parts_of(agent)
    return parts.clock.steps, parts.clock.n_updates, len(parts.log.evaluations)
