"""What an algorithm has to work with: settings, a policy, optimisers, captured methods and metrics."""

import dataclasses
import inspect
import random
import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline import engine
from paceline.envs import Envs
from paceline.errors import SettingError, SpaceError
from paceline.experience import Batch
from paceline.policies import names, recipes
from paceline.policies.networks import NetworkPolicy
from paceline.schedules import Schedule
from paceline.training import hardware
from paceline.training.settings import CurrentValues, Settings
from paceline.training.team import Alone

_STREAMS = ("weights", "updates", "predict", "sampler", "draws", "evaluation")


class captured:
    """Marks a method of an agent to run on a tape, with the agent's random numbers and the policy in train mode."""

    training = True

    def __init__(self, func: Callable[..., Any]) -> None:
        self.func = func

    def __get__(self, agent: Any, owner: type | None = None) -> Any:
        if agent is None:
            return self
        try:
            return agent._captured[self]
        except KeyError:
            method, training = self.func.__get__(agent), self.training

        def run(*args: Any, **kwargs: Any) -> Any:
            with agent.policy._in_mode(training):
                return method(*args, **kwargs)

        run.__qualname__ = f"{type(agent).__name__}.{self.func.__name__}"
        function = engine.capture(run, generator=agent._generator, device=agent._device, **agent._engine_options)
        return agent._captured.setdefault(self, function)


class captured_in_eval_mode(captured):
    """As `captured`, with dropout off and batch norm's statistics still."""

    training = False


class _Setting:
    """Lets `agent.gamma` read, and `agent.gamma = 0.9` change, a field of `agent.settings`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, agent: Any, owner: type | None = None) -> Any:
        return self if agent is None else getattr(agent.settings, self._name)

    def __set__(self, agent: Any, value: Any) -> None:
        if agent.settings.is_fixed(self._name):
            name = type(agent).__name__
            raise SettingError(
                f"{self._name} can't change once an agent is built. Pass it to {name}() or {name}.load()."
            )
        agent.settings = dataclasses.replace(agent.settings, **{self._name: value})


def _signature(fields: tuple[dataclasses.Field[Any], ...]) -> inspect.Signature:
    keyword, either = inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    rate, *others = (inspect.Parameter(field.name, keyword, default=field.default) for field in fields)
    leading = inspect.Parameter("policy", either), inspect.Parameter("env", either), rate.replace(kind=either)
    return inspect.Signature([*leading, inspect.Parameter("n_envs", keyword, default=None), *others])


class Learner:
    __signature__: ClassVar[inspect.Signature | None]
    Settings: ClassVar[type[Settings]] = Settings
    policy_class: ClassVar[type[NetworkPolicy]]
    default_policy_kwargs: ClassVar[dict[str, Any]] = {}
    action_spaces: ClassVar[dict[str, Callable[[Space], bool]]]
    """A test for each kind of action space that the algorithm serves."""

    settings: Any
    policy: Any
    n_envs: int
    team: Alone = Alone()
    """The processes that train this agent. Only rank 0 evaluates, logs and saves."""

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(cls.Settings)
        for field in fields:
            setattr(cls, field.name, _Setting(field.name))
        has_our_init = getattr(cls.__init__, "__module__", "").startswith("paceline.")
        cls.__signature__ = _signature(fields) if has_our_init else None  # so that help() and editors list the settings

    def _build(self, policy: Any, observation_space: Space, action_space: Space, settings: Any, entropy: int) -> None:
        self._check_action_space(action_space)
        self.settings, self._adopted = settings, None
        self.observation_space, self.action_space = observation_space, action_space
        self._entropy, self._policy_choice = entropy, policy
        self._generator = engine.Generator(self._seed_for("updates"))
        self.optimizers: dict[str, Optimizer] = {}
        self.variables: dict[str, nn.Parameter] = {}
        self.n_updates = 0
        self._captured: dict[captured, engine.Captured] = {}
        self._rates: dict[tuple[int, int], float] = {}

        cls, kwargs = names.resolve(policy, self.policy_class, observation_space, settings.policy_kwargs or {})
        kwargs = self.default_policy_kwargs | kwargs
        default_class, default_kwargs = self.default_optimizer()
        self._optimizer_class = kwargs.pop("optimizer_class", default_class)
        self._optimizer_kwargs = kwargs.pop("optimizer_kwargs", None)
        if self._optimizer_kwargs is None:
            self._optimizer_kwargs = default_kwargs if self._optimizer_class is default_class else {}
        if not (isinstance(self._optimizer_class, type) and issubclass(self._optimizer_class, Optimizer)):
            raise SettingError(
                f"optimizer_class must be a class such as torch.optim.Adam, not {self._optimizer_class!r}."
            )
        with engine.Generator(self._seed_for("weights"))._lent_to_torch():
            self.policy = self._make_policy(cls, kwargs)
            for name in () if self.policy._memory_plan else {"sequence_length", "burn_in"} & settings.changed().keys():
                raise SettingError(f'{name} needs a policy with memory, such as "MlpLstmPolicy".')
            self.policy._configure_predict(self._seed_for("predict"), self._is_eager)
            self._settle_on_device()
            self.setup()

    def _settle_on_device(self) -> None:
        """The policy is made on the CPU, so that a seed gives the same weights anywhere."""
        settings = self.settings
        batch_size = getattr(settings, "batch_size", None) or getattr(settings, "n_steps", 1) * self.n_envs
        self._device = hardware.choose(settings.device, self.policy, batch_size)
        self._engine_options = {"eager": self._is_eager, "cuda_graphs": settings.engine == "cuda_graphs"}
        self._keeps_store_on_device = settings.store_on_device and self._device.type != "cpu"
        self.policy.to(self._device)
        self._current = CurrentValues(settings, self._device)
        self.now, self.numbers = self._current.now, self._current.numbers
        self.metrics = engine.Averages(self._device)

    def _make_policy(self, cls: type[NetworkPolicy], kwargs: dict[str, Any]) -> NetworkPolicy:
        options = self._policy_options()
        for name in kwargs.keys() & options.keys():
            if kwargs[name] != options[name]:
                raise SettingError(
                    f"{name} is a setting of {type(self).__name__} itself. Move it out of policy_kwargs."
                )
        kwargs = {name: value for name, value in options.items() if value} | kwargs
        schedule = inspect.signature(cls.__init__).parameters.get("lr_schedule")
        if schedule and schedule.default is schedule.empty:  # a subclass written for SB3
            kwargs["lr_schedule"] = Schedule([(0.0, CurrentValues(self.settings).numbers["learning_rate"])])
        return cls(self.observation_space, self.action_space, **kwargs)

    def _check_action_space(self, space: Space) -> None:
        if not any(fits(space) for fits in self.action_spaces.values()):
            algorithms = [
                cls for cls in recipes.descendants(Learner) if cls.__module__.startswith("paceline.algorithms")
            ]
            able = sorted(
                {cls.__name__ for cls in algorithms if any(fits(space) for fits in cls.action_spaces.values())}
            )
            cure = f"These can: {', '.join(able)}." if able else "Wrap the env so that its actions are one of those."
            raise SpaceError(
                f"{type(self).__name__} can't act in {space}: it needs {' or '.join(self.action_spaces)}. {cure}"
            )

    def _seed_for(self, purpose: str, *more: int) -> np.random.SeedSequence:
        return np.random.SeedSequence(self._entropy, spawn_key=(_STREAMS.index(purpose), *more))

    @property
    def _is_eager(self) -> bool:
        return bool(self.settings.engine == "eager")

    def add_optimizer(self, name: str, parameters: Any, plain: bool = False) -> Optimizer:
        """An optimiser that follows the learning rate and is saved. `plain` ignores `optimizer_class`."""
        cls, kwargs = (torch.optim.Adam, {}) if plain else (self._optimizer_class, self._optimizer_kwargs)
        try:
            self.optimizers[name] = engine.make_optimizer(cls, parameters, lr=self.numbers["learning_rate"], **kwargs)
        except TypeError as error:
            raise SettingError(f"optimizer_kwargs {kwargs} don't suit {cls.__name__}: {error}") from None
        return self.optimizers[name]

    def add_variable(self, name: str, initial: Any) -> nn.Parameter:
        """A trained tensor outside the policy, which is saved with the agent. Give it to `add_optimizer`."""
        self.variables[name] = nn.Parameter(torch.as_tensor(initial, dtype=torch.float32).to(self._device, copy=True))
        return self.variables[name]

    def _refresh(self, progress_remaining: float) -> None:
        """Brings `now` and the learning rates up to date with the settings and schedules."""
        changed = self._adopted is not self.settings
        if changed:
            self._adopted = self.settings
            self._current.adopt(self.settings)
        self._current.advance(progress_remaining)
        if changed:
            self.configure()
        for optimizer in self.optimizers.values():
            for i, group in enumerate(optimizer.param_groups):
                rate = self.numbers.get(group.get("setting", ""), self.numbers["learning_rate"])
                if self._rates.get(key := (id(optimizer), i)) != rate:  # so a rate set by hand stays until then
                    group["lr"] = self._rates[key] = rate

    def rewards(self, batch: Batch) -> Tensor:
        """As learning is to see them."""
        rewards, limit = self.policy.normalizer.scale_reward(batch.reward), self.now.reward_clip
        return rewards if limit is None else rewards.clamp(-limit, limit)

    def _meet(self, envs: Envs) -> None:
        """Sees the envs that it is about to train on."""
        if getattr(self.settings, "use_masking", False) is None and envs.method("action_masks") is not None:
            warnings.warn(
                f"{envs.name} has action_masks(), which apply only with use_masking=True. Pass that, or False "
                "(on the command line: --set use_masking=true).",
                stacklevel=4,
            )

    def _join_team(self) -> None:
        """At the start of `learn`, an algorithm that can be data-parallel looks for other ranks."""

    def default_optimizer(self) -> tuple[type[Optimizer], dict[str, Any]]:
        return torch.optim.Adam, {}

    def _policy_options(self) -> dict[str, Any]:
        """The policy's arguments that come from settings."""
        shared = {"normalize", "use_sde", "dueling", "use_masking"} & self.settings.kinds().keys()
        return {name: getattr(self.settings, name) for name in sorted(shared)}

    def setup(self) -> None:
        """Makes the optimisers, once the policy exists."""

    def configure(self) -> None:
        """Applies the settings, at the start and after any has changed."""


def seed_globally(seed: int | None) -> int:
    """Gives an agent's entropy. A seed also goes to the global generators once, since users' envs rely on them."""
    if seed is None:
        return int(torch.randint(2**62, ()))
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    torch.cuda.manual_seed_all(seed)
    return seed
