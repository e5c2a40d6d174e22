"""Compares captured with eager on random programs whose state changes between calls.

python -m benchmarks.fuzz_guards [--programs 10000] [--first 0]
"""

import argparse
import collections
import sys

import torch

from tests.engine import programs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--programs", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="the first program's seed")
    args = parser.parse_args()
    torch.set_num_threads(1)

    outcomes: collections.Counter[str] = collections.Counter()
    for seed in range(args.first, args.first + args.programs):
        try:
            outcomes[programs.check(seed)] += 1
        except AssertionError as error:
            outcomes["DIFFERENT"] += 1
            print(error, flush=True)
    print(", ".join(f"{outcome}: {count:,}" for outcome, count in outcomes.most_common()))
    sys.exit(outcomes["DIFFERENT"] > 0)


if __name__ == "__main__":
    main()
