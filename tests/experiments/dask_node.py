"""A Dask scheduler, or given its address a worker, that can only use 127.0.0.1. It prints its address when it is up.

Dask serves HTTP even without a dashboard, and left to itself listens on every interface, so each host is spelled out.
"""

import asyncio
import socket
import sys

HOST = "127.0.0.1"


def refuse_other_hosts(event, arguments):
    is_use = event in ("socket.bind", "socket.connect", "socket.sendto")
    if is_use and arguments[0].family != socket.AF_UNIX and arguments[1][0] != HOST:
        raise SystemExit(f"{event} to {arguments[1]}")


async def serve(*scheduler):
    from distributed import Scheduler, Worker

    options = {"host": HOST, "port": 0, "protocol": "tcp", "dashboard": False, "dashboard_address": f"{HOST}:0"}
    if scheduler:
        node = Worker(*scheduler, nthreads=1, local_directory="scratch", death_timeout=60, **options)
    else:
        node = Scheduler(idle_timeout="300s", **options)
    async with node:
        print(node.address, flush=True)
        await node.finished()


if __name__ == "__main__":
    sys.addaudithook(refuse_other_hosts)
    asyncio.run(serve(*sys.argv[1:]))
