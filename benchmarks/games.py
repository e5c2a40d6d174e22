"""Several agents, on PettingZoo's own envs. Each takes one core.

python benchmarks/games.py spread [--seed S]          MAPPO on simple_spread, and its speed beside SB3's with SuperSuit
python benchmarks/games.py connect_four [--seed S]    five minutes of self-play, and then two matches
"""

import argparse
import functools
import sys
import time
from pathlib import Path
from typing import Any

import torch
from learning import EVALUATION_SEED

import paceline

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import self_play

GAMES, AGENTS = 16, 3
SPREAD = {"n_steps": 50, "batch_size": 600, "n_epochs": 8, "gamma": 0.95, "learning_rate": 2e-3}


def make_spread() -> Any:
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env(N=AGENTS, local_ratio=0.5, max_cycles=25, continuous_actions=True)


def sb3_speed(steps: int = 48_000) -> float:
    import stable_baselines3
    import supersuit

    env = supersuit.pettingzoo_env_to_vec_env_v1(make_spread())
    envs = supersuit.concat_vec_envs_v1(env, GAMES, num_cpus=0, base_class="stable_baselines3")
    model, start = stable_baselines3.PPO("MlpPolicy", envs, **SPREAD), time.process_time()
    return model.learn(steps).num_timesteps / (time.process_time() - start)


def spread(seed: int, steps: int = 1_000_000) -> None:
    """A step is one agent's, so the env takes a third as many."""
    settings = SPREAD | {"learning_rate": paceline.Schedule.linear(SPREAD["learning_rate"]), "normalize": True}
    networks = {"critic_only_keys": ["state"], "net_arch": [128, 128]}
    agent = paceline.PPO("MlpPolicy", make_spread, n_envs=GAMES, policy_kwargs=networks, seed=seed, **settings)
    start = time.process_time()
    speed = agent.learn(steps).num_timesteps / (time.process_time() - start)
    print(f"After {steps:,} steps: {paceline.evaluate(agent, make_spread, 300, seed=EVALUATION_SEED)}")
    print(agent.explain().splitlines()[-1])
    print(f"Steps a second: {speed:,.0f}. SB3 with SuperSuit: {sb3_speed():,.0f}.")


def connect_four(seed: int) -> None:
    agent = self_play.train(300, seed)
    play = functools.partial(paceline.evaluate, agent, self_play.GAME, 1000, seed=EVALUATION_SEED)
    print(f"{agent.num_timesteps:,} moves. {agent.explain().splitlines()[-1]}")
    print(
        f"Against random play: {play(against='random')}\nAgainst takes and blocks: {play(against=self_play.tactician)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=(parts := {"spread": spread, "connect_four": connect_four}))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    parts[args.part](args.seed)


if __name__ == "__main__":
    main()
