"""What goes back to a client, and errors in OpenAI's shape."""

from __future__ import annotations

import logging
import re
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from typing import NamedTuple

import orjson

from continuum.errors import BackendError, CacheMiss, ContinuumError, InvalidRequest
from continuum.wire.dialect import Json

Headers = Sequence[tuple[bytes, bytes]]
JSON = (b"content-type", b"application/json")
EVENTS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_RETRY_HEADERS = ("retry-after", "retry-after-ms", "x-should-retry")


class Answer(NamedTuple):
    status: int
    headers: Headers
    body: bytes | AsyncGenerator[bytes, None]


class Refusal(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.status, self.headers = status, headers or {}
        self.body: Json = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }

    def answer(self) -> Answer:
        headers = [(name.encode(), value.encode()) for name, value in self.headers.items()]
        return Answer(self.status, [JSON, *headers], orjson.dumps(self.body))


def refusal_for(error: Exception, fields: Iterable[str] = ()) -> Refusal:
    """`fields` are the request's, one of which the error may name."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, InvalidRequest):
        return Refusal(400, str(error), _named_field(str(error), fields))
    if isinstance(error, CacheMiss):
        return Refusal(504, str(error), code="cache_miss", headers={"x-should-retry": "false"})
    if isinstance(error, BackendError):
        headers = {name: error.headers[name] for name in _RETRY_HEADERS if name in error.headers}
        refusal = Refusal(error.status or 502, str(error), code="backend_error", headers=headers)
        if isinstance(error.body, dict) and "error" in error.body:
            refusal.body = error.body
        return refusal
    if isinstance(error, ContinuumError):
        return Refusal(500, str(error))
    logging.getLogger("continuum").error("a request failed", exc_info=error)
    return Refusal(500, "the server failed; its log has the cause")


def _named_field(message: str, fields: Iterable[str]) -> str | None:
    known = {*fields, "messages", "prompt"}
    for match in re.finditer(r"^(\w+)[\w.\[\]]*|'([^']+)'", message):
        if (match[1] or match[2]) in known:
            return match[2] or match[0]
    return None
