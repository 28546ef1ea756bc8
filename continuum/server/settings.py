"""What a server offers, to whom, and within which limits."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import urlsplit

from continuum.errors import InvalidRequest
from continuum.keys import digest
from continuum.server.providers import PROVIDERS
from continuum.sizes import check_count

MAX_NESTING = 64
MAX_MODEL_CHARS = 512
CLIENT_SECONDS = 30
"""How long a client may take to send its headers, to send its body, or to go on reading."""


def check_base_url(url: str, what: str) -> None:
    """The URL is not shown: it may hold a password."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if (
            parts.scheme in ("http", "https")
            and parts.hostname
            and parts.port != 0
            and not parts.query
        ):
            return
    raise InvalidRequest(f"{what} must be a base URL, such as http://localhost:8080/v1")


@dataclass(frozen=True)
class Settings:
    models: Mapping[str, str] = field(default_factory=dict)
    """The names that requests may give, and the session's model for each."""
    upstream: str | None = field(default=None, repr=False)
    """The base URL of an OpenAI-compatible server that is asked for all other names."""
    upstream_key: str | None = field(default=None, repr=False)
    """Without it, a server that has no keys of its own forwards each caller's."""
    api_keys: Sequence[str] = field(default=(), repr=False)
    max_body_bytes: int = 8 * 10**6
    max_requests: int = 256
    """Running and waiting."""
    ttl: float | None = None
    upstreams: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Base URLs, by a provider's name with any `-suffix`. `upstream` serves the other providers."""
    upstream_keys: Mapping[str, str] = field(default_factory=dict, repr=False)
    """As `upstream_key`, for each of `upstreams`."""
    aws_secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    """By access key. A request that was signed with one is signed anew for its upstream."""
    cors_origins: Sequence[str] = ()
    """Those whose pages may call."""
    has_tenants: bool = True
    """Whether each key has a namespace, and a forwarded one must still be valid to get hits."""
    prefetch: bool = True
    """Whether a local model reads each conversation, as its next turn will have it, while idle."""
    embedding_models: Mapping[str, str] = field(default_factory=dict)
    """As `models`, for /v1/embeddings: a sentence-transformers model's hub name or folder."""

    @cached_property
    def key_digests(self) -> frozenset[bytes]:
        """To look a key up by its digest takes a time that tells nothing of the keys."""
        return frozenset(digest("API key", key) for key in self.api_keys)

    def __post_init__(self) -> None:
        if twice := self.models.keys() & self.embedding_models.keys():
            raise InvalidRequest(f"{min(twice)!r} names both a model and an embedding model")
        if not (self.models or self.embedding_models or self.upstream or self.upstreams):
            raise InvalidRequest("there is nothing to serve: give a model, an upstream or both")
        if self.upstream is not None:
            check_base_url(self.upstream, "upstream")
        for name, url in self.upstreams.items():
            if not re.fullmatch(rf"({'|'.join(PROVIDERS)})(-[a-z0-9]+)*", name):
                raise InvalidRequest(
                    f"an upstream's name must be one of {', '.join(PROVIDERS)}, with any -suffix; "
                    f"not {name[:80]!r}"
                )
            check_base_url(url, f"the upstream {name}")
        if stray := self.upstream_keys.keys() - self.upstreams.keys():
            raise InvalidRequest(f"there is a key for {min(stray)!r}, but no such upstream")
        for origin in self.cors_origins:
            if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*\sA-Z]+", origin):
                raise InvalidRequest(
                    "a CORS origin must be a scheme and a host in lower case, with no path, such "
                    f"as https://app.example; not {origin[:80]!r}"
                )
        if isinstance(self.api_keys, str):
            raise InvalidRequest("api_keys must be a list of keys")
        for key in (
            *self.api_keys,
            *filter(None, [self.upstream_key, *self.upstream_keys.values()]),
        ):
            if not (key and key.isascii() and key.isprintable() and " " not in key):
                raise InvalidRequest("an API key must be printable ASCII with no spaces")
        if self.ttl is not None and not 0 < self.ttl < 1e12:
            raise InvalidRequest(f"ttl must be a positive number of seconds, not {self.ttl}")
        check_count(self.max_body_bytes, "max_body_bytes")
        check_count(self.max_requests, "max_requests")
