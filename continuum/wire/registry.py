"""The APIs that the transports, the server and the log reader know."""

from __future__ import annotations

from continuum.wire.api import Api
from continuum.wire.bedrock import INVOKE_ANY, INVOKE_MESSAGES
from continuum.wire.chat import CHAT, COMPLETIONS
from continuum.wire.converse import CONVERSE
from continuum.wire.embeddings import EMBEDDINGS
from continuum.wire.gemini import GEMINI
from continuum.wire.messages import MESSAGES
from continuum.wire.ollama import OLLAMA_CHAT, OLLAMA_GENERATE
from continuum.wire.responses import RESPONSES
from continuum.wire.vertex import VERTEX_MESSAGES, VERTEX_MISTRAL

APIS: list[Api] = [
    *EMBEDDINGS,
    *(CHAT, COMPLETIONS, RESPONSES, MESSAGES),
    *(GEMINI, VERTEX_MESSAGES, VERTEX_MISTRAL),
    *(CONVERSE, INVOKE_MESSAGES, INVOKE_ANY),
    *(OLLAMA_CHAT, OLLAMA_GENERATE),
]
"""The first that matches a path has it."""


def register(api: Api) -> None:
    APIS.insert(0, api)


def find(path: str) -> Api | None:
    return next((api for api in APIS if api.match(path)), None)
