"""HTTP clients with our transport, and copies of the SDKs' clients that use them."""

from __future__ import annotations

import copy
from functools import cache
from typing import Any, TypeVar

import httpx2

from continuum.errors import InvalidRequest
from continuum.wrap.exchange import Host
from continuum.wrap.transports import AsyncTransport, Transport, library_of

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


class _Reusing:
    inner: Any


def reusing_client(host: Host, inner: object, kind: str) -> Any:
    """A `kind`, "Client" or "AsyncClient", of the library of `inner`, which sends its misses."""
    if isinstance(inner, _Reusing):  # wrapping again replaces the session
        inner = inner.inner
    inner = getattr(httpx2, kind)(**SDK_DEFAULTS) if inner is None else inner
    if _kind_of(inner) != kind:
        raise InvalidRequest(
            f"the HTTP client must be an httpx2.{kind} or an httpx.{kind}, not {_name(inner)}"
        )
    transport = (Transport if kind == "Client" else AsyncTransport)(host, inner)
    settings = {name: getattr(inner, name) for name in _SETTINGS}
    client = _reusing(getattr(library_of(type(inner)), kind))(transport=transport, **settings)
    client.inner = inner
    return client


@cache
def _reusing(base: type) -> Any:
    return type(f"Reusing{base.__name__}", (_Reusing, base), {"__module__": __name__})


def _kind_of(client: object) -> str | None:
    library = library_of(type(client))
    kinds = ("Client", "AsyncClient") if library else ()
    return next((kind for kind in kinds if isinstance(client, getattr(library, kind))), None)


def _name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def wrap_client(client: T, host: Host) -> T:
    """The copy shares the original's connections, proxies and hooks."""
    wrapped: T
    inner = getattr(client, "_client", None)
    if kind := _kind_of(client):
        wrapped = reusing_client(host, client, kind)
    elif hasattr(client, "_get_api_client"):
        wrapped = _wrap_genai(client, host)
    elif not (kind := _kind_of(inner)):
        raise InvalidRequest(
            f"wrap takes an httpx, Ollama, google-genai, OpenAI, AsyncOpenAI, Anthropic or "
            f"AsyncAnthropic client, not {_name(client)}; for anything else, use continuum.enable()"
        )
    elif with_options := getattr(client, "with_options", None):
        wrapped = with_options(http_client=reusing_client(host, inner, kind))
    else:
        wrapped = copy.copy(client)
        vars(wrapped)["_client"] = reusing_client(host, inner, kind)
    return wrapped


def _wrap_genai(client: Any, host: Host) -> Any:
    """Given an HTTP client of its user's, google-genai uses neither aiohttp nor requests."""
    original = client._api_client
    if original._async_httpx_client is None:
        raise InvalidRequest("wrap cannot take a google-genai client that has a client certificate")
    api = copy.copy(original)
    api._httpx_client = reusing_client(host, original._httpx_client, "Client")
    api._async_httpx_client = reusing_client(host, original._async_httpx_client, "AsyncClient")
    api._http_options = original._http_options.model_copy(
        update={"httpx_client": api._httpx_client, "httpx_async_client": api._async_httpx_client}
    )
    api._aiohttp_sessions, api._authorized_session = {}, None
    api._original = client  # when that is collected, it closes the connections
    wrapped = object.__new__(type(client))
    wrapped._get_api_client = lambda **settings: api
    wrapped.__init__()
    return wrapped
