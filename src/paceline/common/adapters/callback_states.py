"""What a checkpoint keeps of callbacks with SB3's interface, which has no `state_dict`."""

import warnings
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch

from paceline.policies import snapshots

_COUNTS = {"n_calls", "n_episodes", "last_time_trigger", "no_improvement_evals"}
_SCORES = {"best_mean_reward", "last_mean_reward", "last_best_mean_reward"}
_HISTORY = {f"evaluations_{name}" for name in ("timesteps", "results", "length", "successes")}
_OF_SB3 = _COUNTS | _SCORES | _HISTORY
"""These are kept even if they last changed in an earlier `learn`."""
_OF_THE_LOOP = {"model", "locals", "globals", "parent", "num_timesteps", "_working_directory"}
_PLACES = {"save_path", "name_prefix", "log_path", "best_model_save_path"}
"""A file must not choose where training writes."""
_FILLED_IN_PLACE = (dict, torch.nn.Module, torch.optim.Optimizer)


def family(callback: Any) -> Iterator[Any]:
    """It, and the callbacks that it calls."""
    yield callback
    children = [getattr(callback, name, None) for name in ("callback", "callback_on_new_best")]
    for child in [*getattr(callback, "callbacks", ()), *children]:
        if hasattr(child, "init_callback"):
            yield from family(child)


class ChangedAttributes:
    """A callback's state is the attributes that training has changed. The others stay as they were given this time."""

    def __init__(self, callback: Any, saved_elsewhere: Iterable[Any]) -> None:
        """Make it once the callback has started. It may refer to parts of the agent, which are `saved_elsewhere`."""
        self._elsewhere = {id(each) for each in saved_elsewhere}
        self.callback, self._restored = callback, set[str]()
        self._at_start = {name: _fingerprint(value) for name, value in self._attributes().items()}

    def _attributes(self) -> dict[str, Any]:
        own = vars(self.callback) if hasattr(self.callback, "init_callback") else {}  # a function has none
        names = own.keys() - _OF_THE_LOOP - _PLACES
        return {name: own[name] for name in sorted(names) if id(own[name]) not in self._elsewhere}

    def state_dict(self) -> dict[str, Any]:
        has_own = hasattr(self.callback, "state_dict") and hasattr(self.callback, "load_state_dict")
        saved, lost = {}, []
        for name, value in self._attributes().items():
            if name in _OF_SB3 or (not has_own and self._has_changed(name, value)):
                if snapshot := _snapshot(value):
                    saved[name] = snapshot
                else:
                    lost.append(name)
        return {"attributes": saved, "lost": lost} | ({"own": self.callback.state_dict()} if has_own else {})

    def _has_changed(self, name: str, value: Any) -> bool:
        return name in self._restored or _fingerprint(value) != self._at_start.get(name)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        own, lost = vars(self.callback), list(state["lost"])
        for name, snapshot in state["attributes"].items():
            if not (snapshots.is_value(snapshot) or isinstance(own.get(name), _FILLED_IN_PLACE)):
                lost.append(name)
            elif name not in _OF_THE_LOOP | _PLACES and not callable(getattr(type(self.callback), name, None)):
                own[name] = snapshots.restore(own.get(name), snapshot)
                self._restored.add(name)
        if "own" in state:
            self.callback.load_state_dict(state["own"])
        if lost:
            warnings.warn(
                f"A file can't hold {type(self.callback).__name__}'s {', '.join(lost)}, so that starts anew. "
                "To keep it, give the callback state_dict and load_state_dict.",
                stacklevel=1,
            )


def _snapshot(value: Any) -> snapshots.Snapshot | None:
    """Of a plain value, or of one of the few kinds of object that can be given their state back."""
    is_fillable = isinstance(value, _FILLED_IN_PLACE)
    snapshot = snapshots.Taker().take(value, "", is_remade=is_fillable)
    kinds = ("value", "entries", "state") if is_fillable else ("value",)
    return snapshot if snapshot and snapshot["kind"] in kinds else None


def _fingerprint(value: Any) -> Any:
    """Of what can't be saved, only enough to notice that it was replaced or has grown."""
    if _snapshot(value):
        return snapshots.fingerprint(value)
    return id(value), len(value) if isinstance(value, Collection) and not hasattr(value, "shape") else None
