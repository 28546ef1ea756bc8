"""Makes use of a provider's own prompt cache: marks prefixes, and holds back fan-outs."""

from continuum.prompt_cache.plans import Plan, PromptCache

__all__ = ["Plan", "PromptCache"]
