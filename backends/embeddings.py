"""The embedders: an OpenAI-compatible endpoint, a sentence-transformers model, or a function."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from continuum.concurrency import ForkSafe
from continuum.errors import BackendError, InvalidRequest
from continuum.extras import require
from continuum.keys import digest
from continuum.sizes import check_count
from continuum.tiers.semantic.embeddings import (
    CallableEmbeddings,
    EmbeddingProvider,
    SentenceTransformerEmbeddings,
    pooled,
)
from continuum.wire.endpoints import endpoint_identity

if TYPE_CHECKING:
    from continuum.tiers.semantic.embeddings import Vectors

__all__ = ["CallableEmbeddings", "OpenAIEmbeddings", "SentenceTransformerEmbeddings"]

OPENAI_URL = "https://api.openai.com/v1"
_BATCH = 128


class OpenAIEmbeddings(ForkSafe, EmbeddingProvider):
    """With no `base_url` it reads OPENAI_BASE_URL and OPENAI_API_KEY.

    A server that is named here is sent only the key that is given here. Some servers cut a long
    text without a word, so one of over `max_chars` is sent in pieces, and gets their mean. Change
    `version` when the weights behind a name change.
    """

    def __init__(
        self,
        model: str = "text-embedding-3-small",
        base_url: str | None = None,
        api_key: str | None = None,
        *,
        dimensions: int | None = None,
        max_chars: int = 1000,
        timeout: float = 10,
        version: str = "",
    ) -> None:
        require("OpenAIEmbeddings", "openai")
        super().__init__()
        self._reads_environment = base_url is None
        url = os.environ.get("OPENAI_BASE_URL") or OPENAI_URL if base_url is None else base_url
        if not isinstance(url, str) or not url.startswith(("http://", "https://")):
            raise InvalidRequest("base_url must start with http:// or https://")
        if type(timeout) not in (int, float) or not 0 < timeout < 1e9:
            raise InvalidRequest(f"timeout must be a positive number of seconds, not {timeout!r}")
        self._url, self._api_key, self._timeout = url, api_key, timeout
        self._max_chars = check_count(max_chars, "max_chars")
        self._options: dict[str, Any] = {"model": model, "encoding_format": "float"}
        if dimensions is not None:
            self._options["dimensions"] = check_count(dimensions, "dimensions")
        settings = digest(endpoint_identity(url, model), ascii([dimensions, max_chars, version]))
        self.identity = f"openai:{settings.hex()[:16]}"
        self.after_fork()

    def after_fork(self) -> None:
        self._client: Any = None

    def embed(self, texts: Sequence[str]) -> Vectors:
        size = self._max_chars
        pieces = [[text[i : i + size] for i in range(0, len(text) or 1, size)] for text in texts]
        return pooled(pieces, self._request)

    def _request(self, texts: list[str]) -> list[list[float]]:
        import openai

        with self.lock:
            client = self._client = self._client or self._connect()
        vectors = []
        for start in range(0, len(texts), _BATCH):
            try:
                batch = client.embeddings.create(
                    input=texts[start : start + _BATCH], **self._options
                )
            except openai.OpenAIError as error:
                # The reason is stored with the step, and servers quote the key that they refuse.
                cause = str(error).replace(client.api_key, "[the key]")
                raise BackendError(f"the embeddings request failed: {cause:.300}") from None
            vectors += [item.embedding for item in sorted(batch.data, key=lambda i: i.index)]
        return vectors

    def _connect(self) -> Any:
        import openai

        key = self._api_key or (os.environ.get("OPENAI_API_KEY") if self._reads_environment else "")
        if not key and self._url.rstrip("/") == OPENAI_URL:
            raise BackendError("OpenAI needs an API key: set OPENAI_API_KEY, or pass api_key")
        # No retries: a call should not wait long for what can only save it time.
        return openai.OpenAI(
            base_url=self._url,
            api_key=key or "no-key-was-given",
            timeout=self._timeout,
            max_retries=0,
        )
