"""A learner for each kind of agent in one game."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from paceline import algorithms  # noqa: F401 (a file's algorithm is found among those already defined)
from paceline.envs.game import Game
from paceline.envs.making import make_one
from paceline.errors import EnvError, FileError, SettingError, suggest
from paceline.multiagent.batch import GameEnvs
from paceline.multiagent.others import kind_of
from paceline.multiagent.players import Manner
from paceline.spaces import Tree
from paceline.training import Agent, Callback, Evaluation, OffPolicyAgent, evaluate
from paceline.training.callbacks.base import as_list
from paceline.training.kinds import MAX_ENVS, Whole
from paceline.training.settings import convert

_TURN_IS_OVER = "it was another learner's turn"


class _Turn(Callback[Agent]):
    def __init__(self, interval: int) -> None:
        self.interval = interval

    def on_interval(self, agent: Agent) -> None:
        agent.stop(agent.stop_reason or _TURN_IS_OVER)


class Lineup(Mapping[str, Agent]):
    """Ordinary agents, by name, that learn by turns. Each has games of its own, in which the others act as they are.

    Args:
        env: An id or a function that makes the game.
        learners: For an agent's name, such as "listener_0", or a kind, such as "listener": a function that makes an
            agent from the envs that it is given.
        n_envs: Games for each learner.
    """

    def __init__(
        self, env: str | Callable[[], Any], learners: Mapping[str, Callable[..., Agent]], n_envs: int = 1
    ) -> None:
        self._env, n_envs = env, convert("n_envs", n_envs, Whole(1, MAX_ENVS))
        with contextlib.closing(self._make_game()) as game:
            self._names = {x: str(x) if str(x) in learners else kind_of(x) for x in game.agents}
        for name in learners.keys() - self._names.values():
            raise SettingError(f"No agent of {game.name} goes by {name!r}. {suggest(name, self._names.values())}")
        for agent in (agent for agent, name in self._names.items() if name not in learners):
            raise SettingError(f"{agent} has no learner. Give one for it, or for {kind_of(agent)!r}.")
        self._envs = {name: self._envs_for(name, n_envs) for name in learners}
        self._agents = {name: learners[name](self._envs[name]) for name in dict.fromkeys(self._names.values())}

    def __getitem__(self, name: str) -> Agent:
        """Also by the name of one of its agents."""
        return self._agents[self._names.get(name, name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._agents)

    def __len__(self) -> int:
        return len(self._agents)

    def _make_game(self) -> Any:
        if not (isinstance(self._env, str) or callable(self._env)):
            raise EnvError("Each learner needs games of its own. Pass an id, or a function that makes the game.")
        if not isinstance((env := make_one(self._env)).unwrapped, Game):
            raise EnvError(f"A Lineup needs a PettingZoo game, not {env!r:.100}.")
        return env.unwrapped

    def _envs_for(self, name: str, count: int) -> GameEnvs:
        members = [agent for agent, its in self._names.items() if its == name]
        return GameEnvs([self._make_game() for _ in range(count)], members)

    def _seat_others(self, envs: GameEnvs, deterministic: bool) -> None:
        others, players = envs.company, {}
        for agent in others.strangers:
            if (name := self._names[agent]) not in players:
                manner = Manner(deterministic, eager=self[name].engine == "eager")  # type: ignore[attr-defined]
                players[name] = others.player(self[name], manner, agent)
            others.strangers[agent] = players[name]

    def learn(self, total_timesteps: float, turn: int = 2048, reset_num_timesteps: bool = True, **options: Any) -> Self:
        """Each learner takes `total_timesteps` steps, `turn` at a time. `options` go to its `learn`.

        A callback that stops one learner stops all.
        """
        for name in options.keys() & {"out", "total_episodes", "total_seconds"}:
            raise SettingError(f"A Lineup's learn takes no {name}. Give it steps, and call save between calls.")
        callbacks = [*as_list(options.pop("callback", None)), _Turn(convert("turn", turn, Whole(1)))]
        for envs in self._envs.values():
            self._seat_others(envs, deterministic=False)
        waiting = dict(self._agents)
        budget: dict[str, Any] = {"total_timesteps": total_timesteps, "reset_num_timesteps": reset_num_timesteps}
        while waiting:
            for name, agent in [*waiting.items()]:
                agent.learn(callback=callbacks, **budget, **options)
                if agent.stop_reason not in (None, _TURN_IS_OVER):
                    return self
                if not agent.stop_reason:
                    del waiting[name]
            budget = {"reset_num_timesteps": False}
        return self

    def predict(self, agent: Any, observation: Tree, *more: Any, **options: Any) -> tuple[Any, Any]:
        """As `Agent.predict` of that agent's learner."""
        return self[agent].predict(observation, *more, **options)

    def evaluate(self, episodes: int = 10, deterministic: bool = True, **options: Any) -> dict[str, Evaluation]:
        """For each learner, the mean return of its agents. `options` go to `paceline.evaluate`."""
        results = {}
        for name, agent in self._agents.items():
            with contextlib.closing(self._envs_for(name, 1)) as envs:
                self._seat_others(envs, deterministic)
                results[name] = evaluate(agent, envs, episodes, deterministic=deterministic, **options)
        return results

    def save(self, folder: str | os.PathLike[str]) -> None:
        """A model file for each learner, and its replay if it has one."""
        for name, agent in self._agents.items():
            agent.save(Path(folder, f"{name}.zip"))
            if isinstance(agent, OffPolicyAgent):
                agent.save_replay_buffer(Path(folder, f"{name}.replay"))

    @classmethod
    def load(cls, folder: str | os.PathLike[str], env: str | Callable[[], Any], n_envs: int = 1) -> Self:
        def opener(file: Path) -> Callable[[GameEnvs], Agent]:
            def open_agent(envs: GameEnvs) -> Agent:
                agent = Agent.load(file, envs)
                if isinstance(agent, OffPolicyAgent):
                    agent.load_replay_buffer(file.with_suffix(".replay"))
                return agent

            return open_agent

        if not (files := sorted(Path(folder).glob("*.zip"))):
            raise FileError(f"{folder} holds no model file. Give a folder that Lineup.save has written.")
        return cls(env, {file.stem: opener(file) for file in files}, n_envs)
