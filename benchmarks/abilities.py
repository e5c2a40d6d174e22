"""Trains agents on tasks that need memory, mixed actions, sight or masks. The options are those of learning.py."""

import learning
import tasks  # noqa: F401 (registers them)
from learning import Cell

MEMORY = {"policy_kwargs": {"lstm_hidden_size": 32, "net_arch": [32]}}
REPLAY = {"steps": 15_000, "learning_rate": 1e-3, "batch_size": 128, "train_freq": 4, "gamma": 0.95}
RECALL = {
    "ppo": {"steps": 60_000, "n_envs": 8, "n_steps": 32, "batch_size": 128, "n_epochs": 4, "learning_rate": 3e-3},
    "a2c": {"steps": 200_000, "n_envs": 16, "n_steps": 32, "learning_rate": 3e-3, "ent_coef": 0.01},
    "dqn": REPLAY | {"target_update_interval": 200, "exploration_fraction": 0.5},
    "sac": REPLAY | {"ent_coef": 0.02, "tau": 0.02},
}
TWINS = {"LSTM": {"policy": "MlpLstmPolicy", **MEMORY}, "GRU": {"policy": "MlpGruPolicy", **MEMORY}}
TWINS["no memory"] = {"policy_kwargs": {"net_arch": [32, 32]}}
LONG_RECALL = RECALL["ppo"] | {"steps": 500_000, "n_envs": 32, "n_steps": 41, "batch_size": 656}
LONG_RECALL |= {"gae_lambda": 1.0, "ent_coef": 0.01}
LONG_TWINS = {"LSTM": "lstm", "two-speed": "two_speed"}
SIGHT = {
    "policy": "CnnPolicy",
    "learning_rate": 1e-3,
    "policy_kwargs": {"features_extractor_kwargs": {"features_dim": 128}},
}

CELLS = [
    Cell("recurrentppo", "CartPoleNoVel-v1", 500),
    Cell("recurrentppo", "PendulumNoVel-v1", -218),
    *(
        Cell(algorithm, "CueRecallContinuous-v0" if algorithm == "sac" else "CueRecall-v0", None, name, settings | twin)
        for algorithm, settings in RECALL.items()
        for name, twin in TWINS.items()
    ),
    *(
        Cell(
            "ppo",
            "LongCueRecall-v0",
            None,
            name,
            LONG_RECALL | {"policy_kwargs": MEMORY["policy_kwargs"] | {"memory": kind}},
        )
        for name, kind in LONG_TWINS.items()
    ),
    Cell(
        "ppo",
        "Orders-v0",
        None,
        "",
        {"steps": 100_000, "n_envs": 8, "n_steps": 128, "gamma": 0.5, "learning_rate": 1e-3},
    ),
    Cell("ppo", "Catch-v0", None, "", SIGHT | {"steps": 20_000, "n_envs": 8, "n_steps": 32, "n_epochs": 4}),
    Cell(
        "dqn",
        "Catch-v0",
        None,
        "",
        SIGHT
        | {
            "steps": 12_000,
            "buffer_size": 12_000,
            "target_update_interval": 200,
            "exploration_fraction": 0.5,
            "gamma": 0.9,
        },
    ),
    Cell("maskableppo", "Taxi-v4", None),
]

if __name__ == "__main__":
    learning.main(CELLS)
