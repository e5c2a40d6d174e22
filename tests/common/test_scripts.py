"""Whole scripts for SB3, with only the package's name changed and SB3 blocked."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest

import paceline
from benchmarks.sb3_scripts import run, sb3_blocked
from paceline.common import paths

OWN = sorted((Path(__file__).parent / "scripts").glob("*.py"))
SHARED = sorted((Path(__file__).parents[3] / "shared" / "sb3-scripts").glob("*.py"))


@pytest.mark.parametrize("script", OWN + SHARED, ids=lambda script: script.stem)
def test_a_script_passes_its_own_assertions(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    assert "assert " in script.read_text()
    run(script)


def test_sb3_is_out_of_reach_there():
    importlib.import_module("stable_baselines3.common.noise")
    with sb3_blocked(), pytest.raises(ImportError):
        importlib.import_module("stable_baselines3.common.noise")


def test_every_path_in_the_table_gives_its_names():
    for path, names in paths.MODULES.items():
        module = importlib.import_module(f"paceline.{path}")
        assert all(getattr(module, name) is not None for name in names)
    assert not hasattr(paceline.ppo, "nothing")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("paceline.ppo.nothing")


def test_dotted_access_needs_only_the_package_which_loads_nothing_heavy():
    code = (
        "import sys, paceline; paceline.sac.policies, paceline.common.recurrent.policies, paceline.common.maskable\n"
        "assert not {'torch', 'numpy', 'gymnasium'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
    assert paceline.her.her_replay_buffer.HerReplayBuffer is paceline.HerReplayBuffer
    assert paceline.dqn.dqn.DQN is paceline.DQN


def test_every_public_name_of_these_modules_of_sb3_is_here():
    modules = "callbacks env_util evaluation monitor noise buffers torch_layers atari_wrappers results_plotter"
    for path in [*modules.split(), "preprocessing", "running_mean_std", "type_aliases"]:
        theirs, ours = (importlib.import_module(f"{top}.common.{path}") for top in ("stable_baselines3", "paceline"))
        names = [name for name, x in vars(theirs).items() if getattr(x, "__module__", "") == theirs.__name__]
        assert [name for name in names if not name.startswith(("_", "Self")) and not hasattr(ours, name)] == []
    for package in ("stable_baselines3", "sb3_contrib"):
        for path in ("", ".common.vec_env", ".common.envs"):
            ours = importlib.import_module(f"paceline{path}")
            assert all(hasattr(ours, name) for name in importlib.import_module(package + path).__all__)
