"""The asyncio transport. A call in flight holds no thread."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing

import httpx2

from continuum.wire.dialect import Dialect
from continuum.wrap.exchange import (
    AS_IT_IS,
    DIALECTS,
    Exchange,
    Host,
    dialect_of,
    needs_no_decoder,
    passed_on,
    refuses_usage,
)
from continuum.wrap.pausing import PausingExchange, PausingStep
from continuum.wrap.tap import Tap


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
            if exchange := PausingExchange.of(request, dialect, self._host):
                step = PausingStep(exchange)
                if reply := await step.look_up():
                    return exchange.hit(reply, self._restates_usage)
                return await _Miss(exchange, step, self._inner).respond()
        return await self._inner.send(request, **AS_IT_IS)

    async def aclose(self) -> None:
        await self._inner.aclose()


class _Miss(httpx2.AsyncByteStream):
    """Sends the request, and is the body if the response streams."""

    def __init__(self, exchange: Exchange, step: PausingStep, inner: httpx2.AsyncClient) -> None:
        self._exchange, self._step, self._inner = exchange, step, inner
        self._upstream: httpx2.Response | None = None
        self._tap: Tap | None = None
        self._has_begun = False

    async def respond(self) -> httpx2.Response:
        async with self._step:
            upstream = await self._ask()
        if self._tap:
            return passed_on(upstream, self, None)
        return passed_on(upstream, None, await self._step.finish(upstream))

    async def _ask(self) -> httpx2.Response:
        request, asking = self._exchange.request, self._exchange.asking_for_usage()
        upstream = await self._send(asking or request, bool(asking))
        return await self._send(request, False) if asking and refuses_usage(upstream) else upstream

    async def _send(self, request: httpx2.Request, hides_usage: bool) -> httpx2.Response:
        upstream = self._upstream = await self._inner.send(request, **AS_IT_IS)
        self._tap = self._exchange.tap(upstream, hides_usage)
        if self._tap is None:
            async with aclosing(upstream):
                await upstream.aread()
        return upstream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        upstream, tap, step = self._upstream, self._tap, self._step
        assert upstream is not None and tap
        if self._has_begun:  # an SDK starts over after the last event, to drain the stream
            return
        self._has_begun = True
        assert isinstance(upstream.stream, httpx2.AsyncByteStream)
        chunks = aiter(upstream.stream) if needs_no_decoder(upstream) else upstream.aiter_bytes()
        async with aclosing(self):
            async with step:
                try:
                    async for chunk in chunks:  # to its end, which keeps the connection
                        if passed := chunk and tap.feed(chunk):
                            step.is_waiting = False
                            yield passed
                            step.expect()
                except httpx2.TransportError:
                    if not tap.is_whole:
                        raise
                finally:
                    if isinstance(chunks, AsyncGenerator):
                        await chunks.aclose()
            await upstream.aclose()
            tap.feed(b"")
            await step.finish(tap)
        yield tap.take_tail()

    async def aclose(self) -> None:
        self._step.abandon()
        if self._upstream is not None:
            await self._upstream.aclose()
