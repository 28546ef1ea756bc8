"""ShareGPT's conversations. Each reply stands for the request that it answered."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from continuum.errors import InvalidRequest
from continuum.reporting.logs import messages, responses
from continuum.reporting.logs.reader import (
    Logged,
    Reader,
    as_text,
    call_of,
    join_replies,
    parsed,
    result_of,
)
from continuum.wire.api import Json

_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function_response", "function"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    "system": "system",
}


def _turns(entry: Json) -> Any:
    return entry.get("conversations", entry.get("conversation", entry.get("items")))


def _message(turn: Json) -> Json:
    speaker = turn["from"] if "from" in turn else turn["role"]
    said = turn["value"] if "value" in turn else turn["content"]
    match role := _ROLES.get(speaker.strip().lower()):
        case None:
            raise InvalidRequest(f"a turn is from {speaker!r:.40}, not one of {', '.join(_ROLES)}")
        case "tool":
            return result_of(None, as_text(said))
        case "call":
            asked = each if isinstance(each := parsed(said), list) else [each]
            calls = [call_of(None, call["name"], call.get("arguments")) for call in asked]
            return {"role": "assistant", "content": "", "tool_calls": calls}
    calls = turn.get("tool_calls") or []
    return {"role": role, "content": said} | ({"tool_calls": calls} if calls else {})


class ShareGPT(Reader):
    name = "ShareGPT"

    def claims(self, entry: Json) -> bool:
        match _turns(entry):
            case [{"from": _} | {"role": _}, *_]:
                return "messages" not in entry
        return entry.get("conversations") == []

    def read(self, entry: Json) -> Iterator[Logged]:
        turns = join_replies(map(_message, _turns(entry)))
        if not turns:
            self.skip("empty conversations")
            return
        if (system := entry.get("system")) and turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": system})
        tools = parsed(entry.get("tools") or [])
        tools = [responses.read_tool(messages.read_tool(tool)) for tool in tools]
        options, model = {"tools": tools} if tools else {}, entry.get("model") or ""
        for end, turn in enumerate(turns):
            if turn["role"] == "assistant" and end:
                yield Logged(turns[:end], options, model)
            elif turn["role"] == "assistant":
                self.skip("replies that open a conversation, and so have no prompt")
        if turns[-1]["role"] != "assistant":
            yield Logged(turns, options, model)
