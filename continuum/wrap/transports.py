"""httpx2 transports: look up, and on a miss send and commit. They know no API."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, closing
from functools import partial
from typing import Any

import httpx2

from continuum.calls import Reply
from continuum.concurrency import Cancellation
from continuum.pipeline.lookup import Hit, Miss
from continuum.pipeline.streams import in_thread
from continuum.wire import registry
from continuum.wire.api import Api
from continuum.wrap.exchange import (
    Exchange,
    Host,
    StreamReader,
    reuse_headers,
    sdk_errors,
    step_headers,
)

_AS_IT_IS: dict[str, Any] = {"stream": True, "auth": None, "follow_redirects": False}
"""How the inner client sends: the outer one has applied its auth, and will follow redirects."""
_OUTDATED = (b"x-continuum-", b"content-encoding", b"content-length")


class Transport(httpx2.BaseTransport):
    def __init__(self, host: Host, inner: httpx2.Client) -> None:
        self._host, self._inner = host, inner

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        if api := _api_of(request):
            url, content = str(request.url), request.read()
            if exchange := Exchange.of(api, url, request.headers, content, self._host):
                return self._respond(request, exchange)
        return self._inner.send(request, **_AS_IT_IS)

    def _respond(self, request: httpx2.Request, exchange: Exchange) -> httpx2.Response:
        found = reply = None
        try:  # from before the lookup, so that no interrupt comes between
            with sdk_errors():
                found = self._host.lookup(exchange.foreign)
                if isinstance(found, Hit):
                    return _hit(*exchange.hit(found.reply, restates_usage=False))
                found.resume()
                for body in exchange.bodies:
                    upstream = self._inner.send(_with_body(request, body), **_AS_IT_IS)
                    if reader := exchange.reader(upstream.status_code, upstream.headers, body):
                        found.pause()
                        return _passed_on(upstream, None, _Body(upstream, reader, found))
                    with closing(upstream):
                        outcome = upstream.status_code, upstream.read()
                    if not exchange.api.refuses_usage(*outcome):
                        break
                with found:
                    reply = found.commit(exchange.finished(*outcome))
        except BaseException as error:
            if isinstance(found, Miss):
                found.abandon(error)
            raise
        return _passed_on(upstream, reply)

    def close(self) -> None:
        self._inner.close()


class _Body(httpx2.SyncByteStream):
    def __init__(self, upstream: httpx2.Response, reader: StreamReader, miss: Miss) -> None:
        self._upstream, self._miss, self._chunks = upstream, miss, self._read(reader)

    def __iter__(self) -> Iterator[bytes]:
        return self._chunks  # an SDK starts over after the last event, to drain the stream

    def _read(self, reader: StreamReader) -> Iterator[bytes]:
        with closing(self), sdk_errors(), self._miss as miss:
            try:
                for chunk in self._upstream.iter_bytes():  # to its end, which keeps the connection
                    if passed := reader.feed(chunk):
                        miss.pause()
                        yield passed
                        miss.resume()
            except httpx2.TransportError:
                if not reader.is_whole:
                    raise
            miss.commit(reader.finished())
        yield reader.tail

    def close(self) -> None:
        self._miss.abandon()
        self._upstream.close()


class AsyncTransport(httpx2.AsyncBaseTransport):
    """A call in flight holds no thread. The proxy names its API, and its hits restate the usage."""

    def __init__(self, host: Host, inner: httpx2.AsyncClient, proxied: Api | None = None) -> None:
        self._host, self._inner, self._proxied = host, inner, proxied

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        if api := self._proxied or _api_of(request):
            url, content = str(request.url), await request.aread()
            if exchange := Exchange.of(api, url, request.headers, content, self._host):
                return await self._respond(request, exchange)
        return await self._inner.send(request, **_AS_IT_IS)

    async def _respond(self, request: httpx2.Request, exchange: Exchange) -> httpx2.Response:
        reply = None
        with sdk_errors():
            found = await self._host.alookup(exchange.foreign)
            if isinstance(found, Hit):
                return _hit(*exchange.hit(found.reply, restates_usage=bool(self._proxied)))
            async with _abandoned_on_error(found):
                for body in exchange.bodies:
                    upstream = await self._inner.send(_with_body(request, body), **_AS_IT_IS)
                    if reader := exchange.reader(upstream.status_code, upstream.headers, body):
                        found.pause()
                        return _passed_on(upstream, None, _AsyncBody(upstream, reader, found))
                    async with aclosing(upstream):
                        outcome = upstream.status_code, await upstream.aread()
                    if not exchange.api.refuses_usage(*outcome):
                        break
                reply = await found.acommit(exchange.finished(*outcome))
        return _passed_on(upstream, reply)

    async def aclose(self) -> None:
        await self._inner.aclose()


class _AsyncBody(httpx2.AsyncByteStream):
    def __init__(self, upstream: httpx2.Response, reader: StreamReader, miss: Miss) -> None:
        self._upstream, self._miss, self._chunks = upstream, miss, self._read(reader)

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._chunks

    async def _read(self, reader: StreamReader) -> AsyncIterator[bytes]:
        with sdk_errors():
            async with aclosing(self), _abandoned_on_error(miss := self._miss):
                try:
                    async for chunk in self._upstream.aiter_bytes():
                        if passed := reader.feed(chunk):
                            miss.pause()
                            yield passed
                            miss.resume()
                except httpx2.TransportError:
                    if not reader.is_whole:
                        raise
                await miss.acommit(reader.finished())
        yield reader.tail

    async def aclose(self) -> None:
        self._miss.abandon()
        await self._upstream.aclose()


@asynccontextmanager
async def _abandoned_on_error(miss: Miss) -> AsyncIterator[None]:
    miss.resume()
    try:
        try:
            yield
        except Exception as error:  # observers hear of it, and must not run on the loop
            await in_thread(partial(miss.abandon, error), Cancellation(), "commit")
            raise
    except BaseException:
        miss.abandon()
        raise


def _api_of(request: httpx2.Request) -> Api | None:
    return registry.find(request.url.path) if request.method == "POST" else None


def _with_body(request: httpx2.Request, body: bytes | None) -> httpx2.Request:
    if body is None:
        return request
    headers = request.headers.copy()
    headers["content-length"] = str(len(body))
    return httpx2.Request(
        "POST", request.url, headers=headers, content=body, extensions=request.extensions
    )


def _hit(headers: list[tuple[bytes, bytes]], content: bytes) -> httpx2.Response:
    return httpx2.Response(200, headers=headers, stream=httpx2.ByteStream(content))


def _passed_on(
    upstream: httpx2.Response, reply: Reply | None, body: _Body | _AsyncBody | None = None
) -> httpx2.Response:
    """The provider's response, decoded, with its own content unless `body` streams it."""
    headers = [pair for pair in upstream.headers.raw if not pair[0].lower().startswith(_OUTDATED)]
    headers += step_headers(reply.step) if reply else reuse_headers("backend", None) if body else []
    stream = body or httpx2.ByteStream(upstream.content)
    return httpx2.Response(
        upstream.status_code, headers=headers, stream=stream, extensions=upstream.extensions
    )
