"""How a policy differs from what its constructor made, which is all that loading would give."""

from collections import Counter
from typing import Any, NamedTuple

from torch import nn

from paceline.policies import recipes

_NOTES = "_as_built"
_KEPT_OTHERWISE = ("training", "was_normalized")


class _Note(NamedTuple):
    form: Any
    """A module's class, and the shapes of its own parameters. None for one that takes its form on first use."""
    values: dict[str, Any]


def _note(module: nn.Module) -> _Note:
    own = dict(module.named_parameters(recurse=False))
    is_lazy = any(map(nn.parameter.is_lazy, own.values()))
    form = None if is_lazy else (type(module).__qualname__, {name: tuple(x.shape) for name, x in own.items()})
    plain = {name: x for name, x in vars(module).items() if type(x) in (bool, int, float, str)}
    return _Note(form, {name: x for name, x in plain.items() if name[0] != "_" and name not in _KEPT_OTHERWISE})


def note_structure(policy: nn.Module) -> None:
    """Takes the form that `policy` has now for the one that loading will build."""
    old, new = getattr(policy, _NOTES, {}), {path: _note(module) for path, module in policy.named_modules()}
    setattr(
        policy, _NOTES, {path: old[path] if path in old and old[path].form == x.form else x for path, x in new.items()}
    )


def replaced_parts(policy: nn.Module) -> dict[str, Any]:
    """The outermost modules that have been added, removed, or replaced by one of another form.

    Each comes as `recipes.encode` gives it, or as None if a file can't hold it.
    """
    built, modules = {path: note.form for path, note in getattr(policy, _NOTES).items()}, dict(policy.named_modules())
    now = {path: _note(module).form for path, module in modules.items()}
    paths = [path for path in built | now if built.get(path, ()) not in (None, now.get(path))]
    uses = Counter(id(module) for _, module in policy.named_modules(remove_duplicate=False))
    parts = {}
    for path in (path for path in paths if not any(path.startswith(f"{other}.") for other in paths)):
        is_apart = path and path in modules and all(uses[id(each)] == 1 for each in modules[path].modules())
        data = recipes.encode(modules[path]) if is_apart else None
        parts[path] = data if data and data["@"] == "module" else None
    return parts


def restore_parts(policy: nn.Module, replaced: dict[str, Any]) -> None:
    device = next(policy.buffers()).device
    for path, data in replaced.items():
        parent, _, name = path.rpartition(".")
        vars(policy.get_submodule(parent)).pop(name, None)  # where there was no module, there may be a None
        policy.get_submodule(parent).add_module(name, recipes.decode(data).to(device))


def changed_values(policy: nn.Module) -> dict[str, dict[str, Any]]:
    """The numbers and text that have been assigned to its modules since, such as an annealed temperature."""
    built, changed = getattr(policy, _NOTES), {}
    for path, module in policy.named_modules():
        note = _note(module)
        if path in built and built[path].form == note.form:
            changed[path] = {name: x for name, x in note.values.items() if built[path].values.get(name) != x}
    return {path: values for path, values in changed.items() if values}


def restore_values(policy: nn.Module, changed: dict[str, dict[str, Any]]) -> None:
    for path, module in policy.named_modules():
        values = changed.get(path, {}).items()
        vars(module).update({name: x for name, x in values if name[0] != "_" and recipes.can_assign(module, name)})
