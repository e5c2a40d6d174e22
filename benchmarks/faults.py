"""Makes each file operation and each call of a user's code fail in turn, in a short run and in a small sweep.

    python -m benchmarks.faults [run] [sweep] [file] [disk] [code]

After each fault it resumes, and requires the unbroken weights, logs and best models. It exits with 1 if any differ.
"""

import sys
import tempfile
from pathlib import Path

from tests.faults import KINDS, Trial

SUBJECTS = ("run", "sweep")


def main() -> None:
    if not set(sys.argv[1:]) <= {*SUBJECTS, *KINDS}:
        sys.exit(__doc__)
    subjects, kinds = ([each for each in names if each in sys.argv] or names for names in (SUBJECTS, KINDS))
    n_failures = 0
    for subject in subjects:
        with tempfile.TemporaryDirectory() as scratch:
            trial = Trial(subject, Path(scratch).resolve())
            for kind in kinds:
                count, failed = trial.counts[kind], 0
                for n in range(1, count + 1):
                    try:
                        trial.check(kind, n)
                    except AssertionError as error:
                        failed += 1
                        print(error, flush=True)
                print(f"{subject}, {kind}: {count} faults, {failed} of which left a trace", flush=True)
                n_failures += failed
    sys.exit(bool(n_failures))


if __name__ == "__main__":
    main()
