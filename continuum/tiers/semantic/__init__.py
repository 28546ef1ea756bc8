"""Tier 4: the reply to a request that means the same."""

from continuum.tiers.semantic.embeddings import (
    CallableEmbeddings,
    EmbeddingProvider,
    SentenceTransformerEmbeddings,
)
from continuum.tiers.semantic.index import SemanticCacheIndex, ShadowReport
from continuum.tiers.semantic.paraphrase import ParaphraseVerifier
from continuum.tiers.semantic.verifier import EntailmentVerifier, Verifier

__all__ = [
    "CallableEmbeddings",
    "EmbeddingProvider",
    "EntailmentVerifier",
    "ParaphraseVerifier",
    "SemanticCacheIndex",
    "SentenceTransformerEmbeddings",
    "ShadowReport",
    "Verifier",
]
