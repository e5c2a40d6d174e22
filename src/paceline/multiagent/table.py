"""One game of a batch: who has which seat, and the moves so far, from which it can be repeated."""

from typing import Any

import gymnasium as gym
import numpy as np

from paceline.envs.game import Game
from paceline.envs.wrapping import wrappers_of
from paceline.errors import EnvError, SettingError
from paceline.multiagent.others import Others
from paceline.multiagent.players import Memory, Player
from paceline.spaces import Layout, Tree, map_tree

_MOST_MOVES_TO_KEEP = 100_000


class Table:
    def __init__(self, env: gym.Env, number: int, lanes: range, others: Others) -> None:
        self.env, self.number, self.lanes, self._others = env, number, lanes, others
        self.game: Game = env.unwrapped  # type: ignore[assignment]
        for each in wrappers_of(env):
            if not type(each).__module__.startswith("paceline.reporting"):
                raise SettingError(
                    f"{type(each).__name__} is for one agent, and {self.game.name} has several. "
                    "Use PettingZoo's wrappers, in a function that makes the env."
                )
        self.game.is_seated = True
        self._layouts = {agent: Layout(own[1], "action") for agent, own in self.game.spaces.items()}
        self._generator, self._dealt, self._seed = np.random.default_rng(), 0, 0
        self.rival: str | None = None
        self.lane_of: dict[Any, int] = {}
        """The learner's seats in this game."""
        self.memories: dict[Any, Memory] = {}
        """The other seats'."""
        self._moves: list[Tree] = []
        self.waiting: set[Any] = set()
        """The learner's seats that have moved, and haven't yet heard what came of it."""
        self.unattended = 0
        """Steps since the learner last moved."""

    def restart(self, seed: int | None) -> None:
        self._generator, self._dealt = self._generator if seed is None else np.random.default_rng(seed), 0
        self.deal()

    def deal(self) -> None:
        """Each game has a seed of its own, which is all that repeating it needs besides the moves."""
        rivals = self._others.rivals
        self._dealt, self._seed = self._dealt + 1, int(self._generator.integers(2**31))
        self.rival = rivals.draw(self._generator) if rivals else None
        self._begin()

    def _begin(self) -> None:
        members = self._others.members
        self._seat = members[(self.number + self._dealt - 1) % len(members)]
        self._side = self._others.side_of(self._seat)
        if self.game.is_turn_based:
            self.lane_of = {self._seat: self.lanes[0]}
        else:
            self.lane_of = {agent: lane for agent, lane in zip(members, self.lanes, strict=True) if agent in self._side}
        self.memories, self._moves, self.waiting = {}, [], set()
        self.env.reset(seed=self._seed)

    def player_of(self, agent: Any) -> Player:
        others = self._others
        if agent in others.strangers:
            return others.strangers[agent]
        if others.rivals and agent not in self._side and self.rival in others.rivals.players:
            return others.rivals.players[self.rival]
        return others.itself

    def play(self, moves: dict[Any, Tree]) -> None:
        ordered = {agent: moves[agent] for agent in self.game.due}
        if len(self._moves) < _MOST_MOVES_TO_KEEP:
            self._moves += ordered.values()
        self.env.step(map_tree(lambda part: part.copy(), ordered))  # the env may change them
        for agent, outcome in self.game.outcomes.items() if self.memories else ():
            if outcome.terminated or outcome.truncated:
                self.memories.pop(agent, None)

    def finish(self) -> None:
        if self.waiting and not self.game.due:
            raise EnvError(
                f"{self.game.name} ended without a last turn for {self.waiting.pop()}, as PettingZoo has it."
            )
        self._others.note(self.number, self.game, self._seat, self.rival, self._moves)

    def _recorders(self) -> list[Any]:
        return [each for each in wrappers_of(self.env) if hasattr(each, "state_dict")]

    def state_dict(self) -> dict[str, Any]:
        parts: list[np.ndarray] = []
        map_tree(lambda part: parts.append(np.ravel(part)), (*self._moves,))
        return {
            "generator": self._generator.bit_generator.state,
            "deal": [self._dealt, self._seed, self.rival],
            "moves": np.concatenate([[], *parts], dtype=float) if len(self._moves) < _MOST_MOVES_TO_KEEP else None,
            "memories": [self.memories.get(agent, {}) for agent in self.game.agents],
            "recorders": [each.state_dict() for each in self._recorders()],
        }

    def rewind(self, state: dict[str, Any]) -> None:
        self._generator.bit_generator.state, (self._dealt, self._seed, self.rival) = state["generator"], state["deal"]
        for recorder, saved in zip(self._recorders(), state["recorders"], strict=False):
            recorder.load_state_dict(saved)

    def repeat(self, state: dict[str, Any]) -> bool:
        """Gives whether the game took all the saved moves, and goes on."""
        self.rewind(state)
        self._begin()
        if (rest := state["moves"]) is None:
            return False
        while len(rest) and self.game.due:
            moves = {}
            for agent in self.game.due:
                parts = []
                for leaf in self._layouts[agent].leaves.values():
                    part, rest = np.split(rest, [size := int(np.prod(leaf.shape))])
                    if len(part) < size:
                        return False
                    parts.append(part.reshape(leaf.shape).astype(leaf.dtype)[()])
                moves[agent] = self._layouts[agent].nest(parts)
            if not all(self._is_legal(*each) for each in moves.items()):
                return False
            self.play(moves)
        self.memories = {agent: dict(x) for agent, x in zip(self.game.agents, state["memories"], strict=True) if x}
        return not self.lane_of.keys().isdisjoint(self.game.due)

    def _is_legal(self, agent: Any, move: Tree) -> bool:
        """A game that has taken another course may raise for a move that was legal before."""
        mask, space = self.game.due[agent].mask, self._layouts[agent].space
        return mask is None or not isinstance(space, gym.spaces.Discrete) or bool(mask[move - space.start])
