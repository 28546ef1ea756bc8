"""Canonical bytes for requests and tokens, and the SHA-256 keys made of them."""

from __future__ import annotations

import base64
import struct
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any

import orjson

from continuum.calls import Reply
from continuum.errors import InvalidRequest

_SORTED = orjson.OPT_SORT_KEYS | orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY
_AS_GIVEN = (_SORTED & ~orjson.OPT_SORT_KEYS) | orjson.OPT_PASSTHROUGH_DATACLASS
_SORTED |= orjson.OPT_PASSTHROUGH_DATACLASS


def digest(*parts: str | bytes) -> bytes:
    """A key of several parts, in which no part can run into the next."""
    state = sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        state.update(b"%d:" % len(data))
        state.update(data)
    return state.digest()


def exact(dumped: bytes) -> bytes:
    """A copy to keep. orjson's own bytes hold several times the memory that their length says."""
    return bytes(memoryview(dumped))


def _plain(value: object) -> object:
    if isinstance(value, Reply):
        return value.message
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "model_dump") and not isinstance(value, type):
        return value.model_dump(mode="json", exclude_none=True)
    raise TypeError


def canonical_request(kind: str, content: object, options: Mapping[str, Any]) -> bytes:
    """JSON of `{kind: content, "options": options}` that is equal for equal requests.

    Keys are sorted, except within tools and schemas: a model reads those in the order given.
    """
    where = kind
    try:
        fixed = {}
        for where, value in options.items():
            if isinstance(value, float):
                # JSON would turn NaN into null, and tell 1.0 from 1.
                if value - value != 0:
                    raise InvalidRequest(f"{where} must be a finite number, not {value}")
                value = int(value) if value.is_integer() and abs(value) < 2**53 else value
            elif not isinstance(value, int | str):
                as_given = orjson.dumps(value, _plain, _AS_GIVEN)
                if where == "tools" or b'"properties":' in as_given:
                    value = orjson.Fragment(as_given)
            fixed[where] = value
        where = "the request"
        return exact(orjson.dumps({kind: content, "options": fixed}, _plain, _SORTED))
    except TypeError as error:
        raise InvalidRequest(f"{where} cannot be written as JSON: {error}") from None


def one_spelling(message: Any) -> Any:
    """The same object, unless its content is one text part or absent, or a field is null."""
    if type(message) is not dict or (len(message) == 2 and type(message.get("content")) is str):
        return message
    content = message.get("content")
    match content:
        case [{"type": "text", "text": str(text), **others}] if not others:
            content = text
        case None | []:
            content = ""
    fields = {name: value for name, value in message.items() if value is not None}
    if fields.get("tool_calls") == []:
        del fields["tool_calls"]
    has_content = "content" in message or "tool_calls" in fields
    spelled = {**fields, "content": content} if has_content else fields
    return message if spelled == message else spelled


def pack_tokens(tokens: Sequence[int]) -> bytes:
    """Bytes that sort, and share prefixes, as the tokens do. Media stand as negative numbers."""
    try:
        return struct.pack(f">{len(tokens)}I", *tokens)
    except struct.error:
        return b"".join(
            struct.pack(">I", token) if token >= 0 else _MEDIA + (~token).to_bytes(32)
            for token in tokens
        )


_MEDIA = b"\xff\xff\xff\xff"


def unpack_tokens(data: bytes) -> tuple[int, ...]:
    if _MEDIA not in data:
        return struct.unpack(f">{len(data) // 4}I", data)
    tokens, at = [], 0
    while at < len(data):
        is_media = data[at : at + 4] == _MEDIA
        end = at + (36 if is_media else 4)
        tokens.append(
            ~int.from_bytes(data[at + 4 : end]) if is_media else int.from_bytes(data[at:end])
        )
        at = end
    return tuple(tokens)


def chain(parent_key: bytes, tokens: Sequence[int]) -> bytes:
    """The key of the prefix that `tokens` add to the one of `parent_key`."""
    return sha256(parent_key + pack_tokens(tokens)).digest()


def common_prefix_len(a: Sequence[object], b: Sequence[object]) -> int:
    """Both must be of one type. Comparing slices keeps the work out of the interpreter."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
