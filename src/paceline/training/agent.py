"""What users hold: learn, predict, save and load. Its state is in its parts."""

import contextlib
import copy
import dataclasses
import inspect
import io
import math
import operator
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline import archive, extensions
from paceline.envs import EnvLike, Envs
from paceline.envs.image_layout import as_given, in_layout
from paceline.errors import SettingError, SpaceError, suggest
from paceline.experience import Batch
from paceline.policies import NetworkPolicy, Policy, recipes
from paceline.reporting.diagnosis import Finding
from paceline.reporting.monitor import monitored_envs
from paceline.reporting.notebooks import Text
from paceline.reporting.system import get_system_info
from paceline.spaces import Tree, require_same
from paceline.training import model_file
from paceline.training.callbacks.arranging import arrange, folder_among, short_for
from paceline.training.callbacks.base import Callback
from paceline.training.clock import Budget, Clock
from paceline.training.diagnosis.checkups import Checkups
from paceline.training.feeds.base import Feed
from paceline.training.kinds import DURATION, MAX_ENVS, NONE, Either, Whole
from paceline.training.learning import footprint, hardware
from paceline.training.learning.building import Blueprint, OptimizerChoice, make_optimizer
from paceline.training.learning.learner import Learner, seed_globally
from paceline.training.learning.optimizers import Optimizers
from paceline.training.parts import Parts
from paceline.training.session import Session
from paceline.training.settings import Settings, convert, describe


class forwarded(property):
    """An attribute of the agent whose home is the attribute of that name at `holder`, a path from the agent."""

    def __init__(self, get: Callable[[Any], Any], holder: str) -> None:
        super().__init__(get)
        self._holder = operator.attrgetter(holder)

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, agent: object, value: Any) -> None:
        setattr(self._holder(agent), self._name, value)


def _setting(name: str) -> property:
    """Lets `agent.gamma` read, and `agent.gamma = 0.9` change, a field of `agent.settings`."""

    def get(self: "Agent") -> Any:
        return self._parts.learner.device if name == "device" else getattr(self._parts.learner.settings, name)

    def assign(self: "Agent", value: Any) -> None:
        self._assign(name, value)

    return property(get, assign)


class _ClassMethodOnly(classmethod):
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        method = super().__get__(instance, owner)

        def warn_and_load(*args: Any, **kwargs: Any) -> Any:
            name = type(instance).__name__
            warnings.warn(
                f"load gives a new agent and leaves this one as it is. Write model = {name}.load(...).", stacklevel=2
            )
            return method(*args, **kwargs)

        return method if instance is None else warn_and_load


@extensions.extensible
class Agent:
    """The base of every algorithm. Each setting is a keyword argument here, and an attribute afterwards.

    Args:
        policy: "MlpPolicy", "MultiInputPolicy", "CnnPolicy", a subclass of the algorithm's policy, or such a policy.
        env: An id, a Gymnasium env, a function that makes one, a Gymnasium vector env, a VecEnv or a game.
        n_envs: How many envs to make from an id or a function.
        observation_space, action_space: In place of `env`, for an agent that learns from stored experience.
    """

    __signature__: ClassVar[inspect.Signature | None]
    Settings: ClassVar[type[Settings]] = Settings
    policy_class: ClassVar[type[NetworkPolicy]]
    default_policy_kwargs: ClassVar[dict[str, Any]] = {}
    default_log_interval: ClassVar[int] = 1
    action_spaces: ClassVar[dict[str, Callable[[Space], bool]]]
    """A test for each kind of action space that the algorithm serves."""
    _feed_class: ClassVar[Callable[..., Feed]] = Feed

    _parts: Parts
    _has_explained_device = False

    settings: Any = forwarded(lambda self: self._parts.learner.settings, "_parts.learner")
    now: Any = property(lambda self: self._parts.learner.now)
    numbers: Any = property(lambda self: self._parts.learner.numbers)
    metrics: Any = property(lambda self: self._parts.learner.metrics)
    variables: Any = forwarded(lambda self: self._parts.learner.variables, "_parts.learner")
    team: Any = property(lambda self: self._parts.learner.team)
    observation_space: Any = forwarded(lambda self: self._parts.learner.observation_space, "_parts.learner")
    action_space: Any = forwarded(lambda self: self._parts.learner.action_space, "_parts.learner")
    n_updates: Any = forwarded(lambda self: self._parts.clock.n_updates, "_parts.clock")
    seconds: Any = property(lambda self: self._parts.clock.seconds)
    budget: Any = forwarded(lambda self: self._parts.clock.budget, "_parts.clock")
    progress_remaining: Any = property(lambda self: self._parts.clock.progress_remaining)
    stop_reason: Any = forwarded(lambda self: self._parts.clock.stop_reason, "_parts.clock")
    n_envs: Any = forwarded(lambda self: self._parts.feed.n_envs, "_parts.feed")
    envs: Any = property(lambda self: self._parts.feed.envs)
    sampler: Any = property(lambda self: self._parts.feed.sampler)
    logger: Any = forwarded(lambda self: self._parts.log.logger, "_parts.log")
    evaluations: Any = forwarded(lambda self: self._parts.log.evaluations, "_parts.log")
    best_model: Any = forwarded(lambda self: self._parts.log.best_model, "_parts.log")

    # These come from outside the core, through `extensions`. They are declared here for editors and type checkers.
    env: Any
    get_env: Callable[..., Any]
    get_vec_normalize_env: Callable[..., Any]
    get_parameters: Callable[..., dict[str, Any]]
    set_parameters: Callable[..., None]
    set_random_seed: Callable[..., None]
    set_logger: Callable[..., None]
    dump_logs: Callable[..., None]
    ep_info_buffer: Any
    ep_success_buffer: Any
    lr_schedule: Any
    rollout_buffer: Any
    start_time: Any
    collect_rollouts: Any
    exploration_schedule: Any
    policy_aliases: Any

    def __init_subclass__(cls) -> None:
        for name in cls.Settings.kinds():
            setattr(cls, name, _setting(name))
        has_our_init = getattr(cls.__init__, "__module__", "").startswith("paceline.")
        cls.__signature__ = cls.Settings.signature() if has_our_init else None  # so that help() lists the settings
        extensions.adapt_algorithm(cls)

    @extensions.wrapped
    def __init__(
        self,
        policy: Any,
        env: EnvLike | None = None,
        *,
        n_envs: int | None = None,
        observation_space: Space | None = None,
        action_space: Space | None = None,
        **settings: Any,
    ) -> None:
        settings = extensions.adapt_arguments(settings, False)
        n_envs = convert("n_envs", n_envs, Either(NONE, Whole(1, MAX_ENVS)))
        checked = self.Settings.create(type(self).__name__, settings)
        entropy = seed_globally(checked.seed)
        envs, checked = extensions.fit_to_game(None if env is None else monitored_envs(env, n_envs), checked, policy)
        known = envs or (policy if isinstance(policy, Policy) else None)
        if observation_space is None or action_space is None:
            if known is None or observation_space is not action_space:
                raise SettingError("An agent needs an env, or else both observation_space= and action_space=.")
            observation_space, action_space = known.observation_space, known.action_space
        spaces = observation_space, action_space
        with footprint.building(lambda: self._blueprint(policy, *spaces).make_policy(checked)):
            self._assemble(policy, *spaces, checked, entropy, envs.num_envs if envs else n_envs or 1)
        if envs:
            self.set_env(envs)
        if checked.seed is not None:  # for a script that steps the agent's env itself
            self.action_space.seed(checked.seed)
            if envs:
                envs.seed_next_reset(checked.seed)

    def _assemble(
        self, policy: Any, observation_space: Space, action_space: Space, settings: Any, entropy: int, n_envs: int
    ) -> None:
        self._check_action_space(action_space)
        blueprint = self._blueprint(policy, observation_space, action_space)
        learner, clock = Learner(self, blueprint, settings, entropy, n_envs), Clock(settings.stats_window_size)
        self._parts = Parts(learner, clock, self._feed_class(self, learner, clock, n_envs))
        with learner.weights_generator.lent_to_torch():
            self.setup()
        learner.notice_changes()
        self._parts.feed.sync()
        learner.finish_setup()

    @extensions.wrapped
    def _blueprint(self, policy: Any, *spaces: Space) -> Blueprint:
        cls = type(self)
        return Blueprint(cls.__name__, cls.policy_class, self.default_policy_kwargs, policy, *spaces)

    def _check_action_space(self, space: Space) -> None:
        def serves(cls: type[Agent]) -> bool:
            return any(fits(space) for fits in cls.action_spaces.values())

        if not serves(type(self)):
            ours = (cls for cls in recipes.descendants(Agent) if cls.__module__.startswith("paceline.algorithms"))
            able = sorted({cls.__name__ for cls in ours if serves(cls)})
            cure = f"These can: {', '.join(able)}." if able else "Wrap the env so that its actions are one of those."
            raise SpaceError(
                f"{type(self).__name__} can't act in {space}: it needs {' or '.join(self.action_spaces)}. {cure}"
            )

    def __repr__(self) -> str:
        env, policy = self.envs.name if self.envs else "no env", self._parts.learner.blueprint.policy_name
        settings = describe({"n_envs": self._parts.feed.copies} | self.settings.changed())
        weights = sum(each.numel() for each in self.policy.parameters() if each.requires_grad)
        return (
            f"<{type(self).__name__}({policy}, {env}, {settings}): {weights:,} weights, {self.num_timesteps:,} steps>"
        )

    # What can be assigned

    def _assign(self, name: str, value: Any) -> None:
        if self.settings.is_fixed(name) and isinstance(self._parts, Parts):
            owner = type(self).__name__
            raise SettingError(f"{name} can't change once an agent is built. Pass it to {owner}() or {owner}.load().")
        settings = dataclasses.replace(self.settings, **{name: value})
        settings.try_schedule(name)
        self.settings = settings

    @property
    def policy(self) -> Any:
        return self._parts.learner.policy

    @policy.setter
    def policy(self, policy: Any) -> None:
        learner = self._parts.learner
        if policy is not learner.policy:
            learner.blueprint.around(policy)
            self._parts.feed.check_policy(policy)
            _fit_to_normalization(policy, self.envs)
            learner.replace_policy(policy)
            if learner.attributes.is_set_up:
                self._parts.feed.follow_policy()

    @property
    def optimizers(self) -> Optimizers:
        return self._parts.learner.optimizers

    @optimizers.setter
    def optimizers(self, optimizers: Mapping[str, Optimizer]) -> None:
        own, given = self._parts.learner.optimizers, dict(optimizers)
        for name in own.keys() - given.keys():
            del own[name]
        own.update(given)

    @property
    def num_timesteps(self) -> int:
        return self._parts.clock.steps

    @num_timesteps.setter
    def num_timesteps(self, steps: int) -> None:
        """The counts go on from there, with a new rollout."""
        clock = self._parts.clock
        if clock.is_running:
            raise SettingError("num_timesteps can't be assigned during learn.")
        clock.steps, clock.rollout = convert("num_timesteps", steps, Whole(0)), None
        self._parts.feed.forget_position()

    def set_env(self, env: EnvLike, force_reset: bool = True) -> None:
        """Trains on other envs from now on. They need the same spaces, and may be more or fewer."""
        if not force_reset and self.envs:
            if env is as_given(self.envs).vec_env:
                return
            raise SettingError("Other envs always start with a reset. Leave out force_reset=False.")
        copies = self._parts.feed.copies if isinstance(env, str) else None
        envs = in_layout(monitored_envs(env, copies), self.observation_space)
        require_same("env's observation", envs.observation_space, self.observation_space)
        require_same("env's action", envs.action_space, self.action_space)
        _fit_to_normalization(self.policy, envs)
        if getattr(self.settings, "use_masking", False) is None and envs.method("action_masks") is not None:
            warnings.warn(
                f"{envs.name} has action_masks(), which apply only with use_masking=True. Pass that, or False "
                "(on the command line: --set use_masking=true).",
                stacklevel=3,
            )
        self._parts.feed.connect(envs)

    # Learning and acting

    def learn(
        self,
        total_timesteps: float | None = None,
        callback: Any = None,
        log_interval: int | Literal["default"] | None = "default",
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        total_episodes: int | None = None,
        total_seconds: float | None = None,
        eval_env: EnvLike | None = None,
        eval_freq: int | str = 10_000,
        n_eval_episodes: int = 10,
        out: str | Path | None = None,
        checkpoint_freq: int | None = None,
        overwrite: bool = False,
    ) -> Self:
        """Trains for `total_timesteps` steps, `total_episodes` or `total_seconds`, whichever comes first.

        A budget of steps is rounded up to whole rollouts. With `reset_num_timesteps=False`, counts,
        schedules and open episodes go on from where they are, and the budget is additional; without
        a budget, the last one is finished. `eval_env` adds an `Evaluator`, and `out` a `RunFolder`,
        which replaces an earlier run there only with `overwrite`.
        """
        log_interval = self.default_log_interval if log_interval == "default" else log_interval
        arguments = {
            "total_timesteps": total_timesteps,
            "callback": callback,
            "log_interval": convert("log_interval", log_interval, Either(NONE, Whole(1))),
            "tb_log_name": tb_log_name or type(self).__name__,
            "reset_num_timesteps": reset_num_timesteps,
            "progress_bar": progress_bar,
        }
        built_in = short_for(progress_bar, eval_env, eval_freq, n_eval_episodes, out, checkpoint_freq, overwrite)
        self._run(arguments, built_in, {"episodes": total_episodes, "seconds": total_seconds})
        return self

    @extensions.wrapped
    def _run(self, arguments: dict[str, Any], built_in: list[Callback], totals: dict[str, Any]) -> None:
        """`arguments` are those that SB3's `learn` has too, and `totals` the other parts of the budget."""
        with self._opened(Session, arguments, built_in, totals) as session:
            session.run()

    @extensions.wrapped
    @contextlib.contextmanager
    def _opened(
        self, kind: type[Session], arguments: dict[str, Any], built_in: list[Callback], totals: dict[str, Any]
    ) -> Iterator[Any]:
        """A session that is ready to run, with the clock started and the log's outputs open."""
        parts, clock, from_zero = self._parts, self._parts.clock, arguments["reset_num_timesteps"]
        self.settings.require_schedules()
        budget = self._budget_for(from_zero, arguments["total_timesteps"], **totals)
        parts.feed.join_ranks()
        if budget.seconds < math.inf and self.team.size > 1:
            raise SettingError("Ranks must stop at the same step, and their clocks differ. Give a budget of steps.")
        callbacks = arrange(arguments, built_in, is_leader=not self.team.rank)
        self._give_notices(self.sampler.envs)
        if from_zero:
            clock.reset()
            parts.log.reset()
        parts.feed.begin(from_zero)
        if self.settings.diagnostics and not self.team.rank:
            callbacks.insert(0, Checkups(parts, from_zero))
        updates, session = clock.n_updates, kind(self, parts.feed, parts.log, callbacks, arguments["log_interval"])
        session.folder = folder_among(callbacks)
        with contextlib.ExitStack() as stack:
            if not self.team.rank:
                stack.enter_context(parts.log.outputs_for(self.settings, arguments["tb_log_name"], from_zero))
            stack.enter_context(parts.running(session, budget))
            yield session
        if clock.n_updates > updates + getattr(self.settings, "policy_delay", 0):
            parts.learner.losses.warn_of_unused()

    def _give_notices(self, envs: Envs) -> None:
        if self.settings.device == "auto" and not self._has_explained_device:
            self._has_explained_device = True
            hardware.explain_choice(self._parts.learner.device)
        if self.policy.was_normalized and envs.normalization is None:
            warnings.warn("This agent was trained under VecNormalize, and now learns without it.", stacklevel=3)
            self.policy.was_normalized = False

    def _budget_for(self, from_zero: bool, steps: Any, episodes: Any = None, seconds: Any = None) -> Budget:
        if steps is None and episodes is None and seconds is None:
            if from_zero or self.budget == Budget():
                raise SettingError("learn needs total_timesteps or total_episodes, or total_seconds.")
            return self.budget
        done = Clock(0) if from_zero else self._parts.clock
        return Budget(
            math.inf if steps is None else done.steps + convert("total_timesteps", steps, Whole(0)),
            math.inf if episodes is None else done.episodes + convert("total_episodes", episodes, Whole(0)),
            math.inf if seconds is None else done.seconds + convert("total_seconds", seconds, DURATION),
        )

    def pretrain(
        self,
        data: Any,
        *,
        epochs: int = 50,
        held_out: float = 0.1,
        patience: int = 5,
        batch_size: int = 256,
        learning_rate: float = 1e-3,
        critic_updates: int = 2000,
    ) -> Self:
        """Fits the normaliser, clones the actions and warms up the critic. `learn` then keeps near the clone at first.

        Args:
            data: A `Sampler`'s list of transitions, a `Replay`, a dict of arrays, a Minari dataset, or a file or id.
            epochs: At most so many passes over the data, each of at least 100 updates.
            held_out, patience: Cloning stops after `patience` passes without a gain on this share of the data.
        """
        options = {"epochs": epochs, "held_out": held_out, "patience": patience, "batch_size": batch_size}
        extensions.pretrain(self, data, options | {"learning_rate": learning_rate, "critic_updates": critic_updates})
        return self

    def stop(self, reason: str = "a callback") -> None:
        """Ends `learn` after the current step, and any update that it completes."""
        self._parts.feed.stop(reason)

    def predict(
        self,
        observation: Tree,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, Any]:
        """See `Policy.predict`."""
        if action_masks is None:  # a user's policy may lack that argument
            return self.policy.predict(observation, state, episode_start, deterministic)
        return self.policy.predict(observation, state, episode_start, deterministic, action_masks=action_masks)

    @extensions.wrapped
    def explain(self) -> str:
        """What runs natively, what goes through PyTorch and why, and where training's time has gone."""
        lines, clock = [str(each.explain()) for each in self._parts.feed.captured_functions()], self._parts.clock
        return Text("\n".join([*lines, clock.describe_times()] if any(clock.times().values()) else lines))

    def diagnose(self) -> list[Finding]:
        """What may have kept it from learning, as of its last checkup in training. Empty if it looks healthy."""
        return self._parts.log.checkups.diagnosis.verdict

    # Saving and loading

    def save(
        self, path: archive.File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Writes all but the replay and the attributes in `exclude`. Of several ranks, only 0 writes."""
        attributes, exclude = self._parts.learner.attributes, {*(exclude or ())}
        if {*(include or ())} - attributes.items().keys() or exclude & self.settings.kinds().keys() - {
            "tensorboard_log"
        }:
            raise SettingError(
                "A model file always has the same parts, so save can neither include more nor exclude a setting. "
                "Use save_replay_buffer for the replay, and the arguments of load to replace settings."
            )
        if not (self.team.rank and isinstance(path, str | os.PathLike)):
            with attributes.leaving_out(exclude - {*(include or ())}):
                archive.write(path, "model", model_file.describe(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """An agent without an env or a replay, as saving and loading would give, but with all that a file lacks."""
        with recipes.without_warnings():
            self.save(file := io.BytesIO())
        twin = memo[id(self)] = model_file.open_like(Agent, self, file, is_copy=True)
        for name, value in self._parts.learner.attributes.items().items():
            if name not in vars(twin):
                vars(twin)[name] = value  # it is shared if it can't be copied, as an open file can't
                with contextlib.suppress(TypeError):
                    vars(twin)[name] = copy.deepcopy(value, memo)
        return twin

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds what `save` writes, and so gives an agent without an env or a replay."""
        archive.write(file := io.BytesIO(), "model", model_file.describe(self))
        return type(self).load, (file,)

    @_ClassMethodOnly
    def load(
        cls: Any,
        path: archive.File,
        env: EnvLike | None = None,
        device: str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool | None = None,
        **overrides: Any,
    ) -> Any:
        """A saved agent. `custom_objects` and `overrides` both replace saved settings and attributes.

        With `force_reset`, training goes on with new episodes and a new rollout, not from where it was saved.
        """
        if print_system_info:
            get_system_info()
        with archive.reading(path, "model", "checkpoint") as content:
            overrides = {
                "device": device,
                **extensions.adapt_custom_objects(custom_objects or {}, content),
                **overrides,
            }
            state = content | ({"position": None} if force_reset else {})
            agent = model_file.build(Agent, cls, path, state, overrides, env)
            model_file.restore_replay(agent, content)
        if env is not None:
            agent.set_env(env)
        return agent

    # For writing an algorithm

    def setup(self) -> None:
        """Makes the optimisers, once the policy exists. The modules that it assigns to the agent are saved."""

    def configure(self) -> None:
        """Applies the settings, at the start and after any has changed."""

    def before_rollout(self) -> None:
        """A place to adjust exploration."""

    def default_optimizer(self) -> OptimizerChoice:
        return torch.optim.Adam, {}

    @extensions.wrapped
    def add_optimizer(self, name: str, parameters: Any, plain: bool = False) -> Optimizer:
        """An optimiser that follows the learning rate and is saved. `plain` ignores `optimizer_class`.

        `parameters` may be a function that gives them, which is asked again if parts of the policy are replaced.
        """
        learner, selector = self._parts.learner, parameters if callable(parameters) else None
        choice = None if plain else learner.blueprint.choose_optimizer(self.settings, self.default_optimizer())
        optimizer = make_optimizer(choice, selector() if selector else parameters, self.numbers["learning_rate"])
        return learner.optimizers.add(name, optimizer, selector)

    def add_variable(self, name: str, initial: Any) -> nn.Parameter:
        """A trained tensor outside the policy, which is saved with the agent. Give it to `add_optimizer`."""
        device = self._parts.learner.device
        self.variables[name] = nn.Parameter(torch.as_tensor(initial, dtype=torch.float32).to(device, copy=True))
        return self.variables[name]

    def add_loss(self, name: str, function: Callable[[Batch], Tensor], optimizer: str | None = None) -> None:
        """Adds `function(batch)` to the loss that the optimiser of that name minimises: by default, the first."""
        if (optimizer := optimizer or next(iter(self.optimizers), "")) not in self.optimizers:
            raise SettingError(f"There is no optimiser {optimizer!r}. {suggest(optimizer, self.optimizers)}")
        learner = self._parts.learner
        learner.losses.add(name, function, optimizer, is_from_setup=not learner.attributes.is_set_up)
        learner.tapes.clear()

    def _with_added(self, loss: Tensor, batch: Batch, optimizer: str) -> Tensor:
        """`loss`, plus the terms that `add_loss` has added for the optimiser of that name."""
        return self._parts.learner.losses.added_to(loss, batch, optimizer)

    def rewards(self, batch: Batch) -> Tensor:
        """As learning is to see them."""
        rewards, limit = self.policy.normalizer.scale_reward(batch.reward), self.now.reward_clip
        return rewards if limit is None else rewards.clamp(-limit, limit)

    def rollout_statistics(self) -> dict[str, float]:
        return {}

    def train_statistics(self) -> dict[str, float]:
        rate = next(iter(self.optimizers.values())).param_groups[0]["lr"]
        return {"n_updates": self.n_updates, "learning_rate": rate, **self.metrics.drain()}


def _fit_to_normalization(policy: NetworkPolicy, envs: Envs | None) -> None:
    if envs and (wrapper := envs.normalization):
        own = policy.normalizer
        if (wrapper.of_observations and len(own.observations)) or (wrapper.of_rewards and own.returns):
            raise SettingError(
                "This agent normalises by itself, so VecNormalize would do it twice. Leave out one of them."
            )
        policy.was_normalized = wrapper.of_observations
