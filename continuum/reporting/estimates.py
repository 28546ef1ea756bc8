"""Cuts a whole prompt into pieces of about a token each.

Only what a model reads counts, and not how a format spells it: no ids, marks or JSON spacing.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator
from typing import Any

import orjson

from continuum.pieces import MEDIA_TOKENS, PIECE
from continuum.reporting.logs import Logged
from continuum.reporting.scratch import Recent

_MEDIA = frozenset({"image_url", "image", "input_audio", "file", "video_url"})
_UNREAD = frozenset({"cache_control", "prompt_cache_breakpoint", "id", "tool_use_id", "call_id"})
_ASSISTANT = ("<start>", "assistant", "<body>")


def is_media(part: dict[str, Any]) -> bool:
    return part["type"] in _MEDIA


def _json_pieces(value: Any) -> Iterator[str]:
    """Their number does not depend on the order of the keys."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from PIECE.findall(name)
            yield from _json_pieces(item)
    elif isinstance(value, list):
        for item in value:
            yield from _json_pieces(item)
    else:
        is_whole = isinstance(value, float) and value.is_integer()
        yield from PIECE.findall(str(int(value) if is_whole else value))
    yield "<next>"


def _tool_pieces(tool: dict[str, Any]) -> Iterator[str]:
    function = tool.get("function")
    if not function:
        return _json_pieces(_readable(tool))
    return _json_pieces([function.get(n) or "" for n in ("name", "description", "parameters")])


def _call_pieces(call: dict[str, Any]) -> Iterator[str]:
    if not (function := call.get("function")):
        return _json_pieces(_readable(call))
    try:
        arguments = orjson.loads(function["arguments"] or "{}")
        arguments = orjson.loads(orjson.dumps(arguments, option=orjson.OPT_SORT_KEYS))
    except (ValueError, TypeError):
        arguments = function["arguments"]
    return _json_pieces([function["name"], arguments])


def _part_pieces(part: dict[str, Any]) -> Iterator[str]:
    if is_media(part):
        media = part.get(part["type"])
        mark = hash(str(media.get("url", media) if isinstance(media, dict) else media or part))
        return (f"<{mark} {n}>" for n in range(MEDIA_TOKENS))
    return _json_pieces(_readable(part))


def _readable(part: dict[str, Any]) -> dict[str, Any]:
    return {name: part[name] for name in sorted(part.keys() - _UNREAD)}


def _sized(pieces: Iterable[str]) -> tuple[array[int], int]:
    tokens = array("q", map(hash, pieces))
    return tokens, 2 * tokens.itemsize * len(tokens)


_KINDS = {"tool": _tool_pieces, "call": _call_pieces, "part": _part_pieces, "json": _json_pieces}


def _cut(key: str | tuple[str, bytes]) -> tuple[array[int], int]:
    if isinstance(key, str):
        return _sized(PIECE.findall(key))
    tokens, size_bytes = _sized(_KINDS[key[0]](orjson.loads(key[1])))
    return tokens, size_bytes + len(key[1])


class Estimator:
    """The order is the providers': tools, the reply's schema, then the messages."""

    def __init__(self) -> None:
        self._recent = Recent[str | tuple[str, bytes], "array[int]"]()

    def __call__(self, request: Logged) -> array[int]:
        tokens, get = array("q"), self._recent.get
        for tool in request.options.get("tools") or ():
            tokens += get(("tool", orjson.dumps(tool)), _cut)
        if schema := (request.options.get("response_format") or {}).get("json_schema"):
            tokens += get(("json", orjson.dumps(schema)), _cut)
        for message in request.messages:
            role = "system" if message["role"] == "developer" else message["role"]
            tokens.extend(map(hash, ("<start>", role, "<body>")))
            if isinstance(content := message.get("content") or "", str):
                tokens += get(content, _cut)
            else:
                for part in content:
                    is_text = part["type"] == "text"
                    tokens += get(part["text"] if is_text else ("part", orjson.dumps(part)), _cut)
            for call in message.get("tool_calls") or ():
                tokens += get(("call", orjson.dumps(call)), _cut)
            tokens.append(hash("<end>"))
        tokens.extend(map(hash, _ASSISTANT))
        self._recent.end_request()
        return tokens
