"""Trains the presets and sets their returns beside the published ones.

    python benchmarks/learning.py                 train whatever is missing, then print the table
    python benchmarks/learning.py --only ppo/Hop  only the cells whose algorithm/env holds this text
    python benchmarks/learning.py --sb3 [SEEDS]   train SB3 too, where our median is over 10% worse
    python benchmarks/learning.py --seeds 12      so many seeds for each cell, where three can't tell
    python benchmarks/learning.py --report        train nothing; with --plot FILE, draw the curves

Each run uses one core and leaves one file in --out, so the command can be stopped and started
again, and several copies can share the work.
"""

import argparse
import importlib
import itertools
import json
import re
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import gymnasium
import numpy as np
import torch

import paceline
from paceline.algorithms import ALGORITHMS as ALL_ALGORITHMS
from paceline.archive import atomic_writer
from paceline.experiments.runs import Run

EVALUATION_EPISODES, EVALUATION_SEED, CURVE_POINTS = 100, 12345, 50
ALGORITHMS = ["a2c", "ppo", "trpo", "dqn", "qrdqn", "ddpg", "td3", "sac", "tqc"]
# From benchmark.md of RL Baselines3 Zoo: one run each, on older versions of the envs.
PUBLISHED = {
    "CartPole-v1": [500, 500, 500, 500, 500, None, None, None, None],
    "Acrobot-v1": [-83, -74, -83, -77, -69, None, None, None, None],
    "MountainCar-v0": [-111, -110, -107, -101, -106, None, None, None, None],
    "Pendulum-v1": [-163, -172, -175, None, None, -152, -152, -157, -151],
    "MountainCarContinuous-v0": [91, 88, 93, None, None, 94, 94, 95, 64],
    "LunarLander-v3": [156, 242, 133, 154, 70, None, None, None, None],
    "HalfCheetah-v5": [3041, 5819, 1785, None, None, None, 9656, 9535, 12090],
    "Hopper-v5": [733, 2410, 3618, None, None, None, 3606, 2326, 3754],
}
# Over five minutes a run. They are trained only if --only names them.
LONG = {f"{name}/MountainCarContinuous-v0" for name in ("ddpg", "td3", "tqc")} | {"qrdqn/LunarLander-v3"}
LONG |= {f"{name}/{env}" for name in ("td3", "sac", "tqc") for env in ("HalfCheetah-v5", "Hopper-v5")}
LONG |= {"td7/HalfCheetah-v5 300k"}

ZOO_HOPPER = {
    "n_steps": 512,
    "batch_size": 32,
    "n_epochs": 5,
    "learning_rate": 9.80828e-5,
    "gamma": 0.999,
    "gae_lambda": 0.99,
    "ent_coef": 0.00229519,
    "vf_coef": 0.835671,
    "max_grad_norm": 0.7,
    "policy_kwargs": {"net_arch": [256, 256], "activation_fn": torch.nn.ReLU, "log_std_init": -2, "ortho_init": False},
}


class Cell(NamedTuple):
    algorithm: str
    env: str
    published: float | None
    variant: str = ""
    settings: dict[str, Any] = {}  # noqa: RUF012
    seeds: int = 3

    @property
    def name(self) -> str:
        return f"{self.algorithm}/{self.env} {self.variant}".strip()

    def file(self, folder: Path, library: str, seed: int) -> Path:
        return folder / re.sub("[/: ]", "_", f"{library} {self.name} {seed}.json")

    def results(self, folder: Path, library: str = "paceline") -> list[dict[str, Any]]:
        """Of all the seeds that have been trained."""
        files = (self.file(folder, library, seed) for seed in itertools.count())
        return [json.loads(file.read_text()) for file in itertools.takewhile(Path.exists, files)]


CELLS = [
    *(
        Cell(algorithm, env, published)
        for env, row in PUBLISHED.items()
        for algorithm, published in zip(ALGORITHMS, row, strict=True)
        if published is not None
    ),
    Cell("ppo", "Hopper-v5", 2410, "Zoo's settings", ZOO_HOPPER),
    Cell("sac", "HalfCheetah-v5", None, "300k", {"steps": 300_000}, seeds=1),
    Cell("sac", "CartPole-v1", None, "discrete"),
    Cell("td7", "HalfCheetah-v5", 15031, "300k", {"steps": 300_000, "buffer_size": 300_000}, seeds=1),
    Cell("pqn", "CartPole-v1", 495),
    Cell("pqn", "Acrobot-v1", -96),
    Cell("pqn", "MinAtar/Breakout-v1", None, "", {"compile_env": True}, seeds=1),
    Cell("crossq", "Pendulum-v1", None, "narrow", {"steps": 8000, "policy_kwargs": {"net_arch": [128, 128]}}),
    Cell("droq", "Pendulum-v1", None),
    Cell("dqn", "paceline/BitFlipping-v0", None, "hindsight"),
    Cell("dqn", "paceline/BitFlipping-v0", None, "plain replay", {"replay_buffer_class": None}),
    Cell("tqc", "gymnasium_robotics:FetchReach-v4", -1.7, "hindsight"),
]


class Episodes(paceline.Callback):
    def __init__(self) -> None:
        self.rows: list[tuple[int, float]] = []

    def on_episode_end(self, agent: paceline.Agent, episode: Any) -> None:
        self.rows.append((agent.num_timesteps, episode.total_reward))


def train(cell: Cell, library: str, seed: int) -> dict[str, Any]:
    run = Run(cell.algorithm, cell.env, seed=seed, settings=cell.settings)
    agent, episodes, start = run.make_agent(), Episodes(), time.process_time()
    if library == "sb3":
        from peers import Sb3Policy, sb3_twin

        policy: Any = Sb3Policy(sb3_twin(agent, cell.env).learn(run.steps))
    else:
        policy = agent.learn(run.steps, episodes)
    seconds = time.process_time() - start
    result = paceline.evaluate(
        policy, run.plan().for_evaluation().make(), EVALUATION_EPISODES, seed=EVALUATION_SEED
    ).summary()
    ends, returns = np.array(episodes.rows).reshape(-1, 2).T
    bins = np.minimum(ends * CURVE_POINTS // run.steps, CURVE_POINTS - 1)
    curve = [((b + 1) * run.steps / CURVE_POINTS, returns[bins == b].mean()) for b in np.unique(bins)]
    return result | {"steps": run.steps, "cpu_seconds": seconds, "curve": curve}


def train_missing(cell: Cell, library: str, folder: Path, seeds: int) -> None:
    try:
        if cell.env.startswith("MinAtar/") and cell.env not in gymnasium.registry:
            importlib.import_module("minatar.gym").register_envs()
        Run(cell.algorithm, cell.env).plan().for_evaluation().make().reset()
    except Exception as error:
        print(f"{cell.name}: skipped, since the env doesn't run here ({error!r:.150})")
        return
    for seed in range(min(cell.seeds, seeds)):
        file = cell.file(folder, library, seed)
        try:
            with filelock.FileLock(f"{file}.lock", blocking=False):
                if not file.exists():
                    result = train(cell, library, seed)
                    with atomic_writer(file) as stream:
                        stream.write(json.dumps(result).encode())
                    took = f"{result['cpu_seconds']:.0f} s"
                    print(f"{library} {cell.name} seed {seed}: {result['mean_return']:.1f} in {took}", flush=True)
        except filelock.Timeout:
            continue


def median(results: list[dict[str, Any]], key: str = "mean_return") -> float:
    return statistics.median(result[key] for result in results)


def falls_short(cell: Cell, folder: Path) -> bool:
    results = cell.results(folder)
    return bool(results and cell.published and median(results) < cell.published - 0.1 * abs(cell.published))


def describe(results: list[dict[str, Any]]) -> str:
    digits = 0 if max(abs(result["mean_return"]) for result in results) > 20 else 1
    low, *_, high = sorted(2 * [result["mean_return"] for result in results])
    text = f"**{median(results):z,.{digits}f}**"
    text += f" ({low:z,.{digits}f} to {high:z,.{digits}f})" if f"{low:.{digits}f}" != f"{high:.{digits}f}" else ""
    return text if results[0]["success_rate"] is None else f"{text}, success {median(results, 'success_rate'):.0%}"


def print_table(cells: list[Cell], folder: Path) -> None:
    print("| Env | Algorithm | Steps | Seeds | Paceline | Published | SB3, same settings | CPU seconds |")
    print("|---|---|--:|--:|---|--:|---|--:|")
    for cell in cells:
        ours, theirs = cell.results(folder), cell.results(folder, "sb3")
        row = [
            cell.env.rpartition(":")[2],
            f"{cell.algorithm} {cell.variant}".strip(),
            f"{ours[0]['steps'] // 1000:,}k" if ours else "",
            str(len(ours)),
            describe(ours) + (" †" if falls_short(cell, folder) else "") if ours else "not run",
            "" if cell.published is None else f"{cell.published:g}",
            describe(theirs) if theirs else "",
            f"{median(ours, 'cpu_seconds'):.0f}" if ours else "",
        ]
        print(f"| {' | '.join(row)} |")


def plot(cells: list[Cell], folder: Path, file: Path) -> None:
    """The median over seeds of the training return, in a band from the worst seed to the best."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    cells = [cell for cell in cells if cell.results(folder)]
    envs = list(dict.fromkeys(cell.env for cell in cells))
    colours = dict(zip(ALL_ALGORITHMS, colormaps["tab20"].colors, strict=False))
    figure = Figure(figsize=(12, 3 * -(-len(envs) // 3)), layout="constrained")
    for i, env in enumerate(envs):
        axes = figure.add_subplot(-(-len(envs) // 3), 3, i + 1, title=env.rpartition(":")[2], xlabel="steps")
        for cell in (cell for cell in cells if cell.env == env):
            curves = [np.array(result["curve"]).T for result in cell.results(folder)]
            steps = curves[0][0]
            low, middle, high = np.percentile([np.interp(steps, *curve) for curve in curves], [0, 50, 100], axis=0)
            style = {
                "color": colours[cell.algorithm],
                "linestyle": "--" if cell.variant in ("plain replay", "Zoo's settings") else "-",
            }
            axes.plot(steps, middle, label=f"{cell.algorithm} {cell.variant}".strip(), **style)
            axes.fill_between(steps, low, high, color=style["color"], alpha=0.15, linewidth=0)
        axes.set_xscale("log")
        axes.legend(fontsize=7, ncols=2)
    figure.supylabel("return of training episodes")
    figure.savefig(file, dpi=90)


def main(all_cells: list[Cell]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    parser.add_argument("--only", nargs="+", default=[], metavar="TEXT")
    parser.add_argument("--sb3", type=int, nargs="?", const=3, metavar="SEEDS")
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--report", action="store_true")
    parser.add_argument("--plot", type=Path, metavar="FILE")
    args = parser.parse_args()

    torch.set_num_threads(1)
    args.out.mkdir(parents=True, exist_ok=True)
    cells = [cell for cell in all_cells if not args.only or any(text in cell.name for text in args.only)]
    cells = [cell._replace(seeds=args.seeds or cell.seeds) for cell in cells]
    for cell in [] if args.report else cells:
        if cell.name not in LONG or cell.name in args.only:
            train_missing(cell, "paceline", args.out, cell.seeds)
        if args.sb3 and falls_short(cell, args.out):
            train_missing(cell, "sb3", args.out, args.sb3)
    print_table(cells, args.out)
    if args.plot:
        plot(cells, args.out, args.plot)


if __name__ == "__main__":
    main(CELLS)
