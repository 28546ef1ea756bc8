"""A reply as Anthropic's Messages gives it."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from contextlib import suppress

import orjson

from continuum.calls import Delta, Reply
from continuum.wire.api import Json
from continuum.wire.served.messages_request import read_chat, wants_thinking

SIGNATURE = "unsigned"
"""Clients drop a thinking block that has none."""
_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use", "content_filter": "refusal"}


class MessagesTranslation:
    """Thoughts and text are sent as they come, and calls once they are whole."""

    def __init__(self, body: Json, model: str) -> None:
        self.prompt, self.options = read_chat(body, model)
        self._shows_thinking = wants_thinking(body)
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant"}
        self._head["model"] = body["model"]
        self._index, self._open_kind = 0, ""

    def whole(self, reply: Reply) -> Json:
        blocks: list[Json] = []
        if reply.reasoning and self._shows_thinking:
            blocks.append({"type": "thinking", "thinking": reply.reasoning, "signature": SIGNATURE})
        if reply.text or not (blocks or reply.tool_calls):
            blocks.append({"type": "text", "text": reply.text})
        blocks += map(_tool_use, reply.tool_calls)
        return {**self._head, "content": blocks, **_ending(reply), "usage": _usage(reply)}

    def opening(self) -> Iterator[Json]:
        begun: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = {"input_tokens": 0, "output_tokens": 0}  # `message_delta` has the counts
        yield {"type": "message_start", "message": {**self._head, **begun, "usage": usage}}

    def events(self, delta: Delta) -> Iterator[Json]:
        if delta.reasoning and self._shows_thinking:
            yield from self._extend("thinking", delta.reasoning)
        if delta.text:
            yield from self._extend("text", delta.text)

    def closing(self, reply: Reply) -> Iterator[Json]:
        if not (self._open_kind or reply.tool_calls):
            yield from self._extend("text", "")
        for block in map(_tool_use, reply.tool_calls):
            yield from self._start(block | {"input": {}})
            yield self._delta("input_json", partial_json=orjson.dumps(block["input"]).decode())
        yield from self._stop()
        yield {"type": "message_delta", "delta": _ending(reply), "usage": _usage(reply)}
        yield {"type": "message_stop"}

    def _extend(self, kind: str, text: str) -> Iterator[Json]:
        if kind != self._open_kind:
            unsigned = {"signature": ""} if kind == "thinking" else {}
            yield from self._start({"type": kind, kind: "", **unsigned})
        yield self._delta(kind, **{kind: text})

    def _start(self, block: Json) -> Iterator[Json]:
        yield from self._stop()
        self._open_kind = block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, name: str, **fields: str) -> Json:
        piece = {"type": f"{name}_delta", **fields}
        return {"type": "content_block_delta", "index": self._index, "delta": piece}

    def _stop(self) -> Iterator[Json]:
        if self._open_kind == "thinking":
            yield self._delta("signature", signature=SIGNATURE)
        if self._open_kind:
            yield {"type": "content_block_stop", "index": self._index}
            self._index += 1


def _tool_use(call: Json) -> Json:
    function, given = call["function"], {}
    with suppress(ValueError):  # a hosted model's may be cut off, as the reason to stop then says
        given = orjson.loads(function["arguments"])
    return {"type": "tool_use", "id": call["id"], "name": function["name"], "input": given}


def _ending(reply: Reply) -> Json:
    found = (reply.raw or {}).get("stop_sequence") or reply.as_choice(0).get("stop_reason")
    if reply.finish_reason == "stop" and isinstance(found, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": found}
    ended = "tool_use" if reply.tool_calls else "end_turn"
    return {"stop_reason": _STOP_REASONS.get(reply.finish_reason, ended), "stop_sequence": None}


def _usage(reply: Reply) -> Json:
    """Anthropic's input_tokens leaves out what was cached."""
    step = reply.step
    return {
        "input_tokens": step.total_tokens - step.tokens_saved,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": step.tokens_saved,
        "output_tokens": step.output_tokens,
    }
