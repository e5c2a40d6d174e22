"""The decorators that run an agent's method on a tape."""

from collections.abc import Callable
from typing import Any

from paceline.training.parts import AgentLike, parts_of


class captured:
    """Marks a method of an agent to run on a tape, with the agent's random numbers and the policy in train mode."""

    training = True

    def __init__(self, func: Callable[..., Any]) -> None:
        self.func = func

    def __get__(self, agent: AgentLike | None, owner: type | None = None) -> Any:
        if agent is None:
            return self
        learner = parts_of(agent).learner
        return learner.tapes.get(self) or learner.tape(self.func.__get__(agent), self.training, key=self)


class captured_in_eval_mode(captured):
    """As `captured`, with dropout off and batch norm's statistics still."""

    training = False
