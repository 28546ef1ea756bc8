"""Holds back a fan-out until its first request has put their common prefix in the provider's cache.

A provider can read a cached prefix only once the response that wrote it has begun.
"""

from __future__ import annotations

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from threading import get_ident

from continuum.concurrency import Cancellation, ForkSafe

WARM_SECONDS = 300
"""How long providers keep a prefix that nobody reads."""
MAX_WAIT_SECONDS = 60
UNREAD_SECONDS = 1
POLL_SECONDS = 0.05
_MAX_PREFIXES = 16_384


class Turn:
    """One request's, to write those of its prefixes that are cold."""

    def __init__(self, prefixes: Sequence[bytes]) -> None:
        self.prefixes, self.ended = prefixes, threading.Event()
        self.thread, self.lapses_at = 0, math.inf


class Warming(ForkSafe):
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self._clock = clock
        self._warm_until: OrderedDict[bytes, float] = OrderedDict()
        self._writers: dict[bytes, Turn] = {}

    def enter(self, turn: Turn, cancellation: Cancellation) -> None:
        """Waits while another request writes any of its prefixes.

        Not for one of this thread's, such as a task of the loop that it blocks.
        """
        give_up_at = self._clock() + MAX_WAIT_SECONDS
        while (writer := self._take(turn, give_up_at)) and writer.thread != get_ident():
            writer.ended.wait(POLL_SECONDS)
            cancellation.check()

    async def aenter(self, turn: Turn) -> None:
        import asyncio

        give_up_at = self._clock() + MAX_WAIT_SECONDS
        while self._take(turn, give_up_at):  # the writer may be on any thread or loop
            await asyncio.sleep(POLL_SECONDS)

    def _take(self, turn: Turn, give_up_at: float) -> Turn | None:
        """Returns the turn to wait for, if there is one."""
        with self.lock:
            now = self._clock()
            for lapsed in {writer for writer in self._writers.values() if writer.lapses_at <= now}:
                self.leave(lapsed, has_written=True)
            cold = [p for p in turn.prefixes if self._warm_until.get(p, 0) <= now]
            writer = next((self._writers[p] for p in cold if p in self._writers), None)
            if writer and now < give_up_at:
                return writer
            turn.thread = get_ident()
            self._writers.update({p: turn for p in cold if p not in self._writers})
            return None

    def set_unread(self, turn: Turn, is_unread: bool) -> None:
        """Nobody sees a stream begin that its caller does not read, so its turn soon lapses."""
        turn.lapses_at = self._clock() + UNREAD_SECONDS if is_unread else math.inf

    def leave(self, turn: Turn, has_written: bool) -> None:
        """After a failure, one of those that wait goes first in its turn."""
        with self.lock:
            for prefix in turn.prefixes:
                if self._writers.get(prefix) is turn:
                    del self._writers[prefix]
                if has_written:
                    self._warm_until[prefix] = self._clock() + WARM_SECONDS
                    self._warm_until.move_to_end(prefix)
            while len(self._warm_until) > _MAX_PREFIXES:
                self._warm_until.popitem(last=False)
        turn.ended.set()

    def after_fork(self) -> None:
        self._writers = {}
