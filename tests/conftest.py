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
    parser.addoption("--every-case", action="store_true", help="Also run the cases that `thinned` leaves out.")


def pytest_collection_modifyitems(config, items):
    counters, kept, dropped = collections.defaultdict(itertools.count), [], []
    for item in items:
        mark = None if config.getoption("--every-case", False) else item.get_closest_marker("thinned")
        (dropped if mark and next(counters[item.function]) % mark.args[0] else kept).append(item)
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
