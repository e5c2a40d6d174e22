"""Random small programs that read a value through a chain of holders, and ways to change one link of that chain."""

import argparse
import collections
import contextlib
import contextvars
import copy
import ctypes
import dataclasses
import functools
import heapq
import itertools
import math
import operator
import random
import threading
import types
import warnings
import weakref
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Independent, Normal
from torch.utils.checkpoint import checkpoint

from paceline import engine
from tests.engine.support import assert_close, random_tensor

CALLS = 9
Pair = collections.namedtuple("Pair", "other v")
MODULES = [collections, copy, dataclasses, functools, heapq, itertools, math, operator, np, torch]


class Link(NamedTuple):
    value: object
    reads: list
    """Expressions for what it holds, or for a leaf the function's result, with `@` for the link itself."""
    changes: list
    """Each takes the new content."""


def assign(owner, name="v"):
    return functools.partial(setattr, owner, name)


def put(container, key="v"):
    return functools.partial(container.__setitem__, key)


def new_class(*bases, **members):
    return type("Holder", bases, members)


def holding(inner, cls=None):
    holder = (cls or new_class())()
    holder.v = inner
    return holder


ATTRIBUTE = ["@.v", "getattr(@, 'v')", "getattr(@, 'vw'[0], None)", "operator.attrgetter('v')(@)", "matched(@)"]
ATTRIBUTE += ["thrown(@)", "(@ if x.ndim else None).v", "next(map(getattr, [@], ['v']))", "max([@], key=id).v"]
IN_DICT = [*ATTRIBUTE, "vars(@)['v']", "@.__dict__.get('v')", "keyword(**vars(@))", "copy.copy(@).v"]
ITEM = ["@['v']", "@.get('v')", "dict(@)['v']", "{**@}['v']", "keyword(**@)", "[*@.values()][0]"]
ITEM += [
    "next(iter(@.items()))[1]",
    "operator.itemgetter('v')(@)",
    "[@[k] for k in @][0]",
    "(@['v'] if 'v' in @ else 0)",
]
LAST = ["@[-1]", "@[len(@) - 1]", "[*@][-1]", "next(reversed(@))", "last(*@)", "[v for _, v in enumerate(@)][-1]"]
LAST += ["next(zip(reversed(@), 'a'))[0]", "list(itertools.chain(@))[-1]", "functools.reduce(last, @)", "unpacked(@)"]
HELPERS = """
def keyword(v, **others): return v
def last(*items): return items[-1]
def unpacked(items):
    *_, item = items
    return item
def throw(holder): raise LookupError(holder.v)
def thrown(holder):
    try:
        (lambda: throw(holder))()
    except LookupError as error:
        return error.args[0]
def matched(holder):
    match holder:
        case object(v=v): return v
"""


def an_object(inner):
    holder = holding(inner)
    swap_dict = lambda new: setattr(holder, "__dict__", {"v": new})  # noqa: E731
    swap_class = lambda new: setattr(holder, "__class__", new_class(v=property(lambda _: new)))  # noqa: E731
    return Link(holder, IN_DICT, [assign(holder), lambda new: vars(holder).update(v=new), swap_dict, swap_class])


def a_library_object(inner):
    holder = argparse.Namespace(v=inner)
    return Link(holder, IN_DICT, [assign(holder)])


def a_namespace(inner):
    holder = types.SimpleNamespace(v=inner)
    return Link(holder, IN_DICT, [assign(holder)])


def a_python_module(inner):
    holder = holding(inner, lambda: types.ModuleType("settings"))
    return Link(holder, [*ATTRIBUTE, "vars(@)['v']"], [assign(holder)])


def a_dataclass(inner):
    holder = dataclasses.make_dataclass("Config", ["v"], slots=True, frozen=True)(inner)
    return Link(holder, [*ATTRIBUTE, "dataclasses.replace(@).v"], [functools.partial(object.__setattr__, holder, "v")])


def a_class_attribute(inner):
    base = new_class(v=staticmethod(inner))
    holder = new_class(base)()
    on_class = [lambda new, cls=cls: setattr(cls, "v", staticmethod(new)) for cls in (base, type(holder))]
    reads = [*ATTRIBUTE, "type(@).v", "@.__class__.v", "super(type(@), @).v"]
    return Link(holder, reads, [assign(holder), *on_class])


def a_property(inner):
    holder = new_class(v=property(lambda self: self.hidden))()
    holder.hidden = inner
    return Link(
        holder, ATTRIBUTE, [assign(holder, "hidden"), lambda new: setattr(type(holder), "v", staticmethod(new))]
    )


def a_proxy(inner):
    values = {"v": inner}
    holder = new_class(__getattr__=lambda _, name: values[name] if name in values else getattr(object, name))()
    return Link(holder, ATTRIBUTE, [put(values), assign(holder)])


def a_special_method(inner):
    holder = holding(inner, new_class(__neg__=lambda self: self.v, __iter__=lambda self: iter([self.v])))
    patch = lambda new: setattr(type(holder), "__neg__", lambda _: new)  # noqa: E731
    return Link(holder, ["(-@)", "operator.neg(@)", "list(@)[0]"], [assign(holder), patch])


def a_singleton(inner):
    holder = holding(inner, new_class(__init__=lambda self: None))
    type(holder).__new__ = lambda cls: holder
    return Link(type(holder), ["@().v"], [assign(holder)])


def shared_state(inner):
    state = {"v": inner}
    return Link(new_class(__init__=lambda self: setattr(self, "__dict__", state)), ["@().v"], [put(state)])


def a_layer(inner):
    holder = holding(inner, nn.Module)
    return Link(holder, ATTRIBUTE, [assign(holder)])


def a_wrapped_env(inner):
    env = gym.wrappers.OrderEnforcing(holding(inner, gym.Env))
    reads = ["@.unwrapped.v", "@.get_wrapper_attr('v')"]
    return Link(env, reads, [assign(env.unwrapped), lambda new: setattr(env, "env", holding(new, gym.Env))])


def a_mapping(inner, kind=dict):
    holder = kind(v=inner)

    def reorder(new):
        del holder["v"]
        holder["w"] = holder["v"] = new

    return Link(holder, ITEM, [put(holder), lambda new: holder.update(v=new), reorder])


def a_dict_with_attributes(inner, shares=False):
    holder = new_class(dict, **({} if shares else {"__getattr__": dict.get, "__setattr__": dict.__setitem__}))(v=inner)
    if shares:
        holder.__dict__ = holder
    return Link(holder, ATTRIBUTE + ITEM, [put(holder), assign(holder)])


def a_view(inner):
    link = a_mapping(inner)
    return link._replace(value=types.MappingProxyType(link.value))


def a_sequence(inner, kind=list):
    holder = kind([0.5, inner])
    return Link(holder, LAST, [put(holder, -1), holder.append])


def a_tuple(inner):
    return Link(Pair(0.5, inner), ATTRIBUTE + LAST, [])


def a_closure(inner):
    def get():
        return inner

    return Link(
        get, ["@()", "functools.partial(@)()", "next(iter(@, None))"], [assign(get.__closure__[0], "cell_contents")]
    )


def a_default(inner):
    def get(v=inner):
        return v

    return Link(get, ["@()", "[*itertools.starmap(@, [()])][0]"], [lambda new: setattr(get, "__defaults__", (new,))])


def a_keyword_default(inner):
    def get(*, v=inner):
        return v

    return Link(get, ["@()"], [put(get.__kwdefaults__), lambda new: setattr(get, "__kwdefaults__", {"v": new})])


def a_partial(inner):
    holder = functools.partial(lambda v: v, v=inner)
    return Link(holder, ["@()", "@.keywords['v']"], [put(holder.keywords)])


def a_bound_method(inner):
    values = {"v": inner}
    return Link(values.get, ["@('v')", "next(map(@, 'v'))"], [put(values)])


def a_cache(inner):
    source = holding(inner)
    cached = functools.lru_cache(lambda: source.v)
    return Link(cached, ["@()"], [lambda new: (assign(source)(new), cached.cache_clear(), cached())])


def a_weak_reference(inner):
    target = holding(inner)
    return Link([weakref.ref(target), weakref.proxy(target), target], ["@[0]().v", "@[1].v"], [assign(target)])


def a_thread_local(inner):
    holder = holding(inner, threading.local)
    return Link(holder, ["@.v"], [assign(holder)])


def a_context_variable(inner):
    holder = contextvars.ContextVar("v", default=inner)
    return Link(holder, ["@.get()"], [holder.set])


HOLDERS = [an_object, a_library_object, a_namespace, a_python_module, a_dataclass, a_class_attribute, a_property]
HOLDERS += [a_proxy, a_special_method, a_singleton, shared_state, a_layer, a_wrapped_env, a_mapping, a_view, a_sequence]
HOLDERS += [a_tuple, a_closure, a_default, a_keyword_default, a_partial, a_bound_method, a_cache, a_weak_reference]
HOLDERS += [a_thread_local, a_context_variable, functools.partial(a_sequence, kind=collections.deque)]
HOLDERS += [a_dict_with_attributes, functools.partial(a_dict_with_attributes, shares=True)]
HOLDERS += [functools.partial(a_mapping, kind=kind) for kind in (collections.OrderedDict, collections.UserDict)]


def a_number(n):
    return Link(
        n, ["x * @", "x + math.sqrt(@)", "x * len(f'{@}')", "x * (2 if @ > 2 else 3)", "x * torch.tensor(@)"], []
    )


def numbers(n):
    values = [n, [1.0, 2.0]]
    reads = ["x * sum(sum([@[1], [@[0]]], []))", "x * torch.tensor(@[1]).sum()", "x * max(max(v) for v in @[1:])"]
    reads += ["x * len(str(@))", "x * float(np.sum(@[1]))", "x * (2 if @ == [1.5, [1.0, 2.0]] else 3)"]
    reads += [
        "x * sum(map(sum, (v for v in @[1:])))",
        "x * heapq.nlargest(1, @[1])[0]",
        "x * (2 if 2.0 in @[1] else 3)",
    ]
    return Link(values, reads, [put(values, 0), put(values[1], 1), values[1].append])


def a_set(n):
    values = {n}
    return Link(
        values,
        ["x * max(@)", "x * len(@)", "x * (2 if 1.5 in @ else 3)"],
        [values.add, lambda m: values.symmetric_difference_update({n, m})],
    )


def an_array(n):
    array = np.full((2, 4), n, np.float32)
    reads = ["x * float(@[1, 2])", "x * float(@.mean())", "x * torch.from_numpy(@)[0]", "x * torch.tensor(@[1])"]
    reads += ["x * torch.as_tensor(@[0], dtype=torch.float64)", "x * torch.as_tensor(@.T * 2).sum()", "x * len(@)"]
    reads += ["x * float(sum(@[1]))", "x * @.item(6)", "x * float(np.dot(@[0], @[1]))", "x * float(@.flat[6])"]
    return Link(array, reads, [array.fill, put(array, (1, 2))])


def a_tensor(n):
    tensor = n * torch.arange(16.0).view(4, 4)
    changes = [tensor.fill_, lambda m: setattr(tensor, "data", tensor * m), lambda m: tensor.set_(tensor + m)]
    changes += [lambda _: tensor.t_(), lambda m: torch.utils.swap_tensors(tensor, tensor * m)]
    changes += [lambda m: tensor.share_memory_().mul_(m), lambda _: setattr(tensor, "data", tensor[:2])]
    return Link(
        tensor, ["x * @[0]", "x * @.data[1]", "x * len(@)", "x * @.stride(0)", "x + torch.cat([@, @]).sum()"], changes
    )


def a_network(n):
    net = nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(n / 10), nn.Dropout(0.3))
    changes = [assign(net[1], "negative_slope"), lambda _: net.eval(), lambda _: net.append(nn.Tanh())]
    changes += [lambda m: net[0].register_forward_hook(lambda _, __, y: y * m), lambda _: put(net, 0)(nn.Linear(4, 4))]
    changes += [
        lambda m: net.register_forward_pre_hook(lambda _, args: args[0] + m),
        lambda _: net[0].bias.requires_grad_(False),
    ]
    changes += [
        lambda m: net[0].weight.register_hook(lambda grad: grad * m),
        lambda m: assign(net[1], "forward")(torch.sin),
    ]
    changes += [lambda m: nn.utils.vector_to_parameters(m * torch.rand(20), net.parameters())]
    changes += [lambda _: net.load_state_dict({k: v * 2 for k, v in net.state_dict().items()}, assign=True)]
    changes += [lambda _: nn.utils.spectral_norm(net[0]), lambda _: assign(net[0], "bias")(None)]
    reads = ["@(x)", "@[:2](x)", "@.forward(x)", "checkpoint(@, x, use_reentrant=False)", "gradient(@, x)"]
    return Link(net, [*reads, "x + sum(p.sum() for p in @.parameters())"], changes)


def a_distribution(n):
    prior = Independent(Normal(torch.zeros(4), torch.full([4], n)), 1)
    changes = [lambda m: assign(prior.base_dist, "scale")(torch.full([4], m)), prior.base_dist.scale.fill_]
    return Link(prior, ["@.log_prob(x)", "x + @.rsample()", "x + @.sample()", "x * @.entropy()"], changes)


def a_c_value(n):
    value = ctypes.c_double(n)
    return Link(value, ["x * @.value", "x * len(str(@))"], [assign(value, "value")])


def a_source_of_numbers(n):
    sources = [itertools.count(n), random.Random(n), np.random.default_rng(int(n)), (m for m in itertools.count(n))]
    reads = [
        "x * next(@[0])",
        "x * @[1].random()",
        "x * @[2].normal()",
        "x * next(@[3])",
        "x * next(map(next, iter(@)))",
    ]
    return Link(sources, reads, [])


LEAVES = [a_number, a_number, numbers, a_set, an_array, a_tensor, a_network, a_network, a_distribution, a_c_value]
LEAVES += [a_source_of_numbers]
ROOTS = [
    "root = ROOT\ndef function(x): return BODY",
    "def make(root): return lambda x: BODY\nfunction = make(ROOT)",
    "def function(x, root=ROOT): return BODY",
    "def helper(root, x): return BODY\nfunction = functools.partial(helper, ROOT)",
    "class Net(torch.nn.Module):\n    def forward(self, x):\n        root = self.held[0]\n        return BODY\n"
    "function = Net()\nfunction.held = [ROOT]",
]
DRAWS = ["", "", " + torch.rand(())", " + torch.randint(9, ())"]


def gradient(net, x):
    trained = [each for each in net.parameters() if each.requires_grad]
    return sum(each.sum() for each in torch.autograd.grad(net(x).square().sum(), trained))


class Program:
    """`function` and `change` depend on nothing but the seed."""

    def __init__(self, seed):
        self._rng = rng = random.Random(seed)
        self._makers = [rng.choice(LEAVES), *rng.choices(HOLDERS, k=rng.randint(0, 3))]
        self._links, expression = self._chain(1.5, len(self._makers)), "root"
        for link in reversed(self._links):
            read = rng.choice(link.reads)
            is_simple = read.count("@") == 1 and "f'" not in read and " in @" not in read
            expression = (
                read.replace("@", expression) if is_simple else f"(lambda it: {read.replace('@', 'it')})({expression})"
            )
        detached = f"({expression}).detach(){rng.choice(DRAWS)}"
        self.source = rng.choice(ROOTS).replace("BODY", detached)
        names = {each.__name__: each for each in MODULES} | {"np": np, "checkpoint": checkpoint, "gradient": gradient}
        names["ROOT"] = self._links[-1].value
        exec(HELPERS + self.source, names)
        self.function = names["function"]

    def _chain(self, number, length):
        links = [self._makers[0](number)]
        for make in self._makers[1:length]:
            links.append(make(links[-1].value))
        return links

    def change(self):
        """One link gets another content. Later changes may so fall on a link that is no longer read."""
        number, choices = self._rng.choice([0.75, 2.25, 3.125]), list(enumerate(self._links))
        if choices := [(level, change) for level, link in choices for change in link.changes]:
            level = self._rng.choice(sorted({level for level, _ in choices}))
            change = self._rng.choice([change for each, change in choices if each == level])
            content = self._chain(number, level)[-1].value if level else number
            with (
                torch.no_grad(),
                contextlib.suppress(RuntimeError, AttributeError),
            ):  # such as a second spectral norm on one layer
                change(content)


def play(seed, eager):
    """What each call gave or raised, and the report."""
    torch.manual_seed(seed)
    program, results = Program(seed), []
    function = engine.capture(program.function, generator=engine.Generator(seed), eager=eager)
    for turn in range(CALLS):
        if turn in (3, 6):
            program.change()
        try:
            results.append(function(random_tensor((2, 4), seed=turn)))
        except Exception as error:
            results.append(type(error).__name__)
    return results, function.explain(), program.source


def check(seed):
    """Compares captured with eager. Gives how it ran: "error", "eager", "tape", or "new tape" after a change."""
    with warnings.catch_warnings(action="ignore"):
        (results, report, source), (expected, *_) = play(seed, eager=False), play(seed, eager=True)
    try:
        assert_close(results, expected, 1e-4)
    except (AssertionError, TypeError) as error:
        raise AssertionError(f"Program {seed} differs from eager code:\n{source}") from error
    if isinstance(expected[0], str):
        return "error"
    return "eager" if not report.captures else "tape" if report.captures == 1 else "new tape"
