"""Kills runs with SIGKILL, resumes them, and compares the end with an unbroken run's.

    python benchmarks/kill.py [--kills 20] [--only ppo dqn sac]

Every other kill waits for a checkpoint or model to be half written. The rest fall at a random
moment after the run has passed a random step. It exits with 1 if anything differs.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from paceline import archive
from paceline.reporting.tables import read_rows

NARROW = "--set policy_kwargs.net_arch=[32,32]"
RUNS = {
    "ppo": ("CartPole-v1 --set normalize=true", 300_000),
    "dqn": (f"CartPole-v1 {NARROW} --set prioritized_replay=true --set n_steps=3 --set buffer_size=5000", 60_000),
    "sac": (f"Pendulum-v1 {NARROW} --set batch_size=64 --set n_envs=2", 40_000),
}


def start(arguments: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-m", "paceline", *arguments.split(), "--quiet"], stdout=subprocess.DEVNULL
    )


def newest_step(run: Path) -> int:
    return max((int(path.stem[5:]) for path in run.glob("checkpoints/step-*.zip")), default=-1)


def half_written(run: Path) -> set[Path]:
    return {*run.glob(".*.zip.*.tmp"), *run.glob("checkpoints/.*.tmp")}


def kill_repeatedly(train: str, run: Path, steps: int, kills: int, rng: random.Random) -> tuple[int, int]:
    """Gives the kills that landed, and how many of those left a half-written file."""
    landed = torn = 0
    for number, target in enumerate(sorted(rng.randrange(steps * 8 // 10) for _ in range(kills))):
        stale, started = half_written(run), time.time()
        with start(f"resume {run}" if newest_step(run) >= 0 else train) as process:
            params = run / "params.json"
            while process.poll() is None and not (
                newest_step(run) >= target and params.exists() and params.stat().st_mtime > started
            ):
                time.sleep(0.005)
            if number % 2:
                time.sleep(rng.uniform(0, 0.4))
            while not number % 2 and process.poll() is None and not half_written(run) - stale:
                time.sleep(0.0002)
            process.kill()
        landed, torn = landed + (process.returncode < 0), torn + bool(half_written(run) - stale)
    return landed, torn


def outcome(run: Path) -> dict[str, object]:
    with archive.reading(run / "model.zip", "model") as model, archive.reading(run / "best_model.zip", "model") as best:
        state = [model["policy"]["weights"], model["variables"], model["optimizers"], best["policy"]["weights"]]
    logs = {name: read_rows(run / name) for name in ("monitor.csv", "evaluations.csv")}
    timeless = {name: [row | {"t": "", "seconds": ""} for row in rows] for name, rows in logs.items()}
    return {"state": state, **timeless}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    args = parser.parse_args()
    for algorithm in args.only:
        options, steps = RUNS[algorithm]
        steps = steps * max(args.kills, 6) // 20
        intervals = f"--checkpoint-every {steps // (3 * args.kills) + 1} --eval-every {steps // 7} --eval-episodes 2"
        train = f"train {algorithm} {options} --steps {steps} --seed 0 {intervals} --out"
        with tempfile.TemporaryDirectory() as folder:
            whole, broken = Path(folder, "whole"), Path(folder, "broken")
            landed, torn = kill_repeatedly(f"{train} {broken}", broken, steps, args.kills, random.Random(0))
            if start(f"resume {broken}").wait() or start(f"{train} {whole}").wait():
                sys.exit(f"{algorithm}: a run failed")
            np.testing.assert_equal(result := outcome(broken), outcome(whole))
            episodes = len(result["monitor.csv"])  # type: ignore[arg-type]
            print(
                f"{algorithm}: {landed} kills, {torn} in mid-save; weights and {episodes} episodes identical",
                flush=True,
            )


if __name__ == "__main__":
    main()
