"""Runs callbacks that have SB3's interface, ours or SB3's own, in our loop."""

import inspect
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box

from paceline.common.adapters.callback_states import ChangedAttributes, family
from paceline.common.adapters.rollout_buffer import unclipped
from paceline.common.adapters.store_names import to_unit
from paceline.common.vec_env.view import copied, infos_of
from paceline.errors import SettingError
from paceline.spaces import map_tree
from paceline.training import Agent
from paceline.training.callbacks import saved_states
from paceline.training.callbacks.base import LiveCallback
from paceline.training.feeds.rollout import RolloutFeed
from paceline.training.parts import parts_of, session_of
from paceline.training.sampling.agent_sampler import AgentSampler


def is_sb3_callback(value: Any) -> bool:
    return not isinstance(value, type) and hasattr(value, "init_callback") and hasattr(value, "on_step")


def _takes_two(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None, None)
    except (TypeError, ValueError):
        return False
    return not (isinstance(function, type) or inspect.isbuiltin(function))


def goes_on(answer: Any, callback: Any) -> bool:
    """SB3 takes a forgotten `return True` for a wish to stop."""
    if answer is None and not vars(callback).get("has_answered_none"):
        callback.has_answered_none = True
        warnings.warn(
            f"{type(callback).__name__} returned None, and training goes on. Return True, or False to stop.",
            stacklevel=2,
        )
    return answer is None or bool(answer)


def _actions(agent: Agent, sampler: AgentSampler) -> Any:
    if type(agent.action_space) is Box and "sample" in sampler.live.extras:
        return unclipped(agent.policy, sampler.live.extras["sample"])
    return copied(sampler.live.action)


def _tensors(agent: Agent, arrays: Any) -> Any:
    return map_tree(lambda array: torch.tensor(array, device=agent.policy.device), arrays)


@torch.no_grad()
def _values(agent: Agent, sampler: AgentSampler) -> torch.Tensor:
    """At a rollout's end, of the observations that it bootstraps from."""
    source = sampler.live if session_of(agent).in_step else sampler.envs
    return agent.policy.predict_values(_tensors(agent, source.observation))


_Makers = dict[str, Callable[[Any, AgentSampler], Any]]
_FROM_THE_START: _Makers = {"self": lambda agent, _: agent}
_ALWAYS: _Makers = _FROM_THE_START | {
    "infos": lambda _, sampler: infos_of(sampler.envs),
    "dones": lambda _, sampler: sampler.envs.terminated | sampler.envs.truncated,
    "rewards": lambda _, sampler: sampler.live.reward.copy(),
    "new_obs": lambda _, sampler: copied(sampler.envs.observation),
    "actions": _actions,
}
_ON_POLICY: _Makers = _ALWAYS | {
    "clipped_actions": lambda _, sampler: copied(sampler.live.action),
    "obs_tensor": lambda agent, sampler: _tensors(agent, sampler.live.observation),
    "values": _values,
    "log_probs": lambda agent, sampler: _tensors(agent, sampler.live.extras["log_prob"]),
    "action_masks": lambda _, sampler: sampler.live.extras["action_mask"].copy(),
    "n_steps": lambda agent, _: agent.rollout.store.written - session_of(agent).in_step,
    "n_rollout_steps": lambda agent, _: agent.rollout.store.length,
    "rollout_buffer": lambda agent, _: agent.rollout_buffer,
    "iteration": lambda agent, _: session_of(agent).iterations,
}
_OFF_POLICY: _Makers = _ALWAYS | {
    "buffer_actions": lambda agent, sampler: to_unit(agent.action_space, copied(sampler.live.action)),
    "replay_buffer": lambda agent, _: agent.replay_buffer,
    "action_noise": lambda agent, _: getattr(agent, "action_noise", None),
    "learning_starts": lambda agent, _: agent.learning_starts,
}


class Locals(dict[str, Any]):
    """What SB3 has in local variables. The entries of a step are made only if they are read."""

    def __init__(self, agent: Agent, lasting: dict[str, Any]) -> None:
        super().__init__(lasting)
        self._agent, self._feed = agent, parts_of(agent).feed
        self._makers = _FROM_THE_START
        self.made: dict[str, Any] = {}
        self._all_makers = _OFF_POLICY
        if isinstance(self._feed, RolloutFeed):
            has_masks, has_memory = self._feed.sampler.masks is not None, self._feed.learner.has_memory
            absent = [*([] if has_masks else ["action_masks"]), *(["values"] if has_memory else [])]
            self._all_makers = {key: make for key, make in _ON_POLICY.items() if key not in absent}

    def next_step(self) -> None:
        self._makers = self._all_makers
        for key in self.made:
            self.pop(key, None)
        self.made.clear()

    def show(self, variables: dict[str, Any]) -> None:
        """Takes those of a loop in Python, in place of any that would be made from the sampler."""
        self._makers = _FROM_THE_START
        self.update(variables)
        self.made.update(dict.fromkeys(variables.keys() & self._all_makers.keys()))

    def __missing__(self, key: str) -> Any:
        if key not in self._makers:
            raise KeyError(f"{key!r} isn't among a callback's locals here. They are: {', '.join(self)}")
        value = self[key] = self.made[key] = self._makers[key](self._agent, self._feed.sampler)
        return value

    def __contains__(self, key: object) -> bool:
        return key in self._makers or dict.__contains__(self, key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.keys())

    def keys(self) -> Any:
        return dict.fromkeys([*dict.keys(self), *self._makers]).keys()

    def copy(self) -> dict[str, Any]:
        return {key: self[key] for key in self}

    def items(self) -> Any:
        return self.copy().items()

    def values(self) -> Any:
        return self.copy().values()

    def update(self, other: Any = (), **more: Any) -> None:  # type: ignore[override]
        if other is not self:  # which is how SB3's callbacks bring theirs up to date
            super().update(other, **more)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)

    def __repr__(self) -> str:
        return repr(self.copy())


class Sb3Callbacks(LiveCallback[Agent], saved_states.CallbackGroup):
    """Each of `callbacks` has SB3's interface, or is a function of the locals and the globals."""

    def __init__(self, callbacks: list[Any], arguments: dict[str, Any]) -> None:
        """`arguments` are those of `learn`."""
        for each in (each for each in callbacks if not (is_sb3_callback(each) or _takes_two(each))):
            raise SettingError(
                "A callback must be an instance of a subclass of paceline.Callback or of BaseCallback, "
                f"or a function of locals and globals, not {each!r}."
            )
        self._objects = [each for each in callbacks if is_sb3_callback(each)]
        self._functions = [each for each in callbacks if not is_sb3_callback(each)]
        self._arguments = arguments
        self._locals: Any = {}
        self._globals: dict[str, Any] = {}

    def on_training_start(self, agent: Agent) -> None:
        vars(agent).update(vars(agent.settings))  # for trackers that log `model.__dict__`; the agent never reads these
        total, self._n_updates = agent.budget.steps, agent.n_updates
        lasting = {"env": agent.get_env(), "total_timesteps": int(total) if total < math.inf else total}
        self._locals = Locals(agent, self._arguments | lasting)
        session_of(agent).before_envs_move.append(self._locals.copy)  # makes the step's entries while they are true
        self._watch_locals = [each for each in self._objects if _overrides_update_locals(each)]
        for each in self._objects:
            each.init_callback(agent)
        for each in self._objects:
            each.on_training_start(self._locals, self._globals)
        self._members: list[tuple[str, Any]] = []
        if session_of(agent).folder or parts_of(agent).log.run.unclaimed is not None:
            of_agent = [*agent.policy.modules(), *agent.policy.parameters(), *agent.optimizers.values()]
            self._members = [(_name_of(each), ChangedAttributes(each, of_agent)) for each in self._worth_keeping()]
        if parts_of(agent).clock.rollout:
            self.on_rollout_start(agent)
        if (unclaimed := parts_of(agent).log.run.unclaimed) is not None:
            self._restore(unclaimed)

    def _worth_keeping(self) -> list[Any]:
        """Each once, and without those that only call others or draw."""
        everyone = {id(each): each for given in (*self._objects, *self._functions) for each in family(given)}
        return [each for each in everyone.values() if _name_of(each) not in ("CallbackList", "ProgressBarCallback")]

    def members(self) -> list[tuple[str, Any]]:
        return self._members

    def _restore(self, unclaimed: saved_states.Entries) -> None:
        new: list[Any] = saved_states.restore(self._members, unclaimed)
        for each in (each.callback for each in new):
            if getattr(each, "best_mean_reward", None) == -math.inf and each.num_timesteps:
                warnings.warn(
                    f"The checkpoint has no state for {_name_of(each)}, so its next evaluation counts as the best. "
                    "To keep an earlier best model, set its best_mean_reward.",
                    stacklevel=1,
                )

    def on_rollout_start(self, agent: Agent) -> None:
        for each in self._objects:
            each.on_rollout_start()

    def on_step(self, agent: Agent, step: object) -> None:
        variables = self._locals
        variables.next_step()
        for each in self._watch_locals:
            each.update_locals(variables)
        go_on = self.step()
        if (rewards := variables.made.get("rewards")) is not None:
            _store_if_changed(rewards, parts_of(agent).feed.sampler)
        if not go_on:
            session_of(agent).stop_at_once()

    def show(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Gives the callbacks the local variables of a loop in Python."""
        self._locals.show(variables)
        for each in self._watch_locals:
            each.update_locals(self._locals)
        return self._locals

    def step(self) -> bool:
        """Gives whether all want training to go on."""
        go_on = True
        for each in self._objects:
            if (answer := each.on_step()) is not True:
                go_on &= goes_on(answer, each)
        for function in self._functions:
            answer = function(self._locals, self._globals)
            go_on &= answer is None or bool(answer)
        return go_on

    def on_rollout_end(self, agent: Agent) -> None:
        if isinstance(feed := parts_of(agent).feed, RolloutFeed) and feed.clock.rollout:
            feed.sync()
            feed.estimate_advantages()
            for key in ("values", "n_steps"):  # a step's are of before it
                self._locals.pop(key, None)
        for each in self._objects:
            each.on_rollout_end()

    def on_update_end(self, agent: Agent) -> None:
        if agent.n_updates != self._n_updates:
            self._n_updates = agent.n_updates
            session_of(agent).record_training()

    def on_training_end(self, agent: Agent) -> None:
        for each in self._objects if session_of(agent).has_finished else ():
            each.on_training_end()


def _name_of(callback: Any) -> str:
    return getattr(callback, "__qualname__", type(callback).__qualname__)


def _overrides_update_locals(callback: Any) -> bool:
    """All others share one dict, which needs no updating."""
    owners = [
        cls.__module__.partition(".")[0]
        for cls in type(callback).__mro__
        if vars(cls).keys() & {"update_locals", "update_child_locals"}
    ]
    children = [*getattr(callback, "callbacks", ()), getattr(callback, "callback", None)]
    return not set(owners) <= {"paceline", "stable_baselines3"} or any(
        _overrides_update_locals(child) for child in children if is_sb3_callback(child)
    )


def _store_if_changed(rewards: np.ndarray, sampler: AgentSampler) -> None:
    """A callback may change them in place, which in SB3 changes what is learned from."""
    if rewards.tobytes() == sampler.live.reward.tobytes() or not sampler.envs.stepped.any():
        return
    if sampler.raw_steps:
        warnings.warn("Replay keeps VecNormalize's raw rewards. Change them in a wrapper below it.", stacklevel=1)
        return
    store = getattr(sampler.buffer, "store", sampler.buffer)
    store.columns["reward"][store.slot_at(store.written - 1, np.arange(store.n_envs))] = rewards
