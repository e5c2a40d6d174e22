"""An agent as the content of a model file, and back."""

import contextlib
import warnings
from typing import TYPE_CHECKING, Any

import torch

from paceline import archive, spaces
from paceline.engine.optim import parameters_of
from paceline.envs.vec.normalization import restore_statistics
from paceline.errors import EnvError, FileError, SettingError
from paceline.policies import recipes
from paceline.reporting.episodes import Episode
from paceline.training import continuation
from paceline.training.kinds import MAX_ENVS, Whole
from paceline.training.learner import Learner
from paceline.training.loop import Budget
from paceline.training.settings import convert

if TYPE_CHECKING:
    from paceline.training.agent import Agent


def _named_parameters(agent: "Agent") -> dict[torch.Tensor, str]:
    return {weights: name for name, weights in (*agent.policy.named_parameters(), *agent.variables.items())}


def describe(agent: "Agent") -> dict[str, Any]:
    names, tally = _named_parameters(agent), agent._tally
    return {
        "algorithm": recipes.class_name(type(agent)),
        "settings_class": agent.Settings.__name__,
        "settings": agent.settings.encode(),
        "tabulated": agent.settings.functions(),
        "policy_choice": recipes.encode(agent._policy_choice),
        "policy": agent.policy._describe(),
        "observation_space": spaces.describe(agent.observation_space),
        "action_space": spaces.describe(agent.action_space),
        "env": recipes.encode(agent._env_recipe),
        "n_envs": agent.n_envs,
        "entropy": agent._entropy,
        "generator": agent._generator.state_dict(),
        "predict_generator": agent.policy._generator.state_dict(),
        "variables": agent.variables,
        "optimizers": {
            name: {
                names[weights]: recipes.encode(state) for weights, state in optimizer.state.items() if weights in names
            }
            for name, optimizer in agent.optimizers.items()
        },
        "n_updates": agent.n_updates,
        "tally": {"steps": tally.steps, "episodes": tally.episodes, "recent": list(tally.recent)},
        "budget": vars(agent.budget),
        "learning_rates": {
            name: [float(g["lr"]) for g in each.param_groups] for name, each in agent.optimizers.items()
        },
        "seconds": agent.seconds,
        "evaluations": agent.evaluations,
        "position": continuation.describe(agent),
        "wrapper_statistics": _wrapper_statistics(agent),
    }


def _wrapper_statistics(agent: Any) -> dict[str, Any] | None:
    """Of the `VecNormalize` around the env, for `evaluate` and `export`. Without an env, those that were loaded."""
    if agent.envs is None:
        return getattr(agent, "_loaded_statistics", None)
    return agent._wrapper_statistics()


def restore_wrapper_statistics(agent: "Agent", content: dict[str, Any]) -> None:
    """For a resumed run, whose env has been made anew."""
    saved, normalizer = content.get("wrapper_statistics"), agent.get_vec_normalize_env()
    if saved and normalizer is not None:
        restore_statistics(normalizer, saved)
    elif saved:
        raise EnvError("The run trained under VecNormalize. Wrap the env in one again, and it gets the statistics.")


def build(cls: Any, file: archive.File, content: dict[str, Any], overrides: dict[str, Any]) -> Any:
    """The agent in `content`, without an env. A new `seed` among the overrides starts new random streams."""
    cls, overrides = _class_for(cls, file, content), _in_our_terms(overrides)
    n_envs = convert("n_envs", overrides.pop("n_envs", content["n_envs"]), Whole(1, MAX_ENVS))
    choice = overrides.pop("policy_class", None) or recipes.decode(content["policy_choice"])
    observation_space, action_space = (
        overrides.pop(name) if name in overrides else spaces.rebuild(content[name])
        for name in ("observation_space", "action_space")
    )
    kept = {name: value for name, value in content["settings"].items() if name not in overrides}
    if "origin" in content:
        kept = {name: value for name, value in kept.items() if name in cls.Settings.kinds()}
        _complete_old(file, content, overrides)
    # A file must not choose where training writes.
    settings = cls.Settings.create(cls.__name__, recipes.decode(kept) | {"tensorboard_log": None} | overrides)
    is_reseeded = overrides.get("seed") is not None

    agent = cls.__new__(cls)
    with recipes.no_larger_than(content["policy"]["weights"]):
        entropy = settings.seed if is_reseeded else content["entropy"]
        agent._assemble(choice, observation_space, action_space, settings, entropy, n_envs)
    agent.policy._load_weights(content["policy"]["weights"])
    _restore_training(agent, content)
    if not any("learning_rate" in name for name in overrides):  # one may have been set by hand
        for name, optimizer in agent.optimizers.items():
            for group, rate in zip(optimizer.param_groups, content["learning_rates"].get(name, []), strict=False):
                group["lr"] = float(rate)
    agent._loaded_statistics = content.get("wrapper_statistics")
    if not is_reseeded and content["generator"] is not None:
        agent._generator.load_state_dict(spaces.map_tree(torch.from_numpy, content["generator"]))
        agent.policy._generator.load_state_dict(spaces.map_tree(torch.from_numpy, content["predict_generator"]))
        agent._saved_position = content["position"]
    return agent


def _class_for(cls: Any, file: archive.File, content: dict[str, Any]) -> Any:
    """`cls`, or the subclass of it that was saved. `PPO.load` opens a user's subclass of PPO that isn't imported."""
    if content["settings_class"] == cls.Settings.__name__ != "Settings":  # any algorithm may nest one of that name
        return cls
    found = recipes.find_class(content["algorithm"], Learner)
    if issubclass(found, cls):
        return found
    if not (issubclass(cls, found) and cls.Settings is found.Settings):
        raise FileError(f"{file} holds a {found.__name__} agent. Open it with {found.__name__}.load.")
    return cls


def _in_our_terms(overrides: dict[str, Any]) -> dict[str, Any]:
    """Scripts for SB3 also replace the schedules that it derives from settings, to avoid unpickling them."""
    ours = {name: value for name, value in overrides.items() if name not in ("lr_schedule", "exploration_schedule")}
    return ({"learning_rate": overrides["lr_schedule"]} if "lr_schedule" in overrides else {}) | ours


def _complete_old(file: archive.File, content: dict[str, Any], overrides: dict[str, Any]) -> None:
    """Lays given `policy_kwargs` over the file's, and tells of whatever was lost and hasn't been given."""
    given = overrides.get("policy_kwargs") or {}
    if "policy_kwargs" in overrides:
        saved = content["settings"]["policy_kwargs"]
        overrides["policy_kwargs"] = recipes.decode({name: saved[name] for name in saved.keys() - given}) | given
    for name, loss in content["losses"].items():
        if name not in overrides and name not in given:
            warnings.warn(f"{file}: {loss}", stacklevel=5)


def require_schedules(agent: "Agent") -> None:
    for name, value in vars(agent.settings).items():
        if isinstance(value, recipes.LostSchedule):
            raise SettingError(value.complaint(name))


def _restore_training(agent: "Agent", content: dict[str, Any]) -> None:
    with torch.no_grad():
        for name in agent.variables.keys() & content["variables"].keys():
            agent.variables[name].copy_(torch.from_numpy(content["variables"][name]))
    names = _named_parameters(agent)
    for name, optimizer in agent.optimizers.items():
        saved, state = content["optimizers"].get(name, {}), optimizer.state_dict()
        for i, weights in enumerate(parameters_of(optimizer)):
            if names.get(weights) in saved:
                state["state"][i] = recipes.decode(saved[names[weights]])
        optimizer.load_state_dict(state)
    tally = content["tally"]
    agent._tally.steps, agent._tally.episodes = tally["steps"], tally["episodes"]
    agent._tally.recent.extend(Episode(*episode) for episode in tally["recent"])
    agent.n_updates, agent.budget = int(content["n_updates"]), Budget(**content["budget"])
    agent._earlier_seconds, agent.evaluations = float(content["seconds"]), list(content["evaluations"])
    with contextlib.suppress(FileError):  # the env's arguments may be more than a file can hold
        agent._env_recipe = recipes.decode(content["env"])
    agent._sync()
