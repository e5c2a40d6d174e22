"""DummyVecEnv and SubprocVecEnv: our serial and worker batches, which an agent steps without the VecEnv in between."""

import contextlib
import functools
import pickle
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import cloudpickle
import gymnasium as gym

from paceline.common.vec_env.base import VecEnvIndices
from paceline.common.vec_env.view import EnvsView
from paceline.envs.making import make_one
from paceline.envs.protocol import Envs
from paceline.envs.recipe import recipe_of
from paceline.envs.serial import SerialEnvs
from paceline.envs.workers import WorkerEnvs
from paceline.errors import EnvError, SettingError

Factory = Callable[[], gym.Env]


class _Handle(gym.Wrapper):
    """Gives a reset its options, and keeps its info. It costs a step nothing."""

    def __init__(self, env: Any) -> None:
        if not isinstance(env, gym.Env):
            raise EnvError(f"A VecEnv's functions must each give a gymnasium.Env, not {env!r:.100}.")
        super().__init__(env)
        self.next_reset_options: dict[str, Any] = {}
        self.last_reset_info: dict[str, Any] = {}
        self.hold(env)

    def hold(self, env: gym.Env) -> None:
        self.env, self.step = env, env.step  # type: ignore[method-assign]

    @property
    def spec(self) -> Any:  # type: ignore[override]
        return self.env.spec

    def reset(self, **arguments: Any) -> Any:
        if self.next_reset_options:
            given, self.next_reset_options = {**arguments, "options": self.next_reset_options}, {}
            result = self.env.reset(**given)
        else:
            result = self.env.reset(**arguments)
        self.last_reset_info = result[-1] if isinstance(result, tuple) else {}
        return result

    def run_pickled(self, function: bytes) -> bytes:
        """Classes of the main script travel by value, so the reply needs cloudpickle too."""
        try:
            return cloudpickle.dumps((pickle.loads(function)(self), None))
        except AttributeError as error:
            return cloudpickle.dumps((None, str(error)))


class _Workers(WorkerEnvs):
    """With one env in each process."""

    def on_handle(self, function: Callable[[Any], Any], index: int) -> Any:
        self._processes[index].send("call", "run_pickled", cloudpickle.dumps(function))
        result, missing = pickle.loads(self._processes[index].receive(self._timeout))
        if missing is not None:
            raise AttributeError(missing)
        return result


class _OwnBatch(EnvsView):
    """A VecEnv whose envs are each under a `_Handle`. It has a say in every reset of its batch, whoever calls that."""

    batch: Any

    def __init__(self, batch: Envs) -> None:
        batch.vec_env, batch.before_reset = self, self.prepare_reset
        super().__init__(batch)
        self.metadata = self.get_attr("metadata", 0)[0]

    def _on_handle(self, function: Callable[[Any], Any], index: int) -> Any:
        """The result of `function` on one env's `_Handle`, wherever that lives."""
        return self.batch.on_handle(function, index)

    @property
    def reset_infos(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [self._on_handle(lambda handle: handle.last_reset_info, i) for i in range(self.num_envs)]

    def _pass_options(self) -> None:
        for i, options in enumerate(self._options):
            self._on_handle(lambda handle: setattr(handle, "next_reset_options", options), i)  # noqa: B023

    def apply(self, function: Callable[[gym.Env], Any], indices: VecEnvIndices = None) -> list[Any]:
        return [self._on_handle(lambda handle: function(handle.env), i) for i in self._get_indices(indices)]


class DummyVecEnv(_OwnBatch):
    """Envs in this process, stepped one after another. One that is replaced in `envs` takes over at the next reset."""

    def __init__(self, env_fns: Sequence[Factory]) -> None:
        self.envs = [make_one(make) for make in _checked(env_fns)]
        super().__init__(SerialEnvs([_Handle(env) for env in self.envs]))

    @classmethod
    def around(cls, batch: SerialEnvs) -> Self:
        """Shows a batch that exists already, and may be in the middle of its episodes."""
        shown = cls.__new__(cls)
        shown.envs = batch.envs
        batch.replace_envs([_Handle(env) for env in batch.envs])
        _OwnBatch.__init__(shown, batch)
        return shown

    def _on_handle(self, function: Callable[[Any], Any], index: int) -> Any:
        return function(self.batch.envs[index])

    def prepare_reset(self, seed: int | None) -> int | None:
        for handle, env in zip(self.batch.envs, self.envs, strict=True):
            if env is not handle.env:
                self.batch.recipe = recipe_of(env)
            handle.hold(env)
        return super().prepare_reset(seed)

    def apply(self, function: Callable[[gym.Env], Any], indices: VecEnvIndices = None) -> list[Any]:
        return [function(self.envs[i]) for i in self._get_indices(indices)]


class SubprocVecEnv(_OwnBatch):
    """Each env in a process of its own, which is started afresh and doesn't import the main script."""

    def __init__(self, env_fns: Sequence[Factory], start_method: str | None = None) -> None:
        if start_method not in (None, "spawn", "forkserver", "fork"):
            raise SettingError(f"start_method must be 'spawn' or None, not {start_method!r}.")
        if start_method == "fork":
            warnings.warn("Workers are spawned, since forking isn't safe. Leave out start_method.", stacklevel=2)
        specs = _pickled_registry()
        factories = [functools.partial(_make_in_worker, make, specs) for make in _checked(env_fns)]
        super().__init__(_Workers(factories, n_workers=len(factories), timeout=None))


def _checked(env_fns: Any) -> list[Factory]:
    if not (isinstance(env_fns, list | tuple) and env_fns and all(map(callable, env_fns))):
        raise EnvError(f"A VecEnv needs a list of functions that make envs, like [lambda: env], not {env_fns!r:.100}.")
    return list(env_fns)


def _pickled_registry() -> dict[str, bytes]:
    """Each id's spec and entry point, for `_make_in_worker`. A class of the main script travels by value."""
    specs = {}
    for name, spec in gym.registry.items():
        with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
            entry_point: Any = spec.entry_point
            if isinstance(entry_point, str) and entry_point.startswith("__main__:"):
                entry_point = gym.envs.registration.load_env_creator(entry_point)
            specs[name] = cloudpickle.dumps((spec, entry_point))
    return specs


def _make_in_worker(make: Factory, specs: dict[str, bytes]) -> _Handle:
    """An id that only the main script registered is registered here too."""
    try:
        return _Handle(make_one(make))
    except (gym.error.UnregisteredEnv, EnvError) as error:
        if not isinstance(error.__cause__ or error, gym.error.UnregisteredEnv):
            raise
    for name in specs.keys() - gym.registry.keys():
        spec, entry_point = pickle.loads(specs[name])
        spec.entry_point = entry_point
        gym.registry[name] = spec
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Overriding environment")  # its package may register it again
        return _Handle(make_one(make))
