"""What a server offers, to whom, and within which limits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import urlsplit

from continuum.errors import InvalidRequest
from continuum.keys import digest
from continuum.sizes import check_count

MAX_NESTING = 64
MAX_MODEL_CHARS = 512
CLIENT_SECONDS = 30
"""How long a client may take to send its headers, to send its body, or to go on reading."""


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

    @cached_property
    def key_digests(self) -> frozenset[bytes]:
        """To look a key up by its digest takes a time that tells nothing of the keys."""
        return frozenset(digest("API key", key) for key in self.api_keys)

    def __post_init__(self) -> None:
        if not self.models and not self.upstream:
            raise InvalidRequest("there is nothing to serve: give a model, an upstream or both")
        if self.upstream is not None:
            url = urlsplit(self.upstream)
            if url.scheme not in ("http", "https") or not url.hostname or url.query:
                raise InvalidRequest(
                    "upstream must be a base URL, such as http://localhost:8080/v1"
                )
        if isinstance(self.api_keys, str):
            raise InvalidRequest("api_keys must be a list of keys")
        for key in (*self.api_keys, *filter(None, [self.upstream_key])):
            if not (key and key.isascii() and key.isprintable() and " " not in key):
                raise InvalidRequest("an API key must be printable ASCII with no spaces")
        if self.ttl is not None and not 0 < self.ttl < 1e12:
            raise InvalidRequest(f"ttl must be a positive number of seconds, not {self.ttl}")
        check_count(self.max_body_bytes, "max_body_bytes")
        check_count(self.max_requests, "max_requests")
