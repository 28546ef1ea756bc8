"""The place in the user's own code that made a call."""

from __future__ import annotations

import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from types import FrameType
from typing import Any

_MAX_WAITERS = 64
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


def call_site() -> str:
    """As "agent.py:12 in plan". Empty if only libraries lead to the call, as in a server."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if site := _site(frame):
            return site
        is_loop = frame.f_globals.get("__name__") == "asyncio.events"
        if is_loop and (awaiting := _awaiting_site()) is not None:
            return awaiting
        frame = frame.f_back
    return ""


def _site(frame: FrameType) -> str:
    code = frame.f_code
    file = _users_file(code.co_filename, frame.f_globals.get("__name__"))
    return file and f"{file}:{frame.f_lineno} in {code.co_name}"


@lru_cache(maxsize=4096)
def _users_file(file: str, module: str | None) -> str:
    """Its short name, or nothing if it is a library's."""
    if str(module).partition(".")[0] == "continuum" or file.startswith(_STANDARD_LIBRARY):
        return ""
    if file.startswith("<"):  # typed in, or else generated or frozen
        return file if module == "__main__" else ""
    path = Path(file)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    if is_installed or path.parent == Path(sysconfig.get_path("scripts")):
        return ""
    for prefix, folder in (("", Path.cwd), ("~/", Path.home)):
        with suppress(ValueError, OSError, RuntimeError):
            file = prefix + path.relative_to(folder()).as_posix()
            break
    return os.fsencode(file).decode(errors="replace")


def _awaiting_site() -> str | None:
    """A task's stack ends at the loop. Under `gather`, the user's code is in a task that waits.

    None if it is the loop's caller who waits.
    """
    import asyncio

    futures: list[Any] = []
    with suppress(RuntimeError):  # nested loops can hide the running one
        futures.append(asyncio.current_task())
    for future in futures:
        for callback, _ in getattr(future, "_callbacks", None) or ():
            if getattr(callback, "__name__", "") == "_run_until_complete_cb":
                return None
            for waiter in _held_by(callback):
                is_new = isinstance(waiter, asyncio.Future) and waiter not in futures
                if is_new and len(futures) < _MAX_WAITERS:
                    if isinstance(waiter, asyncio.Task) and (site := _suspended_at(waiter)):
                        return site
                    futures.append(waiter)
    return ""


def _held_by(callback: Any) -> Iterator[object]:
    """Before Python 3.14, only a future's callbacks tell who waits for it."""
    yield (owner := getattr(callback, "__self__", None))
    yield getattr(owner, "_parent_task", None)  # a TaskGroup's
    yield from callback.args if isinstance(callback, partial) else ()
    for cell in getattr(callback, "__closure__", None) or ():
        with suppress(ValueError):
            yield cell.cell_contents


def _suspended_at(task: Any) -> str:
    site, coroutine = "", task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        site, coroutine = _site(frame) or site, coroutine.cr_await
    return site
