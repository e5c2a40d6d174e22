"""The cloning term. Offline it holds the policy near the data's actions, and else near the clone, fading.

Its state is two of the agent's variables, and so is in every model file: the term's share with the step at which that
was last brought up to date, and the clone's weights, which are taken when learning starts.
"""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from paceline.engine.optim import parameters_of
from paceline.errors import SettingError
from paceline.experience import Batch
from paceline.imitation import offline
from paceline.imitation.families import family_of
from paceline.training import Agent, OffPolicyAgent
from paceline.training.callbacks.base import QuietCallback
from paceline.training.parts import parts_of

_TERM, _SHARE, _CLONE = "cloning_loss", "cloning_share", "clone"
_STEPS_BETWEEN_FADING, _NEGLIGIBLE = 500, 1e-3


def begin(agent: Agent, share: float = 1.0) -> None:
    forget(agent)
    agent.add_variable(_SHARE, [share, agent.num_timesteps]).requires_grad_(False)


def forget(agent: Agent) -> None:
    learner = parts_of(agent).learner
    learner.variables.pop(_CLONE, None)
    if learner.losses.get(_TERM):
        learner.losses.remove(_TERM)
        learner.tapes.clear()


class _Term:
    def __init__(self, agent: Agent, is_offline: bool) -> None:
        self._agent, self._family, self.is_offline = agent, family_of(agent.policy), is_offline
        self._clone = None if is_offline else _clone_of(agent)

    def __call__(self, batch: Batch) -> Tensor:
        agent, family, policy = self._agent, self._family, self._agent.policy
        with torch.no_grad():
            weight = agent.now.cloning_weight * agent.variables[_SHARE][0] * family.strength(agent, batch)
        if self._clone is None:
            errors = family.error(policy, batch.observation, family.shown(policy, batch))
        else:
            errors = family.distance(policy, self._clone, batch.observation)
        return weight * (batch.weight * errors).mean()


def _clone_of(agent: Agent) -> Any:
    clone = copy.deepcopy(agent.policy, {id(each): None for each in agent.optimizers.values()})
    tensors = [x for x in clone.requires_grad_(False).eval().state_dict().values() if x.dtype == torch.float32]
    sizes, saved = [x.numel() for x in tensors], agent.variables.get(_CLONE)
    if saved is not None and len(saved) == sum(sizes):
        for tensor, values in zip(tensors, saved.detach().split(sizes), strict=True):
            tensor.copy_(values.view_as(tensor))
        return clone
    if saved is not None:
        warnings.warn("The policy has changed its form, so it is held near itself in place of the clone.", stacklevel=1)
    agent.add_variable(_CLONE, torch.cat([x.reshape(-1) for x in tensors])).requires_grad_(False)
    return clone


def _add_term(agent: Agent, is_offline: bool) -> None:
    learner, name = parts_of(agent).learner, family_of(agent.policy).optimizer
    if getattr(learner.losses.get(_TERM), "is_offline", None) is is_offline:
        return
    if is_offline:  # what it learns is then the clone for any learning with an env
        begin(agent)
    head = {*getattr(agent.policy, "action_net", agent.policy).parameters()}
    if not head.isdisjoint(parameters_of(agent.optimizers[name])):  # TRPO's steps have a limit of their own
        learner.losses.add(_TERM, _Term(agent, is_offline), name, is_from_setup=True)
        learner.tapes.clear()


def _share(agent: Agent) -> float:
    return agent.variables[_SHARE][0].item() if _SHARE in agent.variables else 0.0


class _Fading(QuietCallback):
    interval: int | None = _STEPS_BETWEEN_FADING

    def on_interval(self, agent: Agent) -> None:
        share, since = (state := agent.variables[_SHARE].detach()).tolist()
        share *= 0.5 ** (max(agent.num_timesteps - since, 0) / agent.settings.cloning_half_life)
        state.copy_(torch.tensor([share if share > _NEGLIGIBLE else 0, agent.num_timesteps]))
        if share <= _NEGLIGIBLE:
            forget(agent)
            self.interval = None


def _is_offline(agent: Agent) -> bool:
    if not isinstance(agent, OffPolicyAgent):
        return False
    return agent.settings.offline or (agent.envs is None and _SHARE in agent.variables and len(agent.replay_buffer) > 0)


def train(plain: Callable[..., None], agent: Agent, *args: Any, **kwargs: Any) -> None:
    """A share over 1 is that of `pretrain`, which keeps to the clone even without an env."""
    if not parts_of(agent).session and ((is_offline := _is_offline(agent) and _share(agent) <= 1) or _share(agent)):
        _add_term(agent, is_offline)
    plain(agent, *args, **kwargs)


@contextlib.contextmanager
def open_session(
    plain: Callable[..., Any], agent: Agent, kind: Any, arguments: dict[str, Any], built_in: list[Any], totals: Any
) -> Iterator[Any]:
    with contextlib.ExitStack() as stack:
        if _is_offline(agent):
            kind = stack.enter_context(offline.arranged(agent, kind, totals))
            _add_term(agent, is_offline=True)
        elif _share(agent) and agent.envs:
            _add_term(agent, is_offline=False)
            built_in = [fading := _Fading(), *built_in]
            if arguments["reset_num_timesteps"]:
                fading.on_interval(agent)
                agent.variables[_SHARE].detach()[1] = 0
        elif _SHARE not in agent.variables:
            for name in {"cloning_weight", "cloning_half_life"} & agent.settings.changed().keys():
                raise SettingError(f"{name} needs demonstrations. Call pretrain first, or pass --demonstrations.")
        yield stack.enter_context(plain(agent, kind, arguments, built_in, totals))
