"""What a graph run needs of the session that runs it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from continuum.calls import Reply
from continuum.concurrency import Cancellation
from continuum.metrics.observer import NodeEvent

Outline = tuple[list[Any], Mapping[str, Any]]
"""The messages and options of a call to come, with UNKNOWN for what is not known yet."""


class LlmWork(NamedTuple):
    path: str
    messages: list[Any]
    options: Mapping[str, Any]
    frame: tuple[str, str] | None
    """The fixed text around the variable part of the last message's template."""
    sources: Collection[bytes]
    """The keys of the replies that went into it."""
    forecast: Callable[[], Sequence[Outline]]
    on_dispatch: Callable[[], object]
    """To be called once the call has its place in line, so that calls keep the graph's order."""
    waiting: Callable[[], Mapping[str, Outline]] = dict
    """By path, the calls to come that are known in full."""


class Host(Protocol):
    cancellation: Cancellation

    def call(self, work: LlmWork) -> Reply: ...

    def foresee(self, forecast: Callable[[], Sequence[Outline]]) -> None:
        """The forecast, always the same callable, has changed."""

    def recall_tool(self, key: bytes) -> bytes | None: ...

    def remember_tool(self, key: bytes, value: bytes) -> None: ...

    def recall(self, query: str, k: int) -> list[Any]:
        """Earlier results, each with the `key` of its reply."""

    def read_journal(self, key: bytes) -> bytes | None:
        """None if the node has not finished; empty if it has, but its value is lost."""

    def write_journal(self, key: bytes, value: bytes, reply: Reply | None) -> None: ...

    def resolve(self, awaitable: Any) -> Any:
        """Runs what an async tool returned."""

    def running(self, run_id: str | None) -> AbstractContextManager[object]:
        """Spans the whole run."""

    def report(self, event: NodeEvent) -> None: ...
