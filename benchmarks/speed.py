"""Times training beside Stable-Baselines3, SBX and RLtools, with equal settings and equal numbers of updates.

    python benchmarks/speed.py [--only TEXT...] [--turns 5] [--longer 1] [--out FILE] [--plot FILE]
    python benchmarks/speed.py --device cuda [--engine cuda_graphs] --only 256x256 --out runs/gpu.json

Each library has a process of its own, and they take turns: a warm-up and a trial, each with one thread
and with two, and then the timed turns with the better. SBX and RLtools are installed into an
environment of their own the first time, and RLtools needs a C++ compiler. Run it when nothing else does.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from speed_cases import CASES, wake_core

NAMES = {"paceline": "Paceline", "sb3": "SB3", "sbx": "SBX", "rltools": "RLtools"}
PEERS = ["torch==2.13.0", "sbx-rl", "rltools[mkl]", "gymnasium[mujoco]"]
CONTENDER = str(Path(__file__).with_name("speed_contender.py"))
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}


class Process:
    def __init__(self, python: Path | str, case: str, library: str, *options: str, source: Path | None = None) -> None:
        start, pipe = time.perf_counter(), subprocess.PIPE
        variables = ENVIRONMENT | ({"PYTHONPATH": str(source)} if source else {})
        self._popen = subprocess.Popen(
            [python, CONTENDER, case, library, *options], stdin=pipe, stdout=pipe, text=True, env=variables
        )
        self.greeting = self._reply()
        self.seconds = time.perf_counter() - start

    def _reply(self) -> Any:
        if not (line := self._popen.stdout.readline()):
            sys.exit(f"{self._popen.args[2:]} failed.")
        return json.loads(line)

    def learn(self, steps: int, threads: int) -> float:
        """Gives the seconds a step."""
        print(json.dumps([steps, threads]), file=self._popen.stdin, flush=True)
        wake_core()
        self.seconds += (taken := self._reply())
        return taken / steps

    def finish(self) -> dict[str, Any]:
        result = json.loads(self._popen.communicate("null\n")[0])
        return result | {"process": self.seconds}


def measure(name: str, turns: int, longer: int, peers_python: Path, device: str, engine: str) -> dict[str, Any]:
    case = CASES[name]
    steps, libraries = case.window * longer, ["paceline", *(case.peers if device == "cpu" else ["sb3"])]
    pythons = {x: peers_python if x in ("sbx", "rltools") else sys.executable for x in libraries}
    processes = {x: Process(python, name, x, device, engine) for x, python in pythons.items()}
    trials = [{x: each.learn(steps, threads) for x, each in processes.items()} for threads in (2, 1, 1, 2)]
    threads = {x: 1 if trials[2][x] <= trials[3][x] else 2 for x in libraries}
    timed = [{x: each.learn(steps, threads[x]) for x, each in processes.items()} for _ in range(turns)]
    results = {
        x: each.finish() | {"times": [turn[x] for turn in timed], "threads": threads[x]}
        for x, each in processes.items()
    }
    if len({(each["steps"], each["updates"]) for each in results.values() if "steps" in each}) != 1:
        sys.exit(f"The libraries did unequal work: {results}")
    return results | {"limits": Process(sys.executable, name, "limits").greeting}


def median(result: dict[str, Any]) -> float:
    return statistics.median(result["times"])


def print_tables(cases: dict[str, Any]) -> None:
    def microseconds(seconds: float) -> str:
        return f"{seconds * 1e6:,.{2 if seconds < 1e-5 else 0}f}"

    def cell(results: dict[str, Any], library: str) -> str:
        if not (result := results.get(library)):
            return ""
        text = "{} ({}-{})".format(*map(microseconds, (median(result), min(result["times"]), max(result["times"]))))
        return text if library == "paceline" else f"{text}, **{median(result) / median(results['paceline']):.1f}x**"

    print(f"| Case | {' | '.join(NAMES.values())} | Env alone | Products alone | Limit reached |\n|---|{'--:|' * 7}")
    for name, results in cases.items():
        ours, limits = results["paceline"], results["limits"]
        products = limits["arithmetic"] / ours["threads"]
        ends = microseconds(limits["env"]), microseconds(products), f"{(limits['env'] + products) / median(ours):.0%}"
        print(f"| {name} | {' | '.join([*(cell(results, x) for x in NAMES), *ends])} |")
    print(f"\n| Case | Steps | Threads | Whole process, s | Peak memory, MB | Final return |\n|---|{'--:|' * 5}")
    for name, results in cases.items():
        rows = [results[x] for x in NAMES if x in results]
        columns = [("threads", 1), ("process", 1), ("memory", 1e6), ("return", 1)]
        cells = [" / ".join(f"{row[key] / unit:,.0f}" for row in rows if row[key] is not None) for key, unit in columns]
        print(f"| {name} | {rows[0]['steps']:,} | {' | '.join(cells)} |")


def plot(cases: dict[str, Any], file: Path) -> None:
    from matplotlib.figure import Figure

    cases = {name: results for name, results in cases.items() if "sb3" in results}
    figure = Figure(figsize=(9, 1 + 0.36 * len(cases)), layout="constrained")
    axes = figure.add_subplot(xlabel="steps per second, as a multiple of SB3's")
    colours = {"paceline": "#1f6fb2", "sbx": "#e69f00", "rltools": "#888888"}
    for row, results in enumerate(cases.values()):
        libraries = [x for x in colours if x in results]
        for i, library in enumerate(libraries):
            ratio, height = median(results["sb3"]) / median(results[library]), 0.84 / max(len(libraries), 2)
            bar = axes.barh(
                row + (i - (len(libraries) - 1) / 2) * height,
                ratio,
                height,
                color=colours[library],
                label=NAMES[library],
            )
            axes.bar_label(bar, [f"{ratio:.1f}"], padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.6)
    axes.set_yticks(range(len(cases)), list(cases), fontsize=8)
    axes.invert_yaxis()
    legend = dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
    axes.legend(legend.values(), legend, loc="lower right")
    figure.savefig(file, dpi=100)


def peers_environment(folder: Path) -> Path:
    python = folder / "bin" / "python"
    if not (folder / ".ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PEERS], check=True)
        (folder / ".ready").touch()
    return python


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--only", nargs="*", metavar="TEXT", help="cases whose name holds one of these; none only reports"
    )
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--longer", type=int, default=1, help="multiplies the steps in a turn")
    parser.add_argument("--device", default="cpu", help="on any other, SB3 is the only peer")
    parser.add_argument("--engine", default="auto", help="Paceline's")
    parser.add_argument("--peers", type=Path, default=Path("runs/peers"), metavar="FOLDER")
    parser.add_argument("--out", type=Path, default=Path("runs/speed.json"), help="keeps each case's latest results")
    parser.add_argument("--plot", type=Path, metavar="FILE")
    args = parser.parse_args()

    names = [name for name in CASES if args.only is None or any(text in name for text in args.only)]
    needs_peers = args.device == "cpu" and any("sbx" in CASES[name].peers for name in names)
    python = peers_environment(args.peers) if needs_peers else None
    results = json.loads(args.out.read_text()) if args.out.exists() else {}
    args.out.parent.mkdir(parents=True, exist_ok=True)
    for name in names:
        print(name, file=sys.stderr)
        results[name] = measure(name, args.turns, args.longer, python, args.device, args.engine)
        args.out.write_text(json.dumps(results, indent=1))
    results = {name: results[name] for name in CASES if name in results}
    print_tables(results)
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
