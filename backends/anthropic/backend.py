"""Sends OpenAI-style calls to the Messages API, with cache breakpoints."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from continuum.backends.anthropic.translate import translate
from continuum.backends.remote import RemoteBackend
from continuum.calls import Request
from continuum.errors import BackendError
from continuum.extras import require
from continuum.protocols import Context, Events
from continuum.wire.api import MALFORMED, Api, Json
from continuum.wire.messages import MESSAGES
from continuum.wire.schemas import subschemas

if TYPE_CHECKING:
    import httpx2

ANTHROPIC_URL = "https://api.anthropic.com"
_REFUSED_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_REFUSED_KEYWORDS |= {"minLength", "maxLength", "maxItems", "uniqueItems", "oneOf"}


class AnthropicBackend(RemoteBackend):
    """With no `base_url` it reads ANTHROPIC_BASE_URL, and the SDK finds the credentials.

    A breakpoint can only follow a whole block, so a text whose start will come again is sent as
    two blocks, cut at a line break. With `split_text=False` blocks go as they were given.
    """

    _api = MESSAGES
    least_reply_tokens = 0

    def __init__(
        self,
        base_url: str | None = None,
        api_key: str | None = None,
        *,
        timeout: float = 600,
        max_retries: int = 2,
        max_concurrency: int = 32,
        headers: Mapping[str, str] | None = None,
        version: str = "",
        split_text: bool = True,
    ) -> None:
        self._reads_environment = base_url is None
        url = (
            os.environ.get("ANTHROPIC_BASE_URL") or ANTHROPIC_URL if base_url is None else base_url
        )
        super().__init__(
            url, api_key, timeout, max_retries, max_concurrency, headers, version, split_text
        )

    def submit(self, request: Request, context: Context) -> Events:
        body = translate(request)
        goes_on = "tools" in body or len(body["messages"]) > 1
        plan = self._plan(MESSAGES, body, context, translate, goes_on)
        if "response_format" in request.options and "format" in body.get("output_config", ()):
            wanted = body["output_config"]["format"]
            wanted["schema"] = _accepted(wanted["schema"], context.format_class)
        body["stream"] = body["max_tokens"] != 0  # Anthropic does not stream an empty reply
        return self._events(MESSAGES, body, plan, context.cancellation)

    def _rests_on_state(self, body: Json) -> bool:
        tools = [tool for tool in body.get("tools", ()) if "function" not in tool]
        return MESSAGES.rests_on_state(body | {"tools": tools})

    def _connect(self) -> Any:
        require("the anthropic backend", "anthropic")
        import anthropic

        key = self._api_key or (None if self._reads_environment else "no-key-was-given")
        client = anthropic.Anthropic(
            base_url=self._base_url,
            api_key=key,
            timeout=self.timeout,
            max_retries=self.max_retries,
            default_headers=self._headers,
        )
        if key:
            client.auth_token = None  # older SDKs would send the environment's beside it
        if not (client.api_key or client.auth_token or getattr(client, "credentials", None)):
            raise BackendError("Anthropic needs an API key: set ANTHROPIC_API_KEY, or pass api_key")
        return client

    def _post(self, client: Any, api: Api, body: Json) -> httpx2.Response:
        call = client.messages.with_streaming_response.create(
            model=body["model"],
            max_tokens=body["max_tokens"],
            messages=[],
            stream=True,
            extra_body=body,
        )
        response: httpx2.Response = call.__enter__().http_response
        return response


def _accepted(schema: Json, model: Any) -> Json:
    """As the SDK's `parse` sends a class: bounds move into the descriptions."""
    if model or any(each.keys() & _REFUSED_KEYWORDS for each in subschemas(schema)):
        require("the anthropic backend", "anthropic")
        import anthropic

        with suppress(*MALFORMED):  # the provider's own error will name the cause
            return anthropic.transform_schema(model or schema)
    return schema
