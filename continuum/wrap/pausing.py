"""A step under asyncio. It pauses where its backend would begin, so that the caller's own task can
talk to the provider. It runs on the loop until it warns of a wait, and from there on a thread."""

from __future__ import annotations

import asyncio
from contextlib import suppress

import httpx2

from continuum.calls import Delta, Reply
from continuum.concurrency import Cancellation
from continuum.pipeline.streams import in_thread
from continuum.protocols import Context, Events
from continuum.tiers.inflight import STALLED_SECONDS
from continuum.wrap.exchange import Exchange
from continuum.wrap.tap import Tap

Outcome = httpx2.Response | Tap | None

_MISS, MAY_WAIT = Delta(), Delta()


class PausingExchange(Exchange):
    warns_of_waits = True
    is_over = False
    outcome: Outcome = None

    def submit(self, request: object, context: Context) -> Events:
        while not self.is_over:
            yield _MISS
        yield self.conclude(self.outcome)


class PausingStep:
    def __init__(self, exchange: PausingExchange) -> None:
        self._exchange = exchange
        with exchange.errors():
            self._stream = exchange.step(True, Cancellation())
        self._reply: Reply | None = None
        self._needs_thread, self.is_waiting, self._has_waited = True, False, False
        self._timer: asyncio.TimerHandle | None = None

    async def look_up(self) -> Reply | None:
        """A stored reply. With none the step is paused, and must be finished or abandoned."""
        await self._advance("lookup")
        if self._reply and not self._needs_thread:
            await asyncio.sleep(0)  # a run of hits must not starve other tasks
        return self._reply

    async def finish(self, outcome: Outcome) -> Reply | None:
        """Commits and records the provider's reply, if it is one."""
        self._exchange.is_over, self._exchange.outcome = True, outcome
        self._stop_timer()
        await self._advance("commit")  # apart, or those who wait for it could take every thread
        return self._reply

    def abandon(self) -> None:
        if self._reply is None:
            self._stop_timer()
            self._close()

    def _close(self) -> None:
        with suppress(ValueError):  # a thread has just begun to run it, and will close it
            self._stream.close()

    async def _advance(self, pool: str) -> None:
        if not self._needs_thread:
            self._needs_thread = self._run(until=MAY_WAIT)
        if self._needs_thread:
            try:
                await in_thread(self._run_on_thread, self._stream.cancellation, pool)
            except BaseException:
                self.abandon()
                raise

    def _run_on_thread(self) -> None:
        self._run(until=_MISS)
        if self._stream.cancellation.requested:
            self._close()

    def _run(self, until: Delta) -> bool:
        """Stops there, at the pause or at the end, and says whether it was there."""
        with self._exchange.errors():
            for delta in self._stream:
                if delta is until or delta is _MISS:
                    return delta is until
            self._reply = self._stream.reply
        return False

    async def __aenter__(self) -> None:
        """The block talks to the provider. If it fails, that ends the step."""
        self.expect()

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.is_waiting = False
        if isinstance(error, Exception):
            await self.finish(None)
        elif error is not None:
            self.abandon()

    def expect(self) -> None:
        """A step that waits for anything but its provider is taken for stalled after a while."""
        self.is_waiting = self._has_waited = True
        if self._timer is None:
            self._show_life()

    def _show_life(self) -> None:
        self._timer = None
        if self.is_waiting or self._has_waited:
            self._has_waited = False
            next(self._stream, None)
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(STALLED_SECONDS / 4, self._show_life)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
