"""Estimates what `Unordered` and `session.trim` would save, by applying them to a copy of a log."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import orjson

from continuum.errors import InvalidRequest
from continuum.keys import digest
from continuum.pipeline.documents import Documents
from continuum.pipeline.orders import SentOrders
from continuum.reporting.billing import Meter
from continuum.reporting.breakers import (
    Breaker,
    Costs,
    Mend,
    Suspect,
    Tokenise,
    kept_history,
    try_mend,
)
from continuum.reporting.logs import Logged
from continuum.reporting.scratch import DiskDict, Recent
from continuum.reporting.spool import Spool
from continuum.trimming import History, trimmed
from continuum.unordered import Unordered

MIN_TEXT_CHARS = 64
MAX_TEXTS = 64
_LABEL = re.compile(r"(?:[^\n]{1,80}:\n)?(?:(?:[A-Za-z]+ )?[\[(#]?\d{1,3}[\]).:]+\s+)?")
"""A heading or a number belongs to a place in the list, not to the text that is there."""


class _Blocks(NamedTuple):
    separator: str
    labels: list[str]
    texts: list[str]


def _blocks(content: str) -> _Blocks:
    separator = "\n\n" if content.count("\n\n") > 2 else "\n"
    if not 0 < content.count(separator) < MAX_TEXTS:
        return _Blocks(separator, [], [])
    whole = content.split(separator)
    labels = [found[0] if (found := _LABEL.match(block)) else "" for block in whole]
    return _Blocks(separator, labels, [*map(str.removeprefix, whole, labels)])


def _contents(request: Logged) -> dict[int, str]:
    return {
        index: message["content"]
        for index, message in enumerate(request.messages)
        if message["role"] != "assistant" and isinstance(message.get("content"), str)
    }


class _Lists:
    """Finds retrieved texts: paragraphs, or else lines, that come again in other places.

    An instruction keeps its distance from its message's start or end, and they keep neither.
    """

    def __init__(self, spool: Spool) -> None:
        self._first_places, self._moves = DiskDict(), DiskDict()
        self._starts: dict[str, int] = {}
        self._recent, seen = Recent[tuple[str, str], range](), Recent[tuple[str, str], None]()
        for _, request in spool:
            for index, content in _contents(request).items():
                seen.get((request.messages[index]["role"], content), self._learn)
            seen.end_request()

    def _learn(self, message: tuple[str, str]) -> tuple[None, int]:
        role, texts = message[0], _blocks(message[1]).texts
        for at, text in enumerate(texts):
            if len(text) >= MIN_TEXT_CHARS:
                first = self._first_places.setdefault(key := digest(text), (at, len(texts) - at))
                if at != first[0] and len(texts) - at != first[1]:
                    self._moves[key] = True
                    self._starts[role] = min(at, first[0], self._starts.get(role, at))
        return None, len(message[1])

    def _find(self, message: tuple[str, str]) -> tuple[range, int]:
        start, texts = self._starts.get(message[0]), _blocks(message[1]).texts
        if start is None:
            return range(0), len(message[1])
        ends = (at + 1 for at, text in enumerate(texts) if self._moves.get(digest(text)))
        return range(start, max(ends, default=0)), len(message[1])

    def places(self, request: Logged) -> dict[int, range]:
        """By message, its blocks that are a list."""
        found = {
            index: self._recent.get((request.messages[index]["role"], content), self._find)
            for index, content in _contents(request).items()
        }
        self._recent.end_request()
        return {index: places for index, places in found.items() if len(places) > 1}


def _ordered_texts(spool: Spool) -> Mend:
    lists, sent = _Lists(spool), SentOrders()

    def mend(request: Logged) -> Logged:
        if not (found := lists.places(request)):
            return request
        blocks = {index: _blocks(request.messages[index]["content"]) for index in found}
        messages = list(request.messages)
        for index, places in found.items():
            texts = blocks[index].texts
            parts = [*texts[: places.start], Unordered(texts[places.start : places.stop])]
            messages[index] = {**messages[index], "content": [*parts, *texts[places.stop :]]}
        body = orjson.dumps({"messages": messages, "options": request.options})
        chosen = sent.choose(digest(request.model), Documents(body), now=0)
        for (index, places), order in zip(found.items(), chosen.orders, strict=True):
            separator, labels, texts = blocks[index]
            texts[places.start : places.stop] = [texts[places[at]] for at in order]
            content = separator.join(map(str.__add__, labels, texts))
            messages[index] = {**messages[index], "content": content}
        return request._replace(messages=messages)

    return mend


def _trimmed_histories(spool: Spool) -> Mend:
    """A model's limit is taken to be its longest prompt from which old turns had been dropped."""
    limits: dict[str, int] = {}
    whole_of = _whole_histories(spool)
    for _, request in spool:
        if whole_of(request):
            size = sum(map(_size, request.messages))
            limits[request.model] = max(size, limits.get(request.model, 0))
    whole_of = _whole_histories(spool)

    def mend(request: Logged) -> Logged:
        if not limits or not (whole := whole_of(request)):
            return request
        sizes = [*map(_size, whole)]
        try:
            kept = trimmed(
                History(whole),
                lambda places: sum(sizes[at] for at in places),
                limits[request.model],
            )
        except InvalidRequest:
            return request
        return request._replace(messages=[whole[at] for at in kept])

    return mend


def _whole_histories(spool: Spool) -> Callable[[Logged], list[Any]]:
    """Gives nothing for a request that has all its turns, or has them rewritten."""
    restore = kept_history(spool)

    def whole_of(request: Logged) -> list[Any]:
        whole = restore(request).messages
        turns = [m for m in request.messages if m["role"] not in ("system", "developer")]
        return whole if len(whole) > len(request.messages) and whole[-len(turns) :] == turns else []

    return whole_of


def _size(message: dict[str, Any]) -> int:
    return len(orjson.dumps(message))


_REMEDIES = (
    Suspect(
        "unordered",
        "the same texts in other orders",
        "give them as continuum.Unordered(texts), if their order is free",
        _ordered_texts,
    ),
    Suspect(
        "trim",
        "old turns dropped a few at a time",
        "cut the history with session.trim, which keeps to the same limit",
        _trimmed_histories,
    ),
)


def find_remedies(
    spool: Spool, costs: Costs, tokenise: Tokenise, make_meter: Callable[[], Meter]
) -> list[Breaker]:
    """Each by itself, on the log as it is."""
    found = []
    for remedy in _REMEDIES:
        found.append(try_mend(remedy, spool, costs, tokenise, make_meter)[0])
        spool.end_changes(keep=False)
    return [each for each in found if each]
