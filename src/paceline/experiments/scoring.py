"""A frozen policy's evaluation, for each of its variants."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from paceline.experiments import opening
from paceline.experiments.results import Condition, Results
from paceline.policies import Policy
from paceline.training import Evaluation, evaluate


class Score(NamedTuple):
    condition: Condition
    seed: int
    evaluation: Evaluation

    def summary(self) -> dict[str, Any]:
        played = {"env": self.condition.env, "seed": self.seed, "deterministic": self.condition.deterministic}
        return self.evaluation.summary() | played


def score(
    file: Path,
    policy: Policy,
    variants: Iterable[str],
    *,
    env: str | None,
    env_kwargs: dict[str, Any],
    stochastic: bool,
    render: bool,
    seed: int | None,
    out: Path | None,
    overwrite: bool,
    **limits: Any,
) -> Iterator[Score]:
    """Adds the episodes to the results in `out`. Without a `seed`, it takes the first that those haven't used."""
    players = {name: policy if name in ("default", "stochastic") else policy.variant(name) for name in variants}
    plan = opening.plan_for(file, env, env_kwargs | ({"render_mode": "human"} if render else {}))
    with Results(out) if out else contextlib.nullcontext() as results, contextlib.closing(plan.make()) as envs:
        for name, player in players.items():
            deterministic = not stochastic and name != "stochastic"
            condition = Condition(_label(file, policy), envs.name, env_kwargs, name, deterministic)
            used = results.seeds(condition) if results and not overwrite else set()
            its_seed = next(each for each in itertools.count() if each not in used) if seed is None else seed
            evaluation = evaluate(player, envs, deterministic=deterministic, seed=its_seed, **limits)
            if results:
                results.add(condition, its_seed, evaluation, overwrite)
            yield Score(condition, its_seed, evaluation)


def _label(file: Path, policy: Policy) -> str:
    """The file's name and a digest of its weights, so that results from before and after more training stay apart."""
    digest = hashlib.sha256(b"".join(tensor.numpy(force=True).tobytes() for tensor in policy.state_dict().values()))
    return f"{file.stem} {digest.hexdigest()[:6]}"
