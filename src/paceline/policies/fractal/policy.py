"""An actor-critic for grid worlds on a fractal network: Earle (2019), https://arxiv.org/abs/2002.03896.

Drop-path draws a path for each step, and the loss sees that step through the same path. The path is
thus a part of the action whose probability has no weights, so it cancels in π(a | s, path) / π_old(a | s, path).
"""

import math
import re
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from paceline import engine
from paceline.errors import SettingError, SpaceError, suggest
from paceline.experience.store import Extras
from paceline.policies.alterations import note_structure
from paceline.policies.arguments import number_in, positive_count
from paceline.policies.families.actor_critic import ActorCriticPolicy, Noise
from paceline.policies.fractal.encoder import FractalEncoder, board_of
from paceline.policies.fractal.layers import SHARING, Fractal, Funnel
from paceline.policies.networks.preprocessing import encoded_space
from paceline.policies.policy import Policy
from paceline.policies.recipes import arguments_of
from paceline.spaces import Tree, require_same

_MAX_LEVELS, _MAX_REPEATS = 8, 64
_PATH = "path"
_VARIANT = re.compile(r"(?:(whole)|depth-(\d{1,9}))?(?:(?:^|(?<=.)-)repeats-(\d{1,9}))?")


class _CellByCell(nn.Module):
    """Puts channels last, so that linear layers work on each cell."""

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1)


class _PlaneByPlane(nn.Module):
    """From [batch, height, width, planes] to the order of the actions."""

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 3, 1, 2).flatten(1)


class FractalPolicy(ActorCriticPolicy):
    """
    Args:
        levels: The columns have depths 1, 2, 4, ... up to 2 ** (levels - 1).
        sharing: Of weights: "none", "along" each column, "across" the columns, or "both".
        global_drop: The share of sampled actions that come from a single column.
        local_drop: In the others, the probability that a join drops a branch.
        column: The depth of the only column to use.
        repeats: How often the fractal is applied to its own output.
        per_cell: Whether each cell scores its own actions. By default, yes if the action space allows it.
    """

    _default_activation: ClassVar[Any] = nn.ReLU

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        lr_schedule: Callable[[float], float] | None = None,
        *,
        channels: int = 16,
        levels: int = 3,
        sharing: str = "none",
        global_drop: float = 0.5,
        local_drop: float = 0.15,
        column: int | None = None,
        repeats: int = 1,
        per_cell: bool | None = None,
        **common: Any,
    ) -> None:
        for name in common.keys() & {"features_extractor_class", "features_extractor_kwargs"}:
            raise SettingError(f"FractalPolicy has its own encoder. Remove {name}, and set channels and levels.")
        levels, sharing = _count_up_to("levels", levels, _MAX_LEVELS), str(sharing).lower()
        if sharing not in SHARING:
            raise SettingError(f"There is no sharing {sharing!r}. {suggest(sharing, SHARING)}")
        depths = [2**level for level in range(levels)]
        if column is not None and positive_count("column", column) not in depths:
            raise SettingError(f"There is no column of depth {column}. With {levels} levels, the depths are {depths}.")
        self._drops = _probability("local_drop", local_drop), _probability("global_drop", global_drop)
        self._column = column

        board = board_of(encoded_space(observation_space))
        self._planes = 0 if per_cell is False else _action_planes(action_space, board)
        if per_cell and not self._planes:
            raise SpaceError(f"{action_space} has no equal number of actions for each cell of a board of {board}.")
        if self._planes and common.get("memory"):
            raise SettingError("Memory is one vector, with no place for each cell. Add per_cell=False.")
        if self._planes and common.get("net_arch") is None:
            common["net_arch"] = []
        encoder = {
            "channels": positive_count("channels", channels),
            "levels": levels,
            "sharing": sharing,
            "column": column,
            "repeats": _count_up_to("repeats", repeats, _MAX_REPEATS),
            "pooled": not self._planes,
            "activation_fn": common.get("activation_fn") or self._default_activation,
        }
        common |= {"features_extractor_class": FractalEncoder, "features_extractor_kwargs": encoder}
        super().__init__(observation_space, action_space, lr_schedule, **common)

    def _build_mlp_extractor(self) -> None:
        super()._build_mlp_extractor()
        if self._planes:
            self.mlp_extractor.policy_net.insert(0, _CellByCell())
            self.mlp_extractor.value_net.insert(0, Funnel(self.features_dim, self.activation_fn))

    def _build_heads(self) -> None:
        if not self._planes:
            super()._build_heads()
            return
        self.action_net = nn.Sequential(nn.Linear(self.mlp_extractor.latent_dim_pi, self._planes), _PlaneByPlane())
        self.value_net = nn.Linear(self.mlp_extractor.latent_dim_vf, 1)

    @property
    def fractal(self) -> Fractal:
        """The actor's."""
        return self.features_extractor.fractal

    @property
    def _drops_paths(self) -> bool:
        return any(self._drops) and self._column is None and self.fractal.joins > 0

    def extras(self) -> Extras:
        return super().extras() | ({_PATH: ((self.fractal.joins,), np.float32)} if self._drops_paths else {})

    def _draw_noise(self, count: int, deterministic: bool) -> dict[str, Tensor]:
        if not self._drops_paths:
            return {}
        whole = torch.full((count, self.fractal.joins), 0.5, device=self.device)
        return {_PATH: whole if deterministic else self.fractal.draw_paths(count, *self._drops, self.device)}

    def _encode(self, extractor: nn.Module, prepared: Tree, noise: Noise) -> Tensor:
        return extractor(prepared, noise.get(_PATH))

    def variants(self) -> dict[str, Policy]:
        """Each column alone, with a copy of the weights as they are now."""
        depths = self.fractal.depths if self._column is None else []
        return {f"depth-{depth}": self._rebuilt(column=depth) for depth in depths}

    def variant(self, name: str) -> Policy:
        """Such as "depth-4", "repeats-2", "depth-4-repeats-2", or "whole", which drops no path even when sampling."""
        if not (name and (match := _VARIANT.fullmatch(name.lower()))):
            known = ", ".join(f"depth-{depth}" for depth in self.fractal.depths)
            raise SettingError(
                f"This policy has no variant {name!r}. Choose from: default, stochastic, whole, {known}, and repeat "
                "counts, as in repeats-2 and depth-1-repeats-2."
            )
        whole, depth, repeats = match.groups()
        changes: dict[str, Any] = {"column": None, "local_drop": 0.0, "global_drop": 0.0} if whole else {}
        changes |= {key: int(value) for key, value in (("column", depth), ("repeats", repeats)) if value}
        return self._rebuilt(**changes)

    def fitted_to(self, observation_space: Space, action_space: Space) -> Policy:
        """The policy for a board of another size, with a copy of the weights."""
        if (observation_space, action_space) == (self.observation_space, self.action_space):
            return self
        if not self._planes:
            require_same("env's action", action_space, self.action_space)
        changes = {"observation_space": observation_space, "action_space": action_space}
        return self._rebuilt(**changes, per_cell=self._planes > 0)

    def _rebuilt(self, **changes: Any) -> Self:
        own = {"observation_space": self.observation_space, "action_space": self.action_space}
        kwargs: dict[str, Any] = self._arguments[1] | own | changes
        with engine.Generator(0).lent_to_torch():
            policy = type(self)(kwargs.pop("observation_space"), kwargs.pop("action_space"), **kwargs)
        weights, needed = self.state_dict(), policy.state_dict()
        for name in sorted(weights.keys() | needed.keys()):
            if name not in weights or name not in needed or weights[name].shape != needed[name].shape:
                raise SpaceError(
                    f"A policy for {self.observation_space} and {self.action_space} can't act on "
                    f"{policy.observation_space} in {policy.action_space}, since {name} wouldn't fit. Only the board's "
                    "size may differ, and a board of floats must not be normalised."
                )
        policy.load_state_dict(weights)
        return policy.to(self.device)


def add_level(policy: FractalPolicy) -> None:
    """For a policy that an agent trains, call `paceline.grow(agent)`."""
    levels = _count_up_to("levels", len(policy.fractal.depths) + 1, _MAX_LEVELS)
    for extractor in (policy.features_extractor, policy.vf_features_extractor):
        if extractor is not None:
            extractor.fractal.grow()
    arguments_of(policy)[1]["levels"] = levels
    note_structure(policy.to(policy.device))


def _action_planes(space: Space, board: tuple[int, ...]) -> int:
    """How many actions each cell has, or 0."""
    if isinstance(space, spaces.Discrete) or (isinstance(space, spaces.MultiBinary) and space.shape[-2:] == board):
        planes, rest = divmod(spaces.flatdim(space), math.prod(board))
        return 0 if rest else planes
    return 0


def _count_up_to(name: str, value: Any, most: int) -> int:
    if positive_count(name, value) > most:
        raise SettingError(f"{name} can be at most {most}, not {value}.")
    return int(value)


def _probability(name: str, value: Any) -> float:
    if not 0 <= number_in(name, value) <= 1:
        raise SettingError(f"{name} is a probability, from 0 to 1, not {value!r}.")
    return float(value)
