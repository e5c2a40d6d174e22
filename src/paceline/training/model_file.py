"""An agent as the content of a model file, and back."""

from typing import TYPE_CHECKING, Any

import torch
from gymnasium.envs.registration import registry

from paceline import archive, spaces
from paceline.engine.optim import parameters_of
from paceline.envs import Envs
from paceline.errors import FileError
from paceline.policies import recipes
from paceline.reporting.episodes import Episode
from paceline.training.learner import Learner
from paceline.training.loop import Budget

if TYPE_CHECKING:
    from paceline.training.agent import Agent


def env_recipe(envs: Envs) -> dict[str, Any] | None:
    """The id and arguments from which `gymnasium.make` gives one of `envs`, if it does."""
    inner = getattr(envs, "env", envs)
    first = getattr(inner, "envs", [inner])[0]
    spec = first.spec
    if spec is None or spec.id not in registry or spec.additional_wrappers != registry[spec.id].additional_wrappers:
        return None
    if first is inner and inner.unwrapped is not inner:  # a wrapped vector env, which its spec doesn't show
        return None
    kwargs = {name: value for name, value in spec.kwargs.items() if name not in _NOT_OF_THE_TASK}
    if spec.max_episode_steps != registry[spec.id].max_episode_steps:
        kwargs["max_episode_steps"] = spec.max_episode_steps or -1
    defaults = registry[spec.id].kwargs
    return {"id": spec.id, "kwargs": recipes.encode({k: v for k, v in kwargs.items() if v is not defaults.get(k, ...)})}


_NOT_OF_THE_TASK = ("render_mode", "num_envs", "vectorization_mode", "vector_kwargs")


def _named_parameters(agent: "Agent") -> dict[torch.Tensor, str]:
    return {weights: name for name, weights in (*agent.policy.named_parameters(), *agent.variables.items())}


def save(agent: "Agent", file: archive.File) -> None:
    names, tally = _named_parameters(agent), agent.tally
    content = {
        "algorithm": recipes.class_name(type(agent)),
        "settings_class": agent.Settings.__name__,
        "settings": agent.settings.encode(),
        "policy_choice": recipes.encode(agent._policy_choice),
        "policy": agent.policy.describe(),
        "observation_space": spaces.describe(agent.observation_space),
        "action_space": spaces.describe(agent.action_space),
        "env": agent._env_recipe,
        "n_envs": agent.n_envs,
        "entropy": agent._entropy,
        "generator": agent.generator.state_dict(),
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
    }
    archive.write(file, "model", content)


def load(cls: Any, file: archive.File, overrides: dict[str, Any]) -> "Agent":
    with archive.reading(file, "model") as content:
        if content["settings_class"] != cls.Settings.__name__:
            found = recipes.find_class(content["algorithm"], Learner)
            if not issubclass(found, cls):
                raise FileError(f"{file} holds a {found.__name__} agent. Open it with {found.__name__}.load.")
            cls = found
        n_envs = overrides.pop("n_envs", content["n_envs"])
        choice = overrides.pop("policy_class", None) or recipes.decode(content["policy_choice"])
        kept = {name: value for name, value in content["settings"].items() if name not in overrides}
        # A file must not choose where training writes.
        settings = cls.Settings.create(cls.__name__, recipes.decode(kept) | {"tensorboard_log": None} | overrides)
        entropy = content["entropy"] if overrides.get("seed") is None else settings.seed
        observation_space, action_space = (
            spaces.rebuild(content[f"{kind}_space"]) for kind in ("observation", "action")
        )

        agent = cls.__new__(cls)
        agent._assemble(choice, observation_space, action_space, settings, entropy, n_envs)
        agent.policy.load_weights(content["policy"]["weights"])
        _restore_training(agent, content)
        if overrides.get("seed") is None:
            agent.generator.load_state_dict(spaces.map_tree(torch.from_numpy, content["generator"]))
    return agent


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
    agent.tally.steps, agent.tally.episodes = tally["steps"], tally["episodes"]
    agent.tally.recent.extend(Episode(*episode) for episode in tally["recent"])
    agent.n_updates, agent.budget, agent._env_recipe = content["n_updates"], Budget(**content["budget"]), content["env"]
    agent.sync()
