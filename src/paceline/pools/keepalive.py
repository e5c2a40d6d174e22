"""Has the kernel notice a peer that is cut off, which neither answers nor hangs up.

A time-out on the calls themselves couldn't tell that from a peer that is busy, as with a long evaluation.
"""

import contextlib
import socket
from collections.abc import Iterator

import psutil

_OPTIONS = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 9, "TCP_USER_TIMEOUT": 60_000}
"""Each comes to a minute without an answer."""


@contextlib.contextmanager
def probing_new_connections() -> Iterator[None]:
    """For a library that keeps its sockets to itself. The TCP connections made in the block then fail, not hang."""
    before = _connections()
    yield
    for descriptor, family in _connections() - before:
        with contextlib.suppress(OSError), socket.fromfd(descriptor, family, socket.SOCK_STREAM) as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _OPTIONS.items():
                if hasattr(socket, name):  # only Linux has them all
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _connections() -> set[tuple[int, int]]:
    return {(each.fd, each.family) for each in psutil.Process().net_connections("tcp") if each.raddr}
