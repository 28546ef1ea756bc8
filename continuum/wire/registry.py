"""The APIs that the transports, the server and the log reader know."""

from __future__ import annotations

from continuum.wire.api import Api
from continuum.wire.chat import CHAT, COMPLETIONS
from continuum.wire.messages import MESSAGES
from continuum.wire.responses import RESPONSES

APIS: list[Api] = [CHAT, COMPLETIONS, RESPONSES, MESSAGES]
"""The first that matches a path has it."""


def register(api: Api) -> None:
    APIS.insert(0, api)


def find(path: str) -> Api | None:
    return next((api for api in APIS if api.match(path)), None)
