"""What the hook takes for its session: the recording of whichever test or fixture is running."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from continuum import ambient
from continuum.calls import ReuseStepRecord
from continuum.concurrency import Cancellation
from continuum.errors import CacheMiss
from continuum.integrations.hook import patches
from continuum.integrations.hook.traffic import Hook
from continuum.integrations.pytest.recording import Recording
from continuum.keys import digest
from continuum.pipeline.call import Foreign
from continuum.pipeline.lookup import Hit, Miss
from continuum.pipeline.streams import in_thread
from continuum.pipeline.tool_results import ToolResults
from continuum.session import Session
from continuum.store.db.locks import FileLock

OF_FUNCTIONS = " (functions)"
"""Ends the name of a count that is of memoised functions, and not of model calls."""


@dataclass(eq=False)
class Owner:
    """A test, fixture or module. Its file is read at its first call."""

    path: Path
    recording: Recording | None = None
    turn: FileLock | None = None
    opening: threading.Lock = field(default_factory=threading.Lock)


class Recorder:
    def __init__(self, mode: str, masks: tuple[str, ...] = ()) -> None:
        self.mode, self._masks = mode, masks
        self.scratch: Path | None = None
        """A folder that all the processes of this run share, unless it replays."""
        self.problems: list[str] = []
        self.counts = Counter[str]()
        self._owners: list[Owner] = []
        """The last has the calls of all threads."""

    @contextmanager
    def hooked(self) -> Iterator[None]:
        before = patches.recording, ambient.recorder  # a test may run pytest in its own process
        ambient.listeners.append(self._hear)
        ambient.refusal_listeners.append(self.problems.append)
        ambient.recorder = self
        patches.set_recording(Hook(cast("Session", self), is_replay=self.replays()))
        try:
            yield
        finally:
            hook, ambient.recorder = before
            patches.set_recording(hook)
            ambient.refusal_listeners.remove(self.problems.append)
            ambient.listeners.remove(self._hear)

    def begin(self, path: Path) -> Owner:
        self._owners.append(owner := Owner(path))
        return owner

    def end(self, owner: Owner, has_passed: bool) -> None:
        self._owners.remove(owner)
        try:
            if owner.recording:
                self.counts["recorded"] += owner.recording.save(has_passed)
                self.counts["recorded" + OF_FUNCTIONS] += len(owner.recording.results.new)
                self.counts["replayed" + OF_FUNCTIONS] += owner.recording.results.num_replayed
        except OSError as error:
            self.problems.append(f"cannot write the recording {owner.path}: {error}")
        finally:
            if owner.turn:
                owner.turn.release()

    def replays(self) -> bool:
        return self.mode == "replay"

    def admit_unrecorded(self) -> None:
        """It has no limit on cost."""

    def lookup(self, foreign: Foreign, cancellation: Cancellation | None = None) -> Hit | Miss:
        try:
            found = self._recording().lookup(foreign, cancellation)
        except CacheMiss as error:
            self.problems.append(str(error))
            raise
        if isinstance(found, Hit):
            self.counts["replayed"] += 1
        return found

    async def alookup(self, foreign: Foreign) -> Hit | Miss:
        cancellation = Cancellation()

        def look_up() -> Hit | Miss:
            if isinstance(found := self.lookup(foreign, cancellation), Miss):
                found.resume()
                cancellation.on_request(found.abandon)
            return found

        return await in_thread(look_up, cancellation)

    def tool_results(self) -> ToolResults | None:
        """Outside every test, fixture and test module, a memoised function just runs."""
        if not self._owners:
            return None
        try:
            return self._recording().results.for_call(self.problems.append)
        except CacheMiss as error:
            self.problems.append(str(error))
            raise

    def _hear(self, call: ReuseStepRecord | str) -> None:
        if isinstance(call, str) and not self.replays():
            self.counts[f"not recorded ({call})"] += 1

    def _recording(self) -> Recording:
        if (owner := next(reversed(self._owners), None)) is None:
            raise CacheMiss("a model call was made outside every test, fixture and test module")
        with owner.opening:
            try:
                owner.recording = owner.recording or Recording(
                    owner.path, self._take_turn(owner), self._masks
                )
            except (OSError, ValueError) as error:
                raise CacheMiss(
                    f"cannot read the recording {owner.path}: {error}\n"
                    "Mend it, or make it anew with --continuum=refresh."
                ) from None
            return owner.recording

    def _take_turn(self, owner: Owner) -> str:
        """The mode for this file. Workers share a fixture's, and only the first may refresh it."""
        if self.scratch is None:
            return self.mode
        name = digest(str(owner.path)).hex()[:32]
        if owner.turn is None:
            owner.turn = FileLock(self.scratch / f"{name}.lock")
            owner.turn.acquire()
        if (mark := self.scratch / name).exists():
            return "record"
        mark.touch()
        return self.mode
