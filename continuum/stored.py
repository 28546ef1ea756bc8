"""Replies and steps as they are kept."""

from __future__ import annotations

from functools import lru_cache
from hashlib import sha256
from typing import NamedTuple

import orjson

from continuum.calls import ReuseStepRecord
from continuum.keys import digest
from continuum.scope import Origin

ENTRY_OVERHEAD_BYTES = 400
OUTPUT_TOKEN_COST = 8
"""Roughly how many prompt tokens cost as much to compute as one generated token."""


def reply_key(identity: str, namespace: str, draw: str | None, request: bytes) -> bytes:
    return sha256(_owner_key(identity, namespace, draw) + request).digest()


@lru_cache(maxsize=1024)
def _owner_key(identity: str, namespace: str, draw: str | None) -> bytes:
    return digest(identity, namespace) if draw is None else digest(identity, namespace, draw)


class StoredReply(NamedTuple):
    key: bytes
    namespace: str
    model: str
    """The model's identity, or "tool" for a pure tool's result."""
    step_id: str
    created_at: float
    expires_at: float | None
    reply: bytes
    request: bytes = b""
    prompt_ids: bytes = b""
    seconds: float = 0.0
    """How long it took to make."""

    @property
    def size_bytes(self) -> int:
        return len(self.reply) + len(self.request) + len(self.prompt_ids) + ENTRY_OVERHEAD_BYTES

    @property
    def saves_tokens(self) -> int:
        """The work that a hit saves. A tool's is unknown, and taken to be like that of a prompt."""
        if not self.request:
            return self.size_bytes // 4
        usage = orjson.loads(self.reply)["usage"]
        return int(usage["prompt_tokens"] + OUTPUT_TOKEN_COST * usage["completion_tokens"])

    def has_expired(self, now: float, ttl: float | None) -> bool:
        """By its own lifetime, or by that which the reader would have given it."""
        if ttl is not None and now >= self.created_at + ttl:
            return True
        return self.expires_at is not None and now >= self.expires_at


class LoggedStep(NamedTuple):
    step: ReuseStepRecord
    model: str
    """The model's identity."""
    request: bytes
    """Kept to explain misses: empty for a memo hit, and for a call with the cache off."""
    origin: Origin | None = None
