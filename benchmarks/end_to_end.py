"""Training with `compile_env=True`, against RLtools with its own C++ Pendulum, and against SB3 on CartPole.

python benchmarks/end_to_end.py [--turns 5] [--only WORD]

It needs: pip install "rltools[mkl]". Each library has a process of its own, and they take turns.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

RLTOOLS_PENDULUM = """#include <rl_tools/rl/environments/pendulum/operations_cpu.h>
namespace envs = rl_tools::rl::environments;
template <typename T, typename TI>
using ENVIRONMENT_FACTORY = envs::Pendulum<envs::pendulum::Specification<T, TI>>;
"""


class Case(NamedTuple):
    algorithm: str
    env: str
    n_envs: int
    settings: dict[str, Any]
    window: int
    """Steps in one turn."""
    peer: str | None
    threads: int = 1


def pendulum(n_envs: int, n_steps: int, batch_size: int, n_epochs: int, window: int, **more: Any) -> Case:
    settings = {"n_steps": n_steps, "batch_size": batch_size, "n_epochs": n_epochs}
    return Case("PPO", "Pendulum-v1", n_envs, settings, window, **{"peer": "rltools"} | more)


CASES = {
    "PPO, Pendulum (1, 2048, 64, 10)": pendulum(1, 2048, 64, 10, 2**16),
    "PPO, Pendulum (8, 256, 256, 10)": pendulum(8, 256, 256, 10, 2**16),
    "PPO, Pendulum (256, 64, 512, 1)": pendulum(256, 64, 512, 1, 2**20),
    "The same on two threads": pendulum(256, 64, 512, 1, 2**20, peer=None, threads=2),
    "PPO, one CartPole": Case("PPO", "CartPole-v1", 1, {}, 2**16, "sb3"),
    "DQN, one CartPole, 64x64": Case("DQN", "CartPole-v1", 1, {"policy_kwargs": {"net_arch": [64, 64]}}, 2**16, "sb3"),
}
SHARES = {"compiled": 1, "python": 1 / 4, "sb3": 1 / 32}
"""Of a window, so that the slower ones' turns don't take far longer."""


def make_rltools(case: Case) -> Callable[[], int]:
    import rltools

    folder = Path(tempfile.gettempdir(), "rltools-pendulum")
    folder.mkdir(exist_ok=True)
    (folder / "environment.h").write_text(RLTOOLS_PENDULUM)
    n_steps, batch_size, n_epochs = case.settings.values()
    sizes = {"N_ENVIRONMENTS": case.n_envs, "ON_POLICY_RUNNER_STEPS_PER_ENV": n_steps, "BATCH_SIZE": batch_size}
    options = {"N_EPOCHS": n_epochs, "EPISODE_STEP_LIMIT": 200, "STEP_LIMIT": 10**6, "OPTIMIZER_ALPHA": 3e-4}
    options |= {"INITIAL_ACTION_STD": 1.0, "ACTION_ENTROPY_COEFFICIENT": 0.0, "interface_name": f"envs{case.n_envs}"}
    state = rltools.PPO({"path": str(folder)}, enable_evaluation=False, **sizes, **options).State(0)

    def turn() -> int:
        for _ in range(case.window // (case.n_envs * n_steps)):
            state.step()
        return case.window

    return turn


def make_agent(case: Case, library: str) -> Callable[[], int]:
    import torch

    torch.set_num_threads(case.threads)
    relu = {"policy_kwargs": {"activation_fn": torch.nn.ReLU}} if case.env == "Pendulum-v1" else {}
    if library == "sb3":
        import stable_baselines3

        agent = getattr(stable_baselines3, case.algorithm)("MlpPolicy", case.env, seed=0, **case.settings)
    else:
        import paceline

        options = {"n_envs": case.n_envs, "compile_env": library == "compiled", **case.settings, **relu}
        agent = getattr(paceline, case.algorithm)("MlpPolicy", case.env, seed=0, **options)

    def turn() -> int:
        before = agent.num_timesteps
        agent.learn(
            int(case.window * SHARES[library]),
            reset_num_timesteps=False,
        )
        return agent.num_timesteps - before

    return turn


def serve(name: str, library: str) -> None:
    """Answers each line with the microseconds that a step took in one more turn."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    turn = make_rltools(CASES[name]) if library == "rltools" else make_agent(CASES[name], library)
    for _ in sys.stdin:
        start = time.perf_counter()
        steps = turn()
        print((time.perf_counter() - start) / steps * 1e6, file=replies)


def compare(name: str, turns: int) -> str:
    case = CASES[name]
    environment = os.environ | {"MKL_NUM_THREADS": str(case.threads), "OMP_NUM_THREADS": str(case.threads)}
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": environment}
    libraries = [*filter(None, ("compiled", "python", case.peer))]
    servers = [subprocess.Popen([sys.executable, __file__, "--serve", name, each], **pipes) for each in libraries]

    def turn(server: Any) -> float:
        print(file=server.stdin, flush=True)
        return float(server.stdout.readline())

    rounds = [[turn(server) for server in servers] for _ in range(turns + 1)][1:]  # after a warm-up
    for server in servers:
        server.communicate()
    ours, python, *peer = (statistics.median(column) for column in zip(*rounds, strict=True))
    against = [f"{case.peer}: {each:.2f} | **{each / ours:.2f}x**" for each in peer] or [" | "]
    return f"| {name} | {python:.2f} | {ours:.2f} | {against[0]} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--only", default="")
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(*options.serve)
    print("| Case | Python env, µs | Compiled, µs | Peer, µs | Times as fast |\n|---|--:|--:|--:|--:|")
    for name in CASES:
        if options.only in name:
            print(compare(name, options.turns), flush=True)
    return None


if __name__ == "__main__":
    main()
