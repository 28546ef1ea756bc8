"""The framing of AWS's binary event streams. botocore can only read them, and may be missing.

A frame is its length, its headers' length, a CRC-32 of those, the headers, the payload and a
CRC-32 of all before.
"""

from __future__ import annotations

import base64
import struct
import zlib
from typing import Any

import orjson

from continuum.wire.api import Framing, Json, StreamError

_PRELUDE = struct.Struct(">III")
_STRING = 7
_VALUE_BYTES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}
"""By a header's type. The other values begin with their length."""


class Frames(Framing):
    """An event's data is its frame, for `read_frame`."""

    media_type = "application/vnd.amazon.eventstream"

    def __init__(self) -> None:
        self._held = bytearray()

    def feed(self, chunk: bytes) -> list[tuple[bytes, bytes]]:
        held, frames = self._held, []
        held += chunk
        while len(held) >= _PRELUDE.size:
            size, _, checksum = _PRELUDE.unpack_from(held)
            if checksum != zlib.crc32(held[:8]) or size < _PRELUDE.size:
                size = len(held)  # no frame, so the client is left to say so
            if size > len(held):
                break
            frames.append(bytes(held[:size]))
            del held[:size]
        if held and not chunk:
            frames.append(bytes(held))
            held.clear()
        return [(frame, frame) for frame in frames]

    @staticmethod
    def encode(event: Any) -> bytes:
        """`{type: payload}`, or an error's `{"message": text}`."""
        ((kind, payload),) = event.items()
        named = {":message-type": "event", ":event-type": kind}
        if kind == "message":
            named = {":message-type": "exception", ":exception-type": "modelStreamErrorException"}
            payload = event
        headers = b"".join(
            struct.pack(">B", len(name))
            + name.encode()
            + struct.pack(">BH", _STRING, len(value))
            + value.encode()
            for name, value in (named | {":content-type": "application/json"}).items()
        )
        rest = headers + orjson.dumps(payload)
        lengths = struct.pack(">II", _PRELUDE.size + len(rest) + 4, len(headers))
        return _checksummed(_checksummed(lengths) + rest)


def _checksummed(content: bytes) -> bytes:
    return content + zlib.crc32(content).to_bytes(4)


def read_frame(frame: bytes) -> tuple[str, Json]:
    """The event's type and payload. Raises `StreamError`, or one of `MALFORMED`."""
    if _checksummed(frame[:-4]) != frame:
        raise ValueError("a frame is damaged")
    at, headers = _PRELUDE.size, {}
    end = at + int.from_bytes(frame[4:8])
    while at < end:
        name = frame[at + 1 : (at := at + 1 + frame[at])]
        size, at = _VALUE_BYTES.get(frame[at]), at + 1
        if size is None:
            size, at = int.from_bytes(frame[at : at + 2]), at + 2
        headers[name] = frame[at : (at := at + size)]
    payload = orjson.loads(frame[end:-4] or b"{}")
    if headers[b":message-type"] != b"event":
        raise StreamError(payload)
    payload.pop("p", None)  # padding, which hides the length of a token
    return headers[b":event-type"].decode(), payload


def as_chunk(event: object) -> Json:
    """A model's own event, as Bedrock's `invoke-with-response-stream` carries it."""
    return {"chunk": {"bytes": base64.b64encode(orjson.dumps(event)).decode()}}


def read_chunk(frame: bytes) -> str:
    return base64.b64decode(read_frame(frame)[1]["bytes"]).decode()
