"""Times a training step of small networks with various layers, on a tape and in eager PyTorch, on one thread.

    python benchmarks/layers.py [TEXT...]

A step is the forward pass, the backward pass and Adam. Each time is the least of many.
"""

import sys
import time
import timeit
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from paceline import engine


def critic(*layers: Callable[[int], nn.Module]) -> nn.Module:
    hidden = [[nn.Linear(inputs, 64), *(layer(64) for layer in layers), nn.ReLU()] for inputs in (4, 64)]
    return nn.Sequential(*hidden[0], *hidden[1], nn.Linear(64, 1))


class SeparateCritics(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([network(x) for network in self])


class BatchedCritics(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        shapes = [(4, 64), (64, 64), (64, 1)]
        self.weights = nn.ParameterList(torch.randn(count, *shape) / 8 for shape in shapes)
        self.biases = nn.ParameterList(torch.zeros(count, 1, shape[1]) for shape in shapes)

    def forward(self, x: Tensor) -> Tensor:
        x = x.expand(len(self.weights[0]), *x.shape)
        for i, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = torch.baddbmm(bias, x.relu() if i else x, weight)
        return x


def transformer(width: int, dropout: float) -> nn.Module:
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(width, 4, 2 * width, dropout, batch_first=True), 2)


def convolutions(norm: Callable[[int], nn.Module]) -> nn.Module:
    return nn.Sequential(nn.Conv2d(4, 32, 3), norm(32), nn.ReLU(), nn.Conv2d(32, 32, 3))


CASES: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "A critic, 64x64": (critic, (100, 4)),
    "With layer norm": (lambda: critic(nn.LayerNorm), (100, 4)),
    "With batch norm": (lambda: critic(nn.BatchNorm1d), (100, 4)),
    "With RMS norm": (lambda: critic(nn.RMSNorm), (100, 4)),
    "10 critics, apart": (lambda: SeparateCritics(critic() for _ in range(10)), (100, 4)),
    "10 critics, by `baddbmm`": (lambda: BatchedCritics(10), (100, 4)),
    "Convolutions with batch norm": (lambda: convolutions(nn.BatchNorm2d), (32, 4, 12, 12)),
    "Convolutions with group norm": (lambda: convolutions(lambda width: nn.GroupNorm(4, width)), (32, 4, 12, 12)),
    "`nn.LSTM`, 64 units": (lambda: nn.LSTM(16, 64), (32, 16, 16)),
    "`nn.LSTM`, 256 units": (lambda: nn.LSTM(64, 256), (64, 32, 64)),
    "`nn.GRU`, 64 units": (lambda: nn.GRU(16, 64), (32, 16, 16)),
    "Transformer, width 32, with dropout": (lambda: transformer(32, 0.1), (64, 8, 32)),
    "Transformer, width 64": (lambda: transformer(64, 0.0), (32, 64, 64)),
}


def captured_step(name: str, eager: bool) -> Any:
    make, shape = CASES[name]
    network, x = make(), torch.randn(shape)
    optimizer = engine.Adam(network.parameters())

    def step() -> None:
        y = network(x)
        engine.minimize(((y[0] if isinstance(y, tuple) else y) - 1).square().mean(), optimizer)

    return engine.capture(step, generator=engine.Generator(0), eager=eager)


def least_microseconds(step: Callable[[], None]) -> float:
    return 1e6 * min(timeit.repeat(step, number=1, repeat=int(0.3 / timeit.timeit(step, number=1)) + 5))


def main() -> None:
    torch.set_num_threads(1)
    print("| Network | Input | Tape, µs | Eager, µs | Calls to PyTorch | To record, s |\n|---|---|--:|--:|--:|--:|")
    for name, (_, shape) in CASES.items():
        if any(text in name for text in sys.argv[1:] or [""]):
            tape, eager, start = captured_step(name, False), captured_step(name, True), time.process_time()
            tape()
            recording, calls = time.process_time() - start, sum(each.times for each in tape.explain().fallbacks)
            times = f"{least_microseconds(tape):,.0f} | {least_microseconds(eager):,.0f}"
            print(f"| {name} | {'x'.join(map(str, shape))} | {times} | {calls} | {recording:.1f} |", flush=True)


if __name__ == "__main__":
    main()
