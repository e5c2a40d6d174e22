"""Training on a GPU: on CUDA where there is one, and on the simulated device everywhere."""

import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest
import torch

from paceline import DQN, PPO, SAC
from paceline.errors import SettingError
from paceline.training.learning import hardware
from tests.accelerator import scenarios
from tests.probes import Sampled, name_of, small

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@needs_cuda
@pytest.mark.parametrize("way", scenarios.WAYS)
@pytest.mark.parametrize("case", scenarios.CASES)
def test_cuda_learns_what_the_cpu_does(case, way):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        scenarios.learns_what_the_cpu_does(case, "cuda", way)


@needs_cuda
@pytest.mark.parametrize("scenario", scenarios.WHOLE, ids=name_of)
def test_on_cuda(scenario):
    scenario("cuda")


@pytest.mark.skipif(torch.cuda.is_available(), reason="PyTorch allows one kind of accelerator")
@pytest.mark.slow
def test_on_the_simulated_device():
    subprocess.run([sys.executable, "-m", scenarios.__name__], cwd=Path(__file__).parents[2], check=True, timeout=300)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_missing_gpu_is_named_with_the_cure():
    with pytest.raises(SettingError, match=r"There is no device 'cuda:0' here.*Pass device='cpu'"):
        small(PPO, "CartPole-v1", device=torch.device("cuda", 0))


@pytest.fixture
def chosen(monkeypatch):
    """Pretends that there is a GPU, and notes which device is asked for."""
    names = []
    monkeypatch.setattr(hardware, "has_gpu", lambda: True)
    monkeypatch.setattr(hardware, "find", lambda name: names.append(name) or torch.device("cpu"))
    return names


def test_auto_takes_a_gpu_only_for_large_networks(chosen):
    images = Sampled(gym.spaces.Box(0, 255, (4, 84, 84), "uint8"), gym.spaces.Discrete(2))
    SAC("MlpPolicy", "Pendulum-v1")
    SAC("MlpPolicy", "Pendulum-v1", policy_kwargs={"net_arch": [512, 512]})
    agent = DQN("CnnPolicy", images, buffer_size=10)
    assert chosen == ["cpu", "cuda", "cuda"]
    convolutions = 20 * 20 * 32 * 4 * 64 + 9 * 9 * 64 * 32 * 16 + 7 * 7 * 64 * 64 * 9
    assert hardware.multiplications(agent.policy) == pytest.approx(convolutions + 3136 * 512, rel=1e-3)


@pytest.mark.parametrize(("device", "lines"), [("auto", 1), ("cpu", 0)])
def test_auto_says_when_it_leaves_a_gpu_idle(chosen, capsys, device, lines):
    small(DQN, "CartPole-v1", device=device, engine="eager").learn(2).learn(2, reset_num_timesteps=False)
    assert capsys.readouterr().err.count("training on the CPU") == lines


def test_auto_says_in_one_line_that_a_gpu_is_untested(capsys):
    hardware.explain_choice(torch.device("cuda", 0))
    (line,) = capsys.readouterr().err.splitlines()
    assert "training on cuda:0" in line
    assert "untested" in line
