"""Ordinary but awkward things that people do with modules and gradients."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn
from torch.nn.utils import parameters_to_vector, parametrizations, vector_to_parameters
from torch.utils.checkpoint import checkpoint

from paceline import engine
from tests.engine.support import assert_close, mlp, random_tensor, training_step, twins


class Around(nn.Module):
    """A layer, and how to call it on a batch of 6 x 8."""

    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return self.call(self.layer, x)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]  # not the true one, to show that this is what runs


def as_images(layer, x):
    return layer(x.view(6, 2, 2, 2)).flatten(1)


def assign_in_place(_, x):
    x = x.clone()
    x[0], x[:, 1], x[2, 2:4] = 0.5, x[:, 2] * 2, torch.tensor([1.0, 2.0])
    x[x > 1] = 1
    return x[[1, 0, 2, 3, 5, 4]]


LAYERS = {
    "conv": lambda: Around(nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.MaxPool2d(3, 1, 1)), as_images),
    "batch norm": lambda: nn.Sequential(nn.Tanh(), nn.BatchNorm1d(8)),
    "group norm": lambda: nn.GroupNorm(2, 8),
    "instance norm": lambda: Around(nn.InstanceNorm2d(2, track_running_stats=True), as_images),
    "rms norm": lambda: nn.RMSNorm(8),
    "lstm": lambda: Around(nn.LSTM(8, 8, 2), lambda layer, x: layer(x.view(3, 2, 8))[0].flatten(0, 1)),
    "gru": lambda: Around(nn.GRU(8, 8), lambda layer, x: layer(x)[0]),
    "lstm cell": lambda: Around(nn.LSTMCell(8, 8), lambda layer, x: layer(x, layer(x))[0]),
    "attention": lambda: Around(nn.MultiheadAttention(8, 2), lambda layer, x: layer(x, x, x)[0]),
    "transformer": lambda: nn.TransformerEncoderLayer(8, 2, 16),
    "prelu": nn.PReLU,
    "rrelu": nn.RReLU,
    "dropout": nn.Dropout,
    "relu in place": lambda: nn.ReLU(inplace=True),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(8, 8)),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(8, 8)),
    "custom function": lambda: Around(None, lambda _, x: Cube.apply(x)),
    "shared weights": lambda: Around(nn.Linear(8, 8), lambda layer, x: layer(layer(x).relu())),
    "checkpoint": lambda: Around(nn.Linear(8, 8), lambda layer, x: checkpoint(layer, x, use_reentrant=False)),
    "made on the fly": lambda: Around(None, lambda _, x: nn.Softmax(1)(x) + torch.tensor([]).sum()),
    "assignment": lambda: Around(None, assign_in_place),
    "cross entropy": lambda: Around(None, lambda _, x: x + F.cross_entropy(x, x.argmin(1))),
    "one hot": lambda: Around(None, lambda _, x: x * F.one_hot(x.argmax(1), 8)),
    "normal": lambda: Around(None, lambda _, x: distributions.Normal(x, x.exp()).log_prob(x.flip(0))),
    "categorical": lambda: Around(
        None, lambda _, x: x + distributions.Categorical(logits=x).log_prob(x[0].argmax())[0]
    ),
    "beta": lambda: Around(None, lambda _, x: distributions.Beta(x.exp(), 2.0).rsample()),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_trains_as_it_does_eagerly(name):
    def build():
        model = mlp(LAYERS[name]())
        # A large eps, or Adam would magnify the rounding noise in gradients that are truly zero.
        step = training_step(model, engine.Adam(model.parameters(), lr=0.01, eps=1e-3))
        return step, lambda turn: list(model.state_dict().values())

    report = twins(build, calls=4)
    assert report.eager_calls <= (name == "lstm")


def replace_layer(model):
    model[1] = nn.Sigmoid()


def negate_gradient(weights):
    weights.grad.neg_()


def load_by_assigning(model):
    model.load_state_dict(mlp(nn.Dropout(), nn.BatchNorm1d(8)).state_dict(), assign=True)


MEDDLING = {
    "eval": lambda model: model.eval(),
    "eval of one part": lambda model: model[2].eval(),
    "freezing": lambda model: model[0].requires_grad_(False),
    "forward hook": lambda model: model[0].register_forward_hook(lambda _, __, y: y * 2),
    "forward pre-hook": lambda model: model.register_forward_pre_hook(lambda _, x: x[0] + 1),
    "backward hook": lambda model: model[3].register_full_backward_hook(lambda _, grads, __: (grads[0] * 2,)),
    "gradient hook": lambda model: model[0].weight.register_hook(lambda grad: -grad),
    "accumulation hook": lambda model: model[0].weight.register_post_accumulate_grad_hook(negate_gradient),
    "another layer": replace_layer,
    "one more layer": lambda model: model.append(nn.Tanh()),
    "another forward": lambda model: setattr(model[1], "forward", torch.tanh),
    "another parameter": lambda model: setattr(model[3], "bias", nn.Parameter(torch.ones(2))),
    "no bias": lambda model: setattr(model[3], "bias", None),
    "to and fro": lambda model: model.to(torch.float64).to(torch.float32),
    "shared memory": lambda model: model.share_memory(),
    "loading": lambda model: model.load_state_dict(mlp(nn.Dropout(), nn.BatchNorm1d(8)).state_dict()),
    "loading by assigning": load_by_assigning,
    "from a vector": lambda model: vector_to_parameters(
        parameters_to_vector(model.parameters()) * 2, model.parameters()
    ),
    "new initial weights": lambda model: nn.init.orthogonal_(model[0].weight),
    "a deep copy": lambda model: copy.deepcopy(model)[0].weight.data.zero_(),
}


@pytest.mark.parametrize("name", MEDDLING)
def test_meddling_with_a_model_takes_effect(name):
    def build():
        model = mlp(nn.Dropout(), nn.BatchNorm1d(8))

        def meddle(turn):
            if turn == 3:
                MEDDLING[name](model)

        return training_step(model, engine.Adam(model.parameters(), lr=0.05, eps=1e-3)), meddle

    assert twins(build, calls=7).eager_calls == 0


def test_a_global_hook():
    function = engine.capture(nn.Tanh())
    for _ in range(3):
        function(torch.zeros(1))
    with nn.modules.module.register_module_forward_hook(lambda _, __, y: y + 1):
        assert function(torch.zeros(1)) == 1
    assert function(torch.zeros(1)) == 0


def test_switching_modes_reuses_both_tapes():
    def build():
        model = mlp(nn.BatchNorm1d(8))
        return torch.no_grad()(lambda x: model(x)), lambda turn: model.train(turn % 2 == 0).training

    assert twins(build).captures == 2


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradient_accumulation(set_to_none):
    def build():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        def meddle(turn):
            if turn % 3 == 0:
                optimizer.step()
                optimizer.zero_grad(set_to_none)
            return [weights.grad for weights in model.parameters()]

        return lambda x: model(x).square().sum().backward(), meddle

    assert twins(build, calls=20).captures == 2


def test_eager_backward_passes_in_between():
    def build():
        model = mlp()

        def backward(x):
            model(x).square().sum().backward()

        def meddle(turn):
            if turn % 4 == 3:
                model.zero_grad()
            if turn % 2:
                backward(torch.ones(4))
            return [weights.grad for weights in model.parameters()]

        return backward, meddle

    twins(build, calls=16)


def test_a_step_written_by_hand():
    def build():
        model = mlp()

        def step(x):
            model(x).square().mean().backward()
            for weights in model.parameters():
                weights.data -= 0.1 * weights.grad.data
                weights.grad = None
            return model(x).detach()

        return step

    assert twins(build).captures <= 2


def test_a_branch_on_whether_there_is_a_gradient():
    def build():
        weights = nn.Parameter(torch.ones(4))

        def function(x):
            had_gradient, weights.grad = weights.grad is not None, None
            (weights * x).sum().backward()
            return x * had_gradient

        def meddle(turn):
            if turn % 4 == 3:
                weights.grad = None

        return function, meddle

    assert twins(build).captures == 2


def test_freezing_and_loading_within_the_function():
    def build():
        model, target = mlp(), mlp()
        step = training_step(model)

        def function(x):
            model[2].requires_grad_(False)
            step(x)
            model[2].requires_grad_(True)
            target.load_state_dict(model.state_dict())
            return step(x), target(x).detach()

        return function

    assert twins(build).captures == 1


def test_function_transforms():
    twins(lambda: torch.vmap(torch.func.grad(lambda row: row.sin() @ row)))


def test_a_gradient_penalty_on_the_argument():
    def build():
        model = mlp()
        optimizer = engine.Adam(model.parameters())

        def step(x):
            (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
            engine.minimize(slope.square().sum(), optimizer)
            return slope.detach()

        return step

    assert twins(build).captures == 1


def test_a_gradient_left_on_an_argument_reaches_the_caller():
    x = torch.ones(2)
    with pytest.warns(engine.EagerWarning, match="gradient among its arguments"):
        engine.capture(lambda x: (x.requires_grad_() * 3).sum().backward())(x)
    assert x.grad.tolist() == [3, 3]


@pytest.mark.parametrize("function", [lambda model: model(torch.ones(4)), lambda model: model[0].bias])
def test_a_result_that_needs_gradients_keeps_them(function):
    model = mlp()
    with pytest.warns(engine.EagerWarning, match="needs gradients"):
        result = engine.capture(function)(model)
    result.sum().backward()
    assert model[0].bias.grad is not None


def test_an_argument_from_an_outer_graph_keeps_it():
    weights = torch.ones(2, requires_grad=True)
    with pytest.warns(engine.EagerWarning, match="graph from outside"):
        engine.capture(lambda y: y.sum().backward())(weights * 3)
    assert weights.grad.tolist() == [3, 3]


def test_an_outer_graph_notices_that_a_tape_changed_its_weights():
    model, x = mlp(), random_tensor((6, 4))
    step = engine.capture(training_step(model))
    step(x), step(x)
    stale = model(x).sum()
    step(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize("inside", [False, True])
def test_inference_mode(inside):
    model = mlp(nn.LayerNorm(8))
    function = engine.capture(torch.inference_mode()(model) if inside else model)
    for turn in range(6):
        with torch.inference_mode() if turn % 3 == 0 else torch.no_grad():
            x = random_tensor((6, 4), seed=turn)
            assert_close(function(x), model(x))
    assert not function.explain().fallbacks


def test_running_statistics_in_inference_mode():
    def build():
        layer = nn.BatchNorm1d(4)
        return torch.inference_mode()(layer), lambda turn: layer.running_mean

    twins(build)


def test_state_made_in_inference_mode():
    with torch.inference_mode():
        total = torch.zeros(2)
        add = engine.capture(lambda x: total.add_(x))
        assert [add(torch.ones(2))[0] for _ in range(4)] == [1, 2, 3, 4]


def test_autocast():
    model, x = mlp(), random_tensor((6, 4))

    @torch.no_grad()
    def function(x):
        with torch.autocast("cpu", enabled=False):
            exact = F.conv1d(x[None], torch.full((1, 6, 1), 1 / 3))
        return model(x), exact

    captured = engine.capture(function)
    for dtype in (None, torch.bfloat16, torch.bfloat16, torch.bfloat16, torch.float16, None):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            assert_close(captured(x), function(x))
            with torch.no_grad():
                model[0].weight.mul_(1.5)


def test_the_weights_that_autocast_keeps_are_not_baked_in():
    model, x = mlp(), random_tensor((6, 4))
    captured = engine.capture(model)
    for _ in range(4):
        with torch.no_grad():
            model[0].weight.mul_(1.5)
            with torch.autocast("cpu"):
                expected = model(x)
                assert_close(captured(x), expected)
