"""The capturable optimisers and training helpers, against `torch.optim`."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from paceline import engine
from tests.engine.support import CALLS, assert_close, mlp, random_tensor, training_step, twins

NAMES = ["Adam", "AdamW", "RMSprop"]


class Run:
    """A network trained by the engine in `mode` "captured" or "eager", or else by plain `torch.optim`."""

    def __init__(self, mode, make_optimizer, max_grad_norm=None):
        torch.manual_seed(0)
        self.model = mlp()
        self.model[0].unused = nn.Parameter(torch.ones(3))
        self.optimizer = make_optimizer(torch.optim if mode == "torch" else engine, self.model)
        self.max_grad_norm = max_grad_norm
        self.step = self.plain_step if mode == "torch" else engine.capture(self.engine_step, eager=mode == "eager")

    def engine_step(self, x):
        engine.minimize((self.model(x) - 3).square().mean(), self.optimizer, self.max_grad_norm)

    def plain_step(self, x):
        self.optimizer.zero_grad()
        (self.model(x) - 3).square().mean().backward()
        if self.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.max_grad_norm)
        self.optimizer.step()

    def train(self, meddle=None, calls=CALLS):
        for turn in range(calls):
            if meddle:
                meddle(self, turn)
            self.step(random_tensor((6, 4), seed=turn).to(self.model[0].weight.dtype))
        return self

    @property
    def weights(self):
        return [*self.model.parameters()]


def optimizer(name, **settings):
    return lambda library, model: getattr(library, name)(model.parameters(), **{"lr": 0.01, **settings})


def assert_matches_torch(make_optimizer, meddle=None, mode="captured", **options):
    ours, theirs = (Run(each, make_optimizer, **options).train(meddle) for each in (mode, "torch"))
    assert_close(ours.weights, theirs.weights)
    return ours.step.explain()


@pytest.mark.parametrize("mode", ["captured", "eager"])
@pytest.mark.parametrize("settings", [{}, {"weight_decay": 0.3}, {"eps": 1e-2}])
@pytest.mark.parametrize("name", NAMES)
def test_steps(name, settings, mode):
    report = assert_matches_torch(optimizer(name, **settings), mode=mode)
    assert mode == "eager" or (report.captures == 1 and not report.fallbacks)


@pytest.mark.parametrize("name", NAMES)
def test_groups(name):
    def grouped(library, model):
        own = {"lr": 0.1, "weight_decay": 0.2} | ({"alpha": 0.5} if name == "RMSprop" else {"betas": (0.5, 0.7)})
        return getattr(library, name)([{"params": model[0].parameters(), **own}, {"params": model[2].parameters()}])

    assert_matches_torch(grouped)


def test_a_group_added_later():
    def meddle(run, turn):
        if turn == 4:
            run.optimizer.add_param_group({"params": run.model[2].parameters(), "lr": 0.1})
            run.model.zero_grad()

    assert_matches_torch(lambda library, model: library.Adam(model[0].parameters()), meddle)


@pytest.mark.parametrize("name", NAMES)
def test_settings_are_live_without_a_new_capture(name):
    def meddle(run, turn):
        run.optimizer.param_groups[0].update(lr=0.02 / (turn + 1), weight_decay=0.1 * (turn % 2))

    assert assert_matches_torch(optimizer(name), meddle).captures == 1


@pytest.mark.parametrize(
    "schedule",
    [
        functools.partial(lr_scheduler.StepLR, step_size=3),
        functools.partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=20),  # which moves the betas too
    ],
)
def test_schedulers(schedule):
    def meddle(run, turn):
        if turn == 0:
            run.scheduler = schedule(run.optimizer)
        else:
            run.scheduler.step()

    assert assert_matches_torch(optimizer("Adam"), meddle).eager_calls <= 1


def test_a_frozen_parameter_keeps_its_own_step_count():
    assert_matches_torch(optimizer("AdamW"), lambda run, turn: run.model[0].weight.requires_grad_(turn % 5 > 1))


@pytest.mark.parametrize("name", NAMES)
def test_clearing_the_state(name):
    assert_matches_torch(optimizer(name), lambda run, turn: turn == 4 and run.optimizer.state.clear())


def test_a_model_converted_after_its_optimizer_was_made():
    assert_matches_torch(optimizer("Adam"), lambda run, turn: run.model.double())


@pytest.mark.parametrize(("source", "target"), [("captured", "torch"), ("torch", "captured"), ("captured", "captured")])
@pytest.mark.parametrize("name", NAMES)
def test_saved_state_is_interchangeable(name, source, target):
    first, second = Run(source, optimizer(name)).train(), Run(target, optimizer(name, lr=0.5)).train(calls=3)
    second.model.load_state_dict(first.model.state_dict())
    second.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    assert_close(second.train().weights, first.train().weights)


def test_a_deep_copy_trains_on_its_own():
    original = Run("captured", optimizer("Adam")).train()
    twin, before = copy.deepcopy(original), copy.deepcopy(original.weights)
    twin.train()
    assert_close(original.weights, before, 0)
    assert_close(original.train().weights, twin.weights, 0)


@pytest.mark.parametrize("limit", [0.05, 1e3, float("inf")])
def test_clipping(limit):
    assert not assert_matches_torch(optimizer("RMSprop", eps=1.0), max_grad_norm=limit).fallbacks


@pytest.mark.parametrize(
    ("kind", "settings"), [(torch.optim.SGD, {"momentum": 0.9}), (torch.optim.Adam, {"amsgrad": True})]
)
def test_an_unknown_optimizer_steps_in_python(kind, settings):
    def meddle(run, turn):
        run.optimizer.param_groups[0]["lr"] = 0.05 / (turn + 1)

    def make(_, model):
        return engine.make_optimizer(kind, model.parameters(), **settings)

    report = assert_matches_torch(make, meddle, max_grad_norm=0.5)
    assert report.captures == 1
    assert [fallback.operation for fallback in report.fallbacks] == [f"{kind.__name__}.step"]


def test_make_optimizer_picks_the_capturable_equivalent():
    assert type(engine.make_optimizer(torch.optim.AdamW, mlp().parameters(), lr=0.1)) is engine.AdamW


@pytest.mark.parametrize("settings", [{"lr": -1}, {"lr": float("nan")}, {"betas": (0.9, 1)}, {"eps": -1}])
def test_impossible_settings(settings):
    with pytest.raises(ValueError, match="must be"):
        engine.Adam(mlp().parameters(), **settings)


def test_an_option_that_it_lacks_is_not_ignored():
    with pytest.raises(ValueError, match="maximize"):
        engine.Adam([{"params": mlp().parameters(), "maximize": True}])
    with pytest.raises(ValueError, match="amsgrad"):
        engine.Adam(mlp().parameters()).load_state_dict(torch.optim.Adam(mlp().parameters(), amsgrad=True).state_dict())


@pytest.mark.parametrize("good_calls", [0, 1, 3])
def test_a_nan_loss_leaves_the_weights_alone(good_calls):
    run = Run("captured", optimizer("Adam")).train(calls=good_calls)
    before = copy.deepcopy(run.weights)
    with pytest.raises(ValueError, match="NaN or infinite"):
        run.step(torch.full((6, 4), float("nan")))
    assert_close(run.weights, before, 0)
    assert run.train().step.explain().eager_reason is None


def test_minimize_gives_gradients_to_its_own_parameters_only():
    model = mlp()
    engine.capture(training_step(model, engine.Adam(model[0].parameters())))(random_tensor((6, 4)))
    assert model[0].weight.grad is not None
    assert model[2].weight.grad is None


def test_the_usual_three_lines_with_torchs_clipping():
    def build():
        model = mlp()
        adam = engine.Adam(model.parameters(), lr=0.01)

        def step(x):
            adam.zero_grad()
            model(x).square().sum().backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            adam.step()
            return norm

        return step

    assert not twins(build).fallbacks


@pytest.mark.parametrize("tau", [0.0, 0.005, torch.tensor(0.7), 1.0])
def test_polyak(tau):
    source, target = mlp(nn.BatchNorm1d(8)), mlp(nn.BatchNorm1d(8))
    update = engine.capture(lambda: engine.polyak_update(source, target, tau))
    for turn in range(3):
        source(random_tensor((6, 4), seed=turn))
        pairs = zip(source.parameters(), target.parameters(), strict=True)
        expected = [tau * new + (1 - tau) * old for new, old in pairs]
        update()
        assert_close([*target.parameters()], expected, 0 if tau in (0, 1) else 1e-6)
        assert_close([*target.buffers()], [*source.buffers()], 0)
    assert not update.explain().fallbacks


@pytest.mark.parametrize("eager", [False, True])
def test_averages(eager):
    averages = engine.Averages()
    add = engine.capture(lambda x: averages.add(mean=x, first=x[0], share=x > 2, flag=x[0] > 0), eager=eager)
    for start in range(10):
        add(torch.arange(4.0) + start)
    assert averages.drain() == {"mean": 6, "first": 4.5, "share": 34 / 40, "flag": 0.9}
    assert averages.drain() == {}
    add(torch.zeros(4))
    assert averages.drain()["mean"] == 0


def test_gradients_are_adjusted_before_they_are_clipped():
    weights = nn.Parameter(torch.zeros(2))
    optimizer = engine.Adam([weights])

    def shift(grads):
        engine.uncaptured(lambda grad: grad.add_(torch.tensor([2.0, 3.0])), *grads)

    step = engine.capture(lambda: engine.minimize(weights.sum(), optimizer, 1.0, adjust=shift))
    for _ in range(3):
        step()
        assert_close(weights.grad, torch.tensor([0.6, 0.8]))


def test_a_schedule_needs_no_new_capture_for_a_subclass_within_paceline():
    subclass = type("Variation", (engine.RMSprop,), {"__module__": "paceline.training"})

    def build():
        model = mlp()
        optimizer = subclass(model.parameters())
        return training_step(model, optimizer), lambda turn: optimizer.param_groups[0].update(lr=0.01 / (turn + 1))

    assert twins(build).captures == 1


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@pytest.mark.parametrize("decoupled", [False, True])
@pytest.mark.parametrize("way", ["group", "later", "state"])
def test_decoupled_weight_decay_is_obeyed(name, decoupled, way):
    def train(library, wrap):
        weights, option = nn.Parameter(torch.ones(3)), {"decoupled_weight_decay": decoupled}
        group = {"params": [weights], **(option if way == "group" else {})}
        optimizer = getattr(library, name)([group], lr=0.1, weight_decay=0.3)
        if way == "state":
            optimizer.load_state_dict(torch.optim.Adam([weights], lr=0.1, weight_decay=0.3, **option).state_dict())
        step = wrap(lambda: engine.minimize(weights.sin().sum(), optimizer))
        for turn in range(4):
            optimizer.param_groups[0].update(option if (way, turn) == ("later", 2) else {})
            step()
        return weights.detach()

    torch.testing.assert_close(train(engine, engine.capture), train(torch.optim, lambda function: function))


@pytest.mark.parametrize("name", ["Adam", "RMSprop"])
def test_every_option_of_pytorchs_is_obeyed_or_refused_by_name_when_it_is_set_on_a_running_tape(name):
    def train(library, wrap, option):
        weights = nn.Parameter(torch.ones(3))
        optimizer = getattr(library, name)([weights], lr=0.1, weight_decay=0.1)
        step = wrap(lambda: engine.minimize(weights.sin().sum(), optimizer))
        step(), step()
        optimizer.param_groups[0].update(option)
        step(), step()
        return weights.detach()

    defaults = getattr(torch.optim, name)([torch.ones(1)]).defaults
    for key in defaults.keys() - {"foreach", "fused", "capturable"}:
        option = {key: (0.5, 0.6) if key == "betas" else isinstance(defaults[key], bool) or 0.5}
        if key in ("amsgrad", "maximize", "momentum", "centered", "differentiable"):
            with pytest.raises(ValueError, match=f"no option {key}"):
                train(engine, engine.capture, option)
        else:
            expected = train(torch.optim, lambda function: function, option)
            torch.testing.assert_close(train(engine, engine.capture, option), expected)
