"""Tunes PPO on Pendulum from its plain defaults, and trains the settings that come out on seeds of their own.

    python benchmarks/tuning.py [--out FOLDER] [--processes N] [further options of paceline tune]

The defaults are trained on those seeds too. Each agent plays 100 episodes at 100,000 steps. It exits with 1 unless the
tuned settings beat the defaults on every seed.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from paceline.reporting.tables import read_rows

TUNE = "tune ppo Pendulum-v1 --no-preset --steps 1e5 --trials 30 --set compile_env=true"
START = "ppo --env Pendulum-v1 --no-preset --steps 1e5 --set compile_env=true"
CHECK = "sweep --seeds 5 --first-seed 1000 --eval-every 1e5 --eval-episodes 100"


def paceline(command: str, *more: object) -> None:
    subprocess.run([sys.executable, "-m", "paceline", *command.split(), *map(str, more)], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="Keeps the study, which a second call then goes on with.")
    parser.add_argument("--processes", type=int, default=1, help="With more than 2, the trials depend on timing.")
    arguments, further = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        out, processes = arguments.out or Path(scratch), ("--processes", arguments.processes)
        paceline(TUNE, "--out", out / "tuning", *processes, *further)
        paceline(CHECK, "--config", out / "tuning" / "best.yml", "--out", out / "check", *processes)
        paceline(f"{CHECK} {START}", "--out", out / "start", *processes)
        states = [row["state"] for row in read_rows(out / "tuning" / "trials.csv")]
        tuned, start = (
            [float(row["score"]) for row in read_rows(out / name / "scores.csv")] for name in ("check", "start")
        )
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(", ".join(f"{states.count(state)} {state}" for state in ("complete", "pruned", "fail")))
    for name, scores in {"Defaults": start, "Tuned": tuned}.items():
        print(f"{name}: mean return {statistics.fmean(scores):.0f}, from {min(scores):.0f} to {max(scores):.0f}")
    print(f"{usage.ru_utime + usage.ru_stime:.0f} CPU seconds")
    sys.exit(min(tuned) <= max(start))


if __name__ == "__main__":
    main()
