"""Resets and steps an env that may be faulty, checks all that it returns, and goes on wherever it can."""

import copy
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from paceline.envs.checking import values
from paceline.envs.checking.findings import Findings
from paceline.envs.checking.goals import GOALS, check_goal_function
from paceline.envs.checking.masks import legal_action
from paceline.errors import SpaceError
from paceline.spaces import Layout

_RESET = "def reset(self, *, seed=None, options=None)"


class CannotGoOn(Exception):
    """The reason is among the findings."""


class Step(NamedTuple):
    parts: list[np.ndarray]
    """Copies of the observation's leaves. Empty if it doesn't have the form of its space."""
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False

    @property
    def is_last(self) -> bool:
        return self.terminated or self.truncated


class Player:
    def __init__(self, env: Any, findings: Findings) -> None:
        self.inner, self.findings = getattr(env, "unwrapped", env), findings
        self.takes_seed = self._check_signature()
        self.env = env = env if self.takes_seed else self.inner  # a wrapper would fail at once, and hide the rest
        self.actions = copy.deepcopy(env.action_space)  # drawing from it leaves the env's own alone
        try:
            self.layout: Layout | None = Layout(getattr(env, "observation_space", None), "observation")  # type: ignore[arg-type]
        except SpaceError:
            self.layout = None
        self._goal_functions = self._find_goal_functions()
        self._info: dict[str, Any] = {}
        self._lent: list[tuple[str, Any, np.ndarray]] = []
        self._has_shown_mask, self._time = False, 0

    def _method(self, name: str) -> Any:
        try:
            return getattr(self.env, "get_wrapper_attr", self.env.__getattribute__)(name)
        except AttributeError:
            return None

    def _check_signature(self) -> bool:
        parameters = inspect.signature(getattr(self.inner, "reset", lambda **_: None)).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        if not (takes_any or "seed" in parameters):
            self.findings.mistake("seed", f"reset takes no seed, as in the old Gym. Write {_RESET}.")
            return False
        if not (takes_any or "options" in parameters):
            self.findings.advise("options", f"reset takes no options, which every wrapper passes. Write {_RESET}.")
        return True

    def _find_goal_functions(self) -> dict[str, Any]:
        space = self.layout and self.layout.space
        goals = [space[key] for key in GOALS if key in space.spaces] if isinstance(space, spaces.Dict) else []
        functions = {name: found for name in ("compute_reward", "compute_terminated") if (found := self._method(name))}
        if goals and functions and (len(goals) < 2 or goals[0].shape != goals[1].shape):
            self.findings.mistake(
                "goals", "An env with compute_reward needs an achieved_goal and a desired_goal of one shape. Add them."
            )
            return {}
        return functions if goals else {}

    @property
    def _when(self) -> str:
        return f"after step {self._time}" if self._time else "after reset"

    def call(self, what: str, function: Callable[[], Any], cure: str = "The traceback above shows where") -> Any:
        try:
            return function()
        except Exception as error:
            self.findings.mistake("raised", f"{what} raised {error!r}. {cure}.", error)
            raise CannotGoOn from error

    def reset(self, seed: int | None = None) -> Step:
        """A seed fixes the actions that follow too."""
        if seed is not None:
            self.actions.seed(seed)
        arguments = {"seed": seed} if self.takes_seed and seed is not None else {}
        result, self._time = self.call("reset", lambda: self.env.reset(**arguments)), 0
        is_pair = isinstance(result, tuple) and len(result) == 2
        is_tuple_space = self.layout and isinstance(self.layout.space, spaces.Tuple)
        if not is_pair or (is_tuple_space and not isinstance(result[1], dict) and not isinstance(result[0], tuple)):
            self.findings.mistake("reset", "reset doesn't return (observation, info). Write `return observation, {}`.")
            result = result, {}
        self._info = values.check_info(result[1], self._when, self.findings)
        return Step(self._observe(result[0]))

    def step(self) -> Step:
        action = self._choose()
        cure = "It must take any action of action_space that no mask forbids"
        result = self.call(f"step({action!r:.80}) {self._when}", lambda: self.env.step(action), cure)
        self._time += 1
        when, findings = self._when, self.findings
        if not isinstance(result, tuple | list) or len(result) != 5:
            result = self._mend_step(result)
        self._info = values.check_info(result[4], when, findings)
        step = Step(
            self._observe(result[0]),
            values.check_reward(result[1], when, findings),
            values.check_flag(result[2], "terminated", when, findings),
            values.check_flag(result[3], "truncated", when, findings),
        )
        for name, function in self._goal_functions.items() if step.parts and math.isfinite(step.reward) else ():
            expected = step.reward if name == "compute_reward" else step.terminated
            check_goal_function(name, function, result[0], self._info, expected, when, findings)
        return step

    def _mend_step(self, result: Any) -> tuple[Any, ...]:
        cure = "Return (observation, reward, terminated, truncated, info)"
        if not isinstance(result, tuple | list) or len(result) != 4:
            self.findings.mistake("step", f"step returns {result!r:.80}. {cure}.")
            raise CannotGoOn
        self.findings.mistake(
            "step", f"step returns four values, as in the old Gym. {cure}, with a time limit as truncated."
        )
        return *result[:2], False, bool(np.any(result[2])), result[3]

    def _choose(self) -> Any:
        if (mask := self._method("action_masks")) is not None:
            source = "action_masks()"
            if callable(mask):
                mask = self.call(source, mask, "It takes no arguments, and must work after every reset and step")
        elif "action_mask" in self._info:
            source, mask = 'info["action_mask"]', self._info["action_mask"]
            self._has_shown_mask = True
        else:
            if self._has_shown_mask:
                self.findings.mistake(
                    "mask missing", f'info["action_mask"] is missing {self._when}. Give it in reset and in every step.'
                )
            return self.actions.sample()
        return legal_action(self.actions, mask, source, self._when, self.findings)

    def _observe(self, observation: Any) -> list[np.ndarray]:
        for name, original, kept in self._lent:
            if np.asarray(original).tobytes() != kept.tobytes():
                self.findings.advise(
                    "reuse",
                    f"The env changes {name} in place after returning it. Paceline copies it in time, but frame "
                    "stacks, recorders and lists would see their old observations change. Return a copy.",
                )
        layout, self._lent = self.layout, []
        if layout and values.check_observation(observation, layout.space, "observation", self._when, self.findings):
            parts = zip(layout.leaves, layout.flatten(observation), strict=True)
            self._lent = [(name, part, np.array(part)) for name, part in parts]
        return [kept for _, _, kept in self._lent]
