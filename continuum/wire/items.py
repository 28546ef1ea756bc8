"""An item of a Responses reply as the events that stream it."""

from __future__ import annotations

from collections.abc import Iterator

from continuum.wire.api import Json

_TEXT_EVENTS = {
    "output_text": ("output_text", "text"),
    "refusal": ("refusal", "refusal"),
    "reasoning_text": ("reasoning_text", "text"),
    "summary_text": ("reasoning_summary_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}
"""By the type of a part or item: the name of its events, and the field that they fill."""

Events = Iterator[tuple[str, Json]]


def _emptied(whole: Json) -> Json:
    return {**whole, _TEXT_EVENTS[whole["type"]][1]: ""} if whole["type"] in _TEXT_EVENTS else whole


def _text_events(whole: Json, where: Json) -> Events:
    if whole["type"] in _TEXT_EVENTS:
        name, field = _TEXT_EVENTS[whole["type"]]
        extra = {"logprobs": whole.get("logprobs") or []} if name == "output_text" else {}
        yield f"{name}.delta", {**where, **extra, "delta": whole[field]}
        for index, note in enumerate(whole.get("annotations") or ()):
            yield (
                f"{name}.annotation.added",
                {**where, "annotation_index": index, "annotation": note},
            )
        named = {"name": whole["name"]} if "name" in whole else {}
        yield f"{name}.done", {**where, **extra, **named, field: whole[field]}


def item_events(item: Json, output_index: int) -> Events:
    lists = {name: item[name] for name in ("summary", "content") if item.get(name)}
    opening = {**_emptied(item), **{name: [] for name in lists}}
    opening |= {"status": "in_progress"} if item.get("status") else {}
    yield "output_item.added", {"output_index": output_index, "item": opening}
    where = {"item_id": item.get("id"), "output_index": output_index}
    yield from _text_events(item, where)
    for field, parts in lists.items():
        name = "reasoning_summary_part" if field == "summary" else "content_part"
        for index, part in enumerate(parts):
            here = {**where, f"{field}_index": index}
            bare: Json = {"annotations": []} if "annotations" in part else {}
            yield f"{name}.added", {**here, "part": _emptied(part) | bare}
            yield from _text_events(part, here)
            yield f"{name}.done", {**here, "part": part}
    yield "output_item.done", {"output_index": output_index, "item": item}
