"""Hooks into the training loop."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from paceline.experience import Transition
from paceline.reporting.episodes import Episode

AnyAgent = TypeVar("AnyAgent")


class Callback(Generic[AnyAgent]):
    """Override the hooks that you need: the others cost nothing.

    A hook may assign settings (`agent.ent_coef = 0.01`), which hold from the next update, and may
    call `agent.stop()`.
    """

    interval: int | None = None
    """Steps, over all envs, between calls of `on_interval`."""
    interval_seconds: float | None = None
    """The same in seconds of training."""

    def on_training_start(self, agent: AnyAgent) -> None: ...

    def on_rollout_start(self, agent: AnyAgent) -> None: ...

    def on_episode_start(self, agent: AnyAgent, env_index: int, observation: Any) -> None: ...

    def on_step(self, agent: AnyAgent, step: Transition) -> None: ...

    def on_episode_end(self, agent: AnyAgent, episode: Episode) -> None: ...

    def on_rollout_end(self, agent: AnyAgent) -> None: ...

    def on_update_end(self, agent: AnyAgent) -> None: ...

    def on_interval(self, agent: AnyAgent) -> None:
        """Called when the steps reach a multiple of `interval`, after any update that is due then."""

    def on_evaluation(self, agent: AnyAgent, results: dict[str, Any]) -> None:
        """`results` has an `Evaluation` for each variant."""

    def on_time_up(self, agent: AnyAgent) -> None:
        """Called when training with a budget of time has come to its end, and wasn't stopped."""

    def on_training_end(self, agent: AnyAgent) -> None:
        """Also called when training ends with an exception."""

    def state_dict(self) -> dict[str, Any]:
        """JSON data and arrays to keep in checkpoints."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class LiveCallback(Callback[AnyAgent]):
    """Its `on_step` reads what it needs from the sampler's own arrays, so that the step needn't be copied for it."""


class QuietCallback(Callback[Any]):
    """It leaves the logger alone, so the driver needn't come back to Python for its sake after each update."""


def as_list(callback: Any) -> list[Any]:
    return [] if callback is None else list(callback) if isinstance(callback, Sequence) else [callback]


def listeners(name: str, callbacks: list[Callback]) -> list[Callback]:
    """The callbacks that override the hook `name`."""
    return [each for each in callbacks if getattr(getattr(each, name), "__func__", None) is not vars(Callback)[name]]
