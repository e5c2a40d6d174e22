"""What speed.py times. This file is also read in the peers' environment, which has no Paceline."""

import time
from typing import Any, NamedTuple

import gymnasium as gym


class Case(NamedTuple):
    algorithm: str
    env: str
    window: int
    """Steps in one timed turn, and in the warm-up."""
    settings: dict[str, Any] = {}  # noqa: RUF012
    n_envs: int = 1
    policy: str = "MlpPolicy"
    peers: tuple[str, ...] = ("sb3",)


def widths(*net_arch: int, **more: Any) -> dict[str, Any]:
    return {"policy_kwargs": {"net_arch": list(net_arch), **more}}


WITH_SBX = {"peers": ("sb3", "sbx")}
ATARI = "PongNoFrameskip-v4"
CASES = {
    "PPO, CartPole": Case("PPO", "CartPole-v1", 4096, **WITH_SBX),
    "PPO, 8 CartPoles, 32 steps, batch 256, 20 epochs": Case(
        "PPO", "CartPole-v1", 8192, {"n_steps": 32, "batch_size": 256, "n_epochs": 20}, 8, **WITH_SBX
    ),
    "PPO, HalfCheetah": Case("PPO", "HalfCheetah-v5", 4096, **WITH_SBX),
    "DQN, CartPole, 64x64": Case("DQN", "CartPole-v1", 4000, widths(64, 64), **WITH_SBX),
    "SAC, Pendulum, 64x64, batch 100": Case(
        "SAC", "Pendulum-v1", 800, {"batch_size": 100, **widths(64, 64)}, peers=("sb3", "sbx", "rltools")
    ),
    "SAC, HalfCheetah, 256x256": Case("SAC", "HalfCheetah-v5", 250, widths(256, 256), **WITH_SBX),
    "TD3, HalfCheetah, 256x256": Case("TD3", "HalfCheetah-v5", 250, widths(256, 256), **WITH_SBX),
    "PPO, Dict CartPole, own extractor with LayerNorm and SiLU": Case("PPO", "DictCartPole", 2048, policy="own"),
    "A2C, CartPole": Case("A2C", "CartPole-v1", 2000),
    "TRPO, CartPole": Case("TRPO", "CartPole-v1", 4096),
    "TQC, Pendulum, 64x64": Case("TQC", "Pendulum-v1", 200, widths(64, 64)),
    "QR-DQN, CartPole, 64x64": Case("QRDQN", "CartPole-v1", 600, widths(64, 64)),
    "DQN with HER, 15 bits, 64x64": Case(
        "DQN",
        "paceline.envs:paceline/BitFlipping-v0",
        2000,
        {"replay_buffer_class": "HER", **widths(64, 64)},
        1,
        "MultiInputPolicy",
    ),
    "Recurrent PPO, CartPole, 64 units": Case(
        "RecurrentPPO", "CartPole-v1", 512, {"policy_kwargs": {"lstm_hidden_size": 64}}, policy="MlpLstmPolicy"
    ),
    "PPO, 8 Pongs, 128 steps, batch 256, 4 epochs": Case(
        "PPO", ATARI, 1024, {"n_steps": 128, "batch_size": 256, "n_epochs": 4}, 8, "CnnPolicy"
    ),
    "DQN, Pong": Case("DQN", ATARI, 400, {"buffer_size": 100_000}, 1, "CnnPolicy"),
    "PPO, 256 native CartPoles, 64 steps, batch 512, 1 epoch": Case(
        "PPO", "NativeCartPole", 10 * 256 * 64, {"n_steps": 64, "batch_size": 512, "n_epochs": 1}, 256, peers=()
    ),
}


def wake_core() -> None:
    """Before each turn, on both cores. After a pause, a virtual machine's core can be half as fast for half a second.

    Meanwhile the idle threads of the library before fall asleep.
    """
    end = time.perf_counter() + 0.8
    while time.perf_counter() < end:
        pass


def make_env(name: str) -> gym.Env:
    if name != "DictCartPole":
        return gym.make("CartPole-v1" if name == "NativeCartPole" else name)
    env, half = gym.make("CartPole-v1"), gym.spaces.Box(-float("inf"), float("inf"), (2,))
    space = gym.spaces.Dict(cart=half, pole=half)
    return gym.wrappers.TransformObservation(env, lambda x: {"cart": x[:2], "pole": x[2:]}, space)


def own_extractor(base: type) -> type:
    import torch
    from torch import nn

    class Extractor(base):
        def __init__(self, space: gym.spaces.Dict) -> None:
            super().__init__(space, 64)
            self.parts = nn.ModuleDict(
                {key: nn.Sequential(nn.Linear(2, 32), nn.LayerNorm(32), nn.SiLU()) for key in space}
            )

        def forward(self, observation: dict[str, torch.Tensor]) -> torch.Tensor:
            return torch.cat([part(observation[key]) for key, part in self.parts.items()], dim=1)

    return Extractor
