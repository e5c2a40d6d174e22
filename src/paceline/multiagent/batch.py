"""Games as a batch of envs, with a lane for each seat that learns.

In a parallel game each agent has a lane, which idles while that agent is away. In a turn-based game the learner has
one seat, and a step lasts from its move to its next turn. Players make the other seats' moves within that step.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import Space, spaces

from paceline import engine
from paceline.envs.game import STATE, Game, Sight, with_state
from paceline.envs.protocol import Envs, write_part
from paceline.envs.recipe import recipe_of
from paceline.envs.views import View
from paceline.errors import EnvError, SettingError, SpaceError
from paceline.multiagent.others import Others
from paceline.multiagent.players import Player
from paceline.multiagent.table import Table
from paceline.spaces import Layout, Tree, map_tree

_MOST_UNATTENDED_STEPS = 100_000


class GameEnvs(Envs):
    company: Others

    def __init__(self, envs: Sequence[gym.Env], members: list[Any] | None = None) -> None:
        """`members` are the agents that share the learner's policy: by default, all."""
        games: list[Any] = [env.unwrapped for env in envs]
        first: Game = games[0]
        name, members = first.spec.id if first.spec else first.name, members or first.agents
        _require_alike(name, games, members)
        width = 1 if first.is_turn_based else len(members)
        super().__init__(len(envs) * width, *first.spaces[members[0]], name)
        self.envs, self.copies, self.company = list(envs), len(envs), Others(first, members)
        self.recipe = recipe_of(envs[0]) if members == first.agents else None
        self._tables = [Table(env, i, range(i * width, (i + 1) * width), self.company) for i, env in enumerate(envs)]
        self._shown = [(self.observation_layout, self.observation, self.next_observation)]
        """For the observation, and for the state if that is shown too: its layout and its two sets of arrays."""
        self._masks: list[Any] = [None] * self.num_envs
        self._finals: list[Any] = [None] * self.num_envs
        """What each lane's last move led to."""

    def _started_game(self) -> Game:
        """An env may show neither its masks nor its state before a reset."""
        if not (game := self._tables[0].game).returns:
            game.reset()
        return game

    @property
    def has_masks(self) -> bool:
        return any(sight.mask is not None for sight, *_ in self._started_game().outcomes.values())

    def fitted_to(self, observation_space: Space) -> Envs:
        has_state = [
            isinstance(x, spaces.Dict) and STATE in x.spaces for x in (observation_space, self.observation_space)
        ]
        return self.with_state() if has_state == [True, False] else self

    def with_state(self) -> Envs:
        if (space := self._started_game().state_space()) is None:
            raise SpaceError(f'{self.name} has no state() to give as "state". Leave that out of critic_only_keys.')
        if len(self._shown) == 1:
            layout = Layout(space, STATE)
            self._shown.append((layout, layout.lowest(self.num_envs), layout.lowest(self.num_envs)))
            for table in self._tables:
                table.game.shows_state = True
        view = View(self, spaces.Dict([*with_state(self.observation_space, space).items()]))
        view.observation, view.next_observation = map(with_state, self._shown[0][1:], self._shown[1][1:])
        return view

    def _reset(self, seed: int | None) -> None:
        if seed is not None:
            self.company.generator.load_state_dict(engine.Generator(seed).state_dict())
        for table in self._tables:
            table.unattended = 0
            table.restart(None if seed is None else seed + table.number)
        self._play_on(self._tables, {})
        for layout, current, following in self._shown:
            layout.copy(following, current)

    def step(self, action: Tree) -> list[int]:
        np.logical_not(self.only_resetting, self.stepped)
        self.reward[:] = self.terminated[:] = self.truncated[:] = 0
        action, moves = map_tree(np.copy, action), {}
        for table in self._tables:
            lanes = {agent: lane for agent, lane in table.lane_of.items() if agent in table.game.due}
            moves[table] = {agent: map_tree(lambda part: part[lane], action) for agent, lane in lanes.items()}  # noqa: B023
            table.waiting, table.unattended = {*lanes}, 0
        self._play_on(self._tables, moves)
        if rivals := self.company.rivals:
            rivals.advance(int(self.stepped.sum()), {table.rival for table in self._tables})
        return np.flatnonzero(self.terminated | self.truncated).tolist()

    def _play_on(self, tables: list[Table], moves: dict[Table, dict[Any, Tree]]) -> None:
        """Until the learner must move at each table. `moves` are its own."""
        while tables := [table for table in tables if table in moves or not self._settle(table)]:
            seats: dict[Player, list[tuple[Table, Any]]] = defaultdict(list)
            for table in tables:
                for agent in (agent for agent in table.game.due if agent not in table.lane_of):
                    seats[table.player_of(agent)].append((table, agent))
            for player, own in seats.items():
                sights = [table.game.due[agent] for table, agent in own]
                actions = player.move(sights, [table.memories.setdefault(agent, {}) for table, agent in own])
                for (table, agent), action in zip(own, actions, strict=True):
                    moves.setdefault(table, {})[agent] = action
            for table in tables:
                table.play(moves.pop(table))
                self._take_outcomes(table)

    def _take_outcomes(self, table: Table) -> None:
        outcomes = table.game.outcomes
        for agent in table.waiting & outcomes.keys():
            lane = table.lane_of[agent]
            sight, self.reward[lane], self.terminated[lane], self.truncated[lane] = outcomes[agent]
            self._finals[lane] = sight._replace(mask=copy.deepcopy(sight.mask)) if self.truncated[lane] else sight
            if sight.observation is not None:
                self._show(sight, lane, is_next=True)
        table.waiting -= outcomes.keys()

    def _settle(self, table: Table) -> bool:
        """Starts a new game if one is over. Gives whether it is the learner's move, and then shows it the game."""
        game, table.unattended = table.game, table.unattended + 1
        while not game.due or game.steps >= self.company.longest_game:
            table.finish()
            self.truncated[[table.lane_of[agent] for agent in table.waiting]] = True
            table.deal()
            if not game.due:
                raise EnvError(f"{self.name} has no agent after a reset. Set its agents there.")
        if table.unattended > _MOST_UNATTENDED_STEPS:
            raise EnvError(f"{self.name} gave the learner no move in {_MOST_UNATTENDED_STEPS:,} steps. End it sooner.")
        sights = {lane: game.due[agent] for agent, lane in table.lane_of.items() if agent in game.due}
        for lane in table.lanes if sights else ():
            sight = sights.get(lane) or next(iter(sights.values()))  # a normaliser counts idle lanes too
            self._show(sight, lane, is_next=False)
            self._masks[lane], self.only_resetting[lane] = sight.mask, lane not in sights
        return bool(sights)

    def _show(self, sight: Sight, lane: int, is_next: bool) -> None:
        for (layout, *targets), value in zip(self._shown, (sight.observation, sight.state), strict=False):
            parts = zip(layout.leaves, layout.flatten(targets[is_next]), layout.flatten(value), strict=True)
            for name, array, part in parts:
                is_plain = type(part) is np.ndarray and (part.dtype, part.shape) == (array.dtype, array.shape[1:])
                if is_plain and name not in layout.categories:
                    array[lane] = part
                else:
                    write_part(layout, self.name, name, array, lane, part)

    def info(self, index: int) -> dict[str, Any]:
        return self._finals[index].info if self._finals[index] else {}

    def action_masks(self) -> list[Any]:
        return self._masks

    def final_action_mask(self, index: int) -> Any:
        return self._finals[index] and self._finals[index].mask

    def method(self, name: str) -> Callable[..., Any] | None:
        return getattr(self._tables[0].game.env, name, None) if name != "action_masks" else None

    def identities(self) -> set[int]:
        return {id(table.game.env.unwrapped) for table in self._tables}

    def snapshot(self) -> list[Any]:
        """A table's state stands in the place of its first lane."""
        states: list[Any] = [None] * self.num_envs
        for table in self._tables:
            states[table.lanes[0]] = table.state_dict() | {"observation": self._seen_at(table)}
        states[0]["players"] = self.company.generator.state_dict()
        return states

    def _seen_at(self, table: Table) -> list[np.ndarray]:
        return [part[table.lanes] for part in self.observation_layout.flatten(self.observation)]

    def restore(self, states: list[Any]) -> list[bool]:
        self.company.generator.load_state_dict(map_tree(torch.as_tensor, states[0]["players"]))
        repeated = []
        for table in self._tables:
            state = states[table.lanes[0]]
            is_same = table.repeat(state) and self._settle(table)
            is_same = is_same and all(map(np.array_equal, self._seen_at(table), state["observation"]))
            if not is_same:
                table.rewind(state)
                table.deal()
                self._play_on([table], {})
            repeated += [is_same] * len(table.lanes)
        return repeated

    def close(self) -> None:
        for env in self.envs:
            env.close()


def _require_alike(name: str, games: list[Any], members: list[Any]) -> None:
    first = games[0]
    if not all(isinstance(each, Game) and each.spaces == first.spaces for each in games):
        raise EnvError(f"A batch of {name} can hold only copies of that game.")
    if len({id(each.env.unwrapped) for each in games}) < len(games):
        raise EnvError(f"The same {name} object is in the batch twice. The factory must make a new env each time.")
    for agent in (each for each in members if first.spaces[each] != first.spaces[members[0]]):
        raise SettingError(
            f"{members[0]} and {agent} of {name} have different spaces, so they can't share a policy. "
            "Give each kind a learner of its own, with paceline.Lineup."
        )
