import collections
import gc
import itertools
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

torch.set_num_threads(1)
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="Also run what `slow` and `thinned` leave out.")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--every-case", False):
        return
    counters, kept, dropped = collections.defaultdict(itertools.count), [], []
    for item in items:
        mark = item.get_closest_marker("thinned")
        is_left_out = item.get_closest_marker("slow") or (mark and next(counters[item.function]) % mark.args[0])
        (dropped if is_left_out else kept).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


def pytest_collection_finish():
    """The imports leave so many objects that each full garbage collection would cost tenths of a second."""
    gc.freeze()


@pytest.fixture
def ctrl_c_works():
    """A shell starts its background jobs with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)
