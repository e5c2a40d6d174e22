"""Runs callbacks that have SB3's interface, ours or SB3's own, in our loop."""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box

from paceline.envs.vec.view import copied, infos_of
from paceline.experience.sb3_names import to_unit
from paceline.spaces import map_tree
from paceline.training.callbacks import Callback, is_sb3_callback
from paceline.training.rollout_buffer import unclipped
from paceline.training.unnormalized import Unnormalized


def goes_on(answer: Any, callback: Any) -> bool:
    """SB3 takes a forgotten `return True` for a wish to stop."""
    if answer is None and not vars(callback).get("_has_answered_none"):
        callback._has_answered_none = True
        warnings.warn(
            f"{type(callback).__name__} returned None, and training goes on. Return True, or False to stop.",
            stacklevel=2,
        )
    return answer is None or bool(answer)


def _actions(agent: Any) -> Any:
    live = agent.sampler._live
    if type(agent.action_space) is Box and "sample" in live.extras:
        return unclipped(agent.policy, live.extras["sample"])
    return copied(live.action)


def _tensors(agent: Any, arrays: Any) -> Any:
    return map_tree(lambda array: torch.tensor(array, device=agent.device), arrays)


@torch.no_grad()
def _values(agent: Any) -> torch.Tensor:
    """At a rollout's end, of the observations that it bootstraps from."""
    return agent.policy.predict_values(_tensors(agent, agent._last_obs))


_Makers = dict[str, Callable[[Any], Any]]
_FROM_THE_START: _Makers = {"self": lambda agent: agent}
_ALWAYS: _Makers = _FROM_THE_START | {
    "infos": lambda agent: infos_of(agent._sampler.envs),
    "dones": lambda agent: agent._sampler._live.terminated | agent._sampler._live.truncated,
    "rewards": lambda agent: agent._sampler._live.reward.copy(),
    "new_obs": lambda agent: copied(agent._sampler.envs.observation),
    "actions": _actions,
}
_ON_POLICY: _Makers = _ALWAYS | {
    "clipped_actions": lambda agent: copied(agent.sampler._live.action),
    "obs_tensor": lambda agent: _tensors(agent, agent.sampler._live.observation),
    "values": _values,
    "log_probs": lambda agent: _tensors(agent, agent.sampler._live.extras["log_prob"]),
    "action_masks": lambda agent: agent.sampler._live.extras["action_mask"].copy(),
    "n_steps": lambda agent: agent.rollout.store.written - agent._loop.in_step,
    "n_rollout_steps": lambda agent: agent.rollout.store.length,
    "rollout_buffer": lambda agent: agent.rollout_buffer,
    "iteration": lambda agent: agent._loop.iterations,
}
_OFF_POLICY: _Makers = _ALWAYS | {
    "buffer_actions": lambda agent: to_unit(agent.action_space, copied(agent.sampler._live.action)),
    "replay_buffer": lambda agent: agent.replay_buffer,
    "action_noise": lambda agent: getattr(agent, "action_noise", None),
    "learning_starts": lambda agent: agent.learning_starts,
}


class Locals(dict[str, Any]):
    """What SB3 has in local variables. The entries of a step are made only if they are read."""

    def __init__(self, agent: Any, lasting: dict[str, Any]) -> None:
        super().__init__(lasting)
        self._agent = agent
        self._makers = _FROM_THE_START
        self.made: dict[str, Any] = {}
        self._all_makers = _OFF_POLICY
        if hasattr(agent, "rollout"):
            has_masks, has_memory = "action_mask" in agent.sampler._live.extras, agent.policy._memory_plan is not None
            absent = [*([] if has_masks else ["action_masks"]), *(["values"] if has_memory else [])]
            self._all_makers = {key: make for key, make in _ON_POLICY.items() if key not in absent}

    def next_step(self) -> None:
        self._makers = self._all_makers
        for key in self.made:
            self.pop(key, None)
        self.made.clear()

    def __missing__(self, key: str) -> Any:
        if key not in self._makers:
            raise KeyError(f"{key!r} isn't among a callback's locals here. They are: {', '.join(self)}")
        value = self[key] = self.made[key] = self._makers[key](self._agent)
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


class Sb3Callbacks(Callback):
    """Each of `callbacks` has SB3's interface, or is a function of the locals and the globals."""

    def __init__(self, callbacks: list[Any], arguments: dict[str, Any]) -> None:
        """`arguments` are those of `learn`."""
        self._objects = [each for each in callbacks if is_sb3_callback(each)]
        self._functions = [each for each in callbacks if not is_sb3_callback(each)]
        self._arguments = arguments
        self._locals: Any = {}
        self._globals: dict[str, Any] = {}

    def on_training_start(self, agent: Any) -> None:
        vars(agent).update(vars(agent.settings))  # for trackers that log `model.__dict__`; the agent never reads these
        total, self._n_updates = agent.budget.steps, agent.n_updates
        lasting = {"env": agent.get_env(), "total_timesteps": int(total) if total < math.inf else total}
        self._locals = Locals(agent, self._arguments | lasting)
        self._watch_locals = [each for each in self._objects if _overrides_update_locals(each)]
        for each in self._objects:
            each.init_callback(agent)
        for each in self._objects:
            each.on_training_start(self._locals, self._globals)
        if agent._in_rollout:
            self.on_rollout_start(agent)

    def on_rollout_start(self, agent: Any) -> None:
        for each in self._objects:
            each.on_rollout_start()

    def _on_uncopied_step(self, agent: Any) -> None:
        variables, go_on = self._locals, True
        variables.next_step()
        for each in self._watch_locals:
            each.update_locals(variables)
        for each in self._objects:
            if (answer := each.on_step()) is not True:
                go_on &= goes_on(answer, each)
        for function in self._functions:
            answer = function(variables, self._globals)
            go_on &= answer is None or bool(answer)
        rewards = variables.made.get("rewards")
        if rewards is not None and rewards.tobytes() != agent.sampler._live.reward.tobytes():
            _store_rewards(agent.sampler, rewards)
        if not go_on:
            agent._loop.stop_at_once()

    def settle_locals(self) -> None:
        """Makes the step's entries now, because something is about to step the agent's envs."""
        self._locals.copy()

    def on_rollout_end(self, agent: Any) -> None:
        if hasattr(agent, "rollout"):
            agent._sync()
            agent._estimate_advantages()
            for key in ("values", "n_steps"):  # a step's are of before it
                self._locals.pop(key, None)
        for each in self._objects:
            each.on_rollout_end()

    def on_update_end(self, agent: Any) -> None:
        if agent.n_updates != self._n_updates:
            self._n_updates = agent.n_updates
            agent._loop.record_training()

    def on_training_end(self, agent: Any) -> None:
        for each in self._objects if agent._loop.has_finished else ():
            each.on_training_end()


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


def _store_rewards(sampler: Any, rewards: np.ndarray) -> None:
    """A callback changed them in place, which in SB3 changes what is learned from."""
    if isinstance(sampler.processor, Unnormalized):
        warnings.warn("Replay keeps VecNormalize's raw rewards. Change them in a wrapper below it.", stacklevel=1)
        return
    store = getattr(sampler.buffer, "store", sampler.buffer)
    store.columns["reward"][store.slot_at(store.written - 1, np.arange(store.n_envs))] = rewards


def adapted(callbacks: list[Any], arguments: dict[str, Any]) -> list[Callback]:
    """Ours as they are, and those of SB3's kind behind one adapter. `arguments` are those of `learn`."""
    ours = [each for each in callbacks if isinstance(each, Callback)]
    others = [each for each in callbacks if not isinstance(each, Callback)]
    return [*ours, Sb3Callbacks(others, arguments)] if others else ours
