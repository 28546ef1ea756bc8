"""Turns text into vectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class EmbeddingProvider:
    identity: str

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """A unit vector for each text."""
        raise NotImplementedError


class SentenceTransformerEmbeddings(EmbeddingProvider):
    def __init__(self, model: str = "sentence-transformers/all-MiniLM-L6-v2") -> None:
        self.identity = model
        self._model: Any = None

    def embed(self, texts: Sequence[str]) -> Any:
        from sentence_transformers import SentenceTransformer

        self._model = self._model or SentenceTransformer(self.identity)
        return self._model.encode(list(texts), normalize_embeddings=True)


def as_provider(provider: object) -> EmbeddingProvider:
    assert isinstance(provider, EmbeddingProvider)
    return provider
