"""Anthropic's Messages."""

from __future__ import annotations

from collections.abc import Iterator

import orjson

from continuum.calls import Delta, Reply, usage_of
from continuum.wire.api import Api, Json, Refusal, StreamError
from continuum.wire.parts import names_a_file, tool_call
from continuum.wire.sse import NamedEvents

_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "tool_use": "tool_calls",
    "refusal": "content_filter",
}
_CLIENT_TOOLS = ("custom", "bash_", "text_editor_", "computer_", "memory_")
_STOP_FIELDS = ("stop_reason", "stop_sequence", "stop_details", "container")
_INCOMPLETE = "incomplete_content"
THINKING = ("thinking", "redacted_thinking")


class MessageAssembler:
    def __init__(self) -> None:
        self.response: Json = {}
        self.has_ended = False
        self._inputs: dict[int, str] = {}
        self._call_numbers: dict[int, int] = {}

    def push(self, data: str) -> Delta:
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
                self.has_ended = True
        return Delta()

    def _start(self, index: int, block: Json) -> Delta:
        self.response["content"].append(block)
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
            case "text_delta" | "thinking_delta":
                for name, text in piece.items():
                    block[name] = (block.get(name) or "") + text if isinstance(text, str) else text
                return Delta(piece.get("text", ""), piece.get("thinking", ""))
            case other:
                raise ValueError(f"a delta of the unknown type {other!r}")
        return Delta()

    def _stop(self, index: int) -> Delta:
        block = self.response["content"][index]
        if text := self._inputs.pop(index, ""):
            block["input"] = orjson.loads(text)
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
    return block, []


class Messages(Api):
    provider, route = "anthropic", "/v1/messages"
    framing, assembler = NamedEvents, MessageAssembler

    def rests_on_state(self, body: Json) -> bool:
        kinds = (tool.get("type") or "custom" for tool in body.get("tools") or ())
        return (
            any(body.get(name) for name in ("container", "mcp_servers", "diagnostics"))
            or body.get("max_tokens") == 0  # it is sent to warm the provider's cache
            or not all(kind.startswith(_CLIENT_TOOLS) for kind in kinds)
            or names_a_file(body.get("messages"))
        )

    def read_reply(self, response: Json) -> Reply:
        blocks, counts, reason = response["content"], response["usage"], response["stop_reason"]
        if not reason:
            raise ValueError("the message has no stop_reason")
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
            finish_reason=_FINISH_REASONS.get(reason) or str(reason),
            message_fields={"thinking_blocks": thinking} if thinking else None,
            raw=response,
        )

    def is_finished(self, response: Json) -> bool:
        return response["stop_reason"] in _FINISH_REASONS and not response.get(_INCOMPLETE)

    def render_stream(self, response: Json, body: Json) -> Iterator[Json]:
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
        return {"type": "error", "error": {"type": kind, "message": str(refusal)}}


MESSAGES = Messages()
