"""Generated programs, compiled and in Python. Any difference beyond rounding is printed, and fails the run.

python benchmarks/fuzz_translator.py [--programs 1000] [--first-seed 0]
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

from paceline.translator import Cause, NotCompiled, Site

sys.path.append(str(Path(__file__).parents[1]))
from tests.translator.compare import RoundingOnly, compare, module_of
from tests.translator.generating import generate


def outcome_of(seed: int) -> str:
    escapes: list[Site] = []
    try:
        compare(module_of(generate(seed))["run"], rounds=3, escapes=escapes)
    except NotCompiled as error:
        print(f"Seed {seed} is refused: {error} {error.__cause__!r}", flush=True)
        return "refused"
    except RoundingOnly:
        return "differed by rounding"
    except AssertionError as error:
        print(f"Seed {seed} DIFFERS in {error}", flush=True)
        return "differed"
    if any(site.cause is Cause.UNKNOWN for site in escapes):
        return "left a line to Python"
    return "raised in Python too" if escapes else "ran compiled throughout"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    outcomes = Counter(map(outcome_of, range(options.first_seed, options.first_seed + options.programs)))
    print(dict(outcomes))
    sys.exit(outcomes["differed"] > 0)


if __name__ == "__main__":
    main()
