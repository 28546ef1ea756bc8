"""A recording's file. What a call shares with an earlier one is written once."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from continuum.calls import Reply
from continuum.integrations.pytest import text
from continuum.keys import common_prefix_len
from continuum.wire import registry
from continuum.wire.api import MALFORMED, Api, Json

VERSION = 1
_RUN = re.compile(r"messages (\d+) to (\d+) of call (\d+)")
_FIELDS = {"call", "model", "endpoint", "options_of_call", "options", "response", "reply"}


class RecordedRequest(NamedTuple):
    """The first fields of a `Foreign`."""

    model: str
    kind: str
    content: Any
    options: Json
    endpoint: str
    """A digest of the base URL and the model's name."""


class RecordedCall(NamedTuple):
    request: RecordedRequest
    reply: Json
    """The fields of a `Reply`."""


class RecordedResult(NamedTuple):
    """Of a memoised function. Its name and arguments are there only to be read."""

    function: str
    arguments: str
    key: str
    result: Any
    """As `graph.values` writes it."""


class Recorded(NamedTuple):
    calls: list[RecordedCall]
    results: list[RecordedResult]


def write(
    path: Path, calls: Sequence[RecordedCall], results: Sequence[RecordedResult] = ()
) -> None:
    content: Json = {"version": VERSION, "calls": _entries(calls)}
    content |= {"results": [result._asdict() for result in results]} if results else {}
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{os.getpid()}.tmp")
    try:
        unfinished.write_bytes(text.dump(content))
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def _entries(calls: Sequence[RecordedCall]) -> list[Json]:
    entries, history, settings = [], _History(), dict[bytes, tuple[int, dict[str, bytes]]]()
    for number, (request, reply) in enumerate(calls, start=1):
        entry: Json = {"call": number, "model": request.model, "endpoint": request.endpoint}
        own = {name: orjson.dumps(value) for name, value in request.options.items()}
        base, theirs = max(
            settings.values(), key=lambda other: _saved_bytes(own, other[1]), default=(0, {})
        )
        if _saved_bytes(own, theirs) > 0:
            entry["options_of_call"] = base
        else:
            theirs = {}
        changed = [name for name in own | theirs if own.get(name) != theirs.get(name)]
        if changed:
            entry["options"] = {name: request.options.get(name) for name in changed}
        settings.setdefault(orjson.dumps(request.options), (number, own))
        is_chat = request.kind == "messages"
        messages = history.add(request.content if is_chat else [])
        entry[request.kind] = messages if is_chat else request.content
        entries.append(entry | _shortest(request, reply))
    return entries


def _saved_bytes(own: dict[str, bytes], theirs: dict[str, bytes]) -> int:
    shared = sum(len(value) for name, value in own.items() if theirs.get(name) == value)
    return shared - sum(map(len, theirs.keys() - own.keys()))


class _History:
    """The messages of the calls so far."""

    def __init__(self) -> None:
        self._calls: list[list[bytes]] = []
        self._places: dict[bytes, tuple[int, int]] = {}
        """By message, the last call that had it, and its first place there."""

    def add(self, messages: list[Json]) -> list[Json | str]:
        """The next call's messages, with a line in place of each run of earlier ones."""
        own, items, at = [*map(orjson.dumps, messages)], list[Json | str](), 0
        while at < len(own):
            if place := self._places.get(own[at]):
                index, start = place
                length = common_prefix_len(self._calls[index][start:], own[at:])
                items.append(f"messages {start + 1} to {start + length} of call {index + 1}")
                at += length
            else:
                items.append(_role_first(messages[at]))
                at += 1
        self._places |= {own[at]: (len(self._calls), at) for at in reversed(range(len(own)))}
        self._calls.append(own)
        return items


def _role_first(message: Json) -> Json:
    return {"role": None, **message} if "role" in message else message


def _api(request: RecordedRequest) -> Api:
    wanted = request.model.partition(":")[0], request.options["<http>"]["route"]
    for api in registry.APIS:
        if (api.provider, api.route) == wanted:
            return api
    raise ValueError(f"no API of {wanted[0]!r} has the route {wanted[1]!r}")


def _read_response(request: RecordedRequest, response: Json) -> Json:
    reply: Json = orjson.loads(_api(request).read_reply(response).to_json())
    return reply


def _shortest(request: RecordedRequest, reply: Json) -> Json:
    """The provider's response alone, where the rest of the reply follows from it."""
    with suppress(*MALFORMED):
        if _read_response(request, reply["raw"]) == reply:
            return {"response": reply["raw"]}
    return {"reply": {name: value for name, value in reply.items() if value is not None}}


def read(path: Path) -> Recorded:
    """No calls if there is no file. Raises OSError, or ValueError with the cause."""
    if not path.exists():
        return Recorded([], [])
    match content := text.load(path.read_bytes()):
        case {"version": version, "calls": list(entries)} if version == VERSION:
            pass
        case {"version": int(version)} if version > VERSION:
            raise ValueError(f"it has version {version}, which needs a newer Continuum")
        case _:
            raise ValueError(f"it must have 'version: {VERSION}' and a list of 'calls'")
    calls: dict[int, RecordedCall] = {}
    for place, entry in enumerate(entries, start=1):
        try:
            entry = orjson.loads(orjson.dumps(entry))
            if entry["call"] in calls:
                raise ValueError(f"there is already a call {entry['call']}")
            calls[entry["call"]] = _call(entry, calls)
        except MALFORMED as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"call {place} is malformed: {cause}") from None
    return Recorded(list(calls.values()), _results(content.get("results") or []))


def _results(entries: Any) -> list[RecordedResult]:
    results = []
    for place, entry in enumerate(entries if isinstance(entries, list) else [entries], start=1):
        try:
            results.append(result := RecordedResult(**json.loads(json.dumps(entry))))
            bytes.fromhex(result.key)
        except MALFORMED as error:
            raise ValueError(f"result {place} is malformed: {error}") from None
    return results


def _call(entry: Json, calls: dict[int, RecordedCall]) -> RecordedCall:
    def earlier(number: int) -> RecordedRequest:
        if number not in calls:
            raise ValueError(f"it refers to call {number}, which is not before it")
        return calls[number].request

    if len(kinds := sorted(entry.keys() - _FIELDS)) != 1:
        raise ValueError(f"it must have one prompt, such as 'messages', and has {kinds}")
    content = entry[kind := kinds[0]]
    if kind == "messages":
        items, content = content, []
        for item in items:
            if isinstance(item, dict):
                content.append(item)
                continue
            if not (run := _RUN.fullmatch(str(item))):
                raise ValueError(f"{item!r:.80} is no message")
            first, last, number = map(int, run.groups())
            if not 1 <= first <= last <= len(messages := earlier(number).content):
                raise ValueError(f"there are no {item}")
            content += messages[first - 1 : last]
    options = earlier(entry["options_of_call"]).options if "options_of_call" in entry else {}
    options = {n: v for n, v in (options | entry.get("options", {})).items() if v is not None}
    request = RecordedRequest(str(entry["model"]), kind, content, options, str(entry["endpoint"]))
    if "reply" in entry:
        reply = Reply.from_json(orjson.dumps(entry["reply"]))
        return RecordedCall(request, orjson.loads(reply.to_json()))
    return RecordedCall(request, _read_response(request, entry["response"]))
