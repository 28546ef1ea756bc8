"""What goes back to a client."""

from __future__ import annotations

import logging
import re
from collections.abc import AsyncGenerator, Iterable, Sequence
from typing import NamedTuple

import orjson

from continuum.errors import (
    BackendError,
    CacheMiss,
    ContinuumError,
    CostLimitReached,
    InvalidRequest,
)
from continuum.wire.api import Api, Json, Refusal

Headers = Sequence[tuple[bytes, bytes]]
JSON = (b"content-type", b"application/json")
_RETRY_HEADERS = ("retry-after", "retry-after-ms", "x-should-retry")


class Answer(NamedTuple):
    status: int
    headers: Headers
    body: bytes | AsyncGenerator[bytes, None]


def error_body(refusal: Refusal, api: Api) -> Json:
    """A served model's provider may have another shape for errors than the API that was called."""
    own = api.render_error(refusal)
    return refusal.body if refusal.body and own.keys() <= refusal.body.keys() else own


def refused(refusal: Refusal, api: Api) -> Answer:
    headers = [(name.encode(), value.encode()) for name, value in refusal.headers.items()]
    return Answer(refusal.status, [JSON, *headers], orjson.dumps(error_body(refusal, api)))


def refusal_for(error: Exception, fields: Iterable[str] = ()) -> Refusal:
    """`fields` are the request's, one of which the error may name."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, InvalidRequest):
        return Refusal(400, str(error), _named_field(str(error), fields))
    if isinstance(error, CacheMiss):
        return Refusal(504, str(error), code="cache_miss", headers={"x-should-retry": "false"})
    if isinstance(error, CostLimitReached):
        return Refusal(402, str(error), code="cost_limit", headers={"x-should-retry": "false"})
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
