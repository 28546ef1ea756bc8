"""The masks that a user asks for, and the places in a text that they cover."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from continuum.errors import InvalidRequest
from continuum.keys import digest
from continuum.masks.noise import patterns_of

BUILT_IN = ("timestamps", "uuids", "temp_paths")
GivenMasks = str | re.Pattern[str] | Sequence[str | re.Pattern[str]]

_MAX_REMEMBERED, _MIN_REMEMBERED_CHARS = 16_384, 64
_FLAGS = {re.ASCII: "a", re.IGNORECASE: "i", re.MULTILINE: "m", re.DOTALL: "s", re.VERBOSE: "x"}
_NAMES = re.compile(r"[\w\s,-]*")
_ESCAPE = re.compile(r"\\(?:[nrt]|u[\da-fA-F]{4})$")
_ONE_WORD = re.compile(r"(?!\d[TZ]|T\d)[^\W_]{2}", re.ASCII)
_ONE_NUMBER = re.compile(r"\d[.:]\d")


class Span(NamedTuple):
    start: int
    end: int
    mask: str
    """A built-in one's name, or a pattern's source with its flags."""


class Masks:
    def __init__(self, names: Iterable[str]) -> None:
        self.names = tuple(names)
        self._patterns = [
            (name, pattern)
            for name in self.names
            for pattern in (patterns_of(name) if name in BUILT_IN else [_compiled(name)])
        ]
        self._remembered: dict[bytes, list[Span]] = {}
        """By a text's digest. Each turn of a conversation brings all the earlier ones again."""

    def spans(self, text: str) -> list[Span]:
        """In order, and apart."""
        if len(text) < _MIN_REMEMBERED_CHARS:
            return self._search(text)
        if (spans := self._remembered.get(key := digest(text))) is None:
            if len(self._remembered) >= _MAX_REMEMBERED:
                self._remembered = {}
            spans = self._remembered[key] = self._search(text)
        return spans

    def _search(self, text: str) -> list[Span]:
        return apart(
            Span(*found.span("value" if "value" in pattern.groupindex else 0), name)
            for name, pattern in self._patterns
            for found in pattern.finditer(text)
        )


def apart(spans: Iterable[Span]) -> list[Span]:
    """Of two that overlap the earlier stays, or else the longer. None is empty."""
    kept: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if span.start < span.end and (not kept or kept[-1].end <= span.start):
            kept.append(span)
    return kept


def places_of(value: str, text: str) -> Iterator[tuple[int, int]]:
    start = text.find(value)
    while start >= 0:
        yield start, start + len(value)
        start = text.find(value, start + 1)


def stands_alone(text: str, start: int, end: int) -> bool:
    """Whether it is no piece of a longer word or number, as 12 is of 123 and of 3.12."""
    follows_escape = _ESCAPE.search(text, max(0, start - 6), start)
    return not (
        (start > 0 and _ONE_WORD.match(text, start - 1) and not follows_escape)
        or (start > 1 and _ONE_NUMBER.match(text, start - 2))
        or _ONE_WORD.match(text, end - 1)
        or _ONE_NUMBER.match(text, end - 1)
    )


def escaped(value: str) -> list[str]:
    """As writers of JSON spell it within a string."""
    plain = json.dumps(value, ensure_ascii=False)[1:-1]
    return [plain, json.dumps(value)[1:-1], plain.replace("/", "\\/")]


def masks_of(given: object) -> Masks | None:
    """None for no masks. Text is names, with commas between them, unless it is a pattern."""
    if isinstance(given, Masks):
        return given
    items = [given] if isinstance(given, str | re.Pattern) else given
    if not isinstance(items, list | tuple | set | frozenset):
        raise InvalidRequest(f"mask must be a list of names and patterns, not {given!r:.80}")
    names = frozenset(name for item in items for name in _names(item))
    return _masks(names) if names else None


@lru_cache(maxsize=64)
def _masks(names: frozenset[str]) -> Masks:
    """The order in which they were given changes no key."""
    return Masks(sorted(names, key=lambda name: (name not in BUILT_IN, name)))


def _names(item: object) -> list[str]:
    if isinstance(item, re.Pattern) and isinstance(source := item.pattern, str):
        flags = "".join(letter for flag, letter in _FLAGS.items() if item.flags & flag)
        is_like_a_name = not flags and _NAMES.fullmatch(source)
        return [f"(?:{source})" if is_like_a_name else f"(?{flags})" * bool(flags) + source]
    if not isinstance(item, str):
        raise InvalidRequest(f"a mask must be a name or a pattern of text, not {item!r:.80}")
    if not _NAMES.fullmatch(item):
        return [item]
    names = item.replace(",", " ").split()
    if unknown := next((name for name in names if name not in BUILT_IN), None):
        raise InvalidRequest(
            f"there is no mask {unknown!r:.80}; give {', '.join(BUILT_IN)} or a regular expression"
        )
    return names


def _compiled(source: str) -> re.Pattern[str]:
    try:
        return re.compile(source)
    except (re.error, OverflowError) as error:
        raise InvalidRequest(f"the mask {source!r:.80} is no regular expression: {error}") from None
