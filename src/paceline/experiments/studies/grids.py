"""The setups of a sweep: algorithms × envs × settings files × varied settings, each with a name."""

import hashlib
import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from paceline.errors import SettingError
from paceline.experiments import values
from paceline.experiments.configs import config_for
from paceline.experiments.studies import spelling
from paceline.experiments.studies.setups import Setup
from paceline.training.kinds import Whole
from paceline.training.settings import convert

MAX_RUNS = 10_000
_MAX_SEED = 2**32 - 1
_MAX_NAME = 100


class Cell(NamedTuple):
    label: str
    setup: Setup
    source: str = ""
    """What its settings start from, in words."""

    @property
    def path(self) -> Path:
        return Path(slug(self.setup.identity["env"]), slug(self.label))


def seeds_from(seeds: Any, first: Any = 0) -> list[int]:
    """From a count, or the seeds themselves."""
    if isinstance(seeds, str) or not isinstance(seeds, Iterable):
        first = convert("first_seed", first, Whole(0, _MAX_SEED))
        seeds = range(first, first + convert("seeds", seeds, Whole(1, MAX_RUNS)))
    chosen = [convert("seed", each, Whole(0, _MAX_SEED)) for each in itertools.islice(seeds, MAX_RUNS + 1)]
    if not 0 < len(set(chosen)) == len(chosen) <= MAX_RUNS:
        raise SettingError(f"A study needs from 1 to {MAX_RUNS:,} seeds, all different.")
    return chosen


def fixed_settings(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    """Those for every run, with the dotted keys nested."""
    fixed = values.nested(values.by_full_key(settings or {}))
    if "seed" in fixed:
        raise SettingError("A study gives each run its own seed. Choose those with seeds, or --seeds and --first-seed.")
    return fixed


def lay_out(
    algorithms: Sequence[str],
    envs: Sequence[str],
    files: Sequence[str | os.PathLike[str]],
    settings: dict[str, Any],
    vary: Mapping[str, Any],
    *,
    n_seeds: int,
    preset: bool | None,
    budget: dict[str, Any],
    eval_every: Any,
    eval_episodes: Any,
) -> list[Cell]:
    axes = _axes(vary, settings)
    sources: list[Sequence[Any]] = [envs or [None], algorithms or [None], files or [None]]
    if (count := n_seeds * math.prod(map(len, [*sources, *axes.values()]))) > MAX_RUNS:
        raise SettingError(f"That makes {count:,} runs, and a sweep has at most {MAX_RUNS:,}. Split it up.")
    cells = []
    for env, algorithm, file in itertools.product(*sources):
        config = config_for(file, algorithm, env)
        for choice in itertools.product(*axes.values()):
            chosen = dict(zip(axes, choice, strict=True))
            run = config.run(values.merge(settings, values.nested(chosen)), preset, **budget)
            setup = Setup.of(run, eval_every, eval_episodes)
            words = [setup.algorithm, *([Path(file).stem] if file else [])]
            words += [f"{key}={spelling.text(value)}" for key, value in chosen.items()]
            cells.append(Cell(" ".join(words), setup, config.source_of(run)))
    _require_distinct(cells)
    return cells


def _axes(vary: Mapping[str, Any], settings: dict[str, Any]) -> dict[str, list[Any]]:
    axes = {}
    for key, options in values.by_full_key(vary).items():
        axes[key] = spelling.choices(key, options)
        if spelling.holds(settings, key):
            raise SettingError(f"{key} is both set and varied. Do one of the two.")
    return dict(sorted(axes.items()))


def _require_distinct(cells: list[Cell]) -> None:
    seen: dict[str, Cell] = {}
    for cell in cells:
        if (twin := seen.setdefault(json.dumps(cell.setup.identity, sort_keys=True), cell)) is not cell:
            raise SettingError(f"'{twin.label}' and '{cell.label}' are the same runs on {cell.setup.env}. Drop one.")
        if (twin := seen.setdefault(str(cell.path).lower(), cell)) is not cell:
            raise SettingError(f"'{twin.label}' and '{cell.label}' would share the folder {cell.path}. Rename one.")


def slug(text: str) -> str:
    """A folder's name that needs no quotes in a shell."""
    name = re.sub(r"[^\w.=+,-]+", "_", text, flags=re.ASCII).replace("=_", "=").strip("_.")
    if len(name) > _MAX_NAME or not text.isascii():
        return f"{name[:_MAX_NAME]}-{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}".lstrip("-")
    return name
