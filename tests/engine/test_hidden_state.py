"""Python state: a change from outside takes effect at once, and one from inside means eager execution."""

import argparse
import collections
import dataclasses
import functools
import itertools
import os
import random
import sys
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from paceline import engine
from tests.engine.support import mlp, training_step, twins

SCALE = 1.0


READERS, WRITERS = [], []


def reader(make):
    """`make()` gives a function of `x`, and a way to set a number that it depends on."""
    READERS.append(make)
    return make


def writer(make):
    """`make()` gives a function of `x` that changes Python state."""
    WRITERS.append(make)
    return make


def setter(owner, name="scale"):
    return functools.partial(setattr, owner, name)


@dataclasses.dataclass
class Config:
    scale: float = 1.0


@reader
def a_global():
    return lambda x: x * SCALE, functools.partial(globals().__setitem__, "SCALE")


@reader
def a_closure():
    scale = 1.0

    def change(value):
        nonlocal scale
        scale = value

    return lambda x: x * scale, change


@reader
def an_attribute_of_a_module():
    model = mlp(nn.LeakyReLU())
    return torch.no_grad()(lambda x: model(x)), setter(model[1], "negative_slope")


@reader
def a_class_attribute():
    class Layer(nn.Module):
        scale = 1.0

        def forward(self, x):
            return x * self.scale

    return nn.Sequential(Layer()), setter(Layer)


@reader
def a_config_passed_on():
    config = Config()

    def helper(x, settings):
        return x * settings.scale

    return lambda x: helper(x, config), setter(config)


@reader
def a_config_in_a_dict_in_a_list():
    config = argparse.Namespace(scale=1.0)
    nest = [{"config": config}]
    return lambda x: x * nest[0]["config"].scale, setter(config)


@reader
def a_dict_entry():
    settings = collections.UserDict(scale=1.0)
    return lambda x: x * settings["scale"], functools.partial(settings.__setitem__, "scale")


@reader
def getattr_with_a_literal():
    class Plain:
        scale = 1.0

    config = Plain()
    return lambda x: x * getattr(config, "scale", 0), setter(config)


@reader
def getattr_with_a_variable():
    config, name = Config(), "scale"
    return lambda x: x * getattr(config, name), setter(config)


@reader
def an_attribute_that_appears_later():
    config = types.SimpleNamespace()
    return lambda x: x * getattr(config, "scale", 1.0), lambda value: value != 1 and setattr(config, "scale", value)


@reader
def a_property_with_slots():
    class Slotted:
        __slots__ = ("scale",)

        @property
        def doubled(self):
            return 2 * self.scale

    config = Slotted()
    return lambda x: x * config.doubled, setter(config)


@reader
def a_proxy():
    class Proxy:
        def __init__(self, values):
            self._values = values

        def __getattr__(self, name):
            return self._values[name]

    values = {}
    proxies = [Proxy(values)]
    return lambda x: x * proxies[0].scale, functools.partial(values.__setitem__, "scale")


@reader
def an_operator():
    class Schedule(Config):
        def __float__(self):
            return self.scale

    schedule = Schedule()
    return lambda x: x * float(schedule), setter(schedule)


@reader
def an_attribute_of_a_list():
    class Weighted(list):
        def apply(self, x):
            return x * self.scale

    weighted = Weighted()
    return lambda x: weighted.apply(x), setter(weighted)


@reader
def a_method_behind_super_and_partial():
    class Base(Config):
        def apply(self, x, shift):
            return x * self.scale + shift

    class Derived(Base):
        def apply(self, x, shift):
            return super().apply(x, shift)

    owner = Derived()
    return functools.partial(owner.apply, shift=1), setter(owner)


@reader
def a_default_argument():
    config = Config()
    return lambda x, config=config: x * config.scale, setter(config)


@reader
def an_import_within_the_function():
    def function(x):
        from tests.engine.support import SETTING

        return x * SETTING

    return function, setter(sys.modules["tests.engine.support"], "SETTING")


@reader
def a_method_that_a_library_calls():
    class Scaling(torch.distributions.Transform):
        def _call(self, x):
            return x * config.scale

    config = Config()
    return lambda x: Scaling()(x), setter(config)


@reader
def a_custom_backward_function():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return -config.scale * grad

    def function(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(Reverse.apply(x).square().sum(), x)

    config = Config()
    return function, setter(config)


@reader
def a_custom_function_under_another_name():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return config.scale * x

    config, scale = Config(), Scale.apply
    return lambda x: scale(x), setter(config)


@reader
def a_captured_method():
    class Owner(Config):
        @engine.capture
        def apply(self, x):
            return x * self.scale

    owner = Owner()
    return lambda x: owner.apply(x), setter(owner)


@reader
def a_small_array():
    array = np.ones(4)
    return lambda x: x * float(array.mean()), array.fill


@reader
def a_large_array_that_is_copied():
    array = np.ones(100_000)
    return lambda x: x * torch.as_tensor(array, dtype=torch.float32)[:4], array.fill


@reader
def a_large_array_that_is_shared():
    array = np.ones(100_000, np.float32)
    return lambda x: x * torch.from_numpy(array)[:4], array.fill


@reader
def a_tensor_that_is_replaced():
    config = Config()
    return lambda x: x * config.scale, lambda value: setattr(config, "scale", torch.full([4], value))


@reader
def a_tensor_whose_data_is_replaced():
    scale = torch.ones(())
    return lambda x: x * scale, lambda value: setattr(scale, "data", torch.tensor(value))


@reader
def a_function_that_is_replaced():
    config = Config()
    return lambda x: config.scale(x), lambda value: setattr(config, "scale", lambda x: x * value)


@reader
def a_method_that_is_replaced_on_its_class():
    class Layer(nn.Module):
        pass

    return Layer(), lambda value: setattr(Layer, "forward", lambda _, x: x * value)


@reader
def a_class_held_in_an_attribute():
    config, classes = Config(), {1: nn.ReLU, 2: nn.Tanh, 3: nn.ELU}
    return lambda x: config.scale()(x), lambda value: setattr(config, "scale", classes[value])


@reader
def a_tensor_that_is_reshaped_where_it_lies():
    scales = torch.arange(4.0)
    return lambda x: x * scales.sum(), lambda value: scales.resize_(int(value))


@reader
def the_end_of_a_long_full_deque():
    history = collections.deque([0.0] * 5000, maxlen=5000)
    return lambda x: x * history[-1], history.append


@reader
def a_weak_reference():
    config = Config()
    reference = weakref.ref(config)
    return lambda x: x * reference().scale, setter(config)


@reader
def an_attribute_of_a_tensor():
    weights = torch.ones(4)
    return lambda x: x * weights * weights.scale, setter(weights)


@reader
def a_hook_of_an_optimizer():
    def add_to_gradient(*_):
        model[0].weight.grad.add_(10 * (-1) ** config.scale)

    model, config = mlp(), Config()
    optimizer = engine.Adam(model.parameters(), lr=0.01)
    optimizer.register_step_pre_hook(add_to_gradient)
    return training_step(model, optimizer), setter(config)


@reader
def the_default_dtype():
    def change(value):
        torch.set_default_dtype(torch.float64 if value == 2 else torch.float32)

    return lambda x: x + torch.ones(4), change


@reader
def the_rate_of_a_stock_optimizer_under_a_scheduler():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)

    def step(x):
        model.zero_grad()
        model(x).sum().backward()
        optimizer.step()
        return model[0].weight.detach()

    return step, lambda value: optimizer.param_groups[0].update(lr=value / 100)


@reader
def an_attribute_that_a_module_lacks_at_first():
    class Optional(nn.Module):
        def forward(self, x):
            return x * self.scale if hasattr(self, "scale") else x

    module = Optional()
    return module.forward, lambda value: value == 1 or setattr(module, "scale", value)


@reader
def an_ordered_dict_that_starts_empty():
    factors = collections.OrderedDict()
    return lambda x: x * factors.get("scale", 1), lambda value: value == 1 or factors.update(scale=value)


@reader
def a_variable_of_the_environment():
    return lambda x: x * float(os.environ["PACELINE_TEST_SCALE"]), lambda value: os.environ.update(
        PACELINE_TEST_SCALE=str(value)
    )


@reader
def a_patch_to_pytorch():
    original = nn.Softsign.forward

    def change(value):
        nn.Softsign.forward = original if value != 2 else lambda _, x: -x

    return nn.Softsign(), change


@reader
def a_dataclass_that_is_compared():
    config = Config()
    return lambda x: x * (config == Config(2.0)), setter(config)


@reader
def a_dict_whose_items_are_attributes():
    class Attributes(dict):
        __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__

    config = Attributes()
    return lambda x: x * config.scale, setter(config)


@reader
def the_order_of_a_dict():
    gains = {1.0: 1.0, 2.0: 2.0, 3.0: 3.0}
    return lambda x: x * [*gains][-1], lambda value: gains.__setitem__(value, gains.pop(value))


@reader
def the_code_of_a_function():
    def scaled(x):
        return x

    versions = {1: lambda x: x + 1, 2: lambda x: x * 2, 3: lambda x: -x}
    return lambda x: scaled(x), lambda value: setattr(scaled, "__code__", versions[value].__code__)


@reader
def a_special_method_that_is_added_later():
    class Gain:
        def __rmul__(self, x):
            return x * (3 if self else 2)

    gain = Gain()
    return lambda x: x * gain, lambda value: value == 1 or setattr(Gain, "__bool__", lambda _: value == 3)


@reader
def one_item_of_a_huge_array():
    table = np.ones((1000, 1000))
    return lambda x: x * table[500, 7] * torch.tensor(table[3, :4]), table.fill


@pytest.mark.parametrize("make", READERS)
def test_a_change_from_outside_takes_effect_at_once(make):
    def build():
        function, change = make()
        values = {0: 1.0, 4: 2.0, 7: 3.0}

        def meddle(turn):
            if turn in values:
                change(values[turn])

        return function, meddle

    assert twins(build).eager_calls == 0


@writer
def a_counter_on_a_module():
    class Warmup(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * (self.calls > 4)

    return nn.Sequential(Warmup())


@writer
def a_counter_on_a_class():
    class Counter:
        calls = 0

        @classmethod
        def count(cls):
            cls.calls += 1
            return cls.calls

    return lambda x: x * (Counter.count() > 4)


@writer
def a_counter_in_a_closure():
    calls = 0

    def function(x):
        nonlocal calls
        calls += 1
        return x * (calls > 4)

    return function


@writer
def a_global_counter():
    global SCALE
    SCALE = 0

    def function(x):
        global SCALE
        SCALE += 1
        return x * (SCALE > 4)

    return function


@writer
def a_counter_in_an_array():
    calls = np.zeros(1)
    return lambda x: x * bool(np.add(calls, 1, out=calls)[0] > 4)


@writer
def an_iterator():
    counter = itertools.count()
    return lambda x: x * (next(counter) > 4)


@writer
def an_iterator_that_shows_no_state():
    factors = itertools.cycle([1, 1, 1, 2])
    return lambda x: x * next(factors)


@writer
def a_hook_that_is_written_in_c():
    model, gradients = mlp(), []
    model[0].weight.register_hook(gradients.append)
    return training_step(model), lambda turn: len(gradients)


@writer
def a_counter_in_a_dict_whose_items_are_attributes():
    config, seen = type("Attributes", (dict,), {"__setattr__": dict.__setitem__})(), [0]

    def function(x):
        config.last = seen[0]
        return x

    return function, lambda turn: (seen.__setitem__(0, turn), config.pop("last", None))


@writer
def a_scheduler():
    model = mlp()
    optimizer = engine.Adam(model.parameters())
    step, scheduler = training_step(model, optimizer), torch.optim.lr_scheduler.StepLR(optimizer, 5)
    return lambda x: (step(x), scheduler.step())


@writer
def a_list_that_grows():
    history = []
    return lambda x: history.append(x.sum()) or torch.stack(history).mean()


@writer
def a_full_deque():
    recent = collections.deque([torch.zeros(())] * 3, maxlen=3)
    return lambda x: recent.append(x.sum()) or sum(recent)


@writer
def a_hidden_carry():
    class Leaky(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("carry", torch.zeros(4))

        def forward(self, x):
            self.carry = 0.5 * self.carry + x
            return self.carry

    return Leaky()


@writer
def weights_updated_by_assigning_data():
    weights = nn.Parameter(torch.ones(4))

    def function(x):
        weights.data = weights.data + x[0]
        return weights.detach()

    return function


@writer
def numpys_global_noise():
    np.random.seed(0)
    return lambda x: x * (np.random.rand() < 0.8)


@writer
def noise_from_a_numpy_generator():
    holder = types.SimpleNamespace(rng=np.random.default_rng(0))
    return lambda x: x + torch.from_numpy(holder.rng.normal(size=4))


@writer
def pythons_noise():
    random.seed(0)
    return lambda x: x * (random.random() < 0.9)


@pytest.mark.parametrize("build", WRITERS)
def test_a_change_from_inside_means_eager_execution(build):
    twins(build, eager="changes Python state")


def test_a_learning_rate_that_is_changed_and_put_back():
    def build():
        model = mlp()
        optimizer = engine.Adam(model.parameters(), lr=0.01)
        step = training_step(model, optimizer)

        def bold_step(x):
            optimizer.param_groups[0]["lr"] = 0.1
            loss = step(x)
            optimizer.param_groups[0]["lr"] = 0.01
            return loss

        return bold_step

    twins(build, eager="optimiser's settings")


def test_seeding_within_the_function():
    twins(lambda: lambda x: torch.manual_seed(3) and x + torch.rand(4), eager="seeds or resets")


def test_a_cache_that_fills_once_is_no_obstacle():
    class Layer(nn.Module):
        @functools.cached_property
        def offsets(self):
            return torch.arange(4.0)

        def forward(self, x):
            return x + self.offsets

    report = twins(Layer)
    assert (report.captures, report.eager_calls) == (1, 1)


def test_a_lazy_module():
    assert twins(lambda: torch.no_grad()(nn.LazyLinear(3))).eager_calls == 1


def test_state_that_it_does_not_read_causes_no_capture():
    def build():
        config = Config()
        return lambda x: x * config.scale, setter(config, "steps")

    assert twins(build).captures == 1


def test_a_value_that_keeps_changing_is_not_captured_for_ever():
    def build():
        config = Config()
        return lambda x: x * config.scale, setter(config)

    report = twins(build, eager="Config.scale keeps changing", calls=100)
    assert report.captures < 40
