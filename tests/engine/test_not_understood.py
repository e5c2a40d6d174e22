"""Code that no guard can cover runs in Python, says where, and gets another chance."""

import contextlib
import ctypes
import itertools
import logging
import multiprocessing
import operator
import queue
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from paceline import engine
from paceline.engine import captured, variant
from paceline.engine.guards import frames, reads, tracer
from tests.engine.support import mlp, training_step, twins

X = torch.ones(2)
SHARED, LOCAL, HUGE, MANY = multiprocessing.Value("d", 1.0), threading.local(), np.ones(2**18), [1] * 5000


def in_a_thread(x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.neg, x).result()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * (time.time() > 0), "calls time.time"),
        (lambda x: x * len(open(__file__).close() or "a"), r"calls \w+.open"),
        (lambda x: print(end="") or x + 1, "calls print"),
        (lambda x: logging.getLogger().log(99, "") or x + 1, "can't repeat"),
        (lambda x: x * SHARED.value, "no guard can see"),
        (lambda x: x * getattr(LOCAL, "gain", 1), r"no guard can see \(a _local\)"),
        (lambda x: x * eval("2"), "calls eval"),
        (lambda x: x * len(globals()), "calls globals"),
        (lambda x: x * operator.attrgetter("ndim")(x), "calls operator.attrgetter"),
        (lambda x: x * len("{0.ndim}".format(x)), "through str.format"),  # noqa: UP030, UP032
        (lambda x: x * X._version, "version"),
        (lambda x: x * HUGE.sum(), "over 1 MiB"),
        (lambda x: x * sum(MANY), "over 4,096 items"),
        (lambda x: x * sum(1 for _ in range(10**5)), "over 100,000 Python instructions"),
        (lambda x: x * (x is X), "whether an argument is some other tensor"),
        (lambda x: x.as_strided([2], [3]) + 1, "as_strided"),
        (lambda x: x + torch.get_rng_state()[0] * 0, "state of a torch generator"),
        (lambda x: x + torch.rand(4, generator=torch.Generator()), "seeds or resets"),
        (in_a_thread, "can't repeat|no guard can see"),
    ],
)
def test_it_runs_eagerly_and_names_the_place(function, reason):
    report = twins(lambda: function, eager=rf"({reason}).* at test_not_understood.py:\d+", calls=3)
    assert (report.captures, report.eager_calls) == (0, 3)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_module_runs_eagerly():
    net = torch.jit.script(nn.Dropout(1.0))
    twins(lambda: (net, lambda turn: net.train(turn < 2) and None), eager="no guard can see|written in C", calls=4)


def test_what_is_held_but_never_read_costs_nothing():
    class Holding(nn.Linear):
        def forward(self, x):
            return super().forward(x) if self.queue is not None else print(SHARED.value, sum(MANY))

    def build():
        layer = Holding(4, 2).requires_grad_(False)
        layer.queue, layer.steps = queue.SimpleQueue(), iter(range(99))
        return layer, lambda turn: setattr(layer, "count", next(layer.steps))

    report = twins(build)
    assert (report.captures, report.eager_calls) == (1, 0)


def catching(body, x):
    try:
        return body(x)
    except RuntimeError:
        return -x


def suppressing(body, x):
    with contextlib.suppress(RuntimeError):
        return body(x)
    return -x


@pytest.mark.parametrize("guarded", [catching, suppressing])
@pytest.mark.parametrize("fails_first", [False, True])
def test_a_fallback_after_an_error_follows_the_data(guarded, fails_first):
    def build():
        matrix = torch.eye(4)
        sign = lambda turn: matrix.fill_diagonal_(-1 if (turn < 2) == fails_first else 4) is None  # noqa: E731
        return lambda x: guarded(lambda x: x @ torch.linalg.cholesky(matrix), x), sign

    twins(build, eager="error", calls=5)


def test_operations_that_cannot_fail_may_stand_in_a_try():
    assert twins(lambda: lambda x: catching(torch.tanh, x)).eager_calls == 0


def test_an_array_that_is_written_while_a_tensor_shares_it():
    def function(x):
        array = np.ones(4, np.float32)
        y = x * torch.from_numpy(array)
        array[:] = 2
        return y

    twins(lambda: function, eager="NumPy array that a tensor shares", calls=3)


def test_a_dispatch_mode_sees_every_operation():
    function = engine.capture(lambda x: x @ x)
    function(torch.eye(2)), function(torch.eye(2))
    with pytest.warns(engine.EagerWarning, match="dispatch mode"), FlopCounterMode(display=False) as counter:
        function(torch.eye(2))
    assert counter.get_total_flops() == 16


def test_a_hook_that_logs_gradients_fires_on_every_call_and_the_tape_returns_without_it():
    model, histograms = mlp(), []
    step = engine.capture(training_step(model))
    hooks = [
        each.register_hook(lambda grad: histograms.append(np.histogram(grad.numpy()))) for each in model.parameters()
    ]
    with pytest.warns(engine.EagerWarning, match=r"test_not_understood.py:\d+") as warnings:
        [step(torch.ones(4)) for _ in range(20)]
    assert (len(histograms), len(warnings)) == (4 * 20, 1)
    for hook in hooks:
        hook.remove()
    for _ in range(40):
        step(torch.ones(4))
    report = step.explain()
    assert report.eager_reason is None
    assert report.tapes[0].runs >= 20


def test_attempts_to_capture_thin_out(monkeypatch):
    attempts, recording = [], captured.Recording
    monkeypatch.setattr(captured, "Recording", lambda *args: attempts.append(None) or recording(*args))
    function = engine.capture(lambda x: x.sum().item())
    with pytest.warns(engine.EagerWarning):
        [function(X) for _ in range(300)]
    assert len(attempts) == 9


def test_only_the_calls_that_meet_an_obstacle_run_eagerly():
    function = engine.capture(lambda x, reads: x * (x.sum().item() if reads else 2))
    with pytest.warns(engine.EagerWarning):
        [function(X, turn % 2 == 0) for turn in range(20)]
    assert function.explain().tapes[0].runs == 10


def fail(*args, **kwargs):
    raise KeyError("planted")


@pytest.mark.parametrize(
    ("owner", "name", "reason"),
    [
        (reads.Reads, "entry", "search for its guards failed"),
        (frames, "decode", "search for its guards failed"),
        (reads.stamps, "of_tensor", "guards could not be made"),
        (variant, "Tape", "tape could not be made"),
    ],
)
def test_a_failure_of_the_engine_is_no_crash(monkeypatch, owner, name, reason):
    monkeypatch.setattr(owner, name, fail)
    twins(lambda: training_step(mlp()), eager=f"{reason}.*KeyError: 'planted'", calls=4)


def test_an_unknown_python_runs_eagerly(monkeypatch):
    monkeypatch.setattr(frames, "IS_SUPPORTED", False)
    twins(lambda: training_step(mlp()), eager="this build of Python", calls=3)


def test_a_debuggers_trace_function_is_put_back():
    outer = sys.gettrace()
    sys.settrace(mine := lambda *_: None)
    try:
        assert engine.capture(torch.neg)(X).tolist() == [-1, -1]
        assert sys.gettrace() is mine
    finally:
        sys.settrace(outer)


def test_a_signals_handler_is_no_part_of_the_call(monkeypatch):
    monkeypatch.setattr(tracer.Calls, "_call_builtin", lambda *_: None)  # so that the function may raise the signal
    times = []
    previous = signal.signal(signal.SIGTERM, lambda number, frame: times.append(ctypes.c_int(1).value))
    try:
        function = engine.capture(lambda x: signal.raise_signal(signal.SIGTERM) or x + 1)
        function(X)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert (times, function.explain().captures) == ([1], 1)


@pytest.fixture
def hidden():
    """A function that depends on a switch inside PyTorch's C++, and a way to flip that."""
    query = torch.ones(1, 1, 2, 4)
    function = engine.capture(lambda: nn.functional.scaled_dot_product_attention(query, query, query))
    yield function, lambda: torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_flash_sdp(True)


@pytest.fixture
def even_times(monkeypatch):
    """A recording takes as long as a run."""
    monkeypatch.setattr(time, "perf_counter", itertools.count().__next__)


@pytest.mark.usefixtures("even_times")
def test_a_tape_is_verified_for_a_steady_share_of_its_time(hidden):
    function, flip = hidden
    for _ in range(950):
        function()
    flip()
    with pytest.warns(engine.EagerWarning, match="no guard sees, and up to 99 earlier calls"):
        [function() for _ in range(100)]


@pytest.mark.usefixtures("even_times")
def test_a_tape_that_has_run_long_enough_can_be_verified_without_a_call(hidden):
    function, flip = hidden
    function()
    flip()
    engine.verify_tapes([function])
    for _ in range(49):
        function()
    with pytest.warns(engine.EagerWarning, match="no guard sees, and up to 49 earlier calls"):
        engine.verify_tapes([function])


def test_verifying_has_no_effect(monkeypatch):
    def train(verifies):
        monkeypatch.setattr(variant.Variant, "is_nearly_due", lambda _: verifies)
        generator = engine.Generator(0)
        with generator.active():
            model = mlp(nn.Dropout(), nn.RReLU(), nn.utils.spectral_norm(nn.Linear(8, 8)))
        step = engine.capture(training_step(model), generator=generator)
        for _ in range(4):
            step(torch.ones(3, 4))
            engine.verify_tapes([step])
        return [*model.state_dict().values(), model[3].weight, model[0].weight.grad, *generator.state_dict().values()]

    assert all(map(torch.equal, train(True), train(False)))
