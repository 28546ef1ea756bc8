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

why_unstored = ContextVar("continuum_why_unstored", default="")
"""In a few words, for the record being announced, if its reply cannot be stored."""

listeners: list[Callable[[ReuseStepRecord | str], object]] = []
refusal_listeners: list[Callable[[str], object]] = []
"""They hear why a request of a kind that is never stored was refused in a replay."""
limits: list[CostLimit] = []
"""Those that hold for every session."""

recorder: object = None
"""The pytest plugin's stand-in for a session. What any real one sends is still for the hook."""


def announce(call: ReuseStepRecord | str) -> None:
    """A model call has ended: its record, or in a few words why it has none."""
    for listener in listeners:
        listener(call)


def is_last(session: object) -> bool:
    """Whether what this session, or a backend, sends is to be marked as handled."""
    return recorder is None or recorder is session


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
