"""The request that goes upstream for a client's: its address, its headers and its key."""

from __future__ import annotations

import re
from dataclasses import dataclass
from urllib.parse import unquote, unquote_plus

from starlette.datastructures import Headers
from starlette.requests import Request

from continuum.server.credentials import ACCOUNT_HEADERS, KEY_FIELDS, KEY_HEADERS, signer
from continuum.server.providers import PREFIX, provider_of, upstream_name
from continuum.server.settings import Settings
from continuum.wire.api import Refusal
from continuum.wire.endpoints import is_credential, matters

_NOT_SENT = re.compile(
    r"(host|connection|keep-alive|te|trailer|transfer-encoding|upgrade|http2-settings|expect"
    r"|content-length|accept-encoding|cache-control|pragma|priority|cookie|origin|referer|dnt"
    r"|via|forwarded|x-real-ip|(proxy|sec|x-forwarded|x-continuum)-.*)$"
)
"""They are about the way to this server."""


def own_path(request: Request) -> str:
    """Below where the app is mounted."""
    return f"/{request.path_params['path']}"


@dataclass(frozen=True, slots=True)
class Upstream:
    name: str
    base_url: str
    key: str | None
    forwards_keys: bool
    is_default: bool
    """Whether it is the one for every provider that has none of its own."""

    @classmethod
    def of(cls, request: Request, settings: Settings) -> Upstream | None:
        name = upstream_name(path := own_path(request), request.headers)
        url, key = settings.upstreams.get(name), settings.upstream_keys.get(name)
        if (is_default := url is None) and not path.startswith(PREFIX):
            url, key = settings.upstream, settings.upstream_key
        if url is None:
            return None
        return cls(name, url.rstrip("/"), key, not key and not settings.api_keys, is_default)

    def url(self, path: str) -> str:
        """A base URL is as the provider's SDK takes it, but a `/v1` in both counts once."""
        provider = self.name.partition("-")[0]
        if path.startswith(PREFIX):
            path = "".join(path.removeprefix(PREFIX).partition("/")[1:])
        elif provider != "openai":
            path = f"/v1{path}" if path.startswith(("/projects/", "/publishers/")) else path
            return self.base_url.removesuffix("/v1") + path
        has_version = self.base_url.endswith("/v1")
        if path.startswith("/v1/") and (provider == "openai" or has_version):
            path = path.removeprefix("/v1")
        elif provider == "anthropic" and path.startswith("/messages") and not has_version:
            path = f"/v1{path}"  # some of its clients expect the version in the base URL
        return self.base_url + path

    def url_for(self, request: Request) -> str:
        """With the path as the client spelled it, which a signature covers."""
        path = (
            request.scope["raw_path"]
            .decode("latin-1")
            .removeprefix(request.scope.get("root_path", ""))
        )
        if not path.startswith("/") or "#" in path or ".." in re.split(r"[/\\;]", unquote(path)):
            raise Refusal(400, "the path must begin with '/', and have no '..' or '#'")
        query = "&".join(
            field
            for field in request.scope["query_string"].decode("latin-1").split("&")
            if self.forwards_keys or unquote_plus(field.partition("=")[0]) not in KEY_FIELDS
        )
        return self.url(path) + (f"?{query}" if query else "")

    def headers(self, given: Headers, is_bare: bool = False) -> list[tuple[bytes, bytes]]:
        """A key of this server's own never leaves it. `is_bare` leaves out what would be keyed."""
        signed: list[str] = []
        if self.forwards_keys and signer(given):
            listed = re.search(r"SignedHeaders=([^,]*)", given["authorization"])
            signed = listed[1].split(";") if listed else []

        def is_sent(name: str) -> bool:
            is_secret = is_credential(name) and name != "idempotency-key"
            if not self.forwards_keys and (is_secret or name in ACCOUNT_HEADERS):
                return False
            return name in signed or not (_NOT_SENT.match(name) or (is_bare and matters(name)))

        sent = [(name, value) for name, value in given.raw if is_sent(name.decode("latin-1"))]
        if self.key:
            header = provider_of(self.name).key_header
            if self.is_default or self.name.startswith("vertex"):  # these take several kinds
                header = next((n for n in ("authorization", *KEY_HEADERS) if n in given), header)
                header = "authorization" if self.name == "openai" else header
            value = f"Bearer {self.key}" if header == "authorization" else self.key
            sent.append((header.encode(), value.encode()))
        return sent
