"""A request that has unordered parts: its key, and what it reads like in a given order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import orjson

from continuum.errors import InvalidRequest
from continuum.keys import exact
from continuum.protocols import UNKNOWN
from continuum.unordered import PART_TYPE, SEPARATOR, Json, check_part, replace_parts

Order = list[int]
"""Places in a part's texts as they were given."""

MENTION = PART_TYPE.encode()
_MARK = b'"type":"%s"' % MENTION
_RANKS = b',"unordered":'
_BEFORE_THE_MESSAGES = ("tools", "instructions", "previous_response_id", "system")


def has_unordered(body: bytes) -> bool:
    """In JSON, the same words within a text have their quotes escaped."""
    return _MARK in body


class Documents:
    def __init__(self, body: bytes) -> None:
        """`body` is the canonical request."""
        self._request: Json = orjson.loads(body)
        http = self._request["options"].get("<http>") or {}
        self._text_type = "input_text" if http.get("route") == "/responses" else "text"
        self.parts: list[Json] = []
        self._changed(self._request, lambda part: self.parts.append(check_part(part)))
        if len(self.parts) != body.count(_MARK):
            raise InvalidRequest(
                "Unordered can stand only as the content of a message or a tool's result, "
                "or as a part of that content"
            )
        self.texts: list[list[str]] = [part["texts"] for part in self.parts]
        self.given = [list(range(len(texts))) for texts in self.texts]

    def _changed(self, request: Json, change: Callable[[Json], Any]) -> Json:
        options = self._in_field(request["options"], "system", change)
        return self._in_field(request | {"options": options}, "messages", change)

    def _in_field(self, holder: Json, name: str, change: Callable[[Json], Any]) -> Json:
        if name not in holder:
            return holder
        return holder | {name: replace_parts(holder[name], change, self._text_type)}

    def as_sets(self, keyed_body: bytes) -> bytes:
        """The same for every order."""

        def sort(part: Json) -> Json:
            plain = {"separator": SEPARATOR, **part, "texts": sorted(part["texts"])}
            return dict(sorted(plain.items()))

        return exact(orjson.dumps(self._changed(orjson.loads(keyed_body), sort)))

    @cached_property
    def surroundings(self) -> list[bytes]:
        """All that the model reads before each part, since the one before it."""
        request = self._changed(self._request, lambda part: orjson.Fragment(b"\0"))
        read = [*map(request["options"].get, _BEFORE_THE_MESSAGES), request["messages"]]
        between = orjson.dumps(read).split(b"\0")
        separators = (orjson.dumps(part.get("separator", SEPARATOR)) for part in self.parts)
        return [text + separator for text, separator in zip(between, separators, strict=False)]

    def _joiner(self, orders: Sequence[Order]) -> Callable[[Json], str]:
        remaining = iter(orders)
        return lambda part: part.get("separator", SEPARATOR).join(
            part["texts"][place] for place in next(remaining)
        )

    def request(self, orders: Sequence[Order]) -> Json:
        return self._changed(self._request, self._joiner(orders))

    def start(self, orders: Sequence[Order]) -> Json:
        """The request as it is foreseen: nothing is known after the last order's last text."""
        join, last = self._joiner([*orders, *self.given[len(orders) :]]), len(orders) - 1
        return self._changed(
            self._request, lambda part: join(part) + UNKNOWN * (part is self.parts[last])
        )

    def fill(self, body: Json, prompt_field: str, orders: Sequence[Order]) -> Json:
        """The same, for the request in its provider's own shape."""
        join = self._joiner(orders)
        return self._in_field(self._in_field(body, "system", join), prompt_field, join)

    def to_store(self, orders: Sequence[Order]) -> bytes:
        """The request as it is sent, and its orders as places among the sorted texts."""
        ranks = []
        for order, by_rank in zip(orders, self._by_rank, strict=True):
            rank_of = {place: rank for rank, place in enumerate(by_rank)}
            ranks.append([rank_of[place] for place in order])
        return orjson.dumps(self.request(orders))[:-1] + _RANKS + orjson.dumps(ranks) + b"}"

    def stored_orders(self, stored: bytes) -> list[Order]:
        """Those in which a stored request with this key was sent; none if that was not kept."""
        if not stored.endswith(b"]}"):
            return []
        ranks = orjson.loads(stored.rpartition(_RANKS)[2][:-1])
        return [
            [by_rank[rank] for rank in own]
            for own, by_rank in zip(ranks, self._by_rank, strict=True)
        ]

    @property
    def _by_rank(self) -> list[Order]:
        return [sorted(range(len(texts)), key=texts.__getitem__) for texts in self.texts]
