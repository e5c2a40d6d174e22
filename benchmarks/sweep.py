"""A sweep of PPO and A2C on two envs with ten seeds.

    python benchmarks/sweep.py [--steps N]             unbroken in one process, against killed halfway in two
    python benchmarks/sweep.py --timing [--steps N]    the time in one process, against the time in two

It exits with 1 if any weight, optimiser state, episode or evaluation differs.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from kill import newest_step, outcome

from paceline.reporting.report import write_report

SWEEP = "sweep ppo a2c --env CartPole-v1 Acrobot-v1 --eval-episodes 2 --quiet"
SEEDS, RUNS = 10, 40


def start(out: Path, steps: int, processes: int, *more: str, seeds: int = SEEDS) -> subprocess.Popen[bytes]:
    options = f"{SWEEP} --seeds {seeds} --steps {steps} --processes {processes}".split()
    return subprocess.Popen(
        [sys.executable, "-m", "paceline", *options, *more, "--out", out], stdout=subprocess.DEVNULL
    )


def seconds_to_finish(process: subprocess.Popen[bytes]) -> float:
    started = time.perf_counter()
    if process.wait():
        sys.exit("A sweep failed.")
    return time.perf_counter() - started


def kill_halfway(out: Path, steps: int) -> None:
    def finished() -> set[Path]:
        return {each.parent for each in out.glob("*/*/*/.finished")}

    def midway() -> list[Path]:
        return [run for run in set(out.glob("*/*/seed-*")) - finished() if 0 < newest_step(run) < steps]

    with start(out, steps, 2, "--checkpoint-every", str(steps // 3 + 1)) as process:
        while process.poll() is None and not (len(finished()) >= RUNS // 2 and midway()):
            time.sleep(0.05)
        workers = psutil.Process(process.pid).children()
        process.kill()
    survivors = [each for each in psutil.wait_procs(workers, 2)[1] if each.status() != psutil.STATUS_ZOMBIE]
    print(f"SIGKILL with {len(finished())} runs finished and {len(midway())} at a checkpoint in mid-run")
    if survivors:
        sys.exit(f"{len(survivors)} workers outlived the sweep.")


def count_equal(first: Path, second: Path) -> int:
    equal = 0
    for run in first.glob("*/*/seed-*"):
        try:
            np.testing.assert_equal(outcome(run), outcome(second / run.relative_to(first)))
            equal += 1
        except AssertionError:
            print(f"{run.relative_to(first)} differs")
    return equal


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--timing", action="store_true")
    parser.add_argument("--steps", type=int, help="Of each run. Default: 20,000, or 25,000 for timing.")
    parser.add_argument("--report", help="Writes the report of the first sweep to this file.")
    arguments = parser.parse_args()
    steps = arguments.steps or (25_000 if arguments.timing else 20_000)
    with tempfile.TemporaryDirectory() as scratch:
        first, second = Path(scratch, "first"), Path(scratch, "second")
        if arguments.timing:
            seconds_to_finish(start(Path(scratch, "warm"), 4096, 0, seeds=1))  # compiles the kernels, if need be
            one, two = seconds_to_finish(start(first, steps, 1)), seconds_to_finish(start(second, steps, 2))
            print(f"One process: {one:.1f} s. Two: {two:.1f} s, {one / two:.2f} times as fast.")
        else:
            seconds_to_finish(start(first, steps, 1))
            kill_halfway(second, steps)
            seconds_to_finish(start(second, steps, 2))
        if arguments.report:
            write_report(first, arguments.report)
        equal = count_equal(first, second)
        same_table = (first / "scores.csv").read_bytes() == (second / "scores.csv").read_bytes()
    print(f"{equal} of {RUNS} runs of {steps:,} steps are the same bit for bit. The same scores.csv: {same_table}")
    sys.exit(equal != RUNS or not same_table)


if __name__ == "__main__":
    main()
