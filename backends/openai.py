"""The `openai:` backend: OpenAI, and servers that speak its API."""

from __future__ import annotations

import os
from collections.abc import Mapping
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from continuum.backends.remote import RemoteBackend
from continuum.calls import Request, has_seed
from continuum.errors import BackendError
from continuum.extras import require
from continuum.protocols import Context, Events
from continuum.wire.api import Api, Json
from continuum.wire.chat import CHAT, COMPLETIONS
from continuum.wire.schemas import subschemas

if TYPE_CHECKING:
    import httpx2

OPENAI_URL = "https://api.openai.com/v1"


class OpenAIBackend(RemoteBackend):
    """Chat completions, and text completions for `generate`.

    With no `base_url` it reads OPENAI_BASE_URL and OPENAI_API_KEY; a server that is named here is
    sent only the key that is given here. Change `version` when the weights behind a name change.
    Replies are streamed from the server unless `streams` is False, which lets a call be cancelled
    and a fan-out start sooner.
    """

    _api = CHAT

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
        streams: bool = True,
    ) -> None:
        self._reads_environment, self._streams = base_url is None, streams
        url = os.environ.get("OPENAI_BASE_URL") or OPENAI_URL if base_url is None else base_url
        super().__init__(url, api_key, timeout, max_retries, max_concurrency, headers, version)

    def submit(self, request: Request, context: Context) -> Events:
        api, body = CHAT if request.prompt is None else COMPLETIONS, _body(request)
        if type(top := body.get("logprobs")) is int and api is CHAT:
            body |= {"logprobs": True, "top_logprobs": top}
        elif top is True and api is COMPLETIONS:
            body["logprobs"] = body.pop("top_logprobs", 0)
        if context.format_class:
            body["response_format"] = _strict(body["response_format"], context.format_class)
        if self._streams:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        if request.draw is not None and has_seed(body):
            mixed = sha256(ascii((body["seed"], request.draw)).encode()).digest()
            body["seed"] = int.from_bytes(mixed[:4]) >> 1
        return self._events(api, body, self._plan(api, body, context, _body), context.cancellation)

    def _rests_on_state(self, body: Json) -> bool:
        return CHAT.rests_on_state(body)

    def _connect(self) -> Any:
        require("the openai backend", "openai")
        import openai

        key = self._api_key or (os.environ.get("OPENAI_API_KEY") if self._reads_environment else "")
        if not key and self._base_url.rstrip("/") == OPENAI_URL:
            raise BackendError("OpenAI needs an API key: set OPENAI_API_KEY, or pass api_key")
        return openai.OpenAI(
            base_url=self._base_url,
            api_key=key or "no-key-was-given",
            timeout=self.timeout,
            max_retries=self.max_retries,
            default_headers=self._headers,
        )

    def _post(self, client: Any, api: Api, body: Json) -> httpx2.Response:
        from openai import Stream

        # Not `create`: every field is to go as it is, also those that the SDK has not heard of.
        # A `Stream` holds the response unread, whether the SDK is built on httpx or on httpx2.
        stream = client.post(
            api.route,
            body=body,
            cast_to=object,
            stream=True,
            stream_cls=Stream[object],
            options={"security": {"bearer_auth": True}},
        )
        response: httpx2.Response = stream.response
        return response


def _body(request: Request) -> Json:
    body: Json = {**request.options, "model": request.model}
    if request.prompt is None:
        return body | {"messages": [*map(_message, request.messages)]}
    return body | {"prompt": request.prompt}


def _message(message: Json) -> Json:
    """Without Anthropic's blocks, and with the reasoning under the one name that it came by."""
    unsent = ["thinking_blocks", "content_blocks"]
    if message.get("reasoning"):
        unsent.append("reasoning_content")
    return {name: value for name, value in message.items() if name not in unsent}


def _strict(wanted: Json, model: Any) -> Json:
    """As the SDK's `parse` sends a class, unless it has a dict, which strict mode refuses."""
    require("the openai backend", "openai")
    import openai

    schema = openai.pydantic_function_tool(model)["function"]["parameters"]
    if any(each.get("additionalProperties") for each in subschemas(schema)):
        return wanted
    return wanted | {"json_schema": wanted["json_schema"] | {"schema": schema, "strict": True}}
