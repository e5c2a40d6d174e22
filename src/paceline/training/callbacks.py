"""Hooks into the training loop."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from paceline.errors import SettingError
from paceline.experience import Transition
from paceline.reporting.episodes import Episode


class Callback:
    """Override the hooks that you need: the others cost nothing.

    A hook may assign settings (`agent.ent_coef = 0.01`), which hold from the next update, and may
    call `agent.stop()`.
    """

    interval: int | None = None
    """Steps, over all envs, between calls of `on_interval`."""

    def on_training_start(self, agent: Any) -> None: ...

    def on_rollout_start(self, agent: Any) -> None: ...

    def on_episode_start(self, agent: Any, env_index: int, observation: Any) -> None: ...

    def on_step(self, agent: Any, step: Transition) -> None: ...

    def _on_uncopied_step(self, agent: Any) -> None:
        """For one that reads the sampler's own arrays, and only some."""

    def on_episode_end(self, agent: Any, episode: Episode) -> None: ...

    def on_rollout_end(self, agent: Any) -> None: ...

    def on_update_end(self, agent: Any) -> None: ...

    def on_interval(self, agent: Any) -> None:
        """Called when the steps reach a multiple of `interval`, after any update that is due then."""

    def on_evaluation(self, agent: Any, results: dict[str, Any]) -> None:
        """`results` has an `Evaluation` for each variant."""

    def on_training_end(self, agent: Any) -> None:
        """Also called when training ends with an exception."""

    def state_dict(self) -> dict[str, Any]:
        """JSON data and arrays to keep in checkpoints."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def is_sb3_callback(value: Any) -> bool:
    return not isinstance(value, type) and hasattr(value, "init_callback") and hasattr(value, "on_step")


def as_callbacks(callback: Any) -> list[Any]:
    """Each is a `Callback`, has the interface of SB3's, or is a function of locals and globals."""
    callbacks = [] if callback is None else list(callback) if isinstance(callback, Sequence) else [callback]
    for each in callbacks:
        if not (isinstance(each, Callback) or is_sb3_callback(each) or _takes_two(each)):
            raise SettingError(
                "A callback must be an instance of a subclass of paceline.Callback or of BaseCallback, "
                f"or a function of locals and globals, not {each!r}."
            )
    return callbacks


def _takes_two(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None, None)
    except (TypeError, ValueError):
        return False
    return not (isinstance(function, type) or inspect.isbuiltin(function))


def hook(name: str, callbacks: list[Callback], agent: Any) -> Callable[..., None] | None:
    """One function that calls the hook `name` of all callbacks that have it, or None if none does."""
    listeners = [
        each for each in callbacks if getattr(getattr(each, name), "__func__", None) is not vars(Callback)[name]
    ]
    methods = [getattr(each, name) for each in listeners]

    def call(*args: Any) -> None:
        for method in methods:
            method(agent, *args)

    return call if listeners else None
