"""An agent's optimisers: where each lives, what it trains, and its learning rate."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.engine.driver.stages import Read, attributes
from paceline.engine.optim import parameters_of
from paceline.errors import SettingError
from paceline.policies import recipes

Selector = Callable[[], Iterable[nn.Parameter]]
"""Gives the policy's parameters that an optimiser is to train."""

_edits = 0
"""How often any module has been given a parameter or a child. While it stands still, no policy needs a search."""


def _count_edit(*_: Any) -> None:
    global _edits
    _edits += 1


nn.modules.module.register_module_parameter_registration_hook(_count_edit)
nn.modules.module.register_module_module_registration_hook(_count_edit)


@dataclass
class _Slot:
    known: Optimizer
    """The optimiser when it was last looked at, which is how a replacement is noticed."""
    selector: Selector | None = None
    setting: str = "learning_rate"
    """What its groups follow, unless one names a setting of its own."""
    holder: Any = None
    attribute: str = ""
    """Its home is this attribute of `holder`. Without a holder, the slot is its home."""
    is_assigned: bool = False
    rates: dict[int, float] = field(default_factory=dict)
    """The rate that each group was last given."""

    @property
    def optimizer(self) -> Optimizer:
        return getattr(self.holder, self.attribute, self.known)

    def put(self, optimizer: Optimizer) -> None:
        if self.holder is None:
            self.known, self.rates = optimizer, {}
        else:
            setattr(self.holder, self.attribute, optimizer)


class Optimizers(MutableMapping[str, Optimizer]):
    """By name. One that is kept in an attribute, such as `policy.optimizer`, lives there, and this only looks it up."""

    def __init__(self, owner: object, policy: nn.Module) -> None:
        self._owner, self._policy = owner, policy
        self._slots: dict[str, _Slot] = {}
        self._is_placed = True
        self.follows_settings = True
        """False leaves the rates to whoever turned it off."""
        self._survey()

    def __getitem__(self, name: str) -> Optimizer:
        return self._slots[name].optimizer

    def __setitem__(self, name: str, optimizer: Optimizer) -> None:
        if name not in self._slots:
            self.add(name, optimizer)
        self._find_homes()
        self._slots[name].put(optimizer)
        self._slots[name].is_assigned, self._is_placed = True, False

    def __delitem__(self, name: str) -> None:
        del self._slots[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._slots)

    def __len__(self) -> int:
        return len(self._slots)

    def __repr__(self) -> str:
        return repr(dict(self))

    def add(self, name: str, optimizer: Optimizer, selector: Selector | None = None) -> Optimizer:
        self._slots[name], self._is_placed = _Slot(optimizer, selector), False
        return optimizer

    def finish_setup(self) -> None:
        """Loading runs `setup` too, so what that has assigned needn't be made again from a file."""
        for slot in self._slots.values():
            slot.is_assigned = False

    def use_rate(self, name: str, setting: str) -> None:
        """Has the optimiser `name`, and any that takes its place, follow `setting` whenever that isn't None."""
        self._slots[name].setting = setting

    def outside(self, policy: nn.Module) -> list[Tensor]:
        """The trained tensors that aren't the policy's."""
        own = set(policy.parameters())
        return [*dict.fromkeys(x for each in self.values() for x in parameters_of(each) if x not in own)]

    def set_rates(self, numbers: dict[str, float], force: bool = False) -> None:
        """A rate that was set by hand stays until the setting has another value."""
        for slot in self._slots.values() if self.follows_settings or force else ():
            for i, group in enumerate(slot.optimizer.param_groups):
                rate = numbers.get(group.get("setting", slot.setting), numbers["learning_rate"])
                if slot.rates.get(i) != rate:
                    group["lr"] = slot.rates[i] = rate

    # Following what a user replaces

    def _survey(self) -> None:
        self._edits = _edits
        self._names: dict[Any, str] = {}
        for name, value in vars(self._owner).items():
            if isinstance(value, nn.Module):
                self._names |= {weights: path for path, weights in value.named_parameters(f"agent.{name}")}
            elif isinstance(value, nn.Parameter):
                self._names[value] = f"agent.{name}"
        self._names |= {weights: name for name, weights in self._policy.named_parameters()}
        self._paths = {id(module): path for path, module in self._policy.named_modules()}

    def _find_homes(self) -> None:
        for slot in (slot for slot in self._slots.values() if slot.holder is None):
            holders = *self._policy.modules(), self._owner
            homes = ((each, name) for each in holders for name, x in vars(each).items() if x is slot.known)
            slot.holder, slot.attribute = next(homes, (None, ""))

    def notice_changes(self, rate: float, settings: Any, is_thorough: bool) -> bool:
        """Gives whether an optimiser, or a module that one trains, has been added or replaced."""
        if changed := not self._is_placed:
            self._find_homes()
            self._is_placed = True
        if is_thorough or self._edits != _edits:
            changed |= self.follow(self._policy)
        for name, slot in self._slots.items():
            if (optimizer := getattr(slot.holder, slot.attribute, slot.known)) is not slot.known:
                is_constant = self.follows_settings and not callable(settings.learning_rate)
                _check_assigned(name, optimizer, rate if is_constant else None)
                slot.known, slot.rates, slot.is_assigned, changed = optimizer, {}, True, True
        return changed

    def sources(self) -> list[Read]:
        """While these give the same objects, `notice_changes` has nothing to do."""
        homes = [functools.partial(getattr, x.holder, x.attribute, x.known) for x in self._slots.values()]
        return [*homes, *attributes(self, "_is_placed"), functools.partial(globals().get, "_edits")]

    def follow(self, policy: nn.Module) -> bool:
        """Moves the optimisers to the parameters and modules that `policy` has now. Gives whether those are new."""
        self._find_homes()
        names, paths, is_other = self._names, self._paths, policy is not self._policy
        self._policy = policy
        self._survey()
        if names.keys() == self._names.keys() and paths == self._paths:
            return False
        modules = dict(policy.named_modules())
        for name, slot in self._slots.items():
            optimizer = slot.optimizer
            if optimizer is not slot.known and self._names.keys() & {*parameters_of(optimizer)} - names.keys():
                continue  # the user has made it for the new parameters
            groups = self._regrouped(name, optimizer, names, None if is_other else {*paths.values()} - {""})
            if (
                moves := id(slot.holder) in paths
                and modules.get(paths[id(slot.holder)], slot.holder) is not slot.holder
            ):
                slot.holder = modules[paths[id(slot.holder)]]
            own = getattr(slot.holder, slot.attribute, None) if moves else None
            if own is not None and {*parameters_of(own)} == {x for group in groups for x in group["params"]}:
                slot.known, slot.rates, slot.is_assigned = own, {}, True  # it came with the module
                continue
            if moves and is_other:  # the old policy keeps its optimiser
                optimizer = _rebuilt(type(optimizer), optimizer.defaults, groups, optimizer.state)
            else:
                _regroup(optimizer, groups)
            slot.known = optimizer if moves else slot.known
            slot.put(optimizer)
        return True

    def _regrouped(
        self, name: str, optimizer: Optimizer, old_names: dict[Any, str], old_paths: set[str] | None
    ) -> list[dict[str, Any]]:
        """A parameter that is gone makes way for the one of its name. Other new ones join the first group.

        With `old_paths`, that is only those within one of these modules: a module that is added isn't a replacement.
        """
        selector, by_name = self._slots[name].selector, {path: x for x, path in self._names.items()}
        gone = old_names.keys() - self._names.keys()
        groups = []
        for group in optimizer.param_groups:
            successors = (by_name.get(old_names[x]) if x in gone else x for x in group["params"])
            groups.append(group | {"params": [*dict.fromkeys(x for x in successors if x is not None)]})
            groups[-1].pop("param_names", None)
        kept = {x for group in groups for x in group["params"]}
        if selector is not None:
            order = {x: i for i, x in enumerate(selector())}
            taken = kept | old_names.keys() | {x for each in self.values() for x in parameters_of(each)}
            new = (x for x in order if x not in taken and x in self._names)
            groups[0]["params"] += [x for x in new if old_paths is None or self._names[x].split(".")[0] in old_paths]
            for group in groups:  # as a loaded agent would have them, so that a resumed run stays exact
                group["params"].sort(key=lambda x: order.get(x, len(order)))
        elif len(kept) < len(parameters_of(optimizer)):
            warnings.warn(
                f"The optimiser {name!r} trained parameters that the agent no longer has, and doesn't train those "
                "that took their place. Call add_optimizer again.",
                stacklevel=1,
            )
        return groups

    # Saving

    def _known_labels(self, variables: Mapping[str, Tensor]) -> dict[Any, str]:
        return self._names | {weights: label for label, weights in variables.items()}

    def _labels(self, name: str, optimizer: Optimizer, variables: Mapping[str, Tensor]) -> dict[Tensor, str]:
        """The name of each parameter in a file. One that has no name of its own goes by its position."""
        known = self._known_labels(variables)
        others = [x for x in parameters_of(optimizer) if x not in known]
        return known | {weights: f"{name}#{i}" for i, weights in enumerate(others)}

    def state_dict(self, variables: Mapping[str, Tensor]) -> dict[str, Any]:
        states, layouts = {}, {}
        others: dict[str, Tensor] = {}
        for name, optimizer in self.items():
            labels = self._labels(name, optimizer, variables)
            states[name] = {labels[x]: recipes.encode(state) for x, state in optimizer.state.items() if x in labels}
            others |= {label: weights for weights, label in labels.items() if "#" in label}
            groups = [group | {"params": [labels[x] for x in group["params"]]} for group in optimizer.param_groups]
            layouts[name] = {"class": recipes.class_name(type(optimizer)), "is_assigned": self._slots[name].is_assigned}
            if self._slots[name].is_assigned:
                recipes.warn_of_unsaved(recipes.unsaved_in(optimizer.defaults, name), "Make that optimiser in setup.")
            layouts[name] |= recipes.encode({"defaults": optimizer.defaults, "groups": groups})
        rates = {name: [float(group["lr"]) for group in each.param_groups] for name, each in self.items()}
        return {"optimizers": states, "optimizer_layouts": layouts, "other_weights": others, "learning_rates": rates}

    def load_state_dict(self, state: dict[str, Any], variables: Mapping[str, Tensor]) -> None:
        self._find_homes()
        self._survey()
        for name, layout in state.get("optimizer_layouts", {}).items():
            self._load_layout(name, layout, variables)
        for name, optimizer in self.items():
            labels, saved = self._labels(name, optimizer, variables), state["optimizers"].get(name, {})
            whole = optimizer.state_dict()
            for i, weights in enumerate(parameters_of(optimizer)):
                if (values := state.get("other_weights", {}).get(labels[weights])) is not None:
                    weights.detach().copy_(torch.from_numpy(values.copy()))
                if labels[weights] in saved:
                    whole["state"][i] = recipes.decode(saved[labels[weights]])
            optimizer.load_state_dict(whole)

    def _load_layout(self, name: str, layout: dict[str, Any], variables: Mapping[str, Tensor]) -> None:
        """Makes again an optimiser that was assigned or added, and gives any other the options that it had."""
        groups, slot = recipes.decode(layout["groups"]), self._slots.get(name)
        labels = self._labels(name, slot.optimizer, variables) if slot else self._known_labels(variables)
        by_label = {label: weights for weights, label in labels.items()} | dict(variables)
        if any(label not in by_label for group in groups for label in group["params"]):
            warnings.warn(
                f"The saved optimiser {name!r} trained something that this agent lacks, so it isn't restored whole. "
                "Make both in setup.",
                stacklevel=1,
            )
            return
        groups = [group | {"params": [by_label[label] for label in group["params"]]} for group in groups]
        if slot is None or layout["is_assigned"]:
            cls = recipes.find_class(layout["class"], Optimizer)
            self[name] = self._slots[name].known = _rebuilt(cls, recipes.decode(layout["defaults"]), groups, {})
        elif recipes.class_name(type(slot.optimizer)) == layout["class"]:
            _regroup(slot.optimizer, groups)
        self._slots[name].rates = {}

    def load_rates(self, rates: dict[str, list[float]]) -> None:
        """After `set_rates`, since one may have been set by hand."""
        for name, optimizer in self.items():
            for group, rate in zip(optimizer.param_groups, rates.get(name, []), strict=False):
                group["lr"] = float(rate)


def split_off(optimizer: Optimizer, parameters: list[nn.Parameter], setting: str) -> None:
    """Moves those of `parameters` that `optimizer` trains to a group of their own, whose rate follows `setting`."""
    trained, groups = {*parameters_of(optimizer)}, optimizer.param_groups
    chosen = dict.fromkeys(x for x in parameters if x in trained)
    own = next((group for group in groups if group.get("setting") == setting), None)
    if own is None or {*own["params"]} != chosen.keys():
        own = own or {name: x for name, x in groups[0].items() if name != "param_names"} | {"setting": setting}
        others = [x | {"params": [y for y in x["params"] if y not in chosen]} for x in groups if x is not own]
        _regroup(optimizer, [*others, own | {"params": [*chosen]}])


def _check_assigned(name: str, optimizer: Any, constant_rate: float | None) -> None:
    if not isinstance(optimizer, Optimizer):
        raise SettingError(f"The optimiser {name!r} must be a torch.optim.Optimizer, not {optimizer!r:.100}.")
    own = {float(group["lr"]) for group in optimizer.param_groups}
    if constant_rate is not None and own != {constant_rate}:
        warnings.warn(
            f"The optimiser {name!r} follows the agent's learning rate, not its own {max(own):g}. "
            f"For that rate, also assign model.learning_rate = {max(own):g}.",
            stacklevel=1,
        )


def _rebuilt(cls: Any, defaults: dict[str, Any], groups: list[dict[str, Any]], states: Mapping[Any, Any]) -> Optimizer:
    """An optimiser of `cls` for `groups`. Those of their parameters that have a state in `states` keep it."""
    accepted = inspect.signature(cls).parameters
    optimizer = cls(groups, **{name: value for name, value in defaults.items() if name in accepted})
    optimizer.state.update({x: states[x] for x in parameters_of(optimizer) if x in states})
    return optimizer


def _regroup(optimizer: Optimizer, groups: list[dict[str, Any]]) -> None:
    """Gives `optimizer` other groups in place, and the new parameters the state that it starts one with."""
    if {x for group in groups for x in group["params"]} == {*parameters_of(optimizer)}:
        optimizer.__setstate__({"param_groups": groups})
    else:
        fresh = _rebuilt(type(optimizer), optimizer.defaults, groups, optimizer.state)
        optimizer.__setstate__({"state": fresh.state, "param_groups": fresh.param_groups})
