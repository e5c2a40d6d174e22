"""A pool on a Dask cluster that is already running. Dask gives a lost worker's calls to another."""

import contextlib
import re
import time
from collections.abc import Callable
from typing import Any

from paceline.errors import MissingExtraError, SettingError, WorkerError
from paceline.pools import pickling, workers

# A host that is cut off neither answers nor hangs up.
_SECONDS_FOR_AN_ANSWER, _SECONDS_TO_DISMISS = 120, 10


class ClusterPool:
    def __init__(self, address: str, threads: int) -> None:
        # Given no address, Dask would start a cluster of its own, with a dashboard.
        if not isinstance(address, str) or not re.fullmatch(r"((tcp|tls)://)?([\w.-]+|\[[\w:]+\]):\d{1,5}", address):
            raise SettingError(f"A scheduler's address has the form tcp://HOST:PORT, unlike {address!r}.")
        try:
            import distributed
        except ImportError:
            raise MissingExtraError("Running on a cluster", "dask") from None
        self._address = address
        try:
            self._client = distributed.Client(address, set_as_default=False)
        except (OSError, RuntimeError, TypeError, ValueError, OverflowError) as error:
            raise WorkerError(f"No Dask scheduler answers at {address}: {error}") from None
        self._crew = workers.Crew(threads)
        self._futures: dict[int, Any] = {}

    @property
    def size(self) -> int:
        """Workers may come and go."""
        return max(1, self._count_threads())

    @property
    def has_workers(self) -> bool:
        return self._count_threads() > 0

    def _count_threads(self) -> int:
        self._require_scheduler()
        try:
            return sum(self._client.nthreads().values())
        except OSError:
            raise self._gone() from None

    def submit(self, key: int, function: Callable[[], Any]) -> None:
        self._require_scheduler()
        self._futures[key] = self._client.submit(workers.call, self._crew, pickling.dumps(function), pure=False)

    def collect(self, timeout: float) -> dict[int, Any]:
        if not any(future.done() for future in self._futures.values()):
            time.sleep(timeout)
        self._require_scheduler()
        done = [key for key, future in self._futures.items() if future.done()]
        return {key: workers.result(self._futures.pop(key), _SECONDS_FOR_AN_ANSWER) for key in done}

    def _require_scheduler(self) -> None:
        if self._client.status != "running":
            raise self._gone()

    def _gone(self) -> WorkerError:
        return WorkerError(f"The scheduler at {self._address} is gone. Once one is up, run the same study again.")

    def close(self) -> None:
        if self._client.status == "running":
            with contextlib.suppress(OSError):
                self._client.run(workers.dismiss, self._crew, on_error="ignore", callback_timeout=_SECONDS_TO_DISMISS)
        self._client.close()
