"""Every error and warning that Continuum raises."""

from __future__ import annotations

import logging
import threading
import warnings
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any


class ContinuumError(Exception):
    """The base of all errors.

    When one ends a graph run, `node` names the node that failed and `partial` holds the values of
    the nodes that had finished, by name.
    """

    node: str | None = None
    partial: Mapping[str, Any] = MappingProxyType({})

    def __str__(self) -> str:
        message = super().__str__()
        return message if self.node is None else f"node {self.node!r}: {message}"


class InvalidRequest(ContinuumError, ValueError):
    """The call, graph or setting cannot be served as it was given."""


class BackendError(ContinuumError):
    """The backend failed to make a reply. A provider's own answer is kept as it came."""

    status: int | None = None
    body: Any = None
    headers: Mapping[str, str] = MappingProxyType({})


class StoreError(ContinuumError):
    """The store cannot be opened or used."""


class CacheMiss(ContinuumError):
    """`cache="only"` found no stored reply."""


class CostLimitReached(ContinuumError):
    """`max_cost` is spent, and no stored reply could serve the call."""


class Rejected(ContinuumError):
    """`accept` refused a new reply, which is in `reply` and was not stored."""

    def __init__(self, message: str, reply: Any = None) -> None:
        super().__init__(message)
        self.reply = reply


class NodeError(ContinuumError):
    """A graph's own code raised (see `__cause__`), or a loop ran past its bound."""


class Cancelled(ContinuumError):
    """The call was cancelled before it had a reply."""


class LifecycleError(ContinuumError, RuntimeError):
    """A `ContextCacheRequest` method was called out of order."""


class ContinuumWarning(UserWarning):
    """Calls go on, but with less speed, storage or fidelity than was asked for."""


def warn(message: str) -> None:
    try:
        warnings.warn(message, ContinuumWarning, stacklevel=3)
    except ContinuumWarning:
        # Warnings are errors here. Raising would end a thread that others are waiting for.
        if threading.current_thread() is threading.main_thread():
            raise
        logging.getLogger("continuum").warning(message)


def advise(message: str) -> None:
    """A warning that fails no call, even where warnings are errors."""
    try:
        warnings.warn(message, ContinuumWarning, stacklevel=2)
    except ContinuumWarning:
        logging.getLogger("continuum").warning(message)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
