"""What the hook shares with every session and backend of its process."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextvars import ContextVar, copy_context
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from continuum.calls import ReuseStepRecord
    from continuum.spending import CostLimit

T = TypeVar("T")

is_handled = ContextVar("continuum_is_handled", default=False)
"""Whether the request being sent has been through a session, so that the hook must leave it."""

listeners: list[Callable[[ReuseStepRecord | str], object]] = []
limits: list[CostLimit] = []
"""Those that hold for every session."""


def announce(call: ReuseStepRecord | str) -> None:
    """A model call has ended: its record, or in a few words why it has none."""
    for listener in listeners:
        listener(call)


def handled(send: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """In a context of its own, which no interrupt can leave marked."""
    context = copy_context()
    context.run(is_handled.set, True)
    return context.run(send, *arguments, **options)


async def ahandled(send: Callable[..., Awaitable[T]], *arguments: Any, **options: Any) -> T:
    before = is_handled.get()
    try:
        is_handled.set(True)
        return await send(*arguments, **options)
    finally:
        is_handled.set(before)
