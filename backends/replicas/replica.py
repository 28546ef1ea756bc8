"""The actor: an engine and its cache. Every method answers soon, so silence means a fault."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from continuum.backends.local import LocalBackend
from continuum.backends.standalone import Standalone
from continuum.calls import Delta, Request
from continuum.concurrency import Cancellation
from continuum.errors import BackendError, ContinuumError, describe
from continuum.policy import ReusePolicy
from continuum.protocols import Context, Finished

PROBE_SECONDS = 2.0
POLL_SECONDS = 0.25
"""Also how long a cancelled call may run on."""

Event = Delta | Finished | ContinuumError


class Task(NamedTuple):
    """A call, and the parts of its `Context` that can travel."""

    request: Request
    identity: str
    namespace: str
    policy: ReusePolicy
    forecast: Sequence[Request]
    streams: bool
    keeps_reply: bool
    """As material for later drafts."""


class Replica:
    def __init__(self, memory_bytes: int, per_host: int, settings: dict[str, Any]) -> None:
        threads = settings.get("threads") or max(1, (os.cpu_count() or 1) // per_host)
        self._backend = LocalBackend(**{**settings, "threads": threads})
        import_module("continuum.backends.local.model")  # torch, before any call waits for it
        import_module("transformers.models.auto.tokenization_auto")
        self._standalone = Standalone(self._backend, memory_bytes)
        self._calls: dict[int, tuple[asyncio.Queue[Event], Cancellation]] = {}

    async def pid(self) -> int:
        return os.getpid()

    async def probe(self, task: Task) -> int:
        """How much of the prompt could be skipped. Bad input is left for the call to report."""

        def usable_len() -> int:
            context = self._context(task, Cancellation())
            return self._backend.probe(task.request.model, task.request, context).usable_len

        with suppress(ContinuumError, TimeoutError):
            return await asyncio.wait_for(asyncio.to_thread(usable_len), PROBE_SECONDS)
        return 0

    async def poll(self, call: int, task: Task | None) -> list[Event]:
        """The call's events since the last poll, if any. The first poll brings its task."""
        if task:
            queue, cancellation = self._calls[call] = asyncio.Queue[Event](), Cancellation()
            call_soon: Callable[..., object] = asyncio.get_running_loop().call_soon_threadsafe
            emit = partial(call_soon, queue.put_nowait)
            threading.Thread(target=self._run, args=(task, cancellation, emit), daemon=True).start()
        queue, events = self._calls[call][0], []
        with suppress(TimeoutError):
            events.append(await asyncio.wait_for(queue.get(), POLL_SECONDS))
        events += [queue.get_nowait() for _ in range(queue.qsize())]
        if events and not isinstance(events[-1], Delta):
            del self._calls[call]
        return events

    async def cancel(self, call: int) -> None:
        if call in self._calls:
            self._calls.pop(call)[1].request()

    async def clear(self, namespace: str | None, model: str | None) -> None:
        self._standalone.cache.clear(namespace=namespace, model=model)

    def _run(self, task: Task, cancellation: Cancellation, emit: Callable[[Event], Any]) -> None:
        try:
            context = self._context(task, cancellation)
            with closing(self._backend.submit(task.request, context)) as events:
                for event in events:
                    emit(event)
        except ContinuumError as error:
            emit(error)
        except Exception as error:
            emit(BackendError(f"the replica failed: {describe(error)}"))

    def _context(self, task: Task, cancellation: Cancellation) -> Context:
        context = self._standalone.context(task.request.model, task.identity, task.namespace)
        return context._replace(
            policy=task.policy,
            cancellation=cancellation,
            forecast=lambda: task.forecast,
            streams=task.streams,
            stored_replies=tuple if task.keeps_reply else None,
        )
