"""Learning from data that this script makes.

python benchmarks/demonstrations.py offline [--seed S]    from a mediocre Hopper policy's logs: TD3+BC against cloning
python benchmarks/demonstrations.py rule [--seed S]       from a rule for a battery: how far fine-tuning dips and gets
"""

import argparse
from typing import Any

import numpy as np
import torch
from diagnosis import Battery
from learning import EVALUATION_SEED

import paceline
from paceline.algorithms import ALGORITHMS


def score(policy: Any, env: Any, episodes: int) -> float:
    return paceline.evaluate(policy, env, episodes, seed=EVALUATION_SEED).mean_return


def offline(seed: int, _: list[str]) -> None:
    """The logs are all that a SAC agent did until its returns reached 1,000, which is a third of a good policy's."""
    env, small = "Hopper-v5", {"policy_kwargs": {"net_arch": [128, 128]}, "normalize": True, "seed": seed}
    quick = {"n_envs": 4, "learning_rate": 1e-3, "n_steps": 3, "tau": 0.01, "ent_coef": "auto_0.1"}
    logger = paceline.SAC("MlpPolicy", env, **quick, **small).learn(5000, reset_num_timesteps=False)
    while np.mean([episode["r"] for episode in logger.ep_info_buffer][-20:]) < 1000:
        logger.learn(5000, reset_num_timesteps=False)
    logs, spaces = logger.replay_buffer, {name: getattr(logger, name) for name in ("observation_space", "action_space")}
    print(f"{len(logs):,} transitions. The last policy: {score(logger, env, 20):.0f}.", flush=True)
    agent = paceline.TD3("MlpPolicy", **spaces, learning_rate=3e-4, **small).pretrain(logs)
    print(f"The clone: {score(agent, env, 20):.0f}.", flush=True)
    agent.learn(30_000, eval_env=env, eval_freq=10_000, n_eval_episodes=5)
    print("Along the way:", [round(row["mean_return"]) for row in agent.evaluations])
    print(f"After {agent.num_timesteps:,} updates offline, in {agent.seconds:.0f} s: {score(agent, env, 20):.0f}.")


def buy_low(observations: np.ndarray) -> np.ndarray:
    prices = observations[:, 1:2]
    return np.float32(0.5 * (prices < 0.7) - 0.5 * (prices > 1.3))


def rule(seed: int, only: list[str]) -> None:
    """Each algorithm has its default settings, but for `normalize` and the off-policy ones' sizes."""
    paceline.Sampler(Battery, buy_low, data := [], seed=seed).collect(episodes=200)
    print(f"The rule: {score(buy_low, Battery, 300):.2f}\n| Algorithm | Steps | Clone | Lowest | End | From scratch |")
    small = {"policy_kwargs": {"net_arch": [64, 64]}, "batch_size": 128}
    noise = {"action_noise": paceline.NormalActionNoise(0, 0.1)}
    runs = {
        "ppo": (100_000, {}),
        "a2c": (100_000, {}),
        "trpo": (100_000, {}),
        "sac": (50_000, small),
        "td3": (50_000, small | noise),
    }
    for name, (steps, settings) in ((name, each) for name, each in runs.items() if not only or name in only):
        agent, novice = (
            ALGORITHMS[name]("MlpPolicy", Battery, normalize=True, seed=seed, **settings) for _ in range(2)
        )
        scores = [score(agent.pretrain(data), Battery, 300)]
        while agent.num_timesteps < steps:
            scores.append(score(agent.learn(2048, reset_num_timesteps=False), Battery, 300))
        cells = scores[0], min(scores[1:]), scores[-1], score(novice.learn(steps), Battery, 300)
        print(f"| {name} | {steps:,} | {' | '.join(f'{x:.2f}' for x in cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=(parts := {"offline": offline, "rule": rule}))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", default=[], metavar="ALGORITHM")
    args = parser.parse_args()
    torch.set_num_threads(1)
    parts[args.part](args.seed, args.only)


if __name__ == "__main__":
    main()
