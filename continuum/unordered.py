"""`Unordered`: texts whose order is free, and the walk that finds them in a request."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

from continuum.errors import InvalidRequest

PART_TYPE = "continuum.unordered"
SEPARATOR = "\n\n"
_HOLDERS = ("content", "output", "text")
"""The fields of a message or a part in which one may stand."""

Json = dict[str, Any]


class Pending:
    """A value that is not known yet: a node of a graph."""


class Unordered(dict[str, Any]):
    """Texts that may be sent in any order, with `separator` between them.

    It is a content part, a whole content or a graph's slot. As JSON it passes through an SDK, and
    a provider that gets it with no session in between refuses its type.
    """

    def __init__(self, texts: Iterable[str | Pending] | Pending, separator: str = SEPARATOR):
        if isinstance(texts, Pending):
            texts = [texts]
        elif isinstance(texts, set | frozenset):
            texts = sorted(texts, key=str)
        elif isinstance(texts, Iterable) and not isinstance(texts, str | bytes | Mapping):
            texts = list(texts)
        super().__init__(type=PART_TYPE, texts=texts, separator=separator)
        check_part(self, (str, Pending))

    def __repr__(self) -> str:
        separator = "" if self["separator"] == SEPARATOR else f", {self['separator']!r}"
        return f"Unordered({self['texts']!r}{separator})"

    def __format__(self, spec: str) -> NoReturn:
        raise InvalidRequest(
            "a string would fix the order of an Unordered; give the content as a list, as in "
            '[Unordered(texts), "\\n\\n" + question], or make it a slot of g.prompt'
        )


def is_unordered(value: object) -> bool:
    return isinstance(value, dict) and value.get("type") == PART_TYPE


def check_part(part: Json, kinds: tuple[type, ...] = (str,)) -> Json:
    if not isinstance(texts := part.get("texts"), list):
        raise InvalidRequest(f"Unordered takes a list of texts, not {texts!r:.80}")
    for index, text in enumerate(texts):
        if not isinstance(text, kinds):
            raise InvalidRequest(f"Unordered takes texts, but item {index} is {text!r:.80}")
    if not isinstance(separator := part.get("separator", SEPARATOR), str):
        raise InvalidRequest(f"the separator of Unordered must be text, not {separator!r:.80}")
    return part


def replace_parts(value: Any, change: Callable[[Json], Any], text_type: str = "text") -> Any:
    """A copy of some messages, with `change(part)` for each unordered part, in reading order.

    Where that is text, it becomes a text part among other parts. A list of nothing but strings
    and unordered parts becomes one string.
    """

    def walk(value: Any) -> Any:
        if is_unordered(value):
            return walk([value])
        if isinstance(value, dict):
            return value | {name: walk(value[name]) for name in _HOLDERS if name in value}
        if not isinstance(value, list):
            return value
        if any(map(is_unordered, value)) and all(map(_is_bare, value)):
            pieces = [piece if isinstance(piece, str) else change(piece) for piece in value]
            return "".join(pieces) if all(isinstance(p, str) for p in pieces) else pieces
        parts = [text_part(part) if is_unordered(part) else walk(part) for part in value]
        return [part for part in parts if part is not _NOTHING]

    def text_part(part: Json) -> Any:
        if not isinstance(text := change(part), str):
            return text
        return {"type": text_type, "text": text, **_own_fields(part)} if text else _NOTHING

    return walk(value)


_NOTHING: Any = object()
"""Providers refuse a part with no text."""


def _own_fields(part: Json) -> Json:
    """Those of a provider, such as `cache_control`."""
    return {n: v for n, v in part.items() if n not in ("type", "texts", "separator")}


def _is_bare(piece: Any) -> bool:
    return isinstance(piece, str) or (is_unordered(piece) and not _own_fields(piece))
