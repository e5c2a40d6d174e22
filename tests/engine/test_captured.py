"""`capture` itself: arguments, results, obstacles, the cache of tapes, threads and `explain`."""

import collections
import copy
import gc
import math
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from paceline import engine
from paceline.engine.captured import MAX_TAPES
from tests.engine.support import assert_close, mlp, random_tensor, training_step, twins


def ranks(x):
    return x[:, 0].argsort()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.sum().item(),
        lambda x: x * x.tolist()[0][0],
        lambda x: x * float(x.numpy().sum()),
        lambda x: x * float(np.asarray(x).sum()),
        lambda x: x * float(np.from_dlpack(x).sum()),
        lambda x: x * float(x[0, 0]),
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * [1, 2, 3, 4][x[0].argmax()],
        lambda x: x * len(f"{x[0, 0]}"),
        lambda x: x * torch.equal(x, x.abs()),
        lambda x: x[: x[0].argmax()],
        lambda x: torch.tensor([x[0, 0], x[1, 1]]),
        lambda x: torch.Tensor([x[0, 0], x[1, 1]]),
        lambda x: x[[ranks(x)[0], ranks(x)[1]], :],
        lambda x: torch.LongTensor([ranks(x)[0]]),
        lambda x: x.tensor_split(ranks(x)[:1]),
        lambda x: F.one_hot(x.argmax(1)),
        lambda x: x.clone().apply_(abs),
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: copy.deepcopy(x + 1),
    ],
)
def test_reading_a_value_means_eager_execution(function):
    twins(lambda: function, eager=r"reads a tensor's value in Python at \w+.py:\d+", calls=4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 0].mean(),
        lambda x: (x > 0).nonzero(),
        lambda x: x.floor().unique(),
        lambda x: x.masked_select(x > 0),
        lambda x: torch.where(x > 0),
        lambda x: x.repeat_interleave(x.argmax(1), dim=0),
        lambda x: x.argmax(1).bincount(),
        lambda x: nn.utils.rnn.pack_padded_sequence(x, x.argmax(1) + 1, True, False).data,
    ],
)
def test_a_shape_that_depends_on_data_means_eager_execution(function):
    twins(lambda: function, eager=r"shape of \w+ at test_captured.py:\d+ depends on data", calls=4)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: torch.fft.rfft(x).abs(), "complex"),
        (lambda x: x.to_sparse().to_dense(), "sparse"),
        (lambda x: x + x.to("meta").ndim, "captured for cpu"),
        (lambda x: torch.add(x, 1, out=torch.empty(0)), "resizes"),
    ],
)
def test_other_obstacles(function, reason):
    twins(lambda: function, eager=reason, calls=3)


@pytest.mark.parametrize("x", [torch.eye(2).to_sparse(), torch.eye(2, device="meta")])
def test_an_argument_that_no_tape_can_hold(x):
    with pytest.warns(engine.EagerWarning):
        assert engine.capture(lambda x: x * 2)(x).shape == (2, 2)


def test_a_result_that_is_no_tensor():
    with pytest.warns(engine.EagerWarning, match="returns a Normal"):
        assert engine.capture(lambda x: torch.distributions.Normal(x, 1))(torch.ones(())).mean == 1


def test_distributions_still_validate_on_a_tape():
    entropy = engine.capture(lambda scale: torch.distributions.Normal(0.0, scale).entropy())
    entropy(torch.ones(2)), entropy(torch.ones(2))
    with pytest.raises(ValueError, match="outside its domain"):
        entropy(-torch.ones(2))


def test_nested_arguments_and_results():
    Pair = collections.namedtuple("Pair", "left right")

    class Batch(dict):
        __getattr__ = dict.__getitem__

    def function(pair, batch, *, scale):
        return {"sum": Pair(pair.left + pair.right[0], None), "rest": [batch.x * scale, "text", 3]}

    captured = engine.capture(function)
    for turn in range(4):
        a, b, c = random_tensor((3, 5), seed=turn)
        result = captured(Pair(a, [b]), Batch(x=c), scale=2)
        assert_close(result, function(Pair(a, [b]), Batch(x=c), scale=2))
        assert isinstance(result["sum"], Pair)
    assert captured.explain().captures == 1


def test_arrays_arrive_as_tensors_whatever_their_strides():
    function, array = engine.capture(lambda x: x.neg()), np.arange(9.0).reshape(3, 3)
    for each in (array[::-1], array.T, np.broadcast_to(array[0], (3, 3)), array):
        assert function(each).tolist() == (-each).tolist()
    assert function.explain().captures == 1


def test_each_shape_dtype_and_python_value_has_its_own_tape():
    function = engine.capture(torch.mul)
    for _ in range(3):
        for x in (torch.ones(2), torch.ones(2, 1), torch.ones(2, dtype=torch.int64), torch.ones(2, dtype=torch.bool)):
            for factor in (1, 1.0, True, 2):
                assert_close(function(x, factor), x * factor)
    assert function.explain().captures == 16


def test_one_tensor_passed_twice_and_then_two():
    function, x, y = engine.capture(lambda a, b: a - b + 10 * (a is b)), torch.ones(2), torch.zeros(2)
    assert [function(*pair)[0] for pair in [(x, x), (x, x), (x, y), (y, y)]] == [10, 10, 1, 10]


def test_a_tensor_keeps_its_strides_and_attributes():
    def function(x):
        return x * x.stride(0) + x.is_contiguous() + getattr(x, "shift", 0)

    captured, square, marked = engine.capture(function), torch.arange(36.0).view(6, 6), torch.ones(3, 3)
    marked.shift = 5
    for x in [square[:3, :3], square[3:, 3:], square[:3, :3].T, square[::2, 1::2], marked.clone(), marked] * 2:
        assert_close(captured(x), function(x))


def test_what_an_argument_holds_beside_its_items_counts():
    class Batch(dict):
        pass

    function, batch = engine.capture(lambda batch, zero: batch["x"] * batch.gain / zero), Batch(x=torch.ones(()))
    results = []
    for batch.gain, zero in [(1, 0.0), (1, -0.0), (-1, -0.0)]:
        results.append(function(batch, zero).item())
    assert results == [math.inf, -math.inf, math.inf]


@pytest.mark.parametrize("x", [torch.zeros(2), torch.zeros(4)[::2], np.zeros(2)])
def test_an_argument_changed_in_place_is_changed_for_the_caller(x):
    function = engine.capture(lambda x: x.add_(1))
    with pytest.warns(engine.EagerWarning, match="changes an argument"):
        function(x)
    function(x)
    assert x.tolist() == [2, 2]
    assert isinstance(x, np.ndarray) or x._base is None or x._base.tolist() == [2, 0, 2, 0]


def test_a_dict_changed_in_place_is_changed_for_the_caller():
    function = engine.capture(lambda batch: batch.update(y=batch["x"] + 1))
    x = np.ones(1)
    first, second = {"x": x}, {"x": x}
    with pytest.warns(engine.EagerWarning, match="a dict"):
        function(first)
    function(second)
    assert first["y"] == second["y"] == 2
    assert first["x"] is second["x"] is x


def test_an_argument_that_is_also_changed_by_another_name():
    total = torch.zeros(2)

    @engine.capture
    def function(x):
        total.add_(1)
        return x.sum()

    assert [function(total) for _ in range(4)] == [2, 4, 6, 8]


def test_results_are_copies():
    state = torch.zeros(2)
    function = engine.capture(lambda x: (x, x * 2, state))
    results = [function(torch.full([2], float(turn))) for turn in range(5)]
    results[-1][2].add_(1)
    assert [(int(x[0]), int(doubled[0])) for x, doubled, _ in results] == [(turn, 2 * turn) for turn in range(5)]
    assert not state.any()


def test_a_tape_keeps_its_memory_alive():
    holder = [torch.ones(100_000)]
    function = engine.capture(lambda: holder[0].sum())
    function(), function()
    holder[0].data = torch.zeros(100_000)
    gc.collect()
    assert function() == 0


def test_tapes_go_with_their_function():
    model = mlp()
    step = engine.capture(training_step(model))
    step(torch.ones(4))
    weights = weakref.ref(model[0].weight)
    del model, step
    gc.collect()
    assert weights() is None


def test_the_cache_of_tapes_is_bounded():
    function = engine.capture(torch.sum)
    with pytest.warns(engine.EagerWarning, match="a shape .* keeps changing") as warnings:
        sums = [function(torch.ones(size)) for size in range(100)]
    assert sums == list(range(100))
    assert (len(function.explain().tapes), len(warnings)) == (MAX_TAPES, 1)


def test_an_error_while_recording_leaves_nothing_behind():
    function = engine.capture(lambda x: x @ x)
    with pytest.raises(RuntimeError):
        function(torch.ones(2, 3))
    assert function(torch.ones(2)) == 2
    assert function.explain().captures == 1


def test_a_captured_function_within_another():
    def build():
        inner = engine.capture(training_step(mlp()))
        return lambda x: inner(x) + inner(x * 2)

    assert twins(build, tolerance=1e-4).captures == 1


def test_a_decorated_method_serves_each_instance():
    class Scaler:
        def __init__(self, scale):
            self.scale = scale

        @engine.capture
        def apply(self, x):
            return x * self.scale

    scalers = [Scaler(2), Scaler(3)]
    assert [each.apply(torch.ones(())) for each in scalers * 3] == [2, 3] * 3


def train(seed, capture_anew_at=(), calls=20):
    generator = engine.Generator(seed)
    with generator.active():
        model = mlp(nn.Dropout(), nn.BatchNorm1d(8), nn.RReLU())
    function = training_step(model)
    for turn in range(calls):
        if turn == 0 or turn in capture_anew_at:
            step = engine.capture(function, generator=generator)
        step(random_tensor((6, 4), seed=turn))
    assert step.explain().eager_calls == 0
    return [*model.state_dict().values(), *generator.state_dict().values()]


def test_results_do_not_depend_on_when_captures_happen():
    assert_close(train(0, capture_anew_at=[1, 5, 6, 13]), train(0), 0)


@pytest.fixture
def pool():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(3) as executor:
        yield executor
    sys.setswitchinterval(interval)


def test_threads_that_train_their_own_models_do_not_disturb_each_other(pool):
    assert_close([*pool.map(train, range(3))], [*map(train, range(3))], 0)


def test_threads_can_share_one_function(pool):
    model = mlp().requires_grad_(False)
    function, inputs = engine.capture(model), random_tensor((300, 50, 4))
    assert_close(torch.stack([*pool.map(function, inputs)]), model(inputs))
    assert function.explain().captures == 1


def test_threads_can_share_a_function_that_borrows_torchs_generator(pool):
    def sorted_draws(map_over):
        function = engine.capture(lambda: torch.randint(2**62, ()), generator=engine.Generator(0))
        return sorted(map_over(lambda _: int(function()), range(300)))

    assert sorted_draws(pool.map) == sorted_draws(map)


def test_explain():
    function = engine.capture(lambda x: x.exp().cumprod(0))
    for _ in range(3):
        function(torch.ones(3))
    report = function.explain()
    assert (report.captures, report.eager_calls, report.tapes[0].runs) == (1, 0, 3)
    assert "native: exp x1" in str(report)
    assert "through PyTorch: cumprod x1 at test_captured.py:" in str(report)


def test_eager_on_request():
    function = engine.capture(lambda x: x.item(), eager=True)
    assert function(np.ones(1)) == 1
    assert "runs eagerly: eager execution was asked for" in str(function.explain())


def test_training_does_not_import_dynamo():
    script = """
import copy, sys, torch
from paceline import engine
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
adam = engine.Adam(model.parameters())
step = engine.capture(lambda x: engine.minimize(model(x).sum(), adam, 1.0), generator=engine.Generator(0))
for _ in range(3):
    step(torch.ones(4))
adam.zero_grad()
copy.deepcopy(adam).load_state_dict(adam.state_dict())
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
