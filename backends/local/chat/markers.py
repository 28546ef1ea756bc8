"""A template's fixed text: comparing it without cutting a marker, and matching it in a reply."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import takewhile

NAME, ID, INDEX, KEY = SLOTS = "\ufdd1\ufdd2\ufdd3\ufdd4"
"""In fixed text these stand for a call's name, id and number, and for an argument's name."""

_LOOKS_LIKE_MARKER = rf"<[^<>\s{SLOTS}]+>|\[/?[A-Z][A-Z_ ]+\]"
_SLOT_PATTERNS = {
    NAME: r"[\w.:/-]+",
    ID: r"[\w.:-]+",
    INDEX: r"\d+",
    KEY: r"""[^\n<>"'(){},=]+?""",
}


class Markers:
    """A marker is one of the tokenizer's added tokens, or looks like `<|this|>` or `[THIS]`."""

    def __init__(self, tokens: Iterable[str] = ()) -> None:
        longest_first = sorted(filter(str.strip, tokens), key=len, reverse=True)
        self._marker = re.compile("|".join([*map(re.escape, longest_first), _LOOKS_LIKE_MARKER]))
        self._atom = re.compile(rf"{self._marker.pattern}|\w+|.", re.DOTALL)

    def find(self, text: str) -> list[str]:
        return self._marker.findall(text)

    def through(self, text: str, count: int = 1) -> str:
        """Up to the end of so many markers, or all of it."""
        found = list(self._marker.finditer(text))
        return text[: found[count - 1].end()] if len(found) >= count else text

    def common_start(self, *texts: str) -> str:
        return "".join(_shared(self._atom.findall(text) for text in texts))

    def common_end(self, *texts: str) -> str:
        return "".join(_shared(self._atom.findall(text)[::-1] for text in texts)[::-1])


def _shared(rows: Iterable[list[str]]) -> list[str]:
    columns = zip(*rows, strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]


def atoms(text: str) -> list[str]:
    """Its markers, words and signs."""
    return re.findall(rf"{_LOOKS_LIKE_MARKER}|\w+|\S", text)


@lru_cache(maxsize=1024)
def loosely(text: str) -> str:
    """A pattern in which white space is free. Each name and key is a group."""
    return "".join(
        rf"\s*({_SLOT_PATTERNS[atom]})"
        if atom in (NAME, KEY)
        else rf"\s*{_SLOT_PATTERNS.get(atom) or re.escape(atom)}"
        for atom in atoms(text)
    )


def match(fixed: str, text: str, at: int) -> int | None:
    """Where the fixed text ends, if it stands at that place."""
    found = re.compile(loosely(fixed)).match(text, at)
    return found.end() if found else None


def is_start_of(fixed: str, text: str) -> bool:
    return "".join(fixed.split()).startswith("".join(text.split()))


def leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def trailing_space(text: str) -> str:
    return text[len(text.rstrip()) :]
