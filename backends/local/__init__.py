"""The local engine, for Hugging Face checkpoints."""

from continuum.backends.local.backend import LocalBackend

__all__ = ["LocalBackend"]
