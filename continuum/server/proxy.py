"""Answers from an upstream server, through the same transport as a wrapped client's."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress
from http.cookiejar import CookieJar, DefaultCookiePolicy

import httpx2
import orjson
from starlette.requests import Request

from continuum.errors import CacheMiss
from continuum.server.answers import Answer
from continuum.server.credentials import KEY_FIELDS, signer
from continuum.server.providers import provider_of
from continuum.server.settings import Settings
from continuum.server.signing import sign_anew
from continuum.server.upstreams import Upstream
from continuum.session import Session
from continuum.wire.api import Api, Json, Refusal
from continuum.wire.chat import CHAT, COMPLETIONS
from continuum.wrap.clients import SDK_DEFAULTS
from continuum.wrap.transports import AsyncTransport

TRUST_SECONDS = 60
"""For how long after the upstream has accepted a forwarded key it gets hits with no new check."""
CHECK_SECONDS = 5
_MAX_CALLERS = 10_000
_PASSED_BACK = (
    *(b"content-type", b"content-disposition", b"content-range", b"etag", b"last-modified"),
    *(b"location", b"operation-location", b"retry-after", b"x-should-retry", b"www-authenticate"),
    *(b"x-ratelimit-", b"anthropic-ratelimit-", b"x-request-id", b"request-id", b"apim-request-id"),
    *(b"openai-poll-", b"x-amzn-", b"x-goog-upload-", b"x-ms-", b"x-continuum-"),
)


class Proxy:
    def __init__(self, settings: Settings, replays: bool) -> None:
        self._settings, self._checks_keys = settings, settings.has_tenants and not replays
        self._trusted_until: dict[tuple[str, str], float] = {}
        no_cookies = CookieJar(DefaultCookiePolicy(allowed_domains=[]))
        self.client = httpx2.AsyncClient(**SDK_DEFAULTS, cookies=no_cookies)

    async def serve(
        self, session: Session, upstream: Upstream, api: Api, asked: Request, content: bytes
    ) -> Answer:
        answer = await self._answer(session, upstream, api, asked, content)
        if self._checks_keys and upstream.forwards_keys and answer.status == 200:
            caller = (upstream.name, session.cache_namespace())
            if dict(answer.headers).get(b"x-continuum-tier") not in (b"memo", b"semantic"):
                self._trust(caller)
            elif time.monotonic() >= self._trusted_until.get(caller, 0):
                listed = await self._list_models(upstream, asked)
                if listed and listed.status_code in provider_of(upstream.name).bad_key_statuses:
                    # The key may only lack the right to list models, so let the call decide.
                    if session.replays():
                        return _whole(listed, upstream)
                    refreshing = session.using(cache="refresh")
                    return await self._answer(refreshing, upstream, api, asked, content)
                self._trust(caller)
        return answer

    async def relay(
        self, session: Session, upstream: Upstream, asked: Request, content: bytes
    ) -> Answer:
        """For a route whose replies are not stored."""
        if session.replays():
            where = f"{asked.method} {asked.scope['path'][:80]!r}"
            raise CacheMiss(f"{where} cannot be replayed: the route's replies are not stored")
        request = self._request(upstream, asked, content)
        with _reaching_upstream():
            response = await self.client.send(request, stream=True, follow_redirects=False)
            return await _passed_on(response, upstream)

    async def models(self, upstream: Upstream, asked: Request) -> list[Json] | Answer:
        """The upstream's list, or its refusal."""
        if (response := await self._list_models(upstream, asked)) is None:
            raise Refusal(502, "the upstream server did not list its models", code="upstream_error")
        try:
            return list(orjson.loads(response.content)["data"])
        except (ValueError, LookupError, TypeError):
            return _whole(response, upstream)

    def _trust(self, caller: tuple[str, str]) -> None:
        if len(self._trusted_until) >= _MAX_CALLERS:
            self._trusted_until.clear()
        self._trusted_until[caller] = time.monotonic() + TRUST_SECONDS

    async def _list_models(self, upstream: Upstream, asked: Request) -> httpx2.Response | None:
        if path := provider_of(upstream.name).key_check:
            query = {name: key for name, key in asked.query_params.items() if name in KEY_FIELDS}
            request = self.client.build_request(
                "GET",
                upstream.url(path),
                headers=upstream.headers(asked.headers),
                params=query if query and upstream.forwards_keys else None,
            )
            with suppress(httpx2.RequestError, TimeoutError):
                async with asyncio.timeout(CHECK_SECONDS):
                    return await self.client.send(request, follow_redirects=False)
        return None

    def _request(
        self, upstream: Upstream, asked: Request, content: bytes, is_bare: bool = False
    ) -> httpx2.Request:
        url, headers = upstream.url_for(asked), upstream.headers(asked.headers, is_bare)
        try:
            request = self.client.build_request(asked.method, url, headers=headers, content=content)
        except httpx2.InvalidURL:
            raise Refusal(400, "the path or the query cannot be part of a URL") from None
        if upstream.forwards_keys:
            sign_anew(request, asked, self._settings.aws_secrets)
        return request

    async def _answer(
        self, session: Session, upstream: Upstream, api: Api, asked: Request, content: bytes
    ) -> Answer:
        # The keys of these replies have always been without headers.
        is_bare = upstream.is_default and upstream.name == "openai" and api in (CHAT, COMPLETIONS)
        request = self._request(upstream, asked, content, is_bare)
        if not signer(asked.headers):
            request.headers["content-type"] = "application/json"  # whatever curl has called it
        with _reaching_upstream():
            response = await AsyncTransport(session, self.client, api).handle_async_request(request)
            response.request = request
            return await _passed_on(response, upstream)


async def _passed_on(response: httpx2.Response, upstream: Upstream) -> Answer:
    if response.status_code != 200 or "x-continuum-step" in response.headers:
        async with aclosing(response):
            await response.aread()
        return _whole(response, upstream)
    chunks = _chunks(response)
    await anext(chunks)  # once begun, closing it closes the response
    return Answer(200, _passed_back(response), chunks)


def _whole(response: httpx2.Response, upstream: Upstream) -> Answer:
    content = response.content
    if upstream.key and response.status_code != 200:
        content = content.replace(upstream.key.encode(), b"[API key]")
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
