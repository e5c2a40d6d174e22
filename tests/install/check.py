"""Installs Paceline as users do, into clean environments outside the checkout, and uses it there.

It needs only Python, git and a package index, on Linux or macOS. docs/installing.md describes the checks.
"""

import argparse
import functools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
USES = Path(__file__).with_name("uses.py")
OPTIONAL = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]
EXTRAS = [name for name in OPTIONAL if name not in ("dev", "gym")]  # the latter needs a user's own old gym
TESTED_TORCH = next(each for each in OPTIONAL["dev"] if each.startswith("torch=="))
LEARNED_RETURN = 100  # on CartPole, where random actions get 22


class Failure(Exception):
    pass


def run(*command, folder=ROOT, **variables):
    """What the command printed. It doesn't see the caller's Python path or environment."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "VIRTUAL_ENV"))}
    words = [str(word) for word in command]
    try:
        done = subprocess.run(
            words, cwd=folder, env=inherited | variables, capture_output=True, text=True, timeout=3600, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Failure(error) from error
    if done.returncode:
        raise Failure(f"{shlex.join(words)} failed:\n{(done.stdout + done.stderr)[-3000:]}")
    return done.stdout


def require(condition, complaint):
    if not condition:
        raise Failure(complaint)


def emptied(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


class Environment:
    """A virtual environment, with an empty folder to work in and its own cache of kernels."""

    def __init__(self, folder, python, uv):
        self.folder, self._uv = emptied(folder), uv
        self._venv, self.cwd = folder / "venv", emptied(folder / "cwd")
        uv("venv", "--seed", "--python", python, self._venv)

    def run(self, program, *arguments):
        variables = {"PACELINE_CACHE_DIR": str(self.folder / "kernels"), "OMP_NUM_THREADS": "1"}
        return run(self._venv / "bin" / program, *arguments, folder=self.cwd, **variables)

    def uv_install(self, *arguments):
        self._uv("pip", "install", "--python", self._venv, *arguments)

    def keep_as(self, name):
        self._link(self._venv, self.folder / name)
        return name

    def go_back_to(self, name):
        """At the same path, so that its scripts and compiled kernels stay valid."""
        self._link(self.folder / name, self._venv)
        emptied(self.cwd)
        return self

    @staticmethod
    def _link(source, target):
        """Hard links are as good as a copy, since pip replaces files and never writes into them."""
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(source, target, symlinks=True, copy_function=os.link)

    def versions(self, *names):
        listed = {
            each["name"].lower(): each["version"] for each in json.loads(self.run("pip", "list", "--format=json"))
        }
        return ", ".join([self.run("python", "--version").strip(), *(f"{name} {listed[name]}" for name in names)])


def readme_example():
    """The README's first Python block, and the arguments of its first use of each command, but for auto."""
    text = (ROOT / "README.md").read_text(encoding="utf-8")
    commands = {}
    for line in re.findall(r"^paceline (?!train auto)(.*)", text, re.M):
        arguments = shlex.split(line, comments=True)
        commands.setdefault(arguments[0], arguments)
    return re.search(r"^```python\n(.*?)^```", text, re.S | re.M)[1], commands


def train_and_evaluate(env):
    code, commands = readme_example()
    env.run("python", "-W", "error::UserWarning", "-c", code)  # such as the warning that a loss runs without a tape
    saved = [*env.cwd.glob("*.zip")]
    require(len(saved) == 1, "The README's example didn't save one model.")
    env.run("paceline", *commands["train"])
    for arguments in (["evaluate", saved[0]], commands["evaluate"]):
        mean_return = json.loads(env.run("paceline", *arguments, "--json"))["mean_return"]
        require(mean_return > LEARNED_RETURN, f"{arguments[1]} has a return of only {mean_return}.")
    require("--eval-every" in env.run("paceline", "train", "--help"), "The help lacks its options.")
    return env.versions("torch", "gymnasium", "numpy", "numba")


def report(env):
    env.run("paceline", *readme_example()[1]["report"])
    pages = [page.read_text(encoding="utf-8") for page in env.cwd.rglob("*.html")]
    require(any("<svg" in page for page in pages), "There is no report with a chart.")


def files_in(wheel):
    with zipfile.ZipFile(wheel) as members:
        return {name: members.read(name) for name in members.namelist() if ".dist-info/" not in name}


class Checks:
    """Each check gives a line for the table, or raises `Failure`. What they share is made when first needed."""

    def __init__(self, work, python):
        self._work, self._python = work, python
        tools = work / "tools"
        self._uv = functools.partial(run, tools / "bin" / "uv", "--cache-dir", work / "downloads")
        if not (tools / "bin" / "uv").exists():
            run(sys.executable, "-m", "venv", tools)
            run(tools / "bin" / "pip", "install", "uv")
        self._wheel = self._build("wheel", "--wheel")

    def _build(self, name, *options):
        self._uv("build", *options, "--python", self._python, "--out-dir", emptied(self._work / name), ROOT)
        return next((self._work / name).glob("*.whl"))

    @functools.cached_property
    def _env(self):
        return Environment(self._work / "pip", self._python, self._uv)

    @functools.cached_property
    def _torch_alone(self):
        self._env.run("pip", "install", TESTED_TORCH)
        return self._env.keep_as("torch-alone")

    @functools.cached_property
    def _base(self):
        self._env.go_back_to(self._torch_alone).run("pip", "install", self._wheel)
        return self._env.keep_as("base")

    def package(self):
        files = files_in(self._wheel)
        tracked = run("git", "ls-files", "paceline", folder=ROOT / "src").splitlines()
        require(not (lacking := sorted(set(tracked) - files.keys())), f"The wheel lacks {lacking}.")
        require("paceline/py.typed" in files, "The wheel lacks py.typed.")
        # Told neither --wheel nor --sdist, uv builds the sdist and then a wheel from that.
        require(files_in(self._build("sdist")) == files, "The sdist builds another wheel than the checkout does.")
        return f"{len(files)} files, {sum(not name.endswith('.py') for name in files)} of them data"

    def wheel(self):
        env = self._env.go_back_to(self._base)
        versions = train_and_evaluate(env)
        env.run("pip", "install", f"{self._wheel}[report]")
        report(env)
        return versions

    def git(self):
        env = self._env.go_back_to(self._torch_alone)
        env.run("pip", "install", f"paceline[report] @ git+{ROOT.as_uri()}")
        versions = train_and_evaluate(env)
        report(env)
        return versions

    def extra(self, name):
        env = self._env.go_back_to(self._base)
        cure = env.run("python", USES, "--missing", name).splitlines()[-1]
        env.run(*shlex.split(cure))
        env.run("pip", "check")
        env.run("python", USES, name)
        return cure

    def other_versions(self, name, python, resolution):
        """By uv, which can take the lowest versions, and links PyTorch's gigabytes instead of copying them."""
        env = Environment(self._work / name, python, self._uv)
        requirements = "--resolution", resolution, "--requirements", ROOT / "pyproject.toml"
        env.uv_install(*requirements, self._wheel)
        versions = train_and_evaluate(env)
        env.uv_install(*requirements, *(f"--extra={extra}" for extra in EXTRAS))
        report(env)
        env.run("python", USES, *EXTRAS)
        return versions


class Row(NamedTuple):
    name: str
    passed: bool
    seconds: float
    detail: str

    def __str__(self):
        return f"{self.name:<12} {'passed' if self.passed else 'FAILED'} {self.seconds:5.0f} s  {self.detail}"


def attempt(name, check):
    started = time.monotonic()
    try:
        passed, detail = True, check()
    except Failure as failure:
        print(f"{name}: {failure}", file=sys.stderr)
        passed, detail = False, str(failure).strip().splitlines()[-1]
    row = Row(name, passed, time.monotonic() - started, detail)
    print(row, file=sys.stderr, flush=True)
    return row


def lanes_of_checks(first, *others):
    """The lanes run side by side. The checks of the first take turns in one environment."""
    with_pip = {"package": Checks.package, "wheel": Checks.wheel, "git": Checks.git}
    with_pip |= {name: functools.partial(Checks.extra, name=name) for name in EXTRAS}
    setups = {"oldest": (first, "lowest-direct")} | {Path(python).name: (python, "highest") for python in others}
    with_uv = {
        name: functools.partial(Checks.other_versions, name=name, python=python, resolution=resolution)
        for name, (python, resolution) in setups.items()
    }
    return with_pip, with_uv


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checks", nargs="*", help="all by default")
    parser.add_argument("--pythons", nargs="+", default=["python3.11", "python3.13"], help="names or paths")
    parser.add_argument("--work", type=Path, help="a folder that keeps the downloads for the next time")
    options = parser.parse_args()
    lanes = lanes_of_checks(*options.pythons)
    names = [name for lane in lanes for name in lane]
    if unknown := set(options.checks) - set(names):
        parser.error(f"there is no check {', '.join(sorted(unknown))}. Choose from: {', '.join(names)}")
    chosen = options.checks or names

    with tempfile.TemporaryDirectory() as temporary:
        work = Path(options.work or temporary).expanduser().resolve() / "paceline-install-check"
        if work.is_relative_to(ROOT):
            parser.error("--work must lie outside the checkout")
        try:
            checks = Checks(work, options.pythons[0])
        except Failure as failure:
            sys.exit(str(failure))

        def run_lane(lane):
            return [attempt(name, functools.partial(check, checks)) for name, check in lane.items() if name in chosen]

        with ThreadPoolExecutor() as pool:
            rows = [row for lane in pool.map(run_lane, lanes) for row in lane]
    print("", *rows, sep="\n")
    sys.exit(not all(row.passed for row in rows))


if __name__ == "__main__":
    main()
