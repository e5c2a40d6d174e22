"""What `auto` has decided to try. It is kept in the folder, so that an interrupted run goes on with the same."""

import dataclasses
import itertools
import json
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from paceline import archive
from paceline.errors import FileError
from paceline.experiments import values
from paceline.experiments.automatic import measuring, recipes
from paceline.experiments.configs import read_config
from paceline.experiments.env_plan import EnvPlan
from paceline.experiments.runs import Run
from paceline.experiments.studies import best_file
from paceline.experiments.studies.setups import Setup

_FILE, _FORMAT_VERSION = "plan.json", 1
_SECONDS_TO_START_WORKERS = 4
_SHARE_FOR_JUDGING = 0.04
_SHARE_FOR_AN_EPISODE = 0.002
"""An episode that has no time limit is cut in evaluations once it has taken so much of the budget."""
_MOST_CANDIDATES = 8


@dataclass(frozen=True)
class Candidate:
    name: str
    reason: str
    seed: int
    setup: Setup

    def folder(self, root: Path) -> Path:
        return _place(root, self.name)


def _place(root: Path, name: str) -> Path:
    return root / "candidates" / name


def _setup(run: Run, max_episode_steps: int) -> Setup:
    return dataclasses.replace(Setup.of(run, None, 10, usual_evaluations=5), max_episode_steps=max_episode_steps)


@dataclass(frozen=True)
class Plan:
    findings: str
    threads: int
    judging_seconds: float
    candidates: list[Candidate]

    @classmethod
    def make(cls, env: str, settings: dict[str, Any], deadline: float, seed: int, cores: int) -> Self:
        """All of it is to end by the `deadline`, on `time.monotonic`. A very short budget goes half to training."""
        seconds = deadline - time.monotonic()
        plan = EnvPlan.from_settings(env, settings).for_evaluation()
        facts = measuring.measure(plan, seed, settings.get("compile_env", True))
        judging = _SHARE_FOR_JUDGING * seconds
        training = max(deadline - time.monotonic() - _SECONDS_TO_START_WORKERS - judging, seconds / 2)
        longest = max(1000, facts.time_limit or int(_SHARE_FOR_AN_EPISODE * seconds / facts.python_step_seconds))
        chosen, threads = recipes.choose(facts, training, cores)
        candidates = []
        for i, recipe in zip(range(min(cores // threads, _MOST_CANDIDATES)), itertools.cycle(chosen)):
            its_settings = values.merge(values.parse_within("", recipe.settings), settings)
            run = Run(recipe.algorithm, env, settings=its_settings, use_preset=False, minutes=_minutes(training))
            name = recipe.algorithm + (f"-{i // len(chosen) + 1}" if i >= len(chosen) else "")
            reason = recipe.reason if i < len(chosen) else "The same with another seed, as a core is free."
            candidates.append(Candidate(name, reason, (seed + 10_000 * i) % 2**32, _setup(run, longest)))
        best_file.require_writable([each.setup for each in candidates], "auto")
        return cls(str(facts), threads, judging, candidates)

    def save(self, root: Path) -> None:
        for each in self.candidates:
            best_file.write(each.folder(root).with_suffix(".yml"), each.setup, f"Chosen by auto. {each.reason}")
        candidates = {
            each.name: {"reason": each.reason, "seed": each.seed, "max_episode_steps": each.setup.max_episode_steps}
            for each in self.candidates
        }
        content = {"format_version": _FORMAT_VERSION, **vars(self), "candidates": candidates}
        with archive.atomic_writer(root / _FILE) as stream:
            stream.write(json.dumps(content, indent=2).encode() + b"\n")

    @classmethod
    def load(cls, root: Path, env: str) -> Self | None:
        if not (file := root / _FILE).is_file():
            return None
        with archive.blaming(file):
            content = json.loads(file.read_bytes())
            if content.pop("format_version") > _FORMAT_VERSION:
                raise FileError(f"{file} was written by a newer Paceline. Upgrade to go on with it.")
            candidates = []
            for name, saved in content.pop("candidates").items():
                if not re.fullmatch(r"[\w-]+", name):  # a file must not choose where training writes
                    raise ValueError(f"{name!r} is no candidate's name")
                run = read_config(_place(root, name).with_suffix(".yml"), env=env).run({})
                candidates.append(
                    Candidate(name, saved["reason"], saved["seed"], _setup(run, saved["max_episode_steps"]))
                )
            return cls(**content, candidates=candidates)


def _minutes(seconds: float) -> float:
    return float(f"{seconds / 60:.3g}")
