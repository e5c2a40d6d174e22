"""Masked self-play of tic-tac-toe. As is usual, the adapter is both a PettingZoo wrapper and a Gymnasium env."""

from typing import Any

import gymnasium as gym
import numpy as np
from pettingzoo.classic import tictactoe_v3
from pettingzoo.utils import BaseWrapper
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.wrappers import ActionMasker


class TakingTurns(BaseWrapper, gym.Env):
    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, ...]:
        super().reset(seed, options)
        self.observation_space = self.env.observation_space(self.agent_selection)["observation"]
        self.action_space = self.env.action_space(self.agent_selection)
        return self.observe(self.agent_selection)["observation"], {}

    def step(self, action: int) -> tuple[Any, ...]:
        mover = self.agent_selection
        super().step(action)
        board = self.observe(self.agent_selection)["observation"]
        return board, self.rewards[mover], self.terminations[mover], self.truncations[mover], {}


game = TakingTurns(tictactoe_v3.env())
game.reset(seed=0)
env = ActionMasker(game, lambda game: game.observe(game.agent_selection)["action_mask"])
model = MaskablePPO(MaskableActorCriticPolicy, env, seed=0).learn(20_000)

rng, wins = np.random.default_rng(0), 0
for _ in range(200):
    board, ended, is_ours = game.reset()[0], False, False
    while not ended:
        mask, is_ours = env.action_masks(), not is_ours
        best = model.predict(board, action_masks=mask, deterministic=True)[0]
        move = best if is_ours else rng.choice(np.flatnonzero(mask))
        board, reward, ended, *_ = game.step(int(move))
    assert reward >= 0, "a move was illegal"
    wins += is_ours and reward > 0
print(f"result: wins {wins / 200:.0%} against random moves")
