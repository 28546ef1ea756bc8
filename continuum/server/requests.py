"""Reads what a request asks and how it may be cached, within the server's limits."""

from __future__ import annotations

import asyncio
from typing import Any

import orjson
from starlette.datastructures import Headers
from starlette.requests import Request

from continuum.server.settings import CLIENT_SECONDS, MAX_MODEL_CHARS, MAX_NESTING
from continuum.wire.api import Json, Refusal


async def read_body(request: Request, max_bytes: int) -> bytes:
    too_large = Refusal(413, f"the body is over {max_bytes} bytes", code="request_too_large")
    stated = request.headers.get("content-length", "")
    if stated.isdecimal() and (len(stated) > 18 or int(stated) > max_bytes):
        raise too_large
    content = bytearray()
    try:
        async with asyncio.timeout(CLIENT_SECONDS):
            async for chunk in request.stream():
                content += chunk
                if len(content) > max_bytes:
                    raise too_large
    except TimeoutError:
        message = f"the body did not arrive within {CLIENT_SECONDS} s"
        raise Refusal(408, message, headers={"connection": "close"}) from None
    return bytes(content)


def parse_body(content: bytes, in_path: Json) -> Json:
    """With the fields that the path gives."""
    too_deep = f"is nested more than {MAX_NESTING} deep"
    try:
        body = orjson.loads(content)
    except orjson.JSONDecodeError as error:
        problem = too_deep if "depth" in error.msg else f"is not JSON: {error}"
        raise Refusal(400, f"the body {problem}") from None
    if not isinstance(body, dict):
        raise Refusal(400, "the body must be a JSON object")
    if content.count(b"[") + content.count(b"{") > MAX_NESTING:
        for name, value in body.items():
            if _is_deeper(value, MAX_NESTING - 1):
                raise Refusal(400, f"{name[:80]!r} {too_deep}", name[:80])
    body |= in_path
    shapes = {"model": (str, "text"), "stream": (bool, "true or false")}
    shapes |= {"stream_options": (dict, "an object")}
    for name, (kind, words) in shapes.items():
        if body.get(name) is not None and not isinstance(body[name], kind):
            raise Refusal(400, f"{name} must be {words}", name)
    if len(body.get("model") or "") > MAX_MODEL_CHARS:
        raise Refusal(400, f"model must be at most {MAX_MODEL_CHARS} characters", "model")
    return body


def _is_deeper(value: object, depth: int) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(depth):
        members = (m for one in level for m in (one.values() if isinstance(one, dict) else one))
        level = [member for member in members if type(member) in (dict, list)]
    return bool(level)


def cache_options(headers: Headers, ttl: float | None) -> dict[str, Any]:
    """Our call options for a request's Cache-Control and X-Continuum-Draw."""
    pairs = (d.partition("=") for d in ",".join(headers.getlist("cache-control")).split(","))
    directives = {name.strip().lower(): value.strip(' "') for name, _, value in pairs}
    if (age := directives.get("max-age")) is not None:
        if not (age.isascii() and age.isdigit()):
            raise Refusal(400, "Cache-Control: max-age must be whole seconds", "Cache-Control")
        ttl = min(float(age), ttl or 1e11)
    options = {"ttl": ttl or None, "draw": headers.get("x-continuum-draw")}
    if "only-if-cached" in directives:
        options |= {"cache": "only", "ttl": 0 if "no-cache" in directives else ttl}
    elif "no-store" in directives:
        options["cache"] = "off"
    elif "no-cache" in directives or ttl == 0:
        options["cache"] = "refresh"
    return {name: value for name, value in options.items() if value is not None}
