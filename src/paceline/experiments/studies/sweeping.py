"""Runs every combination of algorithms, envs, settings and seeds, as far as it hasn't been run yet."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Unpack

from gymnasium.envs.registration import EnvSpec

from paceline.experiments.studies import grids
from paceline.experiments.studies.dispatch import Dispatcher, Execution
from paceline.experiments.studies.folders import StudyFolder
from paceline.experiments.studies.jobs import Job, Outcome, has_params

AnyPath = str | os.PathLike[str]


class Result(NamedTuple):
    env: str
    label: str
    """The algorithm, with the settings file and the varied settings."""
    seed: int
    score: float | None
    """The mean return in the last evaluation within the budget. None if the run failed."""
    error: str | None
    folder: Path


def sweep(
    algorithms: str | Sequence[str] = (),
    envs: str | Sequence[str] = (),
    *,
    seeds: int | str | Iterable[int],
    out: AnyPath,
    steps: float | str | None = None,
    minutes: float | str | None = None,
    settings: Mapping[str, Any] | None = None,
    vary: Mapping[str, Any] | None = None,
    configs: AnyPath | Sequence[AnyPath] = (),
    preset: bool | None = None,
    eval_every: float | str | None = None,
    eval_episodes: int | str = 10,
    **execution: Unpack[Execution],
) -> list[Result]:
    """Gives a result for each run, in the order of the arguments. Called again, it does only what is left.

    Args:
        seeds: How many, from 0 on, or the seeds themselves.
        steps, minutes: Each run's budget.
        settings: For every run, laid over the preset or the settings file.
        vary: A list of values for each setting to vary. Dots reach into dicts.
        configs: Settings files, each of which is tried.
        eval_every: Steps, or seconds as in "30s". By default a tenth of the run.
        execution: `processes`, `threads`, `scheduler`, `checkpoint_every`, `allow` and `progress_bar`.
    """
    chosen = grids.seeds_from(seeds)
    cells = grids.lay_out(
        _listed(algorithms),
        _listed(envs),
        _listed(configs),
        grids.fixed_settings(settings),
        vary or {},
        n_seeds=len(chosen),
        preset=preset,
        budget={"steps": steps, "minutes": minutes},
        eval_every=eval_every,
        eval_episodes=eval_episodes,
    )
    specs = {env: setup.env_spec() for env, setup in {cell.setup.env: cell.setup for cell in cells}.items()}
    with Dispatcher(StudyFolder(Path(out), "sweep"), execution) as dispatcher:
        for start in dict.fromkeys(map(_start_of, cells)):
            dispatcher.display.say(start)
        results = run_cells(dispatcher, {dispatcher.folder.path / cell.path: cell for cell in cells}, specs, chosen)
        rows = (each._asdict() | {"folder": str(each.folder.relative_to(dispatcher.folder.path))} for each in results)
        dispatcher.folder.write_table("scores.csv", (row | {"error": row["error"] or ""} for row in rows))
    return results


def _start_of(cell: grids.Cell) -> str:
    """A comparison is unfair if only one side has a preset, so that is said at once."""
    return f"{cell.setup.algorithm} on {cell.setup.env}: {cell.setup.budget} from {cell.source}"


def run_cells(
    dispatcher: Dispatcher, cells: dict[Path, grids.Cell], specs: dict[str, EnvSpec], seeds: list[int]
) -> list[Result]:
    """Seed by seed, so that a sweep that is cut short has about as many runs of each cell."""
    for path, cell in cells.items():
        for folder in sorted(path.glob("seed-*")):  # other seeds too, since a cell's runs must be alike
            has_params(folder, cell.setup)
    display = dispatcher.display
    display.units, display.done, display.total = "runs", 0, len(cells) * len(seeds)
    for seed in seeds:
        for path, cell in cells.items():
            dispatcher.submit(Job(cell.setup, specs[cell.setup.env], seed, path / f"seed-{seed}"))
    outcomes: dict[tuple[Path, int], tuple[Job, Outcome]] = {}
    for job, outcome in dispatcher.outcomes():
        outcomes[job.folder.parent, job.seed] = job, outcome
        ending = f"failed. {outcome.error}" if outcome.score is None else f"return {outcome.score:.1f}"
        display.count(f"{dispatcher.name(job)}: {ending}")
    return [
        Result(cell.setup.env, cell.label, job.seed, outcome.score, outcome.error, job.folder)
        for path, cell in cells.items()
        for job, outcome in (outcomes[path, seed] for seed in seeds)
    ]


def _listed(one_or_more: Any) -> list[Any]:
    return [one_or_more] if isinstance(one_or_more, str | os.PathLike) else list(one_or_more)
