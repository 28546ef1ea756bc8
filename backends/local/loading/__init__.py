"""Where a model's config, tokenizer and weights come from."""

from continuum.backends.local.loading.adapter import Adapted
from continuum.backends.local.loading.folder import Folder
from continuum.backends.local.loading.gguf.ollama import Ollama
from continuum.backends.local.loading.gguf.source import Gguf
from continuum.backends.local.loading.source import ModelSource

__all__ = ["SOURCES", "ModelSource", "find_source"]

SOURCES: list[type[ModelSource]] = [Adapted, Ollama, Gguf, Folder]
"""Asked in turn. `Folder` stays last, since it takes any name for the hub's."""


def find_source(
    name: str, offline: bool = False, *, needs_weights: bool = True, trusts_code: bool = False
) -> ModelSource:
    found = (kind.find(name, offline, needs_weights, trusts_code) for kind in SOURCES)
    return next(filter(None, found))
