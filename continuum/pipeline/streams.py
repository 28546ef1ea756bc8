"""Streamed and async faces of the one synchronous way through a step."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Self, TypeVar

from continuum.calls import Delta, Reply
from continuum.concurrency import Cancellation, at_fork
from continuum.errors import InvalidRequest

T = TypeVar("T")
Steps = Generator[Delta, None, Reply]
MAX_THREADS = 512


@cache
def _threads(pool: str) -> ThreadPoolExecutor:
    """Not the loop's own pool: its few threads would limit how many calls can be batched."""
    return ThreadPoolExecutor(MAX_THREADS, f"continuum-{pool}")


at_fork(after_in_child=_threads.cache_clear)


def _submit(function: Callable[[], T], pool: str = "async") -> Future[T]:
    return _threads(pool).submit(contextvars.copy_context().run, function)


async def _wait(future: Future[T], cancellation: Cancellation) -> T:
    import asyncio

    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        cancellation.request()
        raise


async def in_thread(
    function: Callable[[], T], cancellation: Cancellation, pool: str = "async"
) -> T:
    """Runs blocking work off the event loop. Cancelling the task requests `cancellation`."""
    return await _wait(_submit(function, pool), cancellation)


class Stream:
    """The deltas of a reply. Close it, or leave its `with` block, to stop the call early."""

    def __init__(self, steps: Steps, cancellation: Cancellation) -> None:
        self._steps, self.cancellation = steps, cancellation
        self._reply: Reply | None = None

    @property
    def reply(self) -> Reply:
        if self._reply is None:
            raise InvalidRequest("a stream has a reply only once it has been read to its end")
        return self._reply

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        try:
            return next(self._steps)
        except StopIteration as stop:
            self._reply = self._reply or stop.value
            raise StopIteration from None

    def close(self) -> None:
        self.cancellation.request()
        if not getattr(self._steps, "gi_running", False):  # else its reader gets `Cancelled`
            self._steps.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class AsyncStream:
    """`Stream`, for `async for` and `async with`."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    @property
    def reply(self) -> Reply:
        return self._stream.reply

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        future = _submit(lambda: next(self._stream, None))
        try:
            delta = await _wait(future, self._stream.cancellation)
        except BaseException:
            future.add_done_callback(lambda _: self._stream.close())
            raise
        if delta is None:
            raise StopAsyncIteration
        return delta

    async def aclose(self) -> None:
        await in_thread(self._stream.close, self._stream.cancellation)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()
