"""Joins the pieces in which a stream gives a JSON object."""

from __future__ import annotations

import copy
from typing import Any

from continuum.wire.api import Json

_LABELS = frozenset({"role", "id", "type", "name", "format"})
"""Some servers repeat these in every chunk, where other strings come piece by piece."""


def merge(whole: Json, piece: Json) -> None:
    for name, value in piece.items():
        held = whole.get(name)
        if isinstance(value, str) and held is not None:
            if name not in _LABELS or not held or (name == "name" and value != held):
                whole[name] = held + value
        elif isinstance(value, list):
            whole[name] = held if isinstance(held, list) else []
            _merge_items(whole[name], value)
        elif held is None:
            whole[name] = copy.deepcopy(value) if isinstance(value, dict) else value
        elif isinstance(value, dict):
            merge(held, value)
        elif value is not None:
            whole[name] = value


def _merge_items(items: list[Any], pieces: list[Any]) -> None:
    for piece in pieces:
        index = piece.get("index") if isinstance(piece, dict) else None
        earlier = (item for item in reversed(items) if item.get("index") == index)
        held = None if index is None else next(earlier, None)
        if held is None or any(_differs(held, piece, name) for name in ("id", "type")):
            items.append(copy.deepcopy(piece))
        else:
            merge(held, piece)


def _differs(held: Json, piece: Json, name: str) -> bool:
    return bool(held.get(name) and piece.get(name) and held[name] != piece[name])
