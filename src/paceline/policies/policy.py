"""What every policy is: an observation and a carry in, an action and a carry out."""

import contextlib
import copy
import functools
import os
import warnings
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Dict
from torch import Tensor, nn

from paceline import archive, engine, extensions
from paceline.engine.captured import open_tape
from paceline.envs.game import MASK, OBSERVATION, STATE, without_mask
from paceline.envs.masks import MaskLayout
from paceline.errors import FileError, SettingError, SpaceError, suggest
from paceline.experience.situation import Situation
from paceline.experience.store import Extras
from paceline.policies import recipes
from paceline.policies.alterations import changed_values, note_structure, replaced_parts, restore_parts, restore_values
from paceline.policies.shortcuts import Shortcut, Shortcuts, is_plain
from paceline.policies.states import carry_of, state_of
from paceline.spaces import Layout, Tree, map_tree, turned

_Seed = int | np.random.SeedSequence | engine.Generator | None
Carry = dict[str, Tensor]
"""What a policy remembers from one step to the next, with a row for each env. Zeros start an episode."""


class Decision(NamedTuple):
    """What `Policy.act` gives, for a batch of observations."""

    action: Tree
    """A batch of members of the action space."""
    carry: Carry = {}  # noqa: RUF012
    extras: dict[str, Tensor] = {}  # noqa: RUF012
    """What learning needs to know of how the action came about."""


class Policy(nn.Module, recipes.Recipe):
    """Subclasses write `act` in ordinary PyTorch. A policy rests in eval mode, and needs no agent or env."""

    takes_masks: ClassVar[bool] = False
    """Whether `act` can be given a `Situation` with action masks in place of the observations."""
    values_need_masks: ClassVar[bool] = False
    """Whether a state's value depends on which actions are legal in it."""
    use_masking = False
    was_normalized: bool | None = False
    """Whether it expects observations that a `VecNormalize` has normalised, since it was trained under one."""
    critic_only_keys: tuple[str, ...] = ()
    _here: Tensor
    _mask_layout: MaskLayout | None = None

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space
        self._observations = Layout(observation_space, "observation")
        self._actions = Layout(action_space, "action")
        self.register_buffer("_here", torch.empty(0), persistent=False)
        self._seed_predict(seed=None)

    def _finish(self) -> None:
        self._here = self._here.to(next(self.parameters(), self._here).device)  # it may wrap a policy on a GPU
        self.eval()
        note_structure(self)

    @property
    def device(self) -> torch.device:
        return self._here.device

    def act(self, observation: Tree, carry: Carry, deterministic: bool) -> Decision:
        """Decides for a batch of observations, given as tensors just as the env gave them."""
        raise NotImplementedError

    def carry_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each float32 part of one env's carry."""
        return {}

    def _learning_carry_shapes(self) -> dict[str, tuple[int, ...]]:
        """Further parts, such as a critic's memory, that a sampler carries and `predict` doesn't."""
        return {}

    def extras(self) -> Extras:
        """The shape and dtype of each extra of one decision."""
        return {}

    def variants(self) -> dict[str, "Policy"]:
        """Other ways in which this policy can act, for `paceline evaluate --variant NAME`."""
        return {}

    def variant(self, name: str) -> "Policy":
        """One of `variants()`. A policy may know more names than it lists."""
        if name not in (known := self.variants()):
            hint = suggest(name, ["default", "stochastic", *known])
            raise SettingError(f"This policy has no variant {name!r}. {hint}")
        return known[name]

    def fitted_to(self, observation_space: Space, action_space: Space) -> "Policy":
        """This policy for an env of other spaces, if its weights allow that. Otherwise itself."""
        return self

    def _seed_predict(self, seed: _Seed, eager: bool = False) -> None:
        """Seeds `predict`, whose random numbers are apart from those of training."""
        self._generator = seed if isinstance(seed, engine.Generator) else engine.Generator(seed)
        self._decide_captured = engine.capture(self._decide, generator=self._generator, eager=eager)
        self._shortcuts = Shortcuts()

    def predict(
        self,
        observation: Tree,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """The action for one observation or the actions for a batch, and the state to pass in next time.

        The state is None for a policy that carries nothing. `episode_start` marks the envs whose state to forget.
        """
        if type(observation) is dict and MASK in observation:
            observation, action_masks = self._from_pettingzoo(observation, action_masks)
        key = bool(deterministic), action_masks is None
        shortcut = None if key[1] and self.use_masking else self._shortcuts.get(key)
        if shortcut and (action := shortcut(observation, action_masks)) is not None:
            return action, None
        batch, was_batch = self._as_batch(observation)
        parts = self._observations.flatten(batch)
        for name, part in zip(self._observations.leaves, parts, strict=True):
            if part.dtype.kind == "f" and not np.isfinite(part).all():
                raise SpaceError(f"{name} holds NaN or infinity.")
        count, shapes = len(parts[0]), self.carry_shapes()
        carry = carry_of(state, shapes, count, episode_start) if shapes else {}
        masks = None if action_masks is None else self._checked_masks(action_masks, count)
        if masks is None and self.use_masking:
            warnings.warn(
                "This policy learned under masks, so pass action_masks= or expect illegal actions.", stacklevel=3
            )
        with in_mode(self, training=False) if self.training else contextlib.nullcontext():
            decide = self._decide_captured if self._here.is_cpu else self._decide_on_device
            action, after = decide(batch, carry, key[0], masks)
        if (
            not shapes
            and self._shortcuts.is_due(key)
            and (tape := open_tape(self._decide_captured, batch, carry, key[0], masks))
        ):
            layout = None if masks is None else self._mask_layout
            if is_plain(tape, parts if masks is None else [*parts, masks]):
                self._shortcuts[key] = Shortcut(tape, self._observations, self._actions, was_batch, layout)
        pairs = zip(self._actions.flatten(action), self._actions.leaves.values(), strict=True)
        arrays = (part.numpy().astype(leaf.dtype, copy=False) for part, leaf in pairs)
        action = self._actions.nest(arrays if was_batch else (array.squeeze(0) for array in arrays))
        return action, state_of({name: after[name].numpy() for name in shapes})

    def _from_pettingzoo(self, parts: dict[str, Any], action_masks: Any) -> tuple[Tree, Any]:
        """Its observations hold the mask, which is no part of the policy's space."""
        keys = getattr(self.observation_space, "spaces", ())
        if action_masks is None and self.use_masking and MASK not in keys:
            action_masks = parts[MASK]
        return parts if MASK in keys or OBSERVATION in keys else without_mask(parts), action_masks

    def _decide(self, observation: Tree, carry: Carry, deterministic: bool, masks: Tensor | None) -> tuple[Tree, Carry]:
        with torch.no_grad():
            situation = observation if masks is None else Situation(observation, masks)
            return self._act_for_predict(situation, carry, deterministic)[:2]

    def _act_for_predict(self, observation: Tree, carry: Carry, deterministic: bool) -> Decision:
        return self.act(observation, carry, deterministic)

    def _decide_on_device(self, observation: Tree, carry: Any, deterministic: bool, masks: Any) -> tuple[Tree, Carry]:
        send = functools.partial(torch.tensor, device=self.device)
        observation, carry = map_tree(send, (observation, carry))
        with self._generator.active():
            decision = self._decide(observation, carry, deterministic, None if masks is None else send(masks))
        return map_tree(Tensor.cpu, tuple(decision))

    def _as_batch(self, observation: Tree) -> tuple[Tree, bool]:
        """As `Layout.as_batch`. Images may be in the other layout, and the critic's keys may be missing."""
        layout, space = self._observations, self.observation_space
        if self.critic_only_keys == (STATE,) and not isinstance(observation, dict):
            observation = {OBSERVATION: observation}
        if self.critic_only_keys and isinstance(observation, dict) and set(self.critic_only_keys) - observation.keys():
            seen = Dict([(key, part) for key, part in space.items() if key not in self.critic_only_keys])  # type: ignore[attr-defined]
            batch, was_batch = _fitted(Layout(seen, "observation"), observation)
            count = len(Layout(seen, "observation").flatten(batch)[0])
            return layout.lowest(count) | batch, was_batch
        return _fitted(layout, observation)

    def _checked_masks(self, action_masks: Any, count: int) -> np.ndarray:
        if not self.takes_masks:
            raise SettingError(f"A {type(self).__name__} can't apply action masks.")
        given = action_masks.numpy(force=True) if isinstance(action_masks, Tensor) else action_masks
        layout = self._mask_layout = self._mask_layout or MaskLayout(self.action_space)
        masks = layout.flatten(given, count)
        if (stuck := layout.is_stuck(masks)).any():
            raise SpaceError(f"action_masks allows no action in row {stuck.argmax()}: {masks[stuck.argmax()]}.")
        return masks

    def save(self, path: archive.File) -> None:
        recipes.warn_of_unsaved(recipes.unsaved_in(self, "policy"), "load will ask for that argument again.")
        archive.write(path, "policy", {"policy": describe_policy(self)})

    def export(self, path: str | os.PathLike[str], deterministic: bool = True, stats: Any = None) -> dict[str, Any]:
        """Writes a .onnx, .c or .py file, checked to act as `predict` does. Describes its inputs and outputs.

        After training under a `VecNormalize`, `stats` is that wrapper or its file, or False to leave it out.
        """
        return extensions.export_policy(
            self if self._here.is_cpu else copy.deepcopy(self).cpu(), path, deterministic, stats
        )

    @classmethod
    def load(cls, path: archive.File, device: torch.device | str = "cpu", **overrides: Any) -> Self:
        """The policy in a policy file or a model file. `overrides` replace saved constructor arguments."""
        with archive.reading(path, "policy", "model", "checkpoint") as content:
            recipe = content["policy"]["recipe"]
            kept = {name: value for name, value in recipe["kwargs"].items() if name not in overrides}
            found = recipes.find_class(recipe["name"], Policy)
            if not issubclass(found, cls):
                raise FileError(f"{path} holds a {found.__name__}, not a {cls.__name__}.")
            # Its own generator, so that the initial weights leave the global one alone.
            with engine.Generator(0).lent_to_torch(), recipes.no_larger_than(content["policy"]["weights"]):
                policy = found(*recipes.decode(recipe["args"]), **recipes.decode(kept), **overrides)
            load_weights(policy, content["policy"])
            policy.was_normalized = tells_of_vec_normalize(content)
        return policy.to("cpu" if device == "auto" else device)


@contextlib.contextmanager
def in_mode(policy: nn.Module, training: bool) -> Iterator[None]:
    """Train or eval mode for the block, after which every part is as it was."""
    before = [(module, module.training) for module in policy.modules()]
    (getattr(policy, "set_training_mode", policy.train) if isinstance(policy, Policy) else policy.train)(training)
    try:
        yield
    finally:
        for module, mode in before:
            module.training = mode


# What agents and samplers need of a policy, and users don't.


def sampling_carry_shapes(policy: Policy) -> dict[str, tuple[int, ...]]:
    return policy.carry_shapes() | policy._learning_carry_shapes()  # noqa: SLF001


def decide(policy: Policy, observation: Tree, carry: Carry, deterministic: bool, masks: Any) -> tuple[Tree, Carry]:
    """What `predict` does, on tensors."""
    return policy._decide(observation, carry, deterministic, masks)  # noqa: SLF001


def seed_predict(policy: Policy, seed: _Seed, eager: bool = False) -> None:
    policy._seed_predict(seed, eager)  # noqa: SLF001


def predict_generator(policy: Policy) -> engine.Generator:
    return policy._generator  # noqa: SLF001


def describe_policy(policy: Policy) -> dict[str, Any]:
    """As a file holds it."""
    cure = "Loading would build the original part. Make yours in a subclass of the policy."
    replaced = replaced_parts(policy)
    lost = [f"{f'policy.{path}'.rstrip('.')}, which has been changed" for path in replaced if not replaced[path]]
    recipes.warn_of_unsaved(lost, cure)
    return {
        "recipe": recipes.encode(policy),
        "weights": dict(policy.state_dict()),
        "replaced": {path: data for path, data in replaced.items() if data},
        "changed": changed_values(policy),
        "was_normalized": policy.was_normalized,
    }


def load_weights(policy: Policy, saved: dict[str, Any]) -> None:
    """From what `describe_policy` gave."""
    restore_parts(policy, saved.get("replaced", {}))
    try:
        policy.load_state_dict({name: torch.from_numpy(array.copy()) for name, array in saved["weights"].items()})
    except RuntimeError as error:
        raise SettingError(f"The saved weights don't fit this policy. {error}") from None
    restore_values(policy, saved.get("changed", {}))


def tells_of_vec_normalize(content: dict[str, Any]) -> bool | None:
    """Whether a file's policy expects normalised observations. None if it comes from an old file that can't tell."""
    statistics, own = content.get("wrapper_statistics") or {}, content["policy"].get("was_normalized", False)
    if own or content.get("was_normalized") or statistics.get("norm_obs"):
        return True
    return None if own is None or ("origin" in content and content.get("was_normalized") is None) else False


def _fitted(layout: Layout, observation: Tree) -> tuple[Tree, bool]:
    try:
        return layout.as_batch(observation)
    except SpaceError:
        parts = zip(layout.flatten(observation), layout.leaves.values(), strict=True)
    return layout.as_batch(layout.nest(turned(np.asarray(part), leaf) for part, leaf in parts))
