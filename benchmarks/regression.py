"""Times the cases of speed.py on this checkout and on another, taking turns, on one thread.

git worktree add ../earlier COMMIT
python benchmarks/regression.py ../earlier [--only TEXT...] [--turns 9]
"""

import argparse
import statistics
import sys
from pathlib import Path

from speed import Process
from speed_cases import CASES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("earlier", type=Path, help="the other checkout")
    parser.add_argument("--only", nargs="+", metavar="TEXT", help="cases whose name holds one of these")
    parser.add_argument("--turns", type=int, default=9)
    args = parser.parse_args()
    if not (args.earlier / "src" / "paceline").is_dir():
        sys.exit(f"{args.earlier} is no checkout of Paceline.")

    print("| Case | Earlier, µs | Now, µs | Median of the turns' ratios |\n|---|--:|--:|--:|")
    for name, case in CASES.items():
        if args.only and not any(text in name for text in args.only):
            continue
        sources = [(root / "src").resolve() for root in (args.earlier, Path(__file__).parents[1])]
        processes = [Process(sys.executable, name, "paceline", source=source) for source in sources]
        _, *turns = [[each.learn(case.window, 1) for each in processes] for _ in range(1 + args.turns)]
        for each in processes:
            each.finish()
        earlier, now = (statistics.median(times) * 1e6 for times in zip(*turns, strict=True))
        ratio = statistics.median(new / old for old, new in turns)
        print(f"| {name} | {earlier:,.1f} | {now:,.1f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
