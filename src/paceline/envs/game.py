"""A PettingZoo env, parallel or turn-based, in one form: who must move now, and what the last moves led to."""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import Space, spaces

from paceline.envs.protocol import as_number, copy_info
from paceline.errors import EnvError
from paceline.extensions import is_a
from paceline.spaces import Tree, map_tree

MASK, OBSERVATION, STATE = "action_mask", "observation", "state"


def is_game(env: Any) -> bool:
    """An adapter of the user's own may derive from both libraries' classes, and is then a Gymnasium env."""
    return is_a(env, "ParallelEnv", "AECEnv") and not isinstance(env, gym.Env)


def without_mask(parts: Any) -> Any:
    """What is left of a dict that PettingZoo gives, or of its space. A lone "observation" stands for itself."""
    rest = {key: part for key, part in parts.items() if key != MASK}
    if [*rest] == [OBSERVATION]:
        return rest[OBSERVATION]
    return spaces.Dict([*rest.items()]) if isinstance(parts, Space) else rest


def with_state(own: Any, state: Any) -> dict[str, Any]:
    """Of observations, or of spaces."""
    return {**(own if isinstance(own, dict | spaces.Dict) else {OBSERVATION: own}), STATE: state}


class Sight(NamedTuple):
    observation: Tree
    """None if the env showed nothing to an agent that has left."""
    mask: Any
    info: dict[str, Any]
    state: Tree


class Outcome(NamedTuple):
    """What has come of an agent's last move, if it has made one."""

    sight: Sight
    reward: float
    terminated: bool
    truncated: bool


class Game(gym.Env):
    """It is a Gymnasium env only so that ids and recorders take it. Its `step` takes a move for each agent in `due`."""

    def __init__(self, env: Any) -> None:
        self.name = str(getattr(env, "metadata", {}).get("name") or type(env.unwrapped).__name__)
        self.is_turn_based = is_a(env, "AECEnv")
        if self.is_turn_based and getattr(env, "metadata", {}).get("is_parallelizable"):
            from pettingzoo.utils.conversions import aec_to_parallel

            env, self.is_turn_based = aec_to_parallel(env), False
        if not (agents := [*getattr(env, "possible_agents", ())]):
            raise EnvError(f"{self.name} has no possible_agents. List there every agent that may ever take part.")
        self.env, self.agents = env, agents
        self.metadata, self.render_mode = dict(getattr(env, "metadata", {})), getattr(env, "render_mode", None)
        given = {agent: env.observation_space(agent) for agent in agents}
        self._masked = {agent for agent, x in given.items() if isinstance(x, spaces.Dict) and MASK in x.spaces}
        self.spaces: dict[Any, tuple[Space, Space]] = {
            agent: (without_mask(space) if agent in self._masked else space, env.action_space(agent))
            for agent, space in given.items()
        }
        self.observation_space, self.action_space = self.spaces[agents[0]]
        self.is_seated = self.shows_state = False
        self.due: dict[Any, Sight] = {}
        """Empty once the game is over."""
        self.outcomes: dict[Any, Outcome] = {}
        self.returns: dict[Any, float] = {}
        """Of each agent that has taken part."""
        self.steps, self.was_truncated = 0, False

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if not self.is_seated:
            raise EnvError(
                f"{self.name} is a game for several agents. Give it straight to an agent, with no workers or VecEnv."
            )
        self.returns, self.steps, self.was_truncated = {}, 0, False
        result = self.env.reset(seed=seed)
        if self.is_turn_based:
            self._find_next_turn()
        elif isinstance(result, tuple) and len(result) == 2:
            self._take(result[0], {}, {}, {}, result[1])
        else:
            raise EnvError(f"{self.name}.reset must return (observations, infos), as in PettingZoo.")
        return None, {}

    def step(self, action: dict[Any, Any]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.steps += 1
        if self.is_turn_based:
            self.env.step(*action.values())
            self._find_next_turn()
        elif isinstance(result := self.env.step(action), tuple) and len(result) == 5:
            self._take(*result)
        else:
            raise EnvError(f"{self.name}.step must return five dicts, as in PettingZoo, not {result!r:.200}")
        return None, 0.0, not self.due, False, {}

    def _take(self, observations: Any, rewards: Any, terminations: Any, truncations: Any, infos: Any) -> None:
        moved, self.due, self.outcomes = self.due if self.steps else {}, {}, {}
        present, state = self.env.agents, self._state()
        for agent in moved.keys() - rewards.keys():
            raise EnvError(f"{self.name} gave {agent} no reward for its move. Give one, even if that is 0.")
        for agent in dict.fromkeys([*present, *rewards]):
            sight = self._sight(agent, observations.get(agent), infos.get(agent) or {}, state)
            has_left = self._note(agent, sight, rewards.get(agent, 0), terminations.get(agent), truncations.get(agent))
            if agent in present and not has_left:
                self.due[agent] = sight
            elif agent in moved and not has_left:
                raise EnvError(f"{agent} left {self.name} neither terminated nor truncated. Set one of the two.")

    def _find_next_turn(self) -> None:
        """An agent that has left gets one more turn, for its last reward. Those may overwrite the env's arrays."""
        env, self.due, self.outcomes = self.env, {}, {}
        while env.agents:
            agent, (observation, *numbers, info) = env.agent_selection, env.last()
            if agent in self.outcomes:
                raise EnvError(f"{agent} stays in {self.name} after its end. Have step call _was_dead_step for it.")
            sight = self._sight(agent, observation, info, self._state())
            if numbers[1] or numbers[2]:
                sight = Sight(*(map_tree(_copied, each) for each in sight))
            if not self._note(agent, sight, *numbers):
                self.due[agent] = sight
                return
            env.step(None)

    def _note(self, agent: Any, sight: Sight, reward: Any, terminated: Any, truncated: Any) -> bool:
        """Gives whether the agent has left."""
        if agent not in self.spaces:
            raise EnvError(f"{self.name} has the agent {agent!r}, which its possible_agents lack. Add it there.")
        try:
            outcome = Outcome(sight, float(as_number(reward)), bool(terminated), bool(truncated))
        except (TypeError, ValueError, RuntimeError):
            raise EnvError(f"{self.name} must give {agent} one number as a reward, not {reward!r:.100}.") from None
        self.outcomes[agent], self.returns[agent] = outcome, self.returns.get(agent, 0.0) + outcome.reward
        self.was_truncated |= outcome.truncated
        if sight.observation is None and not outcome.terminated and (outcome.truncated or agent in self.env.agents):
            raise EnvError(f"{self.name} gave {agent} no observation. Only a terminated agent can do without.")
        return outcome.terminated or outcome.truncated

    def _sight(self, agent: Any, observation: Any, info: dict[str, Any], state: Tree) -> Sight:
        if agent in self._masked and observation is not None:
            return Sight(without_mask(observation), observation[MASK], copy_info(info), state)
        return Sight(observation, info.get(MASK), copy_info(info), state)

    def _state(self) -> Tree:
        return self.env.state() if self.shows_state else None

    def state_space(self) -> Space | None:
        """Ask after a reset, since an env that declares none may still have a `state`."""
        try:
            state = self.env.state()
        except (NotImplementedError, TypeError):  # some keep their own data under that name
            return None
        declared = getattr(self.env, "state_space", None)
        return spaces.Box(-np.inf, np.inf, np.shape(state)) if declared is None else declared

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


def _copied(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray | list) else value
