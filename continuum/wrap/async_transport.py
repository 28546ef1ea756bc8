"""The asyncio transport. The lookup and the commit run on a thread. In between, the step is paused
and the caller's own task talks to the provider, so a call in flight holds no thread."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress
from functools import partial

import httpx2

from continuum.calls import Delta, Reply
from continuum.concurrency import Cancellation
from continuum.pipeline.streams import Stream, in_thread
from continuum.protocols import Context, Events
from continuum.tiers.inflight import STALLED_SECONDS
from continuum.wire.dialect import Dialect
from continuum.wrap.exchange import (
    AS_IT_IS,
    DIALECTS,
    Exchange,
    Host,
    Tap,
    dialect_of,
    passed_on,
    refuses_usage,
)

_MISS = Delta()


class AsyncTransport(httpx2.AsyncBaseTransport):
    def __init__(
        self,
        host: Host,
        inner: httpx2.AsyncClient,
        dialects: Sequence[Dialect] = DIALECTS,
        restates_usage: bool = False,
    ) -> None:
        self._host, self._inner = host, inner
        self._dialects, self._restates_usage = dialects, restates_usage

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        if dialect := dialect_of(request, self._dialects):
            await request.aread()
            if exchange := _PausingExchange.of(request, dialect, self._host):
                cancellation = Cancellation()
                found = await in_thread(partial(exchange.look_up, cancellation), cancellation)
                if isinstance(found, Reply):
                    return exchange.hit(found, self._restates_usage)
                return await _Miss(exchange, found, self._inner).respond()
        return await self._inner.send(request, **AS_IT_IS)

    async def aclose(self) -> None:
        await self._inner.aclose()


class _PausingExchange(Exchange):
    _is_over = False
    _outcome: httpx2.Response | Tap | None = None

    def look_up(self, cancellation: Cancellation) -> Reply | Stream:
        """A stored reply, or the step, paused where its backend would begin."""
        with self.errors():
            stream = self.step(True, cancellation)
            is_miss = any(delta is _MISS for delta in stream)
        return stream if is_miss else stream.reply

    def submit(self, request: object, context: Context) -> Events:
        while not self._is_over:
            yield _MISS
        yield self.conclude(self._outcome)

    def resume(self, stream: Stream, outcome: httpx2.Response | Tap | None) -> Reply | None:
        self._is_over, self._outcome = True, outcome
        with self.errors():
            next(stream, None)
            return None if outcome is None else stream.reply
        return None


class _Miss(httpx2.AsyncByteStream):
    """Sends the request, and is the body if the response streams."""

    def __init__(self, exchange: _PausingExchange, step: Stream, inner: httpx2.AsyncClient) -> None:
        self._exchange, self._step, self._inner = exchange, step, inner
        self._upstream: httpx2.Response | None = None
        self._tap: Tap | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def respond(self) -> httpx2.Response:
        exchange = self._exchange
        with self._waiting():
            asking = exchange.asking_for_usage()
            upstream = await self._send(asking or exchange.request, bool(asking))
            if asking and refuses_usage(upstream):
                upstream = await self._send(exchange.request, False)
        if self._tap:
            return passed_on(upstream, self, None)
        return passed_on(upstream, None, await self._commit(upstream))

    async def _send(self, request: httpx2.Request, hides_usage: bool) -> httpx2.Response:
        upstream = self._upstream = await self._inner.send(request, **AS_IT_IS)
        self._tap = self._exchange.tap(upstream, hides_usage)
        if self._tap is None:
            async with aclosing(upstream):
                await upstream.aread()
        return upstream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        upstream, tap = self._upstream, self._tap
        assert upstream is not None and tap
        chunks = upstream.aiter_bytes()
        async with aclosing(self):
            while chunk := await self._receive(chunks, tap):  # to its end, to keep the connection
                if passed := tap.feed(chunk):
                    yield passed
            tap.feed(b"")
            await self._commit(tap)
        yield tap.tail

    async def _receive(self, chunks: AsyncIterator[bytes], tap: Tap) -> bytes:
        with self._waiting():
            try:
                return await anext(chunks, b"")
            except httpx2.TransportError:
                if tap.is_whole:
                    return b""
                raise

    async def _commit(self, outcome: httpx2.Response | Tap) -> Reply | None:
        resume = partial(self._exchange.resume, self._step, outcome)
        try:
            return await in_thread(resume, self._step.cancellation)
        finally:
            self._abandon()

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        """For the provider. A step that stays paused is taken for stalled, and loses its claim."""
        self._show_life()
        try:
            yield
        except Exception:
            self._exchange.resume(self._step, None)
            raise
        except BaseException:
            self._abandon()
            raise
        finally:
            assert self._timer
            self._timer.cancel()

    def _show_life(self) -> None:
        next(self._step, None)
        self._timer = asyncio.get_running_loop().call_later(STALLED_SECONDS / 4, self._show_life)

    def _abandon(self) -> None:
        with suppress(ValueError):  # a thread has just begun to commit it
            self._step.close()

    async def aclose(self) -> None:
        self._abandon()
        if self._upstream is not None:
            await self._upstream.aclose()
