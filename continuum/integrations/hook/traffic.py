"""Tells model calls from a process's other requests, by their heads wherever that is enough."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote, urlsplit

from continuum.ambient import is_handled

if TYPE_CHECKING:
    from continuum.session import Session
    from continuum.wire.api import Api

_HOSTS = (
    r"(.+\.)?api\.openai\.com|api\.anthropic\.com|generativelanguage\.googleapis\.com"
    r"|(.+-)?aiplatform(\..+)?\.googleapis\.com|(.+\.)?bedrock[\w-]*\..+\.(amazonaws\.com|api\.aws)"
    r"|.+\.(openai|cognitiveservices|ai)\.azure\.(com|us|cn)|.+\.api\.cognitive\.microsoft\.com"
    r"|openrouter\.ai|ollama\.com|router\.huggingface\.co|integrate\.api\.nvidia\.com"
    r"|api\.(groq|deepseek|cohere|voyageai|deepinfra|replicate|ai21)\.com|api\.together\.xyz"
    r"|api\.(mistral|x|together|fireworks|perplexity|cerebras|cohere|jina|sambanova|moonshot|z)\.ai"
    r"|dashscope[\w-]*\.aliyuncs\.com|api\.elevenlabs\.io"
)
_SDKS = r"^(Async)?(Azure|Bedrock)?(OpenAI|Anthropic|Groq)\w*/|google-genai-sdk/|^ollama-python/"
_VARIABLES = (
    r"(OPENAI|ANTHROPIC|AZURE|GEMINI|GOOGLE_GEMINI|GOOGLE_VERTEX|VERTEXAI|OLLAMA|OPENROUTER|GROQ"
    r"|MISTRAL|DEEPSEEK|LITELLM_PROXY)_(\w+_)?(BASE_URL|API_BASE)|AZURE_OPENAI_ENDPOINT|OLLAMA_HOST"
    r"|AWS_ENDPOINT_URL_BEDROCK\w*"
)
_OLLAMA_PORT = 11434

Origin = tuple[str, int]
Body = Callable[[], bytes | None]
"""Gives a request's body, if that is in memory anyway."""


class Head(NamedTuple):
    method: str
    url: str
    headers: Mapping[str, str]
    is_providers: bool = False
    """Whether its library knows that it goes to a provider."""

    @property
    def path(self) -> str:
        return unquote(urlsplit(self.url).path)


def _origin(url: str, default_port: int = 80) -> Origin:
    with suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"//{url}")
        port = parts.port or {"https": 443, "http": 80}.get(parts.scheme, default_port)
        host = (parts.hostname or "").rstrip(".")
        return "localhost" if host in ("127.0.0.1", "::1", "0.0.0.0") else host, port
    return "", 0


class Hook:
    """A session, which is made for the first model call, and the providers met so far."""

    def __init__(
        self,
        session: Session | Callable[[], Session],
        *,
        is_replay: bool = False,
        proxy: str | None = None,
        on_end: Callable[[], object] = tuple,
    ) -> None:
        self.is_replay, self.on_end = is_replay, on_end
        self._session, self._lock = session, threading.RLock()
        self._proxy = _origin(proxy) if proxy else None
        self._providers: set[Origin] = set()

    @property
    def session(self) -> Session:
        if callable(self._session):
            with self._lock:
                if callable(self._session):
                    self._session = self._session()
        return self._session

    def api_of(self, head: Head, body: Body) -> Api | None:
        """None for what is to be left alone."""
        is_taken = is_handled.get() or _origin(head.url) == self._proxy
        return None if is_taken else self._find(head, body)

    def guard(self, head: Head, body: Body) -> None:
        """For a request that is about to be sent as it is. Raises if a replay would spend."""
        if not self.is_replay and (callable(self._session) or not self._session.replays()):
            return
        if _origin(head.url) != self._proxy and (
            self._is_providers(head) or self._find(head, body)
        ):
            from continuum.wrap.errors import not_replayable

            raise not_replayable(f"{head.method} {head.path}")

    def _find(self, head: Head, body: Body) -> Api | None:
        if head.method != "POST":
            return None
        from continuum.wire import registry

        if (api := registry.find(head.path)) is None:
            return None
        # Many services have a /messages or a /responses. Theirs name no model.
        is_telling = "{" in api.route or api.route == "/chat/completions"
        if not (is_telling or self._is_providers(head) or _names_model(body())):
            return None
        self._providers.add(_origin(head.url))
        return api

    def _is_providers(self, head: Head) -> bool:
        host, port = origin = _origin(head.url)
        named = (
            _origin(value, _OLLAMA_PORT)
            for name, value in os.environ.copy().items()
            if value and re.fullmatch(_VARIABLES, name)
        )
        return bool(
            head.is_providers
            or origin in self._providers
            or port == _OLLAMA_PORT
            or re.fullmatch(_HOSTS, host)
            or re.search(_SDKS, head.headers.get("user-agent", ""))
            or origin in named
        )


def _names_model(body: bytes | None) -> bool:
    import orjson

    with suppress(ValueError, LookupError, TypeError):
        return isinstance(orjson.loads(body or b"")["model"], str)
    return False
