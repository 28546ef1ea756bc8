"""The way of one model call: look up, and on a miss send and commit. It knows no HTTP library."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, closing, contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar, cast

from continuum.ambient import announce
from continuum.calls import Reason, Reply
from continuum.concurrency import Cancellation
from continuum.errors import CacheMiss, Cancelled, CostLimitReached, InvalidRequest, describe
from continuum.pipeline.lookup import Hit, Miss
from continuum.pipeline.streams import in_thread
from continuum.wire.api import Api
from continuum.wire.embeddings import Embeddings
from continuum.wrap.batches import Batch
from continuum.wrap.errors import not_replayable, warn_once
from continuum.wrap.exchange import (
    Exchange,
    Host,
    StreamReader,
    reuse_headers,
    sdk_errors,
    step_headers,
)
from continuum.wrap.sending import Sending

R = TypeVar("R", covariant=True)
Headers = list[tuple[bytes, bytes]]
OUTDATED = (b"x-continuum-", b"content-encoding", b"content-length")
"""How those of a provider's headers begin that do not hold for what is passed on."""


class ModelCall(NamedTuple):
    api: Api
    url: str
    headers: Mapping[str, str]
    content: bytes


class Channel(Protocol[R]):
    """One request, in the terms of its HTTP library."""

    def send(self, body: bytes | None) -> Any:
        """The provider's response, unread, with httpx's methods. None is the caller's own body."""

    def pass_through(self) -> Any:
        """The provider's response as the library made it."""

    def response(self, upstream: Any, headers: Headers, content: bytes | Body | AsyncBody) -> R:
        """For the caller. It has the status and headers of `upstream`, unless that is None."""


def respond(host: Host, call: ModelCall, channel: Channel[R]) -> R:
    if isinstance(call.api, Embeddings):
        return cast("R", _embed(host, Batch.of(call.api, *call[1:], host), channel))
    if (exchange := Exchange.of(*call, host)) is None:
        return channel.pass_through()  # type: ignore[no-any-return]
    found = reply = upstream = None
    try:  # from before the lookup, so that no interrupt comes between
        with sdk_errors():
            with _survived(host):
                found = host.lookup(exchange.foreign)
                if isinstance(found, Hit):
                    return channel.response(None, *exchange.hit(found.reply, restates_usage=False))
            if not isinstance(found, Miss):
                return channel.pass_through()
            found.resume()
            exchange.sending.prepare(found, exchange.foreign)
            while True:
                upstream = channel.send(exchange.sending.body())
                if reader := exchange.reader(upstream.status_code, upstream.headers):
                    found.pause()
                    return channel.response(
                        upstream, _STREAMED, Body(upstream, reader, found, exchange)
                    )
                with closing(upstream):
                    status, content = upstream.status_code, upstream.read()
                if not exchange.sending.tries_again(status, content):
                    break
            with found:
                reply = exchange.ending(status, content).commit(found)
    except BaseException as error:
        exchange.sending.end()
        if isinstance(found, Miss):
            found.abandon(error)
        raise
    return channel.response(upstream, _committed(host, reply), content)


async def arespond(host: Host, call: ModelCall, channel: Channel[R], restates_usage: bool) -> R:
    """A call in flight holds no thread."""
    if isinstance(call.api, Embeddings):
        return cast("R", await _aembed(host, Batch.of(call.api, *call[1:], host), channel))
    if (exchange := Exchange.of(*call, host)) is None:
        return await channel.pass_through()  # type: ignore[no-any-return]
    found = reply = None
    with sdk_errors():
        with _survived(host):
            found = await host.alookup(exchange.foreign)
            if isinstance(found, Hit):
                return channel.response(None, *exchange.hit(found.reply, restates_usage))
        if not isinstance(found, Miss):
            return await channel.pass_through()
        async with _abandoned_on_error(found, exchange.sending):
            await exchange.sending.aprepare(found, exchange.foreign)
            while True:
                upstream = await channel.send(exchange.sending.body())
                if reader := exchange.reader(upstream.status_code, upstream.headers):
                    found.pause()
                    return channel.response(
                        upstream, _STREAMED, AsyncBody(upstream, reader, found, exchange)
                    )
                async with aclosing(upstream):
                    status, content = upstream.status_code, await upstream.aread()
                if not exchange.sending.tries_again(status, content):
                    break
            reply = await exchange.ending(status, content).acommit(found)
    return channel.response(upstream, _committed(host, reply), content)


def _embed(host: Host, batch: Batch | None, channel: Channel[Any]) -> Any:
    if batch is None:
        return channel.pass_through()
    upstream = None
    with closing(batch), sdk_errors():
        with _survived(host):
            batch.look_up(host)
        if batch.is_looked_up and not batch.is_whole:
            with closing(upstream := channel.send(batch.body)):
                content = upstream.read()
            batch.commit(upstream.status_code, content)
    if batch.is_whole:
        return channel.response(upstream, *batch.result())
    if upstream is None or (batch.body and upstream.status_code == 200):
        return channel.pass_through()  # what came is for only some of the inputs
    return channel.response(upstream, [], content)


async def _aembed(host: Host, batch: Batch | None, channel: Channel[Any]) -> Any:
    if batch is None:
        return await channel.pass_through()
    upstream = None
    with closing(batch), sdk_errors():
        with _survived(host):
            await in_thread(partial(batch.look_up, host), batch.cancellation)
        if batch.is_looked_up and not batch.is_whole:
            async with aclosing(upstream := await channel.send(batch.body)):
                content = await upstream.aread()
            commit = partial(batch.commit, upstream.status_code, content)
            await in_thread(commit, Cancellation(), "commit")
    if batch.is_whole:
        return channel.response(upstream, *batch.result())
    if upstream is None or (batch.body and upstream.status_code == 200):
        return await channel.pass_through()
    return channel.response(upstream, [], content)


_STREAMED = reuse_headers("backend", None)


def _committed(host: Host, reply: Reply | None) -> Headers:
    if reply and any(lookup.reason is Reason.DAMAGED for lookup in reply.step.lookups):
        warn_once(host, "a stored reply was damaged, so its call went to the provider")
    return step_headers(reply.step) if reply else []


@contextmanager
def _survived(host: Host) -> Iterator[None]:
    """Outside replay, a fault of the cache's own only ends the block."""
    try:
        yield
    except (CacheMiss, Cancelled, CostLimitReached, InvalidRequest):
        raise
    except Exception as error:
        if host.replays():
            raise not_replayable("the call", describe(error)) from error
        announce("the cache failed")
        warn_once(host, f"a reply cannot be read ({describe(error)}); its call goes through")


@contextmanager
def _unread(miss: Miss, sending: Sending) -> Iterator[None]:
    """While the caller has a chunk. If that lasts, other calls stop waiting for this one."""
    miss.pause()
    sending.set_unread(True)
    yield
    sending.set_unread(False)
    miss.resume()


class Body:
    """A stream on its way to the caller, which is committed at its end."""

    def __init__(self, upstream: Any, reader: StreamReader, miss: Miss, exchange: Exchange) -> None:
        self._upstream, self._miss, self._chunks = upstream, miss, self._read(reader)
        self._exchange, self._sending = exchange, exchange.sending
        self._sending.set_unread(True)

    def __iter__(self) -> Iterator[bytes]:
        return self._chunks  # an SDK starts over after the last event, to drain the stream

    def _read(self, reader: StreamReader) -> Iterator[bytes]:
        self._sending.set_unread(False)
        with closing(self), sdk_errors(), self._miss as miss:
            try:
                for chunk in self._upstream.iter_bytes():  # to its end, which keeps the connection
                    self._sending.saw(chunk)
                    if passed := reader.feed(chunk):
                        with _unread(miss, self._sending):
                            yield passed
            except Exception:
                if not reader.is_whole:
                    if reader.tail:
                        miss.pause()
                        yield reader.tail
                    raise
            self._exchange.ending(200, reader.response()).commit(miss)
        yield reader.tail

    def close(self) -> None:
        self._sending.end()
        self._miss.abandon()
        self._upstream.close()


class AsyncBody:
    def __init__(self, upstream: Any, reader: StreamReader, miss: Miss, exchange: Exchange) -> None:
        self._upstream, self._miss, self._chunks = upstream, miss, self._read(reader)
        self._exchange, self._sending = exchange, exchange.sending
        self._sending.set_unread(True)

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._chunks

    async def _read(self, reader: StreamReader) -> AsyncIterator[bytes]:
        self._sending.set_unread(False)
        with sdk_errors():
            async with aclosing(self), _abandoned_on_error(miss := self._miss, self._sending):
                try:
                    async for chunk in self._upstream.aiter_bytes():
                        self._sending.saw(chunk)
                        if passed := reader.feed(chunk):
                            with _unread(miss, self._sending):
                                yield passed
                except Exception:
                    if not reader.is_whole:
                        if reader.tail:
                            miss.pause()
                            yield reader.tail
                        raise
                await self._exchange.ending(200, reader.response()).acommit(miss)
        yield reader.tail

    async def aclose(self) -> None:
        self._sending.end()
        self._miss.abandon()
        await self._upstream.aclose()


@asynccontextmanager
async def _abandoned_on_error(miss: Miss, sending: Sending) -> AsyncIterator[None]:
    miss.resume()
    try:
        try:
            yield
        except Exception as error:  # observers hear of it, and must not run on the loop
            await in_thread(partial(miss.abandon, error), Cancellation(), "commit")
            raise
    except BaseException:
        sending.end()
        miss.abandon()
        raise
