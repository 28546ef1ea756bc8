"""One model on one cache: a thread that schedules, runs and commits while there is work."""

from __future__ import annotations

import atexit
import threading
import time
from collections.abc import Callable

from continuum.backends.local.engine.idle import IdleWork, Prefill
from continuum.backends.local.engine.prefetch import Prefetcher
from continuum.backends.local.engine.scheduler import Scheduler
from continuum.backends.local.engine.sequence import Sequence
from continuum.backends.local.runners.protocol import Chunk, Runner
from continuum.concurrency import start_thread
from continuum.errors import BackendError, Cancelled, ContinuumError, describe
from continuum.protocols import Context

WAIT_FOR_ROOM_SECONDS = 0.005
"""Room that another engine holds is freed without a word to this one."""

Item = Sequence | Prefill | Context
"""A call, work for idle times, or the context of a changed forecast."""

_live: set[Engine] = set()


class PrefillSpeed:
    """Taken from the widest passes so far: a narrow one spends its time reading the weights."""

    def __init__(self) -> None:
        self.seconds_per_token, self._widest = 0.0, 0

    def observe(self, num_tokens: int, seconds: float) -> None:
        if num_tokens >= self._widest:
            self.seconds_per_token, self._widest = seconds / num_tokens, min(num_tokens, 128)


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        prefetcher: Prefetcher,
        idle: IdleWork,
        make_runner: Callable[[], Runner],
        speed: PrefillSpeed,
        lock: threading.RLock,
        retire: Callable[[Engine], object],
    ) -> None:
        """`lock` guards the inbox. An idle engine calls `retire` with it held, and ends."""
        self._scheduler, self._prefetcher, self._make_runner = scheduler, prefetcher, make_runner
        self._retire, self._arrived = retire, threading.Condition(lock)
        self._idle, self._speed = idle, speed
        self._inbox: list[Item] = []
        self._runner: Runner | None = None
        self._is_stopping = False
        self._thread = threading.Thread(target=self._serve, name="continuum-engine", daemon=True)
        start_thread(self._thread)

    def post(self, item: Item) -> None:
        """The caller holds the lock."""
        self._arrived.notify_all()  # first, so that no interrupt leaves an item unannounced
        self._inbox.append(item)

    def _serve(self) -> None:
        _live.add(self)
        while (inbox := self._collect()) is not None:
            try:
                self._receive(inbox)
                if chunks := self._with_images(self._scheduler.schedule()):
                    self._step(chunks)
                elif self._scheduler.waiting:
                    with self._arrived:
                        self._arrived.wait(WAIT_FOR_ROOM_SECONDS)
                elif self._idle and not self._scheduler.running:
                    self._idle_step()
            except Exception as error:
                self._fail_all(error)

    def _with_images(self, chunks: dict[Sequence, Chunk]) -> dict[Sequence, Chunk]:
        """Only an image with rows in this step is encoded. A failure ends just its sequence."""
        for seq, chunk in list(chunks.items()):
            if seq.images:
                began = time.perf_counter()
                try:
                    chunks[seq] = seq.images.fill(chunk)
                except Exception as error:
                    del chunks[seq]
                    self._scheduler.end(seq, _reported(error))
                seq.seconds += time.perf_counter() - began
        return chunks

    def _step(self, chunks: dict[Sequence, Chunk]) -> None:
        runner = self._runner = self._runner or self._make_runner()
        began = time.perf_counter()
        for seq, chunk in chunks.items():
            if seq.request and chunk.num_drafts and seq.draft.num_from_head:
                chunks[seq] = runner.guess(seq.request, chunk)
        logits = runner.run(list(chunks.values()), next(iter(chunks)).threads)
        seconds = time.perf_counter() - began
        num_tokens = sum(len(chunk.tokens) for chunk in chunks.values())
        self._speed.observe(num_tokens, seconds)
        for seq, chunk in chunks.items():
            seq.seconds += seconds * len(chunk.tokens) / num_tokens
            seq.seconds_saved = seq.prefix_hit_len * self._speed.seconds_per_token
            own, logits = logits[: chunk.num_logits], logits[chunk.num_logits :]
            try:
                assert seq.request
                runner.settle(seq.request, chunk, seq.verify(chunk.drafts, own) if len(own) else 0)
            except Exception as error:
                self._scheduler.end(seq, _reported(error))
            else:
                self._scheduler.commit(seq)

    def _idle_step(self) -> None:
        try:
            if work := self._idle.schedule():
                seq, chunk = work
                chunk = seq.images.fill(chunk) if seq.images else chunk
                runner = self._runner = self._runner or self._make_runner()
                runner.run([chunk], seq.threads)
                assert seq.request
                runner.settle(seq.request, chunk, 0)
                self._idle.commit(chunk)
        except Exception as error:
            self._idle.fail(_reported(error))

    def _collect(self) -> list[Item] | None:
        scheduler = self._scheduler
        with self._arrived:
            while not (self._inbox or scheduler.running or scheduler.waiting or self._idle):
                if not self._prefetcher or self._is_stopping:
                    self._retire(self)
                    _live.discard(self)
                    return None
                self._arrived.wait()
            inbox, self._inbox = self._inbox, []
            return inbox

    def _receive(self, inbox: list[Item]) -> None:
        for item in inbox:
            if isinstance(item, Sequence):
                self._scheduler.add(item)
            elif isinstance(item, Prefill):
                self._idle.add(item)
            else:
                self._prefetcher.watch(item)
        for seq in inbox:
            if isinstance(seq, Sequence):
                self._idle.give_way(seq)
        if self._is_stopping:
            raise Cancelled("the program is exiting")
        if inbox or self._scheduler.has_changed:
            self._prefetcher.refresh()

    def _fail_all(self, error: Exception) -> None:
        self._prefetcher.clear()
        for seq in (*self._scheduler.running, *self._scheduler.waiting):
            self._scheduler.end(seq, _reported(error))
        while self._idle:
            self._idle.fail(_reported(error))

    def abandon(self) -> None:
        """In a forked child, frees what the parent's sequences held."""
        _live.discard(self)
        self._fail_all(Cancelled("the process was forked"))

    def stop(self) -> None:
        with self._arrived:
            self._is_stopping = True
            self._arrived.notify()
        self._thread.join()


def _reported(error: Exception) -> ContinuumError:
    """A new error for each caller, since a graph writes its node into it."""
    if isinstance(error, ContinuumError):
        reported = type(error)(*error.args)
        reported.__cause__ = error.__cause__
    else:
        reported = BackendError(f"the engine failed: {describe(error)}")
        reported.__cause__ = error
    return reported


@atexit.register
def _stop_all() -> None:
    """A thread that is still inside torch when the interpreter ends would abort the process."""
    for engine in list(_live):
        engine.stop()
