"""Anthropic's Messages."""

from __future__ import annotations

import re
from collections.abc import Iterator

import orjson

from continuum.calls import Delta, Reply, usage_of
from continuum.wire.api import EVENTS, Api, Json, Refusal, StreamError
from continuum.wire.parts import names_a_file, parts_of, tool_call
from continuum.wire.served.messages import MessagesTranslation
from continuum.wire.served.messages_request import NO_THREAD
from continuum.wire.sse import NamedEvents
from continuum.wire.tools import reaches_a_service

_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "tool_use": "tool_calls",
    "refusal": "content_filter",
    "compaction": "compaction",
}
_CLIENT_TOOLS = ("custom", "bash_", "text_editor_", "computer_", "memory_", "browser_", "wait_")
_PROVIDER_TOOLS = ("web_", "code_execution_", "tool_search_", "mcp_", "advisor_")
_PLAIN_ORDER = re.compile(r"((redacted_)?thinking )*(text )?(tool_use )*")
_PLAIN_FIELDS = {"text": {"type", "text"}, "tool_use": {"type", "id", "name", "input", "caller"}}
_STOP_FIELDS = ("stop_reason", "stop_sequence", "stop_details", "container")
_ERROR_TYPES = {402: "billing_error", 404: "not_found_error", 413: "request_too_large"}
_INCOMPLETE, _UNREAD = "incomplete_content", "<unread delta>"
THINKING = ("thinking", "redacted_thinking")


class MessageAssembler:
    """It keeps the events of a stream that the response alone would not give back."""

    def __init__(self) -> None:
        self.response: Json = {}
        self.has_ended = False
        self._inputs: dict[int, str] = {}
        self._call_numbers: dict[int, int] = {}
        self._events: list[str] = []
        self._keeps_events = False

    def push(self, data: str) -> Delta:
        self._events.append(data)
        news = orjson.loads(data)
        match news["type"]:
            case "content_block_delta":
                return self._extend(news["index"], news["delta"])
            case "error":
                raise StreamError(news)
            case "message_start":
                self.response = news["message"]
            case "content_block_start":
                return self._start(news["index"], news["content_block"])
            case "content_block_stop":
                self._keeps_events |= len(news) > 2
                if news.get("incomplete"):  # a block that follows takes its index
                    self._inputs.pop(news["index"], None)
                    self._call_numbers.pop(news["index"], None)
                    self.response[_INCOMPLETE] = [self.response["content"].pop(news["index"])]
                else:
                    return self._stop(news["index"])
            case "message_delta":
                counts = news.pop("usage", None) or {}
                self.response["usage"].update({k: v for k, v in counts.items() if v is not None})
                del news["type"]
                self.response.update(news.pop("delta"), **news)
            case "message_stop":
                return self._end()
            case other:
                self._keeps_events |= other != "ping"
        return Delta()

    def _end(self) -> Delta:
        """At the token limit, a block may get no stop of its own."""
        calls = [call for index in [*self._inputs] for call in self._stop(index).tool_calls]
        if self._keeps_events:
            self.response[EVENTS] = [*map(orjson.loads, self._events)]
        self.has_ended = True
        return Delta(tool_calls=tuple(calls))

    def _start(self, index: int, block: Json) -> Delta:
        self.response["content"].append(block)
        self.response.pop(_INCOMPLETE, None)
        if block["type"] == "fallback":
            self.response["model"] = block["to"]["model"]
        if block["type"] != "tool_use":
            return Delta(block.get("text") or "", block.get("thinking") or "")
        number = self._call_numbers[index] = len(self._call_numbers)
        return Delta(tool_calls=({"index": number, **tool_call(block["id"], block["name"], "")},))

    def _extend(self, index: int, piece: Json) -> Delta:
        block = self.response["content"][index]
        match piece.pop("type"):
            case "input_json_delta":
                self._inputs[index] = self._inputs.get(index, "") + piece["partial_json"]
            case "citations_delta":
                block["citations"] = [*(block.get("citations") or ()), piece["citation"]]
            case "signature_delta" | "compaction_delta":
                block.update(piece)
                self._keeps_events |= block["type"] == "compaction"
            case "text_delta" | "thinking_delta":
                for name, text in piece.items():
                    block[name] = (block.get(name) or "") + text if isinstance(text, str) else text
                return Delta(piece.get("text", ""), piece.get("thinking", ""))
            case other:  # the SDK skips it, but a plain reply would have had its content
                self.response[_UNREAD] = other
        return Delta()

    def _stop(self, index: int) -> Delta:
        block = self.response["content"][index]
        if text := self._inputs.pop(index, ""):
            try:
                block["input"] = orjson.loads(text)
            except ValueError:  # cut off; this is the parser that the SDK uses
                from pydantic_core import from_json

                block["input"], self._keeps_events = from_json(text, allow_partial=True), True
        if index not in self._call_numbers:
            return Delta()
        # Whole, so that the deltas add up to the reply's arguments, spacing included.
        call = {"index": self._call_numbers[index], "function": {"arguments": _arguments(block)}}
        return Delta(tool_calls=(call,))


def _arguments(block: Json) -> str:
    return orjson.dumps(block["input"]).decode()


def _in_pieces(block: Json) -> tuple[Json, list[Json]]:
    """A block as it starts, and the deltas that complete it."""
    if block["type"] == "text":
        cited = [{"type": "citations_delta", "citation": c} for c in block.get("citations") or ()]
        empty = {"text": "", "citations": []} if cited else {"text": ""}
        return block | empty, [*cited, {"type": "text_delta", "text": block["text"]}]
    if block["type"] == "thinking":
        return block | {"thinking": "", "signature": ""}, [
            {"type": "thinking_delta", "thinking": block["thinking"]},
            {"type": "signature_delta", "signature": block.get("signature", "")},
        ]
    if block["type"] == "tool_use":
        return block | {"input": {}}, [
            {"type": "input_json_delta", "partial_json": _arguments(block)}
        ]
    if block["type"] == "compaction":
        filled: Json = {n: block[n] for n in ("content", "encrypted_content") if n in block}
        return block | dict.fromkeys(filled), [{"type": "compaction_delta", **filled}]
    return block, []


def _carried(blocks: list[Json]) -> Json:
    """What a history needs beside the text and the calls, to give these blocks back."""
    thinking = [block for block in blocks if block["type"] in THINKING]
    is_plain = _PLAIN_ORDER.fullmatch("".join(f"{block['type']} " for block in blocks)) and all(
        _PLAIN_FIELDS[block["type"]].issuperset(name for name in block if block[name])
        for block in blocks
        if block["type"] in _PLAIN_FIELDS
    )
    fields = {"thinking_blocks": thinking, "content_blocks": None if is_plain else blocks}
    return {name: value for name, value in fields.items() if value}


def _runs_at_provider(tool: Json) -> bool:
    """As far as the request shows. Of an unknown type, the reply shows the rest."""
    kind = tool.get("type") or "custom"
    return kind.startswith(_PROVIDER_TOOLS) or (
        not kind.startswith(_CLIENT_TOOLS) and reaches_a_service(tool)
    )


class Messages(Api):
    provider, route = "anthropic", "/v1/messages"
    framing, assembler = NamedEvents, MessageAssembler

    def rests_on_state(self, body: Json) -> bool:
        added = (
            part["tool"].get("definition") or {}
            for part in parts_of(body.get("messages"))
            if part.get("type") == "tool_addition"
        )
        return (
            any(body.get(name) for name in ("container", "mcp_servers"))
            or body.get("max_tokens") == 0  # it is sent to warm the provider's cache
            or any(map(_runs_at_provider, (*(body.get("tools") or ()), *added)))
            or names_a_file(body.get("messages"))
        )

    def translate(self, body: Json, model: str) -> MessagesTranslation:
        return MessagesTranslation(body, model)

    def has_reason(self, response: Json) -> bool:
        return bool(response.get("stop_reason"))

    def read_reply(self, response: Json) -> Reply:
        blocks, counts, reason = response["content"], response["usage"], response["stop_reason"]
        read, written = (
            counts.get(f"cache_{kind}_input_tokens") or 0 for kind in ("read", "creation")
        )
        # Anthropic's input_tokens leaves out what was read from its cache or written to it.
        usage = usage_of(
            counts["input_tokens"] + read + written, int(counts["output_tokens"]), read
        )
        usage["prompt_tokens_details"]["cache_write_tokens"] = written
        if thought := (counts.get("output_tokens_details") or {}).get("thinking_tokens"):
            usage["completion_tokens_details"] = {"reasoning_tokens": thought}
        thinking = [block for block in blocks if block["type"] in THINKING]
        return Reply(
            text="".join(block["text"] for block in blocks if block["type"] == "text"),
            reasoning="".join(block.get("thinking", "") for block in thinking) or None,
            tool_calls=[
                tool_call(block["id"], block["name"], _arguments(block))
                for block in blocks
                if block["type"] == "tool_use"
            ],
            usage=usage,
            finish_reason=_FINISH_REASONS.get(reason) or str(reason or "unknown"),
            message_fields=_carried(blocks) or None,
            raw=response,
        )

    def is_finished(self, response: Json) -> bool:
        return (
            response["stop_reason"] in _FINISH_REASONS
            and not (response.get(_INCOMPLETE) or response.get(_UNREAD))
            and not any(block["type"].endswith("_tool_use") for block in response["content"])
        )

    def render_reply(self, response: Json) -> bytes:
        return orjson.dumps({name: value for name, value in response.items() if name != EVENTS})

    def render_stream(self, response: Json, body: Json) -> Iterator[Json]:
        if EVENTS in response:
            yield from response[EVENTS]
            return
        ending = {name: response[name] for name in _STOP_FIELDS if name in response}
        begun = {**response, **dict.fromkeys(ending), "content": []}
        yield {"type": "message_start", "message": begun}
        for index, block in enumerate(response["content"]):
            start, pieces = _in_pieces(block)
            yield {"type": "content_block_start", "index": index, "content_block": start}
            for piece in pieces:
                yield {"type": "content_block_delta", "index": index, "delta": piece}
            yield {"type": "content_block_stop", "index": index}
        yield {"type": "message_delta", "delta": ending, "usage": response["usage"]}
        yield {"type": "message_stop"}

    def render_error(self, refusal: Refusal) -> Json:
        kind = super().render_error(refusal)["error"]["type"].replace("server_", "api_")
        kind = _ERROR_TYPES.get(refusal.status, kind)
        details = {"details": {"error_code": NO_THREAD}} if refusal.code == NO_THREAD else {}
        return {"type": "error", "error": {"type": kind, "message": str(refusal), **details}}


MESSAGES = Messages()
