"""Transports for httpx and httpx2, whichever made the request. They know no API."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, Self

import orjson

from continuum.ambient import ahandled, handled, is_last
from continuum.errors import CacheMiss, CostLimitReached
from continuum.wire import registry
from continuum.wire.api import Api
from continuum.wrap.errors import not_replayable
from continuum.wrap.exchange import Host
from continuum.wrap.responding import (
    OUTDATED,
    AsyncBody,
    Body,
    Headers,
    ModelCall,
    arespond,
    respond,
)

_AS_IT_IS: dict[str, Any] = {"stream": True, "auth": None, "follow_redirects": False}
"""How the inner client sends: the outer one has applied its auth, and will follow redirects."""


def library_of(kind: type) -> Any:
    """The one that a class is from, or derives from. None if it is neither."""
    for base in kind.__mro__:
        if (name := base.__module__.partition(".")[0]) in ("httpx", "httpx2"):
            return sys.modules[name]
    return None


class Transport:
    def __init__(self, host: Host, inner: Any) -> None:
        self._host, self._inner = host, inner

    def handle_request(self, request: Any) -> Any:
        return handle(self._host, _api_of(request), request, partial(self._inner.send, **_AS_IT_IS))

    def close(self) -> None:
        self._inner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class AsyncTransport:
    """The proxy names its API, and its hits restate the usage."""

    def __init__(self, host: Host, inner: Any, proxied: Api | None = None) -> None:
        self._host, self._inner, self._proxied = host, inner, proxied

    async def handle_async_request(self, request: Any) -> Any:
        api, send = self._proxied or _api_of(request), partial(self._inner.send, **_AS_IT_IS)
        return await ahandle(self._host, api, request, send, bool(self._proxied))

    async def aclose(self) -> None:
        await self._inner.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()


def handle(host: Host, api: Api | None, request: Any, send: Callable[[Any], Any]) -> Any:
    """The response to a provider's request. With no `api`, its route is not stored."""
    try:
        if api is None:
            _refuse_in_replay(host, request)
            return send(request)
        call = ModelCall(api, str(request.url), request.headers, request.read())
        channel = _Channel(request, partial(handled, send) if is_last(host) else send)
        return respond(host, call, channel)
    except (CacheMiss, CostLimitReached) as error:
        return refusal(request, error)


async def ahandle(
    host: Host,
    api: Api | None,
    request: Any,
    send: Callable[[Any], Any],
    restates_usage: bool = False,
) -> Any:
    try:
        if api is None:
            _refuse_in_replay(host, request)
            return await send(request)
        call = ModelCall(api, str(request.url), request.headers, await request.aread())
        channel = _Channel(request, partial(ahandled, send) if is_last(host) else send)
        return await arespond(host, call, channel, restates_usage)
    except (CacheMiss, CostLimitReached) as error:
        return refusal(request, error)


def _api_of(request: Any) -> Api | None:
    return registry.find(request.url.path) if request.method == "POST" else None


def _refuse_in_replay(host: Host, request: Any) -> None:
    if host.replays():
        raise not_replayable(f"{request.method} {request.url.path}")


def refusal(request: Any, error: Exception) -> Any:
    """Raises the error, or gives a response that will.

    The generated SDKs that are built on httpx retry whatever a transport raises, and then report a
    lost connection. What `raise_for_status` raises, they let through.
    """
    library = library_of(type(request))
    if library.__name__ != "httpx" or "x-stainless-lang" not in request.headers:
        raise error

    def raise_for_status() -> None:
        raise error

    content = orjson.dumps({"error": {"type": type(error).__name__, "message": str(error)}})
    headers = {"content-type": "application/json", "x-should-retry": "false"}
    response = library.Response(412, headers=headers, content=content)
    response.raise_for_status = raise_for_status
    return response


class _Channel:
    def __init__(self, request: Any, send: Callable[[Any], Any]) -> None:
        self._request, self._send, self._library = request, send, library_of(type(request))

    def send(self, body: bytes | None) -> Any:
        request = self._request
        if body is not None:
            headers = request.headers.copy()
            headers.pop("transfer-encoding", None)
            headers["content-length"] = str(len(body))
            request = self._library.Request(
                "POST", request.url, headers=headers, content=body, extensions=request.extensions
            )
        return self._send(request)

    def pass_through(self) -> Any:
        return self.send(None)

    def response(self, upstream: Any, headers: Headers, content: bytes | Body | AsyncBody) -> Any:
        library = self._library
        if isinstance(content, bytes):
            stream = library.ByteStream(content)
        else:
            stream = _streams(library)[isinstance(content, AsyncBody)](content)
        if upstream is None:
            return library.Response(200, headers=headers, stream=stream)
        theirs = [pair for pair in upstream.headers.raw if not pair[0].lower().startswith(OUTDATED)]
        return library.Response(
            upstream.status_code,
            headers=theirs + headers,
            stream=stream,
            extensions=upstream.extensions,
        )


@cache
def _streams(library: Any) -> tuple[type, type]:
    """A client takes only streams of its own library's classes."""

    class Stream(library.SyncByteStream):  # type: ignore[misc]
        def __init__(self, body: Body) -> None:
            self._body, self.close = body, body.close

        def __iter__(self) -> Iterator[bytes]:
            return iter(self._body)

    class AsyncStream(library.AsyncByteStream):  # type: ignore[misc]
        def __init__(self, body: AsyncBody) -> None:
            self._body, self.aclose = body, body.aclose

        def __aiter__(self) -> Any:
            return aiter(self._body)

    return Stream, AsyncStream
