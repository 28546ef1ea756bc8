"""The built-in backends. Importing this loads no torch."""

from continuum.backends.function import FunctionBackend
from continuum.backends.local import LocalBackend

__all__ = ["FunctionBackend", "LocalBackend"]
