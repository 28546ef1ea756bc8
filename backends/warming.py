"""Holds back a fan-out until its first request has put their common prefix in the provider's cache.

A provider can read a cached prefix only once the response that wrote it has begun.
"""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence

from continuum.concurrency import Cancellation, ForkSafe

WARM_SECONDS = 300
"""How long providers keep a prefix that nobody reads."""
MAX_WAIT_SECONDS = 60
POLL_SECONDS = 0.05
_MAX_PREFIXES = 16_384


class Warming(ForkSafe):
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self._clock = clock
        self._warm_until: OrderedDict[bytes, float] = OrderedDict()
        self._writers: dict[bytes, threading.Event] = {}

    def enter(self, prefixes: Sequence[bytes], cancellation: Cancellation) -> threading.Event:
        """Waits while another request writes any of these, then takes on those that are cold."""
        own, give_up_at = threading.Event(), self._clock() + MAX_WAIT_SECONDS
        while True:
            with self.lock:
                now = self._clock()
                cold = [p for p in prefixes if self._warm_until.get(p, 0) <= now]
                writer = next((self._writers[p] for p in cold if p in self._writers), None)
                if writer is None or now >= give_up_at:
                    self._writers.update({p: own for p in cold if p not in self._writers})
                    return own
            writer.wait(POLL_SECONDS)
            cancellation.check()

    def leave(self, prefixes: Sequence[bytes], own: threading.Event, has_written: bool) -> None:
        """After a failure, one of those that wait goes first in its turn."""
        with self.lock:
            for prefix in prefixes:
                if self._writers.get(prefix) is own:
                    del self._writers[prefix]
                if has_written:
                    self._warm_until[prefix] = self._clock() + WARM_SECONDS
                    self._warm_until.move_to_end(prefix)
            while len(self._warm_until) > _MAX_PREFIXES:
                self._warm_until.popitem(last=False)
        own.set()

    def after_fork(self) -> None:
        self._writers = {}
