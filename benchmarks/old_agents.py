"""Scores trained agents of Stable-Baselines 2 and 3 in Paceline, beside their published returns.

    python benchmarks/old_agents.py FOLDER [--episodes 200]

FOLDER holds sb3/ALGO-ENV/ from DLR-RM/rl-trained-agents, and sb2/ALGO-ENV/ from araffin/rl-baselines-zoo.
Each agent is opened as `paceline evaluate` opens it. z is the difference from the published mean in
standard errors of that difference. The exit status is 1 if any agent is more than 3 below.
"""

import argparse
import math
import sys
import warnings
from pathlib import Path

import paceline
from paceline.envs import make_envs
from paceline.experiments import opening

# Mean, standard deviation and episodes, from benchmark.md of DLR-RM/rl-baselines3-zoo and araffin/rl-baselines-zoo.
PUBLISHED = {
    "sb3/a2c-CartPole-v1": (500.0, 0.0, 300),
    "sb3/a2c-Pendulum-v1": (-162.965, 103.210, 750),
    "sb3/ddpg-Pendulum-v1": (-152.099, 94.282, 750),
    "sb3/dqn-MountainCar-v0": (-100.849, 9.925, 1487),
    "sb3/ppo-Acrobot-v1": (-73.506, 18.201, 2013),
    "sb3/ppo-CartPole-v1": (500.0, 0.0, 300),
    "sb3/ppo-MountainCarContinuous-v0": (88.343, 2.572, 633),
    "sb3/ppo-Pendulum-v1": (-172.225, 104.159, 750),
    "sb3/qrdqn-CartPole-v1": (500.0, 0.0, 300),
    "sb3/sac-MountainCarContinuous-v0": (94.679, 1.134, 1443),
    "sb3/sac-Pendulum-v1": (-156.995, 88.714, 750),
    "sb3/tqc-Pendulum-v1": (-151.340, 87.893, 750),
    "sb3/trpo-Pendulum-v1": (-174.631, 127.577, 750),
    "sb2/acktr-MountainCarContinuous-v0": (93.779, 0.115, 2265),
    "sb2/dqn-CartPole-v1": (500.0, 0.0, 300),
    "sb2/ppo2-Acrobot-v1": (-85.137, 26.272, 1741),
    "sb2/ppo2-CartPole-v1": (500.0, 0.0, 300),
    "sb2/sac-Pendulum-v0": (-159.669, 86.665, 750),
    "sb2/td3-Pendulum-v0": (-148.985, 84.155, 750),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--episodes", type=int, default=200)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| Agent | Paceline | Published | z |\n|---|---|---|---|")
    worst = 0.0
    for run in sorted(each for each in arguments.folder.glob("sb[23]/*") if each.is_dir()):
        name = run.relative_to(arguments.folder).as_posix()
        file, policy = opening.open_policy(run)
        envs = make_envs(opening.env_id_for(file, None), 10)
        result = paceline.evaluate(policy, envs, arguments.episodes, seed=0)
        row = f"| {name} | {result.mean_return:.1f} ± {result.std_return:.1f} |"
        if name not in PUBLISHED:
            print(f"{row} | |", flush=True)
            continue
        mean, deviation, episodes = PUBLISHED[name]
        error = math.hypot(result.std_return / math.sqrt(arguments.episodes), deviation / math.sqrt(episodes))
        z = (result.mean_return - mean) / max(error, 1e-9)
        worst = min(worst, z)
        print(f"{row} {mean:.1f} ± {deviation:.1f} | {z:+.1f} |", flush=True)
    sys.exit(worst < -3)


if __name__ == "__main__":
    main()
