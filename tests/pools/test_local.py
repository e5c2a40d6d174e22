import contextlib
import os
import subprocess
import sys
import time

import psutil
import pytest

from paceline.errors import WorkerError
from paceline.pools import LocalPool

STUCK_PARENT = """
import ctypes, os, sys, paceline.pools
pool = paceline.pools.LocalPool(1, 1)
pool.submit(0, lambda: (print(os.getpid(), "torch" in sys.modules, flush=True), ctypes.PyDLL(None).sleep(60)))
pool.collect(60)
"""


@pytest.fixture
def pool():
    with contextlib.closing(LocalPool(1, threads=3)) as pool:
        yield pool


def call(pool, function):
    pool.submit(0, function)
    return pool.collect(60)[0]


def test_a_worker_is_fresh_and_lasts_until_it_dies(pool):
    first = call(pool, os.getpid)
    assert call(pool, lambda: ("pytest" in sys.modules, os.environ["OMP_NUM_THREADS"])) == (False, "3")
    assert "ZeroDivisionError" in str(call(pool, lambda: 1 / 0))
    assert call(pool, os.getpid) == first != os.getpid()
    loss = call(pool, lambda: os._exit(3))
    assert isinstance(loss, WorkerError)
    assert "exited with code 3" in str(loss)
    assert call(pool, os.getpid) != first


def test_what_a_dead_worker_started_goes_too(pool):
    helper = psutil.Process(call(pool, lambda: subprocess.Popen(["sleep", "30"]).pid))
    assert "died of SIGKILL" in str(call(pool, lambda: os.kill(os.getpid(), 9)))
    deadline = time.monotonic() + 10
    with contextlib.suppress(psutil.NoSuchProcess):
        while helper.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_closing_waits_for_no_call(pool):
    worker = call(pool, os.getpid)
    for key in range(3):
        pool.submit(key, lambda: time.sleep(600))
    assert pool.collect(0.05) == {}
    pool.close()
    assert not psutil.pid_exists(worker)


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere, a worker must be running Python to notice.")
def test_a_worker_dies_with_its_parent_even_within_c():
    with subprocess.Popen([sys.executable, "-c", STUCK_PARENT], stdout=subprocess.PIPE, text=True) as parent:
        assert parent.stdout.readline().split()[1] == "False"
        parent.kill()
        assert parent.communicate(timeout=20)[0] == ""  # the worker holds the pipe too
