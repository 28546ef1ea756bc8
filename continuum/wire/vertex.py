"""Other makers' models at Vertex, which takes each maker's own body at `rawPredict`."""

from __future__ import annotations

import re

from continuum.wire.api import Json
from continuum.wire.chat import Chat
from continuum.wire.messages import Messages


class VertexMessages(Messages):
    route = "/publishers/anthropic/models/{model}:rawPredict"
    other_routes = ("/publishers/anthropic/models/{model}:streamRawPredict",)

    def match(self, path: str) -> re.Match[str] | None:
        found = super().match(path)
        return None if found and found["model"] == "count-tokens" else found


class VertexMistral(Chat):
    provider, route = "mistral", "/publishers/mistralai/models/{model}:rawPredict"
    other_routes = ("/publishers/mistralai/models/{model}:streamRawPredict",)

    def with_usage(self, body: Json) -> None:
        """Its streams count tokens unasked."""


VERTEX_MESSAGES, VERTEX_MISTRAL = VertexMessages(), VertexMistral()
