"""What the guards assume of CPython's and PyTorch's memory."""

import dis
import sys
import types

import pytest
import torch
from torch import nn

from paceline import engine
from paceline.engine.guards import Guard, frames, stamps
from tests.engine.support import mlp, training_step

X = torch.ones(4)


def test_this_pytorchs_tensors_can_be_stamped():
    assert stamps.of_tensor(X).rows


def test_a_training_step_is_checked_without_python(monkeypatch):
    step, looked_at, holds = engine.capture(training_step(mlp())), [], Guard.holds
    step(X)
    monkeypatch.setattr(Guard, "holds", lambda self: looked_at.append(self.label) or holds(self))
    step(X), step(X)
    assert looked_at == [] or sys.version_info >= (3, 13)  # which has no versions of dicts


@pytest.mark.parametrize("kind", ["instance", "slot", "class", "base", "global", "cell", "list", "tensor", "6d"])
def test_a_change_shows_after_python_has_specialised_the_code_that_makes_it(kind):
    class Base:
        shared = 0.0

    class Holder(Base):
        __slots__ = ("slot",)
        own = 0.0

    holder, items, cell, module = Holder(), [0.0], 0.0, types.ModuleType("settings")
    holder.value = holder.slot = module.value = 0.0
    tensors = nn.ParameterDict({"tensor": torch.zeros(()), "6d": torch.zeros([1] * 6)}).requires_grad_(False)

    def change(n):
        nonlocal cell
        match kind:
            case "instance":
                holder.value = n
            case "slot":
                holder.slot = n
            case "class":
                Holder.own = n
            case "base":
                Base.shared = n
            case "global":
                module.value = n
            case "cell":
                cell = n
            case "list":
                items[0] = n
            case _:
                tensors[kind].data = torch.full_like(tensors[kind], n)

    def read():
        numbers = holder.value + holder.slot + holder.own + holder.shared + module.value + cell + items[0]
        return numbers + tensors["tensor"] + tensors["6d"].sum()

    function = engine.capture(read)
    for turn in range(1, 4):
        function(), function()
        for n in range(200, turn - 1, -1):
            change(float(n))
        assert function() == turn


def test_an_equal_value_needs_no_new_tape_but_one_of_another_type_does():
    config = types.SimpleNamespace(gain=1000.0, shape=(2, 2))
    function = engine.capture(lambda x: x.view(config.shape).long() * config.gain)
    for turn in range(5):
        config.gain, config.shape = 1000.0 + 0 * turn, (2, 2 + 0 * turn)
        function(X)
    assert function.explain().captures == 1
    config.gain = 1000
    assert function(X).dtype is torch.int64


def test_an_objects_dict_may_take_the_address_of_one_that_the_call_has_dropped():
    class Config:
        def __init__(self):
            self.gain = 1.0

    config = Config()
    function = engine.capture(lambda x: x * len([{} for _ in range(50)]) * config.gain)
    function(X)
    config.gain = 2.0
    assert function(X)[0] == 100


@pytest.mark.parametrize("module", [dis, nn.modules.module, sys.modules["torch.optim.optimizer"]])
def test_no_stack_is_taken_to_be_higher_than_its_code_allows(module):
    pending = [module.__spec__.loader.get_code(module.__name__)]
    while pending:
        code = pending.pop()
        pending += [each for each in code.co_consts if isinstance(each, types.CodeType)]
        base = len(frames.own_variables(code)) + len(code.co_freevars)
        assert all(base <= each.top <= base + code.co_stacksize for each in frames.decode(code).values()), code
