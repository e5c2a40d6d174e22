"""A run's last few checkpoints. Each is one file with all that it takes to go on."""

import functools
import importlib.metadata
import platform
import re
import warnings
from pathlib import Path
from typing import Any

import torch

from paceline import archive
from paceline.errors import DamagedFileError, DivergedError, FileError
from paceline.training import model_file
from paceline.training.feeds.replay import ReplayFeed
from paceline.training.parts import AgentLike, parts_of
from paceline.version import __version__


class Checkpoints:
    def __init__(self, folder: Path, keep: int = 3) -> None:
        self.folder, self.keep = folder, keep

    def by_step(self) -> dict[int, Path]:
        """The oldest first."""
        found = (re.fullmatch(r"step-(\d+)\.zip", path.name) for path in self.folder.glob("*.zip"))
        return dict(sorted((int(match[1]), self.folder / match[0]) for match in found if match))

    def written(self, also_damaged: bool = False) -> list[Path]:
        """Those that have the names we give, the oldest first. A user's own copy is never among them."""
        name = re.compile(r"step-\d{12}\.(zip|damaged)" if also_damaged else r"step-\d{12}\.zip")
        return sorted(path for path in self.folder.glob("step-*") if name.fullmatch(path.name))

    def newest_identity(self) -> tuple[int, int] | None:
        """It stays through a renaming of the run's folder, and changes with any new checkpoint."""
        newest = [path.stat() for path in list(self.by_step().values())[-1:]]
        return (newest[0].st_ino, newest[0].st_mtime_ns) if newest else None

    def path_at(self, step: int) -> Path:
        return self.folder / f"step-{step:012d}.zip"

    def save(self, agent: AgentLike, run: dict[str, Any]) -> None:
        parts = parts_of(agent)
        if not has_finite_weights(agent):
            raise DivergedError(
                f"The weights are no longer finite after {parts.clock.steps:,} steps. "
                f"The last good checkpoint is in {self.folder}."
            )
        content = model_file.describe(agent) | {"run": run, "numerics": numerics(agent)}
        if isinstance(parts.feed, ReplayFeed):
            content["replay"] = parts.feed.replay.state_dict()
        archive.write(self.path_at(parts.clock.steps), "checkpoint", content)

    def prune(self) -> None:
        for old in self.written()[: -self.keep]:
            old.unlink()

    def read_newest(self) -> tuple[Path, dict[str, Any]]:
        """A damaged one is set aside under another name, with a warning, once an older one has proved whole."""
        damaged: list[tuple[Path, Exception]] = []
        for path in reversed(self.by_step().values()):
            try:
                with archive.reading(path, "checkpoint") as content:
                    for bad, error in damaged:
                        warnings.warn(f"{error} Going back to {path.name}.", stacklevel=1)
                        bad.replace(bad.with_suffix(".damaged"))
                    return path, content
            except DamagedFileError as error:
                damaged.append((path, error))
        raise FileError(f"{self.folder.parent} has no {'whole ' if damaged else ''}checkpoint to resume from.")


def has_finite_weights(agent: AgentLike) -> bool:
    return all(tensor.isfinite().all() for tensor in parts_of(agent).learner.policy.parameters())


@functools.cache
def versions() -> dict[str, str]:
    libraries = {name: importlib.metadata.version(name) for name in ("torch", "gymnasium", "numpy", "numba")}
    return {"paceline": __version__, "python": platform.python_version(), **libraries}


def numerics(agent: AgentLike) -> dict[str, Any]:
    """What the last bits of a result depend on, besides the run's own state."""
    from llvmlite import binding

    reports = [function.explain() for function in parts_of(agent).feed.captured_functions()]
    eager = [f"{report.name} (eager)" for report in reports if report.eager_reason]
    blas = re.search(r"BLAS_INFO=(\w+)", torch.__config__.show())
    return {
        **versions(),
        "device": str(parts_of(agent).learner.device),
        "processor": binding.get_host_cpu_name(),
        "blas": blas and blas[1],
        "threads": torch.get_num_threads(),
        "fallbacks": sorted({*eager, *(each.operation for report in reports for each in report.fallbacks)}),
    }


def warn_of_other_numerics(saved: dict[str, Any], agent: AgentLike) -> None:
    ignored = {"fallbacks"} if saved["fallbacks"] else {"fallbacks", "threads", "blas"}  # neither changes a tape's bits
    changes = [
        f"{key} {saved[key]} to {now}"
        for key, now in numerics(agent).items()
        if key in saved and key not in ignored and saved[key] != now
    ]
    if changes:
        warnings.warn(
            f"Results may differ in their last bits from an unbroken run's: {', '.join(changes)}.", stacklevel=1
        )
