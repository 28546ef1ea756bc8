"""Answers from an upstream server, through the same transport as a wrapped client's."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress
from http.cookiejar import CookieJar, DefaultCookiePolicy
from urllib.parse import quote

import httpx2
import orjson
from starlette.datastructures import Headers
from starlette.requests import Request

from continuum.server.answers import Answer
from continuum.server.requests import CREDENTIAL_HEADERS
from continuum.server.settings import Settings
from continuum.session import Session
from continuum.wire.api import Api, Json, Refusal
from continuum.wrap.clients import SDK_DEFAULTS
from continuum.wrap.transports import AsyncTransport

TRUST_SECONDS = 60
"""For how long after the upstream has accepted a forwarded key it gets hits with no new check."""
CHECK_SECONDS = 5
_MAX_CALLERS = 10_000
_PASSED_BACK = (
    b"content-type",
    b"retry-after",
    b"x-should-retry",
    b"x-ratelimit-",
    b"x-request-id",
    b"x-continuum-",
)


class Proxy:
    def __init__(self, upstream: str, settings: Settings) -> None:
        self._base_url, self._settings = upstream.rstrip("/"), settings
        self._forwards_keys = not settings.upstream_key and not settings.api_keys
        self._trusted_until: dict[str, float] = {}
        no_cookies = CookieJar(DefaultCookiePolicy(allowed_domains=[]))
        self.client = httpx2.AsyncClient(**SDK_DEFAULTS, cookies=no_cookies)

    def _request(self, route: str, headers: Headers, content: bytes | None) -> httpx2.Request:
        """A key of this server's own never leaves it."""
        sent = [(b"content-type", b"application/json")] if content else []
        if self._settings.upstream_key:
            sent.append((b"authorization", f"Bearer {self._settings.upstream_key}".encode()))
        elif self._forwards_keys:
            sent += [(n, v) for n, v in headers.raw if n.decode("latin-1") in CREDENTIAL_HEADERS]
        method, url = "POST" if content else "GET", self._base_url + route
        return self.client.build_request(method, url, headers=sent, content=content)

    async def serve(self, session: Session, api: Api, asked: Request, content: bytes) -> Answer:
        answer = await self._answer(session, api, asked, content)
        if self._forwards_keys and answer.status == 200:
            caller, tier = session.cache_namespace(), dict(answer.headers).get(b"x-continuum-tier")
            if tier not in (b"memo", b"semantic"):
                self._trust(caller)
            elif time.monotonic() >= self._trusted_until.get(caller, 0):
                listed = await self._list_models(asked.headers)
                if listed and listed.status_code == 401:
                    # The key may only lack the right to list models, so let the call decide.
                    if session.replays():
                        return self._whole(listed)
                    return await self._answer(session.using(cache="refresh"), api, asked, content)
                self._trust(caller)
        return answer

    def _trust(self, caller: str) -> None:
        if len(self._trusted_until) >= _MAX_CALLERS:
            self._trusted_until.clear()
        self._trusted_until[caller] = time.monotonic() + TRUST_SECONDS

    async def _list_models(self, headers: Headers) -> httpx2.Response | None:
        with suppress(httpx2.RequestError, TimeoutError):
            async with asyncio.timeout(CHECK_SECONDS):
                return await self.client.send(self._request("/models", headers, None))
        return None

    async def _answer(self, session: Session, api: Api, asked: Request, content: bytes) -> Answer:
        transport, route = AsyncTransport(session, self.client, api), api.match(asked.scope["path"])
        assert route
        request = self._request(quote(route[0], safe="/:@"), asked.headers, content)
        with _reaching_upstream():
            response = await transport.handle_async_request(request)
            response.request = request
            is_stream = api.is_stream(response.status_code, response.headers)
            if not is_stream or "x-continuum-step" in response.headers:
                async with aclosing(response):
                    await response.aread()
                return self._whole(response)
        chunks = _chunks(response)
        await anext(chunks)  # once begun, closing it closes the response
        return Answer(200, _passed_back(response), chunks)

    async def models(self, headers: Headers) -> list[Json] | Answer:
        """The upstream's list, or its refusal."""
        if (response := await self._list_models(headers)) is None:
            raise Refusal(502, "the upstream server did not list its models", code="upstream_error")
        try:
            return list(orjson.loads(response.content)["data"])
        except (ValueError, LookupError, TypeError):
            return self._whole(response)

    def _whole(self, response: httpx2.Response) -> Answer:
        content, key = response.content, self._settings.upstream_key
        if key and response.status_code != 200:
            content = content.replace(key.encode(), b"[API key]")
        return Answer(response.status_code, _passed_back(response), content)


def _passed_back(response: httpx2.Response) -> list[tuple[bytes, bytes]]:
    return [(n.lower(), v) for n, v in response.headers.raw if n.lower().startswith(_PASSED_BACK)]


async def _chunks(response: httpx2.Response) -> AsyncGenerator[bytes, None]:
    async with aclosing(response):
        yield b""
        with _reaching_upstream():
            async for chunk in response.aiter_bytes():
                yield chunk


@contextmanager
def _reaching_upstream() -> Iterator[None]:
    """Only the kind of failure is told: its text may quote a header."""
    try:
        yield
    except httpx2.RequestError as error:
        status = 504 if isinstance(error, httpx2.TimeoutException) else 502
        message = f"the upstream server failed: {type(error).__name__}"
        raise Refusal(status, message, code="upstream_error") from None
