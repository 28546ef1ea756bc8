"""HTTP clients with our transport, and copies of the SDKs' clients that use them."""

from __future__ import annotations

from typing import Any, TypeVar

import httpx2

from continuum.errors import InvalidRequest
from continuum.wrap.exchange import Host
from continuum.wrap.transports import AsyncTransport, Transport

T = TypeVar("T")

SDK_DEFAULTS: dict[str, Any] = {
    "timeout": httpx2.Timeout(600, connect=5),
    "limits": httpx2.Limits(max_connections=1000, max_keepalive_connections=100),
    "follow_redirects": True,
}
_SETTINGS = (
    *("auth", "params", "headers", "cookies", "timeout"),
    *("follow_redirects", "max_redirects", "base_url"),
)


class ReusingClient(httpx2.Client):
    def __init__(self, host: Host, inner: httpx2.Client | None) -> None:
        self.inner: httpx2.Client = _inner(inner, httpx2.Client)
        super().__init__(transport=Transport(host, self.inner), **_settings(self.inner))


class AsyncReusingClient(httpx2.AsyncClient):
    def __init__(self, host: Host, inner: httpx2.AsyncClient | None) -> None:
        self.inner: httpx2.AsyncClient = _inner(inner, httpx2.AsyncClient)
        super().__init__(transport=AsyncTransport(host, self.inner), **_settings(self.inner))


def _inner(client: object, kind: type[T]) -> T:
    """Wrapping again replaces the session: a call must not wait for itself."""
    if isinstance(client, ReusingClient | AsyncReusingClient):
        client = client.inner
    if client is None:
        return kind(**SDK_DEFAULTS)
    if not isinstance(client, kind):
        raise InvalidRequest(
            f"the HTTP client must be an httpx2.{kind.__name__}, not {_name(client)}"
        )
    return client


def _settings(inner: object) -> dict[str, Any]:
    return {name: getattr(inner, name) for name in _SETTINGS}


def _name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def wrap_client(client: T, host: Host) -> T:
    """The copy shares the original's connections, proxies and hooks."""
    inner, copy = getattr(client, "_client", None), getattr(client, "with_options", None)
    if inner is None or copy is None:
        raise InvalidRequest(
            f"wrap takes an OpenAI, AsyncOpenAI, Anthropic or AsyncAnthropic client, not "
            f"{_name(client)}; hand session.http_client() to what is built on them"
        )
    is_async = isinstance(inner, httpx2.AsyncClient)
    wrapped: T = copy(http_client=(AsyncReusingClient if is_async else ReusingClient)(host, inner))
    return wrapped
