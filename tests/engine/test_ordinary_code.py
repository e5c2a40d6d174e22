"""Ordinary code trains on one tape, as it does eagerly."""

import collections
import contextlib
import dataclasses
import enum
import functools
import itertools
import operator
import os

import gymnasium as gym
import numpy as np
import pytest
import torch
import torch.distributions as D
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint_sequential

from tests.engine.support import training_step, twins


class Kind(enum.Enum):
    SMALL = 1
    LARGE = 2


@dataclasses.dataclass(frozen=True)
class Config:
    gain: float = 2.0
    kind: Kind = Kind.SMALL
    sizes: tuple = (1, 2)


CONFIG, PRIOR, COVARIANCE = Config(), D.Normal(torch.zeros(4), torch.ones(4)), torch.eye(4) + 0.1
SPACE = gym.spaces.Dict(box=gym.spaces.Box(-1, 1, (4,)), choice=gym.spaces.Discrete(3))


class Around(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.first, self.others = function, nn.Linear(4, 4), nn.ModuleList(modules)

    def forward(self, x):
        return self.function(self.first(x), *self.others)


@contextlib.contextmanager
def evaluating(module):
    was_training = module.training
    module.eval()
    try:
        yield module
    finally:
        module.train(was_training)


def without_dropout(x, module):
    with evaluating(module):
        return module(x)


def with_half_the_gradient(x):
    x.register_hook(lambda grad: grad / 2)
    return x


def by_pattern(x):
    match CONFIG:
        case Config(gain, kind=Kind.SMALL):
            return x * gain


def grouped(x):
    groups = collections.defaultdict(list)
    for i, column in enumerate(x.unbind(1)):
        groups[i % 2].append(column)
    first, *others = map(sum, groups.values())
    others.append(first)
    return torch.stack(others)


def importing(x):
    from torch.nn import functional

    return functional.relu(x)


def squashed(x):
    distribution = D.TransformedDistribution(D.Independent(D.Normal(x, 1.0), 1), [D.TanhTransform(cache_size=1)])
    return distribution.log_prob(distribution.rsample())


FUNCTIONS = {
    "config": lambda x: x * (CONFIG.gain if CONFIG.kind is Kind.SMALL else 1) * dataclasses.asdict(CONFIG)["gain"],
    "space": lambda x: x * int(SPACE["choice"].n) * len(SPACE.spaces) * torch.as_tensor(SPACE["box"].high),
    "numpy": lambda x: x * float(np.prod(x.shape)) / np.sqrt(4) + torch.tensor(np.linspace(0, 1, 4)).float(),
    "iterators": lambda x: functools.reduce(operator.add, itertools.chain([x], (x * n for n in CONFIG.sizes))),
    "text": lambda x: x * len(f"{CONFIG.gain:.2f}".split(".")) * float(os.environ.get("NO_SUCH_GAIN", "1")),
    "a layer made on the spot": lambda x: nn.Softmax(dim=1)(x),
    "a gradient penalty": lambda x: torch.autograd.grad(x.tanh().sum(), x, create_graph=True)[0],
    "a multivariate normal": lambda x: D.MultivariateNormal(x, COVARIANCE).log_prob(2 * x),
    "a divergence": lambda x: D.kl_divergence(D.Normal(x, 1.0), PRIOR),
    "a mixture": lambda x: D.MixtureSameFamily(D.Categorical(logits=x), D.Normal(x, 1.0)).log_prob(x[:, 0]),
    **{each.__name__: each for each in (with_half_the_gradient, by_pattern, grouped, importing, squashed)},
}
MODELS = {name: functools.partial(Around, function) for name, function in FUNCTIONS.items()} | {
    "a mode for a block": lambda: Around(without_dropout, nn.Dropout()),
    "a weight penalty": lambda: Around(
        lambda x, net: x + nn.utils.parameters_to_vector(net.parameters()).sum(), nn.Linear(2, 2)
    ),
    "checkpoints": lambda: Around(
        lambda x, net: checkpoint_sequential(net, 2, x, use_reentrant=False), nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    ),
    "pruning": lambda: prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "parametrised spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
    "parametrised weight norm": lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_stays_on_the_tape(name):
    report = twins(lambda: training_step(MODELS[name]()), calls=4)
    assert (report.captures, report.eager_calls) == (1, 0)


def test_a_tensor_that_a_hook_keeps_is_that_of_the_last_call():
    def build():
        model, outputs = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), {}

        def keep(module, _, output):
            outputs["first"] = module.last = output.detach()

        model[0].register_forward_hook(keep)
        return training_step(model), lambda turn: (dict(outputs), getattr(model[0], "last", None))

    report = twins(build)
    assert (report.captures, report.eager_calls) == (1, 0)


def test_a_pruned_layer_shows_its_current_weight_and_follows_a_new_mask():
    def build():
        layer = prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.25)

        def meddle(turn):
            if turn == 5:
                prune.l1_unstructured(layer, "weight", 0.5)
            return layer.weight

        return training_step(layer), meddle

    assert twins(build).captures == 2


def test_filling_a_cache_of_plain_values_keeps_the_first_call_on_a_tape():
    """Or a resumed run would round differently from an unbroken one."""

    def build():
        size = functools.cache(lambda shape: shape.numel())
        return lambda x: x / size(x.shape)

    report = twins(build)
    assert (report.captures, report.eager_calls) == (1, 0)
