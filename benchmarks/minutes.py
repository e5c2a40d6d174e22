"""Return against minutes: `paceline train auto`, beside SB3 with RL Zoo's settings in the same time.

    python benchmarks/minutes.py                     train whatever is missing, then print the tables
    python benchmarks/minutes.py --only Ant --seeds 1
    python benchmarks/minutes.py --library sb3       only that side
    python benchmarks/minutes.py --report            train nothing; with --plot FILE, draw the curves

Keep the machine quiet: auto uses every core. Each run leaves one file in --out, so the command can be stopped and
started again. All of it takes about four hours.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from learning import EVALUATION_SEED, median

import paceline
from paceline.archive import atomic_writer
from paceline.experiments.runs import Run
from paceline.reporting.tables import read_rows

MAX_EPISODE_STEPS, POINTS = 1000, 5


class Task(NamedTuple):
    env: str
    goal: float
    minutes: int = 1
    seeds: int = 5
    episodes: int = 100
    zoo: str = ""
    """The algorithm whose settings from RL Zoo SB3 gets, if it has any for this env."""

    def file(self, folder: Path, library: str, seed: int) -> Path:
        return folder / f"minutes_{library}_{self.env}_{seed}.json"

    def results(self, folder: Path, library: str) -> list[dict[str, Any]]:
        files = (self.file(folder, library, seed) for seed in range(self.seeds))
        return [json.loads(file.read_text()) for file in files if file.exists()]


LOCOMOTION = [
    Task(env, goal, minutes=5, seeds=3, episodes=20, zoo="sac")
    for env, goal in {"HalfCheetah-v5": 11_300, "Hopper-v5": 3500, "Walker2d-v5": 5000, "Ant-v5": 4600}.items()
]
# The goals are Gymnasium's thresholds. Where it has none, or one above the optimum, they lie just below the optimum.
SMALL = [
    Task("CartPole-v1", 475, zoo="ppo"),
    Task("Acrobot-v1", -100, zoo="ppo"),
    Task("MountainCar-v0", -110, zoo="ppo"),
    Task("MountainCarContinuous-v0", 90, zoo="sac"),
    Task("Pendulum-v1", -160, zoo="sac"),
    Task("LunarLander-v3", 200, zoo="ppo"),
    Task("FrozenLake-v1", 0.7, episodes=2000),
    Task("FrozenLake8x8-v1", 0.85, episodes=2000),
    Task("CliffWalking-v1", -13, episodes=5),
    Task("Taxi-v4", 7.7, episodes=2000),
    Task("Blackjack-v1", -0.06, episodes=20_000),
]


def score(policy: Any, task: Task, episodes: int) -> float:
    options: dict[str, Any] = {"seed": EVALUATION_SEED, "max_episode_steps": MAX_EPISODE_STEPS}
    return paceline.evaluate(policy, task.env, episodes, **options).mean_return


def train_auto(task: Task, seed: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as out:
        command = f"train auto {task.env} --minutes {task.minutes} --seed {seed} --quiet --out".split()
        start = time.monotonic()
        subprocess.run([sys.executable, "-m", "paceline", *command, out], check=True, capture_output=True)
        seconds, agent = time.monotonic() - start, paceline.Agent.load(Path(out, "model.zip"))
        scores = {row["model"]: float(row["mean_return"]) for row in read_rows(Path(out, "scores.csv"))}
        rows = read_rows(Path(out, next(iter(scores))).with_name("evaluations.csv"))
    lead = seconds - float(rows[-1]["seconds"])  # all time outside training counts as if it came first
    return {
        "mean_return": score(agent, task, task.episodes),
        "algorithm": type(agent).__name__,
        "seconds": seconds,
        "steps": int(rows[-1]["step"]),
        "judged": scores,
        "curve": [(lead + float(row["seconds"]), float(row["mean_return"])) for row in rows],
    }


def train_sb3(task: Task, seed: int) -> dict[str, Any]:
    """On one thread, until the time or the Zoo's steps are spent. Its evaluations don't count as time."""
    from peers import Sb3Policy, sb3_twin

    run = Run(task.zoo, task.env, seed=seed)
    model, curve, start = sb3_twin(run.make_agent(), task.env), [], time.monotonic()

    def goes_on(*_: Any) -> bool:
        nonlocal start
        if (seconds := time.monotonic() - start) >= (len(curve) + 1) * 60 * task.minutes / POINTS:
            curve.append((seconds, score(Sb3Policy(model), task, 3)))
            start = time.monotonic() - seconds
        return len(curve) < POINTS

    model.learn(run.steps, goes_on)
    result = {"algorithm": type(model).__name__, "seconds": time.monotonic() - start, "steps": model.num_timesteps}
    return result | {"mean_return": score(Sb3Policy(model), task, task.episodes), "curve": curve}


TRAINERS = {"auto": train_auto, "sb3": train_sb3}


def print_table(tasks: list[Task], folder: Path) -> None:
    def number(value: float) -> str:
        return f"{value:z,.{0 if abs(value) > 12 else 2}f}"

    print("| Env | Minutes | `auto` | Chose | Goal | Seeds at the goal | SB3 |\n|---|--:|--:|---|--:|--:|--:|")
    for task in tasks:
        ours, theirs = (task.results(folder, library) for library in TRAINERS)
        row = [
            task.env,
            str(task.minutes),
            f"**{number(median(ours))}**" if ours else "not run",
            ", ".join(sorted({each["algorithm"] for each in ours})),
            number(task.goal),
            f"{sum(each['mean_return'] >= task.goal for each in ours)} of {len(ours)}",
            number(median(theirs)) if theirs else "",
        ]
        print(f"| {' | '.join(row)} |")


def plot(tasks: list[Task], folder: Path, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3 * len(tasks), 2.8), layout="constrained")
    for task, axes in zip(tasks, figure.subplots(1, len(tasks), squeeze=False)[0], strict=True):
        axes.set(title=task.env, xlabel="minutes", xlim=(0, 1.05 * task.minutes))
        for library, label, colour in [("auto", "paceline train auto", "C0"), ("sb3", "SB3, the Zoo's SAC", "C1")]:
            for i, result in enumerate(task.results(folder, library)):
                minutes, returns = zip(*((seconds / 60, value) for seconds, value in result["curve"]), strict=True)
                axes.plot(minutes, returns, ".-", color=colour, label=None if i else label)
    figure.axes[0].set_ylabel("return")
    figure.axes[0].legend(fontsize=8)
    figure.savefig(file, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/minutes"))
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT")
    parser.add_argument("--library", choices=TRAINERS)
    parser.add_argument("--seeds", type=int, default=5, help="At most so many for each env.")
    parser.add_argument("--report", action="store_true")
    parser.add_argument("--plot", type=Path, metavar="FILE")
    args = parser.parse_args()

    torch.set_num_threads(1)
    args.out.mkdir(parents=True, exist_ok=True)
    tasks = [task for task in LOCOMOTION + SMALL if any(text in task.env for text in args.only)]
    for seed in range(0 if args.report else args.seeds):
        for task in (task for task in tasks if seed < task.seeds):
            for library in [args.library] if args.library else TRAINERS:
                if (library == "auto" or task.zoo) and not (file := task.file(args.out, library, seed)).exists():
                    result = TRAINERS[library](task, seed)
                    with atomic_writer(file) as stream:
                        stream.write(json.dumps(result).encode())
                    print(f"{library} {task.env} seed {seed}: {result['mean_return']:.5g}", flush=True)
    print_table(tasks, args.out)
    if args.plot:
        plot([task for task in tasks if task in LOCOMOTION], args.out, args.plot)


if __name__ == "__main__":
    main()
