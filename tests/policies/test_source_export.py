"""Policies as C and as NumPy. benchmarks/export.py builds every kind of policy, also for a Cortex-M."""

import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gymnasium.spaces import Box, Dict, Discrete

from benchmarks.export import CASES, STRICT, TOLERANCE, load_source, random_policy, source_difference
from paceline import Policy
from paceline.errors import FileError, SettingError
from paceline.policies import Decision
from tests.cli.test_commands import paceline  # noqa: F401

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
BOTH = ["py", pytest.param("c", marks=needs_cc)]
TABLE = torch.arange(12.0).view(4, 3) / 7


class Formula(Policy):
    def __init__(self, function, space=Box(-2, 2, (12,))):  # noqa: B008
        super().__init__(space, Box(-np.inf, np.inf, (1,)))
        self.function = function

    def act(self, observation, carry, deterministic):
        result = self.function(observation).reshape(
            len(observation["a"] if isinstance(observation, dict) else observation), -1
        )
        return Decision((result * torch.arange(1.0, result.shape[1] + 1)).sum(1, keepdim=True) / result.shape[1])


@pytest.mark.thinned(8)
@pytest.mark.parametrize("name", [name for name in CASES if name not in ("ppo Nature", "ppo Dict")])
def test_every_kind_of_policy_acts_as_in_predict(name, tmp_path):
    assert source_difference(random_policy(name), tmp_path / "policy.py") < TOLERANCE


@needs_cc
@pytest.mark.parametrize("name", ["everything", "ppo integer actions"])
def test_the_c_builds_without_a_warning_and_acts_as_in_predict(name, tmp_path):
    assert source_difference(random_policy(name), tmp_path / "policy.c") < TOLERANCE


@pytest.mark.parametrize("format", BOTH)
def test_each_kind_of_instruction(format, tmp_path):
    def function(x):
        grid, index = x.view(-1, 1, 3, 4), (x[:, :3].abs() * 1.9).long()
        parts = [
            F.max_pool2d(grid, 3, 2, 1),
            F.conv2d(grid, TABLE.view(2, 1, 2, 3), stride=(2, 1), padding=1),
            grid[:, 0].transpose(1, 2) @ grid[:, 0],
            grid.cumsum(2),
            grid[:, 0].argmin(1),
            grid.amax(2) - grid.var(2),
            TABLE[index],
            torch.zeros_like(x).scatter_add(1, index, x[:, :3]),
            F.layer_norm(x, [12]).softmax(1),
            F.gelu(x)
            + F.elu(x)
            + x.sin().lerp(x.cos(), x.sigmoid())
            + x.abs() ** x
            + (4 * x).floor()
            + (4 * x).round(),
            (x > 0) & (x < 1),
            x.double().clamp(-1, 1).abs().sqrt(),
        ]
        return torch.cat([part.reshape(len(x), -1).float() for part in parts], 1)

    assert source_difference(Formula(function), tmp_path / f"policy.{format}") < TOLERANCE


@pytest.mark.parametrize("format", BOTH)
def test_no_input_gets_a_masked_action_or_reaches_outside_an_array(format, tmp_path):
    for name, size in (("dqn dueling, masks", 5), ("maskableppo", 1)):
        sizes = random_policy(name).export(file := tmp_path / f"p{size}.{format}")["sizes"]
        act, action = load_source(file), np.zeros(sizes["action"], np.float32)
        mask, legal = ([0, 0, 0, 7, 0], [1]) if size == 5 else ([0, 0, 1, 0, 1, 0, 0], [2, 1])
        for odd in (np.nan, np.inf, -np.inf, 1e30, -1e9):
            act(np.full(size, odd, np.float32), np.uint8(mask), np.zeros(0, np.float32), action)
            assert action.tolist() == legal


def test_a_policy_whose_mask_fails_on_nan_is_refused(tmp_path):
    class Careless(Policy):
        takes_masks = use_masking = True

        def act(self, situation, carry, deterministic):
            return Decision((situation.observation - 1e9 * ~situation.action_mask).argmax(1))

    with pytest.raises(SettingError, match="chose a masked action for an observation of nan"):
        Careless(Box(-1, 1, (3,)), Discrete(3)).export(tmp_path / "policy.py")


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.tan(), r"tan at test_source_export.py:\d+ has no source code"),
        (lambda x: x.sort().values, "sort at"),
        (lambda x: x + torch.rand_like(x), "rand_like at .* draws random numbers"),
        (lambda x: x if x.sum() > 0 else -x, "reads a tensor's value in Python at test_source_export.py"),
        (lambda x: x + TABLE.add_(0).sum(), "add_ at .* keeps a state"),
    ],
)
def test_what_has_no_source_code_is_refused_by_name(function, cause, tmp_path):
    with pytest.raises(SettingError, match=cause):
        Formula(function).export(tmp_path / "policy.c")
    assert not [*tmp_path.iterdir()]


@needs_cc
def test_two_policies_link_together_and_keys_stay_text(tmp_path):
    space = Dict({"a": Box(-1, 1, (1,)), '*/ ??/\n#error "\\': Discrete(3)})
    Formula(lambda x: 2 * x["a"], space).export(tmp_path / "left.c")
    Formula(lambda x: 3 * x["a"], space).export(tmp_path / "right-2.c")
    (tmp_path / "main.c").write_text("""#include <stdio.h>
#include "left.h"
#include "right-2.h"
int main(void) {
    float x[LEFT_OBSERVATION_SIZE] = {1, 0.5f}, a, b;
    left_act(x, NULL, NULL, &a);
    right_2_act(x, NULL, NULL, &b);
    return printf("%g %g", a, b) < 0;
}
""")
    subprocess.run(["cc", *STRICT, "main.c", "left.c", "right-2.c", "-lm"], cwd=tmp_path, check=True)
    assert subprocess.run(tmp_path / "a.out", capture_output=True, text=True).stdout == "1 1.5"
    assert '[1] "observation.a": numbers from -1 to 1\n' in (tmp_path / "left.h").read_text()


def test_the_module_needs_only_numpy_and_refuses_wrong_arguments(tmp_path):
    policy = random_policy("everything")
    policy.export(tmp_path / "policy.py")
    script = "import sys, policy; assert not {'torch', 'paceline', 'gymnasium'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    module, observation = runpy.run_path(str(tmp_path / "policy.py")), policy.observation_space.sample()
    mask, memory = np.ones(module["MASK_SIZE"]), np.zeros(module["MEMORY_SIZE"], np.float32)
    expected = policy.predict(observation, deterministic=True, action_masks=mask)[0]
    np.testing.assert_allclose(module["policy_act"](observation, mask, memory)[:2], expected["force"], atol=1e-5)
    assert (memory.size, memory.any()) == (16, True)
    for arguments, cause in [((None, memory), "mask has 14"), ((mask, memory.astype(float)), "memory is written to")]:
        with pytest.raises(ValueError, match=cause):
            module["act"](observation, *arguments)


def test_the_command_replaces_only_an_export(paceline, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("PATH", "")
    (policy := random_policy("ppo gSDE")).save("policy.zip")
    for _ in range(2):
        code, output, _ = paceline("export policy.zip drive.c")
        assert (code, "drive_act(observation[5], mask[0], memory[0], action[2])\n  Run as NumPy" in output) == (0, True)
    (tmp_path / "train.py").write_text("mine")
    (tmp_path / "motor.h").write_text("mine")
    for name, cause in [("train.py", "isn't an exported"), ("motor.c", "motor.h already"), ("2 x.c", "start it with")]:
        with pytest.raises(FileError, match=cause):
            policy.export(name)
    assert "only the deterministic action" in paceline("export policy.zip other.c --stochastic")[2]
    assert {each.name for each in tmp_path.iterdir()} == {"policy.zip", "drive.c", "drive.h", "train.py", "motor.h"}
