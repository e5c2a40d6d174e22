import contextlib
import os
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

from paceline.errors import MissingExtraError, WorkerError
from paceline.experiments.studies import sweep, tune
from paceline.pools import ClusterPool
from paceline.reporting.tables import read_numbers
from tests.experiments.hazards import ID, TINY, essence

HERE = Path(__file__).parent


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """The scheduler's address, and the processes of the scheduler and two workers."""
    monkeypatch.chdir(tmp_path)
    path = os.pathsep.join(filter(None, [str(HERE.parents[1]), os.environ.get("PYTHONPATH")]))
    with contextlib.ExitStack() as stack:

        def start(*arguments):
            command = [sys.executable, HERE / "dask_node.py", *arguments]
            node = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | {"PYTHONPATH": path})
            stack.enter_context(node)
            stack.callback(node.kill)
            return node

        scheduler = start()
        address = scheduler.stdout.readline().strip()
        assert address.startswith("tcp://127.0.0.1:")
        workers = [start(address), start(address)]
        assert all(worker.stdout.readline() for worker in workers)
        yield address, [scheduler, *workers]


def is_gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.slow
def test_studies_outlive_a_worker_and_notice_a_lost_scheduler(cluster):
    address, nodes = cluster
    sockets = [each for node in nodes for each in psutil.Process(node.pid).net_connections()]
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
    options = {"seeds": 3, "steps": 128, "eval_every": 64, "eval_episodes": 1, "settings": TINY}
    unbroken = sweep("a2c", ID, out="here", processes=0, **options)
    Path("trap").write_text("hang")
    ended, orphans = threading.Event(), []

    def kill_the_worker_in_mid_run():
        while not (sprung := [*Path().glob("sprung-*")]):
            if ended.wait(0.05):
                return
        _, trainer, worker = sprung[0].name.split("-")
        orphans.append(int(trainer))
        next(node for node in nodes if node.pid == int(worker)).kill()

    threading.Thread(target=kill_the_worker_in_mid_run).start()
    try:
        results = sweep("a2c", ID, out="there", scheduler=address, checkpoint_every=48, **options)
    finally:
        ended.set()
    assert essence(results) == essence(unbroken)
    assert [is_gone(pid) for pid in orphans] == [True]
    last_rows = [read_numbers(each.folder / "progress.csv")["time/iterations"][-1] for each in results]
    assert last_rows == [8, 8, 8]

    options |= {"seeds": 1, "trials": 2, "finalists": 1, "confirm": 1, "space": {"env_kwargs.x": "uniform(0, 0.5)"}}
    tuned = tune("a2c", "Dial-v0", out="tuned", scheduler=address, **options)
    assert tuned.score == pytest.approx(tuned.settings["env_kwargs.x"] - 0.7)

    with contextlib.closing(ClusterPool(address, 1)) as pool:
        nodes[0].kill()
        with pytest.raises(WorkerError, match="is gone"):  # noqa: PT012
            for _ in range(200):
                pool.collect(0.05)


def test_dask_is_an_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(MissingExtraError, match=r"\[dask\]"):
        ClusterPool("127.0.0.1:1", 1)
