"""A policy's deterministic action as a function between flat arrays."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from paceline.engine.program import Unsupported
from paceline.engine.standalone.listing import Listing
from paceline.engine.standalone.recorded import Place, Recorded
from paceline.envs.masks import MaskLayout
from paceline.errors import SettingError
from paceline.policies.policy import Policy, decide, in_mode
from paceline.spaces import Layout

_LARGEST_EXACT = 2**24


class Part(NamedTuple):
    """A leaf of a space, within a flat array."""

    name: str
    path: tuple[Any, ...]
    space: Any
    offset: int
    is_used: bool = True

    @property
    def size(self) -> int:
        return math.prod(self.space.shape)


@dataclass(frozen=True)
class FlatFunction:
    listing: Listing
    observation: list[Part]
    action: list[Part]
    sizes: dict[str, int]
    """Of the four arguments, in their order."""

    @classmethod
    def of(cls, policy: Policy) -> Self:
        try:
            with in_mode(policy, training=False):
                return cls._record(policy)
        except Unsupported as reason:
            raise SettingError(
                f"This {type(policy).__name__} can't be written as source code: {reason}. Use other operations there, "
                "or export to .onnx."
            ) from None

    @classmethod
    def _record(cls, policy: Policy) -> Self:
        observations, actions = Layout(policy.observation_space, "observation"), Layout(policy.action_space, "action")
        seen, done, shapes = _parts(observations), _parts(actions), policy.carry_shapes()
        mask = np.ones((1, MaskLayout(policy.action_space).size if policy.use_masking else 0), bool)
        first_carry = len(seen) + policy.use_masking

        def act(*inputs: Tensor) -> tuple[Tensor, ...]:
            carry = dict(zip(shapes, inputs[first_carry:], strict=True))
            masks = inputs[len(seen)] if policy.use_masking else None
            action, after = decide(policy, observations.nest(inputs[: len(seen)]), carry, True, masks)
            return *actions.flatten(action), *(after[name] for name in shapes)

        carry = [np.zeros((1, *shape), np.float32) for shape in shapes.values()]
        recorded = Recorded(act, [*observations.flatten(observations.lowest(1)), *[mask] * policy.use_masking, *carry])
        inputs = {i: Place("observation", part.offset) for i, part in enumerate(seen)}
        inputs |= {len(seen): Place("mask", 0, torch.uint8)} if policy.use_masking else {}
        outputs, memory = {i: Place("action", part.offset) for i, part in enumerate(done)}, 0
        # Only the memory that actions depend on is kept, which leaves out the noise of exploration.
        while missing := sorted((needed := recorded.inputs_behind([*outputs])) - inputs.keys()):
            for i in missing:
                inputs[i] = outputs[len(done) + i - first_carry] = Place("memory", memory)
                memory += carry[i - first_carry].size
        seen = [part._replace(is_used=i in needed) for i, part in enumerate(seen)]
        sizes = {"observation": _total(seen), "mask": mask.size, "memory": memory, "action": _total(done)}
        return cls(recorded.listing(inputs, outputs), seen, done, sizes)

    def description(self) -> Mapping[str, Any]:
        def entries(parts: list[Part]) -> list[dict[str, Any]]:
            return [{"name": part.name, "offset": part.offset, "shape": [*part.space.shape]} for part in parts]

        return {"sizes": self.sizes, "observation": entries(self.observation), "action": entries(self.action)}


def _parts(layout: Layout) -> list[Part]:
    for name, ends in layout.categories.items():
        if max(np.abs(each).max() for each in ends) > _LARGEST_EXACT:
            raise Unsupported(f"{name} has whole numbers that a float can't hold")
    parts: list[Part] = []
    for name, path in layout.paths:
        parts.append(Part(name, path, layout.leaves[name], _total(parts)))
    return parts


def _total(parts: list[Part]) -> int:
    return parts[-1].offset + parts[-1].size if parts else 0
