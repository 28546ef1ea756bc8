"""The `anthropic:` backend."""

from continuum.backends.anthropic.backend import AnthropicBackend

__all__ = ["AnthropicBackend"]
