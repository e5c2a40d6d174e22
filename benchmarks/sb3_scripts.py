"""Runs scripts written for Stable-Baselines3 with only the package's name changed, and SB3 out of reach.

    python benchmarks/sb3_scripts.py SCRIPT_OR_FOLDER... [--sb3]

Each runs in an empty temporary folder. `--sb3` runs them unchanged, on SB3 itself.
"""

import argparse
import contextlib
import io
import re
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

_PACKAGES = ("stable_baselines3", "sb3_contrib")


@contextlib.contextmanager
def sb3_blocked() -> Iterator[None]:
    """Importing it fails in the block, also if it has been imported before."""
    hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in _PACKAGES}
    sys.modules.update(dict.fromkeys(_PACKAGES))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in _PACKAGES:
            del sys.modules[name]
        sys.modules.update(hidden)


def run(script: Path, on_sb3: bool = False) -> None:
    source = script.read_text(encoding="utf-8")
    with contextlib.nullcontext() if on_sb3 else sb3_blocked():
        source = source if on_sb3 else re.sub("|".join(_PACKAGES), "paceline", source)
        exec(compile(source, str(script), "exec"), {"__name__": "__main__"})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--sb3", action="store_true")
    options, failures = parser.parse_args(), 0
    scripts = [each.resolve() for path in options.paths for each in (sorted(path.glob("*.py")) or [path])]
    for script in scripts:
        start, outcome = time.process_time(), "passed"
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            try:
                with contextlib.redirect_stdout(io.StringIO()):
                    run(script, options.sb3)
            except Exception:
                traceback.print_exc()
                failures, outcome = failures + 1, "FAILED"
        print(f"{script.name:32} {outcome}  {time.process_time() - start:5.1f} s of CPU", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
