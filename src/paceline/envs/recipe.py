"""How to make an env again, where its id and arguments are all that it takes."""

from typing import Any

import gymnasium as gym

_NOT_OF_THE_TASK = ("render_mode", "num_envs", "vectorization_mode", "vector_kwargs")


def recipe_of(env: Any) -> dict[str, Any] | None:
    """The id and the arguments for `gymnasium.make`. None for an env that isn't registered, or has more wrappers."""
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
    return {"id": spec.id, "kwargs": kwargs}
