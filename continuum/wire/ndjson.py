"""The framing of JSON, one value to a line."""

from __future__ import annotations

from typing import Any

import orjson

from continuum.wire.api import Framing


class Lines(Framing):
    media_type = "application/x-ndjson"

    def __init__(self) -> None:
        self._held = bytearray()

    def feed(self, chunk: bytes) -> list[tuple[bytes, bytes]]:
        self._held += chunk
        end = self._held.rfind(b"\n", -len(chunk)) + 1 if chunk else len(self._held)
        lines = bytes(self._held[:end]).splitlines(keepends=True)
        del self._held[:end]
        return [(line, line.strip()) for line in lines]

    @staticmethod
    def encode(event: Any) -> bytes:
        return orjson.dumps(event) + b"\n"
