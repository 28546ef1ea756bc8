"""Tier 4: the reply to a request that means the same."""

from continuum.tiers.semantic.embeddings import EmbeddingProvider, SentenceTransformerEmbeddings
from continuum.tiers.semantic.index import SemanticCacheIndex

__all__ = ["EmbeddingProvider", "SemanticCacheIndex", "SentenceTransformerEmbeddings"]
