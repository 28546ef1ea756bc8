"""OpenAI's Responses."""

from __future__ import annotations

from collections.abc import Iterator

import orjson

from continuum.calls import Delta, Reply, usage_of
from continuum.wire.api import Api, Json, StreamError
from continuum.wire.items import item_events
from continuum.wire.parts import names_a_file, tool_call
from continuum.wire.served.responses import ResponsesTranslation
from continuum.wire.sse import NamedEvents
from continuum.wire.tools import reaches_a_service

_STATE_FIELDS = ("conversation", "background", "prompt")
"""Not `previous_response_id`. A response never changes, and a new one has a new id, so the id in a
child's key stands for all that came before."""
_CLIENT_TOOLS = (
    *("function", "custom", "namespace", "local_shell", "apply_patch"),
    *("computer", "computer_use_preview"),
)
_PROVIDER_TOOLS = (
    *("web_search", "file_search", "code_interpreter", "image_generation", "mcp", "shell"),
    *("tool_search", "programmatic_tool_calling", "clock", "x_search", "openrouter:"),
)
_LIMITS = ("max_output_tokens", "max_tokens", "content_filter")
"""The reasons for an incomplete response that asking again would not change."""


class ResponseAssembler:
    """The last event holds the whole response. No backend uses it, so it makes no deltas."""

    def __init__(self) -> None:
        self.response: Json = {}
        self.has_ended = False
        self._items: list[Json] = []

    def push(self, data: str) -> Delta:
        news = orjson.loads(data)
        match news["type"]:
            case "error" | "response.failed":
                raise StreamError(news)
            case "response.output_item.done":
                self._items.append(news["item"])
            case "response.completed" | "response.incomplete":
                self.response, self.has_ended = news["response"], True
                self.response["output"] = self.response.get("output") or self._items
        return Delta()


def _runs_at_client(tool: Json) -> bool:
    is_local = (tool.get("environment") or {}) == {"type": "local"}
    if tool.get("type") in _CLIENT_TOOLS or tool.get("execution") == "client" or is_local:
        return True
    is_hosted = str(tool.get("type")).startswith(_PROVIDER_TOOLS) or tool.get("execution")
    return not is_hosted and not reaches_a_service(tool)


def _declared(holder: Json) -> list[Json]:
    """The tools of a request, or those that an item of its input adds."""
    tools = holder.get("tools") or []
    if isinstance(tools, dict):  # an update of the configuration
        return [*(tools.get("add") or ()), *(tools.get("replace") or ())]
    return [] if holder.get("type") == "mcp_list_tools" else tools


def _was_run_by_provider(item: Json) -> bool:
    """A call for the client has a `call_id` to answer to, and its output is not in the reply."""
    kind = item["type"]
    return kind.endswith("_output") or (kind.endswith("_call") and not item.get("call_id"))


class Responses(Api):
    provider, route, prompt_field = "openai", "/responses", "input"
    framing, assembler = NamedEvents, ResponseAssembler

    def rests_on_state(self, body: Json) -> bool:
        items = body["input"] if isinstance(body.get("input"), list) else ()
        tools = (tool for holder in (body, *items) for tool in _declared(holder))
        return (
            any(body.get(name) for name in _STATE_FIELDS)
            or bool((body.get("prompt_cache_options") or {}).get("prewarm"))
            or any(not _runs_at_client(tool) for tool in tools)
            or any(item.get("type") == "item_reference" or item.keys() == {"id"} for item in items)
            or names_a_file(items)
        )

    def translate(self, body: Json, model: str) -> ResponsesTranslation:
        return ResponsesTranslation(body)

    def error_event(self, error: Json) -> Json:
        """The API has the fields at the top, and its SDKs raise only on those in `error`."""
        fields = error["error"] if isinstance(error["error"], dict) else {}
        return {**fields, **error, "type": "error"}

    def read_reply(self, response: Json) -> Reply:
        if response.get("error") or response["status"] not in ("completed", "incomplete"):
            raise ValueError(f"the response is {response['status']}")
        items, counts = response["output"], response.get("usage") or {}
        parts = [
            p for item in items for name in ("summary", "content") for p in item.get(name) or ()
        ]
        calls = [
            tool_call(item["call_id"], item["name"], item["arguments"])
            if item["type"] == "function_call"
            else item
            for item in items
            if item["type"].endswith("_call")
        ]
        cached = (counts.get("input_tokens_details") or {}).get("cached_tokens") or 0
        ended = "tool_calls" if calls else "stop"
        return Reply(
            text="".join(part["text"] for part in parts if part["type"] == "output_text"),
            reasoning="".join(
                p["text"] for p in parts if p["type"] in ("summary_text", "reasoning_text")
            )
            or None,
            tool_calls=calls,
            usage=usage_of(
                counts.get("input_tokens") or 0, counts.get("output_tokens") or 0, cached
            ),
            finish_reason="length" if response["status"] == "incomplete" else ended,
            raw=response,
        )

    def has_read_prompt(self, chunk: bytes) -> bool:
        return b"response.output" in chunk  # `response.created` comes before

    def is_finished(self, response: Json) -> bool:
        reason = (response.get("incomplete_details") or {}).get("reason")
        has_ended = response["status"] == "completed" or reason in _LIMITS
        return has_ended and not any(map(_was_run_by_provider, response["output"]))

    def render_stream(self, response: Json, body: Json) -> Iterator[Json]:
        begun: Json = {
            "response": {**response, "status": "in_progress", "output": [], "usage": None}
        }
        events = [("created", begun), ("in_progress", begun)]
        for index, item in enumerate(response["output"]):
            events += item_events(item, index)
        events.append((response["status"], {"response": response}))
        for number, (name, fields) in enumerate(events):
            yield {"type": f"response.{name}", "sequence_number": number, **fields}


RESPONSES = Responses()
