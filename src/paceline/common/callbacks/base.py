"""The callbacks that others derive from or are combined by."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from paceline.common.adapters.callbacks import goes_on, is_sb3_callback
from paceline.errors import SettingError
from paceline.reporting.logger import Logger
from paceline.training.parts import AgentLike, parts_of


class BaseCallback:
    """Override `_on_step`, and any other method that starts with `_on` or is `_init_callback`."""

    model: Any

    def __init__(self, verbose: int = 0) -> None:
        super().__init__()
        self.verbose, self.n_calls, self.num_timesteps = verbose, 0, 0
        self.locals: dict[str, Any] = {}
        self.globals: dict[str, Any] = {}
        self.parent: Any = None

    @property
    def training_env(self) -> Any:
        return self.model.get_env()

    @property
    def logger(self) -> Logger:
        return self.model.logger

    def _init_callback(self) -> None: ...

    def _on_training_start(self) -> None: ...

    def _on_rollout_start(self) -> None: ...

    def _on_step(self) -> bool:
        """False stops training."""
        return True

    def _on_rollout_end(self) -> None: ...

    def _on_training_end(self) -> None: ...

    def init_callback(self, model: Any) -> None:
        if not hasattr(self, "n_calls"):
            raise SettingError(f"{type(self).__name__}.__init__ must call super().__init__().")
        self.model, self._working_directory = model, os.getcwd()
        self._init_callback()

    def on_training_start(self, locals_: dict[str, Any], globals_: dict[str, Any]) -> None:
        self.locals, self.globals, self.num_timesteps = locals_, globals_, self.model.num_timesteps
        self._on_training_start()

    def on_rollout_start(self) -> None:
        self._on_rollout_start()

    def on_step(self) -> bool:
        self.n_calls, self.num_timesteps = self.n_calls + 1, self.model.num_timesteps
        answer = self._on_step()
        return answer is True or goes_on(answer, self)

    def on_rollout_end(self) -> None:
        self._on_rollout_end()

    def on_training_end(self) -> None:
        self._on_training_end()

    def update_locals(self, locals_: dict[str, Any]) -> None:
        self.locals.update(locals_)
        self.update_child_locals(locals_)

    def update_child_locals(self, locals_: dict[str, Any]) -> None: ...

    def _anchored(self, path: str | os.PathLike[str]) -> str:
        """As it was meant when training started, since an env may change the working directory."""
        return os.path.join(getattr(self, "_working_directory", ""), path)

    def _conclude(self, reason: str) -> bool:
        """For `_on_step` to return, when the run is over for good and resuming it shouldn't train on."""
        self._say(f"Stopping: {reason}.")
        if isinstance(self.model, AgentLike) and (session := parts_of(self.model).session):
            session.conclusion = reason
        return False

    def _say(self, text: str, verbosity: int = 1) -> None:
        if self.verbose >= verbosity:
            print(text)


def checked(callback: Any) -> Any:
    if not is_sb3_callback(callback):
        raise SettingError(f"This needs a BaseCallback, not {callback!r}. Pass other kinds to learn, in a list.")
    return callback


class CallbackList(BaseCallback):
    """All are called at each step, and any can stop training."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        super().__init__()
        self.callbacks = [checked(each) for each in callbacks]

    def _init_callback(self) -> None:
        for each in self.callbacks:
            each.parent = self.parent
            each.init_callback(self.model)

    def _on_training_start(self) -> None:
        for each in self.callbacks:
            each.on_training_start(self.locals, self.globals)

    def _on_rollout_start(self) -> None:
        for each in self.callbacks:
            each.on_rollout_start()

    def _on_step(self) -> bool:
        return all([goes_on(each.on_step(), each) for each in self.callbacks])  # noqa: C419 (none is skipped)

    def _on_rollout_end(self) -> None:
        for each in self.callbacks:
            each.on_rollout_end()

    def _on_training_end(self) -> None:
        for each in self.callbacks:
            each.on_training_end()

    def update_child_locals(self, locals_: dict[str, Any]) -> None:
        for each in self.callbacks:
            each.update_locals(locals_)


class EventCallback(BaseCallback):
    """Steps its child `callback` whenever a subclass calls `_on_event`."""

    def __init__(self, callback: Any = None, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.callback = callback
        if callback is not None:
            checked(callback).parent = self

    def _children(self) -> list[Any]:
        return [] if self.callback is None else [self.callback]

    def init_callback(self, model: Any) -> None:
        super().init_callback(model)
        for child in self._children():
            child.init_callback(model)

    def on_training_start(self, locals_: dict[str, Any], globals_: dict[str, Any]) -> None:
        super().on_training_start(locals_, globals_)
        for child in self._children():
            child.on_training_start(locals_, globals_)

    def _on_event(self) -> bool:
        return self.callback is None or goes_on(self.callback.on_step(), self.callback)

    def update_child_locals(self, locals_: dict[str, Any]) -> None:
        for child in self._children():
            child.update_locals(locals_)


class ConvertCallback(BaseCallback):
    """Calls a function of the locals and the globals at each step."""

    def __init__(self, callback: Callable[[dict[str, Any], dict[str, Any]], Any] | None, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.callback = callback

    def _on_step(self) -> bool:
        return self.callback is None or self.callback(self.locals, self.globals)
