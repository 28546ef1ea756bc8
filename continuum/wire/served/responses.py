"""A reply as OpenAI's Responses gives it."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count

import orjson

from continuum.calls import Delta, Reply
from continuum.wire.api import MALFORMED, Json
from continuum.wire.items import Events, item_events
from continuum.wire.served.responses_request import read_chat

_ECHOED: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "previous_response_id", "reasoning")),
    "temperature": 1,
    "top_p": 1,
    "tools": [],
    "tool_choice": "auto",
    "metadata": {},
    "parallel_tool_calls": True,
    "store": True,
    "text": {"format": {"type": "text"}},
}
"""The fields of a request that its response repeats, with their defaults."""
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


class ResponsesTranslation:
    """Thoughts and text are sent as they come, and calls once they are whole."""

    def __init__(self, body: Json) -> None:
        self.prompt, self.options = read_chat(body)
        self._custom = [t["name"] for t in body.get("tools") or () if t["type"] == "custom"]
        self._response: Json = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": body["model"],
            "status": "in_progress",
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
            **{
                name: unset if body.get(name) is None else body[name]
                for name, unset in _ECHOED.items()
            },
        }
        self._numbers = count()
        self._open: Json = {}
        """The item that is being written, with no text: that is in `_pieces`."""
        self._pieces: list[str] = []
        self._where: Json = {}

    def whole(self, reply: Reply) -> Json:
        """After a stream, the response that it ended with."""
        if self._response["status"] == "in_progress":
            for events in (*map(self.events, reply.deltas()), self.closing(reply)):
                list(events)
        return self._response

    def opening(self) -> Iterator[Json]:
        begun = {"response": self._response}
        return self._numbered([("created", begun), ("in_progress", begun)])

    def events(self, delta: Delta) -> Iterator[Json]:
        if delta.reasoning:
            yield from self._numbered(self._extend("reasoning", delta.reasoning))
        if delta.text:
            yield from self._numbered(self._extend("message", delta.text, delta.logprobs))

    def closing(self, reply: Reply) -> Iterator[Json]:
        return self._numbered(self._end(reply))

    def _numbered(self, events: Iterable[tuple[str, Json]]) -> Iterator[Json]:
        for name, fields in events:
            yield {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _extend(self, kind: str, text: str, logprobs: Sequence[Json] = ()) -> Events:
        if kind != self._open.get("type"):
            yield from self._close("completed")
            self._open, self._pieces = _empty_item(kind), []
            *begun, (_, self._where) = self._halves(self._open)[0]
            yield from begun
        self._pieces.append(text)
        scored = {"logprobs": logprobs} if kind == "message" else {}
        yield f"{self._open['content'][0]['type']}.delta", self._where | {"delta": text} | scored

    def _close(self, status: str, logprobs: list[Json] | None = None) -> Events:
        if item := self._open:
            part = item["content"][0] | {"text": "".join(self._pieces)}
            if logprobs and "logprobs" in part:
                part["logprobs"] = logprobs
            item, self._open = item | {"content": [part], "status": status}, {}
            yield from self._halves(item)[1]
            self._response["output"].append(item)

    def _halves(self, item: Json) -> tuple[list[tuple[str, Json]], list[tuple[str, Json]]]:
        """An item's events up to its one delta, and after it."""
        events = list(item_events(item, len(self._response["output"])))
        cut = next(n for n, (name, _) in enumerate(events, 1) if name.endswith(".delta"))
        return events[:cut], events[cut:]

    def _end(self, reply: Reply) -> Events:
        reason, output = _INCOMPLETE.get(reply.finish_reason), self._response["output"]
        status = "incomplete" if reason else "completed"
        if not (self._open or reply.tool_calls):
            yield from self._extend("message", "")
        yield from self._close(status, reply.token_logprobs)
        for item in map(self._call_item, reply.tool_calls):
            yield from item_events(item, len(output))
            output.append(item)
        details = {"reason": reason} if reason else None
        self._response |= {"status": status, "incomplete_details": details, "usage": _usage(reply)}
        yield status, {"response": self._response}

    def _call_item(self, call: Json) -> Json:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        item = {"call_id": call["id"], "name": name, "status": "completed"}
        if name not in self._custom:
            return {"type": "function_call", "id": _new_id("fc"), **item, "arguments": arguments}
        with suppress(*MALFORMED):
            arguments = str(orjson.loads(arguments)["input"])
        return {"type": "custom_tool_call", "id": _new_id("ctc"), **item, "input": arguments}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def _empty_item(kind: str) -> Json:
    item: Json = {"type": kind, "status": "in_progress"}
    if kind == "reasoning":
        part: Json = {"type": "reasoning_text", "text": ""}
        return item | {"id": _new_id("rs"), "summary": [], "content": [part]}
    part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
    return item | {"id": _new_id("msg"), "role": "assistant", "content": [part]}


def _usage(reply: Reply) -> Json:
    step, details = reply.step, reply.usage.get("completion_tokens_details") or {}
    return {
        "input_tokens": step.total_tokens,
        "input_tokens_details": {"cached_tokens": step.tokens_saved, "cache_write_tokens": 0},
        "output_tokens": step.output_tokens,
        "output_tokens_details": {"reasoning_tokens": details.get("reasoning_tokens") or 0},
        "total_tokens": step.total_tokens + step.output_tokens,
    }
