"""Learns Connect Four by self-play for a minute, and then meets two players.

python examples/self_play.py
"""

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn

import paceline

GAME = "classic/connect_four-v3"
ROWS, COLUMNS = 6, 7
LINES = np.array(
    [
        [(row + i * down) * COLUMNS + column + i * right for i in range(4)]
        for down, right in [(0, 1), (1, 0), (1, 1), (1, -1)]
        for row in range(ROWS - 3 * down)
        for column in range(COLUMNS)
        if 0 <= column + 3 * right < COLUMNS
    ]
)


def tactician(boards: np.ndarray, action_masks: np.ndarray) -> np.ndarray:
    """Wins if it can, blocks if it must, and else moves at random. A board's first plane has its own pieces."""
    landing = (ROWS - 1 - boards.sum(axis=(1, 3))) * COLUMNS + np.arange(COLUMNS)
    is_on_line = (landing[:, :, None, None] == LINES).any(axis=3)
    has_three = boards.reshape(len(boards), -1, 2)[:, LINES].sum(axis=2) == 3
    completes = (is_on_line[..., None] & has_three[:, None]).any(axis=2)
    return np.argmax(action_masks * (1 + completes @ [4, 2] + np.random.random(action_masks.shape)), axis=1)


class Columns(paceline.BaseFeaturesExtractor):
    """One small network looks at each column in turn, through a window around the cell where a piece would land."""

    def __init__(self, space: object, width: int = 64, outputs: int = 8) -> None:
        super().__init__(space, COLUMNS * outputs)
        cells = np.pad(
            np.arange(ROWS * COLUMNS).reshape(ROWS, COLUMNS), [(5, 3), (3, 3)], constant_values=ROWS * COLUMNS
        )
        self.register_buffer("windows", torch.tensor(sliding_window_view(cells, (8, 7)).reshape(-1, 56)))
        self.network = nn.Sequential(
            nn.Linear(3 * 56, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, outputs)
        )

    def forward(self, boards: Tensor) -> Tensor:
        empty, count = 1 - boards.sum(dim=3, keepdim=True), len(boards)
        cells = torch.cat([torch.cat([boards, empty], dim=3).flatten(1, 2), boards.new_zeros(count, 1, 3)], dim=1)
        landing = COLUMNS * empty.sum(dim=(1, 3)).long() + torch.arange(COLUMNS)
        places = self.windows.index_select(0, landing.ravel()).view(count, -1, 1).expand(-1, -1, 3)
        return self.network(cells.gather(1, places).view(count * COLUMNS, -1)).view(count, -1)


def train(seconds: float, seed: int = 0) -> paceline.PPO:
    agent = paceline.PPO(
        "MlpPolicy",
        GAME,
        self_play=True,
        n_envs=64,
        n_steps=16,
        batch_size=128,
        n_epochs=8,
        gamma=0.7,
        gae_lambda=0.3,
        ent_coef=0.03,
        learning_rate=paceline.Schedule.linear(3e-3),
        policy_kwargs={
            "features_extractor_class": Columns,
            "net_arch": {"pi": [], "vf": [64]},
            "activation_fn": nn.ReLU,
        },
        seed=seed,
    )
    return agent.learn(total_seconds=seconds)


def main(seconds: float = 60, episodes: int = 200) -> None:
    agent = train(seconds)
    print("Against random play:", paceline.evaluate(agent, GAME, episodes, against="random"))
    print("Against the tactician:", paceline.evaluate(agent, GAME, episodes, against=tactician))


if __name__ == "__main__":
    main()
