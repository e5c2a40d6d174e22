"""The attributes that a subclass or a user has put on an agent, which are saved with it."""

import contextlib
import inspect
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from paceline.policies import recipes, snapshots


class Attributes:
    """Loading runs `setup`, so what that made exists again and only needs its state. The rest must be plain values."""

    def __init__(self, owner: object) -> None:
        self._owner = owner
        self._after_setup: dict[str, Any] | None = None
        """What `setup` assigned. Only modules, numbers and text are remembered, and the rest by name."""
        self._left_out: Collection[str] = ()

    @property
    def is_set_up(self) -> bool:
        return self._after_setup is not None

    def items(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self._owner).items() if not self._is_pacelines(name)}

    def _is_pacelines(self, name: str) -> bool:
        """Whether one of Paceline's classes declares it, or it is a setting."""
        classes = [cls for cls in type(self._owner).__mro__ if cls.__module__.startswith("paceline.")]
        is_declared = any(name in vars(cls) or name in inspect.get_annotations(cls) for cls in classes)
        return is_declared or name in type(self._owner).Settings.kinds()  # type: ignore[attr-defined]

    @contextlib.contextmanager
    def leaving_out(self, names: Collection[str]) -> Iterator[None]:
        before, self._left_out = self._left_out, {*self._left_out, *names}
        try:
            yield
        finally:
            self._left_out = before

    def finish_setup(self, device: torch.device) -> None:
        self._after_setup = {
            name: x if isinstance(x, nn.Module | int | float | str) else None for name, x in self.items().items()
        }
        for value in self.items().values():
            if isinstance(value, nn.Module):
                value.to(device)

    def follow(self, old: nn.Module, new: nn.Module) -> None:
        """An attribute that is a part of the policy `old` becomes that part of `new`."""
        successors = dict(new.named_modules(remove_duplicate=False))
        by_id = {id(module): successors[path] for path, module in old.named_modules() if path in successors}
        vars(self._owner).update({name: by_id[id(x)] for name, x in self.items().items() if id(x) in by_id})

    def state_dict(self, saved_elsewhere: Iterable[Any]) -> dict[str, Any]:
        remade, taker = self._after_setup or {}, snapshots.Taker([self._owner, *saved_elsewhere])
        now = {name: value for name, value in self.items().items() if name not in self._left_out}
        saved = {name: taker.take(value, name, self._is_remade(name, value)) for name, value in now.items()}
        cure = "Plain values are saved, and the state of what setup makes. To hide this, pass exclude= to save."
        recipes.warn_of_unsaved(taker.unsaved, cure)
        unchanged = [name for name, x in remade.items() if isinstance(x, int | float | str) and now.get(name) is x]
        return {"attributes": {name: each for name, each in saved.items() if each}, "as_set_up": unchanged}

    def _is_remade(self, name: str, value: Any) -> bool:
        """A module in place of the one from `setup` may have another form, so it is saved whole if it can be."""
        made = self._after_setup or {}
        is_other = isinstance(value, nn.Module) and value is not made.get(name)
        return name in made and not (is_other and not recipes.unsaved_in(value, name))

    def load_state_dict(self, state: dict[str, Any], device: torch.device) -> None:
        own, lost = vars(self._owner), []
        for name, saved in state.get("attributes", {}).items():
            if self._is_pacelines(name) or not recipes.can_assign(self._owner, name):
                continue
            if name in own or snapshots.is_value(saved):
                own[name] = snapshots.restore(own.get(name), saved, device)
            else:
                lost.append(name)
        if lost:
            recipes.warn(f"The saved agent had {', '.join(lost)}, which this one lacks. To load it, make it in setup.")
