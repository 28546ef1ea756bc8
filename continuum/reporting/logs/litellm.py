"""LiteLLM's standard logging payloads, and the rows of its proxy's spend logs."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterable
from contextlib import suppress

from continuum.reporting.logs.bodies import prompt_tokens, read_body
from continuum.reporting.logs.reader import Logged, Reader, given, parsed, seconds
from continuum.wire.api import Json

_TEXT_CALLS = re.compile("completion|responses$|messages$|generate_content|pass_?through")
_NO_OPTIONS = ("max_retries", "extra_body", "acompletion", "litellm_metadata", "metadata")


class LiteLLM(Reader):
    name = "LiteLLM's logging payloads"

    def claims(self, entry: Json) -> bool:
        return bool(entry.keys() & {"call_type", "model_parameters", "standard_logging_object"})

    def read(self, entry: Json) -> Iterable[Logged]:
        entry = entry.get("standard_logging_object") or entry
        kind = entry.get("call_type") or "completion"
        if not _TEXT_CALLS.search(kind):
            return self.skip("requests that ask for no text, such as embeddings")
        if entry.get("status") == "failure":
            return self.skip("requests that failed")
        body = parsed(entry.get("proxy_server_request")) or _body(entry, kind)
        prompt = str(body.get("messages") or body.get("input") or body.get("contents") or "")
        if not prompt or "redacted-by-litellm" in prompt:
            return self.skip("requests whose messages were not logged")
        if "litellm_truncated" in prompt:
            self.reading.notes["Counted as logged, though LiteLLM cut their text short"] += 1
        known: Json = {
            "model": entry.get("model"),
            "time": seconds(entry.get("startTime") or entry.get("start_time")),
            "prompt_tokens": prompt_tokens(entry),
        }
        if parent := body.get("previous_response_id"):
            body = body | {"previous_response_id": _providers_id(parent)}
        if isinstance(response := entry.get("response"), dict) and response.get("id"):
            response = response | {"id": _providers_id(response["id"])}
        return [read_body(given(body, *_NO_OPTIONS), self.reading, response, **known)]


def _providers_id(id: str) -> str:
    """LiteLLM wraps a response's id in one of its own, and logs now the one, now the other."""
    with suppress(ValueError):
        if (text := base64.b64decode(id.removeprefix("resp_")).decode()).startswith("litellm:"):
            return text.rpartition("response_id:")[2]
    return id


def _body(entry: Json, kind: str) -> Json:
    options = entry.get("model_parameters") or entry.get("optional_params") or {}
    messages = entry.get("messages")
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not messages:
        return {}
    if messages[0].get("role") == "system" and options.get("system"):
        # The parameters may be those for the provider, which repeat the system prompt.
        options = given(options, "system")
    if not kind.endswith("responses"):
        return given(options, "input", "contents") | {"messages": messages}
    if messages[0] == {"role": "system", "content": options.get("instructions")}:
        messages = messages[1:]
    return given(options, "messages") | {"input": messages}
