"""A frozen policy's evaluation, for each of its variants."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from paceline import archive
from paceline.experiments import opening
from paceline.experiments.results import Condition, Results
from paceline.multiagent.players import RANDOM
from paceline.policies import Policy
from paceline.training import Evaluation, evaluate


class Score(NamedTuple):
    condition: Condition
    seed: int
    evaluation: Evaluation
    against: str | None

    def summary(self) -> dict[str, Any]:
        played = {"env": self.condition.env, "seed": self.seed, "deterministic": self.condition.deterministic}
        played |= {"against": self.against} if self.against else {}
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
    against: str | None = None,
    **limits: Any,
) -> Iterator[Score]:
    """Adds the episodes to the results in `out`. Without a `seed`, it takes the first that those haven't used."""
    players = {name: policy if name in ("default", "stochastic") else policy.variant(name) for name in variants}
    plan = opening.plan_for(file, env, env_kwargs | ({"render_mode": "human"} if render else {}))
    rival, label = _rival(file, against)
    with Results(out) if out else contextlib.nullcontext() as results, contextlib.closing(plan.make()) as envs:
        for name, player in players.items():
            deterministic = not stochastic and name != "stochastic"
            condition = Condition(_label(file, policy), envs.name, env_kwargs | label, name, deterministic)
            used = results.seeds(condition) if results and not overwrite else set()
            its_seed = next(each for each in itertools.count() if each not in used) if seed is None else seed
            evaluation = evaluate(player, envs, deterministic=deterministic, seed=its_seed, against=rival, **limits)
            if results:
                results.add(condition, its_seed, evaluation, overwrite)
            yield Score(condition, its_seed, evaluation, label.get("against"))


def _rival(file: Path, against: str | None) -> tuple[Any, dict[str, str]]:
    """Who has the other side, and its name in the results. As in `evaluate`, self-play meets random play."""
    with archive.reading(file, *opening.WITH_A_POLICY) as content:
        if against is None and content.get("settings", {}).get("self_play", False) is False:
            return None, {}
    if against is None or against.lower() == RANDOM:
        return RANDOM, {"against": RANDOM}
    its_file, policy = opening.open_policy(Path(against))
    return policy, {"against": _label(its_file, policy)}


def _label(file: Path, policy: Policy) -> str:
    """The file's name and a digest of its weights, so that results from before and after more training stay apart."""
    digest = hashlib.sha256(b"".join(tensor.numpy(force=True).tobytes() for tensor in policy.state_dict().values()))
    return f"{file.stem} {digest.hexdigest()[:6]}"
