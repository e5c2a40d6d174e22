"""Trains a fractal agent at the Game of Life, grows it, and scores each column on two sizes of board.

python benchmarks/fractal.py [--out runs/fractal] [--steps 60000] [--seed 0]

It trains for `--steps` before growing, and as many after. The run's folder gets report.html and report.png.
"""

import argparse
import time
from pathlib import Path

import gymnasium as gym

from paceline import PPO, Evaluator, Variant, evaluate, grow
from paceline.experiments import presets
from paceline.policies import RandomPolicy
from paceline.reporting.report import write_report

LIFE = "paceline/GameOfLife-v0"
SIZES = 16, 32
EVALUATIONS, EPISODES, FINAL_EPISODES = 4, 8, 50


def games(count: int, size: int) -> gym.vector.VectorEnv:
    return gym.make_vec(LIFE, count, size=size)


def train(out: Path, steps: int, seed: int) -> PPO:
    settings = presets.find("ppo", LIFE)
    del settings["steps"]
    settings["policy_kwargs"] |= {"levels": 2}
    agent = PPO(settings.pop("policy"), games(settings.pop("n_envs"), SIZES[0]), seed=seed, **settings)
    variants = {f"{size}x{size}": Variant(env=games(EPISODES, size)) for size in SIZES[1:]}
    evaluator = Evaluator(games(EPISODES, SIZES[0]), steps // EVALUATIONS, EPISODES, variants=variants)
    agent.learn(steps, evaluator, out=out)
    return grow(agent).learn(steps, evaluator, reset_num_timesteps=False, out=out)


def print_scores(agent: PPO) -> None:
    players = {"whole": agent.policy, **agent.policy.variants(), "repeats-2": agent.policy.variant("repeats-2")}
    print("| Player |", " | ".join(f"{size}x{size}" for size in SIZES), "|\n" + "|---" * (1 + len(SIZES)) + "|")
    for name, player in {"random": None, **players}.items():
        cells = []
        for size in SIZES:
            env = games(FINAL_EPISODES, size)
            actor = player or RandomPolicy(env.single_observation_space, env.single_action_space)
            result = evaluate(actor, env, FINAL_EPISODES, deterministic=player is not None, seed=0)
            cells.append(f"{result.mean_return:.1f} ± {result.confidence_interval[1] - result.mean_return:.1f}")
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/fractal"))
    parser.add_argument("--steps", type=float, default=60_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    print_scores(train(args.out, int(args.steps), args.seed))
    for name in ("report.html", "report.png"):
        print(write_report(args.out, args.out / name))
    print(f"{time.process_time():.0f} CPU seconds")
