"""Makes an agent in SB3's two steps: the constructor takes the settings, and `_setup_model` builds from them."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from paceline.common.adapters.arguments import DICT_SETTINGS, in_our_terms
from paceline.common.overrides import IN_SAVING, overridden, own_class
from paceline.common.policies import aliases_of, class_for
from paceline.common.save_util import recursive_getattr
from paceline.common.subclassing import blueprints
from paceline.common.subclassing.feeds import sb3_class_of, sb3_feed
from paceline.common.utils import get_device
from paceline.errors import SettingError
from paceline.experience import Replay
from paceline.policies import NetworkPolicy, recipes, snapshots
from paceline.policies.actions import is_supported
from paceline.reporting.monitor import monitored_envs
from paceline.training import Agent, OffPolicyAgent, model_file
from paceline.training.clock import Clock
from paceline.training.learning.learner import seed_globally
from paceline.training.log import Log
from paceline.training.parts import parts_of

_BUILT_BY_SB3_ALONE = ("_setup_model", "train", "collect_rollouts", "_sample_action", "_store_transition", "_on_step")


class NotBuiltError(SettingError, AttributeError):
    pass


class Draft:
    """Stands in for an agent's parts, and for its learner and its feed, until `_setup_model` builds those."""

    session = position = progress = None
    replay_buffer = rollout_buffer = made = None
    is_loading, is_altered, n_calls = False, False, 0

    def __init__(self, choice: Any, settings: Any, spaces: Any, envs: Any, n_envs: int) -> None:
        """`choice` is the constructor's `policy`."""
        self.learner = self.feed = self
        self.choice, self.envs, self.n_envs = choice, envs, n_envs
        self.observation_space, self.action_space = spaces
        self.clock, self.log = Clock(settings.stats_window_size), Log()
        self.take(settings)

    def take(self, settings: Any) -> None:
        """Scripts fill the dicts among them in place."""
        if getattr(settings, "replay_buffer_class", None) is Replay:
            settings = dataclasses.replace(settings, replay_buffer_class=None)
        self.settings = dataclasses.replace(
            settings, **{x: getattr(settings, x) or {} for x in DICT_SETTINGS if hasattr(settings, x)}
        )

    @property
    def device(self) -> torch.device:
        return get_device(self.settings.device)

    @property
    def numbers(self) -> dict[str, Any]:
        return vars(self.settings)

    def assemble(self, agent: Agent, choice: Any, settings: Any) -> None:
        spaces = {"observation_space": self.observation_space, "action_space": self.action_space}
        count = None if self.envs else self.n_envs
        inspect.unwrap(Agent.__init__)(agent, choice, self.envs, n_envs=count, **spaces, **vars(settings))

    def sync(self, **_: Any) -> None:
        """There is nothing to bring up to date yet."""

    notice = move = sync

    def reseed(self, seed: int) -> None:
        self.settings = dataclasses.replace(self.settings, seed=seed)
        seed_globally(seed)

    def __getattr__(self, name: str) -> Any:
        raise NotBuiltError(f"This agent has no {name} until its _setup_model has been called.")


def draft_of(agent: Agent) -> Draft | None:
    return parts if isinstance(parts := vars(agent).get("_parts"), Draft) else None


def _begin(agent: Any, draft: Draft) -> None:
    cls = type(agent)
    if not hasattr(cls, "policy_class"):  # it derives from one of SB3's base classes
        cls.policy_class = NetworkPolicy
    if not hasattr(cls, "action_spaces"):
        cls.action_spaces = {"a Box, Discrete, MultiDiscrete or MultiBinary": is_supported}
    vars(agent).update(_parts=draft, _feed_class=sb3_class_of(cls._feed_class))
    choice = draft.choice
    if isinstance(choice, str) and (choice in agent.policy_aliases or overridden(agent, ["_get_policy_from_name"])):
        vars(agent)["policy_class"] = agent._get_policy_from_name(choice)  # noqa: SLF001
    elif isinstance(choice, type):
        vars(agent)["policy_class"] = class_for(cls, choice)
    _imply_policy_kwargs(agent, draft)


def _imply_policy_kwargs(agent: Agent, draft: Draft) -> None:
    """SB3 puts the algorithm's choices there, where a `_setup_model` that makes the policy itself finds them."""
    if overridden(agent, ["_setup_model"]):
        kwargs, (optimizer, options) = draft.settings.policy_kwargs, agent.default_optimizer()
        implied = dict(agent.default_policy_kwargs)
        if not blueprints.is_usual(optimizer, options) and "optimizer_class" not in kwargs:
            implied |= {"optimizer_class": optimizer, "optimizer_kwargs": options}
        if isinstance(agent, OffPolicyAgent) and "use_sde" in agent.Settings.kinds():
            implied["use_sde"] = draft.settings.use_sde
        kwargs.update(implied | kwargs)


def construct(agent: Agent, policy: Any, env: Any, named: dict[str, Any], sets_up: bool) -> None:
    """`named` are the constructor's other arguments."""
    n_envs, given = named.pop("n_envs", None), [named.pop(name, None) for name in ("observation_space", "action_space")]
    settings = agent.Settings.create(type(agent).__name__, named)
    if settings.seed is not None:
        seed_globally(settings.seed)
    envs = None if env is None else monitored_envs(env, n_envs)
    known = envs or (policy if isinstance(policy, NetworkPolicy) else None)
    if None in given:
        if known is None:
            raise SettingError("An agent needs an env, or else both observation_space= and action_space=.")
        given = [known.observation_space, known.action_space]

    _begin(agent, Draft(policy, settings, given, envs, envs.num_envs if envs else n_envs or 1))
    if sets_up:
        set_up(agent)


def set_up(agent: Any) -> None:
    """Calls `_setup_model`, and notes that loading will make again whatever that has assigned."""
    agent._setup_model()  # noqa: SLF001
    if draft_of(agent) is not None and overridden(agent, ["_setup_model"]):
        raise SettingError(f"{type(agent).__name__}._setup_model must call super(), or assign self.policy.")
    finish(agent)


def build(agent: Agent, made: Any = None) -> None:
    """Gives an agent its parts, anew if it has some. `made` is a policy that `_setup_model` has built for itself."""
    draft = draft_of(agent) or _redraft(agent)
    choice, draft.made = vars(agent).get("policy_class", draft.choice), made
    if made is not None and type(made) is not choice:
        choice = vars(agent)["policy_class"] = type(made)
    if isinstance(draft.choice, str) and made is None and choice is aliases_of(type(agent)).get(draft.choice):
        choice = draft.choice
    empty = {name: None for name in DICT_SETTINGS if getattr(draft.settings, name, None) == {}}
    earlier = {*vars(agent)}
    draft.assemble(
        agent, choice, dataclasses.replace(draft.settings, **in_our_terms(vars(draft.settings) | empty, False))
    )
    parts, feed = parts_of(agent), sb3_feed(agent)
    parts.log, parts.clock.steps, parts.clock.n_updates = draft.log, draft.clock.steps, draft.clock.n_updates
    feed.made_before_setup = set() if _loading_calls_init(agent) else earlier
    for name in ("replay_buffer", "rollout_buffer"):
        if (buffer := getattr(draft, name)) is not None:
            setattr(feed, name, buffer)
    blueprints.adopt_optimizers(agent)
    feed.review()


def _redraft(agent: Agent) -> Draft:
    """Scripts call `_setup_model` again to start over. As in SB3, the counts and the replay stay."""
    parts, learner = parts_of(agent), parts_of(agent).learner
    if parts.session is not None:
        raise SettingError("_setup_model can't be called during learn. Assigning a setting is enough.")
    spaces = learner.observation_space, learner.action_space
    draft = Draft(learner.blueprint.choice, learner.settings, spaces, parts.feed.envs, agent.n_envs)
    draft.clock, draft.log, draft.replay_buffer = parts.clock, parts.log, getattr(agent, "replay_buffer", None)
    _begin(agent, draft)
    return draft


def finish(agent: Agent) -> None:
    """After `_setup_model`. What was there before it is saved whole, since loading may not make that again."""
    feed, own = sb3_feed(agent), vars(agent)
    if (earlier := vars(feed).pop("made_before_setup", None)) is not None:
        hidden = {name: own.pop(name) for name in earlier & feed.learner.attributes.items().keys()}
        feed.learner.notice_changes()
        feed.learner.finish_setup()
        own.update(hidden)
        feed.review()


# Loading


class _LoadingDraft(Draft):
    is_loading = True
    state: dict[str, Any]
    entropy: int

    def assemble(self, agent: Agent, choice: Any, settings: Any) -> None:
        with model_file.no_larger_than(self.state):
            agent._assemble(choice, self.observation_space, self.action_space, settings, self.entropy, self.n_envs)  # noqa: SLF001
        if self.envs:
            agent.set_env(self.envs)

    def reseed(self, seed: int) -> None:
        """The file has the random streams."""


def _loading_calls_init(agent: Any) -> bool:
    """As SB3's does, for a class that is written for SB3 and takes the arguments that it passes."""
    if not overridden(agent, _BUILT_BY_SB3_ALONE) or not overridden(agent, ["__init__"]):
        return False
    try:
        inspect.signature(agent.__init__).bind(policy=None, env=None, device=None, _init_setup_model=False)
    except TypeError:
        return False
    return True


def restore(agent: Any, recipe: tuple[Any, ...], state: dict[str, Any], attributes: dict[str, Any], env: Any) -> None:
    choice, observation_space, action_space, settings, entropy, n_envs = recipe
    envs = None if env is None else monitored_envs(env, n_envs if isinstance(env, str) else None)

    draft = _LoadingDraft(choice, settings, (observation_space, action_space), envs, envs.num_envs if envs else n_envs)
    draft.state, draft.entropy = state, entropy
    _begin(agent, draft)
    if _loading_calls_init(agent):
        with contextlib.suppress(NotBuiltError):  # the rest of it makes what the file has
            agent.__init__(policy=agent.policy_class, env=agent.env, device=settings.device, _init_setup_model=False)
        if draft_of(agent) is None:
            agent.settings = settings
        else:
            draft.take(settings)
            _imply_policy_kwargs(agent, draft)
    early = _restore_values(agent, state.get("attributes", {}), draft.device)
    vars(agent).update(attributes)
    if draft_of(agent) is not None:
        set_up(agent)
    finish(agent)
    left = {
        name: x
        for name, x in state.get("attributes", {}).items()
        if vars(agent).get(name, early) is not early.get(name)
    }
    parts_of(agent).load_state_dict(state | {"attributes": left})
    vars(agent).update(attributes)
    _restore_parameters(agent, state)
    sb3_feed(agent).review()


def _restore_values(agent: Any, saved: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """`_setup_model` may read them. A module that `__init__` has made stays, since an optimiser may hold it."""
    values, own = {}, vars(agent)
    for name, snapshot in saved.items():
        if (
            snapshots.is_value(snapshot)
            and recipes.can_assign(agent, name)
            and not hasattr(own_class(type(agent)), name)
        ):
            value = snapshots.restore(own.get(name), snapshot, device)
            if isinstance(value, nn.Module) and type(own.get(name)) is type(value):
                with contextlib.suppress(RuntimeError):
                    own[name].load_state_dict(value.state_dict())
                    value = own[name]
            values[name] = value
    own.update(values := {name: x for name, x in values.items() if name not in ("_parts", "_feed_class")})
    return values


def _restore_parameters(agent: Any, state: dict[str, Any]) -> None:
    if "sb3_parameters" not in state:
        return
    parameters, variables = recipes.decode(state["sb3_parameters"]), recipes.decode(state["sb3_variables"])
    agent.set_parameters(parameters, exact_match=True, device=agent.device)
    for name in variables.keys() & {*agent._get_torch_save_params()[1]}:  # noqa: SLF001
        recursive_getattr(agent, name).detach().copy_(variables[name])


# Saving and assigning


def describe(describe_plainly: Callable[[Any], dict[str, Any]], agent: Any) -> dict[str, Any]:
    """The content of a file, for an agent that says for itself what is saved."""
    with_states, tensors = agent._get_torch_save_params()  # noqa: SLF001
    excluded = {*agent._excluded_save_params(), *(name.partition(".")[0] for name in (*with_states, *tensors))}  # noqa: SLF001
    with parts_of(agent).learner.attributes.leaving_out(excluded):
        content = describe_plainly(agent)
    if overridden(agent, IN_SAVING) == {"_excluded_save_params"}:
        return content
    variables = {name: x for name in tensors if (x := recursive_getattr(agent, name, None)) is not None}
    return content | {
        "sb3_parameters": recipes.encode(agent.get_parameters()),
        "sb3_variables": recipes.encode(variables),
    }


def assign(assign_plainly: Callable[[str, Any], None], agent: Agent, name: str, value: Any) -> None:
    """An assignment that SB3's code makes, or that puts such code in the agent."""
    draft, parts = draft_of(agent), parts_of(agent)
    if name == "policy" and draft is not None:
        build(agent, value)
    elif name == "num_timesteps":
        if draft is not None or (parts.session is not None and getattr(parts.session, "counts_for_itself", False)):
            parts.clock.steps = int(value)
        else:
            assign_plainly(name, value)
    else:
        feed = sb3_feed(agent)
        if name == "replay_buffer":
            feed.replay_buffer = value
        else:
            assign_plainly(name, value)
        feed.notice()
