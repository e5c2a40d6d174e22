"""Tiny games whose values are known exactly."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo import AECEnv, ParallelEnv


class TurnBased(AECEnv):
    metadata = {"name": "turns", "render_modes": ["ansi"]}
    possible_agents = ["player_0", "player_1"]

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.time = self.possible_agents[:], self.possible_agents[0], 0
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0.0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {} for agent in self.agents}
        self.begin(np.random.default_rng(seed))

    def begin(self, generator):
        pass

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        self._cumulative_rewards[agent], self.time = 0.0, self.time + 1
        self._clear_rewards()
        self.agent_selection = self.agents[1 - self.agents.index(agent)]
        self.move(agent, self.agent_selection, action)
        return self._accumulate_rewards()

    def render(self):
        return f"move {self.time}\n"

    def close(self):
        pass


class Ledger(TurnBased):
    """Player 0 makes moves 1, 2 and 4, and player 1 the others. Move t pays them 10^t and twice that."""

    ORDER = (0, 0, 1, 0, 1, 0)

    def __init__(self, ending="terminations"):
        self.ending, self.screen = ending, np.zeros(2, np.float32)

    def observation_space(self, agent):
        return Box(0, 5, (2,))

    def action_space(self, agent):
        return Discrete(2)

    def observe(self, agent):
        self.screen[:] = self.possible_agents.index(agent), self.time  # one array for all
        return self.screen

    def move(self, agent, other, action):
        self.rewards = {"player_0": 10.0**self.time, "player_1": 2 * 10.0**self.time}
        self.agent_selection = self.agents[self.ORDER[self.time]]
        setattr(self, self.ending, dict.fromkeys(self.agents, self.time == 5))


class Nim(TurnBased):
    """Take one or two stones. Whoever takes the last wins, so a multiple of three is lost for the one to move."""

    def __init__(self, stones=None, masks_in_info=False, render_mode=None):
        self.first, self.masks_in_info, self.render_mode = stones, masks_in_info, render_mode

    def observation_space(self, agent):
        return (
            Discrete(8) if self.masks_in_info else Dict(observation=Discrete(8), action_mask=Box(0, 1, (3,), np.int8))
        )

    def action_space(self, agent):
        return Discrete(3)

    def begin(self, generator):
        self.stones = self.first or int(generator.integers(1, 8))

    def observe(self, agent):
        mask = np.int8([0, self.stones >= 1, self.stones >= 2])
        self.infos[agent] = {"action_mask": mask} if self.masks_in_info else {}
        return self.stones if self.masks_in_info else {"observation": self.stones, "action_mask": mask}

    def move(self, agent, other, action):
        assert 1 <= action <= self.stones
        self.stones -= int(action)
        if not self.stones:
            self.rewards, self.terminations = {agent: 1.0, other: -1.0}, dict.fromkeys(self.agents, True)


def best_nim(stones, action_masks=None):
    return np.maximum(stones % 3, 1)


class Shifts(ParallelEnv):
    """Worker 0 is there for steps 1 to 4 and times out, worker 1 leaves after 2, worker 2 joins for 3 and 4, and worker
    3 never comes. Each step pays worker i the amount i + 1."""

    metadata = {"name": "shifts"}
    possible_agents = [f"worker_{i}" for i in range(4)]

    def observation_space(self, agent):
        return Box(0, 4, (2,))

    def action_space(self, agent):
        return Discrete(2)

    def seen(self, agents):
        return {agent: np.float32([int(agent[-1]), self.time]) for agent in agents}

    def reset(self, seed=None, options=None):
        self.agents, self.time = self.possible_agents[:2], 0
        return self.seen(self.agents), {}

    def step(self, actions):
        assert [*actions] == self.agents
        self.time += 1
        rewards = {agent: int(agent[-1]) + 1 for agent in actions}
        terminated = {agent: agent == "worker_1" and self.time == 2 for agent in actions}
        self.agents = {1: self.agents, 2: ["worker_0", "worker_2"], 3: self.agents, 4: []}[self.time]
        shown = {*self.agents, *(agent for agent in actions if not terminated[agent])}
        return self.seen(shown), rewards, terminated, dict.fromkeys(actions, self.time == 4), {}


class Signals(ParallelEnv):
    """Each agent is paid 1 for naming its own bit, and all are paid a prize that only the state shows."""

    metadata = {"name": "signals", "render_modes": ["ansi"]}
    state_space = Box(-1, 1, (1,))

    def __init__(self, length=1, are_unlike=False, render_mode=None):
        self.length, self.are_unlike, self.render_mode = length, are_unlike, render_mode
        self.possible_agents = ["red_0", "red_1", "blue_0"]

    def observation_space(self, agent):
        return Box(0, 1, (1,))

    def action_space(self, agent):
        return Box(-1, 1, (1,)) if self.are_unlike and agent == "blue_0" else Discrete(2)

    def deal(self):
        self.bits = {agent: np.float32([self.generator.integers(2)]) for agent in self.possible_agents}
        self.prize = self.generator.choice([-1.0, 1.0])
        return self.bits

    def reset(self, seed=None, options=None):
        self.agents, self.time, self.generator = self.possible_agents[:], 0, np.random.default_rng(seed)
        return self.deal(), {}

    def state(self):
        return np.float32([self.prize])

    def step(self, actions):
        rewards = {agent: self.prize + float((np.sum(x) > 0) == self.bits[agent][0]) for agent, x in actions.items()}
        self.time += 1
        self.agents = self.agents if self.time < self.length else []
        return self.deal(), rewards, dict.fromkeys(actions, not self.agents), dict.fromkeys(actions, False), {}

    def render(self):
        return f"step {self.time}\n"
