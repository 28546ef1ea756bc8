"""The sync transport. A miss is sent from within its step, like any backend's call."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing

import httpx2

from continuum.calls import Delta
from continuum.concurrency import Cancellation
from continuum.pipeline.streams import Stream
from continuum.protocols import Context, Events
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
from continuum.wrap.tap import Tap

_PASSING = Delta()
"""Says that the exchange has a `chunk` to pass on, which is cheaper than a delta for each."""


class Transport(httpx2.BaseTransport):
    def __init__(self, host: Host, inner: httpx2.Client) -> None:
        self._host, self._inner = host, inner

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        if dialect := dialect_of(request, DIALECTS):
            request.read()
            if exchange := _SyncExchange.of(request, dialect, self._host):
                return exchange.respond(self._inner)
        return self._inner.send(request, **AS_IT_IS)

    def close(self) -> None:
        self._inner.close()


class _SyncExchange(Exchange):
    _upstream: httpx2.Response | None = None
    _tap: Tap | None = None
    chunk = b""

    def respond(self, inner: httpx2.Client) -> httpx2.Response:
        self._inner, reply = inner, None
        with self.errors():
            stream = self.step(self.streams, Cancellation())
            for _ in stream:
                if self._upstream is not None and self._tap:
                    return passed_on(self._upstream, _Body(stream, self, self._tap), None)
            reply = stream.reply
            if self._upstream is None:
                return self.hit(reply)
        assert self._upstream is not None
        return passed_on(self._upstream, None, reply)

    def submit(self, request: object, context: Context) -> Events:
        asking = self.asking_for_usage()
        upstream = self._send(asking or self.request, bool(asking))
        if asking and refuses_usage(upstream):
            upstream = self._send(self.request, False)
        if tap := self._tap:
            with closing(upstream):
                yield _PASSING
                assert isinstance(upstream.stream, httpx2.SyncByteStream)
                chunks = upstream.stream if needs_no_decoder(upstream) else upstream.iter_bytes()
                try:
                    for chunk in chunks:  # to its end, which keeps the connection
                        if passed := chunk and tap.feed(chunk):
                            self.chunk = passed
                            yield _PASSING
                except httpx2.TransportError:
                    if not tap.is_whole:
                        raise
            tap.feed(b"")
        yield self.conclude(tap or upstream)

    def _send(self, request: httpx2.Request, hides_usage: bool) -> httpx2.Response:
        upstream = self._upstream = self._inner.send(request, **AS_IT_IS)
        self._tap = self.tap(upstream, hides_usage)
        if self._tap is None:
            with closing(upstream):
                upstream.read()
        return upstream


class _Body(httpx2.SyncByteStream):
    def __init__(self, stream: Stream, exchange: _SyncExchange, tap: Tap) -> None:
        self._stream, self._exchange, self._tap = stream, exchange, tap

    def __iter__(self) -> Iterator[bytes]:
        with self._stream, self._exchange.errors():
            for _ in self._stream:
                yield self._exchange.chunk
        yield self._tap.take_tail()

    def close(self) -> None:
        self._stream.close()
