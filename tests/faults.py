"""Makes the Nth file operation or call of a user's code fail, resumes, and compares the end with an unbroken run's.

benchmarks/faults.py tries every N, and test_faults.py a sample.
"""

import contextlib
import errno
import os
import shutil
import warnings
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np

import paceline
from paceline import Callback, Evaluator, PacelineError, RunFolder, archive
from paceline.common.callbacks import BaseCallback, EvalCallback
from paceline.experiments.runs import Run
from paceline.reporting.tables import read_table

ID = "FailingCorridor-v0"
SETTINGS = {"engine": "eager", "n_steps": 4, "policy_kwargs": {"net_arch": [4]}, "learning_rate": 0.05}
STEPS = 24
KINDS = ("file", "disk", "code")
"""One file operation fails; all that write fail from then on, as on a full disk or after a kill; one call fails."""
BY_THE_CLOCK = ("seconds", "t", "time/time_elapsed", "time/fps", "time/sampling_fps")
BY_THE_CLOCK += tuple(f"time/{name}_seconds" for name in ("env", "acting", "updates", "callbacks", "other"))


class Injected(Exception):
    pass


class Fault:
    """Counts the events of one kind, and fails number `n`."""

    active = None

    def __init__(self, kind, n, folder):
        self.kind, self.n, self.folder = kind, n, str(folder)
        self.count, self.where = 0, None

    @classmethod
    def in_code(cls, where):
        if (self := cls.active) and self.kind == "code" and self._is_due(where):
            raise Injected(where)

    def _is_due(self, where):
        self.count += 1
        self.where = where if self.count == self.n else self.where
        return self.count == self.n or (self.kind == "disk" and self.count > self.n)

    def in_file(self, operation, path):
        # The threads that give a study's signs of life would make the count differ from run to run.
        is_counted = str(path).startswith(self.folder) and ".live-" not in str(path) and ".alive" not in str(path)
        is_counted &= Fault.active is self and (self.kind == "file" or (self.kind == "disk" and operation != "read"))
        if is_counted and self._is_due(f"{operation} {os.path.relpath(path, self.folder)}"):
            code = errno.ENOSPC if self.kind == "disk" else errno.EIO
            raise OSError(code, os.strerror(code))

    @contextlib.contextmanager
    def injected(self):
        def failing(name):
            real = getattr(Path, name)
            return lambda path, *args, **kwargs: self.in_file(name, path) or real(path, *args, **kwargs)

        def open_file(path, mode="r", *args, real=Path.open, **kwargs):
            self.in_file("read" if mode in ("r", "rb") else "open", path)
            file = real(path, mode, *args, **kwargs)
            return file if mode in ("r", "rb") else FailingFile(file, self)

        def fsync(descriptor):
            self.in_file("fsync", os.readlink(f"/proc/self/fd/{descriptor}"))

        patches = {name: failing(name) for name in ("replace", "rename", "unlink", "mkdir", "touch")}
        with (
            mock.patch.multiple(Path, open=open_file, **patches),
            mock.patch("os.fsync", fsync),
            mock.patch.object(Fault, "active", self),
            warnings.catch_warnings(action="ignore"),
            contextlib.suppress(Injected, OSError, PacelineError),
        ):
            yield


class FailingFile:
    """A write that fails leaves half of its data, or else the first write of each file does."""

    def __init__(self, file, fault):
        self._file, self._fault, self._writes = file, fault, 0

    def write(self, data):
        self._writes += 1
        if self._writes == 1 or not self._file.name.endswith(".tmp"):  # a draft's later writes would all fare alike
            try:
                self._fault.in_file("write", self._file.name)
            except OSError:
                self._file.write(data[: len(data) // 2])
                raise
        return self._file.write(data)

    def __getattr__(self, name):
        return getattr(self._file, name)

    def __iter__(self):
        return iter(self._file)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()


class Corridor(gym.Env):
    """Short episodes of random length, which render as text."""

    metadata = {"render_modes": ["ansi"]}
    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(2)

    def __init__(self, render_mode=None, role="training"):
        self.render_mode, self.role = render_mode, role

    def reset(self, *, seed=None, options=None):
        Fault.in_code(f"{self.role} env's reset")
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.place, {}

    def step(self, action):
        Fault.in_code(f"{self.role} env's step")
        reward, self.place = float(self.place[action]), self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.place, reward, bool(self.place[0] > 0.2), False, {}

    def render(self):
        Fault.in_code(f"{self.role} env's render")
        return str(self.place)


gym.register(ID, Corridor, max_episode_steps=4, disable_env_checker=True)


class Coach(Callback):
    """Each hook leaves a mark on the log and on the weights, also when it then fails."""

    interval, calls = 6, 0

    def _note(self, agent, where):
        self.calls += 1
        agent.ent_coef = self.calls / 1000
        Fault.in_code(where)

    def on_update_end(self, agent):
        self._note(agent, "on_update_end")
        agent.logger.record("coach/note" if agent.num_timesteps < 12 else "coach|later", f'{self.calls},"\n')

    def on_training_start(self, agent):
        Fault.in_code("on_training_start")

    def on_training_end(self, agent):
        Fault.in_code("on_training_end")

    def state_dict(self):
        Fault.in_code("state_dict")
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


for _hook in ("rollout_start", "episode_start", "step", "episode_end", "rollout_end", "interval", "evaluation"):
    setattr(Coach, f"on_{_hook}", lambda self, agent, *_, name=f"on_{_hook}": self._note(agent, name))


class Counter(BaseCallback):
    def __init__(self):
        super().__init__()
        self.rewards = []

    def _on_step(self):
        self.rewards.append(float(self.locals["rewards"][0]))
        self.logger.record("counter/rewards", sum(self.rewards))
        Fault.in_code("SB3's _on_step")
        return True


class SeededCorridor(Corridor):
    """For `EvalCallback`, which doesn't seed its env."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=3)


def callbacks(folder):
    places = {"log_path": folder.with_suffix(".sb3"), "best_model_save_path": folder.with_suffix(".sb3")}
    options = {"eval_freq": 10, "n_eval_episodes": 1, "verbose": 0, "warn": False}
    evaluator = Evaluator(lambda: gym.make(ID, role="evaluation"), 8, 1)
    return [Coach(), Counter(), EvalCallback(SeededCorridor(role="evaluation"), **places, **options), evaluator]


def train(folder):
    recording = {"record_every": 4, "record_format": "ttyrec"}
    run = Run("a2c", ID, STEPS, seed=3, settings=SETTINGS, use_preset=False, env_options=recording)
    with mock.patch("paceline.experiments.runs._STEPS_PER_LOG_ROW", 1):
        run.train(run.make_agent(folder), RunFolder(folder, 10, keep=2, log_formats="jsonl"), callbacks(folder))


def go_on(folder):
    """A run that failed before its first checkpoint starts again in the same folder."""
    if any(folder.glob("checkpoints/step-*.zip")):
        paceline.resume(folder, callback=callbacks(folder))
    else:
        train(folder)


def sweep(folder):
    options = {"steps": 16, "eval_every": 8, "eval_episodes": 1, "checkpoint_every": 8, "processes": 0}
    settings = SETTINGS | {"env_kwargs.role": "training"}
    return paceline.sweep("a2c", ID, seeds=2, settings=settings, preset=False, out=folder, **options)


def contents(folder):
    """All that a run or a study leaves, but for what depends on the clock."""
    found = {}
    for file in sorted([*folder.rglob("[!.]*"), *folder.with_suffix(".sb3").glob("[!.]*")]):
        name = file.relative_to(folder).as_posix() if folder in file.parents else f"sb3/{file.name}"
        if file.suffix == ".zip" and file.parent.name != "checkpoints":
            with archive.reading(file, "model") as model:
                found[name] = model["tally"], model["policy"]["weights"], model["optimizers"]
        elif file.suffix == ".csv":
            (copy := folder.with_suffix(".csv")).write_bytes(file.read_bytes().split(b"}\n", 1)[-1])
            found[name] = [{key: x for key, x in row.items() if key not in BY_THE_CLOCK} for row in read_table(copy)]
        elif file.suffix == ".npz":
            found[name] = dict(np.load(file))
        elif file.suffix == ".jsonl":
            found[name] = file.read_text().count("\n")
        elif file.suffix == ".ttyrec":  # an episode that is played again gets a second file, such as NAME-2
            found[name[: len("recordings/episode-000000")]] = True
        elif file.name == "params.json":
            found[name] = True
    return found


class Trial:
    """Of a "run" or a "sweep", in a scratch folder."""

    def __init__(self, subject, scratch):
        self.start, self.go_on = (train, go_on) if subject == "run" else (sweep, sweep)
        self.folder = scratch / "trial" / "out"
        self.counts = {kind: self._fail(kind, float("inf")).count for kind in KINDS}
        self.unbroken = contents(self.folder)

    def _fail(self, kind, n):
        shutil.rmtree(self.folder.parent, ignore_errors=True)
        self.folder.parent.mkdir(parents=True)
        with (fault := Fault(kind, n, self.folder.parent)).injected():
            self.start(self.folder)
        return fault

    def check(self, kind, n):
        """Raises unless the end is the unbroken one's."""
        where = self._fail(kind, n).where
        try:
            with warnings.catch_warnings(action="ignore"), mock.patch("os.fsync"):
                self.go_on(self.folder)
            np.testing.assert_equal(contents(self.folder), self.unbroken)
        except Exception as error:
            raise AssertionError(f"After fault {n} of the kind {kind}, in {where}: {error!r:.1500}") from error
