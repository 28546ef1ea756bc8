"""The built-in backends. Importing this loads neither torch nor the providers' SDKs."""

from continuum.backends.anthropic import AnthropicBackend
from continuum.backends.embeddings import (
    CallableEmbeddings,
    OpenAIEmbeddings,
    SentenceTransformerEmbeddings,
)
from continuum.backends.function import FunctionBackend
from continuum.backends.local import LocalBackend
from continuum.backends.openai import OpenAIBackend
from continuum.backends.parallel import ParallelBackend
from continuum.backends.replicas import ReplicaBackend

__all__ = [
    "AnthropicBackend",
    "CallableEmbeddings",
    "FunctionBackend",
    "LocalBackend",
    "OpenAIBackend",
    "OpenAIEmbeddings",
    "ParallelBackend",
    "ReplicaBackend",
    "SentenceTransformerEmbeddings",
]
