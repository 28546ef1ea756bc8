"""Numbers identical sampled requests in order of arrival, so that a rerun replays each."""

from __future__ import annotations

import heapq

from continuum.concurrency import ForkSafe

MAX_REQUESTS = 100_000


class DrawNumbers(ForkSafe):
    run = ""
    """The id of the run that a numbering spans, if it has one. Its single calls are filed there."""

    def __init__(self) -> None:
        super().__init__()
        self._free: dict[bytes, list[int]] = {}
        """By request, a heap of numbers given back; its greatest is the next that is unused."""

    def take(self, request_key: bytes) -> int:
        with self.lock:
            free = self._free[request_key] = self._free.pop(request_key, [0])
            if len(self._free) > MAX_REQUESTS:
                del self._free[next(iter(self._free))]
            return heapq.heappop(free) if len(free) > 1 else heapq.heapreplace(free, free[0] + 1)

    def give_back(self, request_key: bytes, number: int) -> None:
        with self.lock:
            if free := self._free.get(request_key):
                heapq.heappush(free, number)

    def rewind(self) -> None:
        with self.lock:
            self._free = {}
