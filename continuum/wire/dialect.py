"""What each of the providers' APIs must say about itself."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import orjson

from continuum.calls import Delta, Reply

Json = dict[str, Any]

MALFORMED = (ValueError, LookupError, TypeError, AttributeError)
"""What reading JSON of an unexpected shape raises."""

_EVENT_END = re.compile(rb"\n\r?\n")
_DATA = re.compile(rb"^data: ?([^\r\n]*)", re.MULTILINE)


class Assembler(Protocol):
    """Builds, from a stream, the response that a plain call would have given."""

    response: Json
    has_ended: bool
    """The stream's last event has come."""

    def add(self, data: str) -> object:
        """Takes one event's data. Raises `StreamError`, or one of `MALFORMED`."""

    def push(self, data: str) -> Delta:
        """Like `add`, and says what the event added."""


class StreamError(Exception):
    """The provider sent an error in place of the next event."""

    def __init__(self, body: Json) -> None:
        super().__init__(orjson.dumps(body).decode())
        self.body = body


@dataclass(frozen=True, slots=True)
class Dialect:
    provider: str
    route: str
    """How the URL's path ends."""
    prompt_field: str
    assembler: Callable[[], Assembler]
    reply: Callable[[Json], Reply]
    """Raises one of `MALFORMED` for a response that is not a finished answer."""
    replay: Callable[[Json, Json], Iterator[bytes]]
    """A response as the events that the request, given second, asked for."""
    rests_on_state: Callable[[Json], bool]
    """Whether the answer to a request depends on something that the provider keeps or fetches."""
    usage_is_optional: bool = False
    """Its streams count tokens only when asked to."""
    signs_of_end: tuple[bytes, ...] = (b"",)
    """A stream's last event contains one of these, as others may."""


def event(data: Json | str, name: str = "") -> bytes:
    """One server-sent event. Text must be one line."""
    line = b"data: %s\n\n" % (data.encode() if isinstance(data, str) else orjson.dumps(data))
    return b"event: %s\n%s" % (name.encode(), line) if name else line


class EventSplitter:
    """Unlike an SSE client it keeps each event's bytes, so that they can be passed on untouched."""

    def __init__(self) -> None:
        self._held = bytearray()

    @property
    def is_empty(self) -> bool:
        """Whether it holds no part of an event."""
        return not self._held

    def feed(self, chunk: bytes) -> list[tuple[bytes, bytes]]:
        """The bytes and the data of each event that this completes. An empty chunk is the end."""
        held, searched = self._held, max(0, len(self._held) - 2)
        held += chunk
        if chunk and held.find(b"\r", searched) < 0:
            return self._split_plainly(searched)
        ends = [m.end() for m in _EVENT_END.finditer(held, searched)] if chunk else [len(held)]
        events = [bytes(held[start:end]) for start, end in pairwise([0, *ends]) if start < end]
        del held[: max(ends, default=0)]
        return [(raw, b"\n".join(_DATA.findall(raw))) for raw in events]

    def _split_plainly(self, searched: int) -> list[tuple[bytes, bytes]]:
        """The same at half the cost, for lines that end as most servers end them."""
        if self._held.find(b"\n\n", searched) < 0:
            return []
        *bodies, rest = bytes(self._held).split(b"\n\n")
        self._held[:] = rest
        return [(body + b"\n\n", _data_of(body)) for body in bodies]


def _data_of(event: bytes) -> bytes:
    head, _, line = event.rpartition(b"\n")
    if line[:6] == b"data: " and not (head and b"data:" in head) and b"\r" not in line:
        return line[6:]
    return b"\n".join(_DATA.findall(event))


def parts_of(items: object) -> Iterator[Json]:
    """The messages of a prompt in any dialect, and the parts within them."""
    for item in items if isinstance(items, list) else [items]:
        if isinstance(item, dict):
            yield item
            for name in ("content", "output", "source", "file"):
                if name in item and not isinstance(inner := item[name], str):
                    yield from parts_of(inner)


def names_a_file(items: object) -> bool:
    return any(part.get("file_id") for part in parts_of(items))


def links_media(items: object) -> bool:
    """Whether a part gives an address, whose content may change, in place of the content."""
    for part in parts_of(items):
        for name in ("image_url", "video_url", "audio_url", "file_url", "source"):
            link = part.get(name)
            url = link.get("url") if isinstance(link, dict) else name != "source" and link
            if isinstance(url, str) and not url.startswith("data:"):
                return True
    return False


def tool_call(id: str, name: str, arguments: str) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
