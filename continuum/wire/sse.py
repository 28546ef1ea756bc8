"""The framing of server-sent events."""

from __future__ import annotations

import re
from itertools import pairwise
from typing import Any

import orjson
from sseclient import SSEClient

from continuum.wire.api import Framing

DONE = "[DONE]"
"""The last event of OpenAI's chat and text completions."""
_BLANK_LINE = re.compile(rb"\n\r?\n|\r\r")


class Events(Framing):
    """The library parses each event. They are cut here, so that their bytes can be passed on."""

    media_type = "text/event-stream"

    def __init__(self) -> None:
        self._held = bytearray()

    def feed(self, chunk: bytes) -> list[tuple[bytes, str]]:
        held, searched = self._held, max(0, len(self._held) - 2)
        held += chunk
        ends = [m.end() for m in _BLANK_LINE.finditer(held, searched)] if chunk else [len(held)]
        events = [bytes(held[start:end]) for start, end in pairwise([0, *ends]) if start < end]
        del held[: max(ends, default=0)]
        return [(raw, "".join(one.data for one in SSEClient([raw]).events())) for raw in events]

    @staticmethod
    def encode(event: Any) -> bytes:
        """JSON, or one line of text."""
        return b"data: %s\n\n" % (event.encode() if isinstance(event, str) else orjson.dumps(event))


class NamedEvents(Events):
    """Each has the name of its `type`."""

    @staticmethod
    def encode(event: Any) -> bytes:
        return b"event: %s\n%s" % (event.get("type", "error").encode(), Events.encode(event))
