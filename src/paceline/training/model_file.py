"""An agent as the content of a model file, and back."""

import copy
import warnings
from contextlib import AbstractContextManager
from typing import Any

from paceline import archive, engine, extensions, spaces
from paceline.errors import EnvError, FileError
from paceline.policies import recipes
from paceline.policies.alterations import replaced_parts
from paceline.policies.policy import tells_of_vec_normalize
from paceline.training.feeds.replay import ReplayFeed
from paceline.training.kinds import MAX_ENVS, Whole
from paceline.training.parts import AgentLike, parts_of
from paceline.training.settings import convert


@extensions.wrapped
def describe(agent: AgentLike) -> dict[str, Any]:
    return {"algorithm": recipes.class_name(type(agent)), **parts_of(agent).state_dict()}


def build(
    base: type, cls: Any, file: archive.File, content: dict[str, Any], overrides: dict[str, Any], env: Any = None
) -> Any:
    """The agent in `content`, without an env or a replay. `cls` is the subclass of `Agent`, `base`, that was asked for.

    A new `seed` among the overrides starts new random streams. `env` is the one that the agent is about to get.
    """
    cls, overrides = _class_for(base, cls, file, content), extensions.adapt_arguments(overrides, True)
    n_envs = convert("n_envs", overrides.pop("n_envs", content["n_envs"]), Whole(1, MAX_ENVS))
    attributes = {name: overrides.pop(name) for name in overrides.keys() & content.get("attributes", {}).keys()}
    observation_space, action_space = (
        overrides.pop(name) if name in overrides else spaces.rebuild(content[name])
        for name in ("observation_space", "action_space")
    )
    choice = overrides.pop("policy_class", None)
    settings = _settings(cls, file, content, overrides)
    entropy = content["entropy"] if overrides.get("seed") is None else settings.seed

    if choice is None:
        with no_larger_than(content), engine.Generator(0).lent_to_torch():
            choice = recipes.decode(content["policy_choice"])
    agent, recipe = cls.__new__(cls), (choice, observation_space, action_space, settings, entropy, n_envs)
    given = {name for name, x in overrides.items() if name != "device" and (name != "seed" or x is not None)}
    restore(agent, recipe, _without_overridden(content, given, attributes.keys()), attributes, env)
    parts = parts_of(agent)
    parts.learner.policy.was_normalized = tells_of_vec_normalize(content)
    parts.learner.notice_changes()
    parts.feed.reconfigure()
    if not any("learning_rate" in name for name in overrides):
        parts.learner.optimizers.load_rates(content["learning_rates"])
    return agent


@extensions.wrapped
def restore(agent: Any, recipe: tuple[Any, ...], state: dict[str, Any], attributes: dict[str, Any], env: Any) -> None:
    """Builds the parts of a blank agent, and gives them their saved state. Only a wrapper needs the `env`."""
    with no_larger_than(state):
        agent._assemble(*recipe)  # noqa: SLF001
    parts_of(agent).load_state_dict(state)
    vars(agent).update(attributes)


def no_larger_than(content: dict[str, Any]) -> AbstractContextManager[None]:
    weights = content["policy"]["weights"], content.get("other_weights"), content.get("attributes")
    return recipes.no_larger_than(weights)


def open_like(base: type, twin: AgentLike, file: archive.File, is_copy: bool = False) -> Any:
    """The agent in `file`, with the settings that the file lacks taken from `twin`. A copy takes its functions too."""
    learner = parts_of(twin).learner
    settings = learner.settings
    with archive.reading(file, "model", "checkpoint") as content, recipes.without_warnings():
        lacking = [name for name, data in content["settings"].items() if any(recipes.search_unsaved(data, name))]
        given = {name: copy.deepcopy(getattr(settings, name)) for name in lacking if name in settings.kinds()}
        given |= {name: getattr(settings, name) for name in settings.functions() if is_copy}
        if None in replaced_parts(learner.policy).values() or any(
            recipes.search_unsaved(content["policy_choice"], "policy")
        ):
            given["policy_class"] = copy.deepcopy(learner.policy)
            given["policy_kwargs"] = learner.blueprint.of_optimizer(settings)
        return build(base, type(twin), file, content, given | {"device": settings.device})


def _settings(cls: Any, file: archive.File, content: dict[str, Any], overrides: dict[str, Any]) -> Any:
    kept = {name: value for name, value in content["settings"].items() if name not in overrides}
    if "origin" in content:
        kept = {name: value for name, value in kept.items() if name in cls.Settings.kinds()}
        _complete_old(file, content, overrides)
    # A file must not choose where training writes.
    return cls.Settings.create(cls.__name__, recipes.decode(kept) | {"tensorboard_log": None} | overrides)


def _without_overridden(content: dict[str, Any], settings: Any, attributes: Any) -> dict[str, Any]:
    """Leaves out the saved state that would undo what `load` was given."""
    remade = {*attributes, *(content.get("as_set_up", ()) if settings else ())}  # `setup` may derive them from settings
    state = content | {
        "attributes": {name: x for name, x in content.get("attributes", {}).items() if name not in remade},
        "setting_states": {name: x for name, x in content.get("setting_states", {}).items() if name not in settings},
    }
    if any(name.startswith(("policy_kwargs", "use_rms", "rms_")) for name in settings):
        layouts = content.get("optimizer_layouts", {})
        state["optimizer_layouts"] = {name: each for name, each in layouts.items() if each["is_assigned"]}
    return state | ({"generator": None, "position": None} if "seed" in settings else {})


def _class_for(base: type, cls: Any, file: archive.File, content: dict[str, Any]) -> Any:
    """`cls`, or the subclass of it that was saved. `PPO.load` opens a user's subclass of PPO that isn't imported."""
    if content["settings_class"] == cls.Settings.__name__ != "Settings":  # any algorithm may nest one of that name
        return cls
    found = recipes.find_class(content["algorithm"], base)
    if issubclass(found, cls):
        return found
    if not (issubclass(cls, found) and cls.Settings is found.Settings):
        raise FileError(f"{file} holds a {found.__name__} agent. Open it with {found.__name__}.load.")
    return cls


def _complete_old(file: archive.File, content: dict[str, Any], overrides: dict[str, Any]) -> None:
    """Lays given `policy_kwargs` over the file's, and tells of whatever was lost and hasn't been given."""
    given = overrides.get("policy_kwargs") or {}
    if "policy_kwargs" in overrides:
        saved = content["settings"]["policy_kwargs"]
        overrides["policy_kwargs"] = recipes.decode({name: saved[name] for name in saved.keys() - given}) | given
    for name, loss in content["losses"].items():
        if name not in overrides and name not in given:
            warnings.warn(f"{file}: {loss}", stacklevel=6)


def restore_replay(agent: AgentLike, content: dict[str, Any]) -> None:
    """A checkpoint has one. It is taken out of `content`, so that it isn't held twice."""
    if isinstance(feed := parts_of(agent).feed, ReplayFeed) and "replay" in content:
        feed.replay.load_state_dict(content.pop("replay"))
        feed.note_restored_replay()


def restore_wrapper_statistics(agent: AgentLike, content: dict[str, Any]) -> None:
    """For a resumed run, whose env has been made anew."""
    envs = parts_of(agent).feed.envs
    saved, wrapper = content.get("wrapper_statistics"), envs and envs.normalization
    if saved and wrapper:
        wrapper.load_state_dict(saved)
    elif saved:
        raise EnvError("The run trained under VecNormalize. Wrap the env in one again, and it gets the statistics.")
