"""The session of `enable` and `continuum exec`: its defaults, and a store that opens late."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from continuum.concurrency import ForkSafe
from continuum.errors import StoreError, advise, describe
from continuum.integrations.hook.draws import VARIABLE, SharedDraws
from continuum.pipeline.controls import Location
from continuum.pipeline.ignoring import names_of
from continuum.pipeline.runtime import Runtime
from continuum.prices import Prices
from continuum.session import Session

LABELS = (
    *("user", "metadata", "safety_identifier", "prompt_cache_key", "requestMetadata", "labels"),
    *("header:*session*", "header:*span*", "header:newrelic", "header:helicone-property-*"),
    "tool_call_id",
)
"""What only labels a call. Trace and request-id headers are in no session's keys."""


def absolute(store: Location) -> Location:
    """The program may change its folder before the store is opened."""
    name = os.fspath(store) if isinstance(store, str | os.PathLike) else ""
    is_path = name and name != ":memory:" and ":/" not in name
    return str(Path(name).expanduser().absolute()) if is_path else store


class _Opening(ForkSafe):
    """Shared by a session and its views."""

    def __init__(self, runtime: Runtime, attach: Callable[[], None], is_replay: bool) -> None:
        super().__init__(lock_rank=-1)
        self.runtime, self._is_replay = runtime, is_replay
        self._attach: Callable[[], None] | None = attach

    def opened(self) -> Runtime:
        with self.lock:
            if self._attach and not self.runtime.is_closed:
                try:
                    self._attach()
                except Exception as error:
                    if self._is_replay:
                        raise
                    cause = error if isinstance(error, StoreError) else describe(error)
                    advise(f"the store cannot be opened ({cause}); calls go through unstored")
            self._attach = None
        return self.runtime


class HookSession(Session):
    on_close: Callable[[], object] = tuple

    @classmethod
    def prepare(cls, store: Location, ignore: Iterable[str] | None = None, **options: Any) -> Self:
        """Checks the options, and opens nothing. An empty `ignore` keys even the labels."""
        names = LABELS if ignore is None else (own := names_of(ignore)) and (*LABELS, *own)
        return cls.open(absolute(store), **{"sampled": "replay", "ignore": names, **options})

    def _open_store(self, attach: Callable[[], None]) -> None:
        self._opening = _Opening(self._runtime, attach, Session.replays(self))
        self._ending = ExitStack()
        del self._runtime

    def __getattr__(self, name: str) -> Any:
        if name != "_runtime" or "_opening" not in vars(self):
            raise AttributeError(f"'Session' object has no attribute {name!r}")
        self._runtime = self._opening.opened()
        return self._runtime

    def begin(self) -> None:
        """Joins the run that this process is part of, or begins one."""
        runtime = self._opening.runtime
        runtime.sampled_calls.note(False)  # here, fresh samples are what the user asked for
        runtime.draws = draws = SharedDraws(os.environ.get(VARIABLE), runtime.sampled != "same")
        self._ending.callback(draws.close)
        atexit.register(draws.close)
        self._ending.callback(atexit.unregister, draws.close)
        get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
        if shell := get_shell and get_shell():

            def rewind(cell: object) -> None:
                draws.rewind()

            shell.events.register("pre_run_cell", rewind)
            self._ending.callback(shell.events.unregister, "pre_run_cell", rewind)

    @property
    def prices(self) -> Prices:
        return self._opening.runtime.prices

    def admit_unrecorded(self) -> None:
        self._unopened().admit_unrecorded()

    def _unopened(self) -> Session:
        session = object.__new__(Session)
        vars(session).update(vars(self), _runtime=self._opening.runtime)
        return session

    def replays(self) -> bool:
        """Every request asks, and only a model call may open the store."""
        return self._unopened().replays()

    def close(self) -> None:
        """Also takes the hook away."""
        if not self._is_view:
            self.on_close()
            self._ending.close()
            self._opening.runtime.close()
