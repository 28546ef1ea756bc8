"""Channels for lm15, the client of DSPy, which writes to its sockets by itself."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import Any, cast

from continuum.ambient import ahandled, handled
from continuum.wrap.responding import OUTDATED, AsyncBody, Body, Headers


class _Upstream:
    def __init__(self, response: Any) -> None:
        self.own = response
        self.status_code = response.status
        self.headers = {name.lower(): value for name, value in response.headers}

    def iter_bytes(self) -> Iterator[bytes]:
        yield from self.own

    def aiter_bytes(self) -> AsyncIterator[bytes]:
        return cast("AsyncIterator[bytes]", aiter(self.own))

    def read(self) -> Any:
        return self.own.read()

    aread = read

    def close(self) -> None:
        self.own.close()

    async def aclose(self) -> None:
        await self.own.aclose()


class _Channel:
    def __init__(self, request: Any, send: Callable[[Any], Any]) -> None:
        self._request, self._send = request, send
        self._types = sys.modules[type(request).__module__]  # DSPy has a copy of its own

    def _with(self, body: bytes | None) -> Any:
        return self._request if body is None else dataclasses.replace(self._request, body=body)

    def _head(self, upstream: _Upstream | None, headers: Headers) -> dict[str, Any]:
        theirs = upstream.own.headers if upstream else ()
        fields = [pair for pair in theirs if not pair[0].lower().encode().startswith(OUTDATED)]
        fields += [(name.decode(), value.decode()) for name, value in headers]
        status, reason = (upstream.own.status, upstream.own.reason) if upstream else (200, "OK")
        return {"status": status, "reason": reason, "headers": fields, "http_version": "HTTP/1.1"}


class Lm15Channel(_Channel):
    def send(self, body: bytes | None) -> _Upstream:
        return _Upstream(handled(self._send, self._with(body)))

    def pass_through(self) -> Any:
        return self.send(None).own

    def response(self, upstream: Any, headers: Headers, content: bytes | Body | AsyncBody) -> Any:
        made = partial(self._types.TransportResponse, **self._head(upstream, headers))
        if isinstance(content, Body):
            return made(chunks=iter(content), release=lambda _: content.close())
        return made(chunks=iter([content]), release=lambda _: None)


class AsyncLm15Channel(_Channel):
    async def send(self, body: bytes | None) -> _Upstream:
        return _Upstream(await ahandled(self._send, self._with(body)))

    async def pass_through(self) -> Any:
        return (await self.send(None)).own

    def response(self, upstream: Any, headers: Headers, content: bytes | Body | AsyncBody) -> Any:
        async def whole() -> AsyncIterator[object]:
            yield content

        async def release(is_consumed: bool) -> None:
            if isinstance(content, AsyncBody):
                await content.aclose()

        chunks = aiter(content) if isinstance(content, AsyncBody) else whole()
        head = self._head(upstream, headers)
        return self._types.AsyncTransportResponse(**head, chunks=chunks, release=release)
