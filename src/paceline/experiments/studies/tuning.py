"""Searches for good settings with Optuna, writes the best as a file, and tries that on fresh seeds."""

import importlib.util
import math
import statistics
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Unpack

from paceline.errors import MissingExtraError, SettingError
from paceline.experiments import values
from paceline.experiments.configs import config_for
from paceline.experiments.studies import best_file, grids, spelling
from paceline.experiments.studies.dispatch import Dispatcher, Execution
from paceline.experiments.studies.folders import StudyFolder
from paceline.experiments.studies.search_spaces import DEFAULT_SPACES, Space, read_space
from paceline.experiments.studies.setups import Setup
from paceline.experiments.studies.sweeping import AnyPath, Result, run_cells
from paceline.training.kinds import Whole
from paceline.training.settings import convert

_EVALUATIONS = 4
_MAX_FINALISTS, _MAX_FRESH_SEEDS = 100, 1000


class Tuned(NamedTuple):
    settings: dict[str, Any]
    """What the winning trial chose, by the keys of the search space."""
    file: Path
    """All of its settings, for `--config` and `from_config`."""
    trial: int
    trial_score: float
    """Too good, as a rule, since it is the best of many."""
    confirmation: list[Result]

    @property
    def score(self) -> float | None:
        """The mean over the fresh seeds. None if there are none, or one failed."""
        return _mean(self.confirmation)


def tune(
    algorithm: str | None = None,
    env: str | None = None,
    *,
    out: AnyPath,
    trials: int | str = 30,
    seeds: int | str | Iterable[int] = 2,
    finalists: int | str = 3,
    confirm: int | str = 5,
    steps: float | str | None = None,
    space: Mapping[str, Any] | AnyPath | None = None,
    search: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    config: AnyPath | None = None,
    preset: bool | None = None,
    prune: bool = True,
    eval_every: float | str | None = None,
    eval_episodes: int | str = 20,
    **execution: Unpack[Execution],
) -> Tuned:
    """Called again, it goes on with the same study. Arguments that `sweep` has too mean the same.

    Args:
        trials: The total, with those of earlier calls.
        seeds: Of each trial, whose score is the mean over them.
        finalists: So many of the best trials train on `confirm` further seeds, whose mean picks the winner.
        confirm: How many fresh seeds the winner is then tried on.
        space: In place of the algorithm's search space: a dict of ranges and choices, or a file of one.
        search: Laid over the search space.
        settings: For every trial. They leave the search space.
        eval_every: By default a quarter of the steps. A trial can be pruned at each evaluation.
    """
    if importlib.util.find_spec("optuna") is None:
        raise MissingExtraError("Tuning", "tune")
    from paceline.experiments.studies import trials as optuna_trials

    n_trials = convert("trials", trials, Whole(1, grids.MAX_RUNS))
    n_fresh = convert("confirm", confirm, Whole(0, _MAX_FRESH_SEEDS))
    n_finalists = convert("finalists", finalists, Whole(1, _MAX_FINALISTS)) if n_fresh else 1
    chosen_seeds = grids.seeds_from(seeds)
    further = grids.seeds_from(2 * n_fresh, max(chosen_seeds) + 1) if n_fresh else []
    final_seeds, fresh_seeds = further[:n_fresh], further[n_fresh:]
    base = config_for(config, algorithm, env)
    fixed = grids.fixed_settings(settings)
    dimensions = _space(base.algorithm, space, search or {}, fixed)

    def setup_for(chosen: dict[str, Any]) -> Setup:
        run = base.run(values.merge(fixed, values.nested(chosen)), preset, steps=steps)
        if run.minutes:
            raise SettingError("Trials are compared at equal steps, so tune takes no minutes. Give it steps.")
        return Setup.of(run, eval_every, eval_episodes, _EVALUATIONS)

    start = setup_for({})
    spec = start.env_spec()
    extremes = [setup_for({key: value}) for key, each in dimensions.items() for value in each.extremes()]
    best_file.require_writable([start, *extremes])
    purpose = start.identity | {"seeds": chosen_seeds, "space": {key: str(each) for key, each in dimensions.items()}}
    folder = StudyFolder(Path(out), "tuning", purpose)
    dispatcher = Dispatcher(folder, execution, judges_runs=True)
    with dispatcher, optuna_trials.opened(folder.path / "optuna.db", prune) as (study, storage):
        searching = optuna_trials.Search(study, storage, dispatcher, dimensions, setup_for, spec, chosen_seeds)
        try:
            searching.run(n_trials)
        finally:
            folder.write_table("trials.csv", searching.rows())
        leaders = {each.number: each for each in searching.ranked()[:n_finalists]}
        chosen = {number: searching.chosen(trial) for number, trial in leaders.items()}

        def try_out(numbers: Iterable[int], stage: str, seeds: list[int]) -> list[Result]:
            cells = {
                folder.path / stage / f"trial-{n}": grids.Cell(f"trial {n}", setup_for(chosen[n])) for n in numbers
            }
            return run_cells(dispatcher, cells, {start.env: spec}, seeds)

        best = next(iter(leaders))
        if len(leaders) > 1:  # the highest score on a few seeds often belongs to settings that are erratic
            final = try_out(leaders, "finalists", final_seeds)
            means = {n: _mean([each for each in final if each.label == f"trial {n}"]) for n in leaders}
            best = max(leaders, key=lambda n: -math.inf if (mean := means[n]) is None else mean)
        file = folder.path / "best.yml"
        best_file.write(file, setup_for(chosen[best]), f"The settings of trial {best}.")
        confirmation = try_out([best], "confirmation", fresh_seeds)
    return Tuned(chosen[best], file, best, leaders[best].values[0], confirmation)


def _mean(results: list[Result]) -> float | None:
    scores = [each.score for each in results if each.score is not None]
    return statistics.fmean(scores) if scores and len(scores) == len(results) else None


def _space(algorithm: str, space: Any, search: Mapping[str, Any], fixed: dict[str, Any]) -> Space:
    own = (read_space(space) if space is not None else {}) | read_space(search)
    for key in own:
        if spelling.holds(fixed, key):
            raise SettingError(f"{key} is both set and searched. Do one of the two.")
        if key in ("seed", "steps"):
            raise SettingError(f"Trials must have the same {key} to be compared, so it can't be searched.")
    usual = read_space(DEFAULT_SPACES.get(algorithm, {})) if space is None else {}
    if not (dimensions := {key: each for key, each in usual.items() if key not in fixed} | own):
        raise SettingError("There is nothing to search. Give a setting a range, such as learning_rate=log(1e-5,1e-2).")
    return dict(sorted(dimensions.items()))
