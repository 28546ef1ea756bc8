"""Finds the earlier request that is most like one, and the first place where they part."""

from __future__ import annotations

from typing import Any

import orjson

from continuum.keys import common_prefix_len

CONTEXT_CHARS = 30
_ABSENT: Any = object()


def distance(request: bytes, other: bytes) -> int:
    """How much lies between what both begin and end with."""
    head = common_prefix_len(request, other)
    tail = common_prefix_len(request[head:][::-1], other[head:][::-1])
    return max(len(request), len(other)) - head - tail


def first_difference(new: Any, old: Any, path: str = "") -> str | None:
    """Names the first field that differs between two JSON values, with the text around it."""
    if isinstance(new, dict) and isinstance(old, dict):
        for key in {**new, **old}:
            where = key if path in ("", "options") else f"{path}.{key}"
            if found := first_difference(new.get(key, _ABSENT), old.get(key, _ABSENT), where):
                return found
        return None if list(new) == list(old) else f"{path} has its keys in another order"
    if isinstance(new, list) and isinstance(old, list):
        for index in range(max(len(new), len(old))):
            pair = [side[index] if index < len(side) else _ABSENT for side in (new, old)]
            if found := first_difference(pair[0], pair[1], f"{path}[{index}]"):
                return found
        return None
    if new == old and type(new) is type(old):
        return None
    if isinstance(new, str) and isinstance(old, str):
        at = common_prefix_len(new, old)
        return f"{path} differs at character {at}: {around(new, at)} was {around(old, at)}"
    return f"{path} is {_brief(new)}, and was {_brief(old)}"


def around(text: str, at: int) -> str:
    start, end = max(0, at - CONTEXT_CHARS), at + CONTEXT_CHARS
    return repr("…" * (start > 0) + text[start:end] + "…" * (end < len(text)))


def _brief(value: Any) -> str:
    text = "absent" if value is _ABSENT else orjson.dumps(value).decode()
    return text if len(text) <= 3 * CONTEXT_CHARS else text[: 3 * CONTEXT_CHARS] + "…"
