"""How to make an env again, where its id, arguments and named wrappers are all that it takes."""

from typing import Any

import gymnasium as gym

from paceline.envs.wrapping import unwrap
from paceline.errors import EnvError

_NOT_OF_THE_TASK = ("render_mode", "num_envs", "vectorization_mode", "vector_kwargs")


def recipe_of(env: Any) -> dict[str, Any] | None:
    """The id and the arguments for `gymnasium.make`, and any wrappers that were given by name.

    None for an env that isn't registered, or has other wrappers.
    """
    env, wrappings = unwrap(env)
    spec = env.spec
    registered = gym.registry.get(spec.id) if spec else None
    if registered is None or spec.additional_wrappers != registered.additional_wrappers:
        return None
    kwargs = {
        name: value
        for name, value in spec.kwargs.items()
        if name not in _NOT_OF_THE_TASK and repr(value) != repr(registered.kwargs.get(name, ...))
    }
    if spec.max_episode_steps != registered.max_episode_steps:
        kwargs["max_episode_steps"] = spec.max_episode_steps or -1
    wrappers = {"wrappers": [each.describe() for each in wrappings]} if wrappings else {}
    return {"id": spec.id, "kwargs": kwargs, **wrappers}


def require_no_import(env_id: str, cure: str) -> str:
    """For an id from a file. Gymnasium would import the module before a colon."""
    if ":" in env_id:
        raise EnvError(f"The file names the env {env_id!r}, which would import a module. If you trust it, {cure}.")
    return env_id
