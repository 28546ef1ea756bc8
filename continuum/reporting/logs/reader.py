"""What the readers of all formats share. Each gives requests in the form of chat completions."""

from __future__ import annotations

import json
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import chain
from typing import Any, ClassVar, NamedTuple

from continuum.errors import InvalidRequest
from continuum.pipeline.call import make_call
from continuum.reporting.scratch import DiskDict
from continuum.wire.api import Json
from continuum.wire.parts import tool_call

_KEYWORD = re.compile(r"[a-z][a-z0-9]*([_:.-][a-z0-9]+)*")


class Logged(NamedTuple):
    messages: list[Any]
    options: Json
    model: str = ""
    time: float = 0.0
    """In seconds since 1970. This and the others are 0 where the log does not say."""
    prompt_tokens: int = 0
    """As the provider counted them."""
    lifetime_seconds: float = 0.0
    """What it asked of the provider's cache."""
    is_partial: bool = False
    """Whether the log leaves out the start of the prompt, as a transcript does its tools."""


class Threads:
    """Conversations as a tree on disk, in which each node adds some messages to its parent's."""

    def __init__(self) -> None:
        self._nodes = DiskDict()
        self._last: dict[str, list[Json]] = {}
        """The path that was last asked for, which the next is likely to extend."""

    def get(self, name: str | None) -> tuple[str | None, list[Json]] | None:
        node: tuple[str | None, list[Json]] | None = self._nodes.get(name)
        return node

    def put(self, name: str, parent: str | None, messages: list[Json]) -> None:
        self._nodes[name] = parent, messages
        if name in self._last:
            self._last = {}

    def messages(self, name: str | None) -> list[Json]:
        end, new = next(reversed(self._last), None), dict[str, list[Json]]()
        while name and name != end and name not in new and (node := self.get(name)):
            new[name] = node[1]
            name = node[0]
        self._last = (self._last if name == end else {}) | dict(reversed(new.items()))
        return [message for messages in self._last.values() for message in messages]


class Reading:
    """What is known of one log so far."""

    def __init__(self) -> None:
        self.formats: dict[str, None] = {}
        self.notes = Counter[str]()
        """How often each thing was left out, or was missing."""
        self.responses = Threads()
        """By id, for `previous_response_id`."""

    def sentences(self) -> list[str]:
        return [f"{note}: {count:,}" for note, count in self.notes.items()]


class Reader(ABC):
    """One is made for each log, and is given the entries that it claims, in order."""

    name: ClassVar[str]
    holds_back: ClassVar[bool] = False
    """Whether it gives a request at a later entry, and so checks each itself, at its own line."""

    def __init__(self, reading: Reading) -> None:
        self.reading = reading

    @abstractmethod
    def claims(self, entry: Json) -> bool: ...

    @abstractmethod
    def read(self, entry: Json) -> Iterable[Logged]:
        """Raises `InvalidRequest`, or one of `MALFORMED`."""

    def finish(self) -> Iterable[Logged]:
        return ()

    def name_for(self, entry: Json) -> str | None:
        """The format to report for an entry."""
        return self.name

    def skip(self, what: str) -> tuple[()]:
        self.reading.notes[f"Left out, {what}"] += 1
        return ()


def check(request: Logged) -> None:
    """Names the first field that is wrong."""
    make_call("messages", request.messages, {**request.options, "model": "any:model"}, "").request()
    if not isinstance(request.model, str) or not request.model.isprintable():
        raise InvalidRequest(f"model should be a name, not {request.model!r:.60}")
    lists = (m["content"] for m in request.messages if isinstance(m.get("content"), list))
    typed = chain(request.options.get("tools") or (), *lists)
    for kind in {each.get("type", "function") for each in typed}:
        keyword(kind)


def keyword(kind: str) -> str:
    """A type may be newer than we know, but one that no API would spell so is a mistake."""
    if not _KEYWORD.fullmatch(kind):
        raise InvalidRequest(f"{kind!r:.60} is no type; types are spelled as in 'tool_use'")
    return kind


def seconds(time: object) -> float:
    """From an ISO date, which is in UTC unless it says, or from seconds down to nanoseconds."""
    if not time:
        return 0.0
    try:
        if isinstance(time, str) and not time.replace(".", "", 1).isdigit():
            moment = datetime.fromisoformat(time.strip().removesuffix(" UTC"))
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        number: float = float(time)  # type: ignore[arg-type]
        return next(number / unit for unit in (1, 1e3, 1e6, 1e9) if 0 <= number / unit < 1e11)
    except (ValueError, TypeError, OverflowError, StopIteration):
        raise InvalidRequest(
            f"a time should be an ISO date or a number of seconds, not {time!r:.60}"
        ) from None


def parsed(value: Any) -> Any:
    """Logs hold JSON now as it is, now as text."""
    return json.loads(value) if isinstance(value, str | bytes) else value


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def text_part(text: object) -> Json:
    return {"type": "text", "text": text}


def image_part(url: object) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def call_of(id: object, name: str, arguments: object) -> Json:
    return tool_call(str(id or "call"), name, as_text({} if arguments is None else arguments))


def result_of(id: object, content: object) -> Json:
    return {"role": "tool", "tool_call_id": str(id or "call"), "content": content}


def tool_of(name: str, description: object, parameters: object) -> Json:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": given(function)}


def given(fields: Json, *without: str) -> Json:
    return {n: value for n, value in fields.items() if value is not None and n not in without}


def turn(role: str, parts: list[Json], calls: list[Json], results: list[Json]) -> list[Json]:
    """A turn of an API in which tools' results are parts of one, as messages."""
    message: Json = {"role": role, "content": parts} | ({"tool_calls": calls} if calls else {})
    return [*results, message] if parts or calls or not results else results


def join_replies(messages: Iterable[Json]) -> list[Json]:
    """One message for each reply, where a log has its text and each of its calls apart."""
    joined: list[Json] = []
    for message in messages:
        if not joined or not message["role"] == joined[-1]["role"] == "assistant":
            joined.append(message)
            continue
        both = joined.pop(), message
        contents = [each.get("content") or [] for each in both]
        parts = [p for c in contents for p in ([text_part(c)] if isinstance(c, str) else c)]
        calls = [call for each in both for call in each.get("tool_calls") or ()]
        joined.append(both[0] | both[1] | turn("assistant", parts, calls, [])[0])
    return joined
