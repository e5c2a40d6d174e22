"""Trains on several hosts, kills one, cuts one off while it lives on, and checks that no run suffers.

    sudo python benchmarks/hosts.py [dask] [torchrun]

The hosts are network namespaces of this machine, made with iproute2 and deleted afterwards. They share its disk, and
reach only each other. It exits with 1 if a run is lost or differs, has two writers at once, or hangs.
"""

import collections
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import psutil
from gymnasium.envs.classic_control import CartPoleEnv

PATIENCE = 400  # seconds, after which something counts as hanging
AGENT = "--no-preset --allow hosts --set engine=eager --set n_steps=100 --set policy_kwargs.net_arch=[8]"
PACELINE, DASK = f"{sys.executable} -m paceline", f"{sys.executable} -m dask"
NO_DASHBOARD = "--no-dashboard --dashboard-address 127.0.0.1:0"


class SlowCartPole(CartPoleEnv):
    """Its runs outlast the network's time-outs without needing a core each."""

    def step(self, action: Any) -> Any:
        time.sleep(float(os.environ.get("SECONDS_A_STEP", 0)))
        return super().step(action)


gym.register("SlowCartPole-v0", SlowCartPole, max_episode_steps=100)


def ip(arguments: str) -> str:
    return subprocess.run(["ip", *arguments.split()], check=True, capture_output=True, text=True).stdout


class Network:
    """Hosts on one bridge, which has a namespace of its own. None has a route or a name server beyond it."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack, self._count = stack, 0
        self.switch = self._namespace()
        ip(f"-n {self.switch} link add bridge0 up type bridge")

    def _namespace(self) -> str:
        self._count += 1
        ip(f"netns add {(name := f'paceline-{os.getpid()}-{self._count}')}")
        self._stack.callback(ip, f"netns delete {name}")
        return name

    def add_host(self) -> "Host":
        host = Host(self._namespace(), f"192.0.2.{self._count}", f"port{self._count}", self.switch)
        (settings := Path("/etc/netns", host.name)).mkdir(parents=True)
        self._stack.callback(shutil.rmtree, settings)
        (settings / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        self._stack.callback(host.end_processes)
        ip(f"-n {self.switch} link add {host.port} up master bridge0 type veth peer name eth0 netns {host.name}")
        for command in (f"address add {host.address}/24 dev eth0", "link set eth0 up", "link set lo up"):
            ip(f"-n {host.name} {command}")
        return host


class Host:
    def __init__(self, name: str, address: str, port: str, switch: str) -> None:
        self.name, self.address, self.port, self._switch = name, address, port, switch

    def start(self, command: str) -> subprocess.Popen[bytes]:
        with Path(f"{self.address}.log").open("ab") as log:
            variables = os.environ | {"SECONDS_A_STEP": "0.01", "GLOO_SOCKET_IFNAME": "eth0"}
            words = ["ip", "netns", "exec", self.name, *command.split()]
            return subprocess.Popen(words, stdout=log, stderr=log, env=variables)

    def pids(self) -> list[int]:
        return [int(pid) for pid in ip(f"netns pids {self.name}").split()]

    def cut_off(self) -> None:
        """Its packets vanish, and no socket is told."""
        ip(f"-n {self._switch} link set {self.port} nomaster")

    def end_processes(self) -> None:
        for pid in self.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def kill(self) -> None:
        self.cut_off()
        self.end_processes()


def wait_until(what: str, condition: Callable[[], Any], hosts: list[Host]) -> float:
    """Gives the seconds that it took. Meanwhile no two processes may have one run's log open."""
    start = time.monotonic()
    while not condition():
        if time.monotonic() > start + PATIENCE:
            raise AssertionError(f"It hangs: no {what} after {PATIENCE} seconds.")
        if (writers := open_logs(hosts)) and max(writers.values()) > 1:
            raise AssertionError(f"Two processes write one run: {writers}")
        time.sleep(0.25)
    return time.monotonic() - start


def open_logs(hosts: list[Host]) -> collections.Counter[str]:
    counts: collections.Counter[str] = collections.Counter()
    for pid in (pid for host in hosts for pid in host.pids()):
        with contextlib.suppress(psutil.Error):
            counts.update({file.path for file in psutil.Process(pid).open_files() if file.path.endswith("monitor.csv")})
    return counts


def has_trained(run: Path, steps: int) -> bool:
    return any(int(file.stem[5:]) >= steps for file in run.glob("checkpoints/step-*.zip"))


def sweep_with_dask(network: Network) -> Iterator[str]:
    from kill import outcome
    from numpy.testing import assert_equal

    head, *workers, spare = hosts = [network.add_host() for _ in range(5)]
    scheduler = f"tcp://{head.address}:8786"
    head.start(f"{DASK} scheduler --host {head.address} --port 8786 {NO_DASHBOARD}")
    worker = f"{DASK} worker {scheduler} {NO_DASHBOARD} --no-nanny --local-directory scratch --death-timeout 120"
    for host in workers:
        host.start(f"{worker} --host {host.address} --nthreads 1")
    wait_until("three workers", lambda: all("Registered" in Path(f"{w.address}.log").read_text() for w in workers), [])
    sweep = f"{PACELINE} sweep a2c --env SlowCartPole-v0 {AGENT} --seeds 3 --steps 9000 --eval-every 3000"
    sweep += " --eval-episodes 1 --checkpoint-every 250"
    command = head.start(f"{sweep} --scheduler {scheduler} --out broken")
    runs = [Path("SlowCartPole-v0", "a2c", f"seed-{seed}") for seed in range(3)]
    wait_until("training", lambda: all(has_trained("broken" / run, 250) for run in runs), hosts)
    assert all(open_logs([host]) for host in workers), "each host should have a run"
    spare.start(f"{worker} --host {spare.address} --nthreads 2")
    workers[0].kill()
    workers[1].cut_off()
    seconds = wait_until("end of the sweep", lambda: command.poll() is not None, hosts)
    assert command.returncode == 0, "the sweep failed"
    subprocess.run(f"{sweep} --processes 0 --out whole".split(), check=True, capture_output=True)
    for run in runs:
        assert_equal(outcome("broken" / run), outcome("whole" / run))
    yield f"one of three workers killed, one cut off: the sweep ended {seconds:.0f} s later, all runs as if unbroken"


def train_with_torchrun(network: Network) -> Iterator[str]:
    from paceline import A2C
    from paceline.reporting.tables import read_numbers

    def launch(command: str) -> tuple[list[Host], list[subprocess.Popen[bytes]]]:
        hosts = [network.add_host() for _ in range(2)]
        torchrun = f"{sys.executable} -m torch.distributed.run --nnodes 2 --master-addr {hosts[0].address}"
        return hosts, [
            host.start(f"{torchrun} --master-port 29500 --local-addr {host.address} --node-rank {rank} -m {command}")
            for rank, host in enumerate(hosts)
        ]

    def have_ended() -> bool:
        return not any(host.pids() for host in hosts)

    run, resume = Path("run"), "paceline resume run --allow hosts --quiet"
    train = f"paceline train a2c SlowCartPole-v0 {AGENT} --steps 6000 --checkpoint-every 200 --out run --quiet"
    faults = [(train, 1000, 0, Host.kill, "killed"), (resume, 2400, 1, Host.cut_off, "cut off")]
    for command, steps, rank, fault, words in faults:
        hosts, _ = launch(command)
        wait_until("training", lambda: has_trained(run, steps), hosts)  # noqa: B023
        fault(hosts[rank])
        seconds = wait_until("end of the ranks", have_ended, hosts)
        assert "lost touch" in Path(f"{hosts[1 - rank].address}.log").read_text(), "the other rank should say why"
        yield f"rank {rank}'s host {words}: every process had stopped {seconds:.0f} s later"
    hosts, launchers = launch(resume)
    wait_until("end of training", have_ended, hosts)
    assert [each.wait() for each in launchers] == [0, 0], "resuming failed"
    agent, episodes = A2C.load(run / "model.zip"), read_numbers(run / "monitor.csv")["l"]
    counted = read_numbers(run / "progress.csv")["time/episodes"][-1]
    assert (agent.num_timesteps, len(episodes)) == (6000, counted), "steps or episodes were lost or repeated"
    yield f"resumed twice to {agent.num_timesteps:,} steps, with each of {len(episodes)} episodes logged once"


def main() -> None:
    trials = {"dask": sweep_with_dask, "torchrun": train_with_torchrun}
    if not set(names := sys.argv[1:] or trials) <= trials.keys():
        sys.exit(__doc__)
    search_path = [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    for name in names:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.ExitStack() as stack:
            try:
                for result in trials[name](Network(stack)):
                    print(f"{name}: {result}", flush=True)
            except AssertionError as error:
                for log in sorted(Path().glob("*.log")):
                    print(f"--- {log}\n{log.read_text()[-2500:]}")
                sys.exit(f"{name}: {error}")


if __name__ == "__main__":
    main()
