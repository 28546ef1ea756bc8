"""The sync and async transports. Misses, and all other routes, go out through an inner client."""

from __future__ import annotations

import asyncio
import queue
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

import httpx2

from continuum.concurrency import Cancellation
from continuum.errors import Cancelled
from continuum.pipeline.streams import AsyncStream, Stream, in_thread
from continuum.wire.chat import CHAT
from continuum.wire.dialect import Dialect
from continuum.wire.messages import MESSAGES
from continuum.wire.responses import RESPONSES
from continuum.wrap.exchange import Answer, Exchange, Host, dialect_of, is_stream, unframed

DIALECTS = (CHAT, RESPONSES, MESSAGES)
_AS_IT_IS: dict[str, Any] = {"stream": True, "auth": None, "follow_redirects": False}
"""The outer client has applied its auth, and will follow redirects."""


class Transport(httpx2.BaseTransport):
    def __init__(self, host: Host, inner: httpx2.Client) -> None:
        self._host, self._inner = host, inner

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        if dialect := dialect_of(request, DIALECTS):
            request.read()
            if exchange := Exchange.of(request, dialect, self._host):
                return _response(exchange.answer(self._send, Cancellation(), False), exchange)
        return self._send(request)

    def _send(self, request: httpx2.Request) -> httpx2.Response:
        return self._inner.send(request, **_AS_IT_IS)

    def close(self) -> None:
        self._inner.close()


class AsyncTransport(httpx2.AsyncBaseTransport):
    """The step runs on a thread, and the inner client on the caller's asyncio loop."""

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
            if exchange := Exchange.of(request, dialect, self._host):
                cancellation = Cancellation()
                send = partial(self._send_from_thread, asyncio.get_running_loop(), cancellation)
                answer = partial(exchange.answer, send, cancellation, self._restates_usage)
                return _response(await in_thread(answer, cancellation), exchange)
        return await self._inner.send(request, **_AS_IT_IS)

    def _send_from_thread(
        self, loop: asyncio.AbstractEventLoop, cancellation: Cancellation, request: httpx2.Request
    ) -> httpx2.Response:
        pipe = _Pipe(loop)
        pipe.task = asyncio.run_coroutine_threadsafe(self._receive(request, pipe), loop)
        pipe.task.add_done_callback(lambda _: pipe.items.put(None))
        cancellation.on_request(pipe.close)
        response: httpx2.Response = pipe.take()
        return response

    async def _receive(self, request: httpx2.Request, pipe: _Pipe) -> None:
        response = await self._inner.send(request, **_AS_IT_IS)
        try:
            if is_stream(response):
                head = httpx2.Response(
                    200, headers=unframed(response), stream=pipe, request=request
                )
                pipe.items.put(head)
                async for chunk in response.aiter_bytes():
                    pipe.items.put(chunk)
            else:
                await response.aread()
                pipe.items.put(response)
        finally:
            await response.aclose()

    async def aclose(self) -> None:
        await self._inner.aclose()


class _Pipe(httpx2.SyncByteStream):
    """From a task to a thread: the response, the chunks of its body, and None."""

    task: Future[None]

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.items: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._loop = loop

    def take(self) -> Any:
        while not self._loop.is_closed():
            try:
                item = self.items.get(timeout=1)
            except queue.Empty:
                continue
            if item is not None:
                return item
            if self.task.cancelled():
                break
            return self.task.result()
        raise Cancelled("the call was cancelled")

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.take, None)

    def close(self) -> None:
        self.task.cancel()


class _Body(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, stream: Stream, exchange: Exchange) -> None:
        self._stream, self._exchange = stream, exchange

    def __iter__(self) -> Iterator[bytes]:
        with self._stream, self._exchange.errors():
            for delta in self._stream:
                yield delta.raw
        yield self._exchange.tail

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with self._exchange.errors():
            async for delta in AsyncStream(self._stream):
                yield delta.raw
        yield self._exchange.tail

    def close(self) -> None:
        self._stream.close()

    async def aclose(self) -> None:
        with suppress(ValueError):  # a thread has just begun to read it, and will be cancelled
            self._stream.close()


def _response(answer: Answer, exchange: Exchange) -> httpx2.Response:
    status, headers, body = answer
    stream = httpx2.ByteStream(body) if isinstance(body, bytes) else _Body(body, exchange)
    return httpx2.Response(status, headers=headers, stream=stream)
