"""An algorithm's settings: one dataclass that gives its keywords, defaults, checks, saved form and repr."""

import contextlib
import dataclasses
import functools
import inspect
import os
import typing
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Annotated, Any, Self

import numpy as np
import torch

from paceline.engine.devices import CPU, Mirror
from paceline.errors import SettingError, UnknownSettingError, suggest
from paceline.policies import ActionNoise, recipes
from paceline.policies.exploration.noise import describe_noise, restore_noise
from paceline.schedules import Schedule, table_of
from paceline.training import kinds
from paceline.training.kinds import FIXED, FLAG, KWARGS, NONE, Choice, Custom, Either, Instance, Kind, Whole
from paceline.training.learning.hardware import device_name


@dataclass(frozen=True, kw_only=True, repr=False)
class Settings:
    learning_rate: kinds.Weight = 3e-4
    gamma: kinds.Fraction = 0.99
    normalize: Annotated[bool | dict[str, Any], Either(FLAG, Instance(dict, "a dict of options")), FIXED] = False
    reward_clip: kinds.OptionalPositive = None
    """Learning sees rewards clipped to ± this, after any normalisation. Reports show the true ones."""
    policy_kwargs: Annotated[dict[str, Any] | None, KWARGS, FIXED] = None
    stats_window_size: Annotated[int, Whole(1), FIXED] = 100
    info_interval: Annotated[int | None, Either(NONE, Whole(1))] = None
    tensorboard_log: Annotated[Any, Either(NONE, Instance((str, os.PathLike), "a folder"))] = None
    verbose: Annotated[int, Either(Choice(0, 1), Whole(0))] = 0
    seed: Annotated[int | None, Either(NONE, Whole(0, 2**32 - 1)), FIXED] = None
    device: Annotated[str, Custom(device_name, "'auto', 'cpu', 'cuda' or one like 'cuda:1'"), FIXED] = "auto"
    engine: Annotated[str, Choice("auto", "eager", "cuda_graphs"), FIXED] = "auto"
    """On a GPU, "auto" is eager. On the CPU, "cuda_graphs" is as "auto"."""
    compile_env: Annotated[bool | str, Either(Choice("auto"), FLAG), FIXED] = False
    """Whether the envs' own source becomes machine code. "auto" goes on in Python if it can't."""
    diagnostics: kinds.Flag = True
    """Whether training looks for reasons why it isn't learning, and says what it finds."""
    self_play: Annotated[bool | dict[str, Any], Either(FLAG, Instance(dict, "a dict of options")), FIXED] = False
    """In a game, whether the other side is played by past policies."""
    cloning_weight: kinds.Weight = 1.0
    cloning_half_life: kinds.Count = 10_000
    """After `pretrain`, the policy is held near the clone, by a term that halves in so many steps."""
    store_on_device: kinds.FixedFlag = False
    """On a GPU, keeps a copy of the stored observations there, so that batches needn't be sent."""

    def __post_init__(self) -> None:
        for name, kind in self.kinds().items():
            object.__setattr__(self, name, convert(name, getattr(self, name), kind))

    @classmethod
    @functools.cache
    def _annotations(cls) -> dict[str, tuple[Any, ...]]:
        hints = typing.get_type_hints(cls, include_extras=True)
        return {field.name: getattr(hints[field.name], "__metadata__", ()) for field in dataclasses.fields(cls)}

    @classmethod
    @functools.cache
    def kinds(cls) -> dict[str, Kind]:
        """A setting without a kind takes any value."""
        anything = Instance(object, "anything")
        notes = cls._annotations().items()
        return {name: next((note for note in each if isinstance(note, Kind)), anything) for name, each in notes}

    @classmethod
    def is_fixed(cls, name: str) -> bool:
        return FIXED in cls._annotations()[name]

    @classmethod
    def create(cls, owner: str, values: dict[str, Any]) -> Self:
        for name in values.keys() - cls.kinds().keys():
            raise UnknownSettingError(f"{owner} has no setting {name!r}. {suggest(name, [*cls.kinds(), 'n_envs'])}")
        return cls(**values)

    def changed(self) -> dict[str, Any]:
        """The settings that differ from their defaults."""
        return {f.name: value for f in dataclasses.fields(self) if (value := getattr(self, f.name)) != f.default}

    def functions(self) -> list[str]:
        """The settings that are a user's function."""
        values = {name: getattr(self, name) for name, kind in self.kinds().items() if kind.varies}
        return [name for name, value in values.items() if callable(value) and not isinstance(value, Schedule)]

    @classmethod
    def signature(cls) -> inspect.Signature:
        """That of the constructor of an agent with these settings."""
        either = functools.partial(inspect.Parameter, kind=inspect.Parameter.POSITIONAL_OR_KEYWORD)
        keyword = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
        rate, *others = dataclasses.fields(cls)
        leading = either("policy"), either("env", default=None), either(rate.name, default=rate.default)
        of_envs = (keyword(name, default=None) for name in ("n_envs", "observation_space", "action_space"))
        return inspect.Signature([*leading, *of_envs, *(keyword(each.name, default=each.default) for each in others)])

    def try_schedule(self, name: str) -> None:
        """If the setting is a function, calls it once, so that a mistake in it shows at once."""
        if name in self.functions():
            _scheduled(name, getattr(self, name), kinds.number_kind(self.kinds()[name]), 1.0)

    def require_schedules(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, recipes.LostSchedule):
                raise SettingError(value.complaint(name))

    def state_dict(self, numbers: dict[str, float]) -> dict[str, Any]:
        """A schedule function becomes a table, or if it has a state, its present value among `numbers`."""
        values = {name: os.fspath(x) if isinstance(x, os.PathLike) else x for name, x in vars(self).items()}
        for name in self.functions():
            with contextlib.suppress(ArithmeticError, ValueError):  # then it is only described, and loading asks for it
                if (table := table_of(values[name])) is None and name in numbers:
                    recipes.warn_of_unsaved(
                        [f"the state of {name}"], "The file has its present value. Pass it to load."
                    )
                    table = Schedule([(0.0, numbers[name])])
                values[name] = table or values[name]
        unsaved = [path for name, value in values.items() for path in recipes.unsaved_in(value, name)]
        recipes.warn_of_unsaved(unsaved, "load will ask for that setting again.")
        noises = {name: describe_noise(x, name) for name, x in values.items() if isinstance(x, ActionNoise)}
        return {
            "settings_class": type(self).__name__,
            "settings": recipes.encode(values),
            "tabulated": self.functions(),
            "setting_states": noises,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Only what changes within a setting's value. The values themselves come through the constructor."""
        for name, saved in state.get("setting_states", {}).items():
            restore_noise(getattr(self, name), saved)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({describe(self.changed())})"


def repeats_in(settings: Settings) -> int:
    """How many times an update goes over its data, at least."""
    notes = settings._annotations().items()  # noqa: SLF001
    return max([1, *(getattr(settings, name) for name, each in notes if kinds.REPEATS in each)])


def quote(value: Any) -> str:
    """For a message, however large the value is."""
    try:
        text = repr(value)
    except ValueError:  # Python refuses to write thousands of digits
        return "a number that large"
    return text if len(text) <= 200 else f"{text[:200]}..."


def convert(name: str, value: Any, kind: Kind) -> Any:
    try:
        return kind.convert(value)
    except kinds.Unacceptable:
        raise SettingError(f"{name} must be {kind}. It can't be {quote(value)}.") from None


def _scheduled(name: str, schedule: Any, kind: kinds.Number, progress_remaining: float) -> float:
    value = schedule(progress_remaining)
    try:
        return kind.check(value, scheduled=True)
    except kinds.Unacceptable:
        done = f"{1 - progress_remaining:.1%} of training"
        raise SettingError(f"{name} must be {kind}. At {done} its schedule gave {value!r}.") from None


def describe(values: dict[str, Any]) -> str:
    def short(value: Any) -> str:
        if isinstance(value, dict):
            return f"dict({describe(value)})"
        return getattr(value, "__name__", None) or repr(value)

    return ", ".join(f"{name}={short(value)}" for name, value in values.items())


class CurrentValues:
    """The settings as they stand at this point of training.

    `now` is for captured code: a number that can vary is a 0-dimensional tensor there, so that a
    change needs no new capture. `numbers` has the same as floats.
    """

    def __init__(self, settings: Settings, device: torch.device = CPU) -> None:
        varying = [name for name, kind in settings.kinds().items() if kind.varies]
        self._cells, self._positions = np.zeros(len(varying), np.float32), {name: i for i, name in enumerate(varying)}
        self._mirror = Mirror(device)
        self._tensors = dict(zip(varying, self._mirror.add(self._cells), strict=True))
        self.now = SimpleNamespace()
        self.numbers: dict[str, float] = {}
        self.schedules: list[tuple[str, Any, kinds.Number]] = []
        self.adopt(settings)
        self.advance(1.0)

    def adopt(self, settings: Settings) -> None:
        self.numbers.clear()
        self.schedules.clear()
        for name, kind in settings.kinds().items():
            value = getattr(settings, name)
            is_number = kind.varies and (callable(value) or isinstance(value, float))
            setattr(self.now, name, self._tensors[name] if is_number else value)
            if is_number and callable(value):
                self.schedules.append((name, value, kinds.number_kind(kind)))
            elif is_number:
                self._set(name, value)

    def advance(self, progress_remaining: float) -> None:
        for name, schedule, kind in self.schedules:
            self._set(name, _scheduled(name, schedule, kind, progress_remaining))
        self._mirror.upload()

    def _set(self, name: str, value: float) -> None:
        self._cells[self._positions[name]] = self.numbers[name] = value
