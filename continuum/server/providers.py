"""What the proxy knows of each provider, and how it tells which one a request is for."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from continuum.wire.api import Api
from continuum.wire.chat import CHAT
from continuum.wire.converse import CONVERSE
from continuum.wire.gemini import GEMINI
from continuum.wire.messages import MESSAGES
from continuum.wire.ollama import OLLAMA_CHAT

PREFIX = "/upstream/"
"""Followed by an upstream's name, it begins the paths that go to that upstream."""


class Provider(NamedTuple):
    errors: Api
    """Whose shape of errors its clients read."""
    address: str | None = None
    """None if it depends on the account or the region."""
    key_header: str = "authorization"
    key_check: str | None = None
    """A path that costs nothing, and needs a valid key."""
    bad_key_statuses: tuple[int, ...] = (401,)


PROVIDERS = {
    "openai": Provider(CHAT, "https://api.openai.com/v1", key_check="/v1/models"),
    "anthropic": Provider(MESSAGES, "https://api.anthropic.com", "x-api-key", "/v1/models"),
    "gemini": Provider(
        GEMINI,
        "https://generativelanguage.googleapis.com",
        "x-goog-api-key",
        "/v1beta/models",
        (400, 401),
    ),
    "azure": Provider(CHAT, None, "api-key", "/openai/v1/models"),
    "vertex": Provider(GEMINI),
    "bedrock": Provider(CONVERSE),
    "ollama": Provider(OLLAMA_CHAT, "http://127.0.0.1:11434"),
}

_PATHS = {
    "ollama": re.compile(r"/api/"),
    "bedrock": re.compile(r"/(model|guardrail|guardrail-checks|async-invoke)(/|$)"),
    "azure": re.compile(r"/openai/"),
    "vertex": re.compile(r"(/v1\w*)?/(projects|publishers)/"),
    "gemini": re.compile(r"/(v1beta|v1alpha|upload|download)/|/v1/models/[^/]+:\w+Contents?$"),
    "anthropic": re.compile(r"/v1/messages(/|$)"),
}
_HEADERS = {"anthropic": "anthropic-version", "gemini": "x-goog-api-key"}


def upstream_name(path: str, headers: Mapping[str, str]) -> str:
    """The one that the path names, or else the provider whose request this is."""
    if path.startswith(PREFIX):
        return path.removeprefix(PREFIX).partition("/")[0]
    by_path = (name for name, start in _PATHS.items() if start.match(path))
    by_header = (name for name, header in _HEADERS.items() if header in headers)
    return next(by_path, None) or next(by_header, "openai")


def provider_of(name: str) -> Provider:
    """An upstream's name is its provider's, with any suffix after a hyphen."""
    return PROVIDERS.get(name.partition("-")[0], PROVIDERS["openai"])
