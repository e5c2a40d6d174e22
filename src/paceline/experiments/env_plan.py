"""The envs of a run, as plain data from which they can be made again."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from paceline.envs import Envs, WorkerEnvs, atari, ids, make_envs, wrapping
from paceline.envs.game import Game
from paceline.envs.recipe import require_no_import
from paceline.envs.wrapped import make_wrapped
from paceline.errors import EnvError
from paceline.policies import recipes
from paceline.reporting.recording.making import make_recorded, only_env
from paceline.training.kinds import KWARGS, MAX_ENVS, NONE, Either, Whole
from paceline.training.settings import convert

_HOW_TO_RUN = ("workers", "worker_timeout", "restart_workers", "record_every", "record_format")


@dataclass
class EnvPlan:
    SETTINGS = ("n_envs", "env_kwargs", "env_wrapper", "frame_stack")
    """Those of a run's settings that are about its envs."""

    id: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: Any = None
    """Anything that `wrapping.read` takes."""
    n_envs: Any = 1
    workers: Any = None
    worker_timeout: float = 600
    restart_workers: bool = False
    record_every: Any = None
    record_format: str | None = None

    def __post_init__(self) -> None:
        self.workers = convert("workers", self.workers, Either(NONE, Whole(1)))
        self.n_envs = convert("n_envs", self.n_envs, Whole(1, MAX_ENVS))
        self.record_every = convert("record_every", self.record_every, Either(NONE, Whole(1)))
        self.wrappers = wrapping.read(self.wrappers)
        self.kwargs = atari.arguments_below(self.wrappers) | self.kwargs

    @classmethod
    def from_settings(cls, env_id: str, settings: dict[str, Any], **options: Any) -> Self:
        """Unless the settings say how many envs, each worker gets one."""
        kwargs = convert("env_kwargs", settings.get("env_kwargs"), KWARGS) or {}
        depth = convert("frame_stack", settings.get("frame_stack"), Either(NONE, Whole(1, wrapping.MAX_FRAMES)))
        wrappers = wrapping.read(settings.get("env_wrapper"), depth)
        return cls(env_id, kwargs, wrappers, settings.get("n_envs", options.get("workers") or 1), **options)

    @classmethod
    def from_file(cls, recipe: dict[str, Any], changes: dict[str, Any] | None = None, **options: Any) -> Self:
        """`changes` are laid over the saved arguments."""
        env_id, changes = require_no_import(str(recipe["id"]), "use --env"), changes or {}
        kwargs = recipes.decode({name: value for name, value in recipe["kwargs"].items() if name not in changes})
        return cls(env_id, kwargs | changes, recipes.decode(recipe.get("wrappers")), **options)

    def options(self) -> dict[str, Any]:
        """What the recipe and the count of envs leave open."""
        return {name: getattr(self, name) for name in _HOW_TO_RUN}

    def for_evaluation(self) -> Self:
        """One env of the same task, in this process and unrecorded."""
        return type(self)(self.id, self.kwargs, self.wrappers)

    def make(self, folder: Path | None = None) -> Envs:
        """Recordings go into the run's `folder`, from the first reset on."""
        recordings = folder / "recordings" if folder and self.record_every else None
        if not (self.workers or recordings):
            with self._hinting():
                return make_wrapped(self.id, self.n_envs, self.wrappers, **self.kwargs)
        first = self.make_one(recordings, 0)  # it tells the full id, and the render mode that recordings need
        made: Any = first.unwrapped.spec
        mode = {"render_mode": made.kwargs["render_mode"]} if recordings and "render_mode" in made.kwargs else {}
        settled = dataclasses.replace(self, id=made.id, kwargs=self.kwargs | mode)
        makers = [functools.partial(settled.make_one, recordings, i, gym.spec(made.id)) for i in range(self.n_envs)]
        if not self.workers:
            return make_envs([first, *makers[1:]])
        first.close()
        if isinstance(first.unwrapped, Game):
            raise EnvError(f"{self.id} is a game for several agents, which workers can't step. Leave them out.")
        return WorkerEnvs(makers, None, self.workers, timeout=self.worker_timeout, restart=self.restart_workers)

    def make_bare(self, kwargs: dict[str, Any]) -> gym.Env:
        """One env without the wrappers, which is what recordings and viewers show."""
        with self._hinting():
            return only_env(make_wrapped(self.id, **kwargs))

    def make_unchecked(self) -> gym.Env:
        """One env without Gymnasium's own checker, which would raise at the first mistake and hide the others."""
        return wrapping.wrap(self.make_bare(self.kwargs | {"disable_env_checker": True}), self.wrappers)

    def make_one(self, recordings: Path | None, index: int, spec: EnvSpec | None = None) -> gym.Env:
        if spec:  # a worker hasn't imported the module that registers it
            ids.register(spec.id)
            gym.registry.setdefault(spec.id, spec)
        if recordings is None:
            return wrapping.wrap(self.make_bare(self.kwargs), self.wrappers)
        every, format = self.record_every, self.record_format
        with self._hinting():
            env = make_recorded(self.id, self.kwargs, recordings, every, format, index, self.n_envs, lazy=True)
        return wrapping.wrap(env, self.wrappers)

    @contextlib.contextmanager
    def _hinting(self) -> Iterator[None]:
        try:
            yield
        except EnvError as error:
            if ":" in self.id or self.id in gym.registry or not isinstance(error.__cause__, gym.error.UnregisteredEnv):
                raise
            hint = "If a module of yours registers it, import that first (on the command line: --allow MODULE)."
            raise EnvError(f"{error} {hint}") from error
