"""Ollama's own chat and generate."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import orjson

from continuum.calls import Delta, Reply, usage_of
from continuum.wire.api import Api, Asked, Json, Refusal, StreamError
from continuum.wire.ndjson import Lines
from continuum.wire.parts import CallNumbers, tool_call

_PIECES = ("response", "thinking", "content", "tool_calls", "images", "logprobs")


def _join(whole: Json, piece: Json) -> None:
    for name, value in piece.items():
        if name == "message":
            _join(whole.setdefault(name, {}), value)
        elif name in _PIECES and whole.get(name):
            whole[name] += value or whole[name][:0]
        else:
            whole[name] = value


def _numbered(message: Json, numbers: CallNumbers) -> Json:
    if calls := message.get("tool_calls"):
        message = message | {"tool_calls": list(map(numbers.put_in, calls))}
    return numbers.put_in(message, "tool_call_id")


class LineAssembler:
    def __init__(self) -> None:
        self.response: Json = {}
        self.has_ended = False

    def push(self, data: bytes) -> Delta:
        line = orjson.loads(data)
        if line.get("error"):
            raise StreamError(line)
        _join(self.response, line)
        self.has_ended = line["done"]
        return Delta()


class OllamaChat(Api):
    provider, route = "ollama", "/api/chat"
    framing, assembler = Lines, LineAssembler
    sampling_fields = ("options",)
    unkeyed = frozenset({"keep_alive"})

    def read_request(self, url: str, headers: Iterable[tuple[str, str]], body: Json) -> Asked:
        if self.kind == "messages":
            numbers = CallNumbers()
            body = body | {"messages": [_numbered(one, numbers) for one in body["messages"]]}
        return super().read_request(url, headers, body)

    def streams(self, url: str, body: Json) -> bool:
        return body.get("stream") is not False

    def rests_on_state(self, body: Json) -> bool:
        """With no prompt it loads or unloads the model. With no model it is not for Ollama."""
        return not (body.get(self.prompt_field) and body.get("model"))

    def read_reply(self, response: Json) -> Reply:
        reason = response.get("done_reason", "stop")
        if response.get("error") or not response["done"] or reason not in ("stop", "length"):
            raise ValueError("the response is not done")
        said = response["message"] if self.kind == "messages" else response
        calls = [
            tool_call(
                call.get("id") or f"call_{number}",
                call["function"]["name"],
                orjson.dumps(call["function"].get("arguments") or {}).decode(),
            )
            for number, call in enumerate(said.get("tool_calls") or ())
        ]
        return Reply(
            text=said.get("content") or said.get("response") or "",
            reasoning=said.get("thinking") or None,
            tool_calls=calls,
            usage=usage_of(response.get("prompt_eval_count") or 0, response.get("eval_count") or 0),
            finish_reason="tool_calls" if calls and reason == "stop" else reason,
            raw=response,
        )

    def render_stream(self, response: Json, body: Json) -> Iterator[Json]:
        """As Ollama sends them: thinking, text and calls apart, and then the counts."""
        head: Json = {n: response[n] for n in ("model", "created_at") if n in response}
        is_chat = self.kind == "messages"
        said = response["message"] if is_chat else response
        empty = {"role": said.get("role"), "content": ""} if is_chat else {"response": ""}
        names = ("thinking", "content", "response", "tool_calls")
        for name in filter(said.get, names):
            piece = empty | {name: said[name]}
            yield {**head, **({"message": piece} if is_chat else piece), "done": False}
        rest = {name: value for name, value in said.items() if name not in names} | empty
        yield response | {"message": rest} if is_chat else rest

    def render_error(self, refusal: Refusal) -> Json:
        return {"error": str(refusal)}


class OllamaGenerate(OllamaChat):
    route, kind, prompt_field = "/api/generate", "prompt", "prompt"


OLLAMA_CHAT, OLLAMA_GENERATE = OllamaChat(), OllamaGenerate()
