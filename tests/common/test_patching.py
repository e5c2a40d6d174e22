"""`paceline run` and `patch_sb3`, in processes of their own, since this one has imported SB3."""

import importlib
import pkgutil
import subprocess
import sys

import pytest

import paceline
from paceline.errors import SettingError
from tests.common.idioms import contrib, sb3

PROGRAM = """
import multiprocessing, subprocess, sys
import gymnasium as gym
import stable_baselines3 as sb3
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.vec_env.subproc_vec_env import SubprocVecEnv

def home():
    from stable_baselines3.common.monitor import Monitor
    return Monitor.__module__

def make():
    (env := gym.make("CartPole-v1")).home = home()
    return env

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        homes = [ActionMasker.__module__, pool.apply(home), *SubprocVecEnv([make]).get_attr("home")]
    child = [sys.executable, "-c", "import sb3_contrib; print(sb3_contrib.get_system_info.__module__)"]
    homes.append(subprocess.check_output(child, text=True))
    print(*{each.partition(".")[0] for each in homes}, sb3.__version__, sys.argv[1:])
    sys.exit(7)
"""


def python(*arguments, cwd):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)


@pytest.mark.slow
def test_a_program_and_every_kind_of_child_get_paceline(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    done = python("-m", "paceline", "run", "train.py", "--help", "-m", "a b", cwd=tmp_path)
    assert (done.stdout, done.returncode) == ("paceline 2.9.0 ['--help', '-m', 'a b']\n", 7), done.stderr


def test_a_module_gets_the_very_classes_and_no_others(tmp_path):
    (tmp_path / "check.py").write_text("""
import importlib.util, paceline.common.logger, stable_baselines3.common.logger as theirs, stable_baselines3
assert theirs is paceline.common.logger is stable_baselines3.common.logger
assert theirs.__spec__.name == "paceline.common.logger"
assert importlib.util.find_spec("stable_baselines3.common.nothing") is None
paceline.patch_sb3()
print("sound")
""")
    done = python("-m", "paceline", "run", "-m", "check", cwd=tmp_path)
    assert done.stdout == "sound\n", done.stderr


def test_patching_takes_effect_in_a_running_process_and_in_its_children(tmp_path):
    show = "import stable_baselines3 as s; print(s.get_system_info.__module__, flush=True)"
    code = f"import paceline, subprocess, sys; paceline.patch_sb3(); {show}; "
    code += f"subprocess.run([sys.executable, '-c', {show!r}])"
    assert python("-c", code, cwd=tmp_path).stdout.split() == ["paceline.reporting.system"] * 2


def test_patching_is_refused_once_sb3_has_been_imported():
    before = [*sys.path]
    with pytest.raises(SettingError, match="stable_baselines3 has been imported already"):
        paceline.patch_sb3()
    assert sys.path == before


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["absent.py"], "no script absent.py"), (["-m"], "a module"), (["-u", "x"], "not -u"), (["train.py"], "Move or")],
)
def test_a_mistake_gets_one_line(arguments, words, tmp_path):
    for name in ("train.py", "sb3_contrib.py"):
        (tmp_path / name).touch()
    done = python("-m", "paceline", "run", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert words in done.stderr


@pytest.mark.parametrize("library", [sb3, contrib], ids=lambda library: library.__name__)
def test_each_module_and_each_of_its_public_names_can_be_imported(library):
    missing = []
    for found in pkgutil.walk_packages(library.__path__, f"{library.__name__}."):
        theirs, path = importlib.import_module(found.name), found.name.replace(library.__name__, "paceline")
        names = [name for name, x in vars(theirs).items() if callable(x) and x.__module__ == found.name]
        try:
            ours = importlib.import_module(path)
            missing += [f"{path}.{name}" for name in names if not (name.startswith("_") or hasattr(ours, name))]
        except ImportError:
            missing.append(path)
    assert missing == []
