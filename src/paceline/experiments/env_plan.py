"""The envs of a run, as plain data from which they can be made again."""

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from paceline.envs import Envs, WorkerEnvs, make_envs
from paceline.errors import EnvError
from paceline.policies import recipes
from paceline.reporting.recording.making import make_recorded
from paceline.training.kinds import MAX_ENVS, NONE, Either, Whole
from paceline.training.settings import convert


@dataclass
class EnvPlan:
    id: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    n_envs: Any = 1
    workers: Any = None
    worker_timeout: float = 600
    restart_workers: bool = False
    record_every: Any = None
    record_format: str | None = None
    _hint: str = ""

    def __post_init__(self) -> None:
        self.n_envs = convert("n_envs", self.n_envs, Whole(1, MAX_ENVS))
        self.workers = convert("workers", self.workers, Either(NONE, Whole(1)))
        self.record_every = convert("record_every", self.record_every, Either(NONE, Whole(1)))

    @classmethod
    def from_file(cls, recipe: dict[str, Any], changes: dict[str, Any] | None = None, **options: Any) -> Self:
        """`changes` are laid over the saved arguments."""
        env_id, changes = str(recipe["id"]), changes or {}
        if ":" in env_id:  # Gymnasium would import the module before the colon
            raise EnvError(
                f"The file names the env {env_id!r}, which would import a module. If you trust it, use --env."
            )
        kwargs = recipes.decode({name: value for name, value in recipe["kwargs"].items() if name not in changes})
        return cls(env_id, kwargs | changes, _hint=" If a module of yours registers it, add --allow MODULE.", **options)

    def options(self) -> dict[str, Any]:
        """All but the id, the arguments and the count."""
        return {name: value for name, value in vars(self).items() if name not in ("id", "kwargs", "n_envs", "_hint")}

    def make(self, folder: Path | None = None) -> Envs:
        """Recordings go into the run's `folder`."""
        try:
            plain = make_envs(self.id, 1 if self.workers or self.record_every else self.n_envs, **self.kwargs)
        except EnvError as error:
            raise EnvError(f"{error}{self._hint}") from error
        if not (self.workers or self.record_every):
            return plain
        plain.close()
        spec = gym.spec(plain.name)
        recordings = folder / "recordings" if folder and self.record_every else None
        factories = [functools.partial(self._make_env, spec, recordings, i) for i in range(self.n_envs)]
        if self.workers:
            envs: Envs = WorkerEnvs(
                factories, None, self.workers, timeout=self.worker_timeout, restart=self.restart_workers
            )
        else:
            envs = make_envs(factories)
        envs.recipe = plain.recipe
        return envs

    def _make_env(self, spec: EnvSpec, recordings: Path | None, index: int) -> gym.Env:
        gym.registry.setdefault(spec.id, spec)  # a worker hasn't imported the module that registers it
        if recordings is None:
            return gym.make(spec.id, **self.kwargs)
        return make_recorded(
            spec.id, self.kwargs, recordings, self.record_every, self.record_format, index, self.n_envs
        )
