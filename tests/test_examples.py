"""Every file of examples/ runs, at a tiny size."""

import inspect
import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))
TINY = {"steps": 200, "trials": 1, "seeds": 1, "episodes": 1, "processes": 0, "seconds": 0.1}
NEEDS = {
    "compare_mujoco": ["mujoco", "matplotlib"],
    "from_sb3": ["stable_baselines3", "onnxruntime", "onnxscript"],
    "inventory": ["optuna"],
    "self_play": ["pettingzoo"],
}
PRINTS = {
    "compare_mujoco": r"beats A2C: [01]\.\d\d.*\nWrote report\.html",
    "demonstrations": r"Controller: return -.*Clone: return -.*Fine-tuned: return -.*logs alone: return -",
    "self_play": r"Against random play: won \d.*Against the tactician: won \d",
    "from_sb3": r"return -\d+ .*Eval at .*pendulum\.onnx",
    "new_algorithm": r"Munchausen\.update: 1 captures, 0 eager calls.*return \d+\.\d ± .* of 10 episodes",
    # The exported policy earns what the agent did in the same episode.
    "inventory": r"nothing wrong.*It compiles.*Diagnosis: .*Agent: return (-?[\d.]+) .*\nC: return \1 ",
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: file.stem)
def test_an_example_prints_its_results(file, tmp_path, monkeypatch, capsys):
    for module in NEEDS.get(file.stem, []):
        pytest.importorskip(module)
    monkeypatch.chdir(tmp_path)
    main = runpy.run_path(str(file))["main"]
    main(**{name: TINY[name] for name in inspect.signature(main).parameters.keys() & TINY})
    assert re.search(PRINTS[file.stem], capsys.readouterr().out, re.S)
