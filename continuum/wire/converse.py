"""Bedrock's Converse and ConverseStream."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Iterator

import orjson

from continuum.calls import Delta, Reply, usage_of
from continuum.wire.api import Asked, Json
from continuum.wire.bedrock import Bedrock
from continuum.wire.eventstream import read_frame
from continuum.wire.parts import tool_call

_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "guardrail_intervened": "content_filter",
    "content_filtered": "content_filter",
}
_STOP_FIELDS = ("stopReason", "additionalModelResponseFields")


class BlockAssembler:
    def __init__(self) -> None:
        self.response: Json = {"output": {"message": {}}}
        self.has_ended = False
        self._blocks: dict[int, Json] = {}

    def push(self, data: bytes) -> Delta:
        kind, news = read_frame(data)
        message = self.response["output"]["message"]
        match kind:
            case "messageStart":
                message.update(news)
            case "contentBlockStart":
                self._blocks[news["contentBlockIndex"]] = news["start"]
            case "contentBlockDelta":
                _extend(self._blocks.setdefault(news["contentBlockIndex"], {}), news["delta"])
            case "messageStop" | "metadata":
                self.response.update(news)
        if self.response.keys() >= {"stopReason", "usage"}:
            message["content"] = [_whole(block) for _, block in sorted(self._blocks.items())]
            self.has_ended = True
        return Delta()


def _extend(block: Json, delta: Json) -> None:
    ((kind, piece),) = delta.items()
    if kind == "text":
        block["text"] = block.get("text", "") + piece
    elif kind == "citation":
        block.setdefault("citations", []).append(piece)
    elif kind in ("toolUse", "reasoningContent"):
        held = block.setdefault(kind, {})
        for name, more in piece.items():
            if name == "redactedContent":
                joined = base64.b64decode(held.get(name, "")) + base64.b64decode(more)
                held[name] = base64.b64encode(joined).decode()
            else:
                held[name] = held.get(name, "") + more
    else:
        raise ValueError(f"a delta of the unknown type {kind!r}")


def _whole(block: Json) -> Json:
    if call := block.get("toolUse"):
        return {"toolUse": call | {"input": orjson.loads(call.get("input") or "{}")}}
    if (thought := block.get("reasoningContent")) and "redactedContent" not in thought:
        return {"reasoningContent": {"reasoningText": {"text": "", **thought}}}
    if cited := block.get("citations"):
        content = [{"text": block.get("text", "")}]
        return {"citationsContent": {"content": content, "citations": cited}}
    return block


def _in_pieces(block: Json) -> tuple[Json | None, list[Json]]:
    """How a block starts, if it has a start, and its deltas."""
    ((kind, value),) = block.items()
    match kind:
        case "text":
            return None, [block]
        case "toolUse":
            start = {name: field for name, field in value.items() if name != "input"}
            return {kind: start}, [{kind: {"input": orjson.dumps(value["input"]).decode()}}]
        case "reasoningContent":
            fields = value.get("reasoningText", value)
            order = ("text", "signature", "redactedContent")
            return None, [{kind: {name: fields[name]}} for name in order if name in fields]
        case "citationsContent":
            return None, [*value["content"], *({"citation": c} for c in value["citations"])]
    raise ValueError(f"a block of the unknown type {kind!r}")


class Converse(Bedrock):
    route, other_routes = "/model/{model}/converse", ("/model/{model}/converse-stream",)
    assembler = BlockAssembler
    sampling_fields = ("inferenceConfig", "additionalModelRequestFields")

    def read_request(self, url: str, headers: Iterable[tuple[str, str]], body: Json) -> Asked:
        asked = super().read_request(url, headers, body)
        if ":prompt/" in asked.model:
            raise ValueError("the prompt is one that the provider keeps")
        return asked

    def has_reason(self, response: Json) -> bool:
        return "stopReason" in response

    def is_finished(self, response: Json) -> bool:
        return response["stopReason"] in _FINISH_REASONS

    def read_reply(self, response: Json) -> Reply:
        blocks, counts = response["output"]["message"]["content"], response["usage"]
        deltas = [delta for block in blocks for delta in _in_pieces(block)[1]]
        read, written = (counts.get(f"cache{kind}InputTokens", 0) for kind in ("Read", "Write"))
        usage = usage_of(counts["inputTokens"] + read + written, counts["outputTokens"], read)
        usage["prompt_tokens_details"]["cache_write_tokens"] = written
        return Reply(
            text="".join(delta.get("text", "") for delta in deltas),
            reasoning="".join(d.get("reasoningContent", {}).get("text", "") for d in deltas)
            or None,
            tool_calls=[
                tool_call(call["toolUseId"], call["name"], orjson.dumps(call["input"]).decode())
                for block in blocks
                if (call := block.get("toolUse"))
            ],
            usage=usage,
            finish_reason=_FINISH_REASONS.get(reason := str(response["stopReason"]), reason),
            raw=response,
        )

    def render_stream(self, response: Json, body: Json) -> Iterator[Json]:
        rest = dict(response)
        message = rest.pop("output")["message"]
        yield {"messageStart": {"role": message.get("role", "assistant")}}
        for index, block in enumerate(message["content"]):
            (start, deltas), where = _in_pieces(block), {"contentBlockIndex": index}
            if start:
                yield {"contentBlockStart": {"start": start, **where}}
            for delta in deltas:
                yield {"contentBlockDelta": {"delta": delta, **where}}
            yield {"contentBlockStop": where}
        yield {"messageStop": {name: rest.pop(name) for name in _STOP_FIELDS if name in rest}}
        yield {"metadata": rest}


CONVERSE = Converse()
